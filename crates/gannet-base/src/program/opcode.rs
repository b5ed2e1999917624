//! The operations of elementwise programs.

use crate::math::Function;

macro_rules! opcodes {
    ($($(#[$doc:meta])* $opcode:ident $name:literal $arity:literal,)*) => {
        /// An operation on one to three values.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Opcode {
            $($(#[$doc])* $opcode,)*
            /// A mathematical function, on floats only.
            Math(Function),
        }

        impl Opcode {
            /// The number of arguments.
            pub fn arity(self) -> usize {
                match self {
                    $(Self::$opcode => $arity,)*
                    Self::Math(function) => function.arity(),
                }
            }

            /// The name shown in printed programs.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$opcode => $name,)*
                    Self::Math(function) => function.name(),
                }
            }
        }
    };
}

opcodes! {
    /// `-a`.
    Neg "neg" 1,
    /// `|a|`.
    Abs "abs" 1,
    /// -1, 0 or 1, and NaN for NaN.
    Sign "sign" 1,
    /// The square root, on floats only.
    Sqrt "sqrt" 1,
    /// Rounds down.
    Floor "floor" 1,
    /// Rounds up.
    Ceil "ceil" 1,
    /// Rounds to the nearest, halves to even.
    Round "round" 1,
    /// Rounds toward zero.
    Trunc "trunc" 1,
    /// `max(a, 0)`, keeping NaN.
    Relu "relu" 1,
    /// The nearest `f16`, on floats only.
    RoundToF16 "round_to_f16" 1,
    /// The nearest `bf16`, on floats only.
    RoundToBF16 "round_to_bf16" 1,
    /// `a + b`.
    Add "add" 2,
    /// `a - b`.
    Sub "sub" 2,
    /// `a * b`.
    Mul "mul" 2,
    /// `a / b`. Integers round down, and fail on a zero divisor.
    Div "div" 2,
    /// The larger, or NaN if either is.
    Maximum "maximum" 2,
    /// The smaller, or NaN if either is.
    Minimum "minimum" 2,
    /// The product within an op's own slope: `a * b`, but 0 if either is 0, even when the other is infinite or NaN.
    Chain "chain" 2,
    /// 0 where `b <= 0`, else `a`.
    WherePositive "where_positive" 2,
    /// The bits set in both, on integers only.
    BitAnd "bit_and" 2,
    /// The bits set in either, on integers only.
    BitOr "bit_or" 2,
    /// The bits set in exactly one, on integers only.
    BitXor "bit_xor" 2,
    /// `a << b` in 64 bits, on integers only. Outside `0..64`, `b` moves every bit out.
    ShiftLeft "shift_left" 2,
    /// `a >> b` in the same way, with copies of the sign coming in.
    ShiftRight "shift_right" 2,
    /// Whether `a == b`.
    Eq "eq" 2,
    /// Whether `a != b`.
    Ne "ne" 2,
    /// Whether `a < b`.
    Lt "lt" 2,
    /// Whether `a <= b`.
    Le "le" 2,
    /// `b` where `a` is not 0, else `c`.
    Select "select" 3,
}

impl Opcode {
    pub(super) fn cost(self) -> usize {
        match self {
            Self::Math(function) => function.cost(),
            Self::Sqrt | Self::Div | Self::RoundToF16 => 3,
            _ => 1,
        }
    }

    /// Whether it can be a link of a chain.
    pub fn links(self) -> bool {
        !matches!(self, Self::Math(_) | Self::RoundToF16)
    }
}
