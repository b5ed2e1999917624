//! Complex tensors where they meet the rest: gradients, optimisers, files and printing. Their ops have records in
//! `conformance`.

use gannet::io::{Archive, Checkpoint, load, load_npy, save_npy, save_npz, save_safetensors};
use gannet::nn::{Linear, Module, mixed_precision};
use gannet::optim::Lbfgs;
use gannet::{AdamW, Complex, Dtype, ErrorKind, Generator, Result, Tensor, Var, checkpoint, func, gradcheck, linalg};

use crate::linear_algebra::{assert_near, normal};

fn numbers(parts: &[(f64, f64)]) -> Result<Tensor> {
    Tensor::from_vec([parts.len()], parts.iter().map(|&(re, im)| Complex::new(re, im)).collect())
}

#[test]
fn a_gradient_points_the_way_in_which_the_loss_rises() -> Result<()> {
    let (z, w) = (numbers(&[(3.0, 4.0)])?, numbers(&[(1.0, -2.0)])?);
    assert_near(&func::grad(|z| z.abs()?.square(), &z)?, &z.mul_scalar(2.0)?, 1e-14);
    assert_near(&func::grad(|z| z.mul(&w)?.real(), &z)?, &w.conj()?, 0.0);
    assert_near(&func::grad(|z| z.abs()? + z.angle()?, numbers(&[(0.0, 0.0)])?)?, &numbers(&[(0.0, 0.0)])?, 0.0);
    gradcheck(|z| Ok(vec![z[0].pow(z[1])?.conj()?.mul(z[0])?.sum(None, false)?]), &[&z, &w])?;
    assert_eq!(func::grad(|z| z.sum(None, false), &z).unwrap_err().kind(), ErrorKind::Dtype);
    Ok(())
}

#[test]
fn the_sign_of_zero_chooses_the_side_of_a_branch_cut() -> Result<()> {
    let (z, pi) = (numbers(&[(-4.0, 0.0), (-4.0, -0.0)])?, std::f64::consts::PI);
    assert_near(&z.sqrt()?, &numbers(&[(0.0, 2.0), (0.0, -2.0)])?, 0.0);
    assert_near(&z.log()?, &numbers(&[(4f64.ln(), pi), (4f64.ln(), -pi)])?, 1e-15);
    Ok(())
}

#[test]
fn sizes_and_quotients_do_not_overflow_on_the_way() -> Result<()> {
    let z = numbers(&[(3e300, 4e300), (3e-300, -4e-300)])?;
    assert_near(&z.div(&z)?, &numbers(&[(1.0, 0.0)])?, 1e-15);
    assert_near(&z.abs()?.div(&Tensor::from_vec([2], vec![5e300, 5e-300])?)?, &Tensor::scalar(1.0)?, 1e-15);
    assert_near(&numbers(&[(1e3, 1.0)])?.tanh()?, &numbers(&[(1.0, 0.0)])?, 0.0);
    Ok(())
}

#[test]
fn reductions_and_contractions_have_their_values() -> Result<()> {
    let z = numbers(&[(1.0, 1.0), (0.0, 2.0), (2.0, -3.0)])?;
    assert_near(&z.cumprod(0)?, &numbers(&[(1.0, 1.0), (-2.0, 2.0), (2.0, 10.0)])?, 1e-15);
    assert_near(&z.prod(None, true)?, &numbers(&[(2.0, 10.0)])?, 1e-15);
    assert_near(&z.norm(None, false, 2.0)?, &Tensor::scalar(19f64.sqrt())?, 1e-15);
    assert_near(&z.variance(None, false)?, &Tensor::scalar(16.0 / 3.0)?, 1e-14);
    assert_near(&Tensor::einsum("i,i->", &[&z, &z])?, &numbers(&[(-9.0, -10.0)])?, 1e-14);
    assert_near(&z.kron(&z)?.narrow(0, 1, 1)?, &numbers(&[(-2.0, 2.0)])?, 0.0);
    Ok(())
}

/// Every op either takes complex numbers or says that it does not.
#[test]
fn what_has_no_meaning_for_them_is_refused() -> Result<()> {
    let z = normal(&[2, 2], Dtype::C64, &Generator::new(0))?;
    let results = [
        z.relu(),
        z.floor(),
        z.erf(),
        z.lt(&z),
        z.maximum(&z),
        z.amax(0, false),
        z.argmax(0, false),
        z.sort(0, false).map(|sorted| sorted.0),
        z.softmax(0),
        z.cummax(0),
        z.median(0, false),
        z.cdist(&z),
        z.bit_not(),
        z.cast(Dtype::F32),
        z.mul(&z.real()?),
        z.to_vec_f32().map(|_| z.clone()),
    ];
    for (place, result) in results.into_iter().enumerate() {
        assert_eq!(result.map(drop).map_err(|error| error.kind()), Err(ErrorKind::Dtype), "number {place}");
    }
    let deep = z.reshape(&[1, 1, 1, 1, 1, 1, 2, 2])?.exp().unwrap_err();
    assert!(deep.message().contains("only 7 axes"), "{deep}");
    Ok(())
}

