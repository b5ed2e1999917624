//! Elementwise fusion: ops that pass values element for element become one program.

use std::collections::HashMap;

use gannet_core::Dtype;
use gannet_core::ir::{self, Effects, Spec};
use gannet_core::ops::elementwise::Map;
use gannet_kernels::Layout;
use gannet_kernels::map::{Builder, Expr, Opcode, compute_type, in_order_of};

use super::lower::sole_element;
use super::{Group, Schedule, Step, Storage, Value, Work};

/// Beyond this many instructions, a program's registers would outgrow the first-level cache.
const LONGEST_PROGRAM: usize = 64;

/// Steps that run together, in the place of one of them.
#[derive(Default)]
struct Cluster {
    members: Vec<usize>,
    position: usize,
    instructions: usize,
    /// Whether a step outside has read from it, so that it can no longer move later.
    pinned: bool,
}

struct Clusters {
    all: Vec<Cluster>,
    /// The cluster of each step.
    of_step: Vec<usize>,
    /// How often each buffer is read.
    reads: Vec<usize>,
}

pub(super) fn map_of(step: &Step) -> Option<&Map> {
    let Work::Op(op) = &step.work else { return None };
    op.downcast()
}

fn compute_of(step: &Step) -> Dtype {
    compute_type(step.inputs.iter().map(|input| input.spec.dtype))
}

/// `value` with its elements in the order in which the elementwise `step` visits them.
fn in_order(step: &Step, value: &Value) -> Value {
    let [layout] = Layout::merge_axes([&in_order_of(&step.outputs[0].spec.layout, &value.spec.layout)]);
    Value { spec: Spec { layout, ..value.spec }, ..*value }
}

pub(super) fn run(schedule: &mut Schedule) {
    let producers = schedule.producers();
    let clusters = cluster(schedule);
    let mut escapes = vec![false; schedule.buffers.len()];
    schedule.results.iter().chain(&schedule.updates).for_each(|value| escapes[value.buffer] = true);
    for (position, step) in schedule.steps.iter().enumerate() {
        // What is computed only because it can fail has to be stored, or the program would drop it.
        escapes[step.outputs[0].buffer] |= step.effects() >= Effects::CanFail;
        for input in &step.inputs {
            escapes[input.buffer] |=
                producers[input.buffer].is_some_and(|p| clusters.of_step[p] != clusters.of_step[position]);
        }
    }
    let mut fused: Vec<Option<Step>> = schedule.steps.iter().map(|_| None).collect();
    for cluster in clusters.all.iter().filter(|cluster| !cluster.members.is_empty()) {
        let members: Vec<_> = cluster.members.iter().map(|&member| &schedule.steps[member]).collect();
        fused[cluster.position] = map_of(members[0]).map(|_| join(schedule, &members, &escapes));
    }
    let steps = std::mem::take(&mut schedule.steps).into_iter().zip(fused);
    schedule.steps =
        steps.filter_map(|(step, fused)| if map_of(&step).is_some() { fused } else { Some(step) }).collect();
}

fn cluster(schedule: &Schedule) -> Clusters {
    let producers = schedule.producers();
    let mut reads = vec![0; schedule.buffers.len()];
    let read = schedule.steps.iter().flat_map(|step| &step.inputs).chain(&schedule.results).chain(&schedule.updates);
    read.for_each(|value| reads[value.buffer] += 1);
    let mut clusters = Clusters { all: Vec::new(), of_step: Vec::new(), reads };
    for (position, step) in schedule.steps.iter().enumerate() {
        let instructions = map_of(step).map_or(0, |map| map.formula.program().instructions().len());
        clusters.all.push(Cluster { members: vec![position], position, instructions, pinned: false });
        clusters.of_step.push(position);
        // Each cluster that feeds this step, and whether all that it feeds it could stay in registers.
        let mut sources = Vec::<(usize, bool)>::new();
        for (input, producer) in step.inputs.iter().filter_map(|input| Some((input, producers[input.buffer]?))) {
            let source = clusters.of_step[producer];
            let joinable = can_pass(schedule, &schedule.steps[producer], step, input);
            match sources.iter_mut().take(LONGEST_PROGRAM).find(|known| known.0 == source) {
                Some(known) => known.1 &= joinable,
                None => sources.push((source, joinable)),
            }
        }
        let mut own = position;
        // The step can move up to the latest of its sources, or any unpinned source can move down to the step.
        let latest = sources.iter().max_by_key(|source| clusters.all[source.0].position);
        if let Some(&(source, true)) = latest.filter(|latest| clusters.all[latest.0].pinned) {
            own = clusters.merge(schedule, own, source);
        }
        for &(source, joinable) in &sources {
            if joinable && own == position && !clusters.all[source].pinned {
                clusters.merge(schedule, source, own);
            }
            clusters.all[source].pinned = true;
        }
    }
    clusters
}

