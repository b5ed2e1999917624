use std::sync::atomic::{AtomicU8, Ordering};

use super::*;
use crate::settings::{Isa, with_isa, with_threads};
use crate::{Layout, MAX_RANK};

/// A seeded stream of numbers.
pub(crate) struct Random(pub u64);

impl Random {
    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

/// An array of any dtype and layout that owns its memory.
#[derive(Clone)]
pub(crate) struct Owned {
    pub words: Vec<u64>,
    pub dtype: Dtype,
    pub layout: Layout,
}

impl Owned {
    /// Random values in `[-1, 1)`, or integers that overflow when multiplied, the gaps included.
    pub(crate) fn new(random: &mut Random, dtype: Dtype, layout: Layout) -> Self {
        let mut array = Self { words: vec![0; (layout.extent() * dtype.size_of()).div_ceil(8)], dtype, layout };
        for position in 0..layout.extent() {
            let whole = random.below(1 << 24) as f64 - f64::from(1 << 23);
            array.set(position, if dtype.is_float() { whole / f64::from(1 << 23) } else { (whole / 64.0).round() });
        }
        array
    }

    /// An array whose axes may be reversed, gapped, repeated or, if not `last_is_unit`, in either order.
    pub(crate) fn strided(random: &mut Random, dtype: Dtype, shape: &[usize], last_is_unit: bool) -> Self {
        let mut order: Vec<usize> = (0..shape.len()).rev().collect();
        if !last_is_unit && shape.len() > 1 && random.below(2) == 0 {
            order.swap(0, 1);
        }
        let (mut strides, mut span, mut offset) = ([0; MAX_RANK], 1, random.pick(&[0, 0, 1, 2]));
        for (place, axis) in order.into_iter().enumerate() {
            let fixed = last_is_unit && place == 0;
            let stride = span + if fixed { 0 } else { random.pick(&[0, 0, 0, 0, 0, 1]) };
            let repeats = if last_is_unit { 1 } else { 0 };
            let sign = if fixed {
                1
            } else {
                random.pick(&[1, 1, 1, 1, 1, 1, -1, repeats, if place > 1 { repeats } else { 1 }])
            };
            strides[axis] = sign * stride as isize;
            offset += if sign < 0 { stride * shape[axis].saturating_sub(1) } else { 0 };
            span = stride * shape[axis].max(1);
        }
        Self::new(random, dtype, Layout::strided(shape, &strides[..shape.len()], offset).unwrap())
    }

    pub(crate) fn position(&self, flat: usize) -> usize {
        self.layout.offset().wrapping_add_signed(self.layout.distance(flat))
    }

    pub(crate) fn set(&mut self, position: usize, value: f64) {
        use bytemuck::cast_slice_mut as cast;
        match self.dtype {
            Dtype::F32 => cast(&mut self.words)[position] = value as f32,
            Dtype::F64 => cast(&mut self.words)[position] = value,
            Dtype::F16 => cast(&mut self.words)[position] = half::f16::from_f32(value as f32).to_bits(),
            Dtype::BF16 => cast(&mut self.words)[position] = half::bf16::from_f32(value as f32).to_bits(),
            Dtype::I64 => cast(&mut self.words)[position] = value as i64,
            Dtype::I32 => cast(&mut self.words)[position] = value as i64 as i32,
            Dtype::U8 => cast(&mut self.words)[position] = value as i64 as u8,
            Dtype::Bool => cast(&mut self.words)[position] = value as i64 as u8 & 1,
            other => panic!("{other} is not tested"),
        }
    }

    pub(crate) fn get(&self, position: usize) -> f64 {
        use bytemuck::cast_slice as cast;
        match self.dtype {
            Dtype::F32 => cast::<_, f32>(&self.words)[position].into(),
            Dtype::F64 => cast(&self.words)[position],
            Dtype::F16 => half::f16::from_bits(cast(&self.words)[position]).into(),
            Dtype::BF16 => half::bf16::from_bits(cast(&self.words)[position]).into(),
            Dtype::I64 => cast::<_, i64>(&self.words)[position] as f64,
            Dtype::I32 => cast::<_, i32>(&self.words)[position].into(),
            _ => cast::<_, u8>(&self.words)[position].into(),
        }
    }

    /// The elements in row-major order.
    pub(crate) fn values(&self) -> Vec<f64> {
        (0..self.layout.numel()).map(|flat| self.get(self.position(flat))).collect()
    }

    pub(crate) fn view(&self) -> ArrayRef<'_> {
        ArrayRef::new(&self.words, self.dtype, &self.layout)
    }

    pub(crate) fn view_mut(&mut self) -> ArrayMut<'_> {
        assert!(!self.layout.is_broadcast());
        // SAFETY: the words cover the layout, whose axes nest without overlap, and are borrowed exclusively.
        unsafe { ArrayMut::from_raw(self.words.as_mut_ptr().cast(), self.dtype, &self.layout) }
    }
}

