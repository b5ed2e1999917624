//! Arithmetic, elementary functions, activations, comparisons and casts.

use gannet::Generator;

use crate::Record;

fn unary(record: Record, f: fn(f64) -> f64) -> Record {
    record.elementwise(1, "").each(move |x| f(x[0]))
}

fn binary(record: Record, f: fn(f64, f64) -> f64) -> Record {
    record.elementwise(2, "").each(move |x| f(x[0], x[1]))
}

fn logical(record: Record, f: fn(bool, bool) -> bool) -> Record {
    let record = record.small("bool[2,1,3] bool[4,1]").large("bool[3,131,257] bool[257]");
    record.each(move |x| f(x[0] != 0.0, x[1] != 0.0).into())
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f64) -> f64 {
    x.exp().ln_1p()
}

fn hard_sigmoid(x: f64) -> f64 {
    (x / 6.0 + 0.5).clamp(0.0, 1.0)
}

/// By its Taylor series, which is accurate on the samples' domain.
fn erf(x: f64) -> f64 {
    let (mut power, mut sum) = (x, 0.0);
    for n in 0..40 {
        sum += power / f64::from(2 * n + 1);
        power *= -x * x / f64::from(n + 1);
    }
    sum * std::f64::consts::FRAC_2_SQRT_PI
}

/// An op on two tensors of integers, the second from `range`.
fn on_bits(record: Record, range: &str, f: fn(i64, i64) -> i64) -> Record {
    record
        .small(&format!("i64[3,7]@-999..999 i64[7]@{range} | i32[3,1]@-999..999 i32[4]@{range}"))
        .large(&format!("i32[3,131,257]@-999..999 i32[257]@{range}"))
        .each(move |x| f(x[0] as i64, x[1] as i64) as f64)
}

