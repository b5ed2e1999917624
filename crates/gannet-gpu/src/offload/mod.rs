//! Large `f32` products of arrays in main memory, shared between the CPU and GPUs by their measured speeds.
//!
//! The output is cut along its first axis, whose entries are called rows here even if they are a batch's matrices.

mod share;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use gannet_kernels::gemm::{self, Block, Options};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dtype, Layout, copy, pool};
use share::Cost;

use crate::{Array, Error, Gpu, Memory, Result, Script, ops};

/// The fewest multiplications of a product that is offloaded: some tens of milliseconds on a laptop.
const LEAST_WORK: usize = 1 << 31;
/// The side of the square product that measures a worker.
const MEASURED_SIDE: usize = 1024;

/// `out = a @ b + bias`, as [`gemm::matmul`] takes it.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// The left factor.
    pub a: ArrayRef<'a>,
    /// The right factor.
    pub b: ArrayRef<'a>,
    /// The bias and the epilogue.
    pub options: Options<'a>,
}

impl Job<'_> {
    /// Whether it is of a kind and size that may be offloaded. This touches no GPU.
    pub fn is_eligible(&self, out: &ArrayMut) -> bool {
        self.work(out) >= LEAST_WORK
            && [self.a.dtype(), self.b.dtype(), out.dtype()] == [Dtype::F32; 3]
            && out.layout().is_contiguous()
            && !self.options.accumulate
    }

    fn work(&self, out: &ArrayMut) -> usize {
        out.layout().numel().saturating_mul(self.a.shape()[self.a.shape().len() - 1])
    }

    /// The parts of the factors that these rows need.
    fn layouts(&self, rows: &Range<usize>) -> [Layout; 2] {
        let b = self.b.layout();
        let cut = |layout: &Layout| layout.slice(0, rows.start, rows.len(), 1);
        [cut(self.a.layout()), if b.rank() > 2 { cut(b) } else { *b }]
    }

    fn on_cpu(&self, rows: &Range<usize>, out: &mut ArrayMut, options: Options) -> kernels::Result {
        let [a, b] = self.layouts(rows);
        let part = out.layout().slice(0, rows.start, rows.len(), 1);
        gemm::matmul(self.a.with_layout(&a), self.b.with_layout(&b), out.with_layout(&part), options)
    }

    /// These rows of an output of the layout `out`.
    fn on_gpu(&self, gpu: &'static Gpu, rows: &Range<usize>, out: &Layout) -> Result<Vec<f32>> {
        let [a, b] = self.layouts(rows);
        let mut script = Script::new(gpu);
        let mut memories = Vec::new();
        let mut send = |array: ArrayRef| upload(&mut script, &mut memories, array);
        let (a, b) = (send(self.a.with_layout(&a))?, send(self.b.with_layout(&b))?);
        let bias = self.options.bias.map(send).transpose()?;
        let out = script.given_whole(Dtype::F32, out.slice(0, 0, rows.len(), 1).packed())?;
        ops::gemm::matmul(&mut script, a, b, bias, out)?;
        let mut values = zeros(out.numel())?;
        memories.push(gpu.allocate(size_of_val(&values[..]))?);
        let regions: Vec<_> = memories.iter().map(|memory| memory.at(0)).collect();
        gpu.run(&script, &regions)?;
        gpu.download(regions[regions.len() - 1], bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    /// Gives the epilogue the rows that the CPU's kernel did not.
    fn finish(&self, rows: Range<usize>, out: &Layout) {
        let Some(epilogue) = self.options.epilogue else { return };
        let (height, width) = (out.shape()[out.rank() - 2], out.shape()[out.rank() - 1]);
        let lines = out.numel() / width / out.shape()[0];
        pool::for_ranges(rows.len() * lines, width, |part| {
            let (mut line, end) = (rows.start * lines + part.start, rows.start * lines + part.end);
            while line < end {
                let first = line % height;
                let len = (end - line).min(height - line % height);
                epilogue(Block { batch: line / height, rows: first..first + len, columns: 0..width });
                line += len;
            }
        });
    }

    /// Gives each GPU its number of rows and the CPU the rest. Rows on which a GPU fails are done by the CPU.
    fn run_shared(&self, out: &mut ArrayMut, shares: &[(&'static Gpu, usize)]) -> kernels::Result<Outcome> {
        let layout = out.layout();
        let own = 0..layout.shape()[0] - shares.iter().map(|share| share.1).sum::<usize>();
        std::thread::scope(|scope| {
            let (mut end, mut started) = (own.end, Vec::new());
            for &(gpu, count) in shares.iter().filter(|share| share.1 > 0) {
                let (rows, sent) = (end..end + count, end..end + count);
                end += count;
                let thread = std::thread::Builder::new().spawn_scoped(scope, move || self.on_gpu(gpu, &sent, layout));
                started.push((gpu, rows, thread));
            }
            let start = Instant::now();
            self.on_cpu(&own, out, self.options)?;
            let mut outcome =
                Outcome { cpu_rows: own.end, cpu_seconds: start.elapsed().as_secs_f64(), failures: vec![] };
            for (gpu, rows, thread) in started {
                let result = thread.ok().and_then(|thread| thread.join().ok());
                match result.unwrap_or_else(|| Err(Error::Device("its thread failed".into()))) {
                    Ok(values) => {
                        let part = layout.slice(0, rows.start, rows.len(), 1);
                        copy::copy(ArrayRef::new(&values, Dtype::F32, &part.packed()), out.with_layout(&part))?;
                    }
                    Err(error) => {
                        outcome.failures.push((gpu, error));
                        self.on_cpu(&rows, out, Options { epilogue: None, ..self.options })?;
                    }
                }
                self.finish(rows, layout);
            }
            Ok(outcome)
        })
    }
}

struct Outcome {
    cpu_rows: usize,
    cpu_seconds: f64,
    failures: Vec<(&'static Gpu, Error)>,
}

fn zeros(len: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    values.try_reserve_exact(len).map_err(|_| Error::OutOfMemory(len.saturating_mul(4)))?;
    values.resize(len, 0.0);
    Ok(values)
}

/// `layout` with each repeated element once.
fn distinct(layout: &Layout) -> Layout {
    let repeated = (0..layout.rank()).filter(|&axis| layout.strides()[axis] == 0);
    repeated.fold(*layout, |layout, axis| layout.slice(axis, 0, 1, 1))
}

/// Sends `array` to the device, in its own memory order, as the script's next given slot.
fn upload(script: &mut Script, memories: &mut Vec<Memory>, array: ArrayRef) -> Result<Array> {
    let source = distinct(array.layout());
    let in_order = source.permute(&source.memory_order());
    let packed = source.packed_in_order();
    let given = script.given_whole(Dtype::F32, packed)?;
    memories.push(if in_order.is_contiguous() {
        script.gpu().upload(array.with_layout(&in_order).as_bytes())?
    } else {
        let mut values = zeros(source.numel())?;
        copy::copy(array.with_layout(&source), ArrayMut::new(&mut values, Dtype::F32, &packed))
            .map_err(|_| Error::OutOfMemory(size_of_val(&values[..])))?;
        script.gpu().upload(bytemuck::cast_slice(&values))?
    });
    Ok(given.with_layout(packed.broadcast_to(array.shape()).expect("it came from that shape")))
}

/// The seconds that a GPU takes.
#[derive(Debug, Clone, Copy)]
struct Pace {
    /// To answer at all.
    round_trip: f64,
    /// To move a number either way.
    per_element: f64,
    per_multiplication: f64,
}

/// The least time of a few calls, after one that compiles and tunes.
fn seconds(mut work: impl FnMut() -> Result) -> Result<f64> {
    work()?;
    (0..2).try_fold(f64::INFINITY, |least, _| {
        let start = Instant::now();
        work().map(|()| start.elapsed().as_secs_f64().clamp(1e-9, least))
    })
}

fn square(side: usize) -> Layout {
    Layout::contiguous(&[side, side]).expect("it is small")
}

impl Pace {
    fn measure(gpu: &'static Gpu, side: usize) -> Result<Self> {
        let mut bytes = vec![0; 4 * side * side];
        let factor = gpu.upload(&bytes)?;
        let out = gpu.upload(&bytes)?;
        let mut script = Script::new(gpu);
        let a = script.given_whole(Dtype::F32, square(side))?;
        let product = script.given_whole(Dtype::F32, square(side))?;
        ops::gemm::matmul(&mut script, a, a, None, product)?;
        let wait = || gpu.download(out.at(0), &mut [0; 4]);
        let round_trip = seconds(wait)?;
        let multiplying = seconds(|| gpu.run(&script, &[factor.at(0), out.at(0)]).and_then(|()| wait()))?;
        let moving = seconds(|| gpu.download(gpu.upload(&bytes)?.at(0), &mut bytes))?;
        let net = |time: f64| (time - round_trip).max(time / 4.0);
        let elements = 2.0 * (side * side) as f64;
        let multiplications = side.pow(3) as f64;
        Ok(Self {
            round_trip,
            per_element: net(moving) / elements,
            per_multiplication: net(multiplying) / multiplications,
        })
    }

    /// What `job` costs: a factor that all rows need is sent once, and the rest goes with the rows.
    fn cost(self, job: &Job, out: &ArrayMut) -> Cost {
        let mut once = 0;
        let mut in_rows = out.layout().numel();
        for (factor, is_cut) in [(job.a, true), (job.b, job.b.shape().len() > 2)] {
            let sent = distinct(factor.layout());
            *(if is_cut && sent.shape()[0] > 1 { &mut in_rows } else { &mut once }) += sent.numel();
        }
        let all_rows = in_rows as f64 * self.per_element + job.work(out) as f64 * self.per_multiplication;
        Cost { fixed: self.round_trip + once as f64 * self.per_element, per_row: all_rows / out.shape()[0] as f64 }
    }
}

/// What has been measured of the workers.
struct Paces {
    /// The CPU's seconds for a multiplication, and the number of threads that this holds for.
    cpu: Option<(f64, usize)>,
    /// `None` for a GPU that has failed.
    gpus: Vec<(&'static Gpu, Option<Pace>)>,
}

impl Paces {
    fn of_cpu(&mut self, side: usize) -> Result<f64> {
        let threads = kernels::settings::threads();
        if let Some((pace, _)) = self.cpu.filter(|cpu| cpu.1 == threads) {
            return Ok(pace);
        }
        let layout = square(side);
        let factor = vec![1f32; side * side];
        let mut out = zeros(side * side)?;
        let a = ArrayRef::new(&factor, Dtype::F32, &layout);
        let time = seconds(|| {
            gemm::matmul(a, a, ArrayMut::new(&mut out, Dtype::F32, &layout), Options::default())
                .map_err(|_| Error::OutOfMemory(size_of_val(&factor[..])))
        })?;
        Ok(self.cpu.insert((time / side.pow(3) as f64, threads)).0)
    }

    fn of_gpu(&mut self, gpu: &'static Gpu, side: usize) -> &mut Option<Pace> {
        let at = self.gpus.iter().position(|known| std::ptr::eq(known.0, gpu)).unwrap_or_else(|| {
            self.gpus.push((gpu, Pace::measure(gpu, side).ok()));
            self.gpus.len() - 1
        });
        &mut self.gpus[at].1
    }
}

/// Shares products out, measuring each worker the first time that it is offered.
pub struct Offload {
    paces: Mutex<Paces>,
    measured_side: usize,
}

impl Default for Offload {
    fn default() -> Self {
        Self { paces: Mutex::new(Paces { cpu: None, gpus: Vec::new() }), measured_side: MEASURED_SIDE }
    }
}

impl Offload {
    /// Runs an [eligible](Job::is_eligible) `job` on the CPU and on those of `gpus` that would speed it up.
    pub fn run(&self, gpus: &[&'static Gpu], job: Job, out: &mut ArrayMut) -> kernels::Result {
        let lock = || self.paces.lock().unwrap_or_else(PoisonError::into_inner);
        let side = self.measured_side;
        let rows = out.shape()[0];
        let mut paces = lock();
        let work_per_row = job.work(out) as f64 / rows as f64;
        let costed = |&gpu: &&'static Gpu| paces.of_gpu(gpu, side).map(|pace| (gpu, pace.cost(&job, out)));
        let (gpus, costs): (Vec<_>, Vec<_>) = gpus.iter().filter_map(costed).unzip();
        let shares = paces.of_cpu(side).map_or(Vec::new(), |pace| share::shares(rows, pace * work_per_row, &costs));
        drop(paces);

        let outcome = job.run_shared(out, &gpus.into_iter().zip(shares).collect::<Vec<_>>())?;
        let mut paces = lock();
        let work = outcome.cpu_rows as f64 * work_per_row;
        // The CPU's speed drifts with its load and its heat. A small share is no measure of it.
        if let Some((pace, _)) = paces.cpu.as_mut().filter(|_| work >= side.pow(3) as f64) {
            *pace = pace.midpoint(outcome.cpu_seconds / work);
        }
        // A GPU that was only short of memory may take the next product.
        for (gpu, _) in outcome.failures.iter().filter(|failure| matches!(failure.1, Error::Device(_))) {
            *paces.of_gpu(gpu, side) = None;
        }
        Ok(())
    }
}
