//! Samplers, long transforms and factorisations.

use gannet::Dtype::F32;
use gannet::distributions::{Beta, Binomial, Gamma, Poisson, StudentT};
use gannet::{Generator, Result, Tensor, fft, func, linalg, profile, value_and_grad};

use crate::support::{assert_same, random};

/// A proposal on the edge may be accepted on one device and not on the other, so only the means are compared.
#[test]
fn samplers_have_their_means_and_slopes() -> Result<()> {
    type Draw = fn(&Tensor, &Generator) -> Result<Tensor>;
    // Each with its mean where the parameter is 3, and the slope of that if it has one.
    let samplers: [(Draw, f32, Option<f32>); 5] = [
        (|a, g| Gamma::new(a, &a.ones_like()?)?.sample(&[4000], g), 3.0, Some(1.0)),
        (|a, g| Beta::new(a, &a.ones_like()?)?.sample(&[4000], g), 0.75, Some(1.0 / 16.0)),
        (|a, g| StudentT::new(&a.mul_scalar(9.0)?, a, a)?.sample(&[40_000], g), 3.0, Some(1.0)),
        (
            |a, g| Poisson::new(a)?.sample(&[4000], g)? + Poisson::new(&a.square()?.square()?)?.sample(&[4000], g)?,
            84.0,
            None,
        ),
        (|a, g| Binomial::new(&a.mul_scalar(100.0)?, &a.div_scalar(4.0)?)?.sample(&[4000], g), 225.0, None),
    ];
    let (three, generator) = (Tensor::scalar(3f32)?.to(device!(Ok(())))?, Generator::new(0));
    for (draw, mean, slope) in samplers {
        let average = |a: Tensor| draw(&a, &generator)?.mean(None, false);
        let found = func::compile(average).call(&three)?.item_f32()?;
        assert!((found / mean - 1.0).abs() < 0.04, "the mean is {found}, not {mean}");
        if let Some(slope) = slope {
            let found = value_and_grad(average, &three)?.1.item_f32()?;
            assert!((found / slope - 1.0).abs() < 0.04, "the slope is {found}, not {slope}");
        }
    }
    Ok(())
}

#[test]
fn transforms_of_any_length_are_the_cpus() -> Result<()> {
    let device = device!(Ok(()));
    for len in [1000, 1009] {
        let x = random(&[3, len], F32, 0).div_scalar(30.0)?;
        let spectrum = |x: &Tensor| fft::rfft(x, 1)?.view_as_real();
        assert_same("rfft", device, &spectrum(&x.to(device)?)?, &spectrum(&x)?, false);
    }
    Ok(())
}

#[test]
fn the_profile_shows_that_a_factorisation_goes_through_main_memory() -> Result<()> {
    let a = random(&[5, 5], F32, 0).to(device!(Ok(())))?;
    let compiled = func::compile(|a: Tensor| linalg::inverse(&a));
    for (inverse, table) in [profile(|| linalg::inverse(&a)), profile(|| compiled.call(&a))] {
        assert_eq!(inverse?.device(), a.device());
        assert!(table.to_string().contains("to cpu"), "{table}");
    }
    Ok(())
}
