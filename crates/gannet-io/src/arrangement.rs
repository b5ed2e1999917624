//! What a checkpoint holds besides values: which parameters are frozen, and how tensors lie in memory.
//!
//! Kernels choose the order of their sums by their operands' strides, so those are part of a run's exact state.

use std::collections::{BTreeMap, BTreeSet};

use gannet_core::ir::stored_untracked;
use gannet_core::ops::PadMode;
use gannet_core::{Result, Tensor};
use gannet_nn::nn::Module;

use crate::file::Place;

const FROZEN_KEY: &str = "gannet_frozen";
const STRIDES_KEY: &str = "gannet_strides";

#[derive(Debug, Clone)]
pub(crate) struct Arrangement {
    pub frozen: BTreeSet<String>,
    /// Of the tensors that are not row-major.
    strides: BTreeMap<String, Vec<isize>>,
}

impl Arrangement {
    pub(crate) fn of(module: &impl Module) -> Self {
        let frozen = module.named_parameters().into_iter().filter(|(_, var)| !var.is_trainable());
        let values = module.named_state().into_iter().map(|(name, var)| (name, stored_untracked(&var)));
        let strides = values.filter(|(_, x)| !x.is_contiguous()).map(|(name, x)| (name, x.strides().to_vec()));
        Self { frozen: frozen.map(|(name, _)| name).collect(), strides: strides.collect() }
    }

    /// The notes that hold it.
    pub(crate) fn notes(&self) -> [(&'static str, String); 2] {
        [
            (FROZEN_KEY, serde_json::json!(self.frozen).to_string()),
            (STRIDES_KEY, serde_json::json!(self.strides).to_string()),
        ]
    }

    /// Takes it out of a file's notes.
    pub(crate) fn take(place: Place, notes: &mut BTreeMap<String, String>) -> Result<Self> {
        let mut take = |key| notes.remove(key).ok_or_else(|| place.malformed(format_args!("it lacks the note {key}")));
        let damaged = |key, cause| place.malformed(format_args!("its note {key} is damaged: {cause}"));
        Ok(Self {
            frozen: serde_json::from_str(&take(FROZEN_KEY)?).map_err(|cause| damaged(FROZEN_KEY, cause))?,
            strides: serde_json::from_str(&take(STRIDES_KEY)?).map_err(|cause| damaged(STRIDES_KEY, cause))?,
        })
    }

    /// A copy of `x` that lies in memory as the tensor of this name did.
    pub(crate) fn copy(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        match self.strides.get(name) {
            Some(strides) if strides.len() == x.rank() && x.numel() > 1 => copy_like(x, strides),
            _ => x.copy(),
        }
    }
}

/// A copy whose axes are ordered, reversed, repeated and parted by gaps as under `strides`. The gaps are the narrowest.
fn copy_like(x: &Tensor, strides: &[isize]) -> Result<Tensor> {
    let mut distinct = x.clone();
    for axis in (0..x.rank()).filter(|&axis| strides[axis] == 0) {
        distinct = distinct.narrow(axis as isize, 0, 1)?;
    }
    // The values come first, should another program have changed them.
    if distinct.numel() < x.numel() && !distinct.eq(x)?.all(None, false)?.item::<bool>()? {
        return x.copy();
    }
    let reversed: Vec<_> = (0..x.rank()).filter(|&axis| strides[axis] < 0).map(|axis| axis as isize).collect();
    let mut order: Vec<_> = (0..x.rank()).collect();
    // Axes of length 1 come first, and then the widest strides.
    let rank =
        |&axis: &usize| if distinct.shape()[axis] > 1 { u64::MAX - strides[axis].unsigned_abs() as u64 } else { 0 };
    gannet_core::ir::base::sort_by_number(&mut order, rank);
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &axis)| inverse[axis] = place as isize);

    let in_order = distinct.flip(&reversed)?.permute(&order.iter().map(|&axis| axis as isize).collect::<Vec<_>>())?;
    let steps: Vec<_> = order.iter().map(|&axis| strides[axis].unsigned_abs()).collect();
    with_gaps(&in_order, &steps)?.permute(&inverse)?.flip(&reversed)?.broadcast_to(x.shape())
}

/// A row-major copy of `x`, with gaps where these falling strides leave some.
fn with_gaps(x: &Tensor, steps: &[usize]) -> Result<Tensor> {
    let shape = x.shape();
    let last = x.rank() - 1;
    let spread = if steps[last] > 1 { 2 } else { 1 };
    let has_gap =
        |axis: usize| axis > 0 && shape[axis - 1] > 1 && steps[axis - 1] != steps[axis].saturating_mul(shape[axis]);
    let widths: Vec<_> = (0..=last).map(|axis| [0, has_gap(axis).into()]).collect();
    let roomy = x.repeat_interleave(-1, spread)?.pad(&widths, PadMode::Constant(0.0))?;
    let range = |axis: usize| {
        let step = if axis == last { spread } else { 1 };
        (None, Some((shape[axis] * step) as isize), Some(step as isize))
    };
    roomy.slice(&(0..=last).map(range).collect::<Vec<_>>())
}
