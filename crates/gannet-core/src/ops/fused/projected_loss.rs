//! A linear layer and a cross-entropy, a chunk of rows at a time, so that the logits are never all in memory.

use gannet_base::length::any_open;
use gannet_kernels::fused::class_loss::{Params, Total};

use super::{ClassLoss, CrossEntropyOptions, Gradient, Reduce};
use crate::apply::{apply, apply_multi};
use crate::autograd::{Backward, Grads, checkpoint, is_recording, refs, will_record};
use crate::op::{Op, Slot};
use crate::ops::precision::Rounded;
use crate::storage::refuse_huge_broadcast;
use crate::{Dtype, Result, Tensor};

/// The logits in a chunk: 64 MiB in `f32`.
const CHUNK: usize = 16 << 20;
/// With fewer rows in a chunk, reading the weight again would show in the time.
const FEWEST_ROWS: usize = 256;

/// From rows, a weight, targets and perhaps a bias, to a loss of rank 0. The gradients of that for the `wanted` inputs
/// are further outputs, found while each chunk's logits are at hand, so that no product is computed twice.
#[derive(Debug, Clone, Copy, PartialEq)]
struct ProjectedLoss {
    loss: ClassLoss,
    chunk: usize,
    /// For the rows, the weight, the targets and the bias.
    wanted: [bool; 4],
}

/// The first row and the length of each chunk.
fn chunks(rows: usize, chunk: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..rows).step_by(chunk).map(move |start| (start, chunk.min(rows - start)))
}

/// Half floats give a loss in `f32`.
#[track_caller]
fn whole(loss: ClassLoss, inputs: &[&Tensor]) -> Result<Tensor> {
    apply(loss, &[&inputs[0].linear_mixed(inputs[1], inputs.get(3).copied())?.widened()?, inputs[2]])
}

/// What a sum of losses is divided by.
fn divisor(loss: ClassLoss, dtype: Dtype, targets: &Tensor) -> Result<Tensor> {
    match loss.params.total {
        Total::Mean => loss.weights(dtype, targets, None)?.sum(None, false),
        _ => Tensor::splat(&[], 1.0, dtype, targets.device()),
    }
}

/// Adds `part` to a `total` that starts as `None`. Half floats are added in `f32`.
fn accumulate(total: &mut Option<Tensor>, part: Tensor) -> Result<()> {
    let part = part.widened()?;
    *total = Some(if let Some(total) = total.take() { total.add(&part)? } else { part });
    Ok(())
}

impl ProjectedLoss {
    fn definition(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        let x = inputs[0];
        let weight = inputs[1];
        let targets = inputs[2];
        let bias = inputs.get(3).copied();
        let summed = ClassLoss { params: Params { total: Total::Sum, ..self.loss.params }, ..self.loss };
        let divisor = divisor(self.loss, gannet_kernels::map::compute_type([x.dtype()]), targets)?;
        let [wants_rows, wants_weight, _, wants_bias] = self.wanted;
        let mut for_rows = Vec::new();
        let (mut total, mut for_weight, mut for_bias) = (None, None, None);
        for (start, len) in chunks(x.sizes()[0], self.chunk) {
            let (rows, targets) = (x.narrow(0, start, len)?, targets.narrow(0, start, len)?);
            let logits = rows.linear_mixed(weight, bias)?.widened()?;
            accumulate(&mut total, apply(summed, &[&logits, &targets])?)?;
            if !self.wanted.contains(&true) {
                continue;
            }
            let slopes = apply(Gradient { of: summed, wanted: 1 }, &[&divisor.reciprocal()?, &logits, &targets])?;
            drop(logits);
            let factors = slopes.cast(x.dtype())?;
            if wants_rows {
                for_rows.push(factors.linear_mixed(&weight.t()?, None)?);
            }
            if wants_weight {
                // A transposed weight, as a tied one is, gets a transposed gradient.
                let is_transposed = weight.layout().strides()[0] == 1;
                let part = if is_transposed { factors.t()?.matmul(&rows)?.t()? } else { rows.t()?.matmul(&factors)? };
                accumulate(&mut for_weight, part)?;
            }
            if wants_bias {
                accumulate(&mut for_bias, slopes.sum(Some(&[0]), false)?)?;
            }
        }
        let mut outputs = vec![total.expect("there is a chunk").div(&divisor)?];
        if wants_rows {
            outputs.push(Tensor::cat(&refs(&for_rows), 0)?);
        }
        outputs.extend(for_weight);
        outputs.extend(for_bias);
        Ok(outputs)
    }
}

