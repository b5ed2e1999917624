//! `gannet train`.

mod destination;
mod progress;
mod run;
mod sums;
mod team;
mod text;
mod unread;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use gannet::io::Checkpoint;
use gannet::nn::Module;
use gannet::{Device, Generator, Tensor};

use crate::alphabet::Alphabet;
use crate::devices::DeviceFlag;
use crate::gpt::CharacterModel;
use crate::interrupt::{self, INTERRUPTED};
use crate::output::{self, complain};
use crate::settings::{Flags, Precision, Settings, note, within};
use destination::Destination;
use progress::Progress;
use run::Run;
use sums::Sums;
use team::Team;
use text::Text;
use unread::Unread;

#[derive(clap::Args)]
pub struct Arguments {
    /// The text to learn, in UTF-8 or UTF-16; its last tenth is held out
    file: Option<PathBuf>,
    /// Where to write the checkpoint [default: the one resumed, or else a free name such as book.safetensors for
    /// book.txt, in this folder]
    #[arg(long, value_name = "PATH")]
    out: Option<PathBuf>,
    /// Go on from a checkpoint, exactly as if the run had never stopped
    #[arg(long, value_name = "PATH")]
    resume: Option<PathBuf>,
    /// Also write the checkpoint every N steps
    #[arg(long, value_name = "N", value_parser = within(1..=1u64 << 40), allow_negative_numbers = true)]
    save_every: Option<u64>,
    /// Run op by op instead of compiling the step
    #[arg(long)]
    eager: bool,
    #[command(flatten)]
    device: DeviceFlag,
    #[command(flatten)]
    flags: Flags,
}

/// Something to learn.
trait Task {
    fn alphabet(&self) -> &Alphabet;

    /// What a checkpoint records to know the task again.
    fn identity(&self) -> String;

    /// A few words on it.
    fn description(&self) -> String;

    /// Fails if it cannot be learned with these settings.
    fn check(&self, settings: &Settings) -> Result<()>;

    /// Rows of tokens to train on, and the tokens that follow as many of their last ones as are scored.
    fn batch(&self, settings: &Settings, generator: &Generator) -> Result<[Tensor; 2]>;

    /// Such batches of all that is held out.
    fn held_out<'a>(&'a self, settings: &Settings) -> Box<dyn Iterator<Item = Result<[Tensor; 2]>> + 'a>;

    /// Prints what the model has learned.
    fn demonstrate(&self, model: &CharacterModel) -> Result<()>;
}

/// Whether a checkpoint was trained on the built-in task.
pub fn is_of_sums(checkpoint: &Checkpoint) -> bool {
    note(&checkpoint.archive().metadata, "task").is_ok_and(|task| task == sums::IDENTITY)
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    // A run must repeat and resume to the bit.
    gannet::set_offload(false);
    let team = Team::join()?;
    if !team.leads() {
        output::silence();
    }
    match prepare_and_train(arguments, &team) {
        // Said before leaving the team: once any rank has exited, the launcher ends the others.
        Err(error) if team.size > 1 => {
            complain(&format!("rank {}: {error:#}", team.rank));
            Ok(ExitCode::FAILURE)
        }
        outcome => outcome,
    }
}

fn prepare_and_train(arguments: Arguments, team: &Team) -> Result<ExitCode> {
    let device = arguments.device.open()?;
    let resumed = arguments.resume.as_ref().map(Checkpoint::open).transpose()?;
    let file = match (&arguments.file, &resumed) {
        (None, Some(checkpoint)) if !is_of_sums(checkpoint) => {
            let notes = &checkpoint.archive().metadata;
            note(notes, "task").context("--resume")?;
            Some(
                notes
                    .get("file")
                    .map(PathBuf::from)
                    .context("name the text that it was trained on: gannet train FILE --resume PATH")?,
            )
        }
        (file, _) => file.clone(),
    };
    let task: Box<dyn Task> = match &file {
        Some(file) => Box::new(Text::read(file).with_context(|| file.display().to_string())?),
        None => Box::new(Sums::new()?),
    };
    let destination = Destination::new(arguments.out.as_deref(), arguments.resume.as_deref(), file.as_deref());
    if team.leads() {
        destination.check(file.as_deref())?;
    }
    let run = match resumed.zip(arguments.resume.as_ref()) {
        Some((checkpoint, path)) => Run::resume(&checkpoint, &arguments.flags, &*task, team, device)
            .with_context(|| format!("cannot resume {}", path.display()))?,
        None => Run::start(arguments.flags.or_defaults(file.is_some())?, &*task, team, device)?,
    };
    team.ensure_same(|| run.describe(&*task))?;
    train(&run, &*task, &arguments, file.and_then(|file| fs::canonicalize(file).ok()).as_deref(), destination)
}

