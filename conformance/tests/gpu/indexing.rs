//! Indexing, sorting and scans.

use gannet::Dtype::{BF16, Bool, F32, F64, I32, I64, U8};
use gannet::{ErrorKind, Generator, Tensor};
use gannet_core::ir::update_vars;
use gannet_core::ops::IndexCopy;

use crate::support::{agree, agree_exactly, assert_same, random};

fn positions(shape: &[usize], low: i64, high: i64) -> Tensor {
    Generator::new(5).integers(shape, low, high).unwrap()
}

fn tracked(shape: &[usize], seed: u64) -> Tensor {
    random(shape, F32, seed).with_requires_grad()
}

#[test]
fn sorts_are_stable_through_every_pass() {
    let special = [f32::NAN, -0.0, 0.0, f32::INFINITY, -f32::NAN, f32::NEG_INFINITY, 1e-42, -1e-42, 0.0];
    for descending in [false, true] {
        let special = Tensor::from_slice(&[9], &special).unwrap();
        agree_exactly("special values", &[special], |x| Ok(x[0].sort(0, descending)?.1));
    }
    for (shape, dtype) in [([300, 5], F32), ([3, 1024], F32), ([2, 1025], F32), ([2, 5000], F32), ([2, 2100], I64)] {
        let ties = [random(&shape, I64, 1).cast(dtype).unwrap()];
        agree_exactly("sort", &ties, |x| Ok(x[0].sort(1, false)?.1));
        for k in [1, 3, shape[1] * 2 / 3] {
            agree_exactly("topk", &ties, |x| Ok(x[0].t()?.topk(0, k)?.1));
        }
        agree_exactly("argmax", &ties, |x| x[0].argmax(1, false));
    }
    agree_exactly("argmin in parts", &[random(&[70_000], I64, 2)], |x| x[0].argmin(0, false));
}

#[test]
fn repeated_positions_add_up_or_leave_the_last() {
    for (count, rows) in [(32, 5), (33, 5), (1500, 1), (5000, 700)] {
        let index = positions(&[count], -(rows as i64), rows as i64);
        let inputs = [tracked(&[rows, 9], 1), index, tracked(&[count, 9], 2)];
        agree("index_add", &inputs, |x| x[0].index_add(0, &x[1], &x[2]));
        agree_exactly("index_copy", &inputs, |x| x[0].index_copy(0, &x[1], &x[2]));
    }
    for (count, dtype) in [(3, BF16), (40, U8), (40, I32)] {
        let inputs = [random(&[2, 4, 8], dtype, 1), positions(&[count], 0, 4), random(&[2, count, 8], dtype, 2)];
        agree(dtype.name(), &inputs, |x| x[0].index_add(1, &x[1], &x[2]));
    }
    for len in [7, 300, 9000] {
        let inputs = [tracked(&[3, 20], 1), positions(&[2, len], -20, 20), tracked(&[2, len], 2)];
        agree("scatter_add", &inputs, |x| x[0].scatter_add(1, &x[1], &x[2]));
        agree_exactly("scatter", &inputs, |x| x[0].scatter(1, &x[1], &x[2]));
    }
    agree("embedding", &[tracked(&[50, 16], 1), positions(&[4, 100], 0, 50)], |x| x[0].embedding(&x[1]));
    agree_exactly("one_hot", &[positions(&[2], 0, 50_000)], |x| x[0].one_hot(50_000));
}

#[test]
fn a_bad_index_is_an_error_at_the_next_read() {
    let device = device!();
    for count in [2, 40] {
        let mut index = positions(&[count], 0, 4);
        index.set(&[-1], 4i64).unwrap();
        let [x, index, source] =
            [random(&[4, 8], F32, 1), index, random(&[count, 8], F32, 2)].map(|x| x.to(device).unwrap());
        let fails = |result: gannet::Result<Tensor>| result.and_then(|x| x.to_vec::<f32>()).unwrap_err().kind();
        assert_eq!(fails(x.embedding(&index)), ErrorKind::Index);
        assert_eq!(fails(x.index_add(0, &index, &source)), ErrorKind::Index);
        assert_eq!(fails(x.index_copy(0, &index, &source)), ErrorKind::Index);
        assert_eq!(fails(index.one_hot(4)), ErrorKind::Index);
    }
}

#[test]
fn true_elements_are_found_in_order() {
    let device = device!();
    for shape in [&[][..], &[0, 2], &[3, 4], &[3, 70, 50]] {
        let mask = random(shape, Bool, 3);
        assert_same("nonzero", device, &mask.to(device).unwrap().nonzero().unwrap(), &mask.nonzero().unwrap(), true);
    }
}

