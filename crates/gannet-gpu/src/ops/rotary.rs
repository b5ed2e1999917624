//! Rotating pairs of each row's elements by angles that depend on the row's position.

use gannet_kernels::Dtype;
use gannet_kernels::math::Function::{Cospi, Sinpi};

use super::copy::generate;
use super::lane::Lane;
use crate::ir::{self, Buffer, Type};
use crate::{Array, Result, Script};

/// Fills the row-major tables of cosines and sines, which have an equal run of rows for each integer in `shifts`. Row `i`
/// of a run is at position `i + offset`, plus that integer. The `I64` `rates` give each column's angle per position in
/// units of 2⁻⁶⁴ turns, so whole turns drop out of the products exactly, and far positions need no `f64`.
pub fn tables(script: &mut Script, rates: Array, offset: usize, shifts: Option<Array>, outputs: &[Array]) -> Result {
    let runs = shifts.map_or(1, |shifts| shifts.numel());
    let shape = [runs, outputs[0].shape()[0] / runs, outputs[0].shape()[1]];
    generate(script, "rotary_tables", outputs[0].numel(), outputs, |flat| {
        let place = ir::unravel(flat, &shape);
        let ty = Type::of(outputs[0].dtype);
        let position = place[1].cast(Dtype::I64) + ir::long(offset as i64);
        let position = shifts.map_or(position, |shifts| position + Buffer::new(shifts).load(place[0]).cast(Dtype::I64));
        let half_turns = (position * Buffer::new(rates).load(place[2])).to(ty) * 0.5f64.powi(63);
        vec![half_turns.call(Cospi, &[]), half_turns.call(Sinpi, &[])]
    })
}

/// `output = x cos + partner(x) sin`, where an element's partner is its neighbour if `interleaved`, and else is half
/// a row away. `x` is `[.., length, width]`; the tables are `[length, width]`, and row-major as `output` is.
pub fn rotate(script: &mut Script, interleaved: bool, [x, cos, sin]: [Array; 3], output: Array) -> Result {
    let (length, width) = (cos.shape()[0], cos.shape()[1]);
    script.for_each("rotate", output.numel() / 2, |pair| {
        let place = ir::unravel(pair, &[output.numel() / width, width / 2]);
        let (row, first) = (place[0], if interleaved { place[1] * 2 } else { place[1] });
        let columns = [first, first + if interleaved { 1.into() } else { ir::size(width / 2) }];
        let x = Lane::new(x, x.layout.rank() - 1, row);
        let [cos, sin, output] = [cos, sin, output].map(Buffer::new);
        let values = columns.map(|column| x.load(column));
        let angles = row % ir::size(length) * ir::size(width);
        for (own, column) in columns.into_iter().enumerate() {
            let across = values[1 - own] * sin.load(angles + column);
            output.store(row * ir::size(width) + column, values[own].mul_add(cos.load(angles + column), across));
        }
    })
}
