//! Operators on bits. Those that reinterpret or pack them have no form in tensor ops, and so run on the host.

use gannet_core::{BlockFormat, Dtype, QuantizedMatrix, Result, Tensor, ir};

use super::Operator::{Computes, Plain, Values};
use super::{Table, axis_of, cat, length, lengths, moved, product, reshaped};
use crate::call::Call;
use crate::host;
use crate::kind::Kind;
use crate::program::{Value, missing};

pub(super) const OPERATORS: Table = &[
    ("BitwiseAnd", Computes(|call| bitwise(call, Tensor::bit_and))),
    ("BitwiseOr", Computes(|call| bitwise(call, Tensor::bit_or))),
    ("BitwiseXor", Computes(|call| bitwise(call, Tensor::bit_xor))),
    ("BitwiseNot", Computes(complement)),
    ("BitShift", Computes(shift)),
    ("BitCast", Values(bit_cast)),
    ("Pack", Values(pack)),
    ("Unpack", Plain(unpack)),
    ("DequantizePacked", Plain(dequantize_blocks)),
];

fn bitwise(call: &Call, combine: fn(&Tensor, &Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let (a, b) = (call.tensor(0)?, call.tensor(1)?);
    if (a.dtype(), b.dtype()) == (Dtype::Bool, Dtype::Bool) {
        return combine(&a.cast(Dtype::U8)?, &b.cast(Dtype::U8)?)?.cast(Dtype::Bool);
    }
    combine(&a, &b)
}

fn complement(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    if x.dtype() == Dtype::Bool { x.not() } else { x.bit_not() }
}

fn shift(call: &Call) -> Result<Tensor> {
    call.attribute("direction").ok_or_else(|| missing("direction"))?;
    let is_left = call.choice("direction", &["LEFT", "RIGHT"])? == "LEFT";
    bitwise(call, if is_left { Tensor::shift_left } else { Tensor::shift_right })
}

fn bit_cast(call: &Call) -> Result<Vec<Value>> {
    let x = call.tensor(0)?;
    let from = call.kind_at(0)?;
    let to = call.kind("to")?.ok_or_else(|| missing("to"))?;
    require!(from.bits() == to.bits(), Dtype, "{} and {} differ in size", from.name(), to.name());
    require!(
        from.bits() >= 8 && !matches!(from, Kind::Float(_)),
        Unsupported,
        "the bits of {} cannot be read",
        from.name()
    );
    let packed = call.observed(&x.detach())?.to_contiguous()?;
    let elements = ir::array(crate::INTERNAL, &packed)?.as_bytes().chunks_exact(x.dtype().size_of());
    let bytes: Vec<u8> = elements.flat_map(|element| &element[..from.bits() as usize / 8]).copied().collect();
    Ok(vec![Value::Tensor(to.decode(x.shape(), &bytes)?.to(x.device())?, to)])
}

/// Codes below `radix`, of which each `group` make one number of `width` bits.
struct Packing {
    radix: u64,
    group: usize,
    width: usize,
}

impl Packing {
    fn of(call: &Call) -> Result<Self> {
        let (radix, group) = match call.optional_int("bits")? {
            Some(bits) => (1 << bits.clamp(0, 9), 1),
            None => (call.count("radix", None)? as u64, call.count("group_size", None)?),
        };
        let numbers =
            radix.checked_pow(group as u32).filter(|&numbers| (2..=256).contains(&radix) && numbers < 1 << 63);
        let numbers =
            numbers.ok_or_else(|| fault!(Domain, "groups of {group} codes below {radix} cannot be packed"))?;
        Ok(Self { radix, group, width: (numbers - 1).ilog2() as usize + 1 })
    }

    fn words(&self, codes: usize, word_bits: usize) -> usize {
        product(&[codes.div_ceil(self.group), self.width]).div_ceil(word_bits)
    }
}

/// The first input with each row along the node's axis replaced by `len(its length)` results of `element(row, place)`.
fn map_rows(
    call: &Call,
    len: impl Fn(usize) -> Result<usize>,
    element: impl Fn(&[i64], usize) -> i64,
) -> Result<Tensor> {
    let x = call.tensor(0)?;
    let axis = axis_of(call.int("axis", -1)?, x.rank())?;
    let last = x.rank() - 1;
    let rows = moved(&x, axis, last)?;
    let old = x.shape()[axis];
    let elements = call.on_host::<i64>(&rows)?;
    let new = len(old)?;
    let mapped = host::table(&[&rows.shape()[..last], &[new]].concat(), |place| {
        element(&elements[place / new * old..][..old], place % new)
    })?;
    moved(&mapped.to(x.device())?, last, axis)
}

fn pack(call: &Call) -> Result<Vec<Value>> {
    let packing = Packing::of(call)?;
    let kind = call.kind("output_type")?.unwrap_or(Kind::Native(Dtype::U8));
    let Packing { radix, group, width } = &packing;
    let word_bits = kind.bits() as usize;
    require!(matches!(kind.name(), "uint8" | "uint32"), Dtype, "words are uint8 or uint32, not {}", kind.name());
    let word = |codes: &[i64], word: usize| {
        let bit = |place: usize| {
            let digits = codes.chunks(*group).nth(place / width).unwrap_or_default();
            digits.iter().rfold(0u64, |number, &digit| number.wrapping_mul(*radix).wrapping_add(digit as u64))
                >> (place % width)
                & 1
        };
        (0..word_bits).map(|place| bit(word * word_bits + place) << place).sum::<u64>() as i64
    };
    Ok(vec![Value::Tensor(
        map_rows(call, |codes| Ok(packing.words(codes, word_bits)), word)?.cast(kind.dtype())?,
        kind,
    )])
}

fn unpack(call: &Call) -> Result<Tensor> {
    let packing = Packing::of(call)?;
    let count = length(call.read_one(1)?)?;
    let word_bits = call.kind_at(0)?.bits() as usize;
    let Packing { radix, group, width } = packing;
    let len = |words: usize| {
        require!(words == packing.words(count, word_bits), Shape, "{words} words do not hold {count} codes");
        Ok(count)
    };
    let code = |words: &[i64], code: usize| {
        let bit = |place: usize| words[place / word_bits] as u64 >> (place % word_bits) & 1;
        let number: u64 = (0..width).map(|place| bit(code / group * width + place) << place).sum();
        (number / radix.pow((code % group) as u32) % radix) as i64
    };
    map_rows(call, len, code)?.cast(Dtype::U8)
}

fn dequantize_blocks(call: &Call) -> Result<Tensor> {
    let name = call.text("format", "")?;
    let shape = lengths(call.ints("shape")?.ok_or_else(|| missing("shape"))?)?;
    // A block of `q8_1` is one of `q8_0` with the two bytes of its sum after the two of its scale.
    let (own, spare) = match name.strip_prefix("gguf:").unwrap_or_default() {
        "q8_1" => ("q8_0", 2),
        own => (own, 0),
    };
    let format = BlockFormat::ALL.iter().find(|format| format.name() == own);
    let &format = format.ok_or_else(|| fault!(Unsupported, "the format {name:?} is not supported"))?;
    let bytes = call.observed(&call.tensor(0)?)?;
    let size = format.block_bytes() + spare;
    let count = product(&shape) / format.block_len();
    let fits = product(&shape).is_multiple_of(format.block_len()) && product(&[count, size]) == bytes.numel();
    require!(fits, Shape, "{} bytes of {name} do not hold {shape:?}", bytes.numel());
    let blocks = reshaped(&bytes, &[count, size])?;
    let blocks = cat(&[blocks.narrow(1, 0, 2)?, blocks.narrow(1, 2 + spare, size - 2 - spare)?], 1)?;
    let values = if count == 0 { blocks } else { QuantizedMatrix::from_blocks(&blocks, format)?.dequantize()? };
    let values = reshaped(&values, &shape)?;
    values.cast(call.kind("output_dtype")?.map_or(Dtype::F32, Kind::dtype))?.to(call.device())
}
