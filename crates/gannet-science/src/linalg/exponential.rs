//! The matrix exponential, by scaling and squaring a Taylor series. It is all products, so it runs on any device.

use gannet_core::ir::kernels::math::Function::{Exp2, Log2};
use gannet_core::ir::{self, composite};
use gannet_core::{Result, Tensor, formula};
use gannet_graph::func::while_loop;

use super::matrices::{expect_square, identity, per_matrix, sides};
use super::norm::largest_sum;
use crate::support::{is_double, shape_of, widened};

const OP: &str = "matrix_exp";
/// The powers that are computed. The series is a polynomial in the last, with sums of the others as its coefficients.
const POWERS: usize = 4;
/// The most halvings that are taken back, whose fourth power is still an `f32`.
const MAX_UNDONE_HALVINGS: f64 = 30.0;

/// `I + a + a²/2 + a³/6 + …`, which solves `x' = a x` over one unit of time.
#[track_caller]
pub fn matrix_exp(a: &Tensor) -> Result<Tensor> {
    expect_square(OP, a)?;
    if shape_of(a).contains(&0) {
        return Ok(a.clone());
    }
    let _exact = ir::exact();
    composite(OP, || {
        let (powers, halvings) = scaled_powers(&widened(a)?)?;
        let square = |[x, left]: [Tensor; 2]| {
            // Squaring what is done could overflow, and spoil the gradient.
            let is_due = left.gt_scalar(0.0)?;
            let due = x.mask_fill(&is_due.not()?, 0.0)?;
            Ok([is_due.where_cond(&due.matmul(&due)?, &x)?, left.add_scalar(-1.0)?])
        };
        let any_left = |[_, left]: &[Tensor; 2]| left.gt_scalar(0.0)?.any(None, false);
        let [result, _] = while_loop(any_left, square, [series(&powers)?, halvings])?;
        result.cast(a.dtype())
    })
}

/// The first powers of `a` after it has been halved until the series converges fast, and how often that was.
fn scaled_powers(a: &Tensor) -> Result<(Vec<Tensor>, Tensor)> {
    let norm = |x: &Tensor| per_matrix(&largest_sum(&x.detach(), -2)?);
    let size = norm(a)?;
    let most = formula!(OP, |size| (size.gt(1.0) * size.lt(f64::INFINITY)).select(size.call(Log2).ceil(), 0.0));
    let most = most.apply(&[&size], &[], size.dtype())?;
    let mut powers = vec![times_power_of_two(a, &most, -1.0)?];
    for power in 1..POWERS {
        powers.push(powers[power - 1].matmul(&powers[0])?);
    }
    // The roots of the norms of powers bound the series too, and may be far smaller. Needless squarings would lose digits
    // (Al-Mohy and Higham, 2009).
    let undone = formula!(OP, |most, third, fourth| {
        let room = (third.call(Log2) / -3.0).minimum(fourth.call(Log2) / -4.0).floor();
        most.gt(0.0).select(room.minimum(most).minimum(MAX_UNDONE_HALVINGS).maximum(0.0), 0.0)
    });
    let undone = undone.apply(&[&most, &norm(&powers[2])?, &norm(&powers[3])?], &[], size.dtype())?;
    let powers =
        (1..).zip(&powers).map(|(power, x)| times_power_of_two(x, &undone, f64::from(power))).collect::<Result<_>>()?;
    Ok((powers, most.sub(&undone)?))
}

/// `x` times 2 to the power of `count * multiple`.
fn times_power_of_two(x: &Tensor, count: &Tensor, multiple: f64) -> Result<Tensor> {
    let power = formula!(OP, |count; multiple| (count * multiple).call(Exp2));
    x.mul(&power.apply(&[count], &[multiple], count.dtype())?.cast(x.dtype())?)
}

/// The Taylor series, as far as the dtype needs it for a matrix of norm 1.
fn series(powers: &[Tensor]) -> Result<Tensor> {
    let (first, last) = (&powers[0], &powers[POWERS - 1]);
    // Up to the power 20 or 12.
    let blocks = if is_double(first) { 5 } else { 3 };
    let weight = |power: usize| 1.0 / (1..=power).map(|factor| factor as f64).product::<f64>();
    let identity = identity(sides(first)[0], first)?;
    let mut total = last.mul_scalar(weight(blocks * POWERS))?;
    for block in (0..blocks).rev() {
        let weights = [1, 2, 3].map(|power| weight(block * POWERS + power));
        let sum = formula!(OP, |total, a, b, c, constant; x, y, z| total + c * z + b * y + a * x + constant);
        let constant = identity.mul_scalar(weight(block * POWERS))?;
        total = sum.apply(&[&total, &powers[0], &powers[1], &powers[2], &constant], &weights, first.dtype())?;
        if block > 0 {
            total = last.matmul(&total)?;
        }
    }
    Ok(total)
}
