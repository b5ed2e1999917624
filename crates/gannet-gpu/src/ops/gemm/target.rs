//! What becomes of a product's sums: the bias, the output and the epilogue.

use gannet_kernels::Dtype;

use super::matrices::{Bound, COLUMN, Cursor, ROW};
use super::{Matrices, Multiplication};
use crate::ir::{self, Value};

/// The output, the bias and the epilogue in a kernel.
pub(super) struct Target<'a> {
    out: Bound,
    dtype: Dtype,
    /// The rows and columns of a matrix.
    size: [Value; 2],
    bias: Option<Bound>,
    epilogue: Option<Box<dyn Fn(Value, Value) + 'a>>,
    keeps_result: bool,
}

/// A place in the output, and the same in the bias.
#[derive(Clone, Copy)]
struct Cursors(Cursor, Option<Cursor>);

impl std::ops::Add for Cursors {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0, self.1.zip(other.1).map(|(first, second)| first + second))
    }
}

impl Matrices {
    /// In a kernel, stores `value(row, column)` at each of these rows and columns of the matrix `batch` that it has.
    pub(crate) fn store_grid(&self, batch: Value, lines: [&[Value]; 2], value: impl Fn(usize, usize) -> Value) {
        Target::plain(self).store_grid(batch, lines, value);
    }
}

impl<'a> Target<'a> {
    pub(super) fn new(product: &Multiplication<'a>) -> Self {
        let plain = Self::plain(&product.out);
        Self {
            bias: product.bias.as_ref().map(Matrices::bind),
            epilogue: product.epilogue.map(|epilogue| epilogue.bind()),
            keeps_result: product.epilogue.is_none_or(|epilogue| epilogue.keeps_result),
            ..plain
        }
    }

    /// One that stores its sums as they are.
    fn plain(out: &Matrices) -> Self {
        Self {
            out: out.bind(),
            dtype: out.dtype(),
            size: [ROW, COLUMN].map(|index| ir::size(out.shape()[index])),
            bias: None,
            epilogue: None,
            keeps_result: true,
        }
    }

    fn both(&self, cursor: impl Fn(&Bound) -> Cursor) -> Cursors {
        Cursors(cursor(&self.out), self.bias.as_ref().map(cursor))
    }

    /// Finishes `sum(row, column)` at each of these rows and columns of the matrix `batch` that it has.
    pub(super) fn store_grid(&self, batch: Value, [rows, columns]: [&[Value]; 2], sum: impl Fn(usize, usize) -> Value) {
        let matrix = self.both(|bound| bound.matrix(batch));
        let [height, width] = self.size;
        let along = |index: usize, line: Value| self.both(|bound| bound.along(index, line));
        let columns: Vec<_> = columns.iter().map(|&column| (column.lt(width), along(COLUMN, column))).collect();
        for (row, &line) in rows.iter().enumerate() {
            ir::when(line.lt(height), || {
                let start = matrix + along(ROW, line);
                for (column, &(exists, cursors)) in columns.iter().enumerate() {
                    ir::when(exists, || self.store(start + cursors, sum(row, column)));
                }
            });
        }
    }

    fn store(&self, Cursors(place, in_bias): Cursors, sum: Value) {
        let bias = self.bias.as_ref().zip(in_bias).map(|(bias, cursor)| bias.fetch(cursor, true.into()).value());
        let result = bias.map_or(sum, |bias| sum + bias.to(sum.ty));
        if self.keeps_result {
            self.out.store(place, result);
        }
        if let Some(epilogue) = &self.epilogue {
            // It gets what it would have read from memory.
            epilogue(place.position(), result.cast(self.dtype).pin());
        }
    }
}
