//! Convolution, pooling and resizing, where the records do not reach: edges, refusals and compiled steps.

use gannet::{ConvOptions, Dtype, ErrorKind, Interpolation, PoolOptions, Result, Tensor, compile, grad, randn_f32};

fn ones(shape: &[usize]) -> Tensor {
    Tensor::ones(shape, Dtype::F32).unwrap()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

#[test]
fn empty_batches_and_channels_give_values_and_zero_gradients() -> Result<()> {
    let (x, w, b) = (
        ones(&[0, 2, 5, 5]).with_requires_grad(),
        ones(&[2, 2, 3, 3]).with_requires_grad(),
        ones(&[2]).with_requires_grad(),
    );
    let y = x.conv2d(&w, Some(&b), ConvOptions::default())?.conv_transpose2d(&w, Some(&b), ConvOptions::default())?;
    let y = y.max_pool2d(PoolOptions::new([2, 2]))?.interpolate([3, 4], Interpolation::Bilinear, false)?;
    assert_eq!(y.shape(), [0, 2, 3, 4]);
    let grads = grad(&y.sum(None, false)?, &[&x, &w, &b])?;
    assert_eq!((grads[0].shape(), values(&grads[1]), values(&grads[2])), (x.shape(), vec![0.0; 36], vec![0.0; 2]));

    let only_bias = ones(&[1, 0, 3]).conv1d(&ones(&[2, 0, 2]), Some(&b), ConvOptions::default())?;
    assert_eq!(values(&only_bias), [1.0; 4]);
    assert_eq!(values(&grad(&only_bias.sum(None, false)?, &[&b])?[0]), [2.0; 2]);
    Ok(())
}

#[test]
fn the_batch_axis_may_be_left_out() -> Result<()> {
    let (x, w, options) =
        (randn_f32(&[2, 5, 4], 1)?, randn_f32(&[3, 2, 2, 2], 2)?, ConvOptions::default().stride([2, 1]));
    let y = x.conv2d(&w, None, options)?;
    assert_eq!((y.shape(), values(&y)), (&[3, 2, 3][..], values(&x.unsqueeze(0)?.conv2d(&w, None, options)?)));
    assert_eq!(ones(&[2, 5]).conv_transpose1d(&ones(&[2, 3, 2]), None, ConvOptions::default())?.shape(), [3, 6]);
    Ok(())
}

#[test]
fn senseless_options_are_errors_that_name_the_op() {
    let (x, w, plain, pool) =
        (ones(&[1, 2, 4, 4]), ones(&[2, 2, 3, 3]), ConvOptions::default(), PoolOptions::new([2, 2]));
    let most = i32::MAX as usize;
    let refused = |op: &str, result: Result<Tensor>| {
        let error = result.expect_err(op);
        assert!(error.op() == op && error.kind() != ErrorKind::Unsupported, "{error}");
    };
    for options in [
        plain.stride([0, 1]),
        plain.stride([1, usize::MAX]),
        plain.padding([usize::MAX, 0]),
        plain.padding([most, most]),
        plain.dilation([0, 1]),
        plain.dilation([most, most]),
        plain.groups(0),
        plain.groups(3),
        plain.groups(usize::MAX),
        plain.output_padding([1, 0]),
        plain.output_padding([0, usize::MAX]),
    ] {
        refused("conv2d", x.conv2d(&w, None, options));
        refused("conv_transpose2d", x.conv_transpose2d(&w, None, options));
    }
    refused("conv2d", x.conv2d(&w, Some(&ones(&[3])), plain));
    refused("conv2d", x.conv2d(&ones(&[2, 2, 0, 1]), None, plain));
    refused("conv2d", x.conv2d(&ones(&[2, 2, 3]), None, plain));
    refused("conv2d", x.conv2d(&w.cast(Dtype::F64).unwrap(), None, plain));
    refused("conv1d", x.conv1d(&w, None, ConvOptions::default()));
    for options in [
        PoolOptions::new([0, 1]),
        PoolOptions::new([5, 1]),
        PoolOptions::new([usize::MAX, 1]),
        pool.stride([1, 0]),
        pool.stride([usize::MAX, 1]).ceil_mode(true),
        pool.padding([2, 0]),
        pool.padding([0, usize::MAX]),
    ] {
        refused("max_pool2d", x.max_pool2d(options));
        refused("avg_pool2d", x.avg_pool2d(options));
    }
    for size in [[0, 1], [usize::MAX, 1], [1 << 28, 1 << 28]] {
        refused("adaptive_avg_pool2d", x.adaptive_avg_pool2d(size));
        refused("interpolate", x.interpolate(size, Interpolation::Nearest, false));
    }
    refused("interpolate", x.interpolate([2, 2], Interpolation::Nearest, true));
    refused("max_pool2d", ones(&[1, 2, 0, 4]).max_pool2d(pool.padding([1, 1])));
    refused("avg_pool2d", x.cast(Dtype::I32).unwrap().avg_pool2d(pool));
}

#[test]
fn a_window_of_any_size_costs_only_the_cells_that_it_holds() -> Result<()> {
    let (x, most) = (Tensor::from_slice(&[1, 2, 2], &[1.0f32, 4.0, 2.0, 1.0])?, i32::MAX as usize);
    let options = PoolOptions::new([most; 2]).padding([most / 2; 2]).count_include_pad(false);
    assert_eq!((values(&x.max_pool2d(options)?), values(&x.avg_pool2d(options)?)), (vec![4.0], vec![2.0]));
    Ok(())
}

#[test]
fn the_mean_of_a_long_row_does_not_drift() -> Result<()> {
    let mean = Tensor::full(&[1, 1, 1 << 20], 0.1, Dtype::F32)?.adaptive_avg_pool2d([1, 1])?;
    assert!((values(&mean)[0] - 0.1).abs() < 3e-6, "{:?}", values(&mean));
    Ok(())
}

#[test]
fn a_compiled_network_has_the_eager_values_and_masks_gradients_at_the_pooled_size() -> Result<()> {
    let step = |inputs: &[&Tensor]| {
        let [x, first, bias, second] = [0, 1, 2, 3].map(|index| inputs[index].detach().with_requires_grad());
        let same = ConvOptions::default().padding([1, 1]);
        let hidden = x.conv2d(&first, Some(&bias), same)?.relu()?.max_pool2d(PoolOptions::new([2, 2]))?;
        let overlapping = PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]);
        let y = hidden.conv2d(&second, None, same)?.add(&hidden)?.relu()?.max_pool2d(overlapping)?;
        Ok([vec![y.detach()], grad(&y.sin()?.sum(None, false)?, &[&x, &first, &bias, &second])?].concat())
    };
    let shapes: [&[usize]; 4] = [&[5, 3, 31, 29], &[32, 3, 3, 3], &[32], &[32, 32, 3, 3]];
    let inputs = shapes.iter().zip(1..).map(|(shape, seed)| randn_f32(shape, seed)).collect::<Result<Vec<_>>>()?;
    let (compiled, arguments) = (compile(step), inputs.iter().collect::<Vec<_>>());
    for (found, expected) in compiled.call(&arguments)?.iter().zip(step(&arguments)?) {
        assert!(values(found) == values(&expected), "{:?} differs", expected.shape());
    }
    let plan = compiled.plan(&arguments)?.to_string();
    let is_full_size_mask = |line: &str| line.contains("relu_backward") && line.contains("[5, 32, 31, 29]");
    assert!(
        plan.contains("conv2d+relu") && plan.contains("relu_backward") && !plan.lines().any(is_full_size_mask),
        "{plan}"
    );
    Ok(())
}

