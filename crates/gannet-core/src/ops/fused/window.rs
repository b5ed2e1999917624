//! Attention within a sliding window: pieces of the queries, each with the keys that are near it.

use gannet_base::Length;
use gannet_base::length::any_open;

use super::{AttentionOptions, positions};
use crate::ir::{Spec, allocate};
use crate::ops::Count;
use crate::{Device, Dtype, Result, Tensor};

const OP: &str = "attention";
/// The queries in a piece. It meets this many keys beyond a window's worth.
const PIECE: usize = 256;

/// Whether each query is within `window` of each key, if the first query is at the position `lead` among the keys.
fn band([queries, keys]: [Length; 2], lead: Length, window: usize, device: Device) -> Result<Tensor> {
    let lead = Count::Scalar(lead).tensor(OP, Dtype::I64, device)?;
    let own = positions(OP, queries, device)?.add(&lead)?.unsqueeze(1)?;
    own.sub(&positions(OP, keys, device)?)?.abs()?.lt_scalar(window.min(i32::MAX as usize) as f64)
}

/// `mask` and `band` at once.
fn both(mask: Option<&Tensor>, band: Tensor) -> Result<Tensor> {
    match mask {
        None => Ok(band),
        Some(mask) if mask.dtype() == Dtype::Bool => mask.and(&band),
        Some(mask) => band.where_cond(mask, &mask.splat_like(f64::NEG_INFINITY)?),
    }
}

/// `mask`, which is as large as the scores, with the pairs beyond `window` hidden too.
pub(super) fn whole_mask(q: &Tensor, k: &Tensor, mask: Option<&Tensor>, window: usize) -> Result<Tensor> {
    let (queries, keys) = (q.lengths()[2], k.lengths()[2]);
    both(mask, band([queries, keys], keys - queries, window, q.device())?)
}

/// [`Tensor::attention`] on checked operands, with a `mask` as large as the scores.
#[track_caller]
pub(super) fn attend(
    [q, k, v]: [&Tensor; 3],
    mask: Option<&Tensor>,
    window: usize,
    options: AttentionOptions,
) -> Result<Tensor> {
    let options = options.window(None);
    let (queries, keys) = (q.sizes()[2], k.sizes()[2]);
    if any_open(&[q.lengths()[2], k.lengths()[2]]) {
        return q.attention(k, v, Some(&whole_mask(q, k, mask, window)?), options);
    }
    let whole = Spec::packed(OP, &[q.sizes()[0], q.sizes()[1], queries, v.sizes()[3]], q.dtype())?;
    if window >= queries.max(keys) || whole.layout.numel() == 0 {
        return q.attention(k, v, mask, options);
    }
    // A result that cannot be held is refused at once, not after its pieces have filled the memory.
    drop(allocate(OP, &whole)?);
    // The key that is `shift` positions from a query, the last query being at the last key.
    let key_at = |query: usize, shift: isize| (query + keys).saturating_add_signed(shift - queries as isize).min(keys);
    let reach = window as isize - 1;
    let mut pieces = Vec::new();
    // Most pieces lie alike among their keys, and share one band.
    let mut latest: Option<([Length; 3], Tensor)> = None;
    for start in (0..queries).step_by(PIECE) {
        let len = PIECE.min(queries - start);
        let first = key_at(start, -reach);
        let near = key_at(start + len, if options.causal { 0 } else { reach }) - first;
        let lead = Length::from(start + keys) - Length::from(queries + first);
        let form = [len.into(), near.into(), lead];
        let own_band = match latest.take() {
            Some((known, band)) if known == form => band,
            _ => band([len.into(), near.into()], lead, window, q.device())?,
        };
        latest = Some((form, own_band.clone()));
        let own_mask = mask.map(|mask| mask.narrow(2, start, len)?.narrow(3, first, near)).transpose()?;
        let own_mask = both(own_mask.as_ref(), own_band)?;
        let (k, v) = (k.narrow(2, first, near)?, v.narrow(2, first, near)?);
        pieces.push(q.narrow(2, start, len)?.attention(&k, &v, Some(&own_mask), options)?.swap_axes(1, 2)?);
    }
    Tensor::cat(&pieces.iter().collect::<Vec<_>>(), 1)?.swap_axes(1, 2)
}
