//! Matrix products.
//!
//! | Product | Kernel |
//! |---|---|
//! | One that the vendor's library takes | The library's |
//! | At most 8 rows or columns | `thin`: a team of threads streams each line of the large factor |
//! | Any other | `tiled`: panels in shared memory and sums in registers, in a tile that `tune` picks |
//!
//! When there is too little output to fill a card, the depth is cut into parts whose sums a second pass adds. The
//! order of an element's terms follows from the shapes and layouts alone.

mod matrices;
mod panel;
#[cfg(test)]
mod tests;
mod thin;
mod tiled;
mod tune;

use gannet_kernels::reduce::Fold;
use gannet_kernels::{Dims, Dtype};
use matrices::{BATCH, Bound, Cursor};
pub(crate) use matrices::{COLUMN, ROW};
pub use matrices::{Digit, Matrices, Window};
pub(crate) use panel::{Loader, Panel};
use tiled::{TILES, Tile};

use super::reduce::{self, Folds};
use crate::ir::{self, Type, Value};
use crate::{Array, Error, Product, Result, Script};

/// The most rows or columns of a product that gains nothing from tiles.
const THIN: usize = 8;

/// `out = a @ b + bias` over the last two axes, with the others broadcast.
pub fn matmul(script: &mut Script, a: Array, b: Array, bias: Option<Array>, out: Array) -> Result {
    Multiplication::of(a, b, bias, out)?.run(script)
}

/// `out = left @ right + bias`, for batches of one size. Half floats are summed in `f32`.
#[derive(Debug, Clone)]
pub struct Multiplication {
    /// The left factor.
    pub left: Matrices,
    /// The right factor.
    pub right: Matrices,
    /// What is added, in the shape of the result.
    pub bias: Option<Matrices>,
    /// The result.
    pub out: Matrices,
}

impl Multiplication {
    /// The work of [`matmul`].
    pub fn of(a: Array, b: Array, bias: Option<Array>, out: Array) -> Result<Self> {
        let stretched = |x: Array, matrix: &[usize]| {
            let shape: Dims = out.shape()[..out.layout.rank() - 2].iter().chain(matrix).copied().collect();
            let layout = x.layout.broadcast_to(&shape).ok_or(Error::OutOfMemory(usize::MAX))?;
            Ok(Matrices::of(x.with_layout(layout)))
        };
        let matrix = |x: &Array| [x.shape()[x.layout.rank() - 2], x.shape()[x.layout.rank() - 1]];
        let bias = bias.map(|bias| stretched(bias, &matrix(&out))).transpose()?;
        let (left, right, out) = (stretched(a, &matrix(&a))?, stretched(b, &matrix(&b))?, Matrices::of(out));
        Ok(match right.repeats(BATCH) {
            true => {
                let bias = bias.as_ref().map(Matrices::stacked);
                Self { left: left.stacked(), right: right.first(), bias, out: out.stacked() }
            }
            false => Self { left, right, bias, out },
        })
    }

    /// Appends the launches.
    pub fn run(self, script: &mut Script) -> Result {
        let [batch, rows, columns] = self.out.shape();
        if batch * rows * columns == 0 {
            return Ok(());
        }
        if self.left.is_empty() || self.right.is_empty() {
            let zero = Value::constant(0.0, self.sum_type());
            return script.for_each("empty_product", batch * rows * columns, |flat| self.finish(flat, zero));
        }
        if self.as_product().is_some_and(|product| script.try_product(product)) {
            return Ok(());
        }
        if rows.min(columns) <= THIN {
            return thin::run(script, self);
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

    fn sum_type(&self) -> Type {
        Type::of(self.out.dtype())
    }

    fn transposed(self) -> Self {
        let (left, right) = (self.right.transposed(), self.left.transposed());
        Self { left, right, bias: self.bias.map(Matrices::transposed), out: self.out.transposed() }
    }

    /// As a vendor's library takes it.
    fn as_product(&self) -> Option<Product> {
        let bias = match &self.bias {
            Some(bias) => {
                let bias = bias.as_array().filter(|_| bias.repeats(BATCH) && bias.repeats(ROW))?;
                Some(bias.with_layout(bias.layout.permute(&[COLUMN])))
            }
            None => None,
        };
        Some(Product { a: self.left.as_array()?, b: self.right.as_array()?, bias, out: self.out.as_array()? })
    }

    /// Stores the result that comes `flat`-th in row-major order.
    fn finish(&self, flat: Value, sum: Value) {
        let (place, target) = (ir::unravel(flat, &self.out.shape()), Target::new(self));
        target.store(target.row(target.matrix(place[BATCH]), place[ROW]), target.column(place[COLUMN]), sum);
    }

    /// Has `launch` sum each `span` of the depth apart, and adds those sums if there are several.
    fn in_parts(&self, script: &mut Script, span: usize, launch: impl FnOnce(&mut Script, &Parts) -> Result) -> Result {
        let (count, [batch, rows, columns]) = (self.depth().div_ceil(span), self.out.shape());
        if count == 1 {
            return launch(script, &Parts { product: self, span, count });
        }
        let dtype = match self.out.dtype() {
            Dtype::F16 | Dtype::BF16 => Dtype::F32,
            dtype => dtype,
        };
        let sums = script.scratch(dtype, &[count, batch, rows, columns])?;
        let product = &Self { bias: None, out: Matrices::of(sums), ..self.clone() };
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
    product: &'a Multiplication,
    span: usize,
    count: usize,
}

impl Parts<'_> {
    /// Where `part` starts and ends.
    fn range(&self, part: Value) -> (Value, Value) {
        let (span, depth) = (ir::size(self.span), ir::size(self.product.depth()));
        let first = part * span;
        (first, (first + span).min(depth))
    }
}

/// The output and the bias in a kernel. Its cursors come in pairs, one for each.
struct Target {
    out: Bound,
    bias: Option<Bound>,
}

type Cursors = (Cursor, Option<Cursor>);

impl Target {
    fn new(product: &Multiplication) -> Self {
        Self { out: product.out.bind(), bias: product.bias.as_ref().map(Matrices::bind) }
    }

    fn both(&self, cursor: impl Fn(&Bound) -> Cursor) -> Cursors {
        (cursor(&self.out), self.bias.as_ref().map(cursor))
    }

    fn matrix(&self, batch: Value) -> Cursors {
        self.both(|bound| bound.matrix(batch))
    }

    fn row(&self, matrix: Cursors, row: Value) -> Cursors {
        Self::joined(matrix, self.both(|bound| bound.along(ROW, row)))
    }

    fn column(&self, column: Value) -> Cursors {
        self.both(|bound| bound.along(COLUMN, column))
    }

    fn joined(first: Cursors, second: Cursors) -> Cursors {
        (first.0 + second.0, first.1.zip(second.1).map(|(first, second)| first + second))
    }

    fn store(&self, row: Cursors, column: Cursors, sum: Value) {
        let (place, in_bias) = Self::joined(row, column);
        let bias = self.bias.as_ref().zip(in_bias).map(|(bias, cursor)| bias.fetch(cursor, true.into()).value());
        self.out.store(place, bias.map_or(sum, |bias| sum + bias.to(sum.ty)));
    }
}
