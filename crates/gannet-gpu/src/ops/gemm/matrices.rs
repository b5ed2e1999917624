//! Batches of matrices whose indices each run over several axes of an array, as the patches of an image do.

use gannet_kernels::{Dtype, Layout};
use smallvec::{SmallVec, smallvec};

use crate::ir::{self, Buffer, Quads, Value};
use crate::ops::copy::generate;
use crate::{ALIGNMENT, Array, Result, Script};

pub(crate) const BATCH: usize = 0;
pub(crate) const ROW: usize = 1;
pub(crate) const COLUMN: usize = 2;

/// One digit of an index, and what counting it up does.
#[derive(Debug, Clone, Copy)]
pub struct Digit {
    /// How far it counts.
    pub len: usize,
    /// The elements that a count skips in memory.
    pub stride: isize,
    /// How far a count moves down and across the [`Window`].
    pub moves: [isize; 2],
}

impl Digit {
    /// A digit that stays in one place of the window.
    pub fn plain((len, stride): (usize, isize)) -> Self {
        Self { len, stride, moves: [0; 2] }
    }
}

/// The digits of an index, the slowest first.
pub type Digits = SmallVec<[Digit; 3]>;

/// A rectangle outside which elements count as zero.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    /// Where the element whose indices are all 0 is.
    pub origin: [isize; 2],
    /// Its height and width.
    pub size: [usize; 2],
}

/// A batch of matrices.
#[derive(Debug, Clone)]
pub struct Matrices {
    array: Array,
    /// The position of the element whose indices are all 0.
    start: isize,
    /// The digits of the batch, the row and the column; at least one each.
    indices: [Digits; 3],
    window: Option<Window>,
}

impl Matrices {
    /// Elements of `array` from the position `start`, by the digits of the batch, the row and the column.
    pub fn new(array: Array, start: isize, indices: [&[Digit]; 3], window: Option<Window>) -> Self {
        let leaves = |window: &Window, side: usize| {
            let reaches = indices.iter().copied().flatten().map(|x| x.moves[side] as i128 * (x.len as i128 - 1));
            let (back, on): (i128, i128) = (reaches.clone().map(|x| x.min(0)).sum(), reaches.map(|x| x.max(0)).sum());
            window.origin[side] as i128 + back < 0 || window.origin[side] as i128 + on >= window.size[side] as i128
        };
        let window = window.filter(|window| leaves(window, 0) || leaves(window, 1));
        Self { array, start, indices: indices.map(|digits| merged(digits, window.is_some())), window }
    }

    /// The matrices in the last two axes of `array`.
    pub fn of(array: Array) -> Self {
        let digits: Vec<_> = array.layout.axes().map(Digit::plain).collect();
        let (batch, matrix) = digits.split_at(digits.len() - 2);
        Self::new(array, 0, [batch, &matrix[..1], &matrix[1..]], None)
    }

    /// The size of the batch, and the rows and columns of a matrix.
    pub(crate) fn shape(&self) -> [usize; 3] {
        self.indices.each_ref().map(|digits| digits.iter().map(|digit| digit.len).product())
    }

    pub(crate) fn numel(&self) -> usize {
        self.shape().into_iter().fold(1, usize::saturating_mul)
    }

    pub(crate) fn array(&self) -> &Array {
        &self.array
    }

    pub(crate) fn dtype(&self) -> Dtype {
        self.array.dtype
    }

    /// Whether there is nothing to load.
    pub(crate) fn is_empty(&self) -> bool {
        self.array.numel() == 0 || self.shape().contains(&0)
    }

    pub(crate) fn transposed(mut self) -> Self {
        self.indices.swap(ROW, COLUMN);
        self
    }

    /// Whether `index` makes no difference.
    pub(crate) fn repeats(&self, index: usize) -> bool {
        self.indices[index].iter().all(|digit| digit.stride == 0 && digit.moves == [0; 2])
    }

