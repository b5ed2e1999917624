//! gannet's side of `pretrained.py`, `finetune.py` and `quantized.py`. It answers each line of JSON with a line of JSON.

use gannet::io::{Archive, Gguf, load, save_npz};
use gannet::models::*;
use gannet::{Result, Tensor, no_grad};
use serde_json::{Value, json};

fn main() -> Result<()> {
    for line in std::io::stdin().lines().map_while(|line| line.ok()) {
        let request: Value = serde_json::from_str(&line).expect("the scripts send JSON");
        println!("{}", answer(&request).unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}

fn text<'a>(request: &'a Value, key: &str) -> &'a str {
    request[key].as_str().unwrap_or_default()
}

fn list<'a>(request: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    request[key].as_array().into_iter().flatten()
}

/// Tensors come and go in the file that the request names as `arrays`.
fn answer(request: &Value) -> Result<Value> {
    match text(request, "kind") {
        "finetune" => finetune(request),
        "blocks" => blocks(request),
        "save_gguf" => {
            LanguageModel::load(text(request, "model"))?.save_gguf(text(request, "copy"), None).map(|()| json!({}))
        }
        "tokens" => {
            let tokenizer = Tokenizer::load(text(request, "model"))?;
            let tokens = list(request, "texts").map(|text| tokenizer.encode(text.as_str().unwrap_or_default()));
            Ok(json!({"tokens": tokens.collect::<Result<Vec<_>>>()?}))
        }
        _ => on_arrays(request),
    }
}

/// Writes a file's quantised matrices again, and as floats.
fn blocks(request: &Value) -> Result<Value> {
    let file = Gguf::load(text(request, "model"))?;
    file.save(text(request, "copy"))?;
    let floats = file.weights.quantized.iter().map(|(name, matrix)| Ok((name, matrix.dequantize()?)));
    save_npz(text(request, "arrays"), &floats.collect::<Result<Archive>>()?).map(|()| json!({}))
}

fn on_arrays(request: &Value) -> Result<Value> {
    let (inputs, mut outputs) = (load(text(request, "arrays"))?, Archive::default());
    let mut give = |name: &str, tensor: Tensor| drop(outputs.tensors.insert(name.into(), tensor));
    let answer = no_grad(|| match text(request, "kind") {
        "language" => language(request, &inputs, &mut give),
        "encoder" => encoder(request, &mut give),
        "embedder" => {
            let texts: Vec<_> = list(request, "texts").filter_map(Value::as_str).collect();
            give("vectors", Embedder::load(text(request, "model"))?.embed(&texts)?);
            Ok(json!({}))
        }
        "image" => {
            let model = ImageModel::load(text(request, "model"))?;
            give("prepared", model.preprocess(inputs.tensor("picture")?)?);
            give("logits", model.forward(inputs.tensor("pixels")?)?);
            Ok(json!({}))
        }
        _ => speech(request, &inputs, &mut give),
    })?;
    save_npz(text(request, "arrays"), &outputs)?;
    Ok(answer)
}

fn language(request: &Value, inputs: &Archive, give: &mut dyn FnMut(&str, Tensor)) -> Result<Value> {
    let (model, tokens) = (LanguageModel::load(text(request, "model"))?, inputs.tensor("tokens")?);
    give("logits", model.decoder.forward(tokens)?);
    let [batch, length] = tokens.dims()?;
    let caches = model.decoder.caches(batch, length, gannet::Dtype::F32)?;
    let mut steps = vec![model.decoder.forward_cached(&tokens.narrow(1, 0, length / 2)?, &caches)?];
    for position in length / 2..length {
        steps.push(model.decoder.forward_cached(&tokens.narrow(1, position, 1)?, &caches)?);
    }
    give("cached_logits", Tensor::stack(&steps.iter().collect::<Vec<_>>(), 1)?);

    let message = |entry: &Value| Message { role: text(entry, "role").into(), content: text(entry, "content").into() };
    let conversations: Vec<Vec<_>> =
        list(request, "chats").map(|chat| list(chat, "messages").map(message).collect()).collect();
    let texts = list(request, "texts").filter_map(Value::as_str).map(Prompt::Text);
    let prompts: Vec<_> = texts.chain(conversations.iter().map(|messages| Prompt::Messages(messages))).collect();
    let options = GenerationOptions::greedy().max_tokens(request["count"].as_u64().map(|count| count as usize));
    let alone =
        prompts.iter().map(|&prompt| Ok(model.generate(prompt, &options)?.tokens)).collect::<Result<Vec<_>>>()?;
    let together: Vec<_> =
        model.generate_all(prompts, &options)?.into_iter().map(|completion| completion.tokens).collect();
    let chats =
        conversations.iter().map(|messages| model.tokenizer.encode_chat(messages)).collect::<Result<Vec<_>>>()?;
    Ok(json!({"alone": alone, "together": together, "chat_tokens": chats}))
}

fn encoder(request: &Value, give: &mut dyn FnMut(&str, Tensor)) -> Result<Value> {
    let (model, tokenizer) = (Encoder::load(text(request, "model"))?, Tokenizer::load(text(request, "model"))?);
    let pairs: Vec<_> =
        list(request, "pairs").map(|pair| [0, 1].map(|at| pair[at].as_str().unwrap_or_default())).collect();
    let Encoded { tokens, attention_mask, types, .. } = tokenizer.encode_pairs(&pairs, 24)?;
    give("output", model.forward(&tokens, &attention_mask, Some(&types))?);
    give("tokens", tokens);
    Ok(json!({"labels": model.labels()}))
}

fn speech(request: &Value, inputs: &Archive, give: &mut dyn FnMut(&str, Tensor)) -> Result<Value> {
    let (transcriber, audio) = (Transcriber::load(text(request, "model"))?, Audio::read(text(request, "audio"))?);
    give("features", transcriber.features(&audio)?);
    give("logits", transcriber.whisper.forward(inputs.tensor("window")?, inputs.tensor("tokens")?)?);
    let transcript = transcriber.transcribe(&audio, &TranscriptionOptions::default())?;
    let starts: Vec<_> = transcript.segments.iter().map(|segment| (segment.start * 100.0).round() as u64).collect();
    Ok(json!({"text": transcript.text, "starts": starts}))
}

/// Saves the model before and after a run, and gives each step's loss and seconds.
fn finetune(request: &Value) -> Result<Value> {
    let length = request["length"].as_u64().map(|length| length as usize);
    let options = FineTuningOptions::default().shuffle(false).steps(request["steps"].as_u64()).length(length);
    let mut tuning = FineTuning::new(LanguageModel::load(text(request, "model"))?, text(request, "data"), options)?;
    tuning.model().save(text(request, "before"))?;
    let first_held_out = tuning.held_out_loss()?;
    let (mut losses, mut seconds) = (Vec::new(), Vec::new());
    for _ in 0..tuning.steps() {
        let start = std::time::Instant::now();
        losses.push(tuning.step()?.0);
        seconds.push(start.elapsed().as_secs_f64());
    }
    tuning.model().save(text(request, "after"))?;
    Ok(
        json!({"losses": losses, "seconds": seconds, "first_held_out": first_held_out, "held_out": tuning.held_out_loss()?}),
    )
}
