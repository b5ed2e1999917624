//! Making layers from a model's file of weights.

use std::cell::RefCell;
use std::path::PathBuf;

use gannet_core::ops::ConvOptions;
use gannet_core::{Dtype, Error, ErrorKind, Generator, Result, Tensor, Var};
use gannet_io::Archive;

use crate::errors::fault;
use crate::hub::Files;
use crate::nn::{BatchNorm, Conv1d, Conv2d, Dropout, Embedding, Init, LayerNorm, Linear, Module, RmsNorm};

/// A file's tensors, which leave it as layers are made. Matrices of half floats stay so, and all else becomes `f32`.
pub(crate) struct Weights {
    archive: RefCell<Archive>,
    path: PathBuf,
    origins: RefCell<Vec<Origin>>,
    /// For the model's dropout.
    pub generator: Generator,
}

/// Where a parameter was in the file.
#[derive(Debug, Clone)]
pub(crate) struct Origin {
    pub name: String,
    pub var: Var,
    /// Whether the file has it the other way round.
    pub is_transposed: bool,
}

impl Weights {
    pub fn read(files: &Files) -> Result<Self> {
        let (archive, path) = files.weights("")?;
        Self::new(archive, path)
    }

    pub fn new(mut archive: Archive, path: PathBuf) -> Result<Self> {
        for x in archive.tensors.values_mut().filter(|x| x.dtype().is_float()) {
            if x.rank() != 2 || x.dtype() == Dtype::F64 {
                *x = x.cast(Dtype::F32)?;
            }
        }
        Ok(Self { archive: archive.into(), path, origins: RefCell::default(), generator: Generator::new(0) })
    }

    pub fn rename(&self, rename: impl FnMut(&str) -> Option<String>) -> Result<()> {
        self.archive.replace(self.archive.take().rename(rename)?);
        Ok(())
    }

    /// Drops the tensors whose names have one of these endings.
    pub fn ignore(&self, endings: &[&str]) -> Result<()> {
        self.rename(|name| (!endings.iter().any(|ending| name.ends_with(ending))).then(|| name.into()))
    }

    /// A model that was saved without a head lacks the `prefix` of its names. This adds it to all but the `heads`.
    pub fn ensure_prefix(&self, prefix: &str, heads: &[&str]) -> Result<()> {
        if self.has(prefix) {
            return Ok(());
        }
        let is_head = |name: &str| heads.iter().any(|head| name.starts_with(head));
        self.rename(|name| Some(if is_head(name) { name.into() } else { format!("{prefix}{name}") }))
    }

    /// Whether any name that is left starts with `start`.
    pub fn has(&self, start: &str) -> bool {
        self.archive.borrow().names().any(|name| name.starts_with(start))
    }

    pub fn count(&self) -> usize {
        self.archive.borrow().names().count()
    }

    /// The tensor of this name, which stays in the file.
    pub fn peek(&self, name: &str) -> Option<Tensor> {
        self.archive.borrow().tensors.get(name).cloned()
    }

    /// Puts a tensor in the place of what the file has under `name`.
    fn put(&self, name: &str, tensor: Tensor) {
        self.archive.borrow_mut().tensors.insert(name.into(), tensor);
    }

    pub fn error(&self, cause: &str) -> Error {
        fault(ErrorKind::Format, &self.path, cause)
    }

    /// The module that `make` describes, from the tensors under `path`.
    pub fn take<M: Module>(&self, path: &str, make: impl FnOnce(&Generator) -> Result<M>) -> Result<M> {
        let module = self.archive.borrow_mut().take_pytorch(path, || make(&self.generator));
        let misfit = |error: Error| fault(error.kind(), &self.path, error.message().trim_start_matches("the file: "));
        let module = module.map_err(misfit)?;
        self.note_origins(path, &module);
        Ok(module)
    }

