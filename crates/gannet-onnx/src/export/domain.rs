//! The `gannet` domain: operators that standard ONNX lacks. Files hold these names, so none may ever change its meaning.
//!
//! Where standard operators can compute one, if less exactly, a file also defines it as a function for other runtimes.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LN_2, LN_10, PI};

use gannet_core::ir;
use gannet_core::ir::base::length;
use gannet_core::ir::kernels::map::{Builder, Expr};
use gannet_core::ir::kernels::math::Function::{self, Atan, Cos, Erf, Exp, Log, Pow, Sin, Softplus, Tanh};
use gannet_core::ir::kernels::random::{Continuous, Standard};
use gannet_core::ir::kernels::scan::Rule;
use gannet_core::ops::{Draw, Scan, call_function};
use gannet_core::{Dtype, Generator, Result, Tensor, with_default_device};

use super::draft::{Body, Draft, Value, int, ints};
use super::{message, ops};
use crate::call::Call;
use crate::operators::{Operator::Plain, Table};
use crate::program::missing;
use crate::proto::{AttributeProto, FunctionProto, GraphProto, attribute_type};

pub(crate) const NAME: &str = "gannet";
pub(crate) const VERSION: i64 = 1;

macro_rules! domain {
    ($($function:ident)*; $($name:literal => $run:expr,)*) => {
        pub(crate) const OPERATORS: Table = &[
            $((stringify!($function), Plain(|call| apply(Function::$function, call))),)*
            $(($name, Plain($run)),)*
        ];

        /// The operator that computes `function`, with the domain's name before it.
        pub(super) fn operator_of(function: Function) -> Option<&'static str> {
            match function {
                $(Function::$function => Some(concat!("gannet.", stringify!($function))),)*
                _ => None,
            }
        }
    };
}

domain! {
    Exp2 Expm1 Log2 Log10 Log1p Atan2 Hypot Sinpi Cospi Rcbrt Saturate Significand Exponent Ldexp GeluSlope GeluErfSlope
    Erfc Erfcx Erfinv Erfcinv NormCdf LogNormCdf InvNormCdf Gaussian InverseGaussian NormPdf LogNormCdfSlope TailRatio
    Gamma LogGamma Digamma Polygamma J0 J1 Y0 Y1 Jn Yn I0e I1e I0eMoment
    Gammainc Gammaincc GammaincSlope GammaDensity Betainc BetaincSlopeA BetaincSlopeB BetaDensity;
    "CumProd" => |call| call.tensor(0)?.cumprod(0)?.cast(call.kind_at(0)?.dtype()),
    "LogCumSumExp" => |call| call.tensor(0)?.logcumsumexp(0),
    "LinearScan" => linear_scan,
    "GatedScan" => |call| call.tensor(0)?.gated_scan(&call.tensor(1)?),
    "Dropout" => |call| call.tensor(0)?.dropout(call.read_one(2)?, &generator(call, 1)?),
    "RandomCategorical" => |call| generator(call, 0)?.categorical(&call.tensor(1)?),
    "RandomPermutation" => random_permutation,
    "RandomIntegers" => random_integers,
    "RandomFloats" => random_floats,
}

fn apply(function: Function, call: &Call) -> Result<Tensor> {
    call_function(function, &call.tensors()?.iter().collect::<Vec<_>>())
}

fn linear_scan(call: &Call) -> Result<Tensor> {
    let (terms, factors) = (call.tensor(0)?, call.tensor(1)?);
    let alike = (terms.shape(), terms.dtype()) == (factors.shape(), factors.dtype());
    let fits = alike && terms.rank() > 0 && matches!(terms.dtype(), Dtype::F32 | Dtype::F64);
    require!(fits, Shape, "it takes two f32 or f64 tensors of one shape, with an axis");
    ir::apply(Scan { rule: Rule::Linear, axis: 0, reverse: false }, &[&terms, &factors])
}

/// A generator whose state is the input at `index`.
fn generator(call: &Call, index: usize) -> Result<Generator> {
    let state = call.tensor(index)?;
    let generator = with_default_device(state.device(), || Generator::new(0));
    generator.state().set(&state).map(|()| generator)
}

fn drawn_shape(call: &Call) -> Result<Vec<usize>> {
    let length = |len: i64| usize::try_from(len).map_err(|_| fault!(Shape, "a length is {len}"));
    call.read::<i64>(1)?.into_iter().map(length).collect()
}

