//! Convolution, pooling and resizing.

use gannet::{ConvOptions, GridPadding, Interpolation, PoolOptions, Result, Tensor};

use crate::{Call, Record};

fn conv_options<const N: usize>(c: &Call) -> Result<ConvOptions<N>> {
    let options =
        ConvOptions::default().stride(c.get("stride")?).padding(c.get("padding")?).dilation(c.get("dilation")?);
    Ok(options.groups(c.get("groups")?).output_padding(c.get::<Option<_>>("output_padding")?.unwrap_or([0; N])))
}

fn pool_options<const N: usize>(c: &Call) -> Result<PoolOptions<N>> {
    let options = PoolOptions::new(c.get("kernel")?).stride(c.get("stride")?).padding(c.get("padding")?);
    Ok(options
        .ceil_mode(c.flag("ceil_mode")?)
        .count_include_pad(c.get::<Option<_>>("count_include_pad")?.unwrap_or(true)))
}

fn interpolation(c: &Call) -> Result<Interpolation> {
    use Interpolation::{Bicubic, BicubicAntialiased, Bilinear, BilinearAntialiased, Nearest};
    if c.flag("antialias")? {
        return c.choice("mode", [("bilinear", BilinearAntialiased), ("bicubic", BicubicAntialiased)]);
    }
    c.choice("mode", [("nearest", Nearest), ("bilinear", Bilinear), ("bicubic", Bicubic)])
}

fn grid_sample(c: &Call) -> Result<Tensor> {
    use GridPadding::{Border, Reflection, Zeros};
    let padding = c.choice("padding", [("zeros", Zeros), ("border", Border), ("reflection", Reflection)])?;
    let mode = if c.flag("nearest")? { Interpolation::Nearest } else { Interpolation::Bilinear };
    c.x(0)?.grid_sample(c.x(1)?, mode, padding, c.get("align_corners")?)
}

/// A convolution over `N` axes, or its transpose, by plain loops.
fn convolution<const N: usize>(c: &Call, transposed: bool) -> Result<Tensor> {
    let (x, weight, options) = (c.x(0)?, c.x(1)?, conv_options::<N>(c)?);
    let (&[batch, channels], lengths) = x.shape().split_first_chunk().expect("the samples have a batch axis");
    let (&[whole, grouped], filter) = weight.shape().split_first_chunk().expect("the samples are valid");
    let mut shape = vec![batch, if transposed { grouped * options.groups } else { whole }];
    // Each link is a position in the input, a tap and a position in the output.
    let mut links = vec![[0; 3]];
    for axis in 0..N {
        let (len, taps, stride, padding) = (lengths[axis], filter[axis], options.stride[axis], options.padding[axis]);
        let span = (taps - 1) * options.dilation[axis] + 1;
        let (wide, narrow) = if transposed {
            ((len - 1) * stride + span + options.output_padding[axis] - 2 * padding, len)
        } else {
            (len, (len + 2 * padding - span) / stride + 1)
        };
        let (out, mut longer) = (if transposed { wide } else { narrow }, Vec::new());
        for (step, tap) in (0..narrow).flat_map(|step| (0..taps).map(move |tap| (step, tap))) {
            let at = (step * stride + tap * options.dilation[axis]).wrapping_sub(padding);
            let (from, to) = if transposed { (step, at) } else { (at, step) };
            let extend = |link: &[usize; 3]| [link[0] * len + from, link[1] * taps + tap, link[2] * out + to];
            longer.extend(links.iter().filter(|_| at < wide).map(extend));
        }
        links = longer;
        shape.push(out);
    }
    let [from_len, taps, to_len] = [lengths, filter, &shape[2..]].map(|lengths| lengths.iter().product::<usize>());
    let (values, weights) = (x.to_vec::<f64>()?, weight.to_vec::<f64>()?);
    let bias = c.optional(2).map_or(Ok(vec![0.0; shape[1]]), Tensor::to_vec)?;
    let mut y: Vec<f64> = (0..batch * shape[1] * to_len).map(|at| bias[at / to_len % shape[1]]).collect();
    for (image, pair) in (0..batch).flat_map(|image| (0..whole * grouped).map(move |pair| (image, pair))) {
        let (first, second) = (pair / grouped, pair / grouped / (whole / options.groups) * grouped + pair % grouped);
        let (input, output) = if transposed { (first, second) } else { (second, first) };
        for [from, tap, to] in &links {
            y[(image * shape[1] + output) * to_len + to] +=
                values[(image * channels + input) * from_len + from] * weights[pair * taps + tap];
        }
    }
    Tensor::from_vec(shape, y)
}

