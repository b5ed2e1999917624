//! Mapping a function over an axis, by rewriting its graph.

use gannet_core::autograd::is_recording;
use gannet_core::{Result, Tensor, ensure, error, ir};

use crate::graph::Body;
use crate::tracer::{self, Argument, Vars};
use crate::{Function, batching, refs, replay};

/// Applies `function`, written for one example, to a whole batch at once.
///
/// `axes` has one entry per input: the axis that holds the examples, or `None` for an input that they all share.
/// Every result has the examples on its first axis. The function is traced once and each of its ops is replaced by
/// a batched one, so it can hold `grad`, and can itself be differentiated, mapped and compiled. It can read `Var`s
/// but not update them, which rules out drawing random numbers.
///
/// ```
/// use gannet::{Tensor, grad, vmap};
///
/// let examples = Tensor::from_vec([3, 2], vec![1f32, 2., 3., 4., 5., 6.])?;
/// let weights = Tensor::from_vec([2], vec![1f32, -1.])?.with_requires_grad();
/// let per_example = vmap(|x| grad(&x[0].matmul(x[1])?.square()?, &[x[1]]), &[&examples, &weights], &[Some(0), None])?;
/// assert_eq!(per_example[0].to_vec::<f32>()?, [-2., -4., -6., -8., -10., -12.]);
/// # Ok::<(), gannet::Error>(())
/// ```
pub fn vmap(
    function: impl Fn(&[&Tensor]) -> Result<Vec<Tensor>>,
    inputs: &[&Tensor],
    axes: &[Option<isize>],
) -> Result<Vec<Tensor>> {
    ensure!(inputs.len() == axes.len(), Shape, "vmap", "{} axes were given for {} inputs", axes.len(), inputs.len());
    let leading = |(&input, axis): (&&Tensor, &Option<isize>)| {
        axis.map_or(Ok(input.clone()), |axis| with_axis_first(input, axis))
    };
    let inputs = inputs.iter().zip(axes).map(leading).collect::<Result<Vec<_>>>()?;
    let mapped: Vec<_> = axes.iter().map(Option::is_some).collect();
    let mut sizes = inputs.iter().zip(&mapped).filter(|(_, mapped)| **mapped).map(|(input, _)| input.shape()[0]);
    let size = sizes.next().ok_or_else(|| error!(Shape, "vmap", "no input has an axis to map over"))?;
    if let Some(other) = sizes.find(|&other| other != size) {
        return Err(error!(Shape, "vmap", "the mapped axes have lengths {size} and {other}"));
    }
    Batch { inputs: &inputs, mapped: &mapped, size }.map(&|inputs| function(&refs(inputs)))
}

pub(crate) fn with_axis_first(tensor: &Tensor, axis: isize) -> Result<Tensor> {
    let rank = tensor.rank() as isize;
    ensure!((-rank..rank).contains(&axis), Shape, "vmap", "{:?} has no axis {axis}", tensor.shape());
    let axis = axis.rem_euclid(rank);
    tensor.permute(&[axis].into_iter().chain((0..rank).filter(|&other| other != axis)).collect::<Vec<_>>())
}

/// Operands of which those marked in `mapped` have `size` examples on their first axis.
pub(crate) struct Batch<'a> {
    pub(crate) inputs: &'a [Tensor],
    pub(crate) mapped: &'a [bool],
    pub(crate) size: usize,
}

impl Batch<'_> {
    /// The shape of an input in one example.
    pub(crate) fn example_shape(&self, input: usize) -> &[usize] {
        &self.inputs[input].shape()[usize::from(self.mapped[input])..]
    }

    /// What a trace knows of each input in one example.
    pub(crate) fn example_arguments(&self) -> Result<Vec<Argument>> {
        let argument = |(index, input): (usize, &Tensor)| {
            let spec = ir::Spec::packed("vmap", self.example_shape(index), input.dtype())?.on(input.device());
            Ok(Argument { spec, tracked: input.requires_grad() })
        };
        self.inputs.iter().enumerate().map(argument).collect()
    }

    /// An input with the examples on its first axis, repeated if they share it.
    pub(crate) fn repeated(&self, input: usize) -> Result<Tensor> {
        self.inputs[input].broadcast_to(&[&[self.size], self.example_shape(input)].concat())
    }

    /// The results of `function` for all examples, from its graph.
    pub(crate) fn map(&self, function: &Function) -> Result<Vec<Tensor>> {
        let trace = tracer::trace(&self.example_arguments()?, Vars::ReadOnly, function)?;
        if trace.hidden_derivatives && is_recording() && trace.results.iter().any(|result| result.1) && self.size > 0 {
            return self.one_by_one(function);
        }
        let (mut values, mut mapped) = (self.inputs.to_vec(), self.mapped.to_vec());
        while let Some(node) = trace.graph.nodes.get(values.len()) {
            let (inputs, marks) =
                (replay::operands(node, &values), node.inputs.iter().map(|id| mapped[id.index]).collect::<Vec<_>>());
            let any_mapped = marks.contains(&true);
            match &node.body {
                Body::Op { op, .. } if any_mapped => {
                    values.extend(batching::apply(op, &Batch { inputs: &inputs, mapped: &marks, ..*self })?)
                }
                Body::Op { op, .. } => values.extend(replay::apply(op, &refs(&inputs))?),
                Body::Constant(value) => values.push(value.clone()),
                _ => {
                    return Err(error!(
                        Graph,
                        "vmap",
                        "{} gave too few results",
                        trace.graph.nodes[values.len() - 1].name()
                    ));
                }
            }
            mapped.resize(values.len(), any_mapped);
        }
        let all = Batch { inputs: &values, mapped: &mapped, ..*self };
        trace
            .results
            .iter()
            .map(|&(id, flows)| all.repeated(id.index).map(|x| if flows { x } else { x.detach() }))
            .collect()
    }

    /// The results of `function` for all examples, of which there are some, from one call each.
    pub(crate) fn one_by_one(&self, function: &Function) -> Result<Vec<Tensor>> {
        let mut columns = Vec::<Vec<Tensor>>::new();
        for example in 0..self.size {
            let pick = |(input, &mapped): (&Tensor, &bool)| {
                if mapped { input.select(0, example as isize) } else { Ok(input.clone()) }
            };
            let results = function(&self.inputs.iter().zip(self.mapped).map(pick).collect::<Result<Vec<_>>>()?)?;
            columns.resize(results.len(), Vec::new());
            columns.iter_mut().zip(results).for_each(|(column, result)| column.push(result));
        }
        columns.iter().map(|column| Tensor::stack(&refs(column), 0)).collect()
    }
}
