//! Graphs built by hand.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gannet::graph::{Executor, Graph, GraphError, Kernel, KernelRegistry, NodeId, OpKind};
use gannet::{Dtype, Error, ErrorKind, Result, Tensor, grad};

fn tensor(shape: &[usize], data: &[f32]) -> Tensor {
    Tensor::from_slice(shape, data).unwrap()
}

/// `relu(a @ b) + relu(a @ b)`, with the product written twice.
fn layer() -> (Graph, [NodeId; 3]) {
    let mut graph = Graph::new();
    let (a, b) = (graph.input_node(vec![1, 2]), graph.input_node(vec![2, 2]));
    let [left, right] = [(); 2].map(|()| graph.matmul(a, b).and_then(|product| graph.relu(product)).unwrap());
    let sum = graph.add(left, right).unwrap();
    graph.set_output_node(sum).unwrap();
    (graph, [a, b, sum])
}

fn operands(a: NodeId, b: NodeId) -> Vec<(NodeId, Tensor)> {
    vec![(a, tensor(&[1, 2], &[1., 2.])), (b, tensor(&[2, 2], &[3., -4., 5., -6.]))]
}

struct Closure<F>(F);

impl<F: Fn(&[&Tensor], &mut Tensor) -> Result<()> + Send + Sync> Kernel for Closure<F> {
    fn compute(&self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()> {
        (self.0)(inputs, output)
    }
}

fn with_relu(kernel: impl Fn(&[&Tensor], &mut Tensor) -> Result<()> + Send + Sync + 'static) -> Executor {
    let mut registry = KernelRegistry::default();
    assert!(registry.register(OpKind::ReLU, Box::new(Closure(kernel))).is_some());
    Executor::new(registry)
}

#[test]
fn a_graph_runs_at_any_float_width() -> Result<()> {
    let ((graph, [a, b, sum]), executor) = (layer(), Executor::default());
    assert_eq!(graph.topo_sort()?, graph.nodes().map(|node| node.id).collect::<Vec<_>>());
    assert_eq!((graph.node(sum)?.op, &graph.node(sum)?.shape, graph.inputs()), (OpKind::Add, &vec![1, 2], &[a, b][..]));
    for dtype in [Dtype::F32, Dtype::F64, Dtype::BF16] {
        let inputs = operands(a, b).into_iter().map(|(id, x)| (id, x.cast(dtype).unwrap())).collect();
        let result = &executor.execute(&graph, inputs)?[&sum];
        assert_eq!((result.dtype(), result.cast(Dtype::F32)?.to_vec::<f32>()?), (dtype, vec![26., 0.]));
    }
    assert_eq!(executor.plan(&graph, operands(a, b))?.num_steps(), 1);
    Ok(())
}

#[test]
fn a_refused_edit_changes_nothing() {
    let ((mut graph, [a, b, _]), (_, [foreign, ..])) = (layer(), layer());
    let (flags, huge) = (graph.typed_input(vec![1, 2], Dtype::Bool), graph.input_node(vec![usize::MAX; 9]));
    let before = graph.to_string();
    assert_eq!([graph.add(a, b), graph.matmul(b, a), graph.relu(huge)], [Err(GraphError::ShapeMismatch); 3]);
    assert_eq!([graph.relu(foreign), graph.add(a, foreign)], [Err(GraphError::InvalidNodeId); 2]);
    assert_eq!(
        (graph.set_output_node(foreign), graph.relu(flags)),
        (Err(GraphError::InvalidNodeId), Err(GraphError::DtypeMismatch))
    );
    assert!(graph.call("bad", &[a], |x| x[0].reshape(&[3])).is_err() && graph.gradients(a, &[b]).is_err());
    assert_eq!(graph.to_string(), before);
}

#[test]
fn execute_tells_its_errors_apart() {
    let ((graph, [a, b, sum]), (_, [foreign, ..])) = (layer(), layer());
    let (good, x) = (operands(a, b), tensor(&[1, 2], &[1., 2.]));
    let and = |id| [good.clone(), vec![(id, x.clone())]].concat();
    let failing = with_relu(|_, _| Err(Error::new(ErrorKind::Domain, "mine", "no")));
    let cases = [
        (Executor::default(), good[..1].to_vec(), "input %1 is missing"),
        (Executor::default(), and(a), "input %0 is bound twice"),
        (Executor::default(), and(foreign), "is unknown"),
        (Executor::default(), and(sum), "node %6 is not an input"),
        (Executor::default(), vec![(a, x.clone()), (b, x.clone())], "input %1 has the wrong shape: [1, 2], not [2, 2]"),
        (Executor::new(KernelRegistry::new()), good.clone(), "no kernel is registered for MatMul, which node %2"),
        (failing, good.clone(), "the ReLU kernel failed at node %3: mine: no"),
        (with_relu(|_, _| panic!("on purpose")), good.clone(), "it panicked"),
        (
            with_relu(|_, out| Tensor::scalar(1f32).map(|wrong| *out = wrong)),
            good.clone(),
            "f32[] in place of f32[1, 2]",
        ),
    ];
    for (executor, inputs, expected) in cases {
        let error = executor.execute(&graph, inputs).unwrap_err();
        assert!(error.message().contains(expected), "{error}");
    }
}

#[test]
fn a_users_kernel_runs_for_every_node_every_time() -> Result<()> {
    let ((mut graph, [a, b, sum]), calls) = (layer(), Arc::new(AtomicUsize::new(0)));
    let constant = graph.constant(&tensor(&[1], &[1.]));
    graph.relu(constant)?;
    let counter = calls.clone();
    let executor = with_relu(move |inputs, output| {
        counter.fetch_add(1, Relaxed);
        assert!(output.as_slice::<f32>()?.iter().all(|&x| x == 0.0));
        inputs[0].neg().map(|negated| *output = negated)
    });
    for _ in 0..2 {
        assert_eq!(executor.execute(&graph, operands(a, b))?[&sum].to_vec::<f32>()?, [-26., 32.]);
    }
    assert_eq!(calls.load(Relaxed), 6);
    Ok(())
}

#[test]
fn functions_take_named_dimensions_and_gradients() -> Result<()> {
    let mut graph = Graph::new();
    let (x, y) = (graph.input_node(vec![1]), graph.input_node(vec![1]));
    [x, y].into_iter().try_for_each(|input| graph.name_dimension(input, 0, "batch"))?;
    let loss = graph.call("loss", &[x, y], |v| v[0].pow_scalar(3.0)?.mul(v[1])?.mean(None, false))?;
    let slope = graph.gradients(loss, &[x])?[0];
    let total = graph.call("total", &[slope], |v| v[0].sum(None, false))?;
    let curvature = graph.gradients(total, &[x, y])?;
    [loss, slope, curvature[0], curvature[1]].into_iter().try_for_each(|id| graph.set_output_node(id))?;

    let (executor, xs, ys) = (Executor::default(), tensor(&[2], &[1., 2.]), tensor(&[2], &[2., 2.]));
    let results = executor.execute(&graph, vec![(x, xs.clone()), (y, ys.clone())])?;
    let got = graph.ordered_outputs().iter().map(|id| results[id].to_vec::<f32>()).collect::<Result<Vec<_>>>()?;
    assert_eq!(got, [vec![9.], vec![3., 12.], vec![6., 12.], vec![1.5, 6.]]);
    let tracked = ys.with_requires_grad();
    let results = executor.execute(&graph, vec![(x, xs.clone()), (y, tracked.clone())])?;
    assert_eq!(grad(&results[&loss], &[&tracked])?[0].to_vec::<f32>()?, [0.5, 4.]);
    let error = executor.execute(&graph, vec![(x, xs), (y, tensor(&[1], &[1.]))]).unwrap_err();
    assert!(error.message().contains("\"batch\" is already 2"), "{error}");
    Ok(())
}

#[test]
fn names_stay_text_when_printed() -> Result<()> {
    let mut graph = Graph::new();
    let x = graph.input_node(vec![2]);
    graph.name_dimension(x, 0, "\"]; a -> b\n")?;
    let y = graph.call("\\\"]; n0 -> n9 [label=\"&lt;\n", &[x], |v| v[0].exp())?;
    graph.set_output_node(y)?;
    assert_eq!(graph.to_string().lines().count(), 3);
    let dot = graph.to_dot();
    assert!(dot.lines().all(|line| [0, 2].contains(&line.matches('"').count())) && dot.lines().count() == 8, "{dot}");
    Ok(())
}

#[test]
fn a_long_graph_needs_little_stack() {
    let run = || -> Result<()> {
        let mut graph = Graph::new();
        let x = graph.input_node(vec![1]);
        let last = (0..20_000).try_fold(x, |sum, _| graph.add(sum, x))?;
        graph.set_output_node(last)?;
        assert_eq!(
            Executor::default().execute(&graph, vec![(x, tensor(&[1], &[1.]))])?[&last].item::<f32>()?,
            20_001.0
        );
        Ok(())
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(run).unwrap().join().unwrap().unwrap();
}
