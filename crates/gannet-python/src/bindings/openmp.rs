//! Working on PyTorch's own threads.
//!
//! They spin for milliseconds after each of its ops, and would take the cores from gannet's. So a call opens one OpenMP
//! region, in which the calling thread works and the rest of the team serve gannet's pool.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, ThreadId};

use gannet_core::ir::kernels::pool;
use pyo3::prelude::*;

use super::fork;

/// `GOMP_parallel`: calls a function with its data on a team of so many threads, the caller's included.
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, u32, u32);

static PARALLEL: OnceLock<Parallel> = OnceLock::new();
/// Each calling thread has a team of its own, and one team is enough for the cores.
static IS_BORROWED: AtomicBool = AtomicBool::new(false);

/// Has gannet use the OpenMP runtime of a library that is loaded, if that has one.
#[pyfunction]
pub fn share_threads_with(library: PathBuf) {
    if let Some(parallel) = find_runtime(library) {
        PARALLEL.get_or_init(|| parallel);
    }
}

#[cfg(unix)]
fn find_runtime(library: PathBuf) -> Option<Parallel> {
    use std::os::unix::ffi::OsStringExt;

    let path = std::ffi::CString::new(library.into_os_string().into_vec()).ok()?;
    // SAFETY: the path is a C string, and nothing is loaded. The handle stays open, which keeps the symbol valid.
    let handle = std::ptr::NonNull::new(unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) })?;
    // SAFETY: the handle is open. Every runtime gives the function of this name that signature, and null is `None`.
    unsafe {
        std::mem::transmute::<*mut c_void, Option<Parallel>>(libc::dlsym(handle.as_ptr(), c"GOMP_parallel".as_ptr()))
    }
}

#[cfg(not(unix))]
fn find_runtime(_: PathBuf) -> Option<Parallel> {
    None
}

struct Region<'a> {
    caller: ThreadId,
    work: Mutex<&'a mut (dyn FnMut() + Send)>,
    helpers: AtomicUsize,
    is_done: AtomicBool,
}

/// # Safety
/// `region` points to a [`Region`], whose work does not unwind.
unsafe extern "C" fn join_region(region: *mut c_void) {
    // SAFETY: the caller's promise.
    let region = unsafe { &*region.cast::<Region>() };
    if thread::current().id() == region.caller {
        pool::with_borrowed_threads(&mut *region.work.lock().unwrap_or_else(PoisonError::into_inner));
        region.is_done.store(true, Ordering::Release);
    } else {
        let number = 1 + region.helpers.fetch_add(1, Ordering::Relaxed);
        pool::serve_until(number, &|| region.is_done.load(Ordering::Acquire));
    }
}

/// Runs `work` on this thread, helped by a team of `threads` in all if PyTorch has one to lend.
pub fn with_team<R: Send>(threads: usize, work: impl FnOnce() -> R + Send) -> R {
    let Some(parallel) = PARALLEL.get() else { return work() };
    // In a forked child, GNU's runtime would wait for the threads of the parent.
    if threads <= 1 || fork::is_child() || IS_BORROWED.swap(true, Ordering::Acquire) {
        return work();
    }
    let mut work = Some(work);
    let mut outcome = None;
    let mut once = || outcome = work.take().map(|work| catch_unwind(AssertUnwindSafe(work)));
    let region = Region {
        caller: thread::current().id(),
        work: Mutex::new(&mut once),
        helpers: AtomicUsize::new(0),
        is_done: AtomicBool::new(false),
    };
    // SAFETY: the call returns once every thread has left `join_region`, so the region outlives their use of it.
    unsafe { parallel(join_region, std::ptr::from_ref(&region).cast_mut().cast(), threads as u32, 0) };
    IS_BORROWED.store(false, Ordering::Release);
    outcome.expect("the caller is one of the team").unwrap_or_else(|panic| resume_unwind(panic))
}
