//! Attention layers, and their caches.

use gannet::io::{Archive, Checkpoint};
use gannet::nn::{Dropout, KvCache, Linear, Lora, Module, MultiHeadAttention, RmsNorm};
use gannet::*;

fn distance(a: &Tensor, b: &Tensor) -> f32 {
    assert_eq!(a.shape(), b.shape());
    a.sub(b).and_then(|difference| difference.abs()?.max_all()?.item_f32()).unwrap()
}

fn numbers(rows: &[i64]) -> Tensor {
    Tensor::from_slice(&[rows.len()], rows).unwrap()
}

fn layer() -> Result<MultiHeadAttention> {
    Ok(MultiHeadAttention::grouped(16, 4, 2, &Generator::new(0))?.causal(true).rotary(RopeOptions::default()))
}

#[test]
fn separate_projections_give_what_a_joined_one_does() -> Result<()> {
    let (mut joined, x, context) = (layer()?, randn_f32(&[2, 5, 16], 1)?, randn_f32(&[2, 7, 16], 2)?);
    let mut adapter = Lora::new(&joined.qkv, 2, 4.0, &Generator::new(1))?;
    adapter.up = Var::new(randn_f32(&[2, 32], 3)?);
    joined.qkv.adapter = Some(adapter);
    let merged = joined.qkv.merged()?;
    let part = |start, len| {
        let columns = |var: &Var| var.get().narrow(-1, start, len).map(Var::new);
        Result::<_>::Ok(Linear::from_parts(columns(&merged.weight)?, merged.bias.as_ref().map(columns).transpose()?))
    };
    let parts = [part(0, 16)?, part(16, 8)?, part(24, 8)?];
    let mut separate = MultiHeadAttention::from_parts(parts.clone(), joined.out.clone(), 4, 2)?
        .causal(true)
        .rotary(RopeOptions::default());
    for norms in [None, Some([RmsNorm::new(4)?, RmsNorm::new(4)?])] {
        (joined.norms, separate.norms) = (norms.clone(), norms);
        assert!(distance(&separate.forward(&x)?, &joined.forward(&x)?) < 1e-4);
        assert!(
            distance(&separate.forward_cross(&x, &context, None)?, &joined.forward_cross(&x, &context, None)?) < 1e-4
        );
    }
    assert!(MultiHeadAttention::from_parts(parts.clone(), merged.clone(), 2, 2).is_err());
    assert!(MultiHeadAttention::from_parts(&parts[..2], merged, 4, 2).is_err());
    Ok(())
}

#[test]
fn padding_and_a_cached_context_change_no_result() -> Result<()> {
    let layer = MultiHeadAttention::new(16, 2, &Generator::new(0))?;
    let (x, context) = (randn_f32(&[2, 5, 16], 1)?, randn_f32(&[2, 7, 16], 2)?);
    let second = |x: &Tensor, len| x.narrow(0, 1, 1)?.narrow(1, 0, len);
    let present = numbers(&[0, 1, 2, 3, 4]).lt(&numbers(&[5, 3]).unsqueeze(1)?)?;
    assert!(distance(&second(&layer.forward_padded(&x, &present)?, 3)?, &layer.forward(&second(&x, 3)?)?) < 1e-5);

    let cache = layer.cache(2, 7)?;
    (0..2).try_for_each(|_| layer.cache_context(&context, &cache))?;
    assert!(distance(&layer.forward_cross_cached(&x, &cache)?, &layer.forward_cross(&x, &context, None)?) < 1e-5);
    cache.truncate(&[7, 4])?;
    let alone = layer.forward_cross(&second(&x, 5)?, &second(&context, 4)?, None)?;
    assert!(distance(&second(&layer.forward_cross_cached(&x, &cache)?, 5)?, &alone) < 1e-5);
    Ok(())
}

