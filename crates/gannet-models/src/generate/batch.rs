//! Texts that are generated side by side, each in a row of the caches.

use std::collections::VecDeque;
use std::fmt;

use gannet_core::autograd::no_grad;
use gannet_core::{Device, Result, Tensor, ensure, with_default_device};
use gannet_graph::{Compiled, compile};

use super::text::Text;
use super::{GenerationOptions, LanguageModel, Piece, Prompt, Stop};
use crate::nn::{KvCache, Module};
use crate::precision::with_precision;

/// The tokens of prompts that are fed at once. That bounds a step's memory, and the wait of the running texts.
const PREFILL_TOKENS: usize = 512;
/// The most rows that one product takes. Up to this many, a row's result has the bits that it has alone.
pub(super) const MAX_ROWS: usize = 32;
/// A prompt's length seldom comes again, so it is planned only if its tokens times the model's weights repay that at once:
/// with SmolLM2, from some 220 tokens on.
const PLANNED_WORK: u64 = 30_000_000_000;
const FIRST_CAPACITY: usize = 128;

/// Prompts that are generated at once, which reads the weights once for all of them: continuous batching.
///
/// It is an iterator of each text's [`Piece`]s, and prompts can join or leave between any two. A text is the same as it
/// would be alone. After an error the texts that it concerns are gone, and the rest go on.
pub struct Batch<'a> {
    model: &'a LanguageModel,
    caches: Vec<KvCache>,
    /// [`next_logits`], planned.
    step: Compiled<'a>,
    parameter_count: u64,
    rows: Vec<Row<'a>>,
    max_rows: usize,
    waiting: VecDeque<Text<'a>>,
    ready: VecDeque<Result<Piece>>,
    added: usize,
    /// Prefix caching: whether a prompt goes on from the start that it shares with its row's last text.
    pub(super) reuses_prefixes: bool,
}

#[derive(Default)]
struct Row<'a> {
    text: Option<Text<'a>>,
    /// What the caches hold of a text that has left.
    cached: Vec<u32>,
}

impl Row<'_> {
    fn vacate(&mut self) {
        if let Some(mut text) = self.text.take() {
            text.tokens.truncate(text.fed);
            self.cached = text.tokens;
        }
    }
}

/// The logits after the last of `tokens`, which go into these `rows` of the `caches`.
fn next_logits(model: &LanguageModel, caches: &[KvCache], tokens: &Tensor, rows: &Tensor) -> Result<Tensor> {
    let caches = caches.iter().map(|cache| cache.select_rows(rows)).collect::<Result<Vec<_>>>()?;
    with_precision(model.precision, || no_grad(|| model.decoder.forward_cached(tokens, &caches)))
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("added", &self.added)
            .field("waiting", &self.waiting.len())
            .finish_non_exhaustive()
    }
}

impl<'a> Batch<'a> {
    pub(super) fn new(model: &'a LanguageModel, max_rows: usize) -> Result<Self> {
        ensure!(max_rows > 0, Domain, "LanguageModel::batch", "a batch of no rows generates nothing");
        let caches = model.decoder.caches(0, 0, model.precision.unwrap_or(model.decoder.dtype()))?;
        let shared = caches.clone();
        let step = compile(move |inputs| Ok(vec![next_logits(model, &shared, inputs[0], inputs[1])?]));
        Ok(Self {
            model,
            caches,
            step,
            parameter_count: model.parameter_count() as u64,
            rows: Vec::new(),
            max_rows,
            waiting: VecDeque::new(),
            ready: VecDeque::new(),
            added: 0,
            reuses_prefixes: false,
        })
    }

