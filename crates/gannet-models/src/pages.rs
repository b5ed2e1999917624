//! Laying weights out for decoding, which does little but read them.

use gannet_core::{Device, Result, Tensor, Var, release_memory};

/// A buffer of this size gets huge pages, which are read a fifth faster (`decode_smollm2_bf16`).
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The most that is copied at once.
const SLAB_BYTES: usize = 16 << 20;

fn bytes(x: &Tensor) -> usize {
    x.numel() * x.dtype().size_of()
}

/// Moves the matrices among `parameters` that are too small for huge pages side by side, in their order and their layouts.
pub(crate) fn pack_into_huge_pages(parameters: Vec<Var>) -> Result<()> {
    let is_small = |x: Tensor| x.rank() == 2 && x.device() == Device::Cpu && bytes(&x) < HUGE_PAGE_BYTES;
    let mut waiting: Vec<_> = parameters.into_iter().filter(|var| is_small(var.get())).collect();
    while let Some(dtype) = waiting.first().map(|var| var.get().dtype()) {
        let mut group = Vec::new();
        let mut total = 0;
        for var in std::mem::take(&mut waiting) {
            let matrix = var.get();
            if matrix.dtype() == dtype && total + bytes(&matrix) <= SLAB_BYTES {
                total += bytes(&matrix);
                group.push(var);
            } else {
                waiting.push(var);
            }
        }
        if total >= HUGE_PAGE_BYTES {
            share_a_slab(&group)?;
            release_memory();
        }
    }
    Ok(())
}

fn share_a_slab(group: &[Var]) -> Result<()> {
    let is_transposed = |var: &Var| !var.get().is_contiguous();
    let in_memory_order = |var: &Var| if is_transposed(var) { var.get().detach().t() } else { Ok(var.get().detach()) };
    let matrices = group.iter().map(in_memory_order).collect::<Result<Vec<_>>>()?;
    let flat = matrices.iter().map(Tensor::flatten).collect::<Result<Vec<_>>>()?;
    let slab = Tensor::cat(&flat.iter().collect::<Vec<_>>(), 0)?;
    let mut start = 0;
    for (var, matrix) in group.iter().zip(matrices) {
        let moved = slab.narrow(0, start, matrix.numel())?.reshape_to(matrix.shape())?;
        var.replace(&if is_transposed(var) { moved.t()? } else { moved })?;
        start += matrix.numel();
    }
    Ok(())
}
