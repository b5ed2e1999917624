//! Reductions, scans, indexing and einsum at zeros, infinities, ties, long axes and bad arguments.

use gannet::{Dtype, ErrorKind, PadMode, Result, Tensor, Var, grad, grad_tracked};
use gannet_core::{ir, ops::IndexCopy};

const INF: f64 = f64::INFINITY;

fn vector<E: gannet::Element>(values: &[E]) -> Tensor {
    Tensor::from_slice(&[values.len()], values).unwrap()
}

fn values(x: &Tensor) -> Vec<f64> {
    x.cast(Dtype::F64).unwrap().to_vec().unwrap()
}

/// The gradient of the sum of `f` at `x`.
fn slopes(x: &[f64], f: impl Fn(&Tensor) -> Result<Tensor>) -> Vec<f64> {
    let x = vector(x).with_requires_grad();
    values(&grad(&f(&x).unwrap().sum(None, false).unwrap(), &[&x]).unwrap()[0])
}

#[track_caller]
fn assert_close(got: &[f64], expected: &[f64], tolerance: f64) {
    let close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() <= tolerance * b.abs();
    assert!(got.len() == expected.len() && got.iter().zip(expected).all(close), "{got:?} is not {expected:?}");
}

#[test]
fn products_have_derivatives_at_zeros() {
    assert_eq!(slopes(&[2., 0., 3.], |x| x.prod(None, false)), [0., 6., 0.]);
    assert_eq!(slopes(&[2., 0., 0.], |x| x.prod(None, false)), [0., 0., 0.]);
    assert_eq!(slopes(&[2., 0., 3., 0., 5.], |x| x.cumprod(0)), [1., 8., 0., 0., 0.]);
    // The slope along the second zero is 2·x[1], whose own slope is not zero.
    let second = |x: &Tensor| grad_tracked(&x.prod(None, false)?, &[x])?[0].select(0, 2);
    assert_eq!(slopes(&[2., 0., 0.], second), [0., 2., 0.]);
}

#[test]
fn minus_infinity_adds_nothing_to_a_log_of_sums() -> Result<()> {
    assert_eq!(values(&vector(&[-INF, -INF]).logsumexp(0, false)?), [-INF]);
    assert_eq!(values(&vector(&[INF, 1.]).logsumexp(0, false)?), [INF]);
    assert_eq!(values(&vector::<f32>(&[]).logsumexp(0, false)?), [-INF]);
    assert_eq!(slopes(&[-INF, -INF], |x| x.logsumexp(0, false)), [0., 0.]);
    assert_eq!(slopes(&[1e300, -INF, 1e300], |x| x.logsumexp(0, false)), [0.5, 0., 0.5]);
    assert_eq!(values(&vector(&[-INF, -INF, 3., INF, INF]).logcumsumexp(0)?), [-INF, -INF, 3., INF, INF]);
    assert_close(&slopes(&[-INF, -INF, 800., -INF, 800.], |x| x.logcumsumexp(0)), &[0., 0., 2.5, 0., 0.5], 1e-12);
    Ok(())
}

#[test]
fn norms_and_deviations_have_no_slope_at_zero() -> Result<()> {
    for p in [0.5, 1., 2., 3., INF] {
        assert_eq!(slopes(&[0., 0.], |x| x.norm(None, false, p)), [0., 0.], "p = {p}");
        assert_close(&slopes(&[0., -2.], |x| x.norm(None, false, p)), &[0., -1.], 1e-12);
        assert_eq!(values(&vector::<f32>(&[]).norm(None, false, p)?), [0.]);
    }
    assert_eq!(slopes(&[3., 3.], |x| x.stddev(None, false)), [0., 0.]);
    assert_close(&values(&vector(&[1e30f32, 1e30]).norm(None, false, 4.)?), &[1e30 * 2f64.powf(0.25)], 1e-6);
    assert_eq!(values(&vector(&[0f32, 7., -1.]).norm(None, false, 0.)?), [2.]);
    Ok(())
}

