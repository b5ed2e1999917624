//! The keys and values of earlier tokens.

use gannet_core::ir::base::dtype::is_half;
use gannet_core::ir::kernels::attention::Params;
use gannet_core::ir::kernels::update::working_dtype;
use gannet_core::ir::{apply, apply_multi, is_tracing, update_vars};
use gannet_core::ops::fused::{AttentionOptions, CachedAttention, Reserve, WriteCache};
use gannet_core::ops::{PadMode, half_of_factor, rounded_factor};
use gannet_core::{Dtype, Result, Tensor, Var, ensure, error};

use super::{Module, Visitor};

const OP: &str = "KvCache::attend";

/// The keys and values that one attention layer has seen, for generating a token at a time.
///
/// It has a row for each text. The rows' lengths are a tensor, so one compiled function serves every token. It is
/// updated in place, and a token's cost follows the length in use. Clones are the same cache.
///
/// ```
/// use gannet::{AttentionOptions, Dtype, Tensor, nn::KvCache, randn_f32};
///
/// let cache = KvCache::new([2, 1, 8, 4], Dtype::BF16)?;
/// let x = randn_f32(&[1, 1, 3, 4], 0)?;
/// cache.select_rows(&Tensor::from_vec([1], vec![1i64])?)?.attend(&x, &x, &x, AttentionOptions::default().causal(true))?;
/// // A step of beam search: three beams go on from the second row, and one of them takes a token back.
/// cache.reorder(&[1, 1, 1])?;
/// cache.truncate(&[3, 3, 2])?;
/// assert_eq!(cache.lengths()?.to_vec_i64()?, [3, 3, 2]);
/// # gannet::Result::<()>::Ok(())
/// ```
#[derive(Debug, Clone)]
pub struct KvCache {
    keys: Var,
    values: Var,
    /// One for each row, or one for all.
    length: Var,
    /// The rows that this handle stands for, if not all.
    chosen: Option<Tensor>,
}

impl Module for KvCache {
    fn visit(&self, visitor: &mut Visitor) {
        for (name, var) in [("keys", &self.keys), ("values", &self.values), ("length", &self.length)] {
            visitor.resizable(name, var);
        }
    }
}

/// The shape and the dtype of the keys, and of the values.
struct CacheSpec {
    shape: [usize; 4],
    dtype: Dtype,
}

impl KvCache {
    /// An empty cache for keys and values of `[batch, heads, capacity, width]`, which it keeps in `dtype`. One of half
    /// floats also takes `f32`, and rounds it.
    pub fn new(shape: [usize; 4], dtype: Dtype) -> Result<Self> {
        ensure!(dtype.is_float(), Dtype, "KvCache::new", "{dtype} is not a float");
        let [batch, heads, capacity, width] = shape;
        // A head's tokens of all rows lie one after another, which is how they are written.
        let zeros = || Tensor::zeros(&[heads, batch, capacity, width], dtype)?.swap_axes(0, 1).map(Var::frozen);
        let (keys, values) = (zeros()?, zeros()?);
        Ok(Self { keys, values, length: Var::frozen(Tensor::zeros(&[batch], Dtype::I64)?), chosen: None })
    }

    /// How many tokens a row can hold.
    pub fn capacity(&self) -> usize {
        self.keys.get().shape().get(2).copied().unwrap_or(0)
    }

    /// How many tokens each row holds, as `i64`: the position of its next one.
    pub fn lengths(&self) -> Result<Tensor> {
        let all = self.all_lengths()?;
        if let Some(rows) = &self.chosen { all.index_select(0, rows) } else { Ok(all) }
    }

    /// The largest of [`Self::lengths`], with rank 0.
    pub fn length(&self) -> Tensor {
        self.lengths().and_then(|lengths| lengths.max_all()).unwrap_or_else(|_| self.length.get())
    }

    /// A handle to some rows, which are numbered in a vector of `i64`, each once. What is done through it leaves the
    /// other rows alone, so texts can join and leave a batch without being moved.
    pub fn select_rows(&self, rows: &Tensor) -> Result<Self> {
        let op = "KvCache::select_rows";
        let shape = rows.shape();
        let dtype = rows.dtype();
        ensure!(shape.len() == 1 && dtype == Dtype::I64, Shape, op, "the rows are {shape:?} {dtype}, not [rows] i64");
        let chosen = if let Some(outer) = &self.chosen { outer.index_select(0, rows)? } else { rows.clone() };
        Ok(Self { chosen: Some(chosen), ..self.clone() })
    }