pub(super) fn records() -> Vec<Record> {
    vec![
        unary(op!(neg), |x| -x),
        unary(op!(abs), f64::abs),
        unary(op!(sign), |x| if x == 0.0 { 0.0 } else { x.signum() }),
        unary(op!(square), |x| x * x),
        unary(op!(sqrt), f64::sqrt).domain(0.2, 4.0),
        unary(op!(rsqrt), |x| x.sqrt().recip()).domain(0.2, 4.0),
        unary(op!(reciprocal), f64::recip).domain(-4.0, -0.2),
        unary(op!(exp), f64::exp),
        unary(op!(exp2), f64::exp2),
        unary(op!(expm1), f64::exp_m1),
        unary(op!(log), f64::ln).domain(0.2, 4.0),
        unary(op!(log2), f64::log2).domain(0.2, 4.0),
        unary(op!(log10), f64::log10).domain(0.2, 4.0),
        unary(op!(log1p), f64::ln_1p).domain(-0.8, 4.0),
        unary(op!(sin), f64::sin).domain(-9.0, 9.0),
        unary(op!(cos), f64::cos).domain(-9.0, 9.0),
        unary(op!(tan), f64::tan).domain(-1.3, 1.3),
        unary(op!(asin), f64::asin).domain(-0.9, 0.9),
        unary(op!(acos), f64::acos).domain(-0.9, 0.9),
        unary(op!(atan), f64::atan),
        unary(op!(sinh), f64::sinh),
        unary(op!(cosh), f64::cosh),
        unary(op!(tanh), f64::tanh),
        unary(op!(asinh), f64::asinh),
        unary(op!(acosh), f64::acosh).domain(1.2, 5.0),
        unary(op!(atanh), f64::atanh).domain(-0.9, 0.9),
        unary(op!(erf), erf),
        unary(op!(floor), f64::floor),
        unary(op!(ceil), f64::ceil),
        unary(op!(round), f64::round_ties_even),
        unary(op!(trunc), f64::trunc),
        unary(op!(relu), |x| x.max(0.0)).exact(),
        unary(op!(sigmoid), sigmoid),
        unary(op!(silu), |x| x * sigmoid(x)),
        unary(op!(gelu), |x| x * sigmoid((8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x))),
        unary(op!(gelu_erf), |x| 0.5 * x * (1.0 + erf(x / 2f64.sqrt()))),
        unary(op!(softplus), softplus),
        unary(op!(log_sigmoid), |x| sigmoid(x).ln()),
        unary(op!(softsign), |x| x / (1.0 + x.abs())),
        unary(op!(mish), |x| x * softplus(x).tanh()),
        unary(op!(hard_sigmoid), hard_sigmoid).domain(-5.0, 5.0),
        unary(op!(hard_swish), |x| x * hard_sigmoid(x)).domain(-5.0, 5.0),
        unary(op!(is_nan), |x| x.is_nan().into()),
        unary(op!(is_inf), |x| x.is_infinite().into()),
        unary(op!(is_finite), |x| x.is_finite().into()),
        op!(leaky_relu(slope)).elementwise(1, "slope=0.25").each(|x| x[0].max(0.25 * x[0])),
        op!(elu(alpha)).elementwise(1, "alpha=0.5").each(|x| if x[0] > 0.0 { x[0] } else { 0.5 * x[0].exp_m1() }),
        op!(clamp(min, max)).elementwise(1, "min=-1.0 max=1.0").each(|x| x[0].clamp(-1.0, 1.0)).exact(),
        op!(add_scalar(scalar)).elementwise(1, "scalar=3.0").each(|x| x[0] + 3.0),
        op!(mul_scalar(scalar)).elementwise(1, "scalar=-3.0").each(|x| x[0] * -3.0),
        op!(div_scalar(scalar)).elementwise(1, "scalar=3.0").each(|x| x[0] / 3.0),
        op!(pow_scalar(exponent))
            .elementwise(1, "exponent=1.7")
            .small("[5] exponent=2.0 | [5] exponent=3.0 | [5] exponent=0.5 | [5] exponent=-0.5 | [5] exponent=-1.0")
            .domain(0.3, 3.0)
            .same_as(|c| c.x(0)?.log()?.mul_scalar(c.get("exponent")?)?.exp()),
        binary(op!(add(#1)), |a, b| a + b),
        binary(op!(sub(#1)), |a, b| a - b),
        binary(op!(mul(#1)), |a, b| a * b),
        binary(op!(div(#1)), |a, b| a / b).domain(0.3, 3.0),
        binary(op!(pow(#1)), f64::powf).domain(0.3, 3.0),
        binary(op!(atan2(#1)), f64::atan2),
        binary(op!(hypot(#1)), f64::hypot),
        binary(op!(logaddexp(#1)), |a, b| (a.exp() + b.exp()).ln()),
        binary(op!(maximum(#1)), f64::max).exact(),
        binary(op!(minimum(#1)), f64::min).exact(),
        binary(op!(eq(#1)), |a, b| (a == b).into()),
        binary(op!(ne(#1)), |a, b| (a != b).into()),
        binary(op!(lt(#1)), |a, b| (a < b).into()),
        binary(op!(le(#1)), |a, b| (a <= b).into()),
        binary(op!(gt(#1)), |a, b| (a > b).into()),
        binary(op!(ge(#1)), |a, b| (a >= b).into()),
        op!(eq_scalar(scalar)).elementwise(1, "scalar=1.0").each(|x| (x[0] == 1.0).into()),
        op!(ne_scalar(scalar)).elementwise(1, "scalar=1.0").each(|x| (x[0] != 1.0).into()),
        op!(lt_scalar(scalar)).elementwise(1, "scalar=1.0").each(|x| (x[0] < 1.0).into()),
        op!(le_scalar(scalar)).elementwise(1, "scalar=1.0").each(|x| (x[0] <= 1.0).into()),
        op!(gt_scalar(scalar)).elementwise(1, "scalar=1.0").each(|x| (x[0] > 1.0).into()),
        op!(ge_scalar(scalar)).elementwise(1, "scalar=1.0").each(|x| (x[0] >= 1.0).into()),
        on_bits(op!(bit_and(#1)), "-99..99", |a, b| a & b),
        on_bits(op!(bit_or(#1)), "-99..99", |a, b| a | b),
        on_bits(op!(bit_xor(#1)), "-99..99", |a, b| a ^ b),
        on_bits(op!(shift_left(#1)), "-2..20", |a, b| if b < 0 { 0 } else { a << b }),
        on_bits(op!(shift_right(#1)), "-2..70", |a, b| a >> if b < 0 { 63 } else { b.min(63) }),
        op!(bit_not).small("i64[3,7]@-99..99 | i32[]@-9..9").large("i32[131,257]@-99..99").each(|x| -1.0 - x[0]),
        op!(floor_div(#1))
            .small("[3,7]@-9..9 [7]@1..4 | [9]@-9..9 [9]@-4..-1")
            .large("[3,131,257]@-9..9 [257]@1..4")
            .each(|x| (x[0] / x[1]).floor()),
        op!(rem(#1))
            .small("[3,7]@-9..9 [7]@1..4 | [9]@-9..9 [9]@-4..-1")
            .large("[3,131,257]@-9..9 [257]@1..4")
            .each(|x| x[0] - (x[0] / x[1]).floor() * x[1]),
        logical(op!(and(#1)), |a, b| a & b),
        logical(op!(or(#1)), |a, b| a | b),
        logical(op!(xor(#1)), |a, b| a ^ b),
        op!(not).small("bool[3,7]").large("bool[3,131,257]").each(|x| 1.0 - x[0]),
        op!(where_cond(#1, #2))
            .small("bool[3,7] [3,7] [3,7] | bool[2,1,3] [4,1] []")
            .large("bool[131,257] [3,131,257] [257]")
            .each(|x| if x[0] != 0.0 { x[1] } else { x[2] })
            .exact(),
        op!(mask_fill(#1, value))
            .small("[3,7] bool[3,7] value=1.0 | [2,4,3] bool[4,1]")
            .large("[3,131,257] bool[131,257]")
            .each(|x| if x[1] != 0.0 { 1.0 } else { x[0] })
            .exact(),
        // The mask depends on the seed and the position alone.
        Record::new("dropout", |c| c.x(0)?.dropout(c.get("p")?, &Generator::new(7))).elementwise(1, "p=0.25").random(),
        op!(cast(dtype)).elementwise(1, "dtype=f64").each(|x| x[0]).exact(),
    ]
}
