//! Reading elements.

use gannet_kernels::Layout;

use crate::autograd::note_read;
use crate::axis::wrap;
use crate::storage::{array, expect_values, view};
use crate::{Element, Result, Tensor};

impl Tensor {
    /// The elements of a contiguous tensor whose dtype is that of `E`.
    pub fn as_slice<E: Element>(&self) -> Result<&[E]> {
        self.elements("as_slice")
    }

    /// The elements in row-major order. The dtype must be that of `E`: nothing is converted.
    pub fn to_vec<E: Element>(&self) -> Result<Vec<E>> {
        self.readable::<E>("to_vec")?;
        let packed = self.detach().to_contiguous().map_err(|error| error.in_op("to_vec"))?.on_host("to_vec")?;
        let elements = packed.elements("to_vec")?;
        let mut vec = Vec::new();
        let reserved = vec.try_reserve_exact(elements.len()).is_ok();
        ensure!(reserved, OutOfMemory, "to_vec", "a vector for {:?} could not be allocated", self.sizes());
        vec.extend_from_slice(elements);
        Ok(vec)
    }

    /// [`Self::to_vec`] of an `F32` tensor.
    pub fn to_vec_f32(&self) -> Result<Vec<f32>> {
        self.to_vec().map_err(|error| error.in_op("to_vec_f32"))
    }

    /// [`Self::to_vec`] of an `F64` tensor.
    pub fn to_vec_f64(&self) -> Result<Vec<f64>> {
        self.to_vec().map_err(|error| error.in_op("to_vec_f64"))
    }

    /// [`Self::to_vec`] of an `I64` tensor.
    pub fn to_vec_i64(&self) -> Result<Vec<i64>> {
        self.to_vec().map_err(|error| error.in_op("to_vec_i64"))
    }

    /// The only element, converted to `E`.
    pub fn item<E: Element>(&self) -> Result<E> {
        ensure!(self.size() == 1, Shape, "item", "{:?} has {} elements, not one", self.sizes(), self.size());
        expect_values("item", self)?;
        note_read(self);
        Ok(self.on_host("item")?.cast(E::DTYPE)?.elements("item")?[0])
    }

    /// The only element, converted to `f32`.
    pub fn item_f32(&self) -> Result<f32> {
        self.item().map_err(|error| error.in_op("item_f32"))
    }

    /// The element at one index per axis; negative ones count from the end. The dtype must be that of `E`.
    pub fn get<E: Element>(&self, index: &[isize]) -> Result<E> {
        let place = self.element_layout("get", index)?;
        self.readable::<E>("get")?;
        if !self.device().is_cpu() {
            return Ok(view(self, place).on_host("get")?.elements("get")?[0]);
        }
        Ok(self.typed("get", array("get", self)?.with_layout(&place).as_bytes())?[0])
    }

    /// Where the element at `index` lies, as a layout of rank 0.
    pub(super) fn element_layout(&self, op: &'static str, index: &[isize]) -> Result<Layout> {
        let shape = self.sizes();
        ensure!(index.len() == shape.len(), Index, op, "{index:?} is not one index for each axis of {shape:?}");
        let step = |offset: usize, (&i, (len, stride)): (&isize, (usize, isize))| {
            offset.checked_add_signed((wrap(i, len)? as isize).checked_mul(stride)?)
        };
        let offset = index.iter().zip(self.layout().axes()).try_fold(self.storage_offset(), step);
        offset
            .and_then(|offset| Layout::strided(&[], &[], offset))
            .ok_or_else(|| error!(Index, op, "{index:?} is out of range for {shape:?}"))
    }

    pub(super) fn elements<E: Element>(&self, op: &'static str) -> Result<&[E]> {
        self.readable::<E>(op)?;
        let array = array(op, self)?;
        let shape = self.sizes();
        ensure!(self.is_contiguous(), Shape, op, "this {shape:?} view is not contiguous; use to_contiguous or to_vec");
        self.typed(op, array.as_bytes())
    }

    fn readable<E: Element>(&self, op: &'static str) -> Result<()> {
        let (shape, dtype) = (self.sizes(), self.dtype());
        ensure!(dtype == E::DTYPE, Dtype, op, "{shape:?} is {dtype}, not {}; use cast", E::DTYPE);
        note_read(self);
        expect_values(op, self)
    }

    fn typed<'a, E: Element>(&self, op: &'static str, bytes: &'a [u8]) -> Result<&'a [E]> {
        bytemuck::checked::try_cast_slice(bytes)
            .map(E::of_bits)
            .map_err(|cause| error!(Format, op, "{:?}: {cause}", self.sizes()))
    }
}
