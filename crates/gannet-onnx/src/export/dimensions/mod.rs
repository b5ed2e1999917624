//! Named dimensions.
//!
//! A function sees plain numbers as its shapes, so a trace holds for one set of lengths only. It is therefore traced at
//! many. The drafts must have the same nodes, and each constant that differs must follow a rule that holds in all.

mod constants;
mod formulas;

use std::collections::{BTreeMap, HashMap, HashSet};

use gannet_core::Result;

use super::Input;
use super::draft::{Body, Draft, Item};
use crate::{Dimension, INTERNAL, within};

/// The lengths tried for each dimension, and the fewest that can tell a straight line from a curve.
const LENGTHS: usize = 8;
const FEWEST_LENGTHS: usize = 3;
/// The traces that are merged, if there are so many combinations of lengths.
const PROBES: usize = 16;

/// Nodes that an op leaves out when they would change nothing, as on an axis of length 1.
const REARRANGING: [&str; 8] = ["Reshape", "Expand", "Slice", "Transpose", "ReduceSum", "Concat", "Pad", "Cast"];

type Trace<'a> = dyn Fn(&[Input]) -> Result<Draft> + 'a;

/// A trace, and the length of each named dimension in it.
struct Probe {
    lengths: Vec<usize>,
    draft: Draft,
}

/// The name of each named axis, by its input and its place there.
type Names<'a> = BTreeMap<(usize, usize), &'a str>;

struct Prober<'a> {
    inputs: &'a [Input],
    axes: Names<'a>,
    /// Each name once, and its length in `inputs`.
    names: Vec<&'a str>,
    declared: Vec<usize>,
    trace: &'a Trace<'a>,
}

/// A draft for all lengths of its named dimensions, with the shapes of its inputs and outputs.
pub(super) struct Traced {
    pub(super) draft: Draft,
    pub(super) inputs: Vec<Vec<Dimension>>,
    pub(super) outputs: Vec<Vec<Dimension>>,
}

pub(super) fn trace_for_any_length(
    inputs: &[Input],
    dimensions: &[(usize, usize, String)],
    trace: &Trace,
) -> Result<Traced> {
    let axes = dimensions.iter().map(|(input, axis, name)| ((*input, *axis), &**name)).collect();
    let mut prober = Prober::new(inputs, axes, trace)?;
    let mut declared = prober.at(prober.declared.clone())?;
    if prober.names.is_empty() {
        let outputs = prober.output_shapes(std::slice::from_ref(&declared));
        return Ok(Traced { draft: declared.draft, inputs: prober.input_shapes(), outputs });
    }
    let used = declared.draft.items().iter().flat_map(|item| item.shape.clone()).flatten().collect();
    let mut choices = Vec::new();
    while choices.len() < prober.names.len() {
        match prober.working_lengths(choices.len(), &used) {
            Ok(lengths) => choices.push(lengths),
            Err(error) => (prober, choices) = (prober.tied(choices.len(), &used).ok_or(error)?, Vec::new()),
        }
    }
    declared.lengths.clone_from(&prober.declared);
    let probes = prober.around(&declared, &choices)?;
    let covers = |probe: &Probe| probe.lengths.iter().zip(&declared.lengths).all(|(len, least)| len >= least);
    let drafts: Vec<_> = probes.iter().map(|probe| &probe.draft).collect();
    let draft = constants::merge(&drafts, probes.iter().any(covers))
        .map_err(|error| within(INTERNAL, format_args!("{:?} cannot stay open", prober.names), &error))?;
    Ok(Traced { draft, inputs: prober.input_shapes(), outputs: prober.output_shapes(&probes) })
}

impl<'a> Prober<'a> {
    fn new(inputs: &'a [Input], axes: Names<'a>, trace: &'a Trace<'a>) -> Result<Self> {
        let (mut names, mut declared) = (Vec::new(), Vec::new());
        for (&(input, axis), &name) in &axes {
            let absent = || fault!(Shape, "there is no axis {axis} of input {input} to name {name:?}");
            let len = *inputs.get(input).and_then(|input| input.shape.get(axis)).ok_or_else(absent)?;
            require!(!name.is_empty(), Shape, "the name of axis {axis} of input {input} is empty");
            if let Some(earlier) = names.iter().position(|&known| known == name).map(|place| declared[place]) {
                require!(earlier == len, Shape, "axes named {name:?} have the lengths {earlier} and {len}");
            } else {
                names.push(name);
                declared.push(len);
            }
        }
        Ok(Self { inputs, axes, names, declared, trace })
    }

