//! The ops of a cache of keys and values.

#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::attention::{self, Params};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::smallvec;

use crate::autograd::{Backward, Grads};
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Slot, Spec, Specs};
use crate::{Dtype, Result};

const OP: &str = "KvCache::attend";

/// From a cache's length, the positions of `count` more tokens and the length with them.
#[derive(Debug, PartialEq)]
pub struct Reserve {
    /// The number of new tokens.
    pub count: usize,
    /// The most that the cache holds, and at least `count`.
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
    fn infer(&self, _: &[&Spec]) -> Result<Specs> {
        Ok(smallvec![Spec::packed(OP, &[self.count], Dtype::I64)?, Spec::packed(OP, &[], Dtype::I64)?])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let length: i64 = inputs[0].as_slice()[0];
        if !(0..=(self.capacity - self.count) as i64).contains(&length) {
            return Err(self.full());
        }
        outputs[0].as_mut_slice::<i64>().iter_mut().zip(length..).for_each(|(slot, position)| *slot = position);
        outputs[1].as_mut_slice()[0] = length + self.count as i64;
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        use gpu::ir::{self, Buffer, Type};
        script.for_each("reserve", self.count + 1, |index| {
            let (length, count) = (Buffer::new(inputs[0]).load(0), ir::size(self.count));
            let fits = length.ge(0) & length.le(ir::size(self.capacity - self.count).to(Type::I64));
            ir::check_with(fits, self.full());
            // The steps after this one cannot be stopped, so they are sent past the end, where they write nothing.
            let position = fits.select(length + index.to(Type::I64), ir::size(self.capacity).to(Type::I64));
            ir::branch(
                index.lt(count),
                || Buffer::new(outputs[0]).store(index, position),
                || Buffer::new(outputs[1]).store(0, fits.select(position, length)),
            );
        })
    }
}

/// Attention of queries to as many of the keys and values as the fourth input says. Further inputs are there only so
/// that a gradient asked of them is an error, not a silent zero.
#[derive(Debug, PartialEq)]
pub struct PrefixAttention(pub Params);

impl Op for PrefixAttention {
    fn name(&self) -> &'static str {
        "cached_attention"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn backward(&self, _: &Backward) -> Result<Grads> {
        Err(error!(Gradient, OP, "a cache passes no gradient; train without it"))
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for PrefixAttention {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let (shape, dtype) = (inputs[0].shape(), inputs[0].dtype);
        // With each position's heads side by side, joining them copies nothing.
        let layout = Layout::ordered(shape, &[0, 2, 1, 3]).unwrap_or(inputs[0].layout.packed());
        Ok(smallvec![Spec::new(dtype, layout), Spec::packed(OP, &shape[..3], dtype)?])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let (&[q, k, v, length, ..], [out, log_sum_exp]) = (inputs, outputs) else { unreachable!() };
        if out.layout().numel() == 0 {
            return Ok(());
        }
        let [k_used, v_used] = [k, v].map(|x| x.layout().slice(2, 0, length.as_slice::<i64>()[0] as usize, 1));
        let (k, v) = (k.with_layout(&k_used), v.with_layout(&v_used));
        attention::forward(q, k, v, None, self.0, out.reborrow(), log_sum_exp.reborrow())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        use gpu::ops::attention::{Problem, forward};
        let problem = Problem { length: Some(inputs[3]), ..Problem::new(&inputs[..3], self.0) };
        forward(script, &problem, outputs[0], outputs[1])
    }
}
