//! Transposing one tile.

use std::mem::MaybeUninit;

use crate::Layout;
use crate::simd::{self, Cache, LINE, prefetch};
use crate::strided::{Plane, copy_plane};

/// The side of the square of elements that a transposing task moves at a time.
pub(super) const TILE: usize = 64;

/// Where the arrays of a transpose are likely to be.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Residence {
    OwnCache,
    SharedCache,
    Memory,
}

impl Residence {
    pub(super) fn of(bytes: usize) -> Self {
        match bytes {
            simd::STREAMED_FROM.. => Self::Memory,
            _ if bytes < 2 << 20 => Self::OwnCache,
            _ => Self::SharedCache,
        }
    }
}

/// A short axis of stride 1 and the axis that continues it in memory, as a filter's taps and inputs, if neither is the last.
/// A tile's rows run along both.
pub(super) fn folded_axes(source: &Layout) -> Option<[usize; 2]> {
    let mut axes = source.axes();
    let (width, step) = axes.next_back()?;
    let inner = axes.clone().position(|(len, stride)| stride == 1 && len < TILE / 2)?;
    let outer = axes.position(|(_, stride)| stride == source.shape()[inner] as isize)?;
    (width >= 16 && step.abs() > 1 && inner != outer).then_some([inner, outer])
}

/// After each run of so many rows, the destination begins again this much further on.
#[derive(Clone, Copy)]
pub(super) struct Fold {
    pub rows: usize,
    pub step: isize,
}

impl Fold {
    /// [`transpose`] into the rows from `first` on of the plane at `top`.
    #[inline(never)]
    pub(super) unsafe fn transpose<E: Copy>(
        self,
        source: *const E,
        column_step: isize,
        (top, first): (*mut E, usize),
        row_step: isize,
        shape @ [rows, columns]: [usize; 2],
    ) {
        let mut tile = MaybeUninit::<[E; TILE * TILE]>::uninit();
        let tile = tile.as_mut_ptr().cast::<E>();
        // SAFETY: the caller's tile, which fits this one; only what has been written there is read.
        unsafe {
            transpose(source, column_step, tile, TILE as isize, shape, Residence::SharedCache);
            for row in 0..rows {
                let (run, within) = ((first + row) / self.rows, (first + row) % self.rows);
                let place = top.offset(run as isize * self.step + within as isize * row_step);
                place.copy_from_nonoverlapping(tile.add(row * TILE), columns);
            }
        }
    }
}

/// `destination[row * row_step + column] = source[column * column_step + row]`.
pub(super) unsafe fn transpose<E: Copy>(
    source: *const E,
    column_step: isize,
    destination: *mut E,
    row_step: isize,
    shape @ [rows, columns]: [usize; 2],
    residence: Residence,
) {
    // SAFETY: the caller's tile; the vector kernels only move bits, so floats stand in for any type of their size.
    unsafe {
        let (done_rows, done_columns) = match size_of::<E>() {
            4 => transpose_vectors::<f32>(source.cast(), column_step, destination.cast(), row_step, shape, residence),
            8 => transpose_vectors::<f64>(source.cast(), column_step, destination.cast(), row_step, shape, residence),
            16 => (0, 0),
            _ => transpose_words(source, column_step, destination, row_step, rows, columns),
        };
        let size = size_of::<E>();
        let rest = |row: usize, column: usize, shape| {
            let from = Plane::new(source.cast(), size, column as isize * column_step + row as isize, [1, column_step]);
            let to = Plane::new(destination.cast(), size, row as isize * row_step + column as isize, [row_step, 1]);
            copy_plane(from, to, size, shape);
        };
        rest(0, done_columns, [if done_columns < columns { done_rows } else { 0 }, columns - done_columns]);
        rest(done_rows, 0, [rows - done_rows, columns]);
    }
}

/// Transposes elements of 4, 8 or 16 bytes that are in this thread's cache, with none of the set-up of a
/// [`copy`](super::copy): `destination[row * steps[1] + column] = source[column * steps[0] + row]`.
///
/// # Safety
/// Both have these elements, and do not overlap.
pub unsafe fn transpose_small(
    size: usize,
    source: *const u8,
    destination: *mut u8,
    steps: [usize; 2],
    shape: [usize; 2],
) {
    let [from, to] = steps.map(|step| step as isize);
    // SAFETY: the caller's promise.
    unsafe {
        match size {
            4 => transpose::<u32>(source.cast(), from, destination.cast(), to, shape, Residence::OwnCache),
            8 => transpose::<u64>(source.cast(), from, destination.cast(), to, shape, Residence::OwnCache),
            _ => transpose::<[u64; 2]>(source.cast(), from, destination.cast(), to, shape, Residence::OwnCache),
        }
    }
}

