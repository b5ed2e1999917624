//! The limits in `docs/limits.md` on what the commands for pretrained models take.

use std::fs::File;

use gannet::Result;
use gannet::io::{Gguf, GgufNote};
use gannet::models::{Audio, Tokenizer};

use crate::{Folder, assert_refused};

#[test]
fn texts_are_bounded() {
    let folder = Folder::with_model("llama");
    let sparse = |name: &str, len: u64| File::create(folder.at(name)).unwrap().set_len(len).unwrap();
    sparse("long.txt", (16 << 20) + 1);
    folder.refuses("perplexity model long.txt", "limit of 16 MiB");
    for command in ["generate model", "chat model"] {
        let piped = File::open(folder.at("long.txt")).unwrap();
        assert_refused(folder.command(command).stdin(piped), "standard input: it is longer than 16777216 bytes");
    }
    sparse("longer.txt", (1 << 30) + 1);
    folder.refuses("embed model longer.txt --out vectors.npy", "limit of 1 GiB");
    sparse("model/chat_template.jinja", (64 << 20) + 1);
    folder.refuses("chat model", "limit of 64 MiB");
}

#[test]
fn every_number_has_a_range() {
    let folder = Folder::new();
    for (arguments, range) in [
        ("generate model --repetition-penalty 101", "0.01 to 100"),
        ("finetune model data --alpha 1000001", "to 1000000"),
        ("finetune model data --rate 11", "to 10"),
        ("finetune model data --batch 1048577", "to 1048576"),
        ("finetune model data --length 16777217", "to 16777216"),
        ("finetune model data --held-out 0.95", "to 0.9"),
        ("finetune model data --steps 1099511627777", "to 1099511627776"),
        ("finetune model data --save-every 1099511627777", "to 1099511627776"),
    ] {
        folder.refuses(arguments, &format!("{range}\n"));
    }
}

#[test]
fn a_sample_rate_is_bounded() {
    assert!(Audio::from_samples(&[0.0], 1000).is_ok());
    for rate in [999, 768_001] {
        assert!(Audio::from_samples(&[0.0], rate).unwrap_err().message().contains("1000..=768000"));
    }
}

#[test]
fn a_sentencepiece_token_has_128_bytes() -> Result<()> {
    let folder = Folder::new();
    let load_with_piece = |len: usize| {
        let tokens = ["<unk>", "<s>", "</s>", &"a".repeat(len)].map(|token| GgufNote::Text(token.into()));
        let mut file = Gguf::default();
        file.notes.insert("tokenizer.ggml.model".into(), GgufNote::Text("llama".into()));
        file.notes.insert("tokenizer.ggml.tokens".into(), GgufNote::List(tokens.into()));
        file.notes.insert("tokenizer.ggml.scores".into(), GgufNote::List(vec![GgufNote::F32(0.0); 4]));
        file.save(folder.at("file"))?;
        Tokenizer::load(folder.at("file"))
    };
    load_with_piece(128)?;
    assert!(load_with_piece(129).unwrap_err().message().contains("over 128 bytes"));
    Ok(())
}
