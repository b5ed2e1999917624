//! What layers need to hold other people's weights and to learn on top of them.

use gannet::io::Archive;
use gannet::nn::{Embedding, LayerNorm, Linear, Lora, Lstm, Module, Sampler, without_memory};
use gannet::*;

fn distance(a: &Tensor, b: &Tensor) -> f32 {
    a.sub(b).and_then(|difference| difference.abs()?.max_all()?.item_f32()).unwrap()
}

#[derive(Module)]
struct Network {
    table: Embedding,
    square: Linear,
    oblong: Linear,
}

fn network() -> Result<Network> {
    let generator = &Generator::new(0);
    let linear = |outputs| Linear::new(3, outputs, generator).map(Linear::without_bias);
    Ok(Network { table: Embedding::new(3, 3, generator)?, square: linear(3)?, oblong: linear(2)? })
}

#[test]
fn a_module_knows_which_weights_pytorch_keeps_transposed() -> Result<()> {
    let (square, oblong) = (randn_f32(&[3, 3], 0)?, randn_f32(&[2, 3], 1)?);
    let file = Archive::from_iter(
        [("table.weight", &square), ("square.weight", &square), ("oblong.weight", &oblong)]
            .map(|(name, x)| (name, x.clone())),
    );
    let (loaded, made) = (network()?, file.clone().take_pytorch("", network)?);
    file.clone().transpose_for(&loaded)?.load_into(&loaded)?;
    for model in [&loaded, &made] {
        assert_eq!(
            [distance(&model.table.weight.get(), &square), distance(&model.square.weight.get(), &square.t()?)],
            [0.0; 2]
        );
    }
    assert_eq!(distance(&Archive::of(&made)?.transpose_for(&made)?.tensors["oblong.weight"], &oblong), 0.0);

    let forgetful = file.clone().transpose(|name| name.starts_with("oblong"))?.rename(|name| Some(name.into()))?;
    assert!(forgetful.load_into(&loaded).unwrap_err().message().contains("square.weight was not transposed"));

    let mut rest = file.clone();
    let layer = |outputs| move || Linear::new(3, outputs, &Generator::new(0)).map(Linear::without_bias);
    assert!(rest.take_pytorch("oblong", layer(4)).unwrap_err().message().contains("mis-shaped: oblong.weight"));
    rest.take_pytorch("oblong", layer(2))?;
    assert!(rest.tensors.keys().eq(["square.weight", "table.weight"]));
    Ok(())
}

#[test]
fn layers_without_memory_draw_nothing_and_give_no_number() -> Result<()> {
    let (generator, huge) = (Generator::new(0), 1 << 24);
    let (table, norm, small) = without_memory(|| {
        Result::<_>::Ok((
            Embedding::new(huge, huge, &generator)?.with_padding_idx(1)?,
            LayerNorm::new(huge)?,
            Linear::new(2, 2, &generator)?,
        ))
    })?;
    assert_eq!((&table, &norm).parameter_count(), huge * huge + 2 * huge);
    assert!(small.forward(&randn_f32(&[2], 0)?)?.is_nan()?.all(None, false)?.item::<bool>()?);
    assert_eq!(
        distance(&Linear::new(2, 2, &generator)?.weight.get(), &Linear::new(2, 2, &Generator::new(0))?.weight.get()),
        0.0
    );
    Ok(())
}

#[test]
fn an_adapter_learns_on_frozen_half_weights() -> Result<()> {
    let (generator, x) = (Generator::new(0), randn_f32(&[16, 8], 1)?);
    let mut layer = Linear::new(8, 4, &generator)?.with_dtype(Dtype::BF16)?;
    let (weight, before) = (layer.weight.get().detach(), layer.forward(&x)?.detach());
    layer.freeze();
    layer.adapter = Some(Lora::new(&layer, 2, 4.0, &generator)?);
    assert_eq!(distance(&layer.forward(&x)?, &before), 0.0);
    let (optimizer, target) = (AdamW::new(&layer, 0.02)?, before.add(&x.narrow(1, 0, 1)?)?);
    let step = compile(|x| Ok(vec![optimizer.step(layer.forward(x[0])?.mse_loss(x[1], Reduce::Mean)?)?]));
    (0..200).try_for_each(|_| step.call(&[&x, &target]).map(drop))?;
    assert!(distance(&layer.forward(&x)?, &target) < 0.05 && distance(&layer.weight.get(), &weight) == 0.0);
    assert!(distance(&layer.merged()?.forward(&x)?, &layer.forward(&x)?) < 1e-5);

    // A layer that reads a weight by itself sees the adapter too.
    let mut lstm = Lstm::new(8, 2, &generator)?;
    let mut adapter = Lora::new(&lstm.hidden, 1, 1.0, &generator)?;
    adapter.up = Var::new(randn_f32(&[1, 8], 2)?);
    lstm.hidden.adapter = Some(adapter);
    let adapted = lstm.forward(&x.unsqueeze(0)?)?;
    lstm.hidden = lstm.hidden.merged()?;
    assert!(distance(&adapted, &lstm.forward(&x.unsqueeze(0)?)?) < 1e-6);
    Ok(())
}

