//! Elementwise programs that run on each result of a product while it is still in a register.

use gannet_kernels::Layout;
use gannet_kernels::map::{Instruction, Opcode};

use crate::ir::{self, Buffer, RowMajor, Type, Value};
use crate::ops::map::Job;
use crate::{Array, Result, Script, Writes};

/// The most statements for one element, with its functions inlined. A longer program gains little beside its arithmetic,
/// takes seconds to compile, and Mesa 22.3 miscompiles a tile of 16 sines.
const MOST_STATEMENTS: usize = 400;

/// A program that follows a kernel whose output is dense and starts its slot. Elements correspond in that output's memory
/// order.
#[derive(Clone, Copy)]
pub struct Epilogue<'a> {
    /// Its last input is the kernel's output, as one row.
    pub job: Job<'a>,
    /// Its outputs, which are contiguous.
    pub outputs: &'a [Array],
    /// Whether anything else reads the kernel's output. If not, that need not be written.
    pub keeps_result: bool,
}

impl<'a> Epilogue<'a> {
    /// Runs it as a kernel of its own, on an output that has been written.
    pub fn run(&self, script: &mut Script) -> Result {
        self.job.run(script, self.outputs[0].numel(), self.outputs)
    }

    /// Whether it is short enough to be written out for each of a thread's sums.
    pub(super) fn is_short(&self) -> bool {
        let statements = |instruction: &Instruction| match *instruction {
            Instruction::Apply(Opcode::Math(function), _) => ir::routine(function, Type::F32).body.len(),
            _ => 1,
        };
        self.job.program.instructions().iter().map(statements).sum::<usize>() <= MOST_STATEMENTS
    }

    /// Its inputs and outputs.
    pub(super) fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.job.inputs.iter().chain(self.outputs)
    }

    /// If all that it does is add an array of the same type: that and the sum, laid out as the kernel's `result`.
    pub(super) fn as_addition(&self, result: &Array) -> Option<[Array; 2]> {
        let (&[addend, _], &[sum]) = (self.job.inputs, self.outputs) else { return None };
        let program = self.job.program;
        let adds = matches!(
            program.instructions(),
            [Instruction::Input(_), Instruction::Input(_), Instruction::Apply(Opcode::Add, [0, 1, _] | [1, 0, _])]
        );
        let is_alike = addend.layout.is_contiguous() && [addend.dtype, sum.dtype] == [result.dtype; 2];
        let like_result = |array: Array| {
            Layout::strided(result.shape(), result.layout.strides(), array.layout.offset())
                .map(|to| array.with_layout(to))
        };
        let fits = adds && program.outputs() == [2] && is_alike && !self.keeps_result && sum.writes == Writes::Always;
        if fits { Some([like_result(addend)?, like_result(sum)?]) } else { None }
    }

    /// Binds it to the kernel being written, as a function of a result's position and its value.
    pub(super) fn bind(&self) -> Box<dyn Fn(Value, Value) + 'a> {
        let others = &self.job.inputs[..self.job.inputs.len() - 1];
        let others: Vec<_> = others.iter().map(|&input| (Buffer::new(input), RowMajor::new(&input.layout))).collect();
        let outputs: Vec<_> = self.outputs.iter().copied().map(Buffer::new).collect();
        let formula = self.job.formula();
        Box::new(move |position, result| {
            let loaded = others.iter().map(|(buffer, order)| buffer.load(order.nth(position)));
            let values = formula(&loaded.chain([result]).collect::<Vec<_>>());
            outputs.iter().zip(values).for_each(|(output, value)| output.store(position, value));
        })
    }
}
