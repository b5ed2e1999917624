//! Complex tensors.
//!
//! Only views and copies see complex elements. Every other op works on *pairs*: the same memory as reals, with a last
//! axis of 2. Gradients are those of the pairs, so that of a real loss `L` is `∂L/∂re + i ∂L/∂im`, as in PyTorch.

use std::sync::Arc;

use gannet_base::dtype::{complex_type, part_type};
use gannet_base::length::broadcast;
use gannet_base::{Length, MAX_RANK};
use gannet_kernels::{Dims, Layout};
use smallvec::smallvec;

use super::MatMul;
use crate::apply::{apply, apply_shared, composite};
use crate::autograd::{Backward, Grads, Masking, map_each, refs};
use crate::ir::{Batch, fixed_length};
use crate::kernel::Routine;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::storage::{allocate, reinterpreted, relaid, spec};
use crate::{Complex, Dtype, Result, Tensor, axis};

/// The same memory as other elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reinterpret {
    /// From complex numbers to pairs.
    AsPairs,
    /// From pairs to complex numbers. It copies unless each pair lies together.
    AsComplex,
}

impl Op for Reinterpret {
    fn name(&self) -> &'static str {
        if *self == Self::AsPairs { "view_as_real" } else { "view_as_complex" }
    }

    fn routine(&self) -> Option<&dyn Routine> {
        Some(self)
    }

    fn effects(&self) -> Effects {
        Effects::None
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(batch.on_inputs(*self))
    }

    fn saves(&self, _: Slot, _: &[bool]) -> bool {
        false
    }

    fn masking(&self) -> Masking {
        Masking::Passes
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        cx.each(|_| apply(if *self == Self::AsPairs { Self::AsComplex } else { Self::AsPairs }, &[&cx.grad()?]))
    }
}

impl Reinterpret {
    fn pairs_of(&self, layout: &Layout) -> Result<Layout> {
        let shape = layout.shape();
        let most = MAX_RANK - 1;
        ensure!(shape.len() <= most, Shape, self.name(), "{shape:?} is complex, and so may have only {most} axes");
        layout
            .split_in_pairs()
            .ok_or_else(|| error!(Shape, self.name(), "{shape:?} has more parts than can be addressed"))
    }
}

/// Complex numbers without gaps, in the memory order of these `pairs`.
fn packed_numbers(pairs: &Layout) -> Layout {
    let last = pairs.rank() - 1;
    pairs.permute(&(0..last).collect::<Dims>()).packed_in_order()
}

impl Routine for Reinterpret {
    fn specs(&self, inputs: &[&Spec]) -> Result<Specs> {
        let input = inputs[0];
        let mut lengths = inputs[0].lengths();
        let (dtype, layout) = if *self == Self::AsPairs {
            lengths.push(2.into());
            (part_type(input.dtype), self.pairs_of(&input.layout.packed_in_order())?)
        } else {
            lengths.pop();
            (complex_type(input.dtype), packed_numbers(&input.layout))
        };
        Spec { layout, ..Spec::packed_open(self.name(), &lengths, dtype)?.on(input.device) }.alone()
    }

    fn call(&self, inputs: &[&Tensor]) -> Result<Outputs> {
        let input = inputs[0];
        let wanted = self.specs(&[spec(inputs[0])])?[0];
        if input.size() == 0 {
            return Ok(smallvec![allocate(self.name(), &wanted)?]);
        }
        let layout =
            if *self == Self::AsPairs { Some(self.pairs_of(input.layout())?) } else { input.layout().joined_pairs() };
        if let Some(view) = layout.and_then(|layout| reinterpreted(input, wanted.dtype, layout)) {
            return Ok(smallvec![view]);
        }
        let copy = relaid(self.name(), input, self.pairs_of(&wanted.layout)?)?;
        Ok(smallvec![reinterpreted(&copy, wanted.dtype, wanted.layout).expect("new memory is aligned")])
    }
}

/// The pairs of a complex tensor, and any other as it is.
#[track_caller]
pub fn to_parts(x: &Tensor) -> Result<Tensor> {
    if x.dtype().is_complex() { x.view_as_real() } else { Ok(x.clone()) }
}

