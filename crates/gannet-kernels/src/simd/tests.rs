use super::*;
use crate::settings::{Isa, with_isa};

#[inline(always)]
fn check<T: Float, V: Vector<Elem = T>>() {
    let tiny = V::MIN_NORMAL / 8.0;
    let values = [0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.75, 7.0, 1e10, -8388607.5, tiny, f64::INFINITY, f64::NAN];
    let first = |v: V| {
        let mut lane = [T::ZERO];
        v.write(&mut lane, 0);
        lane[0].to_f64()
    };
    let same = |got: V, want: f64| {
        let (got, want) = (first(got), T::from_f64(want).to_f64());
        assert!(got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()), "{got} is not {want}");
    };
    for x in values.map(|x| T::from_f64(x).to_f64()) {
        let v = V::constant(x);
        same(v.round(), x.round_ties_even());
        same(v.floor(), x.floor());
        same(v.ceil(), x.ceil());
        same(v.trunc(), x.trunc());
        same(v.abs().sqrt(), x.abs().sqrt());
        same(V::constant(1.0).max(v), if 1.0 > x { 1.0 } else { x });
        same(v.min(V::constant(1.0)), if x < 1.0 { x } else { 1.0 });
        assert_eq!((v.is_nan().any(), (!v.le(v)).any()), (x.is_nan(), x.is_nan()));
        if x > 0.0 && x.is_finite() {
            let (significand, exponent) = v.split();
            assert!((1.0..2.0).contains(&first(significand)));
            same(significand.scale(exponent), x);
        }
    }
    for len in 0..=V::LANES {
        let source = &(0..len).map(|lane| T::from_f64(lane as f64)).collect::<Vec<_>>();
        assert_eq!(V::read(source, 0).sum().to_f64(), (0..len).sum::<usize>() as f64);
        assert_eq!(V::read_or(source, 0, V::constant(-1.0)).largest().to_f64(), len as f64 - 1.0);
        let mut out = [T::ONE; 33];
        V::constant(0.0).write(&mut out[..len], 0);
        assert_eq!(out.iter().filter(|&&x| x == T::ZERO).count(), len);
    }
}

simd! {
    avx512: Always,
    fn check_current<T, V>() {
        check::<T, V>();
        check::<T, Twice<V>>();
    }
}

#[test]
fn every_vector_type_agrees_with_scalar_arithmetic() {
    for isa in Isa::available() {
        with_isa(isa, check_current::<f32>);
        with_isa(isa, check_current::<f64>);
    }
    check::<f32, scalar::F32>();
    check::<f64, scalar::F64>();
}
