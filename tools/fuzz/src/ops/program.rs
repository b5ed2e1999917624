//! A sequence of ops, drawn from their records.

use conformance::array::Number;
use conformance::call::Attrs;
use conformance::sample::{Operand, Random};
use conformance::{Call, Record, ops};
use gannet::{Dtype, Result, Tensor};
use serde_json::{Value, json};

use crate::dice::Dice;

/// A length beyond any memory, which only a broadcast or an empty tensor can have.
const HUGE: usize = 1 << 44;
const LENGTHS: [usize; 20] = [0, 1, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 65, 130, HUGE];
const MOST_ELEMENTS: usize = 1 << 13;
const MOST_STEPS: usize = 8;

#[derive(Clone, Copy, Debug)]
enum Source {
    Input(usize),
    Result(usize),
}

struct Step {
    record: &'static Record,
    args: Vec<Option<Source>>,
    attrs: Attrs,
}

#[derive(Default)]
pub struct Program {
    pub inputs: Vec<Tensor>,
    steps: Vec<Step>,
}

pub fn is_small(shape: &[usize]) -> bool {
    shape.iter().fold(1usize, |count, &len| count.saturating_mul(len.max(1))) <= MOST_ELEMENTS
}

impl Program {
    /// Runs each step as it is drawn, and keeps those that succeed with small results.
    pub fn draw(dice: &mut Dice) -> Self {
        let (mut program, mut results) = (Self::default(), Vec::new());
        let dtype = if dice.one_in(3) { dice.dtype() } else { dice.pick(&[Dtype::F32, Dtype::F64]) };
        for _ in 0..=dice.below(MOST_STEPS) {
            let inputs = program.inputs.len();
            let step = program.draw_step(dice, dtype, &results).ok();
            if let (Some(step), true) = (&step, std::env::var_os("FUZZ_BACKTRACE").is_some()) {
                eprintln!("{}", step.describe(&program.inputs));
            }
            let outputs = step.as_ref().and_then(|step| step.call(&program.inputs, &results).ok());
            match step.zip(outputs.filter(|outputs| outputs.iter().all(|y| is_small(y.shape())))) {
                Some((step, outputs)) => {
                    program.steps.push(step);
                    results.extend(outputs);
                }
                None => program.inputs.truncate(inputs),
            }
        }
        program
    }

    fn draw_step(&mut self, dice: &mut Dice, dtype: Dtype, results: &[Tensor]) -> Result<Step> {
        let record = &ops::all()[dice.below(ops::all().len())];
        let mut sample = dice.pick(&record.small);
        let latest = results.len().checked_sub(1 + dice.below(2)).filter(|_| !dice.one_in(6));
        let mut operands: Vec<_> = sample.args.iter_mut().flatten().collect();
        // The first operand is an earlier result, and the others follow its lengths.
        let mut renamed: Vec<(usize, usize)> = Vec::new();
        if let (Some(first), Some(latest)) = (operands.first(), latest) {
            renamed.extend(first.shape.iter().rev().copied().zip(results[latest].shape().iter().rev().copied()));
        }
        let lengths: Vec<_> = operands.iter().flat_map(|operand| operand.shape.clone()).chain([1]).collect();
        (0..dice.below(4)).for_each(|_| renamed.push((dice.pick(&lengths), dice.pick(&LENGTHS))));
        for len in operands.iter_mut().flat_map(|operand| &mut operand.shape) {
            *len = renamed.iter().find(|pair| pair.0 == *len).map_or(*len, |pair| pair.1);
        }
        for (name, value) in &mut sample.attrs {
            if dice.one_in(5) {
                change_attribute(name, value, dice);
            }
        }
        let dtype = latest.map_or(dtype, |latest| results[latest].dtype());
        let mut args = Vec::new();
        for (place, operand) in sample.args.into_iter().enumerate() {
            let Some(operand) = operand else {
                args.push(None);
                continue;
            };
            let fits = |x: &Tensor| x.shape() == operand.shape && x.dtype() == operand.dtype.unwrap_or(dtype);
            let earlier = match place {
                0 => latest,
                _ => results.iter().position(fits).filter(|_| dice.one_in(2)),
            };
            if earlier.is_none() {
                self.inputs.push(new_input(operand, dtype, record, dice)?);
            }
            args.push(Some(earlier.map_or_else(|| Source::Input(self.inputs.len() - 1), Source::Result)));
        }
        Ok(Step { record, args, attrs: sample.attrs })
    }

