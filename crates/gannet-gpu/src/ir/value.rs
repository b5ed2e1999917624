//! Operations on values.

use gannet_kernels::math::Function;

use super::builder::{emit, with};
use super::{Binary, Expression, Source, Type, Unary, Value};

/// A value, or a literal that takes the type of the value that it meets.
pub trait Operand: Copy {
    /// As a value of `ty`. Panics if it is a value of another type.
    fn of_type(self, ty: Type) -> Value;
}

impl Operand for Value {
    #[track_caller]
    fn of_type(self, ty: Type) -> Value {
        assert!(self.ty == ty, "a {:?} stands where a {ty:?} belongs", self.ty);
        self
    }
}

impl Operand for u32 {
    fn of_type(self, ty: Type) -> Value {
        Value::constant(self.into(), ty)
    }
}

impl Operand for f64 {
    fn of_type(self, ty: Type) -> Value {
        Value::constant(self, ty)
    }
}

impl From<u32> for Value {
    fn from(value: u32) -> Self {
        value.of_type(Type::U32)
    }
}

impl From<bool> for Value {
    fn from(value: bool) -> Self {
        Self::from_bits(value.into(), Type::Bool)
    }
}

/// `op` where an operand or both are known, so that index arithmetic specialises.
pub(super) fn simplified(op: Binary, a: Value, b: Value) -> Option<Value> {
    use Binary::*;
    match (a.ty, op, a.bits(), b.bits()) {
        (Type::U32, _, Some(x), Some(y)) => {
            let (x, y) = (x as u32, y as u32);
            Some(match op {
                Add => x.wrapping_add(y).into(),
                Sub => x.wrapping_sub(y).into(),
                Mul => x.wrapping_mul(y).into(),
                Div => x.checked_div(y)?.into(),
                Rem => x.checked_rem(y)?.into(),
                And => (x & y).into(),
                Or => (x | y).into(),
                Xor => (x ^ y).into(),
                Shl => x.checked_shl(y)?.into(),
                Shr => x.checked_shr(y)?.into(),
                Min => x.min(y).into(),
                Max => x.max(y).into(),
                Eq => (x == y).into(),
                Lt => (x < y).into(),
                Le => (x <= y).into(),
                _ => return None,
            })
        }
        (Type::U32, Add | Sub | Or | Shl | Shr, _, Some(0)) | (Type::U32, Mul | Div, _, Some(1)) => Some(a),
        (Type::U32, Add | Or, Some(0), _) | (Type::U32, Mul, Some(1), _) => Some(b),
        (Type::U32, Mul, Some(0), _) | (Type::U32, Mul, _, Some(0)) | (Type::U32, Rem, _, Some(1)) => Some(0.into()),
        (Type::Bool, And | Or, Some(known), _) => Some(if (known == 1) == (op == And) { b } else { a }),
        (Type::Bool, And | Or, _, Some(known)) => Some(if (known == 1) == (op == And) { a } else { b }),
        _ => None,
    }
}

impl Value {
    /// A number that is part of the kernel, converted as `as` does.
    pub fn constant(value: f64, ty: Type) -> Self {
        let bits = match ty {
            Type::Bool => (value != 0.0).into(),
            Type::U32 => (value as u32).into(),
            Type::I32 => (value as i32).cast_unsigned().into(),
            Type::I64 => (value as i64).cast_unsigned(),
            Type::U64 => value as u64,
            Type::F32 => (value as f32).to_bits().into(),
            Type::F64 => value.to_bits(),
        };
        Self::from_bits(bits, ty)
    }

    /// The constant with these bits.
    pub fn from_bits(bits: u64, ty: Type) -> Self {
        Self { ty, source: Source::Constant(if ty.size() == 8 { bits } else { bits & u64::from(u32::MAX) }) }
    }

    /// Its bits, if it is a constant.
    pub fn bits(self) -> Option<u64> {
        if let Source::Constant(bits) = self.source { Some(bits) } else { None }
    }

    /// WGSL evaluates operations on constants when it compiles, and refuses those that overflow or give NaN.
    fn at_run_time(self) -> Self {
        if self.bits().is_some() && self.ty != Type::Bool { self.pin() } else { self }
    }

    pub(super) fn unary(self, op: Unary, ty: Type) -> Self {
        emit(ty, Expression::Unary(op, self.at_run_time()))
    }

    #[track_caller]
    pub(super) fn binary(self, op: Binary, other: impl Operand) -> Self {
        let other = other.of_type(if matches!(op, Binary::Shl | Binary::Shr) { Type::U32 } else { self.ty });
        let ty = match op {
            Binary::Eq | Binary::Lt | Binary::Le => Type::Bool,
            Binary::Join => Type::I64,
            _ => self.ty,
        };
        let first = || if other.bits().is_some() { self.at_run_time() } else { self };
        simplified(op, self, other).unwrap_or_else(|| emit(ty, Expression::Binary(op, first(), other)))
    }

    /// The same value, hidden from the compiler, which may otherwise rearrange float arithmetic across it.
    pub fn pin(self) -> Self {
        emit(self.ty, Expression::Unary(Unary::Pin, self))
    }

    /// The same bits as `ty`: among `U32`, `I32` and `F32`, or between `U64` and `F64`.
    pub fn bitcast(self, ty: Type) -> Self {
        match self.bits() {
            _ if ty == self.ty => self,
            Some(bits) => Self::from_bits(bits, ty),
            None => self.unary(Unary::Bitcast, ty),
        }
    }

    /// The upper word of an `I64`. The lower is `to(Type::U32)`.
    pub fn high(self) -> Self {
        self.of_type(Type::I64).unary(Unary::High, Type::U32)
    }

