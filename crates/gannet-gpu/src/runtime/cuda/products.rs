//! Products by cuBLASLt, whose matrices are column-major: a row-major `a @ b` is computed as its transpose.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::cublaslt::sys::{
    self as lt, cublasComputeType_t as Compute, cublasLtMatmulDescAttributes_t as Attribute,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayoutAttribute_t as LayoutAttribute,
    cudaDataType as DataType,
};
use cudarc::driver::sys::{CUdeviceptr, CUstream};
use gannet_kernels::Dtype;

use super::api::{Blas, Driver, Failure, Outcome, Shared, made};
use crate::{ALIGNMENT, Array, Product};

/// What NVIDIA recommends for Hopper, and more than for older cards.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Room for a copy of a bias, and so the largest that is taken.
const BIAS_BYTES: usize = 4 << 20;

/// What tensor cores need, and what some epilogues assume of a bias without asking.
const ALIGNED: u64 = ALIGNMENT as u64;

/// A batch is an axis of a grid, and some of cuBLASLt's kernels fail on more.
const MOST_BATCHES: usize = 65_535;

/// Plans that are kept. Past this, all are dropped and those in use are made again.
const MOST_PLANS: usize = 4096;

/// A batch of column-major matrices, which stand for their transposes if `transposed`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Matrix {
    dtype: Dtype,
    rows: u64,
    columns: u64,
    leading: i64,
    batch_stride: i64,
    transposed: bool,
}

impl Matrix {
    /// The last two axes of `array`, swapped if `swap`.
    fn of(array: &Array, swap: bool) -> Option<Self> {
        let mut axes = array.layout.axes().map(|(len, stride)| (len as i64, stride as i64));
        let (batch, first, second) = (axes.next()?, axes.next()?, axes.next()?);
        let batch_stride = Some(if batch.0 == 1 { 0 } else { batch.1 }).filter(|&stride| stride >= 0)?;
        // The stride of an axis of one element means nothing.
        let stored = |(rows, down): (i64, i64), (columns, across): (i64, i64), transposed| {
            let leading = if columns == 1 { rows } else { across };
            let (dtype, fits) = (array.dtype, (rows == 1 || down == 1) && leading >= rows);
            fits.then_some(Self {
                dtype,
                rows: rows as u64,
                columns: columns as u64,
                leading,
                batch_stride,
                transposed,
            })
        };
        let (rows, columns) = if swap { (second, first) } else { (first, second) };
        stored(rows, columns, false).or_else(|| stored(columns, rows, true))
    }

    /// The alignment in bytes of every column, up to what matters, if the first is so many elements past an aligned one.
    fn alignment(&self, offset: usize) -> u32 {
        // The lowest bit that is set in any of these is the largest power of two that divides them all.
        let steps = ((self.leading | self.batch_stride) as u64 | offset as u64) * self.dtype.size_of() as u64;
        1 << (steps | ALIGNED).trailing_zeros()
    }
}

/// A product in cuBLASLt's terms: `D = op(A) op(B)`, plus a bias in each column. C, if it is added, is laid out as D.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    /// A, B and D.
    matrices: [Matrix; 3],
    /// Theirs in bytes, wherever their slots will lie.
    alignments: [u32; 3],
    batches: i32,
    bias: bool,
    tf32: bool,
}

fn data_type(dtype: Dtype) -> DataType {
    match dtype {
        Dtype::F16 => DataType::CUDA_R_16F,
        Dtype::BF16 => DataType::CUDA_R_16BF,
        Dtype::F64 => DataType::CUDA_R_64F,
        _ => DataType::CUDA_R_32F,
    }
}

impl Problem {
    /// `product` and the arrays that are A, B and D, if its types and layouts have a description.
    fn of(product: &Product) -> Option<(Self, [&Array; 3])> {
        let Product { a, b, bias, addend, out, aligned, tf32 } = product;
        let widens = a.dtype.size_of() == 2 && out.dtype == Dtype::F32 && bias.is_none();
        let packed = |bias: Array| {
            let fits = bias.numel() == out.shape()[2] && bias.numel() * bias.dtype.size_of() <= BIAS_BYTES;
            fits && bias.dtype == out.dtype && bias.layout.is_contiguous()
        };
        let batches = out.shape()[0];
        let typed = a.dtype.is_float() && a.dtype == b.dtype && (out.dtype == a.dtype || widens);
        if !typed || !bias.is_none_or(packed) || batches > MOST_BATCHES || [a.slot, b.slot].contains(&out.slot) {
            return None;
        }
        // In a slot that is not aligned, an array may start at any element.
        let first = |array: &Array, aligned: bool| if aligned { array.layout.offset() } else { 1 };
        let first_of_result = addend.iter().fold(first(out, aligned[2]), |bits, addend| bits | addend.layout.offset());
        let a = (a, first(a, aligned[0]));
        let b = (b, first(b, aligned[1]));
        let out = (out, first_of_result);
        let describe = |operands: [(_, usize); 3], swap| {
            let [a, b, d] = operands.map(|(array, _)| Matrix::of(array, swap));
            let matrices = [a?, b?, d.filter(|d| !d.transposed)?];
            let alignments = [0, 1, 2].map(|at| matrices[at].alignment(operands[at].1));
            let problem = Self { matrices, alignments, batches: batches as i32, bias: bias.is_some(), tf32: *tf32 };
            Some((problem, operands.map(|(array, _)| array)))
        };
        describe([b, a, out], true).or_else(|| describe([a, b, out], false).filter(|_| bias.is_none()))
    }
}

