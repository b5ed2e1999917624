//! Tiny pretrained models with settings changed or left out: in the JSON files of a folder, and in a GGUF file's notes.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use conformance::sample::Random;
use gannet::io::{Gguf, GgufNote};
use gannet::models::{Embedder, GenerationOptions, ImageModel, LanguageModel, Message, Whisper};
use gannet::{Dtype, Result, Tensor};
use serde_json::{Map, Value, json};

use crate::dice::Dice;
use crate::files::{fixture, in_repository, vacant};

const TINY: &str = "crates/gannet-cli/tests/suite/tiny";
const DECODERS: [&str; 6] = ["llama", "mistral", "qwen2", "qwen3", "gemma3_text", "gpt2"];
const OTHERS: [&str; 6] = ["bert", "distilbert", "roberta", "resnet", "vit", "whisper"];
const SETTINGS: [&str; 6] = [
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "sentence_bert_config.json",
];
const MAX_CHANGES: usize = 4;

/// Every word in quotes in the loaders' source, which takes in all the keys and names that they know.
static WORDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let mut words = BTreeSet::new();
    let mut paths = vec![in_repository("crates/gannet-models/src")];
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let is_word = |part: &&str| part.chars().all(|letter| letter.is_ascii_alphanumeric() || "_.-".contains(letter));
        words.extend(fs::read_to_string(path).unwrap().split('"').filter(is_word).map(String::from));
    }
    words.into_iter().collect()
});

/// Those of the decoders that a GGUF file can hold.
static GGUF_FILES: LazyLock<Vec<Gguf>> = LazyLock::new(|| {
    let converted = |family: &str| {
        let path = vacant("converted.gguf");
        LanguageModel::load(folder_of(family))?.save_gguf(&path, None)?;
        Gguf::load(path)
    };
    let files: Vec<_> = DECODERS.into_iter().filter_map(|family| converted(family).ok()).collect();
    assert!(!files.is_empty(), "no tiny model converts to GGUF");
    files
});

pub fn run(input: &[u8]) -> Result<()> {
    let dice = &mut Dice(input);
    if dice.one_in(3) {
        return generate(&changed_gguf(dice)?);
    }
    let family = dice.pick(&[DECODERS, OTHERS].concat());
    let folder = folder_of(family);
    for _ in 0..=dice.below(MAX_CHANGES) {
        let path = folder.join(if dice.one_in(2) { SETTINGS[0] } else { dice.pick(&SETTINGS) });
        let mut settings = fs::read(&path).map_or(json!({}), |text| serde_json::from_slice(&text).unwrap());
        change(&mut settings, dice);
        fs::write(path, settings.to_string()).unwrap();
    }
    match family {
        "bert" | "distilbert" | "roberta" => Embedder::load(folder)?.embed(&["a gannet", ""]).map(drop),
        "resnet" | "vit" => {
            let model = ImageModel::load(folder)?;
            model.preprocess(&Tensor::zeros(&[9, 7, 3], Dtype::U8)?).map(drop)
        }
        "whisper" => Whisper::load(folder)?.cache(1).map(drop),
        _ => generate(&folder),
    }
}

fn generate(path: &Path) -> Result<()> {
    let model = LanguageModel::load(path)?;
    model.generate("ab", &GenerationOptions::default().max_tokens(2))?;
    model.tokenizer.encode_chat(&[Message::user("é")]).map(drop)
}

/// A fresh copy of a tiny model.
fn folder_of(family: &str) -> PathBuf {
    let folder = vacant("model");
    _ = fs::remove_dir_all(&folder);
    fs::create_dir(&folder).unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::write(folder.join(name), fixture(&format!("{TINY}/{family}/{name}"))).unwrap();
    }
    fs::write(folder.join("tokenizer.json"), fixture(&format!("{TINY}/tokenizer.json"))).unwrap();
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}";
    let tokenizer = json!({"chat_template": template, "eos_token": "<|end|>", "pad_token": "<|pad|>"});
    fs::write(folder.join("tokenizer_config.json"), tokenizer.to_string()).unwrap();
    folder
}

