//! The rows of `peers/survey.txt`, whose first lines say how one is written.

use gannet::{
    AttentionOptions, ConvOptions, Dtype, Generator, Interpolation, PadMode, PoolOptions, Reduce, Result, Tensor, vjp,
};

use crate::{Workload, refs};

/// An op on its operands and whole numbers.
type Op = fn(&[&Tensor], &[isize]) -> Result<Tensor>;

const DTYPES: [Dtype; 8] =
    [Dtype::F32, Dtype::F64, Dtype::F16, Dtype::BF16, Dtype::I64, Dtype::I32, Dtype::U8, Dtype::Bool];

fn convolution<const N: usize>(numbers: &[isize]) -> ConvOptions<N> {
    let [stride, padding, groups] = [0, 1, 2].map(|place| numbers[place] as usize);
    ConvOptions::default().stride([stride; N]).padding([padding; N]).groups(groups)
}

fn pooling(numbers: &[isize]) -> PoolOptions {
    let [side, stride, padding] = [0, 1, 2].map(|place| [numbers[place] as usize; 2]);
    PoolOptions::new(side).stride(stride).padding(padding)
}

fn padded(x: &Tensor, width: isize, mode: PadMode) -> Result<Tensor> {
    x.pad(&[[0; 2], [0; 2], [width as usize; 2], [width as usize; 2]], mode)
}