impl Clusters {
    /// Moves the members of `from` to `into` if they make one kernel, and returns where they are then.
    fn merge(&mut self, schedule: &Schedule, from: usize, into: usize) -> usize {
        let [a, b] = [&self.all[from], &self.all[into]];
        if a.instructions + b.instructions > LONGEST_PROGRAM
            || !schedule.fits_one_kernel([&a.members, &b.members], &self.reads)
        {
            return from;
        }
        let moved = std::mem::take(&mut self.all[from]);
        moved.members.iter().for_each(|&member| self.of_step[member] = into);
        let cluster = &mut self.all[into];
        cluster.instructions += moved.instructions;
        cluster.members.extend(moved.members);
        gannet_base::sort_by_number(&mut cluster.members, |&member| member as u64);
        into
    }
}

/// Whether `producer` could hand `input` to `consumer` in a register, with the value that memory would give.
fn can_pass(schedule: &Schedule, producer: &Step, consumer: &Step, input: &Value) -> bool {
    let compute = compute_of(producer);
    let dtype = input.spec.dtype;
    map_of(producer).is_some()
        && map_of(consumer).is_some()
        && producer.epoch == consumer.epoch
        && compute == compute_of(consumer)
        && (dtype == compute
            || dtype == Dtype::Bool
            || (compute == Dtype::F32 && matches!(dtype, Dtype::F16 | Dtype::BF16)))
        && schedule.is_whole_in_order(&in_order(consumer, input))
}

fn join(schedule: &Schedule, members: &[&Step], escapes: &[bool]) -> Step {
    let builder = Builder::default();
    let len = members[0].outputs[0].spec.layout.numel();
    let flat = Layout::contiguous(&[len]).expect("it is the length of a layout");
    let (mut inputs, mut outputs, mut stored, mut names) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let mut registers = HashMap::<usize, Expr>::new();
    for (step, map) in members.iter().filter_map(|step| Some((step, map_of(step)?))) {
        let mut operand = |input: &Value| {
            if let Some(known) =
                registers.get(&input.buffer).copied().or_else(|| Some(builder.constant(literal(schedule, input)?)))
            {
                return known;
            }
            let input = in_order(step, input);
            let number = inputs.iter().position(|known| *known == input).unwrap_or(inputs.len());
            if number == inputs.len() {
                inputs.push(input);
            }
            builder.input(number)
        };
        let (operands, program): (Vec<_>, _) = (step.inputs.iter().map(&mut operand).collect(), map.formula.program());
        let value =
            builder.inline(program, |i| operands[i], |i| builder.constant(map.parameters[i]))[program.outputs()[0]];
        let output = step.outputs[0];
        let as_loaded = match output.spec.dtype {
            Dtype::F16 => builder.apply(Opcode::RoundToF16, &[value]),
            Dtype::BF16 => builder.apply(Opcode::RoundToBF16, &[value]),
            Dtype::Bool => value.ne(0.0),
            _ => value,
        };
        registers.insert(output.buffer, as_loaded);
        if escapes[output.buffer] {
            outputs.push(Value { spec: Spec { layout: flat, ..output.spec }, ..output });
            stored.push(value);
        }
        names.push(ir::Op::name(map));
    }
    let group =
        Group { program: builder.finish(&stored), compute: compute_of(members[0]), len, names, rotations: Vec::new() };
    Step { work: Work::Fused(group), inputs, outputs, epoch: members[0].epoch }
}

/// The number that a float constant repeats.
fn literal(schedule: &Schedule, value: &Value) -> Option<f64> {
    let Storage::Constant(tensor) = &schedule.buffers[value.buffer].storage else { return None };
    sole_element(tensor).filter(|element| element.dtype().is_float())?.item().ok()
}
