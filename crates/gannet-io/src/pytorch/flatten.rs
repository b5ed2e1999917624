//! From a pickle's nested values to tensors and notes with dotted names.

use gannet_core::{Result, Tensor};

use super::extent::{Extents, ITEM_BYTES, MAX_DEPTH, VALUE_BYTES};
use super::numpy;
use super::pickle::{Call, Id, Pickle, Value};
use super::tensor::Storages;
use crate::Archive;
use crate::archive::ALONE;
use crate::file::Place;

/// What notes may come to. A list or table without tensors that would pass this, such as a long log, is left out whole.
const NOTE_BYTES: usize = 64 << 20;
/// A list or table of fewer parts is never left out whole, so that a best loss beside a log stays.
const MANY_PARTS: usize = 256;
/// Shared parts are spelled out wherever they are used, so a short pickle can stand for any number of names. All
/// together may come to twice [`NOTE_BYTES`], plus this many times the pickle's length.
const MAX_RATIO: usize = 100;
/// The fields in which a `torch.nn.Module` keeps what its `state_dict` lists.
const MODULE_FIELDS: [&[u8]; 3] = [b"_parameters", b"_buffers", b"_modules"];

pub(super) fn flatten<'a>(place: Place<'a>, pickle: &'a Pickle<'a>, storages: Storages<'a>) -> Result<Archive> {
    let extents = Extents::new(pickle);
    let mut walk =
        Walk { place, pickle, storages, extents, archive: Archive::default(), ancestors: Vec::new(), spelled: 0 };
    walk.visit(pickle.root, "")?;
    Ok(walk.archive)
}

struct Walk<'a> {
    place: Place<'a>,
    pickle: &'a Pickle<'a>,
    storages: Storages<'a>,
    extents: Extents<'a>,
    archive: Archive,
    ancestors: Vec<Id>,
    spelled: usize,
}

impl<'a> Walk<'a> {
    fn visit(&mut self, id: Id, name: &str) -> Result<()> {
        self.spend(VALUE_BYTES + name.len())?;
        if self.ancestors.contains(&id) {
            return self.skip(name, "it contains itself");
        }
        if self.ancestors.len() >= MAX_DEPTH {
            return self.skip(name, &format!("it is nested more than {MAX_DEPTH} deep"));
        }
        if let Some(note) = self.plain(id) {
            return self.note(name, note);
        }
        if let Some(parts) = self.parts_if_too_long(id) {
            return self.skip(name, &format!("{parts} items without a tensor, too many to keep as notes"));
        }
        self.ancestors.push(id);
        match &self.pickle.values[id] {
            Value::Sequence(items) => self.items(items, name)?,
            Value::Dict(entries) => self.entries(entries, name)?,
            Value::Call(call) => self.call(call, name)?,
            Value::Opaque(what) => self.skip(name, what)?,
            Value::Persistent(_) => self.skip(name, "a storage")?,
            _ => self.skip(name, "bytes")?,
        }
        self.ancestors.pop();
        Ok(())
    }

    /// How many parts a list or table has, if it is to be left out for its length.
    fn parts_if_too_long(&mut self, id: Id) -> Option<usize> {
        let parts = match &self.pickle.values[id] {
            Value::Sequence(items) => items.len(),
            Value::Dict(entries) => entries.len() / 2,
            Value::Call(call) => call.items.len() + call.entries.len() / 2,
            _ => 0,
        };
        if parts < MANY_PARTS {
            return None;
        }
        let extent = self.extents.of(id, self.ancestors.len());
        (!extent.has_tensors && self.spelled.saturating_add(extent.bytes) > NOTE_BYTES).then_some(parts)
    }

    /// The text of a value that has no parts.
    fn plain(&self, id: Id) -> Option<String> {
        Some(match self.pickle.values[id] {
            Value::None => "None".into(),
            Value::Bool(value) => if value { "True" } else { "False" }.into(),
            Value::Integer(value) => value.to_string(),
            Value::Float(value) => format!("{value:?}"),
            Value::Text(text) => String::from_utf8_lossy(text).into(),
            Value::Global(module, name) => format!("{}.{}", module.escape_ascii(), name.escape_ascii()),
            Value::Call(ref call) => numpy::scalar(self.pickle, call)?,
            _ => return None,
        })
    }

    /// Plain values as one note, if they all are.
    fn list(&mut self, items: &[Id]) -> Result<Option<String>> {
        let mut texts = String::new();
        for (index, &item) in items.iter().enumerate() {
            let Some(text) = self.plain(item) else { return Ok(None) };
            self.spend(text.len() + ITEM_BYTES)?;
            texts.extend([if index > 0 { ", " } else { "" }, &text]);
        }
        Ok(Some(format!("[{texts}]")))
    }

    fn items(&mut self, items: &[Id], name: &str) -> Result<()> {
        match self.list(items)? {
            Some(note) => self.note(name, note),
            None => {
                items.iter().enumerate().try_for_each(|(index, &id)| self.visit(id, &join(name, &index.to_string())))
            }
        }
    }

