//! Loading a script's kernels, and starting its commands one by one.

use std::collections::{HashMap, HashSet};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::{CUDA_KERNEL_NODE_PARAMS, CUdeviceptr, CUfunction};
use smallvec::SmallVec;

use super::api::{Shared, made};
use super::compiler::{Compiler, c_string};
use super::{Card, Context, lacking, lock};
use crate::ir::Kernel;
use crate::print::cuda;
use crate::{Command, Error, Launch, Result, Script};

/// The most bytes of arguments that a kernel takes on every card and driver.
const ARGUMENT_BYTES: usize = 4096;

/// A loaded kernel. It stays loaded for the life of the process.
pub(super) type Function = Shared<CUfunction>;

/// The kernels that a card has loaded.
pub(super) struct Functions {
    context: Context,
    compiler: Compiler,
    loaded: Mutex<HashMap<Arc<Kernel>, Function>>,
}

impl Functions {
    pub(super) fn new(context: Context, compiler: Compiler) -> Self {
        Self { context, compiler, loaded: Mutex::default() }
    }

    /// The function of each command, which is null for a product.
    fn of(&self, commands: &[Command]) -> Result<Vec<Function>> {
        let mut missing = Vec::new();
        let mut seen = HashSet::new();
        let loaded = lock(&self.loaded);
        let mut functions = Vec::with_capacity(commands.len());
        for command in commands {
            match command {
                Command::Product(_) => functions.push(Shared(null_mut())),
                Command::Launch(launch) => match loaded.get(&launch.kernel) {
                    Some(&function) => functions.push(function),
                    None => missing.extend(seen.insert(&launch.kernel).then_some(launch)),
                },
            }
        }
        drop(loaded);
        if missing.is_empty() {
            return Ok(functions);
        }
        self.load(&missing)?;
        self.of(commands)
    }

    fn load(&self, launches: &[&Launch]) -> Result {
        for Launch { name, slots, parameters, .. } in launches {
            let bytes = size_of::<CUdeviceptr>() * slots.len() + size_of_val(&parameters[..]);
            if bytes > ARGUMENT_BYTES {
                let cause =
                    format!("the kernel {name} has {bytes} bytes of arguments, and CUDA takes {ARGUMENT_BYTES}");
                return Err(Error::Unsupported(cause));
            }
        }
        for (launch, image) in launches.iter().zip(self.compiler.images(launches)?) {
            let entry = c_string(cuda::entry(launch.name));
            // SAFETY: the image is NVRTC's, whole, and ends in a zero if it is text.
            let function = self.context.enter(|driver| unsafe {
                let module = made(|module| driver.cuModuleLoadData(module, image.as_ptr().cast()))?;
                made(|function| driver.cuModuleGetFunction(function, module, entry.as_ptr()))
            });
            lock(&self.loaded).insert(launch.kernel.clone(), Shared(function.map_err(lacking(image.len()))?));
        }
        Ok(())
    }
}

/// Calls `work` with `launch` as the driver takes it, given the address of each slot.
pub(super) fn describe<T>(
    function: Function,
    launch: &Launch,
    addresses: &[CUdeviceptr],
    work: impl FnOnce(&CUDA_KERNEL_NODE_PARAMS) -> T,
) -> T {
    let buffers = launch.slots.iter().map(|&slot| (&raw const addresses[slot]).cast_mut().cast());
    let parameters = launch.parameters.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast());
    let mut arguments: SmallVec<[_; 64]> = buffers.chain(parameters).collect();
    // A grid's first axis takes 2^31 - 1 blocks, which is a script's limit too.
    work(&CUDA_KERNEL_NODE_PARAMS {
        func: function.0,
        gridDimX: launch.groups,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: launch.kernel.threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: 0,
        kernelParams: arguments.as_mut_ptr(),
        extra: null_mut(),
        kern: null_mut(),
        ctx: null_mut(),
    })
}

impl Card {
    /// The function of each command. All are compiled before any runs, so that a failure changes nothing.
    pub(super) fn functions_of(&self, script: &Script) -> Result<Vec<Function>> {
        self.with_room(|| self.functions.of(script.commands()))
    }

    /// Starts each command, given its function and the address of each slot.
    pub(super) fn start(&self, script: &Script, functions: &[Function], addresses: &[CUdeviceptr]) -> Result {
        let mut products = lock(&self.products);
        let stream = self.stream.0;
        self.enter(|driver| {
            script.commands().iter().zip(functions).try_for_each(|(command, &function)| match command {
                // SAFETY: the arguments are those of the printed kernel, which stays within slots that `Gpu` has checked.
                Command::Launch(launch) => describe(function, launch, addresses, |it| unsafe {
                    let (groups, threads) = (it.gridDimX, it.blockDimX);
                    driver.cuLaunchKernel(it.func, groups, 1, 1, threads, 1, 1, 0, stream, it.kernelParams, it.extra)
                }),
                // SAFETY: `Gpu` has checked the slots.
                Command::Product(product) => unsafe { products.start(driver, stream, product, addresses) },
            })
        })
    }
}
