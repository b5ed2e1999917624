//! Elementwise ops. Each is a formula over its inputs, which runs as one pass and is differentiated symbolically.

/// A `&'static Formula`: `formula!("name", |x, y; p| x * p + y)` has the inputs `x` and `y` and the parameter `p`.
#[macro_export]
macro_rules! formula {
    ($name:expr, |$($input:ident),+ $(; $($parameter:ident),+)?| $body:expr) => {{
        static FORMULA: std::sync::LazyLock<$crate::ops::elementwise::Formula> = std::sync::LazyLock::new(|| {
            $crate::ops::elementwise::Formula::build($name, [$(stringify!($input)),+].len(), |inputs, parameters| {
                let &[$($input,)+ ..] = inputs;
                let &[$($($parameter,)+)? ..] = parameters;
                #[allow(clippy::eq_op, reason = "`x - x` tells finite values from the others")]
                let result = $body;
                result
            })
        });
        &*FORMULA
    }};
}

/// Defines `Tensor` methods from formulas. In `Floats fn name(x, y; p) = x * p + y;` the first word is a [`Typing`],
/// `x` stands for `self`, further inputs are tensors, and parameters are `f64`.
macro_rules! elementwise {
    ($($(#[$doc:meta])* $typing:ident fn $name:ident($x:ident $(, $input:ident)* $(; $($parameter:ident),+)?) = $body:expr;)*) => {
        impl $crate::Tensor {$(
            $(#[$doc])*
            #[inline(never)]
            #[track_caller]
            pub fn $name(&self $(, $input: &Self)* $($(, $parameter: f64)+)?) -> $crate::Result<Self> {
                formula!(stringify!($name), |$x $(, $input)* $(; $($parameter),+)?| $body)
                    .checked($crate::ops::elementwise::Typing::$typing, &[self $(, $input)*], &[$($($parameter),+)?])
            }
        )*}
    };
}

mod activation;
mod arithmetic;
mod bits;
mod complex_map;
mod complex_program;
mod derivative;
mod functions;
mod logic;
mod slope;

use std::sync::{Mutex, OnceLock};

use gannet_base::Lengths;
use gannet_base::dtype::{is_differentiable, is_half, part_type};
use gannet_base::length::broadcast;
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::map::{Builder, Expr, Instruction, Program};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Dims, Layout};
use smallvec::SmallVec;

use crate::apply::{apply, apply_like, apply_multi};
use crate::autograd::{Backward, Grad, Grads, Masking, no_grad, refs};
use crate::ir::Batch;
use crate::kernel::Kernel;
use crate::op::{Effects, Op, Outputs, Slot, Spec, Specs};
use crate::{Dtype, Result, Tensor, axis};
use complex_program::Translation;
use derivative::{Derivative, Derived, Source};

/// The most parameters that a formula has.
const PARAMETERS: usize = 3;

/// The most inputs that a formula is written with.
const INPUTS: usize = 7;

/// Gives a formula's result from its inputs and parameters.
type Definition = for<'b> fn(&[Expr<'b>; INPUTS], &[Expr<'b>; PARAMETERS]) -> Expr<'b>;

/// A named program with one output, and its derivatives once they have been needed.
pub struct Formula {
    name: &'static str,
    program: Program,
    /// The name of its derivatives.
    backward_name: OnceLock<String>,
    derivatives: OnceLock<Vec<Result<Option<Derivative>>>>,
    /// Its forms for complex numbers, once they have been needed.
    translations: Mutex<Vec<&'static Translation>>,
}

/// Which dtypes a formula takes and gives. All its inputs share one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Typing {
    /// Real floats, giving the same.
    Floats,
    /// Floats or complex numbers, giving the same.
    Analytic,
    /// Real floats or integers, giving the same.
    Reals,
    /// Those or complex numbers, giving the same.
    Numbers,
    /// Integers, giving the same.
    Integers,
    /// Booleans, giving the same.
    Booleans,
    /// Anything but complex numbers, giving booleans.
    Order,
    /// Anything, giving booleans.
    Test,
}

impl Formula {
    pub(crate) fn new(name: &'static str, program: Program) -> Self {
        Self {
            name,
            program,
            backward_name: OnceLock::new(),
            derivatives: OnceLock::new(),
            translations: Mutex::default(),
        }
    }

    /// What [`formula!`] calls, so that each formula is little code.
    #[inline(never)]
    pub fn build(name: &'static str, arity: usize, definition: Definition) -> Self {
        let builder = Builder::default();
        let inputs = std::array::from_fn(|number| builder.input(number.min(arity - 1)));
        let parameters = std::array::from_fn(|number| builder.parameter(number));
        Self::new(name, builder.finish(&[definition(&inputs, &parameters)]))
    }

    /// The name in errors.
    pub(crate) fn name(&self) -> &'static str {
        self.name
    }

    /// What it computes.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// Applies the formula to users' arguments.
    #[track_caller]
    pub(crate) fn checked(&'static self, typing: Typing, inputs: &[&Tensor], parameters: &[f64]) -> Result<Tensor> {
        let (op, first) = (self.name, inputs[0]);
        inputs[1..].iter().try_for_each(|input| first.expect_same_dtype(op, input))?;
        match typing {
            Typing::Floats => first.expect_float(op)?,
            Typing::Analytic => first.expect_differentiable(op)?,
            Typing::Reals => first.expect_real(op).and(first.expect_number(op))?,
            Typing::Numbers => first.expect_number(op)?,
            Typing::Integers => first.expect_integer(op)?,
            Typing::Order => first.expect_real(op)?,
            Typing::Booleans => first.expect_bool(op)?,
            Typing::Test => {}
        }
        let dtype = first.dtype();
        first.expect_scalars(op, parameters)?;
        self.apply(inputs, parameters, if matches!(typing, Typing::Order | Typing::Test) { Dtype::Bool } else { dtype })
    }

    /// Applies the formula to inputs of any dtypes, and stores the result as `dtype`.
    #[inline(never)]
    #[track_caller]
    pub fn apply(&'static self, inputs: &[&Tensor], parameters: &[f64], dtype: Dtype) -> Result<Tensor> {
        let first = inputs[0];
        let op = self.op(parameters, dtype);
        let packed = first.is_contiguous() && first.layout().offset() == 0;
        let alike =
            packed && first.dtype() == dtype && inputs[1..].iter().all(|input| input.sizes().iter().eq(first.sizes()));
        if alike { apply_like(op, inputs) } else { apply(op, inputs) }
    }

    #[inline]
    pub(crate) fn op(&'static self, parameters: &[f64], dtype: Dtype) -> Map {
        Map { formula: self, parameters: std::array::from_fn(|i| parameters.get(i).copied().unwrap_or(0.0)), dtype }
    }

    fn derivatives(&'static self) -> &'static [Result<Option<Derivative>>] {
        self.derivatives.get_or_init(|| derivative::derive(self))
    }

    /// The formulas of the gradient for one input; `None` if that is zero.
    fn derivative(&'static self, input: usize) -> Result<Option<&'static Derivative>> {
        match self.derivatives().get(input) {
            Some(Ok(derivative)) => Ok(derivative.as_ref()),
            Some(Err(error)) => Err(error.clone()),
            None => Ok(None),
        }
    }
}

/// A formula applied to each element of its inputs, broadcast together.
#[derive(Clone, Copy)]
pub struct Map {
    /// What is computed.
    pub formula: &'static Formula,
    /// The formula's parameters.
    pub parameters: [f64; PARAMETERS],
    /// The output's element type.
    pub dtype: Dtype,
}

impl PartialEq for Map {
    fn eq(&self, other: &Self) -> bool {
        let key = |map: &Self| (std::ptr::from_ref(map.formula), map.parameters.map(f64::to_bits), map.dtype);
        key(self) == key(other)
    }
}

impl std::fmt::Debug for Map {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?}", self.formula.program)?;
        let used = self.parameters.iter().rposition(|&parameter| parameter != 0.0);
        used.map_or(Ok(()), |last| write!(f, " with p = {:?}", &self.parameters[..=last]))
    }
}

