//! Running totals and first-order recurrences along one axis.
//!
//! Many lanes advance together, in tiles of 64-bit values, so a long `f32` scan does not drift. Where lanes are few
//! and long, a sum is cut into pieces of a fixed length, which act as lanes of their own.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::buffer::Scratch;
use crate::math::{exp, log};
use crate::pool::{self, Shared};
use crate::{ArrayMut, ArrayRef, Dtype, Result, convert};

/// Lanes whose states stay in registers together.
const GROUP: usize = 16;
/// The most neighbouring lanes in a tile, and the most values.
const WIDEST: usize = 1024;
const TILE: usize = 2048;
/// Lanes that hide the latency of a plain sum or product, and the length below which the next lane does that anyway.
const INTERLEAVED: usize = 4;
const SHORT: usize = 32;
/// The length of a piece: not a power of two, so that pieces side by side use different cache sets.
const PIECE: usize = 2000;

/// How a state `s` takes in the next element `x`. Integers wrap.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Rule {
    /// `s + x`, from 0.
    Sum,
    /// `s * x`, from 1.
    Product,
    /// `log(exp(s) + exp(x))`, from -∞, on floats.
    LogSumExp,
    /// `s * a + x`, from 0, on floats, with `a` from a second input. Zero times anything is zero.
    Linear,
}

/// Writes the state after each element along `axis`, starting from its end if `reverse`. The inputs and `out` share
/// a dense layout and a dtype, except that bytes and booleans give `I64`.
pub fn scan(rule: Rule, inputs: &[ArrayRef], axis: usize, reverse: bool, mut out: ArrayMut) -> Result {
    let len = out.shape()[axis];
    let numel = out.layout().numel();
    if numel == 0 {
        return Ok(());
    }
    let inner = if len == 1 { numel } else { out.layout().strides()[axis] as usize };
    let shape = Shape { outer: numel / len / inner, len, inner, reverse };
    match inputs[0].dtype() {
        Dtype::F16 => scan_as::<u16>(rule, inputs, shape, out.as_mut_slice()),
        Dtype::BF16 => scan_as::<i16>(rule, inputs, shape, out.as_mut_slice()),
        Dtype::F32 => scan_as::<f32>(rule, inputs, shape, out.as_mut_slice()),
        Dtype::F64 => scan_as::<f64>(rule, inputs, shape, out.as_mut_slice()),
        Dtype::U8 | Dtype::Bool => scan_as::<u8>(rule, inputs, shape, out.as_mut_slice()),
        Dtype::I8 => scan_as::<i8>(rule, inputs, shape, out.as_mut_slice()),
        Dtype::I32 => scan_as::<i32>(rule, inputs, shape, out.as_mut_slice()),
        Dtype::I64 => scan_as::<i64>(rule, inputs, shape, out.as_mut_slice()),
        _ => Err(crate::Error::Domain("this dtype has no running totals")),
    }
}

#[derive(Clone, Copy)]
struct Shape {
    outer: usize,
    len: usize,
    inner: usize,
    reverse: bool,
}

impl Shape {
    /// Where the element of `lane` lies that is taken in at step `done`.
    fn position(self, lane: usize, done: usize) -> usize {
        let along = if self.reverse { self.len - 1 - done } else { done };
        match self.inner {
            1 => lane * self.len + along,
            inner => (lane / inner * self.len + along) * inner + lane % inner,
        }
    }

    /// The distance from each element of a lane to the next.
    fn step(self) -> isize {
        self.inner as isize * if self.reverse { -1 } else { 1 }
    }
}

/// An element type, with the 64-bit type of its state and the type of its results.
trait Element: Pod + Send + Sync {
    type State: State;
    type Output: Pod + Send + Sync;
    const DTYPE: Dtype;
    const OUTPUT: Dtype;
    fn widen(self) -> Self::State;
    fn narrow(state: Self::State) -> Self::Output;
}

macro_rules! elements {
    ($($type:ty: $dtype:ident => $state:ty => $output:ty: $output_dtype:ident, $widen:expr, $narrow:expr;)*) => {$(
        impl Element for $type {
            type State = $state;
            type Output = $output;
            const DTYPE: Dtype = Dtype::$dtype;
            const OUTPUT: Dtype = Dtype::$output_dtype;
            fn widen(self) -> $state {
                $widen(self)
            }
            fn narrow(state: $state) -> $output {
                $narrow(state)
            }
        }
    )*};
}

