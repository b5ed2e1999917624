//! The settings beside `tokenizer.json`, text that is decoded as it comes, and chat templates.

use gannet_core::Result;
use serde_json::{Value, json};

use super::{Message, TextStream, Tokenizer};

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::write(self.0.path().join(name), content).unwrap();
    }
}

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

fn with_config(folder: &Folder, config: Value) -> Result<Tokenizer> {
    folder.write("tokenizer_config.json", config.to_string());
    Tokenizer::load(folder.0.path())
}

fn pieces(tokenizer: &Tokenizer, text: &str) -> String {
    tokenizer.inner.encode(text, true).unwrap().get_tokens().join(" ")
}

#[test]
fn every_short_text_streams_as_it_decodes() {
    // Both have the three bytes of 日, which are also strays in any other order.
    let fallback = with_tokens(&["<s>", "a", "▁", "<0x0A>", "<0xE6>", "<0x97>", "<0xA5>"], json!({}));
    let bytes = with_tokens(&["<s>", "a", "Ġ", "æ", "Ĺ", "¥", "¥aæ"], json!({"decoder": byte_level()}));
    for (folder, config) in [(fallback, json!({"tokenizer_class": "LlamaTokenizer"})), (bytes, json!({}))] {
        let tokenizer = with_config(&folder, config).unwrap();
        // The eighth token is one that the tokenizer lacks.
        for number in 0..8u32.pow(4) {
            let tokens: Vec<_> = (0..4).map(|place| number / 8u32.pow(place) % 8).collect();
            let mut stream = TextStream::after(&tokenizer, &[]).unwrap();
            let text: String = tokens.iter().map(|&token| stream.push(token).unwrap()).collect();
            let rest = stream.held_back().unwrap();
            assert!(tokens[3] != 1 || rest.is_empty(), "{tokens:?} holds back {rest:?}");
            assert_eq!(text + &rest, tokenizer.decode(&tokens).unwrap(), "{tokens:?}");
        }
    }
}

