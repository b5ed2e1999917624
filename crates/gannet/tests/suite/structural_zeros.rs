//! Zero times infinity in a gradient: harmless where the zero is structural, and NaN elsewhere.

use gannet::*;

use crate::modules::values;

type Function = fn(&Tensor) -> Result<Tensor>;

/// Every function here is taken at these points, where `sqrt` has the slopes ∞, 1/2, 1/4 and 1/8.
const POINTS: [f64; 4] = [0.0, 1.0, 4.0, 16.0];

fn points(dtype: Dtype) -> Result<Tensor> {
    Tensor::from_slice(&[4], &POINTS)?.cast(dtype)
}

fn indices(positions: &[i64]) -> Result<Tensor> {
    Tensor::from_slice(&[positions.len()], positions)
}

fn is_positive(x: &Tensor) -> Result<Tensor> {
    x.gt(&x.zeros_like()?)
}

/// The gradient of the sum of `outer(inner(x))`, found in every way there is.
fn gradients(inner: Function, outer: Function, dtype: Dtype) -> Result<Vec<(&'static str, Vec<f64>)>> {
    let x = points(dtype)?.with_requires_grad();
    let of = |y: Tensor, x: &Tensor| grad(&y.sum(None, false)?, &[x]);
    let whole = |x: &[&Tensor]| of(outer(&inner(x[0])?)?, x[0]);
    let as_list = |f: Function| move |x: &[&Tensor]| Ok(vec![f(x[0])?]);
    let batch = stack(&[&x, &x], 0)?;
    let mapped = vmap(|x| Ok(vec![outer(&inner(x[0])?)?]), &[&batch], &[Some(0)])?;
    let found = [
        ("eager", whole(&[&x])?),
        ("tracked", grad_tracked(&outer(&inner(&x)?)?.sum(None, false)?, &[&x])?),
        ("compiled", compile(whole).call(&[&x])?),
        ("inner compiled", of(outer(&compile(as_list(inner)).call(&[&x])?[0])?, &x)?),
        ("outer compiled", of(compile(as_list(outer)).call(&[&inner(&x)?])?.remove(0), &x)?),
        ("inner checkpointed", of(outer(&checkpoint(as_list(inner), &[&x])?[0])?, &x)?),
        ("outer checkpointed", of(checkpoint(as_list(outer), &[&inner(&x)?])?.remove(0), &x)?),
        ("inside vmap", vec![vmap(whole, &[&batch], &[Some(0)])?[0].select(0, 1)?]),
        ("outside vmap", of(mapped[0].select(0, 1)?, &x)?),
    ];
    Ok(found.into_iter().map(|(way, gradients)| (way, values(&gradients[0]))).collect())
}

