//! The keys and values of earlier tokens.

use gannet_core::ir::kernels::attention::Params;
use gannet_core::ir::kernels::update::working_dtype;
use gannet_core::ir::{apply, apply_multi, update_vars};
use gannet_core::ops::fused::{AttentionOptions, PrefixAttention, Reserve};
use gannet_core::ops::{IndexCopy, rounded_factor};
use gannet_core::{Dtype, Result, Tensor, Var, ensure, error};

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
        self.keys.get().shape().get(2).copied().unwrap_or(0)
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
            update_vars(IndexCopy { axis: 2 }, &[var], &[positions, &rounded_factor(&new.detach())?])?;
        }
        let inputs = [&rounded_factor(queries)?, &self.keys.get(), &self.values.get(), length, keys, values];
        let mixed = apply(PrefixAttention(Params { causal: options.causal, scale }), &inputs)?.cast(queries.dtype())?;
        self.length.set(length)?;
        Ok(mixed)
    }

    /// The shape and dtype of the keys, and of the values.
    fn room(&self) -> Result<([usize; 4], Dtype)> {
        let [keys, values, length] = [&self.keys, &self.values, &self.length].map(Var::get);
        let whole = (keys.shape(), keys.dtype()) == (values.shape(), values.dtype())
            && (length.rank(), length.dtype()) == (0, Dtype::I64);
        let shape = keys.shape().try_into().ok().filter(|_| whole);
        Ok((shape.ok_or_else(|| error!(Shape, OP, "the cache's state was replaced; make a new one"))?, keys.dtype()))
    }
}