#[test]
fn scans_carry_across_turns_and_parts() {
    for shape in [[5, 32, 1], [3, 33, 1], [2, 257, 1], [2, 9000, 1], [2, 700, 3]] {
        agree_exactly("integer cumsum", &[random(&shape, I64, 1)], |x| x[0].cumsum(1));
        agree("cumsum", &[tracked(&shape, 1)], |x| x[0].cumsum(1));
    }
    for shape in [[2, 9000, 1], [2, 100, 3]] {
        agree("logcumsumexp", &[random(&shape, F32, 1)], |x| x[0].logcumsumexp(1));
        agree("gated_scan", &[tracked(&shape, 1), tracked(&shape, 2)], |x| x[0].gated_scan(&x[1]));
    }
    agree_exactly("parts of parts", &[random(&[1_300_000], I64, 1)], |x| x[0].cumsum(0));
    agree("f64 cumsum", &[random(&[3, 300], F64, 1)], |x| x[0].t()?.cumsum(0));
    // The product of a part overflows, but no running product does.
    let mut factors = Tensor::full(&[300], 10.0, F32).unwrap();
    factors.set(&[2], 0.0).unwrap();
    agree("cumprod", &[factors], |x| x[0].cumprod(0));
}

#[test]
fn a_failed_update_leaves_its_variable_alone() -> gannet::Result<()> {
    let device = device!(Ok(()));
    for count in [2, 40] {
        let (before, mut index) = (random(&[2, 50, 3], F32, 1), positions(&[count], 0, 50));
        let (cache, source) = (gannet::Var::frozen(before.to(device)?), random(&[2, count, 3], F32, 2));
        let write =
            |index: &Tensor| update_vars(IndexCopy { axis: 1 }, &[&cache], &[&index.to(device)?, &source.to(device)?]);
        write(&index)?;
        let written = before.index_copy(1, &index, &source)?;
        index = positions(&[count], 0, 25);
        index.set(&[-1], 50i64)?;
        write(&index)?;
        assert_eq!(device.synchronize().unwrap_err().kind(), ErrorKind::Index);
        assert_same("the cache", device, &cache.get(), &written, true);
    }
    Ok(())
}

#[test]
fn narrow_types_are_reduced_as_they_are() {
    for (dtype, shape) in [(U8, [3, 9000]), (Bool, [3, 9000]), (I32, [700, 5]), (BF16, [3, 9000]), (BF16, [700, 5])] {
        let inputs = [random(&shape, dtype, 1)];
        agree_exactly("argmax", &inputs, |x| x[0].argmax(1, false));
        agree_exactly("amin", &inputs, |x| x[0].amin(1, false));
        agree("sum", &inputs, |x| x[0].sum(Some(&[1]), false));
        agree("cumsum", &inputs, |x| x[0].cumsum(1));
        agree("prod", &inputs, |x| x[0].narrow(1, 0, 4)?.prod(Some(&[1]), false));
        agree("cumprod", &inputs, |x| x[0].narrow(1, 0, 4)?.cumprod(1));
    }
}

#[test]
fn only_structural_zeros_hide_an_infinite_slope() {
    let inputs = [Tensor::from_slice(&[4], &[0f32, 1.0, 0.0, 4.0]).unwrap().with_requires_grad()];
    agree("a branch", &inputs, |x| x[0].gt(&x[0].zeros_like()?)?.where_cond(&x[0].sqrt()?, &x[0]));
    agree("a slice", &inputs, |x| x[0].sqrt()?.slice(gannet::s![1..;2]));
    agree("a kink", &inputs, |x| x[0].abs()?.sqrt());
    agree("none of these", &inputs, |x| x[0].sqrt()?.square());
}

#[test]
fn an_infinite_gate_leaves_no_later_state_finite() {
    for (len, at) in [(8, 0), (8, 3), (9000, 5000)] {
        let mut gates = Tensor::full(&[1, len, 1], 0.5, F32).unwrap();
        gates.set(&[0, at, 0], f32::INFINITY).unwrap();
        for addend in [0.0, 1.0] {
            let inputs = [gates.clone(), Tensor::full(&[1, len, 1], addend, F32).unwrap()];
            agree_exactly("gated_scan", &inputs, |x| x[0].gated_scan(&x[1])?.is_finite());
        }
    }
}
