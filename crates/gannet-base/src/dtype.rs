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
    /// Complex number with two `f32` parts.
    C64,
    /// Complex number with two `f64` parts.
    C128,
    /// 8-bit signed integer.
    I8,
}

/// What sort of number an element is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// Real floating point.
    Float,
    /// Two floats, the real part first.
    Complex,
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
    /// 128 bits.
    Bits128 = 16,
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
    /// The type in which its arithmetic, or that of its parts, is done.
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
        I8 => ("i8", Bits8, Integer, I64),
        U8 => ("u8", Bits8, Integer, I64),
        Bool => ("bool", Bits8, Boolean, F32),
        C64 => ("c64", Bits64, Complex, F32),
        C128 => ("c128", Bits128, Complex, F64),
    };
    Properties { name, width, class, compute }
}

/// Whether it is a float that is computed in a wider one.
#[inline]
pub const fn is_half(dtype: Dtype) -> bool {
    dtype.is_float() && dtype.size_of() < properties(dtype).compute.size_of()
}

/// Whether it has gradients.
#[inline]
pub const fn is_differentiable(dtype: Dtype) -> bool {
    matches!(properties(dtype).class, Class::Float | Class::Complex)
}

/// The type of the parts of a complex `dtype`; any other is its own.
#[inline]
pub const fn part_type(dtype: Dtype) -> Dtype {
    if dtype.is_complex() { properties(dtype).compute } else { dtype }
}

/// The narrowest complex type that holds the values of a float or complex `dtype`.
#[inline]
pub const fn complex_type(dtype: Dtype) -> Dtype {
    if matches!(properties(dtype).compute, Dtype::F64) { Dtype::C128 } else { Dtype::C64 }
}

/// The type in which a program computes on inputs of these types.
#[inline]
pub fn compute_type(inputs: impl IntoIterator<Item = Dtype>) -> Dtype {
    let (mut float, mut integer) = (false, false);
    for Properties { class, compute, .. } in inputs.into_iter().map(properties) {
        match class {
            Class::Float | Class::Complex if compute == Dtype::F64 => return compute,
            Class::Float | Class::Complex => float = true,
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

    /// Whether this is one of the four real floating-point types.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(properties(self).class, Class::Float)
    }

    /// Whether this is `C64` or `C128`.
    #[inline]
    pub const fn is_complex(self) -> bool {
        matches!(properties(self).class, Class::Complex)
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
