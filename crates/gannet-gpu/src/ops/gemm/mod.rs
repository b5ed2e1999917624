//! Matrix products.
//!
//! | Product | Kernel |
//! |---|---|
//! | One that the vendor's library takes | `library` |
//! | At most 8 rows or columns | `thin`: a team of threads streams each line of the large factor |
//! | Half floats or TF32, with NVIDIA's tensor cores | `tensor` |
//! | Floats, with cooperative matrices | `cooperative` |
//! | Any other | `tiled`: panels in shared memory and sums in registers, in a tile that `tune` picks |
//!
//! When there is too little output to fill a card, the depth is cut into parts whose sums a second pass adds. The
//! order of an element's terms follows from the shapes and layouts alone.

mod cooperative;
mod epilogue;
mod fragments;
mod library;
mod matrices;
mod panel;
mod target;
mod tensor;
#[cfg(test)]
mod tests;
mod thin;
mod tiled;
mod tune;

pub use epilogue::Epilogue;
pub(crate) use fragments::{Copier, SharedTile, Side, WarpSums, pipeline};
use gannet_kernels::reduce::Fold;
use gannet_kernels::{Dims, Dtype, Layout};
use matrices::BATCH;
pub(crate) use matrices::{COLUMN, ROW};
pub use matrices::{Digit, Matrices, Window};
pub(crate) use panel::{Loader, Panel};
use target::Target;
use tiled::{TILES, Tile};

use super::reduce::{self, Folds};
use crate::ir::{self, Type, Value};
use crate::{Array, Error, Result, Script};

/// The most rows or columns of a product that gains nothing from tiles.
pub(super) const THIN: usize = 8;

/// `out = a @ b + bias` over the last two axes, with the others broadcast.
pub fn matmul(script: &mut Script, a: Array, b: Array, bias: Option<Array>, out: Array) -> Result {
    Multiplication::of(a, b, bias, out)?.run(script)
}

/// `out = left @ right + bias`, for batches of one size. Half floats are summed in `f32`.
#[derive(Clone)]
pub struct Multiplication<'a> {
    /// The left factor.
    pub left: Matrices,
    /// The right factor.
    pub right: Matrices,
    /// What is added, in the shape of the result.
    pub bias: Option<Matrices>,
    /// The result.
    pub out: Matrices,
    /// What follows. The result is then all of its array.
    pub epilogue: Option<&'a Epilogue<'a>>,
}

