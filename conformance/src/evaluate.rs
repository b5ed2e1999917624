//! Running an op and its derivatives.

use std::panic::{AssertUnwindSafe, catch_unwind};

use gannet::{Result, Tensor, compile, grad, grad_tracked, jvp};

use crate::Record;
use crate::array::Array;
use crate::call::{Attrs, Call, malformed};

/// An op with its arguments.
#[derive(Clone, Copy)]
pub struct Trial<'a> {
    /// The op.
    pub record: &'a Record,
    /// Its tensors; `None` is one left out.
    pub args: &'a [Option<Tensor>],
    /// Its other arguments.
    pub attrs: &'a Attrs,
    /// Whether everything runs inside `compile`.
    pub compiled: bool,
}

/// Runs `f`, and turns a panic into its message.
pub fn caught<T>(f: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(f)).map_err(|payload| {
        let message = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
        format!("panicked: {}", message.unwrap_or("no message"))
    })
}

/// Names the stage at which a check or an op failed.
pub fn at<T, E: std::fmt::Display>(stage: impl std::fmt::Display, result: Result<T, E>) -> Result<T, String> {
    result.map_err(|cause| format!("{stage}: {cause}"))
}

/// `Σ sum(a[i] * b[i])`.
fn inner_product(a: &[Tensor], b: &[Tensor]) -> Result<Tensor> {
    let term = |(a, b): (&Tensor, &Tensor)| {
        if a.shape() == b.shape() {
            a.mul(&b.cast(a.dtype())?)?.sum(None, false)
        } else {
            Err(malformed(format!("{:?} cannot be weighted by {:?}", a.shape(), b.shape())))
        }
    };
    let total = a.iter().zip(b).map(term).reduce(|total, term| total?.add(&term?));
    total.unwrap_or_else(|| Err(malformed("there is nothing to differentiate")))
}

/// A reference to each tensor.
pub fn refs(tensors: &[Tensor]) -> Vec<&Tensor> {
    tensors.iter().collect()
}

/// A clone of each tensor.
pub fn owned(tensors: &[&Tensor]) -> Vec<Tensor> {
    tensors.iter().copied().cloned().collect()
}

/// The arguments with `values` in the places `varied`.
pub fn replaced(args: &[Option<Tensor>], varied: &[usize], values: &[Tensor]) -> Vec<Option<Tensor>> {
    let mut args = args.to_vec();
    varied.iter().zip(values).for_each(|(&index, value)| args[index] = Some(value.clone()));
    args
}

/// The arguments in the places `varied`.
pub fn chosen(args: &[Option<Tensor>], varied: &[usize]) -> Vec<Tensor> {
    varied.iter().filter_map(|&index| args[index].clone()).collect()
}

impl Trial<'_> {
    /// The op's outputs for `args`.
    pub fn call(&self, args: &[Option<Tensor>]) -> Result<Vec<Tensor>> {
        (self.record.call)(&Call { args, attrs: self.attrs })
    }

    /// Runs `f` on the arguments and on `extra` tensors, and reads what it returns.
    fn run(
        &self,
        extra: &[Tensor],
        f: impl Fn(&[Option<Tensor>], &[Tensor]) -> Result<Vec<Tensor>> + Send + Sync,
    ) -> Result<Vec<Array>> {
        let present: Vec<usize> = (0..self.args.len()).filter(|&index| self.args[index].is_some()).collect();
        let inputs = [&chosen(self.args, &present), extra].concat();
        let whole = |inputs: &[&Tensor]| {
            let inputs = owned(inputs);
            f(&replaced(self.args, &present, &inputs), &inputs[present.len()..])
        };
        let outputs = if self.compiled { compile(whole).call(&refs(&inputs)) } else { whole(&refs(&inputs)) };
        outputs?.iter().map(Array::of).collect()
    }

    /// The outputs, with no gradient tracked.
    pub fn values(&self) -> Result<Vec<Array>> {
        self.run(&[], |args, _| self.call(args))
    }

    /// The arguments at `varied` as leaves, and the outputs computed from them.
    fn tracked(&self, args: &[Option<Tensor>], varied: &[usize]) -> Result<(Vec<Tensor>, Vec<Tensor>)> {
        let leaves: Vec<_> = chosen(args, varied).iter().map(Tensor::with_requires_grad).collect();
        let outputs = self.call(&replaced(args, varied, &leaves))?;
        Ok((leaves, outputs))
    }

    /// The outputs with gradients tracked, and the gradient of `sum(outputs[0] * cotangent)` for each argument in
    /// `varied`.
    pub fn gradients(&self, varied: &[usize], cotangent: &Tensor) -> Result<(Vec<Array>, Vec<Array>)> {
        let mut results = self.run(std::slice::from_ref(cotangent), |args, cotangent| {
            let (leaves, outputs) = self.tracked(args, varied)?;
            let gradients = grad(&inner_product(&outputs, cotangent)?, &refs(&leaves))?;
            Ok([outputs, gradients].concat())
        })?;
        let gradients = results.split_off(results.len() - varied.len());
        Ok((results, gradients))
    }

    /// The gradients again, now tracked, and the gradients of `Σ sum(gradients[i] * tangents[i])`.
    pub fn hessian_products(
        &self,
        varied: &[usize],
        cotangent: &Tensor,
        tangents: &[Tensor],
    ) -> Result<(Vec<Array>, Vec<Array>)> {
        let mut results = self.run(&[std::slice::from_ref(cotangent), tangents].concat(), |args, weights| {
            let (leaves, outputs) = self.tracked(args, varied)?;
            let gradients = grad_tracked(&inner_product(&outputs, &weights[..1])?, &refs(&leaves))?;
            let products = grad(&inner_product(&gradients, &weights[1..])?, &refs(&leaves))?;
            Ok([gradients, products].concat())
        })?;
        let products = results.split_off(varied.len());
        Ok((results, products))
    }

    /// The derivative of the first output along `tangents`, in forward mode.
    pub fn forward_derivative(&self, varied: &[usize], tangents: &[Tensor]) -> Result<Array> {
        let mut results = self.run(tangents, |args, tangents| {
            let f =
                |inputs: &[&Tensor]| self.call(&replaced(args, varied, &owned(inputs))).map(|all| all[..1].to_vec());
            Ok(jvp(f, &refs(&chosen(args, varied)), &refs(tangents))?.1)
        })?;
        Ok(results.swap_remove(0))
    }
}
