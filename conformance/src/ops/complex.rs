//! Complex numbers and Fourier transforms. A complex argument or result is written as reals with a last axis of 2.

use std::f64::consts::TAU;

use gannet::fft::{self, StftOptions};
use gannet::{Complex, Dtype, Result, Tensor};

use crate::call::malformed;
use crate::{Call, Record};

type Number = Complex<f64>;

/// The real tensor at `index`, with half floats widened, as no complex type is made of those.
fn widened(call: &Call, index: usize) -> Result<Tensor> {
    let x = call.x(index)?;
    if matches!(x.dtype(), Dtype::F16 | Dtype::BF16) { x.cast(Dtype::F32) } else { Ok(x.clone()) }
}

/// The complex tensor at `index`.
pub(super) fn z(call: &Call, index: usize) -> Result<Tensor> {
    widened(call, index)?.view_as_complex()
}

/// `result` as reals of the first argument's dtype.
pub(super) fn written(call: &Call, result: Tensor) -> Result<Tensor> {
    let reals = if result.dtype().is_complex() { result.view_as_real()? } else { result };
    if reals.dtype().is_float() { reals.cast(call.x(0)?.dtype()) } else { Ok(reals) }
}

/// A record of `call`, whose result may be complex. `methods` are those that it runs.
fn record(
    name: &'static str,
    methods: &[&'static str],
    call: impl Fn(&Call) -> Result<Tensor> + Send + Sync + 'static,
) -> Record {
    Record::new(name, move |c| written(c, call(c)?)).covers(&[methods, &["view_as_complex", "view_as_real"]].concat())
}

/// The reference is `f` of each number of the tensors, broadcast together.
fn each(call: &Call, f: impl Fn(&[Number]) -> Number) -> Result<Tensor> {
    let operands = (0..call.args.len()).map(|index| z(call, index)).collect::<Result<Vec<_>>>()?;
    let shape = operands.iter().try_fold(Vec::new(), |shape, z| gannet::broadcast_shapes(&shape, z.shape()))?;
    let values = operands.iter().map(|z| z.broadcast_to(&shape)?.to_vec()).collect::<Result<Vec<Vec<Number>>>>()?;
    let result = |at: usize| f(&values.iter().map(|operand| operand[at]).collect::<Vec<_>>());
    Tensor::from_vec(&shape[..], (0..values[0].len()).map(result).collect())
}

macro_rules! unary {
    ($method:ident, $reference:expr) => {
        record(concat!("complex_", stringify!($method)), &[stringify!($method)], |c| z(c, 0)?.$method())
            .small("[3,5,2] | [2]")
            .large("[131,129,2]")
            .same_as(|c| {
                let reference: fn(Number) -> Number = $reference;
                let values = each(c, |z| reference(z[0]))?;
                if ["abs", "angle"].contains(&stringify!($method)) { values.real() } else { values.view_as_real() }
            })
    };
}

macro_rules! binary {
    ($method:ident, $reference:expr) => {
        record(concat!("complex_", stringify!($method)), &[stringify!($method)], |c| z(c, 0)?.$method(&z(c, 1)?))
            .small("[3,5,2] [3,5,2] | [3,1,2] [4,2]")
            .large("[3,67,131,2] [67,1,2]")
            .same_as(|c| {
                let reference: fn(Number, Number) -> Number = $reference;
                each(c, |z| reference(z[0], z[1]))?.view_as_real()
            })
    };
}

/// The reference of a linear op is the same op on each part.
fn linear(name: &'static str, methods: &[&'static str], op: fn(&Call, &Tensor) -> Result<Tensor>) -> Record {
    record(name, methods, move |c| op(c, &z(c, 0)?))
        .same_as(move |c| Tensor::stack(&[&op(c, &c.x(0)?.select(-1, 0)?)?, &op(c, &c.x(0)?.select(-1, 1)?)?], -1))
}

fn product(call: &Call) -> Result<Tensor> {
    let part = |index: usize, part: isize| call.x(index)?.select(-1, part);
    let term = |left: isize, right: isize| part(0, left)?.matmul(&part(1, right)?);
    Tensor::stack(&[&term(0, 0)?.sub(&term(1, 1)?)?, &term(0, 1)?.add(&term(1, 0)?)?], -1)
}

/// The sums of the definition along `axis`, with this `sign` in the exponent.
fn naive_dft(x: &Tensor, axis: isize, sign: f64) -> Result<Tensor> {
    let lines = x.cast(Dtype::C128)?.swap_axes(axis, -1)?;
    let len = lines.shape()[lines.rank() - 1];
    let roots: Vec<_> = (0..len).map(|turn| Number::cis(sign * TAU * turn as f64 / len as f64)).collect();
    let mut sums = Vec::new();
    for line in lines.to_vec::<Number>()?.chunks(len) {
        let sum = |bin: usize| line.iter().enumerate().map(|(at, x)| x * roots[at * bin % len]).sum::<Number>();
        sums.extend((0..len).map(sum));
    }
    let divisor = if sign > 0.0 { len as f64 } else { 1.0 };
    Tensor::from_vec(lines.shape(), sums)?.swap_axes(axis, -1)?.div_scalar(divisor)
}

