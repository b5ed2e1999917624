//! Python's pickle format, read as data. What Python would import or call is only written down.

use std::collections::{HashMap, TryReserveError};

use gannet_core::{Error, ErrorKind};

use crate::file::Place;

/// A pickle may have this many instructions, and one more for each byte of its file. Only compression can pass that.
const FREE_INSTRUCTIONS: usize = 1 << 22;

/// A value's place in [`Pickle::values`]. Values share parts, and may contain themselves.
pub(super) type Id = usize;

pub(super) enum Value<'a> {
    None,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    /// Something that is never looked into, by its description.
    Opaque(&'static str),
    /// A list, tuple or set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A module, and a name in it.
    Global(&'a [u8], &'a [u8]),
    /// A reference to data outside the pickle.
    Persistent(Id),
    Call(Box<Call>),
}

/// A call that Python would make, and what it would then put into the result.
pub(super) struct Call {
    pub function: Id,
    pub arguments: Id,
    /// Keys and values in turn.
    pub entries: Vec<Id>,
    pub items: Vec<Id>,
    pub state: Option<Id>,
}

pub(super) struct Pickle<'a> {
    pub values: Vec<Value<'a>>,
    pub root: Id,
    /// The bytes that it takes in its file, at most.
    pub len: usize,
}

/// Why a pickle cannot be read.
pub(super) enum Fault {
    Truncated,
    Corrupt(&'static str),
    /// It has more than so many instructions.
    TooLong(usize),
    OutOfMemory,
}

const MISSING: Fault = Fault::Corrupt("a value is missing");

impl Fault {
    pub fn at(self, place: Place) -> Error {
        match self {
            Self::Truncated => place.malformed("the pickle is truncated or corrupt: it ends early"),
            Self::Corrupt(cause) => place.malformed(format_args!("the pickle is truncated or corrupt: {cause}")),
            Self::TooLong(most) => place.malformed(format_args!("the pickle has more than {most} instructions")),
            Self::OutOfMemory => place.error(ErrorKind::OutOfMemory, "the pickle's values could not be allocated"),
        }
    }
}

impl<'a> Pickle<'a> {
    /// Reads one pickle off the front of `input`, which comes from a file of `file_len` bytes.
    pub fn parse(input: &mut &'a [u8], file_len: usize) -> Result<Self, Fault> {
        let given = input.len();
        let most = FREE_INSTRUCTIONS.saturating_add(file_len);
        let mut machine =
            Machine { input, values: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
        for _ in 0..most {
            machine.make_room().map_err(|_| Fault::OutOfMemory)?;
            match machine.array()? {
                [b'.'] => {
                    let len = file_len.min(given - machine.input.len());
                    return Ok(Self { root: machine.pop()?, values: machine.values, len });
                }
                [code] => machine.run(code)?,
            }
        }
        Err(Fault::TooLong(most))
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Value::Sequence(items) = &self.values[id] { Some(items) } else { None }
    }

    pub fn text(&self, id: Id) -> Option<&'a [u8]> {
        if let Value::Text(text) = self.values[id] { Some(text) } else { None }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        if let Value::Integer(value) = self.values[id] { value.try_into().ok() } else { None }
    }

