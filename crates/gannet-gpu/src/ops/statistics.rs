//! Folds of terms that are never stored, and the positions of extremes.

use gannet_kernels::Dtype;
use gannet_kernels::map::compute_type;
use gannet_kernels::math::Function;
use gannet_kernels::reduce::{Fold, Term};

use super::copy::{fill, generate};
use super::lane::lanes_of;
use super::reduce::{Division, Folder, fold};
use crate::ir::{self, Buffer, Type, Value};
use crate::{Array, Result, Script};

/// Of two values with their positions, the one that `kind` picks: NaN before any number, and the first of equals.
/// Of two NaNs it is the last if `last_nan`.
pub fn winner(kind: Fold, last_nan: bool, [a, a_at]: [Value; 2], [b, b_at]: [Value; 2]) -> [Value; 2] {
    let beats = if kind == Fold::Max { a.gt(b) } else { a.lt(b) };
    let is_earlier = a_at.lt(b_at);
    let wins_as_nan = a.is_nan() & (!b.is_nan() | if last_nan { !is_earlier } else { is_earlier });
    let wins = wins_as_nan | beats | (a.eq(b) & is_earlier);
    [wins.select(a, b), wins.select(a_at, b_at)]
}

/// Writes the position along `axis`, which is not empty, of the first extreme or NaN.
pub fn locate(script: &mut Script, kind: Fold, input: Array, axis: usize, output: Array) -> Result {
    let division = Division::new(&input.layout, 1 << axis);
    let combine = |a, b| winner(kind, false, a, b);
    let dtype = compute_type([input.dtype]);
    Folder { dtypes: [dtype, Dtype::I32], identity: [kind.identity(), f64::INFINITY], combine: &combine }.run(
        script,
        division.folds,
        &|at, index| [division.load(input, at, index).to(Type::of(dtype)), index.to(Type::I32)],
        &|at, [_, index]| {
            let (buffer, position) = division.result(output, at);
            buffer.store(position, index);
        },
    )
}

/// Sums over `axes` the `term` of each float's distance from its centre. The centres broadcast to `output`. Any
/// `factors` have its shape, and scale both ends of a distance.
pub fn sum_terms(
    script: &mut Script,
    term: Term,
    [input, centres]: [Array; 2],
    factors: Option<Array>,
    axes: u8,
    output: Array,
) -> Result {
    if input.numel() == 0 {
        return fill(script, 0.0, output);
    }
    let division = Division::new(&input.layout, axes);
    let centres = centres.with_layout(centres.layout.broadcast_to(output.shape()).expect("the op checked it"));
    let element = |at, index| {
        let of_sum = |array| {
            let (buffer, position) = division.result(array, at);
            buffer.load(position)
        };
        let (x, centre) = (division.load(input, at, index), of_sum(centres));
        let distance = match factors.map(of_sum) {
            Some(factor) => x * factor - centre * factor,
            None => x - centre,
        };
        match term {
            Term::Abs => distance.abs(),
            Term::Square => distance * distance,
            Term::Exp => distance.call(Function::Exp, &[]),
        }
    };
    fold(script, (Fold::Sum, input.dtype), division.folds, &element, &|at, total| {
        let (buffer, position) = division.result(output, at);
        buffer.store(position, total);
    })
}

/// Writes the one element `Σ (a - b)² / divisor` of two row-major arrays.
pub fn squared_error(script: &mut Script, [a, b]: [Array; 2], divisor: f64, output: Array) -> Result {
    if a.numel() == 0 {
        return fill(script, 0.0 / divisor, output);
    }
    let element = |_, index| {
        let difference = Buffer::new(a).load(index) - Buffer::new(b).load(index);
        difference * difference
    };
    fold(script, (Fold::Sum, a.dtype), lanes_of([1, a.numel(), 1]), &element, &|_, total| {
        Buffer::new(output).store(0, total / ir::number(divisor, total.ty));
    })
}

/// `output = gradient * factor * (a - b)`, where `gradient` has one element. `output` may be `a` or `b`.
pub fn squared_error_backward(script: &mut Script, [gradient, a, b]: [Array; 3], factor: f64, output: Array) -> Result {
    generate(script, "squared_error_backward", output.numel(), &[output], |flat| {
        let gradient = Buffer::new(gradient).load(0);
        vec![gradient * ir::number(factor, gradient.ty) * (Buffer::new(a).load(flat) - Buffer::new(b).load(flat))]
    })
}
