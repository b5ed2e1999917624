//! Pooling and resizing, with their derivatives.

use gannet_core::ir::base::Length;
use gannet_core::ir::kernels::window::{Sampling, Slide};
use gannet_core::ir::{self, fixed_length};
use gannet_core::ops::{MaxPool, PadMode, PoolRole, Resample};
use gannet_core::{Dtype, Result, Tensor};

use super::shape::scatter;
use super::{broadcast, image_lengths, lengths, reshaped};
use crate::export::draft::{Value, int, ints, text};
use crate::export::recorder::Recorder;
use crate::host;

/// Whether an axis of `len` has `count` windows when it is padded alike at both ends.
fn has_symmetric_padding(Slide { size, stride, padding }: Slide, len: Length, count: Length) -> bool {
    (len + 2 * padding - size) / stride + 1 == count
}

/// The padding after an axis of `len` that gives `count` windows.
fn padding_after(slide: Slide, len: Length, count: Length) -> usize {
    if has_symmetric_padding(slide, len, count) {
        return slide.padding;
    }
    if !count.is_open() && !len.is_open() {
        return ((count.example() - 1) * slide.stride + slide.size).saturating_sub(len.example() + slide.padding);
    }
    // In ceil mode a last window may hang over the end, if it begins in the image.
    (slide.padding + slide.stride - 1).min(slide.size - 1)
}

/// In a draft, positions count the pixels of an image, where gannet's own count the cells of a window.
pub(super) fn max_pool(to: &Recorder, op: &MaxPool, x: &[Tensor]) -> Result<Vec<Value>> {
    let [batch, channels, height, width] = image_lengths(&x[0]);
    if op.role == PoolRole::Choose {
        let after = [0, 1].map(|axis| padding_after(op.slides[axis], image_lengths(&x[0])[2 + axis], op.size[axis]));
        let attributes = [
            ints("kernel_shape", &op.slides.map(|slide| slide.size)),
            ints("strides", &op.slides.map(|slide| slide.stride)),
            ints("pads", &[op.slides.map(|slide| slide.padding), after].concat()),
        ];
        let pooled = to.node_with("MaxPool", &to.values(x)?, &attributes);
        let positions = [to.second(Dtype::I64), to.count(height * width)?];
        return Ok(vec![pooled, to.node("Mod", &positions)]);
    }
    let image = if op.role == PoolRole::Unpool { op.size } else { [height, width] };
    let [.., rows, columns] = image_lengths(&x[1]);
    let positions = match ir::symbol(&x[1]) {
        Some(_) => to.tensor(to.value(&x[1])?, &lengths(&x[1]))?,
        None => {
            let [batch, channels, height, width] = [batch, channels, image[0], image[1]].map(fixed_length);
            let pixels =
                host::table(&[height, width], |pixel| pixel as f64)?.broadcast_to(&[batch, channels, height, width])?;
            let pick = MaxPool { role: PoolRole::Pick, size: [rows, columns], ..*op };
            ir::apply(pick, &[&pixels, &x[1]])?.cast(Dtype::I64)?
        }
    };
    let positions = reshaped(&positions, &[batch, channels, rows * columns])?;
    let values = reshaped(&x[0], &[batch, channels, height * width])?;
    let flat = match op.role {
        PoolRole::Unpool => {
            let zeros = broadcast(&host::number(0.0, &x[0])?, &[batch, channels, image[0] * image[1]])?;
            scatter(to, 2, true, [&zeros, &positions, &values])?
        }
        _ => to.value(&values.gather(2, &positions)?)?,
    };
    Ok(vec![to.reshape(flat, &[batch, channels, op.size[0], op.size[1]])?])
}

