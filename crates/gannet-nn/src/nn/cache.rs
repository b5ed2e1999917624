//! The keys and values of earlier tokens.

use gannet_core::autograd::{Backward, Grads};
#[cfg(feature = "any-gpu")]
use gannet_core::ir::gpu;
use gannet_core::ir::kernels::attention::{self, Params};
use gannet_core::ir::kernels::update::working_dtype;
use gannet_core::ir::kernels::{self, ArrayMut, ArrayRef, Layout};
use gannet_core::ir::{Op, Slot, Spec, Specs, apply, apply_multi, stored_value, update_vars};
use gannet_core::ops::IndexCopy;
use gannet_core::ops::fused::AttentionOptions;
use gannet_core::{Dtype, Result, Tensor, Var, ensure, error};
use smallvec::smallvec;

use super::Module;

const OP: &str = "KvCache::attend";

/// The keys and values that one attention layer has seen, for generating a token at a time.
///
/// Its capacity is fixed and its length is a tensor, so one compiled function serves every token. It is updated in
/// place, and a token's cost follows the length in use. Clones are the same cache.
#[derive(Debug, Clone, Module)]
pub struct KvCache {
    #[module(buffer)]
    keys: Var,
    #[module(buffer)]
    values: Var,
    #[module(buffer)]
    length: Var,
}

impl KvCache {
    /// An empty cache for keys and values of `[batch, heads, capacity, width]`. Half floats are kept as `f32`.
    pub fn new(shape: [usize; 4], dtype: Dtype) -> Result<Self> {
        ensure!(dtype.is_float(), Dtype, "KvCache::new", "{dtype} is not a float");
        let room = || Tensor::zeros(&shape, working_dtype(dtype)).map(Var::frozen);
        Ok(Self { keys: room()?, values: room()?, length: Var::frozen(Tensor::scalar(0i64)?) })
    }

    /// How many tokens it can hold.
    pub fn capacity(&self) -> usize {
        stored_value(&self.keys).shape().get(2).copied().unwrap_or(0)
    }

    /// How many tokens it holds, as an `i64` of rank 0: the position of the next one.
    pub fn length(&self) -> Tensor {
        self.length.get()
    }

    /// Forgets all tokens.
    pub fn clear(&self) -> Result<()> {
        self.length.set(&Tensor::scalar(0i64)?)
    }

    /// Appends the `keys` and `values` of new tokens, and attends from their `queries` to all that it then holds, as
    /// [`Tensor::attention`] would. It is an error if they do not fit, or if a gradient is asked for through it.
    #[track_caller]
    pub fn attend(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        let (room, dtype) = self.room()?;
        let (q, k, v) = (queries.shape(), keys.shape(), values.shape());
        let fits = matches!(*q, [batch, heads, count, width]
            if k == [room[0], room[1], count, room[3]] && k == v && [batch, width] == [room[0], room[3]] && heads.is_multiple_of(room[1]));
        ensure!(fits, Shape, OP, "queries {q:?}, keys {k:?} and values {v:?} do not fit a cache of {room:?}");
        for given in [queries, keys, values].map(Tensor::dtype) {
            ensure!(
                given.is_float() && working_dtype(given) == dtype,
                Dtype,
                OP,
                "the cache holds {dtype}, not {given}"
            );
        }
        let scale = options.scale.unwrap_or(1.0 / (room[3].max(1) as f64).sqrt());
        ensure!(scale.is_finite(), Domain, OP, "the scale is {scale}");
        ensure!(q[2] <= room[2], Domain, OP, "{} tokens are more than the capacity of {}", q[2], room[2]);

        let places = apply_multi(Reserve { count: q[2], capacity: room[2] }, &[&self.length.get()])?;
        let (positions, length) = (&places[0], &places[1]);
        for (var, new) in [(&self.keys, keys), (&self.values, values)] {
            update_vars(IndexCopy { axis: 2 }, &[var], &[positions, &new.detach().cast(dtype)?])?;
        }
        let inputs = [&queries.cast(dtype)?, &self.keys.get(), &self.values.get(), length, keys, values];
        let mixed = apply(PrefixAttention(Params { causal: options.causal, scale }), &inputs)?.cast(queries.dtype())?;
        self.length.set(length)?;
        Ok(mixed)
    }

    /// The shape and dtype of the keys, and of the values.
    fn room(&self) -> Result<([usize; 4], Dtype)> {
        let [keys, values, length] = [&self.keys, &self.values, &self.length].map(stored_value);
        let whole = (keys.shape(), keys.dtype()) == (values.shape(), values.dtype())
            && (length.rank(), length.dtype()) == (0, Dtype::I64);
        let shape = keys.shape().try_into().ok().filter(|_| whole);
        Ok((shape.ok_or_else(|| error!(Shape, OP, "the cache's state was replaced; make a new one"))?, keys.dtype()))
    }
}

/// From a cache's length, the positions of `count` more tokens and the length with them.
#[derive(Debug, PartialEq)]
struct Reserve {
    count: usize,
    capacity: usize,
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
struct PrefixAttention(Params);

impl Op for PrefixAttention {
    fn name(&self) -> &'static str {
        "cached_attention"
    }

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

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn backward(&self, _: &Backward) -> Result<Grads> {
        Err(error!(Gradient, OP, "a cache passes no gradient; train without it"))
    }
}
