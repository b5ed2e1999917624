//! GGUF's block formats.

use std::fmt;

use super::{Encoding, Scales, Values};

/// A way to store a matrix in a few bits for each weight. They are GGUF's, and have its names.
///
/// Each divides a row into blocks with scales of their own: of 256 weights for the K formats and `IQ4_XS`, and else of 32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[allow(non_camel_case_types)]
pub enum BlockFormat {
    /// 4.5 bits for each weight.
    Q4_0,
    /// 5 bits: `Q4_0` with an offset for each block.
    Q4_1,
    /// 5.5 bits.
    Q5_0,
    /// 6 bits: `Q5_0` with an offset for each block.
    Q5_1,
    /// 8.5 bits.
    Q8_0,
    /// 2.6 bits.
    Q2_K,
    /// 3.4 bits.
    Q3_K,
    /// 4.5 bits.
    Q4_K,
    /// 5.5 bits.
    Q5_K,
    /// 6.6 bits.
    Q6_K,
    /// 4.5 bits, with levels that are closer near zero.
    IQ4_NL,
    /// 4.25 bits, with those levels.
    IQ4_XS,
    /// 4.25 bits: floats of 4 bits that share an exponent.
    MXFP4,
}

const UNEVEN_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the floats with two bits of exponent and one of fraction.
const FLOAT_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// One row of the table of formats.
struct Properties {
    name: &'static str,
    block_bytes: usize,
    encoding: Encoding,
}

impl BlockFormat {
    /// All of them.
    pub const ALL: &[Self] = {
        use BlockFormat::*;
        &[Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4]
    };

    fn properties(self) -> Properties {
        use {BlockFormat::*, Scales::*, Values::*};
        let (name, block_bytes, bits, values, scales) = match self {
            Q4_0 => ("q4_0", 18, 4, Offset(8), Half),
            Q4_1 => ("q4_1", 20, 4, Offset(0), HalfAndBase),
            Q5_0 => ("q5_0", 22, 5, Offset(16), Half),
            Q5_1 => ("q5_1", 24, 5, Offset(0), HalfAndBase),
            Q8_0 => ("q8_0", 34, 8, Offset(128), Half),
            Q2_K => ("q2_k", 84, 2, Offset(0), NestedNibbles),
            Q3_K => ("q3_k", 110, 3, Offset(4), Nested { group: 16, zero: 32 }),
            Q4_K => ("q4_k", 144, 4, Offset(0), NestedWithBase),
            Q5_K => ("q5_k", 176, 5, Offset(0), NestedWithBase),
            Q6_K => ("q6_k", 210, 6, Offset(32), Nested { group: 16, zero: 128 }),
            IQ4_NL => ("iq4_nl", 18, 4, Table(&UNEVEN_LEVELS), Half),
            IQ4_XS => ("iq4_xs", 136, 4, Table(&UNEVEN_LEVELS), Nested { group: 32, zero: 32 }),
            MXFP4 => ("mxfp4", 17, 4, Table(&FLOAT_LEVELS), Exponent),
        };
        Properties { name, block_bytes, encoding: Encoding { bits, values, scales } }
    }

    /// The lower-case name, such as `"q4_k"`.
    pub fn name(self) -> &'static str {
        self.properties().name
    }

    /// The weights in a block, which must divide the length of a row.
    pub fn block_len(self) -> usize {
        match self.properties().encoding.scales {
            Scales::Nested { .. } | Scales::NestedWithBase | Scales::NestedNibbles => super::STRETCH,
            _ => super::GROUP,
        }
    }

    /// The size of a block in a file.
    pub fn block_bytes(self) -> usize {
        self.properties().block_bytes
    }
}

impl Encoding {
    /// That of `format`.
    pub fn of(format: BlockFormat) -> Self {
        format.properties().encoding
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
