//! The memory behind tensors, and who may write to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use gannet_kernels::buffer::Buffer;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout, settings};
use smallvec::SmallVec;

use crate::apply::kernel_error;
use crate::context::THREAD;
use crate::kernel::Kernel;
use crate::op::{Outputs, Spec};
use crate::{Device, Dtype, Result, Tensor, backend, profile};

/// The most elements that a kernel reads from a broadcast view. Memory bounds the work on any other input.
const MOST_REPEATED: u64 = 1 << 42;

/// Fails for a broadcast view that would take too long to read.
#[inline]
pub(crate) fn refuse_huge_broadcast(op: &'static str, input: &Tensor) -> Result<()> {
    let is_huge = input.size() as u64 > MOST_REPEATED && spec(input).layout.is_broadcast();
    ensure!(!is_huge, OutOfMemory, op, "a view broadcast to {:?} has too many elements", input.sizes());
    Ok(())
}

/// A value that a trace knows by number, with no elements behind it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Symbol {
    /// Which trace made it.
    pub trace: u64,
    /// Its number there.
    pub value: usize,
}

/// A tensor without its place in the autodiff graph. Its layout lies inside the memory at `base`.
pub(crate) struct Value {
    pub(crate) spec: Spec,
    /// Null for a symbol, and on a GPU.
    base: *mut u8,
    owner: Owner,
    /// The latest trace during which an untraced thread read it from a `Var`, or made it after such a read.
    pub(crate) stamp: AtomicU64,
}

