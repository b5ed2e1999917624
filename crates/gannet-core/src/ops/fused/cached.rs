//! The ops of a cache of keys and values, which is `[rows, heads, capacity, width]`.
//!
//! A *place* counts through the tokens of all rows: it is `row * capacity + position`.

use std::sync::Arc;

#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::attention::{self, Cached, Params};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::smallvec;

use super::attention::heads_side_by_side;
use crate::autograd::{Backward, Grads};
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Slot, Spec, Specs};
use crate::{Dtype, Result};

const OP: &str = "KvCache::attend";
const REPEATED_ROW: kernels::Error = kernels::Error::Domain("a row of the cache is missing, or is named twice");

/// From the length of each row of a cache and the numbers of some rows, to the places of `count` more tokens in each of
/// those, and all the lengths with them.
#[derive(Debug, PartialEq)]
pub struct Reserve {
    /// The number of new tokens in a row.
    pub count: usize,
    /// The most that a row holds, and at least `count`.
    pub capacity: usize,
}

impl Reserve {
    fn full(&self) -> kernels::Error {
        kernels::Error::Full { capacity: self.capacity }
    }
}

impl Op for Reserve {
    fn name(&self) -> &'static str {
        OP
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Reserve {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let places = Spec::packed(OP, &[inputs[1].layout.numel().saturating_mul(self.count)], Dtype::I64)?;
        Ok(smallvec![places, Spec::packed(OP, inputs[0].shape(), Dtype::I64)?])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (old, rows): (&[i64], &[i64]) = (inputs[0].as_slice(), inputs[1].as_slice());
        let [places, lengths] = outputs else { unreachable!() };
        let (places, lengths) = (places.as_mut_slice::<i64>(), lengths.as_mut_slice::<i64>());
        lengths.copy_from_slice(old);
        for (item, &row) in rows.iter().enumerate() {
            let length = *old.get(row as usize).ok_or(REPEATED_ROW)?;
            if lengths[row as usize] != length {
                return Err(REPEATED_ROW);
            }
            if !(0..=(self.capacity - self.count) as i64).contains(&length) {
                return Err(self.full());
            }
            let own = &mut places[item * self.count..][..self.count];
            own.iter_mut().zip(row * self.capacity as i64 + length..).for_each(|(slot, place)| *slot = place);
            lengths[row as usize] += self.count as i64;
        }
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let sizes = [self.count, self.capacity];
        let errors = [self.full(), REPEATED_ROW];
        gpu::ops::attention::reserve(script, [inputs[0], inputs[1]], sizes, errors, [outputs[0], outputs[1]])
    }
}

/// The layout in which a head's tokens of all rows lie one after another.
fn by_head(shape: &[usize]) -> Layout {
    let layout = Layout::ordered(shape, &[1, 0, 2, 3]).expect("it is the shape of a tensor");
    // With one row, that is row-major. A plan updates in place only what keeps its very strides.
    if layout.is_contiguous() { layout.packed() } else { layout }
}

/// Such a cache as `[heads, places, width]`.
fn by_place(cache: &Layout) -> Option<Layout> {
    let &[rows, heads, capacity, width] = cache.shape() else { return None };
    cache.swap_axes(0, 1).reshape(&[heads, rows * capacity, width])
}

fn relayout_cache(index: usize, input: &Layout) -> Option<Layout> {
    (index == 0 && !input.swap_axes(0, 1).is_contiguous()).then(|| by_head(input.shape()))
}

const LAID_OUT: &str = "the cache lies head by head";

/// A cache with `[heads, tokens, width]`, the third input, at the places in the second. It can overwrite the cache.
#[derive(Debug, PartialEq)]
pub struct WriteCache;

impl Op for WriteCache {
    fn name(&self) -> &'static str {
        OP
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }
}

