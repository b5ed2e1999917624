//! Each family gives transformers' outputs, and is an ordinary module.

use gannet::io::{Archive, Checkpoint, load};
use gannet::models::{Decoder, Encoder, Head, ImageModel, Whisper};
use gannet::nn::{Module, mixed_precision};
use gannet::{AdamW, Dtype, Reduce, Result, Tensor, compile, grad, no_grad, vmap};

use super::{distance, tiny};
use crate::Folder;

const DECODERS: [&str; 6] = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "gemma3_text"];
const OTHERS: [&str; 6] = ["bert", "roberta", "distilbert", "whisper", "resnet", "vit"];

#[derive(Module)]
enum Network {
    Decoder(Decoder),
    Encoder(Encoder),
    Whisper(Whisper),
    Image(ImageModel),
}

/// A tiny model, its inputs, and the first logits that transformers gives for them.
struct Case {
    network: Network,
    inputs: Vec<Tensor>,
    expected: Tensor,
}

impl Case {
    fn load(family: &str) -> Result<Self> {
        let (folder, saved) = (tiny(family), load(tiny(family).join("expected.safetensors"))?);
        let (network, names): (_, &[&str]) = match family {
            "bert" | "roberta" | "distilbert" => {
                (Network::Encoder(Encoder::load(folder)?), &["input_ids", "attention_mask"])
            }
            "whisper" => (Network::Whisper(Whisper::load(folder)?), &["input_features", "decoder_input_ids"]),
            "resnet" | "vit" => (Network::Image(ImageModel::load(folder)?), &["pixel_values"]),
            _ => (Network::Decoder(Decoder::load(folder)?), &["input_ids"]),
        };
        let inputs = names.iter().map(|name| saved.tensors[*name].clone()).collect();
        Ok(Self { network, inputs, expected: saved.tensors["logits"].clone() })
    }

    fn inputs(&self) -> Vec<&Tensor> {
        self.inputs.iter().collect()
    }

    fn forward(&self, x: &[&Tensor]) -> Result<Vec<Tensor>> {
        let logits = match &self.network {
            Network::Decoder(model) => model.forward(x[0]),
            Network::Encoder(model) => model.forward(x[0], x[1], None),
            Network::Whisper(model) => model.forward(x[0], x[1]),
            Network::Image(model) => model.forward(x[0]),
        };
        Ok(vec![logits?.narrow(-1, 0, self.expected.shape()[self.expected.rank() - 1])?])
    }

    #[track_caller]
    fn check(&self, how: &str, tolerance: f32, found: Result<Vec<Tensor>>) {
        let error = distance(&found.unwrap()[0], &self.expected);
        assert!(error < tolerance, "{how}: {error}");
    }
}

fn families() -> impl Iterator<Item = (&'static str, Case)> {
    DECODERS.into_iter().chain(OTHERS).map(|family| (family, Case::load(family).unwrap()))
}

#[test]
fn every_family_gives_transformers_outputs_in_every_mode() {
    for (family, case) in families() {
        let inputs = case.inputs();
        case.check(family, 1e-4, case.forward(&inputs));
        case.check(&format!("{family}, compiled"), 1e-4, compile(|x| case.forward(x)).call(&inputs));
        let one_by_one = |x: &[&Tensor]| {
            let batches = x.iter().map(|x| x.unsqueeze(0)).collect::<Result<Vec<_>>>()?;
            Ok(vec![case.forward(&batches.iter().collect::<Vec<_>>())?[0].squeeze(0)?])
        };
        case.check(&format!("{family}, mapped"), 1e-4, vmap(one_by_one, &inputs, &vec![Some(0); inputs.len()]));
        case.check(&format!("{family}, in f16"), 0.2, mixed_precision(Dtype::F16, || case.forward(&inputs)));
    }
}

