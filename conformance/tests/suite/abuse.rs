//! Seeded calls with wrong ranks, axes, dtypes and attributes, and with empty and huge sizes.
//!
//! A size is either tiny or far beyond any memory, so every call has to end at once. `ROUNDS=n` makes more of them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use conformance::array::{Array, FLOATS, Number, WHOLES};
use conformance::call::Attrs;
use conformance::evaluate::{caught, refs};
use conformance::sample::{Operand, Random};
use conformance::{Call, Record};
use gannet::{Dtype, ErrorKind, Result, Tensor, grad};
use serde_json::{Value, json};

use crate::point::{LAYOUTS, records, report};

const HUGE: usize = 1 << 44;

fn hostile_attr(name: &str, value: &mut Value, random: &mut Random) {
    match value {
        Value::Array(items) => match (random.below(8), items.len()) {
            (0, _) => items.clear(),
            (1, _) => _ = items.pop(),
            (2, 1..) => items.push(random.pick(items)),
            (3, 1..) => *items = vec![random.pick(items); 8 + random.below(2)],
            (_, 0) => items.push(json!(0)),
            (_, len) => hostile_attr(name, &mut items[random.below(len)], random),
        },
        Value::Bool(flag) => *flag = !*flag,
        Value::String(_) if name == "dtype" => *value = json!(any_dtype(random).name()),
        Value::String(text) => {
            let at = text.floor_char_boundary(random.below(text.len() + 1));
            let end = text.ceil_char_boundary((at + random.below(3)).min(text.len()));
            text.replace_range(at..end, random.pick(&["", ",", "->", "...", ".", "ii", "é", "abcdefghk"]));
        }
        Value::Number(number) if number.is_f64() => {
            *value =
                random.pick(json!([0, -1.0, 0.5, 1e-320, 1e300, -1e300, "nan", "inf", "-inf"]).as_array().unwrap());
        }
        _ if name == "order" => *value = json!(random.pick(&[0, 1, -1, 200, 100_000, i32::MAX, i32::MIN])),
        _ => {
            let values = json!([0, 0, 1, 2, 3, 8, 9, 64, -1, -2, -9, HUGE, isize::MIN, isize::MAX, usize::MAX, null]);
            *value = random.pick(values.as_array().unwrap());
        }
    }
}

fn any_dtype(random: &mut Random) -> Dtype {
    random.pick(&[&FLOATS[..], &WHOLES].concat())
}

/// Spoils shapes alike in all operands, which gets past the checks that they agree.
fn hostile_lengths(operands: &mut [Option<Operand>], random: &mut Random) {
    let mut lengths: Vec<&mut usize> = operands.iter_mut().flatten().flat_map(|operand| &mut operand.shape).collect();
    if !lengths.is_empty() {
        let (old, new) = (*lengths[random.below(lengths.len())], random.pick(&[0, 0, 1, HUGE, HUGE, 1 << 58]));
        lengths.iter_mut().filter(|len| ***len == old).for_each(|len| **len = new);
    }
}

fn hostile_operand(operand: &mut Operand, random: &mut Random) {
    let (rank, len) = (operand.shape.len(), random.pick(&[0, 1, 2, 3, HUGE]));
    match random.below(6) {
        0 => operand.dtype = Some(any_dtype(random)),
        1 => operand.shape = (0..random.below(9)).map(|_| random.pick(&[0, 1, 1, 2, 2, 3])).collect(),
        2 => operand.shape.truncate(random.below(rank + 1)),
        3 => operand.shape = [vec![1; 8usize.saturating_sub(rank)], operand.shape.clone()].concat(),
        4 if rank > 0 => operand.shape[random.below(rank)] = len,
        _ => operand.shape.insert(random.below(rank + 1), len),
    }
}

/// Huge axes are broadcast. It fails if the shape is not one that a tensor can have.
fn tensor(operand: &Operand, dtype: Dtype, record: &Record, random: &mut Random) -> Result<Tensor> {
    let mut stored = operand.clone();
    stored.shape.iter_mut().filter(|len| **len >= HUGE).for_each(|len| *len = 1);
    let mut array: Array = stored.draw(dtype, record.domain, random);
    if !array.values.is_empty() && random.below(4) == 0 {
        let value = if array.dtype.is_float() {
            Number::Float(random.pick(&[f64::NAN, f64::INFINITY, f64::MIN, 0.0, -1.0, 1e15, 1e30, 1e-310]))
        } else {
            Number::Whole(random.pick(&[i64::MIN, i64::MAX, i32::MIN.into(), i32::MAX.into(), -1, 0, 99]))
        };
        let (first, len) = (random.below(array.values.len()), random.pick(&[1, usize::MAX]));
        array.values.iter_mut().skip(first).take(len).for_each(|element| *element = value);
    }
    array.tensor(random.pick(&LAYOUTS))?.broadcast_to(&operand.shape)
}

