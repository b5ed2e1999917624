use super::*;
use crate::settings::{Isa, with_isa, with_threads};

const SHAPES: [[usize; 3]; 5] = [[3, 5, 7], [2, 9001, 3], [131, 2, 2500], [1, 1, 70_001], [70, 67, 19]];

/// Small whole numbers, whose sums are exact and which tie often.
fn data(len: usize) -> Vec<f32> {
    (0..len).map(|i| (i * 7919 % 23) as f32 - 11.0).collect()
}

/// The layout of the results, and which of them each element goes to.
fn results(shape: [usize; 3], axes: u8) -> (Layout, impl Fn(usize) -> usize) {
    let kept = Layout::contiguous(&[0, 1, 2].map(|axis| if axes >> axis & 1 == 1 { 1 } else { shape[axis] })).unwrap();
    let stretched = kept.broadcast_to(&shape).unwrap();
    (kept, move |element| stretched.distance(element) as usize)
}

fn on_every_isa(mut check: impl FnMut(Isa)) {
    for (isa, threads) in Isa::available().into_iter().zip([5, 2, 1]) {
        with_isa(isa, || with_threads(threads, || check(isa)));
    }
}

#[test]
fn every_set_of_axes_matches_a_plain_loop() {
    for shape in SHAPES {
        let layout = Layout::contiguous(&shape).unwrap();
        let floats = data(layout.numel());
        let integers: Vec<i32> = floats.iter().map(|&x| x as i32).collect();
        for (axes, fold) in (0..8u8).flat_map(|axes| [(axes, Fold::Sum), (axes, Fold::Max), (axes, Fold::Min)]) {
            let (kept, result_of) = results(shape, axes);
            let mut expected = vec![fold.identity() as f32; kept.numel()];
            for (i, &x) in floats.iter().enumerate() {
                let slot = &mut expected[result_of(i)];
                *slot = match fold {
                    Fold::Sum => *slot + x,
                    Fold::Max => slot.max(x),
                    _ => slot.min(x),
                };
            }
            on_every_isa(|isa| {
                let (mut got, mut whole) = (vec![0f32; kept.numel()], vec![0i32; kept.numel()]);
                let input = ArrayRef::new(&floats, Dtype::F32, &layout);
                reduce(fold, input, axes, ArrayMut::new(&mut got, Dtype::F32, &kept)).unwrap();
                let input = ArrayRef::new(&integers, Dtype::I32, &layout);
                reduce(fold, input, axes, ArrayMut::new(&mut whole, Dtype::I32, &kept)).unwrap();
                let same = got == expected && whole.iter().map(|&x| x as f32).eq(got);
                assert!(same, "{fold:?} of {shape:?} over {axes:#b} on {isa:?}");
            });
        }
    }
}

#[test]
fn halves_are_summed_as_their_widened_values_are() {
    for (shape, axes) in SHAPES.into_iter().flat_map(|shape| [(shape, 0b100), (shape, 0b111), (shape, 0b001)]) {
        let (layout, (kept, _)) = (Layout::contiguous(&shape).unwrap(), results(shape, axes));
        let floats: Vec<f32> =
            data(layout.numel()).iter().zip([1.0, 1024.0, 0.001953125].iter().cycle()).map(|(x, y)| x * y).collect();
        let halves = [
            (Dtype::F16, floats.iter().map(|&x| half::f16::from_f32(x).to_bits()).collect::<Vec<_>>()),
            (Dtype::BF16, floats.iter().map(|&x| half::bf16::from_f32(x).to_bits()).collect()),
        ];
        let sum = |input: ArrayRef| {
            let mut sums = vec![0f32; kept.numel()];
            reduce(Fold::Sum, input, axes, ArrayMut::new(&mut sums, Dtype::F32, &kept)).unwrap();
            sums
        };
        on_every_isa(|isa| {
            let expected = sum(ArrayRef::new(&floats, Dtype::F32, &layout));
            for (dtype, bits) in &halves {
                assert!(
                    sum(ArrayRef::new(bits, *dtype, &layout)) == expected,
                    "{dtype} {shape:?} over {axes:#b} on {isa:?}"
                );
            }
        });
    }
}

#[test]
fn each_term_is_taken_from_its_own_centre() {
    for (shape, axes) in SHAPES.into_iter().flat_map(|shape| (0..8).map(move |axes| (shape, axes))) {
        let (layout, (kept, result_of)) = (Layout::contiguous(&shape).unwrap(), results(shape, axes));
        let (input, centres) = (data(layout.numel()), data(kept.numel() + 5).split_off(5));
        let terms = [(Term::Abs, f64::abs as fn(f64) -> f64), (Term::Square, |x| x * x), (Term::Exp, f64::exp)];
        for (term, f) in terms {
            let mut expected = vec![0.0; kept.numel()];
            (0..input.len()).for_each(|i| expected[result_of(i)] += f((input[i] - centres[result_of(i)]).into()));
            on_every_isa(|isa| {
                let mut got = vec![0f32; kept.numel()];
                let (input, centres) =
                    (ArrayRef::new(&input, Dtype::F32, &layout), ArrayRef::new(&centres, Dtype::F32, &kept));
                sum_terms(term, input, centres, axes, ArrayMut::new(&mut got, Dtype::F32, &kept)).unwrap();
                let close = got.iter().zip(&expected).all(|(&a, b)| (f64::from(a) - b).abs() <= 1e-5 * b);
                assert!(close, "{term:?} of {shape:?} over {axes:#b} on {isa:?}");
            });
        }
    }
}

#[test]
fn the_first_extreme_or_nan_is_located() {
    for (shape, axis) in SHAPES.into_iter().flat_map(|shape| (0..3).map(move |axis| (shape, axis))) {
        let (layout, (kept, result_of)) = (Layout::contiguous(&shape).unwrap(), results(shape, 1 << axis));
        for (fold, rare) in
            [(Fold::Max, 12.0), (Fold::Min, f32::NEG_INFINITY), (Fold::Max, f32::NAN), (Fold::Min, f32::NAN)]
        {
            let mut input = data(layout.numel());
            input.iter_mut().rev().skip(30).step_by(8191).take(5).for_each(|x| *x = rare);
            let mut best: Vec<Option<usize>> = vec![None; kept.numel()];
            for (i, &x) in input.iter().enumerate() {
                let beats =
                    |old: f32| !old.is_nan() && (x.is_nan() || if fold == Fold::Max { x > old } else { x < old });
                if best[result_of(i)].is_none_or(|old| beats(input[old])) {
                    best[result_of(i)] = Some(i);
                }
            }
            let expected = best.iter().map(|i| (i.unwrap() / layout.strides()[axis] as usize % shape[axis]) as i64);
            on_every_isa(|isa| {
                let (mut got, input) = (vec![-1i64; kept.numel()], ArrayRef::new(&input, Dtype::F32, &layout));
                locate(fold, input, axis, ArrayMut::new(&mut got, Dtype::I64, &kept)).unwrap();
                assert!(expected.clone().eq(got), "{fold:?} with {rare} on axis {axis} of {shape:?} on {isa:?}");
            });
        }
    }
}
