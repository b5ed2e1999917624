//! Transforms as a few matrix products, for devices that have no kernel of their own.

use gannet_core::ir::base::Length;
use gannet_core::ir::base::length::product;
use gannet_core::ops::PadMode;
use gannet_core::{Device, Dtype, Result, Tensor, with_default_device};

use crate::support::{lengths, reshaped, shape_of};

/// Up to this length, one product with the transform's matrix beats splitting it.
const LONGEST_DIRECT: usize = 64;

/// The plain sum along the last axis of the complex `z`.
pub(super) fn by_products(z: &Tensor, inverse: bool) -> Result<Tensor> {
    let shape = lengths(z);
    let (&len, leading) = shape.split_last().expect("it has the axis");
    let rows = reshaped(z, &[product(leading), len])?;
    let spectra = if inverse { fft_of_rows(&rows.conj()?)?.conj()? } else { fft_of_rows(&rows)? };
    reshaped(&spectra, &shape)
}

fn arange(len: usize) -> Result<Tensor> {
    Tensor::arange(0.0, len as f64, 1.0, Dtype::I64)
}

/// `e^(-2πi turns / len)` for the integers that `turns` makes in main memory, in the dtype of `like` and on its device.
/// Taking the remainder first keeps the angles accurate.
fn roots_of_unity(turns: impl FnOnce() -> Result<Tensor>, len: usize, like: &Tensor) -> Result<Tensor> {
    let roots = with_default_device(Device::Cpu, || {
        let doubled = turns()?.rem(&Tensor::scalar(len as i64)?)?.cast(Dtype::F64)?.mul_scalar(-2.0)?;
        // Exact zeros keep the bins of a real signal that must be real from getting a phase of either sign.
        let half_turns = doubled.div_scalar(len as f64)?;
        Tensor::complex(&half_turns.cospi()?, &half_turns.sinpi()?)
    });
    roots?.cast(like.dtype())?.to(like.device())
}

/// The roots for the products of a row's number and a column's.
fn twiddle_factors([rows, columns]: [usize; 2], len: usize, like: &Tensor) -> Result<Tensor> {
    roots_of_unity(|| arange(rows)?.unsqueeze(1)?.mul(&arange(columns)?), len, like)
}

/// The forward transform of each row of a matrix. Cooley and Tukey's split makes two shorter ones.
fn fft_of_rows(z: &Tensor) -> Result<Tensor> {
    let rows = lengths(z)[0];
    let len = shape_of(z)[1];
    if len <= LONGEST_DIRECT {
        return z.matmul(&twiddle_factors([len; 2], len, z)?);
    }
    let Some(short) = (2..=len.isqrt()).rev().find(|&factor| len.is_multiple_of(factor)) else {
        return bluestein(z);
    };
    let long = len / short;
    // Each row as a matrix, transposed, and cut into rows of `width`.
    let regrouped = |z: &Tensor, sides: [usize; 2], width: usize| {
        let matrices = reshaped(z, &[rows, sides[0].into(), sides[1].into()])?.t()?;
        reshaped(&matrices, &[rows * (len / width), width.into()])
    };
    let partial = fft_of_rows(&regrouped(z, [long, short], long)?)?;
    let partial = reshaped(&partial, &[rows, Length::from(short), long.into()])?;
    let twiddled = partial.mul(&twiddle_factors([short, long], len, z)?)?;
    let spectra = fft_of_rows(&regrouped(&twiddled, [short, long], short)?)?;
    regrouped(&spectra, [long, short], len)
}

/// [`fft_of_rows`] for a prime length: a convolution with a chirp, which transforms of a longer length that does split
/// can take.
fn bluestein(z: &Tensor) -> Result<Tensor> {
    let len = shape_of(z)[1];
    let padded = (2 * len - 1).next_power_of_two();
    let chirp = roots_of_unity(|| arange(len)?.unsqueeze(0)?.square(), 2 * len, z)?;
    let zeros_after = |x: &Tensor, count: usize| x.pad(&[[0; 2], [0, count]], PadMode::Constant(0.0));
    let head = zeros_after(&chirp, padded + 1 - 2 * len)?;
    let tail = chirp.narrow(1, 1, len - 1)?.flip(&[1])?;
    let filter = Tensor::cat(&[&head, &tail], 1)?.conj()?;
    let signal = zeros_after(&z.mul(&chirp)?, padded - len)?;
    let spectra = fft_of_rows(&signal)?.mul(&fft_of_rows(&filter)?)?;
    by_products(&spectra, true)?.narrow(1, 0, len)?.mul(&chirp)?.div_scalar(padded as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_frequency_of_a_real_signal_is_real() -> Result<()> {
        for len in [20, 400] {
            let signal = gannet_core::Generator::new(0).normal(&[len], 0.0, 1.0, Dtype::F64)?;
            let spectrum = by_products(&signal.cast(Dtype::C128)?, false)?;
            assert!(spectrum.sub(&crate::fft::fft(&signal, 0)?)?.abs()?.max_all()?.item::<f64>()? < 1e-12);
            assert_eq!(spectrum.imag()?.get::<f64>(&[len as isize / 2])?, 0.0, "{len}");
        }
        Ok(())
    }
}
