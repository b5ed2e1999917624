//! The workloads that are one op or a short expression.

use std::hint::black_box;

use gannet::{Dtype, Generator, Reduce, Result, Tensor, grad};

use crate::{Entry, Workload};

const ROWS: &[usize] = &[4096, 1024];
const MILLION: &[usize] = &[1 << 20];
const UNIT: (f64, f64) = (-1.0, 1.0);

pub const WORKLOADS: &[Entry] = &[
    ("gemm_64", || product(&[64, 64], &[64, 64])),
    ("gemm_256", || product(&[256, 256], &[256, 256])),
    ("gemm_1024", || product(&[1024, 1024], &[1024, 1024])),
    ("gemm_skinny", || product(&[768, 128], &[128, 512])),
    ("gemm_tn", || kernel(|x| x[0].t()?.matmul(x[1]), &[&[768, 128], &[768, 512]], UNIT)),
    ("gemm_8_rows", || kernel(|x| x[0].matmul(&x[1].t()?), &[&[8, 4096], &[4096, 4096]], UNIT)),
    ("gemm_bf16", || square_product(Dtype::BF16)),
    ("gemm_f64", || square_product(Dtype::F64)),
    ("gemv", || product(&[1, 768], &[768, 3072])),
    ("bmm", || product(&[48, 64, 32], &[48, 32, 64])),
    ("tiny_add", tiny_add),
    ("tiny_grad", tiny_grad),
    ("chain_1m", || kernel(|x| x[0].mul(x[1])?.add(x[2])?.gelu()?.mul(&x[0].sigmoid()?), &[MILLION; 3], UNIT)),
    ("exp_1m", || kernel(|x| x[0].exp(), &[MILLION], (-10.0, 10.0))),
    ("erf_1m", || kernel(|x| x[0].erf(), &[MILLION], (-4.0, 4.0))),
    ("log_gamma_1m", || kernel(|x| x[0].log_gamma(), &[MILLION], (0.1, 30.0))),
    ("j0_1m", || kernel(|x| x[0].j0(), &[MILLION], (0.0, 30.0))),
    ("inv_norm_cdf_1m", || kernel(|x| x[0].inv_norm_cdf(), &[MILLION], (0.0001, 0.9999))),
    ("softmax", || kernel(|x| x[0].softmax(-1), &[ROWS], UNIT)),
    ("layer_norm", || kernel(|x| x[0].layer_norm_with(Some(x[1]), Some(x[2]), 1e-5), &[ROWS, &[1024], &[1024]], UNIT)),
    ("sum_all", || kernel(|x| x[0].sum(None, false), &[ROWS], UNIT)),
    ("sum_axis0", || kernel(|x| x[0].sum(Some(&[0]), false), &[ROWS], UNIT)),
    ("transpose_copy", || kernel(|x| x[0].t()?.copy(), &[ROWS], UNIT)),
];

fn uniform(shapes: &[&[usize]], (low, high): (f64, f64)) -> Result<Vec<Tensor>> {
    let generator = Generator::new(0);
    shapes.iter().map(|shape| generator.uniform(shape, low, high, Dtype::F32)).collect()
}

fn kernel(function: fn(&[&Tensor]) -> Result<Tensor>, shapes: &[&[usize]], range: (f64, f64)) -> Result<Workload> {
    Ok(Workload::Function(Box::new(move |inputs| Ok(vec![function(inputs)?])), uniform(shapes, range)?))
}

fn product(left: &[usize], right: &[usize]) -> Result<Workload> {
    kernel(|x| x[0].matmul(x[1]), &[left, right], UNIT)
}

fn square_product(dtype: Dtype) -> Result<Workload> {
    let factors =
        uniform(&[&[1024, 1024], &[1024, 1024]], UNIT)?.iter().map(|x| x.cast(dtype)).collect::<Result<_>>()?;
    Ok(Workload::Function(Box::new(|x| Ok(vec![x[0].matmul(x[1])?])), factors))
}

fn eager<R>(mut step: impl FnMut() -> Result<R> + 'static) -> Result<Workload> {
    Ok(Workload::Step("gannet-eager", Box::new(move || step().map(|result| drop(black_box(result))))))
}

fn tiny_add() -> Result<Workload> {
    let x = uniform(&[&[4], &[4]], UNIT)?;
    eager(move || black_box(&x[0]).add(&x[1]))
}

fn tiny_grad() -> Result<Workload> {
    let (x, target) = (Tensor::from_slice(&[1, 2], &[1f32, 2.0])?, Tensor::from_slice(&[1, 1], &[1f32])?);
    let w = Tensor::from_slice(&[2, 1], &[0.5f32, 0.25])?.with_requires_grad();
    eager(move || grad(&x.matmul(&w)?.relu()?.mse_loss(&target, Reduce::Mean)?, &[&w]))
}
