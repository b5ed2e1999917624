//! Conversions from and to `ndarray`.

use ndarray::{ArrayBase, ArrayD, ArrayViewD, Data, Dimension};

use crate::{Device, Element, Error, Result, Tensor, default_device, with_default_device};

impl Tensor {
    /// A copy of an `ndarray` array or view of any layout. It needs the feature `ndarray`.
    ///
    /// ```
    /// use gannet::Tensor;
    ///
    /// let array = ndarray::array![[1f32, 2.0], [3.0, 4.0]];
    /// assert_eq!(Tensor::from_ndarray(&array.t())?.t()?.to_ndarray::<f32>()?, array.into_dyn());
    /// # Ok::<(), gannet::Error>(())
    /// ```
    pub fn from_ndarray<E: Element, S: Data<Elem = E>, D: Dimension>(array: &ArrayBase<S, D>) -> Result<Self> {
        let copy = || {
            if let Some(elements) = array.as_slice() {
                return Self::from_slice(array.shape(), elements);
            }
            let mut tensor = with_default_device(Device::Cpu, || Self::empty(array.shape(), E::DTYPE))?;
            let target = ndarray::ArrayViewMut::from_shape(array.raw_dim(), tensor.as_mut_slice::<E>()?);
            target.map_err(|cause| error!(Shape, "", "{:?}: {cause}", array.shape()))?.assign(array);
            tensor.to(default_device())
        };
        copy().map_err(|error| error.in_op("from_ndarray"))
    }

    /// A copy as an `ndarray` array. The dtype must be that of `E`. It needs the feature `ndarray`.
    pub fn to_ndarray<E: Element>(&self) -> Result<ArrayD<E>> {
        let elements = self.to_vec().map_err(|error| error.in_op("to_ndarray"))?;
        ArrayD::from_shape_vec(self.sizes(), elements).map_err(|cause| self.refused("to_ndarray", &cause))
    }

    /// A contiguous tensor as an `ndarray` view, with no copy. It needs the feature `ndarray`.
    pub fn as_ndarray<E: Element>(&self) -> Result<ArrayViewD<'_, E>> {
        ArrayViewD::from_shape(self.sizes(), self.elements("as_ndarray")?)
            .map_err(|cause| self.refused("as_ndarray", &cause))
    }

    fn refused(&self, op: &'static str, cause: &ndarray::ShapeError) -> Error {
        error!(Shape, op, "ndarray cannot hold {:?}: {cause}", self.sizes())
    }
}