    /// One matrix with the rows of the whole batch.
    pub(crate) fn stacked(&self) -> Self {
        let [batch, rows, columns] = &self.indices;
        Self::new(self.array, self.start, [&[], &[&batch[..], rows].concat(), columns], self.window)
    }

    /// The first matrix alone.
    pub(crate) fn first(&self) -> Self {
        Self::new(self.array, self.start, [&[], &self.indices[ROW], &self.indices[COLUMN]], self.window)
    }

    /// Whether neighbours along `index` are closer in memory than those along `other`, and neither is absent.
    pub(crate) fn is_closer_along(&self, index: usize, other: usize) -> bool {
        let fastest = |index: usize| self.indices[index][self.indices[index].len() - 1];
        let (own, other) = (fastest(index), fastest(other));
        own.len > 1 && (other.len == 1 || own.stride.unsigned_abs() < other.stride.unsigned_abs())
    }

    /// As an array of three axes, if it is one.
    pub(crate) fn as_array(&self) -> Option<Array> {
        let is_plain = self.window.is_none() && self.indices.iter().all(|digits| digits.len() == 1);
        let offset = self.array.layout.offset().checked_add_signed(self.start).filter(|_| is_plain)?;
        let strides = self.indices.each_ref().map(|digits| digits[0].stride);
        Some(self.array.with_layout(Layout::strided(&self.shape(), &strides, offset)?))
    }

    /// Whether its rows are made of runs: aligned 16 bytes, which are wholly inside the window or outside.
    pub(crate) fn has_runs(&self, script: &Script) -> bool {
        let unit = ALIGNMENT / self.dtype().size_of();
        let [batch, rows, columns] = &self.indices;
        let (fastest, slower) = columns.split_last().expect("an index has a digit");
        let steps = batch.iter().chain(rows).chain(slower).map(|digit| digit.stride);
        let is_whole_runs = fastest.stride == 1 && fastest.moves == [0; 2] && fastest.len.is_multiple_of(unit);
        is_whole_runs
            && steps.chain([self.start]).all(|step| step % unit as isize == 0)
            && script.starts_aligned(&self.array, unit)
    }

    /// Itself if it [has runs](Self::has_runs), and else a copy that has, whose rows are padded with zeros.
    pub(crate) fn in_runs(self, script: &mut Script) -> Result<Self> {
        if self.has_runs(script) {
            return Ok(self);
        }
        let [batch, rows, columns] = self.shape();
        let padded = columns.next_multiple_of(ALIGNMENT / self.dtype().size_of());
        let copy = script.scratch(self.dtype(), &[batch, rows, padded])?;
        generate(script, "gather_runs", copy.numel(), &[copy], |flat| {
            let place = ir::unravel(flat, copy.shape());
            let bound = self.bind();
            let width = ir::size(columns);
            let cursor = bound.element(&[place[BATCH], place[ROW], place[COLUMN].min(width - 1)]);
            let Fetched { bits, counts, .. } = bound.fetch(cursor, place[COLUMN].lt(width));
            vec![counts.select(bits, 0)]
        })?;
        Ok(Self::of(copy))
    }

    /// Binds it to the kernel being written.
    pub(crate) fn bind(&self) -> Bound {
        let word = |number: isize| ir::word(number as u32);
        let moved = |by: isize| if by == 0 { 0.into() } else { word(by) };
        let digit = |x: &Digit| (ir::size(x.len), Cursor([word(x.stride), moved(x.moves[0]), moved(x.moves[1])]));
        let [down, across] = self.window.map_or([0.into(); 2], |window| window.origin.map(word));
        Bound {
            buffer: Buffer::new(self.array),
            origin: Cursor([word(self.start), down, across]),
            indices: self.indices.each_ref().map(|digits| digits.iter().map(digit).collect()),
            window: self.window.map(|window| window.size.map(ir::size)),
        }
    }
}