#[test]
fn ties_and_duplicates_get_the_stated_gradients() {
    assert_eq!(slopes(&[1., 4., 4.], |x| x.amax(0, false)), [0., 1., 0.]);
    assert_eq!(slopes(&[1., 4., 1.], |x| x.amin(0, false)), [1., 0., 0.]);
    assert_eq!(slopes(&[1., -4., 4.], |x| x.norm(None, false, INF)), [0., -0.5, 0.5]);
    assert_eq!(slopes(&[4., 1., 4., 4.], |x| Ok(x.topk(0, 2)?.0)), [1., 0., 1., 0.]);
    let (target, index) = (vector(&[0f64; 3]), vector(&[2i64, 0, -1]));
    assert_eq!(slopes(&[5., 6., 7.], |x| target.scatter(0, &index, x)), [0., 1., 1.]);
    assert_eq!(slopes(&[5., 6., 7.], |x| target.index_copy(0, &index, x)), [0., 1., 1.]);
}

#[test]
fn long_sums_do_not_drift() -> Result<()> {
    let len = 3_000_000;
    let (tenths, total) = (Tensor::full(&[len], 0.1, Dtype::F32)?, [len as f64 * f64::from(0.1f32)]);
    let (zero, first) = (vector(&[0f32]), vector(&[0i64]).broadcast_to(&[len])?);
    assert_close(&values(&tenths.cumsum(0)?.select(0, -1)?), &total, 1e-7);
    assert_close(&values(&zero.scatter_add(0, &first, &tenths)?), &total, 1e-7);
    let rows = Tensor::zeros(&[1, 10], Dtype::F32)?.index_add(
        0,
        &first.narrow(0, 0, len / 10)?,
        &tenths.reshape(&[-1, 10])?,
    )?;
    assert_close(&values(&rows), &[total[0] / 10.; 10], 1e-7);

    let far = vector(&[1e6f32 - 1., 1e6 + 1.]).tile(&[len / 2])?;
    assert_close(&values(&far.variance(None, false)?), &[1.], 1e-6);
    for half in [Dtype::F16, Dtype::BF16] {
        let ones = Tensor::ones(&[4096, 8], half)?;
        assert_eq!(values(&ones.cumsum(0)?.select(0, -1)?), [4096.; 8]);
        assert_eq!(values(&Tensor::zeros(&[1, 8], half)?.index_add(0, &first.narrow(0, 0, 4096)?, &ones)?), [4096.; 8]);
    }
    Ok(())
}

#[test]
fn a_block_is_written_in_place_or_not_at_all() -> Result<()> {
    let cache = Var::frozen(Tensor::zeros(&[2, 3, 2], Dtype::F32)?);
    let (block, address) = (Tensor::ones(&[2, 2, 2], Dtype::F32)?, || Ok(cache.get().as_slice::<f32>()?.as_ptr()));
    let write = |at: [i64; 2]| ir::update_vars(IndexCopy { axis: 1 }, &[&cache], &[&vector(&at), &block]);
    let before: Result<_> = address();
    assert_eq!(write([0, 3]).unwrap_err().kind(), ErrorKind::Index);
    assert_eq!(values(&cache.get()), [0.; 12]);
    write([1, 2])?;
    assert_eq!((address(), values(&cache.get())), (before, [0., 0., 1., 1., 1., 1.].repeat(2)));
    let held = cache.get();
    write([0, 0])?;
    assert_eq!((values(&held)[0], values(&cache.get())), (0., vec![1.; 12]));
    Ok(())
}

#[test]
fn indices_that_fit_nowhere_are_errors() -> Result<()> {
    let (table, empty) = (Tensor::ones(&[3, 9], Dtype::F32)?, Tensor::ones(&[0, 9], Dtype::F32)?);
    let row = table.narrow(0, 0, 1)?;
    for (x, index) in [(&table, 3), (&table, -4), (&table, i64::MIN), (&table, i64::MAX), (&empty, 0)] {
        let (index, each) = (vector(&[index]), vector(&[index]).broadcast_to(&[1, 9])?);
        let results = [
            ("embedding", x.embedding(&index)),
            ("index_select", x.index_select(0, &index)),
            ("index_add", x.index_add(0, &index, &row)),
            ("index_copy", x.index_copy(0, &index, &row)),
            ("gather", x.gather(0, &each)),
            ("take", x.take(0, &each.squeeze(0)?)),
            ("scatter", x.scatter(0, &each, &row)),
            ("scatter_add", x.scatter_add(0, &each, &row)),
            ("one_hot", index.one_hot(x.shape()[0])),
        ];
        for (op, result) in results {
            let error = result.unwrap_err();
            assert_eq!((error.op(), error.kind()), (op, ErrorKind::Index));
        }
    }
    assert!(table.embedding(&vector(&[-1i64])).is_err() && vector(&[-1i64]).one_hot(3).is_err());
    assert!(table.pad(&[[3, 0], [0, 0]], PadMode::Reflect).is_err());
    Ok(())
}

