//! ONNX models: inspected, loaded, run on small inputs, and differentiated.

mod mutate;
mod seeds;

use conformance::array::Layout;
use conformance::evaluate::refs;
use conformance::sample::Random;
use gannet::onnx::{Dimension, LoadOptions, Model, Port, Trainable, inspect, load_tensor};
use gannet::{Dtype, ErrorKind, Result, Tensor, grad};

pub use mutate::mutated;
pub use seeds::seeds;

use crate::dice::small_numbers;
use crate::files::written;

/// Larger inputs are not made, and larger outputs are not read.
const MOST_ELEMENTS: usize = 1 << 13;

pub fn run(input: &[u8]) -> Result<()> {
    let (path, options) = (written("model.onnx", input), LoadOptions::default().max_iterations(32));
    written("data", &[1; 256]);
    _ = load_tensor(&path);
    _ = format!("{:?}", inspect(&path)?);
    let model = Model::load_with(&path, options)?;
    let mut random = Random(input.len() as u64);
    let open = random.pick(&[2, 2, 3, 1, 0]);
    let inputs = model.inputs().iter().map(|port| input_for(port, open, &mut random));
    let Some(inputs) = inputs.collect::<Option<Vec<_>>>() else { return Ok(()) };
    let planned = model.call(&refs(&inputs));

    // A trainable model runs node by node.
    let leaves: Vec<_> = inputs.iter().map(Tensor::with_requires_grad).collect();
    let outputs = Trainable::load_with(&path, options)?.call(&refs(&leaves))?;
    let describe = |outputs: &[Tensor]| Vec::from_iter(outputs.iter().map(|y| (y.dtype(), y.shape().to_vec())));
    match planned {
        Ok(planned) => assert_eq!(describe(&planned), describe(&outputs), "shapes: planned and node by node"),
        Err(error) => assert_eq!(error.kind(), ErrorKind::OutOfMemory, "planning: only the plan fails: {error}"),
    }
    let leaves: Vec<_> = leaves.iter().filter(|x| x.requires_grad()).collect();
    for output in outputs.iter().filter(|y| y.requires_grad() && y.numel() <= MOST_ELEMENTS).take(2) {
        grad(&output.sum(None, false)?, &leaves)?;
    }
    Ok(())
}

/// Axes that the model leaves open get the length `open`.
fn input_for(port: &Port, open: usize, random: &mut Random) -> Option<Tensor> {
    let length = |dimension: &Dimension| if let Dimension::Fixed(len) = *dimension { len } else { open };
    let shape = port.shape.as_ref().map_or(vec![open; 2], |shape| shape.iter().map(length).collect());
    shape.iter().try_fold(1usize, |count, &len| count.checked_mul(len.max(1)).filter(|&n| n <= MOST_ELEMENTS))?;
    small_numbers(port.dtype.unwrap_or(Dtype::F32), &shape, random).tensor(Layout::Packed).ok()
}
