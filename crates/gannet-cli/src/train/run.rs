//! All the state of a training run.

use std::hash::{DefaultHasher, Hasher};
use std::path::Path;

use anyhow::{Result, ensure};
use gannet::io::Checkpoint;
use gannet::nn::{Module, Visitor, mixed_precision};
use gannet::optim::{Group, Schedule, global_norm};
use gannet::{AdamW, Device, DeviceKind, Generator, Reduce, Tensor};

use super::unread::Outcome;
use super::{Task, Team};
use crate::gpt::{CharacterModel, Gpt};
use crate::settings::{Flags, Settings, note};

const GIBIBYTE: f64 = (1 << 30) as f64;

/// The memory of a machine or a card that does not tell its own.
const ASSUMED_GIBIBYTES: f64 = 4096.0;

/// Starts one step on a batch.
type Stepper<'a> = Box<dyn Fn(&[Tensor; 2]) -> Result<Outcome> + 'a>;

pub struct Run {
    pub model: CharacterModel,
    optimizer: AdamW,
    /// It draws the batches, so its state is the position in the data.
    pub data: Generator,
    pub team: Team,
    device: Device,
}

impl Module for Run {
    fn visit(&self, visitor: &mut Visitor) {
        visitor.field("model", &self.model.gpt);
        visitor.field("optimizer", &self.optimizer);
        visitor.field("data", &self.data);
    }
}

impl Run {
    pub fn start(settings: Settings, task: &dyn Task, team: &Team, device: Device) -> Result<Self> {
        let alphabet = task.alphabet().clone();
        let generator = Generator::new(settings.seed);
        check(&settings, task, team, device)?;
        Self::around(
            CharacterModel { gpt: Gpt::new(&settings, alphabet.len(), &generator)?, alphabet, settings },
            generator,
            team,
        )?
        .moved_to(device)
    }

    pub fn resume(
        checkpoint: &Checkpoint,
        flags: &Flags,
        task: &dyn Task,
        team: &Team,
        device: Device,
    ) -> Result<Self> {
        let saved = CharacterModel::load(checkpoint)?;
        let same =
            note(&checkpoint.archive().metadata, "task")? == task.identity() && saved.alphabet == *task.alphabet();
        ensure!(same, "it was trained on another text");
        let model = CharacterModel { settings: flags.or_saved(saved.settings)?, ..saved };
        check(&model.settings, task, team, device)?;
        let run = Self::around(model, Generator::new(0), team)?;
        checkpoint.restore(&run)?;
        let done = run.steps_done()?;
        let steps = run.model.settings.steps;
        ensure!(done <= steps, "it has had {done} steps, more than --steps {steps}");
        run.moved_to(device)
    }

    /// Moves the model and its optimiser. Weights and batches are drawn on the CPU, so they are the same anywhere.
    fn moved_to(self, device: Device) -> Result<Self> {
        self.model.gpt.to_device(device)?;
        self.optimizer.to_device(device)?;
        Ok(Self { device, ..self })
    }

    fn around(model: CharacterModel, data: Generator, team: &Team) -> Result<Self> {
        let Settings { steps, rate, warm_up, beta1, beta2, decay, clip, .. } = model.settings;
        let schedule = Schedule::cosine(rate, rate / 10.0, steps).warm_up(warm_up);
        let options = AdamW::options(schedule).betas(beta1, beta2).decay(decay).group(Group::vectors().decay(0.0));
        let optimizer = if clip > 0.0 { options.clip(clip) } else { options }.build(&model.gpt)?;
        Ok(Self { model, optimizer, data, team: team.clone(), device: Device::Cpu })
    }

    /// A line on each thing that ranks must have in common to train together.
    pub fn describe(&self, task: &dyn Task) -> Result<String> {
        let flag = |(name, value): (String, String)| format!("--{} {value}\n", name.replace('_', "-"));
        let flags: String = self.model.settings.notes().into_iter().map(flag).collect();
        Ok(format!("{}\n{flags}{} steps done", task.identity(), self.steps_done()?))
    }

    /// A line on each parameter, with a hash of its bits.
    pub fn fingerprints(&self) -> Result<String> {
        let line = |(name, var): (String, gannet::Var)| {
            let mut hasher = DefaultHasher::new();
            var.get().to_vec::<f32>()?.iter().for_each(|value| hasher.write_u32(value.to_bits()));
            Ok(format!("{name} with the hash {:016x}\n", hasher.finish()))
        };
        self.model.gpt.named_parameters().into_iter().map(line).collect()
    }

    pub fn steps_done(&self) -> Result<u64> {
        Ok(self.optimizer.steps()?.item::<i64>()?.cast_unsigned())
    }

    /// The mean loss on the last tokens of each row, for which there are `targets`.
    fn loss(&self, tokens: &Tensor, targets: &Tensor) -> gannet::Result<Tensor> {
        let logits = self.model.gpt.forward(tokens)?;
        let length = tokens.shape()[1];
        let scored = targets.shape()[1];
        let logits = if scored < length { logits.narrow(1, length - scored, scored)? } else { logits };
        logits.reshape(&[targets.numel() as isize, -1])?.cross_entropy(&targets.flatten()?, Reduce::Mean)
    }