/// Prints what is about to be trained, and where.
fn announce(run: &Run, task: &dyn Task, destination: &Destination) -> Result<()> {
    let Run { model, team, .. } = run;
    say!("learning {}", task.description())?;
    let has_tf32 = matches!(model.device(), Device::Cuda { .. });
    let precision = match model.settings.precision {
        Precision::Tf32 if !has_tf32 => Precision::F32,
        precision => precision,
    };
    let threads = gannet::threads();
    let place = match model.device() {
        Device::Cpu => {
            format!("{}, {threads} thread{}", gannet::instruction_set(), if threads == 1 { "" } else { "s" })
        }
        device => device.to_string(),
    };
    let ranks = if team.size == 1 { String::new() } else { format!(" on each of {} ranks", team.size) };
    say!("{} parameters in {precision}; {place}{ranks}", model.gpt.parameter_count())?;
    if let Some(notice) = destination.notice() {
        say!("{}", output::one_line(&notice))?;
    }
    let done = run.steps_done()?;
    if done > 0 {
        say!("resuming after step {done}")?;
    }
    Ok(())
}

fn train(
    run: &Run,
    task: &dyn Task,
    arguments: &Arguments,
    file: Option<&Path>,
    mut destination: Destination,
) -> Result<ExitCode> {
    // The first signal asks the loop to stop and save; a second one ends the process at once.
    let stop = interrupt::watch()?;
    let Run { model, team, .. } = run;
    let steps = model.settings.steps;
    let mut done = run.steps_done()?;
    announce(run, task, &destination)?;

    let step = run.stepper(arguments.eager)?;
    let mut progress = Progress::new(done, steps, team.size > 1);
    let mut printed = Ok(());
    let mut unread = Unread::new();
    let mut tokens = 0;
    while done < steps && !team.any(printed.is_err() || stop.load(Ordering::Relaxed))? {
        let batch = task.batch(&model.settings, &run.data)?;
        let is_time_to_read = unread.push(step(&batch)?);
        done += 1;
        tokens = batch[0].numel();
        let saves =
            done < steps && team.leads() && arguments.save_every.is_some_and(|every| done.is_multiple_of(every));
        let losses = if is_time_to_read || saves { unread.read(done)? } else { Vec::new() };
        if saves {
            destination.save(false, |path| run.save(path, task, file))?;
        }
        printed = losses.into_iter().try_for_each(|loss| progress.record(loss, tokens));
    }
    let last_losses = unread.read(done)?;
    printed = printed.and_then(|()| last_losses.into_iter().try_for_each(|loss| progress.record(loss, tokens)));
    drop(step);
    // A finished checkpoint does not say where the text was, so its bytes depend on the text alone.
    let save = |path: &Path| run.save(path, task, file.filter(|_| done < steps));
    let out = if team.leads() { destination.save(done == steps, save)? } else { PathBuf::new() };
    team.ensure_same(|| run.fingerprints())?;
    stop.store(true, Ordering::Relaxed);
    if done < steps {
        drop(progress);
        if team.leads() {
            let resume = destination.resume_command(&out);
            complain(&format!("stopped after step {done} of {steps}; go on with: {resume}"));
        }
        return printed.map(|()| INTERRUPTED.into());
    }
    progress.finish()?;
    say!("saved {}", out.display())?;
    if team.leads() {
        task.demonstrate(model)?;
    }
    say!("val_loss {:.4}", run.held_out_loss(task)?)?;
    Ok(ExitCode::SUCCESS)
}
