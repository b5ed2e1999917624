//! Writing elements, which needs storage that nothing else can see.

use gannet_kernels::{self as kernels, ArrayMut, Layout};

use crate::apply::kernel_error;
use crate::element::bytes_of;
use crate::ops::View;
use crate::storage::{array, array_mut, expect_writable, spec, view};
use crate::{Device, Element, Result, Tensor, backend};

impl Tensor {
    /// Writes `value`, converted as by [`Self::cast`], at one index per axis; negative ones count from the end.
    ///
    /// Like every write it fails, and changes nothing, if the storage is shared with a clone, a view or a recorded
    /// graph (`NotUnique`), if the tensor repeats elements (`Overlap`), or if it is the result of tracked ops.
    ///
    /// ```
    /// use gannet::{Dtype, ErrorKind, Tensor};
    ///
    /// let mut x = Tensor::zeros(&[2, 2], Dtype::F32)?;
    /// x.set(&[0, -1], 5)?;
    /// assert_eq!(x.get::<f32>(&[0, 1])?, 5.0);
    ///
    /// let view = x.t()?;
    /// assert_eq!(x.fill(1.0).unwrap_err().kind(), ErrorKind::NotUnique);
    /// drop(view);
    /// x.fill(1.0)?;
    /// # Ok::<(), gannet::Error>(())
    /// ```
    pub fn set<E: Element>(&mut self, index: &[isize], value: E) -> Result<()> {
        let place = self.element_layout("set", index)?;
        let dtype = self.dtype();
        if !self.device().is_cpu() {
            return self.fill_on_device("set", place, value);
        }
        let mut whole = array_mut("set", self)?;
        let bytes = whole.with_layout(&place).into_bytes();
        if dtype == E::DTYPE {
            bytes.copy_from_slice(bytes_of(&[value]));
        } else {
            bytes.copy_from_slice(array("set", &Self::converted("set", value, dtype, Device::Cpu)?)?.as_bytes());
        }
        Ok(())
    }

    /// Writes `value` to every element, under the rules of [`Self::set`].
    pub fn fill<E: Element>(&mut self, value: E) -> Result<()> {
        if !self.device().is_cpu() {
            return self.fill_on_device("fill", *self.layout(), value);
        }
        let value = Self::converted("fill", value, self.dtype(), Device::Cpu)?;
        let source = array("fill", &value)?;
        self.overwrite("fill", |whole| kernels::copy::copy(source, whole))
    }

    /// The elements of a contiguous tensor whose dtype is that of `E`, to write under the rules of [`Self::set`].
    pub fn as_mut_slice<E: Element>(&mut self) -> Result<&mut [E]> {
        const OP: &str = "as_mut_slice";
        array_mut(OP, self)?;
        self.elements::<E>(OP)?;
        bytemuck::checked::try_cast_slice_mut(array_mut(OP, self)?.into_bytes())
            .map(E::of_bits_mut)
            .map_err(|cause| error!(Format, OP, "{cause}"))
    }

    /// Runs `kernel` on the elements, if they may be written and there are any.
    pub(crate) fn overwrite(
        &mut self,
        op: &'static str,
        kernel: impl FnOnce(ArrayMut) -> kernels::Result,
    ) -> Result<()> {
        let spec = *spec(self);
        let whole = array_mut(op, self)?;
        if spec.layout.numel() == 0 { Ok(()) } else { kernel(whole).map_err(|error| kernel_error(op, &[&spec], error)) }
    }

    fn fill_on_device<E: Element>(&mut self, op: &'static str, part: Layout, value: E) -> Result<()> {
        expect_writable(op, self)?;
        let value = Self::converted(op, value, self.dtype(), self.device())?.broadcast_to(part.shape())?;
        backend::run_into(op, &View::Copy, &[&value], &[view(self, part)])
    }
}
