//! Kernels that fold each row a few times and then write it.
//!
//! A team of threads takes a row in one launch, and finds it in cache after the first fold. Rows that are very long,
//! or long and few, are cut into parts. The kernel is then written once for each fold, which reads the parts' results
//! of the folds before it and leaves its own.

use std::cell::RefCell;
use std::f64::consts::LOG2_E;

use gannet_kernels::Dtype;

use super::reduce::BUSY_GROUPS;
use crate::ir::{self, Buffer, Local, Type, Value};
use crate::{Array, Result, Script};

const THREADS: u32 = 256;
/// The fewest and the most elements in a part, until there is a part for each thread of a group.
const SHORTEST_PART: usize = 8192;
const LONGEST_PART: usize = 1 << 17;
/// The neighbouring columns that a thread takes in one turn, where 16 bytes move at once.
const RUN: usize = 4;
/// The most values that all the folds of a row give.
const MOST_RESULTS: usize = 5;

/// The rows of row-major arrays.
#[derive(Clone, Copy)]
pub struct Rows {
    /// How many.
    pub count: usize,
    /// The elements in each.
    pub width: usize,
    /// `F32` or `F64`.
    pub dtype: Dtype,
}

/// The results of the folds of each part, and how many of each have been written by earlier launches.
#[derive(Clone, Copy)]
struct Partials {
    array: Array,
    known: usize,
}

/// The columns of the turn that is being written, and the runs that have been loaded for them.
#[derive(Default)]
struct Turn {
    columns: Vec<Value>,
    loaded: Vec<(Array, Vec<Value>)>,
}

/// A thread's share of a row.
pub struct Row<'a> {
    /// The row's number.
    pub number: Value,
    /// The position of its first element.
    pub start: Value,
    ty: Type,
    team: u32,
    /// The columns of a turn: 1 or [`RUN`].
    run: usize,
    /// Whether each of the script's slots is aligned.
    aligned: &'a [bool],
    turn: RefCell<Turn>,
    part: Value,
    /// The first of the thread's columns and the end of its part.
    columns: [Value; 2],
    /// Whether it is the first thread of its part.
    leads: Value,
    partials: Option<Partials>,
    /// The values that the folds have given so far.
    results: usize,
}

impl Rows {
    /// The rows of `width` elements in `array`, which is not empty.
    pub fn of(array: Array, width: usize) -> Self {
        Self { count: array.numel() / width, width, dtype: array.dtype }
    }

    /// Runs what `write` writes for each row. It folds outside any condition, and stores only through
    /// [`Row::each`] and [`Row::once`].
    pub fn run(self, script: &mut Script, name: &'static str, write: &dyn Fn(&mut Row)) -> Result {
        let Self { count, width, dtype } = self;
        let team = match width {
            ..=8 => 1,
            9..=256 => 32,
            257..=1024 if count >= BUSY_GROUPS => 32,
            _ => THREADS,
        };
        let parts = (BUSY_GROUPS / count.max(1)).min(width / SHORTEST_PART).max(width.div_ceil(LONGEST_PART));
        let parts = parts.clamp(1, THREADS as usize);
        let in_group = THREADS / team;
        let array = (parts > 1).then(|| script.scratch(dtype, &[count, MOST_RESULTS, parts])).transpose()?;
        let has_runs = script.capabilities().wide_accesses && dtype == Dtype::F32 && width.is_multiple_of(RUN);
        let run = if has_runs && width >= RUN * team as usize { RUN } else { 1 };
        let aligned: Vec<_> = script.slots().iter().map(|slot| slot.aligned).collect();
        let mut partials = array.map(|array| Partials { array, known: 0 });
        let mut finished = true;
        loop {
            script.launch(name, count.div_ceil(in_group as usize) * parts, THREADS, || {
                let place = ir::unravel(ir::group(), &[count, parts]);
                let (number, member) = (place[0] * in_group + ir::thread() / team, ir::thread() % team);
                let exists = number.lt(ir::size(count));
                let span = ir::size(width.div_ceil(parts).next_multiple_of(run));
                let number = exists.select(number, 0);
                let first = place[1] * span;
                let mut row = Row {
                    number,
                    start: number * ir::size(width),
                    ty: Type::of(dtype),
                    team,
                    run,
                    aligned: &aligned,
                    turn: RefCell::default(),
                    part: place[1],
                    columns: [first + member * run as u32, exists.select((first + span).min(ir::size(width)), 0)],
                    leads: exists & member.eq(0),
                    partials,
                    results: 0,
                };
                write(&mut row);
                finished = row.knows_all();
                partials = partials.map(|partials| Partials { known: row.results, ..partials });
            })?;
            if finished {
                return Ok(());
            }
        }
    }
}