    pub fn global(&self, id: Id) -> Option<(&'a [u8], &'a [u8])> {
        if let Value::Global(module, name) = self.values[id] { Some((module, name)) } else { None }
    }
}

type Step<T = ()> = Result<T, Fault>;

struct Machine<'a, 'b> {
    input: &'b mut &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a, '_> {
    /// For one more instruction.
    fn make_room(&mut self) -> Result<(), TryReserveError> {
        self.values.try_reserve(1)?;
        self.stack.try_reserve(1)?;
        self.marks.try_reserve(1)?;
        self.memo.try_reserve(1)
    }

    /// The codes and their meanings are listed in Python's `pickletools`.
    fn run(&mut self, code: u8) -> Step {
        let value = match code {
            // The protocol, a frame's length, and Python 2's and 3's other bookkeeping.
            0x80 => return self.take(1).map(drop),
            0x95 => return self.take(8).map(drop),
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'0' => return self.pop().map(drop),
            b'1' => return self.marked().map(drop),
            b'2' => return self.top().map(|id| self.stack.push(id)),
            b'q' | b'r' | 0x94 => {
                let key = if code == 0x94 { self.memo.len() } else { self.unsigned(if code == b'q' { 1 } else { 4 })? };
                return self.top().map(|id| _ = self.memo.insert(key, id));
            }
            b'h' | b'j' => {
                let key = self.unsigned(if code == b'h' { 1 } else { 4 })?;
                return self
                    .memo
                    .get(&key)
                    .map(|&id| self.stack.push(id))
                    .ok_or(Fault::Corrupt("it refers to an unknown value"));
            }
            b'a' => return self.last(1).and_then(|items| self.extend(items, false)),
            b'e' | 0x90 => return self.marked().and_then(|items| self.extend(items, false)),
            b's' => return self.last(2).and_then(|entries| self.extend(entries, true)),
            b'u' => return self.marked().and_then(|entries| self.extend(entries, true)),
            b'b' => {
                let state = self.pop()?;
                let target = self.top()?;
                let Value::Call(call) = &mut self.values[target] else {
                    return Err(Fault::Corrupt("a plain value is given a state"));
                };
                call.state = Some(state);
                return Ok(());
            }
            b'N' => Value::None,
            0x88 | 0x89 => Value::Bool(code == 0x88),
            b'K' => Value::Integer(self.unsigned(1)? as i128),
            b'M' => Value::Integer(self.unsigned(2)? as i128),
            b'J' => integer(self.take(4)?),
            0x8a => integer(self.counted(1)?),
            0x8b => integer(self.counted(4)?),
            b'I' | b'L' => match self.line()? {
                flag @ (b"00" | b"01") => Value::Bool(flag == b"01"),
                digits => {
                    let value = str::from_utf8(digits).ok().and_then(|text| text.trim_end_matches('L').parse().ok());
                    value.map_or(Value::Opaque("a long integer"), Value::Integer)
                }
            },
            b'G' => Value::Float(f64::from_be_bytes(self.array()?)),
            b'U' | 0x8c => Value::Text(self.counted(1)?),
            b'T' | b'X' => Value::Text(self.counted(4)?),
            0x8d => Value::Text(self.counted(8)?),
            b'C' => self.bytes(1)?,
            b'B' => self.bytes(4)?,
            0x8e | 0x96 => self.bytes(8)?,
            b')' | b']' | 0x8f => Value::Sequence(Vec::new()),
            0x85..=0x87 => Value::Sequence(self.last((code - 0x84).into())?),
            b't' | b'l' | 0x91 => Value::Sequence(self.marked()?),
            b'}' => Value::Dict(Vec::new()),
            b'd' => Value::Dict(self.marked()?),
            b'c' => Value::Global(self.line()?, self.line()?),
            0x93 => {
                let name = self.pop()?;
                let module = self.pop()?;
                match (&self.values[module], &self.values[name]) {
                    (Value::Text(module), Value::Text(name)) => Value::Global(module, name),
                    _ => return Err(Fault::Corrupt("a name is not text")),
                }
            }
            b'Q' => Value::Persistent(self.pop()?),
            b'R' | 0x81 | 0x92 => {
                let parts = self.last(if code == 0x92 { 3 } else { 2 })?;
                let function = parts[0];
                let arguments = parts[1];
                Value::Call(Box::new(Call { function, arguments, entries: Vec::new(), items: Vec::new(), state: None }))
            }
            _ => return Err(Fault::Corrupt("it has an unknown instruction")),
        };
        self.stack.push(self.values.len());
        self.values.push(value);
        Ok(())
    }

    fn take(&mut self, len: usize) -> Step<&'a [u8]> {
        self.input.split_off(..len).ok_or(Fault::Truncated)
    }

    fn array<const N: usize>(&mut self) -> Step<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|index| bytes[index]))
    }

    fn unsigned(&mut self, size: usize) -> Step<usize> {
        Ok(self.take(size)?.iter().rfold(0usize, |value, &byte| value.saturating_mul(256).saturating_add(byte.into())))
    }

    /// As many bytes as a number of `size` bytes before them says.
    fn counted(&mut self, size: usize) -> Step<&'a [u8]> {
        self.unsigned(size).and_then(|len| self.take(len))
    }

    fn bytes(&mut self, size: usize) -> Step<Value<'a>> {
        self.counted(size).map(Value::Bytes)
    }

    fn line(&mut self) -> Step<&'a [u8]> {
        let len = self.input.iter().position(|&byte| byte == b'\n').ok_or(Fault::Truncated)?;
        Ok(&self.take(len + 1)?[..len])
    }

    fn top(&self) -> Step<Id> {
        self.stack.last().copied().ok_or(MISSING)
    }

    fn pop(&mut self) -> Step<Id> {
        self.stack.pop().ok_or(MISSING)
    }

    fn last(&mut self, count: usize) -> Step<Vec<Id>> {
        self.stack.len().checked_sub(count).map(|start| self.stack.drain(start..).collect()).ok_or(MISSING)
    }

    fn marked(&mut self) -> Step<Vec<Id>> {
        let count = self.marks.pop().and_then(|start| self.stack.len().checked_sub(start));
        self.last(count.ok_or(Fault::Corrupt("a mark is missing"))?)
    }

    /// Adds items, or keys and values, to the container on top.
    fn extend(&mut self, parts: Vec<Id>, keyed: bool) -> Step {
        if keyed && parts.len() % 2 == 1 {
            return Err(Fault::Corrupt("a key has no value"));
        }
        let target = self.top()?;
        match (&mut self.values[target], keyed) {
            (Value::Sequence(held), false) | (Value::Dict(held), true) => held.extend(parts),
            (Value::Call(call), false) => call.items.extend(parts),
            (Value::Call(call), true) => call.entries.extend(parts),
            _ => return Err(Fault::Corrupt("something is added to what is no container")),
        }
        Ok(())
    }
}

/// From little-endian two's complement.
fn integer(bytes: &[u8]) -> Value<'static> {
    let sign = if bytes.last().is_some_and(|&byte| byte >= 0x80) { -1 } else { 0 };
    match bytes.len() {
        ..=16 => Value::Integer(bytes.iter().rfold(sign, |value, &byte| value << 8 | i128::from(byte))),
        _ => Value::Opaque("a long integer"),
    }
}