fn random_permutation(call: &Call) -> Result<Tensor> {
    let [len] = drawn_shape(call)?[..] else { return Err(fault!(Shape, "a permutation has one axis")) };
    generator(call, 0)?.permutation(len)
}

fn random_integers(call: &Call) -> Result<Tensor> {
    let [low, high] = call.read::<i64>(2)?[..] else { return Err(fault!(Shape, "its range is not two numbers")) };
    generator(call, 0)?.integers(&drawn_shape(call)?, low, high)
}

fn random_floats(call: &Call) -> Result<Tensor> {
    let [low, high, scale, shift, least, most] = [2, 3, 4, 5, 6, 7].map(|index| call.read_one::<f64>(index));
    let low = low?;
    let high = high?;
    let limits = [least?, most?];
    require!(low <= high && limits[0] <= limits[1], Domain, "its range is empty");
    let standard = match call.choice("distribution", &["uniform", "normal", "truncated_normal"])? {
        "uniform" => Standard::Uniform,
        "normal" => Standard::Normal,
        _ => Standard::Truncated(low.clamp(-1e30, 1e30), high.clamp(-1e30, 1e30)),
    };
    let dtype = call.kind("dtype")?.ok_or_else(|| missing("dtype"))?.dtype();
    let distribution = Continuous { standard, scale: scale?, shift: shift?, limits };
    let draw = Draw::floats("RandomFloats", distribution, &length::fixed(&drawn_shape(call)?), dtype)?;
    ir::apply(draw, &[&generator(call, 0)?.state().get()])?.cast(dtype)
}

type Formula = for<'b> fn([Expr<'b>; 3]) -> Expr<'b>;

/// An elementwise operator in standard ones, and its number of inputs.
fn formula_of(op: &str) -> Option<(usize, Formula)> {
    fn density(x: Expr) -> Expr {
        (x * x * -0.5).call(Exp) * (0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2)
    }
    fn distribution(x: Expr) -> Expr {
        ((x * FRAC_1_SQRT_2).call(Erf) + 1.0) * 0.5
    }
    fn angle(x: Expr) -> Expr {
        (x - (x * 0.5).round() * 2.0) * PI
    }
    let unary: Formula = match op {
        "Exp2" => |[x, ..]| x.constant(2.0).call_with(Pow, &[x]),
        "Expm1" => |[x, ..]| (x * 0.5).call(Tanh) * (x.call(Exp) + 1.0),
        "Log2" => |[x, ..]| x.call(Log) / LN_2,
        "Log10" => |[x, ..]| x.call(Log) / LN_10,
        // The quotient undoes the rounding of the sum.
        "Log1p" => |[x, ..]| {
            let sum = x + 1.0;
            sum.eq(1.0).maximum(sum.eq(f64::INFINITY)).select(x, sum.call(Log) * (x / (sum - 1.0)))
        },
        "Sinpi" => |[x, ..]| angle(x).call(Sin),
        "Cospi" => |[x, ..]| angle(x).call(Cos),
        "Rcbrt" => |[x, ..]| x.lt(0.0).select(-1.0, 1.0) * x.abs().call_with(Pow, &[x.constant(-1.0 / 3.0)]),
        "Saturate" => |[x, ..]| x.gt(0.0).select(x.minimum(1.0), 0.0),
        "Erfc" => |[x, ..]| 1.0 - x.call(Erf),
        "NormCdf" => |[x, ..]| distribution(x),
        "NormPdf" => |[x, ..]| density(x),
        "Gaussian" => |[x, ..]| (-(x * x)).call(Exp),
        "GeluErfSlope" => |[x, ..]| distribution(x) + x * density(x),
        "GeluSlope" => |[x, ..]| {
            let (scale, cubic) = (FRAC_2_SQRT_PI * FRAC_1_SQRT_2, 0.044715);
            let t = ((x * x * cubic + 1.0) * x * scale).call(Tanh);
            (t + 1.0 + (1.0 - t * t).chain(x * (x * x * (3.0 * cubic) + 1.0) * scale)) * 0.5
        },
        "Hypot" => {
            return Some((2, |[x, y, _]| {
                let high = x.abs().maximum(y.abs());
                let low = x.abs().minimum(y.abs());
                let is_plain = high.eq(0.0).maximum(high.eq(f64::INFINITY));
                is_plain.select(high, high * ((low / high) * (low / high) + 1.0).sqrt())
            }));
        }
        "Atan2" => {
            return Some((2, |[y, x, _]| {
                let half_turn = (1.0 / x).lt(0.0).select((1.0 / y).lt(0.0).select(-PI, PI), 0.0);
                y.eq(0.0).select(y, (y / x).call(Atan)) + half_turn
            }));
        }
        _ => return None,
    };
    Some((1, unary))
}