#[test]
fn what_a_selection_leaves_out_gets_a_gradient_of_zero() -> Result<()> {
    let all_but_first = [0.0, 0.5, 0.25, 0.125];
    let selections: [(&str, Function, [f64; 4]); 20] = [
        ("where_cond", |y| is_positive(y)?.where_cond(y, &y.zeros_like()?), all_but_first),
        ("mask_fill", |y| y.mask_fill(&is_positive(y)?.not()?, 7.0), all_but_first),
        ("relu", Tensor::relu, all_but_first),
        ("abs", Tensor::abs, all_but_first),
        ("clamp", |y| y.clamp(0.5, 9.0), all_but_first),
        ("maximum", |y| y.maximum(&y.full_like(0.5)?), all_but_first),
        ("hypot", |y| y.hypot(&y.zeros_like()?), all_but_first),
        ("norm", |y| y.norm(None, false, 1.0), all_but_first),
        ("norms of rows", |y| y.unsqueeze(1)?.norm(Some(&[1]), false, 2.0), all_but_first),
        ("narrow", |y| y.narrow(0, 1, 3), all_but_first),
        ("two slices", |y| y.narrow(0, 1, 1)?.add(&y.narrow(0, 2, 1)?), [0.0, 0.5, 0.25, 0.0]),
        ("diagonal", |y| y.reshape(&[2, 2])?.flip(&[0])?.diagonal(0), [0.0, 0.5, 0.25, 0.0]),
        ("triu", |y| y.reshape(&[2, 2])?.triu(1), [0.0, 0.5, 0.0, 0.0]),
        ("index_select", |y| y.index_select(0, &indices(&[3, 1, 1])?), [0.0, 1.0, 0.0, 0.125]),
        ("gather", |y| y.gather(0, &indices(&[2])?), [0.0, 0.0, 0.25, 0.0]),
        ("scatter", |y| y.scatter(0, &indices(&[0])?, &Tensor::ones(&[1], y.dtype())?), all_but_first),
        ("amax", |y| y.amax(0, false), [0.0, 0.0, 0.0, 0.125]),
        ("topk", |y| Ok(y.topk(0, 3)?.0), all_but_first),
        ("max_pool2d", |y| y.reshape(&[1, 2, 2])?.max_pool2d(PoolOptions::new([1, 2])), [0.0, 0.5, 0.0, 0.125]),
        ("nll_loss", |y| y.neg()?.nll_loss(&Tensor::scalar(2i64)?, Reduce::Sum), [0.0, 0.0, 0.25, 0.0]),
    ];
    let roots: [Function; 3] = [
        Tensor::sqrt,
        |x| x.sqrt()?.mul(&x.ones_like()?)?.reshape(&[2, 2])?.t()?.copy()?.t()?.flatten(),
        |x| x.sqrt()?.broadcast_to(&[2, 4])?.mul_scalar(0.5)?.cast(Dtype::F64)?.sum(Some(&[0]), false)?.cast(x.dtype()),
    ];
    for (name, selection, wanted) in selections {
        for (root, dtype) in roots.into_iter().flat_map(|root| [(root, Dtype::F32), (root, Dtype::BF16)]) {
            for (way, found) in gradients(root, selection, dtype)? {
                assert_eq!(found, wanted, "{name} in {dtype}, {way}");
            }
        }
    }
    Ok(())
}

#[test]
fn a_selection_stops_an_infinite_gradient_too() -> Result<()> {
    let selections: [Function; 4] =
        [Tensor::relu, Tensor::abs, |x| x.clamp(0.0, 20.0), |x| x.unsqueeze(1)?.norm(Some(&[1]), false, 2.0)];
    for selection in selections {
        for (way, found) in gradients(selection, Tensor::sqrt, Dtype::F64)? {
            assert_eq!(found, [0.0, 0.5, 0.25, 0.125], "{way}");
        }
    }
    Ok(())
}

#[test]
fn a_zero_that_is_not_structural_never_hides_an_infinite_slope() -> Result<()> {
    let cases: [(&str, Function, Function); 12] = [
        ("square of a root", Tensor::sqrt, Tensor::square),
        ("root of a square", Tensor::square, Tensor::sqrt),
        ("cosine", Tensor::sqrt, Tensor::cos),
        ("product", Tensor::sqrt, |y| y.mul(y)),
        ("chosen branch", Tensor::sqrt, |y| y.ge(&y.zeros_like()?)?.where_cond(&y.square()?, y)),
        ("square of what was chosen", Tensor::sqrt, |y| y.narrow(0, 0, 2)?.square()),
        ("one reader of two", Tensor::sqrt, |y| y.relu()?.add(&y.square()?)),
        ("exp of log", Tensor::log, Tensor::exp),
        ("logsumexp of log", Tensor::log, |y| y.logsumexp(0, false)),
        ("softmax of log", Tensor::log, |y| y.softmax(0)?.select(0, 1)),
        ("log of a softmax that underflows", |x| x.mul_scalar(100.0)?.softmax(0), Tensor::log),
        ("root of a product", |x| stack(&[x, x], 0)?.prod(Some(&[0]), false), Tensor::sqrt),
    ];
    for (name, inner, outer) in cases {
        for (way, found) in gradients(inner, outer, Dtype::F32)? {
            assert!(found[0].is_nan(), "{name}, {way}: {found:?}");
        }
    }
    Ok(())
}

