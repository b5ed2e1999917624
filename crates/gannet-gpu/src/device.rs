//! A device: its memory, and the few things that a runtime does for it.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use gannet_kernels::{Dtype, Layout};

use crate::fault::{self, Checks, RECORD_BYTES, RECORD_WORDS, RECORDS};
use crate::ir::Cooperative;
use crate::{ALIGNMENT, Error, MOST_ELEMENTS, Product, Result, Script};

/// What sort of hardware an adapter is, best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AdapterKind {
    /// A card with memory of its own.
    Discrete,
    /// Part of the processor, or a card whose sort is not known.
    Integrated,
    /// A program on the CPU.
    Software,
}

/// A GPU as the system describes it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Adapter {
    /// The maker's name for it.
    pub name: String,
    /// The interface and driver that it is reached through.
    pub driver: String,
    /// What sort of hardware it is.
    pub kind: AdapterKind,
    /// Its memory in bytes, where the system tells.
    pub memory: Option<u64>,
}

/// What kernels may use on a device. Any device runs groups of 256 threads.
#[derive(Debug, Clone, Copy, Default)]
pub struct Capabilities {
    /// Whether it has `F64` and `U64`.
    pub f64: bool,
    /// How many neighbouring threads can surely exchange values without shared memory; 0 for none.
    pub subgroup: u32,
    /// The bytes that a group may share: at least 16 KiB.
    pub shared_bytes: u32,
    /// How many bindings a kernel may have, the record of failed checks included: at least 8.
    pub bindings: usize,
    /// The bytes in one binding. A larger slot takes several.
    pub binding_bytes: usize,
    /// Whether a thread can load or store up to 16 aligned bytes at once.
    pub wide_accesses: bool,
    /// Whether an instruction widens `f16`.
    pub widens_halves: bool,
    /// Whether one rounds to either half float.
    pub narrows_to_halves: bool,
    /// Whether it has the tensor cores of NVIDIA's Ampere, or later ones.
    pub tensor_cores: bool,
    /// The cooperative matrices that it has, with factors of `f16` and of `f32`. If there are any, each subgroup has
    /// exactly [`Self::subgroup`] threads.
    pub cooperative: [Option<Cooperative>; 2],
    /// Whether its maker's library multiplies matrices.
    pub library: bool,
}

impl Capabilities {
    /// The most bindings that a slot of `bytes` takes, wherever it starts.
    pub fn bindings_for(&self, bytes: usize) -> usize {
        (bytes + 256).div_ceil(self.binding_bytes)
    }
}

/// A runtime's own handle to memory, which goes back to it on drop. Commands already given may still use it.
pub type Block = dyn Any + Send + Sync;

/// Where a slot starts in one run.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    /// The memory.
    pub block: &'a Block,
    /// Bytes from its start: a multiple of the element size.
    pub offset: usize,
}

/// A way to drive a device. Calls take effect in order, whichever thread makes them, and only `download` and
/// `synchronize` wait. No method panics: a lost device or a failed driver is an error from then on.
pub trait Runtime: Send + Sync {
    /// At least `bytes`, a positive multiple of 16, aligned to 16 or more and of unspecified content.
    fn allocate(&self, bytes: usize) -> Result<Box<Block>>;

    /// Writes `bytes`. The offset is a multiple of 4, and the bytes up to the next multiple may be overwritten.
    fn upload(&self, target: Binding, bytes: &[u8]) -> Result;

    /// Fills each slice from its place, at any offset.
    fn download(&self, reads: &mut [(Binding, &mut [u8])]) -> Result;

    /// Runs `script`, with a binding for each slot that its commands use.
    fn run(&self, script: &Script, bindings: &[Option<Binding>]) -> Result;

    /// Waits until all that was asked is done.
    fn synchronize(&self) -> Result;

    /// Gives unused memory back to the system.
    fn release_memory(&self);

    /// Whether scripts for this device may hold `product`.
    fn multiplies(&self, _product: &Product) -> bool {
        false
    }
}

/// Memory on a device.
pub struct Memory {
    gpu: &'static Gpu,
    block: Box<Block>,
    bytes: usize,
    /// One bit for each record in which a kernel that this came from may have left a failure.
    doubts: AtomicU64,
}

impl Memory {
    /// The device that it is on.
    pub fn gpu(&self) -> &'static Gpu {
        self.gpu
    }

    /// The bytes that were asked for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The memory from `offset` bytes on.
    pub fn at(&self, offset: usize) -> Region<'_> {
        Region { memory: self, offset }
    }
}

