//! What an operator sees of its node: the inputs, and through `Deref` the attributes.

use std::ops::Deref;

use gannet_core::{Device, Element, Result, Tensor};
use smallvec::SmallVec;

use crate::host;
use crate::interpreter::Interpreter;
use crate::kind::Kind;
use crate::program::{Node, Value};

pub(crate) struct Call<'a> {
    pub(crate) node: &'a Node,
    pub(crate) values: SmallVec<[Value; 4]>,
    pub(crate) interpreter: &'a Interpreter<'a>,
}

impl Deref for Call<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        self.node
    }
}

impl Call<'_> {
    /// Where the node computes. Shapes and small constants stay on the host until they meet a tensor that is elsewhere.
    pub(crate) fn device(&self) -> Device {
        let mut devices = self.values.iter().filter_map(|value| match value {
            Value::Tensor(tensor, _) => Some(tensor.device()),
            _ => None,
        });
        devices.find(|&device| device != Device::Cpu).unwrap_or(Device::Cpu)
    }

    pub(crate) fn has(&self, index: usize) -> bool {
        self.values.get(index).is_some_and(|value| !matches!(value, Value::Nothing))
    }

    /// Whether the model uses the output at `index`.
    pub(crate) fn wants(&self, index: usize) -> bool {
        matches!(self.outputs.get(index), Some(Some(_)))
    }

    pub(crate) fn value(&self, index: usize) -> Result<&Value> {
        require!(self.has(index), Format, "input {index} is missing");
        Ok(&self.values[index])
    }

    pub(crate) fn kind_at(&self, index: usize) -> Result<Kind> {
        Ok(self.value(index)?.typed()?.1)
    }

    /// An input to compute with.
    pub(crate) fn tensor(&self, index: usize) -> Result<Tensor> {
        self.value(index)?.tensor()?.to(self.device())
    }

    pub(crate) fn optional(&self, index: usize) -> Result<Option<Tensor>> {
        self.has(index).then(|| self.tensor(index)).transpose()
    }

    /// All the inputs, of which there is at least one.
    pub(crate) fn tensors(&self) -> Result<Vec<Tensor>> {
        let device = self.device();
        (0..self.values.len().max(1)).map(|index| self.value(index)?.tensor()?.to(device)).collect()
    }

    /// The elements of an input that steers the operator, such as a shape.
    pub(crate) fn read<E: Element>(&self, index: usize) -> Result<Vec<E>> {
        const LONGEST: usize = 1 << 24;
        let tensor = self.value(index)?.tensor()?;
        require!(tensor.numel() <= LONGEST, Shape, "input {index} is {:?}, too long for a setting", tensor.shape());
        host::read(tensor)
    }

    pub(crate) fn read_optional<E: Element>(&self, index: usize) -> Result<Option<Vec<E>>> {
        self.has(index).then(|| self.read(index)).transpose()
    }

    /// [`Self::read`] of one element.
    pub(crate) fn read_one<E: Element>(&self, index: usize) -> Result<E> {
        let shape = self.value(index)?.tensor()?.shape();
        require!(shape.iter().all(|&len| len == 1), Shape, "input {index} is {shape:?}, not one element");
        Ok(self.read(index)?[0])
    }

    pub(crate) fn read_one_or<E: Element>(&self, index: usize, default: E) -> Result<E> {
        if self.has(index) { self.read_one(index) } else { Ok(default) }
    }

    /// A list that newer opsets have as an input, and older ones as the attribute `name`.
    pub(crate) fn ints_from(&self, index: usize, name: &str) -> Result<Option<Vec<i64>>> {
        Ok(self.read_optional(index)?.or(self.ints(name)?.map(<[i64]>::to_vec)))
    }

    /// The values of `tensor` in main memory, for an operator that has no form in tensor ops. The operator must
    /// move its results back to [`Self::device`].
    pub(crate) fn observed(&self, tensor: &Tensor) -> Result<Tensor> {
        require!(!gannet_core::autograd::will_record(&[tensor]), Gradient, "this operator has no gradient");
        gannet_core::ir::observe(crate::INTERNAL, tensor)?.to(Device::Cpu)
    }

    /// The elements of an input to such an operator.
    pub(crate) fn on_host<E: Element>(&self, tensor: &Tensor) -> Result<Vec<E>> {
        host::read(&self.observed(tensor)?)
    }
}
