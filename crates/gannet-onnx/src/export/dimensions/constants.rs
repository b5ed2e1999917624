//! Merging drafts that have the same nodes: each constant that differs becomes nodes that compute it.

use gannet_core::{Dtype, Result, Tensor, ir};

use super::formulas::{Formulas, is_constant};
use crate::INTERNAL;
use crate::export::draft::{Body, Draft, Item, Value, int};

/// A tensor of up to this many elements may be a shape, with a formula for each.
const LONGEST_LIST: usize = 16;

pub(super) fn is_same(a: &Tensor, b: &Tensor) -> bool {
    let compare = || {
        let address = |x| ir::array(INTERNAL, x).map(|array| array.address());
        if address(a)? == address(b)? && a.strides() == b.strides() {
            return Ok(true);
        }
        let (a, b) = (a.to_contiguous()?, b.to_contiguous()?);
        Result::<_>::Ok(ir::array(INTERNAL, &a)?.as_bytes() == ir::array(INTERNAL, &b)?.as_bytes())
    };
    (a.dtype(), a.shape()) == (b.dtype(), b.shape()) && compare().unwrap_or(false)
}

/// Frees the tensors of `draft` that `first` has too, such as weights that each trace has converted anew.
pub(super) fn share(first: &Draft, draft: &mut Draft) {
    let is_repeated = |(a, b): (&Item, &Item)| match (&a.body, &b.body) {
        (Body::Constant(a), Body::Constant(b)) => is_same(a, b),
        (Body::Weight { tensor: a, .. }, Body::Weight { tensor: b, .. }) => is_same(a, b),
        _ => false,
    };
    let repeated: Vec<_> = first.items().iter().zip(draft.items().iter()).map(is_repeated).collect();
    (0..repeated.len()).filter(|&id| repeated[id]).for_each(|id| draft.set_body(id, first.items()[id].body.clone()));
}

struct Merger<'a> {
    to: &'a Draft,
    formulas: Formulas<'a>,
    /// Whether some draft is as long as the declared lengths, so that a table from it serves those.
    tables_suffice: bool,
}

pub(super) fn merge(drafts: &[&Draft], tables_suffice: bool) -> Result<Draft> {
    let (to, all) = (Draft::default(), drafts.iter().map(|draft| draft.items()).collect::<Vec<_>>());
    let (mut merger, mut moved) = (Merger { to: &to, formulas: Formulas::new(&to), tables_suffice }, Vec::new());
    for (id, item) in all[0].iter().enumerate() {
        macro_rules! each {
            ($variant:path) => {
                all.iter()
                    .filter_map(|items| if let $variant(x) = &items[id].body { Some(x.clone()) } else { None })
                    .collect::<Vec<_>>()
            };
        }
        let value = match &item.body {
            Body::Ints(_) => merger.list(&each!(Body::Ints)),
            Body::Number(number) if !each!(Body::Number).iter().all(|other| other.to_bits() == number.to_bits()) => {
                merger.formulas.of(&each!(Body::Number), tolerance(Dtype::F64)).map(|x| merger.scalar(x, item.dtype))
            }
            Body::Constant(_) => merger.tensor(&each!(Body::Constant))?,
            _ => Some(to.copy(item, &moved)),
        };
        let user = if item.origin.is_empty() { "an output" } else { item.origin };
        let value =
            value.ok_or_else(|| fault!(Unsupported, "a constant of {user} changes with them, by no known rule"))?;
        if let Some(shapes) = all.iter().map(|items| items[id].shape.as_deref()).collect::<Option<Vec<_>>>() {
            merger.formulas.note(value, &shapes, matches!(item.body, Body::Input));
        }
        moved.push(value);
    }
    Ok(to.pruned(&drafts[0].outputs.iter().map(|output| moved[output.id]).collect::<Vec<_>>()))
}

/// A few roundings in `dtype`, or in `f32` for narrower ones.
fn tolerance(dtype: Dtype) -> f64 {
    8.0 * if dtype == Dtype::F64 { f64::EPSILON * 64.0 } else { f32::EPSILON.into() }
}

