//! Cutting a batch of products into tasks.

use std::ops::Range;

use super::product::{Method, Sink};
use super::slabs::{self, Packed, Ready};
use super::tile::{TILE_ROWS, panel_width};
use super::{Block, Matrix, Options, Product, Words, pack, small};
use crate::buffer::Scratch;
use crate::pool::{self, Shared, share};
use crate::ranges::{even_step, share_units, steps};
use crate::simd::{Cache, Float, MAX_LANES, prefetch};
use crate::{ArrayMut, ArrayRef, Dtype, Layout, Result, convert};

/// Multiplications, of `f32` in tiles, that are worth a thread.
const WORK_PER_THREAD: usize = 120_000;
/// Multiplications that take as long as reading one element of an operand.
const WORK_PER_READ: usize = 8;
/// Rows over which packing `b` is repaid, so that threads may as well split by rows, as their neighbours do.
const AMPLE_ROWS: usize = 120;
/// Contiguous columns that a few rows' product is divided by, without cutting their sums.
const AMPLE_COLUMNS: usize = 128;
/// From this size on, `b` is in no core's cache, and so is better read once than by every thread.
const LARGE_B_BYTES: usize = 512 << 10;
/// The least of a matrix with contiguous columns that a task of a few rows reads, and the most such tasks of a thread.
const STREAMED_PIECE_BYTES: usize = 64 << 10;
const MOST_STREAMED_PIECES: usize = 5;
/// From this many threads on, each has several blocks, and an operand that this many would each pack is packed for all.
const MANY_THREADS: usize = 4;
/// A thread gets up to this many blocks or tasks, so that a fast core can relieve a slow one.
const MOST_PER_THREAD: usize = 4;
/// The work, in units of [`WORK_PER_THREAD`], that repays one more task of a thread; one more of its blocks of operands that
/// are packed for all; and one more cut between its columns.
const WORK_PER_TASK: usize = 8;
const WORK_PER_SHARED_BLOCK: usize = 64;
const WORK_PER_COLUMN_CUT: usize = 512;
/// Such a cut leaves at least this many columns.
const WIDE_RUN: usize = 256;
/// Sums are cut only for an output of at most this many elements, into at most this many runs of at least this many terms.
const SMALL_OUTPUT: usize = 16 << 10;
const MOST_DEPTH_PIECES: usize = 32;
const SHORTEST_DEPTH_PIECE: usize = 256;
/// The largest block of a half-precision output that is held in `f32`.
const STAGE: [usize; 2] = [384, 256];

/// The checked arguments of one call.
pub(super) struct Call<'a> {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub batch: usize,
    /// The rows of one matrix as the caller sees it. Fewer than `m` if a batch with one `b` is run as one product.
    item_rows: usize,
    /// `a`, `b` and `out` for the first item.
    matrices: [Matrix; 3],
    layouts: [&'a Layout; 3],
    pub options: Options<'a>,
}

// SAFETY: a call holds the borrows of its arrays, and tasks write disjoint blocks of the output.
unsafe impl Sync for Call<'_> {}

/// The matrix in the last two axes. An axis of length 1 gets whichever stride makes the matrix easiest to read.
#[inline]
fn matrix(array: ArrayRef) -> Matrix {
    let (&[.., rows, columns], &[.., row_stride, column_stride]) = (array.shape(), array.layout().strides()) else {
        panic!("a matrix needs two axes")
    };
    let row_stride = if rows == 1 { (column_stride != 1).into() } else { row_stride };
    let column_stride = if columns == 1 { 1 } else { column_stride };
    Matrix { address: array.address(), dtype: array.dtype(), row_stride, column_stride }
}

