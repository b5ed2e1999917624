//! Scripts: launches on numbered slots of memory, written once and run on any memory of the right sizes.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use gannet_kernels::{Dims, Dtype, Layout};
use smallvec::SmallVec;

use crate::fault::{Check, RECORD_BYTES, RECORD_WORDS};
use crate::ir::{self, Kernel, Value};
use crate::{Capabilities, Error, Gpu, Result};

/// The most elements that an array on a GPU has or spans, as kernels count in 32 bits.
pub const MOST_ELEMENTS: usize = i32::MAX as usize;

/// The bytes in the widest access, to a multiple of which all memory is aligned.
pub const ALIGNMENT: usize = 16;

/// The threads in a group of [`Script::for_each`].
const THREADS: u32 = 256;

static TF32: AtomicBool = AtomicBool::new(false);

/// Sets [`Script::tf32`] for the scripts that are made from now on.
pub fn set_tf32(allow: bool) {
    TF32.store(allow, Ordering::Relaxed);
}

/// What [`set_tf32`] was last given.
pub fn tf32() -> bool {
    TF32.load(Ordering::Relaxed)
}

/// When stores to an array take effect. A failure is one that [`ir::has_failed`] tells of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    /// Whatever has happened.
    Always,
    /// Not after a failure: the array is state that a failed step must leave alone.
    UnlessFailed,
    /// Only after a failure, so as to put back what was there.
    IfFailed,
}

/// Some elements of a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Array {
    /// The slot, all of whose arrays have one dtype.
    pub slot: usize,
    /// The type of the elements.
    pub dtype: Dtype,
    /// Where they lie in the slot.
    pub layout: Layout,
    /// When stores to them take effect.
    pub writes: Writes,
}

impl Array {
    /// The record in which checks leave their failures.
    pub(crate) fn faults() -> Self {
        let layout = Layout::contiguous(&[RECORD_WORDS]).expect("it is small");
        Self { slot: 0, dtype: Dtype::I32, layout, writes: Writes::Always }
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
    /// Whether it starts at a multiple of [`ALIGNMENT`].
    pub aligned: bool,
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
    work: OnceLock<u64>,
}

impl Launch {
    /// About how much each of its groups does, in multiplications.
    pub fn work_of_group(&self) -> u64 {
        *self.work.get_or_init(|| ir::work_of_group(&self.kernel, &self.parameters, self.groups))
    }
}

/// `out = a @ b + bias + addend` by the vendor's library. The matrices have the axes `[batch, rows, columns]` and are not empty.
#[derive(Debug, Clone, Copy)]
pub struct Product {
    /// The left factor.
    pub a: Array,
    /// The right factor.
    pub b: Array,
    /// A vector added to each row.
    pub bias: Option<Array>,
    /// Matrices of the result's dtype and strides, which may be the result.
    pub addend: Option<Array>,
    /// The result.
    pub out: Array,
    /// Whether the slots of `a`, of `b`, and of both `addend` and `out` are [aligned](Slot::aligned).
    pub aligned: [bool; 3],
    /// Whether factors of `f32` may be rounded to TF32.
    pub tf32: bool,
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
                let added = product.bias.iter().chain(&product.addend);
                [product.a, product.b, product.out].iter().chain(added).map(|x| x.slot).collect()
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
    /// Whether a kernel reads or writes the record of failed checks.
    pub(crate) uses_record: bool,
    /// Whether an array holds half floats, so that the device's own conversions are worth a trial.
    pub(crate) has_halves: bool,
    /// The fast kernel that it is written to try, and whether it uses that or the plain one.
    pub(crate) on_trial: Option<(String, bool)>,
    packing: OnceLock<Packing>,
    /// Whether the products written from now on may round factors of `f32` to TF32, on a device with tensor cores.
    pub tf32: bool,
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
            slots: vec![Slot { bytes: RECORD_BYTES, scratch: false, aligned: true, whole: false }],
            commands: Vec::new(),
            blamed: ("gpu", SmallVec::new()),
            checks: Arc::default(),
            uses_record: false,
            has_halves: false,
            on_trial: None,
            packing: OnceLock::new(),
            tf32: tf32(),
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

