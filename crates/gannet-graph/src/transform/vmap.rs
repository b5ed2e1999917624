//! Mapping a function over an axis, by rewriting its graph.

use gannet_core::ir::{self, Argument, Batch, Function, Region, RegionKind, with_axis_first};
use gannet_core::ops::split_generator;
use gannet_core::{Result, Tensor, Var, ensure, error};

use crate::refs;

const OP: &str = "vmap";

/// Applies `function`, written for one example, to a whole batch at once.
///
/// `axes` has one entry per input: the axis that holds the examples, or `None` for an input that they all share.
/// Every result has the examples on its first axis. The function is traced once and each of its ops is replaced by
/// a batched one, so it can hold `grad`, and can itself be differentiated, mapped and compiled. It can read `Var`s
/// but not update them. Each example draws random numbers of its own, from a generator that one draw seeds.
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
    map(&function, inputs, axes)
}

fn map(function: &Function, inputs: &[&Tensor], axes: &[Option<isize>]) -> Result<Vec<Tensor>> {
    ensure!(inputs.len() == axes.len(), Shape, OP, "{} axes were given for {} inputs", axes.len(), inputs.len());
    let leading = |(&input, axis): (&&Tensor, &Option<isize>)| {
        axis.map_or(Ok(input.clone()), |axis| with_axis_first(input, axis))
    };
    let mut inputs = inputs.iter().zip(axes).map(leading).collect::<Result<Vec<_>>>()?;
    let mut mapped: Vec<_> = axes.iter().map(Option::is_some).collect();
    let mut sizes = inputs.iter().zip(&mapped).filter(|(_, mapped)| **mapped).map(|(x, _)| ir::spec(x).lengths()[0]);
    let size = sizes.next().ok_or_else(|| error!(Shape, OP, "no input has an axis to map over"))?;
    if let Some(other) = sizes.find(|other| other.example() != size.example()) {
        return Err(error!(Shape, OP, "the mapped axes have lengths {} and {}", size.example(), other.example()));
    }

    let region = trace(function, Batch { inputs: &refs(&inputs), mapped: &mapped, size }.example_arguments()?)?;
    for generator in &region.state {
        inputs.push(split_generator(generator, size)?);
        mapped.push(true);
    }
    let func = region.func.returning(&region.func.results[..region.result_count()]);
    let results = Batch { inputs: &refs(&inputs), mapped: &mapped, size }.call_with(&func, &region.captures)?;
    region.switches.iter().for_each(|(flag, value)| flag.set(*value));
    Ok(results)
}

/// The function of one example, whose last arguments are the states of the generators that it draws from.
fn trace(function: &Function, mut arguments: Vec<Argument>) -> Result<Region> {
    let mut generators = Vec::<Var>::new();
    loop {
        let region = ir::region(OP, RegionKind::Map, &arguments, &generators, function)?;
        if region.state.len() == generators.len() {
            return Ok(region);
        }
        for var in &region.state[generators.len()..] {
            let fix = "return the new value, and update it outside";
            ensure!(ir::is_generator(var), Graph, OP, "a mapped function cannot update {var:?}; {fix}");
            arguments.push(Argument::like(&var.get()));
        }
        generators = region.state;
    }
}