/// For each output along an axis, its inputs and their weights.
type Taps = Vec<Vec<(usize, f64)>>;

/// Each of the last `axes` in turn, with the weighted elements that `taps(axis, length)` selects put together by `combine`.
fn separable(
    c: &Call,
    axes: usize,
    taps: impl Fn(usize, usize) -> Taps,
    combine: fn(f64, f64) -> f64,
) -> Result<Tensor> {
    let mut x = c.x(0)?.to_vec::<f64>()?;
    let mut shape = c.x(0)?.shape().to_vec();
    for (own, axis) in (shape.len() - axes..shape.len()).enumerate() {
        let outputs = taps(own, shape[axis]);
        let inner: usize = shape[axis + 1..].iter().product();
        let mut y = Vec::new();
        for block in x.chunks(shape[axis] * inner) {
            for cells in &outputs {
                let terms = |at: usize| cells.iter().map(move |&(cell, weight)| block[cell * inner + at] * weight);
                y.extend((0..inner).filter_map(|at| terms(at).reduce(combine)));
            }
        }
        x = y;
        shape[axis] = outputs.len();
    }
    Tensor::from_vec(shape, x)
}

fn pooling<const N: usize>(c: &Call, averages: bool) -> Result<Tensor> {
    let options = pool_options::<N>(c)?;
    let taps = |axis: usize, len: usize| {
        let (size, stride, padding) = (options.kernel[axis], options.stride[axis], options.padding[axis]);
        let overhang = if options.ceil_mode { stride - 1 } else { 0 };
        let starts = (0..len + padding).step_by(stride).filter(|start| start + size <= len + 2 * padding + overhang);
        let window = |start: usize| {
            let (cells, padded) = (
                start.max(padding) - padding..len.min(start + size - padding),
                start..(start + size).min(len + 2 * padding),
            );
            let count = if options.count_include_pad { padded.len() } else { cells.len() };
            cells.map(|cell| (cell, if averages { 1.0 / count as f64 } else { 1.0 })).collect()
        };
        starts.map(window).collect()
    };
    separable(c, N, taps, if averages { |a, b| a + b } else { |a, b| if a > b || a.is_nan() { a } else { b } })
}

/// Keys's cubic, with this `slope` at a distance of 1.
fn cubic(distance: f64, slope: f64) -> f64 {
    let x = distance.abs();
    if x < 1.0 {
        (slope + 2.0) * x.powi(3) - (slope + 3.0) * x * x + 1.0
    } else if x < 2.0 {
        slope * (x - 1.0) * (x - 2.0).powi(2)
    } else {
        0.0
    }
}

fn resizing(c: &Call, mode: &str) -> Result<Tensor> {
    let (size, align_corners): ([usize; 2], Option<bool>) = (c.get("size")?, c.get("align_corners")?);
    let antialias = c.flag("antialias")?;
    let taps = |axis: usize, n: usize| {
        let (m, ratio) = (size[axis], n as f64 / size[axis] as f64);
        let place = |i: usize| match align_corners {
            Some(true) => (i * (n - 1)) as f64 / (m - 1).max(1) as f64,
            _ => (i as f64 + 0.5) * ratio - 0.5,
        };
        let output = |i: usize| match mode {
            _ if antialias => {
                let filter = |x: f64| if mode == "bicubic" { cubic(x, -0.5) } else { (1.0 - x.abs()).max(0.0) };
                let weight = |cell: usize| filter((cell as f64 - place(i)) / ratio.max(1.0));
                let total: f64 = (0..n).map(weight).sum();
                (0..n).map(|cell| (cell, weight(cell) / total)).collect()
            }
            "bicubic" => {
                let tap = |cell: f64| ((cell as usize).min(n - 1), cubic(cell - place(i), -0.75));
                (-1..3).map(|step| tap(place(i).floor() + f64::from(step))).collect()
            }
            "nearest" => vec![(i * n / m, 1.0)],
            "bilinear" => {
                let at = place(i).clamp(0.0, (n - 1) as f64);
                (0..n).map(|cell| (cell, 1.0 - (cell as f64 - at).abs())).filter(|tap| tap.1 > 0.0).collect()
            }
            _ => {
                let cells = i * n / m..((i + 1) * n).div_ceil(m);
                cells.clone().map(|cell| (cell, 1.0 / cells.len() as f64)).collect()
            }
        };
        (0..m).map(output).collect()
    };
    separable(c, 2, taps, |a, b| a + b)
}

