//! Fitting other people's weights to a module.

use std::collections::BTreeMap;
use std::path::Path;

use gannet_core::ir::array;
use gannet_core::{Device, Result, Tensor, Var, ensure};
use gannet_nn::aliases;
use gannet_nn::nn::Module;

use crate::file::Place;
use crate::{Archive, assign};

impl Archive {
    /// Gives each tensor, [loaded or not](Self::unloaded), the name that `rename` returns for it, and drops those for
    /// which that is `None`.
    pub fn rename(self, mut rename: impl FnMut(&str) -> Option<String>) -> Result<Self> {
        let tensors = renamed(self.tensors, &mut rename)?;
        Ok(Self { tensors, unloaded: renamed(self.unloaded, &mut rename)?, ..self })
    }

    /// Transposes the matrices whose names `selects`, as views. PyTorch keeps a linear layer's as `[out, in]`.
    pub fn transpose(mut self, mut selects: impl FnMut(&str) -> bool) -> Result<Self> {
        for (_, matrix) in self.tensors.iter_mut().filter(|(name, x)| x.rank() == 2 && selects(name)) {
            *matrix = matrix.t()?;
        }
        Ok(self)
    }

    /// Copies the tensors into the parameters and buffers of `module` that have their names, converting floats to
    /// its dtypes. A tied weight may be under any or all of its names.
    ///
    /// If any name is missing, unused or mis-shaped, the error lists them together and nothing changes.
    ///
    /// ```
    /// use gannet::{Dtype, Generator, Tensor, io::Archive, nn::Linear};
    ///
    /// let file = Archive::from_iter([("fc.weight", Tensor::ones(&[4, 3], Dtype::F16)?)]);
    /// let layer = Linear::new(3, 4, &Generator::new(0))?.without_bias();
    /// file.rename(|name| name.strip_prefix("fc.").map(String::from))?.transpose(|_| true)?.load_into(&layer)?;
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
        let mut tensors = self.tensors.clone();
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
        let fitted = |(_, var, new): &(String, Var, Tensor)| fit(&var.get(), &new.detach())?.to(var.get().device());
        let values = pairs.iter().map(fitted).collect::<Result<Vec<_>>>()?;
        pairs.iter().zip(values).try_for_each(|((_, var, _), value)| var.replace(&value).map(drop))
    }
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

fn same(a: &Tensor, b: &Tensor) -> Result<bool> {
    if (a.shape(), a.dtype()) != (b.shape(), b.dtype()) {
        return Ok(false);
    }
    let (a, b) = (a.detach().to_contiguous()?.to(Device::Cpu)?, b.detach().to_contiguous()?.to(Device::Cpu)?);
    let (a, b) = (array("same", &a)?.as_bytes(), array("same", &b)?.as_bytes());
    Ok(std::ptr::eq(a, b) || a == b)
}