enum Owner {
    Buffer(#[expect(dead_code, reason = "held for its drop")] Buffer),
    Device(Box<backend::Memory>),
    /// Read-only memory from elsewhere, such as a mapped file.
    Foreign(#[expect(dead_code, reason = "held for its drop")] Arc<dyn AsRef<[u8]> + Send + Sync>),
    /// Another value, which is never a view itself.
    View(Arc<Value>),
    Symbol(Symbol),
}

// SAFETY: the memory is plain numbers, written only through the sole handle to it.
unsafe impl Send for Value {}
// SAFETY: as above.
unsafe impl Sync for Value {}

#[inline]
fn current_stamp() -> AtomicU64 {
    THREAD.with(|thread| thread.stamp.get()).into()
}

impl Value {
    #[inline]
    fn new(spec: &Spec, base: *mut u8, owner: Owner) -> Self {
        Self { spec: *spec, base, owner, stamp: current_stamp() }
    }

    /// The value that owns the memory.
    fn root(&self) -> &Self {
        if let Owner::View(base) = &self.owner { base } else { self }
    }

    /// The owner of a view of this value.
    #[inline]
    fn owner_of_view(self: &Arc<Self>) -> Owner {
        Owner::View(Arc::clone(if let Owner::View(base) = &self.owner { base } else { self }))
    }

    /// Whether `handles` references to this value are all the ways to reach memory that may be written.
    #[inline]
    fn is_held_only_by(self: &Arc<Self>, handles: usize) -> bool {
        let owns = |value: &Value| matches!(value.owner, Owner::Buffer(_) | Owner::Device(_));
        let sole = Arc::strong_count(self) == handles
            && match &self.owner {
                Owner::View(base) => Arc::strong_count(base) == 1 && owns(base),
                _ => owns(self),
            };
        // Orders the coming writes after the reads of threads that have dropped their handles.
        fence(Ordering::Acquire);
        sole
    }
}

/// The dtype and layout of `tensor`.
#[inline]
pub fn spec(tensor: &Tensor) -> &Spec {
    &tensor.value.spec
}

/// A new tensor of unspecified but initialised content. The layout is dense and starts at 0.
#[inline]
pub fn allocate(op: &'static str, spec: &Spec) -> Result<Tensor> {
    if let Some(problem) = settings::problem() {
        return Err(error!(Device, op, "{problem}"));
    }
    assert!(spec.layout.offset() == 0 && spec.layout.is_dense(), "{op} asked for {spec:?}");
    if !spec.device.is_cpu() {
        return resident(op, spec, None);
    }
    let buffer = Buffer::new(spec.layout.numel() * spec.dtype.size_of()).map_err(|e| kernel_error(op, &[spec], e))?;
    // `Arc::new` would build the value on the stack and copy it, which `tiny_add` feels.
    let place = Arc::<Value>::new_uninit();
    // SAFETY: nothing else has the new allocation, and the writes initialise each of its fields.
    let value = unsafe {
        let first = Arc::as_ptr(&place).cast::<Value>().cast_mut();
        (&raw mut (*first).spec).copy_from_nonoverlapping(spec, 1);
        (&raw mut (*first).base).write(buffer.as_ptr());
        (&raw mut (*first).owner).write(Owner::Buffer(buffer));
        (&raw mut (*first).stamp).write(current_stamp());
        place.assume_init()
    };
    Ok(Tensor { value, edge: None })
}

fn resident(op: &'static str, spec: &Spec, bytes: Option<&[u8]>) -> Result<Tensor> {
    let owner = Owner::Device(Box::new(backend::allocate(op, spec, bytes)?));
    Ok(Tensor::untracked(Value::new(spec, std::ptr::null_mut(), owner)))
}

/// A new tensor whose memory holds `bytes`. The layout is dense and starts at 0.
pub(crate) fn holding(op: &'static str, spec: &Spec, bytes: &[u8]) -> Result<Tensor> {
    if !spec.device.is_cpu() {
        return resident(op, spec, Some(bytes));
    }
    let mut tensor = allocate(op, spec)?;
    array_mut(op, &mut tensor)?.into_bytes().copy_from_slice(bytes);
    Ok(tensor)
}

/// The values of `tensor` in new memory under `layout`, which is dense and starts at 0.
pub fn relaid(op: &'static str, tensor: &Tensor, layout: Layout) -> Result<Tensor> {
    let mut copy = allocate(op, &Spec { layout, ..*spec(tensor) })?;
    if tensor.device().is_cpu() {
        let source = array(op, tensor)?;
        let target = array_mut(op, &mut copy)?;
        let label = || profile::describe("copy", &[spec(tensor)], &[spec(tensor)]);
        profile::timed(label, || kernels::copy::copy(source, target))
            .map_err(|error| kernel_error(op, &[spec(tensor)], error))?;
    } else {
        backend::run_into("copy", &crate::ops::View::Copy, &[tensor], std::slice::from_ref(&copy))?;
    }
    Ok(copy)
}

/// The values of `tensor` on `device`, untracked, and dense in the same memory order unless they are already there.
pub fn moved(op: &'static str, tensor: &Tensor, device: Device) -> Result<Tensor> {
    if tensor.device() == device {
        return Ok(tensor.detach());
    }
    let layout = spec(tensor).layout.packed_in_order();
    let dense = if spec(tensor).layout.is_dense() { tensor.detach() } else { relaid(op, tensor, layout)? };
    let target = Spec::new(tensor.dtype(), layout).on(device);
    if dense.device().is_cpu() {
        return holding(op, &target, array(op, &dense)?.as_bytes());
    }
    let memory = device_memory(op, &dense)?;
    let mut on_host = allocate(op, &target.on(Device::Cpu))?;
    backend::download(op, spec(&dense), memory, array_mut(op, &mut on_host)?.into_bytes())?;
    moved(op, &on_host, device)
}

/// A number that tells the memory behind `tensor` from any other that lives.
pub fn memory_id(tensor: &Tensor) -> usize {
    std::ptr::from_ref(tensor.value.root()).addr()
}

/// The memory behind a tensor on a GPU, or `op`'s error if it is being traced.
pub fn device_memory<'a>(op: &'static str, tensor: &'a Tensor) -> Result<&'a backend::Memory> {
    if let Owner::Device(memory) = &tensor.value.root().owner {
        Ok(memory)
    } else {
        Err(values_unavailable(op, tensor))
    }
}

#[cold]
fn values_unavailable(op: &'static str, tensor: &Tensor) -> crate::Error {
    let (shape, device) = (tensor.sizes(), tensor.device());
    match symbol(tensor) {
        Some(_) => error!(
            Graph,
            op,
            "this {shape:?} tensor is being traced and has no values yet; return it from the traced function and read \
             it outside, or choose with cond or where_cond"
        ),
        None => error!(Device, op, "this {shape:?} tensor is on {device}; use to_vec, or move it with `to`"),
    }
}

/// Fails as `op` if `tensor` is being traced.
#[inline]
pub(crate) fn expect_values(op: &'static str, tensor: &Tensor) -> Result<()> {
    crate::ir::note_constants(&[tensor]);
    if symbol(tensor).is_none() { Ok(()) } else { Err(values_unavailable(op, tensor)) }
}

/// A read-only tensor over the bytes of `owner` from `start` on, which must not change while it lives. It is
/// `None` if they are too few or misaligned, or stand for booleans and are not all 0 or 1.
pub fn borrowing(owner: Arc<dyn AsRef<[u8]> + Send + Sync>, start: usize, spec: &Spec) -> Option<Tensor> {
    let bytes = (*owner).as_ref().get(start..)?;
    let size = spec.dtype.size_of();
    let fits = spec.layout.extent().checked_mul(size)? <= bytes.len() && bytes.as_ptr().addr().is_multiple_of(size);
    let base = bytes.as_ptr().cast_mut();
    let is_valid = || spec.dtype != Dtype::Bool || bytes[..spec.layout.extent()].iter().fold(0, |a, b| a | b) <= 1;
    (fits && spec.device.is_cpu() && is_valid())
        .then(|| Tensor::untracked(Value::new(spec, base, Owner::Foreign(owner))))
}

/// A tensor that stands for a value of a trace.
pub fn symbolic(symbol: Symbol, spec: &Spec) -> Tensor {
    Tensor::untracked(Value::new(spec, std::ptr::null_mut(), Owner::Symbol(symbol)))
}

/// The traced value that `tensor` stands for, if it has no elements of its own.
#[inline]
pub fn symbol(tensor: &Tensor) -> Option<Symbol> {
    match tensor.value.owner {
        Owner::Symbol(symbol) => Some(symbol),
        _ => None,
    }
}

/// The memory of `tensor`, which is not symbolic, under a layout derived from its own.
pub fn view(tensor: &Tensor, layout: Layout) -> Tensor {
    let value = &tensor.value;
    assert!(symbol(tensor).is_none() && layout.extent() <= value.spec.layout.extent(), "the view leaves its memory");
    let owner = value.owner_of_view();
    Tensor::untracked(Value::new(&Spec { layout, ..value.spec }, value.base, owner))
}

/// The memory of `tensor`, which is not symbolic, as other elements. `None` unless they are aligned.
pub(crate) fn reinterpreted(tensor: &Tensor, dtype: Dtype, layout: Layout) -> Option<Tensor> {
    let value = &tensor.value;
    let is_inside = layout.extent() * dtype.size_of() <= value.spec.layout.extent() * value.spec.dtype.size_of();
    assert!(symbol(tensor).is_none() && is_inside && dtype != Dtype::Bool, "the view leaves its memory");
    let owner = value.owner_of_view();
    let view = Value::new(&Spec { dtype, layout, ..value.spec }, value.base, owner);
    let is_aligned = value.base.addr().is_multiple_of(dtype.size_of().min(size_of::<u64>()));
    is_aligned.then(|| Tensor::untracked(view))
}

/// The elements of `tensor`, or `op`'s error if it is being traced or is on a GPU.
#[inline]
pub fn array<'a>(op: &'static str, tensor: &'a Tensor) -> Result<ArrayRef<'a>> {
    let Value { spec, base, .. } = &*tensor.value;
    if base.is_null() {
        return Err(values_unavailable(op, tensor));
    }
    // SAFETY: the layout lies inside the memory, which cannot be written while this handle is borrowed.
    Ok(unsafe { ArrayRef::from_raw(*base, spec.dtype, &spec.layout) })
}

/// Whether nothing but `tensor` (and its own record as a leaf) can reach its memory, which may be written.
#[inline]
pub fn is_unique(tensor: &Tensor) -> bool {
    match &tensor.edge {
        None => tensor.value.is_held_only_by(1),
        Some(edge) => edge.is_sole_leaf() && tensor.value.is_held_only_by(2),
    }
}

/// Fails as `op` if anything else could see a change to `tensor`.
pub(crate) fn expect_writable(op: &'static str, tensor: &Tensor) -> Result<()> {
    expect_values(op, tensor)?;
    let spec = spec(tensor);
    let shape = tensor.sizes();
    let computed = tensor.edge.as_ref().is_some_and(|edge| !edge.is_leaf());
    ensure!(!computed, Gradient, op, "this {shape:?} tensor is the result of tracked ops; write to x.detach().copy()?");
    ensure!(spec.layout.is_disjoint(), Overlap, op, "this {shape:?} view repeats elements; write to x.copy()?");
    ensure!(
        is_unique(tensor),
        NotUnique,
        op,
        "this {shape:?} tensor shares its storage with a clone, a view, a recorded graph or a file; drop that, or \
         write to x.copy()?"
    );
    Ok(())
}

/// The elements of `tensor` to write, or `op`'s error if anything else could see the change.
pub fn array_mut<'a>(op: &'static str, tensor: &'a mut Tensor) -> Result<ArrayMut<'a>> {
    array(op, tensor)?;
    expect_writable(op, tensor)?;
    let Value { spec, base, .. } = &*tensor.value;
    // SAFETY: the layout lies inside the memory and has no repeats, and the only handle is borrowed exclusively.
    Ok(unsafe { ArrayMut::from_raw(*base, spec.dtype, &spec.layout) })
}

/// Memory for a kernel's outputs. Each of the first `donated` inputs, which the caller holds
/// exclusively and is about to give up, becomes the output at the same position if that can be done unseen.
#[inline]
pub(crate) fn outputs_for(
    name: &'static str,
    kernel: &dyn Kernel,
    inputs: &[&Tensor],
    specs: &[Spec],
    donated: usize,
) -> Result<Outputs> {
    let mut outputs = Outputs::new();
    for (index, wanted) in specs.iter().enumerate() {
        let reusable =
            |&&input: &&&Tensor| spec(input) == wanted && is_unique(input) && kernel.can_overwrite(index, index);
        outputs.push(match inputs[..donated].get(index).filter(reusable) {
            Some(input) => input.detach(),
            None => allocate(name, wanted)?,
        });
    }
    Ok(outputs)
}

/// Runs a CPU kernel on the [`outputs_for`] it, and returns them.
#[inline]
pub(crate) fn run_kernel(
    name: &'static str,
    kernel: &dyn Kernel,
    inputs: &[&Tensor],
    specs: &[Spec],
    donated: usize,
) -> Result<Outputs> {
    let outputs = outputs_for(name, kernel, inputs, specs, donated)?;
    // SAFETY: each output is either new or a unique input that `Kernel::can_overwrite` allows it to be.
    unsafe { fill(name, kernel, inputs, &outputs) }.map(|()| outputs)
}

/// [`run_kernel`] for one new output with the spec of the first input.
#[inline]
pub(crate) fn run_kernel_like(name: &'static str, kernel: &impl Kernel, inputs: &[&Tensor]) -> Result<Tensor> {
    let output = allocate(name, spec(inputs[0]))?;
    // SAFETY: the output is new.
    unsafe { fill(name, kernel, inputs, std::slice::from_ref(&output)) }.map(|()| output)
}

/// # Safety
/// The outputs are dense, and nothing can reach them but inputs that the kernel may overwrite.
#[inline]
unsafe fn fill(
    name: &'static str,
    kernel: &(impl Kernel + ?Sized),
    inputs: &[&Tensor],
    outputs: &[Tensor],
) -> Result<()> {
    if outputs.iter().all(|output| output.size() == 0) {
        return Ok(());
    }
    let mut sources = SmallVec::<[ArrayRef; 4]>::new();
    for input in inputs {
        refuse_huge_broadcast(name, input)?;
        sources.push(array(name, input)?);
    }
    let mut targets = SmallVec::<[ArrayMut; 4]>::new();
    for Value { spec, base, .. } in outputs.iter().map(|output| &*output.value) {
        // SAFETY: the caller's promise.
        targets.push(unsafe { ArrayMut::from_raw(*base, spec.dtype, &spec.layout) });
    }
    let failed = |error: kernels::Error| kernel_error(name, &inputs.iter().map(|x| spec(x)).collect::<Vec<_>>(), error);
    let describe = || {
        let inputs: Vec<_> = inputs.iter().map(|input| spec(input)).collect();
        profile::describe(name, &inputs, &outputs.iter().map(spec).collect::<Vec<_>>())
    };
    profile::timed(describe, || kernel.run(&sources, &mut targets)).map_err(failed)
}