    fn add_slot(&mut self, dtype: Dtype, layout: Layout, scratch: bool) -> Result<Array> {
        self.gpu.check_array(dtype, &layout)?;
        self.has_halves |= matches!(dtype, Dtype::F16 | Dtype::BF16);
        self.slots.push(Slot { bytes: layout.extent() * dtype.size_of(), scratch, aligned: true, whole: scratch });
        Ok(Array { slot: self.slots.len() - 1, dtype, layout, writes: Writes::Always })
    }

    /// An array in the next of the regions given with each run, which will always be [aligned](crate::Region::is_aligned).
    pub fn given(&mut self, dtype: Dtype, layout: Layout) -> Result<Array> {
        self.add_slot(dtype, layout, false)
    }

    /// [`Self::given`] for a region that may start at any element.
    pub fn given_unaligned(&mut self, dtype: Dtype, layout: Layout) -> Result<Array> {
        let array = self.given(dtype, layout)?;
        self.slots[array.slot].aligned = false;
        Ok(array)
    }

    /// [`Self::given`] for a region that will always be all of a [`Memory`](crate::Memory).
    pub fn given_whole(&mut self, dtype: Dtype, layout: Layout) -> Result<Array> {
        let array = self.given(dtype, layout)?;
        self.slots[array.slot].whole = true;
        Ok(array)
    }

    /// A new array of unspecified content that lives from its first use to its last. The layout starts at 0.
    pub fn scratch_in(&mut self, dtype: Dtype, layout: Layout) -> Result<Array> {
        self.add_slot(dtype, layout, true)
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

    /// Whether the first element of `array` is at a multiple of `count` elements, which are at most [`ALIGNMENT`] bytes.
    pub fn starts_aligned(&self, array: &Array, count: usize) -> bool {
        self.slots[array.slot].aligned && array.layout.offset().is_multiple_of(count)
    }

    /// Whether one kernel can bind all of `arrays`, beside the record of failed checks.
    pub fn can_bind<'a>(&self, arrays: impl Iterator<Item = &'a Array>) -> bool {
        let mut slots: Vec<_> = arrays.map(|array| array.slot).collect();
        slots.sort_unstable();
        slots.dedup();
        let bindings = slots.iter().map(|&slot| self.capabilities().bindings_for(self.slots[slot].bytes));
        bindings.sum::<usize>() < self.capabilities().bindings
    }

    /// Appends a launch of `groups` groups of `threads` threads, at most 256, of the kernel that `write` writes.
    pub fn launch(&mut self, name: &'static str, groups: usize, threads: u32, write: impl FnOnce()) -> Result {
        if groups == 0 {
            return Ok(());
        }
        if groups > MOST_ELEMENTS {
            return Err(Error::Unsupported(format!("a kernel of {groups} groups is past a GPU's {MOST_ELEMENTS}")));
        }
        let mut capabilities = *self.capabilities();
        if !(capabilities.widens_halves && self.has_halves && self.conversions_pass_trial()) {
            capabilities.widens_halves = false;
            capabilities.narrows_to_halves = false;
        }
        let (mut recording, ()) = ir::record(capabilities, threads, write);
        self.uses_record |= recording.slots.contains(&Array::faults().slot);
        for &(tag, complaint) in &recording.complaints {
            let (op, shapes) = (self.blamed.0, self.blamed.1.to_vec());
            Arc::make_mut(&mut self.checks).push(Check { tag, complaint, op, shapes });
        }
        let kernel = Arc::new(recording.take_kernel());
        let groups = groups as u32;
        let (slots, parameters) = (recording.slots, recording.parameters);
        self.commands.push(Command::Launch(Launch { name, kernel, groups, slots, parameters, work: OnceLock::new() }));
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

    /// Appends a `product` that [`Runtime::multiplies`](crate::Runtime::multiplies) has accepted.
    pub fn multiply(&mut self, product: Product) {
        self.commands.push(Command::Product(Box::new(product)));
    }

    /// Its launches, for a test to tamper with.
    #[cfg(test)]
    pub(crate) fn launches_mut(&mut self) -> impl Iterator<Item = &mut Launch> {
        self.commands.iter_mut().filter_map(|command| match command {
            Command::Launch(launch) => Some(launch),
            Command::Product(_) => None,
        })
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
            let mut free = HashMap::<u32, Vec<usize>>::new();
            let class = |bytes: usize| bytes.max(1).ilog2();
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
