//! Where a matrix's bits lie in memory.
//!
//! A *panel* is 16 rows, one in each lane of a 64-byte *vector*. It is a series of *stretches* of up to 256 terms, each of
//! which is a *head* with the fields of its scales, and then its groups of 32 codes.
//!
//! A lane holds a *quad*: four neighbouring codes of its row, one in each byte. A *plane* with `b` bits of each code takes
//! `b` vectors for a group, and has quad `q` in vector `q % b` from bit `q / b * b` on. The high plane follows the low one.

use super::{Encoding, GROUP, Scales};

/// The rows of a panel.
pub const PANEL: usize = 16;
/// The terms of every stretch but the last.
pub const STRETCH: usize = 256;
/// The size of a quad of each row of a panel.
pub const VECTOR_BYTES: usize = 4 * PANEL;

/// The sizes of a quantised matrix. Its memory is padded to whole panels and whole groups.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Panels {
    /// What its bits mean.
    pub encoding: Encoding,
    /// The outputs of a product with it.
    pub rows: usize,
    /// The terms of such a product.
    pub columns: usize,
}

/// The fields of a stretch's scales. Each is there for all 16 rows, and the floats come first.
#[derive(Debug, Clone, Copy)]
pub struct Head {
    /// The size of a float: 2 or 4.
    pub float_size: usize,
    /// How many floats a row has.
    pub floats: usize,
    /// How many bytes follow them.
    pub bytes: usize,
}

impl Head {
    /// Where the bytes begin.
    pub fn first_byte(self) -> usize {
        PANEL * self.float_size * self.floats
    }

    /// Its size, after which the codes begin.
    pub fn size(self) -> usize {
        (self.first_byte() + PANEL * self.bytes).next_multiple_of(VECTOR_BYTES)
    }
}

impl Encoding {
    /// That of a stretch of so many `terms`, which are whole groups.
    #[inline]
    pub fn head(self, terms: usize) -> Head {
        let groups = terms / GROUP;
        let (float_size, floats, bytes) = match self.scales {
            Scales::Half => (2, groups, 0),
            Scales::HalfAndBase => (2, 2 * groups, 0),
            Scales::Exponent => (2, 0, groups),
            Scales::Nested { group, .. } => (2, 1, if usize::from(group) == GROUP { 8 } else { 16 }),
            Scales::NestedWithBase | Scales::NestedNibbles => (2, 2, 16),
            Scales::Single { block, has_zeros } => {
                let blocks = terms.div_ceil(block.into());
                (4, blocks, if has_zeros { blocks } else { 0 })
            }
        };
        Head { float_size, floats, bytes }
    }

    /// The size of a group's codes for all the rows of a panel.
    #[inline]
    pub fn group_bytes(self) -> usize {
        self.bits as usize * VECTOR_BYTES
    }

    /// The size of a stretch of so many `terms`.
    #[inline]
    pub fn stretch_bytes(self, terms: usize) -> usize {
        if terms == 0 { 0 } else { self.head(terms).size() + terms / GROUP * self.group_bytes() }
    }
}

impl Panels {
    /// How many panels there are.
    pub fn count(&self) -> usize {
        self.rows.div_ceil(PANEL)
    }

    /// How many stretches a panel has.
    pub fn stretches(&self) -> usize {
        self.columns.div_ceil(STRETCH)
    }

    /// The terms of a `stretch`, with those that pad its last group.
    #[inline]
    pub fn terms(&self, stretch: usize) -> usize {
        (self.columns - stretch * STRETCH).min(STRETCH).next_multiple_of(GROUP)
    }

    /// The size of a panel.
    pub fn panel_bytes(&self) -> usize {
        let rest = (self.columns % STRETCH).next_multiple_of(GROUP);
        (self.columns / STRETCH)
            .saturating_mul(self.encoding.stretch_bytes(STRETCH))
            .saturating_add(self.encoding.stretch_bytes(rest))
    }

    /// The shape of the 32-bit words that hold it.
    pub fn words(&self) -> [usize; 2] {
        [self.count(), self.panel_bytes() / 4]
    }
}
