//! Normalisations of numbers whose squares overflow.

use gannet::nn::{BatchNorm, Module};
use gannet::{Dtype, Generator, Result, Tensor, compile, grad, grad_tracked, vmap};
use gannet_kernels::settings::{Isa, with_isa, with_threads};

type Norm = fn(&[&Tensor]) -> Result<Tensor>;

/// Of an input, a gain and a bias. Without an `eps` they do not depend on the input's size.
const NORMS: [Norm; 2] =
    [|x| x[0].layer_norm_with(Some(x[1]), Some(x[2]), 0.0), |x| x[0].rms_norm_with(Some(x[1]), 0.0)?.add(x[2])];
/// The same for norms over channels, to which a row is a group of one pixel, a group of two, or a single channel.
const GROUP_NORMS: [Norm; 3] = [
    |x| x[0].group_norm_with(1, Some(x[1]), Some(x[2]), 0.0),
    |x| x[0].unsqueeze(2)?.broadcast_to(&[ROWS, WIDTH, 2])?.group_norm_with(1, Some(x[1]), Some(x[2]), 0.0),
    |x| x[0].unsqueeze(0)?.group_norm(ROWS, 0.0)?.mul(x[1])?.add(x[2]),
];
const ROWS: usize = 70;
const WIDTH: usize = 19;

fn normal(shape: &[usize], seed: u64, dtype: Dtype) -> Tensor {
    Generator::new(seed).normal(shape, 0.0, 1.0, dtype).unwrap()
}

fn values(x: &Tensor) -> Vec<f64> {
    x.cast(Dtype::F64).unwrap().to_vec().unwrap()
}

#[track_caller]
fn assert_close(found: &[Tensor], expected: &[Tensor]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert_eq!(found.shape(), expected.shape());
        for (a, b) in values(found).into_iter().zip(values(expected)) {
            assert!((a - b).abs() <= 1e-4 * b.abs().max(1.0), "{a} is not {b}");
        }
    }
}

/// A factor for each row, which is huge for every seventh.
fn sizes(rows: usize, dtype: Dtype) -> Result<Tensor> {
    let huge = if dtype == Dtype::F64 { 1e200 } else { 1e25 };
    Tensor::from_vec([rows, 1], (0..rows).map(|row| if row % 7 == 3 { huge } else { 1.0 }).collect())?.cast(dtype)
}

/// `norm` of the first input times the fourth, and the gradients of the first three.
fn with_gradients(norm: Norm, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
    let [x, gain, bias] = [0, 1, 2].map(|place| inputs[place].with_requires_grad());
    let y = norm(&[&x.mul(inputs[3])?, &gain, &bias])?;
    let gradients = grad(&y.sin()?.sum(None, false)?, &[&x, &gain, &bias])?;
    Ok([y.detach()].into_iter().chain(gradients).collect())
}

#[test]
fn huge_rows_get_the_results_and_gradients_of_small_ones() -> Result<()> {
    for (norm, dtype) in NORMS.into_iter().chain(GROUP_NORMS).flat_map(|norm| [(norm, Dtype::F32), (norm, Dtype::F64)])
    {
        let (x, sizes) = (normal(&[ROWS, WIDTH], 1, dtype), sizes(ROWS, dtype)?);
        let [gain, bias] = [2, 3].map(|seed| normal(&[WIDTH], seed, dtype));
        let expected = with_gradients(norm, &[&x, &gain, &bias, &sizes.ones_like()?])?;
        let inputs = [&x, &gain, &bias, &sizes];
        for isa in Isa::available() {
            assert_close(&with_isa(isa, || with_gradients(norm, &inputs))?, &expected);
        }
        assert_close(&compile(move |x: &[&Tensor]| with_gradients(norm, x)).call(&inputs)?, &expected);

        let gains = gain.unsqueeze(0)?;
        let mapped = vmap(|x| with_gradients(norm, x), &[&x, &gains, &bias, &sizes], &[None, Some(0), None, None])?;
        assert_close(&mapped.iter().map(|x| x.select(0, 0)).collect::<Result<Vec<_>>>()?, &expected);
    }
    Ok(())
}

