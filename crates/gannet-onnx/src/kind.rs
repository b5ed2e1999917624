//! ONNX's element types. Those that gannet lacks ride in a wider dtype that holds all their values.

use gannet_core::{Dtype, Result, Tensor};

use crate::host;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Native(Dtype),
    Integer { bits: u32, signed: bool },
    Float(Minifloat),
}

/// A float of eight bits or fewer.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Minifloat {
    bits: u32,
    mantissa_bits: u32,
    bias: i32,
    largest: f64,
    specials: Specials,
}

/// Which codes of a [`Minifloat`] are not finite.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Specials {
    None,
    /// Those above the largest value are NaN.
    HighNan,
    /// That of negative zero is NaN.
    ZeroNan,
    Ieee,
}

const fn integer(bits: u32, signed: bool) -> Option<Kind> {
    Some(Kind::Integer { bits, signed })
}

const fn float(bits: u32, mantissa_bits: u32, bias: i32, largest: f64, specials: Specials) -> Option<Kind> {
    Some(Kind::Float(Minifloat { bits, mantissa_bits, bias, largest, specials }))
}

/// The standard's types, by their codes.
const TYPES: [(&str, Option<Kind>); 29] = [
    ("undefined", None),
    ("float", Some(Kind::Native(Dtype::F32))),
    ("uint8", Some(Kind::Native(Dtype::U8))),
    ("int8", Some(Kind::Native(Dtype::I8))),
    ("uint16", integer(16, false)),
    ("int16", integer(16, true)),
    ("int32", Some(Kind::Native(Dtype::I32))),
    ("int64", Some(Kind::Native(Dtype::I64))),
    ("string", None),
    ("bool", Some(Kind::Native(Dtype::Bool))),
    ("float16", Some(Kind::Native(Dtype::F16))),
    ("double", Some(Kind::Native(Dtype::F64))),
    ("uint32", integer(32, false)),
    ("uint64", integer(64, false)),
    ("complex64", None),
    ("complex128", None),
    ("bfloat16", Some(Kind::Native(Dtype::BF16))),
    ("float8e4m3fn", float(8, 3, 7, 448.0, Specials::HighNan)),
    ("float8e4m3fnuz", float(8, 3, 8, 240.0, Specials::ZeroNan)),
    ("float8e5m2", float(8, 2, 15, 57344.0, Specials::Ieee)),
    ("float8e5m2fnuz", float(8, 2, 16, 57344.0, Specials::ZeroNan)),
    ("uint4", integer(4, false)),
    ("int4", integer(4, true)),
    ("float4e2m1", float(4, 1, 1, 6.0, Specials::None)),
    ("float8e8m0", None),
    ("uint2", integer(2, false)),
    ("int2", integer(2, true)),
    ("float6e2m3", None),
    ("float6e3m2", None),
];

/// The standard's name for the type with this code.
pub(crate) fn type_name(code: i64) -> &'static str {
    usize::try_from(code).ok().and_then(|code| TYPES.get(code)).map_or("unknown", |entry| entry.0)
}

impl Kind {
    pub(crate) fn from_code(code: i64) -> Result<Self> {
        let kind = usize::try_from(code).ok().and_then(|code| TYPES.get(code)?.1);
        kind.ok_or_else(|| fault!(Unsupported, "element type {code} ({}) is not supported", type_name(code)))
    }

    pub(crate) fn code(self) -> i32 {
        TYPES.iter().position(|entry| entry.1 == Some(self)).unwrap_or(0) as i32
    }