/// A problem's descriptors, and an algorithm that suits them.
struct Plan {
    blas: &'static Blas,
    operation: Shared<lt::cublasLtMatmulDesc_t>,
    layouts: [Shared<lt::cublasLtMatrixLayout_t>; 3],
    algorithm: Option<lt::cublasLtMatmulAlgo_t>,
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: the descriptors are ours, and cuBLASLt reads them only during a call.
        unsafe {
            let _ = self.blas.cublasLtMatmulDescDestroy(self.operation.0);
            for layout in self.layouts.iter().filter(|layout| !layout.0.is_null()) {
                let _ = self.blas.cublasLtMatrixLayoutDestroy(layout.0);
            }
        }
    }
}

/// Calls one of cuBLASLt's setters with the place and size of `value`, whose type is the attribute's.
macro_rules! set {
    ($blas:ident.$setter:ident($object:expr, $attribute:expr, $value:expr)) => {{
        let value = $value;
        $blas.$setter($object, $attribute, (&raw const value).cast(), size_of_val(&value))
    }};
}

impl Plan {
    fn describe(blas: &'static Blas, problem: &Problem) -> Outcome<Self> {
        let [a, b, _] = problem.matrices;
        let (compute, scale) = match (a.dtype, problem.tf32) {
            (Dtype::F64, _) => (Compute::CUBLAS_COMPUTE_64F, DataType::CUDA_R_64F),
            (_, true) => (Compute::CUBLAS_COMPUTE_32F_FAST_TF32, DataType::CUDA_R_32F),
            (_, false) => (Compute::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F),
        };
        // SAFETY: the descriptors are new, and each value has the type that the header gives its attribute.
        unsafe {
            let operation = made(|operation| blas.cublasLtMatmulDescCreate(operation, compute, scale))?;
            let mut plan =
                Self { blas, operation: Shared(operation), layouts: [Shared(null_mut()); 3], algorithm: None };
            let bias = lt::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as i32;
            // CUBLAS_OP_N is 0 and CUBLAS_OP_T is 1.
            let settings = [
                (Attribute::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(a.transposed)),
                (Attribute::CUBLASLT_MATMUL_DESC_TRANSB, i32::from(b.transposed)),
            ];
            let epilogue = problem.bias.then_some((Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, bias));
            for (attribute, setting) in settings.into_iter().chain(epilogue) {
                set!(blas.cublasLtMatmulDescSetAttribute(operation, attribute, setting))?;
            }
            for (Shared(layout), matrix) in plan.layouts.iter_mut().zip(problem.matrices) {
                let Matrix { dtype, rows, columns, leading, batch_stride, .. } = matrix;
                *layout = made(|new| blas.cublasLtMatrixLayoutCreate(new, data_type(dtype), rows, columns, leading))?;
                let count = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
                let stride = LayoutAttribute::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
                set!(blas.cublasLtMatrixLayoutSetAttribute(*layout, count, problem.batches))?;
                set!(blas.cublasLtMatrixLayoutSetAttribute(*layout, stride, batch_stride))?;
            }
            Ok(plan)
        }
    }

    fn set_bias(&mut self, address: CUdeviceptr) -> Outcome {
        let (blas, attribute) = (self.blas, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER);
        // SAFETY: the descriptor is ours, and the attribute is a pointer.
        unsafe { set!(blas.cublasLtMatmulDescSetAttribute(self.operation.0, attribute, address)) }
    }

    /// Asks for the best algorithm for A, B and D of these alignments, if there is any.
    fn choose(&mut self, handle: lt::cublasLtHandle_t, [a, b, d]: [u32; 3]) -> Outcome {
        // Partial sums are never rounded to the output's type.
        let reduction = lt::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        let settings = [
            (Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, d),
            (Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, d),
        ];
        let blas = self.blas;
        let operation = self.operation.0;
        let [a, b, d] = self.layouts.map(|layout| layout.0);
        // SAFETY: each value has its attribute's type, and there is room for the one result that is asked for, of
        // which zeros are a value. Its state is read as a number.
        unsafe {
            let preference = made(|preference| blas.cublasLtMatmulPreferenceCreate(preference))?;
            let mut best = std::mem::MaybeUninit::<lt::cublasLtMatmulHeuristicResult_t>::zeroed();
            let best = best.as_mut_ptr();
            let found = made(|found| {
                let workspace = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
                set!(blas.cublasLtMatmulPreferenceSetAttribute(preference, workspace, WORKSPACE_BYTES as u64))?;
                for (attribute, setting) in settings {
                    set!(blas.cublasLtMatmulPreferenceSetAttribute(preference, attribute, setting))?;
                }
                blas.cublasLtMatmulAlgoGetHeuristic(handle, operation, a, b, d, d, preference, 1, best, found)
            });
            blas.cublasLtMatmulPreferenceDestroy(preference)?;
            let usable = match found {
                Err(failure) if failure.code == lt::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED as i32 => false,
                found => found? > 0 && (&raw const (*best).state).cast::<i32>().read() == 0,
            };
            self.algorithm = usable.then(|| (*best).algo);
        }
        Ok(())
    }
}

