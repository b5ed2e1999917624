//! Language models in GGUF files. `tools/parity/quantized.py` compares the same with llama.cpp.

use std::fs;

use gannet::io::{Archive, Gguf, GgufNote, load, save_safetensors};
use gannet::models::{Embedder, GenerationOptions, LanguageModel, Message, Quantization, Tokenizer};
use gannet::nn::Module;
use gannet::{BlockFormat, Reduce, Result, Tensor, randn_f32};
use serde_json::{Value, json};

use super::{distance, tiny};
use crate::Folder;

fn configure(folder: &Folder, changes: Value) {
    let mut config: Value = serde_json::from_slice(&folder.read("model/config.json")).unwrap();
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    folder.write_json("model/config.json", config);
}

/// One with a random Llama whose rows are whole blocks.
pub(super) fn with_wide_model() -> Folder {
    let folder = Folder::with_model("llama");
    configure(&folder, json!({"hidden_size": 32, "intermediate_size": 256, "head_dim": 16}));
    let widened = |(seed, (name, x)): (u64, (String, Tensor))| {
        let is_head =
            |axis: usize| name.contains("_proj") && name.contains("attn") && (axis == 1) == name.contains("o_proj");
        let len = |(axis, &len): (usize, &usize)| match len {
            12 => 256,
            8 | 16 if is_head(axis) => 2 * len,
            8 => 32,
            _ => len,
        };
        let shape: Vec<_> = x.shape().iter().enumerate().map(len).collect();
        let values = randn_f32(&shape, seed)?.mul_scalar(0.15)?.add_scalar(if x.rank() == 1 { 1.0 } else { 0.0 })?;
        Ok((name, values))
    };
    let weights = (0..).zip(load(folder.model()).unwrap().tensors).map(widened).collect::<Result<Archive>>().unwrap();
    save_safetensors(folder.at("model/model.safetensors"), &weights).unwrap();
    folder
}

fn tokens() -> Tensor {
    Tensor::from_vec([1, 9], (40..49i64).collect()).unwrap()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(cause), "{message:?} does not say {cause:?}");
}

