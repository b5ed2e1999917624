//! Moving elements between a strided layout and a contiguous run.

use crate::simd::{Cache, prefetch};
use crate::{Dtype, Layout};

/// How much is copied before the rows that are being fetched are reached.
const ROWS_AHEAD_BYTES: usize = 4096;

/// Runs `$body` with `$element` as plain bits as wide as `$dtype`: for code that only moves elements.
macro_rules! by_size {
    ($dtype:expr, $element:ident => $body:expr) => {
        match gannet_base::dtype::properties($dtype).width {
            gannet_base::dtype::Width::Bits8 => {
                type $element = u8;
                $body
            }
            gannet_base::dtype::Width::Bits16 => {
                type $element = u16;
                $body
            }
            gannet_base::dtype::Width::Bits32 => {
                type $element = u32;
                $body
            }
            gannet_base::dtype::Width::Bits64 => {
                type $element = u64;
                $body
            }
            gannet_base::dtype::Width::Bits128 => {
                type $element = [u64; 2];
                $body
            }
        }
    };
}

/// The distance of elements `start..start + len` (in row-major order), if they lie in a row in memory.
#[inline]
pub(crate) fn run_at(layout: &Layout, start: usize, len: usize) -> Option<isize> {
    let (width, stride) = layout.axes().next_back()?;
    (stride == 1 && len <= width && start % width + len <= width).then(|| layout.distance(start))
}

/// The axis of stride 1, if the last axis is long enough and so widely spaced that walking it wastes cache lines.
pub(crate) fn crossing_axis(layout: &Layout) -> Option<usize> {
    let (width, stride) = layout.axes().next_back()?;
    layout.axes().position(|(len, stride)| len >= 4 && stride == 1).filter(|_| width >= 4 && stride.abs() > 1)
}

/// Calls `plane(distances, done, [rows, width], row_strides)` for runs of whole or partial last-axis rows that cover
/// elements `start..start + len` of `layouts`, which share a shape with at least one axis.
#[inline(always)]
pub(crate) fn for_planes<const N: usize>(
    layouts: [&Layout; N],
    start: usize,
    len: usize,
    mut plane: impl FnMut([isize; N], usize, [usize; 2], [isize; N]),
) {
    let mut done = 0;
    while done < len {
        let Stretch { mut corner, planes, rows, width, plane_strides, row_strides } =
            Stretch::at(layouts, start + done, len - done);
        for _ in 0..planes {
            plane(corner, done, [rows, width], row_strides);
            corner = moved(corner, plane_strides);
            done += rows * width;
        }
    }
}

/// [`for_planes`], calling `piece(distances, done, len)` for each row.
#[inline(always)]
pub(crate) fn for_pieces<const N: usize>(
    layouts: [&Layout; N],
    start: usize,
    len: usize,
    mut piece: impl FnMut([isize; N], usize, usize),
) {
    for_planes(
        layouts,
        start,
        len,
        #[inline(always)]
        |mut distances, done, [rows, width], row_strides| {
            for row in 0..rows {
                piece(distances, done + row * width, width);
                distances = moved(distances, row_strides);
            }
        },
    );
}

#[inline(always)]
fn moved<const N: usize>(mut distances: [isize; N], strides: [isize; N]) -> [isize; N] {
    for i in 0..N {
        distances[i] += strides[i];
    }
    distances
}

/// Elements that strides alone lead through: part of a row, whole rows of a plane, or whole planes.
struct Stretch<const N: usize> {
    corner: [isize; N],
    planes: usize,
    rows: usize,
    width: usize,
    plane_strides: [isize; N],
    row_strides: [isize; N],
}

impl<const N: usize> Stretch<N> {
    /// The longest one that begins at element `start` and has at most `most` elements.
    #[inline(never)]
    fn at(layouts: [&Layout; N], start: usize, most: usize) -> Self {
        let shape = layouts[0].shape();
        let last = layouts[0].rank() - 1;
        let length = |back: usize| last.checked_sub(back).map_or(1, |axis| shape[axis]);
        let (width, rows, planes) = (length(0), length(1), length(2));
        let (line, column) = (start / width, start % width);
        let (planes, rows, width) = match (line % rows, column) {
            (0, 0) if most >= rows * width => ((planes - line / rows % planes).min(most / (rows * width)), rows, width),
            (row, 0) if most >= width => (1, (rows - row).min(most / width), width),
            _ => (1, 1, (width - column).min(most)),
        };
        let mut stretch = Self { corner: [0; N], planes, rows, width, plane_strides: [0; N], row_strides: [0; N] };
        for (i, layout) in layouts.into_iter().enumerate() {
            stretch.corner[i] = layout.distance(start);
            stretch.row_strides[i] = layout.strides()[last.saturating_sub(1)];
            stretch.plane_strides[i] = layout.strides()[last.saturating_sub(2)];
        }
        stretch
    }
}