#[test]
fn they_print_as_in_numpy() -> Result<()> {
    assert_eq!(numbers(&[(1.5, -2.0), (-10.0, 0.25)])?.to_string(), "[  1.5-2.j   -10. +0.25j]");
    Ok(())
}

#[derive(Module)]
struct Run {
    model: Linear,
    optimizer: AdamW,
}

impl Run {
    fn new(dtype: Dtype) -> Result<Self> {
        let model = Linear::new(3, 2, &Generator::new(0))?.with_dtype(dtype)?;
        Ok(Self { optimizer: AdamW::new(&model, 0.05)?, model })
    }

    /// Steps towards multiplying the first two features by i.
    fn train(&self, x: &Tensor, steps: usize) -> Result<Tensor> {
        let target = x.narrow(1, 0, 2)?.mul(&numbers(&[(0.0, 1.0)])?.cast(x.dtype())?)?;
        let loss = |x: &Tensor| self.model.forward(x)?.sub(&target)?.abs()?.square()?.mean(None, false);
        let step = func::compile(|x: Tensor| self.optimizer.step(loss(&x)?));
        (1..steps).try_for_each(|_| step.call(x).map(drop))?;
        step.call(x)
    }
}

#[test]
fn complex_weights_train_and_resume_exactly() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    for dtype in [Dtype::C64, Dtype::C128] {
        let (x, path) = (normal(&[16, 3], dtype, &Generator::new(1))?, folder.path().join("run"));
        let (run, resumed) = (Run::new(dtype)?, Run::new(dtype)?);
        run.train(&x, 20)?;
        Checkpoint::save(&path, &run, &[])?;
        let saved = Checkpoint::open(&path)?;
        assert!(saved.archive().metadata.is_empty());
        saved.restore(&resumed)?;
        let loss = run.train(&x, 200)?;
        assert_near(&resumed.train(&x, 200)?, &loss, 0.0);
        assert_near(&loss, &loss.zeros_like()?, 1e-4);
    }
    Ok(())
}

#[test]
fn lbfgs_finds_a_complex_root() -> Result<()> {
    let z = Var::new(numbers(&[(0.3, 0.5)])?);
    Lbfgs::new(&z)?.step(|| z.get().square()?.add_scalar(1.0)?.abs()?.square()?.sum(None, false))?;
    assert_near(&z.get(), &numbers(&[(0.0, 1.0)])?, 1e-4);
    Ok(())
}

#[test]
fn mixed_precision_and_recomputing_change_no_complex_result() -> Result<()> {
    fn loss(a: &Tensor) -> Result<Tensor> {
        linalg::solve(a, &a.matmul(&a.exp()?)?)?.abs()?.sum(None, false)
    }
    let a = normal(&[40, 40], Dtype::C64, &Generator::new(2))?;
    let expected = func::grad(|a| loss(&a), &a)?;
    assert_near(&func::grad(|a| mixed_precision(Dtype::BF16, || loss(&a)), &a)?, &expected, 0.0);
    assert_near(&func::grad(|a| Ok(checkpoint(|x| Ok(vec![loss(x[0])?]), &[&a])?.remove(0)), &a)?, &expected, 0.0);
    Ok(())
}

#[test]
fn mixed_precision_leaves_real_linear_algebra_and_its_gradients_alone() -> Result<()> {
    let a = normal(&[40, 40], Dtype::F32, &Generator::new(3))?;
    let loss = |a: Tensor| linalg::matrix_exp(&linalg::svd(&linalg::pinv(&a, None)?)?.0)?.square()?.sum(None, false);
    assert_near(&mixed_precision(Dtype::BF16, || func::grad(loss, &a))?, &func::grad(loss, &a)?, 0.0);
    Ok(())
}

#[test]
fn files_keep_them() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    for dtype in [Dtype::C64, Dtype::C128] {
        let z = normal(&[3, 4], dtype, &Generator::new(4))?.t()?;
        let archive = Archive::from_iter([("z", z.clone())]);
        save_npy(&path, &z)?;
        assert_near(&load_npy(&path)?, &z, 0.0);
        save_npz(&path, &archive)?;
        assert_near(load(&path)?.tensor("z")?, &z, 0.0);
        match save_safetensors(&path, &archive) {
            Ok(()) => assert_near(load(&path)?.tensor("z")?, &z, 0.0),
            Err(error) => assert!(dtype == Dtype::C128 && error.message().contains("c128"), "{error}"),
        }
    }
    Ok(())
}
