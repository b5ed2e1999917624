//! Formulas as sums of products. Each is stored once for the whole process, so that a length is a small value and
//! equal formulas have one number.

use std::fmt;
use std::num::NonZeroU32;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::{Length, Lengths, any_open};
use crate::sort_by_number;

/// What a [`Term`] multiplies.
#[derive(Clone, PartialEq, Eq)]
pub enum Factor {
    /// The length of the axes that have this name.
    Name(String),
    /// The first divided by the second, rounded down.
    Quotient(Length, Length),
    /// The smaller one.
    Min(Length, Length),
    /// The larger one.
    Max(Length, Length),
}

/// A number times some factors.
#[derive(Clone, PartialEq, Eq)]
pub struct Term {
    /// The number, which is not 0.
    pub coefficient: isize,
    /// The factors, in a fixed order.
    pub factors: Vec<Factor>,
}

/// A place in the table of formulas.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Formula(NonZeroU32);

/// A place in the table of shapes that have an open axis.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct OpenShape(NonZeroU32);

/// A model has a few dozen of each, so the tables are searched in order.
struct Tables {
    factors: Vec<Factor>,
    formulas: Vec<Vec<Term>>,
    shapes: Vec<Lengths>,
}

fn tables() -> MutexGuard<'static, Tables> {
    static TABLES: Mutex<Tables> = Mutex::new(Tables { factors: Vec::new(), formulas: Vec::new(), shapes: Vec::new() });
    TABLES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The place of `entry` in `table`, counted from 1. It is added if it is new.
fn number_in<T: PartialEq>(table: &mut Vec<T>, entry: T) -> NonZeroU32 {
    let place = table.iter().rposition(|known| *known == entry).unwrap_or(table.len());
    if place == table.len() {
        table.push(entry);
    }
    NonZeroU32::MIN.saturating_add(place as u32)
}

impl Formula {
    pub(super) fn of(terms: Vec<Term>) -> Self {
        Self(number_in(&mut tables().formulas, terms))
    }

    pub(super) fn terms(self) -> Vec<Term> {
        tables().formulas[self.0.get() as usize - 1].clone()
    }
}

impl OpenShape {
    /// That of `lengths`, unless none of them is open.
    pub fn of(lengths: &[Length]) -> Option<Self> {
        any_open(lengths).then(|| Self(number_in(&mut tables().shapes, Lengths::from_slice(lengths))))
    }

    /// The length of each axis.
    pub fn lengths(self) -> Lengths {
        tables().shapes[self.0.get() as usize - 1].clone()
    }
}

impl Factor {
    pub(super) fn is_never_negative(&self) -> bool {
        match self {
            Self::Name(_) => true,
            Self::Quotient(a, b) | Self::Min(a, b) => a.is_never_negative() && b.is_never_negative(),
            Self::Max(a, b) => a.is_never_negative() || b.is_never_negative(),
        }
    }

    fn number(&self) -> u64 {
        number_in(&mut tables().factors, self.clone()).get().into()
    }
}

/// The same sum with like terms added up, and with factors and terms in a fixed order. A plain number comes last.
pub(super) fn collected(terms: Vec<Term>) -> Vec<Term> {
    let mut sum = Vec::<Term>::new();
    for mut term in terms {
        sort_by_number(&mut term.factors, Factor::number);
        match sum.iter_mut().find(|like| like.factors == term.factors) {
            Some(like) => like.coefficient = like.coefficient.saturating_add(term.coefficient),
            None => sum.push(term),
        }
    }
    sum.retain(|term| term.coefficient != 0);
    let degree = sum.iter().map(|term| term.factors.len()).max().unwrap_or(0);
    for place in (0..degree).rev() {
        sort_by_number(&mut sum, |term| term.factors.get(place).map_or(u64::MAX, Factor::number));
    }
    sum
}

pub(super) fn sum(a: Length, b: Length) -> Vec<Term> {
    [a.terms(), b.terms()].concat()
}

pub(super) fn difference(a: Length, b: Length) -> Vec<Term> {
    [a.terms(), product(b, Length::number(-1))].concat()
}

pub(super) fn product(a: Length, b: Length) -> Vec<Term> {
    let mut terms = Vec::new();
    for left in a.terms() {
        for right in b.terms() {
            let factors = [&left.factors[..], &right.factors].concat();
            terms.push(Term { coefficient: left.coefficient.saturating_mul(right.coefficient), factors });
        }
    }
    terms
}

pub(super) fn quotient(a: Length, b: Length) -> Vec<Term> {
    let exact = match &b.terms()[..] {
        [] => Some(Vec::new()),
        [divisor] => a.terms().into_iter().map(|term| divided(term, divisor)).collect(),
        _ => None,
    };
    exact.unwrap_or_else(|| vec![Term { coefficient: 1, factors: vec![Factor::Quotient(a, b)] }])
}

/// The quotient, if nothing is left over.
fn divided(mut term: Term, divisor: &Term) -> Option<Term> {
    for factor in &divisor.factors {
        let place = term.factors.iter().position(|own| own == factor)?;
        term.factors.remove(place);
    }
    let is_whole = term.coefficient.checked_rem(divisor.coefficient)? == 0;
    is_whole.then(|| Term { coefficient: term.coefficient / divisor.coefficient, ..term })
}

impl fmt::Debug for Formula {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (place, Term { coefficient, factors }) in self.terms().iter().enumerate() {
            f.write_str(match (place, *coefficient < 0) {
                (0, false) => "",
                (0, true) => "-",
                (_, false) => " + ",
                (_, true) => " - ",
            })?;
            let mut parts = Vec::new();
            if coefficient.unsigned_abs() != 1 || factors.is_empty() {
                parts.push(coefficient.unsigned_abs().to_string());
            }
            let is_alone = parts.len() + factors.len() == 1;
            for factor in factors {
                parts.push(match factor {
                    Factor::Name(name) => name.clone(),
                    Factor::Quotient(a, b) if is_alone => format!("{} / {}", grouped(*a), grouped(*b)),
                    Factor::Quotient(a, b) => format!("({} / {})", grouped(*a), grouped(*b)),
                    Factor::Min(a, b) => format!("min({a:?}, {b:?})"),
                    Factor::Max(a, b) => format!("max({a:?}, {b:?})"),
                });
            }
            f.write_str(&parts.join(" * "))?;
        }
        Ok(())
    }
}

fn grouped(length: Length) -> String {
    let text = format!("{length:?}");
    if text.contains(' ') { format!("({text})") } else { text }
}
