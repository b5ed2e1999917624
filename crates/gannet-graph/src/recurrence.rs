//! The steps of an LSTM or a GRU: one op on the CPU, whose definition is a [`scan`].

use gannet_base::Lengths;
use gannet_core::autograd::{Backward, Grad, Grads, map_each, pull_back, will_record};
use gannet_core::ir::{self, Kernel, Op, Spec, Specs};
use gannet_core::{Device, Dtype, Result, Tensor};
pub use gannet_kernels::recurrent::Cell;
use gannet_kernels::recurrent::{self, Gradients, Layer, Outputs};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};

use crate::{refs, scan};

/// Fewer steps do not repay packing the weight.
const FEWEST_STEPS: usize = 4;

/// It takes the input's share of the gates, the weight, the bias and the first state. It gives every hidden state, an
/// LSTM's last cell state, and, if it `saves`, what [`RecurrenceBackward`] needs.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Recurrence {
    cell: Cell,
    saves: bool,
}

/// It takes the inputs of a [`Recurrence`], its first and last outputs, and the gradients of all outputs but that last.
/// It gives the gradients of the inputs, without those of the weight and the bias unless it is `for_parameters`.
#[derive(Debug, Clone, Copy, PartialEq)]
struct RecurrenceBackward {
    cell: Cell,
    for_parameters: bool,
}

/// How many tensors its state has.
fn states(cell: Cell) -> usize {
    if cell == Cell::Lstm { 2 } else { 1 }
}

/// The next state, and the values that the kernels save.
fn step(cell: Cell, driven: &Tensor, recurrent: &Tensor, old: &[&Tensor], units: usize) -> Result<[Vec<Tensor>; 2]> {
    let gate = |gates: &Tensor, index: usize| gates.narrow(1, index * units, units);
    if cell == Cell::Lstm {
        let gates = driven.add(recurrent)?;
        let [input, forget, output] =
            [gate(&gates, 0)?.sigmoid()?, gate(&gates, 1)?.sigmoid()?, gate(&gates, 3)?.sigmoid()?];
        let new = gate(&gates, 2)?.tanh()?;
        let memory = forget.mul(old[1])?.add(&input.mul(&new)?)?;
        return Ok([vec![output.mul(&memory.tanh()?)?, memory.clone()], vec![input, forget, new, output, memory]]);
    }
    let gates = driven.narrow(1, 0, 2 * units)?.add(&recurrent.narrow(1, 0, 2 * units)?)?.sigmoid()?;
    let (reset, update, recalled) = (gate(&gates, 0)?, gate(&gates, 1)?, gate(recurrent, 2)?);
    let new = gate(driven, 2)?.add(&reset.mul(&recalled)?)?.tanh()?;
    Ok([vec![new.add(&update.mul(&old[0].sub(&new)?)?)?], vec![reset, update, new, recalled]])
}

impl Recurrence {
    #[track_caller]
    fn definition(
        &self,
        driven: &Tensor,
        weight: &Tensor,
        bias: Option<&Tensor>,
        first: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        let units = ir::spec(first[0]).shape()[1];
        let advance = |state: &[&Tensor], driven: &[&Tensor]| {
            let [next, saved] = step(self.cell, driven[0], &state[0].linear(weight, bias)?, state, units)?;
            let mut outputs = vec![next[0].clone()];
            if self.saves {
                outputs.push(Tensor::cat(&refs(&saved), 1)?.detach());
            }
            Ok((next, outputs))
        };
        let (last, stacked) = scan(advance, first, &[&driven.swap_axes(0, 1)?], driven.dim(1)?)?;
        let mut outputs = map_each(&refs(&stacked), &|x| x.swap_axes(0, 1)?.to_contiguous())?;
        // An LSTM's last cell state comes between the hidden states and what is saved.
        outputs.splice(1..1, last.into_iter().skip(1));
        Ok(outputs)
    }
}

/// Every hidden state, `[batch, length, units]`, and the last state of a recurrent layer. `driven` is the input's share
/// of the gates, and is not empty; the weight and the bias give the hidden state's. Each of `first` is
/// `[batch, units]`.
#[track_caller]
pub fn recur(
    cell: Cell,
    driven: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
    first: &[&Tensor],
) -> Result<(Tensor, Vec<Tensor>)> {
    let inputs: Vec<_> = [driven, weight].into_iter().chain(bias).chain(first.iter().copied()).collect();
    let (&[_, length, wide], &[_, units]) = (ir::spec(driven).shape(), ir::spec(first[0]).shape()) else {
        unreachable!("the layer has checked the ranks")
    };
    let dtype = driven.dtype();
    let is_plain = |x: &&Tensor| (x.dtype(), x.device()) == (dtype, Device::Cpu) && ir::spec(x).open.is_none();
    let has_kernel =
        inputs.iter().all(is_plain) && matches!(dtype, Dtype::F32 | Dtype::F64) && ir::product_dtype(dtype).is_none();
    let fits = wide == cell.gates() * units
        && ir::spec(weight).shape() == [units, wide]
        && bias.is_none_or(|bias| ir::spec(bias).shape() == [wide]);
    let mut outputs = if has_kernel && fits && length >= FEWEST_STEPS {
        let zeros = gannet_core::with_default_device(Device::Cpu, || Tensor::zeros(&[wide], dtype))?;
        let op = Recurrence { cell, saves: will_record(&inputs) };
        ir::apply_multi(op, &[&[driven, weight, bias.unwrap_or(&zeros)], first].concat())?.into_vec()
    } else {
        Recurrence { cell, saves: false }.definition(driven, weight, bias, first)?
    };
    outputs.truncate(states(cell));
    let all = outputs[0].clone();
    outputs[0] = all.select(1, -1)?.to_contiguous()?;
    Ok((all, outputs))
}

