//! Factorisations at hard matrices, their errors, and where they meet other features. `tools/parity/linalg.py` compares
//! residuals with LAPACK's.

use gannet::linalg::{self, MatrixNorm, Triangle};
use gannet::{Dtype, ErrorKind, Generator, Result, Tensor, func, hessian};
use gannet_kernels::settings::{Isa, with_isa, with_threads};

const DTYPES: [Dtype; 4] = [Dtype::F32, Dtype::F64, Dtype::C64, Dtype::C128];

pub fn normal(shape: &[usize], dtype: Dtype, generator: &Generator) -> Result<Tensor> {
    if dtype.is_complex() {
        return generator.normal(&[shape, &[2]].concat(), 0.0, 1.0, Dtype::F64)?.view_as_complex()?.cast(dtype);
    }
    generator.normal(shape, 0.0, 1.0, dtype)
}

fn adjoint(a: &Tensor) -> Result<Tensor> {
    a.conj()?.t()
}

fn matrix(rows: usize, values: &[f64]) -> Result<Tensor> {
    Tensor::from_slice(&[rows, values.len() / rows], values)
}

#[track_caller]
pub fn assert_near(found: &Tensor, expected: &Tensor, most: f64) {
    let distance = || found.sub(expected)?.abs()?.max_all()?.cast(Dtype::F64)?.item::<f64>();
    let distance = distance().unwrap();
    assert!(distance <= most, "{:?} {} is off by {distance:e}, not at most {most:e}", found.shape(), found.dtype());
}

/// Singular values up to 1: graded over so many digits, repeated, and of half the rank.
fn spectra(n: usize) -> Vec<Vec<f64>> {
    let graded = |digits: f64| (0..n).map(|at| 10f64.powf(-digits * at as f64 / n as f64)).collect();
    let (repeated, deficient) = ((0..n).map(|at| 1.0 / (1 + at % 2) as f64), (0..n).map(|at| (at % 2) as f64));
    vec![graded(0.0), graded(3.0), graded(12.0), repeated.collect(), deficient.collect()]
}

#[test]
fn factors_multiply_back_at_any_condition_and_rank() -> Result<()> {
    let generator = Generator::new(0);
    for (dtype, n) in DTYPES.into_iter().flat_map(|dtype| [2, 8, 9, 50, 131].map(|n| (dtype, n))) {
        let epsilon = if matches!(dtype, Dtype::F32 | Dtype::C64) { f32::EPSILON.into() } else { f64::EPSILON };
        let (most, identity) = (epsilon * (8.0 + 3.0 * (n as f64).sqrt()), Tensor::eye(n, Dtype::F64)?.cast(dtype)?);
        let orthonormal = |rows| Ok(linalg::qr(&normal(&[rows, n], dtype, &generator)?)?.0);
        let assert_orthonormal = |q: &Tensor| adjoint(q)?.matmul(q).map(|gram| assert_near(&gram, &identity, most));
        for values in spectra(n) {
            let diagonal = Tensor::from_slice(&[n], &values)?.cast(dtype)?;
            let [right, square, tall]: [Result<Tensor>; 3] = [n, n, 2 * n + 1].map(orthonormal);
            let (right, square, tall) = (right?, square?, tall?);
            for a in [square.mul(&diagonal)?.matmul(&right)?, tall.mul(&diagonal)?.matmul(&right)?] {
                let (q, r) = linalg::qr(&a)?;
                assert_near(&q.matmul(&r)?, &a, most);
                assert_orthonormal(&q)?;
                let (u, found, vh) = linalg::svd(&a)?;
                assert_near(&u.mul(&found.cast(dtype)?)?.matmul(&vh)?, &a, most);
                assert_orthonormal(&u).and(assert_orthonormal(&vh))?;
                assert_near(&found, &diagonal.real()?.sort(0, true)?.0, 2.0 * most);
                assert_near(&linalg::svdvals(&a.t()?)?, &found, 2.0 * most);
            }
            let hermitian = square.mul(&diagonal)?.matmul(&adjoint(&square)?)?;
            let (found, vectors) = linalg::eigh(&hermitian)?;
            assert_near(&hermitian.matmul(&vectors)?, &vectors.mul(&found.cast(dtype)?)?, most);
            assert_orthonormal(&vectors)?;
            assert_near(&linalg::eigvalsh(&hermitian)?, &found, 2.0 * most);
            if values.iter().all(|&value| value > 1000.0 * epsilon) {
                let factor = linalg::cholesky(&hermitian)?;
                assert_near(&factor.matmul(&adjoint(&factor)?)?, &hermitian, most);
                let b = hermitian.matmul(&right)?;
                assert_near(&hermitian.matmul(&linalg::solve(&hermitian, &b)?)?, &b, most);
                assert_near(&hermitian.matmul(&linalg::cholesky_solve(&factor, &b)?)?, &b, most);
            }
        }
    }
    Ok(())
}

