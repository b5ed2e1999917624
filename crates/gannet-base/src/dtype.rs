//! Element types.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dtype {
    /// 32-bit float.
    F32,
    /// 64-bit float.
    F64,
    /// IEEE 16-bit float; computed in f32.
    F16,
    /// 16-bit float with the range of f32; computed in f32.
    BF16,
    /// 64-bit signed integer.
    I64,
    /// 32-bit signed integer.
    I32,
    /// 8-bit unsigned integer.
    U8,
    /// Boolean, stored as one byte that is 0 or 1.
    Bool,
}

/// What sort of number an element is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Floating point. Only these have gradients.
    Float,
    /// Signed or unsigned whole numbers.
    Integer,
    /// Truth values.
    Boolean,
}

/// The size of an element, for code that only moves elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Width {
    /// 8 bits.
    Bits8 = 1,
    /// 16 bits.
    Bits16 = 2,
    /// 32 bits.
    Bits32 = 4,
    /// 64 bits.
    Bits64 = 8,
}

/// One row of the table of dtypes. Its enums can be matched in full, so a new kind of element is a compile error
/// wherever it needs code.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Properties {
    /// The lower-case name.
    pub name: &'static str,
    /// The size of an element.
    pub width: Width,
    /// What sort of number it is.
    pub class: Class,
    /// The type in which its arithmetic is done.
    pub compute: Dtype,
}

/// The table of dtypes.
#[inline]
pub const fn properties(dtype: Dtype) -> Properties {
    use {Class::*, Dtype::*, Width::*};
    let (name, width, class, compute) = match dtype {
        F32 => ("f32", Bits32, Float, F32),
        F64 => ("f64", Bits64, Float, F64),
        F16 => ("f16", Bits16, Float, F32),
        BF16 => ("bf16", Bits16, Float, F32),
        I64 => ("i64", Bits64, Integer, I64),
        I32 => ("i32", Bits32, Integer, I64),
        U8 => ("u8", Bits8, Integer, I64),
        Bool => ("bool", Bits8, Boolean, F32),
    };
    Properties { name, width, class, compute }
}

/// Whether it is a float that is computed in a wider one.
#[inline]
pub const fn is_half(dtype: Dtype) -> bool {
    dtype.is_float() && dtype.size_of() < properties(dtype).compute.size_of()
}

/// The type in which a program computes on inputs of these types.
#[inline]
pub fn compute_type(inputs: impl IntoIterator<Item = Dtype>) -> Dtype {
    let (mut float, mut integer) = (false, false);
    for Properties { class, compute, .. } in inputs.into_iter().map(properties) {
        match class {
            Class::Float if compute == Dtype::F64 => return compute,
            Class::Float => float = true,
            Class::Integer => integer = true,
            Class::Boolean => {}
        }
    }
    if integer && !float { Dtype::I64 } else { Dtype::F32 }
}

impl Dtype {
    /// Bytes per element.
    #[inline]
    pub const fn size_of(self) -> usize {
        properties(self).width as usize
    }

    /// Whether this is one of the four floating-point types.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(properties(self).class, Class::Float)
    }

    /// The lower-case name, such as `"bf16"`.
    pub const fn name(self) -> &'static str {
        properties(self).name
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
