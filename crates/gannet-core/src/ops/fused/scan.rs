//! The gated recurrence.

use gannet_base::Lengths;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::fused::recurrence;
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef};
use smallvec::smallvec;

use super::{apply_float, decomposed};
use crate::apply::{apply, apply_multi};
use crate::autograd::{Backward, Grad, Grads};
use crate::kernel::Kernel;
use crate::op::{Op, Slot, Spec, Specs};
use crate::{Result, Tensor};

/// Every `h[t] = a[t] h[t - 1] + b[t]` along axis 1 of `a` and `b`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GatedScan;

/// The scan back through time: from the gradient of `h`, `a` and `h` to the gradient of `b`, and then that of `a`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GatedScanBackward {
    /// Whether the gradient of `a` is an output.
    pub gates: bool,
}

/// `x` one step later in time, starting with zeros.
fn delayed(x: &Tensor) -> Result<Tensor> {
    x.delayed(1, false, 0.0)
}

impl Op for GatedScan {
    fn name(&self) -> &'static str {
        "gated_scan"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let (a, b) = (inputs[0], inputs[1]);
        decomposed(|| {
            if a.is_empty() {
                return a.add(b);
            }
            let mut states = vec![a.new_splat(&[], 0.0)?];
            for time in 0..a.shape()[1] {
                states.push(a.narrow(1, time, 1)?.mul(&states[time])?.add(&b.narrow(1, time, 1)?)?);
            }
            Tensor::cat(&states[1..].iter().collect::<Vec<_>>(), 1)
        })
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        slot != Slot::Input(1)
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let op = GatedScanBackward { gates: cx.wanted()[0] };
        let mut grads = apply_multi(op, &[&cx.grad()?, &cx.input(0)?, &cx.output(0)?])?.into_iter().map(Grad::Dense);
        let for_b = grads.next();
        Ok(smallvec![grads.next(), for_b])
    }
}

// SAFETY: each element is read before its place is written.
unsafe impl Kernel for GatedScan {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[0].layout.packed()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        recurrence::forward(inputs[0], inputs[1], outputs[0].reborrow());
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::scan::recurrence(script, inputs[0], inputs[1], outputs[0])
    }

    fn can_overwrite(&self, _: usize, _: usize) -> bool {
        true
    }
}

impl Op for GatedScanBackward {
    fn name(&self) -> &'static str {
        "gated_scan_backward"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    // Written with a scan and not as a loop, so that every higher derivative is a few ops, whatever the length.
    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let (grad, a, h) = (inputs[0], inputs[1], inputs[2]);
        let for_b = || apply(GatedScan, &[&delayed(&a.flip(&[1])?)?, &grad.flip(&[1])?])?.flip(&[1]);
        Some(for_b().and_then(|db| Ok(if self.gates { vec![db.clone(), db.mul(&delayed(h)?)?] } else { vec![db] })))
    }
}

// SAFETY: each element of the gradient and the gates is read before its place is written.
unsafe impl Kernel for GatedScanBackward {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Ok(smallvec![GatedScan.infer(inputs)?[0]; 1 + usize::from(self.gates)])
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let [db, da @ ..] = outputs else { unreachable!() };
        recurrence::backward(inputs[0], inputs[1], inputs[2], db.reborrow(), da.first_mut().map(ArrayMut::reborrow));
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::scan::recurrence_backward(
            script,
            [inputs[0], inputs[1], inputs[2]],
            outputs[0],
            outputs.get(1).copied(),
        )
    }

    fn can_overwrite(&self, _: usize, input: usize) -> bool {
        input <= 1
    }
}

impl Tensor {
    /// Every state of `h[t] = self[t] · h[t - 1] + b[t]`, starting from zero, for two `[batch, time, width]` tensors.
    /// It is one autodiff node, and derivatives of every order take time linear in the length.
    ///
    /// ```
    /// use gannet::{Dtype, Tensor};
    /// let (a, b) = (Tensor::full(&[1, 3, 1], 0.5, Dtype::F32)?, Tensor::ones(&[1, 3, 1], Dtype::F32)?);
    /// assert_eq!(a.gated_scan(&b)?.to_vec::<f32>()?, [1.0, 1.5, 1.75]);
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn gated_scan(&self, b: &Self) -> Result<Self> {
        self.sequence_width("gated_scan")?;
        self.expect_operand("gated_scan", "b", b, self.sizes())?;
        apply_float(GatedScan, &[self, b])
    }
}
