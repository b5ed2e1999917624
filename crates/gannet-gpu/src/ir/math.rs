//! The CPU's mathematical functions as routines, recorded by running them on lanes that write statements.

use std::collections::HashMap;
use std::ops::{Add, Div, Mul, Neg, Sub};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use gannet_kernels::math::{Function, Mask, Real};

use super::builder::new_name;
use super::{Binary, Local, Routine, Type, Value, for_range, leave_if, record, when};
use crate::Capabilities;

/// The definition of `function` for `F32` or `F64`.
pub fn routine(function: Function, ty: Type) -> Arc<Routine> {
    type Known = HashMap<(Function, Type), Arc<Routine>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let define = || {
        let (recording, (arguments, result)) = record(Capabilities::default(), 1, || {
            let arguments = [(); 3].map(|()| new_name(ty));
            let result = match ty {
                Type::F64 => function.on_lanes()(arguments.map(Exact::<true>)).0,
                _ => function.on_lanes()(arguments.map(Exact::<false>)).0,
            };
            (arguments[..function.arity()].to_vec(), result)
        });
        Arc::new(Routine { arguments, body: recording.body, result })
    };
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner).entry((function, ty)).or_insert_with(define).clone()
}

/// A float whose arithmetic is done as written. Shader compilers assume that there is no rounding, NaN or
/// infinity, and would turn `x + c - c` into `x` and `x * 0` into 0; so they are not shown where a value comes from.
#[derive(Clone, Copy)]
pub struct Exact<const DOUBLE: bool>(pub Value);

impl<const DOUBLE: bool> Exact<DOUBLE> {
    const FLOAT: Type = if DOUBLE { Type::F64 } else { Type::F32 };
    const BITS: Type = if DOUBLE { Type::U64 } else { Type::U32 };

    fn bits(self) -> Value {
        self.0.bitcast(Self::BITS)
    }

    fn of_bits(bits: Value) -> Self {
        Self(bits.bitcast(Self::FLOAT))
    }

    /// Hidden if it is a zero, which a compiler would drop or spread.
    fn operand(self) -> Value {
        if self.0.bits().is_some_and(|bits| bits.trailing_zeros() >= 8 * Self::FLOAT.size() - 1) {
            self.0.pin()
        } else {
            self.0
        }
    }

    #[inline(never)]
    fn arithmetic(self, other: Self, operation: fn(Value, Value) -> Value) -> Self {
        let second = if self.0 == other.0 { other.0.pin() } else { other.operand() };
        Self(operation(self.operand(), second).pin())
    }
}

macro_rules! arithmetic {
    ($($operator:ident $method:ident $operation:expr;)*) => {$(
        impl<const DOUBLE: bool> $operator for Exact<DOUBLE> {
            type Output = Self;
            fn $method(self, other: Self) -> Self {
                self.arithmetic(other, $operation)
            }
        }
        impl<const DOUBLE: bool> $operator<f64> for Exact<DOUBLE> {
            type Output = Self;
            #[inline(never)]
            fn $method(self, other: f64) -> Self {
                self.$method(Self::constant(other))
            }
        }
    )*};
}

arithmetic! {
    Add add Value::add;
    Sub sub |a, b| a.binary(Binary::Sub, b);
    Mul mul Value::mul;
    // A known divisor would become a product with its rounded reciprocal.
    Div div |a, b| a / if b.bits().is_some() { b.pin() } else { b };
}

impl<const DOUBLE: bool> Neg for Exact<DOUBLE> {
    type Output = Self;
    #[inline(never)]
    fn neg(self) -> Self {
        self.xor(Self::constant(-0.0))
    }
}

impl Mask for Value {
    /// Which lanes are set is not known yet, so no work is skipped.
    fn any(self) -> bool {
        true
    }
}

/// Defines methods that are compiled once, as the functions that call them are all inlined.
macro_rules! methods {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(never)]
        fn $name($($parameters)*) -> $result {
            $body
        }
    )*};
}

impl<const DOUBLE: bool> Real for Exact<DOUBLE> {
    type Mask = Value;
    const DOUBLE: bool = DOUBLE;
    /// It may or may not be, and the formulas for a processor without it are right either way.
    const FUSED: bool = false;

    methods! {
        fn constant(value: f64) -> Self = Self(Value::constant(value, Self::FLOAT));
        fn from_bits(bits: u64) -> Self = Self(Value::from_bits(bits, Self::FLOAT));
        fn mul_add(self, factor: Self, addend: Self) -> Self =
            Self(self.operand().mul_add(factor.operand(), addend.operand()).pin());
        fn sqrt(self) -> Self = Self(self.0.sqrt().pin());
        fn min(self, other: Self) -> Self = Self::select(self.lt(other), self, other);
        fn max(self, other: Self) -> Self = Self::select(other.lt(self), self, other);
        fn lt(self, other: Self) -> Value = self.0.lt(other.0);
        fn le(self, other: Self) -> Value = self.0.le(other.0);
        fn eq(self, other: Self) -> Value = self.0.eq(other.0);
        fn select(mask: Value, if_set: Self, otherwise: Self) -> Self = Self(mask.select(if_set.0, otherwise.0));
        fn and(self, other: Self) -> Self = Self::of_bits(self.bits() & other.bits());
        fn or(self, other: Self) -> Self = Self::of_bits(self.bits() | other.bits());
        fn xor(self, other: Self) -> Self = Self::of_bits(self.bits() ^ other.bits());
        fn shift_to_exponent(self) -> Self = Self::of_bits(self.bits() << Self::FRACTION_BITS);
        fn shift_from_exponent(self) -> Self = Self::of_bits(self.bits() >> Self::FRACTION_BITS);
        // Mesa's software device rounds an `f64` wrongly on processors without AVX-512.
        fn round(self) -> Self = if DOUBLE { self.round_by_adding() } else { Self(self.0.round()).or(self.sign_bit()) };
    }

    fn where_set<const N: usize>(mask: Value, f: impl FnOnce() -> [Self; N], otherwise: [Self; N]) -> [Self; N] {
        let results = otherwise.map(|value| Local::new(value.0));
        when(mask, || results.iter().zip(f()).for_each(|(result, value)| result.set(value.0)));
        results.map(|result| Self(result.get()))
    }

    fn repeat<const N: usize>(
        most: u32,
        going: Value,
        state: [Self; N],
        step: impl Fn(Value, [Self; N]) -> (Value, [Self; N]),
    ) -> [Self; N] {
        let going = Local::new(going);
        let state = state.map(|value| Local::new(value.0));
        for_range(0, most, 1, |_| {
            leave_if(!going.get());
            let (goes_on, next) = step(true.into(), state.map(|value| Self(value.get())));
            going.set(goes_on);
            state.iter().zip(next).for_each(|(value, next)| value.set(next.0));
        });
        state.map(|value| Self(value.get()))
    }
}
