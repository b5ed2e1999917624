//! Elementwise ops that a plan runs inside a product or a convolution.

use gannet::Dtype::{BF16, F32, I32};
use gannet::{ConvOptions, Result, Tensor, Var, compile};

use crate::support::{agree, agree_exactly, assert_same, random, tracked};

#[test]
fn a_layer_and_its_activation_are_one_step() -> Result<()> {
    let device = device!(Ok(()));
    let x = random(&[20, 20], F32, 0).to(device)?;
    let layer = compile(|x| Ok(vec![x[0].matmul(x[0])?.tanh()?.add(x[0])?]));
    assert_eq!(layer.plan(&[&x])?.num_steps(), 1);
    Ok(())
}

#[test]
fn after_products_of_each_size_class() {
    // Tiles, parts of the depth, few rows, few columns, and no depth.
    for [m, k, n] in [[65, 33, 67], [20, 1100, 24], [1, 2100, 70], [90, 40, 3], [9, 0, 9]] {
        let inputs = tracked(F32, [&[m, k], &[k, n], &[n], &[n, m]]);
        agree(&format!("{m} by {k} by {n}"), &inputs, |x| {
            x[0].linear(&x[1], Some(&x[2]))?.mul_scalar(0.1)?.tanh()?.mul(&x[3].t()?)?.add(&x[2])
        });
    }
    let integers = [0, 1].map(|seed| random(&[2, 17, 17], I32, seed));
    agree_exactly("integers", &integers, |x| x[0].matmul(&x[1])?.sub(&x[1])?.lt_scalar(40_000.0));
}

#[test]
fn short_and_long_functions_follow_a_product() {
    let functions: [fn(&Tensor) -> Result<Tensor>; 5] =
        [Tensor::gelu_erf, Tensor::silu, Tensor::exp, Tensor::sin, Tensor::cos];
    for (number, function) in functions.into_iter().enumerate() {
        agree(&format!("function {number}"), &tracked(F32, [&[40, 16], &[16, 40]]), |x| function(&x[0].matmul(&x[1])?));
    }
}

#[test]
fn a_residual_is_added_in_each_dtype_and_wherever_it_lies() {
    for (dtype, offset) in [(F32, 0), (F32, 1), (BF16, 0)] {
        let inputs = [&[24, 16][..], &[16, 32], &[32], &[24 * 32 + 1]].map(|shape| random(shape, dtype, 0));
        agree(&format!("{dtype} from {offset}"), &inputs, |x| {
            x[3].narrow(0, offset, 24 * 32)?.reshape(&[24, 32])?.add(&x[0].linear(&x[1], Some(&x[2]))?)
        });
    }
}

#[test]
fn a_half_product_is_rounded_before_its_epilogue() {
    // Whole numbers, so that only the rounding of the product can differ.
    let inputs = [0, 1].map(|seed| random(&[65, 65], I32, seed).cast(BF16).unwrap());
    agree_exactly("bf16", &inputs, |x| x[0].matmul(&x[1])?.cast(F32)?.add_scalar(1.0));
}

#[test]
fn after_convolutions_and_their_transposes() {
    let plain = ConvOptions::default();
    let inputs = tracked(F32, [&[2, 12, 9, 8], &[12, 12, 3, 3], &[12]]);
    agree("residual", &inputs, |x| x[0].conv2d(&x[1], Some(&x[2]), plain.padding([1, 1]))?.add(&x[0])?.tanh());
    for options in [plain, plain.stride([2, 4])] {
        agree("transposed", &inputs, |x| x[0].conv_transpose2d(&x[1], Some(&x[2]), options)?.tanh());
    }
}

#[test]
fn a_product_or_its_epilogue_may_be_a_vars_new_value() -> Result<()> {
    let device = device!(Ok(()));
    let run = |device| -> Result<[Tensor; 3]> {
        let [x, first, second] = [0, 1, 2].map(|seed| random(&[24, 24], F32, seed).to(device).unwrap());
        let (product, total) = (Var::frozen(first), Var::frozen(second));
        let step = compile(|x| {
            let square = x[0].matmul(x[0])?;
            product.set(&square)?;
            total.set(&total.get().add(&x[0].t()?.matmul(x[0])?)?)?;
            Ok(vec![square.tanh()?])
        });
        step.call(&[&x])?;
        Ok([step.call(&[&x])?.remove(0), product.get(), total.get()])
    };
    for (found, expected) in run(device)?.iter().zip(run(gannet::Device::Cpu)?) {
        assert_same("state", device, found, &expected, false);
    }
    Ok(())
}
