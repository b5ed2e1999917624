//! Uniform, normal and truncated normal numbers.

use std::f64::consts::{PI, TAU};

use gannet_kernels::math::Function::{Cos, Exp, Log, Sin};
use gannet_kernels::random::{Continuous, Standard};

use super::ATTEMPTS;
use super::philox::{Stream, fill_by_blocks};
use crate::ir::{self, Local, Type, Value};
use crate::{Array, Result, Script};

/// Fills an `F32` or `F64` array with draws.
pub fn continuous(script: &mut Script, state: Array, distribution: &Continuous, output: Array) -> Result {
    let Continuous { standard, scale, shift, limits: [least, most] } = *distribution;
    let ty = Type::of(output.dtype);
    let (standard, scale) = match standard {
        Standard::Truncated(low, high) if high <= 0.0 => (Standard::Truncated(-high, -low), -scale),
        _ => (standard, scale),
    };
    let draw = |block| match standard {
        Standard::Uniform => Stream::of(state).units(block, ty),
        Standard::Normal => normals(Stream::of(state).units(block, ty)),
        Standard::Truncated(low, high) => truncated(Stream::of(state), block, [low, high], ty),
    };
    fill_by_blocks(script, "draw", output, draw, |_, drawn| {
        let [scale, shift, least, most] = [scale, shift, least, most].map(|value| ir::number(value, ty));
        let value = drawn.mul_add(scale, shift);
        value.lt(least).select(least, value.gt(most).select(most, value))
    })
}

/// `-log(1 - unit)`, which is exponentially distributed.
fn exponential(unit: Value) -> Value {
    -(-unit + 1).call(Log, &[])
}

/// The Box-Muller transform: the first two numbers give radii, and the others angles.
fn normals(units: [Value; 4]) -> [Value; 4] {
    let radii = [0, 1].map(|at| (exponential(units[at]) * 2).sqrt());
    let angles = [2, 3].map(|at| units[at].mul_add(TAU, -PI));
    [(0, Cos), (1, Cos), (0, Sin), (1, Sin)].map(|(at, function)| radii[at] * angles[at].call(function, &[]))
}

/// The CPU's rejection sampler, for `high > 0`. Each element keeps its first accepted proposal.
fn truncated(stream: Stream, block: Value, [low, high]: [f64; 2], ty: Type) -> [Value; 4] {
    let peak = low.max(0.0);
    let number = |value: f64| ir::number(value, ty);
    let rate = 0.5 * peak + 0.5 * peak.hypot(2.0);
    let narrow = (high - low) * rate < if low < 0.0 { 2.5 } else { 1.5 };
    let judge = |proposal: Value, test: Value| {
        let passes = |exponent: Value| test.le(exponent.call(Exp, &[]));
        if narrow {
            let distance = proposal * number(high - low);
            let past_peak = distance + number(low - peak);
            (distance + number(low), passes(past_peak * (past_peak * -0.5 - number(peak))))
        } else if low < 0.0 {
            (proposal, proposal.ge(number(low)) & proposal.le(number(high)))
        } else {
            let distance = exponential(proposal) * number(1.0 / rate);
            let excess = distance - number(1.0 / rate);
            (distance + number(low), distance.le(number(high - low)) & passes(excess * excess * -0.5))
        }
    };
    let kept = [number(peak); 4].map(Local::new);
    let done = [false.into(); 4].map(Local::new);
    ir::for_range(0, 2 * ATTEMPTS, 2, |attempt| {
        let units = stream.attempt(attempt).units(block, ty);
        let (proposals, tests) = if low < 0.0 && !narrow {
            (normals(units), units)
        } else {
            (units, stream.attempt(attempt + 1).units(block, ty))
        };
        for at in 0..4 {
            let (value, accepted) = judge(proposals[at], tests[at]);
            let was_done = done[at].get();
            kept[at].set((accepted & !was_done).select(value, kept[at].get()));
            done[at].set(was_done | accepted);
        }
        ir::leave_if(done.iter().fold(true.into(), |all: Value, done| all & done.get()));
    });
    kept.map(Local::get)
}