fn word(dice: &mut Dice) -> String {
    dice.pick(&WORDS)
}

/// Replaces, removes or adds one value somewhere in `value`.
fn change(value: &mut Value, dice: &mut Dice) {
    match value {
        Value::Object(fields) if !dice.one_in(32) => {
            if fields.is_empty() || dice.one_in(2) {
                fields.insert(word(dice), any_value(dice));
                return;
            }
            let key = fields.keys().nth(dice.below(fields.len())).unwrap().clone();
            if dice.one_in(4) {
                fields.remove(&key);
            } else {
                change(&mut fields[&key], dice);
            }
        }
        Value::Array(items) if !items.is_empty() && !dice.one_in(3) => {
            let place = dice.below(items.len());
            change(&mut items[place], dice);
        }
        _ => *value = any_value(dice),
    }
}

fn any_value(dice: &mut Dice) -> Value {
    match dice.below(8) {
        0..=2 => json!(dice.pick(&[0, 1, 2, 3, 4, 7, 8, 16, 258, 259, 4096, 1 << 24, 1 << 32, i64::MAX, -1])),
        3 => json!(dice.pick(&[0.0, 0.5, 1.5, -0.5, 1e-320, 1e-30, 1e30, 1e308])),
        4 => dice.pick(&[json!(true), json!(false), Value::Null]),
        5 => json!(word(dice)),
        6 => (0..dice.below(4)).map(|_| any_value(dice)).collect(),
        _ => (0..dice.below(4)).map(|_| (word(dice), any_value(dice))).collect::<Map<_, _>>().into(),
    }
}

fn changed_gguf(dice: &mut Dice) -> Result<PathBuf> {
    let mut file = dice.pick(&GGUF_FILES);
    let architecture = file.notes["general.architecture"].to_string();
    for _ in 0..=dice.below(MAX_CHANGES) {
        let key = file.notes.keys().nth(dice.below(file.notes.len())).unwrap().clone();
        match (dice.below(6), file.notes.get_mut(&key).unwrap()) {
            (0, _) => _ = file.notes.remove(&key),
            (1, _) => _ = file.notes.insert(word(dice), any_note(dice)),
            (2, _) => _ = file.notes.insert(format!("{architecture}.{}", word(dice)), any_note(dice)),
            (3, GgufNote::List(items)) => items.truncate(dice.below(items.len() + 1)),
            (4, GgufNote::List(items)) if !items.is_empty() => {
                let place = dice.below(items.len());
                items[place] = any_note(dice);
            }
            (_, note) => *note = any_note(dice),
        }
    }
    let path = vacant("changed.gguf");
    file.save(&path)?;
    Ok(path)
}

fn any_note(dice: &mut Dice) -> GgufNote {
    if dice.one_in(8) { GgufNote::List(vec![single_note(dice); dice.pick(&[0, 1, 2, 259])]) } else { single_note(dice) }
}

fn single_note(dice: &mut Dice) -> GgufNote {
    match dice.below(7) {
        0..=2 => GgufNote::U32(dice.pick(&[0, 1, 2, 3, 4, 7, 8, 16, 258, 259, 4096, 1 << 24, u32::MAX])),
        3 => GgufNote::I32(dice.pick(&[-1, 0, 1, 2, 3, 4, 5, 6, i32::MAX])),
        4 => GgufNote::F32(dice.pick(&[0.0, 0.5, -1.0, 1e-40, 1e30, f32::INFINITY, f32::NAN])),
        5 => GgufNote::Bool(dice.one_in(2)),
        _ => GgufNote::Text(word(dice)),
    }
}

/// Short runs of random choices.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut random = Random(0);
    (0..500).map(|_| (0..32).map(|_| random.bits() as u8).collect()).collect()
}
