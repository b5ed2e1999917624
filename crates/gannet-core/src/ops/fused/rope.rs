//! Rotary position embedding.

use std::f64::consts::TAU;
use std::sync::{Mutex, PoisonError};

use gannet_base::{Length, Lengths};
#[cfg(feature = "any-gpu")]
use gannet_gpu as gpu;
use gannet_kernels::fused::rotary;
use gannet_kernels::math::Function::{Cos, Sin};
use gannet_kernels::{self as kernels, ArrayMut, ArrayRef, Layout};
use smallvec::{SmallVec, smallvec};

use super::{RopeScaling, decomposed, tabulate};
use crate::apply::{apply, apply_multi};
use crate::autograd::{Backward, Grads};
use crate::ir::{Batch, fixed_length};
use crate::kernel::Kernel;
use crate::op::{Op, Outputs, Slot, Spec, Specs};
use crate::ops::Count;
use crate::storage::{allocate, array_mut, moved};
use crate::{Device, Dtype, Result, Tensor};

/// The options of [`Tensor::rope`]. The default has a base of 10,000 and no offset, and pairs the two halves.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct RopeOptions {
    /// Pair `i` turns by `base^(-2i / width)` per position.
    pub base: f64,
    /// The position of the first row.
    pub offset: usize,
    /// Whether neighbours are paired, and not the two halves of a row.
    pub interleaved: bool,
    /// How the pairs are slowed for a longer context.
    pub scaling: RopeScaling,
}

impl Default for RopeOptions {
    fn default() -> Self {
        Self { base: 10_000.0, offset: 0, interleaved: false, scaling: RopeScaling::None }
    }
}

impl RopeOptions {
    /// Sets the base of the frequencies.
    pub fn base(self, base: f64) -> Self {
        Self { base, ..self }
    }

    /// Sets the position of the first row.
    pub fn offset(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// Sets whether neighbours are paired.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }

    /// Sets how the pairs are slowed.
    pub fn scaling(self, scaling: RopeScaling) -> Self {
        Self { scaling, ..self }
    }
}

/// `x cos + partner(x) sin` for `x` `[.., length, width]` and two `[length, width]` tables. Partners have opposite
/// angles, and only `x` has a gradient.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rotate {
    /// Whether an element's partner is its neighbour, and not half a row away.
    pub interleaved: bool,
}

impl Rotate {
    /// The op on `[batch, .., length, width]`, with tables in which the rows of the batch's items follow one another.
    #[track_caller]
    fn each_item(self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let by_item = x.swap_axes(0, -3)?;
        let mut joined = by_item.lengths();
        let items = joined.remove(joined.len() - 3);
        let rows = joined.len() - 2;
        joined[rows] = items * joined[rows];
        let rotated = apply(self, &[&by_item.reshaped(&joined)?, cos, sin])?;
        rotated.reshaped(&by_item.lengths())?.swap_axes(0, -3)
    }
}

impl Op for Rotate {
    fn name(&self) -> &'static str {
        "rope"
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn shape(&self, _: usize, inputs: &[Lengths]) -> Option<Lengths> {
        Some(inputs[0].clone())
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        (!batch.mapped[1..].contains(&true)).then(|| batch.on_inputs(*self))
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        let (x, cos, sin) = (inputs[0], inputs[1], inputs[2]);
        decomposed(|| {
            let rows = x.as_rows()?;
            let (count, pairs) = (rows.lengths()[0], rows.lengths()[1] / 2);
            let (shape, axis) =
                if self.interleaved { ([count, pairs, 2.into()], 2) } else { ([count, 2.into(), pairs], 1) };
            x.mul(cos)?.add(&rows.reshaped(&shape)?.flip(&[axis])?.reshaped(&x.lengths())?.mul(sin)?)
        })
    }

