//! Sentence embeddings.

use gannet::io::{Archive, load_npy, save_safetensors};
use gannet::models::Embedder;
use gannet::{Dtype, Result, Tensor};
use serde_json::json;

use super::distance;
use crate::Folder;

const LINES: [&str; 4] =
    ["A gannet dives.", "", "Short", "A line that is far longer than the twenty tokens which count"];

fn with_modules(folder: &Folder, kinds: &[&str]) {
    let module = |kind: &&str| {
        let path = if *kind == "Transformer" { "" } else { kind };
        json!({"type": format!("sentence_transformers.models.{kind}"), "path": path})
    };
    folder.write_json("model/modules.json", kinds.iter().map(module).collect());
}

#[test]
fn each_pooling_is_that_of_the_texts_own_tokens() -> Result<()> {
    let folder = Folder::with_model("bert");
    let plain = Embedder::load(folder.model())?;
    let encoded = plain.tokenizer.encode_batch(&["Short"], 9)?;
    let hidden = plain.encoder.hidden(&encoded.tokens, &encoded.attention_mask, None)?.squeeze(0)?;
    let (sum, ranks) = (hidden.sum(Some(&[0]), false)?, Tensor::arange(1.0, 6.0, 1.0, Dtype::F32)?);
    assert!(distance(&plain.embed(&LINES)?.select(0, 2)?, &sum.div_scalar(5.0)?) < 1e-5);

    with_modules(&folder, &["Transformer", "Pooling"]);
    for (settings, expected) in [
        (json!({"pooling_mode_cls_token": true}), hidden.select(0, 0)?),
        (json!({"pooling_mode": "max"}), hidden.amax(0, false)?),
        (json!({"pooling_mode": "mean_sqrt_len_tokens"}), sum.div_scalar(5f64.sqrt())?),
        (json!({"pooling_mode": "weightedmean"}), ranks.matmul(&hidden)?.div_scalar(15.0)?),
        (
            json!({"pooling_mode": ["lasttoken", "cls"]}),
            Tensor::cat(&[&hidden.select(0, 4)?, &hidden.select(0, 0)?], 0)?,
        ),
    ] {
        folder.write_json("model/Pooling/config.json", settings.clone());
        assert!(
            distance(&Embedder::load(folder.model())?.embed(&LINES)?.select(0, 2)?, &expected) < 1e-5,
            "{settings}"
        );
    }

    with_modules(&folder, &["Transformer", "Pooling", "Dense", "Normalize"]);
    folder.write_json("model/Pooling/config.json", json!({"pooling_mode": "cls"}));
    folder.write_json("model/Dense/config.json", json!({"in_features": 8, "out_features": 8, "bias": false}));
    let weight = gannet::randn_f32(&[8, 8], 0)?;
    save_safetensors(
        folder.at("model/Dense/model.safetensors"),
        &Archive::from_iter([("linear.weight", weight.clone())]),
    )?;
    let dense = weight.matmul(&hidden.select(0, 0)?)?.tanh()?;
    assert!(
        distance(
            &Embedder::load(folder.model())?.embed(&["Short"])?.squeeze(0)?,
            &dense.div(&dense.norm(None, false, 2.0)?)?
        ) < 1e-5
    );
    with_modules(&folder, &["Transformer", "Pooling", "LSTM"]);
    assert!(Embedder::load(folder.model()).unwrap_err().message().contains("LSTM"));
    Ok(())
}

#[test]
fn the_command_writes_a_row_for_each_line_and_nothing_over_other_files() -> Result<()> {
    let folder = Folder::with_model("distilbert");
    folder.write_json("model/sentence_bert_config.json", json!({"max_seq_length": 20}));
    folder.write("lines.txt", format!("\u{feff}{}", LINES.join("\r\n")));
    assert!(folder.pipe("embed model lines.txt --out vectors.npy", "")[1].contains("lines/s"));
    let (vectors, embedder) = (load_npy(folder.at("vectors.npy"))?, Embedder::load(folder.model())?);
    for (row, line) in [(0, LINES[0]), (2, LINES[2]), (3, &LINES[3][..20])] {
        assert!(distance(&vectors.narrow(0, row, 1)?, &embedder.embed(&[line])?) < 1e-5, "{line}");
    }
    assert_eq!([vectors.shape(), embedder.embed(&LINES[..0])?.shape()], [[4, 8], [0, 8]]);
    folder.refuses("embed model lines.txt --out lines.txt", "would replace lines.txt");
    folder.write("latin.txt", b"fine\ncaf\xe9\n");
    folder.refuses("embed model latin.txt --out vectors.npy", "latin.txt: line 2 is not UTF-8");
    folder.write("zero.txt", "one\0two");
    folder.refuses("embed model zero.txt --out vectors.npy", "zero.txt: this is not text: it holds zero bytes");
    Ok(())
}

#[test]
fn a_text_is_cut_at_the_tokenizers_limit_however_that_is_written() -> Result<()> {
    let folder = Folder::with_model("bert");
    let load = |limit: serde_json::Value| {
        folder.write_json("model/tokenizer_config.json", json!({"model_max_length": limit}));
        Embedder::load(folder.model())
    };
    // The model has 40 positions.
    for (limit, expected) in [(json!(30), 30), (json!(30.0), 30), (json!(1e30), 40), (json!(null), 40)] {
        assert_eq!(load(limit)?.max_tokens, expected);
    }
    assert!(load(json!("30")).unwrap_err().message().contains("model_max_length is \"30\""));
    Ok(())
}
