//! Sums neither stall nor drift, in any op that adds many terms.

use gannet::{AttentionOptions, Dtype, Reduce, Result, Tensor, grad};
use gannet_kernels::settings::{Isa, with_isa};

/// Checks that every element of `found` is within the share `tolerance` of `expected`.
#[track_caller]
fn assert_near(what: &str, found: &Tensor, expected: f64, tolerance: f64) {
    for value in found.cast(Dtype::F64).unwrap().to_vec::<f64>().unwrap() {
        let dtype = found.dtype();
        assert!((value - expected).abs() <= tolerance * expected.abs(), "{what} in {dtype}: {value}, not {expected}");
    }
}

#[test]
fn an_f32_mean_over_ten_million_rows_is_right_on_any_axis() -> Result<()> {
    Isa::available().into_iter().try_for_each(|isa| with_isa(isa, check_long_means))
}

fn check_long_means() -> Result<()> {
    const ROWS: usize = 10_000_000;
    let tenths = Tensor::full(&[2 * ROWS], 0.1, Dtype::F32)?;
    for (shape, axis) in [(&[-1, 2][..], 0), (&[2, -1], 1), (&[1, -1, 2], 1)] {
        let x = tenths.reshape(shape)?;
        assert_near("mean", &x.mean(Some(&[axis]), false)?, 0.1, 1e-6);
        assert_near(
            "mean of a view",
            &x.swap_axes(0, -1)?.mean(Some(&[x.rank() as isize - 1 - axis]), true)?,
            0.1,
            1e-6,
        );
    }
    assert_near("mean of a column", &tenths.reshape(&[-1, 2])?.select(1, 1)?.mean(None, false)?, 0.1, 1e-6);
    assert_near("mean of everything", &tenths.mean(None, false)?, 0.1, 1e-6);
    Ok(())
}

/// Checks each op that adds `len` equal terms along the first or the last axis.
fn check_sums(dtype: Dtype, len: usize, tolerance: f64) -> Result<()> {
    let near =
        |what: &str, found: Result<Tensor>, expected: f64| found.map(|x| assert_near(what, &x, expected, tolerance));
    let term = Tensor::full(&[], 0.1, dtype)?.item::<f64>()?;
    let (n, total) = (len as f64, len as f64 * term);
    for (shape, axis) in [([len, 3], 0), ([3, len], 1)] {
        let (x, axes) = (Tensor::full(&shape, term, dtype)?, Some(&[axis][..]));
        near("sum", x.sum(axes, false), total)?;
        near("mean", x.mean(axes, false), term)?;
        near("norm", x.norm(axes, false, 2.0), term * n.sqrt())?;
        near("cumsum", x.cumsum(axis)?.select(axis, -1), total)?;
        near("logsumexp", x.logsumexp(axis, false), term + n.ln())?;
        near("logcumsumexp", x.logcumsumexp(axis)?.select(axis, -1), term + n.ln())?;
        near("log_softmax", x.log_softmax(axis)?.select(axis, 0), -n.ln())?;
        near("softmax", x.softmax(axis)?.select(axis, 0), 1.0 / n)?;

        let (mut one, first) = (shape, Tensor::zeros(&shape, Dtype::I64)?);
        one[axis as usize] = 1;
        let (zeros, firsts) = (Tensor::zeros(&one, dtype)?, Tensor::zeros(&[len], Dtype::I64)?);
        near("scatter_add", zeros.scatter_add(axis, &first, &x), total)?;
        near("index_add", zeros.index_add(axis, &firsts, &x), total)?;
        let source = zeros.with_requires_grad();
        let slope = |repeated: Tensor| Ok(grad(&repeated.mul(&x)?.sum(None, false)?, &[&source])?.remove(0));
        near("the gradient of a broadcast operand", slope(source.clone()), total)?;
        near("the gradient of broadcast_to", slope(source.broadcast_to(&shape)?), total)?;
        near("the gradient of repeat_interleave", slope(source.repeat_interleave(axis, len)?), total)?;
        near("the gradient of gather", slope(source.gather(axis, &first)?), total)?;
        near("the gradient of index_select", slope(source.index_select(axis, &firsts)?), total)?;
    }

    let (rows, ones) = (Tensor::full(&[len, 3], term, dtype)?, Tensor::ones(&[len, 3], dtype)?);
    near("matmul", rows.t()?.matmul(&ones), total)?;
    near("a dot product", rows.select(1, 0)?.matmul(&ones.select(1, 0)?), total)?;
    near("rms_norm", rows.t()?.rms_norm(0.0)?.select(1, 0), 1.0)?;
    near("mse_loss", rows.mse_loss(&ones, Reduce::Mean), (1.0 - term).powi(2))?;
    near("cross_entropy", rows.cross_entropy(&Tensor::zeros(&[len], Dtype::I64)?, Reduce::Mean), 3f64.ln())?;
    let keys = rows.reshape(&[1, 1, -1, 3])?;
    near("attention", keys.narrow(2, 0, 1)?.attention(&keys, &keys, None, AttentionOptions::default()), term)?;
    let (weight, bias) = (Tensor::ones(&[3, 3], dtype)?, Tensor::ones(&[3], dtype)?.with_requires_grad());
    let slope = |y: Tensor| Ok(grad(&y.mul(&rows)?.sum(None, false)?, &[&bias])?.remove(0));
    near("the gradient of a bias", slope(rows.linear(&weight, Some(&bias))?), total)?;
    near("the gradient of a norm's bias", slope(rows.layer_norm_with(None, Some(&bias), 1e-5)?), total)
}

