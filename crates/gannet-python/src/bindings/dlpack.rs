//! Tensors over other libraries' memory, and theirs over gannet's, by the DLPack standard.

use std::ffi::{CStr, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use gannet_core::ir::base::{Layout, MAX_RANK};
use gannet_core::ir::{self, Spec};
use gannet_core::{Dtype, Result, Tensor};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::{exception, fork};

const OP: &str = "from_dlpack";
/// The names of capsules that nobody has taken yet. PyTorch's `to_dlpack` makes the second kind.
const VERSIONED: &CStr = c"dltensor_versioned";
const UNVERSIONED: &CStr = c"dltensor";
const MAJOR_VERSION: u32 = 1;
const CPU: i32 = 1;

/// Each dtype with the standard's code for its class.
const CLASSES: [(Dtype, u8); 9] = [
    (Dtype::I8, 0),
    (Dtype::I32, 0),
    (Dtype::I64, 0),
    (Dtype::U8, 1),
    (Dtype::F16, 2),
    (Dtype::F32, 2),
    (Dtype::F64, 2),
    (Dtype::BF16, 4),
    (Dtype::Bool, 6),
];

/// The standard's `DLTensor`.
#[repr(C)]
struct Description {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    class: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    /// In elements. Null means row-major.
    strides: *const i64,
    byte_offset: u64,
}

/// The standard's `DLManagedTensorVersioned`.
#[repr(C)]
struct Managed {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
    flags: u64,
    description: Description,
}

/// Memory that stays alive as long as its capsule does.
struct Borrowed {
    start: NonNull<u8>,
    len: usize,
    _capsule: Py<PyCapsule>,
}

// SAFETY: the memory is only read.
unsafe impl Send for Borrowed {}
// SAFETY: as above.
unsafe impl Sync for Borrowed {}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: these bytes lie between the first and the last element of the capsule's array.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

/// A read-only tensor over the capsule's memory. It keeps the capsule, which nobody else may take.
pub fn import(capsule: &Bound<PyCapsule>) -> PyResult<Tensor> {
    let description = if capsule.is_valid_checked(Some(VERSIONED)) {
        // SAFETY: a capsule of this name holds such a struct, whose version comes first in every release.
        let managed = unsafe { capsule.pointer_checked(Some(VERSIONED))?.cast::<Managed>().as_ref() };
        if managed.version[0] != MAJOR_VERSION {
            return Err(exception(error!(Unsupported, OP, "version {:?} of DLPack is unknown", managed.version)));
        }
        &managed.description
    } else {
        // SAFETY: a capsule of this name holds a struct that begins with its description.
        unsafe { capsule.pointer_checked(Some(UNVERSIONED))?.cast::<Description>().as_ref() }
    };
    description.borrow(capsule).map_err(exception)
}

impl Description {
    /// Its positions count from the lowest address.
    fn spec(&self) -> Result<Spec> {
        let Self { class, bits, lanes, device_type, rank, .. } = *self;
        ensure!(device_type == CPU, Device, OP, "the array is on a device of type {device_type}, not in main memory");
        let is_this =
            |&&(dtype, code): &&(Dtype, u8)| code == class && dtype.size_of() * 8 == usize::from(bits) && lanes == 1;
        let unknown = || error!(Dtype, OP, "gannet has no dtype of class {class} with {bits} bits");
        let &(dtype, _) = CLASSES.iter().find(is_this).ok_or_else(unknown)?;
        ensure!((0..=MAX_RANK as i32).contains(&rank), Shape, OP, "the array has {rank} axes, more than {MAX_RANK}");

        // SAFETY: the shape, and the strides if there are any, have an entry for each axis.
        let read = |list: *const i64| (0..rank as usize).map(move |axis| unsafe { *list.add(axis) });
        let shape: Vec<_> = read(self.shape).map(|len| len as usize).collect();
        let layout = if self.strides.is_null() || shape.contains(&0) {
            Layout::contiguous(&shape)
        } else {
            let strides: Vec<_> = read(self.strides).map(|stride| stride as isize).collect();
            let backwards = |(len, stride): (&usize, &isize)| (len - 1).saturating_mul(stride.min(&0).unsigned_abs());
            let offset = shape.iter().zip(&strides).map(backwards).fold(0, usize::saturating_add);
            Layout::strided(&shape, &strides, offset)
        };
        Ok(Spec::new(dtype, layout.ok_or_else(|| error!(Shape, OP, "{shape:?} has too many elements"))?))
    }

    fn borrow(&self, capsule: &Bound<PyCapsule>) -> Result<Tensor> {
        let spec = self.spec()?;
        if spec.layout.numel() == 0 {
            return Tensor::zeros(spec.shape(), spec.dtype);
        }
        let size = spec.dtype.size_of();
        let data = NonNull::new(self.data.cast::<u8>());
        let data = data.ok_or_else(|| error!(Domain, OP, "the array of {:?} has no memory", spec.shape()))?;
        // SAFETY: this is the address of the array's lowest element.
        let start = unsafe { data.add(self.byte_offset as usize).sub(spec.layout.offset() * size) };
        let memory = Arc::new(Borrowed { start, len: spec.layout.extent() * size, _capsule: capsule.clone().unbind() });
        ir::borrowing(memory.clone(), 0, &spec).map_or_else(|| copy_of(memory, &spec), Ok)
    }
}

/// The values of an array that is misaligned, or whose booleans lie among other bytes than 0 and 1.
fn copy_of(memory: Arc<Borrowed>, spec: &Spec) -> Result<Tensor> {
    let mut copy = Tensor::zeros(&[spec.layout.extent()], spec.dtype)?;
    let target = ir::array_mut(OP, &mut copy)?.into_bytes();
    for (target, &byte) in target.iter_mut().zip((*memory).as_ref()) {
        *target = if spec.dtype == Dtype::Bool { byte.min(1) } else { byte };
    }
    Ok(ir::view(&copy, spec.layout))
}

/// What a capsule of gannet's points to.
#[repr(C)]
struct Exported {
    managed: Managed,
    shape: Vec<i64>,
    strides: Vec<i64>,
    tensor: Tensor,
}

/// A capsule of `tensor`, whose taker may write to the memory.
pub fn export(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyCapsule>> {
    let dtype = tensor.dtype();
    let Some(&(_, class)) = CLASSES.iter().find(|(known, _)| *known == dtype) else {
        return Err(exception(error!(Dtype, "to_dlpack", "{dtype} cannot leave gannet")));
    };
    let shape: Vec<_> = tensor.shape().iter().map(|&len| len as i64).collect();
    let strides: Vec<_> = tensor.strides().iter().map(|&stride| stride as i64).collect();
    let description = Description {
        data: ir::array("to_dlpack", &tensor).map_err(exception)?.address().cast_mut().cast(),
        device_type: CPU,
        device_id: 0,
        rank: shape.len() as i32,
        class,
        bits: (dtype.size_of() * 8) as u8,
        lanes: 1,
        shape: shape.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
    };
    let version = [MAJOR_VERSION, 0];
    let managed = Managed { version, context: std::ptr::null_mut(), deleter: Some(delete), flags: 0, description };
    let exported = NonNull::from(Box::leak(Box::new(Exported { managed, shape, strides, tensor })));
    // SAFETY: the struct lives until `delete` is called, by whoever takes the capsule or else by its destructor.
    unsafe { PyCapsule::new_with_pointer_and_destructor(py, exported.cast(), VERSIONED, Some(delete_if_untaken)) }
}

/// # Safety
/// `managed` begins an [`Exported`] that is not used again.
unsafe extern "C" fn delete(managed: *mut Managed) {
    // PyTorch calls this without the GIL, and the buffer pool takes locks.
    let _no_fork = fork::block_forks_while_freeing();
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(managed.cast::<Exported>()) });
}

/// # Safety
/// `capsule` is one that [`export`] made.
unsafe extern "C" fn delete_if_untaken(capsule: *mut ffi::PyObject) {
    // SAFETY: whoever takes a capsule renames it, so under its first name the struct is still its own.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, VERSIONED.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, VERSIONED.as_ptr()).cast());
        }
    }
}