impl Row<'_> {
    fn knows_all(&self) -> bool {
        self.partials.is_none_or(|partials| self.results <= partials.known)
    }

    /// A number of the rows' type, given with the launch.
    pub fn float(&self, value: f64) -> Value {
        ir::number(value, self.ty)
    }

    /// The row's element of `buffer` in `column`.
    pub fn load(&self, buffer: &Buffer, column: Value) -> Value {
        let Turn { columns, loaded } = &mut *self.turn.borrow_mut();
        let array = *buffer.array();
        let at = match columns.iter().position(|&own| own == column) {
            Some(at) if self.moves_runs(&array) => at,
            _ => return buffer.load(self.start + column),
        };
        if let Some((_, run)) = loaded.iter().find(|(other, _)| *other == array) {
            return run[at];
        }
        let run = buffer.load_run(self.start + columns[0], RUN);
        let element = run[at];
        loaded.push((array, run));
        element
    }

    fn moves_runs(&self, array: &Array) -> bool {
        let is_aligned = self.aligned[array.slot] && array.layout.offset().is_multiple_of(RUN);
        self.run == RUN && array.dtype == Dtype::F32 && is_aligned
    }

    /// Runs `body` with the columns of each of the thread's turns.
    fn for_turns(&self, body: impl FnOnce(&[Value])) {
        ir::for_range(self.columns[0], self.columns[1], self.team * self.run as u32, |first| {
            let columns: Vec<_> = (0..self.run as u32).map(|at| first + at).collect();
            self.turn.replace(Turn { columns: columns.clone(), loaded: Vec::new() });
            body(&columns);
            self.turn.take();
        });
    }

    fn fold<const N: usize>(
        &mut self,
        identity: f64,
        join: fn(Value, Value) -> Value,
        element: impl Fn(&Self, Value) -> [Value; N],
    ) -> [Value; N] {
        let identity = [self.float(identity); N];
        if !self.knows_all() {
            // A later launch does this fold.
            return identity;
        }
        let combine = |a: [Value; N], b: [Value; N]| std::array::from_fn(|at| join(a[at], b[at]));
        let state = identity.map(Local::new);
        let first = self.results;
        let take_in = |values| state.iter().zip(combine(state.map(Local::get), values)).for_each(|(a, b)| a.set(b));
        self.results += N;
        assert!(self.results <= MOST_RESULTS, "a row has too many folds");
        let cell = |array: Array, at: usize, part: Value| {
            (self.number * MOST_RESULTS as u32 + (first + at) as u32) * ir::size(array.shape()[2]) + part
        };
        match self.partials {
            Some(Partials { array, .. }) if self.knows_all() => {
                ir::when(ir::thread().lt(ir::size(array.shape()[2])), || {
                    take_in(std::array::from_fn(|at| Buffer::new(array).load(cell(array, at, ir::thread()))));
                });
            }
            _ => self.for_turns(|columns| columns.iter().for_each(|&column| take_in(element(self, column)))),
        }
        let totals = ir::across(self.team, 1, state.map(Local::get), combine);
        if let Some(Partials { array, .. }) = self.partials.filter(|_| !self.knows_all()) {
            ir::when(self.leads, || {
                (0..N).for_each(|at| Buffer::new(array).store(cell(array, at, self.part), totals[at]));
            });
        }
        totals
    }

    /// The sums of `terms(row, column)` over the row.
    pub fn sums<const N: usize>(&mut self, terms: impl Fn(&Self, Value) -> [Value; N]) -> [Value; N] {
        self.fold(0.0, |a, b| a + b, terms)
    }

    /// The largest element of the row in `buffer`, or NaN if one is.
    pub fn largest(&mut self, buffer: &Buffer) -> Value {
        let larger = |a: Value, b: Value| (a.is_nan() | a.gt(b)).select(a, b);
        self.fold(f64::NEG_INFINITY, larger, |row, column| [row.load(buffer, column)])[0]
    }

    /// Writes `element(column)` to each column of the row in `output`, which may be an array that is read.
    pub fn each(&self, output: Array, element: impl Fn(Value) -> Value) {
        if !self.knows_all() {
            return;
        }
        self.for_turns(|columns| {
            let buffer = Buffer::new(output);
            let values: Vec<_> = columns.iter().map(|&column| element(column)).collect();
            if self.moves_runs(&output) {
                buffer.store_run(self.start + columns[0], &values);
            } else {
                columns.iter().zip(values).for_each(|(&column, value)| buffer.store(self.start + column, value));
            }
        });
    }

    /// Runs `body` in one of the row's threads.
    pub fn once(&self, body: impl FnOnce()) {
        if self.knows_all() {
            ir::when(self.leads & self.part.eq(0), body);
        }
    }
}

/// `exp(x)` for `x` up to 0, by the hardware where it can. What would be subnormal is 0, and NaN stays.
pub fn probability(x: Value) -> Value {
    let floor = if x.ty == Type::F32 { -87.0 } else { -708.0 };
    let ordinary = (x.max(floor) * LOG2_E).quick_exp2();
    x.ge(floor).select(ordinary, x.is_nan().select(x, 0)).pin()
}
