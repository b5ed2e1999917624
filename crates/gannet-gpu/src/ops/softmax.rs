//! Softmax and its logarithm, on dense arrays whose rows lie one after another.

use gannet_kernels::math::Function;

use super::rows::{Row, Rows, probability};
use crate::ir::{Buffer, Value};
use crate::{Array, Result, Script};

/// The row's largest logit, and the sum of `exp(logit - largest)`.
pub(super) fn normaliser(row: &mut Row, logits: &Buffer) -> (Value, Value) {
    let largest = row.largest(logits);
    (largest, row.sums(|row, column| [probability(row.load(logits, column) - largest)])[0])
}

/// The softmax of each run of `width` elements, or its logarithm. `output` may be `x`.
pub fn forward(script: &mut Script, logarithm: bool, x: Array, width: usize, output: Array) -> Result {
    Rows::of(x, width).run(script, "softmax", &|row| {
        let x = Buffer::new(x);
        let (largest, sum) = normaliser(row, &x);
        let of_sum = if logarithm { sum.call(Function::Log, &[]) } else { row.float(1.0) / sum };
        row.each(output, |column| {
            let shifted = row.load(&x, column) - largest;
            if logarithm { shifted - of_sum } else { probability(shifted) * of_sum }
        });
    })
}

/// The gradient of [`forward`] from its result `y` and the gradient `dy` of that. `dx` may be either of them.
pub fn backward(script: &mut Script, logarithm: bool, [dy, y]: [Array; 2], width: usize, dx: Array) -> Result {
    Rows::of(y, width).run(script, "softmax_backward", &|row| {
        let (dy, y) = (Buffer::new(dy), Buffer::new(y));
        // A row that no gradient reached gets none, even if it is NaN.
        let times = |factor: Value, other: Value| factor.ne(0).select(factor * other, 0);
        let [total] = row.sums(|row, column| {
            let dy = row.load(&dy, column);
            [if logarithm { dy } else { row.load(&y, column) * dy }]
        });
        row.each(dx, |column| {
            let (dy, y) = (row.load(&dy, column), row.load(&y, column));
            if logarithm { dy - times(total, probability(y)) } else { y * (dy - total) }
        });
    })
}