    pub(crate) fn name(self) -> &'static str {
        type_name(self.code().into())
    }

    /// The dtype of the tensors that hold such elements.
    pub(crate) fn dtype(self) -> Dtype {
        match self {
            Self::Native(dtype) => dtype,
            Self::Integer { bits: ..=16, .. } => Dtype::I32,
            Self::Integer { .. } => Dtype::I64,
            Self::Float(_) => Dtype::F32,
        }
    }

    /// The size of an element in a file.
    pub(crate) fn bits(self) -> u32 {
        match self {
            Self::Native(dtype) => 8 * dtype.size_of() as u32,
            Self::Integer { bits, .. } | Self::Float(Minifloat { bits, .. }) => bits,
        }
    }

    /// The least and the greatest value of an integer type of up to 32 bits.
    pub(crate) fn range(self) -> Option<(f64, f64)> {
        let (count, signed) = match self {
            Self::Native(Dtype::I8) => (256.0, true),
            Self::Native(Dtype::U8) => (256.0, false),
            Self::Native(Dtype::I32) => (2f64.powi(32), true),
            Self::Integer { bits: bits @ ..=32, signed } => (2f64.powi(bits as i32), signed),
            _ => return None,
        };
        Some(if signed { (-count / 2.0, count / 2.0 - 1.0) } else { (0.0, count - 1.0) })
    }

    /// The value of `x` that is nearest in this type. Integers wrap; small floats may `saturate` at their largest.
    pub(crate) fn convert(self, x: &Tensor, saturate: bool) -> Result<Tensor> {
        match (self, self.range()) {
            (Self::Native(dtype), _) => x.cast(dtype),
            (Self::Float(format), _) => format.round(&x.cast(Dtype::F32)?, saturate),
            (_, Some((least, greatest))) => {
                let x = x.cast(Dtype::I64)?.add_scalar(-least)?;
                x.rem(&host::number(greatest - least + 1.0, &x)?)?.add_scalar(least)?.cast(self.dtype())
            }
            (_, None) => {
                let fits = if x.dtype().is_float() {
                    host::read::<f64>(x)?.iter().all(|&value| value > -1.0 && value < 2f64.powi(63))
                } else {
                    host::read::<i64>(x)?.iter().all(|&value| value >= 0)
                };
                require!(fits, Unsupported, "a uint64 of 2^63 or more is not supported");
                x.cast(Dtype::I64)
            }
        }
    }

    /// The tensor of `shape` whose elements a file stores as `bytes`.
    pub(crate) fn decode(self, shape: &[usize], bytes: &[u8]) -> Result<Tensor> {
        let bits = self.bits() as usize;
        let wanted = shape.iter().fold(bits as u128, |bits, &len| bits.saturating_mul(len as u128)).div_ceil(8);
        let (name, given) = (self.name(), bytes.len());
        require!(wanted == given as u128, Format, "{name} {shape:?} takes {wanted} bytes, but there are {given}");
        let code = |place: usize| match bits {
            ..8 => u64::from(bytes[place * bits / 8] >> (place * bits % 8)) & ((1 << bits) - 1),
            _ => bytes[place * bits / 8..][..bits / 8].iter().rfold(0, |code, &byte| code << 8 | u64::from(byte)),
        };
        match self {
            Self::Native(Dtype::Bool) => host::table(shape, |place| bytes[place] != 0),
            Self::Native(dtype) => host::filled(shape, dtype, |target| target.copy_from_slice(bytes)),
            Self::Integer { bits: ..=16, signed, .. } => {
                let spare = if signed { 32 - bits } else { 0 };
                host::table(shape, |place| (code(place) as i32) << spare >> spare)
            }
            Self::Integer { .. } => self.convert(&host::table(shape, |place| code(place) as i64)?, false),
            Self::Float(format) => {
                let values: Vec<_> = (0..1 << bits).map(|code| format.value(code)).collect();
                host::table(shape, |place| values[code(place) as usize])
            }
        }
    }
}

impl Minifloat {
    fn value(self, code: u32) -> f32 {
        let (negative, magnitude) = (code >> (self.bits - 1) == 1, code & ((1 << (self.bits - 1)) - 1));
        let (exponent, fraction) = (magnitude >> self.mantissa_bits, magnitude & ((1 << self.mantissa_bits) - 1));
        let mantissa = fraction + (u32::from(exponent > 0) << self.mantissa_bits);
        let value = f64::from(mantissa) * 2f64.powi(exponent.max(1) as i32 - self.bias - self.mantissa_bits as i32);
        let value = match self.specials {
            Specials::ZeroNan if negative && magnitude == 0 => f32::NAN,
            Specials::Ieee if value > self.largest && fraction == 0 => f32::INFINITY,
            _ if value > self.largest => f32::NAN,
            _ => value as f32,
        };
        if negative { -value } else { value }
    }

    fn round(self, x: &Tensor, saturate: bool) -> Result<Tensor> {
        let saturate = saturate || self.specials == Specials::None;
        let bound = if saturate { self.largest } else { 2.0 * self.largest };
        let x = x.clamp(-bound, bound)?;
        // `frexp` gives mantissas from a half, so its exponents are one higher than the format's.
        let exponents = x.detach().frexp()?.1.clamp(f64::from(2 - self.bias), f64::INFINITY)?;
        let last_place = exponents.add_scalar(-1.0 - f64::from(self.mantissa_bits))?;
        let rounded = x.ldexp(&last_place.neg()?)?.round()?.ldexp(&last_place)?;
        let beyond = rounded.mul_scalar(if self.specials == Specials::Ieee { f64::INFINITY } else { f64::NAN })?;
        match self.specials {
            Specials::None => rounded.mask_fill(&rounded.is_nan()?, 0.0),
            _ => rounded.abs()?.gt(&host::number(self.largest, &x)?)?.where_cond(&beyond, &rounded),
        }
    }
}
