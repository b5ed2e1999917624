//! Products by the vendor's library, with copies of the operands that it would refuse or take slowly.
//!
//! The library multiplies only factors of one type, so a half float that meets `f32` is widened. Its fast kernels for
//! tensor cores need lines that are aligned multiples of 16 bytes, so others are padded with zeros.

use gannet_kernels::{Dtype, Layout};

use super::{BATCH, COLUMN, Multiplication, ROW};
use crate::ir::{self, Buffer};
use crate::ops::{copy, map};
use crate::{ALIGNMENT, Array, Product, Result, Script, Writes};

/// If the rows, terms and columns are all this many or more, the product takes longer than a copy of its operands.
const WORTH_A_COPY: usize = 64;
/// The largest copy.
const MOST_BYTES: usize = 1 << 31;

/// Of the rows, terms and columns, those that each of the two factors and the result has.
const SIDES: [[usize; 2]; 3] = [[0, 1], [1, 2], [0, 2]];

/// Appends `product` and returns true, if the library takes it.
pub(super) fn run(script: &mut Script, product: &Multiplication) -> Result<bool> {
    if !script.capabilities().library || !product.out.dtype().is_float() {
        return Ok(false);
    }
    let Some((arrays, bias)) = as_arrays(product) else { return Ok(false) };
    let sizes = [arrays[0].shape()[ROW], arrays[0].shape()[COLUMN], arrays[1].shape()[COLUMN]];
    let is_large = sizes.iter().all(|&size| size >= WORTH_A_COPY);
    let dtype = if arrays[0].dtype == arrays[1].dtype { arrays[0].dtype } else { Dtype::F32 };
    if arrays[0].dtype != arrays[1].dtype && !is_large {
        return Ok(false);
    }
    let tf32 = dtype == Dtype::F32 && script.tf32 && script.capabilities().tensor_cores;
    let call = Call { product, arrays, bias, sizes, dtype, tf32 };
    let pads = is_large && (dtype.size_of() == 2 || tf32);
    if pads && call.attempt(script, true)? {
        return Ok(true);
    }
    call.attempt(script, false)
}

/// The factors and the result with three axes each, and the bias as a vector, if they are such.
fn as_arrays(product: &Multiplication) -> Option<([Array; 3], Option<Array>)> {
    let bias = match &product.bias {
        Some(bias) => {
            let bias = bias.as_array().filter(|_| bias.repeats(BATCH) && bias.repeats(ROW))?;
            Some(bias.with_layout(bias.layout.permute(&[COLUMN])))
        }
        None => None,
    };
    Some(([product.left.as_array()?, product.right.as_array()?, product.out.as_array()?], bias))
}

/// The axis along which a matrix's elements are neighbours, or should be.
fn inner_axis(array: &Array) -> usize {
    if array.layout.strides()[ROW] == 1 && array.layout.strides()[COLUMN] != 1 { ROW } else { COLUMN }
}

/// Its axes from the outermost in memory to the innermost.
fn memory_order(array: &Array) -> [usize; 3] {
    if inner_axis(array) == ROW { [BATCH, COLUMN, ROW] } else { [BATCH, ROW, COLUMN] }
}

fn is_aligned(script: &Script, array: &Array) -> bool {
    let unit = ALIGNMENT / array.dtype.size_of();
    let inner = inner_axis(array);
    let fits = |(axis, (len, stride)): (usize, (usize, isize))| {
        if axis == inner { stride == 1 } else { len == 1 || stride % unit as isize == 0 }
    };
    script.starts_aligned(array, unit) && array.layout.axes().enumerate().all(fits)
}

struct Call<'a> {
    product: &'a Multiplication<'a>,
    /// The two factors and the result.
    arrays: [Array; 3],
    bias: Option<Array>,
    /// The rows, terms and columns.
    sizes: [usize; 3],
    /// The type in which the library gets the factors.
    dtype: Dtype,
    tf32: bool,
}

