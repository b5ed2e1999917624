//! `generate` follows the settings in a model's files, or refuses them by name.

use std::collections::BTreeSet;
use std::fs;

use gannet::io::{Archive, save_safetensors};
use gannet::models::{Decoder, Encoder, GenerationOptions, ImageModel, LanguageModel, Stop};
use gannet::nn::Module;
use gannet::{Dtype, Tensor};
use serde_json::{Value, json};

use crate::Folder;

const TOKENS: [&str; 8] = ["<s>", "</s>", "a", "b", "c", "x", "<0x0A>", "<0xE6>"];
const WIDTH: usize = TOKENS.len();

fn id(token: &str) -> usize {
    TOKENS.iter().position(|known| *known == token).unwrap()
}

/// A Llama whose next token depends only on the last.
struct Model {
    folder: Folder,
    weights: Archive,
}

impl Model {
    /// `follows` lists pairs such as `a→b`, of which earlier ones are likelier. Next comes `</s>`.
    fn new(follows: &str) -> Self {
        let mut head = vec![0f32; WIDTH * WIDTH];
        head[id("</s>") * WIDTH..][..WIDTH].fill(0.1);
        for (rank, pair) in follows.split_whitespace().enumerate() {
            let (last, next) = pair.split_once('→').unwrap();
            head[id(next) * WIDTH + id(last)] = 1.0 - 0.02 * rank as f32;
        }
        let mut weights = Archive::from_iter([
            ("lm_head.weight", Tensor::from_vec([WIDTH, WIDTH], head).unwrap()),
            ("model.embed_tokens.weight", Tensor::eye(WIDTH, Dtype::F32).unwrap()),
        ]);
        for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
            weights.tensors.insert(format!("model.{name}.weight"), Tensor::ones(&[WIDTH], Dtype::F32).unwrap());
        }
        for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
            let zeros = Tensor::zeros(&[WIDTH, WIDTH], Dtype::F32).unwrap();
            weights.tensors.insert(format!("model.layers.0.{name}_proj.weight"), zeros);
        }
        let vocabulary: Value = TOKENS.iter().map(|&token| (token, id(token))).collect();
        let tokenizer = json!({
            "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true},
            "decoder": {"type": "ByteFallback"},
        });
        let model = Self { folder: Folder::new(), weights };
        model.folder.write("tokenizer.json", tokenizer.to_string());
        model.folder.write("tokenizer_config.json", r#"{"bos_token": "<s>", "eos_token": "</s>"}"#);
        model.save();
        model.configure(json!({}));
        model
    }

    fn save(&self) {
        save_safetensors(self.folder.0.path().join("model.safetensors"), &self.weights).unwrap();
    }

    fn write(&self, file: &str, mut usual: Value, own: Value) -> &Self {
        usual.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        self.folder.write(file, usual.to_string());
        self
    }

    fn configure(&self, settings: Value) -> &Self {
        let usual = json!({
            "model_type": "llama", "vocab_size": WIDTH, "hidden_size": WIDTH, "intermediate_size": WIDTH,
            "num_hidden_layers": 1, "num_attention_heads": 2, "bos_token_id": 0, "eos_token_id": 1,
        });
        self.write("config.json", usual, settings)
    }

    fn generating(&self, settings: Value) -> &Self {
        self.write("generation_config.json", json!({"bos_token_id": 0, "eos_token_id": 1}), settings)
    }

    #[track_caller]
    fn text(&self, flags: &str) -> String {
        self.folder.run(&format!("generate . {flags}")).strip_suffix('\n').unwrap().into()
    }

    /// The likeliest six tokens after `a`.
    #[track_caller]
    fn greedy(&self) -> String {
        self.text("--prompt a --temperature 0 --tokens 6")
    }
}

#[test]
fn a_tied_model_uses_the_head_in_its_file() {
    let mut model = Model::new("a→b b→c");
    assert_eq!(model.configure(json!({"tie_word_embeddings": true})).greedy(), "abc");
    let parameters = |model: &Model| Decoder::load(model.folder.0.path()).unwrap().parameters().len();
    let untied = parameters(&model);

    // An equal copy, or either of the two alone, is one shared table.
    let table = Tensor::eye(WIDTH, Dtype::F32).unwrap();
    let names = ["lm_head.weight", "model.embed_tokens.weight"];
    for present in [&names[..], &names[..1], &names[1..]] {
        model.weights.tensors.retain(|name, _| !names.contains(&&**name));
        model.weights.tensors.extend(present.iter().map(|&name| (name.into(), table.clone())));
        model.save();
        assert_eq!((model.greedy(), parameters(&model)), ("aaaaaaa".into(), untied - 1), "{present:?}");
    }
}

