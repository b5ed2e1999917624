//! Arithmetic that overwrites its left operand. It is never recorded.

use gannet_kernels::copy::copy;
use gannet_kernels::map::update;

use super::View;
use super::elementwise::Formula;
use crate::apply::common_device;
use crate::autograd::{no_grad, will_record};
use crate::storage::{array, expect_values, expect_writable};
use crate::{Result, Tensor, backend};

impl Tensor {
    /// `self += other`, with `other` broadcast, under the rules of [`Self::set`].
    ///
    /// No gradient flows through a write, so a tracked `other` is an error outside `no_grad`. A leaf stays a leaf.
    ///
    /// ```
    /// use gannet::{Tensor, grad};
    ///
    /// let mut w = Tensor::from_vec([2], vec![1.0, 2.0])?.with_requires_grad();
    /// let slope = grad(&w.square()?.sum(None, false)?, &[&w])?;
    /// w.sub_assign(&slope[0].mul_scalar(0.25)?)?;
    /// assert_eq!(w.to_vec_f64()?, [0.5, 1.0]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    pub fn add_assign(&mut self, other: &Self) -> Result<()> {
        self.update(formula!("add_assign", |x, other| x + other), other)
    }

    /// `self -= other`, as [`Self::add_assign`].
    pub fn sub_assign(&mut self, other: &Self) -> Result<()> {
        self.update(formula!("sub_assign", |x, other| x - other), other)
    }

    /// `self *= other`, as [`Self::add_assign`].
    pub fn mul_assign(&mut self, other: &Self) -> Result<()> {
        self.update(formula!("mul_assign", |x, other| x * other), other)
    }

    /// `self /= other` for floats and complex numbers, as [`Self::add_assign`].
    pub fn div_assign(&mut self, other: &Self) -> Result<()> {
        self.expect_differentiable("div_assign")?;
        self.update(formula!("div_assign", |x, other| x / other), other)
    }

    /// `self += scalar`, under the rules of [`Self::set`].
    pub fn add_scalar_assign(&mut self, scalar: f64) -> Result<()> {
        self.update_by(formula!("add_scalar_assign", |x; scalar| x + scalar), scalar)
    }

    /// `self *= scalar`, under the rules of [`Self::set`].
    pub fn mul_scalar_assign(&mut self, scalar: f64) -> Result<()> {
        self.update_by(formula!("mul_scalar_assign", |x; scalar| x * scalar), scalar)
    }

    fn update(&mut self, formula: &'static Formula, other: &Self) -> Result<()> {
        let op = formula.name();
        let a = self.sizes();
        let b = other.sizes();
        self.expect_same_dtype(op, other)?;
        self.expect_number(op)?;
        ensure!(other.layout().broadcast_to(a).is_some(), Shape, op, "{b:?} cannot stretch to {a:?}");
        ensure!(
            !will_record(&[other]),
            Gradient,
            op,
            "the {b:?} operand is tracked, but no gradient flows through a write; use the op that returns a tensor, \
             or detach the operand"
        );
        if self.dtype().is_complex() {
            return self.update_complex(formula, &[], Some(other));
        }
        if !common_device(op, &[self, other])?.is_cpu() {
            return self.update_on_device(formula, &[], Some(other));
        }
        let other = array(op, other)?;
        self.overwrite(op, |whole| update(formula.program(), &[], whole, Some(other)))
    }

    fn update_by(&mut self, formula: &'static Formula, scalar: f64) -> Result<()> {
        let op = formula.name();
        self.expect_number(op)?;
        self.expect_scalars(op, &[scalar])?;
        if self.dtype().is_complex() {
            return self.update_complex(formula, &[scalar], None);
        }
        if !self.device().is_cpu() {
            return self.update_on_device(formula, &[scalar], None);
        }
        self.overwrite(op, |whole| update(formula.program(), &[scalar], whole, None))
    }

    /// Each part of a result may need both old ones, so it is computed apart and then copied in.
    fn update_complex(&mut self, formula: &'static Formula, parameters: &[f64], other: Option<&Self>) -> Result<()> {
        let op = formula.name();
        expect_writable(op, self)?;
        other.map_or(Ok(()), |other| expect_values(op, other))?;
        let inputs: Vec<_> = [&*self].into_iter().chain(other).collect();
        let result = no_grad(|| formula.apply(&inputs, parameters, self.dtype()))?;
        if !self.device().is_cpu() {
            return backend::run_into(op, &View::Copy, &[&result], std::slice::from_ref(self));
        }
        let source = array(op, &result)?;
        self.overwrite(op, |whole| copy(source, whole))
    }

    fn update_on_device(&mut self, formula: &'static Formula, parameters: &[f64], other: Option<&Self>) -> Result<()> {
        expect_writable(formula.name(), self)?;
        let inputs: Vec<_> = [&*self].into_iter().chain(other).collect();
        backend::run_into(formula.name(), &formula.op(parameters, self.dtype()), &inputs, std::slice::from_ref(self))
    }
}