/// The layout of an elementwise result: dense, in the memory order of the first input that is not stretched.
pub fn result_layout(op: &'static str, inputs: &[&Spec]) -> Result<Layout> {
    let first = &inputs[0].layout;
    if first.is_contiguous() && inputs[1..].iter().all(|input| input.shape() == first.shape()) {
        return Ok(first.packed());
    }
    let shape = inputs.iter().try_fold(Dims::new(), |shape, input| axis::broadcast(op, &shape, input.shape()))?;
    match inputs.iter().find(|input| input.shape() == &shape[..] && !input.layout.is_broadcast()) {
        Some(model) => Ok(model.layout.packed_in_order()),
        None => Ok(Spec::packed(op, &shape, inputs[0].dtype)?.layout),
    }
}

/// The inputs of an elementwise op for a whole batch, with axes added so that they broadcast as each example's do.
fn aligned(batch: &Batch) -> Result<Vec<Tensor>> {
    let rank = (0..batch.inputs.len()).map(|input| batch.example_shape(input).len()).max().unwrap_or(0);
    (0..batch.inputs.len()).map(|input| batch.aligned(input, rank)).collect()
}

impl Op for Map {
    fn name(&self) -> &'static str {
        self.formula.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs.iter().fold(Lengths::new(), |shape, input| broadcast(&shape, input)))
    }

    fn effects(&self) -> Effects {
        let divides_integers = !is_differentiable(self.dtype) && self.formula.program.divides();
        if divides_integers { Effects::CanFail } else { Effects::None }
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        Some(aligned(batch).and_then(|inputs| apply_multi(*self, &refs(&inputs))))
    }

    fn on_complex(&self, inputs: &[&Tensor]) -> Option<Result<Tensor>> {
        Some(complex_map::apply_to_complex(self, inputs))
    }

    fn saves(&self, slot: Slot, tracked: &[bool]) -> bool {
        let reads = |input| matches!(self.formula.derivative(input), Ok(Some(derivative)) if derivative.reads(slot));
        (0..tracked.len()).any(|input| tracked[input] && reads(input))
    }

    fn masking(&self) -> Masking {
        let is_finite = |derivative: &Derivative| derivative.is_finite_with(&self.parameters);
        let mut derivatives = self.formula.derivatives().iter().flatten().flatten();
        Masking::Handles { needs_mask: !derivatives.all(is_finite) }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        let for_input = |(input, &wanted): (usize, &bool)| if wanted { self.pull(cx, input) } else { Ok(None) };
        cx.wanted().iter().enumerate().map(for_input).collect()
    }
}

