//! Exports at values that the conformance records do not reach.

use gannet_core::{Dtype, Result, Tensor};
use gannet_nn::optim::global_norm;
use gannet_onnx::{Export, LoadOptions, Model};

#[test]
fn a_global_norm_holds_where_its_squares_overflow() -> Result<()> {
    for (dtype, large) in [(Dtype::F32, 1e30), (Dtype::F64, 1e200)] {
        let example = Tensor::ones(&[1], dtype)?;
        let export = Export::function(|x| Ok(vec![global_norm(x)?]), &[&example, &example]);
        let model = Model::from_bytes(&export.to_bytes()?, LoadOptions::default())?;
        for unit in [1.0, large] {
            let (a, b) = (example.mul_scalar(3.0 * unit)?, example.mul_scalar(4.0 * unit)?);
            let norm = model.call(&[&a, &b])?[0].cast(Dtype::F64)?.item::<f64>()?;
            assert!((norm / unit - 5.0).abs() < 1e-5, "{norm} in {dtype}");
        }
    }
    Ok(())
}
