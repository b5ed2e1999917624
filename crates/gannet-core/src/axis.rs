//! Checking the axes, positions and shapes that users give.

use gannet_kernels::Dims;

use crate::Result;

/// `index` within `0..len`, counting from the end if negative.
#[inline]
pub(crate) fn wrap(index: isize, len: usize) -> Option<usize> {
    let wrapped = if index < 0 { len.checked_add_signed(index)? } else { index as usize };
    (wrapped < len).then_some(wrapped)
}

/// An existing axis of `shape`.
#[inline]
pub(crate) fn axis(op: &'static str, shape: &[usize], axis: isize) -> Result<usize> {
    wrap(axis, shape.len()).ok_or_else(|| error!(Shape, op, "{shape:?} has no axis {axis}"))
}

/// A place for a new axis in `shape`; -1 is after the last.
pub(crate) fn new_axis(op: &'static str, shape: &[usize], axis: isize) -> Result<usize> {
    wrap(axis, shape.len() + 1).ok_or_else(|| error!(Shape, op, "an axis cannot be added to {shape:?} at {axis}"))
}

/// Distinct axes of `shape` as one bit each; `None` is all of them.
pub(crate) fn axis_set(op: &'static str, shape: &[usize], axes: Option<&[isize]>) -> Result<u8> {
    let Some(axes) = axes else { return Ok(((1u16 << shape.len()) - 1) as u8) };
    axes.iter().try_fold(0, |set, &given| {
        let bit = 1 << axis(op, shape, given)?;
        ensure!(set & bit == 0, Shape, op, "axes {axes:?} name an axis of {shape:?} twice");
        Ok(set | bit)
    })
}

/// The shape of an elementwise op's result on tensors of these shapes: axes are matched from the right, and those
/// of length 1 stretch.
pub fn broadcast_shapes(a: &[usize], b: &[usize]) -> Result<Vec<usize>> {
    let shape = broadcast("broadcast_shapes", a, b)?;
    Ok(crate::op::Spec::packed("broadcast_shapes", &shape, crate::Dtype::U8)?.shape().to_vec())
}

/// The shape to which `a` and `b` both broadcast.
pub(crate) fn broadcast(op: &'static str, a: &[usize], b: &[usize]) -> Result<Dims> {
    let (long, short) = if a.len() >= b.len() { (a, b) } else { (b, a) };
    let mut shape = Dims::from_slice(long);
    for (len, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        let fits = *len == other || *len == 1 || other == 1;
        ensure!(
            fits,
            Shape,
            op,
            "{a:?} and {b:?} do not broadcast: lengths {len} and {other} differ, and neither is 1{}",
            transpose_hint(a, b)
        );
        *len = if other == 1 { *len } else { other };
    }
    Ok(shape)
}

/// The end of a message about two shapes that should agree, if they would with the last two axes of one swapped.
pub fn transpose_hint(a: &[usize], b: &[usize]) -> &'static str {
    match (a, b) {
        ([.., rows, columns], [.., c, r]) if rows != columns && (rows, columns) == (r, c) => {
            "; one is the other's transpose, so did you mean to call transpose?"
        }
        _ => "",
    }
}
