//! The `gannet` command.

#![forbid(unsafe_code)]

#[macro_use]
mod output;

mod alphabet;
mod devices;
mod files;
mod generate;
mod gpt;
mod input;
mod inspect;
mod interrupt;
mod memory;
#[cfg(feature = "onnx")]
mod onnx;
#[cfg(feature = "hub")]
mod pretrained;
mod sampling;
mod settings;
mod train;

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

macro_rules! examples {
    ($($line:literal),+) => { concat!("Examples:", $("\n  ", $line),+) };
}

/// Chats, embeds, transcribes and fine-tunes with pretrained models, trains small ones, and runs ONNX models.
#[derive(Parser)]
#[command(name = "gannet", version)]
#[command(after_help = examples!("gannet train book.txt", "gannet generate book.safetensors", "gannet help train"))]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train a character-level GPT on a text file, or on sums if there is none
    #[command(after_help = examples!("gannet train", "gannet train book.txt --steps 5000 --device auto", "gannet train --resume book.safetensors"))]
    Train(Box<train::Arguments>),
    /// Continue a prompt with a trained model, or one from Hugging Face
    #[command(after_help = examples!("gannet generate book.safetensors --prompt Once", "gannet generate distilbert/distilgpt2 --temperature 0"))]
    Generate(generate::Arguments),
    /// Converse with a language model, or have it answer a question that is piped in
    #[cfg(feature = "hub")]
    #[command(after_help = examples!("gannet chat HuggingFaceTB/SmolLM2-135M-Instruct", "echo 'What is a gannet?' | gannet chat MODEL --temperature 0"))]
    Chat(pretrained::chat::Arguments),
    /// Write a vector for each line of a file, for semantic search
    #[cfg(feature = "hub")]
    #[command(after_help = examples!("gannet embed sentence-transformers/all-MiniLM-L6-v2 lines.txt --out vectors.npy"))]
    Embed(pretrained::embed::Arguments),
    /// Write down what is said in a recording
    #[cfg(feature = "hub")]
    #[command(after_help = examples!("gannet transcribe openai/whisper-tiny talk.mp3", "gannet transcribe openai/whisper-small talk.wav --language de --timestamps"))]
    Transcribe(pretrained::transcribe::Arguments),
    /// Teach a language model a text or conversations, by default through LoRA adapters
    #[cfg(feature = "hub")]
    #[command(after_help = examples!("gannet finetune HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl --out tuned", "gannet finetune MODEL chats.jsonl --resume tuned", "gannet chat tuned"))]
    Finetune(Box<pretrained::finetune::Arguments>),
    /// Store a language model in 4 to 8 bits for each weight, as a GGUF file
    #[cfg(feature = "hub")]
    #[command(after_help = examples!("gannet quantize HuggingFaceTB/SmolLM2-135M-Instruct --format q4_0 --out small.gguf", "gannet chat small.gguf"))]
    Quantize(pretrained::quantize::Arguments),
    /// Measure how well a language model predicts a text
    #[cfg(feature = "hub")]
    #[command(after_help = examples!("gannet perplexity small.gguf book.txt"))]
    Perplexity(pretrained::perplexity::Arguments),
    /// List the tensors and notes in a file, or describe an ONNX model
    #[command(after_help = examples!("gannet inspect weights.pt", "gannet inspect model.onnx"))]
    Inspect(inspect::Arguments),
    /// List the devices that --device can name
    Devices,
    /// Run an ONNX model on NumPy files
    #[cfg(feature = "onnx")]
    #[command(after_help = examples!("gannet run model.onnx --input pixels=cat.npy --output results"))]
    Run(onnx::run::Arguments),
    /// Check ONNX models against their test data
    #[cfg(feature = "onnx")]
    #[command(after_help = examples!("gannet check tests/test_relu", "gannet check tests --device gpu"))]
    Check(onnx::check::Arguments),
    /// Print a script that completes these commands in a shell
    #[command(after_help = examples!("source <(gannet completions bash)", "gannet completions fish | source"))]
    Completions { shell: Shell },
}

fn completions(shell: Shell) -> anyhow::Result<()> {
    // The generator panics if a write fails, as one to a closed pipe does.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "gannet", &mut script);
    output::print(&String::from_utf8_lossy(&script))
}

fn main() -> ExitCode {
    // With this signal caught, a write past `ulimit -f` is an error, and no longer ends the process halfway.
    #[cfg(unix)]
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, std::sync::Arc::default());
    run().unwrap_or_else(|error| {
        if output::is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        output::complain(&format!("{error:#}"));
        ExitCode::FAILURE
    })
}

fn run() -> anyhow::Result<ExitCode> {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(help) if !help.use_stderr() => return output::print(&help.to_string()).map(|()| ExitCode::SUCCESS),
        Err(error) if error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => error.exit(),
        Err(error) => {
            let text = error.to_string();
            let parts = text.trim_start_matches("error: ").split("\n\n");
            let parts = parts.take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
            let parts: Vec<_> = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
            output::complain(&parts.join("; "));
            return Ok(ExitCode::from(2));
        }
    };
    match arguments.command {
        Command::Train(arguments) => train::run(*arguments),
        Command::Inspect(arguments) => inspect::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "onnx")]
        Command::Run(arguments) => onnx::run::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "onnx")]
        Command::Check(arguments) => onnx::check::run(arguments),
        Command::Completions { shell } => completions(shell).map(|()| ExitCode::SUCCESS),
        Command::Devices => devices::run().map(|()| ExitCode::SUCCESS),
        Command::Generate(arguments) => generate::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "hub")]
        Command::Chat(arguments) => pretrained::chat::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "hub")]
        Command::Embed(arguments) => pretrained::embed::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "hub")]
        Command::Transcribe(arguments) => pretrained::transcribe::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "hub")]
        Command::Finetune(arguments) => pretrained::finetune::run(*arguments),
        #[cfg(feature = "hub")]
        Command::Quantize(arguments) => pretrained::quantize::run(arguments).map(|()| ExitCode::SUCCESS),
        #[cfg(feature = "hub")]
        Command::Perplexity(arguments) => pretrained::perplexity::run(arguments).map(|()| ExitCode::SUCCESS),
    }
}
