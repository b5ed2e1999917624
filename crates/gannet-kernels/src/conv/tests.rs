use std::sync::atomic::{AtomicU8, Ordering};

use super::*;
use crate::Dtype;
use crate::gemm::tests::{Owned, Random};
use crate::settings::{Isa, with_isa, with_threads};

/// The shapes of `x`, the weights and `y`, and how they meet.
#[derive(Debug, Clone, Copy)]
struct Case {
    shapes: [[usize; 4]; 3],
    geometry: Geometry,
}

impl Case {
    /// `channels` are the groups and the inputs and outputs of each; `steps` the stride, padding and dilation.
    fn new(batch: usize, channels: [usize; 3], size: [usize; 2], taps: [usize; 2], steps: [[usize; 2]; 3]) -> Self {
        let ([groups, inputs, outputs], [stride, padding, dilation]) = (channels, steps);
        let [height, width] = [0, 1].map(|axis| {
            (size[axis] + 2 * padding[axis]).saturating_sub((taps[axis] - 1) * dilation[axis] + 1) / stride[axis] + 1
        });
        let x = [batch, groups * inputs, size[0], size[1]];
        let shapes = [x, [groups * outputs, inputs, taps[0], taps[1]], [batch, groups * outputs, height, width]];
        Self { shapes, geometry: Geometry { stride, padding, dilation, groups } }
    }

    fn square(batch: usize, channels: [usize; 3], size: [usize; 2], taps: usize, stride: usize) -> Self {
        Self::new(batch, channels, size, [taps; 2], [[stride; 2], [taps / 2; 2], [1; 2]])
    }

    /// Calls `f` with the row-major positions in `x`, the weights and `y` of each product of the definition.
    fn for_products(&self, mut f: impl FnMut([usize; 3])) {
        let Self { shapes: [x, w, y], geometry: Geometry { stride, padding, dilation, groups } } = *self;
        for weight in 0..w.iter().product() {
            let (output, input, tap) =
                (weight / (w[1] * w[2] * w[3]), weight / (w[2] * w[3]) % w[1], [weight / w[3] % w[2], weight % w[3]]);
            let at = |axis: usize, index: usize| {
                (index * stride[axis] + tap[axis] * dilation[axis]).wrapping_sub(padding[axis])
            };
            for (image, row) in
                (0..x[0]).flat_map(|image| (0..y[2]).map(move |row| (image, row))).filter(|&(_, row)| at(0, row) < x[2])
            {
                let from = ((image * x[1] + output / (w[0] / groups) * w[1] + input) * x[2] + at(0, row)) * x[3];
                let to = ((image * y[1] + output) * y[2] + row) * y[3];
                (0..y[3])
                    .filter(|&column| at(1, column) < x[3])
                    .for_each(|column| f([from + at(1, column), weight, to + column]));
            }
        }
    }

    fn operands(&self, random: &mut Random, dtype: Dtype) -> [Owned; 3] {
        let weight_order = random.pick(&[WEIGHT_ORDER, WEIGHT_ORDER, CHANNELS_LAST, [0, 1, 2, 3]]);
        let orders = [CHANNELS_LAST, weight_order, CHANNELS_LAST];
        [0, 1, 2].map(|index| Owned::new(random, dtype, Layout::ordered(&self.shapes[index], &orders[index]).unwrap()))
    }

    /// Checks the three kernels on every instruction set and on 1, 2 and 5 threads.
    fn check(&self, random: &mut Random, operands: &[Owned; 3]) {
        let ([x, w, y], dtype, geometry) = (operands, operands[0].dtype, self.geometry);
        let biases =
            [x, y].map(|images| Owned::new(random, dtype, Layout::contiguous(&images.layout.shape()[1..2]).unwrap()));
        let has_bias = random.below(4) > 0;
        let (values, [x_bias, y_bias]) = (operands.each_ref().map(Owned::values), biases.each_ref().map(Owned::values));
        let channel = |shape: [usize; 4], flat: usize| flat / (shape[2] * shape[3]) % shape[1];
        let start = |index: usize, bias: &[f64]| -> Vec<f64> {
            (0..values[index].len())
                .map(|flat| if has_bias { bias[channel(self.shapes[index], flat)] } else { 0.0 })
                .collect()
        };
        let mut expected = [start(0, &x_bias), vec![0.0; values[1].len()], start(2, &y_bias), vec![0.0; y_bias.len()]];
        self.for_products(|[from, weight, to]| {
            expected[0][from] += values[1][weight] * values[2][to];
            expected[1][weight] += values[0][from] * values[2][to];
            expected[2][to] += values[0][from] * values[1][weight];
        });
        values[2].iter().enumerate().for_each(|(flat, value)| expected[3][channel(self.shapes[2], flat)] += value);

        let gradient = Owned::new(random, dtype, Layout::ordered(&self.shapes[1], &WEIGHT_ORDER).unwrap());
        let run = || {
            let [mut dx, mut dw, mut out, mut db] = [x, &gradient, y, &biases[1]].map(Owned::clone);
            let bias = |index: usize| has_bias.then(|| biases[index].view());
            with_epilogue(&mut out, |out, epilogue| {
                forward(x.view(), w.view(), out, geometry, Options { bias: bias(1), epilogue })
            });
            with_epilogue(&mut dx, |dx, epilogue| {
                transposed(y.view(), w.view(), dx, geometry, Options { bias: bias(0), epilogue })
            });
            weight_gradient(x.view(), y.view(), dw.view_mut(), has_bias.then(|| db.view_mut()), geometry).unwrap();
            [dx, dw, out, db]
        };
        for isa in Isa::available() {
            let [one, two, five] = [1, 2, 5].map(|threads| with_isa(isa, || with_threads(threads, run)));
            for index in 0..3 + usize::from(has_bias) {
                let label = format!("result {index} of {self:?} in {dtype} on {isa:?}");
                assert_close(&one[index].values(), &expected[index], dtype, &label);
                assert!(
                    one[index].words == two[index].words && one[index].words == five[index].words,
                    "threads change {label}"
                );
            }
        }
    }

