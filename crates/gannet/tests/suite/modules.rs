//! Modules and layers. `tools/parity/training.py` compares their values with PyTorch's.

use std::collections::BTreeMap;

use gannet::nn::*;
use gannet::*;

pub fn values(x: &Tensor) -> Vec<f64> {
    x.cast(Dtype::F64).unwrap().to_vec().unwrap()
}

#[track_caller]
pub fn assert_close(a: &Tensor, b: &Tensor, tolerance: f64) {
    assert_eq!(a.shape(), b.shape());
    assert!(values(a).iter().zip(values(b)).all(|(a, b)| (a - b).abs() <= tolerance), "{a} is not {b}");
}

fn names(state: Vec<(String, Var)>) -> Vec<String> {
    state.into_iter().map(|(name, _)| name).collect()
}

#[test]
fn the_derive_names_nested_optional_and_tied_state() -> Result<()> {
    #[derive(Module)]
    struct Wrapper<M>(M);
    #[derive(Module)]
    enum Head {
        Tied { table: Embedding },
    }
    #[derive(Module)]
    struct Model {
        r#in: Embedding,
        blocks: Vec<Wrapper<Linear>>,
        absent: Option<Linear>,
        #[module(rename = "by")]
        map: BTreeMap<&'static str, Var>,
        #[module(buffer)]
        count: Var,
        #[module(skip)]
        _table: Tensor,
        _sizes: Vec<(usize, f64)>,
        head: Head,
    }
    let (g, zero) = (&Generator::new(0), Tensor::scalar(0f32)?);
    let table = Embedding::new(3, 2, g)?;
    let model = Model {
        r#in: table.clone(),
        blocks: vec![Wrapper(Linear::new(2, 2, g)?), Wrapper(Linear::new(2, 2, g)?.without_bias())],
        absent: None,
        map: [("key", Var::new(zero.clone()))].into(),
        count: Var::frozen(zero.clone()),
        _table: zero,
        _sizes: vec![],
        head: Head::Tied { table },
    };
    let parameters = ["in.weight", "blocks.0.weight", "blocks.0.bias", "blocks.1.weight", "by.key"];
    assert_eq!(names(model.named_parameters()), parameters);
    assert_eq!(names(model.named_state()), [&parameters[..], &["count"]].concat());

    model.freeze();
    model.blocks.unfreeze();
    let summary = model.summary();
    assert!(summary.contains("tied to in.weight") && summary.contains("17 parameters, 10 trainable"), "{summary}");
    model.unfreeze();
    assert!(model.r#in.weight.is_trainable() && !model.count.is_trainable());
    model.to_dtype(Dtype::BF16).and(model.to_device(Device::Cpu))?;
    assert!(model.named_state().iter().all(|(_, var)| var.get().dtype() == Dtype::BF16));
    Ok(())
}

#[test]
fn initialisers_have_their_variances() -> Result<()> {
    let cases = [
        (Init::Uniform(3.0), &[100, 300][..], 3.0),
        (Init::Normal(0.5), &[100, 300], 0.25),
        (Init::XavierUniform, &[100, 300], 2.0 / 400.0),
        (Init::XavierNormal, &[100, 30, 3, 3], 2.0 / 1170.0),
        (Init::KaimingUniform, &[100, 30, 3, 3], 2.0 / 270.0),
        (Init::KaimingNormal, &[100, 300], 2.0 / 100.0),
    ];
    for (init, shape, variance) in cases {
        // With this many draws the bound is about seven standard deviations.
        let draws =
            (0..4).map(|seed| init.var(shape, &Generator::new(seed))?.get().square()?.mean(None, false)?.item::<f64>());
        let found = draws.sum::<Result<f64>>()? / 4.0;
        assert!((found / variance - 1.0).abs() < 0.03, "{init:?}: {found}");
    }
    Ok(())
}

#[test]
fn a_compiled_model_follows_its_mode_and_keeps_running_statistics() -> Result<()> {
    let build =
        || -> Result<_> { Ok(Sequential::new().then(BatchNorm::new(3)?).then(Dropout::new(0.5, &Generator::new(1))?)) };
    let (eager, traced, x) = (build()?, build()?, randn_f32(&[8, 3], 0)?.add_scalar(5.0)?);
    let compiled = compile(|x| Ok(vec![traced.forward(x[0])?]));
    for training in [true, true, false, true, false] {
        if training {
            (&eager, &traced).train()
        } else {
            (&eager, &traced).eval()
        }
        let y = no_grad(|| compiled.call(&[&x]))?.remove(0);
        assert_close(&y, &eager.forward(&x)?, 1e-5);
        assert_eq!(values(&y).contains(&0.0), training);
    }
    let state = io::Archive::of(&traced)?.tensors;
    assert_close(&state["0.running_mean"], &x.mean(Some(&[0]), false)?.mul_scalar(1.0 - 0.9f64.powi(3))?, 1e-5);
    assert_eq!(state["0.num_batches_tracked"].item::<i64>()?, 3);
    Ok(())
}

#[test]
fn a_cache_gives_what_the_whole_sequence_does_in_place() -> Result<()> {
    let (g, x) = (&Generator::new(0), randn_f32(&[2, 9, 16], 1)?);
    let attention = MultiHeadAttention::grouped(16, 4, 2, g)?.causal(true).rotary(RopeOptions::default());
    let block = TransformerBlock::new(attention, g)?;
    let (whole, cache) = (block.forward(&x)?, block.attention.cache(2, 9)?);
    let eager = |x: &[&Tensor]| no_grad(|| Ok(vec![block.forward_cached(x[0], &cache)?]));
    let compiled = compile(eager);
    let address = || cache.named_state()[0].1.get().swap_axes(0, 1)?.as_slice::<f32>().map(<[f32]>::as_ptr);
    for use_compiled in [false, true] {
        let call = |x: Tensor| if use_compiled { compiled.call(&[&x]) } else { eager(&[&x]) };
        let before = address()?;
        for (start, len) in [(0, 4), (4, 1), (5, 1), (6, 0), (6, 3)] {
            assert_close(&call(x.narrow(1, start, len)?)?[0], &whole.narrow(1, start, len)?, 1e-5);
            assert_eq!(address()?, before);
        }
        assert!(call(x.narrow(1, 0, 1)?).unwrap_err().message().contains("full"));
        assert_eq!(cache.length().item::<i64>()?, 9);
        cache.clear()?;
    }
    let loss = block.forward_cached(&x, &cache)?.sum(None, false)?;
    assert_eq!(grad(&loss, &[&block.attention.qkv.weight.get()]).unwrap_err().kind(), ErrorKind::Gradient);
    assert_close(&block.attention.forward_cross(&x, &x, None)?, &block.attention.forward(&x)?, 1e-5);
    Ok(())
}

#[test]
fn recurrent_layers_go_on_from_their_state() -> Result<()> {
    let (g, x) = (&Generator::new(0), randn_f32(&[2, 7, 3], 1)?);
    let (lstm, gru, head, tail) = (Lstm::new(3, 5, g)?, Gru::new(3, 5, g)?, x.narrow(1, 0, 4)?, x.narrow(1, 4, 3)?);
    let rest = lstm.forward_from(&tail, Some(lstm.forward_from(&head, None)?.1))?.0;
    assert_close(&rest, &lstm.forward(&x)?.narrow(1, 4, 3)?, 1e-6);
    let rest = gru.forward_from(&tail, Some(gru.forward_from(&head, None)?.1))?.0;
    assert_close(&rest, &gru.forward(&x)?.narrow(1, 4, 3)?, 1e-6);
    assert_eq!(lstm.forward(&x.narrow(1, 0, 0)?)?.shape(), [2, 0, 5]);
    Ok(())
}

#[test]
fn mixed_precision_rounds_products_and_keeps_f32_gradients() -> Result<()> {
    let (layer, x) = (Linear::new(32, 4, &Generator::new(0))?, randn_f32(&[3, 32], 1)?);
    let (exact, rounded) = (layer.forward(&x)?, mixed_precision(Dtype::BF16, || layer.forward(&x))?);
    assert_close(&rounded, &exact, 0.02);
    assert_eq!(values(&rounded), values(&rounded.cast(Dtype::BF16)?));
    assert_eq!(grad(&rounded.sum(None, false)?, &[&layer.weight.get()])?[0].dtype(), Dtype::F32);
    let compiled = compile(|x| no_grad(|| Ok(vec![layer.forward(x[0])?])));
    assert_close(&compiled.call(&[&x])?[0], &exact, 1e-6);
    assert_close(&mixed_precision(Dtype::BF16, || compiled.call(&[&x]))?[0], &rounded, 0.0);
    Ok(())
}

#[test]
fn senseless_sizes_and_inputs_are_errors() -> Result<()> {
    let (g, huge) = (&Generator::new(0), usize::MAX);
    let failures = [
        Linear::new(huge, huge, g).err(),
        Lstm::new(1, huge, g).err(),
        MultiHeadAttention::new(8, 0, g).err(),
        MultiHeadAttention::new(0, 1, g).err(),
        MultiHeadAttention::grouped(8, 4, 3, g).err(),
        Conv2d::new(3, 4, [3, 3], ConvOptions::default().groups(2), g).err(),
        Conv1d::new(3, 4, [huge], ConvOptions::default(), g).err(),
        GroupNorm::new(0, 4).err(),
        Dropout::new(f64::NAN, g).err(),
        KvCache::new([huge; 4], Dtype::F32).err(),
        Init::KaimingNormal.var(&[3], g).err(),
        BatchNorm::new(3)?.forward(&randn_f32(&[1, 3], 0)?).err(),
    ];
    assert!(failures.iter().all(Option::is_some), "{failures:#?}");
    let layers: [&dyn Layer; 5] = [
        &BatchNorm::new(4)?,
        &Lstm::new(4, 2, g)?,
        &Gru::new(4, 2, g)?,
        &MultiHeadAttention::new(4, 2, g)?,
        &Linear::new(4, 2, g)?,
    ];
    for shape in [&[][..], &[3], &[2, 3], &[2, 3, 5], &[1, 2, 3, 5]] {
        assert!(layers.iter().all(|layer| layer.forward(&randn_f32(shape, 0).unwrap()).is_err()), "{shape:?}");
    }
    Ok(())
}

#[test]
fn layers_for_volumes_and_upsampling_train_in_any_dtype() -> Result<()> {
    let (generator, options) = (Generator::new(0), gannet::ConvOptions::default().stride([2; 3]));
    let down = Conv3d::new(1, 4, [2; 3], options, &generator)?.with_dtype(Dtype::F64)?;
    let up = ConvTranspose3d::new(4, 1, [2; 3], options, &generator)?.with_dtype(Dtype::F64)?;
    let x = generator.normal(&[1, 1, 2, 4, 2], 0.0, 1.0, Dtype::F64)?;
    let model = (down, up);
    let optimizer = gannet::AdamW::new(&model, 0.05)?;
    let loss = |x: &Tensor| model.1.forward(&model.0.forward(x)?)?.sub(x)?.square()?.mean(None, false);
    let step = gannet::func::compile(|x: Tensor| optimizer.step(loss(&x)?));
    (0..200).try_for_each(|_| step.call(&x).map(drop))?;
    assert!(loss(&x)?.item::<f64>()? < 1e-4);

    let pooled = Pool3d::Max(gannet::PoolOptions::new([2, 4, 2])).forward(&x)?;
    assert_eq!(pooled.to_vec_f64()?, x.max_all()?.to_vec_f64()?);
    let doubled = Upsample::new([1, 2], gannet::Interpolation::Nearest).forward(&x.select(0, 0)?)?;
    assert_eq!(doubled.to_vec_f64()?, x.repeat_interleave(-1, 2)?.to_vec_f64()?);
    Ok(())
}