fn hostile_call(record: &Record, random: &mut Random) -> Result<(Vec<Option<Tensor>>, Attrs)> {
    let mut sample = random.pick(&record.small);
    for _ in 0..=random.below(3) {
        let (operands, attrs) = (sample.args.len(), sample.attrs.len());
        match random.below(3) {
            0 if attrs > 0 => {
                let (name, value) = sample.attrs.iter_mut().nth(random.below(attrs)).unwrap();
                hostile_attr(name, value, random);
            }
            1 if operands > 0 => {
                sample.args[random.below(operands)].iter_mut().for_each(|x| hostile_operand(x, random))
            }
            _ => hostile_lengths(&mut sample.args, random),
        }
    }
    let dtype = if random.below(3) == 0 { any_dtype(random) } else { Dtype::F32 };
    let args = sample.args.iter().map(|arg| arg.as_ref().map(|arg| tensor(arg, dtype, record, random)).transpose());
    Ok((args.collect::<Result<_>>()?, sample.attrs))
}

/// Calls the op. If it succeeds it is differentiated too, and otherwise the error must name it.
fn survive(record: &Record, args: &[Option<Tensor>], attrs: &Attrs) -> Result<(), String> {
    if let Err(error) = (record.call)(&Call { args, attrs }) {
        let names = [record.name.trim_end_matches("_with"), record.name, "malformed call"];
        let is_own = names.iter().chain(&record.covers).any(|&name| name == error.op());
        // Running out of room is put down to the step that did.
        let excused = is_own || error.kind() == ErrorKind::OutOfMemory || error.message().contains("can be addressed");
        return if excused { Ok(()) } else { Err(format!("the error names another op: {error}")) };
    }
    let args: Vec<_> = args.iter().map(|arg| arg.as_ref().map(Tensor::with_requires_grad)).collect();
    let leaves: Vec<_> = args.iter().flatten().filter(|arg| arg.requires_grad()).cloned().collect();
    for output in (record.call)(&Call { args: &args, attrs }).iter().flatten() {
        _ = output.sum(None, false).and_then(|loss| grad(&loss, &refs(&leaves)));
    }
    Ok(())
}

/// The first failure of `record`. `current` always describes the call in progress.
fn abuse(record: &Record, current: &Mutex<String>) -> Option<String> {
    let rounds = std::env::var("ROUNDS").map_or(500, |rounds| rounds.parse().expect("ROUNDS is a number"));
    let mut random = Random::of(record.name);
    (0..rounds).find_map(|_| {
        let (args, attrs) = hostile_call(record, &mut random).ok()?;
        let tensors: Vec<_> = args.iter().flatten().map(|x| format!("{}{:?}", x.dtype(), x.shape())).collect();
        let call = format!("{} on {} {}", record.name, tensors.join(" "), json!(attrs));
        current.lock().unwrap().clone_from(&call);
        caught(|| survive(record, &args, &attrs)).flatten().err().map(|cause| format!("{call}: {cause}"))
    })
}

#[test]
fn no_call_panics_or_hangs() {
    let run = |record: &'static Record| {
        let (current, (done, result)) = (Arc::new(Mutex::default()), std::sync::mpsc::channel());
        let shared = Arc::clone(&current);
        std::thread::spawn(move || done.send(abuse(record, &shared)));
        // Patience is counted in naps rather than read from a clock, so a suspended process does not run out of it.
        let (mut seen, mut naps) = (String::new(), 0);
        while naps < 100 {
            if let Ok(failure) = result.recv_timeout(Duration::from_millis(100)) {
                return failure;
            }
            let call = current.lock().unwrap().clone();
            (naps, seen) = (if call == seen { naps + 1 } else { 0 }, call);
        }
        Some(format!("{seen}: it does not end"))
    };
    report(&records().filter_map(run).collect::<Vec<_>>());
}
