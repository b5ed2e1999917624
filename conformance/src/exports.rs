//! Functions to export to ONNX, and inputs to check the files on. The tests load them again, and
//! `tools/parity/export.py` runs them in ONNX Runtime.

use gannet::onnx::Export;
use gannet::{Dtype, Result, Tensor, vjp};

use crate::array::Layout;
use crate::evaluate::{chosen, owned, refs, replaced};
use crate::sample::{Random, Sample};
use crate::{Call, Record};

/// What is exported.
pub type Function = Box<dyn Fn(&[&Tensor]) -> Result<Vec<Tensor>>>;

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