#[test]
fn a_text_starts_and_ends_with_the_models_tokens() {
    let model = Model::new("<s>→a a→b b→c </s>→x");
    assert_eq!(model.text("--temperature 0"), "abc");
    assert_eq!(model.configure(json!({"bos_token_id": null})).text("--temperature 0"), "x");
    assert_eq!(model.configure(json!({"eos_token_id": id("b")})).greedy(), "ab");

    // The file for generation replaces those settings, also where it has none.
    assert_eq!(model.generating(json!({})).greedy(), "abc");
    assert_eq!(model.generating(json!({"eos_token_id": null})).greedy(), "abcxx");
    assert_eq!(model.generating(json!({"eos_token_id": [id("x"), id("b")]})).greedy(), "ab");
    assert_eq!(model.generating(json!({"bos_token_id": id("b")})).text("--temperature 0"), "c");
    model.generating(json!({"eos_token_id": "</s>"})).folder.refuses("generate .", "eos_token_id is \"</s>\"");
}

#[test]
fn penalties_and_bans_are_applied_from_either_file() {
    let [b, c] = [id("b"), id("c")];
    for (settings, text) in [
        (json!({}), "abababa"),
        (json!({"repetition_penalty": 1.3}), "abc"),
        (json!({"no_repeat_ngram_size": 2}), "abax"),
        (json!({"no_repeat_ngram_size": 3}), "ababc"),
        (json!({"suppress_tokens": [b]}), "ax"),
        (json!({"begin_suppress_tokens": [b, id("a")]}), "ax"),
        (json!({"begin_suppress_tokens": [id("a")]}), "abababa"),
        (json!({"bad_words_ids": [[b, id("a")], [1]]}), "abc"),
        (json!({"eos_token_id": [b, c], "min_new_tokens": 1, "suppress_tokens": [0, 1]}), "axab"),
        (json!({"eos_token_id": [b, c], "min_length": 1}), "ab"),
        (json!({"eos_token_id": [b, c], "min_length": 2, "suppress_tokens": [0, 1]}), "axab"),
    ] {
        let model = Model::new("a→b b→a b→c a→x");
        assert_eq!(model.configure(settings.clone()).greedy(), text, "{settings}");
        assert_eq!(model.configure(json!({})).generating(settings.clone()).greedy(), text, "{settings}");
    }
    let model = Model::new("");
    model.generating(json!({"suppress_tokens": Vec::from_iter(0..WIDTH)})).folder.refuses("generate .", "ban every");
}

#[test]
fn flags_overrule_the_models_length() {
    let model = Model::new("a→a");
    assert_eq!(model.generating(json!({"do_sample": false})).text("--prompt a").len(), 401);
    model.generating(json!({"do_sample": false, "max_length": 4}));
    assert_eq!([model.text("--prompt aa"), model.text("--prompt aa --tokens 3")], ["aaaa", "aaaaa"]);
    model.folder.refuses("generate . --prompt aaaa", "max_length is 4");
    assert_eq!(
        model.generating(json!({"do_sample": false, "max_length": 4, "max_new_tokens": 1})).text("--prompt a"),
        "aa"
    );
}