    fn check_both_dtypes(&self, random: &mut Random) {
        for dtype in [Dtype::F32, Dtype::F64] {
            let operands = self.operands(random, dtype);
            self.check(random, &operands);
        }
    }
}

pub(crate) fn assert_close(found: &[f64], expected: &[f64], dtype: Dtype, label: &str) {
    let scale = expected.iter().filter(|value| value.is_finite()).fold(1.0, |scale, value| value.abs().max(scale));
    let bound = scale * if dtype == Dtype::F32 { 1e-5 } else { 1e-13 };
    assert_eq!(found.len(), expected.len(), "{label}");
    for (flat, (a, b)) in found.iter().zip(expected).enumerate() {
        assert!((a - b).abs() <= bound || a == b || (a.is_nan() && b.is_nan()), "{a} is not {b} at {flat}: {label}");
    }
}

/// Runs `kernel` with an epilogue that checks that it is given each element once, and only when that is final.
fn with_epilogue(out: &mut Owned, kernel: impl FnOnce(ArrayMut, Epilogue) -> Result) {
    let (channels, size) = (out.layout.shape()[1], out.dtype.size_of());
    let counters = |len: usize| (0..len).map(|_| AtomicU8::new(0)).collect::<Vec<_>>();
    let (visits, low_bytes, mut view) = (counters(out.layout.numel()), counters(out.layout.numel()), out.view_mut());
    let first = pool::Shared::new(view.address());
    let epilogue = |Block { rows, columns, .. }: Block| {
        assert!(!rows.is_empty() && !columns.is_empty());
        for at in rows.flat_map(|row| columns.clone().map(move |column| row * channels + column)) {
            visits[at].fetch_add(1, Ordering::Relaxed);
            // SAFETY: an epilogue may read its block.
            low_bytes[at].store(unsafe { *first.get().add(at * size) }, Ordering::Relaxed);
        }
    };
    kernel(view, Some(&epilogue)).unwrap();
    let bytes: &[u8] = bytemuck::cast_slice(&out.words);
    assert!(visits.into_iter().all(|count| count.into_inner() == 1), "{:?} is not covered once", out.layout);
    assert!(
        low_bytes.into_iter().enumerate().all(|(at, byte)| byte.into_inner() == bytes[at * size]),
        "a block was unfinished"
    );
}

#[test]
fn small_convolutions_of_any_geometry_match_the_definition() {
    let random = &mut Random(1);
    for _ in 0..400 {
        let channels = match random.below(4) {
            0 => [random.pick(&[2, 7, 16, 35]), 1, 1],
            _ => [
                random.pick(&[1, 1, 2, 3]),
                random.pick(&[0, 1, 1, 2, 3, 5, 16, 17]),
                random.pick(&[0, 1, 2, 3, 8, 9, 20, 33]),
            ],
        };
        let mut pair = |choices: &[usize]| [random.pick(choices), random.pick(choices)];
        let (size, taps) = (pair(&[1, 2, 3, 5, 8, 13]), pair(&[1, 1, 2, 3, 3, 4]));
        let steps = [pair(&[1, 1, 1, 2, 3, 4]), pair(&[0, 0, 1, 2, 5]), pair(&[1, 1, 1, 2, 3])];
        Case::new(random.pick(&[0, 1, 1, 1, 2, 2, 3]), channels, size, taps, steps).check_both_dtypes(random);
    }
}