/// Evenly spaced rows of evenly spaced elements. Strides count elements.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub first: *mut u8,
    pub row_stride: isize,
    pub step: isize,
}

impl Plane {
    /// The plane that begins `distance` elements of `size` bytes after `base`.
    #[inline(always)]
    pub(crate) fn new(base: *const u8, size: usize, distance: isize, [row_stride, step]: [isize; 2]) -> Self {
        Self { first: base.wrapping_offset(distance * size as isize).cast_mut(), row_stride, step }
    }

    #[inline(always)]
    fn row(self, row: usize, size: usize) -> *mut u8 {
        self.first.wrapping_offset(row as isize * self.row_stride * size as isize)
    }
}

/// Calls `piece` with places that cover `bytes`, which is at least `PIECE`. The last overlaps the one before.
#[inline(always)]
fn cover<const PIECE: usize>(bytes: usize, piece: impl Fn(usize)) {
    let mut at = 0;
    while at + PIECE < bytes {
        piece(at);
        at += PIECE;
        // This keeps the loop from becoming a call, or growing a long tail.
        std::hint::black_box(());
    }
    piece(bytes - PIECE);
}

/// Copies a row of `bytes`, which is at least `PIECE`.
///
/// # Safety
/// Both are valid, and they do not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_bytes<const PIECE: usize>(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: the caller's promise.
    cover::<PIECE>(
        bytes,
        #[inline(always)]
        |at| unsafe { to.add(at).copy_from_nonoverlapping(from.add(at), PIECE) },
    );
}

/// Runs `$body` with `$piece` as the most bytes that can be moved at once in rows of `$bytes`, which are at least 4.
macro_rules! by_piece {
    ($bytes:expr, $piece:ident => $body:expr) => {
        by_piece!(@arms $bytes, $piece, $body, 64, 32, 16, 8)
    };
    (@arms $bytes:expr, $piece:ident, $body:expr, $($size:literal),*) => {
        match $bytes {
            $($size.. => {
                const $piece: usize = $size;
                $body
            })*
            _ => {
                const $piece: usize = 4;
                $body
            }
        }
    };
}

/// The least that [`by_piece!`] moves.
pub(crate) const SMALLEST_PIECE: usize = 4;

/// Copies `rows` by `width` elements of `size` bytes.
///
/// # Safety
/// Both planes are valid, and they do not overlap.
#[inline]
pub(crate) unsafe fn copy_plane(from: Plane, to: Plane, size: usize, [rows, width]: [usize; 2]) {
    // SAFETY: the caller's promise.
    unsafe {
        match (from.step, to.step) {
            (1, 1) if width * size >= SMALLEST_PIECE => copy_rows::<f32>(from, to, size, rows, width * size),
            (0, 1) if width * size >= 8 && size <= 8 => fill_rows::<f32>(from, to, size, rows, width * size),
            (-1 | 2, 1) if size == 4 && width >= 16 => shuffle_rows::<f32>(from, to, rows, width),
            _ => match size {
                1 => copy_spaced::<u8>(from, to, rows, width),
                2 => copy_spaced::<u16>(from, to, rows, width),
                4 => copy_spaced::<u32>(from, to, rows, width),
                8 => copy_spaced::<u64>(from, to, rows, width),
                _ => copy_spaced::<[u64; 2]>(from, to, rows, width),
            },
        }
    }
}

simd! {
    unsafe fn copy_rows<T, V>(from: Plane, to: Plane, size: usize, rows: usize, bytes: usize) {
        // The processor's own prefetching loses its way at the gaps between rows.
        let ahead = from.row_stride * (size * (ROWS_AHEAD_BYTES >> bytes.ilog2()).max(1)) as isize;
        by_piece!(bytes, PIECE => for row in 0..rows {
            let (from, to) = (from.row(row, size), to.row(row, size));
            cover::<PIECE>(bytes, #[inline(always)] |at| {
                prefetch(Cache::First, from.wrapping_offset(ahead).wrapping_add(at), 1);
                // SAFETY: the promise of `copy_plane`'s caller.
                unsafe { to.add(at).copy_from_nonoverlapping(from.add(at), PIECE) };
            });
        });
    }
}

