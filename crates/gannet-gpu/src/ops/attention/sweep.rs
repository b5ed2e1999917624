//! What the forward and backward kernels share: a group's square of scores, and its sums.

use super::visibility::{Visibility, masked};
use super::{Problem, split_sweep};
use crate::ir::{self, Local, Type, Value};
use crate::ops::gemm::{COLUMN, Loader, Matrices, Panel, ROW};
use crate::{Error, Result, Script};

/// The most turns of a thread's loops; see [`ir::repeat`].
const MOST_TURNS: usize = 60_000;

/// How a launch is dealt to groups.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// Whether a group owns keys and sweeps over queries, rather than the reverse.
    owns_keys: bool,
    /// The side of a square of scores, of which a thread has 4 by 4.
    side: u32,
    /// The columns of sums that a group has. Those of a wider result go to several.
    width: u32,
    /// The matrices, blocks of lines and blocks of columns.
    blocks: [usize; 3],
    /// The parts into which a sweep is cut, and the lines in each.
    pub(super) parts: usize,
    span: usize,
    unrolled: u32,
}

impl Plan {
    /// For a result of `width` columns. Sweeps are cut until there are about `busy_groups`.
    pub(super) fn new(
        script: &Script,
        problem: &Problem,
        owns_keys: bool,
        width: usize,
        busy_groups: usize,
    ) -> Result<Self> {
        let [batch, rows, depth] = problem.by_query(problem.q).shape();
        let keys = problem.k.shape()[2];
        let (own, swept) = if owns_keys { (keys, rows) } else { (rows, keys) };
        let single = problem.ty() == Type::F32;
        let side =
            if single && rows.min(keys) > 32 && script.capabilities().shared_bytes >= 32 << 10 { 64 } else { 32 };
        let columns = width.next_power_of_two().clamp(side, if single { 128 } else { 64 });
        let blocks = [batch, own.div_ceil(side), width.div_ceil(columns)];
        let (parts, span) = split_sweep(swept, side, busy_groups / blocks.iter().product::<usize>());
        let unrolled = Panel::unrolled_on(script.gpu());
        let steps = (depth + problem.v.shape()[3]) / (side / 4) + 8;
        let turns_in_step = if side / 4 > unrolled as usize { side / 4 / unrolled as usize + 2 } else { 1 };
        if span / side * steps * turns_in_step > MOST_TURNS {
            return Err(Error::NoKernel);
        }
        Ok(Self { owns_keys, side: side as u32, width: columns as u32, blocks, parts, span, unrolled })
    }

    fn threads(self) -> u32 {
        (self.side / 4).pow(2)
    }

    pub(super) fn launch(
        self,
        script: &mut Script,
        name: &'static str,
        problem: &Problem,
        write: impl FnOnce(&Sweep),
    ) -> Result {
        let groups = self.parts * self.blocks.iter().product::<usize>();
        script.launch(name, groups, self.threads(), || write(&Sweep::new(self, problem)))
    }
}

/// A thread's scores, or what is made from them: for each of its own lines, one for each swept line.
pub(super) type Square = [[Value; 4]; 4];

pub(super) fn square(cell: impl Fn(usize, usize) -> Value) -> Square {
    [0, 1, 2, 3].map(|own| [0, 1, 2, 3].map(|swept| cell(own, swept)))
}

/// A group at work.
pub(super) struct Sweep<'a> {
    plan: Plan,
    problem: &'a Problem,
    part: Value,
    batch: Value,
    visibility: Visibility,
    /// The group's first line and first column.
    corner: [Value; 2],
    /// The thread's row and column in the group.
    place: [Value; 2],
    /// The thread's own lines, some of which may be past the last.
    own: [Value; 4],
    /// For the own lines and the swept ones, and then for the columns of the sums.
    panels: [Panel; 3],
    sums: Vec<Local>,
}

impl<'a> Sweep<'a> {
    fn new(plan: Plan, problem: &'a Problem) -> Self {
        let Plan { side, width, blocks, .. } = plan;
        let ty = problem.ty();
        let quads = plan.side / 4;
        let group = ir::unravel(ir::group(), &[plan.parts, blocks[0], blocks[1], blocks[2]]);
        let corner = [group[2] * side, group[3] * width];
        let place = [ir::thread() / quads, ir::thread() % quads];
        let span = ir::size(plan.span);
        let part = group[0] * span..(group[0] + 1) * span;
        Self {
            plan,
            problem,
            part: group[0],
            batch: group[1],
            visibility: Visibility::new(problem, plan.owns_keys, group[1], corner[0]..corner[0] + side, part),
            corner,
            place,
            own: [0, 1, 2, 3].map(|at| corner[0] + place[0] + at * quads),
            panels: [side, side, width].map(|size| Panel::new(ty, size, size / quads, quads, 1)),
            sums: (0..4 * width / quads).map(|_| Local::new(Value::constant(0.0, ty))).collect(),
        }
    }

    /// Runs `body` with the first line of each block that is swept, leaving out those that causality hides.
    pub(super) fn for_blocks(&self, body: impl FnOnce(Value)) {
        ir::for_range(self.visibility.swept.start, self.visibility.swept.end, self.plan.side, body);
    }

    /// What belongs to the queries and what to the keys, from what belongs to the own and the swept lines; or the reverse.
    fn by_role<T>(&self, first: T, second: T) -> [T; 2] {
        if self.plan.owns_keys { [second, first] } else { [first, second] }
    }

    fn swept_lines(&self, block: Value) -> [Value; 4] {
        [0, 1, 2, 3].map(|at| block + self.place[1] + at * (self.plan.side / 4))
    }