/// The stride that steps through the rows of all matrices of a batch, if there is one.
fn stacked_stride(layout: &Layout) -> Option<isize> {
    let mut axes = layout.axes().rev().skip(1).filter(|&(len, _)| len != 1);
    let (rows, stride) = axes.next()?;
    axes.try_fold(rows, |rows, (len, outer)| (outer == stride.wrapping_mul(rows as isize)).then_some(rows * len))?;
    Some(stride)
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub(super) fn new(a: ArrayRef<'a>, b: ArrayRef<'a>, out: ArrayMut<'a>, options: Options<'a>) -> Self {
        let mut matrices = [matrix(a), matrix(b), matrix(out.view())];
        let (batch, &[m, n]) = out.shape().split_last_chunk().expect("a matrix has two axes");
        let k = a.shape()[a.shape().len() - 1];
        let fits = |array: ArrayRef, last: [usize; 2]| {
            let widens = out.dtype() == Dtype::F32 && matches!(array.dtype(), Dtype::F16 | Dtype::BF16);
            array.shape().iter().eq(batch.iter().chain(&last)) && (array.dtype() == out.dtype() || widens)
        };
        assert!(fits(a, [m, k]) && fits(b, [k, n]), "the operands of a product do not fit its output");
        assert!(matrices[2].column_stride == 1 || out.layout().numel() == 0, "the output's rows have gaps");
        if let Some(bias) = options.bias {
            assert!(bias.shape() == [n] && [out.dtype(), b.dtype()].contains(&bias.dtype()), "the bias does not fit");
        }
        let mut batch = batch.iter().product::<usize>();
        let mut rows = m;
        if batch > 1
            && b.layout().axes().rev().skip(2).all(|(len, stride)| len == 1 || stride == 0)
            && let (Some(a_stride), Some(out_stride)) = (stacked_stride(a.layout()), stacked_stride(out.layout()))
        {
            (matrices[0].row_stride, matrices[2].row_stride) = (a_stride, out_stride);
            (batch, rows) = (1, batch * m);
        }
        Self { m: rows, n, k, batch, item_rows: m, matrices, layouts: [a.layout(), b.layout(), out.layout()], options }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.layouts[2].numel() == 0
    }

    pub(super) fn dtype(&self) -> Dtype {
        self.matrices[2].dtype
    }

    /// `a`, `b` and `out` for one item of the batch.
    #[inline(always)]
    pub(super) fn item(&self, mut index: usize) -> [Matrix; 3] {
        let mut matrices = self.matrices;
        if index == 0 {
            return matrices;
        }
        for (axis, &len) in self.layouts[2].shape().iter().enumerate().rev().skip(2) {
            for (matrix, layout) in matrices.iter_mut().zip(self.layouts) {
                *matrix = matrix.shifted((index % len) as isize * layout.strides()[axis]);
            }
            index /= len;
        }
        matrices
    }

    /// Reports a finished block of an item to the epilogue.
    #[inline]
    pub(super) fn finish(&self, item: usize, rows: Range<usize>, columns: Range<usize>) {
        let Some(epilogue) = self.options.epilogue else { return };
        if self.item_rows == self.m {
            return epilogue(Block { batch: item, rows, columns });
        }
        for batch in rows.start / self.item_rows..rows.end.div_ceil(self.item_rows) {
            let top = batch * self.item_rows;
            let rows = rows.start.saturating_sub(top)..self.item_rows.min(rows.end - top);
            epilogue(Block { batch, rows, columns: columns.clone() });
        }
    }

    /// Computes a product of floats in `T`.
    pub(super) fn run<T: Float>(&self) -> Result {
        let Self { m, n, k, batch, .. } = *self;
        let mut bias_copy = None;
        let bias = Shared::new(match self.options.bias {
            None => std::ptr::null(),
            Some(bias) if bias.dtype() == T::DTYPE && bias.layout().is_contiguous() => bias.first::<T>(),
            Some(bias) => {
                let copy = bias_copy.insert(Scratch::<T>::new(n.next_multiple_of(MAX_LANES))?).as_mut_ptr();
                let column_stride = bias.layout().strides()[0];
                let row = Matrix { address: bias.address(), dtype: bias.dtype(), row_stride: 0, column_stride };
                // SAFETY: the bias has `n` elements, and the copy has room for them in whole vectors.
                unsafe { pack(row, 1, n, copy, 0) };
                copy
            }
        });
        #[cfg(all(feature = "cpu-accelerate", any(target_vendor = "apple", gannet_openblas)))]
        if super::cblas::run(self, bias).is_some() {
            return Ok(());
        }
        if batch > 1 && self.dtype() == T::DTYPE && small::suits(&self.product(self.matrices, bias)) {
            pool::for_ranges(batch, 32 + m * (k + n) * 2, |items| self.small_items(items, bias));
            return Ok(());
        }
        let method = self.product(self.matrices, bias).method();
        let work = (m * n.next_multiple_of(8) + (m + n) * WORK_PER_READ).saturating_mul(k.max(8) * size_of::<T>() / 4);
        let worthwhile = work.saturating_mul(batch) / WORK_PER_THREAD;
        if worthwhile < 2 {
            return (0..batch).try_for_each(|item| self.block(item, (0..m, 0..n), method, bias, Ready::default()));
        }
        self.in_parallel(method, worthwhile, bias)
    }

    /// Deals the products to threads. Their work would repay so many as is `worthwhile`.
    fn in_parallel<T: Float>(&self, method: Method, worthwhile: usize, bias: Shared<T>) -> Result {
        let Self { n, k, batch, .. } = *self;
        let available = pool::threads();
        let threads = available.min(pool::repaid(worthwhile, available));
        let work_per_thread = worthwhile / threads;
        let pieces = self.depth_pieces(method, worthwhile);
        if pieces > 1 {
            let grid = self.grid::<T>(threads.div_ceil(pieces), method);
            return (0..batch).try_for_each(|item| self.in_pieces(item, pieces, grid, method, bias));
        }
        // Each run of rows packs `b` again, so an item is cut only as far as it takes to give every thread as much.
        let is_even =
            |parts: &usize| (batch * parts).is_multiple_of(threads) || batch * parts >= MOST_PER_THREAD * threads;
        let parts = (1..threads).find(is_even).unwrap_or(threads);
        if let Method::Slabs { words, is_streamed: false } = method
            && parts >= MANY_THREADS
            && batch == 1
        {
            let blocks = parts * (work_per_thread / WORK_PER_SHARED_BLOCK).clamp(1, MOST_PER_THREAD);
            return self.sharing(self.grid::<T>(blocks, method), words, bias);
        }
        let mut grid = self.grid::<T>(parts, method);
        if parts > 1 && self.matrices[0].column_stride == 1 && self.matrices[0].dtype == T::DTYPE {
            // Cuts between wide runs of columns cost nothing, and let a fast core relieve a slow one.
            let wide_runs = n / grid.across / WIDE_RUN;
            grid.across *= (work_per_thread / WORK_PER_COLUMN_CUT).min(wide_runs).clamp(1, MOST_PER_THREAD);
        }
        let mut per_thread = (work_per_thread / WORK_PER_TASK).clamp(1, MOST_PER_THREAD);
        if parts > 1 && matches!(method, Method::FewRows(_)) && self.matrices[1].row_stride == 1 {
            // A thread that has fetched its columns beforehand ends early, and takes some of another's.
            per_thread = MOST_STREAMED_PIECES;
            let pieces = n * k * self.matrices[1].dtype.size_of() / STREAMED_PIECE_BYTES;
            grid.across = pieces.min(parts * per_thread).min(n.div_ceil(grid.width)).max(grid.across);
        }
        let blocks = batch * grid.len();
        let tasks = if threads == 1 { 1 } else { blocks.min(threads * per_thread) };
        pool::try_run(tasks, |task| {
            for block in share(blocks, tasks, task) {
                self.block(block / grid.len(), grid.block(block % grid.len()), method, bias, Ready::default())?;
            }
            Ok(())
        })
    }

    /// Computes one product in slabs, after packing what many of its blocks read.
    fn sharing<T: Float>(&self, grid: Grid, words: Words, bias: Shared<T>) -> Result {
        let method = Method::Slabs { words, is_streamed: false };
        let depth = self.k / words.terms();
        let shares = [grid.across >= MANY_THREADS, grid.down >= MANY_THREADS && self.m / grid.down < 2 * AMPLE_ROWS];
        // SAFETY: the arrays have the shapes that `new` checked.
        let packed = unsafe { Packed::new(&self.product(self.matrices, bias), words, shares)? };
        pool::try_run(grid.len(), |block| {
            let (rows, columns) = grid.block(block);
            let ready = packed.at(rows.start, columns.start, depth);
            self.block(0, (rows, columns), method, bias, ready)
        })
    }

    /// Computes some items of a batch that [`small`] suits, in runs along its last axis.
    fn small_items<T: Float>(&self, mut items: Range<usize>, bias: Shared<T>) {
        let shape = self.layouts[2].shape();
        let axis = shape[..shape.len() - 2].iter().rposition(|&len| len > 1).expect("the batch has several items");
        let item_steps = self.layouts.map(|layout| layout.strides()[axis]);
        while !items.is_empty() {
            let run = items.start..items.end.min((items.start + 1).next_multiple_of(shape[axis]));
            // SAFETY: the arrays have the shapes that `new` checked, and no other task has these items.
            unsafe { small::run(&self.product(self.item(run.start), bias), item_steps, run.len()) };
            items.start = run.end;
            if self.options.epilogue.is_some() {
                run.for_each(|item| self.finish(item, 0..self.m, 0..self.n));
            }
        }
    }

    /// The best way to cut each output into at most `parts` blocks.
    fn grid<T: Float>(&self, parts: usize, method: Method) -> Grid {
        let m = self.m;
        let n = self.n;
        let width = panel_width::<T>();
        let (tiles, panels) = (m.div_ceil(TILE_ROWS), n.div_ceil(width));
        let grid = |down: usize| Grid { m, n, width, down, across: (parts / down).min(panels) };
        let [a, b, _] = self.matrices;
        let is_b_large = self.k.saturating_mul(n * b.dtype.size_of()) > LARGE_B_BYTES;
        let has_few_rows = matches!(method, Method::FewRows(_));
        if parts == 1 || (!has_few_rows && !is_b_large && m >= parts * AMPLE_ROWS && n <= 4 * m) {
            return grid(parts);
        }
        // A block takes time for its arithmetic and for reading its share of each operand, or more for packing that.
        let is_a_packed = a.column_stride != 1
            || (a.dtype != T::DTYPE && !matches!(method, Method::Slabs { words: Words::Pairs, .. }));
        let cost = |grid: &Grid| {
            let rows = m.div_ceil(grid.down);
            let columns = n.min(panels.div_ceil(grid.across) * width);
            rows * columns + WORK_PER_READ * (if is_a_packed { 3 } else { 1 } * rows + 3 * columns)
        };
        (1..=parts.min(tiles)).map(grid).min_by_key(cost).unwrap_or(grid(1))
    }

    /// Into how many runs the sum is cut where the output is small, given how many threads the work would repay. The
    /// shape and strides alone decide.
    fn depth_pieces(&self, method: Method, worthwhile: usize) -> usize {
        let Self { m, n, k, batch, matrices: [a, b, _], .. } = *self;
        let has_few_rows = matches!(method, Method::FewRows(_));
        // Its columns give enough tasks, and a row's sums must not depend on how many rows there are.
        if has_few_rows && b.row_stride == 1 && n >= AMPLE_COLUMNS {
            return 1;
        }
        // Cut this way, a matrix that is only streamed gives each thread one stretch of memory.
        let streams_rows =
            (has_few_rows && b.row_stride != 1) || (method == Method::FewColumns && a.column_stride != 1);
        let shortest = if streams_rows { SHORTEST_DEPTH_PIECE } else { SHORTEST_DEPTH_PIECE.max(3 * m.max(n)) };
        let most = (k / shortest).min(worthwhile / WORK_PER_TASK);
        if batch > 2 || m * n > SMALL_OUTPUT || most < 2 { 1 } else { 1 << most.min(MOST_DEPTH_PIECES).ilog2() }
    }

    #[inline]
    pub(super) fn product<T: Float>(&self, [a, b, out]: [Matrix; 3], bias: Shared<T>) -> Product<T> {
        let plain = Product::new([self.m, self.k, self.n], a, b, out.address.cast_mut().cast(), out.row_stride);
        Product { alpha: self.alpha(), bias: bias.get(), accumulate: self.options.accumulate, ..plain }
    }

    /// The factor on the product.
    #[inline]
    pub(super) fn alpha<T: Float>(&self) -> T {
        if self.options.negate { -T::ONE } else { T::ONE }
    }

    /// Computes one block of an item.
    #[inline]
    fn block<T: Float>(
        &self,
        item: usize,
        (rows, columns): (Range<usize>, Range<usize>),
        method: Method,
        bias: Shared<T>,
        ready: Ready<T>,
    ) -> Result {
        let matrices = self.item(item);
        let product = self.product(matrices, bias);
        let shift = |range: Range<usize>, by: usize| range.start + by..range.end + by;
        let finished = |down, across| self.finish(item, shift(down, rows.start), shift(across, columns.start));
        let part = product.part(rows.clone(), columns.clone());
        let direct = self.options.epilogue.map(|_| &finished as _);
        if let Method::Slabs { words, is_streamed } = method {
            let deliver = |down: Range<usize>, across: Range<usize>, sums: &mut [T], stride: usize| {
                let out = matrices[2].at(rows.start + down.start, columns.start + across.start);
                // SAFETY: no other task has this block.
                unsafe { self.deliver(sums, [across.len(), stride], out) };
                finished(down, across);
            };
            let sink = if self.dtype() == T::DTYPE { Sink::Direct(direct) } else { Sink::Staged(&deliver) };
            // SAFETY: the arrays have the shapes that `new` checked, and no other task has this block.
            return unsafe { slabs::run(&part, words, is_streamed, ready, sink) };
        }
        if self.dtype() == T::DTYPE {
            // SAFETY: the arrays have the shapes that `new` checked, and no other task has this block.
            return unsafe { part.run(method, direct) };
        }
        let height = even_step(rows.len(), STAGE[0], TILE_ROWS);
        let width = even_step(columns.len(), STAGE[0] * STAGE[1] / height, 64);
        let mut stage = Scratch::<T>::new(height * width)?;
        for rows in steps(rows.start, rows.end, height) {
            for columns in steps(columns.start, columns.end, width) {
                let part = product.part(rows.clone(), columns.clone());
                let part = Product { out: stage.as_mut_ptr(), out_stride: part.n as isize, accumulate: false, ..part };
                // SAFETY: as above, and the stage has room for the block.
                unsafe {
                    part.run(method, None)?;
                    self.deliver(&mut stage[..part.m * part.n], [part.n; 2], matrices[2].at(rows.start, columns.start));
                }
                self.finish(item, rows.clone(), columns);
            }
        }
        Ok(())
    }

    /// Computes an item as the sum of the products of `pieces` runs of its terms.
    fn in_pieces<T: Float>(&self, item: usize, pieces: usize, grid: Grid, method: Method, bias: Shared<T>) -> Result {
        let len = (self.m * self.n).next_multiple_of(MAX_LANES);
        let mut partials = Scratch::<T>::new(pieces * len)?;
        let shared = Shared::new(partials.as_mut_ptr());
        pool::try_run(pieces * grid.len(), |task| {
            let piece = task / grid.len();
            let (rows, columns) = grid.block(task % grid.len());
            let terms = share_units(self.k, MAX_LANES, pieces, piece);
            let [a, b, _] = self.item(item);
            let a = a.at(0, terms.start);
            let b = b.at(terms.start, 0);
            let out = shared.get().wrapping_add(piece * len);
            let plain = Product::new([self.m, terms.len(), self.n], a, b, out, self.n as isize);
            let product =
                Product { alpha: self.alpha(), bias: if piece == 0 { bias.get() } else { plain.bias }, ..plain };
            // SAFETY: the arrays have the shapes that `new` checked, and no other task has this block of this piece.
            unsafe { product.part(rows, columns).run(method, None) }
        })?;
        pool::for_ranges(self.m, 4 * pieces * self.n, |rows| {
            // SAFETY: these rows of each piece, and of the output, are this task's.
            unsafe {
                let part = |piece: usize| shared.slice(piece * len + rows.start * self.n, rows.len() * self.n);
                (1..pieces).for_each(|piece| add(part(0), part(piece)));
                self.deliver(part(0), [self.n; 2], self.item(item)[2].at(rows.start, 0));
            }
            self.finish(item, rows, 0..self.n);
        });
        Ok(())
    }

    /// Writes or adds `sums`, in rows of `width` that lie `stride` apart, to the block that starts at `out`.
    ///
    /// # Safety
    /// That block is this task's part of the output.
    unsafe fn deliver<T: Float>(&self, sums: &mut [T], [width, stride]: [usize; 2], out: Matrix) {
        for (row, sums) in sums.chunks_mut(stride).enumerate() {
            let line = out.at(row, 0).address.cast_mut();
            prefetch(Cache::First, out.at(row + 4, 0).address, width.min(512) * out.dtype.size_of());
            // SAFETY: the caller's promise.
            unsafe {
                if self.options.accumulate {
                    let mut old = [T::ZERO; 256];
                    for run in steps(0, width, old.len()) {
                        convert::run(
                            out.at(row, run.start).address,
                            out.dtype,
                            old.as_mut_ptr().cast(),
                            T::DTYPE,
                            run.len(),
                        );
                        add(&mut sums[run], &old);
                    }
                }
                convert::run(sums.as_ptr().cast(), T::DTYPE, line, out.dtype, width);
            }
        }
    }
}

simd! {
    fn add<T, V>(totals: &mut [T], terms: &[T]) {
        totals.iter_mut().zip(terms).for_each(|(total, &term)| *total += term);
    }
}

/// An output of `m` by `n`, cut into `down` runs of rows and `across` runs of panels of `width` columns.
#[derive(Clone, Copy)]
struct Grid {
    m: usize,
    n: usize,
    width: usize,
    down: usize,
    across: usize,
}

impl Grid {
    fn len(self) -> usize {
        self.down * self.across
    }

    fn block(self, index: usize) -> (Range<usize>, Range<usize>) {
        let rows = share_units(self.m, 2, self.down, index / self.across);
        (rows, share_units(self.n, self.width, self.across, index % self.across))
    }
}