// SAFETY: each element is read before its place is written.
unsafe impl Kernel for Map {
    fn relayout(&self, _: usize, _: &Layout) -> Option<Layout> {
        None
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(self.dtype, result_layout(self.name(), inputs)?).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        kernels::map::run(&self.formula.program, &self.parameters, inputs, outputs)
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::map::run(script, &self.formula.program, &self.parameters, inputs, outputs)
    }

    fn can_overwrite(&self, _: usize, _: usize) -> bool {
        true
    }
}

impl Map {
    /// Whether it only converts its first input to its dtype.
    pub fn is_cast(&self) -> bool {
        self.formula.program.instructions() == [Instruction::Input(0)]
    }

    /// The gradient of one input.
    fn pull(&self, cx: &Backward, input: usize) -> Result<Option<Grad>> {
        let Some(derivative) = self.formula.derivative(input)? else { return Ok(None) };
        let grad = cx.grad()?;
        let spec @ &Spec { dtype, .. } = cx.spec(input);
        // What has yet to be summed is rounded to a half float only afterwards.
        let stored =
            if spec.has_shape_of(crate::storage::spec(&grad)) { dtype } else { kernels::map::compute_type([dtype]) };
        let fetch = |source: &Source| match *source {
            Source::Saved(Slot::Input(index)) => cx.input(index),
            Source::Saved(Slot::Output(port)) => cx.output(port),
            Source::Gradient => Ok(grad.clone()),
            Source::Mask => cx.mask_or_ones(0),
        };
        let evaluate = |Derived { formula, sources }: &'static Derived| {
            let operands = sources.iter().map(fetch).collect::<Result<SmallVec<[Tensor; 4]>>>()?;
            let full = match &operands[..] {
                [only] if formula.program.instructions().len() == 1 && only.dtype() == dtype => only.clone(),
                _ => formula.apply(&operands.iter().collect::<SmallVec<[_; 4]>>(), &self.parameters, stored)?,
            };
            full.sum_as(spec)?.cast(dtype)
        };
        let is_masked = cx.mask().is_some();
        let needs_mask = is_masked && !derivative.is_finite_with(&self.parameters);
        let gradient = evaluate(if needs_mask { &derivative.masked_gradient } else { &derivative.gradient })?;
        let has_mask = cx.wants_mask(input) && (is_masked || derivative.selects);
        let mask = if has_mask { Some(no_grad(|| evaluate(&derivative.mask))?.detach()) } else { None };
        Ok(Some(Grad::masked(gradient, mask)))
    }
}

impl Tensor {
    /// The values as `dtype`. Floats become integers by truncation, saturating, with NaN as 0; integers narrow by
    /// wrapping; anything but 0 is true. Gradients flow between float and complex dtypes. Complex numbers become real
    /// only through [`Self::real`] and its like, as a cast would drop a part without a word.
    #[inline(never)]
    #[track_caller]
    pub fn cast(&self, dtype: Dtype) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        match (self.dtype().is_complex(), dtype.is_complex()) {
            (false, true) => {
                let real = self.cast(part_type(dtype))?;
                Ok(blame!("cast", Self::complex(&real, &real.splat_like(0.0)?)))
            }
            (true, false) if dtype == Dtype::Bool => formula!("cast", |x| x.ne(0.0)).apply(&[self], &[], dtype),
            (true, false) => Err(self.not_real("cast")),
            _ => formula!("cast", |x| x).apply(&[self], &[], dtype),
        }
    }

    /// These values, tracked even if they are constant: as a function of `input`, which has their shape.
    #[track_caller]
    pub(crate) fn tracked_beside(self, input: &Self) -> Result<Self> {
        if self.requires_grad() {
            return Ok(self);
        }
        formula!("constant", |x, _input| x).apply(&[&self, input], &[], self.dtype())
    }

    /// Half floats as `f32`, and anything else as it is: for kernels that have no half form.
    #[track_caller]
    pub(crate) fn widened(&self) -> Result<Self> {
        self.cast(if is_half(self.dtype()) { Dtype::F32 } else { self.dtype() })
    }
}
