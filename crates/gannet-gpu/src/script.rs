//! Scripts: launches on numbered slots of memory, written once and run on any memory of the right sizes.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use gannet_kernels::{Dims, Dtype, Layout};
use smallvec::SmallVec;

use crate::fault::{Check, RECORD_BYTES, RECORD_WORDS};
use crate::ir::{self, Kernel, Value};
use crate::{Capabilities, Error, Gpu, Result};

/// The most elements that an array on a GPU has or spans, as kernels count in 32 bits.
pub const MOST_ELEMENTS: usize = i32::MAX as usize;

/// The threads in a group of [`Script::for_each`].
const THREADS: u32 = 256;

/// Some elements of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Array {
    /// The slot, all of whose arrays have one dtype.
    pub slot: usize,
    /// The type of the elements.
    pub dtype: Dtype,
    /// Where they lie in the slot.
    pub layout: Layout,
}

impl Array {
    /// The record in which checks leave their failures.
    pub(crate) fn faults() -> Self {
        Self { slot: 0, dtype: Dtype::I32, layout: Layout::contiguous(&[RECORD_WORDS]).expect("it is small") }
    }

    /// The same slot under a layout derived from this one.
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// The length of each axis.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.layout.numel()
    }
}

/// Memory that a script names.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    /// How much of it the script may touch.
    pub bytes: usize,
    /// Whether the script has it to itself, rather than being given it with each run.
    pub scratch: bool,
    /// Whether it starts a block of memory whose rest, up to a multiple of 16 bytes, nothing else uses.
    whole: bool,
}

/// One run of a kernel.
#[derive(Debug)]
pub struct Launch {
    /// What the kernel does, in lower-case letters, digits and underscores.
    pub name: &'static str,
    /// The kernel.
    pub kernel: Arc<Kernel>,
    /// How many groups run it; at least one.
    pub groups: u32,
    /// The slot behind each of its buffers.
    pub slots: Vec<usize>,
    /// Its parameters.
    pub parameters: Vec<u32>,
}

/// `out = a @ b + bias` by the vendor's library. The three have the axes `[batch, rows, columns]` and are not empty.
#[derive(Debug, Clone, Copy)]
pub struct Product {
    /// The left factor.
    pub a: Array,
    /// The right factor.
    pub b: Array,
    /// A vector added to each row.
    pub bias: Option<Array>,
    /// The result.
    pub out: Array,
}

/// A step of a script.
#[derive(Debug)]
pub enum Command {
    /// One of our kernels.
    Launch(Launch),
    /// A product that [`Runtime::multiplies`](crate::Runtime::multiplies) accepted.
    Product(Box<Product>),
}

impl Command {
    /// The slots that it touches.
    pub fn slots(&self) -> SmallVec<[usize; 8]> {
        match self {
            Self::Launch(launch) => launch.slots[..].into(),
            Self::Product(product) => {
                [product.a, product.b, product.out].iter().chain(&product.bias).map(|x| x.slot).collect()
            }
        }
    }

    /// The slots that it writes.
    pub fn written(&self) -> SmallVec<[usize; 8]> {
        match self {
            Self::Launch(Launch { slots, kernel, .. }) => {
                slots.iter().zip(&kernel.buffers).filter(|(_, buffer)| buffer.written).map(|(&slot, _)| slot).collect()
            }
            Self::Product(product) => smallvec::smallvec![product.out.slot],
        }
    }
}

/// Scratch slots packed into blocks, which slots share if they are not in use at once.
pub(crate) struct Packing {
    pub(crate) block_bytes: Vec<usize>,
    /// The block of each scratch slot that is used.
    pub(crate) block_of: Vec<Option<usize>>,
}

/// Commands that run in order on one device. Slot 0 is the record of failed checks.
pub struct Script {
    gpu: &'static Gpu,
    slots: Vec<Slot>,
    commands: Vec<Command>,
    /// The op and shapes that checks written from now on are blamed on.
    blamed: (&'static str, SmallVec<[Dims; 4]>),
    pub(crate) checks: Arc<Vec<Check>>,
    packing: OnceLock<Packing>,
    /// Whether it will run many times, so that preparing it further pays.
    pub replayed: bool,
    /// What the runtime keeps between runs.
    pub prepared: OnceLock<Box<dyn std::any::Any + Send + Sync>>,
}

impl Script {
    /// An empty script for `gpu`.
    pub fn new(gpu: &'static Gpu) -> Self {
        Self {
            gpu,
            slots: vec![Slot { bytes: RECORD_BYTES, scratch: false, whole: false }],
            commands: Vec::new(),
            blamed: ("gpu", SmallVec::new()),
            checks: Arc::default(),
            packing: OnceLock::new(),
            replayed: false,
            prepared: OnceLock::new(),
        }
    }

    /// The device that it is for.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// What that device can do.
    pub fn capabilities(&self) -> &'static Capabilities {
        self.gpu.capabilities()
    }

    /// Its slots.
    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// Its commands.
    pub fn commands(&self) -> &[Command] {
        &self.commands
    }

    /// Names the op and inputs in the errors of the checks written from now on.
    pub fn blame(&mut self, op: &'static str, inputs: &[Array]) {
        self.blamed = (op, inputs.iter().take(4).map(|input| input.shape().into()).collect());
    }