#[test]
fn options_overrule_the_models_sampling() {
    let mut model = Model::new("");
    // After `a`, the four letters have these probabilities, and the other tokens none.
    let mut head = vec![-99f32; WIDTH * WIDTH];
    for (letter, probability) in [("a", 0.1f32), ("b", 0.4), ("c", 0.2), ("x", 0.3)] {
        head[id(letter) * WIDTH + id("a")] = probability.ln() / (WIDTH as f32).sqrt();
    }
    model.weights.tensors.insert("lm_head.weight".into(), Tensor::from_vec([WIDTH, WIDTH], head).unwrap());
    model.save();
    let open = || GenerationOptions::default().max_tokens(1);
    // The last is the share of `b`, the likeliest.
    let cases = [
        (json!({}), open(), "abcx", 0.43),
        (json!({"do_sample": false, "temperature": 2, "typical_p": 0.5}), open(), "b", 1.0),
        (json!({"do_sample": false}), open().top_k(2), "bx", 0.59),
        (json!({"do_sample": true, "top_k": 0, "temperature": 0.4}), open(), "abcx", 0.59),
        (json!({"do_sample": true, "top_k": 3, "temperature": 2}), open(), "bcx", 0.39),
        (json!({"do_sample": true, "top_p": 0.6}), open(), "bx", 0.57),
        (json!({"do_sample": true, "min_p": 0.4}), open(), "bcx", 0.44),
        (json!({"do_sample": true}), open().min_p(0.7), "bx", 0.57),
        (json!({"do_sample": true, "top_p": 0.1}), open().top_p(1.0), "abcx", 0.4),
        (json!({"do_sample": true, "temperature": 2}), open().temperature(0.0), "b", 1.0),
    ];
    for (settings, asked, kept, share) in cases {
        let loaded = LanguageModel::load(model.generating(settings.clone()).folder.0.path()).unwrap();
        let mut batch = loaded.batch(1).unwrap();
        (0..500).for_each(|seed| _ = batch.add("a", &asked.clone().seed(seed)).unwrap());
        let drawn: String = batch.map(|piece| piece.unwrap().text).collect();
        assert_eq!(String::from_iter(BTreeSet::from_iter(drawn.chars())), kept, "{settings}");
        assert!((drawn.matches('b').count() as f64 / 500.0 - share).abs() < 0.06, "{settings}: {drawn}");
    }
}

#[test]
fn a_text_says_why_it_has_stopped() {
    let model = Model::new("a→b b→c c→<0x0A> <0x0A>→x");
    let ended = |model: &Model, options: GenerationOptions| {
        let loaded = LanguageModel::load(model.folder.0.path()).unwrap();
        let pieces: Vec<_> = loaded.stream("a", &options).unwrap().map(Result::unwrap).collect();
        let texts: Vec<_> = pieces.iter().map(|piece| &*piece.text).collect();
        (texts.join("|"), pieces.last().unwrap().stop.clone().unwrap())
    };
    let (greedy, string) = (GenerationOptions::greedy, |text: &str| Stop::String(text.into()));
    assert_eq!(ended(&model, greedy()), ("b|c||\nx|".into(), Stop::End));
    assert_eq!(ended(&model, greedy().max_tokens(2)), ("b|c".into(), Stop::Length));
    assert_eq!(ended(&model, greedy().max_tokens(0)), ("".into(), Stop::Length));
    assert_eq!(ended(&model, greedy().stop("\n")), ("b|c|".into(), string("\n")));
    // What might begin a stop string waits until that is known.
    assert_eq!(ended(&model, greedy().stop("bx").stop("c\nx")), ("|b||".into(), string("c\nx")));
    assert_eq!(ended(model.generating(json!({"stop_strings": ["c"]})), greedy()), ("b|".into(), string("c")));
    model.generating(json!({})).configure(json!({"max_position_embeddings": 2}));
    assert_eq!(ended(&model, greedy()), ("b|c".into(), Stop::Context));
    assert_eq!(model.configure(json!({})).text("--prompt a --temperature 0 --stop c"), "ab");
    assert_eq!(Model::new("a→a a→b").text("--prompt a --temperature 0 --repetition-penalty 1.3"), "ab");
}

/// Each entry of `settings` as an object of its own, with its name.
fn one_by_one(settings: &Value) -> impl Iterator<Item = (&str, Value)> {
    settings.as_object().unwrap().iter().map(|(name, value)| (&**name, json!({name: value})))
}