/// The reverse of [`to_parts`], for a tensor that had `dtype`.
#[track_caller]
pub fn from_parts(parts: &Tensor, dtype: Dtype) -> Result<Tensor> {
    if dtype.is_complex() { parts.view_as_complex() } else { Ok(parts.clone()) }
}

/// [`Op::on_complex`] for an op that only moves or adds elements, and takes a further last axis along as it is.
pub(super) fn on_pairs(op: impl Op, inputs: &[&Tensor]) -> Result<Tensor> {
    apply_to_pairs(Arc::new(op), inputs)
}

pub(super) fn apply_to_pairs(op: Arc<dyn Op>, inputs: &[&Tensor]) -> Result<Tensor> {
    apply_shared(op, &refs(&map_each(inputs, &to_parts)?))?[0].view_as_complex()
}

/// The same for one that does not: it is applied to the real parts, and to the imaginary ones.
pub fn on_each_part(op: &(impl Op + Clone), inputs: &[&Tensor]) -> Result<Tensor> {
    let real = apply(op.clone(), &refs(&map_each(inputs, &Tensor::real)?))?;
    let imag = apply(op.clone(), &refs(&map_each(inputs, &Tensor::imag)?))?;
    Tensor::complex(&real, &imag)
}

/// [`MatMul`] as one real product, in which the smaller factor is doubled.
pub(super) fn complex_product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let times_i = |z: &Tensor| z.mul(&Tensor::converted("matmul", Complex::new(0f32, 1.0), z.dtype(), z.device())?);
    // The pairs of each row in a row, as `rows` times as many rows.
    let spread = |z: &Tensor, rows: usize| {
        let mut shape = z.lengths();
        shape[z.rank() - 2] = shape[z.rank() - 2] * rows;
        shape[z.rank() - 1] = shape[z.rank() - 1] * 2 / rows;
        z.view_as_real()?.reshaped(&shape)
    };
    let (rows, columns) = (a.lengths()[a.rank() - 2], b.lengths()[b.rank() - 1]);
    let gathered = |product: Tensor| {
        product.reshaped(&[&product.lengths()[..product.rank() - 1], &[columns, 2.into()]].concat())?.view_as_complex()
    };
    let product = if rows.example() < b.sizes()[b.rank() - 2] {
        let both = gathered(apply(MatMul, &[&Tensor::cat(&[&a.real()?, &a.imag()?], -2)?, &spread(b, 1)?])?)?;
        let half = |start| both.stepped(both.rank() - 2, start, rows, 1);
        half(Length::ZERO)?.add(&times_i(&half(rows)?)?)?
    } else {
        // The real part of an element of `a` meets a row of `b`, and the imaginary part meets that row times i.
        gathered(apply(MatMul, &[&spread(a, 1)?, &spread(&Tensor::cat(&[b, &times_i(b)?], -1)?, 2)?])?)?
    };
    if let Some(bias) = bias { product.add(bias) } else { Ok(product) }
}

/// The product along `axis`, which stays. Halves are multiplied until one element is left.
pub(super) fn product_along(mut z: Tensor, axis: usize) -> Result<Tensor> {
    let mut len = fixed_length(z.lengths()[axis]);
    if len == 0 {
        return z.sum(Some(&[axis as isize]), true)?.add_scalar(1.0);
    }
    while len > 1 {
        let part = |start: usize, len: usize| z.narrow(axis as isize, start, len);
        let products = part(0, len / 2)?.mul(&part(len / 2, len / 2)?)?;
        z = if len % 2 == 1 { Tensor::cat(&[&products, &part(len - 1, 1)?], axis as isize)? } else { products };
        len = len.div_ceil(2);
    }
    Ok(z)
}

