//! Fitting other people's weights to a module.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use gannet_core::ir::{array, dense_shape};
use gannet_core::{Device, Result, Tensor, Var, ensure, error};
use gannet_nn::nn::{Module, without_memory};
use gannet_nn::{aliases, transposed};

use crate::file::Place;
use crate::weight::Weight;
use crate::{Archive, assign};

impl Archive {
    /// Gives each tensor, [loaded or not](Self::unloaded), the name that `rename` returns for it, and drops those for
    /// which that is `None`.
    pub fn rename(self, mut rename: impl FnMut(&str) -> Option<String>) -> Result<Self> {
        let mut transposed = BTreeSet::new();
        let mut rename_and_track = |old: &str| {
            let new = rename(old)?;
            if self.transposed.contains(old) {
                transposed.insert(new.clone());
            }
            Some(new)
        };
        let tensors = renamed(self.tensors, &mut rename_and_track)?;
        let quantized = renamed(self.quantized, &mut rename_and_track)?;
        Ok(Self { tensors, quantized, unloaded: renamed(self.unloaded, &mut rename)?, transposed, ..self })
    }

    /// Transposes the matrices whose names `selects`, as views. For PyTorch's layers, [`Self::transpose_for`] needs no list.
    pub fn transpose(mut self, mut selects: impl FnMut(&str) -> bool) -> Result<Self> {
        for (name, matrix) in self.tensors.iter_mut().filter(|(name, x)| x.rank() == 2 && selects(name)) {
            *matrix = matrix.t()?;
            self.transposed.insert(name.clone());
        }
        for (name, matrix) in self.quantized.iter_mut().filter(|(name, _)| selects(name)) {
            *matrix = matrix.t();
            self.transposed.insert(name.clone());
        }
        Ok(self)
    }

    /// Transposes the matrices that PyTorch keeps the other way round from `module`: the weights of its linear layers.
    /// That fits PyTorch's file to the module, and the module's own archive to PyTorch.
    pub fn transpose_for(self, module: &impl Module) -> Result<Self> {
        let names: BTreeSet<_> = transposed(module).into_iter().map(|(name, _)| name).collect();
        self.transpose(|name| names.contains(name))
    }

    /// Makes a module straight from the tensors under `path`, which are in PyTorch's layout and leave the archive.
    ///
    /// `make` runs [without memory](without_memory), and the module then takes the tensors as in [`Self::share_with`].
    ///
    /// ```
    /// use gannet::{Dtype, Generator, Tensor, io::Archive, nn::Linear};
    ///
    /// let mut file = Archive::from_iter([("head.weight", Tensor::ones(&[4, 3], Dtype::BF16)?)]);
    /// let head = file.take_pytorch("head", || Ok(Linear::new(3, 4, &Generator::new(0))?.without_bias()))?;
    /// assert_eq!(head.forward(&Tensor::ones(&[3], Dtype::F32)?)?.to_vec_f32()?, [3.0; 4]);
    /// # gannet::Result::<()>::Ok(())
    /// ```
    pub fn take_pytorch<M: Module>(&mut self, path: &str, make: impl FnOnce() -> Result<M>) -> Result<M> {
        let module = without_memory(make)?;
        self.fill(path, &module)?;
        Ok(module)
    }

    fn fill(&mut self, path: &str, module: &dyn Module) -> Result<()> {
        let placed = BTreeMap::from([(path, module)]);
        let tensors = beneath(&self.tensors, path);
        let unloaded = beneath(&self.unloaded, path);
        let part = Self { tensors, quantized: beneath(&self.quantized, path), unloaded, ..Self::default() }
            .transpose_for(&placed)?;
        part.assign("Archive::take_pytorch", &placed, &|old, new| new.to(old.device()))?;
        part.tensors.keys().for_each(|name| drop(self.tensors.remove(name)));
        part.quantized.keys().for_each(|name| drop(self.quantized.remove(name)));
        Ok(())
    }

    /// Copies the tensors into the parameters and buffers of `module` that have their names, converting floats to
    /// its dtypes. A tied weight may be under any or all of its names. A quantised matrix stays so if it is the weight of
    /// a linear layer or an embedding.
    ///
    /// If any name is missing, unused or mis-shaped, the error lists them together and nothing changes.
    ///
    /// ```
    /// use gannet::{Dtype, Generator, Tensor, io::Archive, nn::Linear};
    ///
    /// let file = Archive::from_iter([("fc.weight", Tensor::ones(&[4, 3], Dtype::F16)?)]);
    /// let layer = Linear::new(3, 4, &Generator::new(0))?.without_bias();
    /// file.rename(|name| name.strip_prefix("fc.").map(String::from))?.transpose_for(&layer)?.load_into(&layer)?;
    /// assert_eq!(layer.weight.get().to_vec_f32()?, [1.0; 12]);
    /// # gannet::Result::<()>::Ok(())
    /// ```
    pub fn load_into(&self, module: &impl Module) -> Result<()> {
        self.assign("Archive::load_into", module, &|old, new| new.cast(old.dtype())?.copy()?.to(old.device()))
    }