// The two integers of 16 bits hold the bits of the two half floats.
elements! {
    u16: F16 => f64 => u16: F16, |bits| f16::from_bits(bits).into(), |state| f16::from_f64(state).to_bits();
    i16: BF16 => f64 => i16: BF16, |bits| bf16::from_bits(bits as u16).into(), |state| bf16::from_f64(state).to_bits() as i16;
    f32: F32 => f64 => f32: F32, From::from, |state| state as f32;
    f64: F64 => f64 => f64: F64, From::from, |state| state;
    i8: I8 => i64 => i64: I64, From::from, |state| state;
    u8: U8 => i64 => i64: I64, From::from, |state| state;
    i32: I32 => i64 => i32: I32, From::from, |state| state as i32;
    i64: I64 => i64 => i64: I64, From::from, |state| state;
}

trait State: Pod + Send + Sync {
    const DTYPE: Dtype;
    fn first(rule: Rule) -> Self;
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// Takes in each row of `tile`, which is as wide as `states`, and replaces it by the states after it.
    fn advance(rule: Rule, states: &mut [Self], tile: &mut [Self], factors: &[Self]);
}

impl State for i64 {
    const DTYPE: Dtype = Dtype::I64;

    fn first(rule: Rule) -> Self {
        (rule == Rule::Product).into()
    }

    fn plus(self, other: Self) -> Self {
        self.wrapping_add(other)
    }

    fn times(self, other: Self) -> Self {
        self.wrapping_mul(other)
    }

    fn advance(rule: Rule, states: &mut [Self], tile: &mut [Self], _: &[Self]) {
        for row in tile.chunks_exact_mut(states.len()) {
            for (state, x) in states.iter_mut().zip(row) {
                *state = if rule == Rule::Sum { state.plus(*x) } else { state.times(*x) };
                *x = *state;
            }
        }
    }
}

impl State for f64 {
    const DTYPE: Dtype = Dtype::F64;

    fn first(rule: Rule) -> Self {
        match rule {
            Rule::Sum | Rule::Linear => 0.0,
            Rule::Product => 1.0,
            Rule::LogSumExp => f64::NEG_INFINITY,
        }
    }

    fn plus(self, other: Self) -> Self {
        self + other
    }

    fn times(self, other: Self) -> Self {
        self * other
    }

    fn advance(rule: Rule, states: &mut [Self], tile: &mut [Self], factors: &[Self]) {
        advance_floats(rule, states, tile, factors);
    }
}

simd! {
    fn advance_floats<T, V>(rule: Rule, states: &mut [T], tile: &mut [T], factors: &[T]) {
        let width = states.len();
        let zero = V::constant(0.0);
        let one = V::constant(1.0);
        for column in (0..width).step_by(V::LANES) {
            let mut state = V::read(states, column);
            let (mut largest, mut scaled_sum) = (state, one);
            for at in (column..tile.len()).step_by(width) {
                let x = V::read(tile, at);
                state = match rule {
                    Rule::Sum => state + x,
                    Rule::Product => state * x,
                    Rule::Linear => {
                        let factor = V::read(factors, at);
                        V::select(state.eq(zero) | factor.eq(zero), zero, state * factor) + x
                    }
                    Rule::LogSumExp => {
                        let ratio = exp(V::select(x.eq(largest), zero, -(x - largest).abs()));
                        scaled_sum = V::select(x.gt(largest), scaled_sum.mul_add(ratio, one), scaled_sum + ratio);
                        largest = x.max(largest);
                        largest + log(scaled_sum)
                    }
                };
                state.write(tile, at);
            }
            state.write(states, column);
        }
    }
}

/// Lanes that advance together.
#[derive(Clone, Copy)]
enum Lanes<'a> {
    /// This many neighbours in memory, from a position on.
    Adjacent(usize, usize),
    /// The position of each, and its length.
    Apart(&'a [(usize, usize)]),
}

struct Job<'a, T> {
    rule: Rule,
    inputs: [&'a [T]; 2],
    shape: Shape,
}

