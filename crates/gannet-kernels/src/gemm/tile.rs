//! The register tile: some rows of `a` times one panel of `b`.

use super::Product;
use super::ahead::{Ahead, Run};
use crate::settings::{Isa, isa, with_isa};
use crate::simd::{Cache, Float, Vector, prefetch};

/// The rows of the widest tile, on every instruction set.
pub(super) const TILE_ROWS: usize = 6;

/// The depth from which a tile lasts long enough to fetch its own part of the output.
const FETCHES_OUT_FROM: usize = 64;

/// The elements of `T` in a vector of this thread's instruction set.
#[inline]
pub(crate) fn lanes<T: Float>() -> usize {
    match isa() {
        Isa::Avx512 => 64 / size_of::<T>(),
        Isa::Avx2 => 32 / size_of::<T>(),
        Isa::Neon => 16 / size_of::<T>(),
        Isa::Baseline => T::Baseline::LANES,
    }
}

/// The most columns that a [`Strip`] may have: four vectors where there are 32 registers, else two.
#[inline]
pub(crate) fn panel_width<T: Float>() -> usize {
    lanes::<T>() * if matches!(isa(), Isa::Avx512 | Isa::Neon) { 4 } else { 2 }
}

pub(super) const fn has_32_registers<V: Vector>() -> bool {
    size_of::<V>() == 64 || multiplies_by_lane::<V>()
}

/// Whether a multiplication can take one factor from any lane of a register.
const fn multiplies_by_lane<V: Vector>() -> bool {
    cfg!(target_arch = "aarch64") && V::LANES > 1
}

/// What a tile does with an element of `a`, in every lane, and a vector of `b`.
pub(super) trait Arithmetic<V> {
    fn add_product(sums: V, a: V, b: V) -> V;
}

pub(super) struct Plain;

impl<V: Vector> Arithmetic<V> for Plain {
    #[inline(always)]
    fn add_product(sums: V, a: V, b: V) -> V {
        a.mul_add(b, sums)
    }
}

/// `out = alpha * a @ b + addend`, where `b` is one panel. Strides count elements.
#[derive(Clone, Copy)]
pub(crate) struct Strip<T> {
    pub rows: usize,
    /// From 1 to [`panel_width`].
    pub columns: usize,
    pub depth: usize,
    pub a: *const T,
    pub a_row_stride: isize,
    pub a_column_stride: isize,
    /// Each row is read in whole vectors, so `columns` rounded up to [`lanes`] must be readable.
    pub b: *const T,
    pub b_stride: isize,
    pub out: *mut T,
    pub out_stride: isize,
    pub alpha: T,
    /// Null for nothing, `out` to accumulate, or a bias with a stride of 0.
    pub addend: *const T,
    pub addend_stride: isize,
}

impl<T: Float> Strip<T> {
    /// The strip for a product whose operands hold `T`, whose `b` is one panel, and that has no bias if it accumulates.
    #[inline]
    pub(crate) fn of(product: &Product<T>) -> Self {
        let Product { m, n, k, a, b, out, out_stride, alpha, bias, accumulate } = *product;
        Self {
            rows: m,
            columns: n,
            depth: k,
            a: a.address.cast(),
            a_row_stride: a.row_stride,
            a_column_stride: a.column_stride,
            b: b.address.cast(),
            b_stride: b.row_stride,
            out,
            out_stride,
            alpha,
            addend: if accumulate { out } else { bias },
            addend_stride: if accumulate { out_stride } else { 0 },
        }
    }

    /// # Safety
    /// The operands are readable and `out` is writable, and only `addend` overlaps `out`, by being equal to it.
    #[inline]
    pub(crate) unsafe fn run(&self) {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(&mut Ahead::new(), None) }
    }

    /// [`Self::run`], while fetching as much of `ahead` as there is time for. Given `copy`, the first tile packs `b`
    /// there as it reads it, and the others read that.
    ///
    /// # Safety
    /// As for [`Self::run`]. With `copy`, there are at least 8 rows, and it has room for `b` in whole vectors.
    #[inline]
    pub(crate) unsafe fn run_with(&self, ahead: &mut Ahead, copy: Option<*mut T>) {
        // SAFETY: the caller's promise.
        unsafe {
            match (self.columns - 1) >> lanes::<T>().trailing_zeros() {
                // Such a tile is bound by its loads, and those of 256 bits go twice as fast. The bits are the same.
                0 if isa() == Isa::Avx512 && self.columns * size_of::<T>() <= 32 => {
                    with_isa(Isa::Avx2, || one_vector(self, ahead, copy))
                }
                0 => one_vector(self, ahead, copy),
                1 => two_vectors(self, ahead, copy),
                2 => three_vectors(self, ahead, copy),
                _ => four_vectors(self, ahead, copy),
            }
        }
    }
}