simd! {
    unsafe fn fill_rows<T, V>(from: Plane, to: Plane, size: usize, rows: usize, bytes: usize) {
        // SAFETY: the promise of `copy_plane`'s caller; each piece begins at an element, and is whole words.
        by_piece!(bytes, PIECE => (0..rows).for_each(|row| unsafe {
            let (from, to) = (from.row(row, size), to.row(row, size));
            let word = match size {
                1 => u64::from(*from) * 0x0101_0101_0101_0101,
                2 => u64::from(*from.cast::<u16>()) * 0x0001_0001_0001_0001,
                4 => u64::from(*from.cast::<u32>()) * 0x0000_0001_0000_0001,
                _ => *from.cast::<u64>(),
            };
            cover::<PIECE>(bytes, #[inline(always)] |at| to.add(at).cast::<[u64; PIECE / 8]>().write_unaligned([word; _]));
        }));
    }
}

simd! {
    /// The compiler vectorises a loop whose step it knows.
    unsafe fn shuffle_rows<T, V>(from: Plane, to: Plane, rows: usize, width: usize) {
        for row in 0..rows {
            let (source, destination) = (from.row(row, 4).cast::<u32>(), to.row(row, 4).cast::<u32>());
            // SAFETY: the promise of `copy_plane`'s caller.
            unsafe {
                let destination = std::slice::from_raw_parts_mut(destination, width).iter_mut().enumerate();
                if from.step == 2 {
                    destination.for_each(|(at, slot)| *slot = *source.add(2 * at));
                } else {
                    destination.for_each(|(at, slot)| *slot = *source.sub(at));
                }
            }
        }
    }
}

#[inline(never)]
unsafe fn copy_spaced<E: Copy>(from: Plane, to: Plane, rows: usize, width: usize) {
    for row in 0..rows {
        let [source, destination] = [from, to].map(|plane| plane.row(row, size_of::<E>()).cast::<E>());
        // SAFETY: the promise of `copy_plane`'s caller.
        (0..width as isize).for_each(|i| unsafe { *destination.offset(i * to.step) = *source.offset(i * from.step) });
    }
}

/// Copies elements `start..start + len` between two arrays of one shape, which has at least one axis.
///
/// # Safety
/// The arrays hold those elements, of `size` bytes, and do not overlap.
#[inline(never)]
pub(crate) unsafe fn copy_between(
    from: *const u8,
    to: *mut u8,
    size: usize,
    layouts: [&Layout; 2],
    start: usize,
    len: usize,
) {
    let steps = layouts.map(|layout| layout.strides()[layout.rank() - 1]);
    for_planes(layouts, start, len, |distances, _, shape, row_strides| {
        let plane = |base, side: usize| Plane::new(base, size, distances[side], [row_strides[side], steps[side]]);
        // SAFETY: the caller's promise.
        unsafe { copy_plane(plane(from, 0), plane(to, 1), size, shape) };
    });
}

/// Calls `copy` with planes of the array at `first`, and those of `run` that hold the same elements.
#[inline(always)]
fn beside_run(
    (first, size, layout): (*const u8, usize, &Layout),
    start: usize,
    len: usize,
    run: *const u8,
    copy: impl Fn(Plane, Plane, [usize; 2]),
) {
    let step = layout.strides()[layout.rank() - 1];
    for_planes([layout], start, len, |[distance], done, shape, [row_stride]| {
        let packed = Plane::new(run, size, done as isize, [shape[1] as isize, 1]);
        copy(Plane::new(first, size, distance, [row_stride, step]), packed, shape);
    });
}

/// Packs elements `start..start + len` of the array at `first` into `run`.
///
/// # Safety
/// The array holds those elements, and `run` has aligned room for them elsewhere.
pub(crate) unsafe fn gather(first: *const u8, dtype: Dtype, layout: &Layout, start: usize, len: usize, run: *mut u8) {
    let size = dtype.size_of();
    // SAFETY: the caller's promise; the planes tile the range.
    beside_run((first, size, layout), start, len, run, |own, packed, shape| unsafe {
        copy_plane(own, packed, size, shape)
    });
}

/// The reverse of [`gather`].
///
/// # Safety
/// As for [`gather`], and the array may be written.
pub(crate) unsafe fn scatter(first: *mut u8, dtype: Dtype, layout: &Layout, start: usize, len: usize, run: *const u8) {
    let size = dtype.size_of();
    // SAFETY: the caller's promise; the planes tile the range.
    beside_run((first, size, layout), start, len, run, |own, packed, shape| unsafe {
        copy_plane(packed, own, size, shape)
    });
}