impl Merger<'_> {
    fn scalar(&self, vector: Value, dtype: Dtype) -> Value {
        self.to.cast(self.to.reshape(vector, &[]), dtype)
    }

    fn joined(&self, parts: &[Value]) -> Value {
        if let [only] = parts { *only } else { self.to.node_with("Concat", parts, &[int("axis", 0)]) }
    }

    fn list(&mut self, lists: &[Vec<i64>]) -> Option<Value> {
        if is_constant(lists) {
            return Some(self.to.ints(&lists[0]));
        }
        let element = |place: usize| self.formulas.whole_number(lists.iter().map(|list| list[place]));
        let elements = (0..lists[0].len()).map(element).collect::<Option<Vec<_>>>()?;
        Some(self.joined(&elements))
    }

    /// 0, 1, 2 and so on, as many as `axis` of `tensors` is long.
    fn positions(&mut self, tensors: &[Tensor], axis: usize) -> Option<Value> {
        let len = self.formulas.whole_number(tensors.iter().map(|x| x.shape()[axis] as i64))?;
        Some(self.to.range(self.to.number(0.0, Dtype::I64), self.scalar(len, Dtype::I64)))
    }

    fn tensor(&mut self, tensors: &[Tensor]) -> Result<Option<Value>> {
        let first = &tensors[0];
        if tensors.iter().all(|other| is_same(first, other)) {
            return Ok(Some(self.to.push(Body::Constant(first.clone()), first.dtype())));
        }
        let varies = |axis: &usize| tensors.iter().any(|x| x.shape()[*axis] != first.shape()[*axis]);
        let open: Vec<_> = (0..first.rank()).filter(varies).collect();
        for &axis in &open {
            if let Some(slices) = repeated_along(tensors, axis) {
                let shapes: Vec<_> =
                    tensors.iter().map(|x| x.shape().iter().map(|&len| len as i64).collect()).collect();
                let parts = self.tensor(&slices)?.zip(self.list(&shapes));
                return Ok(parts.map(|(slice, shape)| self.to.node("Expand", &[slice, shape])));
            }
        }
        let values = tensors.iter().map(|x| x.cast(Dtype::F64)?.to_vec::<f64>()).collect::<Result<Vec<_>>>()?;
        if open.is_empty() && first.numel() <= LONGEST_LIST {
            return self.element_by_element(first, &values);
        }
        self.progression(tensors, &values).map_or_else(|| self.table(tensors, &open), |value| Ok(Some(value)))
    }

    fn element_by_element(&mut self, first: &Tensor, values: &[Vec<f64>]) -> Result<Option<Value>> {
        let (dtype, mut elements) = (first.dtype(), Vec::new());
        for place in 0..first.numel() {
            let column: Vec<_> = values.iter().map(|values| values[place]).collect();
            elements.push(match is_constant(&column) {
                true => Some(self.to.constant(&first.flatten()?.narrow(0, place, 1)?)?),
                false => self.formulas.of(&column, tolerance(dtype)).map(|element| self.to.cast(element, dtype)),
            });
        }
        let elements = elements.into_iter().collect::<Option<Vec<_>>>();
        Ok(elements.map(|elements| self.to.reshape(self.joined(&elements), first.shape())))
    }

    /// A tensor that rises by a fixed step along each axis, as positions and their differences do.
    fn progression(&mut self, tensors: &[Tensor], values: &[Vec<f64>]) -> Option<Value> {
        let rank = tensors[0].rank();
        let rules =
            tensors.iter().zip(values).map(|(x, values)| steps_of(x.shape(), values)).collect::<Option<Vec<_>>>()?;
        let dtype = if rules.iter().flatten().all(|step| step.fract() == 0.0) { Dtype::I64 } else { Dtype::F64 };
        let coefficient = |merger: &mut Self, place: usize| {
            let column: Vec<_> = rules.iter().map(|rule| rule[place]).collect();
            merger.formulas.of(&column, tolerance(Dtype::F64)).map(|value| merger.scalar(value, dtype))
        };
        let mut total = coefficient(self, rank)?;
        for axis in 0..rank {
            let (positions, step) = (self.positions(tensors, axis)?, coefficient(self, axis)?);
            let along: Vec<_> = (0..rank).map(|other| if other == axis { -1 } else { 1 }).collect();
            let positions = self.to.node("Reshape", &[self.to.cast(positions, dtype), self.to.ints(&along)]);
            total = self.to.node("Add", &[total, self.to.node("Mul", &[positions, step])]);
        }
        Some(self.to.cast(total, tensors[0].dtype()))
    }

    /// A tensor that is always a corner of its longest form. A lookup, unlike a slice, fails beyond that.
    fn table(&mut self, tensors: &[Tensor], open: &[usize]) -> Result<Option<Value>> {
        let Some(longest) = tensors.iter().max_by_key(|x| x.numel()) else { return Ok(None) };
        let corner =
            |x: &Tensor| open.iter().try_fold(longest.clone(), |part, &a| part.narrow(a as isize, 0, x.shape()[a]));
        if !tensors.iter().all(|x| corner(x).is_ok_and(|corner| is_same(&corner, x))) {
            return Ok(None);
        }
        require!(
            self.tables_suffice,
            Shape,
            "a table of constants cannot reach the declared lengths; declare shorter ones"
        );
        let to = self.to;
        Ok(open.iter().try_fold(to.push(Body::Constant(longest.clone()), longest.dtype()), |table, &axis| {
            Some(to.node_with("Gather", &[table, self.positions(tensors, axis)?], &[int("axis", axis as i64)]))
        }))
    }
}

/// The first slice of each of `tensors` along `axis`, if all the others are like it.
fn repeated_along(tensors: &[Tensor], axis: usize) -> Option<Vec<Tensor>> {
    let slice = |x: &Tensor| {
        let slice = x.narrow(axis as isize, 0, 1).ok()?;
        is_same(&slice.broadcast_to(x.shape()).ok()?, x).then_some(slice)
    };
    tensors.iter().map(slice).collect()
}

/// The step along each axis and then the first value, if those give all the `values` of `shape`.
fn steps_of(shape: &[usize], values: &[f64]) -> Option<Vec<f64>> {
    let (start, stride) = (*values.first()?, |axis: usize| shape[axis + 1..].iter().product::<usize>());
    let step = |axis: usize| if shape[axis] > 1 { values[stride(axis)] - start } else { 0.0 };
    let steps: Vec<_> = (0..shape.len()).map(step).chain([start]).collect();
    let predicted = |place: usize| {
        (0..shape.len()).fold(start, |total, axis| total + (place / stride(axis) % shape[axis]) as f64 * steps[axis])
    };
    values
        .iter()
        .enumerate()
        .all(|(place, &value)| value == predicted(place) && value.abs() < 2f64.powi(53))
        .then_some(steps)
}
