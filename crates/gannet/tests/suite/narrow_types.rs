//! Reductions of bytes, booleans, 32-bit integers and half floats.

use gannet::*;
use gannet_kernels::buffer::usage;
use gannet_kernels::settings::with_threads;

use crate::modules::values;

type Function = fn(&Tensor, isize) -> Result<Tensor>;

#[test]
fn sums_and_products_of_bytes_and_booleans_do_not_wrap() -> Result<()> {
    let totals = |x: &[&Tensor]| {
        Ok(vec![
            x[0].sum(None, false)?,
            x[0].narrow(0, 0, 5)?.prod(None, false)?,
            x[0].cumsum(0)?,
            x[0].narrow(0, 0, 5)?.cumprod(0)?,
        ])
    };
    for (dtype, value) in [(Dtype::U8, 200i64), (Dtype::I8, -100), (Dtype::Bool, 1)] {
        let x = Tensor::full(&[300], value as f64, dtype)?;
        let mapped = vmap(totals, &[&x.unsqueeze(0)?], &[Some(0)])?;
        for found in [totals(&[&x])?, compile(totals).call(&[&x])?, mapped] {
            let last = found.iter().map(|total| total.flatten()?.get::<i64>(&[-1])).collect::<Result<Vec<_>>>()?;
            assert_eq!(last, [300 * value, value.pow(5), 300 * value, value.pow(5)]);
        }
        let none = x.narrow(0, 0, 0)?;
        assert_eq!([none.sum(None, false)?.to_vec::<i64>()?, none.prod(None, false)?.to_vec()?], [[0], [1]]);
    }
    Ok(())
}

#[test]
fn a_reduction_gives_what_it_would_on_a_wider_copy_but_makes_none() -> Result<()> {
    let of_any: [(&str, Function); 6] = [
        ("argmax", |x, axis| x.argmax(axis, false)),
        ("argmin", |x, axis| x.argmin(axis, false)),
        ("amax", |x, axis| x.amax(axis, false)),
        ("sum", |x, axis| x.sum(Some(&[axis]), false)),
        ("prod", |x, axis| x.prod(Some(&[axis]), false)),
        ("cumsum", |x, axis| x.cumsum(axis)),
    ];
    let of_floats: [(&str, Function); 5] = [
        ("variance", |x, axis| x.variance(Some(&[axis]), false)),
        ("norm", |x, axis| x.norm(Some(&[axis]), false, 2.0)),
        ("logsumexp", |x, axis| x.logsumexp(axis, false)),
        ("cumprod", |x, axis| x.cumprod(axis)),
        ("logcumsumexp", |x, axis| x.logcumsumexp(axis)),
    ];
    let narrow = [Dtype::I8, Dtype::U8, Dtype::Bool, Dtype::I32, Dtype::F16, Dtype::BF16];
    for (shape, axis) in [([1, 1 << 22], 1), ([1 << 13, 512], 1), ([1025, 4097], 0), ([1 << 20, 3], 0)] {
        let whole_numbers = Generator::new(0).integers(&shape, 0, 4)?;
        for dtype in narrow {
            let x = whole_numbers.cast(dtype)?;
            let wide = x.cast(if dtype.is_float() { Dtype::F32 } else { Dtype::I64 })?;
            for (name, reduce) in of_any.iter().chain(of_floats.iter().filter(|_| dtype.is_float())) {
                let before = usage().taken;
                let found = with_threads(1, || reduce(&x, axis))?;
                let spare = (usage().taken - before) as usize - found.numel() * found.dtype().size_of();
                // Under a sanitizer no working space is reused, so each task's counts again.
                let is_small = cfg!(gannet_sanitize) || spare < x.numel() * dtype.size_of();
                assert!(is_small, "{name} of {shape:?} {dtype} took {spare} bytes");
                // A running total in `f32` is rounded twice.
                let wanted = reduce(&wide, axis)?.cast(found.dtype())?;
                let is_right = |(a, b): (&f64, f64)| {
                    a.total_cmp(&b).is_eq()
                        || a.is_nan() && b.is_nan()
                        || dtype.is_float() && (a - b).abs() <= b.abs() / 128.0
                };
                assert!(values(&found).iter().zip(values(&wanted)).all(is_right), "{name} of {shape:?} {dtype}");
            }
        }
    }
    Ok(())
}
