//! The transforms, for functions of tensors, arrays and tuples, as in JAX.
//!
//! Each does what its namesake at the root does. There a function takes a slice and gives a `Vec`, which suits a number
//! of tensors that is known only at run time. Here it takes one value and gives one, in any nesting of [`Tensors`].
//!
//! ```
//! use gannet::{Tensor, func};
//!
//! let (weights, examples) = (Tensor::from_vec([2], vec![1.0, -1.0])?, Tensor::from_vec([3, 2], vec![1., 2., 3., 5., 5., 8.])?);
//! let per_example = func::compile(|[weights, examples]: [Tensor; 2]| {
//!     func::vmap(|x| func::value_and_grad(|w| x.matmul(&w)?.square(), &weights), &examples)
//! });
//! let (losses, gradients) = per_example.call([&weights, &examples])?;
//! assert_eq!((losses.to_vec_f64()?, gradients.shape()), (vec![1.0, 4.0, 9.0], &[3, 2][..]));
//! # Ok::<(), gannet::Error>(())
//! ```

use std::marker::PhantomData;

use gannet_core::autograd::value_and_gradients;
use gannet_core::{Dim, Result, Tensor};

use crate::{Plan, refs};
use sealed::Leaves;

/// A tensor, an array or a tuple of up to eight such values, or a reference to any of those.
pub trait Tensors: Leaves {
    /// The same without references.
    type Owned: Tensors<Owned = Self::Owned> + sealed::Rebuilt;
}

mod sealed {
    use super::Tensor;

    pub trait Leaves {
        fn append_to(&self, leaves: &mut Vec<Tensor>);
    }

    pub trait Rebuilt {
        /// Takes as many tensors as [`Leaves::append_to`] gives.
        fn take_from(leaves: &mut dyn Iterator<Item = Tensor>) -> Self;
    }
}

impl Tensors for Tensor {
    type Owned = Self;
}

impl Leaves for Tensor {
    fn append_to(&self, leaves: &mut Vec<Tensor>) {
        leaves.push(self.clone());
    }
}

impl sealed::Rebuilt for Tensor {
    fn take_from(leaves: &mut dyn Iterator<Item = Tensor>) -> Self {
        leaves.next().expect("a transform keeps the number of tensors")
    }
}

impl<T: Tensors> Tensors for &T {
    type Owned = T::Owned;
}

impl<T: Leaves> Leaves for &T {
    fn append_to(&self, leaves: &mut Vec<Tensor>) {
        T::append_to(self, leaves);
    }
}

impl<T: Tensors, const N: usize> Tensors for [T; N] {
    type Owned = [T::Owned; N];
}

impl<T: Leaves, const N: usize> Leaves for [T; N] {
    fn append_to(&self, leaves: &mut Vec<Tensor>) {
        self.iter().for_each(|part| part.append_to(leaves));
    }
}

impl<T: sealed::Rebuilt, const N: usize> sealed::Rebuilt for [T; N] {
    fn take_from(leaves: &mut dyn Iterator<Item = Tensor>) -> Self {
        std::array::from_fn(|_| T::take_from(leaves))
    }
}

macro_rules! tuples {
    ($(($($part:ident $place:tt),*))*) => {$(
        impl<$($part: Tensors),*> Tensors for ($($part,)*) {
            type Owned = ($($part::Owned,)*);
        }

        impl<$($part: Leaves),*> Leaves for ($($part,)*) {
            fn append_to(&self, _leaves: &mut Vec<Tensor>) {
                $(self.$place.append_to(_leaves);)*
            }
        }

        #[allow(clippy::unused_unit)]
        impl<$($part: sealed::Rebuilt),*> sealed::Rebuilt for ($($part,)*) {
            fn take_from(_leaves: &mut dyn Iterator<Item = Tensor>) -> Self {
                ($($part::take_from(_leaves),)*)
            }
        }
    )*};
}

tuples! {
    ()
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6)
    (A 0, B 1, C 2, D 3, E 4, F 5, G 6, H 7)
}

fn flat(tensors: impl Leaves) -> Vec<Tensor> {
    let mut leaves = Vec::new();
    tensors.append_to(&mut leaves);
    leaves
}

fn nested<T: sealed::Rebuilt>(leaves: Vec<Tensor>) -> T {
    T::take_from(&mut leaves.into_iter())
}

fn cloned<T: sealed::Rebuilt>(leaves: &[&Tensor]) -> T {
    T::take_from(&mut leaves.iter().copied().cloned())
}

