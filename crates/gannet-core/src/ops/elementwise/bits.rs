//! Operations on the bits of integers, which are in two's complement.

use gannet_base::dtype::{Class, properties};

use crate::{Dtype, Result, Tensor};

elementwise! {
    /// The bits that are set in both, broadcast.
    Integers fn bit_and(x, other) = x.bit_and(other);
    /// The bits that are set in either, broadcast.
    Integers fn bit_or(x, other) = x.bit_or(other);
    /// The bits that are set in exactly one, broadcast.
    Integers fn bit_xor(x, other) = x.bit_xor(other);
    /// The opposite bits.
    Integers fn bit_not(x) = -1.0 - x;
    /// `self << places`, broadcast. A negative number of places, or more than the dtype has, moves every bit out.
    Integers fn shift_left(x, places) = x.shift_left(places);
    /// `self >> places`, in the same way. The sign is kept.
    Integers fn shift_right(x, places) = x.shift_right(places);
}

impl Tensor {
    /// Fails as `op` unless the elements are integers.
    pub(crate) fn expect_integer(&self, op: &'static str) -> Result<()> {
        let (shape, dtype) = (self.sizes(), self.dtype());
        let fix = if dtype == Dtype::Bool { "use and, or, xor and not" } else { "use cast" };
        ensure!(properties(dtype).class == Class::Integer, Dtype, op, "{shape:?} is {dtype}, not an integer; {fix}");
        Ok(())
    }
}
