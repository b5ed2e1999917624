//! Running totals and recurrences. A long lane is cut into parts, whose totals are scanned first.

use gannet_kernels::map::{Opcode, compute_type};
use gannet_kernels::math::Function;
use gannet_kernels::scan::Rule;
use gannet_kernels::{Dtype, Layout};

use super::lane::{Lane, around, lanes_of};
use super::map;
use super::reduce::{BUSY_GROUPS, Folds};
use crate::ir::{self, Buffer, Local, Shared, Type, Value};
use crate::{Array, Result, Script};

/// The threads that share a lane whose elements are neighbours, and the elements that each takes in one turn.
const TEAM: u32 = 64;
const EACH: u32 = 4;
/// The longest such lane that is left to one thread.
const SHORT_LANE: usize = 32;
/// The fewest and the most turns in a part.
const FEWEST_TURNS: usize = 16;
const MOST_TURNS: usize = 256;

/// An associative way to join states of `N` values.
pub struct Scanner<'a, const N: usize> {
    /// `F32`, `F64`, `I32` or `I64`: the type of all the values.
    pub dtype: Dtype,
    /// The state of no elements.
    pub identity: [f64; N],
    /// Joins a state and the one that follows it.
    pub combine: &'a dyn Fn([Value; N], [Value; N]) -> [Value; N],
}

/// Takes a lane, an index, and the states before and after the element there.
type Finish<'a, L, const N: usize> = &'a dyn Fn(&L, Value, [[Value; N]; 2]);

impl<const N: usize> Scanner<'_, N> {
    /// `combine`, whose tree a compiler must not rearrange: another could lose a small term between two that cancel.
    fn join(&self, first: [Value; N], second: [Value; N]) -> [Value; N] {
        (self.combine)(first, second).map(|value| if value.ty.is_float() { value.pin() } else { value })
    }

    /// Scans the states `element(lane, index)`, where `lane` is what `open` makes of a lane's number, and calls
    /// `finish` once for each. That may overwrite what `element` reads at the same index.
    pub fn run<L>(
        &self,
        script: &mut Script,
        lanes: Folds,
        open: &dyn Fn(Value) -> L,
        element: &dyn Fn(&L, Value) -> [Value; N],
        finish: Finish<L, N>,
    ) -> Result {
        let Folds { count, len, along_memory } = lanes;
        if count == 0 || len == 0 {
            return Ok(());
        }
        let (team, each) = if along_memory && len > SHORT_LANE { (TEAM, EACH) } else { (1, 1) };
        let turns = len.div_ceil((team * each) as usize);
        let wanted = BUSY_GROUPS * TEAM as usize / (count * team as usize);
        let parts = wanted.min(turns / FEWEST_TURNS).max(turns.div_ceil(MOST_TURNS));
        let span = turns.div_ceil(parts) * (team * each) as usize;
        let parts = len.div_ceil(span);
        let totals = (parts > 1).then(|| script.scratch(self.dtype, &[parts, count, N])).transpose()?;
        let cells = |lane: Value, part: Value| {
            let first = (part * ir::size(count) + lane) * N as u32;
            (Buffer::new(totals.expect("there are parts")), std::array::from_fn::<_, N, _>(|at| first + at as u32))
        };
        let load_total = |&lane: &Value, part: Value| {
            let (buffer, cells) = cells(lane, part);
            cells.map(|cell| buffer.load(cell))
        };
        let store_total = |&lane: &Value, part: Value, [_, total]: [[Value; N]; 2]| {
            let (buffer, cells) = cells(lane, part);
            cells.into_iter().zip(total).for_each(|(cell, value)| buffer.store(cell, value));
        };

        let pass = |script: &mut Script, finishes: bool| {
            let scan_part = |task: Value| {
                let place = ir::unravel(task, &[parts, count]);
                let part = place[0];
                let number = place[1];
                let lane = open(place[1]);
                let identity = self.identity.map(|value| ir::number(value, Type::of(self.dtype)));
                let state = identity.map(Local::new);
                let set = |values: [Value; N]| state.iter().zip(values).for_each(|(local, value)| local.set(value));
                if finishes && parts > 1 {
                    ir::when(part.ne(0), || set(load_total(&number, part - 1)));
                }
                let first = part * ir::size(span);
                let end = (first + ir::size(span)).min(ir::size(len));
                let element = |index| element(&lane, index);
                let finish = |index, states| finish(&lane, index, states);
                let finish = finishes.then_some(&finish as &dyn Fn(_, _));
                ir::for_range(first, end, team * each, |index| {
                    let before = state.map(Local::get);
                    if team > 1 {
                        return set(self.team_turn([identity, before], index..end, &element, finish));
                    }
                    let after = self.join(before, element(index));
                    finish.inspect(|finish| finish(index, [before, after]));
                    set(after);
                });
                if !finishes {
                    let leads = if team > 1 { ir::thread().eq(0) } else { true.into() };
                    ir::when(leads, || store_total(&number, part, [state.map(Local::get); 2]));
                }
            };
            match team {
                1 => script.for_each("scan", parts * count, scan_part),
                _ => script.launch("scan", parts * count, TEAM, || scan_part(ir::group())),
            }
        };
        if parts > 1 {
            pass(script, false)?;
            let lanes = Folds { count, len: parts, along_memory: count < BUSY_GROUPS };
            self.run::<Value>(script, lanes, &|number| number, &load_total, &store_total)?;
        }
        pass(script, true)
    }

    /// The state after the next `TEAM * EACH` of `indices`, which the whole group takes in together.
    fn team_turn(
        &self,
        [identity, carried]: [[Value; N]; 2],
        indices: std::ops::Range<Value>,
        element: &dyn Fn(Value) -> [Value; N],
        finish: Option<&dyn Fn(Value, [[Value; N]; 2])>,
    ) -> [Value; N] {
        let (member, end) = (ir::thread(), indices.end);
        let or_identity = |holds: Value, state: [Value; N]| -> [Value; N] {
            std::array::from_fn(|at| holds.select(state[at], identity[at]))
        };
        let own: Vec<_> = (0..EACH).map(|at| indices.start + member * EACH + at).collect();
        let elements: Vec<_> =
            own.iter().map(|&index| or_identity(index.lt(end), element(index.min(end - 1)))).collect();

        // Each step doubles the threads that a total covers. The halves take turns, so a step needs one barrier.
        let arrays = [(); N].map(|()| Shared::new(Type::of(self.dtype), 2 * TEAM));
        let share = |half: u32, total: [Value; N]| {
            arrays.iter().zip(total).for_each(|(array, value)| array.store(member + half * TEAM, value));
            ir::barrier();
        };
        let behind = |half: u32, distance: u32| {
            let cell = member.max(distance) - distance + half * TEAM;
            or_identity(member.ge(distance), arrays.map(|array| array.load(cell)))
        };
        let mut total = elements.iter().copied().reduce(|a, b| self.join(a, b)).expect("there are elements");
        for step in 0..TEAM.ilog2() {
            share(step % 2, total);
            total = self.join(behind(step % 2, 1 << step), total);
        }
        let half = TEAM.ilog2() % 2;
        share(half, total);
        let earlier = behind(half, 1);
        let whole = arrays.map(|array| array.load(half * TEAM + TEAM - 1));
        ir::barrier();

        if let Some(finish) = finish {
            let mut before = self.join(carried, earlier);
            for (index, element) in own.into_iter().zip(elements) {
                let after = self.join(before, element);
                ir::when(index.lt(end), || finish(index, [before, after]));
                before = after;
            }
        }
        self.join(carried, whole)
    }
}

