//! Implicit reparameterisation gradients (Figurnov and others, 2018): how a gamma or beta sample moves with a shape
//! parameter, while the probability below it stays.
//!
//! The sample is taken as its logarithm or its logit, `t`, which neither underflows nor rounds to 1. Its slope is that
//! of the incomplete gamma or beta function over the density. Those functions have no second derivative in their
//! shapes, so the slope's own derivatives come from the integral that it equals, by a quadrature that is good to about
//! seven digits.

use gannet_core::autograd::{refs, will_record};
use gannet_core::ir::kernels::map::Expr;
use gannet_core::ir::kernels::math::Function::*;
use gannet_core::{Device, Dtype, Result, Tensor, formula, with_default_device};

use crate::support::{broadcast, derivative_rule, epsilon, lengths, with_derivative};

const OP: &str = "sample";
/// The nodes of the integral lie at `e^(τ - e^-τ)` times the density's own scale, for `τ` in this range and by this step.
const NODES: [f64; 3] = [-3.2, 12.0, 0.08];

/// The largest argument of an exponential in the integrand. `e^80` is still an `f32`.
const MAX_EXPONENT: f64 = 80.0;

/// As an op, the exponent of a sample. Its inputs are the shapes and then the sample's size, and `t` is the exponent plus the
/// logarithm of that.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Family {
    Gamma,
    Beta,
}

impl Family {
    /// `exponent`, tracked as a function of the `shapes`.
    pub fn tracked(self, shapes: &[&Tensor], size: &Tensor, exponent: Tensor) -> Result<Tensor> {
        if !will_record(shapes) {
            return Ok(exponent);
        }
        let mut inputs = shapes.iter().map(|shape| broadcast(shape, &lengths(size))).collect::<Result<Vec<_>>>()?;
        inputs.push(size.clone());
        with_derivative(self, &refs(&inputs), [exponent]).map(|[exponent]| exponent)
    }
}

derivative_rule!(Family, "sample", |self, cx| {
    let mut inputs = cx.inputs()?;
    let size = inputs.pop().expect("the size is the last input");
    let t = size.log()?.add(&cx.output(0)?)?;
    cx.each(|shape| {
        let slope = match (self, shape) {
            (Self::Gamma, _) => Slope(*self).apply(&[&t, &inputs[0]])?,
            (Self::Beta, 0) => Slope(*self).apply(&[&t, &inputs[0], &inputs[1]])?,
            // The other share has the negated logit, and the shapes the other way round.
            (Self::Beta, _) => Slope(*self).apply(&[&t.neg()?, &inputs[1], &inputs[0]])?.neg()?,
        };
        slope.mul(&cx.grad()?)
    })
});

/// How fast `t` moves with the first shape, from `t` and the shapes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Slope(Family);

impl Slope {
    fn apply(self, inputs: &[&Tensor]) -> Result<Tensor> {
        // Where a series has no second term, or a distribution is normal but for a skew, the limits take over.
        let formula = match self.0 {
            Family::Gamma => formula!(OP, |t, a; tiny, huge| {
                let x = t.call(Exp);
                let general = -a.call_with(GammaincSlope, &[x]) / (x * a.call_with(GammaDensity, &[x]));
                let near_zero = ((a + 1.0).call(Digamma) - t) / a;
                x.lt(tiny).select(near_zero, a.gt(huge).select(2.0 / (x + a - 1.0 / 3.0), general))
            }),
            Family::Beta => formula!(OP, |t, a, b; tiny| {
                let (x, rest) = (t.call(Sigmoid), (-t).call(Sigmoid));
                let whole = (a + b).call(Digamma);
                let of_x = -a.call_with(BetaincSlopeA, &[b, x]) / a.call_with(BetaDensity, &[b, x]);
                let of_rest = b.call_with(BetaincSlopeB, &[a, rest]) / b.call_with(BetaDensity, &[a, rest]);
                let general = t.lt(0.0).select(of_x, of_rest) / (x * rest);
                let (near_zero, near_one) = (((a + 1.0).call(Digamma) - whole - t) / a, (whole - a.call(Digamma)) / b);
                (x * (b + 1.0)).lt(tiny).select(near_zero, (rest * (a + 1.0)).lt(tiny).select(near_one, general))
            }),
        };
        let values: Vec<_> = inputs.iter().map(|input| input.detach()).collect();
        let tiny = epsilon(inputs[0]);
        let huge = tiny.powf(-2.0 / 3.0);
        let slope = formula.apply(&refs(&values), &[tiny, huge], inputs[0].dtype())?;
        with_derivative(self, inputs, [slope]).map(|[slope]| slope)
    }