#[test]
fn a_weight_that_was_loaded_transposed_is_turned_round_only_once() -> Result<()> {
    let layer = Linear::from_parts(Var::new(randn_f32(&[4, 3], 0)?.t()?), None);
    let optimizer = AdamW::new(&layer, 0.1)?;
    compile(|x| Ok(vec![optimizer.step(layer.forward(x[0])?.sum(None, false)?)?])).call(&[&randn_f32(&[2, 3], 1)?])?;
    assert!(layer.weight.get().is_contiguous());
    Ok(())
}

#[test]
fn the_padding_token_is_zero_and_learns_nothing() -> Result<()> {
    let table = Embedding::new(3, 2, &Generator::new(0))?.with_padding_idx(1)?;
    let tokens = from_slice_i64(&[1, 2, 1, 2], &[2, 2])?;
    let gradient = |x: &[&Tensor]| grad(&table.forward(x[0])?.sum(None, false)?, &[&table.weight.get()]);
    for found in [gradient(&[&tokens])?, compile(gradient).call(&[&tokens])?] {
        assert_eq!(found[0].to_vec_f32()?, [0.0, 0.0, 0.0, 0.0, 2.0, 2.0]);
    }
    assert_eq!(table.weight.get().select(0, 1)?.to_vec_f32()?, [0.0; 2]);
    assert!(table.with_padding_idx(3).is_err());
    Ok(())
}

#[test]
fn soft_labels_agree_with_hard_ones_and_ignore_classes_that_are_ruled_out() -> Result<()> {
    let (logits, classes) = (randn_f32(&[3, 4], 0)?, from_slice_i64(&[0, 3, 1], &[3])?);
    let options = CrossEntropyOptions::default().label_smoothing(0.2);
    for reduce in [Reduce::Mean, Reduce::Sum, Reduce::None] {
        let soft = logits.cross_entropy_with(&classes.one_hot(4)?, reduce, options)?;
        assert!(distance(&soft, &logits.cross_entropy_with(&classes, reduce, options)?) < 1e-5);
    }
    let ruled_out = from_slice_f32(&[0.0, f32::NEG_INFINITY, 0.0], &[3])?.with_requires_grad();
    let loss = ruled_out.cross_entropy(&from_slice_f32(&[0.75, 0.0, 0.25], &[3])?, Reduce::Mean)?;
    assert!((loss.item_f32()? - 2f32.ln()).abs() < 1e-6);
    assert!(distance(&grad(&loss, &[&ruled_out])?[0], &from_slice_f32(&[-0.25, 0.0, 0.25], &[3])?) < 1e-6);
    let wide = logits.cast(Dtype::F64)?;
    gradcheck(|x| Ok(vec![x[0].cross_entropy(x[1], Reduce::Mean)?]), &[&wide, &wide.softmax(0)?])?;
    assert!(logits.cross_entropy_with(&logits, Reduce::Mean, options.ignore_index(0)).is_err());
    Ok(())
}

#[test]
fn a_sampler_keeps_the_likeliest() -> Result<()> {
    let logits = Tensor::from_slice(&[4], &[0.1f32, 0.4, 0.2, 0.3])?.log()?;
    let cases: [(f64, Option<usize>, f64, &[usize]); 6] = [
        (1.0, None, 1.0, &[0, 1, 2, 3]),
        (1.0, Some(3), 1.0, &[1, 2, 3]),
        (1.0, Some(9), 0.6, &[1, 3]),
        (1.0, Some(2), 0.5, &[1]),
        (1.0, None, 0.0, &[1]),
        (1e-300, None, 1.0, &[1]),
    ];
    for (temperature, top_k, top_p, kept) in cases {
        let mut sampler = Sampler::new(temperature, 1);
        (sampler.top_k, sampler.top_p) = (top_k, top_p);
        let drawn = (0..200).map(|_| sampler.pick(&logits)).collect::<Result<std::collections::BTreeSet<_>>>()?;
        assert!(drawn.iter().eq(kept), "{sampler:?} drew {drawn:?}");
    }
    assert!(Sampler::new(0.0, 0).pick(&from_slice_f32(&[1.0, f32::NAN], &[2])?).is_err());
    let refusal = Sampler::new(1.0, 0).pick(&Tensor::from_vec([2], vec![1u8, 200])?).unwrap_err();
    assert_eq!(refusal.kind(), gannet::ErrorKind::Dtype);
    Ok(())
}
