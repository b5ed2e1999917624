//! `gannet::models` and its commands, on tiny models. Nothing here reaches beyond this machine.
//!
//! `tools/parity/tiny_models.py` writes the folder `tiny`: random models, each with the outputs that transformers gives.

mod downloads;
mod embedding;
mod families;
mod finetuning;
mod generating;
mod gguf;
mod limits;
mod loading;
mod settings;
mod speech;

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use gannet::{Dtype, Tensor};
use serde_json::{Value, json};

use crate::Folder;

const TEMPLATE: &str = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}\
                        {% if add_generation_prompt %}<|start|>assistant\n{% endif %}";

fn tiny(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/suite/tiny").join(name)
}

/// The largest difference.
#[track_caller]
fn distance(a: &Tensor, b: &Tensor) -> f32 {
    assert_eq!(a.shape(), b.shape());
    let on_cpu = |x: &Tensor| x.detach().to(gannet::Device::Cpu)?.cast(Dtype::F32);
    on_cpu(a).unwrap().sub(&on_cpu(b).unwrap()).and_then(|difference| difference.abs()?.max_all()?.item_f32()).unwrap()
}

impl Folder {
    /// One with a tiny model of this family in `model`, whose tokens are bytes and which has a chat template.
    fn with_model(family: &str) -> Self {
        let folder = Self::new();
        fs::create_dir(folder.model()).unwrap();
        for source in [tiny(family).join("config.json"), tiny(family).join("model.safetensors"), tiny("tokenizer.json")]
        {
            folder.write(&format!("model/{}", source.file_name().unwrap().display()), fs::read(&source).unwrap());
        }
        let config = json!({"chat_template": TEMPLATE, "eos_token": "<|end|>", "pad_token": "<|pad|>"});
        folder.write_json("model/tokenizer_config.json", config);
        folder
    }

    fn model(&self) -> PathBuf {
        self.at("model")
    }

    fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write_json(&self, name: &str, value: Value) {
        fs::create_dir_all(self.at(name).parent().unwrap()).unwrap();
        self.write(name, value.to_string());
    }

    /// Standard output and standard error of a run that must succeed on this `input`.
    #[track_caller]
    fn pipe(&self, arguments: &str, input: &str) -> [String; 2] {
        let mut command = self.command(arguments);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        // It need not read it.
        let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
        let output = child.wait_with_output().unwrap();
        let texts = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{arguments}: {}", texts[1]);
        texts
    }
}