    /// The same with the name at `place`, which cannot change alone, also given to the axes that it changes with.
    /// PyTorch names the batch axis of each input differently.
    fn tied(&self, place: usize, used: &HashSet<usize>) -> Option<Self> {
        let name = self.names[place];
        let axis_of = |name: &str| self.axes.iter().find(|entry| *entry.1 == name).map(|entry| entry.0.1);
        let as_long =
            (0..self.names.len()).filter(|&other| other != place && self.declared[other] == self.declared[place]);
        let partners: Vec<_> = as_long.map(|other| self.names[other]).collect();
        let aligned: Vec<_> = partners.iter().copied().filter(|&other| axis_of(other) == axis_of(name)).collect();
        partners.chunks(1).chain([&aligned[..]]).filter(|group| !group.is_empty()).find_map(|group| {
            let renamed = self.axes.iter().map(|(&at, old)| (at, if group.contains(old) { name } else { *old }));
            let tied = Self::new(self.inputs, renamed.collect(), self.trace).ok()?;
            let place = tied.names.iter().position(|&other| other == name)?;
            tied.working_lengths(place, used).is_ok().then_some(tied)
        })
    }

    fn at(&self, lengths: Vec<usize>) -> Result<Probe> {
        let mut inputs = self.inputs.to_vec();
        let length_of: HashMap<_, _> = self.names.iter().zip(&lengths).collect();
        self.axes.iter().for_each(|(&(input, axis), name)| inputs[input].shape[axis] = *length_of[name]);
        Ok(Probe { draft: (self.trace)(&inputs)?, lengths })
    }

    fn describe(&self, probe: &Probe) -> String {
        let each: Vec<_> = self.names.iter().zip(&probe.lengths).map(|(name, len)| format!("{name} = {len}")).collect();
        each.join(", ")
    }

    /// Lengths of one dimension at which the function works. None is that of any axis in the declared trace, where an
    /// op might do nothing by coincidence.
    fn working_lengths(&self, place: usize, used: &HashSet<usize>) -> Result<Vec<usize>> {
        let (n, mut tried, mut found, mut cause) = (self.declared[place], HashSet::new(), Vec::new(), None);
        let near = |distances: &'static [usize]| {
            distances.iter().flat_map(move |&d| [n.saturating_add(d), n.saturating_sub(d)])
        };
        // The farther ones are for functions that need a multiple of something.
        let times = [2, 6, 8, 12, 16, 20, 1, 3].map(|quarters| n.saturating_mul(quarters) / 4);
        let candidates = near(&[1, 2]).chain([n / 2 + 1, n.saturating_add(n / 2 + 9)]).chain(near(&[3, 4, 5, 6, 7, 8]));
        for len in candidates.chain(near(&[11, 12, 14, 16, 28, 32, 64])).chain(times) {
            if len > 1 && found.len() < LENGTHS && !used.contains(&len) && tried.insert(len) {
                let mut lengths = self.declared.clone();
                lengths[place] = len;
                self.at(lengths).map_or_else(|error| _ = cause.get_or_insert((len, error)), |_| found.push(len));
            }
        }
        match cause {
            Some((len, error)) if found.len() < FEWEST_LENGTHS => {
                let name = self.names[place];
                Err(within(INTERNAL, format_args!("{name:?} cannot stay open; at a length of {len}"), &error))
            }
            _ => Ok(found),
        }
    }

    /// Traces with the same nodes, at lengths around the declared ones.
    fn around(&self, declared: &Probe, choices: &[Vec<usize>]) -> Result<Vec<Probe>> {
        let mut probes = Vec::<Probe>::new();
        for lengths in combinations(choices) {
            if probes.len() < PROBES + self.names.len()
                && let Ok(mut probe) = self.at(lengths)
            {
                self.expect_same(declared, &probe, skeleton(&declared.draft) == skeleton(&probe.draft))?;
                probes.first().inspect(|first| constants::share(&first.draft, &mut probe.draft));
                probes.push(probe);
            }
        }
        // An inner axis may have shrunk to 1, which is a coincidence too.
        let fewest = probes.iter().map(|probe| unit_axes(&probe.draft)).min();
        probes.retain(|probe| Some(unit_axes(&probe.draft)) == fewest);
        for probe in &probes {
            self.expect_same(&probes[0], probe, have_same_nodes(&probes[0].draft, &probe.draft))?;
        }
        for (place, name) in self.names.iter().enumerate() {
            let distinct: HashSet<_> = probes.iter().map(|probe| probe.lengths[place]).collect();
            require!(distinct.len() >= FEWEST_LENGTHS, Shape, "the function works at too few lengths of {name:?}");
        }
        // The longest gives the tables of constants, and the declared one is the likeliest to be used.
        let longest =
            choices.iter().zip(&self.declared).map(|(lengths, &len)| lengths.iter().fold(len, |a, &b| a.max(b)));
        for lengths in [longest.collect(), declared.lengths.clone()] {
            probes.extend(self.at(lengths).ok().filter(|probe| have_same_nodes(&probes[0].draft, &probe.draft)));
        }
        Ok(probes)
    }

    fn expect_same(&self, a: &Probe, b: &Probe, is_same: bool) -> Result<()> {
        let fix = "if the first is a special case, declare other lengths, and otherwise fix the dimension";
        require!(
            is_same,
            Graph,
            "the function runs other ops for {} than for {}; {fix}",
            self.describe(a),
            self.describe(b)
        );
        Ok(())
    }

    fn input_shapes(&self) -> Vec<Vec<Dimension>> {
        let dimension = |input: usize, axis: usize| match self.axes.get(&(input, axis)) {
            Some(&name) => Dimension::Named(name.into()),
            None => Dimension::Fixed(self.inputs[input].shape[axis]),
        };
        let shape = |input: usize| (0..self.inputs[input].shape.len()).map(|axis| dimension(input, axis)).collect();
        (0..self.inputs.len()).map(shape).collect()
    }

    fn output_shapes(&self, probes: &[Probe]) -> Vec<Vec<Dimension>> {
        let of_output = |output: usize| {
            let shape = |probe: &Probe| probe.draft.items()[probe.draft.outputs[output].id].shape.clone();
            let shapes: Vec<_> = probes.iter().map(|probe| shape(probe).unwrap_or_default()).collect();
            let dimension = |axis: usize| {
                let is = |len: &dyn Fn(&Probe) -> usize| {
                    shapes.iter().zip(probes).all(|(s, p)| s.get(axis) == Some(&len(p)))
                };
                match (0..self.names.len()).find(|&place| is(&|probe| probe.lengths[place])) {
                    Some(place) => Dimension::Named(self.names[place].into()),
                    None if is(&|_| shapes[0][axis]) => Dimension::Fixed(shapes[0][axis]),
                    None => Dimension::Free,
                }
            };
            (0..shapes[0].len()).map(dimension).collect()
        };
        (0..probes[0].draft.outputs.len()).map(of_output).collect()
    }
}