const OPS: &[(&str, Op)] = &[
    ("abs", |x, _| x[0].abs()),
    ("add", |x, _| x[0].add(x[1])),
    ("add_scalar", |x, n| x[0].add_scalar(n[0] as f64)),
    ("all", |x, n| x[0].all(Some(n), false)),
    ("amax", |x, n| x[0].amax(n[0], false)),
    ("and", |x, _| x[0].and(x[1])),
    ("argmax", |x, n| x[0].argmax(n[0], false)),
    ("atan2", |x, _| x[0].atan2(x[1])),
    ("attention", |x, n| x[0].attention(x[1], x[2], x.get(3).copied(), AttentionOptions::default().causal(n[0] == 1))),
    ("avg_pool2d", |x, n| x[0].avg_pool2d(pooling(n))),
    ("bce_with_logits", |x, _| x[0].bce_with_logits(x[1], Reduce::Mean)),
    ("bilinear", |x, n| x[0].interpolate([n[0] as usize; 2], Interpolation::Bilinear, false)),
    ("cast", |x, _| x[0].cast(x[1].dtype())),
    ("cat", |x, n| Tensor::cat(x, n[0])),
    ("clamp", |x, n| x[0].clamp(n[0] as f64, n[1] as f64)),
    ("conv1d", |x, n| x[0].conv1d(x[1], None, convolution(n))),
    ("conv2d", |x, n| x[0].conv2d(x[1], None, convolution(n))),
    ("conv_transpose1d", |x, n| x[0].conv_transpose1d(x[1], None, convolution(n))),
    ("conv_transpose2d", |x, n| x[0].conv_transpose2d(x[1], None, convolution(n))),
    ("copy", |x, _| x[0].copy()),
    ("cross_entropy", |x, _| x[0].cross_entropy(x[1], Reduce::Mean)),
    ("cumprod", |x, n| x[0].cumprod(n[0])),
    ("cumsum", |x, n| x[0].cumsum(n[0])),
    ("digamma", |x, _| x[0].digamma()),
    ("div", |x, _| x[0].div(x[1])),
    ("dropout", |x, _| x[0].dropout(0.1, &Generator::new(0))),
    ("elu", |x, _| x[0].elu(1.0)),
    ("embedding", |x, _| x[0].embedding(x[1])),
    ("eq", |x, _| x[0].eq(x[1])),
    ("erfinv", |x, _| x[0].erfinv()),
    ("exp", |x, _| x[0].exp()),
    ("flip", |x, n| x[0].flip(n)?.to_contiguous()),
    ("floor_div", |x, _| x[0].floor_div(x[1])),
    ("gather", |x, n| x[0].gather(n[0], x[1])),
    ("gelu_erf", |x, _| x[0].gelu_erf()),
    ("global_avg_pool", |x, _| x[0].adaptive_avg_pool2d([1, 1])),
    ("group_norm", |x, n| x[0].group_norm_with(n[0] as usize, Some(x[1]), Some(x[2]), 1e-5)),
    ("hard_swish", |x, _| x[0].hard_swish()),
    ("huber_loss", |x, _| x[0].huber_loss(x[1], 1.0, Reduce::Mean)),
    ("index_add", |x, n| x[0].index_add(n[0], x[1], x[2])),
    ("index_select", |x, n| x[0].index_select(n[0], x[1])),
    ("is_nan", |x, _| x[0].is_nan()),
    ("layer_norm", |x, _| x[0].layer_norm_with(Some(x[1]), Some(x[2]), 1e-5)),
    ("leaky_relu", |x, _| x[0].leaky_relu(0.1)),
    ("log", |x, _| x[0].log()),
    ("log1p", |x, _| x[0].log1p()),
    ("log_softmax", |x, n| x[0].log_softmax(n[0])),
    ("logcumsumexp", |x, n| x[0].logcumsumexp(n[0])),
    ("logsumexp", |x, n| x[0].logsumexp(n[0], false)),
    ("lt", |x, _| x[0].lt(x[1])),
    ("mask_fill", |x, _| x[0].mask_fill(x[1], 0.0)),
    ("masked_select", |x, _| x[0].masked_select(x[1])),
    ("matmul", |x, _| x[0].matmul(x[1])),
    ("max_pool2d", |x, n| x[0].max_pool2d(pooling(n))),
    ("maximum", |x, _| x[0].maximum(x[1])),
    ("mean", |x, n| x[0].mean(Some(n), false)),
    ("mse_loss", |x, _| x[0].mse_loss(x[1], Reduce::Mean)),
    ("mul", |x, _| x[0].mul(x[1])),
    ("nearest", |x, n| x[0].interpolate([n[0] as usize; 2], Interpolation::Nearest, false)),
    ("nonzero", |x, _| x[0].nonzero()),
    ("norm", |x, n| x[0].norm(Some(n), false, 2.0)),
    ("not", |x, _| x[0].not()),
    ("one_hot", |x, n| x[0].one_hot(n[0] as usize)),
    ("pad", |x, n| padded(x[0], n[0], PadMode::Constant(0.0))),
    ("pad_reflect", |x, n| padded(x[0], n[0], PadMode::Reflect)),
    ("permute", |x, n| x[0].permute(n)?.to_contiguous()),
    ("pow", |x, _| x[0].pow(x[1])),
    ("pow_scalar", |x, n| x[0].pow_scalar(n[0] as f64)),
    ("prod", |x, n| x[0].prod(Some(n), false)),
    ("relu", |x, _| x[0].relu()),
    ("rem", |x, _| x[0].rem(x[1])),
    ("repeat_interleave", |x, n| x[0].repeat_interleave(n[0], n[1] as usize)),
    ("rms_norm", |x, _| x[0].rms_norm_with(Some(x[1]), 1e-5)),
    ("roll", |x, n| x[0].roll(n[0], n[1])),
    ("rsqrt", |x, _| x[0].rsqrt()),
    ("scatter", |x, n| x[0].scatter(n[0], x[1], x[2])),
    ("scatter_add", |x, n| x[0].scatter_add(n[0], x[1], x[2])),
    ("sigmoid", |x, _| x[0].sigmoid()),
    ("silu", |x, _| x[0].silu()),
    ("sin", |x, _| x[0].sin()),
    ("softmax", |x, n| x[0].softmax(n[0])),
    ("softplus", |x, _| x[0].softplus()),
    ("sort", |x, n| Ok(x[0].sort(n[0], false)?.0)),
    ("stack", |x, n| Tensor::stack(x, n[0])),
    ("sum", |x, n| x[0].sum(Some(n), false)),
    ("tanh", |x, _| x[0].tanh()),
    ("tile", |x, n| x[0].tile(&[n[0] as usize, n[1] as usize])),
    ("topk", |x, n| Ok(x[0].topk(n[0], n[1] as usize)?.0)),
    ("tril", |x, _| x[0].tril(0)),
    ("variance", |x, n| x[0].variance(Some(n), false)),
    ("where", |x, _| x[0].where_cond(x[1], x[2])),
];