/// The same index in as few digits as can be, since each costs a division.
fn merged(digits: &[Digit], keeps_moves: bool) -> Digits {
    let mut merged = Digits::new();
    for &digit in digits.iter().filter(|digit| digit.len != 1) {
        let digit = if keeps_moves { digit } else { Digit { moves: [0; 2], ..digit } };
        let whole = |step: isize| step.wrapping_mul(digit.len as isize);
        match merged.last_mut() {
            Some(slower) if slower.stride == whole(digit.stride) && slower.moves == digit.moves.map(whole) => {
                *slower = Digit { len: slower.len * digit.len, ..digit }
            }
            _ => merged.push(digit),
        }
    }
    if merged.is_empty() { smallvec![Digit::plain((1, 0))] } else { merged }
}

/// A position, and a place down and across the window. Those of an element's three indices add up.
#[derive(Clone, Copy)]
pub(crate) struct Cursor([Value; 3]);

impl Cursor {
    pub(crate) fn position(self) -> Value {
        self.0[0]
    }
}

impl std::ops::Add for Cursor {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] + other.0[at]))
    }
}

/// [`Matrices`] in a kernel.
pub(crate) struct Bound {
    buffer: Buffer,
    origin: Cursor,
    indices: [Vec<(Value, Cursor)>; 3],
    window: Option<[Value; 2]>,
}

/// An element on its way from memory. Nothing waits for it until its value is asked for.
#[derive(Clone, Copy)]
pub(crate) struct Fetched {
    bits: Value,
    dtype: Dtype,
    counts: Value,
}

impl Fetched {
    pub(crate) fn value(self) -> Value {
        let value = ir::decode(self.bits, self.dtype);
        if self.counts.bits() == Some(1) { value } else { self.counts.select(value, 0) }
    }
}

impl Bound {
    /// The corner of a matrix.
    pub(crate) fn matrix(&self, batch: Value) -> Cursor {
        self.origin + self.along(BATCH, batch)
    }

    /// The element with these three indices.
    pub(crate) fn element(&self, indices: &[Value]) -> Cursor {
        self.matrix(indices[BATCH]) + self.along(ROW, indices[ROW]) + self.along(COLUMN, indices[COLUMN])
    }

    /// How far `value` of `index`, which is in range, leads.
    pub(crate) fn along(&self, index: usize, mut value: Value) -> Cursor {
        let mut cursor = Cursor([0.into(); 3]);
        for (place, &(len, step)) in self.indices[index].iter().enumerate().rev() {
            let slower = if place == 0 { 0.into() } else { value / len };
            let count = value - slower * len;
            (cursor, value) = (cursor + Cursor(step.0.map(|step| count * step)), slower);
        }
        cursor
    }

    fn is_inside(&self, Cursor([_, down, across]): Cursor) -> Value {
        self.window.map_or(true.into(), |[height, width]| down.lt(height) & across.lt(width))
    }

    /// The element at `cursor`; zero if that is outside the window, or unless it `counts`.
    pub(crate) fn fetch(&self, cursor: Cursor, counts: Value) -> Fetched {
        let inside = self.is_inside(cursor);
        let bits = self.buffer.load_bits(inside.select(cursor.position(), 0));
        Fetched { bits, dtype: self.buffer.dtype(), counts: counts & inside }
    }

    /// The aligned word at `cursor`; likewise zero, and then the cursor may be out of range.
    pub(crate) fn fetch_word(&self, cursor: Cursor, counts: Value) -> Value {
        let counts = counts & self.is_inside(cursor);
        counts.select(self.buffer.load_words(counts.select(cursor.position(), 0), 1)[0], 0)
    }

    /// Starts to copy the run at `cursor` to the quad at `index` of `target`; likewise zeros.
    pub(crate) fn copy_quad(&self, cursor: Cursor, counts: Value, target: Quads, index: Value) {
        let counts = counts & self.is_inside(cursor);
        target.copy_from(index, &self.buffer, counts.select(cursor.position(), 0), counts);
    }

    pub(crate) fn store(&self, cursor: Cursor, value: Value) {
        self.buffer.store(cursor.position(), value);
    }
}
