//! [`QuantizedMatrix`].

use std::fmt;

use gannet_kernels::quantized::{self, BlockFormat, Encoding, PANEL, Panels};

use super::product::across_rows;
use super::{Dequantize, QuantizedProduct, quantized_product};
use crate::apply::{apply, kernel_error};
use crate::op::Spec;
use crate::storage::{allocate, array, array_mut, spec};
use crate::{Device, Dtype, Result, Tensor};

/// About how many weights are in another form at one time, while a matrix is made.
const PIECE_WEIGHTS: usize = 2 << 20;

/// A matrix in a few bits for each weight, which products read as it is.
///
/// Its blocks run along its rows, unless it is a [transpose](Self::t). It is a value like a [`Tensor`], and has no
/// gradient. A [`Var`](crate::Var) can hold one, which is how layers get it.
///
/// ```
/// use gannet::{BlockFormat, QuantizedMatrix, randn_f32};
///
/// let weight = QuantizedMatrix::new(&randn_f32(&[16, 64], 0)?, BlockFormat::Q4_0)?;
/// assert_eq!(weight.t().linear(&randn_f32(&[3, 64], 1)?, None)?.shape(), [3, 16]);
/// assert_eq!(weight.to_blocks()?.shape(), [16, 36]);
/// # gannet::Result::<()>::Ok(())
/// ```
#[derive(Clone)]
pub struct QuantizedMatrix {
    pub(crate) form: Form,
    pub(crate) words: Tensor,
}

/// All that a matrix has besides its bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Form {
    format: BlockFormat,
    panels: Panels,
    is_transposed: bool,
}

/// Writes the memory of one piece of a matrix, given the piece's first row and its sizes.
type Fill<'a> = dyn FnMut(usize, &Panels, &mut [u8]) -> Result<()> + 'a;

impl Form {
    fn new(op: &'static str, format: BlockFormat, shape: &[usize]) -> Result<Self> {
        let &[rows @ 1..=usize::MAX, columns @ 1..=usize::MAX] = shape else {
            return Err(error!(Shape, op, "{shape:?} is not a matrix with rows and columns"));
        };
        let len = format.block_len();
        ensure!(columns.is_multiple_of(len), Shape, op, "the rows of {shape:?} are not whole {format} blocks of {len}");
        Spec::packed(op, shape, Dtype::F32)?;
        Ok(Self { format, panels: Panels { encoding: Encoding::of(format), rows, columns }, is_transposed: false })
    }

    /// Whether `words` can be the bits of such a matrix.
    pub(crate) fn fits(&self, words: &Tensor) -> bool {
        words.dtype() == Dtype::I32 && words.sizes() == self.panels.words()
    }

    fn row_bytes(&self) -> usize {
        self.panels.columns / self.format.block_len() * self.format.block_bytes()
    }

    /// The matrix on the CPU whose memory `fill` writes piece by piece.
    fn build(self, op: &'static str, fill: &mut Fill) -> Result<QuantizedMatrix> {
        let mut words = allocate(op, &Spec::packed(op, &self.panels.words(), Dtype::I32)?)?;
        let count = (PIECE_WEIGHTS / PANEL / self.panels.columns).max(1);
        let pieces = array_mut(op, &mut words)?.into_bytes().chunks_mut(count * self.panels.panel_bytes());
        for (first, memory) in (0..).step_by(count * PANEL).zip(pieces) {
            fill(first, &Panels { rows: (self.panels.rows - first).min(count * PANEL), ..self.panels }, memory)?;
        }
        Ok(QuantizedMatrix { form: self, words })
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shape = [self.panels.rows, self.panels.columns];
        let format = self.format;
        if self.is_transposed {
            write!(f, "the transpose of {shape:?} {format}")
        } else {
            write!(f, "{shape:?} {format}")
        }
    }
}

/// `format` if its blocks fill a row of so many `columns`, or else one with short blocks and no fewer bits, if those
/// do.
pub fn fitting_format(format: BlockFormat, columns: usize) -> Option<BlockFormat> {
    use BlockFormat::*;
    let shorter = match format {
        Q2_K | Q3_K => Q4_0,
        IQ4_XS => IQ4_NL,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        Q6_K => Q8_0,
        other => other,
    };
    [format, shorter].into_iter().find(|format| columns > 0 && columns.is_multiple_of(format.block_len()))
}

/// The matrix of `shape` whose blocks `read` gives piece by piece. It gets where a piece starts among them, and room
/// for it.
pub fn read_blocks(
    op: &'static str,
    format: BlockFormat,
    shape: &[usize],
    read: &dyn Fn(usize, &mut [u8]) -> Result<()>,
) -> Result<QuantizedMatrix> {
    let form = Form::new(op, format, shape)?;
    form.build(op, &mut |first, piece, memory| {
        let mut scratch = allocate(op, &Spec::packed(op, &[piece.rows, form.row_bytes()], Dtype::U8)?)?;
        let blocks = array_mut(op, &mut scratch)?.into_bytes();
        read(first * form.row_bytes(), blocks)?;
        quantized::from_blocks(format, piece, blocks, memory).map_err(|error| kernel_error(op, &[], error))
    })
}

/// A matrix of zeros that takes no memory.
pub fn outline_matrix(op: &'static str, format: BlockFormat, shape: &[usize]) -> Result<QuantizedMatrix> {
    let form = Form::new(op, format, shape)?;
    Ok(QuantizedMatrix {
        form,
        words: Tensor::splat(&form.panels.words().map(Into::into), 0.0, Dtype::I32, Device::Cpu)?,
    })
}

