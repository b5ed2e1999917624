//! Fine-tuning a language model on a file.

mod data;
mod options;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use gannet_core::autograd::no_grad;
use gannet_core::ops::fused::Reduce;
use gannet_core::{Device, Dtype, Generator, Result, Tensor, Var, ensure, with_default_device};
use gannet_graph::{Compiled, compile};
use gannet_io::Checkpoint;
use gannet_nn::optim::{AdamW, Schedule};

use sha2::{Digest, Sha256};

use self::data::Example;
pub use self::options::FineTuningOptions;
use crate::decoder::IGNORED;
use crate::errors::blame;
use crate::hex::hex;
use crate::nn::Module;
use crate::precision::with_precision;
use crate::{Decoder, LanguageModel};

const DEFAULT_LENGTH: usize = 512;
const DEFAULT_PASSES: u64 = 3;
const MAX_DEFAULT_STEPS: u64 = 1000;
const DEFAULT_LORA_RATE: f64 = 2e-4;
const DEFAULT_FULL_RATE: f64 = 2e-5;
const MAX_HELD_OUT: usize = 64;
/// The learning rate rises over one step in this many, and then falls linearly to zero.
const STEPS_PER_WARM_UP: u64 = 20;
/// Lengths are rounded up to a multiple of this, so that few plans serve all batches.
const LENGTH_MULTIPLE: usize = 16;

/// A run that teaches a [`LanguageModel`] a file: a text, or JSON Lines of conversations, where only the replies count.
///
/// The optimiser is AdamW without decay, and gradients are clipped to a norm of 1.
pub struct FineTuning {
    model: LanguageModel,
    options: FineTuningOptions,
    training: Vec<Example>,
    held_out: Vec<Example>,
    summary: DataSummary,
    steps: u64,
    state: State,
    /// Each takes what [`tensors`] gives.
    train_step: Compiled<'static>,
    eval_step: Compiled<'static>,
    /// The pass over the data that is under way, with its order.
    order: Option<(u64, Vec<i64>)>,
    /// What a checkpoint notes, and a resumed run must agree in.
    fingerprints: [(&'static str, String); 2],
}

/// All that a checkpoint holds.
#[derive(Module)]
struct State {
    trained: BTreeMap<String, Var>,
    optimizer: Arc<AdamW>,
    dropout: Generator,
}

/// What a [`FineTuning`] has made of its file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct DataSummary {
    /// The examples that it trains on.
    pub examples: usize,
    /// Their tokens.
    pub tokens: usize,
    /// The examples that it holds out.
    pub held_out: usize,
    /// The conversations that were longer than an example may be, and have lost their ends.
    pub cut: usize,
    /// Those of them that are left out, as no reply remained.
    pub skipped: usize,
}

impl fmt::Debug for FineTuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FineTuning")
            .field("options", &self.options)
            .field("data", &self.summary)
            .finish_non_exhaustive()
    }
}

impl FineTuning {
    /// Reads `data` and prepares `model`, which gets new adapters or else becomes `f32`. A bad line is named by its number.
    pub fn new(mut model: LanguageModel, data: impl AsRef<Path>, options: FineTuningOptions) -> Result<Self> {
        let op = "FineTuning::new";
        options.check(op, model.decoder.context())?;
        let length = options.length.unwrap_or(DEFAULT_LENGTH.min(model.decoder.context()));
        let data = data::read(data.as_ref(), &model, length).map_err(|error| blame(op, error))?;
        let fingerprints =
            [("model", fingerprint_of_model(&model.decoder)?), ("data", fingerprint_of_data(&data.examples))];

        let mut training = data.examples;
        let share = (training.len() as f64 * options.held_out).ceil() as usize;
        // At least one example is left to train on.
        let held_out = training.split_off(training.len() - share.min(MAX_HELD_OUT).min(training.len() - 1));
        let summary = DataSummary {
            examples: training.len(),
            tokens: training.iter().map(Example::input_len).sum(),
            held_out: held_out.len(),
            cut: data.cut,
            skipped: data.skipped,
        };
        let steps_per_pass = training.len().div_ceil(options.batch_size) as u64;
        let steps = options.steps.unwrap_or(MAX_DEFAULT_STEPS.min(DEFAULT_PASSES * steps_per_pass));

        let state = prepare(&mut model.decoder, &options, steps)?;
        let decoder = model.decoder.clone();
        let optimizer = state.optimizer.clone();
        let precision = options.precision;
        let train_step =
            compile(move |batch| Ok(vec![optimizer.step(loss(&decoder, batch, Reduce::Mean, precision)?)?]));
        let decoder = model.decoder.clone();
        let eval_step = compile(move |batch| Ok(vec![no_grad(|| loss(&decoder, batch, Reduce::Sum, precision))?]));
        Ok(Self {
            model,
            options,
            training,
            held_out,
            summary,
            steps,
            state,
            train_step,
            eval_step,
            order: None,
            fingerprints,
        })
    }

