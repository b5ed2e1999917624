use super::*;
use crate::Layout;
use crate::settings::{Isa, with_isa, with_threads};
use crate::simd::Float;

const LENS: [usize; 7] = [1, 0, 15, 17, 513, 20_011, 64];
const ADAM: Rule = Rule::Adam { betas: [0.9, 0.99], epsilon: 1e-8, decoupled: true };

fn wave<T: Float>(len: usize, phase: usize) -> Vec<T> {
    (0..len).map(|i| T::from_f64(((i * 7 + phase) as f64).sin())).collect()
}

/// The state after `count` steps, each from `scale` times the same gradients.
fn stepped<T: Float>(rule: &Rule, scale: f64, count: i64, gradients: &[Vec<T>], mut state: Vec<Vec<T>>) -> Vec<Vec<T>> {
    let layouts =
        |arrays: &[Vec<T>]| arrays.iter().map(|x| Layout::contiguous(&[x.len()]).unwrap()).collect::<Vec<_>>();
    let (gradient_layouts, state_layouts) = (layouts(gradients), layouts(&state));
    let gradients: Vec<_> =
        gradients.iter().zip(&gradient_layouts).map(|(x, l)| ArrayRef::new(x, T::DTYPE, l)).collect();
    for count in 1..=count {
        let before = state.clone();
        let old: Vec<_> = before.iter().zip(&state_layouts).map(|(x, l)| ArrayRef::new(x, T::DTYPE, l)).collect();
        let mut new: Vec<_> =
            state.iter_mut().zip(&state_layouts).map(|(x, l)| ArrayMut::new(x, T::DTYPE, l)).collect();
        let steps = vec![Some(Step { rate: 0.01, decay: 0.1, count }); gradients.len()];
        update(rule, scale, &steps, &gradients, &old, &mut new).unwrap();
    }
    state
}

fn plainly(rule: &Rule, gradient: f64, mut value: f64) -> f64 {
    let (mut first, mut second) = (0.0, 0.0);
    for count in 1..=3 {
        let decayed = gradient + 0.1 * value;
        match *rule {
            Rule::Sgd { momentum, nesterov } => {
                first = momentum * first + decayed;
                value -= 0.01 * if nesterov { decayed + momentum * first } else { first };
            }
            Rule::Adam { betas: [a, b], epsilon, decoupled } => {
                let gradient = if decoupled { gradient } else { decayed };
                (first, second) = (a * first + (1.0 - a) * gradient, b * second + (1.0 - b) * gradient * gradient);
                value *= if decoupled { 0.999 } else { 1.0 };
                value -= 0.01 * first / (1.0 - a.powi(count)) / ((second / (1.0 - b.powi(count))).sqrt() + epsilon);
            }
        }
    }
    value
}

fn check<T: Float>(rule: &Rule, tolerance: f64) {
    let gradients = LENS.map(|len| wave::<T>(len, 1));
    let of_parameter = |len| [wave(len, 2)].into_iter().chain(vec![vec![T::ZERO; len]; rule.moments()]);
    let start: Vec<_> = LENS.into_iter().flat_map(of_parameter).collect();
    let end = with_threads(1, || stepped(rule, 0.5, 3, &gradients, start.clone()));
    assert_eq!(end, with_threads(5, || stepped(rule, 0.5, 3, &gradients, start.clone())));
    for (gradients, (start, end)) in gradients.iter().zip(start.iter().zip(&end).step_by(1 + rule.moments())) {
        for ((gradient, start), end) in gradients.iter().zip(start).zip(end) {
            let wanted = plainly(rule, 0.5 * gradient.to_f64(), start.to_f64());
            assert!((end.to_f64() - wanted).abs() < tolerance, "{rule:?}: {end:?} is not {wanted}");
        }
    }
}

#[test]
fn every_rule_follows_its_formula_on_every_instruction_set() {
    let sgd = |momentum, nesterov| Rule::Sgd { momentum, nesterov };
    let coupled = Rule::Adam { betas: [0.8, 0.999], epsilon: 1e-3, decoupled: false };
    for isa in Isa::available() {
        for rule in [sgd(0.0, false), sgd(0.9, false), sgd(0.9, true), ADAM, coupled] {
            with_isa(isa, || check::<f32>(&rule, 5e-7));
            with_isa(isa, || check::<f64>(&rule, 1e-14));
        }
    }
}

#[test]
fn moments_never_become_subnormal_and_nan_is_passed_on() {
    for isa in Isa::available() {
        let state = vec![vec![1f32; 4], vec![1e-3; 4], vec![1e-30; 4]];
        let state = with_isa(isa, || stepped(&ADAM, 1.0, 2500, &[vec![0.0, 1e-40, 1e30, f32::NAN]], state));
        assert!(state.iter().all(|x| x[..3].iter().all(|x| x.is_normal() || *x == 0.0) && x[3].is_nan()), "{state:?}");
    }
}

#[test]
fn the_global_norm_is_accurate_even_where_squares_overflow() {
    for (isa, size) in Isa::available().into_iter().flat_map(|isa| [(isa, 1.0), (isa, 1e25)]) {
        let values = LENS.map(|len| wave::<f32>(len, 0).iter().map(|x| x * size).collect::<Vec<_>>());
        let layouts = LENS.map(|len| Layout::contiguous(&[len]).unwrap());
        let arrays: Vec<_> =
            values.iter().zip(&layouts).map(|(x, layout)| ArrayRef::new(x, Dtype::F32, layout)).collect();
        let wanted = values.iter().flatten().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt();
        let norm = |threads| with_isa(isa, || with_threads(threads, || global_norm(&arrays).unwrap()));
        assert!((norm(1) / wanted - 1.0).abs() < 1e-6 && norm(1) == norm(5));
    }
}