/// An operand as a row writes it.
struct Operand<'a> {
    dtype: Dtype,
    shape: Vec<usize>,
    bound: Option<i64>,
    view: &'a str,
}

impl<'a> Operand<'a> {
    fn parse(word: &'a str) -> Option<Self> {
        let (dtype, rest) = word.split_once('[')?;
        let (shape, rest) = rest.split_once(']')?;
        let (bound, view) = rest.split_once('.').unwrap_or((rest, ""));
        Some(Self {
            dtype: DTYPES.into_iter().find(|known| known.name() == dtype)?,
            shape: shape.split_terminator(',').map(|len| len.parse().ok()).collect::<Option<_>>()?,
            bound: bound.strip_prefix('<').and_then(|bound| bound.parse().ok()),
            view,
        })
    }

    fn draw(&self, generator: &Generator) -> Result<Tensor> {
        let values = match (self.dtype, self.bound) {
            (Dtype::Bool, _) => generator.integers(&self.shape, 0, 2),
            (dtype, None) if dtype.is_float() => generator.uniform(&self.shape, -1.0, 1.0, Dtype::F32),
            (dtype, Some(bound)) if dtype.is_float() => generator.uniform(&self.shape, 0.1, bound as f64, Dtype::F32),
            (_, None) => generator.integers(&self.shape, 1, 100),
            (_, Some(bound)) => generator.integers(&self.shape, 0, bound),
        };
        let x = values?.cast(self.dtype)?;
        let (&width, leading) = self.shape.split_last().unwrap_or((&1, &[]));
        match self.view {
            "t" => x.t(),
            "half" => x.narrow(-1, 0, width / 2),
            "even" => x.unsqueeze(-1)?.reshape(&[-1, width as isize / 2, 2])?.select(-1, 0),
            "last" => x.permute(&[0, 2, 3, 1])?.to_contiguous()?.permute(&[0, 3, 1, 2]),
            view => view.parse().map_or(Ok(x.clone()), |len| x.broadcast_to(&[leading, &[len]].concat())),
        }
    }
}

/// `None` if `row` is not one of the survey.
pub fn workload(row: &str) -> Result<Option<Workload>> {
    let Some((name, rest)) = row.split_once(' ') else { return Ok(None) };
    let Some(&(_, op)) = OPS.iter().find(|op| op.0 == name) else { return Ok(None) };
    let generator = Generator::new(0);
    let numbers: Vec<isize> = rest.split_whitespace().filter_map(|word| word.parse().ok()).collect();
    let operands = rest.split_whitespace().filter_map(Operand::parse).map(|operand| operand.draw(&generator));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    if !row.ends_with("backward") {
        return Ok(Some(Workload::Step("gannet-eager", Box::new(move || op(&refs(&operands), &numbers).map(drop)))));
    }
    let result = op(&refs(&operands), &numbers)?;
    let cotangent = generator.uniform_like(&result, -1.0, 1.0)?;
    let step = move || {
        let floats: Vec<_> = operands.iter().filter(|x| x.dtype().is_float()).collect();
        let of_floats = |floats: &[&Tensor]| {
            let mut floats = floats.iter().copied();
            let given = |x| if Tensor::dtype(x).is_float() { floats.next().unwrap_or(x) } else { x };
            Ok(vec![op(&operands.iter().map(given).collect::<Vec<_>>(), &numbers)?])
        };
        vjp(of_floats, &floats, &[&cotangent]).map(drop)
    };
    Ok(Some(Workload::Step("gannet-eager", Box::new(step))))
}