/// Checks one product with random strides and options, on every instruction set and on several numbers of threads.
fn check(random: &mut Random, [a_type, b_type, out_type]: [Dtype; 3], batch: &[usize], [m, k, n]: [usize; 3]) {
    let shape = |last: [usize; 2]| [batch, &last].concat();
    let a = Owned::strided(random, a_type, &shape([m, k]), false);
    let b = Owned::strided(random, b_type, &shape([k, n]), false);
    let before = Owned::strided(random, out_type, &shape([m, n]), true);
    let bias = (random.below(2) == 0).then(|| Owned::strided(random, b_type, &[n], false));
    let (accumulate, most_threads) = (random.below(3) == 0, random.pick(&[5, 5, 24]));
    let negate = out_type.is_float() && bias.is_none() && m % 2 == 0;
    let case = format!("{a_type} {:?} @ {b_type} {:?} into {:?}", a.layout, b.layout, before.layout);

    let (left, right, biases) = (a.values(), b.values(), bias.as_ref().map_or(vec![0.0; n], Owned::values));
    let mut expected = before.clone();
    for line in 0..before.layout.numel().checked_div(n).unwrap_or(0) {
        let mut sums = biases.clone();
        for term in 0..k {
            let (factor, values) = (left[line * k + term], &right[(line / m * k + term) * n..]);
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
        }
        for (column, sum) in sums.into_iter().enumerate() {
            let position = before.position(line * n + column);
            let sum = if negate { -sum } else { sum };
            expected.set(position, sum + if accumulate { before.get(position) } else { 0.0 });
        }
    }
    let (summing, rounding) = match out_type {
        Dtype::F64 => (1e-14, 0.0),
        Dtype::F32 => (1e-6, 0.0),
        Dtype::F16 => (1e-6, 1.0 / 1024.0),
        Dtype::BF16 => (1e-6, 1.0 / 128.0),
        _ => (0.0, 0.0),
    };

    let run = |threads: usize| {
        let mut out = before.clone();
        let visits: Vec<AtomicU8> = (0..before.layout.numel()).map(|_| AtomicU8::new(0)).collect();
        let epilogue = |block: Block| {
            assert!(!block.rows.is_empty() && block.rows.end <= m && !block.columns.is_empty(), "{case}: {block:?}");
            for row in block.rows {
                visits[(block.batch * m + row) * n..][block.columns.clone()]
                    .iter()
                    .for_each(|count| count.store(count.load(Ordering::Relaxed) + 1, Ordering::Relaxed));
            }
        };
        let options = Options { bias: bias.as_ref().map(Owned::view), accumulate, negate, epilogue: Some(&epilogue) };
        with_threads(threads, || matmul(a.view(), b.view(), out.view_mut(), options)).unwrap();
        assert!(visits.into_iter().all(|count| count.into_inner() == 1), "{case}: the epilogue missed or repeated");
        out
    };
    for isa in Isa::available() {
        let [one, two, many] = with_isa(isa, || [1, 2, most_threads].map(run));
        assert!(one.words == two.words && one.words == many.words, "{case} on {isa:?} depends on the thread count");
        // The gaps are compared too: they must be untouched.
        for position in 0..before.layout.extent() {
            let (got, wanted) = (one.get(position), expected.get(position));
            // Random terms err like a random walk, and repeated ones (stride 0) in proportion to their sum.
            let tolerance = summing * (2.0 * (k as f64 + 4.0).sqrt() + 8.0 * wanted.abs()) + rounding * wanted.abs();
            assert!((got - wanted).abs() <= tolerance, "{case} on {isa:?}: {got} is not {wanted} at {position}");
        }
    }
}

const SMALL: [usize; 16] = [0, 1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 33, 48, 64, 65];

fn check_small(types: [Dtype; 3], cases: usize) {
    let random = &mut Random(1);
    for _ in 0..cases {
        let batch = random.pick(&[&[][..], &[], &[], &[], &[1], &[3], &[3], &[2, 3], &[2, 1, 2], &[0]]);
        let sizes = [(); 3].map(|()| random.pick(&SMALL));
        check(random, types, batch, sizes);
    }
}

/// Shapes that reach each method, several blocks along each axis, and each way of splitting.
const LARGE: [[usize; 3]; 17] = [
    [390, 401, 397],
    [8, 1030, 521],
    [31, 600, 300],
    [65, 800, 129],
    [310, 700, 194],
    [1, 530, 1100],
    [3, 70, 4200],
    [2, 4200, 70],
    [1100, 530, 1],
    [900, 90, 3],
    [1, 90_000, 1],
    [10, 9000, 23],
    [253, 70, 65],
    [100, 530, 130],
    [9, 270, 600],
    [77, 20, 1100],
    [400, 5, 300],
];

