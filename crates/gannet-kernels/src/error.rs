//! What can go wrong inside a kernel.

/// A kernel's failure. The caller adds the op's name and the shapes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Error {
    /// This many bytes could not be allocated.
    OutOfMemory(usize),
    /// An index held in an array lies outside its axis.
    Index {
        /// The value found.
        index: i64,
        /// The length of the axis.
        len: usize,
    },
    /// A cache has no room for more tokens.
    Full {
        /// How many it holds.
        capacity: usize,
    },
    /// One matrix of a batch has no result.
    Matrix {
        /// Its position in the batch, counted in row-major order.
        index: usize,
        /// What is wrong with it, such as "is singular".
        fault: &'static str,
    },
    /// A value for which the op has no result.
    Domain(&'static str),
}

/// The result of a kernel.
pub type Result<T = ()> = std::result::Result<T, Error>;