/// Picks of one length from each of `choices`, in a fixed but scattered order, and where possible no two alike.
fn combinations(choices: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let (mut state, mut seen) = (0u64, HashSet::new());
    let mut pick = |_| {
        let mut lengths = Vec::new();
        for choice in choices {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            let mut rotated =
                choice.iter().cycle().skip((state >> 40) as usize % choice.len().max(1)).take(choice.len());
            lengths.push(*rotated.clone().find(|len| !lengths.contains(*len)).or(rotated.next())?);
        }
        Some(lengths)
    };
    (0..4 * PROBES).filter_map(&mut pick).filter(|lengths| seen.insert(lengths.clone())).collect()
}

fn computes(item: &Item) -> Option<&'static str> {
    if let Body::Node(node) = &item.body { Some(node.op).filter(|op| !REARRANGING.contains(op)) } else { None }
}

fn skeleton(draft: &Draft) -> Vec<&'static str> {
    draft.items().iter().filter_map(computes).collect()
}

fn unit_axes(draft: &Draft) -> usize {
    draft.items().iter().flat_map(|item| &item.shape).flatten().filter(|&&len| len <= 1).count()
}

/// Whether two drafts differ in nothing but the values of constants.
fn have_same_nodes(a: &Draft, b: &Draft) -> bool {
    let is_alike = |(a, b): (&Item, &Item)| match (&a.body, &b.body) {
        _ if a.dtype != b.dtype || a.shape.as_ref().map(Vec::len) != b.shape.as_ref().map(Vec::len) => false,
        (Body::Node(a), Body::Node(b)) => a == b,
        (Body::Ints(a), Body::Ints(b)) => a.len() == b.len(),
        (Body::Weight { tensor: a, .. }, Body::Weight { tensor: b, .. }) => constants::is_same(a, b),
        (a, b) => std::mem::discriminant(a) == std::mem::discriminant(b),
    };
    a.outputs == b.outputs && a.items().len() == b.items().len() && a.items().iter().zip(b.items().iter()).all(is_alike)
}
