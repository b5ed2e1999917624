//! Characters as tokens.

use anyhow::{Context, Result, ensure};

use crate::memory::with_room;

/// The distinct characters of a text, in order. A character's token is its position.
#[derive(Debug, Clone, PartialEq)]
pub struct Alphabet(Vec<char>);

impl Alphabet {
    pub fn of(text: &str) -> Result<Self> {
        let mut present = vec![false; char::MAX as usize + 1];
        text.chars().for_each(|c| present[c as usize] = true);
        let characters: Vec<_> = ('\0'..=char::MAX).filter(|&c| present[c as usize]).collect();
        let count = characters.len();
        ensure!((1..=1 << 16).contains(&count), "there are {count} different characters, not from 1 to 65536");
        Ok(Self(characters))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u16>> {
        let token = |c: char| {
            let position = self.0.binary_search(&c).ok();
            position
                .map(|position| position as u16)
                .with_context(|| format!("the model has never seen the character {c:?}"))
        };
        let mut tokens = with_room(text.chars().count())?;
        for character in text.chars() {
            tokens.push(token(character)?);
        }
        Ok(tokens)
    }

    pub fn character(&self, token: u16) -> char {
        self.0[usize::from(token)]
    }

    /// All the characters, from which [`Self::of`] gives this alphabet again.
    pub fn spelled(&self) -> String {
        self.0.iter().collect()
    }
}