    /// The `I64` of two `U32` words.
    pub fn join(low: Self, high: Self) -> Self {
        low.of_type(Type::U32).binary(Binary::Join, high)
    }

    /// The upper word of the product of two `U32`s.
    pub fn mul_high(self, other: impl Operand) -> Self {
        self.of_type(Type::U32).binary(Binary::MulHigh, other)
    }

    /// The smaller. Either may come out if one is NaN.
    #[track_caller]
    pub fn min(self, other: impl Operand) -> Self {
        self.binary(Binary::Min, other)
    }

    /// The larger. Either may come out if one is NaN.
    #[track_caller]
    pub fn max(self, other: impl Operand) -> Self {
        self.binary(Binary::Max, other)
    }

    /// `self * factor + addend`, for floats in one instruction where the device has it.
    #[track_caller]
    pub fn mul_add(self, factor: impl Operand, addend: impl Operand) -> Self {
        if !self.ty.is_float() {
            return self * factor + addend;
        }
        let (factor, addend) = (factor.of_type(self.ty), addend.of_type(self.ty));
        let first = if factor.bits().is_some() { self.at_run_time() } else { self };
        emit(self.ty, Expression::MulAdd(first, factor, addend))
    }

    /// `if_true` where this condition holds, else `if_false`. Both are computed.
    #[track_caller]
    pub fn select(self, if_true: Self, if_false: impl Operand) -> Self {
        let if_false = if_false.of_type(if_true.ty);
        match self.of_type(Type::Bool).bits() {
            Some(holds) => [if_false, if_true][holds as usize],
            None => emit(if_true.ty, Expression::Select(self, if_true, if_false)),
        }
    }

    /// Whether they are equal.
    #[track_caller]
    pub fn eq(self, other: impl Operand) -> Self {
        self.binary(Binary::Eq, other)
    }

    /// Whether they differ, as NaN does from everything.
    #[track_caller]
    pub fn ne(self, other: impl Operand) -> Self {
        !self.eq(other)
    }

    /// Whether this is less.
    #[track_caller]
    pub fn lt(self, other: impl Operand) -> Self {
        self.binary(Binary::Lt, other)
    }

    /// Whether this is less or equal.
    #[track_caller]
    pub fn le(self, other: impl Operand) -> Self {
        self.binary(Binary::Le, other)
    }

    /// Whether this is greater.
    #[track_caller]
    pub fn gt(self, other: impl Operand) -> Self {
        other.of_type(self.ty).lt(self)
    }

    /// Whether this is greater or equal.
    #[track_caller]
    pub fn ge(self, other: impl Operand) -> Self {
        other.of_type(self.ty).le(self)
    }

    /// Whether it is NaN; never, for an integer.
    pub fn is_nan(self) -> Self {
        if self.ty.is_float() { self.ne(self) } else { false.into() }
    }

    /// A float without its sign.
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs, self.ty)
    }

    /// The square root of a float.
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt, self.ty)
    }

    /// A float rounded to the nearest whole number, halves to even.
    pub fn round(self) -> Self {
        self.unary(Unary::Round, self.ty)
    }

    /// `2^self`. For `F32` it is the hardware's, which is good to a few ulps near 0, and in WGSL only for finite
    /// arguments.
    pub fn quick_exp2(self) -> Self {
        if self.ty == Type::F32 { self.unary(Unary::Exp2, self.ty) } else { self.call(Function::Exp2, &[]) }
    }

    /// The base-2 logarithm. For `F32` it is the hardware's, which is good to about 2^-21 for positive finite arguments.
    pub fn quick_log2(self) -> Self {
        if self.ty == Type::F32 { self.unary(Unary::Log2, self.ty) } else { self.call(Function::Log2, &[]) }
    }

    /// `function` of this float and `others`, by the formulas of the CPU and with its special cases.
    pub fn call(self, function: Function, others: &[Self]) -> Self {
        let widens = function.prefers_f64() && with(|recording| recording.capabilities.f64);
        let ty = if widens { Type::F64 } else { self.ty };
        let (first, others): (_, Vec<_>) = (self.to(ty), others.iter().map(|other| other.to(ty)).collect());
        let other = |at: usize| others.get(at).copied().unwrap_or(first);
        emit(ty, Expression::Call(function, [first, other(0), other(1)])).to(self.ty)
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $op:ident),*) => {$(
        impl<Other: Operand> std::ops::$operator<Other> for Value {
            type Output = Self;
            #[track_caller]
            fn $method(self, other: Other) -> Self {
                self.binary(Binary::$op, other)
            }
        }
    )*};
}

operators!(Add add Add, Mul mul Mul, Div div Div, Rem rem Rem);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr);

impl<Other: Operand> std::ops::Sub<Other> for Value {
    type Output = Self;
    /// Floats are subtracted so that a mean or a maximum cancels, which it would not if a compiler multiplied out the
    /// difference or fused it with what made its operands. So it sees neither.
    #[track_caller]
    fn sub(self, other: Other) -> Self {
        if !self.ty.is_float() {
            return self.binary(Binary::Sub, other);
        }
        self.pin().binary(Binary::Sub, other.of_type(self.ty).pin()).pin()
    }
}

impl std::ops::Neg for Value {
    type Output = Self;
    fn neg(self) -> Self {
        if self.ty.is_float() { self.unary(Unary::Neg, self.ty) } else { Self::constant(0.0, self.ty) - self }
    }
}

impl std::ops::Not for Value {
    type Output = Self;
    fn not(self) -> Self {
        match self.of_type(Type::Bool).bits() {
            Some(holds) => (holds == 0).into(),
            None => self.unary(Unary::Not, Type::Bool),
        }
    }
}
