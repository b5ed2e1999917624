//! Numbers that differ between traces, as formulas in the lengths of earlier values' axes.

use std::collections::HashMap;

use gannet_core::Dtype;

use crate::export::draft::{Draft, Value, int};

/// Products are looked for among this many axes: those of the inputs, and the latest others.
const MOST_AXES: usize = 24;
const LARGEST_DIVISOR: i128 = 64;

/// An axis whose length differs between the traces.
struct Axis {
    lengths: Vec<f64>,
    of: Value,
    axis: usize,
    is_of_input: bool,
}

/// What a formula is a function of: some axes' lengths, by their places, combined by an operator.
type Term = (&'static str, Vec<usize>);

/// It writes into a draft what a number is in each trace, as a vector of one element.
pub(super) struct Formulas<'a> {
    draft: &'a Draft,
    axes: Vec<Axis>,
    known: HashMap<Vec<u64>, Value>,
}

pub(super) fn is_constant<T: PartialEq>(values: &[T]) -> bool {
    values.iter().all(|value| *value == values[0])
}

impl<'a> Formulas<'a> {
    pub(super) fn new(draft: &'a Draft) -> Self {
        Self { draft, axes: Vec::new(), known: HashMap::new() }
    }

    /// Makes the axes of a value, which has these `shapes` in the traces, available to formulas.
    pub(super) fn note(&mut self, of: Value, shapes: &[&[usize]], is_of_input: bool) {
        for axis in 0..shapes[0].len() {
            let lengths: Vec<_> = shapes.iter().map(|shape| shape[axis] as f64).collect();
            let earlier = self.axes.iter().position(|known| known.lengths == lengths);
            if is_constant(&lengths) || earlier.is_some_and(|place| self.axes[place].is_of_input) {
                continue;
            }
            // Two axes may be equal in these traces only, and the nearer is the likelier to be meant.
            let oldest = self.axes.iter().position(|known| !known.is_of_input).filter(|_| self.axes.len() >= MOST_AXES);
            if let Some(place) = earlier.or(oldest) {
                self.known.remove(&bits(&self.axes.remove(place).lengths));
            }
            self.axes.push(Axis { lengths, of, axis, is_of_input });
        }
    }

    /// An `I64` or `F64` vector of one element that has these `values`, each known to a share `tolerance` of itself.
    pub(super) fn of(&mut self, values: &[f64], tolerance: f64) -> Option<Value> {
        if let Some(&known) = self.known.get(&bits(values)) {
            return Some(known);
        }
        let is_whole = values.iter().all(|value| value.fract() == 0.0 && value.abs() < 2f64.powi(53));
        let value = match is_constant(values) {
            true if is_whole => self.draft.ints(&[values[0] as i64]),
            true => self.draft.reshape(self.draft.number(values[0], Dtype::F64), &[1]),
            false if is_whole => self.search(|term, m| self.whole(term, m, values))?,
            false => self.search(|term, m| self.real(term, m, values, tolerance))?,
        };
        self.known.insert(bits(values), value);
        Some(value)
    }

    /// [`Self::of`] for lengths and positions.
    pub(super) fn whole_number(&mut self, values: impl Iterator<Item = i64>) -> Option<Value> {
        let values: Vec<_> = values.collect();
        match is_constant(&values) {
            true => Some(self.draft.ints(&values[..1])),
            false => self
                .of(&values.iter().map(|&value| value as f64).collect::<Vec<_>>(), 0.0)
                .filter(|v| !v.dtype.is_float()),
        }
    }

    /// The first formula that `fit` finds in a term, given its value in each trace. Simpler terms come first.
    fn search(&self, fit: impl Fn(&Term, &[f64]) -> Option<Value>) -> Option<Value> {
        let count = self.axes.len();
        let longer = |factors: &Vec<Vec<usize>>| {
            let extend = |some: &Vec<usize>| {
                let from = some.last().copied().unwrap_or(0);
                (from..count).map(|next| [&some[..], &[next]].concat()).collect::<Vec<_>>()
            };
            Some(factors.iter().flat_map(extend).collect::<Vec<_>>())
        };
        let products = std::iter::successors(Some(vec![Vec::new()]), longer).skip(1).take(4);
        let mut terms = products.flatten().flat_map(|axes| {
            let is_pair = matches!(axes[..], [a, b] if a != b);
            ["Mul", "Add", "Sub"][..if is_pair { 3 } else { 1 }].iter().map(move |&op| (op, axes.clone()))
        });
        terms.find_map(|term| {
            let combine = |a: f64, b: f64| match term.0 {
                "Add" => a + b,
                "Sub" => a - b,
                _ => a * b,
            };
            let at = |trace: usize| term.1.iter().map(|&place| self.axes[place].lengths[trace]).reduce(combine);
            fit(&term, &(0..self.axes[0].lengths.len()).map(at).collect::<Option<Vec<_>>>()?)
        })
    }

