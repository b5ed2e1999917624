//! One use of an operator, as its lowering sees it.

use gannet_core::ir::Spec;
use gannet_core::ir::base::dtype::properties;
use gannet_core::{Dtype, Error, Result, Tensor};

use super::OP;

/// One of PyTorch's scalars.
#[derive(Debug, Clone, Copy)]
pub enum Number {
    Bool(bool),
    Int(i64),
    Float(f64),
}

/// An argument of an operator.
#[derive(Debug, Clone)]
pub enum Arg {
    /// Left out, or of no concern here, such as a device.
    None,
    Number(Number),
    /// A number that depends on the inputs' shapes, by its place among those that a run is given.
    Symbolic(usize),
    Text(String),
    /// A tensor, by its number in the program.
    Value(usize),
    List(Vec<Arg>),
}

impl Number {
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => f64::from(value),
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// What tells it from other numbers of its kind.
    pub fn bits(self) -> u64 {
        if let Self::Int(value) = self { value as u64 } else { self.to_f64().to_bits() }
    }

    /// As a tensor without axes. Integers do not pass through a float, which would round large ones.
    pub fn to_tensor(self, dtype: Dtype) -> Result<Tensor> {
        match self {
            Self::Int(value) => Tensor::scalar(value)?.cast(dtype),
            _ => Tensor::scalar(self.to_f64())?.cast(dtype),
        }
    }
}

impl Arg {
    pub fn number(&self, numbers: &[Number]) -> Option<Number> {
        match *self {
            Self::Number(number) => Some(number),
            Self::Symbolic(place) => numbers.get(place).copied(),
            _ => None,
        }
    }

    pub fn integer<T: TryFrom<i64>>(&self, numbers: &[Number]) -> Result<T> {
        let converted = match self.number(numbers) {
            Some(Number::Int(value)) => T::try_from(value).ok(),
            _ => None,
        };
        converted.ok_or_else(|| error!(Unsupported, OP, "{self:?} is not an integer in the range that gannet takes"))
    }
}

/// A tensor of a program, with the dtype and layout that it has in PyTorch.
#[derive(Clone)]
pub struct Value {
    pub tensor: Tensor,
    pub declared: Spec,
}

/// Arguments are taken by their places in the operator's schema, defaults included.
pub struct Call<'a> {
    pub args: &'a [Arg],
    pub numbers: &'a [Number],
    pub values: &'a [Value],
    /// What PyTorch says of each result that is used.
    pub results: &'a [Option<Spec>],
}

/// The error for arguments that gannet leaves to PyTorch.
pub fn unsupported(what: &str) -> Error {
    error!(Unsupported, OP, "gannet lacks {what}")
}

/// The dtype in which PyTorch computes with elements of `dtype`.
pub fn working_dtype(dtype: Dtype) -> Dtype {
    if dtype.is_float() { properties(dtype).compute } else { dtype }
}

/// PyTorch wraps a float that does not fit a byte, where a cast of gannet's would saturate.
pub fn converted(x: &Tensor, dtype: Dtype) -> Result<Tensor> {
    if x.dtype().is_float() && matches!(dtype, Dtype::U8 | Dtype::I8) {
        x.cast(Dtype::I64)?.cast(dtype)
    } else {
        x.cast(dtype)
    }
}

