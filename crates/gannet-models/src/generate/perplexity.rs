//! How well a model predicts a text.

use gannet_core::autograd::no_grad;
use gannet_core::ops::fused::Reduce;
use gannet_core::{Dtype, Result, Tensor, ensure, with_default_device};
use gannet_graph::compile;

use super::LanguageModel;
use crate::precision::with_precision;

const WINDOW: usize = 512;

impl LanguageModel {
    /// The perplexity of `text`, measured as llama.cpp does: `e` to the mean of [`Self::window_losses`].
    pub fn perplexity(&self, text: &str) -> Result<f64> {
        let losses = self.window_losses(text)?;
        let count = losses.len() as f64;
        Ok((losses.sum::<Result<f64>>()? / count).exp())
    }

    /// The mean cross-entropy in the second half of each whole window of `text`, computed as it is asked for.
    ///
    /// The windows are separate, and have 512 tokens or as many as the model sees. If the tokenizer starts a text with a
    /// token, each window has that in the place of its first.
    pub fn window_losses(&self, text: &str) -> Result<impl ExactSizeIterator<Item = Result<f64>> + use<'_>> {
        let op = "LanguageModel::window_losses";
        let decoder = &self.decoder;
        let tokens = self.tokenizer.encode(text)?;
        let len = WINDOW.min(decoder.context());
        ensure!(len > 2, Domain, op, "the model sees only {len} tokens");
        ensure!(tokens.len() >= len, Domain, op, "the text is {} tokens, and a window takes {len}", tokens.len());
        let start = self.tokenizer.start_of_texts()?;
        let loss = move |window: &Tensor| {
            let first = len / 2;
            let scored = len - 1 - len / 2;
            let logits = decoder.logits(&decoder.hidden(window)?.narrow(1, first, scored)?)?;
            logits.cross_entropy(&window.narrow(1, first + 1, scored)?, Reduce::Mean)?.cast(Dtype::F32)
        };
        let step = compile(move |inputs| Ok(vec![with_precision(self.precision, || no_grad(|| loss(inputs[0])))?]));
        Ok((0..tokens.len() / len).map(move |index| {
            let own = &tokens[index * len..][..len];
            let window = [start.unwrap_or(own[0])].into_iter().chain(own[1..].iter().copied()).map(i64::from);
            with_default_device(decoder.device(), || {
                step.call(&[&Tensor::from_vec([1, len], window.collect())?])?[0].item()
            })
        }))
    }
}