// SAFETY: the cache is only copied to the output, which is skipped if they are one.
unsafe impl Kernel for WriteCache {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        relayout_cache(index, input)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, by_head(inputs[0].shape())).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let [old, new] = [inputs[0].layout(), outputs[0].layout()].map(|layout| by_place(layout).expect(LAID_OUT));
        kernels::index::copy_slices(
            [inputs[0].with_layout(&old), inputs[1], inputs[2]],
            1,
            outputs[0].with_layout(&new),
        )
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let [old, new] = [inputs[0], outputs[0]].map(|x| x.with_layout(by_place(&x.layout).expect(LAID_OUT)));
        gpu::ops::index::scatter_slices(script, false, [old, inputs[1], inputs[2]], 1, new)
    }

    /// The places are those that [`Reserve`] has found.
    fn fails_alone_on_gpu(&self) -> bool {
        false
    }

    fn can_overwrite(&self, _: usize, input: usize) -> bool {
        input == 0
    }

    fn overwritten(&self) -> Option<Arc<dyn Op>> {
        Some(Arc::new(ReadCache))
    }
}

/// What [`WriteCache`] would replace. Plans set it aside, to undo a step that fails.
#[derive(Debug, PartialEq)]
struct ReadCache;

impl Op for ReadCache {
    fn name(&self) -> &'static str {
        OP
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for ReadCache {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        relayout_cache(index, input)
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let shape = inputs[0].shape();
        Spec::packed(OP, &[shape[1], inputs[1].layout.numel(), shape[3]], inputs[0].dtype)?.alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let cache = by_place(inputs[0].layout()).expect(LAID_OUT);
        kernels::index::select_slices(inputs[0].with_layout(&cache), 1, inputs[1], false, outputs[0].reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        let cache = inputs[0].with_layout(by_place(&inputs[0].layout).expect(LAID_OUT));
        gpu::ops::index::select(script, cache, 1, inputs[1], false, outputs[0])
    }
}

/// Attention of queries to the keys and values of a cache. The fourth input has the row of each item of the batch, and
/// the fifth its length. Further inputs are there only so that a gradient asked of them is an error, not a silent zero.
#[derive(Debug, PartialEq)]
pub struct CachedAttention {
    /// How scores are made.
    pub params: Params,
    /// See [`AttentionOptions::window`](super::AttentionOptions::window).
    pub window: Option<usize>,
    /// A half float that holds the queries. If the cache is of it too, a GPU may round the weights to it.
    pub halves: Option<Dtype>,
}

impl Op for CachedAttention {
    fn name(&self) -> &'static str {
        "cached_attention"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::CanFail
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn backward(&self, _: &Backward) -> Result<Grads> {
        Err(error!(Gradient, OP, "a cache passes no gradient; train without it"))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for CachedAttention {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        (matches!(index, 3 | 4) && !input.is_contiguous()).then(|| input.packed())
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let shape = inputs[0].shape();
        let dtype = inputs[0].dtype;
        Ok(smallvec![Spec::new(dtype, heads_side_by_side(shape)), Spec::packed(OP, &shape[..3], dtype)?])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (&[q, keys, values, rows, lengths, ..], [out, log_sum_exp]) = (inputs, outputs) else { unreachable!() };
        if out.layout().numel() == 0 {
            return Ok(());
        }
        let cached = Cached { keys, values, rows: rows.as_slice(), lengths: lengths.as_slice(), window: self.window };
        attention::forward_cached(q, cached, self.params, out.reborrow(), log_sum_exp.reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        use gpu::ops::attention::{Cached, Problem, forward};
        let cached = Cached { rows: inputs[3], lengths: inputs[4], window: self.window };
        let problem = Problem { cached: Some(cached), ..Problem::new(&inputs[..3], self.params, self.halves) };
        forward(script, &problem, outputs[0], outputs[1])
    }

    fn half_factor(&self, index: usize) -> Option<Dtype> {
        self.halves.filter(|_| index == 0)
    }

    /// Its kernels clamp the rows and the lengths.
    fn fails_alone_on_gpu(&self) -> bool {
        false
    }
}
