//! Linear algebra. Residuals at hard matrices are tested in `gannet` itself.
//!
//! A sample's `diagonal=d` adds `d`, `2d`, `3d` and so on to the diagonal, which keeps it far from singular, and its values
//! apart. With `complex=true` all matrices are complex.

use gannet::linalg::{self, MatrixNorm, Triangle};
use gannet::{Dtype, Result, Tensor};

use super::complex::{written, z};
use crate::call::{Outputs, malformed};
use crate::{Call, Record};

fn operand(call: &Call, index: usize) -> Result<Tensor> {
    if call.flag("complex")? { z(call, index) } else { call.x(index).cloned() }
}

/// The first tensor with its `diagonal`, after `prepare`. A reference case has none, and is taken as it is.
fn prepared(call: &Call, prepare: fn(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let a = operand(call, 0)?;
    let Some(step) = call.get::<Option<f64>>("diagonal")? else { return Ok(a) };
    let raised = || {
        let [rows, columns] = [-2, -1].map(|axis| a.dim(axis)?.arange(Dtype::F32));
        let rows = rows?.unsqueeze(1)?;
        let columns = columns?;
        let diagonal = columns.add_scalar(1.0)?.mul_scalar(step)?.mul(&rows.eq(&columns)?.cast(Dtype::F32)?)?;
        prepare(a.clone())?.add(&diagonal.cast(a.dtype())?.to(a.device())?)
    };
    // The op itself must refuse what is no matrix.
    Ok(raised().unwrap_or(a))
}

fn general(call: &Call) -> Result<Tensor> {
    prepared(call, Ok)
}

fn hermitian(call: &Call) -> Result<Tensor> {
    prepared(call, |a| a.add(&a.conj()?.t()?))
}

fn triangle(call: &Call) -> Result<Triangle> {
    Ok(if call.get("upper")? { Triangle::Upper } else { Triangle::Lower })
}

/// The NaN that stands for a failure is meant, so the NaN check lets it pass.
fn factor_or_zeros(call: &Call) -> Result<Tensor> {
    let (factor, ok) = linalg::cholesky_with_status(&hermitian(call)?)?;
    factor.mask_fill(&ok.not()?.unsqueeze(-1)?.unsqueeze(-1)?, 0.0)
}

/// A record of the result at `output`, or of all if there is no such attribute.
fn record<O: Outputs>(name: &'static str, call: impl Fn(&Call) -> Result<O> + Send + Sync + 'static) -> Record {
    let record = Record::new(name, move |c| {
        let mut results = call(c)?.into_list();
        if let Some(output) = c.get::<Option<usize>>("output")? {
            results = vec![results.get(output).cloned().ok_or_else(|| malformed("there is no such output"))?];
        }
        results.into_iter().map(|result| written(c, result)).collect::<Result<Vec<_>>>()
    });
    record.covers(&["view_as_complex", "view_as_real"]).domain(-1.0, 1.0)
}

/// Tiny matrices go through other kernels than the rest, and complex ones never do.
fn square(record: Record, attrs: &str) -> Record {
    record
        .small(&format!("[2,3,3] diagonal=6.0 {attrs} | [3,3,2] complex=true"))
        .large("[3301,3,3] | [37,19,19] | [19,11,11,2] complex=true")
}

fn system(record: Record, attrs: &str) -> Record {
    record
        .small(&format!("[2,3,3] [2,3,4] diagonal=4.0 {attrs} | [3,3] [2,3,1] | [2,3,3] [3]"))
        .small("[3,3,2] [3,1,2] complex=true")
        .large("[3301,3,3] [3301,3,1] | [7,35,35] [35,67] | [19,11,11,2] [11,5,2] complex=true")
}

fn rectangular(record: Record, attrs: &str) -> Record {
    record
        .small(&format!("[2,4,3] diagonal=4.0 {attrs} | [3,4] | [4,3,2] complex=true"))
        .large("[1101,5,3] | [23,19,35] | [19,13,11,2] complex=true")
        .needs_lengths()
}

pub(super) fn records() -> Vec<Record> {
    const NORMS: [(&str, MatrixNorm); 5] = [
        ("frobenius", MatrixNorm::Frobenius),
        ("nuclear", MatrixNorm::Nuclear),
        ("spectral", MatrixNorm::Spectral),
        ("one", MatrixNorm::One),
        ("infinity", MatrixNorm::Infinity),
    ];
    vec![
        square(record("cholesky", |c| linalg::cholesky(&hermitian(c)?)), ""),
        square(record("cholesky_with_status", factor_or_zeros), "").absorbs_nan(),
        system(record("cholesky_solve", |c| linalg::cholesky_solve(&general(c)?, &operand(c, 1)?)), ""),
        system(record("solve", |c| linalg::solve(&general(c)?, &operand(c, 1)?)), ""),
        system(record("solve_with_status", |c| linalg::solve_with_status(&general(c)?, &operand(c, 1)?)), ""),
        system(
            record("solve_triangular", |c| linalg::solve_triangular(&general(c)?, &operand(c, 1)?, triangle(c)?)),
            "upper=true",
        )
        .small("[3,3] [3,2] upper=false"),
        square(record("inverse", |c| linalg::inverse(&general(c)?)), ""),
        record("det", |c| linalg::det(&general(c)?))
            .small("[2,3,3] | [4,4] | [3,3,2] complex=true")
            .large("[3301,3,3] | [331,9,9]"),
        square(record("slogdet", |c| linalg::slogdet(&general(c)?)), "output=1").small("[3,3,2] complex=true output=0"),
        rectangular(record("qr", |c| linalg::qr(&general(c)?)), "output=0")
            .small("[4,3] output=1 | [3,4] output=1 | [3,4,2] complex=true output=1"),
        square(record("eigh", |c| linalg::eigh(&hermitian(c)?)), "output=1").small("[3,3] output=0"),
        square(record("eigvalsh", |c| linalg::eigvalsh(&hermitian(c)?)), ""),
        rectangular(record("svd", |c| linalg::svd(&general(c)?)), "output=0")
            .small("[4,3] output=1 | [4,3] output=2 | [3,4] output=2 | [3,4,2] complex=true output=2"),
        rectangular(record("svdvals", |c| linalg::svdvals(&general(c)?)), ""),
        rectangular(record("pinv", |c| linalg::pinv(&general(c)?, None)), ""),
        record("lstsq", |c| linalg::lstsq(&general(c)?, &operand(c, 1)?, None))
            .small("[2,4,3] [4,2] diagonal=4.0 | [3,4] [3] | [4,3,2] [4,1,2] complex=true")
            .large("[1101,5,3] [1101,5,2] | [23,19,35] [19,7]")
            .needs_lengths(),
        rectangular(record("matrix_rank", |c| linalg::matrix_rank(&general(c)?, None)), ""),
        rectangular(
            record("matrix_norm", |c| linalg::matrix_norm(&general(c)?, c.choice("norm", NORMS)?)),
            "norm=nuclear",
        )
        .small("[3,4] norm=frobenius | [3,4] norm=spectral | [3,4] norm=one | [3,4] norm=infinity"),
        record("matrix_exp", |c| linalg::matrix_exp(&general(c)?))
            .small("[2,3,3] | [3,3]@-0.1..0.1 | [3,3,2] complex=true")
            .large("[3301,3,3] | [23,35,35]@-0.3..0.3")
            .loops(),
    ]
}