    fn note_origins(&self, path: &str, module: &dyn Module) {
        let transposed = gannet_nn::transposed(module);
        let origin = |(name, var): (String, Var)| Origin {
            name: format!("{path}.{name}"),
            is_transposed: transposed.iter().any(|(_, other)| *other == var),
            var,
        };
        self.origins.borrow_mut().extend(module.named_state().into_iter().map(origin));
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Var> {
        self.take(name, |generator| Init::Normal(1.0).var(shape, generator))
    }

    pub fn linear(&self, path: &str, [inputs, outputs]: [usize; 2], has_bias: bool) -> Result<Linear> {
        let layer = |generator: &_| Linear::new(inputs, outputs, generator);
        self.take(
            path,
            |generator| if has_bias { layer(generator) } else { layer(generator).map(Linear::without_bias) },
        )
    }

    /// A linear layer whose weight the file has as `[in, out]`, as GPT-2's. In memory it lies as any other does, so that
    /// a row's result does not depend on its batch.
    pub fn untransposed_linear(&self, path: &str, sizes: [usize; 2]) -> Result<Linear> {
        let name = format!("{path}.weight");
        if let Some(weight) = self.peek(&name).filter(|weight| weight.rank() == 2) {
            self.put(&name, weight.t()?.to_contiguous()?);
        }
        let layer = self.linear(path, sizes, true)?;
        for origin in self.origins.borrow_mut().iter_mut().filter(|origin| origin.var == layer.weight) {
            origin.is_transposed = false;
        }
        Ok(layer)
    }

    pub fn table(&self, path: &str, rows: usize, width: usize) -> Result<Embedding> {
        self.take(path, |generator| Embedding::new(rows, width, generator))
    }

    /// The table of a model's input tokens, and that of its output layer, which is under `paths[1]`. If they are `tied`,
    /// either one serves as both; but a file that has two different ones means them.
    pub fn token_tables(&self, paths: [&str; 2], [tokens, width]: [usize; 2], tied: bool) -> Result<[Embedding; 2]> {
        let [input_name, output_name] = paths.map(|path| format!("{path}.weight"));
        let is_shared = tied && self.merge_tables(&input_name, &output_name)?;
        let input = self.table(paths[0], tokens, width)?;
        let output = if is_shared { input.clone() } else { self.table(paths[1], tokens, width)? };
        Ok([input, output])
    }

    /// Whether one table can serve as both, because the file has only one or has the same twice. It is left under `input_name`.
    fn merge_tables(&self, input_name: &str, output_name: &str) -> Result<bool> {
        let Some(output) = self.peek(output_name) else {
            // A quantised table is no tensor.
            return Ok(!self.has(output_name));
        };
        match self.peek(input_name) {
            Some(input) if !are_equal(&input, &output)? => return Ok(false),
            Some(_) => {}
            None => self.put(input_name, output),
        }
        self.archive.borrow_mut().tensors.remove(output_name);
        Ok(true)
    }

    pub fn layer_norm(&self, path: &str, width: usize, eps: f64) -> Result<LayerNorm> {
        let mut norm = self.take(path, |_| LayerNorm::new(width))?;
        norm.eps = eps;
        Ok(norm)
    }

    pub fn rms_norm(&self, path: &str, width: usize, eps: f64) -> Result<RmsNorm> {
        let mut norm = self.take(path, |_| RmsNorm::new(width))?;
        norm.eps = eps;
        Ok(norm)
    }

    pub fn batch_norm(&self, path: &str, channels: usize) -> Result<BatchNorm> {
        // It changes no result, and older files lack it.
        let count = format!("{path}.num_batches_tracked");
        if self.peek(&count).is_none() {
            self.put(&count, Tensor::scalar(0i64)?);
        }
        self.take(path, |_| BatchNorm::new(channels))
    }

    pub fn conv1d(&self, path: &str, [inputs, outputs]: [usize; 2], size: usize, stride: usize) -> Result<Conv1d> {
        let options = ConvOptions::default().stride([stride]).padding([size / 2]);
        self.take(path, |generator| Conv1d::new(inputs, outputs, [size], options, generator))
    }

    /// A convolution without a bias, padded by half its `size`.
    pub fn conv2d(&self, path: &str, [inputs, outputs]: [usize; 2], size: usize, stride: usize) -> Result<Conv2d> {
        let options = ConvOptions::default().stride([stride; 2]).padding([size / 2; 2]);
        self.take(path, |generator| {
            Conv2d::new(inputs, outputs, [size; 2], options, generator).map(Conv2d::without_bias)
        })
    }

    pub fn dropout(&self, probability: f64) -> Result<Option<Dropout>> {
        if probability > 0.0 { Dropout::new(probability, &self.generator).map(Some) } else { Ok(None) }
    }

    pub fn origins(&self) -> Vec<Origin> {
        self.origins.take()
    }

    /// The names that no layer has taken, such as those of another head. Any that start with `backbone` are an error:
    /// the file then has a model that its configuration does not describe.
    pub fn finish(&self, backbone: &str) -> Result<Vec<String>> {
        let unused: Vec<_> = self.archive.take().names().cloned().collect();
        if let Some(name) = unused.iter().find(|name| name.starts_with(backbone)) {
            return Err(self.error(&format!("it has {name:?}, for which the configuration has no place")));
        }
        // What was in the file but is not needed waits in the pool.
        gannet_core::release_memory();
        Ok(unused)
    }
}

pub(crate) fn are_equal(a: &Tensor, b: &Tensor) -> Result<bool> {
    Ok(a.shape() == b.shape() && a.dtype() == b.dtype() && a.eq(b)?.all(None, false)?.item()?)
}
