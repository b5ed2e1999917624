//! Convolution, pooling and resizing.

use gannet::{ConvOptions, Interpolation, PoolOptions, Result, Tensor};

use crate::{Call, Record};

fn conv_options<const N: usize>(c: &Call) -> Result<ConvOptions<N>> {
    let options =
        ConvOptions::default().stride(c.get("stride")?).padding(c.get("padding")?).dilation(c.get("dilation")?);
    Ok(options.groups(c.get("groups")?).output_padding(c.get::<Option<_>>("output_padding")?.unwrap_or([0; N])))
}

fn pool_options(c: &Call) -> Result<PoolOptions> {
    let options = PoolOptions::new(c.get("kernel")?).stride(c.get("stride")?).padding(c.get("padding")?);
    Ok(options
        .ceil_mode(c.get("ceil_mode")?)
        .count_include_pad(c.get::<Option<_>>("count_include_pad")?.unwrap_or(true)))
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
        let (wide, narrow) = match transposed {
            true => ((len - 1) * stride + span + options.output_padding[axis] - 2 * padding, len),
            false => (len, (len + 2 * padding - span) / stride + 1),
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

/// Images whose pixels are `combine` of the weighted pixels that `taps(axis, length)` selects.
fn separable(c: &Call, taps: impl Fn(usize, usize) -> Taps, combine: fn(f64, f64) -> f64) -> Result<Tensor> {
    let (x, mut shape, mut y) = (c.x(0)?.to_vec::<f64>()?, c.x(0)?.shape().to_vec(), Vec::new());
    let [height, width] = *shape.last_chunk().expect("the samples are valid");
    let (down, across) = (taps(0, height), taps(1, width));
    for (image, rows) in x.chunks(height * width).flat_map(|image| down.iter().map(move |rows| (image, rows))) {
        for columns in &across {
            let cells = rows.iter().flat_map(|&(y, a)| columns.iter().map(move |&(x, b)| image[y * width + x] * a * b));
            y.extend(cells.reduce(combine));
        }
    }
    shape.splice(shape.len() - 2.., [down.len(), across.len()]);
    Tensor::from_vec(shape, y)
}

fn pooling(c: &Call, averages: bool) -> Result<Tensor> {
    let options = pool_options(c)?;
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
    separable(c, taps, if averages { |a, b| a + b } else { |a, b| if a > b || a.is_nan() { a } else { b } })
}

fn resizing(c: &Call, mode: &str) -> Result<Tensor> {
    let (size, align_corners): ([usize; 2], Option<bool>) = (c.get("size")?, c.get("align_corners")?);
    let taps = |axis: usize, n: usize| {
        let (m, ratio) = (size[axis], n as f64 / size[axis] as f64);
        let output = |i: usize| match mode {
            "nearest" => vec![(i * n / m, 1.0)],
            "bilinear" => {
                let aligned = (i * (n - 1)) as f64 / (m - 1).max(1) as f64;
                let at = if align_corners == Some(true) {
                    aligned
                } else {
                    ((i as f64 + 0.5) * ratio - 0.5).clamp(0.0, (n - 1) as f64)
                };
                (0..n).map(|cell| (cell, 1.0 - (cell as f64 - at).abs())).filter(|tap| tap.1 > 0.0).collect()
            }
            _ => {
                let cells = i * n / m..((i + 1) * n).div_ceil(m);
                cells.clone().map(|cell| (cell, 1.0 / cells.len() as f64)).collect()
            }
        };
        (0..m).map(output).collect()
    };
    separable(c, taps, |a, b| a + b)
}

pub(super) fn records() -> Vec<Record> {
    const MODES: [(&str, Interpolation); 2] =
        [("nearest", Interpolation::Nearest), ("bilinear", Interpolation::Bilinear)];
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
        Record::new("max_pool2d", |c| c.x(0)?.max_pool2d(pool_options(c)?))
            .small("[1,2,4,4] kernel=[2,2] stride=[2,2] padding=[0,0] ceil_mode=false")
            .small("[2,4,5] kernel=[3,2] stride=[2,1] padding=[1,1] ceil_mode=true")
            .large("[3,35,31,33] kernel=[3,3] padding=[1,1] | [1,67,37,41] kernel=[19,17] stride=[9,8]")
            .exact()
            .same_as(|c| pooling(c, false)),
        Record::new("avg_pool2d", |c| c.x(0)?.avg_pool2d(pool_options(c)?))
            .small("[1,2,4,5] kernel=[3,2] stride=[2,2] padding=[1,0] ceil_mode=true count_include_pad=true")
            .small("[2,3,4] stride=[1,2] padding=[1,1] ceil_mode=false count_include_pad=false")
            .large("[3,35,31,33] kernel=[3,3] padding=[1,1]")
            .same_as(|c| pooling(c, true)),
        op!(adaptive_avg_pool2d(size))
            .small("[1,2,5,3] size=[2,4] | [2,3,4] size=[1,1]")
            .large("[3,35,31,33] size=[7,9]")
            .same_as(|c| resizing(c, "area")),
        Record::new("interpolate", |c| c.x(0)?.interpolate(c.get("size")?, c.choice("mode", MODES)?, c.get("align_corners")?))
            .covers(&["interpolate_dims"])
            .small("[1,2,3,4] size=[5,3] mode=bilinear align_corners=false | [2,2,3] size=[4,5] align_corners=true")
            .small("[1,2,2,3] size=[5,4] mode=nearest")
            .large("[3,35,19,23] size=[41,29] | [3,35,19,23] size=[38,47] mode=nearest")
            .exact_when(|c| c.get("mode") == Ok("nearest"))
            .same_as(|c| resizing(c, c.get("mode")?)),
    ]
}
