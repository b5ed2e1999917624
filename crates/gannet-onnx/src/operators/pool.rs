//! Pooling over any number of axes. What the kernels for images do not cover is pooled one axis at a time.

use gannet_core::ir::kernels::window::{self as kernel, Sampling};
use gannet_core::ops::{MaxPool, PoolRole, Resample};
use gannet_core::{Result, Tensor, ir};

use super::Operator::{Moves, Plain, Values};
use super::index::take_slices;
use super::reduce::extreme;
use super::shape::padded_with;
use super::window::{Slide, declared, kernel_shape, slides};
use super::{Table, along, expect_rank, lengths, product, repeated, reshaped, signed, widened};
use crate::call::Call;
use crate::host::{self, positions};
use crate::program::Value;

pub(super) const OPERATORS: Table = &[
    ("MaxPool", Values(max_pool)),
    ("AveragePool", Plain(average_pool)),
    ("LpPool", Plain(lp_pool)),
    ("MaxUnpool", Moves(max_unpool)),
    ("GlobalAveragePool", Plain(|call| global(call, |x, axes| x.mean(Some(axes), true)))),
    ("GlobalMaxPool", Plain(|call| global(call, |x, axes| extreme(x, axes, call.kind_at(0)?, true)))),
    ("GlobalLpPool", Plain(|call| global(call, |x, axes| x.norm(Some(axes), true, call.count("p", Some(2))? as f64)))),
];

fn global(call: &Call, fold: impl Fn(&Tensor, &[isize]) -> Result<Tensor>) -> Result<Tensor> {
    let x = call.tensor(0)?;
    fold(&x, &(2..x.rank() as isize).collect::<Vec<_>>())
}

fn windows(call: &Call) -> Result<(Tensor, Vec<Slide>)> {
    let x = call.tensor(0)?;
    expect_rank(&x, 3)?;
    require!(!x.shape()[2..].contains(&0), Shape, "{:?} has no positions to pool", x.shape());
    let slides = slides(call, &x.shape()[2..], &kernel_shape(call, x.rank() - 2)?)?;
    Ok((x, slides))
}

/// What `pool` gives on `x` as images, if the kernels for those can lay such windows.
fn as_images(
    x: &Tensor,
    slides: &[Slide],
    pool: impl FnOnce(&Tensor, [kernel::Slide; 2], [usize; 2]) -> Result<Tensor>,
) -> Option<Result<Tensor>> {
    let pair = match *slides {
        [across] => [Slide::UNIT, across],
        [down, across] => [down, across],
        _ => return None,
    };
    let is_plain = |s: &Slide| {
        s.dilation == 1 && s.taps <= 1 << 12 && s.before <= s.taps / 2 && s.position(s.count - 1, 0) < s.len as i64
    };
    (x.dtype().is_float() && pair.iter().all(is_plain)).then(|| {
        let images = reshaped(&widened(x)?, &[x.shape()[0], x.shape()[1], pair[0].len, pair[1].len])?;
        let steps = pair.map(|slide| kernel::Slide { size: slide.taps, stride: slide.stride, padding: slide.before });
        let pooled = pool(&images, steps, pair.map(|slide| slide.count))?;
        (if slides.len() == 1 { pooled.squeeze(2)? } else { pooled }).cast(x.dtype())
    })
}

fn max_pool(call: &Call) -> Result<Vec<Value>> {
    let (mut x, slides) = windows(call)?;
    let choose = |x: &Tensor, slides, size: [usize; 2]| {
        ir::apply(MaxPool { role: PoolRole::Choose, slides, size: size.map(Into::into) }, &[x])
    };
    if !call.wants(1)
        && let Some(pooled) = as_images(&x, &slides, choose)
    {
        return Ok(vec![pooled?.into()]);
    }
    let mut places = call.wants(1).then(|| element_places(call, &x)).transpose()?;
    // The last axis goes first, so that of equal values the first in row-major order wins.
    for (axis, slide) in slides.iter().enumerate().rev().map(|(axis, slide)| (axis + 2, slide)) {
        let inside = |window| slide.taps_within(window, 0, slide.len as i64);
        // A tap in the padding reads the nearest that is not, which leaves the maximum as it is.
        let source = |place: usize| {
            let window = place / slide.taps;
            let inside = inside(place / slide.taps);
            slide.position(window, (place % slide.taps).min(inside.end.saturating_sub(1)).max(inside.start))
        };
        let sources = host::table(&[slide.count, slide.taps], source)?;
        require!(
            (0..slide.count).all(|window| !inside(window).is_empty()),
            Shape,
            "a window lies wholly in the padding"
        );
        let cells = take_slices(&x, axis, &sources)?;
        let taps = axis as isize + 1;
        if let Some(places) = &mut places {
            *places = take_slices(places, axis, &sources)?.take(taps, &cells.argmax(taps, false)?)?;
        }
        x = cells.amax(taps, false)?;
    }
    Ok([call.values[0].lend_kind(x)].into_iter().chain(places.map(Value::from)).collect())
}

