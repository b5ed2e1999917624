//! An entry of an archive or the value of a `Var`, quantised or not.

use std::fmt;
use std::ops::Range;

use gannet_core::{Dtype, QuantizedMatrix, Result, Tensor, Var};

#[derive(Clone)]
pub(crate) enum Weight {
    Plain(Tensor),
    Quantized(QuantizedMatrix),
}

impl Weight {
    pub fn of(var: &Var) -> Self {
        var.quantized().map_or_else(|| Self::Plain(var.get().detach()), Self::Quantized)
    }

    pub fn store_in(&self, var: &Var) -> Result<()> {
        match self {
            Self::Plain(tensor) => var.replace(tensor).map(drop),
            Self::Quantized(matrix) => var.set_quantized(matrix),
        }
    }

    pub fn shape(&self) -> Vec<usize> {
        match self {
            Self::Plain(tensor) => tensor.shape().into(),
            Self::Quantized(matrix) => matrix.shape().into(),
        }
    }

    /// The dtype of its values.
    pub fn dtype(&self) -> Dtype {
        if let Self::Plain(tensor) = self { tensor.dtype() } else { Dtype::F32 }
    }

    /// What a file holds of it.
    pub fn stored(&self) -> Result<Tensor> {
        match self {
            Self::Plain(tensor) => Ok(tensor.detach()),
            Self::Quantized(matrix) => matrix.to_blocks(),
        }
    }

    /// The size of [`Self::stored`].
    pub fn bytes(&self) -> usize {
        match self {
            Self::Plain(tensor) => byte_len(tensor),
            Self::Quantized(matrix) => {
                matrix.shape().iter().product::<usize>() / matrix.format().block_len() * matrix.format().block_bytes()
            }
        }
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(tensor) => write!(f, "{:?} {}", tensor.shape(), tensor.dtype()),
            Self::Quantized(matrix) => write!(f, "{:?} {}", matrix.shape(), matrix.format()),
        }
    }
}

pub(crate) fn byte_len(tensor: &Tensor) -> usize {
    tensor.numel().saturating_mul(tensor.dtype().size_of())
}

/// Cuts a list of weights with these `sizes` into shards of at most `max_bytes` each, unless one weight is larger. An empty
/// list gives one empty shard.
pub(crate) fn shard_ranges(sizes: &[usize], max_bytes: usize) -> Vec<Range<usize>> {
    let mut shards = Vec::new();
    let mut start = 0;
    let mut used = 0usize;
    for (index, &bytes) in sizes.iter().enumerate() {
        if used > 0 && used.saturating_add(bytes) > max_bytes {
            shards.push(start..index);
            start = index;
            used = 0;
        }
        used = used.saturating_add(bytes);
    }
    shards.push(start..sizes.len());
    shards
}