    fn saves(&self, slot: Slot, _: &[bool]) -> bool {
        matches!(slot, Slot::Input(1 | 2))
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        Ok(smallvec![Some(apply(*self, &[&cx.grad()?, &cx.input(1)?, &cx.input(2)?.neg()?])?.into())])
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Rotate {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        let ready = input.is_contiguous() || (index == 0 && input.strides().last() == Some(&1));
        (!ready).then(|| input.packed())
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        Spec::new(inputs[0].dtype, inputs[0].layout.packed()).alone()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        rotary::rotate(self.interleaved, inputs[0], inputs[1], inputs[2], outputs[0].reborrow());
        Ok(())
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::rotary::rotate(script, self.interleaved, [inputs[0], inputs[1], inputs[2]], outputs[0])
    }
}

/// How far each column turns per position.
#[derive(Clone, Copy, PartialEq)]
struct Rates {
    base: f64,
    width: usize,
    interleaved: bool,
    scaling: RopeScaling,
}

impl Rates {
    /// The pair that `column` belongs to, and whether it is the second in that.
    fn pair_of(&self, column: usize) -> (usize, bool) {
        let pairs = self.width / 2;
        if self.interleaved { (column / 2, column % 2 == 1) } else { (column % pairs, column >= pairs) }
    }

    /// In radians. The first of a pair gets the negative angle, so that one formula serves both.
    fn of(&self, column: usize) -> f64 {
        let (pair, is_second) = self.pair_of(column);
        let rate = self.scaling.rate(self.base, pair, self.width);
        if is_second { rate } else { -rate }
    }

    /// The cosines and sines of [`Rotate`], on the CPU, with `length` rows for each of the `shifts`.
    #[track_caller]
    fn tables(
        &self,
        op: &'static str,
        length: Length,
        offset: usize,
        shifts: Option<&Tensor>,
        dtype: Dtype,
    ) -> Result<Outputs> {
        let mut positions = Count::Range(length).tensor(op, Dtype::F64, Device::Cpu)?.unsqueeze(1)?;
        if offset > 0 {
            positions = positions.add_scalar(offset as f64)?;
        }
        if let Some(shifts) = shifts {
            let shifts = blame!(op, shifts.flatten()?.to(Device::Cpu)?.cast(Dtype::F64));
            positions = positions.add(&shifts.unsqueeze(1)?.unsqueeze(2)?)?;
        }
        let mut rates = tabulate(op, self.width, |column| self.of(column))?;
        if let RopeScaling::Dynamic { factor, context } = self.scaling {
            let past = positions.amax(-2, true)?.add_scalar(1.0 - context as f64)?.relu()?;
            let stretch = past.mul_scalar(factor / context as f64)?.add_scalar(1.0)?;
            let last_pair = (self.width / 2 - 1).max(1) as f64;
            let powers = tabulate(op, self.width, |column| -(self.pair_of(column).0 as f64) / last_pair)?;
            rates = rates.mul(&stretch.pow(&powers)?)?;
        }
        let cos = formula!("rope", |position, rate| (position * rate).call(Cos));
        let sin = formula!("rope", |position, rate| (position * rate).call(Sin));
        [cos, sin].iter().map(|table| table.apply(&[&positions, &rates], &[], dtype)?.as_rows()).collect()
    }

    /// All of them on `device`, as `I64` counts of 2⁻⁶⁴ turns. The last few such vectors are kept there.
    fn in_turns(self, op: &'static str, device: Device) -> Result<Tensor> {
        const KEPT: usize = 16;
        static RECENT: Mutex<Vec<(Rates, Tensor)>> = Mutex::new(Vec::new());
        let mut recent = RECENT.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, turns)) = recent.iter().find(|(rates, turns)| *rates == self && turns.device() == device) {
            return Ok(turns.clone());
        }
        let mut turns = allocate(op, &Spec::packed(op, &[self.width], Dtype::I64)?)?;
        for (column, slot) in array_mut(op, &mut turns)?.into_slice::<i64>().iter_mut().enumerate() {
            *slot = ((self.of(column) / TAU).fract() * 2f64.powi(64)) as i128 as i64;
        }
        let turns = moved(op, &turns, device)?;
        recent.truncate(KEPT - 1);
        recent.insert(0, (self, turns.clone()));
        Ok(turns)
    }
}

/// The cosines and sines of [`Rotate`] on a GPU, from [`Rates::in_turns`] and perhaps shifts of the positions.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Tables {
    name: &'static str,
    length: usize,
    offset: usize,
    dtype: Dtype,
}

impl Op for Tables {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Tables {
    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let rows = self.length * inputs.get(1).map_or(1, |shifts| shifts.layout.numel());
        Ok(smallvec![Spec::packed(self.name, &[rows, inputs[0].layout.numel()], self.dtype)?; 2])
    }

