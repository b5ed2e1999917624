//! A conversation.

use gannet_core::{Result, ensure};

use super::{Batch, Completion, GenerationOptions, LanguageModel};
use crate::Message;

/// A conversation with a [`LanguageModel`]. Each turn feeds only what is new since the last.
#[derive(Debug)]
pub struct Chat<'a> {
    /// What has been said. Change it freely, as to begin with a system message or to drop old turns.
    pub messages: Vec<Message>,
    /// How the replies are generated.
    pub options: GenerationOptions,
    batch: Batch<'a>,
}

impl<'a> Chat<'a> {
    pub(super) fn new(model: &'a LanguageModel, options: GenerationOptions) -> Result<Self> {
        let cause = "the model has no chat template, as one that was not tuned to converse lacks; generate from text";
        ensure!(model.tokenizer.has_chat_template(), Unsupported, "LanguageModel::chat", "{cause}");
        let mut batch = model.batch(1)?;
        batch.reuses_prefixes = true;
        Ok(Self { messages: Vec::new(), options, batch })
    }

    /// Says `text` as the user, and returns the reply. After an error the conversation is as it was.
    pub fn say(&mut self, text: &str) -> Result<Completion> {
        self.stream(text, |_| Ok(()))
    }

    /// [`Self::say`], which hands `show` the text of each token as it comes. An error from that ends the reply.
    pub fn stream<E: From<gannet_core::Error>>(
        &mut self,
        text: &str,
        mut show: impl FnMut(&str) -> Result<(), E>,
    ) -> Result<Completion, E> {
        let asked = [&self.messages[..], &[Message::user(text)]].concat();
        // Each turn has draws of its own.
        let options = self.options.clone().seed(self.options.seed.wrapping_add(self.messages.len() as u64));
        let id = self.batch.add(&asked[..], &options)?;
        let mut reply = Completion::empty();
        let outcome = self.batch.by_ref().try_for_each(|piece| {
            let piece = piece?;
            show(&piece.text).map(|()| reply.add(piece))
        });
        self.batch.cancel(id);
        outcome?;
        self.messages = asked;
        self.messages.push(Message::assistant(&reply.text));
        Ok(reply)
    }
}
