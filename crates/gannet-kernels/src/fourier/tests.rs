use super::*;
use crate::Layout;
use crate::gemm::tests::{Owned, Random};
use crate::settings::{Isa, with_isa};

/// Eleven lines leave a partial group on every instruction set, as rows and as columns.
#[test]
fn every_radix_gives_the_sums_of_the_definition() {
    let random = &mut Random(0);
    for (dtype, most) in [(Dtype::F32, 1e-5), (Dtype::F64, 1e-13)] {
        for [outer, len, inner] in [[11, 3, 1], [11, 120, 1], [2, 120, 11]] {
            let input = Owned::new(random, dtype, Layout::contiguous(&[outer, len, inner, 2]).unwrap());
            let values = input.values();
            let sum = |float: usize| {
                let (plane, frequency, column) =
                    (float / (2 * inner * len), float / (2 * inner) % len, float / 2 % inner);
                let term = |at: usize| {
                    let (sin, cos) = (-TAU * (at * frequency % len) as f64 / len as f64).sin_cos();
                    let [re, im] = [0, 1].map(|part| values[2 * ((plane * len + at) * inner + column) + part]);
                    [re * cos - im * sin, re * sin + im * cos][float % 2]
                };
                (0..len).map(term).sum::<f64>()
            };
            let expected: Vec<_> = (0..values.len()).map(sum).collect();
            for isa in Isa::available() {
                let mut out = input.clone();
                with_isa(isa, || Plan::new(Kind::Forward, len).run(inner, 1.0, input.view(), out.view_mut())).unwrap();
                let is_near = out.values().iter().zip(&expected).all(|(found, wanted)| (found - wanted).abs() < most);
                assert!(is_near, "{dtype} {:?} on {isa:?}", input.layout);
            }
        }
    }
}

#[test]
fn the_ends_of_a_real_spectrum_have_an_imaginary_part_of_positive_zero() {
    let random = &mut Random(1);
    let [input, mut out] = [12, 14].map(|len| Owned::new(random, Dtype::F64, Layout::contiguous(&[11, len]).unwrap()));
    for isa in Isa::available() {
        with_isa(isa, || Plan::new(Kind::FromReal, 12).run(1, 1.0, input.view(), out.view_mut())).unwrap();
        for (signal, spectrum) in input.values().chunks(12).zip(out.values().chunks(14)) {
            let highest: f64 = signal.chunks(2).map(|pair| pair[0] - pair[1]).sum();
            assert!((spectrum[12] - highest).abs() < 1e-14, "{isa:?}");
            assert_eq!([spectrum[1].to_bits(), spectrum[13].to_bits()], [0; 2], "{isa:?}");
        }
    }
}
