//! The built-in task: adding two-digit numbers, written as in `07+85=092`.

use anyhow::{Result, ensure};
use gannet::{Generator, Tensor};

use super::Task;
use crate::alphabet::Alphabet;
use crate::gpt::{CharacterModel, token_tensor};
use crate::memory::with_room;
use crate::settings::Settings;

pub const IDENTITY: &str = "sums";
const PROBLEMS: usize = 100 * 100;
/// The characters of a question, and of an answer with the end of its line.
const QUESTION: usize = 6;
const ANSWER: usize = 4;
const SHOWN: usize = 8;

pub struct Sums {
    alphabet: Alphabet,
    seen: Vec<usize>,
    unseen: Vec<usize>,
}

fn line(problem: usize) -> String {
    let (a, b) = (problem / 100, problem % 100);
    format!("{a:02}+{b:02}={:03}\n", a + b)
}

impl Sums {
    pub fn new() -> Result<Self> {
        let order = Generator::new(0).permutation(PROBLEMS)?.to_vec::<i64>()?;
        let mut seen: Vec<_> = order.into_iter().map(|problem| problem as usize).collect();
        Ok(Self { alphabet: Alphabet::of("0123456789+=\n")?, unseen: seen.split_off(PROBLEMS / 10 * 9), seen })
    }

    fn rows(&self, problems: impl ExactSizeIterator<Item = usize>) -> Result<[Tensor; 2]> {
        let mut tokens = with_room(problems.len() * (QUESTION + ANSWER))?;
        for problem in problems {
            tokens.extend(self.alphabet.encode(&line(problem))?);
        }
        let lines = token_tensor(&tokens, QUESTION + ANSWER)?;
        Ok([lines.narrow(1, 0, QUESTION + ANSWER - 1)?.copy()?, lines.narrow(1, QUESTION, ANSWER)?.copy()?])
    }
}

impl Task for Sums {
    fn alphabet(&self) -> &Alphabet {
        &self.alphabet
    }

    fn identity(&self) -> String {
        IDENTITY.into()
    }

    fn description(&self) -> String {
        format!(
            "to add from {} sums such as {}, with {} held out",
            self.seen.len(),
            line(5768).trim(),
            self.unseen.len()
        )
    }

    fn check(&self, settings: &Settings) -> Result<()> {
        ensure!(
            settings.context >= QUESTION + ANSWER - 1,
            "sums need a --context of at least {}",
            QUESTION + ANSWER - 1
        );
        Ok(())
    }

    fn batch(&self, settings: &Settings, generator: &Generator) -> Result<[Tensor; 2]> {
        let picks = generator.integers(&[settings.batch], 0, self.seen.len() as i64)?;
        self.rows(picks.as_slice::<i64>()?.iter().map(|&pick| self.seen[pick as usize]))
    }

    fn held_out<'a>(&'a self, settings: &Settings) -> Box<dyn Iterator<Item = Result<[Tensor; 2]>> + 'a> {
        Box::new(self.unseen.chunks(settings.batch).map(|problems| self.rows(problems.iter().copied())))
    }

    /// The model gets the questions alone, and writes its answers a character at a time.
    fn demonstrate(&self, model: &CharacterModel) -> Result<()> {
        let mut answered = Vec::new();
        for batch in self.held_out(&model.settings) {
            let mut lines = batch?[0].narrow(1, 0, QUESTION)?;
            for _ in 0..ANSWER {
                let next =
                    gannet::no_grad(|| model.gpt.forward(&lines.to(model.device())?)?.select(1, -1)?.argmax(-1, true))?
                        .to(lines.device())?;
                lines = Tensor::cat(&[&lines, &next], 1)?;
            }
            let spell =
                |tokens: &[i64]| tokens.iter().map(|&token| self.alphabet.character(token as u16)).collect::<String>();
            answered.extend(lines.to_vec()?.chunks(QUESTION + ANSWER).map(spell));
        }
        let marked: Vec<_> =
            answered.iter().zip(&self.unseen).map(|(answer, &problem)| (answer, *answer == line(problem))).collect();
        say!("\nits answers to sums that it has never seen:")?;
        for (answer, right) in &marked[..SHOWN] {
            say!("  {}  {}", answer.trim_end().replace('\n', " "), if *right { "right" } else { "wrong" })?;
        }
        say!("{} of {} unseen sums right\n", marked.iter().filter(|(_, right)| *right).count(), marked.len())
    }
}
