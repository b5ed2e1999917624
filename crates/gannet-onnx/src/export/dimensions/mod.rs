//! Named dimensions.
//!
//! A function sees plain numbers as its shapes, so a trace holds for one set of lengths only. It is therefore traced at
//! many. The drafts must have the same nodes, and each constant that differs must follow a rule that holds in all.

mod constants;
mod formulas;

use std::collections::{BTreeMap, HashSet};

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

struct Prober<'a> {
    inputs: &'a [Input],
    names: Vec<&'a str>,
    /// For each input and axis that is named, the place of its name.
    axes: BTreeMap<(usize, usize), usize>,
    trace: &'a Trace<'a>,
}

/// The draft for all lengths of the named `dimensions`, and the shapes of its outputs.
pub(super) fn trace_for_any_length(
    inputs: &[Input],
    dimensions: &[(usize, usize, String)],
    trace: &Trace,
) -> Result<(Draft, Vec<Vec<Dimension>>)> {
    let (mut prober, mut lengths) = (Prober { inputs, names: Vec::new(), axes: BTreeMap::new(), trace }, Vec::new());
    let named: BTreeMap<_, _> = dimensions.iter().map(|(input, axis, name)| ((*input, *axis), &**name)).collect();
    for (&(input, axis), &name) in &named {
        let absent = || fault!(Shape, "there is no axis {axis} of input {input} to name {name:?}");
        let len = *inputs.get(input).and_then(|input| input.shape.get(axis)).ok_or_else(absent)?;
        require!(!name.is_empty(), Shape, "the name of axis {axis} of input {input} is empty");
        let place = prober.names.iter().position(|&known| known == name).unwrap_or_else(|| {
            prober.names.push(name);
            lengths.push(len);
            lengths.len() - 1
        });
        require!(lengths[place] == len, Shape, "axes named {name:?} have the lengths {} and {len}", lengths[place]);
        prober.axes.insert((input, axis), place);
    }
    let declared = prober.at(lengths)?;
    if named.is_empty() {
        let shapes = prober.output_shapes(std::slice::from_ref(&declared));
        return Ok((declared.draft, shapes));
    }
    let probes = prober.around(&declared)?;
    let covers = |probe: &Probe| probe.lengths.iter().zip(&declared.lengths).all(|(len, least)| len >= least);
    let drafts: Vec<_> = probes.iter().map(|probe| &probe.draft).collect();
    let merged = constants::merge(&drafts, probes.iter().any(covers));
    let merged =
        merged.map_err(|error| within(INTERNAL, format_args!("{:?} cannot stay open", prober.names), &error))?;
    Ok((merged, prober.output_shapes(&probes)))
}

impl Prober<'_> {
    fn at(&self, lengths: Vec<usize>) -> Result<Probe> {
        let mut inputs = self.inputs.to_vec();
        self.axes.iter().for_each(|(&(input, axis), &place)| inputs[input].shape[axis] = lengths[place]);
        Ok(Probe { draft: (self.trace)(&inputs)?, lengths })
    }

    fn describe(&self, probe: &Probe) -> String {
        let each: Vec<_> = self.names.iter().zip(&probe.lengths).map(|(name, len)| format!("{name} = {len}")).collect();
        each.join(", ")
    }

    /// Lengths of one dimension at which the function works. None is that of any axis in the declared trace, where an
    /// op might do nothing by coincidence.
    fn working_lengths(&self, declared: &Probe, place: usize, used: &HashSet<usize>) -> Result<Vec<usize>> {
        let (n, mut tried, mut found, mut cause) = (declared.lengths[place], HashSet::new(), Vec::new(), None);
        let near = |distances: &'static [usize]| {
            distances.iter().flat_map(move |&d| [n.saturating_add(d), n.saturating_sub(d)])
        };
        // The farther ones are for functions that need a multiple of something.
        let times = [2, 6, 8, 12, 16, 20, 1, 3].map(|quarters| n.saturating_mul(quarters) / 4);
        let candidates = near(&[1, 2]).chain([n / 2 + 1, n.saturating_add(n / 2 + 9)]).chain(near(&[3, 4, 5, 6, 7, 8]));
        for len in candidates.chain(near(&[11, 12, 14, 16, 28, 32, 64])).chain(times) {
            if len > 1 && found.len() < LENGTHS && !used.contains(&len) && tried.insert(len) {
                let mut lengths = declared.lengths.clone();
                lengths[place] = len;
                self.at(lengths).map_or_else(|error| _ = cause.get_or_insert((len, error)), |_| found.push(len));
            }
        }
        match cause {
            Some((len, error)) if found.len() < FEWEST_LENGTHS => {
                let (name, fix) = (self.names[place], "axes that must be equal need the same name");
                Err(within(INTERNAL, format_args!("{name:?} cannot stay open ({fix}); at a length of {len}"), &error))
            }
            _ => Ok(found),
        }
    }

    /// Traces with the same nodes, at lengths around the declared ones.
    fn around(&self, declared: &Probe) -> Result<Vec<Probe>> {
        let used = declared.draft.items().iter().flat_map(|item| item.shape.clone()).flatten().collect();
        let places = 0..self.names.len();
        let choices = places.clone().map(|place| self.working_lengths(declared, place, &used));
        let choices = choices.collect::<Result<Vec<_>>>()?;
        let mut probes = Vec::<Probe>::new();
        for lengths in combinations(&choices) {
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
        let longest = places.map(|place| choices[place].iter().fold(declared.lengths[place], |a, &b| a.max(b)));
        for lengths in [longest.collect(), declared.lengths.clone()] {
            probes.extend(self.at(lengths).ok().filter(|probe| have_same_nodes(&probes[0].draft, &probe.draft)));
        }
        Ok(probes)
    }

    fn expect_same(&self, a: &Probe, b: &Probe, is_same: bool) -> Result<()> {
        let fix = "if the first is a special case, declare other lengths, and otherwise leave the dimension unnamed";
        require!(
            is_same,
            Graph,
            "the function runs other ops for {} than for {}; {fix}",
            self.describe(a),
            self.describe(b)
        );
        Ok(())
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
