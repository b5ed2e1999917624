//! Writing programs as ordinary expressions.

use std::cell::RefCell;
use std::collections::HashMap;

use super::{Instruction, Opcode, Program};
use crate::math::Function;

/// A program being written. Equal expressions are computed once.
#[derive(Default)]
pub struct Builder {
    instructions: RefCell<Vec<Instruction>>,
    known: RefCell<HashMap<Instruction, usize>>,
}

/// A value in a [`Builder`]. The arithmetic operators take other expressions and `f64` constants.
#[derive(Clone, Copy)]
pub struct Expr<'b> {
    builder: &'b Builder,
    value: usize,
}

impl Builder {
    fn push(&self, instruction: Instruction) -> Expr<'_> {
        let value = *self.known.borrow_mut().entry(instruction).or_insert_with(|| {
            let mut instructions = self.instructions.borrow_mut();
            instructions.push(instruction);
            instructions.len() - 1
        });
        Expr { builder: self, value }
    }

    /// The current element of an input array.
    pub fn input(&self, number: usize) -> Expr<'_> {
        self.push(Instruction::Input(number))
    }

    /// A number given with each run.
    pub fn parameter(&self, number: usize) -> Expr<'_> {
        self.push(Instruction::Parameter(number))
    }

    /// A fixed number.
    pub fn constant(&self, value: f64) -> Expr<'_> {
        self.push(Instruction::Constant(value.to_bits()))
    }

    /// `opcode` on as many `arguments` as its arity.
    pub fn apply<'b>(&'b self, opcode: Opcode, arguments: &[Expr<'b>]) -> Expr<'b> {
        assert!(arguments.len() == opcode.arity(), "{opcode:?} got {} arguments", arguments.len());
        let first = self.instructions.borrow()[arguments[0].value];
        let rounds = matches!(opcode, Opcode::RoundToF16 | Opcode::RoundToBF16);
        if rounds && matches!(first, Instruction::Apply(earlier, _) if earlier == opcode) {
            return arguments[0];
        }
        self.push(Instruction::Apply(opcode, [0, 1, 2].map(|i| arguments.get(i).unwrap_or(&arguments[0]).value)))
    }

    /// Copies `program` in, on the given inputs and parameters, and returns all its values in order.
    pub fn inline<'b>(
        &'b self,
        program: &Program,
        input: impl Fn(usize) -> Expr<'b>,
        parameter: impl Fn(usize) -> Expr<'b>,
    ) -> Vec<Expr<'b>> {
        let mut values: Vec<Expr> = Vec::with_capacity(program.instructions().len());
        for &instruction in program.instructions() {
            values.push(match instruction {
                Instruction::Input(number) => input(number),
                Instruction::Parameter(number) => parameter(number),
                Instruction::Constant(_) => self.push(instruction),
                Instruction::Apply(opcode, at) => self.push(Instruction::Apply(opcode, at.map(|a| values[a].value))),
            });
        }
        values
    }

    /// The program that stores `outputs`.
    pub fn finish(&self, outputs: &[Expr]) -> Program {
        Program::new(&self.instructions.borrow(), &outputs.iter().map(|output| output.value).collect::<Vec<_>>())
    }
}

/// An expression, or a constant that can become one.
pub trait Operand<'b>: Copy {
    /// The expression in `builder`.
    fn expr(self, builder: &'b Builder) -> Expr<'b>;
}

impl<'b> Operand<'b> for Expr<'b> {
    fn expr(self, _: &'b Builder) -> Expr<'b> {
        self
    }
}

impl<'b> Operand<'b> for f64 {
    fn expr(self, builder: &'b Builder) -> Expr<'b> {
        builder.constant(self)
    }
}

macro_rules! methods {
    ($($name:ident($($argument:ident),*) $opcode:ident,)*) => {$(
        #[doc = concat!("[`Opcode::", stringify!($opcode), "`] with `self` as the first argument.")]
        pub fn $name(self $(, $argument: impl Operand<'b>)*) -> Self {
            self.builder.apply(Opcode::$opcode, &[self $(, $argument.expr(self.builder))*])
        }
    )*};
}

impl<'b> Expr<'b> {
    methods! {
        abs() Abs, sign() Sign, sqrt() Sqrt, floor() Floor, ceil() Ceil, round() Round, trunc() Trunc, relu() Relu,
        rounded_to_f16() RoundToF16, rounded_to_bf16() RoundToBF16,
        maximum(other) Maximum, minimum(other) Minimum, chain(other) Chain, where_positive(test) WherePositive,
        bit_and(other) BitAnd, bit_or(other) BitOr, bit_xor(other) BitXor,
        shift_left(places) ShiftLeft, shift_right(places) ShiftRight,
        eq(other) Eq, ne(other) Ne, lt(other) Lt, le(other) Le, select(if_true, if_false) Select,
    }

    /// Whether `self` is greater than `other`.
    pub fn gt(self, other: impl Operand<'b>) -> Self {
        other.expr(self.builder).lt(self)
    }

    /// Whether `self` is at least `other`.
    pub fn ge(self, other: impl Operand<'b>) -> Self {
        other.expr(self.builder).le(self)
    }

    /// A mathematical function of `self` alone.
    pub fn call(self, function: Function) -> Self {
        self.call_with(function, &[])
    }

    /// A mathematical function of `self` and then `others`.
    pub fn call_with(self, function: Function, others: &[Self]) -> Self {
        self.builder.apply(Opcode::Math(function), &[&[self], others].concat())
    }

    /// A constant in the same program.
    pub fn constant(self, value: f64) -> Self {
        self.builder.constant(value)
    }

    /// The value of `self`, if it is a constant.
    pub fn as_constant(self) -> Option<f64> {
        match self.builder.instructions.borrow()[self.value] {
            Instruction::Constant(bits) => Some(f64::from_bits(bits)),
            _ => None,
        }
    }
}

macro_rules! expr_operators {
    ($($operator:ident $method:ident),*) => {$(
        impl<'b, Other: Operand<'b>> std::ops::$operator<Other> for Expr<'b> {
            type Output = Self;
            fn $method(self, other: Other) -> Self {
                self.builder.apply(Opcode::$operator, &[self, other.expr(self.builder)])
            }
        }
        impl<'b> std::ops::$operator<Expr<'b>> for f64 {
            type Output = Expr<'b>;
            fn $method(self, other: Expr<'b>) -> Expr<'b> {
                other.constant(self).$method(other)
            }
        }
    )*};
}

expr_operators!(Add add, Sub sub, Mul mul, Div div);

impl std::ops::Neg for Expr<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        self.builder.apply(Opcode::Neg, &[self])
    }
}