#[test]
fn an_output_of_a_convolution_depends_on_its_own_window_alone() -> Result<()> {
    let same = ConvOptions::default().padding([1, 1]);
    let (mut x, w) = (randn_f32(&[2, 64, 24, 24], 0)?, randn_f32(&[64, 64, 3, 3], 1)?);
    let both = |x: &Tensor| Tensor::cat(&[&x.conv2d(&w, None, same)?, &x.conv_transpose2d(&w, None, same)?], 0);
    let clean = values(&both(&x)?);
    for (row, column, value) in [(8, 8, 1e10f32), (9, 10, 3.0), (0, 23, -1e30), (15, 5, f32::INFINITY)] {
        let old = x.get::<f32>(&[0, 5, row, column])?;
        x.set(&[0, 5, row, column], value)?;
        for (at, (found, clean)) in values(&both(&x)?).into_iter().zip(&clean).enumerate() {
            let reads_it = (at as isize / 24 % 24 - row).abs() <= 1 && (at as isize % 24 - column).abs() <= 1;
            assert!(reads_it || found == *clean, "{value} at {row}, {column} reached output {at}");
        }
        x.set(&[0, 5, row, column], old)?;
    }
    Ok(())
}

/// A 3 by 3 convolution's result, and its gradients under `weighting`.
fn convolved(x: &Tensor, w: &Tensor, weighting: &Tensor, dtype: Dtype) -> Result<Vec<Tensor>> {
    let (x, w) = (x.cast(dtype)?.with_requires_grad(), w.cast(dtype)?.with_requires_grad());
    let y = x.conv2d(&w, None, ConvOptions::default().padding([1, 1]))?;
    let mut results = grad(&y.mul(&weighting.cast(dtype)?)?.sum(None, false)?, &[&x, &w])?;
    results.push(y);
    results.iter().map(|result| result.cast(Dtype::F64)).collect()
}

#[test]
fn a_convolution_of_small_integers_is_exact_and_so_are_its_gradients() -> Result<()> {
    let generator = gannet::Generator::new(0);
    let draw = |shape: &[usize]| generator.integers(shape, -8, 9);
    let (x, w, weighting) = (draw(&[2, 64, 23, 24])?, draw(&[48, 64, 3, 3])?, draw(&[2, 48, 23, 24])?);
    let wide = convolved(&x, &w, &weighting, Dtype::F64)?;
    for (found, wanted) in convolved(&x, &w, &weighting, Dtype::F32)?.iter().zip(wide) {
        assert!(found.to_vec_f64()? == wanted.round()?.to_vec_f64()?);
    }
    Ok(())
}

#[test]
fn a_huge_pixel_spoils_no_gradient_of_a_tap_that_never_reads_it() -> Result<()> {
    let (mut x, w, weighting) =
        (randn_f32(&[2, 64, 24, 24], 0)?, ones(&[64, 64, 3, 3]), randn_f32(&[2, 64, 24, 24], 1)?);
    let first_taps = |x: &Tensor| convolved(x, &w, &weighting, Dtype::F32)?[1].narrow(3, 0, 1)?.flatten();
    let clean = first_taps(&x)?;
    // The first column of taps reads the padding on the left in place of the last column of pixels.
    x.set(&[0, 0, 8, 23], 1e10f32)?;
    assert!(first_taps(&x)?.sub(&clean)?.abs()?.amax(0, false)?.item::<f64>()? < 1e-3);
    Ok(())
}
