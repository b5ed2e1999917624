//! The ops that have kernels. Each derivative is in the file of the function that applies it.

use gannet_core::autograd::{Backward, Grads, Masking, refs};
use gannet_core::ir::base::dtype::part_type;
use gannet_core::ir::base::length::{examples, fixed};
use gannet_core::ir::base::{Length, Lengths};
use gannet_core::ir::kernels::{self, ArrayMut, ArrayRef, Layout};
use gannet_core::ir::{self, Batch, Effects, Kernel, Op, Outputs, Slot, Spec, Specs};
use gannet_core::{Complex, Device, Dtype, Result, Tensor, ensure};
use gannet_linalg::Triangle;

use super::matrices::{batch_to_columns, columns_to_batch, sides};
use super::{cholesky, qr, solve, spectral, triangular};
use crate::support::{expect_floats_or_complex, shape_of};

/// What a [`Primitive`] computes. The kernel of the same name says what its outputs are. One that `refuses` fails on a
/// matrix that is singular or not positive definite.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[expect(missing_docs, reason = "the kernels explain their arguments")]
pub enum Method {
    Cholesky {
        refuses: bool,
    },
    Lu {
        refuses: bool,
    },
    SolveTriangular {
        triangle: Triangle,
        refuses: bool,
    },
    /// For when no derivative is wanted, which would need the factors.
    Solve,
    Qr,
    Eigh {
        vectors: bool,
    },
    Svd {
        vectors: bool,
    },
}

/// A factorisation or a triangular solve of matrices in main memory, of `F32`, `F64`, `C64` or `C128`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Primitive {
    /// The function that the user called.
    pub name: &'static str,
    /// What is computed.
    pub method: Method,
}

/// One output of a [`Method`], after the leading axes.
struct Output {
    shape: Vec<Length>,
    dtype: Dtype,
    by_columns: bool,
}

impl Method {
    /// Its first `N` outputs.
    pub(super) fn apply<const N: usize>(self, name: &'static str, inputs: &[&Tensor]) -> Result<[Tensor; N]> {
        let outputs = ir::apply_multi(Primitive { name, method: self }, inputs)?;
        Ok(std::array::from_fn(|port| outputs[port].clone()))
    }

    /// Its outputs for inputs that come from outside, such as a file, and so may be anything.
    pub fn apply_checked(self, name: &'static str, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let shapes: Vec<_> = inputs.iter().map(shape_of).collect();
        let fits = match (self, &shapes[..]) {
            (Self::SolveTriangular { .. } | Self::Solve, [a @ [.., m, n], b @ [.., _, _]]) => {
                m == n && a[..a.len() - 1] == b[..b.len() - 1]
            }
            (Self::Cholesky { .. } | Self::Lu { .. } | Self::Eigh { .. }, [[.., m, n]]) => m == n,
            (Self::Svd { .. }, [[.., m, n]]) => m >= n,
            (Self::Qr, [[.., _, _]]) => true,
            _ => false,
        };
        ensure!(fits, Shape, name, "it does not take {shapes:?}");
        expect_floats_or_complex(name, &refs(inputs))?;
        ensure!(inputs[0].dtype().size_of() > 2, Dtype, name, "it does not take {}", inputs[0].dtype());
        let on_host = inputs.iter().map(|input| input.to(Device::Cpu)).collect::<Result<Vec<_>>>()?;
        let outputs = ir::apply_multi(Primitive { name, method: self }, &refs(&on_host))?;
        outputs.iter().map(|output| output.to(inputs[0].device())).collect()
    }

    /// Given the rows and columns of the last input.
    fn outputs(self, [m, n]: [Length; 2], dtype: Dtype) -> Vec<Output> {
        let by_rows = |shape: &[Length], dtype| Output { shape: shape.to_vec(), dtype, by_columns: false };
        let by_columns = |shape: &[Length]| Output { by_columns: true, ..by_rows(shape, dtype) };
        let flag = by_rows(&[], Dtype::Bool);
        let values = by_rows(&[n], part_type(dtype));
        match self {
            Self::Cholesky { .. } => vec![by_columns(&[n, n]), flag],
            Self::Lu { .. } => vec![by_rows(&[n, n], dtype), by_rows(&[n], Dtype::I64), by_rows(&[], dtype), flag],
            Self::SolveTriangular { .. } | Self::Solve => vec![by_rows(&[m, n], dtype)],
            Self::Qr => vec![by_columns(&[m, m.min(n)]), by_columns(&[m.min(n), n])],
            Self::Eigh { vectors: false } | Self::Svd { vectors: false } => vec![values],
            Self::Eigh { vectors: true } => vec![values, by_columns(&[n, n])],
            Self::Svd { vectors: true } => vec![values, by_columns(&[m, n]), by_rows(&[n, n], dtype)],
        }
    }
}

/// A layout of this shape that is row-major once its last two axes are swapped.
fn by_columns(layout: &Layout) -> Layout {
    let (rows, columns) = (layout.rank() - 2, layout.rank() - 1);
    layout.swap_axes(rows, columns).packed().swap_axes(rows, columns)
}

fn lies_by_columns(layout: &Layout) -> bool {
    layout.swap_axes(layout.rank() - 2, layout.rank() - 1).is_contiguous()
}

impl Primitive {
    /// One matrix for all the examples' right sides is one solve.
    fn for_shared_matrix(&self, batch: &Batch) -> Result<Outputs> {
        let (a, b) = (batch.inputs[0], batch.inputs[1]);
        let solutions = ir::apply(*self, &[a, &batch_to_columns(b)?])?;
        Ok([columns_to_batch(&solutions, &[batch.size], sides(b)[1])?].into_iter().collect())
    }
}

