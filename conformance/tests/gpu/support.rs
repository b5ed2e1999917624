//! The device under test, and comparisons with the CPU.

use conformance::array::Array;
use conformance::compare::{self, Tolerance, precision};
use conformance::evaluate::refs;
use gannet::{Device, Dtype, Generator, Result, Tensor, compile, grad};

/// The device under test. It is `None` if none was named and there is no adapter.
pub fn device() -> Option<Device> {
    match std::env::var("GANNET_TEST_DEVICE") {
        Ok(name) => Some(name.parse().unwrap()),
        Err(_) => "gpu".parse().inspect_err(|cause| eprintln!("skipped: {cause}")).ok(),
    }
}

/// The device under test, or a return from the test.
macro_rules! device {
    ($($result:expr)?) => {
        match $crate::support::device() {
            Some(device) => device,
            None => return $($result)?,
        }
    };
}

pub fn has_f64(device: Device) -> bool {
    Tensor::scalar(1f64).unwrap().to(device).is_ok()
}

/// Seeded values on the CPU: floats in -1..1, integers in 0..100, or booleans.
pub fn random(shape: &[usize], dtype: Dtype, seed: u64) -> Tensor {
    let generator = Generator::new(seed);
    match dtype {
        _ if dtype.is_float() => generator.uniform(shape, -1.0, 1.0, dtype),
        _ => generator.integers(shape, 0, if dtype == Dtype::Bool { 2 } else { 100 }).and_then(|x| x.cast(dtype)),
    }
    .unwrap()
}

/// [`random`] tensors of these shapes.
pub fn values<const N: usize>(dtype: Dtype, shapes: [&[usize]; N]) -> [Tensor; N] {
    std::array::from_fn(|at| random(shapes[at], dtype, at as u64))
}

pub fn tracked<const N: usize>(dtype: Dtype, shapes: [&[usize]; N]) -> [Tensor; N] {
    values(dtype, shapes).map(|x| x.with_requires_grad())
}

/// Panics unless `found` is on `device` and equals `expected`: exactly, or within the tolerance of its dtype.
#[track_caller]
pub fn assert_same(what: &str, device: Device, found: &Tensor, expected: &Tensor, exact: bool) {
    assert_eq!(found.device(), device, "{what}");
    let tolerance = if exact { Tolerance::Exact } else { Tolerance::Scaled(precision(expected.dtype())) };
    assert_close(what, found, expected, tolerance);
}

/// Panics if `found` is off by more than this `share` of the scale of `expected`.
#[track_caller]
pub fn assert_within(share: f64, what: &str, found: &Tensor, expected: &Tensor) {
    assert_close(what, found, expected, Tolerance::Scaled(share));
}

#[track_caller]
fn assert_close(what: &str, found: &Tensor, expected: &Tensor, tolerance: Tolerance) {
    let [found, expected] = [found, expected].map(|x| Array::of(x).unwrap_or_else(|error| panic!("{what}: {error}")));
    compare::arrays(&found, &expected, tolerance).unwrap_or_else(|cause| panic!("{what}: {cause}"));
}

/// Checks that `f` gives the CPU's value, eagerly and compiled, when `inputs` are moved to the device. So do the
/// gradients of those that are tracked. `f` takes whatever views it wants to test, as a move packs its tensor.
#[track_caller]
pub fn agree(what: &str, inputs: &[Tensor], f: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync) {
    check(what, inputs, f, |dtype| Tolerance::Scaled(precision(dtype)));
}

/// [`agree`] within this `share` of each result's scale, whatever its dtype.
#[track_caller]
pub fn agree_within(share: f64, what: &str, inputs: &[Tensor], f: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync) {
    check(what, inputs, f, |_| Tolerance::Scaled(share));
}

/// [`agree`] to the last bit.
#[track_caller]
pub fn agree_exactly(what: &str, inputs: &[Tensor], f: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync) {
    check(what, inputs, f, |_| Tolerance::Exact);
}

#[track_caller]
fn check(
    what: &str,
    inputs: &[Tensor],
    f: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync,
    tolerance: impl Fn(Dtype) -> Tolerance,
) {
    let device = device!();
    if inputs.iter().any(|input| input.dtype() == Dtype::F64) && !has_f64(device) {
        return eprintln!("skipped {what}: the device has no f64");
    }
    let with_gradients = |given: &[&Tensor]| {
        let track =
            |(x, model): (&Tensor, &Tensor)| if model.requires_grad() { x.with_requires_grad() } else { x.clone() };
        let leaves: Vec<_> = given.iter().copied().zip(inputs).map(track).collect();
        let (output, tracked) = (f(&leaves)?, leaves.iter().filter(|x| x.requires_grad()).collect::<Vec<_>>());
        if tracked.is_empty() {
            return Ok(vec![output]);
        }
        let weights = random(output.shape(), output.dtype(), 99).to(output.device())?;
        let gradients = grad(&output.mul(&weights)?.sum(None, false)?, &tracked)?;
        Ok([output.detach()].into_iter().chain(gradients).collect())
    };
    let on = |device| inputs.iter().map(|input| input.detach().to(device).unwrap()).collect::<Vec<_>>();
    let (expected, moved) = (with_gradients(&refs(&on(Device::Cpu))).unwrap(), on(device));
    for (mode, found) in
        [("eager", with_gradients(&refs(&moved))), ("compiled", compile(with_gradients).call(&refs(&moved)))]
    {
        let found = found.unwrap_or_else(|error| panic!("{what}, {mode}: {error}"));
        for (index, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let what = format!("{what}, {mode}, result {index}");
            assert_eq!(found.device(), device, "{what}");
            assert_close(&what, found, expected, tolerance(expected.dtype()));
        }
    }
}
