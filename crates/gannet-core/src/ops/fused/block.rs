//! A gated recurrent layer with a feed-forward part, as one autodiff node.

use gannet_kernels::fused::norm::Params;
use gannet_kernels::map::Expr;
use gannet_kernels::math::Function::Sigmoid;

use super::{GatedScanBackward, Gradient, Norm};
use crate::apply::apply_multi;
use crate::autograd::{Backward, Grads, is_recording};
use crate::op::{Op, Slot};
use crate::{Result, Tensor};

const NAME: &str = "fused_block";

/// [`Tensor::fused_block`]. The outputs after the first are what its backward pass would need a product to find again.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct FusedBlock {
    /// The `eps` of both normalisations.
    pub eps: f64,
}

fn silu(x: Expr) -> Expr {
    x * x.call(Sigmoid)
}

fn silu_slope(x: Expr) -> Expr {
    x.call(Sigmoid) * (x * (1.0 - x.call(Sigmoid)) + 1.0)
}

/// `silu(h · g2)`.
fn activated(h: &Tensor, g2: &Tensor) -> Result<Tensor> {
    formula!(NAME, |h, gain| silu(h * gain)).apply(&[h, g2], &[], h.dtype())
}

/// The gradient of `weight` in `input @ weight`.
fn weight_gradient(input: &Tensor, grad: &Tensor) -> Result<Tensor> {
    input.as_rows()?.t()?.matmul(&grad.as_rows()?)
}

fn widened<'a>(inputs: impl IntoIterator<Item = &'a Tensor>) -> Result<[Tensor; 10]> {
    let wide = inputs.into_iter().map(Tensor::widened).collect::<Result<Vec<_>>>()?;
    wide.try_into().map_err(|_| error!(Shape, NAME, "it takes ten tensors"))
}

impl FusedBlock {
    fn forward(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let [x, wa, wb, wo, wf1, wf2, g1, g2, g3, g4] = widened(inputs.iter().copied())?;
        let n = x.rms_norm_with(Some(&g1), self.eps)?;
        let width = g1.size();
        let gates = n.linear(&wa.narrow(0, 0, width)?, Some(&wa.select(0, -1)?))?.sigmoid()?;
        let h = gates.gated_scan(&n.matmul(&wb)?)?;
        let u = x.add(&activated(&h, &g2)?.matmul(&wo)?)?;
        let hidden = u.rms_norm_with(Some(&g3), self.eps)?.matmul(&wf1)?;
        let y = formula!(NAME, |u, fed, gain| fed * gain + u);
        let y = y.apply(&[&u, &hidden.silu()?.matmul(&wf2)?, &g4], &[], inputs[0].dtype())?;
        Ok(vec![y, gates, h, u, hidden])
    }

    /// The gradients of `x` and `gain` in `rms_norm(x) · gain`.
    fn through_norm(&self, grad: &Tensor, x: &Tensor, gain: &Tensor) -> Result<(Tensor, Tensor)> {
        let of = Norm { params: Params { centred: false, eps: self.eps }, gain: true, bias: false };
        let mut grads = apply_multi(Gradient { of, wanted: 0b11 }, &[grad, x, gain])?;
        Ok((grads.remove(0), grads.remove(0)))
    }

