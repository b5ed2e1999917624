//! A traced tensor as the arithmetic that made it, however that was grouped into ops.

use std::rc::Rc;
use std::sync::Arc;

use gannet_base::program::{Instruction, Opcode};
use gannet_core::ir::{self, Op, Producer};
use gannet_core::ops::elementwise::Map;
use gannet_core::{Dtype, Tensor};

/// How many casts in a row a pattern looks through.
const MOST_CASTS: usize = 4;

#[derive(Clone)]
pub(super) enum Expr {
    Tensor(Tensor),
    Number(f64),
    /// The value at this position of an elementwise op's program.
    Step(Rc<Applied>, usize),
}

pub(super) struct Applied {
    op: Arc<dyn Op>,
    inputs: Vec<Tensor>,
}

impl Applied {
    fn map(&self) -> Option<&Map> {
        self.op.downcast()
    }

    fn at(self: &Rc<Self>, position: usize) -> Option<Expr> {
        let map = self.map()?;
        Some(match map.formula.program().instructions()[position] {
            Instruction::Input(input) => Expr::of(&self.inputs[input]),
            Instruction::Parameter(parameter) => Expr::Number(map.parameters[parameter]),
            Instruction::Constant(bits) => Expr::Number(f64::from_bits(bits)),
            Instruction::Apply(..) => Expr::Step(self.clone(), position),
        })
    }
}

impl Expr {
    pub(super) fn of(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }

    pub(super) fn tensor(&self) -> Option<&Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// Whether it is the tensor `other`, with the same gradient.
    pub(super) fn is(&self, other: &Tensor) -> bool {
        self.tensor().is_some_and(|own| ir::is_same_value(own, other))
    }

    /// Its one value, if that is known and needs no gradient.
    pub(super) fn number(&self) -> Option<f64> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Tensor(tensor) if tensor.numel() == 1 && ir::symbol(tensor).is_none() && !tensor.requires_grad() => {
                tensor.item().ok()
            }
            _ => None,
        }
    }

    /// The op of this type that gave it, and that op's inputs.
    pub(super) fn made_by<T: Op + Clone>(&self) -> Option<(T, Vec<Tensor>)> {
        let Producer { op, inputs } = ir::producer(self.tensor()?)?;
        Some((op.downcast::<T>()?.clone(), inputs))
    }

    /// The last step of the elementwise op that gave a tensor, unless that op converts between dtypes.
    fn last_step(tensor: &Tensor) -> Option<Self> {
        let Producer { op, inputs } = ir::producer(tensor)?;
        let last = op.downcast::<Map>()?.formula.program().outputs()[0];
        let numbers: Vec<_> =
            inputs.iter().chain([tensor]).map(Tensor::dtype).filter(|&dtype| dtype != Dtype::Bool).collect();
        let is_uniform = numbers.iter().all(|&dtype| dtype == numbers[0]);
        is_uniform.then(|| Self::Step(Rc::new(Applied { op, inputs }), last))
    }

    /// The arguments of `opcode`, if that is what gave it.
    pub(super) fn arguments<const N: usize>(&self, opcode: Opcode) -> Option<[Self; N]> {
        let (applied, position) = match self {
            Self::Tensor(tensor) => return Self::last_step(tensor)?.arguments(opcode),
            Self::Step(applied, position) => (applied, *position),
            Self::Number(_) => return None,
        };
        match applied.map()?.formula.program().instructions()[position] {
            Instruction::Apply(own, at) if own == opcode => {
                at[..N].iter().map(|&earlier| applied.at(earlier)).collect::<Option<Vec<_>>>()?.try_into().ok()
            }
            _ => None,
        }
    }

    /// What `matches` finds in the two arguments of `opcode`, in either order.
    pub(super) fn either_way<R>(&self, opcode: Opcode, matches: &dyn Fn(&Self, &Self) -> Option<R>) -> Option<R> {
        let [a, b] = self.arguments(opcode)?;
        matches(&a, &b).or_else(|| matches(&b, &a))
    }

    /// Whether `opcode` gave it from two arguments of which `holds` is true, in either order.
    pub(super) fn is_either_way(&self, opcode: Opcode, holds: &dyn Fn(&Self, &Self) -> bool) -> bool {
        self.arguments(opcode).is_some_and(|[a, b]| holds(&a, &b) || holds(&b, &a))
    }

    /// What it is a multiple of, and the factor.
    pub(super) fn scaled(&self) -> Option<(Self, f64)> {
        let quotient = || self.arguments(Opcode::Div).and_then(|[x, divisor]| Some((x, 1.0 / divisor.number()?)));
        self.either_way(Opcode::Mul, &|x, factor| Some((x.clone(), factor.number()?))).or_else(quotient)
    }

    /// What it is `number` more than, and that number.
    pub(super) fn shifted(&self) -> Option<(Self, f64)> {
        self.either_way(Opcode::Add, &|x, number| Some((x.clone(), number.number()?)))
    }

    /// The tensor that it is the square of.
    pub(super) fn squared(&self) -> Option<Tensor> {
        let [a, b] = self.arguments(Opcode::Mul)?;
        b.tensor().filter(|b| a.is(b)).cloned()
    }

    /// It as it was before any casts between `f32` and the half floats.
    pub(super) fn uncast(&self) -> Self {
        let is_narrow = |tensor: &Tensor| tensor.dtype().is_float() && tensor.dtype() != Dtype::F64;
        let source = |expr: &Self| {
            let (map, inputs) = expr.made_by::<Map>().filter(|_| expr.tensor().is_some_and(is_narrow))?;
            let is_cast = map.is_cast() && inputs.len() == 1;
            (is_cast && is_narrow(&inputs[0])).then(|| Self::of(&inputs[0]))
        };
        std::iter::successors(source(self), source).take(MOST_CASTS).last().unwrap_or_else(|| self.clone())
    }
}
