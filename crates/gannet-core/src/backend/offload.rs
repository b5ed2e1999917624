//! Whether a product of CPU tensors is shared with GPUs, and with which.

use std::sync::LazyLock;

use gannet_gpu::AdapterKind;
use gannet_gpu::offload::{Job, Offload};
use gannet_gpu::runtime::wgpu;
use gannet_kernels::gemm::{self, Options};
use gannet_kernels::{ArrayMut, ArrayRef, Result};

/// [`gemm::matmul`], with the help of the real GPUs in use if the product is large.
pub(crate) fn matmul(a: ArrayRef, b: ArrayRef, mut out: ArrayMut, options: Options) -> Result {
    static OFFLOAD: LazyLock<Offload> = LazyLock::new(Offload::default);
    let job = Job { a, b, options };
    if job.is_eligible(&out) && crate::runtime::offloads() {
        let real = wgpu::in_use().into_iter().enumerate().filter(|(_, adapter)| adapter.kind != AdapterKind::Software);
        let gpus: Vec<_> = real.filter_map(|(number, _)| wgpu::device(number).ok()).collect();
        if !gpus.is_empty() {
            return OFFLOAD.run(&gpus, job, &mut out);
        }
    }
    gemm::matmul(a, b, out, options)
}