impl Call<'_> {
    fn arg(&self, place: usize) -> &Arg {
        self.args.get(place).unwrap_or(&Arg::None)
    }

    fn wrong(&self, place: usize, wanted: &str) -> Error {
        error!(Unsupported, OP, "argument {place} is {:?}, not {wanted}", self.arg(place))
    }

    fn value_of(&self, arg: &Arg) -> Option<&Value> {
        if let Arg::Value(number) = *arg { self.values.get(number) } else { None }
    }

    fn list(&self, place: usize) -> &[Arg] {
        match self.arg(place) {
            Arg::List(items) => items,
            Arg::None => &[],
            single => std::slice::from_ref(single),
        }
    }

    pub fn is_given(&self, place: usize) -> bool {
        !matches!(self.arg(place), Arg::None)
    }

    pub fn value(&self, place: usize) -> Result<&Value> {
        self.value_of(self.arg(place)).ok_or_else(|| self.wrong(place, "a tensor"))
    }

    pub fn tensor(&self, place: usize) -> Result<&Tensor> {
        Ok(&self.value(place)?.tensor)
    }

    pub fn optional_tensor(&self, place: usize) -> Option<&Tensor> {
        self.tensor(place).ok()
    }

    /// The tensor in its [`working_dtype`].
    pub fn widened(&self, place: usize) -> Result<Tensor> {
        let tensor = self.tensor(place)?;
        tensor.cast(working_dtype(tensor.dtype()))
    }

    /// A list of tensors, which may have gaps.
    pub fn tensors(&self, place: usize) -> Vec<Option<&Tensor>> {
        self.list(place).iter().map(|arg| Some(&self.value_of(arg)?.tensor)).collect()
    }

    /// A tensor or a number, as a tensor of `dtype`.
    pub fn operand(&self, place: usize, dtype: Dtype) -> Result<Tensor> {
        match self.arg(place).number(self.numbers) {
            Some(number) => number.to_tensor(dtype),
            None => converted(self.tensor(place)?, dtype),
        }
    }

    pub fn optional_operand(&self, place: usize, dtype: Dtype) -> Result<Option<Tensor>> {
        if self.is_given(place) { self.operand(place, dtype).map(Some) } else { Ok(None) }
    }

    pub fn number(&self, place: usize) -> Result<Number> {
        self.arg(place).number(self.numbers).ok_or_else(|| self.wrong(place, "a number"))
    }

    pub fn float(&self, place: usize) -> Result<f64> {
        Ok(self.number(place)?.to_f64())
    }

    /// False if it is left out.
    pub fn flag(&self, place: usize) -> bool {
        self.float(place).is_ok_and(|value| value != 0.0)
    }

    pub fn text(&self, place: usize) -> Option<&str> {
        if let Arg::Text(text) = self.arg(place) { Some(text) } else { None }
    }

    pub fn integer<T: TryFrom<i64>>(&self, place: usize) -> Result<T> {
        self.arg(place).integer(self.numbers)
    }

    pub fn optional_integer<T: TryFrom<i64>>(&self, place: usize) -> Result<Option<T>> {
        if self.is_given(place) { self.integer(place).map(Some) } else { Ok(None) }
    }

    /// Empty if it is left out.
    pub fn integers<T: TryFrom<i64>>(&self, place: usize) -> Result<Vec<T>> {
        self.list(place).iter().map(|item| item.integer(self.numbers)).collect()
    }

    /// A number for each of `N` axes, where one may stand for all.
    pub fn per_axis<const N: usize>(&self, place: usize) -> Result<[usize; N]> {
        match self.integers(place)?[..] {
            [all] => Ok([all; N]),
            ref each => each.try_into().map_err(|_| self.wrong(place, "one number for each axis")),
        }
    }

    /// An axis of a tensor of `rank`, counted from the front. To PyTorch, a tensor without axes has one.
    pub fn axis(&self, place: usize, rank: usize) -> Result<usize> {
        Ok(self.integer::<isize>(place)?.rem_euclid(rank.max(1) as isize) as usize)
    }

    pub fn wants(&self, result: usize) -> bool {
        self.results.get(result).is_some_and(Option::is_some)
    }

    /// The declaration of the first result that is used.
    fn spec(&self) -> &Spec {
        self.results.iter().flatten().next().expect("a program has no node without results")
    }

    /// The shape of the result.
    pub fn shape(&self) -> &[usize] {
        self.spec().shape()
    }

    /// The dtype of the result.
    pub fn dtype(&self) -> Dtype {
        self.spec().dtype
    }

    /// Each of `results` that is used, in the shape that PyTorch gives it.
    pub fn reshaped<const N: usize>(&self, results: [Tensor; N]) -> Result<Vec<Option<Tensor>>> {
        self.reshaped_if_present(results.map(Some).into())
    }

    pub fn reshaped_if_present(&self, results: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let reshape = |(result, spec): (Option<Tensor>, &Option<Spec>)| match (result, spec) {
            (Some(result), Some(spec)) => result.reshape_to(spec.shape()).map(Some),
            _ => Ok(None),
        };
        results.into_iter().zip(self.results).map(reshape).collect()
    }
}
