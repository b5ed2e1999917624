//! Convolution over two axes, its transpose and its weight gradient. Each is a derivative of the other two.
//!
//! Images are `[batch, channels, height, width]` and lie [channels-last](crate::image) in memory. Weights are
//! `[outputs, inputs / groups, height, width]`; they are read at any strides, but fastest in [`WEIGHT_ORDER`].
//! All operands are `F32` or all `F64`. The method depends on the shapes alone:
//!
//! | Shapes | Method |
//! |---|---|
//! | 1 by 1, stride 1, one group | A plain matrix product |
//! | One channel in and out per group | `depthwise`: vectors along the channels |
//! | Other groups narrower than a vector | `merged`: wider groups with block-diagonal weights, then as below |
//! | Few channels out, stride 1 or transposed | `narrow`: one product for all taps, then sums |
//! | 3 by 3, stride 1, enough channels and pixels | `winograd`: 16 products per 2 by 2 outputs, not 36 |
//! | Any other | `direct`: the product's register tile, on patches that are gathered in cache |
//!
//! Otherwise the transpose is one convolution of stride 1 for each remainder of a position by the stride.

mod depthwise;
mod direct;
mod merged;
mod narrow;
mod partials;
mod patches;
mod problem;
mod repair;
mod winograd;

use merged::Merged;
use problem::Problem;

use crate::gemm::{self, Block};
use crate::image::{CHANNELS_LAST, lengths};
use crate::reduce::{Fold, reduce};
use crate::simd::Float;
use crate::{ArrayMut, ArrayRef, Layout, Result, copy, pool};

/// The order in memory, outermost first, of the axes of weight gradients and of the weights that are read fastest.
pub const WEIGHT_ORDER: [usize; 4] = [2, 3, 1, 0];

/// The largest stride, padding or dilation.
pub const MAX_STEP: usize = i32::MAX as usize;

/// How a filter moves over an image, down and across. Output `o` reads `o * stride + tap * dilation - padding`, and
/// zero where that is outside the image; so the padding after an image follows from the size of the output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Geometry {
    /// From 1 to [`MAX_STEP`].
    pub stride: [usize; 2],
    /// The zeros before the image, at most [`MAX_STEP`].
    pub padding: [usize; 2],
    /// From 1 to [`MAX_STEP`].
    pub dilation: [usize; 2],
    /// The number of equal parts of the channels that are convolved apart.
    pub groups: usize,
}

/// Called once for each of some non-empty blocks that cover the output, on the thread that has just finished the
/// block, which it may read and write. The output counts as one matrix with a row per pixel and a column per channel.
pub type Epilogue<'a> = Option<&'a (dyn Fn(Block) + Sync)>;

/// What [`forward`] and [`transposed`] do besides convolving.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// Contiguous values, one added to each channel of the output.
    pub bias: Option<ArrayRef<'a>>,
    /// Further work on the output while it is in cache.
    pub epilogue: Epilogue<'a>,
}

/// `y`, the convolution of `x` with `weights`. Panics if the shapes, layouts or dtypes do not fit.
pub fn forward(x: ArrayRef, weights: ArrayRef, y: ArrayMut, geometry: Geometry, options: Options) -> Result {
    by_float!(y.dtype(), forward_as(x, weights, y, geometry, options))
}

/// `x`, the transpose of [`forward`] applied to `y`. Panics if the shapes, layouts or dtypes do not fit.
pub fn transposed(y: ArrayRef, weights: ArrayRef, x: ArrayMut, geometry: Geometry, options: Options) -> Result {
    by_float!(x.dtype(), transposed_as(y, weights, x, geometry, options))
}

/// The gradients of [`forward`]'s weights, in [`WEIGHT_ORDER`], and bias, given that of its output as `y`.
/// Panics if the shapes, layouts or dtypes do not fit.
pub fn weight_gradient(
    x: ArrayRef,
    y: ArrayRef,
    weights: ArrayMut,
    bias: Option<ArrayMut>,
    geometry: Geometry,
) -> Result {
    by_float!(x.dtype(), weight_gradient_as(x, y, weights, bias, geometry))
}

fn forward_as<T: Float>(x: ArrayRef, weights: ArrayRef, y: ArrayMut, geometry: Geometry, options: Options) -> Result {
    let problem = Problem::<T>::new(x, weights, y.view(), geometry).with_bias(options.bias, y.shape()[1]);
    if y.layout().numel() == 0 {
        return Ok(());
    }
    if problem.is_matrix_product() {
        return multiply(x, weights.with_layout(&weights.layout().permute(&[1, 0])), y, options);
    }
    // SAFETY: the problem was checked against the arrays, and its target is `y`.
    unsafe {
        // A convolution of stride 1 is the transpose of its own transpose.
        let reverse = (geometry.stride == [1, 1] && problem.groups == 1).then(|| problem.phase([0, 0]));
        if let Some(reverse) = reverse.filter(narrow::suits) {
            return narrow::transpose(&reverse, options.epilogue);
        }
        let merged = Merged::filled(&problem, x.as_slice())?;
        convolve(merged.as_ref().map_or(&problem, |merged| &merged.problem), options.epilogue)
    }
}