#[test]
fn dropped_ignored_and_masked_elements_are_harmless() -> Result<()> {
    let x = Tensor::zeros(&[200], Dtype::F32)?.with_requires_grad();
    let thinned = x.sqrt()?.add_scalar(1.0)?.dropout(0.5, &Generator::new(0))?;
    let slopes = values(&grad(&thinned.sum(None, false)?, &[&x])?[0]);
    assert_eq!(
        slopes,
        values(&thinned).iter().map(|&y| if y == 0.0 { 0.0 } else { f64::INFINITY }).collect::<Vec<_>>()
    );

    let x = points(Dtype::F32)?.with_requires_grad();
    let logits = x.log()?.reshape(&[2, 2])?;
    let ignoring = CrossEntropyOptions::default().ignore_index(-100);
    let losses = [
        logits.cross_entropy_with(&indices(&[-100, 0])?, Reduce::Mean, ignoring)?,
        logits.masked_ce(&indices(&[0, 0])?, &from_slice_f32(&[0.0, 1.0], &[2])?)?,
        logits.cross_entropy(&indices(&[0, 0])?, Reduce::None)?.select(0, 1)?,
    ];
    for loss in losses {
        let slopes = values(&grad(&loss, &[&x])?[0]);
        assert!(slopes[..2] == [0.0; 2] && (slopes[2] + 0.2).abs() < 1e-6, "{slopes:?}");
    }

    let masked = x.mask_fill(&is_positive(&x)?.not()?, f64::NEG_INFINITY)?.softmax(0)?;
    assert!(values(&grad(&masked.sqrt()?.sum(None, false)?, &[&x])?[0]).iter().all(|slope| slope.is_finite()));
    Ok(())
}

#[test]
fn higher_and_forward_derivatives_keep_the_masks() -> Result<()> {
    let x = points(Dtype::F64)?;
    let guarded = |x: &Tensor| is_positive(x)?.where_cond(&x.sqrt()?, &x.square()?);
    let curvatures = hessian(|x| guarded(x)?.sum(None, false), &x)?;
    let wanted = Tensor::from_slice(&[4], &[2.0, -0.25, -0.03125, -0.00390625])?.diag_embed()?;
    assert_eq!(values(&curvatures), values(&wanted));
    let (_, rates) = jvp(|x| Ok(vec![guarded(x[0])?]), &[&x], &[&x.ones_like()?])?;
    assert_eq!(values(&rates[0]), [0.0, 0.5, 0.25, 0.125]);
    assert_eq!(values(&jacobian(Tensor::sqrt, &x)?)[..8], [f64::INFINITY, 0.0, 0.0, 0.0, 0.0, 0.5, 0.0, 0.0]);
    Ok(())
}

#[test]
fn a_mask_is_made_only_where_a_slope_could_be_infinite() -> Result<()> {
    let steps = |f: Function| {
        let x = randn_f32(&[8, 8], 0)?.with_requires_grad();
        Ok::<_, Error>(compile(|x| grad(&f(x[0])?.sum(None, false)?, x)).plan(&[&x])?.graph().num_nodes())
    };
    let [plain, scaled, squared] = [
        |x: &Tensor| x.matmul(x)?.relu(),
        |x: &Tensor| x.matmul(x)?.mul_scalar(2.0)?.relu(),
        |x: &Tensor| x.matmul(x)?.square()?.relu(),
    ]
    .map(|f| steps(f).unwrap());
    assert!(scaled == plain + 2 && squared > scaled, "{plain}, {scaled}, {squared}");
    Ok(())
}
