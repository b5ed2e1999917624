//! Batches of examples.

use std::fmt;
use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gannet_core::ir::is_tracing;
use gannet_core::ir::kernels::settings::with_threads;
use gannet_core::{Device, Generator, Result, Tensor, Var, default_device, ensure, error, with_default_device};

use crate::nn::{Module, Visitor};

const OP: &str = "Loader";
const MOST_PREFETCHED: usize = 1024;

type Fetch = dyn Fn(&[usize], &Generator) -> Result<Vec<Tensor>> + Send + Sync;

/// The settings of a [`Loader`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LoaderOptions {
    batch_size: usize,
    seed: u64,
    shuffle: bool,
    drop_last: bool,
    prefetch: usize,
    rank: usize,
    ranks: usize,
}

impl LoaderOptions {
    /// Batches of `batch_size` examples, shuffled anew in each epoch from the seed 0, with two made ahead.
    pub fn new(batch_size: usize) -> Self {
        Self { batch_size, seed: 0, shuffle: true, drop_last: false, prefetch: 2, rank: 0, ranks: 1 }
    }

    /// Sets the seed of the order, and of the generators that batches get.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets whether the examples are shuffled.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Sets whether an epoch's last batch is left out if it is smaller than the others.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Sets how many batches a thread of the loader makes ahead, up to 1,024. With 0 there is no thread.
    pub fn prefetch(self, prefetch: usize) -> Self {
        Self { prefetch, ..self }
    }

    /// Gives only the part numbered `rank` of each batch, which is cut into `ranks` equal ones. An epoch's last batch
    /// leaves out the examples, fewer than `ranks`, that would make its parts unequal.
    pub fn shard(self, rank: usize, ranks: usize) -> Self {
        Self { rank, ranks, ..self }
    }

    /// The fewest examples that make a batch.
    fn least(&self) -> usize {
        if self.drop_last { self.batch_size } else { self.ranks }
    }
}

/// A seeded, resumable stream of batches that are made ahead on another thread.
///
/// A batch depends only on the seed and the position. As a [`Module`] the loader holds those, so a restored
/// checkpoint goes on with the very next batch.
///
/// ```
/// use gannet::data::{Loader, LoaderOptions};
/// use gannet::{Dtype, Tensor};
///
/// let (images, labels) = (Tensor::zeros(&[100, 28, 28], Dtype::F32)?, Tensor::zeros(&[100], Dtype::I64)?);
/// let loader = Loader::from_tensors(&[&images, &labels], LoaderOptions::new(25).seed(1))?;
/// for batch in loader.epoch() {
///     assert_eq!(batch?[0].shape(), [25, 28, 28]);
/// }
/// assert_eq!(loader.epochs_done()?, 1);
/// # gannet::Result::<()>::Ok(())
/// ```
pub struct Loader {
    /// A [`Position`].
    position: Var,
    reader: Mutex<Reader>,
    per_epoch: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Position {
    seed: i64,
    epoch: i64,
    /// The examples of this epoch that have been used.
    offset: usize,
}

/// Makes the batch at any position.
#[derive(Clone)]
struct Source {
    fetch: Arc<Fetch>,
    len: usize,
    options: LoaderOptions,
    /// The seed and epoch that were last shuffled, and their order.
    order: Option<([i64; 2], Tensor)>,
}

struct Reader {
    source: Source,
    /// The batches from this position on.
    ahead: Option<(Position, Receiver<Result<Vec<Tensor>>>)>,
}

impl Loader {
    /// A loader of the rows of `tensors`, which all have the same first axis.
    pub fn from_tensors(tensors: &[&Tensor], options: LoaderOptions) -> Result<Self> {
        let shapes: Vec<_> = tensors.iter().map(|x| x.shape()).collect();
        let len = shapes.first().and_then(|shape| shape.first());
        let Some(&len) = len.filter(|_| shapes.iter().all(|shape| shape.first() == len)) else {
            return Err(error!(Shape, OP, "the tensors {shapes:?} do not share a first axis"));
        };
        let tensors: Vec<_> = tensors.iter().map(|x| x.detach()).collect();
        Self::from_fn(len, options, move |examples, _| {
            let index = Tensor::from_vec([examples.len()], examples.iter().map(|&example| example as i64).collect())?;
            tensors.iter().map(|x| x.index_select(0, &index.to(x.device())?)).collect()
        })
    }

    /// A loader of `len` examples. `fetch` gets the numbers of a batch's examples, and for any augmentation a
    /// generator that is that batch's own.
    pub fn from_fn(
        len: usize,
        options: LoaderOptions,
        fetch: impl Fn(&[usize], &Generator) -> Result<Vec<Tensor>> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::new(Source { fetch: Arc::new(fetch), len, options, order: None })
    }

    fn new(source: Source) -> Result<Self> {
        let len = source.len;
        let LoaderOptions { batch_size, seed, prefetch, rank, ranks, .. } = source.options;
        ensure!(batch_size > 0, Domain, OP, "the batch size is 0");
        ensure!(prefetch <= MOST_PREFETCHED, Domain, OP, "{prefetch} batches ahead are more than {MOST_PREFETCHED}");
        ensure!(rank < ranks, Domain, OP, "there is no rank {rank} among {ranks}");
        ensure!(batch_size % ranks == 0, Domain, OP, "{ranks} ranks cannot share a batch of {batch_size} equally");
        let per_epoch = len / batch_size + usize::from(len % batch_size >= source.options.least());
        ensure!(per_epoch > 0, Domain, OP, "{len} examples do not make a batch of {batch_size}");
        let position = Var::frozen(Tensor::from_slice(&[3], &[seed.cast_signed(), 0, 0])?.to(Device::Cpu)?);
        Ok(Self { position, reader: Mutex::new(Reader { source, ahead: None }), per_epoch })
    }