fn check_large(types: [Dtype; 3], repeats: usize) {
    let random = &mut Random(2);
    for _ in 0..repeats {
        LARGE.into_iter().for_each(|sizes| check(random, types, &[], sizes));
        check(random, types, &[3], [50, 40, 70]);
        check(random, types, &[41, 7, 1], [7, 16, 11]);
        check(random, types, &[5, 5], [20, 33, 40]);
    }
}

#[test]
fn floats_match_the_reference() {
    for (dtype, effort) in [(Dtype::F32, 4), (Dtype::F64, 2)] {
        check_small([dtype; 3], 150 * effort);
        check_large([dtype; 3], effort);
    }
}

#[test]
fn halves_are_summed_in_f32() {
    for half in [Dtype::F16, Dtype::BF16] {
        for types in [[half; 3], [Dtype::F32, half, Dtype::F32]] {
            check_small(types, 100);
            check_large(types, 1);
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn bf16_pairs_match_the_reference() {
    if !Isa::available().contains(&Isa::Avx512) {
        return eprintln!("skipped: even the emulation of the bf16 dot product needs AVX-512");
    }
    crate::settings::with_local(&pairs::instruction::MAY_EMULATE, true, || {
        let rows = Matrix { address: std::ptr::null(), dtype: Dtype::BF16, row_stride: 64, column_stride: 1 };
        let product = Product::<f32>::new([64; 3], rows, rows, std::ptr::null_mut(), 64);
        assert!(
            with_isa(Isa::Avx512, || product.method())
                == product::Method::Slabs { words: Words::Pairs, is_streamed: false }
        );
        check_small([Dtype::BF16, Dtype::BF16, Dtype::F32], 400);
        check_large([Dtype::BF16, Dtype::BF16, Dtype::F32], 4);
        check_large([Dtype::BF16; 3], 1);
    });
}

#[test]
fn integers_wrap() {
    for dtype in [Dtype::I64, Dtype::I32, Dtype::U8] {
        check_small([dtype; 3], 60);
        check(&mut Random(3), [dtype; 3], &[2], [9, 300, 270]);
    }
}

#[test]
fn an_infinity_reaches_only_its_own_row_and_column() {
    let random = &mut Random(4);
    for [m, k, n] in [[2, 37, 70], [70, 37, 2], [13, 37, 21]] {
        for flip in [false, true] {
            let layout = |shape: [usize; 2]| Layout::ordered(&shape, if flip { &[1, 0] } else { &[0, 1] }).unwrap();
            let [mut a, mut b] = [[m, k], [k, n]].map(|shape| Owned::new(random, Dtype::F32, layout(shape)));
            a.set(m * k - 1, f64::INFINITY);
            b.set(k * n - 1, f64::INFINITY);
            for isa in Isa::available() {
                let mut out = Owned::new(random, Dtype::F32, Layout::contiguous(&[m, n]).unwrap());
                with_isa(isa, || matmul(a.view(), b.view(), out.view_mut(), Options::default())).unwrap();
                for (flat, value) in out.values().into_iter().enumerate() {
                    assert!(!value.is_nan() && value.is_infinite() == (flat / n == m - 1 || flat % n == n - 1));
                }
            }
        }
    }
}

#[test]
#[cfg_attr(
    all(feature = "cpu-accelerate", any(target_vendor = "apple", gannet_openblas)),
    ignore = "the system's BLAS is outside the same-bits promise"
)]
fn a_row_times_contiguous_columns_has_the_same_bits_among_any_others() {
    let random = &mut Random(5);
    for (left, right) in [(Dtype::F32, Dtype::F32), (Dtype::F32, Dtype::BF16), (Dtype::BF16, Dtype::BF16)] {
        for (k, n) in [(128, 131), (150, 258), (4200, 128)] {
            let a = Owned::new(random, left, Layout::contiguous(&[32, k]).unwrap());
            let b = Owned::new(random, right, Layout::contiguous(&[n, k]).unwrap().swap_axes(0, 1));
            let last_row = |random: &mut Random, rows: usize| {
                let mut out = Owned::new(random, Dtype::F32, Layout::contiguous(&[rows, n]).unwrap());
                let part = a.layout.slice(0, 32 - rows, rows, 1);
                matmul(a.view().with_layout(&part), b.view(), out.view_mut(), Options::default()).unwrap();
                out.values().split_off((rows - 1) * n)
            };
            let alone = last_row(random, 1);
            assert!(
                [2, 3, 5, 6, 16, 32].iter().all(|&rows| last_row(random, rows) == alone),
                "{left} by {right}, {k} by {n}"
            );
        }
    }
}
