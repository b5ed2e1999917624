//! Folds over axes, in trees that depend on the shape alone.

use gannet_kernels::map::Opcode;
use gannet_kernels::reduce::Fold;
use gannet_kernels::{Dims, Dtype, Layout};

use super::{copy, map};
use crate::ir::{self, Buffer, Local, Type, Value};
use crate::{Array, Result, Script};

const THREADS: u32 = 256;
/// The fewest and the most elements that a thread folds before a further pass is added.
const SHORTEST_RUN: usize = 16;
const LONGEST_RUN: usize = 512;
/// About how many groups keep a large card busy.
pub(super) const BUSY_GROUPS: usize = 1024;

/// Many folds of one length.
#[derive(Debug, Clone, Copy)]
pub struct Folds {
    /// How many.
    pub count: usize,
    /// The elements in each.
    pub len: usize,
    /// Whether a fold's elements are neighbours in memory, rather than the folds.
    pub along_memory: bool,
}

/// A commutative way to fold states of `N` values, which are stored as `dtypes` between passes.
pub struct Folder<'a, const N: usize> {
    /// `F32`, `F64`, `I32` or `I64` for each value.
    pub dtypes: [Dtype; N],
    /// The state of no elements.
    pub identity: [f64; N],
    /// Joins two states.
    pub combine: &'a dyn Fn([Value; N], [Value; N]) -> [Value; N],
}

impl<const N: usize> Folder<'_, N> {
    /// Folds the states `element(fold, index)` of each fold, and hands the result to `finish(fold, state)`.
    /// Each element is asked for once, so `element` may store as well as load.
    pub fn run(
        &self,
        script: &mut Script,
        folds: Folds,
        element: &dyn Fn(Value, Value) -> [Value; N],
        finish: &dyn Fn(Value, [Value; N]),
    ) -> Result {
        // The threads that share a fold are neighbours if its elements are. Few sizes, so that there are few kernels.
        let team = match (folds.along_memory, folds.len) {
            (_, ..=8) => 1,
            (true, ..=1024) => 32,
            (true, _) => THREADS,
            (false, _) if folds.count >= BUSY_GROUPS * THREADS as usize => 1,
            (false, _) if folds.count >= 16 => 8,
            (false, _) => 64,
        };
        let per_group = THREADS / team;
        let run = folds.len.div_ceil(team as usize);
        let groups = folds.count.div_ceil(per_group as usize);
        let parts = (BUSY_GROUPS / groups.max(1)).min(run / SHORTEST_RUN).max(run.div_ceil(LONGEST_RUN)).max(1);
        let span = run.div_ceil(parts) * team as usize;
        let mut partials = Vec::new();
        for dtype in self.dtypes.into_iter().filter(|_| parts > 1) {
            partials.push(script.scratch(dtype, &[folds.count, parts])?);
        }
        script.launch("fold", groups * parts, THREADS, || {
            let place = ir::unravel(ir::group(), &[groups, parts]);
            let thread = ir::thread();
            let (member, local) = if folds.along_memory {
                (thread % team, thread / team)
            } else {
                (thread / per_group, thread % per_group)
            };
            let fold = place[0] * per_group + local;
            let first = place[1] * ir::size(span);
            let exists = fold.lt(ir::size(folds.count));
            let end = exists.select((first + ir::size(span)).min(ir::size(folds.len)), 0);
            let state: [_; N] =
                std::array::from_fn(|at| Local::new(ir::number(self.identity[at], Type::of(self.dtypes[at]))));
            ir::for_range(first + member, end, team, |index| {
                let joined = (self.combine)(state.map(Local::get), element(fold, index));
                state.iter().zip(joined).for_each(|(local, value)| local.set(value));
            });
            let stride = if folds.along_memory { 1 } else { per_group };
            let total = ir::across(team, stride, state.map(Local::get), self.combine);
            ir::when(exists & member.eq(0), || {
                if parts == 1 {
                    return finish(fold, total);
                }
                for (&array, value) in partials.iter().zip(total) {
                    Buffer::new(array).store(fold * ir::size(parts) + place[1], value);
                }
            });
        })?;
        if parts == 1 {
            return Ok(());
        }
        let partial = |fold: Value, part: Value| {
            std::array::from_fn(|at| Buffer::new(partials[at]).load(fold * ir::size(parts) + part))
        };
        self.run(script, Folds { count: folds.count, len: parts, along_memory: true }, &partial, finish)
    }
}

/// An array divided into folds: the axes in `axes` are folded, and the others tell the folds apart.
#[derive(Clone, Copy)]
pub struct Division {
    /// The folds.
    pub folds: Folds,
    order: [usize; gannet_kernels::MAX_RANK],
    rank: usize,
    axes: u8,
}