impl Op for Primitive {
    fn name(&self) -> &'static str {
        self.name
    }

    fn kernel(&self) -> Option<&dyn Kernel> {
        Some(self)
    }

    fn takes_complex(&self) -> bool {
        true
    }

    fn shape(&self, output: usize, inputs: &[Lengths]) -> Option<Lengths> {
        let (leading, &matrix) = inputs.last()?.split_last_chunk()?;
        Some(Lengths::from_slice(&[leading, &self.method.outputs(matrix, Dtype::F32)[output].shape].concat()))
    }

    fn effects(&self) -> Effects {
        match self.method {
            Method::Cholesky { refuses: true }
            | Method::Lu { refuses: true }
            | Method::SolveTriangular { refuses: true, .. }
            | Method::Solve
            | Method::Eigh { .. } => Effects::CanFail,
            _ => Effects::Allocates,
        }
    }

    fn batch(&self, batch: &Batch) -> Option<Result<Outputs>> {
        let shares_matrix = batch.mapped == [false, true] && batch.inputs[0].rank() == 2;
        Some(if shares_matrix { self.for_shared_matrix(batch) } else { batch.on_repeated(*self) })
    }

    fn decompose(&self, inputs: &[&Tensor]) -> Option<Result<Vec<Tensor>>> {
        if self.method != Method::Solve {
            return None;
        }
        Some(solve::through_factors(self.name, inputs[0], inputs[1]).map(|solution| vec![solution]))
    }

    fn saves(&self, slot: Slot, tracked: &[bool]) -> bool {
        match self.method {
            Method::SolveTriangular { .. } => slot == Slot::Input(0) || (slot == Slot::Output(0) && tracked[0]),
            Method::Solve | Method::Eigh { vectors: false } | Method::Svd { vectors: false } => {
                matches!(slot, Slot::Input(_))
            }
            _ => matches!(slot, Slot::Output(_)),
        }
    }

    fn masking(&self) -> Masking {
        match self.method {
            Method::Eigh { vectors: true } | Method::Svd { vectors: true } => Masking::Handles { needs_mask: true },
            _ => Masking::Ends,
        }
    }

    fn backward(&self, cx: &Backward) -> Result<Grads> {
        match self.method {
            Method::Cholesky { .. } => cx.each(|_| cholesky::gradient(cx)),
            Method::Lu { .. } => cx.each(|_| solve::factors_gradient(cx)),
            Method::SolveTriangular { triangle, .. } => triangular::gradients(cx, triangle),
            Method::Solve => cx.through_decomposition(),
            Method::Qr => cx.each(|_| qr::gradient(cx)),
            Method::Eigh { vectors } => cx.each(|_| spectral::eigh_gradient(cx, vectors)),
            Method::Svd { vectors } => cx.each(|_| spectral::svd_gradient(cx, vectors)),
        }
    }
}

// SAFETY: it promises nothing but to write its own outputs alone.
unsafe impl Kernel for Primitive {
    fn relayout(&self, index: usize, input: &Layout) -> Option<Layout> {
        match (self.method, index) {
            (Method::Qr, _) => (!lies_by_columns(input)).then(|| by_columns(input)),
            (Method::SolveTriangular { .. }, 0) if lies_by_columns(input) => None,
            _ => (!input.is_contiguous()).then(|| input.packed()),
        }
    }

    fn infer(&self, inputs: &[&Spec]) -> Result<Specs> {
        let last = inputs[inputs.len() - 1];
        let (leading, matrix) = last.shape().split_last_chunk::<2>().expect("a matrix has two axes");
        let spec = |output: Output| {
            let spec =
                Spec::packed(self.name, &examples(&[&fixed(leading)[..], &output.shape].concat()), output.dtype)?;
            Ok(if output.by_columns { Spec::new(spec.dtype, by_columns(&spec.layout)) } else { spec })
        };
        self.method.outputs(matrix.map(Length::from), last.dtype).into_iter().map(spec).collect()
    }

    fn run(&self, inputs: &[ArrayRef], outputs: &mut [ArrayMut]) -> kernels::Result {
        let a = inputs[0];
        if a.layout().numel() == 0 {
            // All that is left is flags and signs, and an empty matrix is fine and positive.
            return outputs.iter_mut().try_for_each(|output| fill_with_ones(output.reborrow()));
        }
        match self.method {
            Method::Cholesky { refuses } => gannet_linalg::cholesky(a, refuses, outputs),
            Method::Lu { refuses } => gannet_linalg::lu(a, refuses, outputs),
            Method::SolveTriangular { triangle, refuses } => {
                gannet_linalg::solve_triangular(a, triangle, refuses, inputs[1], outputs)
            }
            Method::Solve => gannet_linalg::solve(a, inputs[1], outputs),
            Method::Qr => gannet_linalg::qr(a, outputs),
            Method::Eigh { .. } => gannet_linalg::eigh(a, outputs),
            Method::Svd { .. } => gannet_linalg::svd(a, outputs),
        }
    }
}

fn fill_with_ones(mut output: ArrayMut) -> kernels::Result {
    match output.dtype() {
        Dtype::F32 => output.as_mut_slice().fill(1f32),
        Dtype::F64 => output.as_mut_slice().fill(1f64),
        Dtype::C64 => output.as_mut_slice().fill(Complex::new(1f32, 0.0)),
        Dtype::C128 => output.as_mut_slice().fill(Complex::new(1f64, 0.0)),
        _ => output.into_bytes().fill(1),
    }
    Ok(())
}
