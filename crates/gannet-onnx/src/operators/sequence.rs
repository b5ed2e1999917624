//! Sequences and optionals, which exist only between nodes.

use std::sync::Arc;

use gannet_core::Result;

use super::Operator::{Plain, Values};
use super::control::gathered;
use super::{IDENTITY, Table, axis_of, cat, length, lengths, stack};
use crate::call::Call;
use crate::host;
use crate::program::{Value, missing};

/// The most tensors in a sequence.
const LONGEST: usize = 1 << 16;

pub(super) const OPERATORS: Table = &[
    ("SequenceEmpty", Values(|_| Ok(vec![sequence(Vec::new())?]))),
    ("SequenceConstruct", Values(|call| Ok(vec![sequence(call.values.to_vec())?]))),
    ("SequenceLength", Plain(|call| host::scalar(items(call)?.len() as i64))),
    ("SequenceAt", Values(|call| Ok(vec![items(call)?[position(call, 1, 0)?].clone()]))),
    ("SequenceInsert", Values(insert)),
    ("SequenceErase", Values(erase)),
    ("SequenceMap", Values(map)),
    ("SplitToSequence", Values(split)),
    ("ConcatFromSequence", Values(concat)),
    ("Optional", Values(|call| Ok(vec![call.values.first().cloned().unwrap_or(Value::Nothing)]))),
    ("OptionalHasElement", Plain(|call| host::scalar(call.has(0)))),
    ("OptionalGetElement", IDENTITY),
];

fn sequence(items: Vec<Value>) -> Result<Value> {
    require!(items.len() <= LONGEST, Shape, "a sequence has more than {LONGEST} tensors");
    items.iter().try_for_each(|item| item.tensor().map(drop))?;
    Ok(Value::Sequence(Arc::new(items)))
}

fn items<'a>(call: &'a Call) -> Result<&'a [Value]> {
    match call.value(0)? {
        Value::Sequence(items) => Ok(items),
        _ => Err(fault!(Format, "input 0 is not a sequence")),
    }
}

/// The position that input `index` gives, or else the last. With `spare` places it can lie past the end.
fn position(call: &Call, index: usize, spare: i64) -> Result<usize> {
    let len = items(call)?.len() as i64;
    let given = call.read_one_or(index, len + spare - 1)?;
    require!((-len..len + spare).contains(&given), Index, "position {given} is outside a sequence of {len}");
    Ok((if given < 0 { given + len } else { given }) as usize)
}

fn insert(call: &Call) -> Result<Vec<Value>> {
    let (before, after) = items(call)?.split_at(position(call, 2, 1)?);
    Ok(vec![sequence([before, std::slice::from_ref(call.value(1)?), after].concat())?])
}

fn erase(call: &Call) -> Result<Vec<Value>> {
    let (before, after) = items(call)?.split_at(position(call, 1, 0)?);
    Ok(vec![sequence([before, &after[1..]].concat())?])
}

fn map(call: &Call) -> Result<Vec<Value>> {
    let body = call.subgraph("body")?;
    let len = items(call)?.len();
    call.interpreter.iterate(len as u64)?;
    let mut results = vec![Vec::new(); body.outputs.len()];
    for index in 0..len {
        let argument = |value: &Value| match value {
            Value::Sequence(items) if items.len() == len => Ok(items[index].clone()),
            Value::Sequence(_) => Err(fault!(Shape, "its sequences differ in length")),
            _ => Ok(value.clone()),
        };
        let outputs = call.interpreter.graph(body, call.values.iter().map(argument).collect::<Result<_>>()?)?;
        results.iter_mut().zip(outputs).for_each(|(result, output)| result.push(output));
    }
    results.into_iter().map(sequence).collect()
}

fn split(call: &Call) -> Result<Vec<Value>> {
    let x = call.tensor(0)?;
    let axis = axis_of(call.int("axis", 0)?, x.rank())?;
    let sizes = if call.has(1) && call.value(1)?.tensor()?.rank() > 0 {
        lengths(&call.read(1)?)?
    } else {
        let len = x.shape()[axis];
        let size = length(call.read_one_or(1, 1)?)?.max(1);
        (0..len).step_by(size).take(LONGEST + 1).map(|start| size.min(len - start)).collect()
    };
    require!(sizes.len() <= LONGEST, Shape, "a sequence has more than {LONGEST} tensors");
    let keeps = call.has(1) || call.flag("keepdims", true)?;
    let item = |part: gannet_core::Tensor| {
        Ok(call.values[0].lend_kind(if keeps { part } else { part.squeeze(axis as isize)? }))
    };
    Ok(vec![sequence(x.split(axis as isize, &sizes)?.into_iter().map(item).collect::<Result<_>>()?)?])
}

fn concat(call: &Call) -> Result<Vec<Value>> {
    let items = items(call)?;
    let axis = call.optional_int("axis")?.ok_or_else(|| missing("axis"))?;
    let first = items.first().ok_or_else(|| fault!(Shape, "the sequence is empty"))?;
    let parts = gathered(items)?;
    let joined = if call.flag("new_axis", false)? {
        stack(&parts, axis_of(axis, parts[0].rank() + 1)?)?
    } else {
        cat(&parts, axis_of(axis, parts[0].rank())?)?
    };
    Ok(vec![first.lend_kind(joined)])
}
