//! Sampler images between their pixels, at places that a tensor holds.

use super::Interpolation;
use super::count::{Count, positions};
use crate::apply::composite;
use crate::ir::fixed_length;
use crate::{Dtype, Result, Tensor};

const OP: &str = "grid_sample";

/// What [`Tensor::grid_sample`] finds beyond the edges.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GridPadding {
    /// Zeros.
    Zeros,
    /// The pixel at the edge.
    Border,
    /// The image, mirrored again and again.
    Reflection,
}

/// One pixel along an axis for each place.
struct Tap {
    /// The nearest position that is in the image.
    cell: Tensor,
    weight: Tensor,
    is_outside: Tensor,
}

/// How a place is read.
#[derive(Clone, Copy)]
struct Sampler {
    mode: Interpolation,
    padding: GridPadding,
    align_corners: bool,
}

impl Sampler {
    /// `places` from -1 to 1, counted in the pixels of an axis of `len`.
    fn in_pixels(self, places: &Tensor, len: f64) -> Result<Tensor> {
        let (start, extent) = if self.align_corners { (0.0, len - 1.0) } else { (-0.5, len) };
        let places = match self.padding {
            GridPadding::Reflection => {
                // A triangle wave of period 4, which is `x` itself from -1 to 1.
                let folded = formula!(OP, |x| (x - (x * 0.25 - 0.25).round() * 4.0 - 1.0).abs() * -1.0 + 1.0);
                folded.apply(&[places], &[], places.dtype())?
            }
            _ => places.clone(),
        };
        let to_pixels = formula!(OP, |x; start, half| (x + 1.0) * half + start);
        let pixels = to_pixels.apply(&[&places], &[start, extent / 2.0], places.dtype())?;
        if self.padding == GridPadding::Zeros { Ok(pixels) } else { pixels.clamp(0.0, len - 1.0) }
    }

    fn taps(self, places: &Tensor, len: usize) -> Result<Vec<Tap>> {
        let pixels = self.in_pixels(places, len as f64)?;
        let last = len as f64 - 1.0;
        let tap = |cell: Tensor, weight: Tensor| {
            let is_outside =
                formula!(OP, |cell; last| cell.lt(0.0).maximum(cell.gt(last))).apply(&[&cell], &[last], Dtype::Bool)?;
            Ok(Tap { cell: cell.cast(Dtype::I64)?.clamp(0.0, last)?, weight, is_outside })
        };
        if self.mode == Interpolation::Nearest {
            // The weight is 1, or NaN for a place that is NaN.
            let weight = formula!(OP, |x| x.eq(x).select(1.0, x)).apply(&[&pixels], &[], pixels.dtype())?;
            return Ok(vec![tap(pixels.detach().round()?, weight)?]);
        }
        let below = pixels.detach().floor()?;
        let share = formula!(OP, |x, below| x.abs().eq(f64::INFINITY).select(0.0, x - below));
        let share = share.apply(&[&pixels, &below], &[], pixels.dtype())?;
        Ok(vec![tap(below.clone(), (1.0 - &share)?)?, tap(below.add_scalar(1.0)?, share)?])
    }
}

impl Tensor {
    /// Reads these `[batch, channels, height, width]` images at the places in `grid`, which is
    /// `[batch, rows, columns, 2]`, and gives `[batch, channels, rows, columns]`. `mode` is `Nearest` or `Bilinear`.
    ///
    /// A place is `(x, y)`, from `(-1, -1)` at the top left to `(1, 1)` at the bottom right. Those are the centres of
    /// the corner pixels with `align_corners`, and otherwise their outer corners.
    #[track_caller]
    pub fn grid_sample(
        &self,
        grid: &Self,
        mode: Interpolation,
        padding: GridPadding,
        align_corners: bool,
    ) -> Result<Self> {
        let (shape, given) = (self.sizes(), grid.sizes());
        self.expect_float(OP).and(self.expect_same_dtype(OP, grid))?;
        let fits = matches!((shape, given), ([images, _, (1..), (1..)], [grids, _, _, 2]) if images == grids);
        ensure!(
            fits,
            Shape,
            OP,
            "{shape:?} and {given:?} are not [batch, channels, height, width] and [batch, rows, columns, 2]"
        );
        let is_offered = matches!(mode, Interpolation::Nearest | Interpolation::Bilinear);
        ensure!(is_offered, Unsupported, OP, "{shape:?}: the mode is {mode:?}, not Nearest or Bilinear");
        let sampler = Sampler { mode, padding, align_corners };
        let lengths = self.lengths();
        let (height, width) = (fixed_length(lengths[2]), fixed_length(lengths[3]));
        composite(OP, || {
            let pixels =
                self.widened()?.permuted(&[0, 2, 3, 1])?.reshaped(&[lengths[0] * height * width, lengths[1]])?;
            let grid = grid.widened()?;
            let device = self.device();
            let [rows, columns] = [height, width].map(|len| Count::Scalar(len.into()).tensor(OP, Dtype::I64, device));
            let first_rows = positions(OP, lengths[0], device)?.mul(&rows?)?.along(0, 4)?;
            let columns = columns?;
            let across = sampler.taps(&grid.narrow(3, 0, 1)?, width)?;
            let mut total = pixels.new_splat(&[], 0.0)?;
            for down in sampler.taps(&grid.narrow(3, 1, 1)?, height)? {
                let row = first_rows.add(&down.cell)?.mul(&columns)?;
                for across in &across {
                    let values = pixels.index_select(0, &row.add(&across.cell)?.squeeze(3)?)?;
                    let weight = down.weight.mul(&across.weight)?;
                    let is_outside = down.is_outside.or(&across.is_outside)?;
                    let sum = formula!(OP, |total, x, weight, is_outside| total + is_outside.select(0.0, x) * weight);
                    total = sum.apply(&[&total, &values, &weight, &is_outside], &[], pixels.dtype())?;
                }
            }
            total.permuted(&[0, 3, 1, 2])?.cast(self.dtype())
        })
    }
}
