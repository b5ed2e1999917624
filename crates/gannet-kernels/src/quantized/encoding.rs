//! What a matrix's bits mean: a weight is `scale * value(code) + base`, with a scale and a base for each group of a row.

/// The terms of most groups. The others have half as many.
pub const GROUP: usize = 32;

/// How a matrix's weights are stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Encoding {
    /// Of a code: 2 to 6, or 8.
    pub bits: u32,
    /// What the codes stand for.
    pub values: Values,
    /// How the scales and bases are stored.
    pub scales: Scales,
}

/// The integer that a code stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Values {
    /// The code less this.
    Offset(u8),
    /// The entry for a code of 4 bits.
    Table(&'static [i8; 16]),
}

/// The fields from which scales and bases follow. A *nested* kind has its floats once for 256 terms.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Scales {
    /// An `f16` for each group.
    Half,
    /// The same, and then the bases as `f16`, in pairs.
    HalfAndBase,
    /// A byte `e` for each group, whose scale is `2^(e - 128)`.
    Exponent,
    /// An `f16`, times a byte less `zero` for each group.
    Nested {
        /// The terms of a group.
        group: u8,
        /// The byte for a scale of 0.
        zero: u8,
    },
    /// Two `f16`, times eight bytes for the scales and eight for the negated bases.
    NestedWithBase,
    /// The same for groups of 16, with the scale in the low half of a byte and the negated base in the high half.
    NestedNibbles,
    /// An `f32` for each block, and perhaps a byte: the code that stands for 0.
    Single {
        /// The terms of a block: a power of two from 16 to 256.
        block: u16,
        /// Whether it has those bytes.
        has_zeros: bool,
    },
}

impl Encoding {
    /// The terms that the kernels scale together.
    pub fn group(self) -> usize {
        match self.scales {
            Scales::Nested { group, .. } => group.into(),
            Scales::NestedNibbles | Scales::Single { block: 16, .. } => GROUP / 2,
            _ => GROUP,
        }
    }

    /// Whether a base can be other than 0.
    pub fn has_bases(self) -> bool {
        use Scales::*;
        matches!(self.scales, HalfAndBase | NestedWithBase | NestedNibbles | Single { has_zeros: true, .. })
    }

    /// The bits of a code in its low plane and in its high one.
    pub fn planes(self) -> [u32; 2] {
        let low = 1 << self.bits.ilog2();
        [low, self.bits - low]
    }
}

impl Values {
    #[inline(always)]
    pub(super) fn of(self, code: u8) -> i32 {
        match self {
            Self::Offset(offset) => i32::from(code) - i32::from(offset),
            Self::Table(table) => table[usize::from(code % 16)].into(),
        }
    }

    /// What makes every value an unsigned byte.
    pub(super) fn offset(self) -> u8 {
        match self {
            Self::Offset(offset) => offset,
            Self::Table(table) => table.iter().fold(0, |least, &value| least.min(value)).unsigned_abs(),
        }
    }
}