    /// The results of all steps, each passed through `adjust`.
    pub fn run(&self, inputs: &[Tensor], adjust: &dyn Fn(Tensor) -> Result<Tensor>) -> Result<Vec<Tensor>> {
        let mut results = Vec::new();
        for step in &self.steps {
            for output in step.call(inputs, &results)? {
                results.push(adjust(output)?);
            }
        }
        Ok(results)
    }

    pub fn is_random(&self) -> bool {
        self.steps.iter().any(|step| step.record.is_random)
    }

    pub fn last_op(&self) -> &str {
        self.steps.last().map_or("", |step| step.record.name)
    }

    pub fn describe(&self) -> String {
        Vec::from_iter(self.steps.iter().map(|step| step.describe(&self.inputs))).join("\n")
    }
}

impl Step {
    fn call(&self, inputs: &[Tensor], results: &[Tensor]) -> Result<Vec<Tensor>> {
        let tensor = |source| match source {
            Source::Input(index) => inputs[index].clone(),
            Source::Result(index) => results[index].clone(),
        };
        let args: Vec<_> = self.args.iter().map(|arg| arg.map(tensor)).collect();
        (self.record.call)(&Call { args: &args, attrs: &self.attrs })
    }

    fn describe(&self, inputs: &[Tensor]) -> String {
        let argument = |arg: &Option<Source>| match *arg {
            Some(Source::Input(index)) => format!("{}{:?}", inputs[index].dtype(), inputs[index].shape()),
            Some(Source::Result(index)) => format!("#{index}"),
            None => "-".into(),
        };
        format!(
            "{} {} {}",
            self.record.name,
            Vec::from_iter(self.args.iter().map(argument)).join(" "),
            json!(self.attrs)
        )
    }
}

fn new_input(mut operand: Operand, dtype: Dtype, record: &Record, dice: &mut Dice) -> Result<Tensor> {
    match dice.below(32) {
        31 => operand.dtype = Some(dice.dtype()),
        30 => operand.shape.truncate(dice.below(3)),
        28 | 29 => operand.shape.insert(0, dice.pick(&LENGTHS)),
        27 => operand.shape = [vec![1; 8usize.saturating_sub(operand.shape.len())], operand.shape].concat(),
        _ => {}
    }
    let (shape, repeated) = (operand.shape.clone(), dice.below(32));
    for (axis, len) in operand.shape.iter_mut().enumerate() {
        *len = if *len == HUGE || axis + 24 == repeated { 1 } else { *len };
    }
    if !is_small(&operand.shape) {
        return Err(conformance::call::malformed("the operand is too large"));
    }
    let mut array = operand.draw(dtype, record.domain, &mut Random(dice.below(256) as u64));
    if !array.values.is_empty() && dice.one_in(6) {
        let value = if array.dtype.is_float() {
            Number::Float(dice.pick(&[f64::NAN, f64::INFINITY, f64::MIN, 0.0, -0.0, -1.0, 1e15, 1e30, 1e-310]))
        } else {
            Number::Whole(dice.pick(&[i64::MIN, i64::MAX, i32::MIN.into(), i32::MAX.into(), -1, 0, 99]))
        };
        let (first, count) = (dice.below(array.values.len()), dice.pick(&[1, usize::MAX]));
        array.values.iter_mut().skip(first).take(count).for_each(|element| *element = value);
    }
    dice.lay_out(&array)?.broadcast_to(&shape)
}

fn change_attribute(name: &str, value: &mut Value, dice: &mut Dice) {
    let choices = match value {
        Value::Array(items) => {
            return match (dice.below(6), items.len()) {
                (0, _) => drop(items.pop()),
                (1, 1..) => items.push(dice.pick(items)),
                (_, 0) => items.push(json!(0)),
                (_, len) => change_attribute(name, &mut items[dice.below(len)], dice),
            };
        }
        Value::Bool(flag) => json!([!*flag]),
        Value::String(_) if name == "dtype" => json!([dice.dtype().name()]),
        Value::String(_) => return,
        Value::Number(number) if number.is_f64() => {
            json!([0, 1, 2, -1, 0.5, 1e-320, 1e300, -1e300, "nan", "inf", "-inf"])
        }
        _ if name == "order" => json!([0, 1, 2, -1, 200, i32::MAX, i32::MIN]),
        _ => json!([
            0,
            0,
            1,
            1,
            2,
            2,
            3,
            4,
            5,
            8,
            17,
            -1,
            -1,
            -2,
            -3,
            -9,
            HUGE,
            isize::MIN,
            isize::MAX,
            usize::MAX,
            null
        ]),
    };
    *value = dice.pick(choices.as_array().unwrap());
}