fn exactly(opcode: Opcode, a: Value, b: Value) -> Value {
    map::apply(opcode, [a, b, a])
}

/// A lane of a dense array that lies in memory as `[outer, len, inner]`, from its end if `reverse`.
fn dense_lane(array: Array, shape: [usize; 3], reverse: bool, number: Value) -> Lane {
    let strides = [(shape[1] * shape[2]) as isize, shape[2] as isize, 1];
    let layout = Layout::strided(&shape, &strides, array.layout.offset()).expect("it is the array's own memory");
    Lane::new(array.with_layout(if reverse { layout.slice(1, shape[1] - 1, shape[1], -1) } else { layout }), 1, number)
}

/// Joins two steps `state * factor + addend`, multiplying by `times`.
fn compose(first: [Value; 2], [factor, addend]: [Value; 2], times: impl Fn(Value, Value) -> Value) -> [Value; 2] {
    [times(first[0], factor), times(first[1], factor) + addend]
}

/// Joins two sums of exponentials, each given as its largest exponent and its ratio to that term.
fn add_exponentials(a: [Value; 2], b: [Value; 2]) -> [Value; 2] {
    let gap = exactly(Opcode::Sub, a[0], b[0]).abs();
    let ratio = (!a[0].eq(b[0])).select(-gap, 0).call(Function::Exp, &[]);
    let leads = a[0].gt(b[0]);
    [leads.select(a[0], b[0]), leads.select(b[1].mul_add(ratio, a[1]), a[1].mul_add(ratio, b[1]))]
}

/// Multiplies two floats given as significand and exponent, so that no part's product overflows on its own.
fn multiply_apart(a: [Value; 2], b: [Value; 2]) -> [Value; 2] {
    let product = exactly(Opcode::Mul, a[0], b[0]);
    let exponent = a[1] + b[1];
    let small = product.abs().lt(0.5);
    [small.select(product * 2, product), small.select(exponent - 1, exponent)]
}

