//! Replaying reference cases: one JSON object per line, with an op, its arguments and what must come out.

use std::io::{self, BufRead, Write};

use gannet::{Device, Dtype, ErrorKind, Tensor};
use serde_json::Value;

use crate::array::{Array, Layout};
use crate::case::{Case, Listed, PerArgument};
use crate::compare::{self, Tolerance, is_subnormal, precision};
use crate::evaluate::{Trial, at, caught};
use crate::{Call, ops};

/// Runs cases on the default device and keeps count.
#[derive(Debug, Default)]
pub struct Runner {
    /// Whether values and derivatives are computed inside `compile`.
    pub compiled: bool,
    /// Leaves out the cases whose id does not contain this.
    pub only: String,
    /// How many lines were read, but for the cases that `only` left out.
    pub read: usize,
    /// How many of them passed.
    pub passed: usize,
    /// How many cases were not run in f64, as the device lacks it.
    pub without_f64: usize,
}

fn has_f64() -> bool {
    !Tensor::scalar(1f64).and_then(|one| one.neg()).is_err_and(|error| error.kind() == ErrorKind::Unsupported)
}

impl Runner {
    /// Runs each line of `cases`, which come from `source`, and writes a line to `report` for each that fails.
    pub fn run(&mut self, source: &str, cases: impl BufRead, report: &mut impl Write) -> io::Result<()> {
        for (index, line) in cases.split(b'\n').enumerate() {
            let line = line?;
            let json = serde_json::from_slice::<Value>(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line));
            let id = json.as_ref().ok().and_then(|json| json["id"].as_str());
            if id.is_some_and(|id| !id.contains(&self.only)) {
                continue;
            }
            let id = id.map_or_else(|| format!("{source}:{}", index + 1), String::from);
            let case = at("malformed", json.map_err(|cause| cause.to_string()).and_then(|json| Case::parse(&json)));
            self.read += 1;
            match case.and_then(|case| self.check(&case)) {
                Ok(()) => self.passed += 1,
                Err(cause) => writeln!(report, "{id}: {cause}")?,
            }
        }
        Ok(())
    }

    fn check(&mut self, case: &Case) -> Result<(), String> {
        for &float in &case.floats {
            let tensors = || case.args.iter().flatten().chain(case.out.iter().flatten());
            if tensors().any(|listed| listed.dtype(float) == Dtype::F64) && !has_f64() {
                self.without_f64 += 1;
                continue;
            }
            for layout in [Layout::Packed, Layout::Permuted, Layout::Strided] {
                let attempt = Attempt { runner: self, case, float, layout };
                at(format_args!("{float}, {layout:?}"), caught(|| attempt.check()).flatten())?;
            }
        }
        Ok(())
    }
}

/// A case in one dtype and layout.
struct Attempt<'a> {
    runner: &'a Runner,
    case: &'a Case,
    float: Dtype,
    layout: Layout,
}

