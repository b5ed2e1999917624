//! Moving elements without changing a bit.

use gannet_kernels::map::in_order_of;
use gannet_kernels::{Layout, part_type};

use super::elementwise::elementwise;
use crate::ir::{self, Buffer, Shared, Type, Value};
use crate::{Array, Error, Result, Script};

/// The side of the square that a group transposes, and the rows of it that its threads cover at once.
const TILE: u32 = 32;
const TILE_ROWS: u32 = 8;

/// Writes the elements of `outputs`, which all have `len`: `bits` gives those that come `flat`-th in row-major order.
pub fn generate(
    script: &mut Script,
    name: &'static str,
    len: usize,
    outputs: &[Array],
    bits: impl Fn(Value) -> Vec<Value>,
) -> Result {
    // A thread that writes whole words needs no atomics.
    let narrowest = outputs.iter().map(|output| output.dtype.size_of()).min().unwrap_or(4);
    let together =
        if narrowest < 4 && outputs.iter().all(|output| script.fills_slot(output)) { 4 / narrowest } else { 1 };
    script.for_each(name, len.div_ceil(together), |index| {
        let first = index * together as u32;
        let nth = |at: u32| if at == 0 { first } else { (first + at).min(ir::size(len - 1)) };
        let elements: Vec<_> = (0..together as u32).map(|at| bits(nth(at))).collect();
        for (port, &output) in outputs.iter().enumerate() {
            let (buffer, bits): (_, Vec<_>) = (Buffer::new(output), elements.iter().map(|bits| bits[port]).collect());
            match bits[..] {
                [only] => buffer.store_bits(buffer.nth(first), only),
                // Past the end, a wider output could leave the padding of its memory.
                _ if output.dtype.size_of() >= 4 => {
                    (0..).zip(bits).for_each(|(at, bits)| buffer.store_bits(nth(at), bits))
                }
                _ => buffer.store_words(first, &bits),
            }
        }
    })
}

/// Copies `source`, broadcast if need be, to `target` of the same dtype.
pub fn copy(script: &mut Script, source: Array, target: Array) -> Result {
    let [from, to] = [source, target].map(|array| in_order_of(&target.layout, &array.layout));
    let [from, to] = Layout::merge_axes([&from, &to]);
    if source.dtype.is_complex() {
        return copy(script, parts_of(source.with_layout(from))?, parts_of(target.with_layout(to))?);
    }
    let source = source.with_layout(from);
    let target = target.with_layout(to);
    let last = from.rank() - 1;
    let wide = |axis: usize| from.shape()[axis] >= TILE as usize / 2;
    if let Some(across) = (0..last).find(|&axis| from.strides()[axis] == 1 && wide(axis) && wide(last))
        && from.strides()[last].abs() > 1
        && target.dtype.size_of() >= 4
    {
        return transpose(script, source, target, across);
    }
    elementwise(script, "copy", target.numel(), [&[source], &[target]], || <[Value]>::to_vec)
}

/// The reals that a complex array consists of.
fn parts_of(array: Array) -> Result<Array> {
    let too_many = || Error::Unsupported(format!("{:?} has no room for an axis of parts", array.shape()));
    Ok(Array { dtype: part_type(array.dtype), layout: array.layout.split_in_pairs().ok_or_else(too_many)?, ..array })
}

/// Reads along `across` and writes along the last axis, through shared memory, so that both touch whole lines.
fn transpose(script: &mut Script, source: Array, target: Array, across: usize) -> Result {
    let last = target.layout.rank() - 1;
    let (rows, columns) = (target.shape()[across], target.shape()[last]);
    let tiles = [target.numel() / (rows * columns), rows.div_ceil(TILE as usize), columns.div_ceil(TILE as usize)];
    script.launch("transpose", tiles.iter().product(), TILE * TILE_ROWS, || {
        let tile = Shared::new(Type::stored(source.dtype), TILE * (TILE + 1));
        let place = ir::unravel(ir::group(), &tiles);
        let (lane, line) = (ir::thread() % TILE, ir::thread() / TILE);
        let (height, width) = (ir::size(rows), ir::size(columns));
        for (array, reads) in [(source, true), (target, false)] {
            let corner = Buffer::new(array.with_layout(array.layout.select(last, 0).select(across, 0))).nth(place[0]);
            let buffer = Buffer::new(array);
            for line in (0..TILE).step_by(TILE_ROWS as usize).map(|first| line + first) {
                let (row, column) = if reads { (lane, line) } else { (line, lane) };
                let cell = row * (TILE + 1) + column;
                let (row, column) = (place[1] * TILE + row, place[2] * TILE + column);
                let position = corner + row * buffer.stride(across) + column * buffer.stride(last);
                ir::when(row.lt(height) & column.lt(width), || {
                    if reads {
                        tile.store(cell, buffer.load_bits(position))
                    } else {
                        buffer.store_bits(position, tile.load(cell))
                    }
                });
            }
            if reads {
                ir::barrier();
            }
        }
    })
}

/// Sets every element of `target` to `value`, converted as `cast` does.
pub fn fill(script: &mut Script, value: f64, target: Array) -> Result {
    let target = target.with_layout(in_order_of(&target.layout, &target.layout));
    elementwise(script, "fill", target.numel(), [&[], &[target]], || {
        let bits = ir::encode(ir::number(value, Type::of(target.dtype)), target.dtype);
        move |_: &[Value]| vec![bits]
    })
}

/// `array` if it is row-major, and else a row-major copy.
pub fn packed(script: &mut Script, array: Array) -> Result<Array> {
    if array.layout.is_contiguous() {
        return Ok(array);
    }
    let packed = script.scratch(array.dtype, array.shape())?;
    copy(script, array, packed).map(|()| packed)
}