fn half_spectrum(x: &Tensor, axis: isize) -> Result<Tensor> {
    let len = x.shape()[axis.rem_euclid(x.rank() as isize) as usize];
    naive_dft(x, axis, -1.0)?.narrow(axis, 0, len / 2 + 1)
}

fn real_signal(half: &Tensor, axis: isize, len: usize) -> Result<Tensor> {
    let mirrored = half.narrow(axis, 1, (len - 1) / 2)?.flip(&[axis])?.conj()?;
    naive_dft(&Tensor::cat(&[half, &mirrored], axis)?, axis, 1.0)?.real()
}

fn over_axes(call: &Call, x: Tensor, axes: &[isize], sign: f64) -> Result<Tensor> {
    written(call, axes.iter().try_fold(x, |x, &axis| naive_dft(&x, axis, sign))?)
}

/// The last of the `axes`, and the others.
fn split_axes(call: &Call) -> Result<(isize, Vec<isize>)> {
    let mut axes = call.list("axes")?;
    Ok((axes.pop().ok_or_else(|| malformed("there is no axis"))?, axes))
}

fn stft_options(call: &Call) -> Result<StftOptions> {
    Ok(StftOptions::new(call.get("hop")?).center(call.get("center")?))
}

fn numbers() -> Vec<Record> {
    vec![
        record("complex", &[], |c| Tensor::complex(&widened(c, 0)?, &widened(c, 1)?))
            .small("[3,5] [3,5] | [3,1] [4]")
            .large("[131,257] [257]")
            .exact(),
        record("polar", &[], |c| Tensor::polar(&widened(c, 0)?, &widened(c, 1)?))
            .small("[3,5] [3,5] | [3,1] [4]")
            .large("[131,257] [257]"),
        record("real", &[], |c| z(c, 0)?.real()).small("[3,5,2]").large("[131,257,2]").exact(),
        record("imag", &[], |c| z(c, 0)?.imag()).small("[3,5,2]").large("[131,257,2]").exact(),
        unary!(conj, |z| z.conj()).exact(),
        unary!(abs, |z| z.norm().into()),
        unary!(angle, |z| z.arg().into()),
        unary!(sign, |z| z / z.norm()),
        unary!(square, |z| z * z),
        unary!(reciprocal, |z| z.inv()).domain(0.3, 2.0),
        unary!(sqrt, Number::sqrt),
        unary!(exp, Number::exp),
        unary!(expm1, |z| z.exp() - 1.0),
        unary!(log, Number::ln),
        unary!(log1p, |z| (z + 1.0).ln()).domain(-0.6, 2.0),
        unary!(sin, Number::sin),
        unary!(cos, Number::cos),
        unary!(tan, Number::tan).domain(-1.2, 1.2),
        unary!(asin, Number::asin).domain(0.2, 2.0),
        unary!(acos, Number::acos).domain(0.2, 2.0),
        unary!(atan, Number::atan).domain(0.2, 2.0),
        unary!(sinh, Number::sinh),
        unary!(cosh, Number::cosh),
        unary!(tanh, Number::tanh).domain(-1.2, 1.2),
        unary!(asinh, Number::asinh).domain(0.2, 2.0),
        unary!(acosh, Number::acosh).domain(0.2, 2.0),
        unary!(atanh, Number::atanh).domain(0.2, 2.0),
        unary!(sigmoid, |z| ((-z).exp() + 1.0).inv()),
        binary!(add, |a, b| a + b),
        binary!(mul, |a, b| a * b),
        binary!(div, |a, b| a / b).domain(0.3, 2.0),
        binary!(pow, Number::powc).domain(0.3, 2.0),
        record("complex_matmul", &["matmul"], |c| z(c, 0)?.matmul(&z(c, 1)?))
            .small("[3,4,2] [4,5,2] | [3,5,3,2] [3,4,2] | [4,2] [4,3,2]")
            .large("[3,67,35,2] [35,131,2] | [5,131,2] [131,129,2]")
            .same_as(product),
        record("complex_prod", &["prod"], |c| z(c, 0)?.prod(c.axes()?.as_deref(), false))
            .small("[3,5,2]@-1..1 axes=[1] | [3,3,2]@-1..1 axes=null")
            .large("[5,3301,2]@-1..1 axes=[0]"),
        linear("complex_mean", &["mean"], |c, z| z.mean(c.axes()?.as_deref(), false))
            .small("[3,5,2] axes=[-1] | [3,5,2] axes=null")
            .large("[131,257,2] axes=[0]"),
        linear("complex_cumsum", &["cumsum"], |_, z| z.cumsum(-1)).small("[3,5,2]").large("[131,257,2]"),
        linear("complex_diagonal", &["diagonal"], |_, z| z.diagonal(1)).small("[3,5,2]").large("[131,257,2]"),
        linear("complex_roll", &["roll"], |_, z| z.roll(-1, 2)).small("[3,5,2]").large("[131,257,2]"),
        linear("complex_index_select", &["index_select"], |c, z| z.index_select(-1, c.x(1)?))
            .small("[3,5,2] i64[4]@0..5")
            .large("[131,257,2] i64[300]@0..257"),
    ]
}