impl Op for ProjectedLoss {
    fn name(&self) -> &'static str {
        self.loss.name
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        Some(self.definition(inputs))
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot != Slot::Output(0)
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let is_unforeseen = cx.wanted().iter().zip(self.wanted).any(|(&asked, known)| asked && !known);
        if is_recording() || is_unforeseen {
            return cx.through_function(&|inputs| Ok(vec![whole(self.loss, inputs)?]));
        }
        cx.each(|input| {
            let known = cx.output(1 + self.wanted[..input].iter().filter(|&&wanted| wanted).count())?;
            formula!("mul", |known, grad| known * grad).apply(&[&known, &cx.grad()?], &[], cx.spec(input).dtype)
        })
    }
}

/// The same as [`ProjectedLoss`], or a loss for each row, with each chunk's logits computed again by a backward pass.
#[track_caller]
fn recomputed(loss: ClassLoss, chunk: usize, inputs: &[&Tensor]) -> Result<Tensor> {
    let of_rows = ClassLoss { params: Params { total: Total::None, ..loss.params }, ..loss };
    let mut parts = Vec::new();
    for (start, len) in chunks(inputs[0].sizes()[0], chunk) {
        let (rows, targets) = (inputs[0].narrow(0, start, len)?, inputs[2].narrow(0, start, len)?);
        let own = [&[&rows, inputs[1], &targets], &inputs[3..]].concat();
        parts.extend(checkpoint(move |own| Ok(vec![whole(of_rows, own)?]), &own)?);
    }
    let losses = Tensor::cat(&refs(&parts), 0)?;
    if loss.params.total == Total::None {
        return Ok(losses);
    }
    losses.sum(None, false)?.div(&divisor(loss, losses.dtype(), inputs[2])?)
}

/// `loss` of the logits `x @ weight + bias`, in `f32` for half floats; `None` if they are few enough to store. The
/// operands are floats that fit each other, and the targets are `I64` with one for each row.
#[track_caller]
pub fn loss_in_chunks(
    loss: ClassLoss,
    [x, weight, targets]: [&Tensor; 3],
    bias: Option<&Tensor>,
) -> Result<Option<Tensor>> {
    let rows = targets.size();
    let classes = weight.sizes()[1];
    let count = rows.div_ceil((CHUNK / classes.max(1)).max(FEWEST_ROWS));
    if count < 2 || !loss.params.logits || any_open(&x.lengths()) || any_open(&weight.lengths()) {
        return Ok(None);
    }
    // The kernels see only a chunk each.
    [x, targets].into_iter().try_for_each(|input| refuse_huge_broadcast(loss.name, input))?;
    let x = x.as_rows()?;
    let flat = targets.flatten()?;
    let chunk = rows.div_ceil(count);
    let inputs: Vec<_> = [&x, weight, &flat].into_iter().chain(bias).collect();
    // Slopes in `f16` would underflow before a loss scale reached them.
    if loss.params.total == Total::None || x.dtype() == Dtype::F16 {
        let losses = recomputed(loss, chunk, &inputs)?;
        return Ok(Some(if losses.rank() == 0 { losses } else { losses.reshaped(&targets.lengths())? }));
    }
    let wanted = std::array::from_fn(|input| inputs.get(input).is_some_and(|input| will_record(&[input])));
    Ok(Some(apply_multi(ProjectedLoss { loss, chunk, wanted }, &inputs)?.swap_remove(0)))
}

