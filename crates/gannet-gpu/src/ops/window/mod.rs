//! Pooling and resizing of `[batch, channels, height, width]` images of `F32` or `F64` that lie channels-last.

mod max;
mod resample;

use gannet_kernels::window::Slide;

pub use max::{max_pool, pick, unpool};
pub use resample::resample;

use super::reduce::{Folder, Folds};
use crate::ir::{self, Buffer, Local, Type, Value};
use crate::{Array, Result, Script};

/// The most cells of a window that one thread takes alone.
const SMALL_WINDOW: usize = 64;

/// The first index and the end of a run along one axis.
type Span = [Value; 2];

/// The cells of window `index` that lie in an axis of `len`.
fn cells(slide: Slide, index: Value, len: usize) -> Span {
    let (start, padding) = (index * ir::size(slide.stride), ir::size(slide.padding));
    [start.max(padding) - padding, (start + ir::size(slide.size - slide.padding)).min(ir::size(len))]
}

fn size_of(images: Array) -> [usize; 2] {
    [images.shape()[2], images.shape()[3]]
}

/// An element of a batch of images.
#[derive(Clone, Copy)]
struct Pixel {
    image: Value,
    channel: Value,
    place: [Value; 2],
}

impl Pixel {
    /// The one at `position` in the memory of `images`.
    fn at(images: Array, position: Value) -> Self {
        let indices = ir::unravel(position, &[0, 2, 3, 1].map(|axis| images.shape()[axis]));
        Self { image: indices[0], channel: indices[3], place: [indices[1], indices[2]] }
    }

    /// The position in `images` of `place` in the same image and channel.
    fn position(self, images: Array, [y, x]: [Value; 2]) -> Value {
        let [channels, height, width] = [1, 2, 3].map(|axis| ir::size(images.shape()[axis]));
        ((self.image * height + y) * width + x) * channels + self.channel
    }
}

/// A rectangle for each element of some images.
struct Windows<'a> {
    /// The images.
    of: Array,
    /// No rectangle is higher or wider than this.
    most: [usize; 2],
    /// A rectangle's extent along an axis, given the element's index there.
    span: &'a dyn Fn(usize, Value) -> Span,
}

impl Windows<'_> {
    /// Folds `term(pixel, corner, cell)` over the cells of each window, and calls `finish` with the pixel's position.
    fn fold<const N: usize>(
        &self,
        script: &mut Script,
        folder: &Folder<N>,
        term: &dyn Fn(Pixel, [Value; 2], [Value; 2]) -> [Value; N],
        finish: &dyn Fn(Value, [Value; N]),
    ) -> Result {
        let open = |position: Value| {
            let pixel = Pixel::at(self.of, position);
            let state: [_; N] =
                std::array::from_fn(|at| Local::new(ir::number(folder.identity[at], Type::of(folder.dtypes[at]))));
            (pixel, [0, 1].map(|axis| (self.span)(axis, pixel.place[axis])), state)
        };
        let set = |state: [Local; N], values: [Value; N]| state.iter().zip(values).for_each(|(a, b)| a.set(b));
        let count = self.of.numel();
        let len = self.most[0] * self.most[1];
        if len <= SMALL_WINDOW {
            return script.for_each("window", count, |position| {
                let (pixel, [[top, bottom], [left, right]], state) = open(position);
                ir::for_range(top, bottom, 1, |y| {
                    ir::for_range(left, right, 1, |x| {
                        set(state, (folder.combine)(state.map(Local::get), term(pixel, [top, left], [y, x])));
                    });
                });
                finish(position, state.map(Local::get));
            });
        }
        let element = |position: Value, index: Value| {
            let (pixel, [[top, bottom], [left, right]], state) = open(position);
            let within = ir::unravel(index, &self.most);
            let (y, x) = (top + within[0], left + within[1]);
            ir::when(y.lt(bottom) & x.lt(right), || set(state, term(pixel, [top, left], [y, x])));
            state.map(Local::get)
        };
        folder.run(script, Folds { count, len, along_memory: self.of.shape()[1] == 1 }, &element, finish)
    }

    /// Sets each element of the images to the sum of `term(pixel, cell)` over its window.
    fn sum(&self, script: &mut Script, term: &dyn Fn(Pixel, [Value; 2]) -> Value) -> Result {
        let folder = Folder { dtypes: [self.of.dtype], identity: [0.0], combine: &|[a], [b]| [a + b] };
        self.fold(script, &folder, &|pixel, _, cell| [term(pixel, cell)], &|position, [sum]| {
            Buffer::new(self.of).store(position, sum);
        })
    }
}