impl Multiplication<'_> {
    /// The work of [`matmul`].
    pub fn of(a: Array, b: Array, bias: Option<Array>, out: Array) -> Result<Self> {
        let stretched = |x: Array, matrix: &[usize]| {
            let shape: Dims = out.shape()[..out.layout.rank() - 2].iter().chain(matrix).copied().collect();
            let layout = x.layout.broadcast_to(&shape).ok_or(Error::OutOfMemory(usize::MAX))?;
            Ok(Matrices::of(x.with_layout(layout)))
        };
        let matrix = |x: &Array| [x.shape()[x.layout.rank() - 2], x.shape()[x.layout.rank() - 1]];
        let bias = bias.map(|bias| stretched(bias, &matrix(&out))).transpose()?;
        let left = stretched(a, &matrix(&a))?;
        let right = stretched(b, &matrix(&b))?;
        let out = Matrices::of(out);
        if !right.repeats(BATCH) {
            return Ok(Self { left, right, bias, out, epilogue: None });
        }
        let bias = bias.as_ref().map(Matrices::stacked);
        Ok(Self { left: left.stacked(), right: right.first(), bias, out: out.stacked(), epilogue: None })
    }

    /// Appends the launches.
    pub fn run(self, script: &mut Script) -> Result {
        let [batch, rows, columns] = self.out.shape();
        if batch * rows * columns == 0 {
            return Ok(());
        }
        if let Some(epilogue) = self.epilogue {
            let own = [&self.left, &self.right].into_iter().chain(&self.bias).map(Matrices::array);
            if !script.can_bind(own.chain(epilogue.arrays())) || !epilogue.is_short() {
                Self { epilogue: None, ..self }.run(script)?;
                return epilogue.run(script);
            }
        }
        if self.left.is_empty() || self.right.is_empty() {
            let zero = Value::constant(0.0, self.sum_type());
            return script.for_each("empty_product", batch * rows * columns, |flat| self.finish(flat, zero));
        }
        if library::run(script, &self)? {
            return Ok(());
        }
        if rows.min(columns) <= THIN {
            return thin::run(script, self);
        }
        if tensor::run(script, &self)? || cooperative::run(script, &self)? {
            return Ok(());
        }
        let tile = tune::tile_for(script.gpu(), &self);
        self.run_tiled(script, tile, Panel::unrolled_on(script.gpu()))
    }

    /// Appends the launches of the tiled kernel, with a `tile` that fits the device. No operand is empty.
    fn run_tiled(&self, script: &mut Script, tile: Tile, unrolled: u32) -> Result {
        self.in_parts(script, tiled::span(self), |script, parts| tiled::launch(script, parts, tile, unrolled))
    }

    fn depth(&self) -> usize {
        self.left.shape()[COLUMN]
    }

    /// Both factors with their terms as columns.
    fn factors(&self) -> [Matrices; 2] {
        [self.left.clone(), self.right.clone().transposed()]
    }

    fn sum_type(&self) -> Type {
        Type::of(self.out.dtype())
    }

    fn transposed(self) -> Self {
        let (left, right) = (self.right.transposed(), self.left.transposed());
        Self { left, right, bias: self.bias.map(Matrices::transposed), out: self.out.transposed(), ..self }
    }

    /// Stores the result that comes `flat`-th in row-major order.
    fn finish(&self, flat: Value, sum: Value) {
        let place = ir::unravel(flat, &self.out.shape());
        Target::new(self).store_grid(place[BATCH], [&[place[ROW]], &[place[COLUMN]]], |_, _| sum);
    }

    /// Has `launch` sum each `span` of the depth apart, and adds those sums if there are several.
    fn in_parts(&self, script: &mut Script, span: usize, launch: impl FnOnce(&mut Script, &Parts) -> Result) -> Result {
        let count = self.depth().div_ceil(span);
        let [batch, rows, columns] = self.out.shape();
        if count == 1 {
            return launch(script, &Parts { product: self, span, count });
        }
        let dtype = match self.out.dtype() {
            Dtype::F16 | Dtype::BF16 => Dtype::F32,
            dtype => dtype,
        };
        let sums = script.scratch(dtype, &[count, batch, rows, columns])?;
        let product = &Self { bias: None, out: Matrices::of(sums), epilogue: None, ..self.clone() };
        launch(script, &Parts { product, span, count })?;
        let folds = Folds { count: batch * rows * columns, len: count, along_memory: false };
        let sum = |flat: Value, part: Value| ir::Buffer::new(sums).load(part * ir::size(folds.count) + flat);
        reduce::fold(script, (Fold::Sum, dtype), folds, &sum, &|flat, sum| {
            self.finish(flat, sum.to(self.sum_type()));
        })
    }
}

/// A product whose depth is cut into parts. Its output has a batch for each part, one after another.
struct Parts<'a> {
    product: &'a Multiplication<'a>,
    span: usize,
    count: usize,
}

impl Parts<'_> {
    /// Where `part` starts and ends.
    fn range(&self, part: Value) -> (Value, Value) {
        let span = ir::size(self.span);
        let depth = ir::size(self.product.depth());
        let first = part * span;
        (first, (first + span).min(depth))
    }
}

/// Whether to use the kernel that `fast` writes: it must give the tiled kernel's bits on a product that is exact. The
/// terms of each factor are neighbours if `along_depth`, and the left one's elements are multiples of `unit`.
fn passes_trial(
    script: &Script,
    name: &str,
    (dtype, unit): (Dtype, f64),
    along_depth: [bool; 2],
    fast: &dyn Fn(&mut Script, &Multiplication) -> Result,
) -> bool {
    // No size is a multiple of a tile's.
    let [rows, depth, columns] = [136, 104, 72];
    let layout =
        |shape: [usize; 2], row_major: bool| Layout::ordered(&shape, if row_major { &[0, 1] } else { &[1, 0] });
    script.passes_trial(name, 0.0, &|script| {
        let a = script.sample(dtype, layout([rows, depth], along_depth[0]), unit)?;
        let b = script.sample(dtype, layout([depth, columns], !along_depth[1]), 1.0)?;
        let out = script.scratch(Dtype::F32, &[rows, columns])?;
        let product = Multiplication::of(a, b, None, out)?;
        // Inside a trial, this only tells which of the two kernels is being written.
        if passes_trial(script, name, (dtype, unit), along_depth, fast) {
            fast(script, &product)?;
        } else {
            product.run_tiled(script, TILES[1], Panel::unrolled_on(script.gpu()))?;
        }
        Ok(vec![out])
    })
}