    fn write(&self, (op, places): &Term) -> Option<Value> {
        let length = |&place: &usize| {
            let Axis { of, axis, .. } = self.axes[place];
            self.draft.typed("Shape", &[of], &[int("start", axis as i64), int("end", axis as i64 + 1)], Dtype::I64)
        };
        places.iter().map(length).reduce(|a, b| self.draft.node(op, &[a, b]))
    }

    /// `(a·m + b) / c`, where the division is exact, or rounds down with `a` of 1.
    fn whole(&self, term: &Term, m: &[f64], values: &[f64]) -> Option<Value> {
        let points: Vec<_> = m.iter().zip(values).map(|(&m, &v)| (i128::from(m as i64), v as i128)).collect();
        let (&(m0, v0), &(m1, v1)) = (points.iter().min()?, points.iter().max()?);
        let exact = |c: i128| {
            let a = ((v1 - v0) * c).checked_div(m1 - m0)?;
            points.iter().all(|&(m, v)| a * (m - m0) == (v - v0) * c).then_some([a, v0 * c - a * m0, c])
        };
        // The traces must leave only one choice of `b`.
        let rounded = |c: i128| {
            let least = points.iter().map(|&(m, v)| v * c - m);
            let b = least.clone().max()?;
            (v0 >= 0 && b == least.min()? + c - 1).then_some([1, b, c])
        };
        let divisors = 1..=if term.1.len() == 1 { LARGEST_DIVISOR } else { 1 };
        let [a, b, c] = divisors.clone().find_map(exact).or_else(|| divisors.skip(1).find_map(rounded))?;
        let mut steps = [("Mul", a, 1), ("Add", b, 0), ("Div", c, 1)].into_iter().filter(|step| step.1 != step.2);
        steps.try_fold(self.write(term)?, |x, (op, operand, _)| {
            Some(self.draft.node(op, &[x, self.draft.ints(&[operand.try_into().ok()?])]))
        })
    }

    /// `±(a·m + b)` to the power 1, -1, 1/2 or -1/2.
    fn real(&self, term: &Term, m: &[f64], values: &[f64], tolerance: f64) -> Option<Value> {
        let by_term = |&i: &usize, &j: &usize| m[i].total_cmp(&m[j]);
        let (first, last, sign) = ((0..m.len()).min_by(by_term)?, (0..m.len()).max_by(by_term)?, values[0].signum());
        let fit = |power: f64| {
            let [low, high] = [first, last].map(|trace| (sign * values[trace]).powf(1.0 / power));
            let slope = (high - low) / (m[last] - m[first]);
            let holds = |&(a, b): &(f64, f64)| {
                m.iter().zip(values).all(|(m, v)| (sign * (a * m + b).powf(power) - v).abs() <= tolerance * v.abs())
            };
            [(high / m[last], 0.0), (slope, low - slope * m[first])].into_iter().find(holds).map(|(a, b)| (a, b, power))
        };
        let (a, b, power) = [1.0, -1.0, 0.5, -0.5].into_iter().find_map(fit)?;
        let steps = [("Mul", a, 1.0), ("Add", b, 0.0), ("Pow", power, 1.0), ("Mul", sign, 1.0)];
        let apply = |x, (op, operand, _)| self.draft.node(op, &[x, self.draft.number(operand, Dtype::F64)]);
        Some(
            steps
                .into_iter()
                .filter(|step| step.1 != step.2)
                .fold(self.draft.cast(self.write(term)?, Dtype::F64), apply),
        )
    }
}

fn bits(values: &[f64]) -> Vec<u64> {
    values.iter().map(|value| value.to_bits()).collect()
}
