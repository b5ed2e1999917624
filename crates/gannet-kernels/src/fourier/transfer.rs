//! Moving a group of lines into a buffer of points, and out of it.

use crate::simd::{self, Cache, prefetch};

/// How many rows ahead a strip of columns is fetched (`rfft2`).
const ROWS_AHEAD: usize = 24;

simd! {
    avx512: Always,
    /// Reads `rows` of `len` floats. The last stands in for any that are missing.
    pub(super) fn read_rows<T, V>(rows: &[T], len: usize, buffer: &mut [T]) {
        let group = simd::group::<V>();
        let last = rows.len() - len;
        let (buffer, whole) = (&mut buffer[..len * V::LANES], len - len % group);
        for at in (0..whole).step_by(group) {
            // SAFETY: each row has these `group` floats.
            let vectors = unsafe { simd::transpose::<V>(|lane| rows.as_ptr().add((lane * len).min(last) + at)) };
            for (offset, vector) in vectors.into_iter().enumerate().take(group) {
                vector.write(buffer, (at + offset) * V::LANES);
            }
        }
        for (place, slot) in buffer.iter_mut().enumerate().skip(whole * V::LANES) {
            *slot = rows[(place % V::LANES * len).min(last) + place / V::LANES];
        }
    }
}

simd! {
    avx512: Always,
    /// Writes the points at `places`, times `scale`, to as many `rows` as there are, of an output that `is_large` or not.
    pub(super) fn write_rows<T, V>(buffer: &[T], places: &[u32], scale: T, rows: &mut [T], is_large: bool) {
        let group = simd::group::<V>();
        let len = 2 * places.len();
        let (count, last) = (rows.len() / len, buffer.len() / V::LANES - 1);
        let is_streamed = is_large && simd::can_stream::<V>(rows.as_ptr(), len);
        for at in (0..len).step_by(V::LANES) {
            let mut sources = [buffer.as_ptr(); simd::MAX_LANES];
            for (float, source) in (at..len).zip(&mut sources[..V::LANES]) {
                *source = source.wrapping_add((2 * places[float / 2] as usize + float % 2).min(last) * V::LANES);
            }
            for first in (0..count).step_by(group) {
                // SAFETY: each source is a vector of the buffer, which has these `group` lanes.
                let vectors = unsafe { simd::transpose::<V>(|lane| sources[lane].add(first)) };
                for (row, vector) in (first..count).zip(vectors).take(group) {
                    let row = &mut rows[row * len..][..len];
                    let scaled = vector * V::splat(scale);
                    if is_streamed {
                        // SAFETY: such a row is whole vectors.
                        unsafe { simd::stream(scaled, row.as_mut_ptr().add(at)) };
                    } else {
                        scaled.write(row, at);
                    }
                }
            }
        }
        if is_streamed {
            simd::finish_streams();
        }
    }
}

simd! {
    avx512: Always,
    /// Reads a `strip` of so many floats, in rows that are so far apart. Its columns may get any lanes.
    pub(super) fn read_columns<T, V>(rows: &[T], strip: [usize; 2], buffer: &mut [T]) {
        let [width, stride] = strip;
        for (row, point) in rows.chunks(stride).zip(buffer.chunks_exact_mut(2 * V::LANES)) {
            prefetch(Cache::First, row.as_ptr().wrapping_add(ROWS_AHEAD * stride), 2 * size_of::<V>() + simd::LINE);
            let mut parts = simd::zip(V::read(&row[..width], 0), V::read(&row[..width], V::LANES.min(width)));
            if simd::group::<V>() == 4 {
                parts = simd::zip(parts.0, parts.1);
            }
            parts.0.write(point, 0);
            parts.1.write(point, V::LANES);
        }
    }
}

simd! {
    avx512: Always,
    /// The reverse of [`read_columns`] for the points at `places`, times `scale`.
    ///
    /// # Safety
    /// The strip has a row for each place, which nothing else touches.
    pub(super) unsafe fn write_columns<T, V>(buffer: &[T], places: &[u32], scale: T, out: *mut T, strip: [usize; 2]) {
        let [width, stride] = strip;
        let scale = V::splat(scale);
        for (index, &place) in places.iter().enumerate() {
            prefetch(Cache::First, out.wrapping_add((index + ROWS_AHEAD) * stride), 2 * size_of::<V>() + simd::LINE);
            let point = &buffer[place as usize * 2 * V::LANES..][..2 * V::LANES];
            let (first, second) = simd::zip(V::read(point, 0) * scale, V::read(point, V::LANES) * scale);
            // SAFETY: the caller's promise.
            let row = unsafe { std::slice::from_raw_parts_mut(out.add(index * stride), width) };
            first.write(row, 0);
            second.write(row, V::LANES.min(width));
        }
    }
}