#[test]
fn every_family_trains_and_resumes() -> Result<()> {
    for (family, case) in families() {
        case.network.to_dtype(Dtype::F32)?;
        case.network.train();
        // It is an error if a parameter gets no gradient.
        let optimizer = AdamW::new(&case.network, 0.002)?;
        let step = compile(|x| Ok(vec![optimizer.step(case.forward(x)?[0].square()?.mean(None, false)?)?]));
        let losses = |count| (0..count).map(|_| step.call(&case.inputs())?[0].item_f32()).collect::<Result<Vec<_>>>();
        let first = losses(8)?;
        assert!(first[7] < first[0], "{family}: {first:?}");
        let (folder, run) = (Folder::new(), (&case.network, &optimizer));
        Checkpoint::save(folder.at("run"), &run, &[])?;
        let later = losses(2)?;
        Checkpoint::open(folder.at("run"))?.restore(&run)?;
        assert_eq!(losses(2)?, later, "{family}");
    }
    Ok(())
}

#[cfg(feature = "onnx")]
#[test]
fn every_family_exports_for_any_batch_and_length() -> Result<()> {
    for (family, case) in families() {
        // The example is smaller than what the export then gets.
        let smaller =
            |x: &Tensor| if x.rank() == 2 { x.narrow(1, 0, 7)?.tile(&[2, 1]) } else { Tensor::cat(&[x, x], 0) };
        let examples = case.inputs.iter().map(smaller).collect::<Result<Vec<_>>>()?;
        let mut export = gannet::onnx::Export::function(|x| case.forward(x), &examples.iter().collect::<Vec<_>>());
        for (input, example) in examples.iter().enumerate() {
            export = export.name_dimension(input, 0, "batch");
            if example.rank() == 2 {
                export = export.name_dimension(input, 1, "length");
            }
        }
        let folder = Folder::new();
        export.weight_names(&case.network).save(folder.at("model.onnx"))?;
        case.check(family, 1e-4, gannet::onnx::Model::load(folder.at("model.onnx"))?.call(&case.inputs()));
    }
    Ok(())
}

#[test]
fn cached_steps_give_the_logits_of_a_whole_pass() -> Result<()> {
    // Dynamic scaling gives a token other angles in a longer call, so that model is left out.
    for (family, case) in families().filter(|(family, _)| *family != "mistral") {
        let (whisper_cache, decoder_caches);
        let step: &dyn Fn(&Tensor) -> Result<Tensor> = match &case.network {
            Network::Decoder(model) => {
                decoder_caches = model.caches(2, 10, Dtype::F32)?;
                &|tokens| model.forward_cached(tokens, &decoder_caches)
            }
            Network::Whisper(model) => {
                whisper_cache = model.cache(2)?;
                model.encode_cached(&case.inputs[0], &whisper_cache)?;
                &|tokens| model.forward_cached(tokens, &whisper_cache)
            }
            _ => continue,
        };
        for (start, len) in [(0, 2), (2, 1), (3, 6), (9, 1)] {
            let logits =
                no_grad(|| step(&case.inputs[case.inputs.len() - 1].narrow(1, start, len)?))?.narrow(1, 0, 8)?;
            assert!(
                distance(&logits, &case.expected.select(1, (start + len - 1) as isize)?) < 1e-4,
                "{family} at {start}"
            );
        }
    }
    Ok(())
}

#[test]
fn recomputing_gives_the_same_gradients_even_with_dropout() -> Result<()> {
    let tokens = load(tiny("gpt2").join("expected.safetensors"))?.tensors["input_ids"].clone();
    let gradient = |gradient_checkpointing: bool| {
        let mut model = Decoder::load(tiny("gpt2"))?;
        model.gradient_checkpointing = gradient_checkpointing;
        model.train();
        let loss = model.loss(&model.hidden(&tokens)?, &tokens, Reduce::Mean)?;
        Result::<_>::Ok(grad(&loss, &[&model.parameters()[0].get()])?.remove(0))
    };
    assert_eq!(distance(&gradient(true)?, &gradient(false)?), 0.0);
    Ok(())
}

