//! Fourier transforms, spectrograms, windows and mel filters.
//!
//! The conventions are NumPy's: a forward transform is a plain sum, and an inverse divides by the length. Any length takes time
//! of the order `n log n`. Half floats are computed in `f32`.
//!
//! ```
//! use gannet::{Tensor, fft};
//!
//! let signal = Tensor::from_vec([4], vec![1.0, 2.0, 3.0, 4.0])?;
//! let spectrum = fft::rfft(&signal, -1)?;
//! assert_eq!(spectrum.real()?.to_vec_f64()?, [10.0, -2.0, -2.0]);
//! assert_eq!(fft::irfft(&spectrum, -1, 4)?.to_vec_f64()?, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), gannet::Error>(())
//! ```

mod frequencies;
mod mel;
mod products;
mod short_time;
#[allow(unsafe_code, reason = "the kernel stands beside its op")]
pub(crate) mod transform;
mod window;

pub use frequencies::{fftfreq, fftshift, ifftshift, rfftfreq};
pub use mel::{MelOptions, mel_filters};
pub use short_time::{StftOptions, istft, stft};
pub use transform::{fft, fftn, ifft, ifftn, irfft, irfftn, rfft, rfftn};
pub use window::Window;