    /// The number of batches in an epoch.
    pub fn batches_per_epoch(&self) -> usize {
        self.per_epoch
    }

    /// The number of epochs that have ended.
    pub fn epochs_done(&self) -> Result<u64> {
        Ok(self.read_position()?.epoch.cast_unsigned())
    }

    /// The next batch, going on into the next epoch when one ends. After an error the position is unchanged.
    pub fn next_batch(&self) -> Result<Vec<Tensor>> {
        let mut reader: MutexGuard<Reader> = self.reader.lock().unwrap_or_else(PoisonError::into_inner);
        let position = self.read_position()?;
        let len = reader.source.len;
        ensure!(position.offset < len, Domain, OP, "it was restored to example {} of only {len}", position.offset);
        let batch = reader.take(position)?;
        let Position { seed, epoch, offset } = reader.source.after(position);
        self.position.set(&Tensor::from_slice(&[3], &[seed, epoch, offset as i64])?)?;
        Ok(batch)
    }

    /// The batches that are left of this epoch, up to the first error.
    pub fn epoch(&self) -> impl Iterator<Item = Result<Vec<Tensor>>> + '_ {
        let epoch = self.epochs_done().ok();
        let mut failed = false;
        std::iter::from_fn(move || {
            let batch = (!failed && self.epochs_done().ok() == epoch).then(|| self.next_batch())?;
            failed = batch.is_err();
            Some(batch)
        })
    }

    fn read_position(&self) -> Result<Position> {
        ensure!(!is_tracing(), Graph, OP, "take the batch outside the traced function, and pass it in");
        match self.position.get().to_vec::<i64>()?[..] {
            [seed, epoch, offset] => Ok(Position { seed, epoch, offset: offset as usize }),
            _ => Err(error!(Shape, OP, "its state was replaced; make a new loader")),
        }
    }
}

impl Reader {
    fn take(&mut self, position: Position) -> Result<Vec<Tensor>> {
        let running = self.ahead.take().filter(|(next, _)| *next == position).map(|(_, batches)| batches);
        let Some(batches) = running.or_else(|| self.source.clone().start(position)) else {
            return self.source.batch(position);
        };
        let batch = batches.recv().map_err(|_| error!(Domain, OP, "the function that makes batches panicked"))??;
        self.ahead = Some((self.source.after(position), batches));
        Ok(batch)
    }
}

impl Source {
    /// Starts a thread that makes batches until their receiver is dropped, if one is wanted and can be had.
    fn start(mut self, mut position: Position) -> Option<Receiver<Result<Vec<Tensor>>>> {
        let (sender, receiver) = sync_channel(self.options.prefetch.checked_sub(1)?);
        let work = move || {
            while sender.send(self.batch(position)).is_ok() {
                position = self.after(position);
            }
        };
        // On one thread, so that it never takes the pool from the training step.
        let device = default_device();
        let thread = std::thread::Builder::new().name("gannet-loader".into());
        thread.spawn(move || with_default_device(device, || with_threads(1, work))).ok()?;
        Some(receiver)
    }

    fn after(&self, position: Position) -> Position {
        let offset = position.offset.saturating_add(self.options.batch_size);
        if self.len.saturating_sub(offset) < self.options.least() {
            Position { epoch: position.epoch.wrapping_add(1), offset: 0, ..position }
        } else {
            Position { offset, ..position }
        }
    }

    fn batch(&mut self, Position { seed, epoch, offset }: Position) -> Result<Vec<Tensor>> {
        let LoaderOptions { batch_size, rank, ranks, .. } = self.options;
        let share = batch_size.min(self.len.saturating_sub(offset)) / ranks;
        let offset = offset + rank * share;
        let range = offset..offset + share;
        let mut examples = Vec::new();
        ensure!(
            examples.try_reserve_exact(range.len()).is_ok(),
            OutOfMemory,
            OP,
            "a batch of {} is too large",
            range.len()
        );
        if self.options.shuffle {
            let order = match self.order.take() {
                Some((of, order)) if of == [seed, epoch] => order,
                _ => with_default_device(Device::Cpu, || derived(seed, [epoch, -1])?.permutation(self.len))?,
            };
            examples.extend(order.as_slice::<i64>()?[range].iter().map(|&example| example as usize));
            self.order = Some(([seed, epoch], order));
        } else {
            examples.extend(range);
        }
        (self.fetch)(&examples, &with_default_device(Device::Cpu, || derived(seed, [epoch, offset as i64]))?)
    }
}

/// A generator of its own for each `path`: at each level, the key is the draw of that number under the key before.
fn derived(mut key: i64, path: [i64; 2]) -> Result<Generator> {
    let generator = Generator::new(0);
    for number in path {
        generator.state().set(&Tensor::from_slice(&[2], &[key, number])?)?;
        key = generator.integers(&[], 0, i64::MAX)?.item()?;
    }
    Ok(Generator::new(key.cast_unsigned()))
}

impl Module for Loader {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.buffer("", &self.position);
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("batches_per_epoch", &self.per_epoch).finish_non_exhaustive()
    }
}
