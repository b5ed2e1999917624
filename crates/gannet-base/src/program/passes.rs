//! A program as the CPU runs it: passes over a block, between which values lie in the first-level cache.
//!
//! Arithmetic whose result is read once joins its reader's pass, and that result stays in the processor's registers.

use super::{Instruction, Opcode};

/// An opcode applied to the value carried along a chain.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Link {
    /// What is applied.
    pub opcode: Opcode,
    /// The other argument, which an opcode of one argument ignores.
    pub other: usize,
    /// Whether the carried value is the second argument.
    pub swapped: bool,
}

/// One loop over a block. Values are numbered as the program's instructions.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Work {
    /// An opcode on values.
    Single(Opcode, [usize; 3]),
    /// A value, and at least two links that it passes through.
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
}

impl Work {
    fn reads(&self) -> impl Iterator<Item = usize> {
        let (arguments, links) = match self {
            Self::Single(_, arguments) => (&arguments[..], &[][..]),
            Self::Chain(first, links) => (std::slice::from_ref(first), &links[..]),
        };
        arguments.iter().copied().chain(links.iter().map(|link| link.other))
    }

    /// This work, which computes one of `arguments`, followed by `opcode`.
    fn then(self, opcode: Opcode, [left, right, _]: [usize; 3], swapped: bool) -> Self {
        let (first, mut links) = match self {
            Self::Single(opcode, [first, other, _]) => (first, vec![Link { opcode, other, swapped: false }]),
            Self::Chain(first, links) => (first, links),
        };
        let other = if opcode.arity() == 1 {
            first
        } else if swapped {
            left
        } else {
            right
        };
        links.push(Link { opcode, other, swapped });
        Self::Chain(first, links)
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
            let can_carry = |&side: &usize| opcode.links() && links(arguments[side]) && reads[arguments[side]] == 1;
            let chained = (0..opcode.arity()).find(can_carry).and_then(|side| {
                works[arguments[side]].take().map(|before: Work| before.then(opcode, arguments, side == 1))
            });
            works[value] = chained.or(Some(Work::Single(opcode, arguments)));
        }
        let list: Vec<_> = works.into_iter().enumerate().filter_map(|(value, work)| Some((work?, value))).collect();
        let (registers, register_count) = assign_registers(instructions, &list, outputs);
        Self { list, registers, register_count }
    }

    /// Whether one pass is so slow that memory can be fetched meanwhile for the others.
    pub fn can_overlap(&self) -> bool {
        self.list.len() > 1 && self.list.iter().any(|(work, _)| matches!(work, Work::Single(Opcode::Math(_), _)))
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
    let (mut registers, mut free, mut unused) = (vec![0; instructions.len()], Vec::new(), 0..usize::MAX);
    for (leaf, register) in (0..instructions.len()).filter(|&value| !is_computed(value)).zip(&mut unused) {
        registers[leaf] = register;
    }
    for &(ref work, value) in list {
        for read in work.reads() {
            if last_use[read] == value {
                last_use[read] = usize::MAX;
                free.push(registers[read]);
            }
        }
        registers[value] = free.pop().or_else(|| unused.next()).unwrap_or_default();
    }
    (registers, unused.start)
}
