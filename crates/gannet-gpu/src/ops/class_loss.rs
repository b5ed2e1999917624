//! Losses of rows of scores against one right class each, with their sum or mean.

use gannet_kernels::fused::class_loss::{Params, Total};
use gannet_kernels::math::Function;

use super::copy::fill;
use super::lane::lanes_of;
use super::reduce::Folder;
use super::rows::{Rows, probability};
use super::softmax::normaliser;
use crate::ir::{self, Buffer, Type, Value};
use crate::{Array, Result, Script};

/// A loss with its row-major arguments, which mean what they do on the CPU.
pub struct ClassLoss {
    /// Which loss.
    pub params: Params,
    /// The classes lie along the last axis.
    pub scores: Array,
    /// One `I64` class per row.
    pub targets: Array,
    /// One factor per row.
    pub weights: Option<Array>,
}

impl ClassLoss {
    fn rows(&self) -> Rows {
        let width = self.scores.shape()[self.scores.layout.rank() - 1];
        Rows { count: self.targets.numel(), width, dtype: self.scores.dtype }
    }

    fn weight(&self, row: Value) -> Value {
        let one = || ir::number(1.0, Type::of(self.scores.dtype));
        let given = self.weights.map_or_else(one, |weights| Buffer::new(weights).load(row));
        let counts = |ignored: i64| Buffer::new(self.targets).load(row).ne(ir::long(ignored));
        self.params.ignored.map_or(given, |ignored| counts(ignored).select(given, 0))
    }

    /// The class of a row that counts, and whether there is such a class.
    fn class(&self, row: Value) -> (Value, Value) {
        ir::check_index(Buffer::new(self.targets).load(row), self.rows().width, false)
    }

    /// Writes the sum of `term(row)` over what the sum of the losses is divided by.
    fn divided_sum(&self, script: &mut Script, term: &dyn Fn(Value) -> Value, output: Array) -> Result {
        let Rows { count, dtype, .. } = self.rows();
        let folder = Folder { dtypes: [dtype; 2], identity: [0.0; 2], combine: &|a, b| [a[0] + b[0], a[1] + b[1]] };
        let terms = |_, row| [term(row), self.weight(row).abs()];
        folder.run(script, lanes_of([1, count, 1]), &terms, &|_, [sum, sizes]| {
            let of_nothing = ir::number(self.of_no_rows(), sum.ty);
            let mean = sizes.eq(0).select(of_nothing, sum / sizes);
            Buffer::new(output).store(0, if self.params.total == Total::Mean { mean } else { sum });
        })
    }

    fn of_no_rows(&self) -> f64 {
        if self.params.total == Total::Mean && self.weights.is_none() { f64::NAN } else { 0.0 }
    }

    /// Writes the loss. A target that is not a class is an error.
    pub fn forward(&self, script: &mut Script, output: Array) -> Result {
        let Params { logits, smoothing, total, .. } = self.params;
        let rows = self.rows();
        if rows.count == 0 {
            return fill(script, self.of_no_rows(), output);
        }
        let losses = if total == Total::None { output } else { script.scratch(rows.dtype, &[rows.count])? };
        // With nothing to fold, a row needs only one thread.
        let visited = Rows { width: if logits || smoothing != 0.0 { rows.width } else { 0 }, ..rows };
        visited.run(script, "class_loss", &|row| {
            let scores = Buffer::new(self.scores);
            let (largest, sum) = if logits { normaliser(row, &scores) } else { (row.float(0.0), row.float(1.0)) };
            let gaps = (smoothing != 0.0).then(|| row.sums(|row, column| [largest - row.load(&scores, column)]));
            row.once(|| {
                let weight = self.weight(row.number);
                let losses = Buffer::new(losses);
                losses.store(row.number, row.float(0.0));
                ir::when(weight.ne(0), || {
                    let (class, valid) = self.class(row.number);
                    ir::when(valid, || {
                        let mut gap = largest - scores.load(row.number * ir::size(rows.width) + class);
                        if let Some([gaps]) = gaps {
                            let even = gaps * row.float(smoothing / rows.width as f64);
                            gap = if smoothing == 1.0 { even } else { gap.mul_add(row.float(1.0 - smoothing), even) };
                        }
                        losses.store(row.number, weight * (gap.pin() + sum.call(Function::Log, &[])));
                    });
                });
            });
        })?;
        match total {
            Total::None => Ok(()),
            _ => self.divided_sum(script, &|row| Buffer::new(losses).load(row), output),
        }
    }

    /// Writes the scores' gradient, given the loss's. `output` may be the scores.
    pub fn backward(&self, script: &mut Script, mut gradient: Array, output: Array) -> Result {
        let Params { logits, smoothing, total, ignored } = self.params;
        let rows = self.rows();
        let mut share = if total == Total::Mean { 1.0 / rows.count as f64 } else { 1.0 };
        if total == Total::Mean && (self.weights.is_some() || ignored.is_some()) {
            let divided = script.scratch(rows.dtype, &[])?;
            self.divided_sum(script, &|row| row.eq(0).select(Buffer::new(gradient).load(0), 0), divided)?;
            (gradient, share) = (divided, 1.0);
        }
        rows.run(script, "class_loss_backward", &|row| {
            let scores = Buffer::new(self.scores);
            let weight = self.weight(row.number);
            let gradient = Buffer::new(gradient).load(if total == Total::None { row.number } else { 0.into() });
            let factor = weight.ne(0).select(gradient * weight * row.float(share), 0);
            let softmax =
                logits.then(|| normaliser(row, &scores)).map(|(largest, sum)| (largest, row.float(1.0) / sum));
            // The forward pass has checked the classes.
            let class = Buffer::new(self.targets).load(row.number).to(Type::U32);
            let [spread, own] = [0.0, 1.0 - smoothing].map(|own| row.float(own + smoothing / rows.width as f64));
            row.each(output, |column| {
                let wanted = column.eq(class).select(own, spread);
                let found = softmax.map(|(largest, scale)| probability(row.load(&scores, column) - largest) * scale);
                factor.ne(0).select((found.unwrap_or(row.float(0.0)) - wanted) * factor, 0)
            });
        })
    }
}