macro_rules! strips {
    ($($name:ident: $vectors:literal),*) => {$(
        simd! {
            avx512: Always,
            unsafe fn $name<T, V>(strip: &Strip<T>, ahead: &mut Ahead, copy: Option<*mut T>) {
                if const { $vectors <= 2 || has_32_registers::<V>() } {
                    assert!(strip.columns <= $vectors * V::LANES, "a strip is wider than a panel");
                    // SAFETY: the caller's promise.
                    unsafe { cover_rows::<V, Plain, $vectors>(*strip, ahead, copy) }
                } else {
                    unreachable!("a strip is wider than a panel")
                }
            }
        }
    )*};
}

strips!(one_vector: 1, two_vectors: 2, three_vectors: 3, four_vectors: 4);

/// # Safety
/// As for [`Strip::run`], and the columns take `VECTORS` vectors.
#[inline(always)]
pub(super) unsafe fn cover_rows<V: Vector, A: Arithmetic<V>, const VECTORS: usize>(
    mut strip: Strip<V::Elem>,
    ahead: &mut Ahead,
    mut copy: Option<*mut V::Elem>,
) {
    let mut row = 0;
    while row < strip.rows {
        let left = strip.rows - row;
        // SAFETY: each tile has at most `left` rows.
        row += unsafe {
            if const { tallest::<V>(VECTORS) == 8 } && left >= 8 {
                tile::<V, A, 8, VECTORS>(&strip, row, ahead, copy)
            } else if left >= TILE_ROWS && (left != 8 || copy.is_some()) {
                tile::<V, A, TILE_ROWS, VECTORS>(&strip, row, ahead, copy)
            } else if left >= 4 {
                tile::<V, A, 4, VECTORS>(&strip, row, ahead, copy)
            } else if left >= 2 {
                tile::<V, A, 2, VECTORS>(&strip, row, ahead, copy)
            } else {
                tile::<V, A, 1, VECTORS>(&strip, row, ahead, copy)
            }
        };
        if let Some(copy) = copy.take() {
            (strip.b, strip.b_stride) = (copy, (VECTORS * V::LANES) as isize);
        }
    }
}

/// The rows of the usual tile of that many vectors.
const fn tallest<V: Vector>(vectors: usize) -> usize {
    if vectors == 1 || (vectors == 2 && has_32_registers::<V>()) { 8 } else { TILE_ROWS }
}

/// A tile's sums, and where it has come to in its operands.
struct Tile<V: Vector, const ROWS: usize, const VECTORS: usize> {
    sums: [[V; VECTORS]; ROWS],
    a: *const V::Elem,
    b: *const V::Elem,
    /// From `a` to each row, in bytes.
    row_offsets: [isize; ROWS],
}

#[allow(clippy::needless_range_loop)]
impl<V: Vector, const ROWS: usize, const VECTORS: usize> Tile<V, ROWS, VECTORS> {
    /// Adds one term to each sum, and returns that row of `b`.
    ///
    /// # Safety
    /// The strip has another term.
    #[inline(always)]
    unsafe fn step<A: Arithmetic<V>>(&mut self, strip: &Strip<V::Elem>) -> [V; VECTORS] {
        let mut panel = [V::constant(0.0); VECTORS];
        // SAFETY: the caller's promise.
        unsafe {
            for vector in 0..VECTORS {
                panel[vector] = V::load(self.b.add(vector * V::LANES));
            }
            for row in 0..ROWS {
                let factor = V::splat(*self.a.byte_offset(self.row_offsets[row]));
                for vector in 0..VECTORS {
                    self.sums[row][vector] = A::add_product(self.sums[row][vector], factor, panel[vector]);
                }
            }
        }
        (self.a, self.b) =
            (opaque(self.a.wrapping_offset(strip.a_column_stride)), self.b.wrapping_offset(strip.b_stride));
        panel
    }

    /// Four of [`Self::step`].
    ///
    /// # Safety
    /// The strip has four more terms.
    #[inline(always)]
    unsafe fn four_steps<A: Arithmetic<V>>(&mut self, strip: &Strip<V::Elem>) {
        // SAFETY: the caller's promise.
        unsafe {
            if const { multiplies_by_lane::<V>() } && strip.a_column_stride == 1 {
                for _ in 0..4 / V::LANES {
                    self.steps_by_lane::<A>(strip);
                }
            } else {
                // Unrolled, these steps would need more registers than NEON has.
                for _ in 0..if multiplies_by_lane::<V>() { std::hint::black_box(4) } else { 4 } {
                    self.step::<A>(strip);
                }
            }
        }
    }

    /// Adds `V::LANES` terms to each sum, with one load from each row of `a`.
    ///
    /// # Safety
    /// The strip has that many more terms, and the rows of `a` are contiguous.
    #[inline(always)]
    unsafe fn steps_by_lane<A: Arithmetic<V>>(&mut self, strip: &Strip<V::Elem>) {
        let mut factors = [V::constant(0.0); ROWS];
        // SAFETY: the caller's promise; a vector is `LANES` elements in a row.
        unsafe {
            for row in 0..ROWS {
                factors[row] = V::load(self.a.byte_offset(self.row_offsets[row]));
            }
            for lane in 0..V::LANES {
                for vector in 0..VECTORS {
                    let values = V::load(self.b.add(vector * V::LANES));
                    for row in 0..ROWS {
                        let factor = V::splat(*(&raw const factors[row]).cast::<V::Elem>().add(lane));
                        self.sums[row][vector] = A::add_product(self.sums[row][vector], factor, values);
                    }
                }
                self.b = self.b.wrapping_offset(strip.b_stride);
            }
        }
        self.a = opaque(self.a.wrapping_add(V::LANES));
    }
}

