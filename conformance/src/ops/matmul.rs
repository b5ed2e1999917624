//! Matrix products.

use gannet::{Result, Tensor};

use crate::{Call, Record};

/// A product as a broadcast multiplication and a sum.
fn product(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    match (a.rank(), b.rank()) {
        (_, 1) => a.mul(b)?.sum(Some(&[-1]), false),
        (1, _) => a.unsqueeze(1)?.mul(b)?.sum(Some(&[-2]), false),
        _ => a.unsqueeze(-1)?.mul(&b.unsqueeze(-3)?)?.sum(Some(&[-2]), false),
    }
}

fn kronecker(call: &Call) -> Result<Tensor> {
    let as_matrix = |x: &Tensor| x.reshape(&[-1, x.shape()[x.rank() - 1] as isize]);
    let blocks = Tensor::einsum("ij,kl->ikjl", &[&as_matrix(call.x(0)?)?, &as_matrix(call.x(1)?)?])?;
    let [i, k, j, l] = blocks.dims()?;
    blocks.reshape_to(&[i * k, j * l])
}

fn cross(call: &Call) -> Result<Tensor> {
    let axis = call.get("axis")?;
    let (a, b) = (call.x(0)?, call.x(1)?);
    let term = |i: isize, j: isize| a.select(axis, i)?.mul(&b.select(axis, j)?);
    let component = |i: isize, j: isize| term(i, j)?.sub(&term(j, i)?);
    Tensor::stack(&[&component(1, 2)?, &component(2, 0)?, &component(0, 1)?], axis)
}

fn distances(record: Record, power: f64) -> Record {
    record.small("[2,3,4] [5,4] | [3,1] [2,4,1]").large("[3,67,9] [131,9]").same_as(move |c| {
        let differences = c.x(0)?.unsqueeze(-2)?.sub(&c.x(1)?.unsqueeze(-3)?)?;
        differences.square()?.sum(Some(&[-1]), false)?.pow_scalar(power)
    })
}

pub(super) fn records() -> Vec<Record> {
    vec![
        op!(matmul(#1))
            .small("[3,4] [4,5] | [4] [4] | [4] [2,4,3] | [2,3,4] [4] | [2,1,2,3] [3,3,2] | [2,3,4] [4,2]")
            .large("[131,151] [151,97] | [5,37,67] [5,67,45] | [3,517] [517,259]")
            .same_as(|c| product(c.x(0)?, c.x(1)?)),
        op!(linear(#1, ?2))
            .small("[2,3,4] [4,5] [5] | [4] [4,3] [3] | [3,4] [4,2] -")
            .large("[3,43,151] [151,97] [97]")
            .same_as(|c| c.optional(2).into_iter().try_fold(product(c.x(0)?, c.x(1)?)?, |y, bias| y.add(bias))),
        op!(linear_mixed(#1, ?2))
            .small("[2,3,4] [4,5] [5] | [3,4] [4,2] -")
            .large("[3,43,151] [151,97] [97]")
            .same_as(|c| c.x(0)?.linear(c.x(1)?, c.optional(2))),
        op!(kron(#1)).small("[2,3] [3,2] | [3] [2,2]").large("[13,17] [11,19]").same_as(kronecker),
        op!(cross(#1, axis))
            .small("[4,3] [3] axis=-1 | [3,2] [3,2] axis=0")
            .large("[11003,3] [11003,3]")
            .same_as(cross),
        distances(op!(cdist(#1)), 0.5),
        distances(op!(cdist_squared(#1)), 1.0),
    ]
}