    #[cfg(feature = "any-gpu")]
    fn run_on_gpu(&self, script: &mut gpu::Script, inputs: &[gpu::Array], outputs: &[gpu::Array]) -> gpu::Result {
        gpu::ops::rotary::tables(script, inputs[0], self.offset, inputs.get(1).copied(), outputs)
    }
}

impl Tensor {
    /// Rotary position embedding: turns pair `i` of each row of `[.., length, width]` by the angle
    /// `(position + offset) · base^(-2i / width)`. Angles are found in 64 bits, so far positions lose nothing.
    ///
    /// ```
    /// // The first pair of features turns by one radian per position.
    /// let x = gannet::from_slice_f32(&[1.0, 0.0, 1.0, 0.0], &[2, 2])?;
    /// assert_eq!(format!("{:.2}", x.rope(gannet::RopeOptions::default())?.flatten()?), "[1.   0.   0.54 0.84]");
    /// # Ok::<(), gannet::Error>(())
    /// ```
    #[track_caller]
    pub fn rope(&self, options: RopeOptions) -> Result<Self> {
        self.rotated("rope", None, options)
    }

    /// [`Self::rope`] with the `I64` or `I32` tensor `offset` added to every position, so that one compiled function
    /// serves every token. It has one element, or one for each item of `[batch, .., length, width]`.
    #[track_caller]
    pub fn rope_at(&self, offset: &Self, options: RopeOptions) -> Result<Self> {
        let shape = offset.sizes();
        let dtype = offset.dtype();
        let own = self.sizes();
        let fits = offset.size() == 1 || (own.len() > 2 && shape == &own[..1]);
        ensure!(fits, Shape, "rope_at", "the offset is {shape:?}, not one element or one for each item of {own:?}");
        ensure!(matches!(dtype, Dtype::I64 | Dtype::I32), Dtype, "rope_at", "the offset is {dtype}, not i64 or i32");
        self.rotated("rope_at", Some(offset), options)
    }

    #[track_caller]
    fn rotated(&self, op: &'static str, shift: Option<&Self>, options: RopeOptions) -> Result<Self> {
        let RopeOptions { base, offset, interleaved, scaling } = options;
        let shape = self.sizes();
        self.expect_float(op)?;
        shift.map_or(Ok(self.device()), |shift| crate::apply::common_device(op, &[self, shift]))?;
        let &[.., length, width] = &self.lengths()[..] else {
            return Err(error!(Shape, op, "{shape:?} is not [.., length, width]"));
        };
        let width = fixed_length(width);
        ensure!(
            width.is_multiple_of(2),
            Shape,
            op,
            "the rows of {shape:?} have an odd width, so they do not make pairs"
        );
        ensure!(base > 0.0 && base.is_finite(), Domain, op, "{shape:?}: the base is {base}, not a positive number");
        ensure!(
            scaling.is_valid(),
            Domain,
            op,
            "{shape:?}: {scaling:?} has a number that is not positive, or out of order"
        );
        if self.is_empty() {
            return Ok(self.clone());
        }
        let x = self.widened()?;
        let rates = Rates { base, width, interleaved, scaling };
        let dtype = x.dtype();
        let is_dynamic = matches!(scaling, RopeScaling::Dynamic { .. });
        let mut tables = if x.device().is_cpu() || length.is_open() || is_dynamic {
            let tables = rates.tables(op, length, offset, shift, dtype)?;
            tables.iter().map(|table| table.to(x.device())).collect::<Result<_>>()?
        } else {
            let rates = rates.in_turns(op, x.device())?;
            let inputs: SmallVec<[_; 2]> = [&rates].into_iter().chain(shift).collect();
            apply_multi(Tables { name: op, length: length.example(), offset, dtype }, &inputs)?
        };
        if scaling.gain() != 1.0 {
            tables = tables.iter().map(|table| table.mul_scalar(scaling.gain())).collect::<Result<_>>()?;
        }
        let (cos, sin) = (&tables[0], &tables[1]);
        let rotate = Rotate { interleaved };
        let shares_positions = shift.is_none_or(|shift| shift.lengths().iter().all(|&len| len == Length::ONE));
        let rotated =
            if shares_positions { apply(rotate, &[&x, cos, sin])? } else { rotate.each_item(&x, cos, sin)? };
        rotated.cast(self.dtype())
    }
}