#[test]
fn a_saved_decoder_has_the_tensors_of_its_file() -> Result<()> {
    for family in DECODERS {
        let folder = Folder::new();
        Decoder::load(tiny(family))?.save(folder.model())?;
        let [Archive { tensors: saved, .. }, Archive { tensors: original, .. }] =
            [load(folder.model())?, load(tiny(family))?];
        assert!(saved.keys().eq(original.keys()), "{family}");
        assert!(saved.iter().all(|(name, x)| distance(x, &original[name]) == 0.0), "{family}");
    }
    Ok(())
}

#[test]
fn an_encoder_takes_a_new_head() -> Result<()> {
    let Case { inputs, .. } = Case::load("roberta")?;
    let shape = |family, head, labels: &[&str]| {
        let model = Encoder::load_with_head(tiny(family), head, labels)?;
        Result::<_>::Ok(model.forward(&inputs[0], &inputs[1], None)?.shape().to_vec())
    };
    for family in ["bert", "roberta", "distilbert"] {
        assert_eq!(shape(family, Head::Sequence, &["a", "b", "c", "d"])?, [2, 4]);
        assert_eq!(shape(family, Head::Answer, &["start", "end"])?, [2, 10, 2]);
        assert_eq!(shape(family, Head::None, &[])?, [2, 10, 8]);
    }
    // A head that the file lacks is never made up unasked.
    assert!(shape("roberta", Head::Sequence, &[]).unwrap_err().message().contains("missing: classifier.dense"));
    assert!(Decoder::load(tiny("bert")).unwrap_err().message().contains("model_type is \"bert\""));
    Ok(())
}

#[test]
fn a_picture_is_prepared_as_its_files_say() -> Result<()> {
    let folder = Folder::with_model("resnet");
    let prepared = |picture: &Tensor| ImageModel::load(folder.model())?.preprocess(picture);
    // Each column has its number, so a crop shows where it was taken.
    let columns = Tensor::arange(0.0, 12.0, 1.0, Dtype::U8)?.broadcast_to(&[4, 12])?;
    assert!(prepared(&columns).unwrap_err().message().contains("no preprocessor_config.json"));
    let settings =
        serde_json::json!({"size": 2, "crop_pct": 0.5, "rescale_factor": 1, "image_mean": [0, 1, 2], "image_std": 2});
    folder.write_json("model/preprocessor_config.json", settings);
    assert_eq!(prepared(&columns)?.select(1, 0)?.to_vec_f32()?, [2.5, 3.0, 2.0, 2.5, 1.5, 2.0]);
    assert!(prepared(&columns.cast(Dtype::F32)?).unwrap_err().message().contains("not [height, width, 3] u8"));
    assert!(prepared(&Tensor::zeros(&[1, 101], Dtype::U8)?).unwrap_err().message().contains("100 times as long"));
    Ok(())
}

#[cfg(feature = "gpu")]
#[test]
fn devices_give_what_the_cpu_does() -> Result<()> {
    use gannet::models::{GenerationOptions, LanguageModel};

    let Ok(device) = "gpu".parse() else {
        eprintln!("skipped: there is no GPU adapter");
        return Ok(());
    };
    for family in ["gemma3_text", "roberta", "whisper", "vit"] {
        let case = Case::load(family)?;
        case.network.to_device(device)?;
        let inputs = case.inputs.iter().map(|x| x.to(device)).collect::<Result<Vec<_>>>()?;
        case.check(family, 1e-3, case.forward(&inputs.iter().collect::<Vec<_>>()));
    }
    let model = LanguageModel::load(Folder::with_model("gemma3_text").model())?;
    let generate = || model.generate_all(["A gannet", "dives"], &GenerationOptions::greedy().max_tokens(4));
    let expected = generate()?;
    model.to_device(device)?;
    assert_eq!(generate()?, expected);
    Ok(())
}