#[test]
fn dropout_on_the_weights_keeps_the_mean_and_acts_only_in_training() -> Result<()> {
    let (mut layer, x) = (layer()?.window(3), randn_f32(&[1, 5, 16], 1)?);
    let plain = layer.forward(&x)?;
    layer.dropout = Some(Dropout::new(0.3, &Generator::new(1))?);
    let draws = layer.forward(&x.broadcast_to(&[2000, 5, 16])?)?;
    assert!(distance(&draws.narrow(0, 0, 1)?, &plain) > 0.1 && distance(&draws.mean(Some(&[0]), true)?, &plain) < 0.04);
    layer.eval();
    assert_eq!(distance(&layer.forward(&x)?, &plain), 0.0);
    Ok(())
}

#[test]
fn rows_of_a_cache_have_lengths_of_their_own() -> Result<()> {
    let x = randn_f32(&[3, 90, 16], 1)?;
    for (window, dtype, tolerance) in
        [(None, Dtype::F32, 1e-5), (Some(6), Dtype::F32, 1e-5), (Some(70), Dtype::F16, 3e-3)]
    {
        let layer = layer()?.window(window);
        let (whole, cache) = (layer.forward(&x)?, layer.cache_with_dtype(1, 8, dtype)?);
        let step = compile(|x| no_grad(|| Ok(vec![layer.forward_cached(x[0], &cache.select_rows(x[1])?)?])));
        for (rows, count) in [(&[0][..], 7), (&[2], 80), (&[2, 0], 1), (&[1, 0, 2], 3), (&[0, 1], 20)] {
            if rows == [2] {
                cache.grow(3, 90)?;
            }
            let starts = cache.select_rows(&numbers(rows))?.lengths()?.to_vec_i64()?;
            let next = |x: &Tensor| {
                let parts = rows
                    .iter()
                    .zip(&starts)
                    .map(|(&row, &start)| x.select(0, row as isize)?.narrow(0, start as usize, count));
                Tensor::stack(&parts.collect::<Result<Vec<_>>>()?.iter().collect::<Vec<_>>(), 0)
            };
            assert!(
                distance(&step.call(&[&next(&x)?, &numbers(rows)])?[0], &next(&whole)?) < tolerance,
                "{window:?}, {rows:?}"
            );
        }
        let before = Archive::of(&cache)?;
        assert_eq!(before.tensors["keys"].dtype(), dtype);
        // A row that is full, missing or named twice changes nothing.
        for rows in [[0, 2], [0, 3], [0, -1], [1, 1]] {
            assert!(step.call(&[&randn_f32(&[2, 7, 16], 2)?, &numbers(&rows)]).is_err(), "{rows:?}");
        }
        assert_eq!((cache.lengths()?.to_vec_i64()?, cache.length().item::<i64>()?), (vec![31, 23, 84], 84));
        assert_eq!(distance(&Archive::of(&cache)?.tensors["keys"], &before.tensors["keys"]), 0.0);
    }
    Ok(())
}

#[test]
fn a_window_on_both_sides_is_the_same_with_a_cache() -> Result<()> {
    let (x, options) = (randn_f32(&[1, 2, 9, 4], 0)?, AttentionOptions::default().window(3));
    let cached = KvCache::new([1, 2, 9, 4], Dtype::F32)?.attend(&x, &x, &x, options)?;
    assert!(distance(&cached, &x.attention(&x, &x, None, options)?) < 1e-5);
    Ok(())
}

#[test]
fn a_step_makes_no_copy_of_the_cache() -> Result<()> {
    for rows in [1, 3] {
        let (layer, x) = (layer()?, randn_f32(&[rows, 1, 16], 1)?);
        let cache = layer.cache(rows, 4096)?;
        let step = compile(|x| no_grad(|| Ok(vec![layer.forward_cached(x[0], &cache)?])));
        assert!(step.plan(&[&x])?.peak_memory() < 16 << 10, "{rows}");
    }
    Ok(())
}