/// A card's cuBLASLt. Its methods are called with the card's context current.
pub(super) struct Products {
    blas: &'static Blas,
    handle: Shared<lt::cublasLtHandle_t>,
    /// Aligned to 256 bytes, as cuBLASLt needs. All products share it, as they run one after another.
    workspace: CUdeviceptr,
    bias_copy: CUdeviceptr,
    plans: HashMap<Problem, Plan>,
}

impl Products {
    pub(super) fn new(driver: &Driver, blas: Blas) -> Outcome<Self> {
        let blas = &*Box::leak(Box::new(blas));
        // SAFETY: these take only numbers, and places for their results.
        unsafe {
            Ok(Self {
                blas,
                handle: Shared(made(|handle| blas.cublasLtCreate(handle))?),
                workspace: made(|start| driver.cuMemAlloc_v2(start, WORKSPACE_BYTES))?,
                bias_copy: made(|start| driver.cuMemAlloc_v2(start, BIAS_BYTES))?,
                plans: HashMap::new(),
            })
        }
    }

    fn plan(&mut self, problem: Problem) -> Outcome<&mut Plan> {
        use std::collections::hash_map::Entry;
        if self.plans.len() >= MOST_PLANS {
            self.plans.clear();
        }
        Ok(match self.plans.entry(problem) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mut plan = Plan::describe(self.blas, &problem)?;
                if problem.bias {
                    // The choice depends on the pointer's alignment.
                    plan.set_bias(self.bias_copy + ALIGNED)?;
                }
                plan.choose(self.handle.0, problem.alignments)?;
                place.insert(plan)
            }
        })
    }

    /// Whether `product` can be computed wherever its slots will lie.
    pub(super) fn accepts(&mut self, product: &Product) -> Outcome<bool> {
        let Some((problem, _)) = Problem::of(product) else { return Ok(false) };
        Ok(self.plan(problem)?.algorithm.is_some())
    }

    /// Starts a product that was accepted, given the address of each slot.
    ///
    /// # Safety
    /// The arrays lie within the memory at those addresses, and `stream` is the card's or is being captured for it.
    pub(super) unsafe fn start(
        &mut self,
        driver: &Driver,
        stream: CUstream,
        product: &Product,
        addresses: &[CUdeviceptr],
    ) -> Outcome {
        let declined =
            || Failure { code: 0, message: "cuBLASLt has no algorithm for a product that it accepted".into() };
        let (problem, arrays) = Problem::of(product).ok_or_else(declined)?;
        let place = |array: &Array| addresses[array.slot] + (array.layout.offset() * array.dtype.size_of()) as u64;
        let places = arrays.map(place);
        let Self { blas, handle, workspace, bias_copy, .. } = *self;
        let plan = self.plan(problem)?;
        if let Some(bias) = &product.bias {
            let aligned = place(bias) % ALIGNED == 0;
            if !aligned {
                // SAFETY: no larger bias is accepted, and the product before has ended when the stream gets here.
                unsafe {
                    driver.cuMemcpyDtoDAsync_v2(bias_copy, place(bias), bias.numel() * bias.dtype.size_of(), stream)
                }?;
            }
            plan.set_bias(if aligned { place(bias) } else { bias_copy })?;
        }
        let algorithm = plan.algorithm.ok_or_else(declined)?;
        let (one, zero): (*const c_void, *const c_void) = match product.a.dtype {
            Dtype::F64 => (std::ptr::from_ref(&1f64).cast(), std::ptr::from_ref(&0f64).cast()),
            _ => (std::ptr::from_ref(&1f32).cast(), std::ptr::from_ref(&0f32).cast()),
        };
        let [a, b, d] = places.map(|place| place as *mut c_void);
        let workspace = workspace as *mut c_void;
        let (c, beta) = product.addend.map_or((d, zero), |addend| (place(&addend) as *mut c_void, one));
        let [a_layout, b_layout, d_layout] = plan.layouts.map(|layout| layout.0);
        let operation = plan.operation.0;
        let algorithm = &raw const algorithm;
        let stream = stream.cast();
        // SAFETY: the layouts describe the arrays, and the algorithm was chosen for their alignment and this workspace.
        // Without an addend, C is D and is not read.
        unsafe {
            blas.cublasLtMatmul(
                handle.0,
                operation,
                one,
                a,
                a_layout,
                b,
                b_layout,
                beta,
                c,
                d_layout,
                d,
                d_layout,
                algorithm,
                workspace,
                WORKSPACE_BYTES,
                stream,
            )
        }
    }
}
