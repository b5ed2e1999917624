//! Windows.

use gannet_core::{Dtype, Result, Tensor, ensure};

use crate::support::table;

/// The shape of a window, which is 1 in its middle.
///
/// ```
/// use gannet::Dtype;
/// use gannet::fft::Window;
///
/// assert_eq!(Window::Hann.periodic(4, Dtype::F32)?.to_vec_f32()?, [0.0, 0.5, 1.0, 0.5]);
/// assert_eq!(Window::Bartlett.symmetric(5, Dtype::F32)?.to_vec_f32()?, [0.0, 0.5, 1.0, 0.5, 0.0]);
/// # Ok::<(), gannet::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Window {
    /// One period of a raised cosine.
    Hann,
    /// The same, raised to 0.08 at the ends.
    Hamming,
    /// Three cosines, with lower side lobes.
    Blackman,
    /// A triangle.
    Bartlett,
    /// Kaiser's, with this `β`.
    Kaiser(f64),
}

impl Window {
    /// The window for [`stft`](super::stft): a symmetric one of `len + 1` without its last value. It is PyTorch's default.
    #[track_caller]
    pub fn periodic(self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.sampled("Window::periodic", len, len as f64, dtype)
    }

    /// The window for designing filters, which ends as it begins. It is NumPy's.
    #[track_caller]
    pub fn symmetric(self, len: usize, dtype: Dtype) -> Result<Tensor> {
        self.sampled("Window::symmetric", len, len as f64 - 1.0, dtype)
    }

    #[track_caller]
    fn sampled(self, op: &'static str, len: usize, width: f64, dtype: Dtype) -> Result<Tensor> {
        if let Self::Kaiser(beta) = self {
            ensure!(beta.is_finite(), Domain, op, "the β of {self:?} is not finite");
        }
        table(op, dtype, || {
            if len <= 1 {
                return Tensor::ones(&[len], Dtype::F64);
            }
            // From -1 at the start to 1 at the end.
            let positions = Tensor::arange(0.0, len as f64, 1.0, Dtype::F64)?;
            let x = positions.mul_scalar(2.0)?.add_scalar(-width)?.div_scalar(width)?;
            match self {
                Self::Hann => x.cospi()?.mul_scalar(0.5)?.add_scalar(0.5),
                Self::Hamming => x.cospi()?.mul_scalar(0.46)?.add_scalar(0.54),
                Self::Blackman => {
                    x.mul_scalar(2.0)?.cospi()?.mul_scalar(0.08)?.add_scalar(0.42)? + x.cospi()?.mul_scalar(0.5)?
                }
                Self::Bartlett => 1.0 - x.abs()?,
                Self::Kaiser(beta) => {
                    let peak = Tensor::scalar(beta.abs())?;
                    let argument = (1.0 - x.square()?)?.sqrt()?.mul_scalar(beta.abs())?;
                    argument.i0e()?.div(&peak.i0e()?)?.mul(&argument.sub(&peak)?.exp()?)
                }
            }
        })
    }
}
