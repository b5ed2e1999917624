//! Errors name the fix.

use gannet::io::Archive;
use gannet::nn::{KvCache, Linear};
use gannet::*;

use crate::tracking::assert_says;

#[test]
fn an_integer_mask_is_told_to_become_bool() -> Result<()> {
    let x = randn_f32(&[1, 1, 2, 4], 0)?;
    for dtype in [Dtype::I64, Dtype::I32, Dtype::U8] {
        assert_says(x.attention(&x, &x, Some(&ones(&[2, 2], dtype)?), AttentionOptions::default()), "Bool");
    }
    Ok(())
}

#[test]
fn a_label_of_minus_100_is_told_of_ignore_index() -> Result<()> {
    let (logits, labels) = (randn_f32(&[2, 3], 0)?, from_slice_i64(&[1, -100], &[2])?);
    let loss = |x: &[&Tensor]| Ok(vec![x[0].cross_entropy(x[1], Reduce::Mean)?]);
    assert_says(loss(&[&logits, &labels]), "ignore_index");
    assert_says(compile(loss).call(&[&logits, &labels]), "ignore_index");
    assert_says(logits.nll_loss(&labels, Reduce::Sum), "ignore_index");
    Ok(())
}

#[test]
fn transposed_shapes_are_told_of_transpose() -> Result<()> {
    let (wide, tall) = (randn_f32(&[2, 3], 0)?, randn_f32(&[3, 2], 0)?);
    assert_says(wide.add(&tall), "transpose");
    assert_says(wide.matmul(&wide), "transpose");
    assert_says(wide.matmul(&randn_f32(&[2, 5], 0)?), "a.t()");
    assert_says(wide.mse_loss(&tall, Reduce::Mean), "transpose");
    assert_says(Var::new(wide.clone()).set(&tall), "transpose");
    let layer = Linear::new(2, 3, &Generator::new(0))?.without_bias();
    assert_says(Archive::from_iter([("weight", tall)]).load_into(&layer), "Archive::transpose");
    assert!(!wide.add(&randn_f32(&[4, 2], 0)?).unwrap_err().message().contains("transpose"));
    Ok(())
}

#[test]
fn a_full_cache_names_its_capacity() -> Result<()> {
    let (cache, x) = (KvCache::new([1, 1, 37, 4], Dtype::F32)?, randn_f32(&[1, 1, 20, 4], 0)?);
    let attend = |x: &[&Tensor]| Ok(vec![cache.attend(x[0], x[0], x[0], AttentionOptions::default())?]);
    attend(&[&x])?;
    assert_says(attend(&[&x]), "capacity of 37");
    assert_says(compile(attend).call(&[&x]), "capacity of 37");
    Ok(())
}