impl Op for Recurrence {
    fn name(&self) -> &'static str {
        if self.cell == Cell::Lstm { "lstm" } else { "gru" }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.definition(inputs[0], inputs[1], Some(inputs[2]), &inputs[3..]))
    }

    fn saves(&self, slot: ir::Slot, _: &[bool]) -> bool {
        matches!(slot, ir::Slot::Input(_) | ir::Slot::Output(0)) || slot == ir::Slot::Output(states(self.cell))
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        if !self.saves {
            return cx.through_decomposition();
        }
        // The outputs are cut off, because the backward op's definition computes them again.
        let mut operands = cx.inputs()?;
        operands.extend([cx.output(0)?.detach(), cx.output(states(self.cell))?.detach()]);
        for output in 0..states(self.cell) {
            operands.push(cx.grad_of(output)?);
        }
        let op = RecurrenceBackward { cell: self.cell, for_parameters: cx.wanted()[1] || cx.wanted()[2] };
        let mut found = ir::apply_multi(op, &refs(&operands))?.into_iter();
        let mut grads = Grads::new();
        for (input, &wanted) in cx.wanted().iter().enumerate() {
            let grad = if op.gives(input) { found.next() } else { None };
            grads.push(grad.filter(|_| wanted).map(Grad::Dense));
        }
        Ok(grads)
    }
}

fn layer<'a>(cell: Cell, inputs: &[ArrayRef<'a>]) -> Layer<'a> {
    Layer { cell, weight: inputs[1], hidden: inputs[3], memory: (cell == Cell::Lstm).then(|| inputs[4]) }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Recurrence {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let (driven, state) = (inputs[0], inputs[3]);
        let of_steps = |width| Spec::packed(self.name(), &[driven.shape()[0], driven.shape()[1], width], driven.dtype);
        let mut specs = of_steps(state.shape()[1])?.alone()?;
        if self.cell == Cell::Lstm {
            specs.push(Spec::packed(self.name(), state.shape(), state.dtype)?);
        }
        if self.saves {
            specs.push(of_steps(self.cell.saved() * state.shape()[1])?);
        }
        Ok(specs)
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let mut outputs = outputs.iter_mut().map(ArrayMut::reborrow);
        let hidden = outputs.next().expect("the hidden states come first");
        let memory = if self.cell == Cell::Lstm { outputs.next() } else { None };
        let out = Outputs { hidden, memory, saved: outputs.next() };
        recurrent::forward(layer(self.cell, inputs), inputs[0], inputs[2], out)
    }
}

impl RecurrenceBackward {
    /// How many inputs the forward op has.
    fn arity(&self) -> usize {
        3 + states(self.cell)
    }

    fn gives(&self, input: usize) -> bool {
        self.for_parameters || !matches!(input, 1 | 2)
    }

    fn given(&self) -> impl Iterator<Item = usize> {
        (0..self.arity()).filter(|&input| self.gives(input))
    }

    fn definition(&self, operands: &[&Tensor]) -> Result<Vec<Tensor>> {
        let inputs = &operands[..self.arity()];
        let forward = Recurrence { cell: self.cell, saves: false };
        let wanted: Vec<_> = (0..self.arity()).map(|input| self.gives(input)).collect();
        let arrived: Vec<_> = operands[self.arity() + 2..].iter().map(|&grad| Some(grad.clone())).collect();
        let found = pull_back(inputs, &wanted, &arrived, &|x| forward.definition(x[0], x[1], Some(x[2]), &x[3..]))?;
        self.given().map(|input| found[input].clone().map_or_else(|| inputs[input].zeros_like(), Ok)).collect()
    }
}

impl Op for RecurrenceBackward {
    fn name(&self) -> &'static str {
        if self.cell == Cell::Lstm { "lstm_backward" } else { "gru_backward" }
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, output: usize, inputs: &[Lengths]) -> Option<Lengths> {
        self.given().nth(output).map(|input| inputs[input].clone())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.definition(inputs))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for RecurrenceBackward {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Ok(self.given().map(|input| Spec::new(inputs[input].dtype, inputs[input].layout.packed())).collect())
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let &[hidden, saved, arrived, ref at_memory @ ..] = &inputs[self.arity()..] else {
            unreachable!("they are all given")
        };
        let mut outputs = outputs.iter_mut().map(ArrayMut::reborrow);
        let mut next = || outputs.next().expect("each gradient has an output");
        let driven = next();
        let parameters = self.for_parameters.then(|| [next(), next()]);
        let out = Gradients { driven, parameters, hidden: next(), memory: (self.cell == Cell::Lstm).then(next) };
        recurrent::backward(layer(self.cell, inputs), [hidden, saved, arrived], at_memory.first().copied(), out)
    }
}
