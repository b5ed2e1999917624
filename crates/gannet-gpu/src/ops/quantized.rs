//! Reading quantised matrices where they lie, in the panels that the CPU's kernels have too.

use gannet_kernels::Dtype;
use gannet_kernels::quantized::{GROUP, Head, PANEL, Panels, STRETCH, Scales, Values};

use super::gemm::matmul;
use crate::ir::{self, Buffer, Local, Type, Value, decode};
use crate::{Array, Error, Result, Script};

/// The terms that a thread decodes together: no group is shorter.
const RUN: usize = GROUP / 2;
/// The threads that share an output's terms.
const MEMBERS: u32 = 16;
/// The most rows that a thread multiplies.
const ROWS_TOGETHER: usize = 4;
/// The most rows that a product has. With more, it pays to dequantise the matrix slab by slab.
const MOST_ROWS: usize = 32;

const LANES: u32 = PANEL as u32;

/// The weights of `row` from term `run * RUN` on.
fn weights(panels: Panels, words: &Buffer, row: Value, run: Value) -> Vec<Value> {
    let encoding = panels.encoding;
    let runs = (STRETCH / RUN) as u32;
    let stretch = run / runs;
    let run = run % runs;
    let lane = row % LANES;
    let start = row / LANES * ir::size(panels.words()[1]) + stretch * (encoding.stretch_bytes(STRETCH) / 4) as u32;
    let load = |position: Value| words.load(position).to(Type::U32);
    // The last stretch may have a shorter head.
    let last = panels.stretches() - 1;
    let after = |bytes: fn(Head) -> usize| {
        let words = |terms: usize| ir::size(bytes(encoding.head(terms)) / 4);
        start + stretch.eq(ir::size(last)).select(words(panels.terms(last)), words(STRETCH))
    };
    let half =
        |field: Value| decode(load(start + field * (LANES / 2) + lane / 2) >> (lane % 2 * 16) & 0xffff, Dtype::F16);
    let byte = |field: Value| load(after(Head::first_byte) + field * (LANES / 4) + lane / 4) >> (lane % 4 * 8) & 0xff;
    let float = |bits: Value| bits.to(Type::F32);
    let group = run / (encoding.group() / RUN) as u32;
    let (scale, base) = match encoding.scales {
        Scales::Half => (half(group), None),
        Scales::HalfAndBase => (half(group * 2), Some(half(group * 2 + 1))),
        Scales::Exponent => {
            // 2 to the power of the byte less 128, which is subnormal for the two lowest.
            let exponent = byte(group);
            (exponent.lt(2).select((exponent + 1) << 21, (exponent - 1) << 23).bitcast(Type::F32), None)
        }
        Scales::Nested { zero, .. } => (half(0.into()) * (float(byte(group)) - f64::from(zero)), None),
        Scales::NestedWithBase => {
            (half(0.into()) * float(byte(group)), Some(-(half(1.into()) * float(byte(group + 8)))))
        }
        Scales::NestedNibbles => {
            let both = byte(group);
            (half(0.into()) * float(both & 15), Some(-(half(1.into()) * float(both >> 4))))
        }
        Scales::Single { block, has_zeros } => {
            let field = run / (u32::from(block) / RUN as u32);
            let scale = load(start + field * LANES + lane).bitcast(Type::F32);
            (scale, has_zeros.then(|| -(scale * float(byte(field)))))
        }
    };

    let planes = after(Head::size) + run / 2 * (encoding.bits * LANES) + lane;
    let [low, high] = encoding.planes();
    let mut weights = Vec::with_capacity(RUN);
    for quad in 0..4 {
        let quad = run % 2 * 4 + quad;
        let field = |first: u32, bits: u32| {
            let word = load(planes + (quad % bits + first) * LANES);
            ((word >> (quad / bits * bits)) & (((1 << bits) - 1) * 0x0101_0101)) << first
        };
        let codes = if high > 0 { field(0, low) | field(low, high) } else { field(0, low) };
        let weight = |place: u32| scale * value_of(encoding.values, codes >> (8 * place) & 0xff);
        weights.extend((0..4).map(weight).map(|weight| base.map_or(weight, |base| weight + base)));
    }
    weights
}

fn value_of(values: Values, code: Value) -> Value {
    match values {
        Values::Offset(offset) => code.to(Type::F32) - f64::from(offset),
        Values::Table(table) => {
            let word =
                |index: usize| Value::from(u32::from_le_bytes(table.as_chunks().0[index].map(i8::cast_unsigned)));
            let four = code.lt(8).select(code.lt(4).select(word(0), word(1)), code.lt(12).select(word(2), word(3)));
            decode(four >> (code % 4 * 8) & 0xff, Dtype::I8).to(Type::F32)
        }
    }
}