    /// Forgets all tokens.
    pub fn clear(&self) -> Result<()> {
        self.set_lengths(&self.lengths()?.zeros_like()?)
    }

    /// Forgets the tokens of each row that come after the first so many.
    pub fn truncate(&self, lengths: &[usize]) -> Result<()> {
        let old = self.lengths()?;
        let given = lengths.len();
        let rows = old.numel();
        ensure!(given == rows, Shape, "KvCache::truncate", "{given} lengths were given for {rows} rows");
        self.set_lengths(&old.minimum(&numbers(lengths)?.to(old.device())?)?)
    }

    /// Makes room for at least `batch` rows of `capacity` tokens, and keeps what it holds. It is a copy, after which a
    /// compiled function is planned again, so grow it by doubling.
    pub fn grow(&self, batch: usize, capacity: usize) -> Result<()> {
        let [rows, _, tokens, _] = self.whole_spec("KvCache::grow")?.shape;
        let (more_rows, more_tokens) = ([0, batch.saturating_sub(rows)], [0, capacity.saturating_sub(tokens)]);
        if more_rows == [0, 0] && more_tokens == [0, 0] {
            return Ok(());
        }
        let zeros = PadMode::Constant(0.0);
        let lengths = self.all_lengths()?.pad(&[more_rows], zeros)?;
        self.replace_state(lengths, |by_head| by_head.pad(&[[0, 0], more_rows, more_tokens, [0, 0]], zeros))
    }

    /// Replaces the rows by those that `rows` number, which may repeat or leave out some, as in beam search.
    pub fn reorder(&self, rows: &[usize]) -> Result<()> {
        let op = "KvCache::reorder";
        let held = self.whole_spec("KvCache::reorder")?.shape[0];
        if let Some(row) = rows.iter().find(|&&row| row >= held) {
            return Err(error!(Index, op, "there is no row {row} among {held}"));
        }
        let lengths = self.all_lengths()?;
        let rows = numbers(rows)?.to(lengths.device())?;
        self.replace_state(lengths.index_select(0, &rows)?, |by_head| by_head.index_select(1, &rows))
    }

    /// A cache of its own that holds the same. The two share memory until one of them is written.
    pub fn fork(&self) -> Self {
        let [keys, values, length] = [&self.keys, &self.values, &self.length].map(|var| Var::frozen(var.get()));
        Self { keys, values, length, chosen: self.chosen.clone() }
    }

    /// Adds the `keys` and `values` of new tokens, `[batch, heads, tokens, width]`. It is an error if they do not fit.
    #[track_caller]
    pub fn append(&self, keys: &Tensor, values: &Tensor) -> Result<()> {
        let spec = self.spec()?;
        let rows = self.row_numbers()?;
        let [_, heads, capacity, width] = spec.shape;
        let batch = rows.numel();
        let (k, v) = (keys.shape(), values.shape());
        let count = k.get(2).copied().unwrap_or(0);
        let fits = k == [batch, heads, count, width] && k == v;
        ensure!(fits, Shape, OP, "keys {k:?} and values {v:?} do not fit {batch} rows of a cache of {:?}", spec.shape);
        ensure!(count <= capacity, Domain, OP, "{count} tokens are more than the capacity of {capacity}");
        spec.expect_dtype(keys)?;
        spec.expect_dtype(values)?;

        let reserved = apply_multi(Reserve { count, capacity }, &[&self.all_lengths()?, &rows])?;
        let (places, lengths) = (&reserved[0], &reserved[1]);
        for (var, new) in [(&self.keys, keys), (&self.values, values)] {
            let by_head = new.detach().swap_axes(0, 1)?.reshape_to(&[heads, batch * count, width])?;
            let rounded = if is_half(spec.dtype) { by_head } else { rounded_factor(&by_head)? };
            update_vars(WriteCache, &[var], &[places, &rounded.cast(spec.dtype)?])?;
        }
        self.length.replace(lengths).map(drop)
    }

    /// Attends from `queries` to all that it holds, as [`Tensor::attention`] would. It passes no gradient.
    #[track_caller]
    pub(super) fn attend_stored(&self, queries: &Tensor, options: AttentionOptions) -> Result<Tensor> {
        self.attention(self.checked(queries, options)?, queries, &[])
    }

    /// [`Self::append`]s the new tokens, and attends from their `queries` to all that it holds, as
    /// [`Tensor::attention`] would. Asking for a gradient through it is an error.
    #[track_caller]
    pub fn attend(
        &self,
        queries: &Tensor,
        keys: &Tensor,
        values: &Tensor,
        options: AttentionOptions,
    ) -> Result<Tensor> {
        let op = self.checked(queries, options)?;
        let q = queries.shape();
        let k = keys.shape();
        ensure!(k.get(2) == Some(&q[2]), Shape, OP, "queries {q:?} and keys {k:?} are not of the same tokens");
        self.append(keys, values)?;
        self.attention(op, queries, &[keys, values])
    }

