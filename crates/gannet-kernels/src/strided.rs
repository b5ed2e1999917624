//! Moving elements between a strided layout and a contiguous run.

use crate::{Dtype, Layout};

/// Runs `$body` with `$element` as the unsigned integer as wide as `$dtype`: for code that only moves elements.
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

/// Calls `piece(distances, done, len)` for each part of a last-axis row among elements `start..start + len` of
/// `layouts`, which share a shape with at least one axis.
#[inline(always)]
pub(crate) fn for_pieces<const N: usize>(
    layouts: [&Layout; N],
    start: usize,
    len: usize,
    mut piece: impl FnMut([isize; N], usize, usize),
) {
    let mut done = 0;
    while done < len {
        let Stretch { mut corner, planes, rows, width, plane_strides, row_strides } =
            Stretch::at(layouts, start + done, len - done);
        for _ in 0..planes {
            let mut distances = corner;
            for _ in 0..rows {
                piece(distances, done, width);
                distances = moved(distances, row_strides);
                done += width;
            }
            corner = moved(corner, plane_strides);
        }
    }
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
        let (shape, last) = (layouts[0].shape(), layouts[0].rank() - 1);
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

/// The bytes that every processor can store at once.
const STORE: usize = 16;

/// Whether [`write_brief`] can write this many bytes.
#[inline(always)]
pub(crate) fn is_brief(bytes: usize) -> bool {
    (STORE..=4 * STORE).contains(&bytes)
}

/// Writes `element(0)`, `element(1)` and so on with four stores, which overlap so that no loop has to count them.
///
/// # Safety
/// `len` elements are writable, their size [`is_brief`], and `element` does not read them.
#[inline(always)]
pub(crate) unsafe fn write_brief<E: Copy>(destination: *mut E, len: usize, element: impl Fn(usize) -> E) {
    let lanes = STORE / size_of::<E>();
    for first in [0, lanes.min(len - lanes), (2 * lanes).min(len - lanes), len - lanes] {
        let mut store = std::mem::MaybeUninit::<u128>::uninit();
        // SAFETY: the lanes fill `store`, which ends within the caller's elements.
        unsafe {
            for lane in 0..lanes {
                store.as_mut_ptr().cast::<E>().add(lane).write(element(first + lane));
            }
            destination.add(first).copy_from_nonoverlapping(store.as_ptr().cast(), lanes);
        }
    }
}

/// Copies `len` elements between two evenly spaced runs.
///
/// # Safety
/// Both runs are valid, and they do not overlap.
#[inline(always)]
pub(crate) unsafe fn copy_run<E: Copy>(
    source: *const E,
    from_step: isize,
    destination: *mut E,
    to_step: isize,
    len: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match (from_step, to_step) {
            (1, 1) if is_brief(len * size_of::<E>()) => write_brief(destination, len, |i| *source.add(i)),
            (1, 1) if len * size_of::<E>() > STORE => std::ptr::copy_nonoverlapping(source, destination, len),
            _ => copy_spaced(source, from_step, destination, to_step, len),
        }
    }
}

/// The loops of [`copy_run`], which the compiler unrolls at length and so gets only once.
#[inline(never)]
unsafe fn copy_spaced<E: Copy>(source: *const E, from_step: isize, destination: *mut E, to_step: isize, len: usize) {
    // SAFETY: the promise of `copy_run`'s caller.
    unsafe {
        if (from_step, to_step) == (0, 1) {
            std::slice::from_raw_parts_mut(destination, len).fill(*source);
        } else {
            (0..len as isize).for_each(|i| *destination.offset(i * to_step) = *source.offset(i * from_step));
        }
    }
}

/// Packs elements `start..start + len` of the array at `first` into `run`.
///
/// # Safety
/// The array holds those elements, and `run` has aligned room for them elsewhere.
pub(crate) unsafe fn gather(first: *const u8, dtype: Dtype, layout: &Layout, start: usize, len: usize, run: *mut u8) {
    let step = layout.strides()[layout.rank() - 1];
    // SAFETY: the caller's promise; the pieces tile the range.
    by_size!(dtype, E => for_pieces([layout], start, len, |[distance], done, len| unsafe {
        copy_run(first.cast::<E>().offset(distance), step, run.cast::<E>().add(done), 1, len);
    }));
}

/// The reverse of [`gather`].
///
/// # Safety
/// As for [`gather`], and the array may be written.
pub(crate) unsafe fn scatter(first: *mut u8, dtype: Dtype, layout: &Layout, start: usize, len: usize, run: *const u8) {
    let step = layout.strides()[layout.rank() - 1];
    // SAFETY: the caller's promise; the pieces tile the range.
    by_size!(dtype, E => for_pieces([layout], start, len, |[distance], done, len| unsafe {
        copy_run(run.cast::<E>().add(done), 1, first.cast::<E>().offset(distance), step, len);
    }));
}
