//! Views, joins and scatters.

use gannet_core::ir;
use gannet_core::ir::base::{Layout, Length, Lengths};
use gannet_core::ir::kernels::map::compute_type;
use gannet_core::ops::{Assemble, View};
use gannet_core::{Result, Tensor};

use super::{broadcast, lengths, reshaped};
use crate::export::draft::{Value, int, text};
use crate::export::recorder::Recorder;
use crate::host;

pub(super) fn view(to: &Recorder, view: &View, x: &Tensor) -> Result<Value> {
    let value = to.value(x)?;
    let whole = lengths(x);
    match *view {
        View::Contiguous | View::Copy => Ok(value),
        View::Reshape(ref shape) => to.reshape(value, shape),
        View::Permute(ref order) => Ok(to.transpose(value, order)),
        View::Broadcast(ref shape) => to.expand(value, shape),
        View::Diagonal => {
            let (flat, [rows, columns]) = flattened_matrices(&whole);
            let range = [Length::ZERO, rows.min(columns) * (columns + 1), columns + 1];
            slice(to, to.reshape(value, &flat)?, flat.len() - 1, range)
        }
        View::Slice { axis, start, len, step } => {
            let start = if len == Length::ZERO { len } else { start };
            let step = Length::number(step);
            // An end before the first element can only be counted from the last.
            let end = start + len * step - if step.signed_example() < 0 { whole[axis] } else { Length::ZERO };
            let part = slice(to, value, axis, [start, end, step])?;
            // ONNX clips a slice that gannet would refuse. Asking for its shape makes that an error there too.
            let may_be_clipped = (whole[axis].is_open() || start.is_open() || len.is_open()) && len != whole[axis];
            if may_be_clipped { to.reshape(part, &view.applied_to(&whole)) } else { Ok(part) }
        }
    }
}

fn slice(to: &Recorder, x: Value, axis: usize, [start, end, step]: [Length; 3]) -> Result<Value> {
    Ok(to.node("Slice", &[x, to.length(start)?, to.length(end)?, to.sizes(&[axis]), to.length(step)?]))
}

/// `shape` with its last two axes as one, and the lengths of those.
fn flattened_matrices(shape: &[Length]) -> (Vec<Length>, [Length; 2]) {
    let (others, matrix) = shape.split_at(shape.len() - 2);
    ([others, &[matrix[0] * matrix[1]]].concat(), [matrix[0], matrix[1]])
}

/// `x` with zeros before and after it on each axis.
pub(super) fn padded(to: &Recorder, x: &Tensor, margins: &[[Length; 2]]) -> Result<Tensor> {
    let pads: Vec<_> = [0, 1].iter().flat_map(|&side| margins.iter().map(move |margin| margin[side])).collect();
    let shape: Lengths =
        lengths(x).into_iter().zip(margins).map(|(len, &[before, after])| len + before + after).collect();
    to.tensor(to.node("Pad", &[to.value(x)?, to.shape(&pads)?]), &shape)
}

pub(super) fn scatter(to: &Recorder, axis: usize, adds: bool, [x, index, source]: [&Tensor; 3]) -> Result<Value> {
    let dtype = if adds { compute_type([x.dtype()]) } else { x.dtype() };
    let inputs = [to.value_as(x, dtype)?, to.value(index)?, to.value_as(source, dtype)?];
    let attributes = [int("axis", axis as i64), text("reduction", if adds { "add" } else { "none" })];
    Ok(to.cast(to.node_with("ScatterElements", &inputs, &attributes), x.dtype()))
}

/// [`scatter`] with one position for each slice of `source`.
pub(super) fn scatter_slices(
    to: &Recorder,
    axis: usize,
    adds: bool,
    [x, index, source]: [&Tensor; 3],
) -> Result<Value> {
    let mut along = vec![Length::ONE; x.rank()];
    along[axis] = lengths(source)[axis];
    let index = broadcast(&reshaped(index, &along)?, &lengths(source))?;
    scatter(to, axis, adds, [x, &index, source])
}

/// A tensor, and the views that lead from a whole to its place.
type Part<'a> = (&'a [View], &'a Tensor);