/// `pointer`, with its origin hidden from the optimiser, which would otherwise reach the rows of a tile by a chain of
/// additions that compete with the multiplications for their ports.
#[inline(always)]
#[allow(unused_mut)]
fn opaque<T>(mut pointer: *const T) -> *const T {
    // SAFETY: there are no instructions.
    #[cfg(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri)))]
    #[allow(clippy::pointers_in_nomem_asm_block)]
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) pointer, options(pure, nomem, nostack, preserves_flags));
    }
    pointer
}

/// Computes `ROWS` rows from `first` on, and returns their number.
///
/// # Safety
/// As for [`cover_rows`], and the strip has those rows.
#[inline(always)]
unsafe fn tile<V: Vector, A: Arithmetic<V>, const ROWS: usize, const VECTORS: usize>(
    strip: &Strip<V::Elem>,
    first: usize,
    ahead: &mut Ahead,
    copy: Option<*mut V::Elem>,
) -> usize {
    let size = size_of::<V::Elem>() as isize;
    let mut tile = Tile::<V, ROWS, VECTORS> {
        sums: [[V::constant(0.0); VECTORS]; ROWS],
        a: strip.a.wrapping_offset(first as isize * strip.a_row_stride),
        b: strip.b,
        row_offsets: [0; ROWS],
    };
    for row in 0..ROWS {
        tile.row_offsets[row] = row as isize * strip.a_row_stride * size;
    }
    let mut left = strip.depth;
    // SAFETY: the caller's promise; `left` counts the terms.
    unsafe {
        if const { ROWS == tallest::<V>(VECTORS) }
            && let Some(copy) = copy
        {
            for term in 0..std::mem::take(&mut left) {
                for (vector, values) in tile.step::<A>(strip).into_iter().enumerate() {
                    values.store(copy.add((term * VECTORS + vector) * V::LANES));
                }
            }
        }
        if const { ROWS == tallest::<V>(VECTORS) && V::FUSED } {
            let segment = if size_of::<V>() == 64 { 256 } else { 64 };
            let start = strip.out.wrapping_offset(first as isize * strip.out_stride).cast_const().cast();
            let mut own =
                (left >= FETCHES_OUT_FROM).then_some(Run { start, stride: strip.out_stride * size, len: ROWS });
            // A segment every four terms stays within the bandwidth of the L3 cache.
            while left >= 4 {
                let cache = if own.is_some() { Cache::First } else { Cache::Second };
                let Some(mut run) = own.take().or_else(|| ahead.take(left / 4, segment)) else { break };
                left -= run.len * 4;
                for _ in 0..run.len {
                    prefetch(cache, run.start, segment);
                    run.start = run.start.wrapping_offset(run.stride);
                    tile.four_steps::<A>(strip);
                }
            }
        }
        while const { multiplies_by_lane::<V>() && ROWS >= 4 } && strip.a_column_stride == 1 && left >= 4 {
            tile.four_steps::<A>(strip);
            left -= 4;
        }
        for _ in 0..left {
            tile.step::<A>(strip);
        }
        finish(strip, first, tile.sums);
    }
    ROWS
}

/// Scales a tile's sums, adds the addend and stores them.
///
/// # Safety
/// As for [`tile`].
#[inline(always)]
#[allow(clippy::needless_range_loop)]
unsafe fn finish<V: Vector, const ROWS: usize, const VECTORS: usize>(
    strip: &Strip<V::Elem>,
    first: usize,
    mut sums: [[V; VECTORS]; ROWS],
) {
    let alpha = V::splat(strip.alpha);
    let last_len = strip.columns - (VECTORS - 1) * V::LANES;
    // With mask registers a partial access costs no more than the branch around it.
    let last_is_whole = size_of::<V>() < 64 && last_len == V::LANES;
    // SAFETY: the caller's promise; only `last_len` lanes of the last vector are touched.
    unsafe {
        if !strip.addend.is_null() {
            for row in 0..ROWS {
                let line = strip.addend.offset((first + row) as isize * strip.addend_stride);
                for vector in 0..VECTORS {
                    let at = line.add(vector * V::LANES);
                    let addend =
                        if vector + 1 < VECTORS || last_is_whole { V::load(at) } else { V::load_partial(at, last_len) };
                    sums[row][vector] = sums[row][vector].mul_add(alpha, addend);
                }
            }
        } else if strip.alpha != V::Elem::ONE {
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    sums[row][vector] = sums[row][vector] * alpha;
                }
            }
        }
        for row in 0..ROWS {
            let line = strip.out.offset((first + row) as isize * strip.out_stride);
            for vector in 0..VECTORS {
                let sum = sums[row][vector];
                let at = line.add(vector * V::LANES);
                if vector + 1 < VECTORS || last_is_whole { sum.store(at) } else { sum.store_partial(at, last_len) }
            }
        }
    }
}
