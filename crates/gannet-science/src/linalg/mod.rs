//! Linear algebra: solves, determinants, factorisations and norms.
//!
//! Every function takes real or complex matrices in the last two axes. Other axes are a batch, and broadcast. Half floats are
//! computed in `f32`, and mixed precision does not apply. On a GPU all but [`matrix_exp`] go through main memory.
//!
//! ```
//! use gannet::{Tensor, linalg};
//!
//! let (a, b) = (Tensor::from_vec([2, 2], vec![4.0, 2.0, 2.0, 5.0])?, Tensor::from_vec([2], vec![8.0, 12.0])?);
//! assert_eq!(linalg::solve(&a, &b)?.to_vec_f64()?, [1.0, 2.0]);
//! assert_eq!(linalg::cholesky(&a)?.to_vec_f64()?, [2.0, 0.0, 1.0, 2.0]);
//! # Ok::<(), gannet::Error>(())
//! ```

mod cholesky;
mod determinant;
mod exponential;
mod least_squares;
mod matrices;
mod norm;
#[allow(unsafe_code, reason = "the kernels stand beside their op")]
pub(crate) mod primitive;
mod qr;
mod solve;
mod spectral;
mod triangular;

pub use cholesky::{cholesky, cholesky_solve, cholesky_solve_with_status, cholesky_with_status};
pub use determinant::{det, slogdet};
pub use exponential::matrix_exp;
pub use least_squares::{lstsq, matrix_rank, pinv};
pub use norm::{MatrixNorm, matrix_norm};
pub use qr::qr;
pub use solve::{inverse, inverse_with_status, solve, solve_with_status};
pub use spectral::{eigh, eigvalsh, svd, svdvals};
pub use triangular::{Triangle, solve_triangular, solve_triangular_with_status};
