//! Maps, copies and folds.

use gannet::Dtype::{self, BF16, Bool, F16, F32, F64, I8, I32, I64, U8};
use gannet::{Tensor, s};

use crate::support::{agree, agree_exactly, has_f64, random};

const DTYPES: [Dtype; 9] = [F32, F64, F16, BF16, I64, I32, I8, U8, Bool];

#[test]
fn every_half_float_converts_exactly() {
    let bits = 0..=u16::MAX;
    let halves = Tensor::from_vec([1 << 16], bits.clone().map(gannet::f16::from_bits).collect()).unwrap();
    agree_exactly("f16 to f32", std::slice::from_ref(&halves), |x| x[0].cast(F32));
    // Each value, the tie above it, and their neighbours.
    let near = |at: u16| {
        let [low, high] = [at, at.wrapping_add(1)].map(|bits| gannet::f16::from_bits(bits).to_f32());
        let tie = low / 2.0 + high / 2.0;
        [low, tie, tie.next_up(), tie.next_down(), 65519.9, 65520.0, 1e30]
    };
    let singles = Tensor::from_vec([7 << 16], bits.flat_map(near).collect()).unwrap();
    for half in [F16, BF16] {
        agree_exactly(half.name(), std::slice::from_ref(&singles), |x| x[0].cast(half));
    }
}

#[test]
fn halves_round_as_on_the_cpu_at_any_size() {
    let sizes = [0.0, 1.0, 2.0, 8_388_607.0, 16_777_217.0, 2f64.powi(40), 2f64.powi(52) - 1.0, 1e300];
    let values = sizes.iter().flat_map(|size| [0.0, 0.25, 0.5, 0.75].map(|part| size + part)).flat_map(|x| [x, -x]);
    let doubles = Tensor::from_vec([64], values.collect()).unwrap();
    for x in [doubles.cast(F32).unwrap(), doubles] {
        for op in [Tensor::round, Tensor::floor, Tensor::ceil, Tensor::trunc] {
            agree_exactly("rounding", std::slice::from_ref(&x), |x| op(&x[0]));
        }
    }
}

#[test]
fn long_integers_keep_all_their_bits() {
    let device = device!();
    let edges =
        [0, 1, 2, 7, 255, 1 << 24, (1 << 24) + 1, (1 << 31) - 1, 1 << 31, 1 << 32, (1 << 40) + (1 << 16) + 1, i64::MAX];
    let values: Vec<i64> = edges.iter().flat_map(|&x| [x, -x, !x, x.wrapping_mul(0x1234_5678_9abc_def1)]).collect();
    let column = Tensor::from_vec([values.len(), 1], values.clone()).unwrap();
    let divisors: Vec<_> = values.into_iter().filter(|&x| x != 0).collect();
    let pair = [column, Tensor::from_vec([divisors.len()], divisors).unwrap()];
    for op in [Tensor::add, Tensor::sub, Tensor::mul, Tensor::floor_div, Tensor::rem, Tensor::lt, Tensor::maximum] {
        agree_exactly("arithmetic", &pair, |x| op(&x[0], &x[1]));
    }
    for dtype in DTYPES.into_iter().filter(|&dtype| dtype != F64 || has_f64(device)) {
        agree_exactly(dtype.name(), &pair[..1], |x| x[0].cast(dtype));
        agree_exactly(dtype.name(), &[pair[0].cast(dtype).unwrap()], |x| x[0].cast(I64));
    }
}

#[test]
fn copies_of_every_width_leave_their_neighbours_alone() {
    for dtype in [F32, I64, BF16, U8] {
        let inputs = [random(&[3, 37, 67], dtype, 1), random(&[3, 5, 67], dtype, 2)];
        agree_exactly("transpose", &inputs, |x| x[0].t()?.to_contiguous());
        agree_exactly("reversed", &inputs, |x| x[0].slice(s![..;-1, 1..;3, 1..])?.to_contiguous());
        agree_exactly("cat", &inputs, |x| Tensor::cat(&[&x[0], &x[1], &x[0]], 1));
    }
    let deep = [random(&[2, 3, 2, 3, 2, 3, 2, 3], F32, 3)];
    agree_exactly("rank 8", &deep, |x| x[0].permute(&[7, 5, 3, 1, 6, 4, 2, 0])?.to_contiguous());
}

#[test]
fn folds_of_every_shape_class() {
    let shapes = [[1, 1, 300_001], [1, 70_001, 3], [5, 1500, 33], [300, 9, 1], [2, 7, 40], [270_000, 2, 1]];
    for (shape, axes) in shapes.into_iter().flat_map(|shape| [&[1][..], &[2], &[0, 2]].map(|axes| (shape, axes))) {
        let what = format!("{shape:?} over {axes:?}");
        agree(&what, &[random(&shape, F32, 4).with_requires_grad()], |x| x[0].square()?.sum(Some(axes), false));
        agree_exactly(&what, &[random(&shape, I64, 5)], |x| x[0].t()?.sum(Some(axes), true));
    }
}

#[test]
fn a_fused_group_of_many_operands_is_divided() {
    let inputs: Vec<_> = (0..70).map(|seed| random(&[33], F32, seed).with_requires_grad()).collect();
    agree("sum of squares", &inputs, |x| x[1..].iter().try_fold(x[0].clone(), |total, x| total.add(&x.square()?)));
}