impl Tensor {
    /// [`Self::cross_entropy_with`] of the logits `self.linear(weight, bias)`, which are computed a chunk of rows at a
    /// time where they would take over 64 MiB. A compiled function does the same for the two ops by itself. Beside
    /// `f32` inputs the weight may be of half floats, as in [`Self::linear_mixed`].
    ///
    /// ```
    /// use gannet::{Dtype, Reduce, Tensor};
    ///
    /// let (hidden, table) = (Tensor::ones(&[2, 8], Dtype::F64)?, Tensor::zeros(&[100, 8], Dtype::F64)?);
    /// let next = Tensor::from_vec([2], vec![7i64, 42])?;
    /// let loss = hidden.linear_cross_entropy(&table.t()?, None, &next, Reduce::Mean, Default::default())?;
    /// assert!((loss.item::<f64>()? - 100f64.ln()).abs() < 1e-12);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn linear_cross_entropy(
        &self,
        weight: &Self,
        bias: Option<&Self>,
        target: &Self,
        reduce: Reduce,
        options: CrossEntropyOptions,
    ) -> Result<Self> {
        let op = "linear_cross_entropy";
        let loss = ClassLoss::cross_entropy(op, reduce).with_options(self.sizes(), options)?;
        let width = self.row_width(op)?;
        let shape = weight.sizes();
        let fits = shape.len() == 2 && shape[0] == width;
        ensure!(
            fits,
            Shape,
            op,
            "for an input of {:?}, the weight must be [{width}, classes], not {shape:?}",
            self.sizes()
        );
        let target = loss.checked_targets(&[&self.sizes()[..self.rank() - 1], &shape[1..]].concat(), target)?;
        let rounded = Rounded::of(self, weight, bias)?;
        let (x, weight, bias) =
            rounded.as_ref().map_or((self, weight, bias), |own| (&own.x, &own.weight, own.bias.as_ref()));
        if !(x.dtype() == Dtype::F32 && gannet_base::dtype::is_half(weight.dtype())) {
            x.expect_same_dtype(op, weight)?;
        }
        bias.map_or(Ok(()), |bias| x.expect_operand(op, "the bias", bias, &shape[1..]))?;
        let total = match blame!(op, loss_in_chunks(loss, [x, weight, &target], bias)) {
            Some(total) => total,
            None => blame!(op, whole(loss, &[x, weight, &target].into_iter().chain(bias).collect::<Vec<_>>())),
        };
        total.cast(self.dtype())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Generator;
    use crate::autograd::{gradcheck, hessian};

    #[test]
    fn chunks_give_the_loss_and_the_derivatives_of_the_whole() -> Result<()> {
        let generator = Generator::new(0);
        let normal = |shape: &[usize]| generator.normal(shape, 0.0, 1.0, Dtype::F64);
        let (x, bias) = (normal(&[7, 3])?, normal(&[5])?);
        // All the targets of the first chunk can be ignored.
        let targets = Tensor::from_vec([7], vec![1i64, 1, 1, 0, 4, 1, 2])?;
        for (total, weight) in [(Total::Mean, normal(&[3, 5])?), (Total::Sum, normal(&[5, 3])?.t()?)] {
            for (ignored, smoothing) in [(None, 0.0), (Some(1), 0.2)] {
                let loss = ClassLoss { name: "test", params: Params { logits: true, ignored, smoothing, total } };
                let op = ProjectedLoss { loss, chunk: 3, wanted: [true, true, false, true] };
                let kept = |own: &[&Tensor]| Ok(apply_multi(op, &[own[0], own[1], &targets, own[2]])?.swap_remove(0));
                let again = |own: &[&Tensor]| recomputed(loss, 3, &[own[0], own[1], &targets, own[2]]);
                let plain = |x: &Tensor| whole(loss, &[x, &weight, &targets, &bias]);
                for chunked in [&kept as &dyn Fn(&[&Tensor]) -> Result<Tensor>, &again] {
                    gradcheck(|own| Ok(vec![chunked(own)?]), &[&x, &weight, &bias])?;
                    let of_rows = |x: &Tensor| chunked(&[x, &weight, &bias]);
                    for error in [of_rows(&x)?.sub(&plain(&x)?)?, hessian(of_rows, &x)?.sub(&hessian(plain, &x)?)?] {
                        assert!(error.to_vec::<f64>()?.iter().all(|error| error.abs() < 1e-12), "{loss:?}");
                    }
                }
            }
        }
        Ok(())
    }
}
