//! The settings beside `tokenizer.json`, and text that is decoded as it comes.

use gannet_cli::{TextStream, hub};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::Folder;

/// A folder with a tokenizer of these `tokens`, of which the first is special, and with these further `parts`.
fn with_tokens(tokens: &[&str], parts: Value) -> Folder {
    let vocabulary: Value = tokens.iter().copied().zip(0..).collect();
    let special = json!({
        "id": 0, "content": tokens[0], "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let model = json!({"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": true});
    let mut tokenizer = json!({"model": model, "added_tokens": [special]});
    tokenizer.as_object_mut().unwrap().extend(parts.as_object().unwrap().clone());
    let folder = Folder::new();
    folder.write("tokenizer.json", tokenizer.to_string());
    folder
}

fn byte_level() -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true})
}

fn with_config(folder: &Folder, config: Value) -> anyhow::Result<Tokenizer> {
    folder.write("tokenizer_config.json", config.to_string());
    hub::tokenizer(folder.0.path())
}

fn pieces(tokenizer: &Tokenizer, text: &str) -> String {
    tokenizer.encode(text, true).unwrap().get_tokens().join(" ")
}

#[test]
fn every_short_text_streams_as_it_decodes() {
    // Both have the three bytes of 日, which are also strays in any other order.
    let fallback = with_tokens(&["<s>", "a", "▁", "<0x0A>", "<0xE6>", "<0x97>", "<0xA5>"], json!({}));
    let bytes = with_tokens(&["<s>", "a", "Ġ", "æ", "Ĺ", "¥", "¥aæ"], json!({"decoder": byte_level()}));
    for (folder, config) in [(fallback, json!({"tokenizer_class": "LlamaTokenizer"})), (bytes, json!({}))] {
        let tokenizer = with_config(&folder, config).unwrap();
        // The eighth token is one that the tokenizer lacks.
        for number in 0..8u32.pow(5) {
            let tokens: Vec<_> = (0..5).map(|place| number / 8u32.pow(place) % 8).collect();
            let (given, generated) = tokens.split_at(number as usize % 3);
            let prompt = tokenizer.decode(given, true).unwrap();
            let mut stream = TextStream::new(&tokenizer, folder.0.path()).unwrap();
            let mut text = stream.start(&prompt, given).unwrap().to_owned();
            text.extend(generated.iter().map(|&token| stream.push(token).unwrap()));
            let rest = stream.held_back().unwrap();
            assert!(tokens[4] != 1 || rest.is_empty(), "{tokens:?} holds back {rest:?}");
            assert_eq!(text + &rest, tokenizer.decode(&tokens, true).unwrap(), "{tokens:?}");
        }
    }
}

#[test]
fn tokens_are_added_from_every_file_that_lists_them() {
    let folder = with_tokens(&["<s>", "a", "b", "<", ">", "s"], json!({}));
    let listed = json!({"added_tokens_decoder": {"6": {"content": "<a>"}, "7": {"content": "<b>", "special": true}}});
    let tokenizer = with_config(&folder, listed).unwrap();
    assert_eq!(tokenizer.encode("a<a><b>", true).unwrap().get_ids(), [1, 6, 7]);
    assert_eq!(tokenizer.decode(&[1, 6, 7], true).unwrap(), "a <a>");

    let named = json!({"eos_token": {"content": "<b>"}, "additional_special_tokens": ["<a>"], "add_bos_token": true});
    assert_eq!(pieces(&with_config(&folder, named).unwrap(), "<a><b>"), "<a> <b>");
    assert_eq!(pieces(&with_config(&folder, json!({"split_special_tokens": true})).unwrap(), "<s>"), "< s >");

    folder.write("added_tokens.json", r#"{"<b>": 7, "<a>": 6}"#);
    folder.write("special_tokens_map.json", r#"{"eos_token": "<a>"}"#);
    assert_eq!(with_config(&folder, json!({})).unwrap().decode(&[6, 7], true).unwrap(), "<b>");

    let misplaced = with_config(&folder, json!({"added_tokens_decoder": {"9": {"content": "<a>"}}}));
    assert!(misplaced.unwrap_err().to_string().contains("\"<a>\" cannot have the number 9"));
}

#[test]
fn the_class_decides_on_leading_spaces() {
    let folder = with_tokens(&["<s>", "a", "▁"], json!({"normalizer": {"type": "Prepend", "prepend": "▁"}}));
    for (config, expected) in [
        (json!({"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": false}), "▁ a <s> ▁ a"),
        (json!({"tokenizer_class": "LlamaTokenizer"}), "▁ a <s> a"),
        (json!({"tokenizer_class": "LlamaTokenizerFast", "legacy": true}), "▁ a <s> ▁ a"),
        (json!({"tokenizer_class": "LlamaTokenizer", "add_prefix_space": false}), "a <s> a"),
    ] {
        assert_eq!(pieces(&with_config(&folder, config).unwrap(), "a<s>a"), expected);
    }
    let sequence = json!({"type": "Sequence", "pretokenizers": [byte_level()]});
    for pre_tokenizer in [byte_level(), sequence] {
        let folder = with_tokens(&["<s>", "a", "Ġ"], json!({"pre_tokenizer": pre_tokenizer}));
        for (class, expected) in [("GPT2Tokenizer", "Ġ a"), ("LlamaTokenizer", "a")] {
            let config = json!({"tokenizer_class": class, "add_prefix_space": true});
            assert_eq!(pieces(&with_config(&folder, config).unwrap(), "a"), expected);
        }
    }
}

#[test]
fn other_settings_are_refused_by_name() {
    let folder = with_tokens(&["<s>"], json!({}));
    let refusal = with_config(&folder, json!({"fix_mistral_regex": true})).unwrap_err();
    assert!(refusal.to_string().contains("fix_mistral_regex"));

    let cleans = json!({"clean_up_tokenization_spaces": true});
    assert!(TextStream::new(&with_config(&folder, cleans.clone()).unwrap(), folder.0.path()).is_ok());
    let words = with_tokens(&["<s>"], json!({"model": {"type": "WordLevel", "vocab": {"<s>": 0}, "unk_token": "<s>"}}));
    let refusal = TextStream::new(&with_config(&words, cleans).unwrap(), words.0.path()).err().unwrap();
    assert!(refusal.to_string().contains("clean_up_tokenization_spaces"));
}
