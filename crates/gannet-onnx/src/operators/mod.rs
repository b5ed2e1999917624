//! The operators, by family, in terms of tensor ops. Each file has a table of its own.

mod attention;
mod bits;
mod control;
mod conv;
mod detection;
mod elementwise;
mod factorise;
mod generate;
mod index;
mod integer;
mod linear;
mod microsoft;
mod norm;
mod pool;
mod quantize;
mod recurrent;
mod reduce;
mod resize;
mod sample;
mod sequence;
mod shape;
mod signal;
mod window;

pub(crate) use integer::{pack_weight, unpacked_weight};
pub(crate) use microsoft::{DOMAIN as MICROSOFT, pack_blocks, packed_fields, unpacked_blocks};
pub(crate) use norm::batch_norm_as_affine;
pub(crate) use quantize::GIVES_FLOATS;

use gannet_core::{Dtype, Result, Tensor};

use crate::call::Call;
use crate::export::domain as own;
use crate::host;
use crate::kind::Kind;
use crate::program::Value;

pub(crate) const DEFAULT_DOMAIN: &str = "ai.onnx";

/// Operators by name.
pub(crate) type Table = &'static [(&'static str, Operator)];

/// Each domain, with the newest of its opsets that is known and with its operators.
const DOMAINS: &[(&str, i64, &[Table])] = &[
    (
        DEFAULT_DOMAIN,
        29,
        &[
            elementwise::OPERATORS,
            shape::OPERATORS,
            generate::OPERATORS,
            index::OPERATORS,
            reduce::OPERATORS,
            linear::OPERATORS,
            norm::OPERATORS,
            conv::OPERATORS,
            pool::OPERATORS,
            attention::OPERATORS,
            control::OPERATORS,
            recurrent::OPERATORS,
            resize::OPERATORS,
            sample::OPERATORS,
            detection::OPERATORS,
            quantize::OPERATORS,
            bits::OPERATORS,
            signal::OPERATORS,
            sequence::OPERATORS,
        ],
    ),
    (MICROSOFT, 1, microsoft::TABLES),
    (own::NAME, own::VERSION, &[own::OPERATORS, factorise::OPERATORS]),
];

/// How a node's outputs are computed, and how they get their element types.
#[derive(Clone, Copy)]
pub(crate) enum Operator {
    /// One output, whose dtype is its element type.
    Plain(fn(&Call) -> Result<Tensor>),
    /// Several such outputs.
    Several(fn(&Call) -> Result<Vec<Tensor>>),
    /// One output made of the first input's elements, and so of its type.
    Moves(fn(&Call) -> Result<Tensor>),
    /// One output of the first input's type, which wraps if that is narrower than its dtype.
    Computes(fn(&Call) -> Result<Tensor>),
    /// Outputs of any types, also sequences.
    Values(fn(&Call) -> Result<Vec<Value>>),
}

pub(crate) const IDENTITY: Operator = Operator::Values(|call| Ok(call.values.to_vec()));

/// The operator `name` of `domain`, and the newest opset of that domain.
pub(crate) fn find(domain: &str, name: &str) -> Option<(Operator, i64)> {
    let &(_, newest, tables) = DOMAINS.iter().find(|entry| entry.0 == domain)?;
    tables.iter().copied().flatten().find(|entry| entry.0 == name).map(|entry| (entry.1, newest))
}

/// The domain and the name of each operator that is built in.
pub fn operator_names() -> impl Iterator<Item = (&'static str, &'static str)> {
    DOMAINS
        .iter()
        .flat_map(|&(domain, _, tables)| tables.iter().copied().flatten().map(move |&(name, _)| (domain, name)))
}

impl Operator {
    pub(crate) fn run(self, call: &Call) -> Result<Vec<Value>> {
        let output = match self {
            Self::Plain(run) => run(call)?.into(),
            Self::Several(run) => return Ok(run(call)?.into_iter().map(Value::from).collect()),
            Self::Moves(run) => call.value(0)?.lend_kind(run(call)?),
            Self::Computes(run) => match call.value(0)?.lend_kind(run(call)?) {
                Value::Tensor(_, kind @ Kind::Float(_)) => {
                    return Err(fault!(Dtype, "{} is only for storage", kind.name()));
                }
                Value::Tensor(tensor, kind) => Value::Tensor(kind.convert(&tensor, false)?, kind),
                other => other,
            },
            Self::Values(run) => return run(call),
        };
        Ok(vec![output])
    }
}