impl QuantizedMatrix {
    /// The nearest to a `matrix` of finite floats, on its device. The format's blocks must fill its rows.
    pub fn new(matrix: &Tensor, format: BlockFormat) -> Result<Self> {
        let op = "QuantizedMatrix::new";
        matrix.expect_float(op)?;
        let quantized = Form::new(op, format, matrix.sizes())?.build(op, &mut |first, piece, memory| {
            let rows =
                matrix.detach().narrow(0, first, piece.rows)?.to(Device::Cpu)?.cast(Dtype::F32)?.to_contiguous()?;
            quantized::quantize(piece, array(op, &rows)?.as_slice(), memory)
                .map_err(|error| kernel_error(op, &[spec(matrix)], error))
        });
        quantized.map_err(|error| error.in_op(op))?.to(matrix.device())
    }

    /// From the `U8` bytes of each row's blocks as a GGUF file has them, `[rows, bytes]`, on their device.
    pub fn from_blocks(blocks: &Tensor, format: BlockFormat) -> Result<Self> {
        let op = "QuantizedMatrix::from_blocks";
        let shape = blocks.sizes();
        let dtype = blocks.dtype();
        let size = format.block_bytes();
        let fits = matches!(*shape, [_, bytes] if bytes.is_multiple_of(size)) && dtype == Dtype::U8;
        ensure!(fits, Shape, op, "{shape:?} {dtype} is not rows of {format} blocks, which are {size} u8 each");
        let on_host = blocks.to(Device::Cpu)?.to_contiguous().map_err(|error| error.in_op(op))?;
        let bytes = array(op, &on_host)?.as_bytes();
        let copy = |start: usize, piece: &mut [u8]| {
            piece.copy_from_slice(&bytes[start..][..piece.len()]);
            Ok(())
        };
        read_blocks(op, format, &[shape[0], (shape[1] / size).saturating_mul(format.block_len())], &copy)?
            .to(blocks.device())
    }

    /// The reverse of [`Self::from_blocks`], on the CPU. A transpose gives the blocks of the matrix that it was made
    /// from.
    pub fn to_blocks(&self) -> Result<Tensor> {
        let op = "QuantizedMatrix::to_blocks";
        let Form { format, panels, .. } = self.form;
        let words = self.words.to(Device::Cpu)?.to_contiguous()?;
        let mut blocks = allocate(op, &Spec::packed(op, &[panels.rows, self.form.row_bytes()], Dtype::U8)?)?;
        quantized::to_blocks(format, &panels, array(op, &words)?.as_bytes(), array_mut(op, &mut blocks)?.into_bytes())
            .map_err(|error| kernel_error(op, &[], error))?;
        Ok(blocks)
    }

    /// Its weights in `f32`.
    #[track_caller]
    pub fn dequantize(&self) -> Result<Tensor> {
        let rows = Dequantize(self.form.panels).range(&self.words, 0..self.form.panels.rows)?;
        if self.form.is_transposed { rows.t() } else { Ok(rows) }
    }

    /// How it is stored.
    pub fn format(&self) -> BlockFormat {
        self.form.format
    }

    /// Its rows and its columns.
    pub fn shape(&self) -> [usize; 2] {
        let Panels { rows, columns, .. } = self.form.panels;
        if self.form.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    /// Whether its blocks run down its columns.
    pub fn is_transposed(&self) -> bool {
        self.form.is_transposed
    }

    /// The transpose, which shares its memory.
    #[must_use]
    pub fn t(&self) -> Self {
        Self { form: Form { is_transposed: !self.form.is_transposed, ..self.form }, words: self.words.clone() }
    }

    /// Where it is.
    pub fn device(&self) -> Device {
        self.words.device()
    }

    /// The same matrix on `device`.
    pub fn to(&self, device: Device) -> Result<Self> {
        Ok(Self { form: self.form, words: self.words.to(device)? })
    }

    /// `x @ self + bias`, for this matrix as `[in, out]`. The result has the float type of `x`, and gradients reach `x`
    /// and `bias`.
    ///
    /// The integer kernels serve a [transpose](Self::t), which is how a linear layer has its weight. On the CPU they
    /// round `x` to 8 bits in groups of 32, unless it is `f64`, and a value that is not finite makes its row's results
    /// NaN.
    #[track_caller]
    pub fn linear(&self, x: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        let op = "QuantizedMatrix::linear";
        let [inputs, outputs] = self.shape();
        let panels = self.form.panels;
        [x].into_iter().chain(bias).try_for_each(|x| x.expect_float(op))?;
        let fits = x.lengths().last() == Some(&inputs.into());
        ensure!(fits, Shape, op, "{:?} @ {:?}: the inner sizes differ", x.sizes(), self.shape());
        if let Some(shape) = bias.map(Tensor::sizes).filter(|&shape| shape != [outputs]) {
            return Err(error!(Shape, op, "a bias of {shape:?} does not fit a weight of {:?}", self.shape()));
        }
        if self.form.is_transposed {
            let product = QuantizedProduct { panels, is_exact: false };
            return Ok(blame!(op, quantized_product(product, x, &self.words, bias)));
        }
        let product = blame!(op, across_rows(panels, &self.words, &x.widened()?));
        let sum = if let Some(bias) = bias { product.add(&bias.cast(product.dtype())?)? } else { product };
        sum.cast(x.dtype())
    }

    /// The rows that `index` names in `f32`, as [`Tensor::embedding`] gives them.
    #[track_caller]
    pub fn embedding(&self, index: &Tensor) -> Result<Tensor> {
        let op = "QuantizedMatrix::embedding";
        if self.form.is_transposed {
            return Ok(blame!(op, self.dequantize()?.embedding(index)));
        }
        Ok(blame!(op, apply(Dequantize(self.form.panels), &[&self.words, &index.as_index(op)?])))
    }
}

impl fmt::Debug for QuantizedMatrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "QuantizedMatrix({}, {})", self.form, self.device())
    }
}
