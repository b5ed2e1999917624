//! Macros that implement [`Real`](super::Real) from a processor's intrinsics.

/// Defines methods that each evaluate one expression of intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        fn $name($($parameters)*) -> $result {
            // SAFETY: a vector or mask of this type is made only where the processor has its instructions.
            unsafe { $body }
        }
    )*};
    ($(unsafe fn $name:ident($($parameters:tt)*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        unsafe fn $name($($parameters)*) -> $result {
            // SAFETY: the processor has this type's instructions, and the caller vouches for the memory.
            unsafe { $body }
        }
    )*};
}

/// Implements the arithmetic operators for a wrapper, from functions of the wrapped values.
macro_rules! operators {
    ($type:ident: $add:path, $sub:path, $mul:path, $div:path) => {
        operators!(@each $type: Add add $add, Sub sub $sub, Mul mul $mul, Div div $div);
        impl std::ops::Neg for $type {
            type Output = Self;
            intrinsics! { fn neg(self) -> Self = self.xor(Self::constant(-0.0)); }
        }
    };
    (@each $type:ident: $($operator:ident $method:ident $function:path),*) => {$(
        impl std::ops::$operator for $type {
            type Output = Self;
            intrinsics! { fn $method(self, other: Self) -> Self = Self($function(self.0, other.0)); }
        }
        impl std::ops::$operator<f64> for $type {
            type Output = Self;
            intrinsics! { fn $method(self, other: f64) -> Self = Self($function(self.0, Self::constant(other).0)); }
        }
    )*};
}

/// Defines a [`Mask`](super::Mask) around `$raw`, from functions and expressions of the wrapped values.
macro_rules! mask {
    ($type:ident($raw:ty): $and:path, $or:path, |$x:ident| not $not:expr, any $any:expr) => {
        #[derive(Clone, Copy)]
        pub(crate) struct $type(pub(crate) $raw);

        impl std::ops::BitAnd for $type {
            type Output = Self;
            intrinsics! { fn bitand(self, other: Self) -> Self = Self($and(self.0, other.0)); }
        }
        impl std::ops::BitOr for $type {
            type Output = Self;
            intrinsics! { fn bitor(self, other: Self) -> Self = Self($or(self.0, other.0)); }
        }
        impl std::ops::Not for $type {
            type Output = Self;
            intrinsics! { fn not(self) -> Self = { let $x = self.0; Self($not) }; }
        }
        impl $crate::simd::Mask for $type {
            intrinsics! { fn any(self) -> bool = { let $x = self.0; $any }; }
        }
    };
}

/// Overrides `Real::outlined` for a type whose instructions not every processor of the target has.
#[cfg(target_arch = "x86_64")]
macro_rules! outlined_with {
    ($features:literal) => {
        #[inline(always)]
        fn outlined<T>(f: impl FnOnce() -> T) -> T {
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn call<T>(f: impl FnOnce() -> T) -> T {
                f()
            }
            // SAFETY: this type is named only where the processor has its instructions.
            unsafe { call(f) }
        }
    };
}
