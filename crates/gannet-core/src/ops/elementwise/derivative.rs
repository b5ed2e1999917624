//! The chain rule over a formula.
//!
//! A formula is one op, so its slope is worked out whole: inside it a vanishing factor wins over an infinite one, as
//! in the tails of `silu`. The gradient that arrives is then multiplied in as IEEE 754 has it.

use gannet_kernels::map::{Builder, Expr, Instruction, Opcode, Program};

use super::Formula;
use super::slope::{self, Slope};
use crate::Result;
use crate::op::Slot;

/// Where an input of a derived formula comes from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    Saved(Slot),
    Gradient,
    /// That of the gradient.
    Mask,
}

/// A formula with the parameters of the one that it was derived from.
pub(super) struct Derived {
    pub formula: Formula,
    pub sources: Vec<Source>,
}

/// What one input of a formula receives.
pub(super) struct Derivative {
    pub gradient: Derived,
    /// The same, but zero wherever the mask that arrived is, whatever the slope.
    pub masked_gradient: Derived,
    /// The mask that goes with either.
    pub mask: Derived,
    /// Whether the formula itself leaves elements out.
    pub selects: bool,
    /// The parameters that the slope reads, or `None` if it reads tensors.
    slope_parameters: Option<Vec<usize>>,
}

impl Derivative {
    pub(super) fn reads(&self, slot: Slot) -> bool {
        self.gradient.sources.contains(&Source::Saved(slot))
    }

    /// Whether the slope is known to be finite, so that a zero stays zero without a mask.
    pub(super) fn is_finite_with(&self, parameters: &[f64]) -> bool {
        let is_normal = |&number: &usize| (parameters[number] as f32).is_normal();
        self.slope_parameters.as_ref().is_some_and(|numbers| numbers.iter().all(is_normal))
    }
}

/// The derivative for each input, up to the last that is read.
pub(super) fn derive(formula: &'static Formula) -> Vec<Result<Option<Derivative>>> {
    let inputs = formula.program.instructions().iter().filter_map(|instruction| match instruction {
        Instruction::Input(number) => Some(number + 1),
        _ => None,
    });
    let inputs = inputs.max().unwrap_or(0);
    let name = formula.backward_name.get_or_init(|| format!("{}_backward", formula.name.trim_end_matches("_backward")));
    let for_input = |input| {
        derive_for(name, &formula.program, input, inputs)
            .map_err(|missing| error!(Unsupported, formula.name, "{missing}"))
    };
    (0..inputs).map(for_input).collect()
}

fn derive_for(
    name: &'static str,
    program: &Program,
    input: usize,
    inputs: usize,
) -> Result<Option<Derivative>, &'static str> {
    let builder = Builder::default();
    let [result, gradient, mask] = [0, 1, 2].map(|number| builder.input(inputs + number));
    // The result is read back instead of computed again; other values are recomputed if a rule needs them.
    let mut values = builder.inline(program, |i| builder.input(i), |i| builder.parameter(i));
    values[program.outputs()[0]] = result;
    let Some(Slope { factor, chosen }) = slope_in(input, program, &values)? else { return Ok(None) };

    let finish = |value: Expr| {
        let mut program = builder.finish(&[value]);
        let source = |number: usize| match number.checked_sub(inputs) {
            None => Source::Saved(Slot::Input(number)),
            Some(0) => Source::Saved(Slot::Output(0)),
            Some(1) => Source::Gradient,
            Some(_) => Source::Mask,
        };
        let sources = program.compact_inputs().into_iter().map(source).collect();
        Derived { formula: Formula::new(name, program), sources }
    };
    let product = where_chosen(factor.map_or(gradient, |factor| gradient * factor), chosen);
    Ok(Some(Derivative {
        gradient: finish(product),
        masked_gradient: finish(product.where_positive(mask)),
        mask: finish(where_chosen(mask, chosen)),
        selects: chosen.is_some(),
        slope_parameters: factor.map_or(Some(Vec::new()), |factor| only_parameters(&builder.finish(&[factor]))),
    }))
}

fn where_chosen<'b>(value: Expr<'b>, chosen: Option<Expr<'b>>) -> Expr<'b> {
    chosen.map_or(value, |chosen| value.where_positive(chosen))
}

/// The parameters that `program` reads, unless it also reads an input.
fn only_parameters(program: &Program) -> Option<Vec<usize>> {
    let mut numbers = Vec::new();
    for instruction in program.instructions() {
        match *instruction {
            Instruction::Input(_) => return None,
            Instruction::Parameter(number) => numbers.push(number),
            _ => {}
        }
    }
    Some(numbers)
}

/// The slope of the output of `program` in one input, carried forward through its `values`; `None` is zero.
fn slope_in<'b>(input: usize, program: &Program, values: &[Expr<'b>]) -> Result<Option<Slope<'b>>, &'static str> {
    let mut slopes = Vec::<Option<Slope>>::with_capacity(values.len());
    for (&instruction, &value) in program.instructions().iter().zip(values) {
        slopes.push(match instruction {
            Instruction::Input(number) if number == input => Some(Slope::default()),
            Instruction::Apply(opcode, at) => combine(opcode, at.map(|a| values[a]), at.map(|a| slopes[a]), value)?,
            _ => None,
        });
    }
    Ok(slopes[program.outputs()[0]])
}

/// The slope of `y = opcode(arguments)`, given those of its arguments.
fn combine<'b>(
    opcode: Opcode,
    arguments: [Expr<'b>; 3],
    slopes: [Option<Slope<'b>>; 3],
    y: Expr<'b>,
) -> Result<Option<Slope<'b>>, &'static str> {
    let one = y.constant(1.0);
    if let (Opcode::Select, [_, Some(yes), Some(no)]) = (opcode, slopes) {
        let either = |yes: Option<Expr<'b>>, no: Option<Expr<'b>>| {
            yes.or(no).map(|_| arguments[0].select(yes.unwrap_or(one), no.unwrap_or(one)))
        };
        return Ok(Some(Slope { factor: either(yes.factor, no.factor), chosen: either(yes.chosen, no.chosen) }));
    }
    // A factor from outside, such as the gradient in a derived formula, does not win over anything.
    let is_scaling = opcode == Opcode::Mul && slopes[..2].iter().any(Option::is_none);
    let mut total: Option<Slope> = None;
    for (index, inner) in slopes.into_iter().enumerate().take(opcode.arity()) {
        let Some(inner) = inner else { continue };
        let Some(outer) = slope::of_opcode(opcode, index, arguments, y)? else { continue };
        let times = |a: Expr<'b>, b: Expr<'b>| {
            let is_constant = [a, b].iter().any(|factor| factor.as_constant().is_some_and(f64::is_normal));
            if is_scaling || is_constant { a * b } else { a.chain(b) }
        };
        let part = Slope {
            factor: inner.factor.into_iter().chain(outer.factor).reduce(times),
            chosen: inner.chosen.into_iter().chain(outer.chosen).reduce(Expr::where_positive),
        };
        total = Some(total.map_or(part, |total| {
            let [first, second] = [total, part].map(|slope| where_chosen(slope.factor.unwrap_or(one), slope.chosen));
            Slope { factor: Some(first + second), chosen: total.chosen.zip(part.chosen).map(|(a, b)| a.maximum(b)) }
        }));
    }
    Ok(total)
}
