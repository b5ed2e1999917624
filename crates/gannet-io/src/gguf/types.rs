//! ggml's types of tensors, by their codes.

use gannet_core::{BlockFormat, Dtype};

use crate::encoding::Encoding;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Type {
    Plain(Encoding),
    Blocks(BlockFormat),
    Lacking(&'static str),
}

const TYPES: &[(u32, Type)] = {
    use {BlockFormat::*, Dtype::*, Type::*};
    &[
        (0, Plain(Encoding::of(F32))),
        (1, Plain(Encoding::of(F16))),
        (2, Blocks(Q4_0)),
        (3, Blocks(Q4_1)),
        (6, Blocks(Q5_0)),
        (7, Blocks(Q5_1)),
        (8, Blocks(Q8_0)),
        (9, Lacking("Q8_1")),
        (10, Blocks(Q2_K)),
        (11, Blocks(Q3_K)),
        (12, Blocks(Q4_K)),
        (13, Blocks(Q5_K)),
        (14, Blocks(Q6_K)),
        (15, Lacking("Q8_K")),
        (16, Lacking("IQ2_XXS")),
        (17, Lacking("IQ2_XS")),
        (18, Lacking("IQ3_XXS")),
        (19, Lacking("IQ1_S")),
        (20, Blocks(IQ4_NL)),
        (21, Lacking("IQ3_S")),
        (22, Lacking("IQ2_S")),
        (23, Blocks(IQ4_XS)),
        (24, Plain(Encoding::of(I8))),
        (25, Plain(Encoding::integer(2, false).unwrap())),
        (26, Plain(Encoding::of(I32))),
        (27, Plain(Encoding::of(I64))),
        (28, Plain(Encoding::of(F64))),
        (29, Lacking("IQ1_M")),
        (30, Plain(Encoding::of(BF16))),
        (31, Lacking("Q4_0_4_4")),
        (32, Lacking("Q4_0_4_8")),
        (33, Lacking("Q4_0_8_8")),
        (34, Lacking("TQ1_0")),
        (35, Lacking("TQ2_0")),
        (39, Blocks(MXFP4)),
        (40, Lacking("NVFP4")),
        (41, Lacking("Q1_0")),
    ]
};

impl Type {
    pub fn with(code: u32) -> Option<Self> {
        TYPES.iter().find(|entry| entry.0 == code).map(|entry| entry.1)
    }

    pub fn code(self) -> Option<u32> {
        TYPES.iter().find(|entry| entry.1 == self).map(|entry| entry.0)
    }

    /// The elements and the bytes of a block, if gannet knows them.
    pub fn block(self) -> Option<[usize; 2]> {
        match self {
            Self::Blocks(format) => Some([format.block_len(), format.block_bytes()]),
            Self::Plain(encoding) => Some([1, encoding.size]),
            Self::Lacking(_) => None,
        }
    }
}