/// The rest of some memory.
#[derive(Clone, Copy)]
pub struct Region<'a> {
    /// The memory.
    pub memory: &'a Memory,
    /// Bytes from its start.
    pub offset: usize,
}

impl<'a> Region<'a> {
    /// Whether it starts at a multiple of [`ALIGNMENT`].
    pub fn is_aligned(self) -> bool {
        self.offset.is_multiple_of(ALIGNMENT)
    }

    /// Its start, after checking that `bytes` lie in it on `gpu`: kernels check nothing.
    fn binding(self, gpu: &Gpu, bytes: usize) -> Binding<'a> {
        assert!(
            std::ptr::eq(self.memory.gpu, gpu) && self.offset + bytes <= self.memory.bytes,
            "a region is too short"
        );
        Binding { block: &*self.memory.block, offset: self.offset }
    }
}

/// An open device. It stays open for the life of the process.
pub struct Gpu {
    adapter: Adapter,
    capabilities: Capabilities,
    runtime: Box<dyn Runtime>,
    records: Box<Block>,
    checks: Mutex<Checks>,
    /// One bit for each record that a check has been given.
    watched: AtomicU64,
    /// Likewise, but only since its thread last found it empty.
    unread: AtomicU64,
    /// Whether each fast kernel that has been tried gave the plain one's results.
    trial_results: Mutex<HashMap<String, bool>>,
}

static OPENED: Mutex<Vec<&Gpu>> = Mutex::new(Vec::new());