/// Each element's place in the node's `storage_order`, which can reverse the spatial axes.
fn element_places(call: &Call, x: &Tensor) -> Result<Tensor> {
    let mut order: Vec<_> = (0..x.rank()).collect();
    if call.flag("storage_order", false)? {
        order[2..].reverse();
    }
    let stored: Vec<_> = order.iter().map(|&axis| x.shape()[axis]).collect();
    reshaped(&positions(x.numel(), x)?, &stored)?.permute(&signed(&order))
}

/// The sum of each window along `axis`.
pub(super) fn window_sums(x: &Tensor, axis: usize, slide: &Slide) -> Result<Tensor> {
    take_slices(&padded_with(x, axis, [0, 1], 0.0)?, axis, &slide.positions()?)?.sum(Some(&[axis as isize + 1]), false)
}

fn average_pool(call: &Call) -> Result<Tensor> {
    let (x, slides) = windows(call)?;
    let counts_padding = call.flag("count_include_pad", false)?;
    let average = |x: &Tensor, slides: [_; 2], size: [usize; 2]| {
        let samplings = slides.map(|slide| Sampling::Mean { slide, counts_padding });
        ir::apply(Resample { name: "avg_pool2d", samplings, transposed: false, size: size.map(Into::into) }, &[x])
    };
    if (!counts_padding || slides.iter().all(|slide| slide.before == slide.after))
        && let Some(pooled) = as_images(&x, &slides, average)
    {
        return pooled;
    }
    let pooled = slides.iter().enumerate().try_fold(widened(&x)?, |x, (axis, slide)| {
        let (low, high) = match counts_padding {
            // Here the standard's tests also count the cells that `ceil_mode` adds. PyTorch has no dilation.
            true if slide.dilation > 1 => (-(slide.before as i64), slide.count * slide.stride + slide.span()),
            true => (-(slide.before as i64), slide.len + slide.after),
            false => (0, slide.len),
        };
        let counts = host::table(&[slide.count], |window| slide.taps_within(window, low, high as i64).len() as f64)?;
        window_sums(&x, axis + 2, slide)?.div(&along(&host::like(&counts, &x)?, axis + 2, x.rank())?)
    });
    pooled?.cast(x.dtype())
}

fn lp_pool(call: &Call) -> Result<Tensor> {
    let (x, slides) = windows(call)?;
    let p = call.count("p", Some(2))? as f64;
    let powers = widened(&x)?.abs()?.pow_scalar(p)?;
    let sums = slides.iter().enumerate().try_fold(powers, |x, (axis, slide)| window_sums(&x, axis + 2, slide))?;
    sums.pow_scalar(1.0 / p)?.cast(x.dtype())
}

fn max_unpool(call: &Call) -> Result<Tensor> {
    let x = call.tensor(0)?;
    expect_rank(&x, 3)?;
    let slides = declared(call, &x.shape()[2..], &kernel_shape(call, x.rank() - 2)?)?;
    let unpooled = |s: &Slide| (s.len.saturating_sub(1) * s.stride + s.taps).saturating_sub(s.before + s.after);
    let shape: Vec<_> = x.shape()[..2].iter().copied().chain(slides.iter().map(unpooled)).collect();
    let shape = call.read_optional(2)?.map_or(Ok(shape), |shape| lengths(&shape))?;
    let zeros = repeated(0.0, &[product(&shape)], &x)?;
    reshaped(&zeros.index_copy(0, &call.tensor(1)?.flatten()?, &x.flatten()?)?, &shape)
}
