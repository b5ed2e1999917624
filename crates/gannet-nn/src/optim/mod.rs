//! Optimisers and learning-rate schedules.
//!
//! [`Sgd`], [`Adam`] and [`AdamW`] follow PyTorch's formulas and defaults, and share the methods of [`Optimizer`].
//!
//! ```
//! use gannet::optim::{AdamW, Group, Schedule};
//! use gannet::{Dtype, Generator, Tensor, nn::Linear};
//!
//! let model = Linear::new(3, 1, &Generator::new(0))?;
//! let schedule = Schedule::cosine(0.1, 0.001, 200).warm_up(10);
//! let optimizer = AdamW::options(schedule).clip(1.0).group(Group::vectors().decay(0.0)).build(&model)?;
//! let x = Tensor::ones(&[5, 3], Dtype::F32)?;
//! let loss = || model.forward(&x)?.add_scalar(-2.0)?.square()?.mean(None, false);
//! for _ in 0..200 {
//!     optimizer.step(loss()?)?;
//! }
//! assert!(loss()?.item::<f32>()? < 1e-4);
//! # gannet::Result::<()>::Ok(())
//! ```

mod backward;
mod lbfgs;
mod line_search;
mod optimizer;
mod options;
mod schedule;
pub(crate) mod stages;

pub use gannet_core::ops::update::global_norm;
pub use lbfgs::{Lbfgs, LbfgsOptions};
pub use optimizer::Optimizer;
pub use options::{Adam, AdamW, Group, Options, Sgd};
pub use schedule::Schedule;
