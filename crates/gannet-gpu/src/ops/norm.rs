//! Layer and RMS normalisation of the rows of row-major arrays.

use gannet_kernels::fused::norm::Params;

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

    /// The factor on a row whose squares, after centring, add up to `squares`.
    fn scale(&self, row: &Row, squares: Value) -> Value {
        row.float(1.0) / (self.mean(row, squares) + row.float(self.params.eps)).sqrt()
    }

    fn centre_and_scale(&self, row: &mut Row, x: &Buffer) -> [Value; 2] {
        let centre = self.centre(row, x);
        let [squares] = row.sums(|row, column| {
            let centred = row.load(x, column) - centre;
            [centred * centred]
        });
        [centre, self.scale(row, squares)]
    }

    fn gained(&self, value: Value, column: Value) -> Value {
        self.gain.map_or(value, |gain| value * Buffer::new(gain).load(column))
    }

    /// Normalises each row, then multiplies by the gain and adds `bias`. `output` may be the input.
    pub fn forward(&self, script: &mut Script, bias: Option<Array>, output: Array) -> Result {
        self.rows().run(script, "norm", &|row| {
            let x = Buffer::new(self.x);
            let [centre, scale] = self.centre_and_scale(row, &x);
            row.each(output, |column| {
                let scaled = self.gained(((row.load(&x, column) - centre) * scale).pin(), column);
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
            let terms = |row: &Row, column| (row.load(&x, column) - centre, self.gained(row.load(&dy, column), column));
            let [squares, total, along] = row.sums(|row, column| {
                let (centred, g) = terms(row, column);
                [centred * centred, g, g * centred]
            });
            let scale = self.scale(row, squares);
            let (shift, slope) = (self.mean(row, total), self.mean(row, along * scale));
            row.each(dx, |column| {
                let (centred, g) = terms(row, column);
                (if self.params.centred { g - shift } else { g } - (centred * scale).pin() * slope) * scale
            });
        })
    }

    /// Writes those of the gain's and the bias's gradients that are wanted.
    fn sum_columns(&self, script: &mut Script, dy: Array, outputs: [Option<Array>; 2]) -> Result {
        let Rows { count, width, dtype } = self.rows();
        let moments = script.scratch(dtype, &[count, 2])?;
        self.rows().run(script, "norm_moments", &|row| {
            let values = self.centre_and_scale(row, &Buffer::new(self.x));
            row.once(|| {
                (0..).zip(values).for_each(|(at, value)| Buffer::new(moments).store(row.number * 2 + at, value))
            });
        })?;
        let terms = |column: Value, row: Value| {
            let [centre, scale] = [0, 1].map(|at| Buffer::new(moments).load(row * 2 + at));
            let [x, dy] = [self.x, dy].map(|array| Buffer::new(array).load(row * ir::size(width) + column));
            [((x - centre) * scale).pin() * dy, dy]
        };
        let folder = Folder { dtypes: [dtype; 2], identity: [0.0; 2], combine: &|a, b| [a[0] + b[0], a[1] + b[1]] };
        folder.run(script, lanes_of([1, count, width]), &terms, &|column, sums| {
            for (output, sum) in outputs.into_iter().zip(sums) {
                output.inspect(|&output| Buffer::new(output).store(column, sum));
            }
        })
    }
}
