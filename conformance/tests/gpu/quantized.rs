//! Quantised matrices, which a GPU multiplies by the floats as they are.

use gannet::{BlockFormat, Dtype, QuantizedMatrix, Result, Tensor, compile, grad};

use crate::support::{assert_same, random};

#[test]
fn every_format_gives_its_weights_and_their_products() -> Result<()> {
    let device = device!(Ok(()));
    for (seed, &format) in (0..).zip(BlockFormat::ALL) {
        let (what, columns) = (format.name(), 256 + format.block_len());
        let matrix = QuantizedMatrix::new(&random(&[21, columns], Dtype::F32, seed), format)?;
        let (floats, moved) = (matrix.dequantize()?, matrix.to(device)?);
        assert_same(what, device, &moved.dequantize()?, &floats, true);
        let (x, bias) =
            (random(&[[1, 6, 40][seed as usize % 3], columns], Dtype::F32, 1), random(&[21], Dtype::F32, 2));
        let found = moved.t().linear(&x.to(device)?, Some(&bias.to(device)?))?;
        assert_same(what, device, &found, &x.linear(&floats.t()?, Some(&bias))?, false);
    }
    Ok(())
}

#[test]
fn a_plan_looks_up_multiplies_and_differentiates() -> Result<()> {
    let device = device!(Ok(()));
    let matrix = QuantizedMatrix::new(&random(&[21, 64], Dtype::F32, 0), BlockFormat::Q4_0)?;
    let (floats, moved, rows) = (matrix.dequantize()?, matrix.to(device)?, Tensor::from_vec([2], vec![20i64, 3])?);
    let step = compile(|rows| {
        let x = moved.embedding(rows[0])?.with_requires_grad();
        grad(&moved.t().linear(&x, None)?.square()?.sum(None, false)?, &[&x])
    });
    let expected = floats.embedding(&rows)?.matmul(&floats.t()?)?.mul_scalar(2.0)?.matmul(&floats)?;
    assert_same("the gradient", device, &step.call(&[&rows.to(device)?])?[0], &expected, false);
    assert!(moved.embedding(&rows.add_scalar(1.0)?.to(device)?).and_then(|x| x.to_vec::<f32>()).is_err());
    Ok(())
}
