//! Sentence embeddings.

use gannet_core::autograd::no_grad;
use gannet_core::ir::dense_shape;
use gannet_core::{Device, Dtype, ErrorKind, Result, Tensor, with_default_device};
use gannet_graph::compile;
use serde_json::{Value, json};

use super::pooling::Pooling;
use super::{Encoder, Head, load};
use crate::block::Activation;
use crate::config::{Config, read_json};
use crate::errors::fault;
use crate::hub::Files;
use crate::nn::{Linear, Module};
use crate::tokenizer::Row;
use crate::weights::Weights;
use crate::{Source, Tokenizer};

const MODULES: &str = "modules.json";
/// The tokens of one pass, padding included: enough for full speed, and little memory.
const BATCH_TOKENS: usize = 2048;
/// The texts that are sorted by their lengths together, and so the most whose tokens are held.
const SORTED_TEXTS: usize = 4096;

/// A model that gives each text one vector, for semantic search: an [`Encoder`] with the pooling, further layers and
/// normalising that its files for sentence-transformers ask for. One without those files takes the mean of its tokens.
#[derive(Debug, Module)]
#[non_exhaustive]
pub struct Embedder {
    /// The network.
    pub encoder: Encoder,
    /// The tokenizer.
    #[module(skip)]
    pub tokenizer: Tokenizer,
    /// Where a text is cut off.
    pub max_tokens: usize,
    /// What is put before each text: at first the model's default prompt, which is mostly empty.
    pub prompt: String,
    lowers_case: bool,
    #[module(skip)]
    pooling: Vec<Pooling>,
    steps: Vec<Step>,
}

/// What follows the pooling.
#[derive(Debug, Module)]
enum Step {
    Dense {
        #[module(rename = "")]
        linear: Linear,
        #[module(skip)]
        activation: Activation,
    },
    Normalise,
}

impl Embedder {
    /// Loads a model.
    pub fn load(source: impl Into<Source>) -> Result<Self> {
        source.into().read("Embedder::load", Self::read)
    }

    fn read(files: &Files) -> Result<Self> {
        load::configuration(files)?;
        let tokenizer = Tokenizer::read(files)?;
        let own = files.config_or_empty("sentence_bert_config.json")?;
        let prompt = default_prompt(&files.config_or_empty("config_sentence_transformers.json")?)?;
        let (pooling, steps) = read_modules(files, !prompt.is_empty())?;
        let encoder = load::read(files, Some((Head::None, &[])))?;
        let tokenizer_limit = tokenizer.max_length()?.unwrap_or(usize::MAX);
        let max_tokens = own.count("max_seq_length")?.unwrap_or(tokenizer_limit).min(encoder.context());
        Ok(Self {
            encoder,
            tokenizer,
            max_tokens,
            prompt,
            lowers_case: own.flag("do_lower_case", false)?,
            pooling,
            steps,
        })
    }

    /// The vectors, `[batch, width]`, for the tensors of an [`Encoded`](crate::Encoded). This is what is trained or exported.
    pub fn forward(&self, tokens: &Tensor, attention_mask: &Tensor) -> Result<Tensor> {
        let hidden = self.encoder.hidden(tokens, attention_mask, None)?;
        let parts = self.pooling.iter().map(|mode| mode.apply(&hidden, attention_mask)).collect::<Result<Vec<_>>>()?;
        self.steps.iter().try_fold(Tensor::cat(&parts.iter().collect::<Vec<_>>(), 1)?, |x, step| match step {
            Step::Dense { linear, activation } => activation(&linear.forward(&x)?),
            // The floor is that of PyTorch's `normalize`.
            Step::Normalise => x.div(&x.norm(Some(&[1]), true, 2.0)?.clamp(1e-12, f64::INFINITY)?),
        })
    }