impl Attempt<'_> {
    fn tensor(&self, listed: &Listed) -> Result<Tensor, String> {
        at("making an input", listed.array(self.float).tensor(self.layout))
    }

    fn check(&self) -> Result<(), String> {
        let Case { op, attrs, args, out, .. } = self.case;
        let record = ops::find(op).ok_or_else(|| format!("there is no op {op:?}"))?;
        let args = args.iter().map(|arg| arg.as_ref().map(|arg| self.tensor(arg)).transpose());
        let args = &args.collect::<Result<Vec<_>, _>>()?;
        let trial = Trial { record, args, attrs, compiled: self.runner.compiled };
        match (trial.values(), out) {
            (Err(error), None) if error.kind() != ErrorKind::Unsupported => Ok(()),
            (Err(error), _) => Err(format!("{error:?}")),
            (Ok(_), None) => Err("an error was expected".into()),
            (Ok(found), Some(out)) => {
                self.check_outputs("output", &trial, &found, out)?;
                self.check_derivatives(&trial, out)
            }
        }
    }

    fn check_outputs(&self, stage: &str, trial: &Trial, found: &[Array], out: &[Listed]) -> Result<(), String> {
        if found.len() != out.len() {
            return Err(format!("there are {} outputs, not {}", found.len(), out.len()));
        }
        let on_gpu = gannet::default_device() != Device::Cpu;
        let slack = if on_gpu { 4.0 } else { 1.0 };
        let tolerance = match self.case.accuracy {
            Some((ulps, abs)) => Tolerance::Ulps { ulps: ulps * slack, abs: abs * slack },
            None if (trial.record.is_exact)(&Call { args: trial.args, attrs: trial.attrs }) => Tolerance::Exact,
            None => Tolerance::Scaled(precision(self.float)),
        };
        for (index, (found, expected)) in found.iter().zip(out).enumerate() {
            let mut flushed = Vec::new();
            if on_gpu && self.case.accuracy.is_some() {
                let points = self.case.args.iter().flatten().chain([expected]).flat_map(Listed::elements);
                flushed.extend(points.filter(|(_, x)| is_subnormal(x.float(), self.float)).map(|point| point.0));
            }
            at(format_args!("{stage} {index}"), self.compare(found, expected, tolerance, &flushed))?;
        }
        Ok(())
    }

    fn compare(&self, found: &Array, expected: &Listed, tolerance: Tolerance, skip: &[usize]) -> Result<(), String> {
        compare::same_kind(found, expected.dtype(self.float), &expected.shape)?;
        compare::values(found, expected.elements().filter(|element| !skip.contains(&element.0)), tolerance)
    }

    fn check_each(&self, stage: &str, found: &[Array], expected: &PerArgument) -> Result<(), String> {
        let tolerance = Tolerance::Scaled(precision(self.float));
        let expected = expected.iter().enumerate().filter_map(|(index, listed)| Some((index, listed.as_ref()?)));
        found.iter().zip(expected).try_for_each(|(found, (index, expected))| {
            at(format_args!("{stage} {index}"), self.compare(found, expected, tolerance, &[]))
        })
    }

    fn check_derivatives(&self, trial: &Trial, out: &[Listed]) -> Result<(), String> {
        let Some((listed_cotangent, grads)) = &self.case.first else { return Ok(()) };
        let varied: Vec<usize> = (0..grads.len()).filter(|&index| grads[index].is_some()).collect();
        let cotangent = self.tensor(listed_cotangent)?;
        let (outputs, gradients) = at("gradients", trial.gradients(&varied, &cotangent))?;
        self.check_outputs("tracked output", trial, &outputs, out)?;
        self.check_each("gradient", &gradients, grads)?;

        let Some((listed_tangents, hvp)) = &self.case.second else { return Ok(()) };
        if !matches!(self.float, Dtype::F64 | Dtype::F32) {
            return Ok(());
        }
        let tangents = listed_tangents.iter().flatten().map(|t| self.tensor(t)).collect::<Result<Vec<_>, _>>()?;
        let (gradients, products) = at("hvp", trial.hessian_products(&varied, &cotangent, &tangents))?;
        self.check_each("tracked gradient", &gradients, grads)?;
        self.check_each("hvp", &products, hvp)?;

        let forward = at("jvp", trial.forward_derivative(&varied, &tangents))?;
        at("jvp", compare::same_kind(&forward, outputs[0].dtype, &outputs[0].shape))?;
        let products = |a: Vec<f64>, b: &Listed| a.into_iter().zip(b.array(self.float).floats()).map(|(a, b)| a * b);
        let mut terms = Vec::new();
        let pairs = grads.iter().flatten().zip(listed_tangents.iter().flatten());
        for (found, (expected, tangent)) in gradients.iter().zip(pairs) {
            // Where a case lists only some elements of a gradient, the ones just checked against it fill the gaps.
            let mut gradient = found.floats();
            expected.elements().for_each(|(index, value)| gradient[index] = value.float());
            terms.extend(products(gradient, tangent));
        }
        let (found, expected): (f64, f64) = (products(forward.floats(), listed_cotangent).sum(), terms.iter().sum());
        let allowed = precision(self.float) * terms.iter().map(|term| term.abs()).sum::<f64>().max(1.0);
        let is_right = if expected.is_finite() { (found - expected).abs() <= allowed } else { !found.is_finite() };
        if is_right { Ok(()) } else { Err(format!("jvp: sum(jvp * cotangent) is {found:?}, not {expected:?}")) }
    }
}