    /// The integral, from `t` away from the mode, of the score times the density relative to that at `t`.
    fn integrated(self, inputs: &[&Tensor]) -> Result<Tensor> {
        let dtype = inputs[0].dtype();
        let [distances, weights] = quadrature(inputs[0])?;
        let inputs = inputs.iter().map(|input| input.unsqueeze(-1)).collect::<Result<Vec<_>>>()?;

        let (scale, integrand) = match self.0 {
            Family::Gamma => (
                formula!(OP, |t, a| signed_scale(a - t.call(Exp), t.call(Exp))),
                formula!(OP, |s, t, a| {
                    let log_ratio = a * s - t.call(Exp).chain(s.minimum(MAX_EXPONENT).call(Expm1));
                    log_ratio.call(Exp).chain(t + s - a.call(Digamma))
                }),
            ),
            Family::Beta => (
                formula!(OP, |t, a, b| {
                    let (x, rest) = (t.call(Sigmoid), (-t).call(Sigmoid));
                    signed_scale(a * rest - b * x, (a + b) * x * rest)
                }),
                formula!(OP, |s, t, a, b| {
                    let (log_x, log_rest) = (-(-t - s).call(Softplus), -(t + s).call(Softplus));
                    let log_ratio = a * (log_x + (-t).call(Softplus)) + b * (log_rest + t.call(Softplus));
                    log_ratio.call(Exp).chain(log_x - a.call(Digamma) + (a + b).call(Digamma))
                }),
            ),
        };
        let detached: Vec<_> = inputs.iter().map(Tensor::detach).collect();
        let scale = scale.apply(&refs(&detached), &[], dtype)?;
        let offsets = scale.mul(&distances)?;
        let operands: Vec<_> = [&offsets].into_iter().chain(&inputs).collect();
        let values = integrand.apply(&operands, &[], dtype)?;
        values.mul(&weights)?.sum(Some(&[-1]), true)?.mul(&scale)?.squeeze(-1)
    }
}

/// The nodes and the weights of a double exponential quadrature from 0 to ∞, in the dtype of `like` and on its device.
fn quadrature(like: &Tensor) -> Result<[Tensor; 2]> {
    let [first, last, step] = NODES;
    let taus = with_default_device(Device::Cpu, || Tensor::arange(first, last, step, Dtype::F64))?;
    let decay = taus.neg()?.exp()?;
    let nodes = taus.sub(&decay)?.exp()?;
    let weights = nodes.mul(&decay.add_scalar(1.0)?)?.mul_scalar(step)?;
    let converted = |table: Tensor| table.cast(like.dtype())?.to(like.device());
    Ok([converted(nodes)?, converted(weights)?])
}

/// How far a density with this `slope` and `curvature` in its logarithm reaches, and in which direction it falls.
fn signed_scale<'b>(slope: Expr<'b>, curvature: Expr<'b>) -> Expr<'b> {
    slope.gt(0.0).select(-1.0, 1.0) / (slope.abs() + curvature.sqrt())
}

derivative_rule!(Slope, "sample", |self, cx| { cx.through_function(&|inputs| Ok(vec![self.integrated(inputs)?])) });
