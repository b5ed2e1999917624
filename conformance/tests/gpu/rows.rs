//! The fused ops on rows, for each size of team and with rows cut into parts.

use gannet::Dtype::{F32, I64};
use gannet::{CrossEntropyOptions, Generator, Reduce, RopeOptions, Tensor};

use crate::support::{agree, random};

const SHAPES: [[usize; 2]; 4] = [[300, 8], [9, 33], [3, 257], [2, 25_000]];

fn tracked(shape: &[usize], seed: u64) -> Tensor {
    random(shape, F32, seed).with_requires_grad()
}

#[test]
fn softmax_and_norms_take_rows_of_any_length() {
    for shape @ [_, width] in SHAPES {
        let inputs = [tracked(&shape, 1), tracked(&[width], 2), tracked(&[width], 3)];
        agree("softmax", &inputs[..1], |x| x[0].softmax(1)?.mul_scalar(width as f64));
        agree("layer_norm", &inputs, |x| x[0].layer_norm_with(Some(&x[1]), Some(&x[2]), 1e-5));
    }
}

#[test]
fn norms_take_rows_whose_squares_overflow() {
    for shape @ [_, width] in [SHAPES[1], SHAPES[3]] {
        let inputs = [tracked(&shape, 1), tracked(&[width], 2), tracked(&[width], 3)];
        agree("layer_norm", &inputs, |x| x[0].mul_scalar(1e25)?.layer_norm_with(Some(&x[1]), Some(&x[2]), 1e-5));
        agree("group_norm", &inputs, |x| x[0].mul_scalar(1e25)?.group_norm_with(1, Some(&x[1]), Some(&x[2]), 1e-5));
        agree("variance", &inputs[..1], |x| x[0].mul_scalar(4e18)?.variance(None, false)?.sqrt()?.div_scalar(4e18));
    }
    let largest = Tensor::from_slice(&[2], &[f32::MAX, -f32::MAX]).unwrap();
    agree("rms_norm", &[largest], |x| x[0].rms_norm(1e-5));
}

#[test]
fn class_losses_take_rows_of_any_length() {
    for shape @ [count, width] in SHAPES {
        let targets = Generator::new(1).integers(&[count], 0, width as i64).unwrap();
        let options =
            CrossEntropyOptions::default().ignore_index(targets.get::<i64>(&[0]).unwrap()).label_smoothing(0.1);
        agree("cross_entropy", &[tracked(&shape, 1), targets], |x| {
            x[0].cross_entropy_with(&x[1], Reduce::Mean, options)
        });
    }
    let nothing = [random(&[0, 3], F32, 1), random(&[0], I64, 1)];
    agree("no rows", &nothing, |x| x[0].cross_entropy(&x[1], Reduce::Mean));
}

#[test]
fn rotations_are_accurate_at_far_positions() {
    for (interleaved, base) in [(false, 10_000.0), (true, 0.01)] {
        let options = RopeOptions::default().interleaved(interleaved).base(base).offset(1 << 20);
        let inputs = [tracked(&[5, 2, 12], 1), Tensor::scalar(30_000_001i32).unwrap()];
        agree("rope_at", &inputs, |x| x[0].swap_axes(0, 1)?.rope_at(&x[1], options));
    }
}