impl Call<'_> {
    /// Appends nothing unless the library takes it.
    fn attempt(&self, script: &mut Script, pads: bool) -> Result<bool> {
        let Some([a, b, out]) = self.operands(script, pads)? else { return Ok(false) };
        // Otherwise the sums go to scratch memory, and a kernel of ours adds the bias and runs the epilogue.
        let is_direct = out == self.arrays[2];
        let aligned = [a, b, out].map(|array| script.slots()[array.slot].aligned);
        let plain =
            Product { a, b, bias: self.bias.filter(|_| is_direct), addend: None, out, aligned, tf32: self.tf32 };
        let addition = self.product.epilogue.filter(|_| is_direct).and_then(|epilogue| epilogue.as_addition(&out));
        let adding = addition.map(|[addend, sum]| {
            let both_aligned = [addend, sum].iter().all(|array| script.slots()[array.slot].aligned);
            Product { addend: Some(addend), out: sum, aligned: [aligned[0], aligned[1], both_aligned], ..plain }
        });
        let takes = |call: &Product| script.gpu().runtime().multiplies(call);
        let Some(call) = adding.into_iter().chain([plain]).find(takes) else { return Ok(false) };

        for (source, target) in self.arrays.into_iter().zip([a, b]).filter(|(source, target)| source != target) {
            copy_padded(script, source, target)?;
        }
        script.multiply(call);
        if !is_direct {
            let sums = out.with_layout(cut_to(out.layout, self.arrays[2].shape()));
            script.for_each("finish_product", sums.numel(), |flat| {
                let buffer = Buffer::new(sums);
                self.product.finish(flat, buffer.load(buffer.nth(flat)));
            })?;
        } else if let (Some(epilogue), None) = (self.product.epilogue, call.addend) {
            epilogue.run(script)?;
        }
        Ok(true)
    }

    /// What the library is given: each array itself, or scratch memory in its place. `None` if that is too large.
    fn operands(&self, script: &mut Script, pads: bool) -> Result<Option<[Array; 3]>> {
        let mut sizes = self.sizes;
        if pads {
            for (array, sides) in self.arrays.iter().zip(SIDES) {
                let inner = &mut sizes[sides[inner_axis(array) - ROW]];
                *inner = inner.next_multiple_of(ALIGNMENT / self.dtype.size_of());
            }
        }
        let mut operands = self.arrays;
        for (at, (array, sides)) in self.arrays.iter().zip(SIDES).enumerate() {
            let is_result = at == 2;
            let [rows, columns] = sides.map(|side| sizes[side]);
            let is_usable = if is_result { array.writes == Writes::Always } else { array.dtype == self.dtype };
            if is_usable && array.shape()[1..] == [rows, columns] && (!pads || is_aligned(script, array)) {
                continue;
            }
            let dtype = match (is_result, self.bias) {
                (false, _) => self.dtype,
                // A bias is added afterwards, so the sums must not be rounded before.
                (true, Some(_)) => gannet_kernels::map::compute_type([array.dtype]),
                (true, None) => array.dtype,
            };
            let batch = array.shape()[BATCH];
            let repeats = array.layout.strides()[BATCH] == 0;
            let layout = Layout::ordered(&[if repeats { 1 } else { batch }, rows, columns], &memory_order(array));
            let Some(layout) = layout.filter(|layout| layout.numel() < MOST_BYTES / dtype.size_of()) else {
                return Ok(None);
            };
            let whole = layout.broadcast_to(&[batch, rows, columns]).expect("only the batch is repeated");
            operands[at] = script.scratch_in(dtype, layout)?.with_layout(whole);
        }
        Ok(Some(operands))
    }
}

fn cut_to(layout: Layout, shape: &[usize]) -> Layout {
    (0..shape.len()).fold(layout, |layout, axis| layout.slice(axis, 0, shape[axis], 1))
}

/// Converts `source` into the corner of `target`, whose rest becomes zeros.
fn copy_padded(script: &mut Script, source: Array, target: Array) -> Result {
    let batch = if target.layout.strides()[BATCH] == 0 { 1 } else { target.shape()[BATCH] };
    let order = memory_order(&target);
    let [source, target] = [source, target].map(|x| x.with_layout(x.layout.slice(BATCH, 0, batch, 1).permute(&order)));
    if source.shape() == target.shape() {
        return map::convert(script, source, target);
    }
    copy::generate(script, "pad", target.numel(), &[target], |flat| {
        let place = ir::unravel(flat, target.shape());
        let buffer = Buffer::new(source);
        let is_inside = place[1].lt(ir::size(source.shape()[1])) & place[2].lt(ir::size(source.shape()[2]));
        let value = buffer.load(is_inside.select(buffer.position(&place), 0));
        vec![ir::encode(is_inside.select(value, 0), target.dtype)]
    })
}