    fn entries(&mut self, entries: &[Id], name: &str) -> Result<()> {
        for (index, &[key, value]) in entries.as_chunks().0.iter().enumerate() {
            let key = match self.pickle.sequence(key) {
                Some(parts) => self.list(parts)?,
                None => self.plain(key),
            };
            self.visit(value, &join(name, &key.unwrap_or_else(|| format!("#{index}"))))?;
        }
        Ok(())
    }

    fn call(&mut self, call: &'a Call, name: &str) -> Result<()> {
        let pickle = self.pickle;
        let mut function = call.function;
        let mut arguments = pickle.sequence(call.arguments).unwrap_or_default();
        // A tensor of a subclass, or with attributes: the function, the class, and the function's arguments.
        if let (Some((b"torch._tensor", b"_rebuild_from_type" | b"_rebuild_from_type_v2")), &[inner, _, rest, ..]) =
            (pickle.global(function), arguments)
        {
            (function, arguments) = (inner, pickle.sequence(rest).unwrap_or_default());
        }
        match (pickle.global(function).unwrap_or_default(), arguments) {
            ((b"torch._utils", kind @ (b"_rebuild_tensor" | b"_rebuild_tensor_v2" | b"_rebuild_tensor_v3")), _) => {
                let tensor = self.storages.tensor(pickle, or_alone(name), arguments, kind.ends_with(b"3"));
                self.tensor(name, self.place.or_lacking(tensor)?)
            }
            ((b"torch._utils", b"_rebuild_parameter" | b"_rebuild_parameter_with_state"), &[data, ..])
            | ((b"torch.nn.parameter", b"Parameter"), &[data, ..])
            | ((b"torch", b"Size") | (b"builtins" | b"__builtin__", b"set"), &[data]) => self.visit(data, name),
            ((b"torch._utils", kind), _) if kind.starts_with(b"_rebuild_") => {
                let kind = kind[..kind.len().min(64)].escape_ascii();
                self.tensor(name, Err(format!("it is not a dense tensor with values: it needs {kind}")))
            }
            ((b"collections", b"OrderedDict"), _) => {
                // Python 2 passed the entries as a list of pairs.
                for &pair in arguments.first().and_then(|&pairs| pickle.sequence(pairs)).unwrap_or_default() {
                    self.spend(VALUE_BYTES)?;
                    self.entries(pickle.sequence(pair).unwrap_or_default(), name)?;
                }
                self.entries(&call.entries, name)
            }
            _ if !call.entries.is_empty() => self.entries(&call.entries, name),
            _ if !call.items.is_empty() => self.items(&call.items, name),
            _ => match call.state.map(|state| &pickle.values[state]) {
                Some(Value::Dict(fields)) => self.object(fields, name),
                // A named tuple of tensors, say.
                _ if arguments.iter().take(16).any(|&id| self.is_tensor(id)) => self.items(arguments, name),
                _ => self.skip(name, &format!("a call of {}", self.plain(function).as_deref().unwrap_or("a class"))),
            },
        }
    }

    fn is_tensor(&self, id: Id) -> bool {
        let from_torch = |call: &Call| matches!(self.pickle.global(call.function), Some((b"torch._utils", _)));
        matches!(&self.pickle.values[id], Value::Call(call) if from_torch(call))
    }

    /// A module gives the names of its `state_dict`, and any other object those of its fields.
    fn object(&mut self, fields: &[Id], name: &str) -> Result<()> {
        self.spend(fields.len())?;
        let pickle = self.pickle;
        let holds_state = |&&[key, _]: &&[Id; 2]| pickle.text(key).is_some_and(|key| MODULE_FIELDS.contains(&key));
        let mut parts = fields.as_chunks().0.iter().filter(holds_state).peekable();
        if parts.peek().is_none() {
            self.entries(fields, name)
        } else {
            parts.try_for_each(|&[_, id]| self.visit(id, name))
        }
    }

    fn tensor(&mut self, name: &str, tensor: Result<Tensor, String>) -> Result<()> {
        let name = or_alone(name);
        let is_taken = self.archive.tensors.contains_key(name) || self.archive.unloaded.contains_key(name);
        require!(self.place, !is_taken, "two tensors are named {name:?}");
        self.archive.add(name, tensor);
        Ok(())
    }

    fn skip(&mut self, name: &str, why: &str) -> Result<()> {
        self.note(name, format!("(not loaded: {why})"))
    }

    fn note(&mut self, name: &str, note: String) -> Result<()> {
        self.spend(note.len())?;
        self.archive.metadata.insert(or_alone(name).into(), note);
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spelled = self.spelled.saturating_add(bytes);
        let most = self.pickle.len.saturating_mul(MAX_RATIO).saturating_add(2 * NOTE_BYTES);
        require!(self.place, self.spelled <= most, "its names and notes come to more than {most} bytes");
        Ok(())
    }
}

fn or_alone(name: &str) -> &str {
    if name.is_empty() { ALONE } else { name }
}

fn join(path: &str, name: &str) -> String {
    if path.is_empty() { name.into() } else { format!("{path}.{name}") }
}
