//! Functions to export to ONNX, and inputs to check the files on. The tests load them again, and
//! `tools/parity/export.py` runs them in ONNX Runtime.

use gannet::nn::{BatchNorm, Conv2d, Embedding, Linear, Module, MultiHeadAttention, TransformerBlock};
use gannet::onnx::Export;
use gannet::{ConvOptions, Dtype, Generator, Interpolation, PadMode, PoolOptions, Reduce, Result, RopeOptions, Tensor};
use gannet::{grad, vjp};

use crate::array::Layout;
use crate::evaluate::{chosen, owned, refs, replaced};
use crate::sample::{Random, Sample};
use crate::{Call, Record};

type Function = Box<dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>>>;

/// A function and how it is exported.
pub struct Subject {
    /// What it is.
    pub name: String,
    /// The function.
    pub function: Function,
    /// The input, axis and name of each named dimension.
    pub dimensions: Vec<(usize, usize, &'static str)>,
    /// Sets of inputs. The first is the export's examples.
    pub inputs: Vec<Vec<Tensor>>,
}

impl Subject {
    /// The export.
    pub fn export(&self) -> Export<'_> {
        let export = Export::function(&self.function, &refs(&self.inputs[0]));
        self.dimensions.iter().fold(export, |export, &(input, axis, name)| export.name_dimension(input, axis, name))
    }

    /// The op of `record` on a sample, with `dtype` under test; and its gradients too if `differentiates`.
    pub fn of_op(record: &'static Record, sample: &Sample, dtype: Dtype, differentiates: bool) -> Result<Self> {
        let present: Vec<_> = (0..sample.args.len()).filter(|&index| sample.args[index].is_some()).collect();
        let is_varied = |index: &usize| {
            differentiates
                && !record.constant_args.contains(index)
                && sample.args[*index].iter().any(|x| x.dtype.is_none())
        };
        let varied: Vec<_> = present.iter().copied().filter(is_varied).collect();
        let (attrs, count) = (sample.attrs.clone(), sample.args.len());
        let function = move |inputs: &[&Tensor]| {
            let args = replaced(&vec![None; count], &present, &owned(inputs));
            let call =
                |x: &[&Tensor]| (record.call)(&Call { args: &replaced(&args, &varied, &owned(x)), attrs: &attrs });
            let mut results = call(&[])?;
            if !varied.is_empty() && results.first().is_some_and(|first| first.dtype().is_float()) {
                let cotangent = results[0].clamp(-2.0, 2.0)?.cos()?;
                results.extend(vjp(|x| Ok(call(x)?[..1].to_vec()), &refs(&chosen(&args, &varied)), &[&cotangent])?.1);
            }
            Ok(results)
        };
        let name = format!(
            "{} on {} in {dtype}{}",
            record.name,
            sample.text,
            if differentiates { " with gradients" } else { "" }
        );
        let inputs = vec![drawn(record, sample, dtype)?];
        Ok(Self { name, function: Box::new(function), dimensions: Vec::new(), inputs })
    }

    /// [`Self::of_op`] once for each length among the sample's axes, with all the axes of that length named, and with
    /// inputs of other lengths at which the op works.
    pub fn of_op_at_any_length(record: &'static Record, sample: &Sample, differentiates: bool) -> Result<Vec<Self>> {
        let shapes = || sample.args.iter().flatten().map(|arg| &arg.shape);
        let mut lengths: Vec<_> = shapes().flatten().copied().filter(|&len| len > 1).collect();
        lengths.sort_unstable();
        lengths.dedup();
        let open = |len: usize| {
            let mut subject = Self::of_op(record, sample, Dtype::F32, differentiates)?;
            subject.name += &format!(", open at {len}");
            for (input, shape) in shapes().enumerate() {
                subject
                    .dimensions
                    .extend((0..shape.len()).filter(|&axis| shape[axis] == len).map(|axis| (input, axis, "n")));
            }
            // The work of a convolution can grow with the seventh power of this.
            let far = len + if subject.dimensions.len() > 3 { 6 } else { 40 };
            for other in [1, len - 1, len + 1, far] {
                let mut resized = sample.clone();
                let axes = resized.args.iter_mut().flatten().flat_map(|arg| &mut arg.shape);
                axes.filter(|axis| **axis == len).for_each(|axis| *axis = other);
                subject
                    .inputs
                    .extend(drawn(record, &resized, Dtype::F32).ok().filter(|x| (subject.function)(&refs(x)).is_ok()));
            }
            Ok(subject)
        };
        lengths.into_iter().map(open).collect()
    }
}

fn drawn(record: &Record, sample: &Sample, dtype: Dtype) -> Result<Vec<Tensor>> {
    let args = sample.draw(dtype, record.domain, &mut Random::of(record.name));
    args.iter().flatten().map(|arg| arg.tensor(Layout::Packed)).collect()
}

