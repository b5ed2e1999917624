//! Many processes and machines, over the system's MPI.
//!
//! Every rank runs the same program. It joins the [`World`], takes its share of each batch, and steps through a
//! [`DataParallel`] in place of the bare optimiser. All ranks must make the same collective calls in the same order:
//! where they do not, each gets an error that names the difference.

#![cfg(feature = "mpi")]
#![deny(unsafe_code)]

mod collective;
mod link;
mod parallel;
mod placement;
mod protocol;
mod world;

pub use parallel::DataParallel;
pub use world::{Combine, World};