/// The running product along `axis`. Each round doubles how far back an element has taken in the others.
pub(super) fn running_product(z: &Tensor, axis: usize) -> Result<Tensor> {
    let len = fixed_length(z.lengths()[axis]);
    let mut products = z.clone();
    for reach in (0..usize::BITS).map(|round| 1 << round).take_while(|&reach| reach < len) {
        let part = |start: usize, len: usize| products.narrow(axis as isize, start, len);
        let finished = part(0, reach)?;
        let extended = part(reach, len - reach)?.mul(&part(0, len - reach)?)?;
        products = Tensor::cat(&[&finished, &extended], axis as isize)?;
    }
    Ok(products)
}

impl Tensor {
    /// Complex numbers from their parts, which are both `F32` or both `F64`, and broadcast.
    ///
    /// ```
    /// use gannet::{Complex, Tensor};
    ///
    /// let z = Tensor::complex(&Tensor::from_vec([2], vec![3.0, 0.0])?, &Tensor::scalar(4.0)?)?;
    /// assert_eq!(z.abs()?.to_vec_f64()?, [5.0, 4.0]);
    /// assert_eq!(z.mul(&z.conj()?)?.get::<Complex<f64>>(&[0])?, Complex::new(25.0, 0.0));
    /// assert_eq!(z.to_string(), "[3.+4.j 0.+4.j]");
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn complex(real: &Self, imag: &Self) -> Result<Self> {
        let op = "complex";
        real.expect_parts(op).and(real.expect_same_dtype(op, imag))?;
        axis::broadcast(op, real.sizes(), imag.sizes())?;
        let shape = broadcast(&real.lengths(), &imag.lengths());
        composite(op, || Self::stack(&[&real.broadcasted(&shape)?, &imag.broadcasted(&shape)?], -1)?.view_as_complex())
    }

    /// Complex numbers from their sizes and angles, which are as for [`Self::complex`].
    #[track_caller]
    pub fn polar(abs: &Self, angle: &Self) -> Result<Self> {
        composite("polar", || Self::complex(&abs.mul(&angle.cos()?)?, &abs.mul(&angle.sin()?)?))
    }

    /// A view of the real parts. A real tensor is its own.
    #[track_caller]
    pub fn real(&self) -> Result<Self> {
        Ok(if self.dtype().is_complex() { blame!("real", self.view_as_real()?.select(-1, 0)) } else { self.clone() })
    }

    /// A view of the imaginary parts, or zeros for a real tensor.
    #[track_caller]
    pub fn imag(&self) -> Result<Self> {
        if self.dtype().is_complex() {
            return Ok(blame!("imag", self.view_as_real()?.select(-1, 1)));
        }
        Ok(blame!("imag", self.zeros_like()))
    }

    /// The angle from the positive real axis, in `-π..=π`. Its gradient at 0 is 0.
    #[track_caller]
    pub fn angle(&self) -> Result<Self> {
        composite("angle", || self.imag()?.atan2(&self.real()?))
    }

    /// A view of complex numbers as reals, with a new last axis that holds the real and the imaginary part.
    #[track_caller]
    pub fn view_as_real(&self) -> Result<Self> {
        let (shape, dtype) = (self.sizes(), self.dtype());
        ensure!(dtype.is_complex(), Dtype, "view_as_real", "{shape:?} is {dtype}, not complex");
        apply(Reinterpret::AsPairs, &[self])
    }

    /// The reverse of [`Self::view_as_real`]. It is a view whenever the layout allows, and a copy otherwise.
    #[track_caller]
    pub fn view_as_complex(&self) -> Result<Self> {
        let op = "view_as_complex";
        let shape = self.sizes();
        self.expect_parts(op)?;
        ensure!(shape.last() == Some(&2), Shape, op, "the last axis of {shape:?} is not the two parts of a number");
        fixed_length(self.lengths()[shape.len() - 1]);
        apply(Reinterpret::AsComplex, &[self])
    }

    /// Fails as `op` unless the elements can be the parts of complex numbers.
    fn expect_parts(&self, op: &'static str) -> Result<()> {
        let (shape, dtype) = (self.sizes(), self.dtype());
        ensure!(matches!(dtype, Dtype::F32 | Dtype::F64), Dtype, op, "{shape:?} is {dtype}, not f32 or f64; use cast");
        Ok(())
    }
}
