//! The parameters of a batch of distributions.

use gannet_core::ir::base::dtype::{Class, properties};
use gannet_core::ir::base::length::fixed;
use gannet_core::ir::base::{Length, Lengths};
use gannet_core::ir::composite;
use gannet_core::ops::elementwise::Formula;
use gannet_core::{Dtype, Generator, Result, Tensor, ensure};

use super::draws::Draws;
use crate::support::{common_shape, expect_floats, lengths, shape_of, widened};

/// Float tensors that broadcast together, in the dtype that they are computed in.
#[derive(Debug, Clone)]
pub(super) struct Parameters<const N: usize> {
    name: &'static str,
    pub values: [Tensor; N],
    /// What they broadcast to.
    pub shape: Lengths,
    /// The dtype that they were given in, which results have too.
    pub dtype: Dtype,
}

impl<const N: usize> Parameters<N> {
    #[track_caller]
    pub fn new(name: &'static str, given: [&Tensor; N]) -> Result<Self> {
        expect_floats(name, &given)?;
        composite(name, || {
            let mut values = given.map(Tensor::clone);
            let mut shape = Lengths::new();
            for value in &mut values {
                *value = widened(value)?;
                shape = common_shape(&shape, &lengths(value))?;
            }
            Ok(Self { name, values, shape, dtype: given[0].dtype() })
        })
    }

    /// What `draw` makes from random numbers of `shape` followed by the parameters' own.
    #[track_caller]
    pub fn sample(
        &self,
        shape: &[usize],
        generator: &Generator,
        draw: impl FnOnce(&mut Draws) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let shape: Vec<Length> = [&fixed(shape)[..], &self.shape].concat();
        composite(self.name, || {
            let mut draws = Draws::new(self.name, generator, &shape, &self.values[0])?;
            draw(&mut draws)?.cast(self.dtype)
        })
    }

    /// The log density that `density` finds for `x`, which has the parameters' dtype or is integers.
    #[track_caller]
    pub fn log_prob(&self, x: &Tensor, density: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let shape = shape_of(x);
        let given = x.dtype();
        let dtype = self.dtype;
        let fits = given == dtype || properties(given).class == Class::Integer;
        ensure!(fits, Dtype, self.name, "{shape:?} is {given} but the parameters are {dtype}; cast one of them");
        composite(self.name, || density(&x.cast(self.values[0].dtype())?)?.cast(dtype))
    }

    /// [`Self::log_prob`] for a formula of `x` and then the parameters.
    #[track_caller]
    pub fn log_prob_by(&self, x: &Tensor, formula: &'static Formula) -> Result<Tensor> {
        self.log_prob(x, |x| {
            let operands: Vec<_> = [x].into_iter().chain(&self.values).collect();
            formula.apply(&operands, &[], x.dtype())
        })
    }

    /// `x` within what the parameters' dtype holds of `0..high`, without its ends, where a density may be infinite.
    pub fn clamp_inside(&self, x: &Tensor, high: f64) -> Result<Tensor> {
        let (least, epsilon) = match self.dtype {
            Dtype::F64 => (f64::MIN_POSITIVE, f64::EPSILON),
            Dtype::F16 => (gannet_core::f16::MIN_POSITIVE.into(), gannet_core::f16::EPSILON.into()),
            Dtype::BF16 => (f32::MIN_POSITIVE.into(), gannet_core::bf16::EPSILON.into()),
            _ => (f32::MIN_POSITIVE.into(), f32::EPSILON.into()),
        };
        x.clamp(least, high * (1.0 - epsilon / 2.0))
    }
}
