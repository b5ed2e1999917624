//! Adding up the gradients that arrive at one tensor.

use gannet_kernels::Layout;

use super::rule::Grad;
use crate::op::Spec;
use crate::ops::{View, assemble};
use crate::{Result, Tensor};

/// More windows than this may overlap so often that half floats must be added in `f32`.
const FEW_WINDOWS: usize = 4;

/// A running total. Sparse gradients wait until they are as large as the tensor, so each costs only its own size.
#[derive(Default)]
pub(super) struct Sum {
    dense: Option<Tensor>,
    /// How many tensors `dense` is the sum of.
    terms: usize,
    sparse: Vec<Grad>,
    sparse_elements: usize,
}

impl Sum {
    pub(super) fn add(&mut self, grad: Grad, spec: &Spec) -> Result<()> {
        self.sparse_elements += match grad {
            Grad::Dense(gradient) | Grad::Masked { gradient, .. } => return self.add_dense(gradient),
            Grad::Window(_, ref source) | Grad::Indexed { ref source, .. } => source.size(),
        };
        self.sparse.push(grad);
        if self.sparse_elements > spec.layout.numel() { self.fold_sparse(spec) } else { Ok(()) }
    }

    fn add_dense(&mut self, mut grad: Tensor) -> Result<()> {
        self.terms += 1;
        if let Some(mut total) = self.dense.take() {
            // A half-precision total would stop growing after a few hundred terms.
            if self.terms > 2 || total.dtype() != grad.dtype() {
                (total, grad) = (total.widened()?, grad.widened()?);
            }
            grad = total.add_reusing(grad)?;
        }
        self.dense = Some(grad);
        Ok(())
    }

    fn fold_sparse(&mut self, spec: &Spec) -> Result<()> {
        let (mut windows, mut sources) = (Vec::new(), Vec::new());
        let mut indexed = vec![(Vec::new(), Vec::new()); spec.layout.rank()];
        self.sparse_elements = 0;
        for grad in std::mem::take(&mut self.sparse) {
            match grad {
                Grad::Dense(gradient) | Grad::Masked { gradient, .. } => self.add_dense(gradient)?,
                Grad::Window(window, source) => {
                    windows.push(window);
                    sources.push(source);
                }
                Grad::Indexed { axis, index, source } => {
                    indexed[axis].0.push(index);
                    indexed[axis].1.push(source);
                }
            }
        }
        if windows.len() > FEW_WINDOWS {
            sources = sources.iter().map(Tensor::widened).collect::<Result<_>>()?;
        }
        if !windows.is_empty() {
            self.add_dense(assemble("backward", &spec.lengths(), windows, &sources.iter().collect::<Vec<_>>())?)?;
        }
        for (axis, (indices, sources)) in indexed.iter().enumerate().filter(|(_, parts)| !parts.0.is_empty()) {
            let join = |parts: &[Tensor], axis| match parts {
                [only] => Ok(only.clone()),
                _ => Tensor::cat(&parts.iter().collect::<Vec<_>>(), axis),
            };
            let zeros = Tensor::splat_as(spec, 0.0)?;
            self.add_dense(zeros.index_add(axis as isize, &join(indices, 0)?, &join(sources, axis as isize)?)?)?;
        }
        Ok(())
    }

    /// Everything that has arrived so far, as one tensor.
    pub(super) fn total(&mut self, spec: &Spec) -> Result<Option<&Tensor>> {
        if !self.sparse.is_empty() {
            self.fold_sparse(spec)?;
        }
        if let Some(widened) = self.dense.take_if(|total| total.dtype() != spec.dtype) {
            self.dense = Some(widened.cast(spec.dtype)?);
        }
        Ok(self.dense.as_ref())
    }

    pub(super) fn into_total(mut self, spec: &Spec) -> Result<Option<Tensor>> {
        self.total(spec)?;
        Ok(self.dense)
    }

    /// If only sparse gradients have arrived at the output of `view`, the same as sparse ones of its `input`.
    pub(super) fn windows_through(&self, view: &View, input: &Spec) -> Option<Vec<Grad>> {
        if self.dense.is_some() || self.sparse.is_empty() {
            return None;
        }
        let extend = |grad: &Grad| match (grad, view) {
            (Grad::Window(window, source), _) => {
                Some(Grad::Window(window.through(view, input.shape())?, source.clone()))
            }
            (Grad::Indexed { axis, index, source }, View::Permute(order)) => {
                let source = source.permuted(&Layout::inverse_order(order)).ok()?;
                Some(Grad::Indexed { axis: order[*axis], index: index.clone(), source })
            }
            _ => None,
        };
        self.sparse.iter().map(extend).collect()
    }
}
