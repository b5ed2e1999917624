//! NVIDIA cards through CUDA's driver, NVRTC and cuBLASLt, all loaded at run time.
//!
//! A card has one stream, so commands run in the order in which they were given, and freed memory can be reused at
//! once.

mod api;
mod cache;
mod cards;
mod compiler;
mod graph;
mod launch;
mod products;
mod staging;

use std::ffi::c_int;
use std::sync::{Arc, Mutex};

use api::{Blas, Driver, Failure, Outcome, Shared, made};
pub use cards::{adapters, device};
use compiler::Compiler;
use cudarc::driver::sys::{CUcontext, CUdevice, CUdeviceptr, CUresult, CUstream, CUstream_flags};
use launch::Functions;
use products::Products;
use staging::Staging;

use super::lock;
use super::pool::{Pool, Pooled};
use crate::{Binding, Block, Error, Product, Result, Runtime, Script};

/// A card's primary context, which other libraries in the process share.
#[derive(Clone, Copy)]
struct Context {
    driver: &'static Driver,
    handle: Shared<CUcontext>,
}

impl Context {
    fn new(driver: &'static Driver, device: CUdevice) -> Outcome<Self> {
        // SAFETY: the device is the driver's. The context is never released.
        let handle = made(|context| unsafe { driver.cuDevicePrimaryCtxRetain(context, device) })?;
        Ok(Self { driver, handle: Shared(handle) })
    }

    /// Runs `work` with the context current on this thread, and leaves the thread as it was.
    fn enter<T>(&self, work: impl FnOnce(&'static Driver) -> Outcome<T>) -> Outcome<T> {
        // SAFETY: the context lives for good.
        unsafe { self.driver.cuCtxPushCurrent_v2(self.handle.0) }?;
        let result = work(self.driver);
        // SAFETY: it was pushed above.
        let left = made(|popped| unsafe { self.driver.cuCtxPopCurrent_v2(popped) });
        result.and_then(|value| left.map(|_| value))
    }
}

struct Card {
    context: Context,
    stream: Shared<CUstream>,
    /// A stream that runs nothing, on which cuBLASLt's launches are captured for graphs.
    recorder: Shared<CUstream>,
    pool: Arc<Pool<CUdeviceptr>>,
    functions: Functions,
    staging: Mutex<Staging>,
    /// Whoever holds this may also use the recorder. It is held while a script is started.
    products: Mutex<Products>,
}

fn address(binding: Binding) -> CUdeviceptr {
    Pooled::<CUdeviceptr>::of(binding).buffer + binding.offset as u64
}

impl Card {
    fn new(context: Context, compiler: Compiler, blas: Blas, memory: Option<u64>) -> Outcome<Self> {
        context.enter(|driver| {
            let flags = CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
            // SAFETY: the context is current.
            let stream = || made(|stream| unsafe { driver.cuStreamCreate(stream, flags) }).map(Shared);
            Ok(Self {
                context,
                stream: stream()?,
                recorder: stream()?,
                pool: Pool::new(16, usize::MAX / 4, memory),
                functions: Functions::new(context, compiler),
                staging: Mutex::new(Staging::new(driver)?),
                products: Mutex::new(Products::new(driver, blas)?),
            })
        })
    }

    fn enter<T>(&self, work: impl FnOnce(&'static Driver) -> Outcome<T>) -> Result<T> {
        self.context.enter(work).map_err(Failure::into_error)
    }

    /// Does `work`, and if the card is out of memory, does it again with the idle memory given back.
    fn with_room<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        work().or_else(|error| match error {
            Error::OutOfMemory(_) => {
                self.release_memory();
                work()
            }
            _ => Err(error),
        })
    }
}

/// A failure of a call that needed `bytes` of the card's memory.
fn lacking(bytes: usize) -> impl Fn(Failure) -> Error {
    move |failure| {
        if failure.code == CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_int {
            Error::OutOfMemory(bytes)
        } else {
            failure.into_error()
        }
    }
}

impl Runtime for Card {
    fn allocate(&self, bytes: usize) -> Result<Box<Block>> {
        if self.pool.should_clear_for(bytes) {
            self.release_memory();
        }
        // SAFETY: the context is current, and the size is not 0.
        let create = |size| self.context.enter(|driver| made(|start| unsafe { driver.cuMemAlloc_v2(start, size) }));
        Ok(Box::new(self.with_room(|| self.pool.take(bytes, |size| create(size).map_err(lacking(bytes))))?))
    }

    fn upload(&self, target: Binding, bytes: &[u8]) -> Result {
        let mut staging = lock(&self.staging);
        // SAFETY: `Gpu` has checked that the bytes fit.
        self.enter(|driver| unsafe { staging.upload(driver, self.stream.0, address(target), bytes) })
    }

    fn download(&self, reads: &mut [(Binding, &mut [u8])]) -> Result {
        // SAFETY: `Gpu` has checked that the bytes are there, and the copies end before the slices are given back.
        self.enter(|driver| unsafe {
            let started = reads.iter_mut().try_for_each(|(source, bytes)| {
                driver.cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address(*source), bytes.len(), self.stream.0)
            });
            started.and(driver.cuStreamSynchronize(self.stream.0))
        })
    }

    fn run(&self, script: &Script, bindings: &[Option<Binding>]) -> Result {
        let addresses: Vec<_> = bindings.iter().map(|binding| binding.map_or(0, address)).collect();
        if script.replayed {
            return self.replay(script, &addresses);
        }
        self.start(script, &self.functions_of(script)?, &addresses)
    }

    fn synchronize(&self) -> Result {
        // SAFETY: the stream lives for good.
        self.enter(|driver| unsafe { driver.cuStreamSynchronize(self.stream.0) })
    }

    fn release_memory(&self) {
        let idle = self.pool.clear();
        // SAFETY: the memory has no owner, and the commands that used it have ended. A card that fails here says so
        // again at its next use.
        let _ = self.context.enter(|driver| unsafe {
            driver.cuStreamSynchronize(self.stream.0)?;
            idle.into_iter().try_for_each(|start| driver.cuMemFree_v2(start))
        });
    }

    fn multiplies(&self, product: &Product) -> bool {
        let mut products = lock(&self.products);
        self.context.enter(|_| products.accepts(product)).unwrap_or(false)
    }
}
