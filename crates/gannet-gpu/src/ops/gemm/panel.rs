//! A factor on its way from memory, through a group's shared memory, to the registers of its threads.

use super::matrices::{Bound, COLUMN, Cursor, Fetched, Matrices, ROW};
use crate::ir::{self, Local, Quads, Type, Value};
use crate::{AdapterKind, Gpu};

/// Shared memory for some lines, which are a left factor's rows or a right one's columns, over a step of the depth.
///
/// Each term is a run of quads, and a quad holds lines that are a quarter of the panel apart. Neighbouring threads
/// thus have neighbouring lines, so that their loads and stores coalesce.
#[derive(Clone, Copy)]
pub(crate) struct Panel {
    shared: Quads,
    /// The quads of a term. A spare one follows them, which spreads the terms over the banks.
    quads: u32,
    depth: u32,
    /// The lines that a thread multiplies: a multiple of 4.
    block: u32,
}

impl Panel {
    /// A multiple of every depth.
    pub(crate) const DEEPEST: u32 = 16;

    /// A panel of `size` lines, with room for `stages` steps.
    pub(crate) fn new(ty: Type, size: u32, block: u32, depth: u32, stages: u32) -> Self {
        Self { shared: Quads::new(ty, stages * depth * (size / 4 + 1)), quads: size / 4, depth, block }
    }

    fn place(self, stage: Value, term: Value, quad: Value) -> Value {
        (stage * self.depth + term) * (self.quads + 1) + quad
    }

    pub(crate) fn store(self, stage: Value, term: Value, quad: Value, values: [Value; 4]) {
        self.shared.store(self.place(stage, term, quad), values);
    }

    /// From a thread's first quad to each of its own.
    fn own_quads(self) -> impl Iterator<Item = u32> {
        (0..self.quads).step_by((self.quads * 4 / self.block) as usize)
    }

    /// The numbers of a thread's lines, from that of its first.
    pub(crate) fn lines(self, first: Value) -> Vec<Value> {
        self.own_quads().flat_map(|quad| [0, 1, 2, 3].map(|at| first + (quad + at * self.quads))).collect()
    }

    /// Adds the product of two panels to the row-major `sums` of the thread whose first quads are `own`, in straight
    /// code for at most `unrolled` terms.
    pub(crate) fn multiply(panels: [Self; 2], stage: Value, own: [Value; 2], sums: &[Local], unrolled: u32) {
        let depth = panels[0].depth;
        let unrolled = panels[0].depth.min(unrolled);
        let add_terms = |first: Value| {
            let places = [0, 1].map(|side| panels[side].place(stage, first, own[side]));
            let mut values: Vec<_> = sums.iter().map(|sum| sum.get()).collect();
            for term in 0..unrolled {
                let [left, right]: [Vec<_>; 2] = [0, 1].map(|side| {
                    let (panel, start) = (panels[side], term * (panels[side].quads + 1));
                    panel.own_quads().flat_map(|quad| panel.shared.load(places[side] + (start + quad))).collect()
                });
                for (at, value) in values.iter_mut().enumerate() {
                    *value = left[at / right.len()].mul_add(right[at % right.len()], *value);
                }
            }
            sums.iter().zip(values).for_each(|(sum, value)| sum.set(value));
        };
        if unrolled == depth {
            return add_terms(0.into());
        }
        // The bound is hidden, or the compiler would unroll the loop after all.
        ir::for_range(0, ir::word(depth), unrolled, add_terms);
    }

    /// How many terms are worth unrolling on `gpu`. A software device takes seconds to compile a whole step.
    pub(crate) fn unrolled_on(gpu: &Gpu) -> u32 {
        if gpu.adapter().kind == AdapterKind::Software { 2 } else { Self::DEEPEST }
    }
}

/// A thread's share in filling a panel with rows of a factor.
pub(crate) struct Loader {
    panel: Panel,
    factor: Bound,
    /// The terms that it copies.
    terms: Vec<Value>,
    /// For each quad that it copies: which of those terms, its number in that term, and its lines.
    copies: Vec<(usize, Value, [Cursor; 4])>,
}

impl Loader {
    /// For the rows from `first` of one matrix, in a group of `threads`.
    pub(crate) fn new(panel: Panel, factor: &Matrices, batch: Value, first: Value, threads: u32) -> Self {
        let bound = factor.bind();
        let Panel { quads, depth, .. } = panel;
        let matrix = bound.matrix(batch);
        let last = ir::size(factor.shape()[ROW] - 1);
        // Lines past the edge repeat the last one, and their sums are dropped.
        let lines =
            |quad: Value| [0, 1, 2, 3].map(|at| matrix + bound.along(ROW, (first + quad + at * quads).min(last)));
        let turns = 0..quads * depth / threads;
        let (terms, copies) = if factor.is_closer_along(COLUMN, ROW) {
            let (term, quad) = (ir::thread() % depth, ir::thread() / depth);
            let own = turns.map(|turn| quad + turn * (threads / depth));
            (vec![term], own.map(|quad| (0, quad, lines(quad))).collect())
        } else {
            let (term, quad) = (ir::thread() / quads, ir::thread() % quads);
            let terms = turns.clone().map(|turn| term + turn * (threads / quads)).collect();
            let lines = lines(quad);
            (terms, turns.map(|turn| (turn as usize, quad, lines)).collect())
        };
        Self { panel, factor: bound, terms, copies }
    }

    /// Starts to load the step from the term `first`. Terms from `end` on are zero.
    pub(crate) fn fetch(&self, first: Value, end: Value) -> Vec<[Fetched; 4]> {
        let term = |&term: &Value| {
            let term = first + term;
            (self.factor.along(COLUMN, term.min(end - 1)), term.lt(end))
        };
        let terms: Vec<_> = self.terms.iter().map(term).collect();
        let quad = |(term, counts), lines: [Cursor; 4]| lines.map(|line| self.factor.fetch(line + term, counts));
        self.copies.iter().map(|&(at, _, lines)| quad(terms[at], lines)).collect()
    }

    pub(crate) fn store(&self, stage: Value, fetched: Vec<[Fetched; 4]>) {
        for (&(term, quad, _), values) in self.copies.iter().zip(fetched) {
            self.panel.store(stage, self.terms[term], quad, values.map(Fetched::value));
        }
    }
}
