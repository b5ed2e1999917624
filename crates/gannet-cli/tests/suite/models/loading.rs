//! Reading a language model's folder.

use std::fs;

use gannet::io::{Archive, save_safetensors};
use gannet::models::Decoder;
use gannet::nn::Module;
use gannet::{Dtype, Generator, Result, Tensor};

use crate::Folder;

const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 4, "hidden_size": 4, "intermediate_size": 4,
    "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 6, "eos_token_id": 3}"#;

/// A Llama in `bf16` that follows each token by the next in its vocabulary, plus a block of weights of size `noise`.
fn model_in(path: &str, noise: f64) -> Result<Folder> {
    let (folder, generator, eye) = (Folder::new(), Generator::new(0), Tensor::eye(4, Dtype::BF16)?);
    let mut weights = Archive::from_iter([("lm_head.weight", eye.roll(0, 1)?), ("model.embed_tokens.weight", eye)]);
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        weights.tensors.insert(format!("model.{name}.weight"), Tensor::ones(&[4], Dtype::BF16)?);
    }
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        let weight = generator.normal(&[4, 4], 0.0, noise, Dtype::BF16)?;
        weights.tensors.insert(format!("model.layers.0.{name}_proj.weight"), weight);
    }
    fs::create_dir_all(folder.0.path().join(path)).unwrap();
    save_safetensors(folder.0.path().join(path).join("model.safetensors"), &weights)?;
    folder.write(&format!("{path}/config.json"), CONFIG);
    let words = r#"{"model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1, "c": 2, "end": 3}, "unk_token": "a"},
        "pre_tokenizer": {"type": "CharDelimiterSplit", "delimiter": "_"}}"#;
    folder.write(&format!("{path}/tokenizer.json"), words);
    folder.write(&format!("{path}/tokenizer_config.json"), r#"{"eos_token": "end"}"#);
    Ok(folder)
}

#[test]
fn matrices_stay_half_floats() -> Result<()> {
    let model = Decoder::load(model_in(".", 1.0)?.0.path())?;
    assert!(model.parameters().iter().map(|var| var.get()).all(|x| x.rank() == 1 || x.dtype() == Dtype::BF16));
    Ok(())
}

#[test]
fn another_head_is_named_and_a_stray_layer_is_refused() -> Result<()> {
    let folder = model_in(".", 0.01)?;
    let with = |name: &str| {
        let mut weights = gannet::io::load(model_in(".", 0.01)?.0.path())?;
        weights.tensors.insert(name.into(), Tensor::ones(&[4], Dtype::F32)?);
        save_safetensors(folder.0.path().join("model.safetensors"), &weights)
    };
    with("v_head.summary.weight")?;
    let output = folder.command("generate . --prompt a --top-k 1").output().unwrap();
    assert!(
        output.stdout == b"a b c\n" && String::from_utf8_lossy(&output.stderr).contains("not used: v_head.summary")
    );
    for name in ["model.layers.1.input_layernorm.weight", "model.layers.0.self_attn.q_proj.bias"] {
        with(name)?;
        folder.refuses("generate .", name);
    }
    Ok(())
}