    /// The model as it has been trained so far, to generate with or to [`save`](LanguageModel::save).
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// The model, when the run is over.
    pub fn into_model(self) -> LanguageModel {
        self.model
    }

    /// What it has made of its file.
    pub fn data(&self) -> DataSummary {
        self.summary
    }

    /// The steps of the whole run.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// The steps that it has taken.
    pub fn steps_done(&self) -> Result<u64> {
        Ok(self.state.optimizer.steps()?.item::<i64>()? as u64)
    }

    /// Takes a step, and returns the mean loss of its targets and the number of its tokens. If the gradient is not finite,
    /// that is an error and no weight changes.
    pub fn step(&mut self) -> Result<(f32, usize)> {
        let op = "FineTuning::step";
        let done = self.steps_done()?;
        ensure!(done < self.steps, Domain, op, "the run has taken its {} steps", self.steps);
        let batch_size = self.options.batch_size;
        let steps_per_pass = self.training.len().div_ceil(batch_size) as u64;
        let pass = done / steps_per_pass;
        let order = match self.order.take() {
            Some((known, order)) if known == pass => order,
            _ => self.order_of(pass)?,
        };
        let chosen = order.iter().skip((done % steps_per_pass) as usize * batch_size).take(batch_size);
        let examples: Vec<_> = chosen.map(|&index| &self.training[index as usize]).collect();
        self.order = Some((pass, order));

        self.model.train();
        let loss = self.run(&self.train_step, &examples);
        self.model.eval();
        let loss = loss?;
        let was_skipped = self.steps_done()? == done;
        ensure!(!was_skipped, Domain, op, "the gradient is not finite, at a loss of {loss}; lower the learning rate");
        Ok((loss, examples.iter().map(|example| example.input_len()).sum()))
    }

    /// The mean loss of the targets that are held out, if any are.
    pub fn held_out_loss(&self) -> Result<Option<f64>> {
        let mut total = 0.0;
        for examples in self.held_out.chunks(self.options.batch_size) {
            total += f64::from(self.run(&self.eval_step, &examples.iter().collect::<Vec<_>>())?);
        }
        let targets: usize =
            self.held_out.iter().flat_map(|example| &example.targets).map(ExactSizeIterator::len).sum();
        Ok((targets > 0).then(|| total / targets as f64))
    }

    /// Writes what is trained and the optimiser's state to the file at `path`.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        let mut notes = self.options.to_notes();
        notes.extend(self.fingerprints.clone());
        let notes: Vec<_> = notes.iter().map(|(&name, note)| (name, note.as_str())).collect();
        Checkpoint::save(path, &self.state, &notes)
    }

    /// Goes on bit for bit from the checkpoint at `path`. Its model, data and options must be this run's, but for `steps`.
    pub fn resume(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let op = "FineTuning::resume";
        let path = path.as_ref();
        let checkpoint = Checkpoint::open(path)?;
        let saved = |name: &str| checkpoint.archive().metadata.get(name).ok_or_else(|| options::not_a_run(op, path));
        let file = path.display();
        for (name, own) in self.options.to_notes().into_iter().filter(|(name, _)| *name != "steps") {
            let was = saved(name)?;
            ensure!(*was == own, Domain, op, "{file}: its {name} is {was}, which cannot change to {own}");
        }
        for (name, own) in &self.fingerprints {
            ensure!(saved(name)? == own, Domain, op, "{file}: its run did not have this {name}");
        }
        checkpoint.restore(&self.state)
    }

    /// The order of the examples in a `pass`. It follows from the seed alone, so a checkpoint needs nothing of it.
    fn order_of(&self, pass: u64) -> Result<Vec<i64>> {
        if !self.options.shuffle {
            return Ok((0..self.training.len() as i64).collect());
        }
        let seed = self.options.seed.rotate_left(32).wrapping_add(pass + 1);
        with_default_device(Device::Cpu, || Generator::new(seed).permutation(self.training.len())?.to_vec_i64())
    }

    fn run(&self, function: &Compiled, examples: &[&Example]) -> Result<f32> {
        with_default_device(self.model.decoder.device(), || {
            function.call(&tensors(examples, self.model.decoder.context())?.each_ref())?[0].item_f32()
        })
    }
}

