//! Arrays as lines along one axis.

use super::reduce::Folds;
use crate::Array;
use crate::ir::{self, Buffer, Operand, Type, Value};

/// The elements of an array that differ only in one axis.
pub struct Lane {
    buffer: Buffer,
    start: Value,
    stride: Value,
}

impl Lane {
    /// The lane along `axis`, which is not empty, that comes `number`-th in the row-major order of the other axes.
    pub fn new(array: Array, axis: usize, number: Value) -> Self {
        let buffer = Buffer::new(array.with_layout(array.layout.select(axis, 0)));
        Self { start: buffer.nth(number), stride: ir::word(array.layout.strides()[axis] as u32), buffer }
    }

    fn position(&self, index: impl Operand) -> Value {
        self.start + index.of_type(Type::U32) * self.stride
    }

    /// The element at `index`.
    pub fn load(&self, index: impl Operand) -> Value {
        self.buffer.load(self.position(index))
    }

    /// The stored bits at `index`.
    pub fn load_bits(&self, index: Value) -> Value {
        self.buffer.load_bits(self.position(index))
    }

    /// Writes `value`, of any type, at `index`.
    pub fn store(&self, index: Value, value: Value) {
        self.buffer.store(self.position(index), value);
    }

    /// Writes stored bits at `index`.
    pub fn store_bits(&self, index: Value, bits: Value) {
        self.buffer.store_bits(self.position(index), bits);
    }
}

/// The numbers of elements before `axis`, along it and after it.
pub fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

/// The lanes of a row-major array of `[outer, len, inner]` elements.
pub fn lanes_of([outer, len, inner]: [usize; 3]) -> Folds {
    Folds { count: outer * inner, len, along_memory: inner == 1 }
}

/// The lane of the `flat`-th of `[outer, len, inner]` elements, and its index there.
pub fn place_in_lane(flat: Value, shape: [usize; 3]) -> (Value, Value) {
    let place = ir::unravel(flat, &shape);
    (place[0] * ir::size(shape[2]) + place[2], place[1])
}