pub(super) fn assemble(to: &Recorder, whole: &Assemble, x: &[Tensor]) -> Result<Value> {
    let parts: Vec<Part> = whole.windows.iter().map(|window| window.views()).zip(x).collect();
    to.value(&joined(to, &whole.shape, &parts)?)
}

/// Neighbours that begin with the same view are joined first. The depth is that of a window, a dozen at most.
fn joined(to: &Recorder, whole: &[Length], parts: &[Part]) -> Result<Tensor> {
    let mut pieces = Vec::new();
    for group in parts.chunk_by(|a, b| !a.0.is_empty() && a.0.first() == b.0.first()) {
        pieces.push(match group[0] {
            ([], part) => (None, part.clone()),
            ([view, ..], _) => {
                let rest: Vec<Part> = group.iter().map(|&(views, part)| (&views[1..], part)).collect();
                (Some(view), joined(to, &view.applied_to(whole), &rest)?)
            }
        });
    }
    if let Some((axis, tiles)) = as_concatenation(whole, &pieces) {
        return to.tensor(to.node_with("Concat", &to.values(tiles)?, &[int("axis", axis as i64)]), whole);
    }
    let mut terms = pieces.into_iter().map(|(view, piece)| match view {
        Some(view) => placed(to, whole, view, &piece),
        None => Ok(piece),
    });
    let first = terms.next().ok_or_else(|| fault!(Shape, "there is nothing to join"))??;
    terms.try_fold(first, |total, term| total.add(&term?))
}

/// If `pieces` divide one axis of `shape` among them, that axis and their order along it.
fn as_concatenation<'p>(shape: &[Length], pieces: &'p [(Option<&View>, Tensor)]) -> Option<(usize, Vec<&'p Tensor>)> {
    let &View::Slice { axis: divided, .. } = pieces.first()?.0? else { return None };
    let range = |(view, piece): &'p (Option<&View>, Tensor)| match *(*view)? {
        View::Slice { axis, start, len, step: 1 } if axis == divided => Some((start, len, piece)),
        _ => None,
    };
    let mut ranges = pieces.iter().map(range).collect::<Option<Vec<_>>>()?;
    ranges.sort_by_key(|&(start, len, _)| (start.example(), len.example()));
    let mut end = Length::ZERO;
    for &(start, len, _) in &ranges {
        if start != end && len != Length::ZERO {
            return None;
        }
        end = end + len;
    }
    if end != shape[divided] {
        return None;
    }
    Some((divided, ranges.into_iter().map(|(.., piece)| piece).collect()))
}

/// Zeros of `shape`, with `piece` where `view` looks.
fn placed(to: &Recorder, shape: &[Length], view: &View, piece: &Tensor) -> Result<Tensor> {
    match *view {
        View::Permute(ref order) => ir::apply(View::Permute(Layout::inverse_order(order)), &[piece]),
        View::Diagonal => {
            let (flat, [rows, columns]) = flattened_matrices(shape);
            let range = [Length::ZERO, rows.min(columns), columns + 1];
            reshaped(&spaced(to, &flat, flat.len() - 1, range, piece)?, shape)
        }
        View::Slice { axis, start, len, step: 1 } => {
            let before = if len == Length::ZERO { len } else { start };
            let mut margins = vec![[Length::ZERO; 2]; shape.len()];
            margins[axis] = [before, shape[axis] - len - before];
            padded(to, piece, &margins)
        }
        View::Slice { axis, start, len, step } => spaced(to, shape, axis, [start, len, Length::number(step)], piece),
        _ => reshaped(piece, shape),
    }
}

/// Zeros of `shape`, with the slices of `piece` at evenly spaced positions of `axis`.
fn spaced(
    to: &Recorder,
    shape: &[Length],
    axis: usize,
    [start, len, step]: [Length; 3],
    piece: &Tensor,
) -> Result<Tensor> {
    let range = to.node("Range", &[to.count(start)?, to.count(start + len * step)?, to.count(step)?]);
    let index = to.tensor(range, &[len])?;
    let zeros = broadcast(&host::scalar(0i64)?.cast(piece.dtype())?, shape)?;
    to.tensor(scatter_slices(to, axis, false, [&zeros, &index, piece])?, shape)
}
