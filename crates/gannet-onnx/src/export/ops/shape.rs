//! Views, joins and scatters.

use gannet_core::ir::kernels::Layout;
use gannet_core::ir::kernels::map::compute_type;
use gannet_core::ir::{self, Op};
use gannet_core::ops::{Assemble, View};
use gannet_core::{Result, Tensor};

use crate::export::draft::{Value, int, text};
use crate::export::recorder::Recorder;
use crate::host;

pub(super) fn view(to: &Recorder, view: &View, x: &Tensor) -> Result<Value> {
    let value = to.value(x)?;
    Ok(match *view {
        View::Contiguous | View::Copy => value,
        View::Reshape(ref shape) => to.reshape(value, shape),
        View::Permute(ref order) => to.transpose(value, order),
        View::Broadcast(ref shape) => to.expand(value, shape),
        View::Diagonal => {
            // The slice is clipped if there are fewer rows than columns, so it is right whichever is longer.
            let (flat, [_, columns]) = flattened_matrices(x.shape());
            let end = columns.saturating_mul(columns).min(i64::MAX as usize);
            let settings = [0, end, flat.len() - 1, columns + 1].map(|setting| to.sizes(&[setting]));
            to.node("Slice", &[&[to.reshape(value, &flat)][..], &settings].concat())
        }
        View::Slice { axis, start, len, step } => {
            let start = if len == 0 { 0 } else { start as i64 };
            // A strided slice that reaches the end of its axis says so, which holds for any length.
            let end = match start.saturating_add((len as i64).saturating_mul(step as i64)) {
                ..0 => i64::MIN,
                end if step > 1 && end >= x.shape()[axis] as i64 => i64::MAX,
                end => end,
            };
            let [start, end, axis, step] = [start, end, axis as i64, step as i64].map(|setting| to.ints(&[setting]));
            to.node("Slice", &[value, start, end, axis, step])
        }
    })
}

/// `shape` with its last two axes as one, and the lengths of those.
fn flattened_matrices(shape: &[usize]) -> (Vec<usize>, [usize; 2]) {
    let (others, matrix) = shape.split_at(shape.len() - 2);
    ([others, &[matrix[0] * matrix[1]]].concat(), [matrix[0], matrix[1]])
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
    let along = (0..x.rank()).map(|other| if other == axis { index.numel() } else { 1 }).collect();
    let index = ir::apply(View::Reshape(along), &[index])?.broadcast_to(source.shape())?;
    scatter(to, axis, adds, [x, &index, source])
}

/// A tensor, and the views that lead from a whole to its place.
type Part<'a> = (&'a [View], &'a Tensor);

pub(super) fn assemble(to: &Recorder, whole: &Assemble, x: &[Tensor]) -> Result<Value> {
    let parts: Vec<Part> = whole.windows.iter().map(|window| window.views()).zip(x).collect();
    to.value(&joined(to, &ir::Spec::packed(whole.name(), &whole.shape, x[0].dtype())?.layout, &parts)?)
}

/// Neighbours that begin with the same view are joined first. The depth is that of a window, a dozen at most.
fn joined(to: &Recorder, whole: &Layout, parts: &[Part]) -> Result<Tensor> {
    let mut pieces = Vec::new();
    for group in parts.chunk_by(|a, b| !a.0.is_empty() && a.0.first() == b.0.first()) {
        pieces.push(match group[0] {
            ([], part) => (None, part.clone()),
            ([view, ..], _) => {
                let inner = view.view(whole).ok_or_else(|| fault!(Shape, "{view:?} is no window of {whole:?}"))?;
                let rest: Vec<Part> = group.iter().map(|&(views, part)| (&views[1..], part)).collect();
                (Some(view), joined(to, &inner.packed(), &rest)?)
            }
        });
    }
    if let Some((axis, tiles)) = in_a_row(whole.shape(), &pieces) {
        return to.tensor(to.node_with("Concat", &to.values(tiles)?, &[int("axis", axis as i64)]), whole.shape());
    }
    let mut terms = pieces.into_iter().map(|(view, piece)| match view {
        Some(view) => placed(to, whole.shape(), view, &piece),
        None => Ok(piece),
    });
    let first = terms.next().ok_or_else(|| fault!(Shape, "there is nothing to join"))??;
    terms.try_fold(first, |total, term| total.add(&term?))
}

/// If `pieces` divide one axis of `shape` among them, that axis and their order along it.
fn in_a_row<'p>(shape: &[usize], pieces: &'p [(Option<&View>, Tensor)]) -> Option<(usize, Vec<&'p Tensor>)> {
    let &View::Slice { axis: divided, .. } = pieces.first()?.0? else { return None };
    let range = |(view, piece): &'p (Option<&View>, Tensor)| match *(*view)? {
        View::Slice { axis, start, len, step: 1 } if axis == divided => Some((start, len, piece)),
        _ => None,
    };
    let mut ranges = pieces.iter().map(range).collect::<Option<Vec<_>>>()?;
    ranges.sort_by_key(|&(start, len, _)| (start, len));
    let end = ranges.iter().try_fold(0, |end, &(start, len, _)| (start == end || len == 0).then_some(end + len))?;
    (end == shape[divided]).then(|| (divided, ranges.into_iter().map(|range| range.2).collect()))
}

/// Zeros of `shape`, with `piece` where `view` looks.
fn placed(to: &Recorder, shape: &[usize], view: &View, piece: &Tensor) -> Result<Tensor> {
    match *view {
        View::Permute(ref order) => ir::apply(View::Permute(Layout::inverse_order(order)), &[piece]),
        View::Diagonal => {
            let (flat, [rows, columns]) = flattened_matrices(shape);
            let diagonal =
                View::Slice { axis: flat.len() - 1, start: 0, len: rows.min(columns), step: columns as isize + 1 };
            ir::apply(View::Reshape(shape.into()), &[&placed(to, &flat, &diagonal, piece)?])
        }
        View::Slice { axis, start, len, step: 1 } => {
            let (before, mut pads) = (start.min(shape[axis] - len), vec![0; 2 * shape.len()]);
            (pads[axis], pads[shape.len() + axis]) = (before, shape[axis] - len - before);
            to.tensor(to.node("Pad", &[to.value(piece)?, to.sizes(&pads)]), shape)
        }
        View::Slice { axis, start, len, step } => {
            let index = host::table(&[len], |place| start as i64 + place as i64 * step as i64)?;
            let zeros = host::scalar(0i64)?.cast(piece.dtype())?.broadcast_to(shape)?;
            to.tensor(scatter_slices(to, axis, false, [&zeros, &index, piece])?, shape)
        }
        _ => ir::apply(View::Reshape(shape.into()), &[piece]),
    }
}
