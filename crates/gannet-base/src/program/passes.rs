//! A program as the CPU runs it: passes over a block, between which values lie in the first-level cache.
//!
//! Arithmetic whose result is read once joins its reader's pass, and that result stays in the processor's registers.

use super::{Instruction, Opcode};

/// An opcode applied to the value carried along a chain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Link {
    /// What is applied.
    pub opcode: Opcode,
    /// Which of its arguments the carried value is.
    pub side: u8,
    /// The other arguments, in order. Those past its arity repeat one that is read anyway.
    pub others: [usize; 2],
    /// Whether it is a comparison, and the next link selects by it.
    pub decides: bool,
}

/// One loop over a block. Values are numbered as the program's instructions.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Work {
    /// An opcode that is no link, on values.
    Single(Opcode, [usize; 3]),
    /// A value, and the links that it passes through.
    Chain(usize, Vec<Link>),
}

/// The loops of a program, and the registers between them.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Passes {
    /// In order, each with the value that it computes.
    pub list: Vec<(Work, usize)>,
    /// The register of each value that is ever in memory.
    pub registers: Vec<usize>,
    /// How many registers there are.
    pub register_count: usize,
    /// How many of their three arguments the mathematical functions leave unused, in all.
    pub spare_arguments: usize,
}

impl Work {
    fn reads(&self) -> impl Iterator<Item = usize> {
        let (arguments, links) = match self {
            Self::Single(_, arguments) => (&arguments[..], &[][..]),
            Self::Chain(first, links) => (std::slice::from_ref(first), &links[..]),
        };
        arguments.iter().copied().chain(links.iter().flat_map(|link| link.others))
    }

    /// Whether it is a chain. Neighbouring chains run together, a few vectors at a time.
    #[inline]
    pub fn is_chain(&self) -> bool {
        matches!(self, Self::Chain(..))
    }
}

impl Link {
    /// `first` is where its chain begins.
    fn new(opcode: Opcode, arguments: [usize; 3], side: usize, first: usize) -> Self {
        let mut others = (0..opcode.arity()).filter(|&other| other != side).map(|other| arguments[other]);
        Self { opcode, side: side as u8, others: [(); 2].map(|()| others.next().unwrap_or(first)), decides: false }
    }
}

impl Passes {
    pub(super) fn new(instructions: &[Instruction], outputs: &[usize]) -> Self {
        let applied = || {
            instructions.iter().enumerate().filter_map(|(value, instruction)| match *instruction {
                Instruction::Apply(opcode, arguments) => Some((value, opcode, arguments)),
                _ => None,
            })
        };
        let mut reads = vec![0usize; instructions.len()];
        outputs.iter().for_each(|&value| reads[value] += 1);
        for (_, opcode, arguments) in applied() {
            arguments[..opcode.arity()].iter().for_each(|&argument| reads[argument] += 1);
        }
        let links = |value: usize| matches!(instructions[value], Instruction::Apply(opcode, _) if opcode.links());
        let mut works = vec![None; instructions.len()];
        for (value, opcode, arguments) in applied() {
            if !opcode.links() {
                works[value] = Some(Work::Single(opcode, arguments));
                continue;
            }
            let can_carry = |&side: &usize| links(arguments[side]) && reads[arguments[side]] == 1;
            let carried = (0..opcode.arity()).find(can_carry).map(|side| (side, works[arguments[side]].take()));
            let (side, first, mut links) = match carried {
                Some((side, Some(Work::Chain(first, links)))) => (side, first, links),
                _ => {
                    // A number is cheaper as a link's other argument.
                    let is_number =
                        matches!(instructions[arguments[0]], Instruction::Constant(_) | Instruction::Parameter(_));
                    let side = usize::from(is_number && opcode.arity() == 2);
                    (side, arguments[side], Vec::<Link>::new())
                }
            };
            if let (Opcode::Select, 0, Some(last)) = (opcode, side, links.last_mut()) {
                last.decides = matches!(last.opcode, Opcode::Lt | Opcode::Le);
            }
            links.push(Link::new(opcode, arguments, side, first));
            works[value] = Some(Work::Chain(first, links));
        }
        let list: Vec<_> = works.into_iter().enumerate().filter_map(|(value, work)| Some((work?, value))).collect();
        let (registers, register_count) = assign_registers(instructions, &list, outputs);
        let functions = applied().map(|(_, opcode, _)| opcode).filter(|opcode| matches!(opcode, Opcode::Math(_)));
        let spare_arguments = functions.map(|function| 3 - function.arity()).sum();
        Self { list, registers, register_count, spare_arguments }
    }
}

/// Computed values share registers once dead. The others keep theirs, as some are filled once for many blocks.
fn assign_registers(instructions: &[Instruction], list: &[(Work, usize)], outputs: &[usize]) -> (Vec<usize>, usize) {
    let is_computed = |value: usize| matches!(instructions[value], Instruction::Apply(..));
    let mut last_use = vec![usize::MAX; instructions.len()];
    for (work, value) in list {
        work.reads().filter(|&read| is_computed(read)).for_each(|read| last_use[read] = *value);
    }
    outputs.iter().for_each(|&value| last_use[value] = usize::MAX);
    let mut registers = vec![0; instructions.len()];
    let mut count = 0;
    let mut new_register = || {
        count += 1;
        count - 1
    };
    for leaf in (0..instructions.len()).filter(|&value| !is_computed(value)) {
        registers[leaf] = new_register();
    }
    let mut free = Vec::new();
    for &(ref work, value) in list {
        for read in work.reads() {
            if last_use[read] == value {
                last_use[read] = usize::MAX;
                free.push(registers[read]);
            }
        }
        registers[value] = free.pop().unwrap_or_else(&mut new_register);
    }
    (registers, count)
}