    fn checked(&self, queries: &Tensor, options: AttentionOptions) -> Result<CachedAttention> {
        let spec = self.spec()?;
        let q = queries.shape();
        let [rows, key_heads, _, width] = spec.shape;
        let rows = self.chosen.as_ref().map_or(rows, Tensor::numel);
        let fits =
            matches!(*q, [batch, heads, _, own] if [batch, own] == [rows, width] && heads.is_multiple_of(key_heads));
        ensure!(fits, Shape, OP, "queries {q:?} do not fit {rows} rows of a cache of {:?}", spec.shape);
        spec.expect_dtype(queries)?;
        let scale = options.scale.unwrap_or(1.0 / (width.max(1) as f64).sqrt());
        ensure!(scale.is_finite(), Domain, OP, "the scale is {scale}");
        ensure!(options.window != Some(0), Domain, OP, "a window of 0 holds no key");
        let params = Params { causal: options.causal, scale };
        Ok(CachedAttention { params, window: options.window, halves: half_of_factor(queries.dtype()) })
    }

    /// `sources` are what a gradient would have to reach.
    #[track_caller]
    fn attention(&self, op: CachedAttention, queries: &Tensor, sources: &[&Tensor]) -> Result<Tensor> {
        let own =
            [&rounded_factor(queries)?, &self.keys.get(), &self.values.get(), &self.row_numbers()?, &self.lengths()?];
        apply(op, &[&own, sources].concat())?.cast(queries.dtype())
    }

    fn all_lengths(&self) -> Result<Tensor> {
        self.length.get().broadcast_to(&self.spec()?.shape[..1])
    }

    fn set_lengths(&self, lengths: &Tensor) -> Result<()> {
        let all = match &self.chosen {
            Some(rows) => self.all_lengths()?.index_copy(0, rows, lengths)?,
            None => lengths.to_contiguous()?,
        };
        self.length.replace(&all).map(drop)
    }

    fn row_numbers(&self) -> Result<Tensor> {
        let all = || Tensor::arange(0.0, self.spec()?.shape[0] as f64, 1.0, Dtype::I64)?.to(self.keys.get().device());
        self.chosen.clone().map_or_else(all, Ok)
    }

    /// Replaces the whole state, or nothing. `change` takes `[heads, batch, capacity, width]`.
    fn replace_state(&self, lengths: Tensor, change: impl Fn(Tensor) -> Result<Tensor>) -> Result<()> {
        let changed = |var: &Var| change(var.get().swap_axes(0, 1)?)?.to_contiguous()?.swap_axes(0, 1);
        let state =
            [(&self.keys, changed(&self.keys)?), (&self.values, changed(&self.values)?), (&self.length, lengths)];
        state.iter().try_for_each(|(var, value)| var.replace(value).map(drop))
    }

    fn whole_spec(&self, op: &'static str) -> Result<CacheSpec> {
        ensure!(self.chosen.is_none(), Domain, op, "it changes the whole cache, and this is a handle to some rows");
        ensure!(!is_tracing(), Graph, op, "a cache cannot be remade in a traced function; do it between calls");
        self.spec()
    }

    fn spec(&self) -> Result<CacheSpec> {
        let [keys, values, length] = [&self.keys, &self.values, &self.length].map(Var::get);
        let is_whole = (keys.shape(), keys.dtype()) == (values.shape(), values.dtype())
            && keys.dtype().is_float()
            && length.dtype() == Dtype::I64;
        let shape = keys.shape().try_into().ok().filter(|_| is_whole);
        let shape = shape.ok_or_else(|| error!(Shape, OP, "the cache's state was replaced; make a new one"))?;
        Ok(CacheSpec { shape, dtype: keys.dtype() })
    }
}

impl CacheSpec {
    fn expect_dtype(&self, x: &Tensor) -> Result<()> {
        let held = self.dtype;
        let given = x.dtype();
        let fits = given.is_float() && working_dtype(given) == working_dtype(held);
        ensure!(fits, Dtype, OP, "the cache holds {held}, not {given}");
        Ok(())
    }
}

fn numbers(numbers: &[usize]) -> Result<Tensor> {
    Tensor::from_vec([numbers.len()], numbers.iter().map(|&number| i64::try_from(number).unwrap_or(i64::MAX)).collect())
}
