//! Long transforms, and the tables that go with them. The transforms also have records in `conformance`.

use std::f64::consts::TAU;

use gannet::fft::{self, MelOptions, StftOptions, Window};
use gannet::{Dtype, Generator, Result, Tensor};
use gannet_kernels::settings::{Isa, with_isa};

use crate::linear_algebra::{assert_near, normal};

fn vector(values: &[f64]) -> Result<Tensor> {
    Tensor::from_slice(&[values.len()], values)
}

#[test]
fn a_long_prime_length_finds_its_tone() -> Result<()> {
    let len = 200_003;
    let places = Tensor::arange(0.0, len as f64, 1.0, Dtype::F64)?;
    let tone = places.mul_scalar(TAU * 7.0 / len as f64)?.cos()?;
    let spectrum = fft::rfft(&tone, 0)?.div_scalar(len as f64 / 2.0)?;
    assert_near(&spectrum, &places.narrow(0, 0, len / 2 + 1)?.eq_scalar(7.0)?.cast(Dtype::C128)?, 1e-13);
    Ok(())
}

/// Many lines go through other kernels than one does.
#[test]
fn lines_are_transformed_alike_together_and_alone() -> Result<()> {
    type Transform<'a> = dyn Fn(&Tensor, isize) -> Result<Tensor> + 'a;
    let lengths = [1, 2, 3, 4, 6, 10, 18, 45, 64, 250, 1080, 2048];
    for (isa, len) in Isa::available().into_iter().flat_map(|isa| lengths.map(|len| (isa, len))) {
        for (dtype, most) in [(Dtype::C64, 3e-6), (Dtype::C128, 6e-15)] {
            let z = normal(&[19, len], dtype, &Generator::new(0))?.div_scalar((len as f64).sqrt())?;
            let transforms: [&Transform; 4] = [
                &fft::fft,
                &|z, axis| fft::ifft(z, axis)?.mul_scalar(len as f64),
                &|z, axis| fft::rfft(&z.real()?, axis),
                &|z, axis| fft::irfft(&z.narrow(axis, 0, len / 2 + 1)?, axis, len)?.mul_scalar(len as f64),
            ];
            for transform in transforms {
                let alone = (0..19).map(|row| transform(&z.select(0, row)?, 0)).collect::<Result<Vec<_>>>()?;
                let alone = Tensor::stack(&alone.iter().collect::<Vec<_>>(), 0)?;
                assert_near(&with_isa(isa, || transform(&z, 1))?, &alone, most);
                assert_near(&with_isa(isa, || transform(&z.t()?, 0)?.t())?, &alone, most);
            }
        }
    }
    Ok(())
}

#[test]
fn every_window_gives_the_signal_back() -> Result<()> {
    let signal = normal(&[2, 301], Dtype::F64, &Generator::new(0))?;
    for shape in [Window::Hann, Window::Hamming, Window::Blackman, Window::Bartlett, Window::Kaiser(9.0)] {
        for (window, options) in [
            (shape.periodic(32, Dtype::F64)?, StftOptions::new(8)),
            (shape.symmetric(25, Dtype::F64)?, StftOptions::new(7)),
        ] {
            assert_near(
                &fft::istft(&fft::stft(&signal, &window, options)?, &window, options, Some(301))?,
                &signal,
                1e-12,
            );
        }
    }
    Ok(())
}

/// The values are NumPy's.
#[test]
fn windows_and_frequencies_have_their_values() -> Result<()> {
    let windows = [
        (Window::Hamming, [0.08, 0.54]),
        (Window::Blackman, [0.0, 0.34]),
        (Window::Kaiser(5.0), [0.03671089, 0.55285177]),
    ];
    for (shape, [end, flank]) in windows {
        assert_near(&shape.symmetric(5, Dtype::F64)?, &vector(&[end, flank, 1.0, flank, end])?, 1e-8);
    }
    assert_near(&fft::fftfreq(4, 0.5, Dtype::F64)?, &vector(&[0.0, 0.5, -1.0, -0.5])?, 0.0);
    assert_near(
        &fft::fftshift(&fft::fftfreq(5, 0.2, Dtype::F64)?, &[0])?,
        &vector(&[-2.0, -1.0, 0.0, 1.0, 2.0])?,
        1e-15,
    );
    assert_near(&fft::rfftfreq(5, 0.2, Dtype::F64)?, &vector(&[0.0, 1.0, 2.0])?, 1e-15);
    Ok(())
}

#[test]
fn mel_filters_have_equal_areas_or_equal_peaks() -> Result<()> {
    let options = MelOptions::new(16000.0, 16000, 20);
    let areas = fft::mel_filters(options, Dtype::F64)?.sum(Some(&[1]), false)?;
    assert_near(&areas, &Tensor::scalar(1.0)?, 1e-4);
    let peaks = |options| fft::mel_filters(options, Dtype::F64)?.argmax(1, false)?.to_vec::<i64>();
    // One filter peaks halfway in mels: at 15 of Slaney's 30, and at 700 (√4 - 1) Hz on HTK's scale.
    let one = MelOptions::new(16000.0, 16000, 1);
    assert_eq!(peaks(one.range([0.0, 1000.0 * 6.4f64.powf(15.0 / 27.0)]))?, [1000]);
    assert_eq!(peaks(one.range([0.0, 2100.0]).htk(true))?, [700]);
    assert_near(&fft::mel_filters(options.htk(true), Dtype::F64)?.amax(1, false)?, &Tensor::scalar(1.0)?, 0.01);
    Ok(())
}
