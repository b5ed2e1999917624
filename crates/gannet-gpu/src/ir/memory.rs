//! Arrays as a kernel sees them: buffers on the device, and memory that a group shares.

use gannet_kernels::{Dtype, Layout, MAX_RANK};
use smallvec::SmallVec;

use super::builder::{buffer_of, emit, new_name, push, with};
use super::{Expression, Operand, Place, Statement, Type, Value, decode, encode, has_failed, size, when, word};
use crate::{Array, Writes};

/// The row-major indices of the `flat`-th element of `shape`, whose lengths are given with the launch.
pub fn unravel(flat: Value, shape: &[usize]) -> SmallVec<[Value; MAX_RANK]> {
    let mut indices = SmallVec::from_elem(flat, shape.len());
    let mut rest = flat;
    for (axis, &len) in shape.iter().enumerate().skip(1).rev() {
        let len = size(len);
        let outer = rest / len;
        (indices[axis], rest) = (rest - outer * len, outer);
    }
    indices.iter_mut().take(1).for_each(|first| *first = rest);
    indices
}

/// Where the elements of a layout lie, by their rank in row-major order. One serves any number of them.
#[derive(Clone)]
pub struct RowMajor {
    /// The length and the stride of each axis.
    axes: SmallVec<[[Value; 2]; MAX_RANK]>,
}

impl RowMajor {
    /// Gives the lengths and strides of `layout` with the launch.
    pub fn new(layout: &Layout) -> Self {
        let [merged] = Layout::merge_axes([layout]);
        // A few ranks stand for all, so that there are few kernels to compile.
        let padding = std::iter::repeat_n((1, 0), merged.rank().next_power_of_two() - merged.rank());
        Self { axes: merged.axes().chain(padding).map(|(len, stride)| [size(len), word(stride as u32)]).collect() }
    }

    /// The position of the element that comes `flat`-th.
    pub fn nth(&self, flat: Value) -> Value {
        let mut position = Value::from(0);
        let mut rest = flat;
        for &[len, stride] in self.axes[1..].iter().rev() {
            let outer = rest / len;
            position = position + (rest - outer * len) * stride;
            rest = outer;
        }
        position + rest * self.axes[0][1]
    }
}

/// An [`Array`] bound to the kernel being written.
///
/// A *position* is a `U32` count of elements from the one whose indices are all 0; a negative stride wraps. Nothing
/// checks positions: a kernel stays inside its arrays, also in loads whose result it discards.
#[derive(Clone)]
pub struct Buffer {
    pub(super) number: u32,
    array: Array,
    pub(super) offset: Value,
    strides: std::cell::OnceCell<SmallVec<[Value; MAX_RANK]>>,
}

impl Buffer {
    /// Binds `array`. Arrays of one slot share a binding, so a kernel may write over what it reads.
    pub fn new(array: Array) -> Self {
        Self { number: buffer_of(&array), array, offset: size(array.layout.offset()), strides: Default::default() }
    }

    /// What it binds.
    pub fn array(&self) -> &Array {
        &self.array
    }

    /// The type of its elements.
    pub fn dtype(&self) -> Dtype {
        self.array.dtype
    }

    /// The stride of `axis`, given with the launch.
    pub fn stride(&self, axis: usize) -> Value {
        self.strides.get_or_init(|| self.array.layout.strides().iter().map(|&stride| word(stride as u32)).collect())
            [axis]
    }

    /// The position of the element at `indices`. Those left out at the end are 0.
    pub fn position(&self, indices: &[Value]) -> Value {
        indices.iter().enumerate().fold(0.into(), |sum, (axis, &index)| sum + index * self.stride(axis))
    }

    /// The position of the element that comes `flat`-th in row-major order.
    pub fn nth(&self, flat: Value) -> Value {
        RowMajor::new(&self.array.layout).nth(flat)
    }

    /// The bits at `position`, as [`Type::stored`].
    pub fn load_bits(&self, position: impl Operand) -> Value {
        emit(Type::stored(self.dtype()), Expression::Load(Place::Buffer(self.number), self.offset + position))
    }

    /// The element at `position`, as [`Type::of`] its dtype.
    pub fn load(&self, position: impl Operand) -> Value {
        decode(self.load_bits(position), self.dtype())
    }