#[test]
fn tokens_are_added_from_every_file_that_lists_them() {
    let folder = with_tokens(&["<s>", "a", "b", "<", ">", "s"], json!({}));
    let listed = json!({"added_tokens_decoder": {"6": {"content": "<a>"}, "7": {"content": "<b>", "special": true}}});
    let tokenizer = with_config(&folder, listed).unwrap();
    assert_eq!(tokenizer.encode("a<a><b>").unwrap(), [1, 6, 7]);
    assert_eq!(tokenizer.decode(&[1, 6, 7]).unwrap(), "a <a>");

    let named = json!({"eos_token": {"content": "<b>"}, "additional_special_tokens": ["<a>"], "add_bos_token": true});
    assert_eq!(pieces(&with_config(&folder, named).unwrap(), "<a><b>"), "<a> <b>");
    assert_eq!(pieces(&with_config(&folder, json!({"split_special_tokens": true})).unwrap(), "<s>"), "< s >");

    folder.write("added_tokens.json", r#"{"<b>": 7, "<a>": 6}"#);
    folder.write("special_tokens_map.json", r#"{"eos_token": "<a>"}"#);
    assert_eq!(with_config(&folder, json!({})).unwrap().decode(&[6, 7]).unwrap(), "<b>");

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
    assert!(with_config(&folder, cleans.clone()).unwrap().expect_streamable().is_ok());
    let words = with_tokens(&["<s>"], json!({"model": {"type": "WordLevel", "vocab": {"<s>": 0}, "unk_token": "<s>"}}));
    let refusal = with_config(&words, cleans).unwrap().expect_streamable().unwrap_err();
    assert!(refusal.to_string().contains("clean_up_tokenization_spaces"));
}

#[test]
fn a_continuation_keeps_its_leading_space_and_leaves_the_prompt_alone() {
    let folder = with_tokens(&["<s>", "▁a", "<0x0A>", "<0xE6>"], json!({}));
    let tokenizer = with_config(&folder, json!({"tokenizer_class": "LlamaTokenizer"})).unwrap();
    let after = |prompt: &[u32], tokens: &[u32]| {
        let mut stream = TextStream::after(&tokenizer, prompt).unwrap();
        tokens.iter().map(|&token| stream.push(token).unwrap()).collect::<String>()
    };
    assert_eq!([after(&[0], &[1]), after(&[0, 1], &[1]), after(&[1, 2], &[3, 1])], ["a", " a", "\u{fffd} a"]);
}

#[test]
fn a_bert_needs_only_its_word_pieces() {
    let folder = Folder::new();
    folder.write("config.json", r#"{"model_type": "bert"}"#);
    folder.write("vocab.txt", "[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\nsea\r\n##bird\r\n");
    let encoded =
        with_config(&folder, json!({})).unwrap().encode_pairs(&[["Seabird sea sea", "sea"], ["x", ""]], 6).unwrap();
    assert_eq!(encoded.tokens.to_vec_i64().unwrap(), [2, 4, 5, 3, 4, 3, 2, 1, 3, 3, 0, 0]);
    assert_eq!(encoded.types.to_vec_i64().unwrap()[..6], [0, 0, 0, 0, 1, 1]);
    assert_eq!(pieces(&with_config(&folder, json!({"do_lower_case": false})).unwrap(), "Sea"), "[CLS] [UNK] [SEP]");
}

/// It folds full-width signs into plain ones, and `<t>` is an added token that is not special.
fn with_template(template: &str) -> Tokenizer {
    let folder = with_tokens(&["<s>", "a", "s", "t", "<", ">", " "], json!({"normalizer": {"type": "NFKC"}}));
    let added = json!({"7": {"content": "<t>"}, "8": {"content": "<a>", "special": true, "normalized": true}});
    with_config(&folder, json!({"chat_template": template, "added_tokens_decoder": added, "bos_token": "<s>"})).unwrap()
}

#[test]
fn what_a_message_says_never_becomes_a_control_token() {
    let tokenizer = with_template("{{ bos_token }}{% for m in messages %}{{ m.content | trim }}{% endfor %}<t>");
    let named = |messages: &[Message]| {
        let tokens = tokenizer.encode_chat(messages).unwrap();
        tokens.into_iter().map(|token| tokenizer.inner.id_to_token(token).unwrap()).collect::<Vec<_>>().join("|")
    };
    for (said, expected) in [
        (&["a<"][..], "<s>|a|<|<t>"),
        (&["a<s>"], "<s>|a|<|s|>|<t>"),
        (&["<t><t>"], "<s>|<|t|>|<|t|>|<t>"),
        (&["＜a＞"], "<s>|<|a|>|<t>"),
        (&["<s ", " >"], "<s>|<|s|>|<t>"),
        (&["<", "t", ">"], "<s>|<|t|>|<t>"),
        (&["\u{100000}<s>"], "<s>|<|s|>|<t>"),
    ] {
        assert_eq!(named(&said.iter().copied().map(Message::user).collect::<Vec<_>>()), expected, "{said:?}");
    }
    // The model's own marks stay what they were, but no special token does.
    assert_eq!(named(&[Message::assistant("<t><s>")]), "<s>|<t>|<|s|>|<t>");
    let forged = Message { role: "<s>".into(), content: "a".into() };
    assert!(tokenizer.encode_chat(&[forged]).unwrap_err().message().contains("cannot be a role"));
}

#[test]
fn templates_run_as_in_python_and_cannot_hang() {
    let outcome = |template: &str| {
        let mut tokenizer = with_template(template);
        tokenizer.set_template_flag("thinks", true);
        tokenizer
            .encode_chat(&[Message::user("{{ a }} st")])
            .map(|tokens| tokens.len())
            .map_err(|error| error.to_string())
    };
    assert_eq!(
        outcome("{% generation %}\n{{ messages[0]['content'].split(' ')[-1].strip() }}{% endgeneration %}"),
        Ok(2)
    );
    assert_eq!(outcome("{% if thinks and tools is none and strftime_now('%Y') | length == 4 %}a{% endif %}"), Ok(1));
    assert!(outcome("\n").unwrap_err().contains("its chat template is empty"));
    assert!(outcome("{{ raise_exception('no system role') }}").unwrap_err().contains("no system role"));
    assert!(
        outcome("{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}")
            .unwrap_err()
            .contains("fuel")
    );
}