fn transforms() -> Vec<Record> {
    const COMPLEX: &str = "[3,6,2] axis=1 | [5,3,2] axis=0 | [7,2] axis=-1";
    const LARGE: &str = "[131,120,2] | [131,120,2] axis=0 | [67,257,2]";
    vec![
        record("fft", &[], |c| fft::fft(&z(c, 0)?, c.get("axis")?))
            .small(COMPLEX)
            .large(LARGE)
            .same_as(|c| over_axes(c, z(c, 0)?, &[c.get("axis")?], -1.0)),
        record("ifft", &[], |c| fft::ifft(&z(c, 0)?, c.get("axis")?))
            .small(COMPLEX)
            .large(LARGE)
            .same_as(|c| over_axes(c, z(c, 0)?, &[c.get("axis")?], 1.0)),
        record("rfft", &[], |c| fft::rfft(c.x(0)?, c.get("axis")?))
            .small("[3,6] axis=1 | [5,3] axis=0")
            .large("[257,130] | [257,130] axis=0")
            .same_as(|c| half_spectrum(c.x(0)?, c.get("axis")?)?.view_as_real()),
        record("irfft", &[], |c| fft::irfft(&z(c, 0)?, c.get("axis")?, c.get("len")?))
            .small("[3,4,2] axis=1 len=6 | [4,3,2] axis=0 len=7")
            .large("[257,66,2] len=130 | [66,257,2] axis=0 len=131")
            .same_as(|c| real_signal(&z(c, 0)?, c.get("axis")?, c.get("len")?)),
        record("fftn", &[], |c| fft::fftn(&z(c, 0)?, &c.list("axes")?))
            .small("[3,4,2] axes=[0,1]")
            .large("[5,60,57,2] axes=[2,0]")
            .same_as(|c| over_axes(c, z(c, 0)?, &c.list("axes")?, -1.0)),
        record("ifftn", &[], |c| fft::ifftn(&z(c, 0)?, &c.list("axes")?))
            .small("[3,4,2] axes=[0,1]")
            .large("[5,60,57,2] axes=[2,0]")
            .same_as(|c| over_axes(c, z(c, 0)?, &c.list("axes")?, 1.0)),
        record("rfftn", &[], |c| fft::rfftn(c.x(0)?, &c.list("axes")?))
            .small("[3,4] axes=[0,1] | [5,3] axes=[1,0]")
            .large("[9,60,57] axes=[-2,-1]")
            .same_as(|c| {
                let (last, others) = split_axes(c)?;
                over_axes(c, half_spectrum(c.x(0)?, last)?, &others, -1.0)
            }),
        record("irfftn", &[], |c| fft::irfftn(&z(c, 0)?, &c.list("axes")?, c.get("len")?))
            .small("[3,4,2] axes=[0,1] len=6")
            .large("[9,60,29,2] axes=[-2,-1] len=57")
            .same_as(|c| {
                let (last, others) = split_axes(c)?;
                real_signal(&over_axes(c, z(c, 0)?, &others, 1.0)?.view_as_complex()?, last, c.get("len")?)
            }),
        record("stft", &[], |c| fft::stft(c.x(0)?, c.x(1)?, stft_options(c)?))
            .small("[3,11] [4] hop=3 center=true | [12] [5] center=false")
            .large("[3,11003] [50] hop=23"),
        record("istft", &[], |c| fft::istft(&z(c, 0)?, c.x(1)?, stft_options(c)?, c.get("len")?))
            .small("[3,5,2] [4]@0.5..1.5 hop=2 center=true len=null | [4,3,2] [7]@0.5..1.5 center=false len=13")
            .large("[3,26,211,2] [50]@0.5..1.5 hop=23"),
        Record::new("fftshift", |c| fft::fftshift(c.x(0)?, &c.list("axes")?))
            .small("[4,5] axes=[0,1]")
            .large("[131,257]")
            .same_as(|c| c.x(0)?.roll(0, c.x(0)?.shape()[0] as isize / 2)?.roll(1, c.x(0)?.shape()[1] as isize / 2))
            .exact(),
        Record::new("ifftshift", |c| fft::ifftshift(c.x(0)?, &c.list("axes")?))
            .small("[4,5] axes=[1]")
            .large("[131,257]")
            .lanes(|x| [&x[x.len() / 2..], &x[..x.len() / 2]].concat())
            .exact(),
    ]
}

pub(super) fn records() -> Vec<Record> {
    numbers().into_iter().chain(transforms().into_iter().map(Record::needs_lengths)).collect()
}