impl Gpu {
    /// A device that `runtime` drives.
    pub fn new(adapter: Adapter, capabilities: Capabilities, runtime: Box<dyn Runtime>) -> Result<&'static Self> {
        let records = runtime.allocate(RECORDS * RECORD_BYTES)?;
        runtime.upload(Binding { block: &*records, offset: 0 }, &[0; RECORDS * RECORD_BYTES])?;
        let gpu = &*Box::leak(Box::new(Self {
            adapter,
            capabilities,
            runtime,
            records,
            checks: Mutex::default(),
            watched: AtomicU64::new(0),
            unread: AtomicU64::new(0),
            trial_results: Mutex::default(),
        }));
        OPENED.lock().unwrap_or_else(PoisonError::into_inner).push(gpu);
        Ok(gpu)
    }

    /// Every device that has been opened.
    pub fn opened() -> Vec<&'static Self> {
        OPENED.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// What it is.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// What its kernels may use.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// What drives it.
    pub fn runtime(&self) -> &dyn Runtime {
        &*self.runtime
    }

    /// Fails unless this device can hold such an array.
    pub fn check_array(&self, dtype: Dtype, layout: &Layout) -> Result {
        let parts = gannet_kernels::part_type(dtype);
        if parts == Dtype::F64 && !self.capabilities.f64 {
            return Err(Error::Unsupported(format!("{} has no f64; cast to f32 first", self.adapter.name)));
        }
        let parts_per_element = dtype.size_of() / parts.size_of();
        if layout.numel().max(layout.extent()) > MOST_ELEMENTS / parts_per_element {
            return Err(Error::Unsupported(format!("a tensor on a GPU has at most {MOST_ELEMENTS} elements")));
        }
        Ok(())
    }

    fn block(&self, bytes: usize) -> Result<Box<Block>> {
        self.runtime.allocate(bytes.max(1).checked_next_multiple_of(16).ok_or(Error::OutOfMemory(bytes))?)
    }

    /// New memory of unspecified content.
    pub fn allocate(&'static self, bytes: usize) -> Result<Memory> {
        Ok(Memory { gpu: self, block: self.block(bytes)?, bytes, doubts: 0.into() })
    }

    /// New memory that holds `bytes`.
    pub fn upload(&'static self, bytes: &[u8]) -> Result<Memory> {
        let memory = self.allocate(bytes.len())?;
        if !bytes.is_empty() {
            self.runtime.upload(memory.at(0).binding(self, bytes.len()), bytes)?;
        }
        Ok(memory)
    }

    /// Waits for `source` and copies it out. It fails if a check failed on this thread, or on the way to `source`.
    pub fn download(&self, source: Region, bytes: &mut [u8]) -> Result {
        self.read(Some((source.binding(self, bytes.len()), bytes)), source.memory.doubts.load(Ordering::Relaxed))
    }

    /// Waits for all that was asked. It fails if a check failed on this thread.
    pub fn synchronize(&self) -> Result {
        self.runtime.synchronize()?;
        self.read(None, 0)
    }

    /// [`Self::download`] that leaves a failed check for a later read to report.
    pub(crate) fn download_unchecked(&self, source: Region, bytes: &mut [u8]) -> Result {
        self.runtime.download(&mut [(source.binding(self, bytes.len()), bytes)])
    }

    /// Whether this thread has started checks whose outcome it has not seen.
    pub fn may_have_failed(&self) -> bool {
        self.unread.load(Ordering::Relaxed) & (1 << fault::own_record()) != 0
    }

    /// Waits for such checks, if there are any, and fails if one did.
    pub fn await_checks(&self) -> Result {
        if self.may_have_failed() { self.read(None, 0) } else { Ok(()) }
    }

    fn read(&self, wanted: Option<(Binding, &mut [u8])>, doubts: u64) -> Result {
        let own = 1 << fault::own_record();
        let was_unread = self.unread.fetch_and(!own, Ordering::Relaxed) & own;
        let outcome = self.read_with_records(wanted, doubts | own);
        if outcome.is_err() {
            // The error may be that of another thread's record.
            self.unread.fetch_or(was_unread, Ordering::Relaxed);
        }
        outcome
    }

    fn read_with_records(&self, wanted: Option<(Binding, &mut [u8])>, doubts: u64) -> Result {
        let doubts = doubts & self.watched.load(Ordering::Relaxed);
        let mut records = [[0u32; RECORD_WORDS]; RECORDS];
        let mut reads: Vec<_> =
            wanted.into_iter().filter(|read| !read.1.is_empty()).map(|(at, bytes)| (at, &mut *bytes)).collect();
        reads.extend((doubts != 0).then(|| (self.record(0), bytemuck::cast_slice_mut(&mut records))));
        if !reads.is_empty() {
            self.runtime.download(&mut reads)?;
        }
        for (number, &record) in records.iter().enumerate().filter(|(number, _)| doubts >> number & 1 == 1) {
            if let Some(error) = self.checks().explain(record) {
                return self.runtime.upload(self.record(number), &[0; RECORD_BYTES]).and(Err(error));
            }
        }
        Ok(())
    }

    fn record(&self, number: usize) -> Binding<'_> {
        Binding { block: &*self.records, offset: number * RECORD_BYTES }
    }

    fn checks(&self) -> MutexGuard<'_, Checks> {
        self.checks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn trial_results(&self) -> MutexGuard<'_, HashMap<String, bool>> {
        self.trial_results.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts `script` on a region for each slot that it is given. A written one shares its memory with no other.
    pub fn run(&self, script: &Script, given: &[Region]) -> Result {
        if script.commands().is_empty() {
            return Ok(());
        }
        let (packing, own) = (script.packing(), fault::own_record());
        let blocks = packing.block_bytes.iter().map(|&bytes| self.block(bytes)).collect::<Result<Vec<_>>>()?;
        let mut doubts = given.iter().fold(0, |doubts, region| doubts | region.memory.doubts.load(Ordering::Relaxed));
        if !script.checks.is_empty() {
            self.checks().remember(&script.checks);
            self.watched.fetch_or(1 << own, Ordering::Relaxed);
            self.unread.fetch_or(1 << own, Ordering::Relaxed);
        }
        if script.uses_record {
            doubts |= (1 << own) & self.watched.load(Ordering::Relaxed);
        }
        let mut bindings = vec![Some(self.record(own))];
        let mut regions = vec![None];
        let mut given = given.iter();
        for (slot, block) in script.slots().iter().zip(&packing.block_of).skip(1) {
            let region = (!slot.scratch).then(|| given.next().expect("each given slot has a region"));
            assert!(!slot.aligned || region.is_none_or(|region| region.is_aligned()), "a region is not aligned");
            let scratch = block.map(|block| Binding { block: &*blocks[block], offset: 0 });
            bindings.push(region.map(|region| region.binding(self, slot.bytes)).or(scratch));
            regions.push(region);
        }
        if doubts != 0 {
            for region in
                script.commands().iter().flat_map(|command| command.written()).filter_map(|slot| regions[slot])
            {
                region.memory.doubts.fetch_or(doubts, Ordering::Relaxed);
            }
        }
        self.runtime.run(script, &bindings)
    }
}
