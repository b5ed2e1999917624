//! Fine-tuning a language model.

use gannet::io::load;
use gannet::models::{FineTuning, FineTuningOptions, LanguageModel, Message};
use gannet::nn::Module;
use gannet::{Dtype, Reduce, Result, Tensor};
use serde_json::json;

use super::distance;
use crate::Folder;

fn conversation(turns: &[&str]) -> String {
    let message =
        |(index, content)| json!({"role": if index % 2 == 0 { "user" } else { "assistant" }, "content": content});
    json!({"messages": turns.iter().enumerate().map(message).collect::<Vec<_>>()}).to_string() + "\n"
}

fn with_data(family: &str) -> Folder {
    let folder = Folder::with_model(family);
    folder.write(
        "chats.jsonl",
        (0..10).map(|index| conversation(&[&"why".repeat(index % 3 + 1), "because"])).collect::<String>(),
    );
    folder
}

fn options() -> FineTuningOptions {
    FineTuningOptions::default().rank(2).learning_rate(0.03).steps(6)
}

fn tuning(folder: &Folder, options: FineTuningOptions) -> Result<FineTuning> {
    FineTuning::new(LanguageModel::load(folder.model())?, folder.at("chats.jsonl"), options)
}

/// The summed loss of `reply` and its end, after the `earlier` messages.
fn loss_of(model: &LanguageModel, earlier: &[Message], reply: &str) -> Result<f32> {
    let (prompt, reply) = (model.tokenizer.encode_chat(earlier)?, model.tokenizer.encode(&format!("{reply}<|end|>"))?);
    let tokens = Tensor::from_vec(
        [1, prompt.len() + reply.len()],
        prompt.iter().chain(&reply).map(|&token| i64::from(token)).collect(),
    )?;
    let logits = model.decoder.forward(&tokens)?.narrow(1, prompt.len() - 1, reply.len())?;
    logits.cross_entropy(&tokens.narrow(1, prompt.len(), reply.len())?, Reduce::Sum)?.item_f32()
}

#[test]
fn only_the_replies_and_their_ends_count() -> Result<()> {
    let folder = Folder::with_model("llama");
    folder.write("chats.jsonl", conversation(&["Hi <|end|>", "Ho", "Why?", "So."]));
    let earlier = [Message::user("Hi <|end|>"), Message::assistant("Ho"), Message::user("Why?")];
    // The second template marks the last question, so it writes the first one anew when more follows.
    let unstable = "{% for m in messages %}{% if loop.revindex <= 2 and m.role == 'user' %}LAST{% endif %}{{ m.content }}<|end|>{% endfor %}";
    for template in [super::TEMPLATE, unstable] {
        folder.write("model/chat_template.jinja", template);
        let mut tuning = tuning(&folder, options().held_out(0.0))?;
        let model = tuning.model();
        let expected = (loss_of(model, &earlier[..1], "Ho")? + loss_of(model, &earlier, "So.")?) / 7.0;
        assert!((tuning.step()?.0 - expected).abs() < 1e-4, "{template}");
    }
    Ok(())
}

#[test]
fn a_resumed_run_has_the_same_bits() -> Result<()> {
    // GPT-2 has dropout.
    for (family, rank, precision) in [("gpt2", 2, None), ("gpt2", 0, None), ("qwen3", 2, Some(Dtype::BF16))] {
        let folder = with_data(family);
        let start = || tuning(&folder, options().rank(rank).precision(precision));
        let (mut whole, mut resumed) = (start()?, start()?);
        let before = whole.held_out_loss()?;
        (0..2).try_for_each(|_| whole.step().map(drop))?;
        whole.save_checkpoint(folder.at("run"))?;
        resumed.resume(folder.at("run"))?;
        for _ in 2..6 {
            assert_eq!(resumed.step()?, whole.step()?, "{family}");
        }
        assert!(
            resumed.held_out_loss()? == whole.held_out_loss()?
                && whole.held_out_loss()? < before
                && whole.step().is_err()
        );
        let refusal = |mut other: FineTuning| other.resume(folder.at("run")).unwrap_err().to_string();
        assert!(refusal(tuning(&folder, options().batch_size(3))?).contains("its batch_size is 4"));
        folder.write("chats.jsonl", conversation(&["other", "data"]));
        assert!(refusal(start()?).contains("this data"));
    }
    Ok(())
}

#[test]
fn the_result_loads_as_adapters_or_merged() -> Result<()> {
    for family in ["gpt2", "gemma3_text"] {
        let (folder, tokens) = (with_data(family), Tensor::from_vec([1, 3], vec![5i64, 9, 7])?);
        let mut tuning = tuning(&folder, options())?;
        (0..3).try_for_each(|_| tuning.step().map(drop))?;
        let mut model = tuning.into_model();
        let trained = model.decoder.forward(&tokens)?;
        let reloaded = |name: &str| LanguageModel::load(folder.at(name))?.decoder.forward(&tokens);
        assert!(distance(&reloaded("model")?, &trained) > 0.01);
        model.save(folder.at("adapters"))?;
        assert!(distance(&reloaded("adapters")?, &trained) < 1e-5, "{family}");
        assert!(model.save(folder.model()).unwrap_err().message().contains("config.json"));
        model.unfreeze();
        assert!(model.save(folder.at("lossy")).unwrap_err().message().contains("merge them first"));
        model.decoder.merge_adapters()?;
        model.save(folder.at("merged"))?;
        assert!(distance(&reloaded("merged")?, &trained) < 1e-4, "{family}");
    }
    Ok(())
}