    fn first_order(&self, cx: &Backward) -> Result<Grads> {
        let [x, wa, wb, wo, wf1, wf2, g1, g2, g3, g4] = widened(&cx.inputs()?)?;
        let (gates, h, u, hidden) = (cx.output(1)?, cx.output(2)?, cx.output(3)?, cx.output(4)?);
        let dy = cx.grad()?.widened()?.to_contiguous()?;
        let dtype = x.dtype();
        let width = g1.size();
        let wanted = cx.wanted();
        let through_silu =
            |grad: &Tensor, x: &Tensor| formula!(NAME, |grad, x| grad * silu_slope(x)).apply(&[grad, x], &[], dtype);

        // With g4 folded into wf2, one product gives the gradients of both.
        let folded = (wanted[5] || wanted[9]).then(|| weight_gradient(&hidden.silu()?, &dy)).transpose()?;
        let d_hidden = through_silu(&dy.matmul(&wf2.mul(&g4)?.t()?)?, &hidden)?;
        let (du, dg3) = self.through_norm(&d_hidden.matmul(&wf1.t()?)?, &u, &g3)?;
        let du = du.add_reusing(dy)?;

        let d_scaled = through_silu(&du.matmul(&wo.t()?)?, &h.mul(&g2)?)?;
        let scanned = apply_multi(GatedScanBackward { gates: true }, &[&d_scaled.mul(&g2)?, &gates, &h])?;
        let d_logits = formula!(NAME, |grad, gate| grad * (gate * (1.0 - gate)));
        let db = &scanned[0];
        let d_logits = d_logits.apply(&[&scanned[1], &gates], &[], dtype)?;
        let dn = d_logits.matmul(&wa.narrow(0, 0, width)?.t()?)?.add_reusing(db.matmul(&wb.t()?)?)?;
        let (dx, dg1) = self.through_norm(&dn, &x, &g1)?;

        let n = x.rms_norm_with(Some(&g1), self.eps)?;
        let folded = || folded.as_ref().expect("it is there when either gradient is wanted");
        cx.each(|input| {
            let grad = match input {
                0 => dx.add(&du),
                1 => Tensor::cat(&[&weight_gradient(&n, &d_logits)?, &d_logits.as_rows()?.sum(Some(&[0]), true)?], 0),
                2 => weight_gradient(&n, db),
                3 => weight_gradient(&activated(&h, &g2)?, &du),
                4 => weight_gradient(&u.rms_norm_with(Some(&g3), self.eps)?, &d_hidden),
                5 => folded().mul(&g4),
                6 => Ok(dg1.clone()),
                7 => d_scaled.mul(&h)?.sum_to(&[width.into()]),
                8 => Ok(dg3.clone()),
                _ => folded().mul(&wf2)?.sum_to(&[width.into()]),
            };
            grad?.cast(cx.spec(input).dtype)
        })
    }
}

impl Op for FusedBlock {
    fn name(&self) -> &'static str {
        NAME
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.forward(inputs).map_err(|error| error.in_op(NAME)))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot != Slot::Output(0)
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        // Gradients that will be differentiated must depend on the inputs, not on saved results.
        if is_recording() { cx.through_decomposition() } else { self.first_order(cx) }
    }
}

impl Tensor {
    /// A gated recurrent layer with a feed-forward part, as one autodiff node:
    ///
    /// ```text
    /// n = rms_norm(x)·g1          h = gated_scan(sigmoid(n @ wa[..D] + wa[D]), n @ wb)
    /// u = x + silu(h·g2) @ wo     y = u + (silu((rms_norm(u)·g3) @ wf1) @ wf2)·g4
    /// ```
    ///
    /// `self` is `x`, `[B, T, D]`. `wa` is `[D + 1, D]` with the gate's bias as its last row, `wb` and `wo` are
    /// `[D, D]`, `wf1` is `[D, H]`, `wf2` is `[H, D]`, and the gains are `[D]`.
    #[track_caller]
    #[allow(clippy::too_many_arguments)]
    pub fn fused_block(
        &self,
        wa: &Self,
        wb: &Self,
        wo: &Self,
        wf1: &Self,
        wf2: &Self,
        g1: &Self,
        g2: &Self,
        g3: &Self,
        g4: &Self,
        eps: f32,
    ) -> Result<Self> {
        let d = self.sequence_width(NAME)?;
        let h = wf1.sizes().last().copied().unwrap_or(0);
        let weights = [
            ("wa", wa, [d + 1, d]),
            ("wb", wb, [d, d]),
            ("wo", wo, [d, d]),
            ("wf1", wf1, [d, h]),
            ("wf2", wf2, [h, d]),
        ];
        for (role, weight, shape) in weights {
            self.expect_operand(NAME, role, weight, &shape)?;
        }
        for (role, gain) in [("g1", g1), ("g2", g2), ("g3", g3), ("g4", g4)] {
            self.expect_operand(NAME, role, gain, &[d])?;
        }
        let inputs = [self, wa, wb, wo, wf1, wf2, g1, g2, g3, g4];
        let block = FusedBlock { eps: eps.into() };
        if crate::context::product_dtype(self.dtype()).is_some() {
            // Its own derivative is that of exact products.
            return Ok(block.forward(&inputs).map_err(|error| error.in_op(NAME))?.swap_remove(0));
        }
        Ok(apply_multi(block, &inputs)?.swap_remove(0))
    }
}