/// Makes trainable what the `options` ask for.
fn prepare(decoder: &mut Decoder, options: &FineTuningOptions, steps: u64) -> Result<State> {
    let cause = "the model has adapters already; resume their run, or merge them first";
    ensure!(!decoder.has_adapters(), Domain, "FineTuning::new", "{cause}");
    let dropout = decoder.generator().clone();
    dropout.state().set(&Generator::new(options.seed).state().get())?;
    let default_rate = if options.rank == 0 {
        decoder.dequantize()?;
        decoder.to_dtype(Dtype::F32)?;
        decoder.unfreeze();
        DEFAULT_FULL_RATE
    } else {
        decoder.add_adapters(options.rank, options.alpha.unwrap_or(2.0 * options.rank as f64))?;
        DEFAULT_LORA_RATE
    };
    let trained: BTreeMap<_, _> =
        decoder.named_parameters().into_iter().filter(|(_, var)| var.is_trainable()).collect();
    let schedule =
        Schedule::linear(options.learning_rate.unwrap_or(default_rate), 0.0, steps).warm_up(steps / STEPS_PER_WARM_UP);
    let optimizer = AdamW::options(schedule).decay(0.0).clip(1.0).build(&trained)?;
    Ok(State { trained, optimizer: optimizer.into(), dropout })
}

/// The inputs, `[batch, length]`; the places among all of those that have a target; and these targets.
fn tensors(examples: &[&Example], context: usize) -> Result<[Tensor; 3]> {
    let longest = examples.iter().map(|example| example.input_len()).max().unwrap_or(0);
    let length = longest.next_multiple_of(LENGTH_MULTIPLE).min(context);
    let mut inputs = Vec::new();
    let mut places = Vec::new();
    let mut targets = Vec::new();
    for Example { tokens, targets: ranges } in examples {
        for index in ranges.iter().cloned().flatten() {
            places.push((inputs.len() + index - 1) as i64);
            targets.push(i64::from(tokens[index]));
        }
        // No token attends to the padding, which comes after it.
        inputs.extend(
            tokens[..tokens.len() - 1].iter().map(|&token| i64::from(token)).chain(std::iter::repeat(0)).take(length),
        );
    }
    let count = places.len().next_multiple_of(LENGTH_MULTIPLE);
    places.resize(count, 0);
    targets.resize(count, IGNORED);
    Ok([
        Tensor::from_vec([examples.len(), length], inputs)?,
        Tensor::from_vec([count], places)?,
        Tensor::from_vec([count], targets)?,
    ])
}

/// Only the places that have a target get logits.
fn loss(decoder: &Decoder, batch: &[&Tensor], reduce: Reduce, precision: Option<Dtype>) -> Result<Tensor> {
    let loss = || {
        let hidden = decoder.hidden(batch[0])?.reshape(&[batch[0].numel() as isize, -1])?;
        decoder.loss(&hidden.index_select(0, batch[1])?, batch[2], reduce)
    };
    with_precision(precision, loss)
}

fn fingerprint_of_data(examples: &[Example]) -> String {
    let mut hasher = Sha256::new();
    for Example { tokens, targets } in examples {
        let bounds = targets.iter().flat_map(|range| [range.start as u32, range.end as u32]);
        hasher.update(tokens.iter().copied().chain(bounds).flat_map(u32::to_le_bytes).collect::<Vec<_>>());
    }
    hex(&hasher.finalize())
}

/// A hash of a few elements of each parameter, which any training changes.
fn fingerprint_of_model(decoder: &Decoder) -> Result<String> {
    const ELEMENTS: usize = 64;
    let mut hasher = Sha256::new();
    for var in decoder.parameters() {
        let parameter = var.get().detach();
        let row = if parameter.rank() == 2 { parameter.select(0, -1)? } else { parameter };
        let start = row.narrow(0, 0, row.numel().min(ELEMENTS))?.cast(Dtype::F32)?.to_vec::<f32>()?;
        hasher.update(start.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>());
    }
    Ok(hex(&hasher.finalize()))
}
