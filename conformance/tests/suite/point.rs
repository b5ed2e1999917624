//! An op with concrete arguments, and the loop over all of them.

use conformance::array::{Array, Layout, Number};
use conformance::compare::{self, Tolerance, precision};
use conformance::evaluate::{Trial, at, caught};
use conformance::sample::{Random, Sample};
use conformance::{Call, Record, ops};
use gannet::{Dtype, Result, Tensor};

/// The outcome of a test on one point.
pub type Check = Result<(), Box<dyn std::error::Error>>;

pub const LAYOUTS: [Layout; 6] =
    [Layout::Packed, Layout::Permuted, Layout::Strided, Layout::Inset, Layout::ChannelsLast, Layout::Reversed];

/// The records that `OP` selects.
pub fn records() -> impl Iterator<Item = &'static Record> {
    let filter = std::env::var("OP").unwrap_or_default();
    ops::all().iter().filter(move |record| record.name.contains(&filter))
}

/// Fails with all of `failures`, if there are any.
#[track_caller]
pub fn report(failures: &[String]) {
    assert!(failures.is_empty(), "{} failures:\n{}", failures.len(), failures.join("\n"));
}

#[track_caller]
fn for_samples(samples: fn(&Record) -> &[Sample], test: impl Fn(&Point) -> Check) {
    let first_failure = |record: &'static Record| {
        samples(record).iter().find_map(|sample| {
            let outcome = caught(|| test(&Point::new(record, sample, Dtype::F64)).map_err(|cause| cause.to_string()));
            at(format_args!("{} on {}", record.name, sample.text), outcome.flatten()).err()
        })
    };
    report(&records().filter_map(first_failure).collect::<Vec<_>>());
}

/// Runs `test` on every small sample, drawn in f64.
#[track_caller]
pub fn for_small(test: impl Fn(&Point) -> Check) {
    for_samples(|record| &record.small, test);
}

/// Runs `test` on every large sample, drawn in f64.
#[track_caller]
pub fn for_large(test: impl Fn(&Point) -> Check) {
    for_samples(|record| &record.large, test);
}

pub fn has_nan(arrays: &[Array]) -> bool {
    arrays.iter().flat_map(|array| &array.values).any(|value| value.float().is_nan())
}

/// Seeded weights from -1 to 1 that every float dtype holds exactly.
pub fn weights(shape: &[usize], dtype: Dtype, seed: u64) -> Array {
    let mut random = Random(seed);
    let weight = |_| Number::Float((random.bits() >> 57) as f64 / 64.0 - 127.0 / 128.0);
    Array { dtype, shape: shape.to_vec(), values: (0..shape.iter().product()).map(weight).collect() }
}

/// The outputs of an op, and the gradients of the first under fixed weights.
pub struct Outcome {
    pub outputs: Vec<Array>,
    pub gradients: Vec<Array>,
}

#[derive(Clone)]
pub struct Point {
    pub record: &'static Record,
    pub sample: Sample,
    /// The dtype under test.
    pub dtype: Dtype,
    pub args: Vec<Option<Array>>,
    /// The float arguments that are not differentiated.
    pub held: Vec<usize>,
    pub compiled: bool,
}

impl Point {
    pub fn new(record: &'static Record, sample: &Sample, dtype: Dtype) -> Self {
        let args = sample.draw(dtype, record.domain, &mut Random::of(record.name));
        Self { record, sample: sample.clone(), dtype, args, held: record.constant_args.clone(), compiled: false }
    }

    /// The places of the arguments that have the dtype under test.
    pub fn generic(&self) -> Vec<usize> {
        (0..self.args.len()).filter(|&index| self.sample.args[index].iter().any(|arg| arg.dtype.is_none())).collect()
    }

    /// The places of the arguments that get gradients.
    pub fn varied(&self) -> Vec<usize> {
        let gets_gradient = |index: &usize| self.dtype.is_float() && !self.held.contains(index);
        self.generic().into_iter().filter(gets_gradient).collect()
    }

    /// The point with only those arguments varied that have second derivatives.
    pub fn smooth(&self) -> Self {
        Self { held: [&self.held[..], &self.record.first_order_args].concat(), ..self.clone() }
    }

    pub fn arg(&self, index: usize) -> &Array {
        self.args[index].as_ref().expect("the argument is there")
    }

    /// The point with one argument changed.
    pub fn with_arg(&self, index: usize, change: impl FnOnce(&mut Array)) -> Self {
        let mut changed = self.clone();
        change(changed.args[index].as_mut().expect("the argument is there"));
        changed
    }

    /// The same values, rounded, with another dtype under test.
    pub fn stored(&self, dtype: Dtype) -> Self {
        let mut stored = Self { dtype, ..self.clone() };
        self.generic().into_iter().for_each(|index| stored.args[index] = Some(self.arg(index).stored(dtype)));
        stored
    }

    /// Nearby values that every float dtype holds exactly, so that one f64 result serves them all. Many are tied.
    pub fn coarse(&self) -> Self {
        self.stored(Dtype::BF16).stored(Dtype::F16).stored(Dtype::F64)
    }