fn transposed_as<T: Float>(
    y: ArrayRef,
    weights: ArrayRef,
    x: ArrayMut,
    geometry: Geometry,
    options: Options,
) -> Result {
    let [batch, channels, height, width] = lengths(x.view());
    let problem = Problem::<T>::new(x.view(), weights, y, geometry).with_bias(options.bias, channels);
    if x.layout().numel() == 0 {
        return Ok(());
    }
    if problem.is_matrix_product() {
        return multiply(y, weights.with_layout(&weights.layout().permute(&[0, 1])), x, options);
    }
    if narrow::suits(&problem) {
        // SAFETY: the problem was checked against the arrays, and its source is `x`.
        return unsafe { narrow::transpose(&problem, options.epilogue) };
    }
    // SAFETY: the problem was checked against the arrays.
    let merged = unsafe { Merged::filled(&problem, y.as_slice())? };
    let problem = merged.as_ref().map_or(&problem, |merged| &merged.problem);
    let at_once = geometry.stride == [1, 1];
    for row in 0..height.min(geometry.stride[0]) {
        for column in 0..width.min(geometry.stride[1]) {
            let phase = problem.phase([row, column]);
            let finish = |block: Block| {
                // SAFETY: an epilogue has its block to itself.
                unsafe { phase.unpad(&block) };
                options.epilogue.filter(|_| at_once).inspect(|epilogue| epilogue(block));
            };
            // SAFETY: the problem was checked against the arrays, and the target of its phases is `x`.
            unsafe { convolve(&phase, Some(&finish))? };
        }
    }
    if let Some(epilogue) = options.epilogue.filter(|_| !at_once) {
        pool::for_ranges(batch * height * width, channels, |rows| {
            epilogue(Block { batch: 0, rows, columns: 0..channels })
        });
    }
    Ok(())
}

/// # Safety
/// The problem's operands are readable, and its target is writable and not empty.
unsafe fn convolve<T: Float>(problem: &Problem<T>, epilogue: Epilogue) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        if problem.is_depthwise() || problem.terms() == 0 {
            depthwise::convolve(problem, epilogue)
        } else if winograd::suits(problem) {
            winograd::convolve(problem, epilogue)
        } else {
            direct::convolve(problem, epilogue)
        }
    }
}

fn weight_gradient_as<T: Float>(
    x: ArrayRef,
    y: ArrayRef,
    mut weights: ArrayMut,
    mut bias: Option<ArrayMut>,
    geometry: Geometry,
) -> Result {
    let problem = Problem::<T>::new(x, weights.view(), y, geometry);
    assert!(bias.as_ref().is_none_or(|bias| bias.shape() == &y.shape()[1..2]), "the bias does not fit");
    assert!(weights.layout().permute(&WEIGHT_ORDER).is_contiguous(), "{:?} is out of order", weights.layout());
    if problem.pixels() == 0 || weights.layout().numel() == 0 {
        copy::clear(weights)?;
    } else if problem.is_matrix_product() {
        let x_rows = as_rows(x.layout()).swap_axes(0, 1);
        let y_rows = as_rows(y.layout());
        let matrix = weights.layout().permute(&[1, 0]).packed();
        let matrix =
            Layout::strided(matrix.shape(), matrix.strides(), weights.layout().offset()).expect("it is as large");
        gemm::matmul(x.with_layout(&x_rows), y.with_layout(&y_rows), weights.with_layout(&matrix), Default::default())?;
    } else {
        let bias = bias.as_mut().map(ArrayMut::as_mut_slice);
        // SAFETY: the problem was checked against the arrays and is not empty; its weights are `weights`.
        unsafe {
            let Some(mut merged) = Merged::blank(&problem)? else {
                return correlate(&problem, weights.as_mut_slice(), bias);
            };
            correlate(&merged.problem, &mut merged.weights, bias)?;
            merged.for_weights(&problem, |own, original| *original = *own);
        }
        return Ok(());
    }
    bias.map_or(Ok(()), |bias| reduce(Fold::Sum, y.with_layout(&as_rows(y.layout())), 1, bias))
}

/// # Safety
/// The problem's source and target are readable, it is not empty, and the slices are as long as its weights and bias.
unsafe fn correlate<T: Float>(problem: &Problem<T>, weights: &mut [T], mut bias: Option<&mut [T]>) -> Result {
    // SAFETY: the caller's promise.
    unsafe {
        if problem.is_depthwise() {
            return depthwise::correlate(problem, weights, bias);
        }
        if winograd::suits(problem) && winograd::correlate(problem, weights, bias.as_deref_mut())? {
            return Ok(());
        }
        direct::correlate(problem, weights, bias)
    }
}

/// Channels-last images as a matrix with a row per pixel.
fn as_rows(images: &Layout) -> Layout {
    let shape = images.shape();
    images.permute(&CHANNELS_LAST).reshape(&[shape[0] * shape[2] * shape[3], shape[1]]).expect("they are channels-last")
}

fn multiply(images: ArrayRef, matrix: ArrayRef, mut out: ArrayMut, Options { bias, epilogue }: Options) -> Result {
    let (rows, out_rows) = (as_rows(images.layout()), as_rows(out.layout()));
    let options = gemm::Options { bias, epilogue, ..Default::default() };
    gemm::matmul(images.with_layout(&rows), matrix, out.with_layout(&out_rows), options)
}

#[cfg(test)]
pub(crate) mod tests;