#[test]
fn rotary_settings_mean_the_same_under_each_name() -> anyhow::Result<()> {
    let folder = model_in(".", 1.0)?;
    let hidden = |settings: &str| {
        folder.write("config.json", CONFIG.replacen('{', &format!("{{{settings},"), 1));
        let tokens = Tensor::from_slice(&[1, 4], &[2i64, 0, 1, 1])?;
        anyhow::Ok(Decoder::load(folder.0.path())?.hidden(&tokens)?.to_vec_f32()?)
    };
    let slowed = r#"{"rope_type": "linear", "factor": 4}"#;
    let expected = hidden(&format!(r#""rope_scaling": {slowed}"#))?;
    assert_ne!(hidden(r#""rope_scaling": {}"#)?, expected);
    for empty in ["null", "{}"] {
        assert_eq!(hidden(&format!(r#""rope_scaling": {empty}, "rope_parameters": {slowed}"#))?, expected);
    }
    assert_eq!(
        hidden(&format!(r#""rope_scaling": {slowed}, "rope_parameters": {{"rope_type": "default"}}"#))?,
        expected
    );
    Ok(())
}

/// The hidden states of a GPT-2 with two layers and these `settings`, whose layers' queries are times `factors`.
fn gpt2_states(settings: &str, factors: [f32; 2]) -> anyhow::Result<Tensor> {
    let (folder, generator) = (Folder::new(), Generator::new(0));
    let normal = |shape: &[usize]| generator.normal(shape, 0.0, 0.5, Dtype::F32);
    let mut weights = Archive::from_iter([("wte.weight", normal(&[4, 4])?), ("wpe.weight", normal(&[4, 4])?)]);
    let mut add = |name: String, shape: &[usize], factor: &Tensor| {
        weights.tensors.insert(format!("{name}.weight"), normal(shape)?.mul(factor)?);
        weights.tensors.insert(format!("{name}.bias"), normal(&shape[shape.len() - 1..])?.mul(factor)?);
        anyhow::Ok(())
    };
    let one = Tensor::scalar(1f32)?;
    add("ln_f".into(), &[4], &one)?;
    for (layer, factor) in factors.into_iter().enumerate() {
        let per_column = Tensor::from_vec([12], [[factor; 4], [1.0; 4], [1.0; 4]].concat())?;
        add(format!("h.{layer}.attn.c_attn"), &[4, 12], &per_column)?;
        for name in ["attn.c_proj", "mlp.c_fc", "mlp.c_proj"] {
            add(format!("h.{layer}.{name}"), &[4, 4], &one)?;
        }
        for name in ["ln_1", "ln_2"] {
            add(format!("h.{layer}.{name}"), &[4], &one)?;
        }
    }
    save_safetensors(folder.0.path().join("model.safetensors"), &weights)?;
    let sizes = r#""vocab_size": 4, "n_embd": 4, "n_inner": 4, "n_head": 1, "n_layer": 2, "n_positions": 4"#;
    folder.write("config.json", format!(r#"{{{settings} "model_type": "gpt2", {sizes}}}"#));
    Ok(Decoder::load(folder.0.path())?.hidden(&Tensor::from_slice(&[1, 4], &[2i64, 0, 1, 3])?)?)
}

#[test]
fn gpt2_scales_its_scores_as_it_is_told() -> anyhow::Result<()> {
    let distance = |a: &Tensor, b: Tensor| a.sub(&b)?.norm(None, false, 2.0)?.item_f32();
    for (setting, factors) in
        [(r#""scale_attn_weights": false,"#, [2.0, 2.0]), (r#""scale_attn_by_inverse_layer_idx": true,"#, [1.0, 0.5])]
    {
        let states = gpt2_states(setting, [1.0; 2])?;
        assert!(distance(&states, gpt2_states("", factors)?)? < 1e-5, "{setting}");
        assert!(distance(&states, gpt2_states("", [1.0; 2])?)? > 1e-4, "{setting}");
    }
    Ok(())
}

#[test]
fn generate_from_a_folder_or_the_cache() -> Result<()> {
    let snapshot = "cache/models--me--tiny/snapshots/abc";
    let folder = model_in(snapshot, 0.01)?;
    let generate = |arguments: &str| folder.run(&format!("generate {snapshot} --top-k 1 {arguments}"));
    assert_eq!(generate("--prompt a"), "a b c\n");
    assert_eq!(generate("--tokens 2"), "a b\n");
    assert_eq!(generate("--prompt a_a_a_a_a_a"), "a_a_a_a_a_a b\n");
    folder.refuses(&format!("generate {snapshot} --prompt a_a_a_a_a_a_a"), "sees at most 6");

    fs::create_dir(folder.0.path().join("cache/models--me--tiny/refs")).unwrap();
    folder.write("cache/models--me--tiny/refs/main", "abc");
    let offline = |model: &str| {
        let mut command = folder.command(&format!("generate {model} --prompt b --temperature 0"));
        let output = command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", "cache").output().unwrap();
        String::from_utf8(if output.status.success() { output.stdout } else { output.stderr }).unwrap()
    };
    assert_eq!(offline("me/tiny"), "b c\n");
    assert!(offline("me/tiny@other").contains("HF_HUB_OFFLINE is set"));
    Ok(())
}

#[test]
fn a_wrong_configuration_is_named() -> Result<()> {
    let folder = model_in(".", 0.01)?;
    let refusal = || format!("{:#}", Decoder::load(folder.0.path()).err().unwrap());
    for (old, new, cause) in [
        ("\"llama\"", "\"t5\"", "model_type is \"t5\", and only gpt2, llama"),
        ("layers\": 1", "layers\": 16000000", "the weights are only 12 tensors"),
        ("layers\": 1", "layers\": 2", "missing: model.layers.1."),
        ("vocab_size\": 4", "vocab_size\": 16777216", "mis-shaped: model.embed_tokens.weight"),
        ("vocab_size\": 4", "vocab_size\": 16777217", "not a whole number from 1 to 16777216"),
        ("}", "", "it is not JSON"),
    ] {
        folder.write("config.json", CONFIG.replace(old, new));
        assert!(refusal().contains(cause), "{}", refusal());
    }
    folder.write("config.json", format!("\u{feff}{CONFIG}"));
    assert!(Decoder::load(folder.0.path()).is_ok());
    fs::File::create(folder.0.path().join("config.json")).unwrap().set_len((64 << 20) + 1).unwrap();
    assert!(refusal().contains("longer than 67108864 bytes"));
    Ok(())
}

#[test]
fn a_wrong_index_or_adapter_configuration_is_named() -> Result<()> {
    let folder = model_in("base", 0.01)?;
    fs::remove_file(folder.at("base/model.safetensors")).unwrap();
    folder.write("base/model.safetensors.index.json", "// shards\n{}");
    folder.refuses("generate base", "index.json: it is not JSON: expected value at line 1");
    // That shows before the base model is looked for.
    let adapters = serde_json::json!({"peft_type": "IA3", "base_model_name_or_path": "./absent"});
    folder.write_json("tuned/adapter_config.json", adapters);
    folder.refuses("generate tuned", "adapter_config.json: peft_type is \"IA3\"");
    Ok(())
}
