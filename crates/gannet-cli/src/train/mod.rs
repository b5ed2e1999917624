//! `gannet train`.

mod progress;
mod run;
mod sums;
mod team;
mod text;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};
use gannet::io::Checkpoint;
use gannet::nn::Module;
use gannet::{Device, Generator, Tensor};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::alphabet::Alphabet;
use crate::devices::DeviceFlag;
use crate::gpt::CharacterModel;
use crate::output::{self, complain};
use crate::settings::{Flags, Settings, note, within};
use progress::Progress;
use run::Run;
use sums::Sums;
use team::Team;
use text::Text;

/// The exit status of a run that Ctrl-C stopped.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
pub struct Arguments {
    /// The text to learn, in UTF-8 or UTF-16; its last tenth is held out
    file: Option<PathBuf>,
    /// Where to write the checkpoint [default: the one resumed, or FILE's name with .safetensors, in this folder]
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
    let out = arguments.out.clone().or(arguments.resume.clone()).unwrap_or_else(|| {
        let mut name = file.as_deref().and_then(Path::file_stem).unwrap_or(OsStr::new("sums")).to_owned();
        name.push(".safetensors");
        name.into()
    });
    if team.leads() {
        check_destination(&out, file.as_deref()).with_context(|| format!("cannot write {}", out.display()))?;
    }
    let mut run = match resumed.zip(arguments.resume.as_ref()) {
        Some((checkpoint, path)) => Run::resume(&checkpoint, &arguments.flags, &*task, team)
            .with_context(|| format!("cannot resume {}", path.display()))?,
        None => Run::start(arguments.flags.or_defaults(file.is_some())?, &*task, team)?,
    };
    run.move_to(device)?;
    team.ensure_same(|| run.describe(&*task))?;
    train(&run, &*task, &arguments, file.and_then(|file| fs::canonicalize(file).ok()).as_deref(), &out)
}

/// Finds out before the training, not after, that its result could not be saved.
fn check_destination(out: &Path, text: Option<&Path>) -> Result<()> {
    ensure!(!out.is_dir() && !out.to_string_lossy().ends_with(std::path::is_separator), "it is a folder; name a file");
    let real = fs::canonicalize(out).ok();
    ensure!(real.is_none() || real != text.and_then(|text| fs::canonicalize(text).ok()), "it is the training text");
    match fs::metadata(out) {
        Ok(device) if !device.is_file() => return Ok(()),
        Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => return Err(cause.into()),
        _ => ensure!(out.file_name().is_some(), "it names no file"),
    }
    let probe = real.as_deref().unwrap_or(out).with_file_name(format!(".gannet-{}.probe", std::process::id()));
    fs::File::create(&probe)?;
    Ok(fs::remove_file(probe)?)
}

fn train(run: &Run, task: &dyn Task, arguments: &Arguments, file: Option<&Path>, out: &Path) -> Result<ExitCode> {
    // The first signal asks the loop to stop and save; a second one ends the process at once.
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, INTERRUPTED.into(), stop.clone())?;
        signal_hook::flag::register(signal, stop.clone())?;
    }
    let (model, team, mut done) = (&run.model, &run.team, run.steps_done()?);
    let Settings { steps, precision, .. } = model.settings;
    let (threads, instructions, parameters) =
        (gannet::threads(), gannet::instruction_set(), model.gpt.parameter_count());
    say!("learning {}", task.description())?;
    let place = match model.device() {
        Device::Cpu => format!("{instructions}, {threads} thread{}", if threads == 1 { "" } else { "s" }),
        device => device.to_string(),
    };
    say!(
        "{parameters} parameters in {precision}; {place}{}",
        if team.size == 1 { String::new() } else { format!(" on each of {} ranks", team.size) }
    )?;
    if done > 0 {
        say!("resuming after step {done}")?;
    }

    let step = run.stepper(arguments.eager)?;
    let (mut progress, mut printed) = (Progress::new(done, steps, team.size > 1), Ok(()));
    while done < steps && !team.any(printed.is_err() || stop.load(Ordering::Relaxed))? {
        let batch = task.batch(&model.settings, &run.data)?;
        let loss = step(&batch)?;
        done += 1;
        ensure!(loss.is_finite(), "the loss became {loss} in step {done}; try a lower --rate");
        if done < steps && team.leads() && arguments.save_every.is_some_and(|every| done.is_multiple_of(every)) {
            run.save(out, task, file)?;
        }
        printed = progress.record(loss, batch[0].numel());
    }
    drop(step);
    // A finished checkpoint does not say where the text was, so its bytes depend on the text alone.
    if team.leads() {
        run.save(out, task, file.filter(|_| done < steps))?;
    }
    team.ensure_same(|| run.fingerprints())?;
    stop.store(true, Ordering::Relaxed);
    if done < steps {
        drop(progress);
        if team.leads() {
            let resume = format!("gannet train --resume {}", out.display());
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
