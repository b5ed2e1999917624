//! A seed gives the CPU's numbers.

use gannet::Dtype::{F32, F64};
use gannet::{ErrorKind, Generator, Result, Tensor, compile, with_default_device};

use crate::support::{assert_same, has_f64, random};

/// Checks three draws in a row, eager and compiled, with the generator's state on the CPU and on the device.
#[track_caller]
fn same_draws(what: &str, exact: bool, draw: impl Fn(&Generator, &Tensor) -> Result<Tensor> + Send + Sync) {
    let (device, operand) = (device!(), random(&[70, 45], F32, 1));
    let moved = operand.to(device).unwrap();
    for home in [operand.device(), device] {
        let (model, generator) =
            (Generator::new(u64::MAX / 7), with_default_device(home, || Generator::new(u64::MAX / 7)));
        let compiled = compile(|x: &[&Tensor]| Ok(vec![draw(&generator, x[0])?]));
        let planned = || compiled.call(&[&moved]).unwrap().remove(0);
        for found in [draw(&generator, &moved).unwrap(), planned(), planned()] {
            assert_same(what, device, &found, &draw(&model, &operand).unwrap(), exact);
        }
    }
}

#[test]
fn integers_and_masks_are_the_same() {
    // The last range rejects a quarter of the proposals.
    for (low, high) in [(-3, 4), (5, 1 << 40), (i64::MIN, 1 << 62)] {
        same_draws("integers", true, |generator, x| generator.integers_like(x, low, high));
    }
    for len in [1, 7, 3000] {
        same_draws("permutation", true, |generator, x| with_default_device(x.device(), || generator.permutation(len)));
    }
    same_draws("bernoulli", true, |generator, x| generator.bernoulli(x));
    same_draws("dropout", true, |generator, x| x.dropout(0.3, generator));
    same_draws("categorical", true, |generator, x| generator.categorical(&x.relu()?.log()?));
}

#[test]
fn floats_are_the_same_but_for_rounding() {
    same_draws("uniform", false, |generator, x| generator.uniform_like(x, -2.0, 5.0));
    same_draws("normal", false, |generator, x| generator.normal_like(x, 1.0, 2.0));
    for (low, high) in [(-2.0, 2.0), (-0.1, 0.3), (f64::NEG_INFINITY, -5.0)] {
        same_draws("truncated_normal", false, |generator, x| {
            with_default_device(x.device(), || generator.truncated_normal(&[700], 0.0, 1.0, low, high, F32))
        });
    }
    if has_f64(device!()) {
        same_draws("f64", false, |generator, x| generator.normal_like(&x.cast(F64)?, 0.0, 1.0));
    }
}

#[test]
fn logits_that_allow_nothing_are_an_error() {
    let logits = Tensor::full(&[2, 45], f64::NEG_INFINITY, F32).unwrap().to(device!()).unwrap();
    let drawn = Generator::new(0).categorical(&logits).and_then(|drawn| drawn.to_vec::<i64>());
    assert_eq!(drawn.unwrap_err().kind(), ErrorKind::Domain);
}
