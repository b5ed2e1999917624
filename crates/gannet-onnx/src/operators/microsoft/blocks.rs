//! Weights of 2, 4 or 8 bits with a scale for each block: `MatMulNBits` and `GatherBlockQuantized`.

use gannet_core::ir::kernels::quantized::{Encoding, Packed, Panels, STRETCH, Scales, Values, from_packed, to_packed};
use gannet_core::ir::{self, Spec};
use gannet_core::ops::quantized::{QuantizedProduct, quantized_product};
use gannet_core::{Device, Dtype, Result, Tensor};

use super::reject_unsupported;
use crate::call::Call;
use crate::kind::Kind;
use crate::operators::Operator::Plain;
use crate::operators::index::take_slices;
use crate::operators::shape::padded_with;
use crate::operators::{Table, axis_of, expect_rank, plus, product, reshaped, unflattened, widened};
use crate::program::{Attribute, Node, Value};
use crate::{INTERNAL, host};

pub(super) const OPERATORS: Table = &[("MatMulNBits", Plain(block_product)), ("GatherBlockQuantized", Plain(gather))];

/// The attributes of a node whose weight has become panels with its scales in them: the scales' type, and whether there
/// were zero points.
const SCALE_TYPE: &str = "packed from scales";
const HAS_ZEROS: &str = "packed with zeros";

/// The accuracy level that lets the input be rounded to bytes.
const BYTE_LEVEL: i64 = 4;

fn bits_of(node: &Node) -> Result<usize> {
    let bits = node.count("bits", Some(4))?;
    require!(matches!(bits, 2 | 4 | 8), Unsupported, "bits is {bits}, not 2, 4 or 8");
    Ok(bits)
}

fn block_of(node: &Node, usual: Option<usize>) -> Result<usize> {
    let block = node.count("block_size", usual)?;
    require!(block >= 16 && block.is_power_of_two(), Domain, "block_size is {block}, not a power of two from 16 up");
    Ok(block)
}

/// The first `count` fields of so many `bits` along the last axis of `bytes`, from the low bits up.
fn fields(bytes: &Tensor, bits: usize, count: usize) -> Result<Tensor> {
    expect_rank(bytes, 1)?;
    require!(bytes.dtype() == Dtype::U8, Dtype, "packed codes are {}, not uint8", bytes.dtype());
    let units = host::table(&[8 / bits], |place| 1i32 << (place * bits))?.to(bytes.device())?;
    let shifted = bytes.cast(Dtype::I32)?.unsqueeze(-1)?.floor_div(&units)?;
    let codes = shifted.rem(&host::number(f64::from(1 << bits), &shifted)?)?;
    let mut shape = bytes.shape().to_vec();
    shape[bytes.rank() - 1] *= 8 / bits;
    reshaped(&codes, &shape)?.narrow(-1, 0, count)
}

/// The reverse of [`fields`], for integers in a matrix.
pub(crate) fn packed_fields(codes: &Tensor, bits: usize) -> Result<Tensor> {
    let len = codes.shape()[1];
    let in_byte = 8 / bits;
    let whole = padded_with(&codes.cast(Dtype::U8)?, 1, [0, (len.next_multiple_of(in_byte) - len) as i64], 0.0)?;
    let apart = unflattened(&whole, 1, &[len.div_ceil(in_byte), in_byte])?;
    let mut bytes = apart.select(2, 0)?;
    for place in 1..in_byte {
        let shifted = apart.select(2, place as isize)?.mul_scalar(f64::from(1 << (place * bits)))?;
        bytes = bytes.add(&shifted)?;
    }
    bytes.to_contiguous()
}

/// The sizes of a `MatMulNBits`.
struct Sizes {
    rows: usize,
    columns: usize,
    bits: usize,
    block: usize,
    /// The blocks in a row.
    blocks: usize,
}

impl Sizes {
    fn of(node: &Node) -> Result<Self> {
        let columns = node.count("K", None)?;
        let block = block_of(node, None)?;
        Ok(Self { rows: node.count("N", None)?, columns, bits: bits_of(node)?, block, blocks: columns.div_ceil(block) })
    }

    fn panels(&self, has_zeros: bool) -> Panels {
        let values = Values::Offset(if has_zeros { 0 } else { 1 << (self.bits - 1) });
        let scales = Scales::Single { block: self.block.min(STRETCH) as u16, has_zeros };
        Panels { encoding: Encoding { bits: self.bits as u32, values, scales }, rows: self.rows, columns: self.columns }
    }