    /// The element for each cell's query and key, in `matrices` with a row for each query. One column serves all keys.
    pub(super) fn gather(&self, block: Value, matrices: &Matrices) -> Square {
        let [_, height, width] = matrices.shape();
        let bound = matrices.bind();
        let [rows, keys] = self.by_role(self.own, self.swept_lines(block));
        let corner = bound.matrix(self.batch);
        let [last_row, last_key] = [height - 1, width - 1].map(ir::size);
        let rows = rows.map(|row| corner + bound.along(ROW, row.min(last_row)));
        let load = |cursor| bound.fetch(cursor, true.into()).value();
        let elements = match width {
            1 => rows.map(|row| [load(row); 4]),
            _ => {
                let keys = keys.map(|key| bound.along(COLUMN, key.min(last_key)));
                square(|row, key| load(rows[row] + keys[key]))
            }
        };
        square(|own, swept| if self.plan.owns_keys { elements[swept][own] } else { elements[own][swept] })
    }

    /// The dot products of the rows of `by_query` with those of `by_key`.
    pub(super) fn dots(&self, block: Value, by_query: &Matrices, by_key: &Matrices) -> Square {
        let factors = self.by_role(by_query, by_key);
        let firsts = [self.corner[0], block];
        let batches = self.by_role(self.batch, self.visibility.key_batch);
        let loader =
            |at: usize| Loader::new(self.panels[at], factors[at], batches[at], firsts[at], self.plan.threads());
        let loaders = [0, 1].map(loader);
        let end = ir::size(by_key.shape()[COLUMN]);
        let sums = [(); 16].map(|()| Local::new(Value::constant(0.0, self.problem.ty())));
        ir::for_range(0, end, self.plan.side / 4, |step| {
            let fetched = loaders.each_ref().map(|loader| loader.fetch(step, end));
            ir::barrier();
            loaders.iter().zip(fetched).for_each(|(loader, fetched)| loader.store(0.into(), fetched));
            ir::barrier();
            Panel::multiply([self.panels[0], self.panels[1]], 0.into(), self.place, &sums, self.plan.unrolled);
        });
        square(|own, swept| sums[4 * own + swept].get())
    }

    /// The scores, which are -∞ where a key is hidden and past the end of the sweep.
    pub(super) fn scores(&self, block: Value) -> Square {
        let problem = self.problem;
        let lines = self.swept_lines(block);
        let dots = self.dots(block, &problem.by_query(problem.q), &Matrices::of(problem.k));
        let mask = problem.mask.map(|mask| (mask.dtype, self.gather(block, &problem.by_query(mask))));
        let scale = ir::number(problem.params.scale, problem.ty());
        let [rows, keys] = self.by_role(self.own, lines);
        let horizons = rows.map(|row| self.visibility.horizon(row));
        let exists = lines.map(|line| line.lt(self.visibility.swept.end));
        square(|own, swept| {
            let [row, key] = self.by_role(own, swept);
            let seen = exists[swept] & self.visibility.sees(horizons[row], keys[key]);
            masked(dots[own][swept] * scale, seen, mask.map(|(dtype, mask)| (dtype, mask[own][swept])))
        })
    }

    /// `values`, one for each own line, combined over all the threads that have those lines.
    pub(super) fn across(&self, values: [Value; 4], combine: fn(Value, Value) -> Value) -> [Value; 4] {
        ir::across(self.plan.side / 4, 1, values, |a, b| [0, 1, 2, 3].map(|at| combine(a[at], b[at])))
    }

    /// Multiplies the sums of each own line.
    pub(super) fn scale(&self, factors: [Value; 4]) {
        for (sums, factor) in self.sums.chunks(self.sums.len() / 4).zip(factors) {
            sums.iter().for_each(|sum| sum.set(sum.get() * factor));
        }
    }

    /// Adds the product of `weights` with the swept rows of `factor` to the sums.
    pub(super) fn add(&self, block: Value, weights: Square, factor: &Matrices) {
        let [panel, _, wide] = self.panels;
        let quads = self.plan.side / 4;
        let [_, batch] = self.by_role(self.batch, self.visibility.key_batch);
        let loader = Loader::new(wide, &factor.clone().transposed(), batch, self.corner[1], self.plan.threads());
        // Each thread has one quad of each quarter of the square.
        ir::for_range(0, 4, 1, |quarter| {
            let fetched = loader.fetch(block + quarter * quads, self.visibility.swept.end);
            let chosen = |row: [Value; 4]| (1..4).fold(row[0], |x, at| quarter.eq(at).select(row[at as usize], x));
            ir::barrier();
            panel.store(0.into(), self.place[1], self.place[0], weights.map(chosen));
            loader.store(0.into(), fetched);
            ir::barrier();
            Panel::multiply([panel, wide], 0.into(), self.place, &self.sums, self.plan.unrolled);
        });
    }

    /// Stores the sums in `out`, which has a batch for each part.
    pub(super) fn store(&self, out: &Matrices) {
        let columns = self.panels[2].lines(self.corner[1] + self.place[1]);
        self.store_block(out, &columns, |own, column| self.sums[own * columns.len() + column].get());
    }

    /// Stores a value for each own line in `out`, which has one column.
    pub(super) fn store_column(&self, out: &Matrices, values: [Value; 4]) {
        self.store_block(out, &[self.corner[1] + self.place[1]], |own, _| values[own]);
    }

    fn store_block(&self, out: &Matrices, columns: &[Value], value: impl Fn(usize, usize) -> Value) {
        out.store_grid(self.part * ir::size(self.plan.blocks[0]) + self.batch, [&self.own, columns], value);
    }
}
