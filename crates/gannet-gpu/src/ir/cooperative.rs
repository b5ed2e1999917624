//! What only WGSL has: square matrices that a subgroup holds and multiplies together, in a layout that it keeps to itself.

use super::builder::{new_number, push};
use super::{Operand, Shared, Statement, Type, Value};

/// The matrices that a device multiplies. Their sums are `F32`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cooperative {
    /// 8 or 16.
    pub side: u32,
    /// Whether the factors are `f16`, rather than `f32`.
    pub halves: bool,
}

/// A row-major matrix in shared memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct InShared {
    /// The array.
    pub array: u32,
    /// The index of its first element, which is the same in the whole subgroup.
    pub start: Value,
    /// The elements from one row to the next. Both numbers are multiples of 16 bytes.
    pub stride: u32,
}

/// A statement that has no form in CUDA. Matrices are named by number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum CooperativeStatement {
    /// Makes a variable of sums, which are zero.
    Declare(u32, Cooperative),
    /// Names a factor, which is a left one if the flag is set.
    Load(u32, Cooperative, bool, InShared),
    /// Adds the product of the second and the third to the first.
    MultiplyAdd(u32, u32, u32),
    /// Writes sums.
    Store(u32, InShared),
    /// Writes an `F32` at an index of this shared array, which holds `f16` and which only such statements write.
    StoreHalf(u32, Value, Value),
}

/// A factor.
#[derive(Clone, Copy)]
pub struct Factor(u32);

/// A variable of sums.
#[derive(Clone, Copy)]
pub struct Sums(u32);

impl Shared {
    /// The matrix at `start` whose rows are `stride` apart.
    pub fn matrix(self, start: Value, stride: u32) -> InShared {
        InShared { array: self.number, start: start.of_type(Type::U32), stride }
    }
}

impl Cooperative {
    /// Writes an `F32`, which the factors' type holds exactly, to a shared array of factors.
    pub fn stage(self, array: Shared, index: Value, value: Value) {
        if self.halves {
            push(Statement::Cooperative(CooperativeStatement::StoreHalf(array.number, index, value)));
        } else {
            array.store(index, value);
        }
    }

    /// Loads a factor.
    pub fn factor(self, is_left: bool, source: InShared) -> Factor {
        let name = new_number();
        push(Statement::Cooperative(CooperativeStatement::Load(name, self, is_left, source)));
        Factor(name)
    }

    /// Sums that are zero.
    pub fn sums(self) -> Sums {
        let name = new_number();
        push(Statement::Cooperative(CooperativeStatement::Declare(name, self)));
        Sums(name)
    }
}

impl Sums {
    /// Adds `left @ right`.
    pub fn add_product(self, left: Factor, right: Factor) {
        push(Statement::Cooperative(CooperativeStatement::MultiplyAdd(self.0, left.0, right.0)));
    }

    /// Writes them to an array of `F32`.
    pub fn store(self, target: InShared) {
        push(Statement::Cooperative(CooperativeStatement::Store(self.0, target)));
    }
}
