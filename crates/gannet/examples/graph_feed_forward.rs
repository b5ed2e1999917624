//! A feed-forward network as a graph with a batch of any size, trained through its own gradient nodes.

use gannet::graph::{Executor, Graph};
use gannet::{Result, Tensor, randn_f32};

fn main() -> Result<()> {
    let mut graph = Graph::new();
    let (x, target) = (graph.input_node(vec![1, 2]), graph.input_node(vec![1, 1]));
    graph.name_dimension(x, 0, "batch")?;
    graph.name_dimension(target, 0, "batch")?;
    let weights = [graph.input_node(vec![2, 16]), graph.input_node(vec![16, 1])];
    let hidden = graph.matmul(x, weights[0])?;
    let hidden = graph.relu(hidden)?;
    let prediction = graph.matmul(hidden, weights[1])?;
    let loss = graph.call("mse", &[prediction, target], |v| v[0].sub(v[1])?.square()?.mean(None, false))?;
    graph.set_output_node(loss)?;
    let mut updated = Vec::new();
    for (weight, gradient) in weights.into_iter().zip(graph.gradients(loss, &weights)?) {
        let stepped = graph.call("descend", &[weight, gradient], |v| v[0].sub(&v[1].mul_scalar(0.05)?))?;
        graph.set_output_node(stepped)?;
        updated.push(stepped);
    }

    // The network learns the distance between its two inputs.
    let executor = Executor::default();
    let mut values = [randn_f32(&[2, 16], 1)?.mul_scalar(0.5)?, randn_f32(&[16, 1], 2)?.mul_scalar(0.1)?];
    let mut last_loss = f32::NAN;
    for step in 0..600 {
        let batch = randn_f32(&[32 << (step % 2), 2], 100 + step)?;
        let distance: Tensor = batch.narrow(1, 0, 1)?.sub(&batch.narrow(1, 1, 1)?)?.abs()?;
        let [first, second] = values;
        let outputs = executor
            .execute(&graph, vec![(x, batch), (target, distance), (weights[0], first), (weights[1], second)])?;
        values = [outputs[&updated[0]].clone(), outputs[&updated[1]].clone()];
        last_loss = outputs[&loss].item()?;
        if step % 100 == 0 {
            println!("step {step:3}  loss {last_loss:.5}");
        }
    }
    println!("final loss {last_loss:.5}");
    assert!(last_loss < 0.01);
    Ok(())
}