/// Writes to the row-major `output` the rows that are `chosen`.
pub fn dequantize(script: &mut Script, panels: Panels, words: Array, chosen: Array, output: Array) -> Result {
    let shape = [chosen.numel(), panels.columns.div_ceil(RUN)];
    script.for_each("dequantize", shape[0] * shape[1], |flat| {
        let place = ir::unravel(flat, &shape);
        let output = Buffer::new(output);
        let columns = ir::size(panels.columns);
        let (row, _) = ir::check_index(Buffer::new(chosen).load(place[0]), panels.rows, false);
        for (term, weight) in (0..).zip(weights(panels, &Buffer::new(words), row, place[1])) {
            let column = place[1] * RUN as u32 + term;
            ir::when(column.lt(columns), || output.store(place[0] * columns + column, weight));
        }
    })
}

/// `output = x @ matrix.t() + bias` for a few rows, all row-major.
pub fn multiply(
    script: &mut Script,
    panels: Panels,
    [x, words]: [Array; 2],
    bias: Option<Array>,
    output: Array,
) -> Result {
    let rows = x.numel() / panels.columns;
    if rows > MOST_ROWS || !panels.columns.is_multiple_of(RUN) {
        return Err(Error::NoKernel);
    }
    let together = if rows == 1 { 1 } else { ROWS_TOGETHER };
    let groups = [panels.count(), rows.div_ceil(together)];
    script.launch("quantized_product", groups[0] * groups[1], MEMBERS * LANES, || {
        let group = ir::unravel(ir::group(), &groups);
        let member = ir::thread() / LANES;
        let x = Buffer::new(x);
        let words = Buffer::new(words);
        let column = group[0] * LANES + ir::thread() % LANES;
        let (height, width, depth) = (ir::size(rows), ir::size(panels.rows), ir::size(panels.columns));
        let own_rows: Vec<_> = (0..together as u32).map(|row| group[1] * together as u32 + row).collect();
        let sums: Vec<_> = own_rows.iter().map(|_| Local::new(Value::constant(0.0, Type::F32))).collect();
        ir::for_range(member, ir::size(panels.columns / RUN), MEMBERS, |run| {
            let weights = weights(panels, &words, column, run);
            for (sum, &row) in sums.iter().zip(&own_rows) {
                let first = row.min(height - 1) * depth + run * RUN as u32;
                let mut total = sum.get();
                for (term, &weight) in (0..).zip(&weights) {
                    total = x.load(first + term).mul_add(weight, total);
                }
                sum.set(total);
            }
        });
        let totals: Vec<_> =
            sums.iter().map(|sum| ir::across(MEMBERS, LANES, [sum.get()], |[a], [b]| [a + b])[0]).collect();
        for (total, row) in totals.into_iter().zip(own_rows) {
            ir::when(member.eq(0) & column.lt(width) & row.lt(height), || {
                let total = bias.map_or(total, |bias| total + Buffer::new(bias).load(column));
                Buffer::new(output).store(row * width + column, total);
            });
        }
    })
}

/// The product of row-major bytes and panels of bytes, each less its zero points. Both are widened for as long as it takes.
pub fn multiply_bytes(
    script: &mut Script,
    [a, a_zeros]: [Array; 2],
    [b, b_zeros]: [Array; 2],
    output: Array,
) -> Result {
    let terms = a.shape()[a.shape().len() - 1];
    let columns = b_zeros.numel();
    let rows = a.numel() / terms;
    let (left, right) = (script.scratch(Dtype::I32, &[rows, terms])?, script.scratch(Dtype::I32, &[terms, columns])?);
    script.for_each("centre_rows", left.numel(), |flat| {
        let zero = Buffer::new(a_zeros).load(flat / ir::size(terms) % ir::size(a_zeros.numel()));
        Buffer::new(left).store(flat, Buffer::new(a).load(flat).to(Type::I32) - zero);
    })?;
    script.for_each("centre_panels", right.numel(), |flat| {
        let place = ir::unravel(flat, right.shape());
        let b = Buffer::new(b);
        let byte = b.load(b.position(&[place[1] / LANES, place[0] / 4, place[1] % LANES, place[0] % 4]));
        Buffer::new(right).store(flat, byte.to(Type::I32) - Buffer::new(b_zeros).load(place[1]));
    })?;
    let sums = script.scratch(Dtype::I32, &[rows, columns])?;
    matmul(script, left, right, None, sums)?;
    script.for_each("store_sums", sums.numel(), |flat| Buffer::new(output).store(flat, Buffer::new(sums).load(flat)))
}
