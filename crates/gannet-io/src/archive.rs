//! The content of a file, whatever its format.

use std::collections::{BTreeMap, BTreeSet};

use gannet_core::{ErrorKind, QuantizedMatrix, Result, Tensor, ensure, error};
use gannet_nn::nn::Module;

use crate::file::Place;
use crate::weight::Weight;

/// The name of a tensor that is alone in its file, and of a `Var` that is outside any field.
pub(crate) const ALONE: &str = "value";

/// What a file holds: named tensors, and notes as text.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Archive {
    /// The tensors by name.
    pub tensors: BTreeMap<String, Tensor>,
    /// The quantised matrices by name.
    pub quantized: BTreeMap<String, QuantizedMatrix>,
    /// Notes by name.
    pub metadata: BTreeMap<String, String>,
    /// The file's tensors that gannet cannot hold, such as sparse ones, each with the cause. Saving the archive would
    /// lose them, so that is an error until this is cleared.
    pub unloaded: BTreeMap<String, String>,
    /// The names that [`Self::transpose`] has selected.
    pub(crate) transposed: BTreeSet<String>,
}

impl Archive {
    /// The present values of the parameters and buffers of `module`. It is an error if two have the same name.
    pub fn of(module: &impl Module) -> Result<Self> {
        let mut archive = Self::default();
        for (name, var) in module.named_state() {
            ensure!(!archive.has(&name), Domain, "Archive::of", "two Vars are named {name:?}");
            match Weight::of(&var) {
                Weight::Plain(tensor) => drop(archive.tensors.insert(name, tensor)),
                Weight::Quantized(matrix) => drop(archive.quantized.insert(name, matrix)),
            }
        }
        Ok(archive)
    }

    /// The tensor of this name, or an error that says why there is none.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        let op = "Archive::tensor";
        self.expect_loaded(op, name)?;
        ensure!(!self.quantized.contains_key(name), Dtype, op, "{name:?} is a quantised matrix; it is in `quantized`");
        self.tensors.get(name).ok_or_else(|| match self.metadata.get(name) {
            Some(note) => error!(Format, op, "{name:?} is not a tensor, but the note {note:.100}"),
            None => error!(Format, op, "none of the {} tensors is named {name:?}", self.tensors.len()),
        })
    }

    /// The names of its tensors, loaded or not, and of its quantised matrices.
    #[doc(hidden)]
    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.tensors.keys().chain(self.quantized.keys()).chain(self.unloaded.keys())
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.holds(name) || self.unloaded.contains_key(name)
    }

    pub(crate) fn holds(&self, name: &str) -> bool {
        self.tensors.contains_key(name) || self.quantized.contains_key(name)
    }

    /// Its tensors and its quantised matrices together.
    pub(crate) fn weights(&self, op: &'static str) -> Result<BTreeMap<String, Weight>> {
        let mut weights: BTreeMap<_, _> =
            self.tensors.iter().map(|(name, x)| (name.clone(), Weight::Plain(x.clone()))).collect();
        for (name, matrix) in &self.quantized {
            let other = weights.insert(name.clone(), Weight::Quantized(matrix.clone()));
            ensure!(other.is_none(), Domain, op, "a tensor and a quantised matrix are both named {name:?}");
        }
        Ok(weights)
    }

    /// Adds a tensor of a file, or the cause for which it is left out.
    pub(crate) fn add(&mut self, name: &str, tensor: Result<Tensor, String>) {
        match tensor {
            Ok(tensor) => drop(self.tensors.insert(name.into(), tensor)),
            Err(cause) => drop(self.unloaded.insert(name.into(), cause)),
        }
    }

    /// The tensors that were left out, and that the user has not supplied since.
    fn lacking(&self) -> impl Iterator<Item = (&String, &String)> {
        self.unloaded.iter().filter(|(name, _)| !self.holds(name))
    }

    pub(crate) fn expect_loaded(&self, op: &'static str, name: &str) -> Result<()> {
        match self.unloaded.get(name).filter(|_| !self.holds(name)) {
            Some(cause) => Err(error!(Unsupported, op, "{name:?} is in the file, but was not loaded: {cause}")),
            None => Ok(()),
        }
    }

    pub(crate) fn expect_whole(&self, place: Place) -> Result<()> {
        let Some((name, cause)) = self.lacking().next() else { return Ok(()) };
        let fix = "clear the archive's `unloaded` to save without it";
        Err(place.error(ErrorKind::Unsupported, format_args!("{name:?} was not loaded ({cause}); {fix}")))
    }
}

impl<N: Into<String>> FromIterator<(N, Tensor)> for Archive {
    fn from_iter<I: IntoIterator<Item = (N, Tensor)>>(tensors: I) -> Self {
        Self { tensors: tensors.into_iter().map(|(name, x)| (name.into(), x)).collect(), ..Self::default() }
    }
}
