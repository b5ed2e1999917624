//! Kernels under a compiler that rearranges float arithmetic as if it were exact, as those of Metal and DirectX may.

use std::collections::HashMap;
use std::sync::Arc;

use gannet_kernels::{Dtype, Layout, attention, fused, scan};

use super::attention::Problem;
use super::norm::Norm;
use super::testing::logical_device;
use crate::ir::{Binary, Expression, Source, Statement, Type, Unary, Value};
use crate::{Array, Gpu, Result, Script};

/// `body` with differences multiplied out, sums and products joined from the right, and chosen products fused into
/// differences. If it `sees_through_pins`, it is as if there were none.
fn rearranged(body: &[Statement], sees_through_pins: bool) -> Vec<Statement> {
    use Binary::{Add, Mul, Sub};
    let mut result = Vec::new();
    let mut made = HashMap::<Value, Expression>::new();
    for statement in body {
        let &Statement::Let(name @ Value { ty: Type::F32, .. }, mut expression) = statement else {
            result.push(statement.clone());
            continue;
        };
        let mut emit = |expression| {
            let name = Value { ty: Type::F32, source: Source::Named(1_000_000 + result.len() as u32) };
            result.push(Statement::Let(name, expression));
            name
        };
        if let Expression::Binary(Mul, product, c) = expression
            && let Some(&Expression::Binary(Mul, a, b)) = made.get(&product)
        {
            expression = Expression::Binary(Mul, a, emit(Expression::Binary(Mul, b, c)));
        }
        let mut known = expression;
        match expression {
            Expression::Unary(Unary::Pin, x) if sees_through_pins => known = made.get(&x).copied().unwrap_or(known),
            Expression::Binary(op, x, c) => match (made.get(&x), op) {
                (Some(&Expression::Binary(Sub, a, b)), Mul) => {
                    let taken = emit(Expression::Binary(Mul, b, c));
                    expression = Expression::MulAdd(a, c, emit(Expression::Unary(Unary::Neg, taken)));
                }
                (Some(&Expression::Select(condition, chosen, other)), Sub) => {
                    if let Some(&Expression::Binary(Mul, a, b)) = made.get(&chosen) {
                        let fused = product_less([a, b], c, &mut emit);
                        expression = Expression::Select(condition, fused, emit(Expression::Binary(Sub, other, c)));
                        known = expression;
                    }
                }
                (Some(&Expression::Binary(Add, a, b)), Add) => {
                    let later = emit(Expression::Binary(Add, b, c));
                    expression = Expression::Binary(Add, a, emit(Expression::Unary(Unary::Pin, later)));
                }
                _ => {}
            },
            _ => {}
        }
        made.insert(name, known);
        result.push(Statement::Let(name, expression));
    }
    result
}

/// `a * b - c` with the product not rounded, also on a device whose `fma` rounds twice.
fn product_less(factors: [Value; 2], c: Value, emit: &mut impl FnMut(Expression) -> Value) -> Value {
    let mut pinned = |op, a, b| {
        let result = emit(Expression::Binary(op, a, b));
        emit(Expression::Unary(Unary::Pin, result))
    };
    // The upper 12 bits of each and the rest, whose products are exact.
    let [a, b] = factors.map(|x| {
        let scaled = pinned(Binary::Mul, x, Value::constant(4097.0, Type::F32));
        let rest = pinned(Binary::Sub, scaled, x);
        let high = pinned(Binary::Sub, scaled, rest);
        [high, pinned(Binary::Sub, x, high)]
    });
    let terms = [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(left, right)| pinned(Binary::Mul, a[left], b[right]));
    let first = pinned(Binary::Sub, terms[0], c);
    terms[1..].iter().fold(first, |sum, &term| pinned(Binary::Add, sum, term))
}

type Kernels<'a> = &'a dyn Fn(&mut Script, Array, Array) -> Result;

/// What `kernels` make of `input`, in an output of the same shape.
fn result(
    gpu: &'static Gpu,
    shape: &[usize],
    input: &[f32],
    kernels: Kernels,
    sees_through_pins: Option<bool>,
) -> Vec<f32> {
    let mut script = Script::new(gpu);
    let [x, out] = [(); 2].map(|()| script.given(Dtype::F32, Layout::contiguous(shape).unwrap()).unwrap());
    kernels(&mut script, x, out).unwrap();
    if let Some(sees_through_pins) = sees_through_pins {
        for launch in script.launches_mut() {
            let kernel = Arc::get_mut(&mut launch.kernel).unwrap();
            kernel.body = rearranged(&kernel.body, sees_through_pins);
        }
    }
    let memories = [(); 2].map(|()| gpu.upload(bytemuck::cast_slice(input)).unwrap());
    let mut found = input.to_vec();
    gpu.run(&script, &[memories[0].at(0), memories[1].at(0)]).unwrap();
    gpu.download(memories[1].at(0), bytemuck::cast_slice_mut(&mut found)).unwrap();
    found
}

/// Checks that only the pins keep the result from changing by a thousandth.
fn assert_pinned(shape: &[usize], input: &[f32], kernels: Kernels) {
    let Some(gpu) = logical_device() else { return };
    let [written, pinned, unpinned] =
        [None, Some(false), Some(true)].map(|mode| result(gpu, shape, input, kernels, mode));
    let is_close = |found: &[f32]| found.iter().zip(&written).all(|(a, b)| (a - b).abs() <= 1e-3 * b.abs().max(1.0));
    assert!(is_close(&pinned), "{pinned:?} is not {written:?}");
    assert!(!is_close(&unpinned), "the compiler did no harm to {written:?}");
}

#[test]
fn a_norm_takes_a_large_mean_away_first() {
    let input: Vec<_> = (0..8).map(|at| 1e6 + at as f32).collect();
    assert_pinned(&[1, 8], &input, &|script, x, out| {
        Norm { params: fused::norm::Params { centred: true, eps: 1e-5 }, x, gain: None }.forward(script, None, out)
    });
}

#[test]
fn attention_takes_a_large_score_away_from_itself() {
    assert_pinned(&[1, 1, 2, 2], &[1.7e5, 3.1e5, 2.3e5, -0.9e5], &|script, x, out| {
        let problem = Problem::new(&[x, x, x], attention::Params { causal: false, scale: 0.7 }, None);
        let logs = script.scratch(Dtype::F32, &[1, 1, 2])?;
        super::attention::forward(script, &problem, out, logs)
    });
}

#[test]
fn a_running_sum_keeps_a_small_term_after_two_that_cancel() {
    let input = [1e8, -1e8, 1.0, 0.0].repeat(16);
    assert_pinned(&[64], &input, &|script, x, out| super::scan::scan(script, scan::Rule::Sum, &[x], 0, false, out));
}
