//! One record per op, in one file per family. A test fails if a public op of `Tensor` has none.
//!
//! ```text
//! op!(gather(axis, #1))                    // x0.gather(c.get("axis")?, x1)
//!     .small("[3,4] i64[3,2]@-4..4 axis=1 | [5] i64[2]@0..5 axis=0")
//!     .large("[300,400] i64[300,350]@0..400")
//!     .exact()
//!     .same_as(|c| ...),
//! ```
//!
//! 1. **The call.** `op!(method(..))` calls a method of the first tensor. Its arguments are `#1` for a tensor, `?2`
//!    for an optional one, `name` for an attribute and `&name` for a list. For anything else, write
//!    `Record::new("name", |c| ...)` with the getters of [`Call`](crate::Call).
//! 2. **Samples**, in the notation of [`Sample`](crate::sample::Sample). Small ones have a few dozen elements, as each
//!    is differentiated numerically. One large one, of 30,000 to 100,000 elements with odd lengths, must reach the
//!    threaded path. `.elementwise(arity, attrs)` gives both, and `.domain(low, high)` keeps floats where the op is
//!    defined.
//! 3. **A reference** in `f64`: `.each`, `.folds` or `.lanes` with a plain function, or `.same_as` with a
//!    decomposition. Without one, the op is compared only with itself in other dtypes and layouts.
//! 4. **Exceptions**, if any: `.exact`, `.constant`, `.first_order`, `.absorbs_nan`, `.data_dependent`, `.random`,
//!    `.needs_lengths`, `.loops`, `.covers`.
//!
//! `OP=gather cargo test -p conformance` tests the records whose names contain `gather`.

/// A [`Record`] that calls the method of this name on the first tensor.
macro_rules! op {
    ($name:ident $(($($arguments:tt)*))?) => {
        $crate::Record::new(stringify!($name), |c| op!(@call c $name [] $($($arguments)*)?))
    };
    (@call $c:ident $name:ident [$($done:expr,)*]) => { $c.x(0)?.$name($($done),*) };
    (@call $c:ident $name:ident [$($done:expr,)*] #$index:literal $(, $($rest:tt)*)?) => {
        op!(@call $c $name [$($done,)* $c.x($index)?,] $($($rest)*)?)
    };
    (@call $c:ident $name:ident [$($done:expr,)*] ?$index:literal $(, $($rest:tt)*)?) => {
        op!(@call $c $name [$($done,)* $c.optional($index),] $($($rest)*)?)
    };
    (@call $c:ident $name:ident [$($done:expr,)*] &$list:ident $(, $($rest:tt)*)?) => {
        op!(@call $c $name [$($done,)* &$c.list(stringify!($list))?,] $($($rest)*)?)
    };
    (@call $c:ident $name:ident [$($done:expr,)*] axes $(, $($rest:tt)*)?) => {
        op!(@call $c $name [$($done,)* $c.axes()?.as_deref(),] $($($rest)*)?)
    };
    (@call $c:ident $name:ident [$($done:expr,)*] $attr:ident $(, $($rest:tt)*)?) => {
        op!(@call $c $name [$($done,)* $c.get(stringify!($attr))?,] $($($rest)*)?)
    };
}

use std::sync::LazyLock;

use crate::Record;

mod complex;
mod distributions;
mod einsum;
mod elementwise;
mod fused;
mod image;
mod index;
mod linalg;
mod loss;
mod matmul;
mod rearrange;
mod reduce;
mod special;
mod view;

/// Every record.
pub fn all() -> &'static [Record] {
    #[rustfmt::skip]
    const FAMILIES: &[fn() -> Vec<Record>] = &[
        complex::records,
        distributions::records,
        einsum::records,
        elementwise::records,
        fused::records,
        image::records,
        index::records,
        linalg::records,
        loss::records,
        matmul::records,
        rearrange::records,
        reduce::records,
        special::records,
        view::records,
    ];
    static RECORDS: LazyLock<Vec<Record>> = LazyLock::new(|| FAMILIES.iter().flat_map(|family| family()).collect());
    &RECORDS
}

/// The record with this name.
pub fn find(name: &str) -> Option<&'static Record> {
    all().iter().find(|record| record.name == name)
}