pub(super) fn resample(to: &Recorder, op: &Resample, x: &Tensor) -> Result<Value> {
    let [batch, channels, height, width] = image_lengths(x);
    let [rows, columns] = op.size;
    let average = |slides: [Slide; 2], counts_padding: bool| {
        let [down, across] = slides.map(|slide| slide.padding);
        let overhangs =
            !(has_symmetric_padding(slides[0], height, rows) && has_symmetric_padding(slides[1], width, columns));
        let attributes = [
            ints("kernel_shape", &slides.map(|slide| slide.size)),
            ints("strides", &slides.map(|slide| slide.stride)),
            ints("pads", &[down, across, down, across]),
            int("count_include_pad", counts_padding.into()),
        ];
        // Runtimes differ on the windows of `ceil_mode`.
        (!overhangs).then(|| Ok(to.node_with("AveragePool", &[to.value(x)?], &attributes)))
    };
    let resize = |mode: &str, coordinates: &str| {
        let attributes =
            [text("mode", mode), text("coordinate_transformation_mode", coordinates), text("nearest_mode", "floor")];
        let inputs = || Ok([to.value(x)?, to.absent(), to.absent(), to.shape(&[batch, channels, rows, columns])?]);
        Some(inputs().map(|inputs| to.node_with("Resize", &inputs, &attributes)))
    };
    // How many times `whole` holds `part`, if that is one whole number at all lengths.
    let ratio = |whole: Length, part: Length| ir::dim_of(whole / part).known().filter(|&ratio| part * ratio == whole);
    let block = |len: Length, count: Length| ratio(len, count).map(|size| Slide { size, stride: size, padding: 0 });
    let standard = match op.samplings {
        _ if op.transposed => None,
        [Sampling::Mean { slide: down, counts_padding }, Sampling::Mean { slide: across, counts_padding: also }] => {
            average([down, across], counts_padding).filter(|_| counts_padding == also)
        }
        [Sampling::Area, Sampling::Area] if op.size == [Length::ONE; 2] => {
            Some(to.value(x).map(|x| to.node("GlobalAveragePool", &[x])))
        }
        [Sampling::Area, Sampling::Area] => {
            block(height, rows).zip(block(width, columns)).and_then(|slides| average(slides.into(), false))
        }
        // At other ratios a runtime's rounding may choose the neighbour.
        [Sampling::Nearest, Sampling::Nearest] if ratio(rows, height).and(ratio(columns, width)).is_some() => {
            resize("nearest", "asymmetric")
        }
        [down @ Sampling::Linear { align_corners }, across]
            if down == across && rows.example() > 1 && columns.example() > 1 =>
        {
            resize("linear", if align_corners { "align_corners" } else { "half_pixel" })
        }
        _ => None,
    };
    standard.unwrap_or_else(|| to.value(&by_taps(op, 1, &by_taps(op, 0, x)?)?))
}

/// The resampling along one axis of the images, as a weighted sum of the inputs that each output looks up.
fn by_taps(op: &Resample, along: usize, x: &Tensor) -> Result<Tensor> {
    let axis = 2 + along;
    let inputs = fixed_length(image_lengths(x)[2 + along]);
    let outputs = fixed_length(op.size[along]);
    // What the op does to each input alone gives its weights.
    let alone =
        Resample { samplings: [Sampling::Nearest, op.samplings[along]], size: [Length::ONE, outputs.into()], ..*op };
    let units = host::table(&[inputs, 1, 1, inputs], |place| f64::from(place / inputs == place % inputs))?;
    let matrix = ir::apply(alone, &[&units])?.to_vec::<f64>()?;
    let taps_of = |output: usize| {
        let all = (0..inputs).map(|input| (input, matrix[input * outputs + output]));
        all.filter(|tap| tap.1 != 0.0).collect::<Vec<_>>()
    };
    let taps: Vec<_> = (0..outputs).map(taps_of).collect();
    let most = taps.iter().map(Vec::len).fold(1, usize::max);
    // Spare taps look up a zero after the inputs, as a weight of zero would not hide an infinity.
    let tap = |place: usize| taps[place / most].get(place % most).copied().unwrap_or((inputs, 0.0));
    let widths: Vec<_> = (0..4).map(|other| [0, usize::from(other == axis)]).collect();
    let index = host::table(&[outputs * most], |place| tap(place).0 as i64)?;
    let found = x.pad(&widths, PadMode::Constant(0.0))?.index_select(axis as isize, &index)?;
    let mut shape = lengths(x).to_vec();
    shape.splice(axis..=axis, [outputs.into(), most.into()]);
    let weights = host::table(&[outputs, most, 1][..3 - along], |place| tap(place).1)?.cast(x.dtype())?;
    reshaped(&found, &shape)?.mul(&weights)?.sum(Some(&[axis as isize + 1]), false)
}