/// The part of [`transpose`] that squares as wide as a `u64` cover, whose rows and columns it returns.
unsafe fn transpose_words<E: Copy>(
    source: *const E,
    column_step: isize,
    destination: *mut E,
    row_step: isize,
    rows: usize,
    columns: usize,
) -> (usize, usize) {
    let side = 8 / size_of::<E>();
    let (rows, columns) = (rows - rows % side, columns - columns % side);
    // The tile is read and written in whole lines, as power-of-two strides would evict a line between its uses.
    let mut tile = [[0u64; TILE / 4]; TILE];
    for column in (0..columns).step_by(side) {
        for row in (0..rows).step_by(side) {
            let mut words = [0u64; 8];
            for (i, word) in words.iter_mut().enumerate().take(side) {
                // SAFETY: the square lies inside the caller's tile.
                let bits = unsafe {
                    source.offset((column + i) as isize * column_step).add(row).cast::<u64>().read_unaligned()
                };
                *word = u64::from_le(bits);
            }
            // Swap the two corners of the square, then those of its quarters, and so on.
            for (bits, low) in [(32, 0x0000_0000_ffff_ffff), (16, 0x0000_ffff_0000_ffff), (8, 0x00ff_00ff_00ff_00ff)] {
                let apart = bits / (8 * size_of::<E>());
                for i in (0..side).filter(|i| apart > 0 && i & apart == 0) {
                    let differing = (words[i] >> bits ^ words[i + apart]) & low;
                    words[i] ^= differing << bits;
                    words[i + apart] ^= differing;
                }
            }
            (0..side).for_each(|i| tile[row + i][column / side] = words[i].to_le());
        }
    }
    let size = size_of::<E>();
    let from = Plane::new(tile.as_ptr().cast(), size, 0, [(2 * TILE / size) as isize, 1]);
    // SAFETY: these rows and columns lie inside the caller's tile.
    unsafe { copy_plane(from, Plane::new(destination.cast(), size, 0, [row_step, 1]), size, [rows, columns]) };
    (rows, columns)
}

simd! {
    /// The part of [`transpose`] that whole vectors cover, whose rows and columns it returns.
    unsafe fn transpose_vectors<T, V>(
        source: *const T,
        column_step: isize,
        destination: *mut T,
        row_step: isize,
        shape: [usize; 2],
        residence: Residence,
    ) -> (usize, usize) {
        let [rows, columns] = shape;
        let is_fetching = residence != Residence::OwnCache && shape[1] == TILE;
        let is_streamed = residence == Residence::Memory && simd::can_stream::<V>(destination, row_step.unsigned_abs());
        let group = simd::group::<V>();
        let line = LINE / size_of::<T>();
        let (rows, columns) = (rows - rows % group, columns - columns % V::LANES);
        // Each cache line of the source is used up before the next, as power-of-two strides would evict it.
        for band in (0..rows).step_by(line) {
            for column in (0..columns).step_by(V::LANES) {
                // The processor cannot foresee the next tile, whose lines lie as far apart as these.
                if is_fetching {
                    for lane in 0..V::LANES {
                        let ahead = source.wrapping_offset((TILE + column + lane) as isize * column_step);
                        prefetch(Cache::Second, ahead.wrapping_add(band), 1);
                    }
                }
                for row in (band..rows.min(band + line)).step_by(group) {
                    // SAFETY: these `group` rows of `LANES` columns lie inside the caller's tile.
                    unsafe {
                        let vectors = simd::transpose::<V>(|lane| source.offset((column + lane) as isize * column_step).add(row));
                        for (i, vector) in vectors.into_iter().enumerate().take(group) {
                            let place = destination.offset((row + i) as isize * row_step).add(column);
                            if is_streamed {
                                simd::stream(vector, place);
                                continue;
                            }
                            if is_fetching {
                                prefetch(Cache::Second, place.wrapping_add(TILE), 1);
                            }
                            vector.store(place);
                        }
                    }
                }
            }
        }
        if is_streamed {
            simd::finish_streams();
        }
        (rows, columns)
    }
}