/// Writes the state after each element along `axis`, starting from its end if `reverse`. The inputs and `output`
/// share a dense layout and a dtype, except that bytes and booleans give `I64`.
pub fn scan(script: &mut Script, rule: Rule, inputs: &[Array], axis: usize, reverse: bool, output: Array) -> Result {
    let dtype = compute_type([output.dtype]);
    let len = output.shape()[axis];
    let inner = if len == 1 { output.numel() } else { output.layout.strides()[axis] as usize };
    let shape = [output.numel() / len / inner, len, inner];
    let open = |number| [inputs[0], inputs[inputs.len() - 1], output].map(|x| dense_lane(x, shape, reverse, number));
    let mut pairs = |identity,
                     combine: &dyn Fn([Value; 2], [Value; 2]) -> [Value; 2],
                     state: &dyn Fn(Value, Value) -> [Value; 2],
                     result: &dyn Fn([Value; 2]) -> Value| {
        Scanner { dtype, identity, combine }.run(
            script,
            lanes_of(shape),
            &open,
            &|[x, factors, _], index| state(x.load(index), factors.load(index)),
            &|[.., output], index, [_, after]| output.store(index, result(after)),
        )
    };
    match rule {
        Rule::Linear => {
            let combine = |a, b| compose(a, b, |a, b| exactly(Opcode::Chain, a, b));
            pairs([1.0, 0.0], &combine, &|x, factor| [factor, x], &|[_, state]| state)
        }
        Rule::LogSumExp => {
            let state = |x: Value, _| [x, ir::number(1.0, x.ty)];
            let result = |[largest, ratio]: [Value; 2]| largest + ratio.call(Function::Log, &[]);
            pairs([f64::NEG_INFINITY, 0.0], &add_exponentials, &state, &result)
        }
        Rule::Product if dtype.is_float() => {
            let apart = |x: Value, _| {
                let exponent = x.call(Function::Exponent, &[]);
                [x.call(Function::Significand, &[]), exponent.abs().lt(f64::INFINITY).select(exponent + 1, 0)]
            };
            pairs([0.5, 1.0], &multiply_apart, &apart, &|[size, exponent]| size.call(Function::Ldexp, &[exponent]))
        }
        Rule::Sum | Rule::Product => {
            let combine = |[a]: [Value; 1], [b]: [Value; 1]| [if rule == Rule::Sum { a + b } else { a * b }];
            Scanner { dtype, identity: [f64::from(rule == Rule::Product)], combine: &combine }.run(
                script,
                lanes_of(shape),
                &open,
                &|[x, ..], index| [x.load(index).to(Type::of(dtype))],
                &|[.., output], index, [_, [after]]| output.store(index, after),
            )
        }
    }
}

/// The scanner of `h = a h + b`. A part's product of gates may overflow, and must then still leave a zero alone.
fn gated(dtype: Dtype) -> Scanner<'static, 2> {
    fn times(a: Value, b: Value) -> Value {
        (a.eq(0) & !b.is_nan()).select(a, exactly(Opcode::Mul, a, b))
    }
    Scanner { dtype, identity: [1.0, 0.0], combine: &|first, second| compose(first, second, times) }
}

/// `h[t] = a[t] h[t - 1] + b[t]` along axis 1 of row-major arrays. `h` may be `a` or `b`.
pub fn recurrence(script: &mut Script, a: Array, b: Array, h: Array) -> Result {
    let shape = around(h.shape(), 1);
    gated(h.dtype).run(
        script,
        lanes_of(shape),
        &|number| [a, b, h].map(|array| dense_lane(array, shape, false, number)),
        &|[a, b, _], time| {
            // Unlike a product that has overflowed, an infinite gate must not leave a zero alone.
            let (gate, addend) = (a.load(time), b.load(time));
            [gate, gate.abs().lt(f64::INFINITY).select(addend, ir::number(f64::NAN, addend.ty))]
        },
        &|[.., h], time, [_, [_, state]]| h.store(time, state),
    )
}

/// The gradients of [`recurrence`], given its result and that result's gradient. Either may be `dh` or `a`.
pub fn recurrence_backward(script: &mut Script, [dh, a, h]: [Array; 3], db: Array, da: Option<Array>) -> Result {
    let shape = around(h.shape(), 1);
    // The state is what a step passes back, `a[t] db[t]`, so that no step reads what another may have overwritten.
    gated(h.dtype).run(
        script,
        lanes_of(shape),
        &|number| [dh, a, h, db, da.unwrap_or(db)].map(|array| dense_lane(array, shape, true, number)),
        &|[dh, a, ..], step| {
            let gate = a.load(step);
            [gate, gate * dh.load(step)]
        },
        &|[dh, _, h, for_b, for_a], step, [[_, passed], _]| {
            let gradient = dh.load(step) + passed;
            let last = ir::size(shape[1] - 1);
            for_b.store(step, gradient);
            if da.is_some() {
                for_a.store(step, step.lt(last).select(gradient * h.load((step + 1).min(last)), 0));
            }
        },
    )
}