    /// Adds a prompt, which starts when a row is free, and returns the [`id`](Piece::id) of its pieces. Those count from 0.
    pub fn add<'p>(&mut self, prompt: impl Into<Prompt<'p>>, options: &GenerationOptions) -> Result<usize> {
        let id = self.added;
        let text = Text::new(self.model, id, prompt.into(), options)?;
        if text.allows_no_tokens() {
            self.ready.push_back(Ok(Piece { id, token: None, text: String::new(), stop: Some(Stop::Length) }));
        } else {
            self.waiting.push_back(text);
        }
        self.added += 1;
        Ok(id)
    }

    /// Gives up a text, of which no more pieces come.
    pub fn cancel(&mut self, id: usize) {
        self.waiting.retain(|text| text.id != id);
        self.ready.retain(|piece| !piece.as_ref().is_ok_and(|piece| piece.id == id));
        self.rows.iter_mut().filter(|row| row.text.as_ref().is_some_and(|text| text.id == id)).for_each(Row::vacate);
    }

    /// The rows whose text has, or has not yet, been fed all of its prompt.
    fn rows_where(&self, has_started: bool) -> Vec<usize> {
        let fits = |row: &usize| self.rows[*row].text.as_ref().is_some_and(|text| text.has_started() == has_started);
        (0..self.rows.len()).filter(fits).collect()
    }

    fn text(&mut self, row: usize) -> &mut Text<'a> {
        self.rows[row].text.as_mut().expect("the row is in use")
    }

    /// Feeds about [`PREFILL_TOKENS`] of prompts, and then a token of each running text. False if there is nothing to do.
    fn step(&mut self) -> bool {
        self.admit();
        let starting = self.rows_where(false);
        let running = self.rows_where(true);
        let mut fed = 0;
        // Each prompt is fed by itself and cut alike, whatever else there is, so that its sums are the same.
        for &row in &starting {
            let decoder = &self.model.decoder;
            let text = self.text(row);
            let rest = text.tokens.len() - text.fed;
            let count = if decoder.can_split(text.tokens.len()) { rest.min(PREFILL_TOKENS) } else { rest };
            self.feed(&[row], count);
            fed += count;
            if fed >= PREFILL_TOKENS {
                break;
            }
        }
        running.chunks(MAX_ROWS).for_each(|rows| self.feed(rows, 1));
        !(starting.is_empty() && running.is_empty())
    }

    /// Gives the free rows to prompts that wait.
    fn admit(&mut self) {
        while !self.waiting.is_empty() {
            let row = self.rows.iter().position(|row| row.text.is_none()).unwrap_or(self.rows.len());
            if row == self.max_rows {
                return;
            }
            if row == self.rows.len() {
                self.rows.push(Row::default());
            }
            let Some(mut text) = self.waiting.pop_front() else { return };
            let cached = std::mem::take(&mut self.rows[row].cached);
            if self.reuses_prefixes && self.model.decoder.can_split(text.tokens.len().max(cached.len())) {
                // The last token is fed in any case, for its logits.
                text.fed = cached
                    .iter()
                    .zip(&text.tokens[..text.tokens.len() - 1])
                    .take_while(|(old, new)| old == new)
                    .count();
            }
            self.rows[row].text = Some(text);
        }
    }

    /// Feeds the next `count` tokens of each of `rows`, and draws for those that have no more.
    fn feed(&mut self, rows: &[usize], count: usize) {
        let logits = match self.logits(rows, count) {
            Ok(logits) => logits,
            Err(error) => {
                for &row in rows {
                    self.rows[row] = Row::default();
                }
                self.ready.push_back(Err(error));
                return;
            }
        };
        for (item, &row) in rows.iter().enumerate() {
            let text = self.text(row);
            text.fed += count;
            if text.fed < text.tokens.len() {
                continue;
            }
            let piece = logits.select(0, item as isize).and_then(|logits| text.advance(&logits));
            if !piece.as_ref().is_ok_and(|piece| piece.stop.is_none()) {
                self.rows[row].vacate();
            }
            self.ready.push_back(piece);
        }
    }

    fn logits(&mut self, rows: &[usize], count: usize) -> Result<Tensor> {
        let mut tokens = Vec::new();
        let mut needed = 0;
        for &row in rows {
            let text = self.text(row);
            tokens.extend(text.tokens[text.fed..][..count].iter().map(|&token| i64::from(token)));
            needed = needed.max(text.tokens.len());
        }
        with_default_device(self.model.decoder.device(), || {
            self.make_room(needed)?;
            let numbers = Tensor::from_vec([rows.len()], rows.iter().map(|&row| row as i64).collect())?;
            if let &[row] = rows
                && !self.text(row).has_started()
            {
                // The row may still hold an earlier text.
                let fed = self.text(row).fed;
                self.caches.iter().try_for_each(|cache| cache.select_rows(&numbers)?.truncate(&[fed]))?;
            }
            let tokens = Tensor::from_vec([rows.len(), count], tokens)?;
            let is_planned = count == 1
                || count == PREFILL_TOKENS
                || (count as u64).saturating_mul(self.parameter_count) >= PLANNED_WORK;
            let logits = if is_planned {
                self.step.call(&[&tokens, &numbers])?.remove(0)
            } else {
                next_logits(self.model, &self.caches, &tokens, &numbers)?
            };
            logits.to(Device::Cpu)
        })
    }

    /// Grows the caches to hold all the rows, and `tokens` in each.
    fn make_room(&self, tokens: usize) -> Result<()> {
        let rows = self.rows.len().next_power_of_two().min(self.max_rows);
        let capacity = tokens.max(FIRST_CAPACITY).next_power_of_two().min(self.model.decoder.context());
        self.caches.iter().try_for_each(|cache| cache.grow(rows, capacity))
    }
}

impl Iterator for Batch<'_> {
    type Item = Result<Piece>;

    /// `None` while no text is left. More can be added afterwards.
    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() && self.step() {}
        self.ready.pop_front()
    }
}