/// A scan in standard operators.
struct Recurrence {
    inputs: usize,
    axis: usize,
    start: f64,
    /// The next state, from the present one and an element of each input.
    step: Formula,
}

fn recurrence_of(op: &str) -> Option<Recurrence> {
    let (inputs, axis, start, step): (_, _, _, Formula) = match op {
        "CumProd" => (1, 0, 1.0, |[state, x, _]| state * x),
        "LogCumSumExp" => (1, 0, f64::NEG_INFINITY, |[state, x, _]| {
            state.maximum(x) + state.eq(x).select(0.0, -(state - x).abs()).call(Softplus)
        }),
        "LinearScan" => (2, 0, 0.0, |[state, x, factor]| state.chain(factor) + x),
        "GatedScan" => (2, 1, 0.0, |[state, gate, x]| gate * state + x),
        _ => return None,
    };
    Some(Recurrence { inputs, axis, start, step })
}

/// The definition of `op` for runtimes that lack it, if it has one.
pub(super) fn definition(op: &str) -> Option<Result<FunctionProto>> {
    let body = match formula_of(op) {
        Some((inputs, formula)) => body("x", inputs, 1, |draft, x| evaluate(draft, formula, x)),
        None => recurrence_of(op).map(|scan| body("x", scan.inputs, 1, |draft, x| scan.write(draft, x)))?,
    };
    Some(body.map(|body| FunctionProto {
        name: op.into(),
        domain: NAME.into(),
        input: body.input.into_iter().map(|input| input.name).collect(),
        output: body.output.into_iter().map(|output| output.name).collect(),
        node: body.node,
        ..Default::default()
    }))
}

/// A graph for any dtype, which gives the value that `write` returns as each of its outputs.
fn body(
    prefix: &str,
    inputs: usize,
    outputs: usize,
    write: impl Fn(&Draft, &[Value]) -> Result<Value>,
) -> Result<GraphProto> {
    let mut draft = Draft::default();
    let given: Vec<_> = (0..inputs).map(|_| draft.push(Body::Input, Dtype::F64)).collect();
    draft.generic = Some(given[0]);
    draft.outputs = vec![write(&draft, &given)?; outputs];
    let names =
        |role: &str, count: usize| (0..count).map(|index| format!("{prefix}_{role}_{index}")).collect::<Vec<_>>();
    message::graph(&draft, &names("input", inputs), &names("output", outputs), prefix, false)
}

fn evaluate(draft: &Draft, formula: Formula, inputs: &[Value]) -> Result<Value> {
    let builder = Builder::default();
    let program = builder.finish(&[formula([0, 1, 2].map(|index| builder.input(index)))]);
    ops::program(draft, &program, &[], inputs, Dtype::F64)
}

impl Recurrence {
    fn write(&self, to: &Draft, x: &[Value]) -> Result<Value> {
        let step = body("step", 1 + x.len(), 2, |draft, operands| evaluate(draft, self.step, operands))?;
        let shape = |bound: &str, axis: usize| to.typed("Shape", &x[..1], &[int(bound, axis as i64)], Dtype::I64);
        let others =
            to.node_with("Concat", &[shape("end", self.axis), shape("start", self.axis + 1)], &[int("axis", 0)]);
        let start = to.node("Expand", &[to.number(self.start, Dtype::F64), others]);
        let attributes = [
            AttributeProto {
                name: "body".into(),
                kind: attribute_type::GRAPH,
                g: Some(step.into()),
                ..Default::default()
            },
            int("num_scan_inputs", x.len() as i64),
            ints("scan_input_axes", &vec![self.axis; x.len()]),
            ints("scan_output_axes", &[self.axis]),
        ];
        to.node_with("Scan", &[&[start], x].concat(), &attributes);
        Ok(to.second(Dtype::F64))
    }
}