/// The one-element result of `f` at `at`, and its gradient, which is nested as `at` is.
///
/// The arguments need not be tracked, and it works inside `no_grad`. Outside that, the results are tracked if anything
/// that went into them is, so derivatives nest.
///
/// ```
/// use gannet::{Tensor, value_and_grad};
///
/// let (value, [by_x, by_y]) = value_and_grad(|[x, y]| x.square()? * y, [Tensor::scalar(3.0)?, Tensor::scalar(2.0)?])?;
/// assert_eq!([value.item::<f64>()?, by_x.item()?, by_y.item()?], [18.0, 12.0, 9.0]);
/// # Ok::<(), gannet::Error>(())
/// ```
#[track_caller]
pub fn value_and_grad<A: Tensors>(f: impl FnOnce(A::Owned) -> Result<Tensor>, at: A) -> Result<(Tensor, A::Owned)> {
    let (value, gradients) = value_and_gradients("value_and_grad", |inputs| f(cloned(inputs)), &refs(&flat(at)))?;
    Ok((value, nested(gradients)))
}

/// The gradient of [`value_and_grad`] alone.
#[track_caller]
pub fn grad<A: Tensors>(f: impl FnOnce(A::Owned) -> Result<Tensor>, at: A) -> Result<A::Owned> {
    Ok(nested(value_and_gradients("grad", |inputs| f(cloned(inputs)), &refs(&flat(at)))?.1))
}

/// [`vmap`](crate::vmap) over the first axis of each tensor in `batch`. Let `f` capture what the examples share.
pub fn vmap<A: Tensors, R: Tensors>(f: impl Fn(A::Owned) -> Result<R>, batch: A) -> Result<R::Owned> {
    let inputs = flat(batch);
    crate::vmap(|example| f(cloned(example)).map(flat), &refs(&inputs), &vec![Some(0); inputs.len()]).map(nested)
}

/// [`scan`](crate::scan). Pass `()` for no `xs`, and give `()` for no outputs.
#[track_caller]
pub fn scan<C: Tensors, X: Tensors, Y: Tensors>(
    step: impl Fn(C::Owned, X::Owned) -> Result<(C::Owned, Y)>,
    carry: C,
    xs: X,
    length: impl Into<Dim>,
) -> Result<(C::Owned, Y::Owned)> {
    let step =
        |carry: &[&Tensor], rows: &[&Tensor]| step(cloned(carry), cloned(rows)).map(|(next, y)| (flat(next), flat(y)));
    let (last, stacked) = crate::scan(step, &refs(&flat(carry)), &refs(&flat(xs)), length)?;
    Ok((nested(last), nested(stacked)))
}

/// [`while_loop`](crate::while_loop).
#[track_caller]
pub fn while_loop<S: Tensors>(
    test: impl Fn(&S::Owned) -> Result<Tensor>,
    body: impl Fn(S::Owned) -> Result<S::Owned>,
    state: S,
) -> Result<S::Owned> {
    crate::while_loop(|state| test(&cloned(state)), |state| body(cloned(state)).map(flat), &refs(&flat(state)))
        .map(nested)
}

/// [`cond`](crate::cond). Let the branches capture their operands.
#[track_caller]
pub fn cond<R: Tensors>(
    test: &Tensor,
    if_true: impl Fn() -> Result<R>,
    if_false: impl Fn() -> Result<R>,
) -> Result<R::Owned> {
    crate::cond(test, |_| if_true().map(flat), |_| if_false().map(flat), &[]).map(nested)
}

/// [`compile`](crate::compile). Give the closure's argument its type, as in `|[x, y]: [Tensor; 2]|`.
pub fn compile<'a, A: Tensors<Owned = A> + sealed::Rebuilt, R: Tensors>(
    function: impl Fn(A) -> Result<R> + Send + Sync + 'a,
) -> Compiled<'a, A, R::Owned> {
    Compiled { flat: crate::compile(move |inputs| function(cloned(inputs)).map(flat)), signature: PhantomData }
}

/// A function from `A` to `R` that [`compile`] has wrapped. Threads can share it.
#[derive(Debug)]
pub struct Compiled<'a, A, R> {
    flat: crate::Compiled<'a>,
    signature: PhantomData<fn(A) -> R>,
}

impl<A, R: Tensors> Compiled<'_, A, R> {
    /// Runs the function, as [`crate::Compiled::call`] does.
    pub fn call(&self, inputs: impl Tensors<Owned = A>) -> Result<R::Owned> {
        self.flat.call(&refs(&flat(inputs))).map(nested)
    }

    /// The plan that [`Self::call`] would run, as [`crate::Compiled::plan`] gives it.
    pub fn plan(&self, inputs: impl Tensors<Owned = A>) -> Result<Plan> {
        self.flat.plan(&refs(&flat(inputs)))
    }
}