#[test]
fn what_is_not_applied_is_refused_by_name() {
    let model = Model::new("a→b");
    let of_model = json!({
        "is_causal": false, "partial_rotary_factor": 0.5, "quantization_config": {"bits": 4}, "hidden_act": "mish",
        "per_layer_config": {"0": {}}, "layer_types": ["linear_attention"], "rope_scaling": "linear", "num_beams": 2,
    });
    for (name, setting) in one_by_one(&of_model) {
        model.configure(setting).folder.refuses("generate .", name);
    }
    for (name, setting) in
        one_by_one(&json!({"rope_type": "longrope", "type": "proportional", "partial_rotary_factor": 0.5}))
    {
        model.configure(json!({"rope_scaling": {}, "rope_parameters": setting})).folder.refuses("generate .", name);
    }
    let of_generation = json!({
        "num_beams": 4, "penalty_alpha": 0.6, "guidance_scale": 2, "sequence_bias": [[[2], 1.0]], "typical_p": 0.9,
        "forced_bos_token_id": 0, "forced_eos_token_id": 1, "token_healing": true, "top_p": 2,
        "eta_cutoff": 0.1, "cache_implementation": "quantized", "watermarking_config": {"bias": 2}, "max_time": 1,
    });
    for (name, setting) in one_by_one(&of_generation) {
        model.configure(json!({})).generating(setting).folder.refuses("generate .", name);
    }
    let harmless =
        json!({"num_beams": 1, "typical_p": 1.0, "stop_strings": [], "use_cache": false, "length_penalty": 2});
    assert_eq!(model.configure(json!({"is_causal": true})).generating(harmless).text("--prompt a --top-k 1"), "ab");
}

#[test]
fn broken_weights_are_an_error_and_not_a_text() {
    let mut model = Model::new("");
    let head = model.weights.tensors.get_mut("lm_head.weight").unwrap();
    *head = head.mul_scalar(f64::NAN).unwrap();
    model.save();
    model.folder.refuses("generate . --temperature 0", "NaN");
}

#[test]
fn a_prompt_comes_from_a_pipe_and_the_speed_goes_to_standard_error() {
    let model = Model::new("a→b b→c");
    let [text, notes] = model.folder.pipe("generate . --temperature 0", "xa\r\n");
    assert!(text == "xabc\n" && notes.contains("tokens/s"), "{text}{notes}");
    assert_eq!(model.folder.pipe("generate . --temperature 0 --prompt b", "a")[0], "bc\n");
}

#[test]
fn stray_bytes_and_a_last_character_that_is_cut_off_are_shown() {
    let model = Model::new("a→<0x0A> <0x0A>→<0xE6> <0xE6>→b");
    assert_eq!(model.greedy(), "a\u{fffd}\u{fffd}b");
    assert_eq!(model.text("--prompt a --temperature 0 --tokens 1"), "a\n");
    assert_eq!(Model::new("a→<0xE6>").greedy(), "a\u{fffd}");
}

#[test]
fn encoders_refuse_settings_by_name() {
    let folder = Folder::new();
    let refusal = |mut config: Value, setting: Value, load: fn(&Folder) -> Option<gannet::Error>| {
        config.as_object_mut().unwrap().extend(setting.as_object().unwrap().clone());
        folder.write("config.json", config.to_string());
        format!("{:#}", load(&folder).unwrap())
    };
    for (name, setting) in one_by_one(&json!({"is_decoder": true, "is_causal": true, "quantization_config": {}})) {
        let message = refusal(json!({"model_type": "bert"}), setting, |folder| Encoder::load(folder.0.path()).err());
        assert!(message.contains(name), "{message}");
    }
    save_safetensors(folder.0.path().join("model.safetensors"), &Archive::default()).unwrap();
    for (name, setting) in one_by_one(&json!({"global_pool": "max", "model_args": {"act_layer": "gelu"}})) {
        let message =
            refusal(json!({"architecture": "resnet18"}), setting, |folder| ImageModel::load(folder.0.path()).err());
        assert!(message.contains(name), "{message}");
    }
}

#[test]
fn a_mistyped_path_is_told_that_it_is_missing() {
    let folder = Folder::new();
    fs::create_dir(folder.0.path().join("models")).unwrap();
    let refused = |path: &str, cause: &str| {
        let mut command = folder.command(&format!("generate {path}"));
        crate::assert_refused(command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", "cache"), cause);
    };
    for path in ["tinny", "tinny/", "./tinny", "models/tinny", "modles/tiny", "a/b/c", "tinny.safetensors"] {
        refused(path, &format!("gannet: {path}: there is no such file or folder"));
    }
    // Beside a folder of its owner's name, a model is looked for only with its revision.
    refused("models/tinny", "write models/tinny@main");
    refused("models/tinny@main", "HF_HUB_OFFLINE is set");
}