    fn row_bytes(&self) -> usize {
        product(&[self.blocks, self.block / 8, self.bits])
    }

    /// `[rows, blocks]`, from zero points that are packed or are floats.
    fn zeros(&self, given: &Tensor) -> Result<Tensor> {
        let rows = reshaped(given, &[self.rows, given.numel() / self.rows])?;
        if given.dtype().is_float() { Ok(rows) } else { fields(&rows, self.bits, self.blocks) }
    }

    /// The words of the panels that hold these inputs of the node.
    fn pack(&self, codes: &Tensor, scales: &Tensor, zeros: Option<&Tensor>) -> Result<Tensor> {
        let panels = self.panels(zeros.is_some());
        let zeros = match zeros {
            Some(zeros) => host::read::<u8>(&self.zeros(zeros)?)?,
            None => Vec::new(),
        };
        let codes = codes.to_contiguous()?;
        let scales = host::read::<f32>(scales)?;
        let parts =
            Packed { block: self.block, codes: codes.as_slice::<u8>()?, scales: &scales[..], zeros: &zeros[..] };
        let mut words = ir::allocate(INTERNAL, &Spec::packed(INTERNAL, &panels.words(), Dtype::I32)?)?;
        from_packed(&panels, &parts, ir::array_mut(INTERNAL, &mut words)?.into_bytes())
            .map_err(|error| ir::kernel_error(INTERNAL, &[], error))?;
        Ok(words)
    }
}

/// Makes panels of the weight of a `MatMulNBits`, if the kernels can take it and all its parts are among the `constants`.
/// They are to stand at its input 1.
pub(crate) fn pack_blocks(node: &mut Node, constants: &[Option<Value>]) -> Option<Value> {
    let constant = |index: usize| constants[node.input(index)?].as_ref()?.tensor().ok();
    let has_group_index = node.input(4).is_some();
    if node.op != "com.microsoft.MatMulNBits" || has_group_index || node.int("weight_prepacked", 0).ok()? != 0 {
        return None;
    }
    let sizes = Sizes::of(node).ok()?;
    let (codes, scales) = (constant(1)?, constant(2)?);
    let zeros = if node.input(3).is_some() { Some(constant(3)?) } else { None };
    let fits = codes.dtype() == Dtype::U8
        && codes.numel() == product(&[sizes.rows, sizes.row_bytes()])
        && scales.dtype().is_float()
        && scales.numel() == sizes.rows * sizes.blocks
        && zeros.is_none_or(|zeros| zeros.dtype() == Dtype::U8);
    if !fits {
        return None;
    }
    let words = sizes.pack(codes, scales, zeros).ok()?;
    node.attributes.extend([
        (SCALE_TYPE.into(), Attribute::Int(Kind::Native(scales.dtype()).code().into())),
        (HAS_ZEROS.into(), Attribute::Int(zeros.is_some().into())),
    ]);
    // The scales and the zero points are in the panels now.
    for input in node.inputs.iter_mut().take(4).skip(2) {
        *input = None;
    }
    Some(words.into())
}

/// The inputs that [`pack_blocks`] has replaced, each with its place.
pub(crate) fn unpacked_blocks(node: &Node, constants: &[Option<Value>]) -> Result<Vec<(usize, Value)>> {
    let Some(kind) = node.kind(SCALE_TYPE)? else { return Ok(Vec::new()) };
    let Some(words) = node.input(1).and_then(|slot| constants[slot].as_ref()) else { return Ok(Vec::new()) };
    let sizes = Sizes::of(node)?;
    let has_zeros = node.flag(HAS_ZEROS, false)?;
    let words = words.tensor()?.to(Device::Cpu)?;
    let count = sizes.rows * sizes.blocks;
    let (mut scales, mut zeros) = (vec![0.0; count], vec![0; if has_zeros { count } else { 0 }]);
    let memory = ir::array(INTERNAL, &words)?.as_bytes();
    let codes = host::filled(&[sizes.rows, sizes.blocks, sizes.row_bytes() / sizes.blocks], Dtype::U8, |codes| {
        codes.fill(0);
        let mut parts = Packed { block: sizes.block, codes, scales: &mut scales[..], zeros: &mut zeros[..] };
        to_packed(&sizes.panels(has_zeros), memory, &mut parts);
    })?;
    let by_row = |list: Tensor| reshaped(&list, &[sizes.rows, sizes.blocks]);
    let mut inputs = vec![(1, codes.into()), (2, by_row(host::list(&scales)?)?.cast(kind.dtype())?.into())];
    if has_zeros {
        inputs.push((3, packed_fields(&by_row(host::list(&zeros)?)?, sizes.bits)?.into()));
    }
    Ok(inputs)
}