#[test]
fn half_precision_sums_do_not_stall() -> Result<()> {
    check_sums(Dtype::F16, 8192, 1e-3)?;
    check_sums(Dtype::BF16, 8192, 8e-3)
}

#[test]
fn f32_sums_do_not_drift() -> Result<()> {
    // Adding these terms one by one in f32 is off by 3e-3.
    Isa::available().into_iter().try_for_each(|isa| with_isa(isa, || check_sums(Dtype::F32, 400_000, 3e-5)))
}

#[test]
fn a_gradient_of_many_parts_does_not_stall() -> Result<()> {
    type Use = fn(&Tensor) -> Result<Tensor>;
    let uses: [(&str, Use); 3] = [
        ("uses", |x| Ok(x.clone())),
        ("slices", |x| x.select(0, 0)),
        ("lookups", |x| x.embedding(&Tensor::scalar(0i64)?)),
    ];
    for (name, part) in uses {
        let x = Tensor::ones(&[5000, 1], Dtype::BF16)?.with_requires_grad();
        let add = |total: Tensor, _| total.add(&part(&x)?.sum(None, false)?);
        let total = (0..1024).try_fold(Tensor::zeros(&[], Dtype::BF16)?, add)?;
        assert_near(name, &grad(&total, &[&x])?[0].select(0, 0)?, 1024.0, 0.0);
    }
    Ok(())
}

#[test]
fn a_large_mean_does_not_hide_the_variance() -> Result<()> {
    for (dtype, mean) in [(Dtype::F64, 1e12), (Dtype::F32, 1e5), (Dtype::F16, 1000.0), (Dtype::BF16, 200.0)] {
        let pair = Tensor::from_vec([2, 1], vec![mean - 2.0, mean + 2.0])?.cast(dtype)?;
        let columns = pair.broadcast_to(&[10_000, 2, 3])?.reshape(&[-1, 3])?;
        let rows = columns.t()?.copy()?;
        for (x, axis) in [(&columns, 0), (&rows, 1)] {
            assert_near("variance", &x.variance(Some(&[axis]), false)?, 4.0, 1e-4);
            assert_near("stddev", &x.stddev(Some(&[axis]), false)?, 2.0, 1e-4);
        }
        assert_near("layer_norm", &rows.layer_norm(0.0)?.abs()?, 1.0, 1e-2);
        assert_near("group_norm", &rows.unsqueeze(0)?.group_norm(3, 0.0)?.abs()?, 1.0, 1e-2);
        assert_near("whiten", &rows.whiten()?.abs()?, 1.0, 1e-2);
    }
    Ok(())
}
