//! Copying a block of an operand into the form that tiles read.

use std::mem::MaybeUninit;

use super::Matrix;
use crate::simd::{Float, MAX_LANES, Stored, Vector, group, transpose, with_stored};

/// Copies `rows` by `columns` of `source` to rows `stride` apart at `packed`, as `T`. Each row is padded to whole
/// vectors with zeros or with repeats of its last element.
///
/// # Safety
/// The block is readable, and the padded rows are writable and apart from it.
#[inline]
pub(crate) unsafe fn pack<T: Float>(source: Matrix, rows: usize, columns: usize, packed: *mut T, stride: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if source.column_stride == 1 || source.row_stride != 1 {
            copy_rows(source, rows, columns, packed, stride)
        } else if source.dtype == T::DTYPE {
            copy_columns(source.address.cast(), source.column_stride, rows, columns, packed, stride)
        } else {
            widen_columns(source, rows, columns, packed, stride)
        }
    }
}

simd! {
    avx512: Always,
    unsafe fn copy_rows<T, V>(source: Matrix, rows: usize, columns: usize, packed: *mut T, stride: usize) {
        // SAFETY: the caller's promise.
        unsafe { with_stored!(source.dtype, T, |S| copy_rows_of::<V, S!()>(source, rows, columns, packed, stride)) }
    }
}

/// # Safety
/// As for [`pack`], and `S` is the source's type.
#[inline(always)]
unsafe fn copy_rows_of<V: Vector, S: Stored<V::Elem>>(
    source: Matrix,
    rows: usize,
    columns: usize,
    packed: *mut V::Elem,
    stride: usize,
) {
    let whole = columns - columns % V::LANES;
    for row in 0..rows {
        // SAFETY: the caller's promise.
        unsafe {
            let from = source.address.cast::<S>().offset(row as isize * source.row_stride);
            let to = packed.add(row * stride);
            if source.column_stride == 1 {
                let mut at = 0;
                while at < whole {
                    S::load::<V>(from.add(at)).store(to.add(at));
                    at += V::LANES;
                }
                if whole < columns {
                    S::load_partial::<V>(from.add(whole), columns - whole).store(to.add(whole));
                }
            } else {
                if whole < columns {
                    V::constant(0.0).store(to.add(whole));
                }
                for column in 0..columns {
                    *to.add(column) = (*from.offset(column as isize * source.column_stride)).widen();
                }
            }
        }
    }
}

simd! {
    avx512: Always,
    /// Packs a block whose columns are contiguous and `pitch` apart.
    unsafe fn copy_columns<T, V>(source: *const T, pitch: isize, rows: usize, columns: usize, packed: *mut T, stride: usize) {
        for first in (0..columns).step_by(V::LANES) {
            let last = columns - 1 - first;
            // SAFETY: the caller's promise; lanes past the last column read that column again.
            unsafe {
                let source = source.offset(first as isize * pitch);
                let packed = packed.add(first);
                if last + 1 >= V::LANES {
                    transpose_lines::<V>(|lane| source.offset(lane as isize * pitch), rows, packed, stride)
                } else {
                    transpose_lines::<V>(|lane| source.offset(lane.min(last) as isize * pitch), rows, packed, stride)
                }
            }
        }
    }
}

/// Writes `len` vectors, `stride` apart, whose lanes come from the lines that start at `line(lane)`.
///
/// # Safety
/// Each line has `len` readable elements, and the vectors are writable.
#[inline(always)]
unsafe fn transpose_lines<V: Vector>(
    line: impl Fn(usize) -> *const V::Elem + Copy,
    len: usize,
    packed: *mut V::Elem,
    stride: usize,
) {
    let mut at = 0;
    // SAFETY: the caller's promise.
    unsafe {
        while at + group::<V>() <= len {
            let vectors = transpose::<V>(
                #[inline(always)]
                |lane| line(lane).add(at),
            );
            for (step, vector) in vectors.iter().enumerate().take(group::<V>()) {
                vector.store(packed.add((at + step) * stride));
            }
            at += group::<V>();
        }
        for at in at..len {
            (0..V::LANES).for_each(|lane| *packed.add(at * stride + lane) = *line(lane).add(at));
        }
    }
}

/// Packs halves whose columns are contiguous, by widening a few columns at a time and transposing those.
///
/// # Safety
/// As for [`pack`].
unsafe fn widen_columns<T: Float>(source: Matrix, rows: usize, columns: usize, packed: *mut T, stride: usize) {
    const RUN: usize = 128;
    #[repr(align(64))]
    struct Area<T>([T; MAX_LANES * RUN]);
    let mut area = MaybeUninit::<Area<T>>::uninit();
    let wide = area.as_mut_ptr().cast::<T>();
    for column in (0..columns).step_by(MAX_LANES) {
        for row in (0..rows).step_by(RUN) {
            let (height, width) = (RUN.min(rows - row), MAX_LANES.min(columns - column));
            // SAFETY: the caller's promise; the second call reads only what the first wrote.
            unsafe {
                copy_rows(source.at(row, column).transposed(), width, height, wide, RUN);
                copy_columns(wide, RUN as isize, height, width, packed.add(row * stride + column), stride);
            }
        }
    }
}
