//! How much each value of a pickle comes to when it is spelled out, found before any of it is.

use super::pickle::{Id, Pickle, Value};

/// How deep values are looked into.
pub(super) const MAX_DEPTH: usize = 64;
/// What a value with a name of its own counts as, besides that name.
pub(super) const VALUE_BYTES: usize = 128;
/// What a plain value in a list counts as, besides its text.
pub(super) const ITEM_BYTES: usize = 16;

#[derive(Clone, Copy, Default)]
pub(super) struct Extent {
    /// Without names and texts, so it is a low estimate.
    pub bytes: usize,
    pub has_tensors: bool,
}

pub(super) struct Extents<'a> {
    pickle: &'a Pickle<'a>,
    known: Vec<Option<Extent>>,
}

impl<'a> Extents<'a> {
    pub fn new(pickle: &'a Pickle<'a>) -> Self {
        Self { pickle, known: vec![None; pickle.values.len()] }
    }

    /// That of the value `id`, which is nested `depth` deep.
    pub fn of(&mut self, id: Id, depth: usize) -> Extent {
        if let Some(extent) = self.known[id] {
            return extent;
        }
        if depth >= MAX_DEPTH {
            return Extent::default();
        }
        // A value that contains itself finds this.
        self.known[id] = Some(Extent::default());
        let pickle = self.pickle;
        let extent = match &pickle.values[id] {
            Value::Sequence(items) => self.sum(items, ITEM_BYTES, depth),
            Value::Dict(entries) => self.sum(entries, VALUE_BYTES / 2, depth),
            Value::Call(call) if super::numpy::scalar(pickle, call).is_some() => Extent::default(),
            Value::Call(call) => {
                let is_tensor = matches!(pickle.global(call.function), Some((b"torch._utils" | b"torch._tensor", _)));
                let parts = [
                    self.sum(&call.entries, VALUE_BYTES / 2, depth),
                    self.sum(&call.items, ITEM_BYTES, depth),
                    self.sum(call.state.as_slice(), 0, depth),
                    self.sum(&[call.arguments], 0, depth),
                ];
                parts.into_iter().fold(Extent { bytes: 0, has_tensors: is_tensor }, Extent::and)
            }
            _ => Extent::default(),
        };
        self.known[id] = Some(extent);
        extent
    }

    /// That of `parts` together, with `each` bytes more for every one.
    fn sum(&mut self, parts: &[Id], each: usize, depth: usize) -> Extent {
        let own = Extent { bytes: parts.len().saturating_mul(each), has_tensors: false };
        parts.iter().map(|&part| self.of(part, depth + 1)).fold(own, Extent::and)
    }
}

impl Extent {
    fn and(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), has_tensors: self.has_tensors || other.has_tensors }
    }
}