#[test]
fn each_family_means_the_same_in_a_file() -> Result<()> {
    let ramp = |low: f64, high: f64| {
        let rope =
            json!({"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64, "rope_theta": 50});
        let mut config = json!({"rope_parameters": rope});
        (config["rope_parameters"]["low_freq_factor"], config["rope_parameters"]["high_freq_factor"]) =
            (low.into(), high.into());
        ("llama", config)
    };
    let plain = ["gpt2", "llama", "mistral", "qwen2", "qwen3"].map(|family| (family, json!({})));
    // Two pairs of a head, one, and none lie on the ramp.
    let others = [ramp(1.0, 5.0), ramp(1.0, 2.0), ramp(2.0, 3.0), ("gemma3_text", json!({"query_pre_attn_scalar": 8}))];
    for (family, changes) in plain.into_iter().chain(others) {
        let folder = Folder::with_model(family);
        configure(&folder, changes);
        let model = LanguageModel::load(folder.model())?;
        model.save_gguf(folder.at("file"), None)?;
        let again = LanguageModel::load(folder.at("file"))?;
        // Mistral's window is 3.
        assert_eq!(again.decoder.context(), if family == "mistral" { 3 } else { model.decoder.context() });
        let tokens = tokens().narrow(1, 0, again.decoder.context().min(9))?;
        let expected = model.decoder.forward(&tokens)?;
        assert!(distance(&again.decoder.forward(&tokens)?, &expected) < 1e-4, "{family}");
        let chat = [Message::user("é <|end|> 12")];
        assert_eq!(again.tokenizer.encode_chat(&chat)?, model.tokenizer.encode_chat(&chat)?);

        again.save(folder.at("back"))?;
        assert!(
            distance(&LanguageModel::load(folder.at("back"))?.decoder.forward(&tokens)?, &expected) < 1e-4,
            "{family}"
        );
    }
    Ok(())
}

#[test]
fn a_quantised_file_is_the_quantised_model() -> Result<()> {
    let folder = with_wide_model();
    // A file has Llama 3's scaling as a rounded table, which moves the last bits.
    configure(&folder, json!({"rope_parameters": {"rope_type": "default", "rope_theta": 50}}));
    let model = LanguageModel::load(folder.model())?;
    let floats = model.decoder.forward(&tokens())?;
    let power = floats.mul(&floats)?.mean(None, false)?.item_f32()?;
    // The logits of a model with its weights out of order would be off by more than their own size.
    for (quantization, most) in [(Quantization::Q4_0, 0.5), (Quantization::Q4_K_M, 0.3), (Quantization::Q8_0, 0.05)] {
        model.save_gguf(folder.at("file"), quantization)?;
        let logits = LanguageModel::load(folder.at("file"))?.decoder.forward(&tokens())?;
        let gap = (logits.mse_loss(&floats, Reduce::Mean)?.item_f32()? / power).sqrt();
        assert!(gap > 0.0 && gap < most, "{quantization:?} is off by {gap}");
    }
    model.quantize(BlockFormat::Q8_0)?;
    let again = LanguageModel::load(folder.at("file"))?;
    assert_eq!(distance(&again.decoder.forward(&tokens())?, &model.decoder.forward(&tokens())?), 0.0);

    let (prompts, options) = (["Once", "a longer one"], GenerationOptions::greedy().min_tokens(6).max_tokens(6));
    let together = again.generate_all(prompts, &options)?;
    for (prompt, completion) in prompts.into_iter().zip(together) {
        assert_eq!(again.generate(prompt, &options)?.tokens, completion.tokens);
    }
    Ok(())
}

#[test]
fn the_commands_take_a_file() {
    let folder = with_wide_model();
    folder.run("quantize model --out small.gguf");
    folder.refuses("quantize model --format q8_0 --out small.gguf", "small.gguf exists");
    folder.refuses("quantize model --format q3_k --out other.gguf", "q4_k_m");
    let listing = folder.run("inspect small.gguf");
    let kinds =
        ["blk.0.ffn_down.weight q4_k", "blk.1.ffn_down.weight q6_k", "blk.0.ffn_up.weight q5_0", "output.weight q8_0"];
    let words = listing.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(kinds.iter().all(|kind| words.contains(kind)), "{listing}");

    fs::copy(folder.at("small.gguf"), folder.at("nameless")).unwrap();
    let generated = folder.run("generate small.gguf --prompt a --tokens 5");
    assert_eq!(folder.run("generate nameless --prompt a --tokens 5"), generated);
    assert!(folder.pipe("chat small.gguf --tokens 3", "Hello")[1].contains("tokens"));
    folder.refuses("chat absent.gguf", "no such file");

    folder.write("text", "to be or not ".repeat(90));
    let last = |arguments: &str, name: &str| {
        folder.run(arguments).lines().last().unwrap().strip_prefix(name).unwrap().parse::<f64>().unwrap()
    };
    let before = last("perplexity small.gguf text", "perplexity ");
    for (out, flags) in [("adapted", "--rate 0.02"), ("whole", "--rate 0.01 --full")] {
        folder.run(&format!("finetune small.gguf text --out {out} --steps 8 --length 32 {flags}"));
        folder.run(&format!("quantize {out} --format q8_0 --out {out}.gguf"));
        let [own, merged] = ["", ".gguf"].map(|ending| last(&format!("perplexity {out}{ending} text"), "perplexity "));
        assert!(own < before / 2.0 && (merged / own - 1.0).abs() < 0.05, "{out}: {before}, {own}, {merged}");
    }
    assert!(load(folder.at("whole")).unwrap().tensors["lm_head.weight"].dtype().is_float());
    folder.write("text", "short");
    folder.refuses("perplexity small.gguf text", "5 tokens, and a window takes 512");
    fs::File::create(folder.at("text")).unwrap().set_len((16 << 20) + 1).unwrap();
    folder.refuses("perplexity small.gguf text", "16");
}

#[test]
fn perplexity_scores_the_second_half_of_each_whole_window() -> Result<()> {
    let folder = Folder::with_model("gpt2");
    let (model, text) = (LanguageModel::load(folder.model())?, "Some words, and more. ".repeat(15));
    let tokens: Vec<_> = model.tokenizer.encode(&text)?.into_iter().map(i64::from).collect();
    // It sees 128 tokens.
    let windows = Tensor::from_slice(&[2, 128], &tokens[..256])?;
    let logits = model.decoder.forward(&windows)?.narrow(1, 64, 63)?;
    let loss: f64 = logits.cross_entropy(&windows.narrow(1, 65, 63)?, Reduce::Mean)?.item()?;
    assert!((model.perplexity(&text)?.ln() - loss).abs() < 1e-5);
    Ok(())
}

#[test]
fn pieces_are_joined_by_their_scores() -> Result<()> {
    let (folder, mut file) = (Folder::with_model("llama"), Gguf::default());
    let pieces =
        [("▁", -9.0), ("a", -9.0), ("b", -9.0), ("ab", -2.0), ("▁a", -1.0), ("bb", -3.0), ("▁▁", -8.0), ("▁▁▁", -8.0)];
    let special = [("<unk>", 0.0, 2), ("<s>", 0.0, 3), ("</s>", 0.0, 3), ("<0x21>", 0.0, 6)];
    let all: Vec<_> = special.into_iter().chain(pieces.map(|(piece, score)| (piece, score, 1))).collect();
    let list = |note: fn(&(&str, f32, i32)) -> GgufNote| GgufNote::List(all.iter().map(note).collect());
    let notes = [
        ("model", GgufNote::Text("llama".into())),
        ("tokens", list(|token| GgufNote::Text(token.0.into()))),
        ("scores", list(|token| GgufNote::F32(token.1))),
        ("token_type", list(|token| GgufNote::I32(token.2))),
    ];
    file.notes.extend(notes.map(|(name, note)| (format!("tokenizer.ggml.{name}"), note)));
    file.save(folder.at("file"))?;
    let mut model = LanguageModel::load(folder.model())?;
    model.tokenizer = Tokenizer::load(folder.at("file"))?;
    model.save_gguf(folder.at("again"), None)?;
    for tokenizer in [model.tokenizer, Tokenizer::load(folder.at("again"))?] {
        let tokens = tokenizer.encode("abb!bab    </s>b")?;
        assert_eq!(tokens, [1, 8, 9, 3, 6, 7, 11, 4, 2, 4, 6]);
        assert_eq!(tokenizer.decode(&tokens[..8])?, "abb!bab    ");
    }
    Ok(())
}

#[test]
fn what_cannot_be_run_or_described_is_refused_by_name() -> Result<()> {
    let folder = with_wide_model();
    LanguageModel::load(folder.model())?.save_gguf(folder.at("sound"), Quantization::Q4_0)?;
    let refused = |change: &dyn Fn(&mut Gguf), cause: &str| {
        let mut file = Gguf::load(folder.at("sound")).unwrap();
        change(&mut file);
        file.save(folder.at("file")).unwrap();
        assert_refused(LanguageModel::load(folder.at("file")), cause);
    };
    let text = |text: &str| GgufNote::Text(text.into());
    for (name, note, cause) in [
        ("general.architecture", text("mamba"), "\"mamba\""),
        ("llama.expert_count", GgufNote::U32(8), "expert_count is 8"),
        ("llama.attention.clamp_kqv", GgufNote::F32(8.0), "clamp_kqv"),
        ("llama.rope.dimension_count", GgufNote::U32(8), "dimension_count"),
        ("llama.block_count", GgufNote::U32(1), "no place"),
        ("llama.block_count", GgufNote::U32(1 << 20), "only"),
        ("llama.embedding_length", GgufNote::U32(1 << 24), "mis-shaped"),
        ("llama.attention.layer_norm_rms_epsilon", GgufNote::F32(f32::NAN), "epsilon"),
        ("tokenizer.ggml.model", text("t5"), "\"t5\""),
        ("tokenizer.ggml.pre", text("bloom"), "\"bloom\""),
        ("tokenizer.ggml.eos_token_id", GgufNote::U32(999), "none of its 259 tokens"),
        ("tokenizer.ggml.merges", GgufNote::List(vec![text("a b")]), "gives no token"),
        ("tokenizer.ggml.token_type", GgufNote::List(Vec::new()), "each token"),
    ] {
        refused(&|file| drop(file.notes.insert(name.into(), note.clone())), cause);
    }
    let uneven = Tensor::from_vec([8], vec![1f32, 4.0, 1.0, 4.0, 4.0, 4.0, 4.0, 4.0])?;
    refused(
        &|file| drop(file.weights.tensors.insert("rope_freqs.weight".into(), uneven.clone())),
        "not the scaling of Llama 3",
    );
    refused(&|file| drop(file.weights.tensors.insert("blk.0.attn_sinks.weight".into(), uneven.clone())), "attn_sinks");
    refused(&|file| drop(file.weights.quantized.remove("blk.1.ffn_up.weight")), "up_proj.weight");
    assert_refused(Embedder::load(folder.at("sound")), "only a language model");
    assert_refused(LanguageModel::load(tiny("llama").join("model.safetensors")), "not a GGUF file");

    let folder = Folder::with_model("gemma3_text");
    assert_refused(LanguageModel::load(folder.model())?.save_gguf(folder.at("file"), None), "query_pre_attn_scalar");
    Ok(())
}