pub(super) fn records() -> Vec<Record> {
    vec![
        Record::new("conv1d", |c| c.x(0)?.conv1d(c.x(1)?, c.optional(2), conv_options(c)?))
            .small("[2,2,5] [3,2,3] [3] stride=[1] padding=[1] dilation=[1] groups=1")
            .small("[1,4,7] [2,2,3] - stride=[2] dilation=[2] padding=[2] groups=2 | [2,3,4] [3,1,2] [3] groups=3")
            .large("[3,19,1031] [23,19,5] [23] stride=[2] | [2,67,701] [67,1,4] - padding=[3] groups=67")
            .same_as(|c| convolution::<1>(c, false)),
        Record::new("conv2d", |c| c.x(0)?.conv2d(c.x(1)?, c.optional(2), conv_options(c)?))
            .small("[1,2,3,4] [2,2,3,3] [2] stride=[1,1] padding=[1,1] dilation=[1,1] groups=1")
            .small("[1,2,5,4] [4,1,2,3] - stride=[2,1] dilation=[2,1] groups=2 | [2,2,3,3] [2,1,3,2] [2] groups=2")
            .small("[2,3,2,2] [2,3,1,1] [2] padding=[0,0]")
            .large("[3,35,23,19] [37,35,3,3] [37] | [3,3,61,67] [35,3,5,5] - stride=[2,2]")
            .large("[3,35,29,31] [35,1,3,3] [35] groups=35")
            .same_as(|c| convolution::<2>(c, false)),
        Record::new("conv_transpose1d", |c| c.x(0)?.conv_transpose1d(c.x(1)?, c.optional(2), conv_options(c)?))
            .small("[2,2,4] [2,3,3] [3] stride=[2] padding=[1] dilation=[1] groups=1 output_padding=[1]")
            .small("[1,4,3] [4,1,2] - stride=[3] dilation=[2] groups=2 | [1,2,4] [2,1,2] [2] stride=[1] dilation=[2] groups=2")
            .large("[3,19,1031] [19,23,5] [23]")
            .same_as(|c| convolution::<1>(c, true)),
        Record::new("conv_transpose2d", |c| c.x(0)?.conv_transpose2d(c.x(1)?, c.optional(2), conv_options(c)?))
            .small("[1,2,2,3] [2,2,3,2] [2] stride=[2,3] padding=[1,0] dilation=[1,1] groups=1 output_padding=[1,0]")
            .small("[2,2,2,2] [2,2,2,2] - stride=[2,1] dilation=[2,2] groups=2")
            .large("[3,35,19,23] [35,21,4,4] [21] stride=[2,2] padding=[1,1]")
            .same_as(|c| convolution::<2>(c, true)),
        Record::new("conv3d", |c| c.x(0)?.conv3d(c.x(1)?, c.optional(2), conv_options(c)?))
            .small("[1,2,3,2,3] [2,2,2,1,2] [2] stride=[1,1,2] padding=[1,0,1] dilation=[1,1,1] groups=1")
            .small("[2,2,5,2,2] [2,1,2,2,1] - stride=[2,1,1] dilation=[2,1,1] groups=2")
            .large("[2,9,11,13,15] [17,9,3,3,3] [17]")
            .same_as(|c| convolution::<3>(c, false)),
        Record::new("conv_transpose3d", |c| c.x(0)?.conv_transpose3d(c.x(1)?, c.optional(2), conv_options(c)?))
            .small("[1,2,3,2,2] [2,2,2,1,2] [2] stride=[2,1,2] padding=[1,0,0] dilation=[1,1,1] groups=1 output_padding=[1,0,0]")
            .small("[2,2,2,2,2] [2,1,2,2,1] - dilation=[3,1,1] groups=2")
            .large("[2,9,7,9,11] [9,17,3,3,3] [17]")
            .same_as(|c| convolution::<3>(c, true)),
        Record::new("max_pool3d", |c| c.x(0)?.max_pool3d(pool_options(c)?))
            .small("[1,2,3,2,3] kernel=[2,2,2] stride=[2,1,1] padding=[1,0,0] ceil_mode=false | [2,4,2,2] ceil_mode=true")
            .large("[3,17,9,11,13] kernel=[3,3,3]")
            .exact()
            .same_as(|c| pooling::<3>(c, false)),
        Record::new("avg_pool3d", |c| c.x(0)?.avg_pool3d(pool_options(c)?))
            .small("[1,2,3,2,3] kernel=[2,2,2] stride=[2,1,1] padding=[1,0,0] ceil_mode=false count_include_pad=true")
            .small("[2,4,2,2] ceil_mode=true count_include_pad=false")
            .large("[3,17,9,11,13] kernel=[3,3,3]")
            .same_as(|c| pooling::<3>(c, true)),
        Record::new("grid_sample", grid_sample)
            .small("[1,2,3,4] [1,3,3,2]@-1.5..1.5 padding=zeros align_corners=false")
            .small("[2,1,3,4] [2,1,3,2] padding=border align_corners=true | [1,3,2,2] [1,3,3,2]@-4..4 padding=reflection")
            .small("[1,2,3,4] [1,3,3,2]@-1.5..1.5 nearest=true")
            .large("[3,17,16,32] [3,23,29,2]@-1.2..1.2"),
        Record::new("max_pool2d", |c| c.x(0)?.max_pool2d(pool_options(c)?))
            .small("[1,2,4,4] kernel=[2,2] stride=[2,2] padding=[0,0] ceil_mode=false")
            .small("[2,4,5] kernel=[3,2] stride=[2,1] padding=[1,1] ceil_mode=true")
            .large("[3,35,31,33] kernel=[3,3] padding=[1,1] | [1,67,37,41] kernel=[19,17] stride=[9,8]")
            .exact()
            .same_as(|c| pooling::<2>(c, false)),
        Record::new("avg_pool2d", |c| c.x(0)?.avg_pool2d(pool_options(c)?))
            .small("[1,2,4,5] kernel=[3,2] stride=[2,2] padding=[1,0] ceil_mode=true count_include_pad=true")
            .small("[2,3,4] stride=[1,2] padding=[1,1] ceil_mode=false count_include_pad=false")
            .large("[3,35,31,33] kernel=[3,3] padding=[1,1]")
            .same_as(|c| pooling::<2>(c, true)),
        op!(adaptive_avg_pool2d(size))
            .small("[1,2,5,3] size=[2,4] | [2,3,4] size=[1,1]")
            .large("[3,35,31,33] size=[7,9]")
            .same_as(|c| resizing(c, "area")),
        Record::new("interpolate", |c| c.x(0)?.interpolate(c.get("size")?, interpolation(c)?, c.get("align_corners")?))
            .covers(&["interpolate_dims"])
            .small("[1,2,3,4] size=[5,3] mode=bilinear align_corners=false | [2,2,3] size=[4,5] align_corners=true")
            .small("[1,2,2,3] size=[5,4] mode=nearest")
            .small("[1,2,3,4] mode=bicubic | [2,3,4] mode=bicubic align_corners=true")
            .small("[1,7,2] size=[3,5] antialias=true | [1,7,2] size=[3,5] mode=bicubic antialias=true")
            .large("[3,35,19,23] size=[41,9] mode=bicubic | [3,35,19,23] size=[7,29] mode=bicubic antialias=true")
            .large("[3,35,19,23] size=[41,29] | [3,35,19,23] size=[38,47] mode=nearest")
            .exact_when(|c| c.get("mode") == Ok("nearest"))
            .same_as(|c| resizing(c, c.get("mode")?)),
    ]
}