#[test]
fn a_bad_line_is_named_by_its_number() {
    let folder = with_data("llama");
    for (line, cause) in [
        ("{\"messages\": [", "it is not JSON"),
        ("{\"dialogue\": []}", "it has no list of \"messages\""),
        ("[{\"role\": \"user\", \"content\": \"a\"}]", "it has no message with the role \"assistant\""),
        ("[{\"role\": \"user\", \"content\": 7}]", "message 1 has no \"content\""),
        ("[{\"role\": \"assistant\", \"content\": \"a\", \"weight\": 0}]", "message 1 has a \"weight\""),
        ("[{\"role\": \"gpt\", \"content\": \"a\"}]", "message 1 has the role \"gpt\""),
    ] {
        folder.write("bad.jsonl", conversation(&["a", "b"]) + "\n" + line);
        folder.refuses("finetune model bad.jsonl", &format!("bad.jsonl: line 3: {cause}"));
    }
    folder.refuses("finetune model chats.jsonl --length 5", "no reply starts within the first 5 tokens");
    folder.refuses("finetune model chats.jsonl --length 1025", "sees from 1 to 1024");
    std::fs::File::create(folder.at("huge.txt")).unwrap().set_len((1 << 30) + 1).unwrap();
    folder.refuses("finetune model huge.txt", "longer than 1073741824 bytes");
    assert!(!folder.at("bad-tuned").exists());
}

#[test]
fn the_command_learns_a_text_and_never_writes_over_another_run() -> Result<()> {
    let folder = Folder::with_model("llama");
    folder.write("birds.txt", "gannets dive, ".repeat(30));
    let flags = "finetune model birds.txt --length 16 --rate 0.02";
    let [output, notes] = folder.pipe(&format!("{flags} --steps 8"), "");
    let number_after = |text: &str, start: &str| text.split(start).nth(1).unwrap()[..6].parse::<f32>().unwrap();
    assert!(
        number_after(&output, "val_loss ") < number_after(&notes, "held-out loss ") && notes.contains("tokens/s"),
        "{notes}"
    );
    folder.run("generate birds-tuned --prompt gannets --tokens 2");

    let first = folder.read("birds-tuned/adapter_model.safetensors");
    folder.refuses(&format!("{flags} --out birds-tuned"), "is in use");
    folder.refuses(&format!("{flags} --out model"), "is in use");
    folder.refuses("finetune model birds.txt --resume birds-tuned --rank 3", "its rank is 16");
    folder.run(&format!("{flags} --steps 1 --full --recompute"));
    assert!(load(folder.at("birds-tuned-2"))?.tensors.contains_key("lm_head.weight"));
    assert_eq!(folder.read("birds-tuned/adapter_model.safetensors"), first);
    assert!(folder.pipe("finetune model birds.txt --resume birds-tuned --steps 10", "")[1].contains("step 9/10"));
    assert_ne!(folder.read("birds-tuned/adapter_model.safetensors"), first);

    folder.run(&format!("{flags} --steps 1 --precision tf32 --out rounded"));
    folder.run("finetune model birds.txt --resume rounded --steps 2");
    folder.refuses("finetune model birds.txt --resume rounded --steps 3 --precision f32", "its tf32 is true");
    Ok(())
}

#[test]
fn a_checkpoint_gives_back_its_options_to_the_bit() -> Result<()> {
    let folder = with_data("llama");
    // Floats of 17 digits are what a reader of JSON may round otherwise.
    let exact = options().learning_rate(0.01 / 7.0).alpha(2f64.sqrt()).held_out(1.0 / 9.0).seed(u64::MAX);
    for options in [FineTuningOptions::default(), exact.length(50).shuffle(false).precision(Dtype::BF16)] {
        tuning(&folder, options.clone())?.save_checkpoint(folder.at("run"))?;
        assert_eq!(FineTuningOptions::from_checkpoint(folder.at("run"))?, options);
        tuning(&folder, options)?.resume(folder.at("run"))?;
    }
    Ok(())
}

#[test]
fn options_have_limits() {
    let folder = with_data("llama");
    for (options, cause) in [
        (options().rank((1 << 20) + 1), "not from 0 to 1048576"),
        (options().batch_size((1 << 20) + 1), "not from 1 to 1048576"),
        (options().held_out(1.0), "to under 1"),
        (options().precision(Dtype::F16), "not bf16"),
    ] {
        assert!(tuning(&folder, options).unwrap_err().message().contains(cause), "{cause}");
    }
    folder.refuses("finetune model chats.jsonl --rank 4097", "from 1 to 4096");
}
