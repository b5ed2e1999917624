//! Layer and RMS normalisation of the rows of row-major arrays.

use gannet_kernels::fused::norm::{Params, shrink_factor};

use super::copy::fill;
use super::lane::lanes_of;
use super::reduce::Folder;
use super::rows::{Row, Rows};
use crate::ir::{self, Buffer, Value};
use crate::{Array, Result, Script};

/// Where [`Norm::backward`] writes; what is `None` is not computed.
pub struct Gradients {
    /// For the input. It may be the input or the output's gradient.
    pub x: Option<Array>,
    /// For the gain.
    pub gain: Option<Array>,
    /// For the bias.
    pub bias: Option<Array>,
}

/// A normalisation with its input.
pub struct Norm {
    /// Which normalisation.
    pub params: Params,
    /// The rows.
    pub x: Array,
    /// A factor for each column.
    pub gain: Option<Array>,
}

/// What turns a row's elements into normalised ones.
#[derive(Clone, Copy)]
struct Moments {
    centre: Value,
    /// 1, or less if the row's squares overflow. Its product with the scale may be subnormal, which a GPU takes for 0.
    shrink: Value,
    scale: Value,
}

impl Moments {
    fn scaled(self, value: Value) -> Value {
        (value * self.shrink).pin() * self.scale
    }

    fn normalised(self, x: Value) -> Value {
        self.scaled((x - self.centre).pin()).pin()
    }
}

impl Norm {
    fn rows(&self) -> Rows {
        Rows::of(self.x, self.x.shape()[self.x.layout.rank() - 1])
    }

    fn mean(&self, row: &Row, sum: Value) -> Value {
        sum / row.float(self.rows().width as f64)
    }

    /// What is taken away from the row.
    fn centre(&self, row: &mut Row, x: &Buffer) -> Value {
        if !self.params.centred {
            return row.float(0.0);
        }
        let [sum] = row.sums(|row, column| [row.load(x, column)]);
        self.mean(row, sum)
    }

    /// The square of an element after centring, and that of the same element shrunk.
    fn squares(&self, centred: Value) -> [Value; 2] {
        let shrunk = (centred.pin() * shrink_factor(self.x.dtype)).pin();
        [centred * centred, shrunk * shrunk]
    }

    /// For a row whose [`Self::squares`] have these sums.
    fn moments(&self, row: &Row, centre: Value, [plain, shrunk]: [Value; 2]) -> Moments {
        let fits = plain.lt(f64::INFINITY);
        let shrink = fits.select(row.float(1.0), shrink_factor(self.x.dtype));
        let eps = (row.float(self.params.eps) * shrink).pin() * shrink;
        Moments { centre, shrink, scale: row.float(1.0) / (self.mean(row, fits.select(plain, shrunk)) + eps).sqrt() }
    }

    fn measure(&self, row: &mut Row, x: &Buffer) -> Moments {
        let centre = self.centre(row, x);
        let squares = row.sums(|row, column| self.squares(row.load(x, column) - centre));
        self.moments(row, centre, squares)
    }

    fn gained(&self, value: Value, column: Value) -> Value {
        self.gain.map_or(value, |gain| value * Buffer::new(gain).load(column))
    }

    /// Normalises each row, then multiplies by the gain and adds `bias`. `output` may be the input.
    pub fn forward(&self, script: &mut Script, bias: Option<Array>, output: Array) -> Result {
        self.rows().run(script, "norm", &|row| {
            let x = Buffer::new(self.x);
            let moments = self.measure(row, &x);
            row.each(output, |column| {
                let scaled = self.gained(moments.normalised(row.load(&x, column)), column);
                bias.map_or(scaled, |bias| scaled + Buffer::new(bias).load(column))
            });
        })
    }

    /// The gradients of [`Self::forward`], given the gradient `dy` of its result.
    pub fn backward(&self, script: &mut Script, dy: Array, out: Gradients) -> Result {
        if self.x.numel() == 0 {
            return [out.gain, out.bias].into_iter().flatten().try_for_each(|sums| fill(script, 0.0, sums));
        }
        // The columns come first, as the input's gradient may overwrite what they read.
        if out.gain.is_some() || out.bias.is_some() {
            self.sum_columns(script, dy, [out.gain, out.bias])?;
        }
        let Some(dx) = out.x else { return Ok(()) };
        self.rows().run(script, "norm_backward", &|row| {
            // With n as the normalised row and g as its gradient, dx = (g - mean(g) - n mean(g n)) scale.
            let (x, dy) = (Buffer::new(self.x), Buffer::new(dy));
            let centre = self.centre(row, &x);
            let gained = |row: &Row, column| self.gained(row.load(&dy, column), column);
            let [plain, shrunk, total, along] = row.sums(|row, column| {
                let centred = row.load(&x, column) - centre;
                let g = gained(row, column);
                let [plain, shrunk] = self.squares(centred);
                [plain, shrunk, g, g * centred]
            });
            let moments = self.moments(row, centre, [plain, shrunk]);
            let shift = self.mean(row, total);
            let slope = self.mean(row, moments.scaled(along));
            row.each(dx, |column| {
                let g = if self.params.centred { gained(row, column) - shift } else { gained(row, column) };
                moments.scaled(g - moments.normalised(row.load(&x, column)) * slope)
            });
        })
    }

    /// Writes those of the gain's and the bias's gradients that are wanted.
    fn sum_columns(&self, script: &mut Script, dy: Array, outputs: [Option<Array>; 2]) -> Result {
        let Rows { count, width, dtype } = self.rows();
        let moments = script.scratch(dtype, &[count, 3])?;
        self.rows().run(script, "norm_moments", &|row| {
            let Moments { centre, shrink, scale } = self.measure(row, &Buffer::new(self.x));
            row.once(|| {
                for (at, value) in (0..).zip([centre, shrink, scale]) {
                    Buffer::new(moments).store(row.number * 3 + at, value);
                }
            });
        })?;
        let terms = |column: Value, row: Value| {
            let [centre, shrink, scale] = [0, 1, 2].map(|at| Buffer::new(moments).load(row * 3 + at));
            let [x, dy] = [self.x, dy].map(|array| Buffer::new(array).load(row * ir::size(width) + column));
            [Moments { centre, shrink, scale }.normalised(x) * dy, dy]
        };
        let folder = Folder { dtypes: [dtype; 2], identity: [0.0; 2], combine: &|a, b| [a[0] + b[0], a[1] + b[1]] };
        folder.run(script, lanes_of([1, count, width]), &terms, &|column, sums| {
            for (output, sum) in outputs.into_iter().zip(sums) {
                output.inspect(|&output| Buffer::new(output).store(column, sum));
            }
        })
    }
}