    pub fn tensors(&self, mut layout: impl FnMut() -> Layout) -> Result<Vec<Option<Tensor>>> {
        self.args.iter().map(|arg| arg.as_ref().map(|arg| arg.tensor(layout())).transpose()).collect()
    }

    pub fn packed(&self) -> Result<Vec<Option<Tensor>>> {
        self.tensors(|| Layout::Packed)
    }

    pub fn trial<'a>(&'a self, args: &'a [Option<Tensor>]) -> Trial<'a> {
        Trial { record: self.record, args, attrs: &self.sample.attrs, compiled: self.compiled }
    }

    pub fn outputs(&self) -> Result<Vec<Array>> {
        self.trial(&self.packed()?).values()
    }

    /// The outputs by the record's reference, if it has one.
    pub fn reference(&self) -> Option<Result<Vec<Array>>> {
        let reference = self.record.reference.as_ref()?;
        let outputs = self.packed().and_then(|args| reference(&Call { args: &args, attrs: &self.sample.attrs }));
        Some(outputs.and_then(|outputs| outputs.iter().map(Array::of).collect()))
    }

    /// The weights of the first output, if it has a derivative.
    pub fn cotangent(&self, outputs: &[Array]) -> Option<Array> {
        let first = outputs.first().filter(|first| first.dtype.is_float() && !self.varied().is_empty())?;
        Some(weights(&first.shape, first.dtype, 0))
    }

    /// The outcome for `args`, which hold this point's values, with a cotangent in `layout`.
    pub fn outcome_of(&self, args: &[Option<Tensor>], layout: Layout) -> Result<Outcome> {
        let outputs = self.trial(args).values()?;
        let gradients = match self.cotangent(&outputs) {
            Some(cotangent) => self.trial(args).gradients(&self.varied(), &cotangent.tensor(layout)?)?.1,
            None => Vec::new(),
        };
        Ok(Outcome { outputs, gradients })
    }

    pub fn outcome(&self, layout: Layout) -> Result<Outcome> {
        self.outcome_of(&self.tensors(|| layout)?, layout)
    }

    /// The tolerance of the outputs.
    pub fn tolerance(&self, outputs: &[Array]) -> Tolerance {
        // An op on integers may still give f32.
        let share = outputs.iter().map(|output| precision(output.dtype)).fold(precision(self.dtype), f64::max);
        let is_exact = (self.record.is_exact)(&Call { args: &[], attrs: &self.sample.attrs });
        if is_exact { Tolerance::Exact } else { Tolerance::Scaled(share) }
    }

    /// Checks `found` against `oracle`, where f64 stands for the dtype under test.
    pub fn agree(&self, stage: &str, found: &[Array], oracle: &[Array], tolerance: Tolerance) -> Result<(), String> {
        if found.len() != oracle.len() {
            return Err(format!("there are {} {stage}s, not {}", found.len(), oracle.len()));
        }
        found.iter().zip(oracle).enumerate().try_for_each(|(index, (found, oracle))| {
            let is_asked_for = stage == "output" && self.sample.attrs.contains_key("dtype");
            let is_total = matches!(self.record.name, "sum" | "prod" | "cumsum" | "cumprod");
            let dtype = match self.dtype {
                _ if oracle.dtype != Dtype::F64 || is_asked_for => oracle.dtype,
                Dtype::I8 | Dtype::U8 | Dtype::Bool if is_total => Dtype::I64,
                own => own,
            };
            // Beyond 2^53 a float says nothing of an integer's low bits.
            let is_known = |value: &Number| dtype.is_float() || value.float().abs() < 9e15;
            let expected = oracle.values.iter().enumerate().filter(|(_, value)| is_known(value));
            let expected = expected.map(|(position, value)| (position, value.stored(dtype)));
            let outcome = compare::same_kind(found, dtype, &oracle.shape);
            at(format_args!("{stage} {index}"), outcome.and_then(|()| compare::values(found, expected, tolerance)))
        })
    }

    /// Checks outputs and gradients against those of the same values in f64.
    pub fn matches(&self, found: Result<Outcome>, oracle: &Outcome) -> Result<(), String> {
        let found = found.map_err(|error| error.to_string())?;
        self.agree("output", &found.outputs, &oracle.outputs, self.tolerance(&found.outputs))?;
        self.agree("gradient", &found.gradients, &oracle.gradients, Tolerance::Scaled(precision(self.dtype)))
    }

    /// Checks the outputs against the reference's, whose dtypes do not count.
    pub fn matches_reference(&self, outputs: &[Array], reference: &[Array]) -> Result<(), String> {
        let dtype = |index: usize| outputs.get(index).map_or(Dtype::F64, |output| output.dtype);
        let reference: Vec<_> = reference.iter().enumerate().map(|(index, array)| array.stored(dtype(index))).collect();
        self.agree("output", outputs, &reference, self.tolerance(outputs))
    }
}