fn all_factors(a: &Tensor) -> Result<Vec<Tensor>> {
    let positive = a.matmul(&adjoint(a)?)?.add(&Tensor::eye(a.shape()[a.rank() - 1], Dtype::F32)?.cast(a.dtype())?)?;
    let ((q, r), (values, vectors), (u, singular, vh)) = (linalg::qr(a)?, linalg::eigh(&positive)?, linalg::svd(a)?);
    Ok(vec![linalg::cholesky(&positive)?, linalg::solve(a, &positive)?, q, r, values, vectors, u, singular, vh])
}

#[test]
fn any_thread_count_gives_the_same_bits() -> Result<()> {
    for (shape, dtype) in [(&[531, 531][..], Dtype::F64), (&[3, 150, 150], Dtype::C64), (&[2001, 5, 5], Dtype::F32)] {
        let a = normal(shape, dtype, &Generator::new(1))?;
        let alone = with_threads(1, || all_factors(&a))?;
        for threads in [2, 7] {
            let shared = with_threads(threads, || all_factors(&a))?;
            shared.iter().zip(&alone).for_each(|(shared, alone)| assert_near(shared, alone, 0.0));
        }
    }
    Ok(())
}

#[test]
fn a_matrix_has_the_same_factors_in_any_batch() -> Result<()> {
    for (n, isa) in [3, 8, 20].into_iter().flat_map(|n| Isa::available().into_iter().map(move |isa| (n, isa))) {
        let batch = normal(&[11, n, n], Dtype::F64, &Generator::new(2))?;
        let factorise = |a: &Tensor| with_isa(isa, || linalg::svd(a).map(|(u, _, _)| [u, linalg::inverse(a).unwrap()]));
        let (together, alone) = (factorise(&batch)?, factorise(&batch.select(0, 9)?)?);
        together.iter().zip(&alone).for_each(|(all, one)| assert_near(&all.select(0, 9).unwrap(), one, 0.0));
    }
    Ok(())
}

#[test]
fn huge_and_tiny_elements_neither_overflow_nor_vanish() -> Result<()> {
    for (n, scale) in [4, 30].into_iter().flat_map(|n| [2f64.powi(100), 2f64.powi(-100)].map(|scale| (n, scale))) {
        let a = normal(&[n, n], Dtype::F32, &Generator::new(3))?;
        let symmetric = a.add(&a.t()?)?;
        let methods: [fn(&Tensor) -> Result<Tensor>; 3] = [linalg::svdvals, linalg::eigvalsh, |a| Ok(linalg::qr(a)?.1)];
        for method in methods {
            assert_near(&method(&symmetric.mul_scalar(scale)?)?.div_scalar(scale)?, &method(&symmetric)?, 1e-5);
        }
    }
    Ok(())
}

/// Identities, of which the one at `[1, 2]` is all ones.
fn with_one_singular(n: usize) -> Result<Tensor> {
    let is_it = Tensor::arange(0.0, 12.0, 1.0, Dtype::I64)?.eq_scalar(6.0)?.reshape(&[3, 4, 1, 1])?;
    Tensor::eye(n, Dtype::F64)?.mask_fill(&is_it, 1.0)
}

#[test]
fn an_error_says_which_matrix_of_the_batch() -> Result<()> {
    for n in [3, 40] {
        let (a, b) = (with_one_singular(n)?, Tensor::ones(&[n], Dtype::F64)?);
        let lacking = a.mul(&a.sum(Some(&[-1]), true)?.lt_scalar(2.0)?.cast(Dtype::F64)?)?;
        let compiled = func::compile(|a: Tensor| linalg::inverse(&a));
        let errors = [
            linalg::solve(&a, &b),
            linalg::cholesky(&a),
            linalg::solve_triangular(&lacking, &b, Triangle::Upper),
            linalg::cholesky_solve(&lacking, &b),
            compiled.call(&a),
        ];
        for error in errors.map(Result::unwrap_err) {
            assert!(error.kind() == ErrorKind::Domain && error.message().contains("[1, 2]"), "{error}");
        }
    }
    Ok(())
}