#[test]
fn huge_rows_have_second_derivatives() -> Result<()> {
    let (x, sizes) = (normal(&[ROWS, WIDTH], 1, Dtype::F32).with_requires_grad(), sizes(ROWS, Dtype::F32)?);
    let [gain, bias] = [2, 3].map(|seed| normal(&[WIDTH], seed, Dtype::F32));
    for norm in NORMS.into_iter().chain(GROUP_NORMS) {
        let second = |sizes: &Tensor| {
            let loss = norm(&[&x.mul(sizes)?, &gain, &bias])?.sin()?.sum(None, false)?;
            grad(&grad_tracked(&loss, &[&x])?[0].square()?.sum(None, false)?, &[&x])
        };
        assert_close(&second(&sizes)?, &second(&sizes.ones_like()?)?);
    }
    Ok(())
}

#[test]
fn the_neighbours_of_a_huge_row_keep_their_bits_on_any_threads() -> Result<()> {
    let rows = 5003;
    let (x, sizes) = (normal(&[rows, WIDTH], 1, Dtype::F32), sizes(rows, Dtype::F32)?);
    let [gain, bias] = [2, 3].map(|seed| normal(&[WIDTH], seed, Dtype::F32));
    let on = |threads, sizes: &Tensor| {
        let results = with_threads(threads, || with_gradients(NORMS[0], &[&x, &gain, &bias, sizes])).unwrap();
        results.iter().map(values).collect::<Vec<_>>()
    };
    let (alone, small) = (on(1, &sizes), on(1, &sizes.ones_like()?));
    assert!(alone == on(3, &sizes));
    assert_eq!(alone[0][..3 * WIDTH], small[0][..3 * WIDTH]);
    Ok(())
}

#[test]
fn the_largest_numbers_are_normalised() -> Result<()> {
    let x = Tensor::from_vec([2, 2], vec![-f32::MAX, f32::MAX, f32::MAX, f32::MAX])?;
    for x in [&x, &x.mul_scalar(0.75)?.cast(Dtype::BF16)?] {
        assert_eq!(values(&x.layer_norm(1e-5)?), [-1.0, 1.0, 0.0, 0.0]);
        assert_eq!(values(&x.rms_norm(1e-5)?), [-1.0, 1.0, 1.0, 1.0]);
    }
    assert_close(&[x.select(0, 0)?.whiten()?], &[Tensor::from_vec([2], vec![-1f32, 1.0])?]);
    assert!(values(&x.mul_scalar(2.0)?.layer_norm(1e-5)?).iter().all(|y| y.is_nan()));
    Ok(())
}

#[test]
fn huge_channels_of_a_batch_get_the_results_and_gradients_of_small_ones() -> Result<()> {
    let mut layer = BatchNorm::new(ROWS)?;
    layer.eps = 0.0;
    let with_gradient = |inputs: &[&Tensor]| {
        let x = inputs[0].with_requires_grad();
        let y = layer.forward(&x.mul(inputs[1])?.t()?)?;
        Ok(vec![y.detach(), grad(&y.sin()?.sum(None, false)?, &[&x])?.remove(0)])
    };
    let (x, sizes) = (normal(&[ROWS, WIDTH], 1, Dtype::F32), sizes(ROWS, Dtype::F32)?);
    let expected = with_gradient(&[&x, &sizes.ones_like()?])?;
    assert_close(&with_gradient(&[&x, &sizes])?, &expected);
    assert_close(&compile(with_gradient).call(&[&x, &sizes])?, &expected);
    Ok(())
}

#[test]
fn running_statistics_hold_or_give_nan() -> Result<()> {
    let layer = BatchNorm::new(2)?;
    let x = normal(&[100, 2], 1, Dtype::F32).mul(&Tensor::from_vec([2], vec![1e19f32, 1e25])?)?;
    layer.forward(&x)?;
    layer.eval();
    let variance = x.cast(Dtype::F64)?.variance(Some(&[0]), false)?.select(0, 0)?.mul_scalar(0.1 * 100.0 / 99.0)?;
    assert_close(&[layer.running_var.get().select(0, 0)?], &[variance]);
    // The second variance is beyond `f32`, and a scale of 0 would pass for a result.
    let y = values(&layer.forward(&x)?);
    assert!(y[0].is_finite() && y[1].is_nan(), "{y:?}");
    Ok(())
}