#[test]
fn large_convolutions_match_the_definition() {
    let random = &mut Random(2);
    for case in [
        Case::square(5, [1, 1, 32], [28, 27], 3, 1),
        Case::square(2, [1, 3, 70], [37, 41], 7, 2),
        Case::square(1, [1, 70, 290], [7, 5], 3, 2),
        Case::square(1, [1, 130, 200], [12, 13], 2, 1),
        Case::square(3, [3, 20, 24], [19, 17], 3, 2),
        Case::square(2, [1, 67, 45], [21, 23], 1, 1),
        Case::square(2, [1, 67, 45], [21, 23], 1, 2),
        Case::square(3, [70, 1, 1], [23, 29], 3, 1),
        Case::square(3, [33, 1, 1], [23, 29], 5, 2),
        Case::square(2, [1, 1, 1], [33, 101], 5, 1),
        Case::square(2, [3, 1, 1], [9, 23], 3, 1),
        Case::square(1, [37, 1, 1], [10, 13], 11, 1),
        Case::new(1, [20, 1, 1], [3, 30], [2, 7], [[1, 2], [1, 25], [1, 3]]),
        Case::square(2, [1, 4, 4], [19, 33], 3, 1),
        Case::square(3, [8, 4, 4], [19, 17], 3, 1),
        Case::square(3, [12, 1, 2], [19, 17], 3, 2),
        Case::square(2, [1, 40, 3], [45, 37], 5, 1),
        Case::square(2, [1, 3, 40], [32, 24], 8, 8),
        Case::new(2, [1, 9, 17], [1, 2000], [1, 31], [[1, 2], [0, 40], [1, 3]]),
    ] {
        case.check_both_dtypes(random);
    }
}

fn winograd_cases() -> [Case; 6] {
    [
        Case::square(9, [1, 32, 64], [14, 14], 3, 1),
        Case::square(1, [1, 70, 130], [14, 15], 3, 1),
        Case::square(2, [2, 35, 37], [24, 27], 3, 1),
        Case::square(1, [1, 140, 67], [4, 262], 3, 1),
        Case::square(1, [1, 32, 32], [81, 78], 3, 1),
        Case::new(2, [1, 48, 33], [22, 16], [3, 3], [[1, 1], [0, 3], [1, 1]]),
    ]
}

#[test]
fn winograd_convolutions_match_the_definition() {
    let random = &mut Random(3);
    for case in winograd_cases() {
        let [x, w, y] = &case.operands(random, Dtype::F32);
        assert!(winograd::suits(&Problem::<f32>::new(x.view(), w.view(), y.view(), case.geometry)), "{case:?}");
        case.check_both_dtypes(random);
    }
}

#[test]
fn infinities_and_nans_reach_only_the_outputs_that_read_them() {
    let random = &mut Random(4);
    for case in [winograd_cases()[1], Case::square(1, [8, 2, 2], [14, 15], 3, 1)] {
        let mut operands = case.operands(random, Dtype::F32);
        // Padding is zeros, whose product with an infinity the definition above leaves out; so these are not at an edge.
        for (index, flat, value) in
            [(0, 5 * 15 + 6, f64::INFINITY), (0, 210 + 9 * 15 + 3, f64::NAN), (2, 7 * 15 + 7, f64::NEG_INFINITY)]
        {
            operands[index].set(operands[index].position(flat), value);
        }
        case.check(random, &operands);
    }
}

#[test]
fn a_transpose_has_no_products_with_what_lies_outside_its_input() {
    let random = &mut Random(6);
    for case in [
        winograd_cases()[1],
        Case::square(2, [1, 20, 9], [9, 8], 3, 1),
        Case::square(2, [2, 20, 9], [9, 8], 4, 2),
        Case::square(1, [1, 2, 9], [9, 8], 3, 2),
        Case::square(1, [8, 2, 2], [9, 8], 3, 1),
        Case::square(1, [5, 1, 1], [9, 8], 3, 1),
    ] {
        let [x, mut w, y] = case.operands(random, Dtype::F32);
        w.set(w.position(0), f64::INFINITY);
        w.set(w.position(w.layout.numel() - 1), f64::NAN);
        let (mut expected, weights, values) = (vec![0.0; x.layout.numel()], w.values(), y.values());
        case.for_products(|[from, weight, to]| expected[from] += weights[weight] * values[to]);
        for (isa, threads) in Isa::available().into_iter().zip([5, 2, 1]) {
            let mut found = x.clone();
            with_epilogue(&mut found, |out, epilogue| {
                let run = || transposed(y.view(), w.view(), out, case.geometry, Options { bias: None, epilogue });
                with_isa(isa, || with_threads(threads, run))
            });
            assert_close(&found.values(), &expected, Dtype::F32, &format!("{case:?} on {isa:?}"));
        }
    }
}

#[test]
fn the_largest_steps_take_no_time() {
    let random = &mut Random(5);
    for channels in [[1, 2, 3], [4, 1, 1]] {
        Case::new(2, channels, [3, 4], [3, 2], [[MAX_STEP; 2], [MAX_STEP; 2], [1, MAX_STEP]]).check_both_dtypes(random);
    }
}