    /// This rank's rows of tokens and of targets.
    fn share_of(&self, batch: &[&Tensor]) -> gannet::Result<[Tensor; 2]> {
        let rows = self.team.share(batch[0].shape()[0]);
        let share = |x: &Tensor| x.narrow(0, rows.start, rows.len())?.to(self.device);
        Ok([share(batch[0])?, share(batch[1])?])
    }

    /// Every rank is given the whole batch, and works on its share.
    pub fn stepper(&self, eager: bool) -> Result<Stepper<'_>> {
        let Settings { batch, precision, .. } = self.model.settings;
        let mixed = precision.select();
        let update = self.team.update_by(self.optimizer.clone().into())?;
        // The ranks' losses are averaged, so a larger share must count for more.
        let weight = (self.team.share(batch).len() * self.team.size) as f64 / batch as f64;
        let step = move |batch: &[&Tensor]| {
            let [tokens, targets] = self.share_of(batch)?;
            let loss = || self.loss(&tokens, &targets);
            let loss = match mixed {
                Some(dtype) => mixed_precision(dtype, loss)?,
                None => loss()?,
            };
            let loss = update(if weight == 1.0 { loss } else { loss.mul_scalar(weight)? })?;
            Ok(vec![loss, self.optimizer.skipped_steps()?])
        };
        let outcome = |results: Vec<Tensor>| Outcome { loss: results[0].clone(), skipped: results[1].clone() };
        if eager {
            return Ok(Box::new(move |batch| Ok(outcome(step(&batch.each_ref())?))));
        }
        let compiled = gannet::compile(step);
        Ok(Box::new(move |batch| Ok(outcome(compiled.call(&batch.each_ref())?))))
    }

    /// The mean loss on every held-out token.
    pub fn held_out_loss(&self, task: &dyn Task) -> Result<f64> {
        let mut total = 0.0;
        let mut count = 0.0;
        for batch in task.held_out(&self.model.settings) {
            let [tokens, targets] = self.share_of(&batch?.each_ref())?;
            if targets.numel() == 0 {
                continue;
            }
            total += gannet::no_grad(|| self.loss(&tokens, &targets))?.item::<f64>()? * targets.numel() as f64;
            count += targets.numel() as f64;
        }
        Ok(self.team.sum(total)? / self.team.sum(count)?)
    }

    pub fn save(&self, path: &Path, task: &dyn Task, file: Option<&Path>) -> Result<()> {
        let weights: Vec<_> = self.model.gpt.parameters().iter().map(gannet::Var::get).collect();
        let size: f32 = global_norm(&weights.iter().collect::<Vec<_>>())?.item()?;
        ensure!(size.is_finite(), "the weights are no longer finite, so they were not saved; try a lower --rate");
        let mut notes = self.model.settings.notes();
        notes.extend([("alphabet".into(), self.model.alphabet.spelled()), ("task".into(), task.identity())]);
        notes.extend(file.and_then(Path::to_str).map(|file| ("file".into(), file.into())));
        Ok(Checkpoint::save(path, self, &notes.iter().map(|(name, note)| (&**name, &**note)).collect::<Vec<_>>())?)
    }
}

/// Refuses a run that cannot work, before the system would kill it for its memory.
fn check(settings: &Settings, task: &dyn Task, team: &Team, device: Device) -> Result<()> {
    task.check(settings)?;
    let batch = settings.batch;
    let ranks = team.size;
    ensure!(batch >= ranks, "--batch {batch} is shared by all ranks, and is too small for {ranks}; raise it");
    let vocabulary = task.alphabet().len();
    let tokens = team.share(batch).len() as f64 * settings.context as f64;
    // Weights, gradients and two moments; and the activations that a backward pass reads.
    let weights = Gpt::size(settings, vocabulary);
    let numbers = 4.0 * weights + tokens * (16 * settings.layers * settings.width + 2 * vocabulary) as f64;
    let fits = |numbers: f64, gibibytes: Option<f64>, memory: &str| {
        let needed = 4.0 * numbers / GIBIBYTE;
        let present = gibibytes.unwrap_or(ASSUMED_GIBIBYTES);
        ensure!(
            needed <= present,
            "this run needs about {needed:.0} GiB of {memory}, and there are {present:.0}; lower --width, --layers, --batch or --context"
        );
        Ok(())
    };
    let listed = if device == Device::Cpu { Vec::new() } else { gannet::devices() };
    match listed.iter().find(|info| info.device == device && info.kind == DeviceKind::Discrete) {
        Some(card) => {
            fits(numbers, card.memory.map(|bytes| bytes as f64 / GIBIBYTE), &format!("memory on {device}"))?;
            // The weights and their moments are made in main memory.
            fits(3.0 * weights, installed_gibibytes(), "memory")
        }
        None => fits(numbers, installed_gibibytes(), "memory"),
    }
}

/// Where the system tells it.
fn installed_gibibytes() -> Option<f64> {
    let table = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: f64 = table.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    Some(kibibytes / f64::from(1 << 20))
}
