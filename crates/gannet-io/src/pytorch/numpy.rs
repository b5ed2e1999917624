//! NumPy's scalars in a pickle, such as the `numpy.float64` of a best loss.

use gannet_core::f16;

use super::pickle::{Call, Id, Pickle, Value};

/// Longer ones are strings of a length that no scalar has in practice, and would be slow where they are shared.
const MAX_BYTES: usize = 4096;

/// The text of the number, truth value or string that `call` makes, if it makes one of NumPy's.
pub(super) fn scalar(pickle: &Pickle, call: &Call) -> Option<String> {
    let (b"numpy.core.multiarray" | b"numpy._core.multiarray", b"scalar") = pickle.global(call.function)? else {
        return None;
    };
    let &[dtype, data] = pickle.sequence(call.arguments)? else { return None };
    let Value::Call(dtype) = &pickle.values[dtype] else { return None };
    let kind = *pickle.text(*pickle.sequence(dtype.arguments)?.first()?)?.first()?;
    let big_endian = pickle.text(*pickle.sequence(dtype.state?)?.get(1)?)? == b">";
    let unsigned = |bytes: &[u8]| {
        let push = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        if big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) }
    };
    let bytes = bytes(pickle, data)?;
    let bits = unsigned(&bytes);
    Some(match (kind, bytes.len()) {
        (b'b', 1) => if bits == 0 { "False" } else { "True" }.into(),
        (b'u', 1..=8) => bits.to_string(),
        (b'i', len @ 1..=8) => {
            let spare = 64 - 8 * len;
            ((bits << spare).cast_signed() >> spare).to_string()
        }
        (b'f', 2) => format!("{:?}", f16::from_bits(bits as u16).to_f32()),
        (b'f', 4) => format!("{:?}", f32::from_bits(bits as u32)),
        (b'f', 8) => format!("{:?}", f64::from_bits(bits)),
        (b'U', _) => bytes.chunks(4).map(|code| char::from_u32(unsigned(code) as u32)).collect::<Option<_>>()?,
        _ => return None,
    })
}

/// Python 2 pickled bytes as a string, and protocol 2 spells them as a call that encodes a text in Latin-1.
fn bytes(pickle: &Pickle, id: Id) -> Option<Vec<u8>> {
    let short = |bytes: &&[u8]| bytes.len() <= MAX_BYTES;
    match &pickle.values[id] {
        Value::Bytes(bytes) | Value::Text(bytes) => Some(*bytes).filter(short).map(Vec::from),
        Value::Call(call) if matches!(pickle.global(call.function)?, (b"_codecs", b"encode")) => {
            let text = pickle.text(*pickle.sequence(call.arguments)?.first()?).filter(short)?;
            str::from_utf8(text).ok()?.chars().map(|character| u8::try_from(character).ok()).collect()
        }
        _ => None,
    }
}
