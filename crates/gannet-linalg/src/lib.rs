//! Matrix factorisations on the CPU, for batches of `F32`, `F64`, `C64` or `C128` matrices.
//!
//! This crate is an internal part of `gannet` and makes no promise of stability.
//!
//! Large matrices are blocked on gannet's own products. Real ones of up to eight rows and columns are worked on eight at a
//! time, one in each lane of a vector. The size alone chooses, so a matrix has the same result in any batch and on any
//! number of threads.
//!
//! Arrays are row-major unless they are said to lie *by columns*, which is row-major once the last two axes are swapped.
//! A kernel panics if its arrays do not fit together, and is not given empty matrices.

#[macro_use]
mod scalar;

mod batch;
mod bidiagonal;
mod cholesky;
mod eigh;
mod hermitian;
mod lu;
mod matrix;
mod product;
mod qr;
mod reflectors;
mod spectrum;
mod svd;
mod sweep;
mod tiny;
mod triangular;
mod tridiagonal;

pub use cholesky::cholesky;
pub use eigh::eigh;
pub use lu::{lu, solve};
pub use qr::qr;
pub use svd::svd;
pub use triangular::{Triangle, solve_triangular};

/// A pivot is rounding noise if it is at most this many epsilons of the terms that cancelled to give it.
const NOISE: f64 = 2.0;

/// What was found of one matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Status {
    Fine,
    /// It holds a NaN or an infinity, which shows in the results and is no error.
    NotFinite,
    Singular,
    Indefinite,
    Asymmetric,
}

impl Status {
    /// Whether matrix `index` is fine, or the error for a fault of its own if it `must_succeed`.
    fn check(self, index: usize, must_succeed: bool) -> gannet_kernels::Result<bool> {
        let fault = match self {
            Self::Singular if must_succeed => "is singular to working precision",
            Self::Indefinite if must_succeed => "is not positive definite",
            Self::Asymmetric if must_succeed => "is far from symmetric; pass the whole matrix, not one triangle",
            _ => return Ok(self == Self::Fine),
        };
        Err(gannet_kernels::Error::Matrix { index, fault })
    }
}
