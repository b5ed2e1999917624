//! Attention on NVIDIA's tensor cores, for queries, keys and values that a half float holds.
//!
//! A warp keeps 16 lines in registers and meets tiles of the others in shared memory. Sums are `f32`, and the weights and
//! gradients that become factors are rounded to the half float. For decoding, where there are few queries, a group is one
//! warp and the keys are cut into many parts.

mod backward;
mod forward;
mod sweep;

pub(super) use backward::backward;
pub(super) use forward::forward;
use gannet_kernels::attention::Params;
use gannet_kernels::{Dtype, Layout};

use super::Problem;
use crate::ops::gemm::Matrices;
use crate::ops::map::converted;
use crate::{Array, Result, Script};

/// The lines of a warp, and the terms of a fragment.
const FRAGMENT: u32 = 16;
/// A thread has no registers for wider heads.
const WIDEST: usize = 128;
/// How far a trial's results may be from the plain kernel's, which rounds nothing: a few units of `bf16`.
const TOLERANCE: f32 = 0.02;

/// The entries of [`Variant::widths`].
const LIKE_KEYS: usize = 0;
const LIKE_VALUES: usize = 1;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    /// The forward pass of so few queries that one warp has them all.
    Decoding,
    Backward,
}

/// What tells one such kernel from another.
#[derive(Clone, Copy)]
pub(super) struct Variant {
    pass: Pass,
    dtype: Dtype,
    /// The columns of the keys and of the values, in whole fragments.
    widths: [u32; 2],
}

impl Variant {
    /// The kernels for `problem`, if it suits tensor cores.
    pub(super) fn of(script: &Script, problem: &Problem, is_backward: bool) -> Option<Self> {
        let dtype = problem.halves.filter(|_| script.capabilities().tensor_cores)?;
        let widths = [problem.k, problem.v].map(|array| array.shape()[3]);
        // A cache is too large to copy for each token.
        let is_readable = |array: &Array| array.dtype == dtype && Matrices::of(*array).has_runs(script);
        if widths.iter().any(|&width| width > WIDEST)
            || (problem.cached.is_some() && ![problem.k, problem.v].iter().all(is_readable))
        {
            return None;
        }
        let pass = match problem.q.shape()[2] * problem.sharing() {
            _ if is_backward => Pass::Backward,
            rows if rows <= FRAGMENT as usize => Pass::Decoding,
            _ => Pass::Forward,
        };
        let variant = Self { pass, dtype, widths: widths.map(|width| (width as u32).next_multiple_of(FRAGMENT)) };
        let what = match pass {
            Pass::Forward => "attention",
            Pass::Decoding => "decoding",
            Pass::Backward => "the gradient of attention",
        };
        let name = format!("{what} in {dtype} on tensor cores (widths {:?})", variant.widths);
        if script.passes_trial(&name, TOLERANCE, &|script| variant.sample(script)) { Some(variant) } else { None }
    }

    /// A problem of this variant with ragged blocks and shared keys, and its results.
    fn sample(self, script: &mut Script) -> Result<Vec<Array>> {
        let queries = if self.pass == Pass::Decoding { 3 } else { 37 };
        let keys = 141;
        let [width, value_width] = self.widths.map(|width| width as usize);
        let shapes =
            [[1, 2, queries, width], [1, 1, keys, width], [1, 1, keys, value_width], [1, 2, queries, value_width]];
        let [q, k, v, d_out] = shapes.map(|shape| script.sample(self.dtype, Layout::contiguous(&shape), 0.25));
        let params = Params { causal: true, scale: (width as f64).sqrt().recip() };
        let problem = Problem::new(&[q?, k?, v?], params, Some(self.dtype));
        let results = [script.scratch(Dtype::F32, &shapes[3])?, script.scratch(Dtype::F32, &shapes[3][..3])?];
        super::forward(script, &problem, results[0], results[1])?;
        if self.pass != Pass::Backward {
            return Ok(results.into());
        }
        let mut gradient = |input: usize| script.scratch(Dtype::F32, &shapes[input]);
        let gradients = [gradient(0)?, gradient(1)?, gradient(2)?];
        super::backward(script, &problem, results, d_out?, gradients)?;
        Ok(gradients.into())
    }

    /// An array with the queries' first three axes, as a factor.
    fn by_query(self, script: &mut Script, problem: &Problem, array: Array) -> Result<Matrices> {
        problem.by_query(converted(script, array, self.dtype)?).in_runs(script)
    }

    /// The keys and the values as factors.
    fn by_key(self, script: &mut Script, problem: &Problem) -> Result<[Matrices; 2]> {
        let mut factor = |array: Array| Matrices::of(converted(script, array, self.dtype)?).in_runs(script);
        Ok([factor(problem.k)?, factor(problem.v)?])
    }
}