#[test]
fn a_variance_is_finite_where_the_sum_of_its_squares_is_not() -> Result<()> {
    fn variance_and_gradient(inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let x = inputs[0].with_requires_grad();
        let variance = x.mul(inputs[1])?.variance(Some(&[-1]), true)?.div(inputs[1])?;
        let gradient = grad(&variance.sum(None, false)?, &[&x])?.remove(0);
        Ok(vec![variance.detach().div(inputs[1])?, gradient.div(inputs[1])?])
    }
    for (dtype, huge) in [(Dtype::F32, 1e19), (Dtype::F64, 1e154)] {
        let x = normal(&[2, 500], 1, dtype);
        let sizes = Tensor::from_vec([2, 1], vec![1.0, huge])?.cast(dtype)?;
        let expected = variance_and_gradient(&[&x, &sizes.ones_like()?])?;
        assert_close(&variance_and_gradient(&[&x, &sizes])?, &expected);
        assert_close(&compile(variance_and_gradient).call(&[&x, &sizes])?, &expected);
        assert_close(&vmap(variance_and_gradient, &[&x, &sizes], &[Some(0), Some(0)])?, &expected);
    }
    let far = Tensor::from_vec([2], vec![0f32, 2f32.powi(100)])?;
    assert_eq!(
        values(&Tensor::complex(&far.mul_scalar(6.0)?, &far.mul_scalar(8.0)?)?.stddev(None, false)?),
        [5.0 * 2f64.powi(100)]
    );
    Ok(())
}

#[test]
fn a_length_is_finite_where_its_square_is_not() -> Result<()> {
    fn length_and_gradient(inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let x = inputs[0].with_requires_grad();
        let length = x.mul(inputs[1])?.norm(Some(&[-1]), true, 2.0)?.div(&inputs[1].detach())?;
        let gradient = grad(&length.sum(None, false)?, &[&x])?.remove(0);
        Ok(vec![length.detach(), gradient])
    }
    for dtype in [Dtype::F32, Dtype::F64] {
        let (x, sizes) = (normal(&[ROWS, WIDTH], 1, dtype), sizes(ROWS, dtype)?);
        let expected = length_and_gradient(&[&x, &sizes.ones_like()?])?;
        assert_close(&length_and_gradient(&[&x, &sizes])?, &expected);
        assert_close(&compile(length_and_gradient).call(&[&x, &sizes])?, &expected);
        assert_close(&vmap(length_and_gradient, &[&x, &sizes], &[Some(0), Some(0)])?, &expected);
    }
    let huge = 2f64.powi(100);
    let sides = Tensor::from_vec([2], vec![3.0 * huge, 4.0 * huge])?.cast(Dtype::BF16)?;
    assert_eq!(values(&sides.norm(None, false, 2.0)?), [5.0 * huge]);
    Ok(())
}

#[test]
fn the_norm_of_an_infinite_element_is_infinite_in_every_dtype() -> Result<()> {
    let norms = |x: &[&Tensor]| Ok(vec![x[0].norm(Some(&[1]), false, 2.0)?]);
    for dtype in [Dtype::F16, Dtype::BF16, Dtype::F32, Dtype::F64] {
        let x = Tensor::from_vec([2, 2], vec![f64::INFINITY, 1.0, 3.0, 4.0])?.cast(dtype)?;
        assert_eq!(values(&norms(&[&x])?[0]), [f64::INFINITY, 5.0], "{dtype}");
        assert_eq!(values(&compile(norms).call(&[&x])?[0]), [f64::INFINITY, 5.0], "{dtype}");
    }
    Ok(())
}

#[test]
fn deviations_and_distances_whose_squares_overflow_are_right() -> Result<()> {
    let huge = 2f64.powi(100);
    let with_slopes = |x: &[&Tensor]| {
        let x = x[0].with_requires_grad();
        let deviations = x.stddev(Some(&[1]), false)?;
        let distances = x.cdist(&x.zeros_like()?.narrow(0, 0, 1)?)?;
        let mut results = vec![deviations.detach(), distances.detach()];
        results.extend(grad(&deviations.sum(None, false)?, &[&x])?);
        results.extend(grad(&distances.sum(None, false)?, &[&x])?);
        Ok(results)
    };
    let x = Tensor::from_vec([2, 2], vec![3.0 * huge, 4.0 * huge, 3.0, 4.0])?.cast(Dtype::F32)?;
    let expected = [
        Tensor::from_vec([2], vec![0.5 * huge, 0.5])?,
        Tensor::from_vec([2, 1], vec![5.0 * huge, 5.0])?,
        Tensor::from_vec([2, 2], vec![-0.5, 0.5, -0.5, 0.5])?,
        Tensor::from_vec([2, 2], vec![0.6, 0.8, 0.6, 0.8])?,
    ];
    assert_close(&with_slopes(&[&x])?, &expected);
    assert_close(&compile(with_slopes).call(&[&x])?, &expected);
    Ok(())
}
