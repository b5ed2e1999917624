//! Max pooling, and the two linear maps that its choices define.
//!
//! A choice is stored as a position: the cell's number, in row-major order, within its window cut to the image.

use gannet_kernels::Dtype;
use gannet_kernels::reduce::Fold;
use gannet_kernels::window::Slide;

use super::{Pixel, Windows, cells, size_of};
use crate::ir::{self, Buffer, Type, Value};
use crate::ops::reduce::Folder;
use crate::ops::statistics::winner;
use crate::{Array, Result, Script};

/// The largest height and width of a window in `images`.
fn extent(slides: [Slide; 2], images: Array) -> [usize; 2] {
    [0, 1].map(|axis| slides[axis].size.min(size_of(images)[axis]))
}

/// The first cell of the window at `place`.
fn corner(slides: [Slide; 2], images: Array, place: [Value; 2]) -> [Value; 2] {
    [0, 1].map(|axis| cells(slides[axis], place[axis], size_of(images)[axis])[0])
}

fn choice(slides: [Slide; 2], images: Array, [top, left]: [Value; 2], [y, x]: [Value; 2]) -> Value {
    (y - top) * ir::size(extent(slides, images)[1]) + (x - left)
}

/// The largest value in each window of `x`, and its position: the first of equals, or the last NaN.
pub fn max_pool(script: &mut Script, x: Array, [pooled, positions]: [Array; 2], slides: [Slide; 2]) -> Result {
    let span = |axis: usize, index| cells(slides[axis], index, size_of(x)[axis]);
    let combine = |a, b| winner(Fold::Max, true, a, b);
    let identity = [f64::NEG_INFINITY, f64::INFINITY];
    Windows { of: pooled, most: extent(slides, x), span: &span }.fold(
        script,
        &Folder { dtypes: [x.dtype, Dtype::I32], identity, combine: &combine },
        &|pixel, corner, cell| {
            [Buffer::new(x).load(pixel.position(x, cell)), choice(slides, x, corner, cell).to(Type::I32)]
        },
        &|at, [largest, position]| {
            Buffer::new(pooled).store(at, largest);
            Buffer::new(positions).store(at, position);
        },
    )
}

/// The value of `x` at the given position in each window.
pub fn pick(script: &mut Script, [x, positions]: [Array; 2], pooled: Array, slides: [Slide; 2]) -> Result {
    script.for_each("pick", pooled.numel(), |at| {
        let pixel = Pixel::at(pooled, at);
        let [top, left] = corner(slides, x, pixel.place);
        let within = ir::unravel(Buffer::new(positions).load(at).to(Type::U32), &extent(slides, x));
        Buffer::new(pooled).store(at, Buffer::new(x).load(pixel.position(x, [top + within[0], left + within[1]])));
    })
}

/// The transpose of [`pick`]: each cell of `x` is the sum of `pooled` over the windows that chose it.
pub fn unpool(script: &mut Script, [pooled, positions]: [Array; 2], x: Array, slides: [Slide; 2]) -> Result {
    let counts = size_of(pooled);
    let holding = |axis: usize, cell: Value| {
        let [size, stride, padding] = [slides[axis].size, slides[axis].stride, slides[axis].padding].map(ir::size);
        let padded = cell + padding;
        [padded.ge(size).select((padded - size) / stride + 1, 0), (padded / stride + 1).min(ir::size(counts[axis]))]
    };
    let most = [0, 1].map(|axis| slides[axis].size.div_ceil(slides[axis].stride).min(counts[axis]));
    Windows { of: x, most, span: &holding }.sum(script, &|pixel, window| {
        let at = pixel.position(pooled, window);
        let own = choice(slides, x, corner(slides, x, window), pixel.place);
        Buffer::new(positions).load(at).to(Type::U32).eq(own).select(Buffer::new(pooled).load(at), 0)
    })
}