/// Whole models with named dimensions, and inputs of other sizes than those that they are exported at.
pub fn networks() -> Result<Vec<Subject>> {
    let g = &Generator::new(0);
    let floats = |shape: &[usize]| g.normal(shape, 0.0, 1.0, Dtype::F32);
    let tokens =
        |sizes: &[[usize; 2]]| sizes.iter().map(|shape| Ok(vec![g.integers(shape, 0, 11)?])).collect::<Result<_>>();
    let sequences = vec![(0, 0, "batch"), (0, 1, "length")];
    let subject =
        |name: &str, function, dimensions, inputs| Subject { name: name.into(), function, dimensions, inputs };

    let (words, places) = (Embedding::new(11, 16, g)?, Embedding::new(64, 16, g)?);
    let block = TransformerBlock::new(MultiHeadAttention::new(16, 4, g)?.causal(true), g)?;
    let decoder: Function = Box::new(move |x| {
        let positions = Tensor::arange(0.0, x[0].shape()[1] as f64, 1.0, Dtype::I64)?;
        let logits = words.logits(&block.forward(&words.forward(x[0])?.add(&places.forward(&positions)?)?)?)?;
        Ok(vec![logits.select(1, -1)?, logits.cross_entropy(x[0], Reduce::Mean)?, logits])
    });

    let (table, mix) = (floats(&[11, 24])?, Linear::new(24, 24, g)?);
    let rotary: Function = Box::new(move |x| {
        let heads = |y: Tensor| y.reshape(&[x[0].shape()[0] as isize, -1, 4, 6])?.swap_axes(1, 2);
        let y = table.embedding(x[0])?.rms_norm(1e-6)?;
        let (q, v) = (heads(mix.forward(&y)?)?.rope(RopeOptions::default())?, heads(y.silu()?)?.narrow(1, 0, 2)?);
        let padding = x[0].gt(&x[0].zeros_like()?)?.unsqueeze(1)?.unsqueeze(1)?;
        let mixed = q.attention(&v, &v, Some(&padding), Default::default())?;
        Ok(vec![mixed.mean(Some(&[2]), false)?, y.sigmoid()?.gated_scan(&y)?.variance(Some(&[0, 1]), false)?])
    });

    let (first, norm) =
        (Conv2d::new(3, 8, [3, 3], ConvOptions::default().stride([2, 2]).padding([1, 1]), g)?, BatchNorm::new(8)?);
    norm.forward(&floats(&[4, 8, 2, 2])?)?;
    norm.eval();
    let filter = floats(&[8, 2, 2, 2])?;
    let images: Function = Box::new(move |x| {
        let y =
            norm.forward(&first.forward(&x[0].pad(&[[0, 0], [0, 0], [1, 2], [2, 0]], PadMode::Reflect)?)?)?.relu()?;
        let y = y.max_pool2d(PoolOptions::new([3, 3]).stride([2, 2]).padding([1, 1]))?;
        let doubled = y.interpolate([2 * y.shape()[2], 2 * y.shape()[3]], Interpolation::Bilinear, false)?;
        let spread = doubled.conv_transpose2d(&filter, None, ConvOptions::default().stride([2, 2]))?;
        Ok(vec![y.adaptive_avg_pool2d([1, 1])?, spread.reshape(&[x[0].shape()[0] as isize, -1])?])
    });
    let pictures = [[1, 3, 24, 20], [3, 3, 9, 31], [2, 3, 64, 5]].iter().map(|shape| Ok(vec![floats(shape)?]));

    let layers = [Linear::new(5, 7, g)?, Linear::new(7, 1, g)?];
    let gradients: Function = Box::new(move |x| {
        let loss = layers[1].forward(&layers[0].forward(x[0])?.gelu()?)?.mse_loss(x[1], Reduce::Mean)?;
        let gradients = grad(&loss, &refs(&layers.parameters().iter().map(gannet::Var::get).collect::<Vec<_>>()))?;
        Ok([vec![gannet::optim::global_norm(&refs(&gradients))?], gradients].concat())
    });
    let rows = [4, 1, 100].iter().map(|&rows| Ok(vec![floats(&[rows, 5])?, floats(&[rows, 1])?]));

    Ok(vec![
        subject("a decoder", decoder, sequences.clone(), tokens(&[[1, 12], [5, 1], [3, 64], [4, 4]])?),
        subject("rotary attention and a scan", rotary, sequences, tokens(&[[2, 32], [1, 1], [7, 32], [40, 5]])?),
        subject(
            "a convolutional net",
            images,
            vec![(0, 0, "n"), (0, 2, "h"), (0, 3, "w")],
            pictures.collect::<Result<_>>()?,
        ),
        subject("a perceptron's gradients", gradients, vec![(0, 0, "n"), (1, 0, "n")], rows.collect::<Result<_>>()?),
    ])
}
