//! The `gannet` command.

#![forbid(unsafe_code)]

#[macro_use]
mod output;

mod alphabet;
#[cfg(feature = "hub")]
mod continuation;
mod devices;
mod generate;
mod gpt;
mod inspect;
#[cfg(feature = "onnx")]
mod onnx;
mod settings;
mod train;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// Trains small language models, generates text with them, and runs ONNX models.
#[derive(Parser)]
#[command(name = "gannet", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a character-level GPT on a text file, or on sums if there is none
    Train(Box<train::Arguments>),
    /// Continue a prompt with a trained model, or one from Hugging Face
    Generate(generate::Arguments),
    /// List the tensors and notes in a file, or describe an ONNX model
    Inspect(inspect::Arguments),
    /// List the devices that --device can name
    Devices,
    /// Run an ONNX model on NumPy files
    #[cfg(feature = "onnx")]
    Run(onnx::run::Arguments),
    /// Check ONNX models against their test data
    #[cfg(feature = "onnx")]
    Check(onnx::check::Arguments),
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        Err(error) => {
            let text = error.to_string();
            let parts = text.trim_start_matches("error: ").split("\n\n");
            let parts = parts.take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
            let parts: Vec<_> = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
            output::complain(&parts.join("; "));
            return ExitCode::from(2);
        }
    };
    let result = match arguments.command {
        Command::Train(arguments) => train::run(*arguments),
        Command::Inspect(arguments) => inspect::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "onnx")]
        Command::Run(arguments) => onnx::run::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "onnx")]
        Command::Check(arguments) => onnx::check::run(arguments),
        Command::Devices => devices::run().map(|()| ExitCode::SUCCESS),
        Command::Generate(arguments) => generate::run(arguments).map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        if output::is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        output::complain(&format!("{error:#}"));
        ExitCode::FAILURE
    })
}