fn block_product(call: &Call) -> Result<Tensor> {
    reject_unsupported(call, &[], &[("weight_prepacked", 0)])?;
    let x = call.tensor(0)?;
    let sizes = Sizes::of(call)?;
    let bias = call.optional(5)?;
    let fits = x.dtype().is_float() && x.shape().last() == Some(&sizes.columns);
    require!(fits, Shape, "the input is {:?} {}, not rows of {} floats", x.shape(), x.dtype(), sizes.columns);
    require!(bias.as_ref().is_none_or(|bias| bias.shape() == [sizes.rows]), Shape, "the bias is not [{}]", sizes.rows);
    if call.attribute(SCALE_TYPE).is_some() {
        let panels = sizes.panels(call.flag(HAS_ZEROS, false)?);
        let op = QuantizedProduct { panels, is_exact: call.int("accuracy_level", 0)? != BYTE_LEVEL };
        return quantized_product(op, &x, &call.tensor(1)?, bias.as_ref());
    }
    let codes = fields(&reshaped(&call.tensor(1)?, &[sizes.rows, sizes.row_bytes()])?, sizes.bits, sizes.columns)?;
    let blocks = match call.optional(4)? {
        Some(listed) => listed.flatten()?.narrow(0, 0, sizes.columns)?,
        None => host::table(&[sizes.columns], |column| (column / sizes.block) as i64)?,
    };
    let scales = take_slices(&reshaped(&widened(&call.tensor(2)?)?, &[sizes.rows, sizes.blocks])?, 1, &blocks)?;
    let zeros = match call.optional(3)? {
        Some(zeros) => take_slices(&sizes.zeros(&zeros)?, 1, &blocks)?.cast(scales.dtype())?,
        None => host::number(f64::from(1 << (sizes.bits - 1)), &scales)?,
    };
    let weight = codes.cast(scales.dtype())?.sub(&zeros)?.mul(&scales)?;
    plus(widened(&x)?.matmul(&weight.t()?)?.cast(x.dtype())?, bias.as_ref())
}

/// Bytes hold several codes along the last axis. Integers of 4 bits are codes themselves.
fn gather(call: &Call) -> Result<Tensor> {
    let (data, index, scales) = (call.tensor(0)?, call.tensor(1)?, call.tensor(2)?);
    let gather_axis = axis_of(call.int("gather_axis", 0)?, data.rank())?;
    let block_axis = axis_of(call.int("quantize_axis", 1)?, data.rank())?;
    let bits = bits_of(call)?;
    let block = block_of(call, Some(128))?;
    let is_packed = data.dtype() == Dtype::U8;
    require!(scales.rank() == data.rank(), Shape, "scales of {:?} do not fit {:?}", scales.shape(), data.shape());
    require!(
        !is_packed || (block_axis + 1 == data.rank() && gather_axis != block_axis),
        Unsupported,
        "bytes need their blocks on the last axis"
    );
    let len = data.shape()[block_axis] * if is_packed { 8 / bits } else { 1 };
    // What is not gathered stays as small as it is, unless the blocks lie along that very axis.
    let gathered_first = |x: &Tensor| {
        if gather_axis == block_axis { Ok(x.clone()) } else { take_slices(x, gather_axis, &index.flatten()?) }
    };
    let unpacked =
        |x: &Tensor, count: usize| if is_packed { fields(&gathered_first(x)?, bits, count) } else { gathered_first(x) };
    let spread = |x: Tensor| {
        x.cast(Dtype::F32)?.repeat_interleave(block_axis as isize, block.min(len))?.narrow(block_axis as isize, 0, len)
    };
    let codes = unpacked(&data, len)?.cast(Dtype::F32)?;
    let zeros = match call.optional(3)? {
        Some(zeros) => spread(unpacked(&zeros, scales.shape()[block_axis])?)?,
        None => host::number(if is_packed { f64::from(1 << (bits - 1)) } else { 0.0 }, &codes)?,
    };
    let weights = codes.sub(&zeros)?.mul(&spread(gathered_first(&scales)?)?)?.cast(scales.dtype())?;
    if gather_axis == block_axis {
        take_slices(&weights, gather_axis, &index)
    } else {
        unflattened(&weights, gather_axis, index.shape())
    }
}