    /// Records `store`, under the array's condition for writing.
    pub(super) fn write(&self, atomic: bool, store: impl FnOnce()) {
        self.mark_written(atomic);
        match self.array.writes {
            Writes::Always => store(),
            Writes::UnlessFailed => when(!has_failed(), store),
            Writes::IfFailed => when(has_failed(), store),
        }
    }

    fn mark_written(&self, atomic: bool) {
        with(|recording| {
            let buffer = &mut recording.buffers[self.number as usize];
            (buffer.written, buffer.atomic) = (true, buffer.atomic || atomic);
        });
    }

    /// The word of as many elements' bits as fill one.
    pub(super) fn word_of(&self, parts: &[Value]) -> Value {
        let bits = 8 * self.dtype().size_of() as u32;
        (0..).zip(parts).fold(0.into(), |word: Value, (at, part)| word | (part.bitcast(Type::U32) << (bits * at)))
    }

    /// Writes `bits`, which are [`Type::stored`], at `position`.
    pub fn store_bits(&self, position: impl Operand, bits: Value) {
        let index = self.offset + position;
        let bits = bits.of_type(Type::stored(self.dtype()));
        self.write(self.dtype().size_of() < 4, || push(Statement::Store(Place::Buffer(self.number), index, bits)));
    }

    /// Writes `value`, of any type, at `position`, converted as `cast` does.
    pub fn store(&self, position: impl Operand, value: Value) {
        self.store_bits(position, encode(value, self.dtype()));
    }

    /// Writes as many neighbours as make whole words, from a `position` that starts one. That is quicker than
    /// one by one for narrow elements, and is for arrays that [fill their slot](crate::Script::fills_slot).
    pub fn store_words(&self, position: Value, bits: &[Value]) {
        let width = self.dtype().size_of() as u32;
        let in_word = (4 / width).max(1);
        for (start, parts) in (0..).step_by(in_word as usize).zip(bits.chunks_exact(in_word as usize)) {
            if let [whole] = parts {
                self.store_bits(position + start, *whole);
                continue;
            }
            let index = self.offset + position + start;
            let word = self.word_of(parts);
            self.write(false, || push(Statement::StoreWord(self.number, index, word)));
        }
    }

    /// Raises the `I32` at `position` to at least `value`, atomically, and returns what was there.
    pub(super) fn atomic_max(&self, position: impl Operand, value: Value) -> Value {
        self.mark_written(true);
        emit(Type::I32, Expression::AtomicMax(self.number, self.offset + position, value.of_type(Type::I32)))
    }
}

/// An array that the threads of a group share. It starts with unspecified content.
#[derive(Clone, Copy)]
pub struct Shared {
    pub(super) number: u32,
    pub(super) ty: Type,
}

impl Shared {
    /// A new array of `len` values, which are not `Bool`.
    pub fn new(ty: Type, len: u32) -> Self {
        with(|recording| {
            recording.shared.push((ty, len));
            Self { number: recording.shared.len() as u32 - 1, ty }
        })
    }

    /// The value at `index`.
    pub fn load(self, index: impl Operand) -> Value {
        emit(self.ty, Expression::Load(Place::Shared(self.number), index.of_type(Type::U32)))
    }

    /// Writes `value` at `index`.
    pub fn store(self, index: impl Operand, value: impl Operand) {
        push(Statement::Store(Place::Shared(self.number), index.of_type(Type::U32), value.of_type(self.ty)));
    }
}

/// A shared array of runs of four values. A run of 32-bit values moves in one instruction.
#[derive(Clone, Copy)]
pub struct Quads(pub(super) Shared);

impl Quads {
    /// A new array of `len` runs.
    pub fn new(ty: Type, len: u32) -> Self {
        Self(Shared::new(ty, 4 * len))
    }

    /// The run at `index`.
    pub fn load(self, index: Value) -> [Value; 4] {
        if self.0.ty.size() > 4 {
            let first = index * 4;
            return [0, 1, 2, 3].map(|at| self.0.load(first + at));
        }
        let values = [self.0.ty; 4].map(new_name);
        push(Statement::LoadQuad(values, self.0.number, index.of_type(Type::U32)));
        values
    }

    /// Writes the run at `index`.
    pub fn store(self, index: Value, values: [Value; 4]) {
        if self.0.ty.size() > 4 {
            let first = index * 4;
            return (0..).zip(values).for_each(|(at, value)| self.0.store(first + at, value));
        }
        let values = values.map(|value| value.of_type(self.0.ty));
        push(Statement::StoreQuad(self.0.number, index.of_type(Type::U32), values));
    }
}
