//! Conversions between types, and between elements and their bits, with the meaning that they have on the CPU.

use gannet_kernels::Dtype;

use super::builder::{emit, with};
use super::{Expression, Type, Unary, Value};

impl Value {
    /// As `ty`. Integers wrap, anything but 0 is true, and a float, which is truncated, must fit its integer type.
    pub fn to(self, ty: Type) -> Self {
        match (self.ty, ty) {
            _ if self.ty == ty => self,
            (_, Type::Bool) => self.ne(0),
            (Type::Bool, _) => self.select(Self::constant(1.0, ty), 0),
            (Type::U32, Type::I32) | (Type::I32, Type::U32) => self.bitcast(ty),
            _ => self.unary(Unary::Convert, ty),
        }
    }

    /// The value that storing this as `dtype` and loading it again gives. Floats saturate, with NaN as 0.
    pub fn cast(self, dtype: Dtype) -> Self {
        decode(encode(self, dtype), dtype)
    }

    fn saturated(self, ty: Type, lowest: i64, highest: i64) -> Self {
        let (under, over) = (self.le(lowest as f64), self.ge(highest as f64));
        let inside = (under | over | self.is_nan()).select(Self::constant(0.0, self.ty), self).to(ty);
        let limit = |limit: i64| Self::from_bits(limit.cast_unsigned(), ty);
        under.select(limit(lowest), over.select(limit(highest), inside))
    }
}

/// The element of `dtype` with the stored `bits`, as [`Type::of`] it.
pub fn decode(bits: Value, dtype: Dtype) -> Value {
    match dtype {
        Dtype::I8 => (bits ^ 0x80).bitcast(Type::I32) - 0x80,
        Dtype::BF16 => (bits << 16).bitcast(Type::F32),
        Dtype::F16 if with(|recording| recording.capabilities.widens_halves) => bits.unary(Unary::Widen, Type::F32),
        Dtype::F16 => {
            let size = bits & 0x7fff;
            let rebias = size.ge(0x7c00).select((224 << 23).into(), 112 << 23);
            let subnormal = (size.to(Type::F32) * 0.5f64.powi(24)).bitcast(Type::U32);
            (size.lt(0x400).select(subnormal, (size << 13) + rebias) | ((bits & 0x8000) << 16)).bitcast(Type::F32)
        }
        _ => bits,
    }
}

/// The bits that store `value`, of any type, as `dtype`.
pub fn encode(value: Value, dtype: Dtype) -> Value {
    let single = || value.to(Type::F32).bitcast(Type::U32);
    match (dtype, value.ty.is_float()) {
        (Dtype::Bool, _) => value.to(Type::Bool).to(Type::U32),
        (Dtype::U8, true) => value.saturated(Type::U32, 0, 255),
        (Dtype::I8, true) => value.saturated(Type::I32, -128, 127).to(Type::U32) & 255,
        (Dtype::I8 | Dtype::U8, false) => value.to(Type::U32) & 255,
        (Dtype::I32, true) => value.saturated(Type::I32, i32::MIN.into(), i32::MAX.into()),
        (Dtype::I64, true) => value.saturated(Type::I64, i64::MIN, i64::MAX),
        (Dtype::F16 | Dtype::BF16, _) if narrows() => encode_pair([value, Value::constant(0.0, Type::F32)], dtype),
        (Dtype::BF16, _) => {
            let bits = single();
            (bits & 0x7fff_ffff).gt(0x7f80_0000).select(bits | 0x0040_0000, bits + 0x7fff + ((bits >> 16) & 1)) >> 16
        }
        (Dtype::F16, _) => {
            let bits = single();
            let size = bits & 0x7fff_ffff;
            let normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
            // Adding a half leaves the last place at 2^-24, so the hardware rounds as a subnormal `f16` needs.
            let subnormal = (size.bitcast(Type::F32) + 0.5).bitcast(Type::U32) - 0x3f00_0000;
            let finite = size.lt(113 << 23).select(subnormal, normal.min(0x7c00));
            size.gt(0x7f80_0000).select(0x7e00.into(), finite) | ((bits >> 16) & 0x8000)
        }
        _ => value.to(Type::stored(dtype)),
    }
}

/// The word that stores two neighbours of a half float `dtype`.
pub fn encode_pair(values: [Value; 2], dtype: Dtype) -> Value {
    if !narrows() {
        return encode(values[0], dtype) | (encode(values[1], dtype) << 16);
    }
    let [low, high] = values.map(|value| value.to(Type::F32));
    emit(Type::U32, Expression::Narrow(dtype, low, high))
}

fn narrows() -> bool {
    with(|recording| recording.capabilities.narrows_to_halves)
}