#[test]
fn einsum_says_what_is_wrong() -> Result<()> {
    let x = Tensor::ones(&[2, 3], Dtype::F32)?;
    for (equation, cause) in [
        ("ij", "names 1 operands, but 2"),
        ("ij,jk", "'j' has length 3, but then 2 in operand 1"),
        ("ii,jk", "'i' has length 2, but then 3 in operand 0"),
        ("ijk,ij", "operand 0 is [2, 3], but has 3 letters"),
        ("ij,ij->k", "'k' of the output is in no operand"),
        ("ij,ij->ii", "'i' of the output is there twice"),
        ("i..,ij", "not part of '...'"),
        ("......,ij", "twice"),
        ("ié,ij", "'é' stands where"),
        ("ij,ij->i->j", "'-' stands where"),
    ] {
        let error = Tensor::einsum(equation, &[&x, &x]).unwrap_err();
        assert!(error.op() == "einsum" && error.message().contains(cause), "{error}");
    }
    assert!(Tensor::einsum("", &[]).is_err());
    // No string of these pieces may panic.
    let pieces = ["i", "j", "...", ",", "->", "."];
    for number in 0..6usize.pow(6) {
        let equation: String = (0..6).map(|place| pieces[number / 6usize.pow(place) % 6]).collect();
        _ = (Tensor::einsum(&equation, &[&x]), Tensor::einsum(&equation, &[&x, &x]));
    }
    Ok(())
}

#[test]
fn einsum_avoids_huge_intermediates() -> Result<()> {
    // From left to right, the first product would take four terabytes.
    let (column, row) = (Tensor::ones(&[1 << 20, 2], Dtype::F32)?, Tensor::ones(&[2, 1 << 20], Dtype::F32)?);
    let product = Tensor::einsum("ab,bc,cd->ad", &[&column, &row, &column])?;
    assert_eq!(values(&product.select(0, -1)?), [f64::from(1 << 21); 2]);

    // A long chain, in which each letter is used again and again.
    let (doubling, count) = (vector(&[1f64, 2.]), 1000);
    let product = Tensor::einsum(&format!("{}->", vec!["i"; count].join(",")), &vec![&doubling; count])?;
    assert_eq!(values(&product), [2f64.powi(count as i32)]);
    Ok(())
}

#[test]
fn a_zero_does_not_hide_what_is_not_finite_in_a_segment() -> Result<()> {
    let (infinity, nan) = (f64::INFINITY, f64::NAN);
    let pairs = [[infinity, 0.0], [0.0, -infinity], [nan, 0.0], [0.0, nan], [2.0, nan], [-infinity, 2.0], [0.0, 2.0]];
    let segments: Vec<i64> = (0..14).map(|place| place / 2).collect();
    let products = vector(pairs.as_flattened()).segment_reduce(&vector(&segments), 7, gannet::Aggregate::Prod)?;
    assert_eq!(format!("{:?}", values(&products)), "[NaN, NaN, NaN, NaN, NaN, -inf, 0.0]");
    Ok(())
}

#[test]
fn a_bound_that_no_integer_reaches_is_none() -> Result<()> {
    for huge in [1e30, f64::INFINITY] {
        assert_eq!(vector(&[i64::MAX, i64::MIN]).clamp(-huge, huge)?.to_vec::<i64>()?, [i64::MAX, i64::MIN]);
        assert_eq!(vector(&[i32::MAX, -1]).clamp(0.0, huge)?.to_vec::<i32>()?, [i32::MAX, 0]);
    }
    Ok(())
}

#[test]
fn a_scalar_that_no_integer_holds_is_refused() {
    let x = vector(&[i64::MAX, i64::MIN]);
    for result in [x.eq_scalar(1e30), x.gt_scalar(-1e30), x.add_scalar(1e30), x.mul_scalar(1e19)] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Dtype);
    }
}
