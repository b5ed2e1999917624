//! Tensors on a device: moving, reading, writing, and what goes wrong.

use gannet::Dtype::{F32, I64};
use gannet::graph::{Executor, Graph, Kernel, KernelRegistry, OpKind};
use gannet::*;

use crate::support::{agree, assert_same, has_f64, random};

#[test]
fn values_and_gradients_cross_between_devices() -> Result<()> {
    let device = device!(Ok(()));
    let x = random(&[3, 4], F32, 0).with_requires_grad();
    let there = x.t()?.to(device)?;
    assert_eq!((there.device(), there.shape()), (device, &[4, 3][..]));
    assert_eq!(there.to_string(), x.t()?.to_string());
    assert_eq!(there.get::<f32>(&[-1, 1])?, x.get::<f32>(&[1, 3])?);
    let gradient = grad(&there.square()?.sum(None, false)?, &[&x])?.remove(0);
    assert_same("gradient", Device::Cpu, &gradient, &x.mul_scalar(2.0)?, true);
    assert_eq!(device.to_string().parse::<Device>()?, device);
    assert!(devices().iter().any(|info| info.device == device));
    Ok(())
}

#[test]
fn new_tensors_go_to_the_default_device_or_beside_their_model() -> Result<()> {
    let device = device!(Ok(()));
    let makers: [fn() -> Result<Tensor>; 6] = [
        || Tensor::from_slice(&[3], &[1u8, 2, 3]),
        || Tensor::full(&[5], 2.5, Dtype::BF16),
        || Tensor::eye(3, I64),
        || Tensor::arange(1.0, 9.0, 2.0, Dtype::I32),
        || Tensor::linspace(0.0, 1.0, 4, F32),
        || Tensor::zeros(&[0, 2], F32),
    ];
    for make in makers {
        let made = with_default_device(device, make)?;
        assert_same("made", device, &made, &make()?, true);
        assert_same("alike", device, &made.ones_like()?, &make()?.ones_like()?, true);
    }
    assert_eq!(default_device(), Device::Cpu);
    Ok(())
}

#[test]
fn a_unique_tensor_is_written_in_place() -> Result<()> {
    let device = device!(Ok(()));
    let write = |device| -> Result<Tensor> {
        let mut x = Tensor::zeros(&[2, 3], Dtype::F16)?.to(device)?;
        x.fill(2)?;
        x.set(&[1, -1], 7.0)?;
        x.mul_assign(&Tensor::arange(0.0, 3.0, 1.0, Dtype::F16)?.to(device)?)?;
        x.add_scalar_assign(0.5)?;
        let _other = x.clone();
        assert_eq!(x.fill(0).unwrap_err().kind(), ErrorKind::NotUnique);
        Ok(x)
    };
    assert_same("written", device, &write(device)?, &write(Device::Cpu)?, true);
    Ok(())
}

#[test]
fn what_cannot_be_done_is_an_error() -> Result<()> {
    let device = device!(Ok(()));
    let (here, mut there) = (random(&[2, 2], F32, 0), random(&[2, 2], F32, 0).to(device)?);
    let compiled = compile(|x| Ok(vec![x[0].add(x[1])?])).call(&[&here, &there]).map(drop);
    for mixed in [here.add(&there).map(drop), there.matmul(&here).map(drop), there.add_assign(&here), compiled] {
        let error = mixed.unwrap_err();
        assert!(error.kind() == ErrorKind::Device && error.message().contains(&device.to_string()), "{error}");
    }
    assert_eq!(there.as_slice::<f32>().unwrap_err().kind(), ErrorKind::Device);
    let huge = with_default_device(device, || Tensor::zeros(&[1 << 31], Dtype::U8));
    assert_eq!(huge.unwrap_err().kind(), ErrorKind::OutOfMemory);
    let complex = with_default_device(device, || Tensor::zeros(&[1 << 30], Dtype::C64)).unwrap_err();
    assert!(complex.message().contains("a tensor on a GPU has at most"), "{complex}");
    if !has_f64(device) {
        let error = there.cast(Dtype::F64).unwrap_err();
        assert!(error.kind() == ErrorKind::Unsupported && error.message().contains("no f64"), "{error}");
    }
    assert_same("afterwards", device, &there, &here, true);
    Ok(())
}