#[test]
fn a_status_marks_the_failures_and_spares_the_other_gradients() -> Result<()> {
    type WithStatus = fn(&Tensor) -> Result<(Tensor, Tensor)>;
    let methods: [WithStatus; 3] =
        [linalg::cholesky_with_status, linalg::inverse_with_status, |a| linalg::solve_with_status(a, &a.detach())];
    for (method, n) in methods.into_iter().flat_map(|method| [(method, 3), (method, 20)]) {
        let a = with_one_singular(n)?;
        let (result, ok) = method(&a)?;
        assert_eq!(ok.not()?.nonzero()?.to_vec::<i64>()?, [1, 2]);
        assert_eq!(result.is_nan()?.all(Some(&[-2, -1]), false)?.to_vec::<bool>()?, ok.not()?.to_vec::<bool>()?);
        let loss = |scale: Tensor| {
            let (result, ok) = method(&a.mul(&scale)?)?;
            result.square()?.sum(Some(&[-2, -1]), false)?.mask_fill(&ok.not()?, 0.0)?.sum(None, false)
        };
        let slope = func::compile(|scale: Tensor| func::grad(loss, scale)).call(Tensor::scalar(1.0)?)?.item::<f64>()?;
        assert!([11.0, -22.0].contains(&(slope / n as f64).round()), "{slope}");
    }
    Ok(())
}

#[test]
fn the_determinant_has_derivatives_at_singular_matrices() -> Result<()> {
    let a = matrix(3, &[1., 2., 3., 4., 5., 6., 7., 8., 9.])?;
    let (value, slopes) = gannet::value_and_grad(|a| linalg::det(&a), &a)?;
    assert_near(&value, &Tensor::scalar(0.0)?, 1e-14);
    assert_near(&slopes, &matrix(3, &[-3., 6., -3., 6., -12., 6., -3., 6., -3.])?, 1e-13);
    let curvature = hessian(|a: &Tensor| linalg::det(a), &Tensor::zeros(&[2, 2], Dtype::F64)?)?;
    assert_near(
        &curvature.reshape(&[4, 4])?,
        &Tensor::from_vec([4], vec![1., -1., -1., 1.])?.diag_embed()?.flip(&[0])?,
        1e-15,
    );
    let (sign, logarithm) = linalg::slogdet(&matrix(2, &[1., 2., 2., 4.])?)?;
    assert_eq!((sign.item::<f64>()?, logarithm.item::<f64>()?), (0.0, f64::NEG_INFINITY));
    Ok(())
}

#[test]
fn a_repeated_value_spoils_only_the_gradients_through_its_vectors() -> Result<()> {
    let a = Tensor::from_vec([3], vec![1.0, 1.0, 3.0])?.diag_embed()?;
    let through = |column| func::grad(|a| linalg::eigh(&a)?.1.select(1, column)?.sum(None, false), &a);
    assert_near(&through(2)?, &matrix(3, &[0., 0., 0.25, 0., 0., 0.25, 0.25, 0.25, 0.])?, 1e-15);
    assert!(through(0)?.is_nan()?.any(None, false)?.item::<bool>()?);
    let of_values = func::grad(|a| linalg::eigh(&a)?.0.square()?.sum(None, false), &a)?;
    assert_near(&of_values, &a.mul_scalar(2.0)?, 1e-15);
    Ok(())
}

#[test]
fn ranks_norms_and_exponentials_have_their_known_values() -> Result<()> {
    let a = matrix(2, &[3., 0., 0., 4., 0., 0.])?;
    assert_eq!(linalg::matrix_rank(&a, None)?.item::<i64>()?, 1);
    assert_near(&linalg::pinv(&a, None)?, &a.t()?.div_scalar(25.0)?, 1e-16);
    let (b, norms) =
        (matrix(2, &[0., -2., 1., 0.])?, [MatrixNorm::Frobenius, MatrixNorm::Nuclear, MatrixNorm::Spectral]);
    for (norm, expected) in norms.into_iter().zip([5f64.sqrt(), 3.0, 2.0]) {
        assert_near(&linalg::matrix_norm(&b, norm)?, &Tensor::scalar(expected)?, 1e-15);
    }
    for (norm, expected) in [(MatrixNorm::One, 7.0), (MatrixNorm::Infinity, 4.0)] {
        assert_eq!(linalg::matrix_norm(&a, norm)?.item::<f64>()?, expected);
    }
    let (sin, cos) = 100f64.sin_cos();
    assert_near(&linalg::matrix_exp(&matrix(2, &[0., -100., 100., 0.])?)?, &matrix(2, &[cos, -sin, sin, cos])?, 1e-13);
    assert_near(&linalg::matrix_exp(&matrix(2, &[0., 1e9, 0., 0.])?)?, &matrix(2, &[1., 1e9, 0., 1.])?, 0.0);
    Ok(())
}
