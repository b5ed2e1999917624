//! Lowering PyTorch's ATen operators to gannet's IR. It knows nothing of Python.

mod attention;
mod call;
mod elementwise;
mod images;
mod index;
mod norms;
mod products;
mod program;
mod reduce;
mod shapes;
mod table;
mod twister;

pub use call::{Arg, Number};
pub use program::{Declaration, Node, Output, Program};
pub use table::operators;
pub use twister::bernoulli;

/// The name in errors that belong to no op of gannet's.
const OP: &str = "torch.compile";