#[test]
fn a_kernels_complaint_reaches_whoever_reads_its_result() -> Result<()> {
    let device = device!(Ok(()));
    let (zero, fine) = (Tensor::zeros(&[3], I64)?.to(device)?, Tensor::ones(&[3], I64)?.to(device)?);
    let spoiled = std::thread::scope(|scope| scope.spawn(|| fine.floor_div(&zero)?.neg()).join().unwrap())?;
    assert_eq!(fine.neg()?.to_vec_i64()?, [-1; 3]);
    let error = spoiled.to_vec_i64().unwrap_err();
    assert_eq!((error.kind(), error.op()), (ErrorKind::Domain, "floor_div"), "{error}");

    fine.index_select(0, &Tensor::from_slice(&[1], &[-(5i64 << 32)])?.to(device)?)?;
    let error = device.synchronize().unwrap_err();
    assert!(error.kind() == ErrorKind::Index && error.message().contains("[3], [1]: index -21474836480"), "{error}");
    device.synchronize()
}

#[test]
fn a_tensor_larger_than_a_binding_works() -> Result<()> {
    let device = device!(Ok(()));
    let (rows, columns) = (33_001, 1024);
    let x = Tensor::arange(0.0, (rows * columns) as f64, 1.0, Dtype::I32)?.reshape(&[rows, columns])?;
    let there = x.to(device)?;
    let ends = |x: &Tensor| x.add(&x.flip(&[0])?)?.sub(&x.select(0, -1)?)?.slice(s![..;1000, ..;100])?.to_contiguous();
    assert_same("large", device, &ends(&there)?, &ends(&x)?, true);
    assert!(there.to(Device::Cpu)?.as_slice::<i32>()? == x.as_slice::<i32>()?);
    Ok(())
}

#[test]
fn a_plan_may_cross_devices_many_times() {
    let device = device!();
    agree("there and back", &[random(&[5, 7], F32, 1).with_requires_grad()], |x| {
        let (home, side) = (x[0].device(), x[0].narrow(1, 1, 4)?);
        let away = side.exp()?.t()?.to(Device::Cpu)?.sin()?.add(&side.to(Device::Cpu)?.t()?)?;
        away.to(home)?.mul(&side.exp()?.t()?)?.to(Device::Cpu)?.square()?.to(home)
    });
    let there = compile(|x| Ok(vec![x[0].to(device)?.exp()?.neg()?]));
    assert_eq!(there.plan(&[&random(&[3], F32, 2)]).unwrap().num_steps(), 2);
}

#[test]
fn a_plan_serves_arguments_anywhere_in_their_memory() -> Result<()> {
    let device = device!(Ok(()));
    let (whole, double) = (random(&[9, 35], Dtype::U8, 3), compile(|x| Ok(vec![x[0].add(x[0])?])));
    let there = whole.to(device)?;
    for row in 0..9 {
        let found = double.call(&[&there.select(0, row)?])?.remove(0);
        assert_same("row", device, &found, &whole.select(0, row)?.mul_scalar(2.0)?, true);
    }
    Ok(())
}

#[test]
fn a_users_kernel_gets_tensors_on_the_device() -> Result<()> {
    struct Square;
    impl Kernel for Square {
        fn compute(&self, inputs: &[&Tensor], output: &mut Tensor) -> Result<()> {
            output.add_assign(&inputs[0].square()?)
        }
    }
    let device = device!(Ok(()));
    let (mut graph, mut registry) = (Graph::new(), KernelRegistry::default());
    registry.register(OpKind::ReLU, Box::new(Square));
    let input = graph.input_node(vec![4]);
    let sum = graph.add(input, input)?;
    let squared = graph.relu(sum)?;
    let output = graph.add(squared, sum)?;
    graph.set_output_node(output)?;
    let (executor, x) = (Executor::new(registry), random(&[4], F32, 4));
    let on = |device| Ok::<_, Error>(executor.execute(&graph, vec![(input, x.to(device)?)])?[&output].clone());
    assert_same("graph", device, &on(device)?, &on(Device::Cpu)?, false);
    Ok(())
}

#[test]
fn a_graph_may_capture_tensors_on_the_device() -> Result<()> {
    let device = device!(Ok(()));
    let (x, mut graph) = (random(&[4], F32, 5), Graph::new());
    let (input, there) = (graph.input_node(vec![4]), x.to(device)?);
    let captured = there.clone();
    let output = graph.call("scale", &[input], move |x| x[0].mul(&captured))?;
    graph.set_output_node(output)?;
    assert_same(
        "product",
        device,
        &Executor::default().execute(&graph, vec![(input, there)])?[&output],
        &x.square()?,
        true,
    );
    Ok(())
}
