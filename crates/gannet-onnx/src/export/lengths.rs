//! Open lengths, as arithmetic on the shapes of a model's inputs.

use gannet_core::ir::Spec;
use gannet_core::ir::base::Length;
use gannet_core::ir::base::length::{Factor, Term, any_open};
use gannet_core::{Dtype, Result};

use super::draft::{Value, int};
use super::recorder::Recorder;

/// What the graph being written, and those around it, have of open lengths.
#[derive(Clone, Default)]
pub(super) struct KnownLengths {
    /// A value and one of its axes, for each name.
    axes: Vec<(String, Value, usize)>,
    computed: Vec<(Length, Value)>,
}

/// The name that `length` is, if it is no more than one.
pub(super) fn name_of(length: Length) -> Option<String> {
    match &length.terms()[..] {
        [Term { coefficient: 1, factors }] => match &factors[..] {
            [Factor::Name(name)] => Some(name.clone()),
            _ => None,
        },
        _ => None,
    }
}

impl Recorder<'_> {
    /// Notes that the names in `spec` stand for the lengths of `value`.
    pub(super) fn name_axes(&self, spec: &Spec, value: Value) {
        let named = spec.lengths().into_iter().enumerate().filter_map(|(axis, len)| Some((name_of(len)?, value, axis)));
        self.lengths.borrow_mut().axes.extend(named);
    }

    /// `length` as a vector of one element.
    pub(super) fn length(&self, length: Length) -> Result<Value> {
        if !length.is_open() {
            return Ok(self.ints(&[length.signed_example() as i64]));
        }
        if let Some(&(_, value)) = self.lengths.borrow().computed.iter().find(|(known, _)| *known == length) {
            return Ok(value);
        }
        let terms = length.terms().iter().map(|term| self.term(term)).collect::<Result<Vec<_>>>()?;
        let value = terms[1..].iter().fold(terms[0], |sum, &term| self.node("Add", &[sum, term]));
        self.lengths.borrow_mut().computed.push((length, value));
        Ok(value)
    }

    fn term(&self, Term { coefficient, factors }: &Term) -> Result<Value> {
        let mut values = factors.iter().map(|factor| self.factor(factor)).collect::<Result<Vec<_>>>()?;
        if *coefficient != 1 || values.is_empty() {
            values.push(self.ints(&[*coefficient as i64]));
        }
        Ok(values[1..].iter().fold(values[0], |product, &factor| self.node("Mul", &[product, factor])))
    }

    fn factor(&self, factor: &Factor) -> Result<Value> {
        Ok(match *factor {
            Factor::Name(ref name) => {
                let Some(&(_, value, axis)) = self.lengths.borrow().axes.iter().find(|(known, ..)| known == name)
                else {
                    return Err(fault!(
                        Unsupported,
                        "a length that a model gave inside a loop or a branch is used outside"
                    ));
                };
                self.typed("Shape", &[value], &[int("start", axis as i64), int("end", axis as i64 + 1)], Dtype::I64)
            }
            Factor::Min(a, b) => self.node("Min", &[self.length(a)?, self.length(b)?]),
            Factor::Max(a, b) => self.node("Max", &[self.length(a)?, self.length(b)?]),
            // `Div` rounds toward zero, so the remainder is taken off first.
            Factor::Quotient(a, b) => {
                let divisor = if b.is_open() { b.max(Length::ONE) } else { b };
                let (a, b) = (self.length(a)?, self.length(divisor)?);
                self.node("Div", &[self.node("Sub", &[a, self.node("Mod", &[a, b])]), b])
            }
        })
    }

    /// `length` with no axes.
    pub(super) fn count(&self, length: Length) -> Result<Value> {
        if length.is_open() {
            Ok(self.node("Squeeze", &[self.length(length)?]))
        } else {
            Ok(self.number(length.signed_example() as f64, Dtype::I64))
        }
    }

    /// `lengths` as a vector.
    pub(super) fn shape(&self, lengths: &[Length]) -> Result<Value> {
        if !any_open(lengths) {
            return Ok(self.ints(&lengths.iter().map(|len| len.signed_example() as i64).collect::<Vec<_>>()));
        }
        let parts = lengths.iter().map(|&len| self.length(len)).collect::<Result<Vec<_>>>()?;
        Ok(if let [only] = parts[..] { only } else { self.node_with("Concat", &parts, &[int("axis", 0)]) })
    }

    pub(super) fn reshape(&self, x: Value, shape: &[Length]) -> Result<Value> {
        let x = self.producer(x, "Reshape").map_or(x, |earlier| Value { dtype: x.dtype, ..earlier.inputs[0] });
        Ok(self.node_with("Reshape", &[x, self.shape(shape)?], &[int("allowzero", 1)]))
    }

    pub(super) fn expand(&self, x: Value, shape: &[Length]) -> Result<Value> {
        Ok(self.node("Expand", &[x, self.shape(shape)?]))
    }
}
