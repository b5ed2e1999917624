//! A straight-line elementwise program.

mod builder;
mod opcode;
mod passes;

use std::fmt;

pub use builder::{Builder, Expr};
pub use opcode::Opcode;
pub use passes::{Link, Passes, Work};

/// One step. Its value is known to later steps by its position.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Instruction {
    /// The current element of an input array.
    Input(usize),
    /// A number given with each run.
    Parameter(usize),
    /// The bits of an `f64`.
    Constant(u64),
    /// An operation on earlier values. Arguments past its arity repeat the first.
    Apply(Opcode, [usize; 3]),
}

/// Instructions that all contribute to an output, in an order that can be run.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Program {
    instructions: Vec<Instruction>,
    outputs: Vec<usize>,
    /// How a processor runs it over a block.
    pub passes: Passes,
    cost: usize,
    /// The whole program as one opcode on these inputs, if it is no more than that.
    pub single: Option<(Opcode, [usize; 3])>,
}

impl Program {
    /// Keeps the instructions that `outputs` depend on.
    fn new(all: &[Instruction], outputs: &[usize]) -> Self {
        let mut live = vec![false; all.len()];
        outputs.iter().for_each(|&value| live[value] = true);
        for (value, instruction) in all.iter().enumerate().rev() {
            if let (true, Instruction::Apply(_, arguments)) = (live[value], instruction) {
                arguments.iter().for_each(|&argument| live[argument] = true);
            }
        }
        let mut position = vec![0; all.len()];
        let mut instructions = Vec::new();
        for (value, &instruction) in all.iter().enumerate().filter(|&(value, _)| live[value]) {
            position[value] = instructions.len();
            instructions.push(match instruction {
                Instruction::Apply(opcode, arguments) => Instruction::Apply(opcode, arguments.map(|a| position[a])),
                leaf => leaf,
            });
        }
        let outputs: Vec<_> = outputs.iter().map(|&value| position[value]).collect();
        let passes = Passes::new(&instructions, &outputs);
        let cost = |instruction: &Instruction| match instruction {
            Instruction::Apply(opcode, _) => opcode.cost(),
            leaf => usize::from(matches!(leaf, Instruction::Input(_))),
        };
        let cost = instructions.iter().map(cost).sum::<usize>().max(1);
        Self { single: single(&instructions, &outputs), instructions, outputs, passes, cost }
    }

    /// The steps, in order.
    pub fn instructions(&self) -> &[Instruction] {
        &self.instructions
    }

    /// The value stored to each output array.
    pub fn outputs(&self) -> &[usize] {
        &self.outputs
    }

    /// Whether it has a division, which fails on integers for a divisor of 0.
    pub fn divides(&self) -> bool {
        self.instructions().iter().any(|instruction| matches!(instruction, Instruction::Apply(Opcode::Div, _)))
    }

    /// A rough time per element, where an addition takes 1.
    pub fn cost(&self) -> usize {
        self.cost
    }

    /// Renumbers the inputs that are read as 0, 1, 2, and returns the old number of each.
    pub fn compact_inputs(&mut self) -> Vec<usize> {
        let mut old_numbers = Vec::new();
        for instruction in &mut self.instructions {
            if let Instruction::Input(number) = instruction {
                old_numbers.push(std::mem::replace(number, old_numbers.len()));
            }
        }
        self.single = single(&self.instructions, &self.outputs);
        old_numbers
    }
}

fn single(instructions: &[Instruction], outputs: &[usize]) -> Option<(Opcode, [usize; 3])> {
    let &[output] = outputs else { return None };
    let Instruction::Apply(opcode, [a, b, c]) = instructions[output] else { return None };
    let input = |value: usize| if let Instruction::Input(number) = instructions[value] { Some(number) } else { None };
    Some((opcode, [input(a)?, input(b)?, input(c)?]))
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |&value: &usize| match self.instructions[value] {
            Instruction::Input(number) => format!("x{number}"),
            Instruction::Parameter(number) => format!("p{number}"),
            Instruction::Constant(bits) => format!("{:?}", f64::from_bits(bits)),
            Instruction::Apply(..) => format!("t{value}"),
        };
        let list = |values: &[usize]| values.iter().map(name).collect::<Vec<_>>().join(", ");
        write!(f, "{{ ")?;
        for (value, instruction) in self.instructions.iter().enumerate() {
            if let Instruction::Apply(opcode, arguments) = instruction {
                write!(f, "t{value} = {}({}); ", opcode.name(), list(&arguments[..opcode.arity()]))?;
            }
        }
        write!(f, "{} }}", list(&self.outputs))
    }
}
