//! Reading an equation against its operands' shapes.

use gannet_kernels::{Dims, MAX_RANK};

/// Labels number the axes of an ellipsis first, aligned at their ends, and then the letters in ASCII order.
const LABELS: usize = MAX_RANK + 52;

/// Labels, as one bit each.
pub(super) type Set = u64;

pub(super) fn set_of(labels: &[usize]) -> Set {
    labels.iter().fold(0, |set, label| set | 1 << label)
}

pub(super) fn members(set: Set) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(set), |&rest| Some(rest & rest.wrapping_sub(1)))
        .take_while(|&rest| rest != 0)
        .map(|rest| rest.trailing_zeros() as usize)
}

fn describe(label: usize) -> String {
    match label.checked_sub(MAX_RANK) {
        Some(letter) => format!("'{}'", char::from(letter as u8 + if letter < 26 { b'A' } else { b'a' - 26 })),
        None => "an axis of '...'".into(),
    }
}

/// The label of every axis, and the length of every label.
pub(super) struct Equation {
    pub(super) inputs: Vec<Dims>,
    pub(super) output: Dims,
    pub(super) lengths: [usize; LABELS],
}

/// The letters of one operand or of the output, and the place of the ellipsis among them.
struct Subscripts {
    letters: Dims,
    ellipsis: Option<usize>,
}

impl Subscripts {
    fn parse(mut text: &str) -> Result<Self, String> {
        let (mut letters, mut ellipsis) = (Dims::new(), None);
        while let Some(next) = text.chars().next() {
            match next {
                'A'..='Z' => letters.push(MAX_RANK + (next as usize - 'A' as usize)),
                'a'..='z' => letters.push(MAX_RANK + 26 + (next as usize - 'a' as usize)),
                '.' if !text.starts_with("...") => return Err("a '.' is not part of '...'".into()),
                '.' if ellipsis.is_some() => return Err("'...' stands twice for one tensor".into()),
                '.' => (ellipsis, text) = (Some(letters.len()), &text[2..]),
                _ if next.is_whitespace() => {}
                _ => return Err(format!("{next:?} stands where only letters and '...' may")),
            }
            text = &text[next.len_utf8()..];
        }
        Ok(Self { letters, ellipsis })
    }

    /// The labels, with the ellipsis standing for `spanned` axes.
    fn labels(mut self, spanned: usize) -> Dims {
        if let Some(place) = self.ellipsis {
            self.letters.insert_many(place, MAX_RANK - spanned..MAX_RANK);
        }
        self.letters
    }
}

impl Equation {
    /// The equation, or why `text` is none for operands of these `shapes`.
    pub(super) fn parse(text: &str, shapes: &[&[usize]]) -> Result<Self, String> {
        let (left, right) = text.split_once("->").map_or((text, None), |(left, right)| (left, Some(right)));
        let named = left.split(',').count();
        let given = shapes.len();
        if named != given {
            return Err(format!("it names {named} operands, but {given} were given"));
        }
        let mut equation = Self { inputs: Vec::with_capacity(given), output: Dims::new(), lengths: [1; LABELS] };
        let (mut seen, mut repeated): (Set, Set) = (0, 0);
        for (number, (text, &shape)) in left.split(',').zip(shapes).enumerate() {
            let subscripts = Subscripts::parse(text)?;
            let letters = subscripts.letters.len();
            let spanned = shape.len().checked_sub(letters).filter(|&rest| rest == 0 || subscripts.ellipsis.is_some());
            let labels = subscripts
                .labels(spanned.ok_or_else(|| format!("operand {number} is {shape:?}, but has {letters} letters"))?);
            for (axis, (&label, &len)) in labels.iter().zip(shape).enumerate() {
                let own = labels[..axis].iter().position(|&earlier| earlier == label).map(|earlier| shape[earlier]);
                let known = own.unwrap_or(equation.lengths[label]);
                if known != len && (own.is_some() || (known != 1 && len != 1)) {
                    let label = describe(label);
                    return Err(format!("{label} has length {known}, but then {len} in operand {number}, {shape:?}"));
                }
                equation.lengths[label] = if len == 1 { equation.lengths[label] } else { len };
                (repeated, seen) = (repeated | seen & 1 << label, seen | 1 << label);
            }
            equation.inputs.push(labels);
        }
        let spanned = seen & ((1 << MAX_RANK) - 1);
        equation.output = match right {
            Some(text) => Subscripts::parse(text)?.labels(spanned.count_ones() as usize),
            None => members(spanned | seen & !repeated).collect(),
        };
        let mut unused = seen;
        for &label in &equation.output {
            if unused >> label & 1 == 0 {
                let fault = if seen >> label & 1 == 0 { "in no operand" } else { "there twice" };
                return Err(format!("{} of the output is {fault}", describe(label)));
            }
            unused ^= 1 << label;
        }
        Ok(equation)
    }
}
