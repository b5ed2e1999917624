//! The arguments of one call of an op.

use gannet::{Dtype, Error, ErrorKind, Result, Tensor};
use serde_json::Value;

use crate::array::dtype_named;

/// An op's arguments other than tensors, by name.
pub type Attrs = serde_json::Map<String, Value>;

/// The tensors and attributes for one call. The getters infer their types from where the result goes.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    /// `None` is an optional tensor left out.
    pub args: &'a [Option<Tensor>],
    /// The other arguments.
    pub attrs: &'a Attrs,
}

/// The call cannot be made. `Unsupported` is the one kind that does not satisfy a case that expects an error.
pub fn malformed(cause: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unsupported, "malformed call", cause)
}

impl<'a> Call<'a> {
    /// The tensor at `index`.
    pub fn x(&self, index: usize) -> Result<&'a Tensor> {
        self.optional(index).ok_or_else(|| malformed(format!("tensor {index} is missing")))
    }

    /// The tensor at `index`, unless it was left out.
    pub fn optional(&self, index: usize) -> Option<&'a Tensor> {
        self.args.get(index)?.as_ref()
    }

    /// All the tensors.
    pub fn all(&self) -> Result<Vec<&'a Tensor>> {
        (0..self.args.len()).map(|index| self.x(index)).collect()
    }

    /// An attribute: a number, `bool`, `&str`, `Dtype`, array or triple, or an `Option` of one for what may be null.
    pub fn get<T: FromAttr<'a>>(&self, name: &str) -> Result<T> {
        let value = self.attrs.get(name).unwrap_or(&Value::Null);
        T::from_attr(value).ok_or_else(|| malformed(format!("{name} cannot be {value}")))
    }

    /// A `bool` attribute that is false if it is left out.
    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get::<Option<bool>>(name)?.unwrap_or(false))
    }

    /// An attribute that is a list, for a slice parameter: `&c.list("sizes")?`.
    pub fn list<T: FromAttr<'a>>(&self, name: &str) -> Result<Vec<T>> {
        self.get(name)
    }

    /// The attribute `axes` of a reduction: `c.axes()?.as_deref()`.
    pub fn axes(&self) -> Result<Option<Vec<isize>>> {
        self.get("axes")
    }

    /// What a text attribute stands for: `c.choice("mode", [("nearest", Mode::Nearest), ..])?`.
    pub fn choice<T>(&self, name: &str, choices: impl IntoIterator<Item = (&'static str, T)>) -> Result<T> {
        let given: &str = self.get(name)?;
        let choice = choices.into_iter().find(|choice| choice.0 == given);
        Ok(choice.ok_or_else(|| malformed(format!("{name} cannot be {given:?}")))?.1)
    }
}

/// A type that an attribute can be read as.
pub trait FromAttr<'a>: Sized {
    /// `None` if the value is not of this type.
    fn from_attr(value: &'a Value) -> Option<Self>;
}

macro_rules! from_attr {
    ($($($type:ty),+ => |$value:ident| $body:expr;)*) => {$($(
        impl<'a> FromAttr<'a> for $type {
            fn from_attr($value: &'a Value) -> Option<Self> {
                $body
            }
        }
    )+)*};
}

from_attr! {
    isize => |value| i64::from_attr(value).map(|value| value.clamp(isize::MIN as i64, isize::MAX as i64) as isize);
    usize, i64, u64, i32, u32 => |value| value.as_number()?.as_i128()?.try_into().ok();
    f64 => |value| match value.as_str() {
        Some("nan") => Some(f64::NAN),
        Some("inf") => Some(f64::INFINITY),
        Some("-inf") => Some(f64::NEG_INFINITY),
        _ => value.as_f64(),
    };
    f32 => |value| f64::from_attr(value).map(|value| value as f32);
    bool => |value| value.as_bool();
    &'a str => |value| value.as_str();
    Dtype => |value| dtype_named(value.as_str()?);
}

impl<'a, T: FromAttr<'a>> FromAttr<'a> for Option<T> {
    fn from_attr(value: &'a Value) -> Option<Self> {
        if value.is_null() { Some(None) } else { T::from_attr(value).map(Some) }
    }
}

impl<'a, T: FromAttr<'a>> FromAttr<'a> for Vec<T> {
    fn from_attr(value: &'a Value) -> Option<Self> {
        value.as_array()?.iter().map(T::from_attr).collect()
    }
}

impl<'a, T: FromAttr<'a>, const N: usize> FromAttr<'a> for [T; N] {
    fn from_attr(value: &'a Value) -> Option<Self> {
        Vec::from_attr(value)?.try_into().ok()
    }
}

impl<'a, T: FromAttr<'a>> FromAttr<'a> for (T, T) {
    fn from_attr(value: &'a Value) -> Option<Self> {
        <[T; 2]>::from_attr(value).map(Into::into)
    }
}

impl<'a, T: FromAttr<'a>> FromAttr<'a> for (T, T, T) {
    fn from_attr(value: &'a Value) -> Option<Self> {
        <[T; 3]>::from_attr(value).map(Into::into)
    }
}

/// What an op returns.
pub trait Outputs {
    /// The tensors, in order.
    fn into_list(self) -> Vec<Tensor>;
}

impl Outputs for Tensor {
    fn into_list(self) -> Vec<Tensor> {
        vec![self]
    }
}

impl Outputs for (Tensor, Tensor) {
    fn into_list(self) -> Vec<Tensor> {
        vec![self.0, self.1]
    }
}

impl Outputs for (Tensor, Tensor, Tensor) {
    fn into_list(self) -> Vec<Tensor> {
        vec![self.0, self.1, self.2]
    }
}

impl Outputs for Vec<Tensor> {
    fn into_list(self) -> Vec<Tensor> {
        self
    }
}