    /// A row of `f32` for each of `texts`, on the CPU.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Tensor> {
        self.embed_with_progress(texts, |_| ())
    }

    /// [`Self::embed`], which tells `report` how many texts are done.
    pub fn embed_with_progress(&self, texts: &[impl AsRef<str>], mut report: impl FnMut(usize)) -> Result<Tensor> {
        self.embed_all(&texts.iter().map(AsRef::as_ref).collect::<Vec<_>>(), &mut report)
    }

    fn embed_all(&self, texts: &[&str], report: &mut dyn FnMut(usize)) -> Result<Tensor> {
        let pass = compile(|inputs| Ok(vec![no_grad(|| self.forward(inputs[0], inputs[1]))?.cast(Dtype::F32)?]));
        let width = self.width();
        let mut vectors = with_default_device(Device::Cpu, || Tensor::zeros(&[texts.len(), width], Dtype::F32))?;
        let all = vectors.as_mut_slice::<f32>()?;
        let mut done = 0;
        for (group, texts) in texts.chunks(SORTED_TEXTS).enumerate() {
            let rows = texts.iter().zip(group * SORTED_TEXTS..).map(|(text, place)| Ok((self.row(text)?, place)));
            let mut rows = rows.collect::<Result<Vec<_>>>()?;
            // Texts of like lengths need little padding.
            rows.sort_by_key(|(row, _)| row.tokens.len());
            while let Some((longest, _)) = rows.last() {
                let count = (BATCH_TOKENS / longest.tokens.len().max(1)).clamp(1, rows.len());
                let (batch, places): (Vec<_>, Vec<_>) = rows.split_off(rows.len() - count).into_iter().unzip();
                let found = with_default_device(self.encoder.device(), || {
                    let encoded = self.tokenizer.padded(&batch)?;
                    pass.call(&[&encoded.tokens, &encoded.attention_mask])?[0].to_vec::<f32>()
                })?;
                for (vector, place) in found.chunks(width).zip(places) {
                    all[place * width..][..width].copy_from_slice(vector);
                }
                done += count;
                report(done);
            }
        }
        Ok(vectors)
    }

    fn row(&self, text: &str) -> Result<Row> {
        let text = format!("{}{text}", self.prompt);
        self.tokenizer.row(&if self.lowers_case { text.to_lowercase() } else { text }, None, self.max_tokens)
    }

    fn width(&self) -> usize {
        let outputs = |step: &Step| match step {
            Step::Dense { linear, .. } => dense_shape(&linear.weight).last().copied(),
            Step::Normalise => None,
        };
        self.steps.iter().rev().find_map(outputs).unwrap_or(self.encoder.width() * self.pooling.len())
    }
}

fn default_prompt(config: &Config) -> Result<String> {
    config.refuse_other_than(&json!({"model_type": "SentenceTransformer", "truncate_dim": null}))?;
    let Some(name) = config.text("default_prompt_name")? else { return Ok(String::new()) };
    let prompt = config.value("prompts").and_then(|prompts| prompts.get(name)?.as_str());
    prompt.map(String::from).ok_or_else(|| config.error(&format!("its prompts lack the default one, {name:?}")))
}

/// The pooling, and the steps after it.
fn read_modules(files: &Files, has_prompt: bool) -> Result<(Vec<Pooling>, Vec<Step>)> {
    let Some(path) = files.find(MODULES)? else {
        // If that file only was not downloaded, the mean would be a wrong answer.
        return if files.surely_lacks(MODULES)? {
            Ok((vec![Pooling::Mean], Vec::new()))
        } else {
            Err(files.lack(MODULES))
        };
    };
    let listed = read_json(&path)?;
    let described = |module: &Value| {
        let kind = module["type"].as_str().filter(|kind| kind.starts_with("sentence_transformers."))?;
        Some((kind.rsplit('.').next()?.to_owned(), module["path"].as_str()?.to_owned()))
    };
    let modules: Option<Vec<_>> = listed.as_array().and_then(|modules| modules.iter().map(described).collect());
    let refusal = |cause: String| fault(ErrorKind::Unsupported, &path, cause);
    let (pooling, rest) = match modules.as_deref() {
        Some([(first, root), (second, pooling), rest @ ..])
            if [first, root, second] == ["Transformer", "", "Pooling"] =>
        {
            (files.config(&format!("{pooling}/config.json"))?, rest)
        }
        _ => return Err(refusal("only sentence-transformers' own Transformer and then Pooling can be run".into())),
    };
    if has_prompt {
        pooling.refuse_other_than(&json!({"include_prompt": true}))?;
    }
    let step = |(kind, folder): &(String, String)| match &**kind {
        "Normalize" => Ok(Step::Normalise),
        "Dense" => read_dense(files, folder),
        _ => Err(refusal(format!("it lists a {kind}, and only Dense and Normalize can follow the pooling"))),
    };
    Ok((Pooling::read(&pooling)?, rest.iter().map(step).collect::<Result<_>>()?))
}

fn read_dense(files: &Files, folder: &str) -> Result<Step> {
    const TANH: &str = "torch.nn.modules.activation.Tanh";
    let config = files.config(&format!("{folder}/config.json"))?;
    let on_sentences = json!({"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"});
    config.refuse_other_than(&on_sentences)?;
    config.refuse_other_than(&json!({"use_residual": false}))?;
    let activation: Activation =
        match config.choice("activation_function", Some(TANH), &[TANH, "torch.nn.modules.linear.Identity"])? {
            TANH => Tensor::tanh,
            _ => |x| Ok(x.clone()),
        };
    let (archive, path) = files.weights(&format!("{folder}/"))?;
    let weights = Weights::new(archive, path)?;
    let sizes = [config.size("in_features", None)?, config.size("out_features", None)?];
    let linear = weights.linear("linear", sizes, config.flag("bias", true)?)?;
    weights.finish("")?;
    Ok(Step::Dense { linear, activation })
}