#[test]
fn a_cache_is_truncated_reordered_forked_and_restored() -> Result<()> {
    let (layer, x, next) = (layer()?, randn_f32(&[2, 6, 16], 1)?, randn_f32(&[3, 1, 16], 2)?);
    let cache = layer.cache(2, 6)?;
    layer.forward_cached(&x, &cache)?;
    let fork = cache.fork();
    cache.reorder(&[1, 0, 1])?;
    cache.truncate(&[2, 5, 99])?;
    cache.grow(0, 7)?;
    let folder = tempfile::tempdir().unwrap();
    let restored = layer.cache(1, 1)?;
    Checkpoint::save(folder.path().join("cache"), &cache, &[])?;
    Checkpoint::open(folder.path().join("cache"))?.restore(&restored)?;
    for cache in [&cache, &restored] {
        let found = layer.forward_cached(&next, cache)?;
        for (beam, (row, len)) in [(1, 2), (0, 5), (1, 6)].into_iter().enumerate() {
            let text = Tensor::cat(&[&x.narrow(0, row, 1)?.narrow(1, 0, len)?, &next.narrow(0, beam, 1)?], 1)?;
            assert!(distance(&found.narrow(0, beam, 1)?, &layer.forward(&text)?.narrow(1, len, 1)?) < 1e-5);
        }
    }
    fork.select_rows(&numbers(&[1]))?.clear()?;
    assert_eq!([fork.lengths()?.to_vec_i64()?, cache.lengths()?.to_vec_i64()?], [vec![6, 0], vec![3, 6, 7]]);
    assert!(cache.reorder(&[3]).is_err() && cache.truncate(&[1]).is_err() && cache.grow(usize::MAX, 9).is_err());
    Ok(())
}

#[test]
fn a_cache_of_checkpoint_format_1_goes_on() -> Result<()> {
    // There it was row-major, in `f32` whatever its dtype, and had one length for all rows.
    let (x, options) = (randn_f32(&[2, 2, 4, 4], 0)?, AttentionOptions::default().causal(true));
    let mut old = Archive::from_iter([("keys", x.clone()), ("values", x.clone()), ("length", Tensor::scalar(3i64)?)]);
    old.metadata.insert("gannet_checkpoint".into(), "1".into());
    let (folder, cache) = (tempfile::tempdir().unwrap(), KvCache::new([2, 2, 4, 4], Dtype::BF16)?);
    io::save_safetensors(folder.path().join("old"), &old)?;
    Checkpoint::open(folder.path().join("old"))?.restore(&cache)?;
    let last = x.narrow(2, 3, 1)?;
    let found = compile(|x| Ok(vec![cache.attend(x[0], x[0], x[0], options)?])).call(&[&last])?.remove(0);
    assert!(distance(&found, &last.attention(&x, &x, None, options)?) < 1e-5);
    Ok(())
}

#[test]
fn scaled_rotations_have_their_papers_angles() -> Result<()> {
    // With a base of 100, the two pairs turn by 1 and by 0.1 radians for each position.
    let x = from_slice_f32(&[1.0, 1.0, 0.0, 0.0], &[1, 4])?.cast(Dtype::F64)?;
    let turns_of_first = 10.0 / std::f64::consts::TAU;
    for (scaling, rates, gain) in [
        (RopeScaling::Linear { factor: 4.0 }, [0.25, 0.025], 1.0),
        (RopeScaling::Dynamic { factor: 2.0, context: 10 }, [1.0, 0.1], 1.0),
        (RopeScaling::Dynamic { factor: 2.0, context: 2 }, [1.0, 0.1 / 3.0], 1.0),
        (RopeScaling::Llama3 { factor: 2.0, context: 10, turns: [1.0, 2.0] }, [turns_of_first / 2.0, 0.05], 1.0),
        (
            RopeScaling::Yarn { factor: 2.0, context: 100, turns: [1.0, 32.0], whole_pairs: true, gain: 1.5 },
            [1.0, 0.075],
            1.5,
        ),
    ] {
        let found = x.rope(RopeOptions::default().base(100.0).offset(3).scaling(scaling))?.to_vec_f64()?;
        let expected = [f64::cos, f64::sin].map(|part| rates.map(|rate| gain * part(3.0 * rate)));
        assert!(
            found.iter().zip(expected.as_flattened()).all(|(a, b)| (a - b).abs() < 1e-12),
            "{scaling:?}: {found:?}"
        );
    }
    assert!(x.rope(RopeOptions::default().scaling(RopeScaling::Linear { factor: 0.0 })).is_err());
    Ok(())
}