    fn add_slot(&mut self, dtype: Dtype, layout: Layout, scratch: bool, whole: bool) -> Result<Array> {
        self.gpu.check_array(dtype, &layout)?;
        self.slots.push(Slot { bytes: layout.extent() * dtype.size_of(), scratch, whole });
        Ok(Array { slot: self.slots.len() - 1, dtype, layout })
    }

    /// An array in the next of the regions given with each run.
    pub fn given(&mut self, dtype: Dtype, layout: Layout) -> Result<Array> {
        self.add_slot(dtype, layout, false, false)
    }

    /// [`Self::given`] for a region that will always be all of a [`Memory`](crate::Memory).
    pub fn given_whole(&mut self, dtype: Dtype, layout: Layout) -> Result<Array> {
        self.add_slot(dtype, layout, false, true)
    }

    /// A new array of unspecified content that lives from its first use to its last. The layout starts at 0.
    pub fn scratch_in(&mut self, dtype: Dtype, layout: Layout) -> Result<Array> {
        self.add_slot(dtype, layout, true, true)
    }

    /// [`Self::scratch_in`] row-major order.
    pub fn scratch(&mut self, dtype: Dtype, shape: &[usize]) -> Result<Array> {
        self.scratch_in(dtype, Layout::contiguous(shape).ok_or(Error::OutOfMemory(usize::MAX))?)
    }

    /// Whether `array` is all of its memory in row-major order, so that it starts 16-byte aligned and a kernel may
    /// touch the bytes up to the next multiple of 16 after it.
    pub fn fills_slot(&self, array: &Array) -> bool {
        let (slot, layout) = (&self.slots[array.slot], &array.layout);
        slot.whole && layout.is_contiguous() && layout.numel() * array.dtype.size_of() == slot.bytes
    }

    /// Appends a launch of `groups` groups of `threads` threads, at most 256, of the kernel that `write` writes.
    pub fn launch(&mut self, name: &'static str, groups: usize, threads: u32, write: impl FnOnce()) -> Result {
        if groups == 0 {
            return Ok(());
        }
        if groups > MOST_ELEMENTS {
            return Err(Error::Unsupported(format!("a kernel of {groups} groups is past a GPU's {MOST_ELEMENTS}")));
        }
        let (mut recording, ()) = ir::record(*self.capabilities(), threads, write);
        for &(tag, complaint) in &recording.complaints {
            let (op, shapes) = (self.blamed.0, self.blamed.1.to_vec());
            Arc::make_mut(&mut self.checks).push(Check { tag, complaint, op, shapes });
        }
        let (kernel, groups) = (Arc::new(recording.take_kernel()), groups as u32);
        let launch = Launch { name, kernel, groups, slots: recording.slots, parameters: recording.parameters };
        self.commands.push(Command::Launch(launch));
        Ok(())
    }

    /// Appends a launch in which a thread of its own runs what `write` writes for each `U32` below `len`.
    pub fn for_each(&mut self, name: &'static str, len: usize, write: impl FnOnce(Value)) -> Result {
        if len > MOST_ELEMENTS {
            return Err(Error::Unsupported(format!("a kernel of {len} threads is past a GPU's {MOST_ELEMENTS}")));
        }
        self.launch(name, len.div_ceil(THREADS as usize), THREADS, || {
            let index = ir::group() * THREADS + ir::thread();
            ir::when(index.lt(ir::size(len)), || write(index));
        })
    }

    /// Appends `product` and returns true, if the device has a library that takes it.
    pub fn try_product(&mut self, product: Product) -> bool {
        let accepted = self.gpu.runtime().multiplies(&product);
        self.commands.extend(accepted.then(|| Command::Product(Box::new(product))));
        accepted
    }

    /// The bytes of scratch memory that a run holds.
    pub fn scratch_bytes(&self) -> usize {
        self.packing().block_bytes.iter().sum()
    }

    pub(crate) fn packing(&self) -> &Packing {
        self.packing.get_or_init(|| {
            let mut last_use = vec![0; self.slots.len()];
            for (position, command) in self.commands.iter().enumerate() {
                command.slots().iter().for_each(|&slot| last_use[slot] = position);
            }
            let mut packing = Packing { block_bytes: Vec::new(), block_of: vec![None; self.slots.len()] };
            // Blocks serve slots of sizes within a factor of two, and grow to the largest.
            let (mut free, class) = (HashMap::<u32, Vec<usize>>::new(), |bytes: usize| bytes.max(1).ilog2());
            for (position, command) in self.commands.iter().enumerate() {
                let mut slots = command.slots();
                slots.retain(|slot| self.slots[*slot].scratch);
                slots.sort_unstable();
                slots.dedup();
                for &slot in &slots {
                    let bytes = self.slots[slot].bytes;
                    let block = packing.block_of[slot].or_else(|| free.get_mut(&class(bytes))?.pop());
                    let block = *packing.block_of[slot].insert(block.unwrap_or(packing.block_bytes.len()));
                    packing.block_bytes.resize(packing.block_bytes.len().max(block + 1), 0);
                    packing.block_bytes[block] = packing.block_bytes[block].max(bytes);
                }
                for &slot in slots.iter().filter(|&&slot| last_use[slot] == position) {
                    free.entry(class(self.slots[slot].bytes)).or_default().extend(packing.block_of[slot]);
                }
            }
            packing
        })
    }
}