impl Division {
    /// Divides arrays of the shape of `layout`, visiting them in its memory order.
    pub fn new(layout: &Layout, axes: u8) -> Self {
        let memory_order = layout.memory_order();
        let mut order = [0; _];
        order[..layout.rank()].copy_from_slice(&memory_order);
        let folded = |axis: usize| axes >> axis & 1 == 1;
        let size = |wanted| {
            (0..layout.rank()).filter(|&axis| folded(axis) == wanted).map(|axis| layout.shape()[axis]).product()
        };
        let along_memory =
            memory_order.iter().rfind(|&&axis| layout.shape()[axis] > 1).is_none_or(|&axis| folded(axis));
        Self { folds: Folds { count: size(false), len: size(true), along_memory }, order, rank: layout.rank(), axes }
    }

    fn part(&self, array: Array, folded: bool) -> Buffer {
        let axes = self.order[..self.rank].iter().copied().filter(|axis| (self.axes >> axis & 1 == 1) == folded);
        Buffer::new(array.with_layout(array.layout.permute(&axes.collect::<Dims>())))
    }

    /// The element at `index` of `fold`, in an array of the whole shape that is not empty.
    pub fn load(&self, array: Array, fold: Value, index: Value) -> Value {
        let (kept, folded) = (self.part(array, false), self.part(array, true));
        kept.load(kept.nth(fold) + folded.nth(index))
    }

    /// An array with an element for each fold, with or without the folded axes, and the position of that of `fold`.
    pub fn result(&self, array: Array, fold: Value) -> (Buffer, Value) {
        let mut lengths = array.shape().iter();
        let keeps = array.layout.rank() == self.rank;
        let len = |axis: usize| {
            if keeps || self.axes >> axis & 1 == 0 { *lengths.next().expect("it has the axis") } else { 1 }
        };
        let layout =
            array.layout.reshape(&(0..self.rank).map(len).collect::<Dims>()).expect("only axes of 1 are added");
        let buffer = self.part(array.with_layout(layout), false);
        let position = buffer.nth(fold);
        (buffer, position)
    }
}

/// Folds `element(fold, index)`, of any type, and hands each result to `finish`. NaN wins in the extremes.
pub fn fold(
    script: &mut Script,
    (fold, dtype): (Fold, Dtype),
    folds: Folds,
    element: &dyn Fn(Value, Value) -> Value,
    finish: &dyn Fn(Value, Value),
) -> Result {
    let wide = match dtype {
        Dtype::F16 | Dtype::BF16 => Dtype::F32,
        Dtype::I8 | Dtype::U8 | Dtype::Bool => Dtype::I32,
        _ => dtype,
    };
    let combine = |[a]: [Value; 1], [b]: [Value; 1]| match fold {
        Fold::Sum => [a + b],
        Fold::Product => [a * b],
        Fold::Max => [map::apply(Opcode::Maximum, [a, b, a])],
        Fold::Min => [map::apply(Opcode::Minimum, [a, b, a])],
    };
    let folder = Folder { dtypes: [wide], identity: [fold.identity()], combine: &combine };
    folder.run(script, folds, &|at, index| [element(at, index).to(Type::of(wide))], &|at, [total]| finish(at, total))
}

/// Folds the axes of `input` whose bits are set in `axes`.
pub fn reduce(script: &mut Script, kind: Fold, input: Array, axes: u8, output: Array) -> Result {
    if input.numel() == 0 {
        return copy::fill(script, kind.identity(), output);
    }
    let division = Division::new(&input.layout, axes);
    fold(script, (kind, output.dtype), division.folds, &|at, index| division.load(input, at, index), &|at, total| {
        let (buffer, position) = division.result(output, at);
        buffer.store(position, total);
    })
}

/// Runs `job` on `[outer, len, inner]` elements. Its last output is folded over the middle into the last of `outputs`,
/// which is dense, and the others are stored.
pub fn reduce_job(script: &mut Script, job: &map::Job, kind: Fold, shape: [usize; 3], outputs: &[Array]) -> Result {
    let [outer, len, inner] = shape;
    let (&folded, stored) = outputs.split_last().expect("there is the fold's output");
    let element = |at: Value, index: Value| {
        let place = ir::unravel(at, &[outer, inner]);
        let flat = (place[0] * ir::size(len) + index) * ir::size(inner) + place[1];
        let values = job.at(flat);
        stored.iter().zip(&values).for_each(|(&output, &value)| Buffer::new(output).store(flat, value));
        values[stored.len()]
    };
    let folds = Folds { count: outer * inner, len, along_memory: inner == 1 };
    fold(script, (kind, job.compute), folds, &element, &|at, total| Buffer::new(folded).store(at, total))
}