/// The place of `axis` among `rank` axes; a negative one counts from the end.
fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let place = if axis < 0 { axis + rank as i64 } else { axis };
    require!((0..rank as i64).contains(&place), Shape, "axis {axis} is not one of {rank} axes");
    Ok(place as usize)
}

/// [`axis_of`] for each of `axes`, which must be distinct.
fn axes_of(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut places = Vec::new();
    for &axis in axes {
        let place = axis_of(axis, rank)?;
        require!(!places.contains(&place), Shape, "axis {axis} is named twice");
        places.push(place);
    }
    Ok(places)
}

fn signed(values: &[usize]) -> Vec<isize> {
    values.iter().map(|&value| value.try_into().unwrap_or(isize::MAX)).collect()
}

/// The `isize` nearest to a model's number. On a 32-bit target a cast would turn the usual end of a slice into -1.
fn nearest(value: i64) -> isize {
    value.clamp(isize::MIN as i64, isize::MAX as i64) as isize
}

fn length(len: i64) -> Result<usize> {
    usize::try_from(len).map_err(|_| fault!(Shape, "a length is {len}"))
}

fn lengths(lens: &[i64]) -> Result<Vec<usize>> {
    lens.iter().copied().map(length).collect()
}

/// The product, or a number too large for any tensor.
fn product(lens: &[usize]) -> usize {
    lens.iter().fold(1, |product, &len| product.saturating_mul(len))
}

/// The shape of a tensor that must have `N` axes.
fn dims<const N: usize>(x: &Tensor) -> Result<[usize; N]> {
    x.shape().try_into().map_err(|_| fault!(Shape, "an input is {:?}, but must have {N} axes", x.shape()))
}

/// Fails unless `x` has `least` axes or more.
fn expect_rank(x: &Tensor, least: usize) -> Result<()> {
    require!(x.rank() >= least, Shape, "an input is {:?}, but must have at least {least} axes", x.shape());
    Ok(())
}

fn reshaped(x: &Tensor, shape: &[usize]) -> Result<Tensor> {
    x.reshape(&signed(shape))
}

/// `x` with `axis` replaced by axes of these lengths.
fn unflattened(x: &Tensor, axis: usize, lens: &[usize]) -> Result<Tensor> {
    reshaped(x, &[&x.shape()[..axis], lens, &x.shape()[axis + 1..]].concat())
}

/// `x` with its axis `from` at the place `to`.
fn moved(x: &Tensor, from: usize, to: usize) -> Result<Tensor> {
    let mut order: Vec<_> = (0..x.rank()).filter(|&axis| axis != from).collect();
    order.insert(to, from);
    x.permute(&signed(&order))
}

/// The elements of `x` along one of `rank` axes.
pub(crate) fn along(x: &Tensor, axis: usize, rank: usize) -> Result<Tensor> {
    reshaped(x, &(0..rank).map(|each| if each == axis { x.numel() } else { 1 }).collect::<Vec<_>>())
}

/// Half floats as `F32`, so that a chain of ops rounds only at its end.
fn widened(x: &Tensor) -> Result<Tensor> {
    x.cast(if matches!(x.dtype(), Dtype::F16 | Dtype::BF16) { Dtype::F32 } else { x.dtype() })
}

/// A view of `shape` that repeats `value`, in the dtype and on the device of `model`.
fn repeated(value: f64, shape: &[usize], model: &Tensor) -> Result<Tensor> {
    host::number(value, model)?.broadcast_to(shape)
}

fn cat(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    Tensor::cat(&parts.iter().collect::<Vec<_>>(), axis as isize)
}

fn stack(parts: &[Tensor], axis: usize) -> Result<Tensor> {
    Tensor::stack(&parts.iter().collect::<Vec<_>>(), axis as isize)
}

/// `x`, plus `addend` if there is one.
fn plus(x: Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
    addend.map_or(Ok(x.clone()), |addend| x.add(addend))
}
