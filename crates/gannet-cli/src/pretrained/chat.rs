//! `gannet chat`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use gannet::models::{Chat, Message};

use super::language::{Flags, Printer};
use super::meter::note;
use super::{without_library_op, without_op};
use crate::devices::DeviceFlag;
use crate::input::piped_text;
use crate::output::complain;
use crate::sampling::Sampling;

#[derive(clap::Args)]
pub struct Arguments {
    /// A Hugging Face name, a folder or a GGUF file, of a model with a chat template
    model: PathBuf,
    /// Instructions that begin the conversation [default: the model's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    sampling: Sampling,
    #[command(flatten)]
    device: DeviceFlag,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(arguments: Arguments) -> Result<()> {
    let model = arguments.flags.load(&arguments.model, &arguments.device)?;
    let options = arguments.flags.generation(&arguments.sampling);
    let mut chat = model.chat(options).map_err(without_op).with_context(|| arguments.model.display().to_string())?;
    let opening = Vec::from_iter(arguments.system.map(Message::system));
    chat.messages = opening.clone();
    let context = model.decoder.context();
    if let Some(question) = piped_text()? {
        ensure!(!question.trim().is_empty(), "standard input holds no question");
        return reply(&mut chat, &question, context);
    }
    note("/clear starts anew, and Ctrl-D or /quit ends.");
    loop {
        let _ = write!(io::stderr(), "\n> ");
        let Some(line) = io::stdin().lines().next() else { break };
        match line.context("standard input")?.trim() {
            "" => {}
            "/quit" | "/exit" => return Ok(()),
            "/clear" => chat.messages = opening.clone(),
            line => match reply(&mut chat, line, context) {
                // The conversation is as it was, and can go on.
                Err(error) if error.downcast_ref::<io::Error>().is_none() => complain(&format!("{error:#}")),
                outcome => outcome?,
            },
        }
    }
    note("");
    Ok(())
}

fn reply(chat: &mut Chat, text: &str, context: usize) -> Result<()> {
    let mut printer = Printer::start();
    let reply = chat.stream(text, |text| printer.show(text));
    let reply = reply.map_err(without_library_op)?;
    printer.finish(&reply.stop, context)
}
