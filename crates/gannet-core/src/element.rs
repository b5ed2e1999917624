//! The Rust types of elements.

use half::{bf16, f16};

use crate::Dtype;

/// A Rust type that tensors can hold: `f32`, `f64`, [`f16`](struct@f16), [`bf16`], `i64`, `i32`, `u8` or `bool`.
pub trait Element: sealed::Sealed + Copy + PartialOrd + std::fmt::Debug + Send + Sync + 'static {
    /// The matching dtype.
    const DTYPE: Dtype;
}

pub(crate) mod sealed {
    /// Lets elements be viewed as bytes and back, and keeps other crates from adding element types.
    pub trait Sealed: bytemuck::NoUninit + bytemuck::CheckedBitPattern {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
        }
    )*};
}

elements!(f32 => F32, f64 => F64, f16 => F16, bf16 => BF16, i64 => I64, i32 => I32, u8 => U8, bool => Bool);