    /// [`Self::load_into`] without the copies: the module takes the tensors with their own float dtypes and layouts,
    /// and those from [`load_mapped`](crate::load_mapped) stay in their file until they are updated.
    pub fn share_with(&self, module: &impl Module) -> Result<()> {
        self.assign("Archive::share_with", module, &|old, new| new.to(old.device()))
    }

    fn assign(
        &self,
        op: &'static str,
        module: &dyn Module,
        fit: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        module.named_state().iter().try_for_each(|(name, _)| self.expect_loaded(op, name))?;
        self.expect_none_forgotten(op, module)?;
        let mut tensors = self.weights(op)?;
        for (alias, name) in aliases(module) {
            let Some(tensor) = tensors.remove(&alias) else { continue };
            let first = tensors.entry(name.clone()).or_insert_with(|| tensor.clone());
            ensure!(
                same(first, &tensor)?,
                Format,
                op,
                "{name} and {alias} are tied in the module, but differ in the file"
            );
        }
        let pairs = assign::pair(Place { op, path: Path::new("the file") }, module, tensors, true)?;
        let fitted = |(_, var, new): &(String, Var, Weight)| match new {
            Weight::Plain(new) => fit(&var.get(), &new.detach())?.to(var.get().device()).map(Weight::Plain),
            Weight::Quantized(new) => new.to(var.get().device()).map(Weight::Quantized),
        };
        let values = pairs.iter().map(fitted).collect::<Result<Vec<_>>>()?;
        pairs.iter().zip(values).try_for_each(|((_, var, _), value)| value.store_in(var))
    }

    /// A square weight fits either way round. So if the list given to [`Self::transpose`] has every oblong one, a square
    /// one that it lacks was forgotten.
    fn expect_none_forgotten(&self, op: &'static str, module: &dyn Module) -> Result<()> {
        let mut weights = transposed(module);
        weights.retain(|(name, _)| self.holds(name));
        let (listed, left): (Vec<_>, Vec<_>) = weights.iter().partition(|(name, _)| self.transposed.contains(name));
        let is_square = |var: &Var| matches!(dense_shape(var)[..], [rows, columns] if rows == columns);
        match left.first() {
            Some((name, _)) if !listed.is_empty() && left.iter().all(|(_, var)| is_square(var)) => {
                let fix = "use Archive::transpose_for, or load that layer on its own";
                Err(error!(Format, op, "{name} was not transposed, though other linear weights were; {fix}"))
            }
            _ => Ok(()),
        }
    }
}

/// The entries at `path` and under it.
fn beneath<T: Clone>(entries: &BTreeMap<String, T>, path: &str) -> BTreeMap<String, T> {
    let mut found = BTreeMap::new();
    for (name, entry) in entries.range(path.to_owned()..) {
        let Some(rest) = name.strip_prefix(path) else { break };
        if path.is_empty() || rest.is_empty() || rest.starts_with('.') {
            found.insert(name.clone(), entry.clone());
        }
    }
    found
}

fn renamed<T>(
    entries: BTreeMap<String, T>,
    rename: &mut dyn FnMut(&str) -> Option<String>,
) -> Result<BTreeMap<String, T>> {
    let mut result = BTreeMap::new();
    for (old, entry) in entries {
        let Some(new) = rename(&old) else { continue };
        ensure!(!result.contains_key(&new), Domain, "Archive::rename", "{old:?} is the second to be named {new:?}");
        result.insert(new, entry);
    }
    Ok(result)
}

fn same(a: &Weight, b: &Weight) -> Result<bool> {
    // The text has the shape, and the dtype or the format of the blocks.
    if a.to_string() != b.to_string() {
        return Ok(false);
    }
    let a = a.stored()?.to_contiguous()?.to(Device::Cpu)?;
    let b = b.stored()?.to_contiguous()?.to(Device::Cpu)?;
    let a = array("same", &a)?.as_bytes();
    let b = array("same", &b)?.as_bytes();
    Ok(std::ptr::eq(a, b) || a == b)
}