impl<T: Element> Job<'_, T> {
    /// Takes `lanes` from `states` to their ends. The states that shorter lanes are left with mean nothing.
    ///
    /// # Safety
    /// `out` is laid out as the inputs, and nothing else touches these lanes of it.
    unsafe fn run(&self, lanes: Lanes, states: &mut [T::State], out: Option<Shared<T::Output>>) -> Result {
        let (width, step) = (states.len(), self.shape.step());
        let len = match lanes {
            Lanes::Adjacent(..) => self.shape.len,
            Lanes::Apart(lanes) => lanes.iter().map(|lane| lane.1).max().unwrap_or(0),
        };
        let rows = (TILE / width).min(len);
        let operands = if self.rule == Rule::Linear { 2 } else { 1 };
        let mut tiles = Scratch::<T::State>::zeroed(operands * rows * width)?;
        for done in (0..len).step_by(rows) {
            let count = rows.min(len - done);
            let at = |start: usize, row| start as isize + (done + row) as isize * step;
            for (tile, input) in tiles.chunks_exact_mut(rows * width).zip(self.inputs) {
                let (tile, input) = (tile.as_mut_ptr(), input.as_ptr());
                // SAFETY: the lanes lie inside the input, and are no more than the tile is wide.
                unsafe {
                    match lanes {
                        Lanes::Adjacent(lanes, start) => {
                            for row in 0..count {
                                let from = input.offset(at(start, row));
                                let to = tile.add(row * width);
                                convert::run(from.cast(), T::DTYPE, to.cast(), <T::State>::DTYPE, lanes);
                            }
                        }
                        Lanes::Apart(lanes) => {
                            for (lane, &(start, len)) in lanes.iter().enumerate() {
                                for row in 0..count.min(len.saturating_sub(done)) {
                                    *tile.add(row * GROUP + lane) = (*input.offset(at(start, row))).widen();
                                }
                            }
                        }
                    }
                }
            }
            let (tile, factors) = tiles.split_at_mut(rows * width);
            State::advance(self.rule, states, &mut tile[..count * width], factors);
            let (tile, Some(out)) = (tile.as_ptr(), out.map(Shared::get)) else { continue };
            // SAFETY: as above, and the caller's promise.
            unsafe {
                match lanes {
                    Lanes::Adjacent(lanes, start) => {
                        for row in 0..count {
                            let from = tile.add(row * width);
                            let to = out.offset(at(start, row));
                            convert::run(from.cast(), <T::State>::DTYPE, to.cast(), T::OUTPUT, lanes);
                        }
                    }
                    Lanes::Apart(lanes) => {
                        for (lane, &(start, len)) in lanes.iter().enumerate() {
                            for row in 0..count.min(len.saturating_sub(done)) {
                                *out.offset(at(start, row)) = T::narrow(*tile.add(row * GROUP + lane));
                            }
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// [`Self::run`] for lanes that lie apart, under a rule so cheap that tiles would not pay.
    #[inline(never)]
    unsafe fn run_plainly(
        &self,
        lanes: &[(usize, usize)],
        states: &mut [T::State],
        out: Option<Shared<T::Output>>,
        combine: impl Fn(T::State, T::State) -> T::State + Copy,
    ) {
        for (lanes, states) in lanes.chunks(INTERLEAVED).zip(states.chunks_mut(INTERLEAVED)) {
            let alike =
                lanes.len() == INTERLEAVED && lanes[0].1 >= SHORT && lanes.iter().all(|lane| lane.1 == lanes[0].1);
            // SAFETY: the caller's promise.
            unsafe {
                if alike {
                    self.interleave::<INTERLEAVED>(lanes, states, out, combine);
                    continue;
                }
                for i in 0..lanes.len() {
                    self.interleave::<1>(&lanes[i..], &mut states[i..], out, combine);
                }
            }
        }
    }

    /// [`Self::run_plainly`] for the first `N` lanes, which are equally long.
    #[inline(always)]
    unsafe fn interleave<const N: usize>(
        &self,
        lanes: &[(usize, usize)],
        states: &mut [T::State],
        out: Option<Shared<T::Output>>,
        combine: impl Fn(T::State, T::State) -> T::State,
    ) {
        let input = self.inputs[0].as_ptr();
        let step = self.shape.step();
        let out = out.map(Shared::get);
        let (mut starts, mut running) = ([0; N], [states[0]; N]);
        for lane in 0..N {
            (starts[lane], running[lane]) = (lanes[lane].0 as isize, states[lane]);
        }
        for done in 0..lanes[0].1 as isize {
            for lane in 0..N {
                // SAFETY: the lanes lie inside the input.
                running[lane] = combine(running[lane], unsafe { *input.offset(starts[lane] + done * step) }.widen());
            }
            let Some(out) = out else { continue };
            for lane in 0..N {
                // SAFETY: the caller's promise.
                unsafe { *out.offset(starts[lane] + done * step) = T::narrow(running[lane]) };
            }
        }
        states[..N].copy_from_slice(&running);
    }

    fn cost(&self) -> usize {
        if self.rule == Rule::LogSumExp { 40 } else { 6 }
    }

    /// Runs lanes side by side, as they lie in memory.
    fn run_adjacent(&self, out: Shared<T::Output>) -> Result {
        let Shape { outer, len, inner, .. } = self.shape;
        // Strips are as wide as keeps all the threads at work. Lanes do not meet, so that changes no result.
        let wanted = pool::task_count(outer * inner, len * self.cost()).min(pool::threads());
        let width = inner.div_ceil(wanted.div_ceil(outer).max(inner.div_ceil(WIDEST))).next_multiple_of(GROUP);
        let strips = inner.div_ceil(width);
        pool::try_for_ranges(outer * strips, len * width * self.cost(), |items| {
            let mut states = Scratch::new(width)?;
            for item in items {
                let column = item % strips * width;
                let first = self.shape.position(item / strips * inner + column, 0);
                states.fill(State::first(self.rule));
                // SAFETY: each item has its own lanes.
                unsafe { self.run(Lanes::Adjacent(width.min(inner - column), first), &mut states, Some(out)) }?;
            }
            Ok(())
        })
    }

    /// Runs lanes that are short rows, many at a time: converted as vectors, and then taken in one by one. Rows do not
    /// wait for each other, which hides the latency.
    fn run_short_rows(&self, out: &mut [T::Output], combine: impl Fn(T::State, T::State) -> T::State + Sync) -> Result {
        let Shape { len, reverse, .. } = self.shape;
        let first = State::first(self.rule);
        pool::for_rows(out, len, len * self.cost(), |rows, out| {
            let mut tile = Scratch::<T::State>::new(TILE / 4 / len * len)?;
            for (input, out) in self.inputs[0][rows.start * len..].chunks(tile.len()).zip(out.chunks_mut(tile.len())) {
                let tile = &mut tile[..out.len()];
                let wide = <T::State>::DTYPE;
                // SAFETY: `input` is at least as long as `tile`.
                unsafe { convert::run(input.as_ptr().cast(), T::DTYPE, tile.as_mut_ptr().cast(), wide, tile.len()) };
                let take_in = |state, x: &mut T::State| {
                    *x = combine(state, *x);
                    *x
                };
                if reverse {
                    tile.chunks_exact_mut(len).for_each(|row| _ = row.iter_mut().rfold(first, take_in))
                } else {
                    tile.chunks_exact_mut(len).for_each(|row| _ = row.iter_mut().fold(first, take_in))
                }
                // SAFETY: `out` is as long as `tile`.
                unsafe { convert::run(tile.as_ptr().cast(), wide, out.as_mut_ptr().cast(), T::OUTPUT, tile.len()) };
            }
            Ok(())
        })
    }

    /// Runs the pieces of all lanes, piece-major. Each starts from its entry in `states`, if given, and leaves its
    /// last state there.
    fn run_apart(&self, piece: usize, states: Option<&mut [T::State]>, out: Option<Shared<T::Output>>) -> Result {
        let (lanes, len) = (self.shape.outer * self.shape.inner, self.shape.len);
        let count = lanes * len.div_ceil(piece);
        let states = states.map(|states| Shared::new(states.as_mut_ptr()));
        pool::try_for_ranges(count.div_ceil(GROUP), GROUP * piece * self.cost(), |groups| {
            for group in groups {
                let mut members = [(0, 0); GROUP];
                let mut fresh = [State::first(self.rule); GROUP];
                let members = &mut members[..GROUP.min(count - group * GROUP)];
                for (number, member) in (group * GROUP..).zip(members.iter_mut()) {
                    let (done, lane) =
                        if number < lanes { (0, number) } else { (number / lanes * piece, number % lanes) };
                    *member = (self.shape.position(lane, done), piece.min(len - done));
                }
                // SAFETY: each group has its own lanes and states, which are padded to whole groups.
                unsafe {
                    let states = states.map_or(&mut fresh[..], |states| states.slice(group * GROUP, GROUP));
                    match self.rule {
                        Rule::Sum => self.run_plainly(members, states, out, State::plus),
                        Rule::Product => self.run_plainly(members, states, out, State::times),
                        _ => self.run(Lanes::Apart(members), states, out)?,
                    }
                }
            }
            Ok(())
        })
    }
}

fn scan_as<T: Element>(rule: Rule, inputs: &[ArrayRef], shape: Shape, out: &mut [T::Output]) -> Result {
    let job = Job::<T> { rule, inputs: [inputs[0].as_slice(), inputs[inputs.len() - 1].as_slice()], shape };
    assert!(job.inputs.iter().all(|input| input.len() == out.len()), "the shapes differ");
    match rule {
        Rule::Sum if shape.inner == 1 && shape.len < SHORT => return job.run_short_rows(out, State::plus),
        Rule::Product if shape.inner == 1 && shape.len < SHORT => return job.run_short_rows(out, State::times),
        _ => {}
    }
    let lanes = shape.outer * shape.inner;
    let out = Shared::new(out.as_mut_ptr());
    if shape.inner >= GROUP {
        return job.run_adjacent(out);
    }
    // A product of pieces could overflow where the product in order does not.
    if lanes >= GROUP || shape.len <= 4 * PIECE || matches!(rule, Rule::Product | Rule::Linear) {
        return job.run_apart(shape.len, None, Some(out));
    }
    let pieces = shape.len.div_ceil(PIECE);
    let mut states = Scratch::<T::State>::new((pieces * lanes).next_multiple_of(GROUP))?;
    states.fill(State::first(rule));
    job.run_apart(PIECE, Some(&mut states), None)?;
    // The pieces' totals become running totals, and each piece starts from that of the one before.
    let totals = &mut states[..pieces * lanes];
    let mut running = [State::first(rule); GROUP];
    for piece in totals.chunks_exact_mut(lanes) {
        let (before, mut row) = (running, running);
        row[..lanes].copy_from_slice(piece);
        State::advance(rule, &mut running, &mut row, &[]);
        piece.copy_from_slice(&before[..lanes]);
    }
    job.run_apart(PIECE, Some(&mut states), Some(out))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;
    use crate::settings::{Isa, with_isa, with_threads};

    fn plain(rule: Rule, [x, factors]: [&[f32]; 2], [outer, len, inner]: [usize; 3], reverse: bool) -> Vec<f64> {
        let mut states = vec![0.0; x.len()];
        for lane in 0..outer * inner {
            let mut state = f64::first(rule);
            for step in 0..len {
                let at = (lane / inner * len + if reverse { len - 1 - step } else { step }) * inner + lane % inner;
                state = match (rule, f64::from(x[at])) {
                    (Rule::Sum, x) => state + x,
                    (Rule::Product, x) => state * x,
                    (Rule::LogSumExp, x) => (state.exp() + x.exp()).ln(),
                    (Rule::Linear, x) => state * f64::from(factors[at]) + x,
                };
                states[at] = state;
            }
        }
        states
    }

    #[test]
    fn every_rule_matches_a_plain_loop_in_both_directions() {
        for shape in [[1, 1, 1], [3001, 5, 1], [37, 301, 1], [2, 35, 531], [3, 140, 7], [1, 40_003, 1], [2, 9001, 3]] {
            let layout = Layout::contiguous(&shape).unwrap();
            let wave =
                |speed: f32| (0..layout.numel()).map(|i| (0.01 * (i as f32 * speed).sin()).exp()).collect::<Vec<_>>();
            let (x, factors) = (wave(1.3), wave(0.7));
            let inputs = [&x, &factors].map(|data| ArrayRef::new(data, Dtype::F32, &layout));
            for rule in [Rule::Sum, Rule::Product, Rule::LogSumExp, Rule::Linear] {
                for (isa, reverse) in Isa::available().into_iter().flat_map(|isa| [(isa, false), (isa, true)]) {
                    let [got, threaded] = [1, 3].map(|threads| {
                        let mut got = vec![0f32; x.len()];
                        let out = ArrayMut::new(&mut got, Dtype::F32, &layout);
                        with_isa(isa, || with_threads(threads, || scan(rule, &inputs, 1, reverse, out))).unwrap();
                        got
                    });
                    let expected = plain(rule, [&x, &factors], shape, reverse);
                    let close = got.iter().zip(expected).all(|(&a, b)| (f64::from(a) - b).abs() <= 1e-7 * b);
                    assert!(close && got == threaded, "{rule:?} of {shape:?} on {isa:?}, reversed: {reverse}");
                }
            }
        }
    }
}
