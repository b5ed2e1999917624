//! The factorisations and transforms of `peers/science_peer.py`, all in `f64`.

use gannet::linalg::{self, Triangle};
use gannet::{Dtype, Generator, Result, Tensor, fft, func};

use crate::{Entry, Workload};

pub const WORKLOADS: &[Entry] = &[
    ("cholesky", || timed(vec![positive(&[1024, 1024])?], |x| Ok(vec![linalg::cholesky(x[0])?]))),
    ("solve", || timed(normal(&[&[1024, 1024], &[1024, 16]])?, solve)),
    ("qr", || timed(normal(&[&[1024, 512]])?, |x| linalg::qr(x[0]).map(|(q, r)| vec![q, r]))),
    ("eigh", || timed(vec![positive(&[512, 512])?], |x| linalg::eigh(x[0]).map(|(w, v)| vec![w, v]))),
    ("svd", || timed(normal(&[&[512, 512]])?, |x| linalg::svd(x[0]).map(|(u, s, v)| vec![u, s, v]))),
    ("solve_batch", || timed([vec![positive(&[4096, 6, 6])?], normal(&[&[4096, 6, 1]])?].concat(), solve)),
    ("fft_batch", fft_batch),
    ("rfft2", || timed(normal(&[&[1000, 1000]])?, |x| Ok(vec![fft::rfftn(x[0], &[-2, -1])?]))),
    ("gp_gradient", gp_gradient),
];

fn timed(inputs: Vec<Tensor>, function: fn(&[&Tensor]) -> Result<Vec<Tensor>>) -> Result<Workload> {
    Ok(Workload::Function(Box::new(function), inputs))
}

fn normal(shapes: &[&[usize]]) -> Result<Vec<Tensor>> {
    let generator = Generator::new(0);
    shapes.iter().map(|shape| generator.normal(shape, 0.0, 1.0, Dtype::F64)).collect()
}

fn positive(shape: &[usize]) -> Result<Tensor> {
    let a = normal(&[shape])?.remove(0);
    let n = shape[shape.len() - 1];
    a.matmul(&a.t()?)?.div_scalar(n as f64)?.add(&Tensor::eye(n, Dtype::F64)?)
}

fn solve(x: &[&Tensor]) -> Result<Vec<Tensor>> {
    Ok(vec![linalg::solve(x[0], x[1])?])
}

fn fft_batch() -> Result<Workload> {
    timed(vec![normal(&[&[256, 4096, 2]])?[0].view_as_complex()?], |x| Ok(vec![fft::fft(x[0], -1)?]))
}

/// A Gaussian process's negative log likelihood. `theta` is the logs of the length scale, the variance and the noise.
fn gp_loss(theta: &Tensor, x: &Tensor, y: &Tensor) -> Result<Tensor> {
    let (length, variance, noise) = (theta.select(0, 0)?, theta.select(0, 1)?, theta.select(0, 2)?);
    let scaled = x.cdist_squared(x)?.div(&length.mul_scalar(2.0)?.exp()?)?.div_scalar(2.0)?;
    let noise = noise.exp()?.mul(&Tensor::eye(x.shape()[0], Dtype::F64)?)?;
    let factor = linalg::cholesky(&variance.sub(&scaled)?.exp()?.add(&noise)?)?;
    let white = linalg::solve_triangular(&factor, y, Triangle::Lower)?;
    white.square()?.sum(None, false)?.div_scalar(2.0)?.add(&factor.diagonal(0)?.log()?.sum(None, false)?)
}

fn gp_gradient() -> Result<Workload> {
    let inputs = [vec![Tensor::from_vec([3], vec![0.0, 0.0, -2.0])?], normal(&[&[512, 4], &[512, 1]])?].concat();
    timed(inputs, |x| Ok(vec![func::grad(|theta| gp_loss(&theta, x[1], x[2]), x[0])?]))
}
