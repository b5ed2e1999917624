//! Making tensors.

use gannet_base::length::fixed;
use gannet_base::{Layout, Length};

use crate::element::bytes_of;
use crate::op::Spec;
use crate::storage::{allocate, holding, moved};
use crate::{Device, Dtype, Element, Result, Tensor, default_device, with_default_device};

impl Tensor {
    /// A tensor of `shape` with a copy of `data` in row-major order.
    pub fn from_slice<E: Element>(shape: &[usize], data: &[E]) -> Result<Self> {
        let spec = Spec::packed("from_slice", shape, E::DTYPE)?;
        let (wanted, given) = (spec.layout.numel(), data.len());
        ensure!(wanted == given, Shape, "from_slice", "{shape:?} has {wanted} elements, but {given} were given");
        holding("from_slice", &spec.on(default_device()), bytes_of(data))
    }

    /// A tensor of `shape` with `data` in row-major order.
    pub fn from_vec<E: Element>(shape: impl Into<Vec<usize>>, data: Vec<E>) -> Result<Self> {
        Self::from_slice(&shape.into(), &data).map_err(|error| error.in_op("from_vec"))
    }

    /// A tensor of rank 0.
    pub fn scalar<E: Element>(value: E) -> Result<Self> {
        Self::from_slice(&[], &[value])
    }

    /// A tensor with `value`, converted to `dtype`, in every element.
    #[track_caller]
    pub fn full(shape: &[usize], value: f64, dtype: Dtype) -> Result<Self> {
        Spec::packed("full", shape, dtype)?;
        Self::filled("full", &fixed(shape), value, dtype, default_device())
    }

    /// A tensor of zeros.
    pub fn zeros(shape: &[usize], dtype: Dtype) -> Result<Self> {
        Self::full(shape, 0.0, dtype).map_err(|error| error.in_op("zeros"))
    }

    /// A tensor of ones.
    pub fn ones(shape: &[usize], dtype: Dtype) -> Result<Self> {
        Self::full(shape, 1.0, dtype).map_err(|error| error.in_op("ones"))
    }

    /// A tensor to be overwritten. Its values are unspecified, but safe to read.
    pub fn empty(shape: &[usize], dtype: Dtype) -> Result<Self> {
        match dtype {
            // Not every byte is a boolean.
            Dtype::Bool => Self::zeros(shape, dtype).map_err(|error| error.in_op("empty")),
            _ => allocate("empty", &Spec::packed("empty", shape, dtype)?.on(default_device())),
        }
    }

    /// The `n` by `n` identity matrix. [`Self::diag_embed`] puts other values on a diagonal.
    pub fn eye(n: usize, dtype: Dtype) -> Result<Self> {
        Self::splat(&[n.into()], 1.0, dtype, default_device())
            .and_then(|ones| ones.diag_embed())
            .map_err(|error| error.in_op("eye"))
    }

    /// [`Self::full`] with this tensor's shape, dtype and device.
    #[track_caller]
    pub fn full_like(&self, value: f64) -> Result<Self> {
        Self::filled("full_like", &self.lengths(), value, self.dtype(), self.device())
    }

    /// [`Self::zeros`] with this tensor's shape, dtype and device.
    pub fn zeros_like(&self) -> Result<Self> {
        self.full_like(0.0).map_err(|error| error.in_op("zeros_like"))
    }

    /// [`Self::ones`] with this tensor's shape, dtype and device.
    pub fn ones_like(&self) -> Result<Self> {
        self.full_like(1.0).map_err(|error| error.in_op("ones_like"))
    }

    /// [`Self::empty`] with this tensor's shape, dtype and device.
    pub fn empty_like(&self) -> Result<Self> {
        if crate::storage::spec(self).open.is_some() {
            return self.zeros_like();
        }
        with_default_device(self.device(), || Self::empty(self.sizes(), self.dtype()))
            .map_err(|error| error.in_op("empty_like"))
    }

    /// [`Self::full`] with one element in memory, broadcast.
    #[track_caller]
    pub(crate) fn splat(shape: &[Length], value: f64, dtype: Dtype, device: Device) -> Result<Self> {
        let element = match dtype {
            Dtype::F32 => holding("full", &Spec::new(dtype, Layout::SCALAR).on(device), &(value as f32).to_ne_bytes())?,
            _ => Self::converted("full", value, dtype, device)?,
        };
        element.broadcasted(shape)
    }

    /// [`Self::splat`] with the shape, dtype and device of `spec`.
    #[track_caller]
    pub(crate) fn splat_as(spec: &Spec, value: f64) -> Result<Self> {
        Self::splat(&spec.lengths(), value, spec.dtype, spec.device)
    }

    /// [`Self::splat`] with this tensor's shape, dtype and device.
    #[track_caller]
    pub(crate) fn splat_like(&self, value: f64) -> Result<Self> {
        Self::splat_as(&self.value.spec, value)
    }

    /// [`Self::splat`] of this tensor's dtype, on its device.
    #[track_caller]
    pub(crate) fn new_splat(&self, shape: &[Length], value: f64) -> Result<Self> {
        Self::splat(shape, value, self.dtype(), self.device())
    }

    #[track_caller]
    pub(crate) fn filled(op: &'static str, shape: &[Length], value: f64, dtype: Dtype, device: Device) -> Result<Self> {
        Self::splat(shape, value, dtype, device).and_then(|view| view.copy()).map_err(|error| error.in_op(op))
    }

    /// A scalar of `dtype`, converted before it goes to a device that may lack its own type.
    pub(crate) fn converted<E: Element>(op: &'static str, value: E, dtype: Dtype, device: Device) -> Result<Self> {
        let given = holding(op, &Spec::new(E::DTYPE, Layout::SCALAR), bytes_of(&[value]))?;
        moved(op, &given.cast(dtype)?, device)
    }
}
