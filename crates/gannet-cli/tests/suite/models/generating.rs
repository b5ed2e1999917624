//! Batches, long prompts and conversations.

use gannet::models::{GenerationOptions, LanguageModel, Message, Prompt};
use gannet::{Dtype, Result, Tensor};

use crate::Folder;

const PROMPTS: [&str; 5] = ["A gannet", "d", "dives into the sea from thirty metres", "", "日本"];

#[test]
fn a_text_is_the_same_alone_and_among_others_that_join_and_leave() -> Result<()> {
    for (family, precision) in [("gpt2", None), ("mistral", None), ("gemma3_text", Some(Dtype::BF16))] {
        let mut model = LanguageModel::load(Folder::with_model(family).model())?;
        model.precision = precision;
        let options =
            |index: usize| GenerationOptions::default().temperature(0.5).seed(index as u64).max_tokens(9 - index);
        let (mut batch, mut together) = (model.batch(3)?, vec![Vec::new(); PROMPTS.len() + 1]);
        for (index, prompt) in PROMPTS.into_iter().enumerate() {
            assert_eq!(batch.add(prompt, &options(index))?, index);
            let piece = batch.next().unwrap()?;
            together[piece.id].extend(piece.token);
        }
        let given_up = batch.add("never mind", &GenerationOptions::greedy())?;
        batch.cancel(given_up);
        batch.try_for_each(|piece| piece.map(|piece| together[piece.id].extend(piece.token)))?;
        for (index, prompt) in PROMPTS.into_iter().enumerate() {
            assert_eq!(together[index], model.generate(prompt, &options(index))?.tokens, "{family}: {prompt}");
        }
        assert!(together[given_up].is_empty());
    }
    Ok(())
}

#[test]
fn a_long_prompt_goes_in_pieces_into_a_cache_that_grows() -> Result<()> {
    for family in ["gemma3_text", "mistral"] {
        let model = LanguageModel::load(Folder::with_model(family).model())?;
        let prompt: Vec<u32> = (0..600).map(|index| 3 + index * index % 251).collect();
        let prompts = [Prompt::Tokens(&prompt[..126]), Prompt::Tokens(&prompt)];
        let completions = model.generate_all(prompts, &GenerationOptions::greedy().min_tokens(4).max_tokens(4))?;
        let whole = Tensor::from_vec([1, 600], prompt.iter().map(|&token| i64::from(token)).collect())?;
        assert_eq!(
            i64::from(completions[1].tokens[0]),
            model.decoder.forward(&whole)?.select(1, -1)?.argmax(1, false)?.item::<i64>()?
        );
        assert_eq!(
            completions[0],
            model.generate(prompts[0], &GenerationOptions::greedy().min_tokens(4).max_tokens(4))?
        );
    }
    Ok(())
}

#[test]
fn threads_share_a_model() -> Result<()> {
    let model = LanguageModel::load(Folder::with_model("llama").model())?;
    let generate = || model.generate("A gannet", &GenerationOptions::default().max_tokens(6));
    let [first, second] =
        std::thread::scope(|scope| [scope.spawn(generate), scope.spawn(generate)].map(|thread| thread.join().unwrap()));
    assert_eq!([first?, second?], [generate()?, generate()?]);
    Ok(())
}

#[test]
fn a_wrong_request_is_refused_when_it_is_added() -> Result<()> {
    let model = LanguageModel::load(Folder::with_model("gpt2").model())?;
    let (mut batch, plain) = (model.batch(2)?, GenerationOptions::default);
    for (prompt, options, cause) in [
        (Prompt::Tokens(&[259]), plain(), "token 259"),
        (Prompt::Tokens(&[3; 129]), plain(), "at most 128"),
        ("a".into(), plain().temperature(f64::NAN), "temperature is NaN"),
        ("a".into(), plain().top_k(0), "top_k of 0"),
        ("a".into(), plain().min_p(2.0), "min_p is 2"),
        ("a".into(), plain().repetition_penalty(0.0), "penalty is 0"),
        ("a".into(), plain().stop(""), "is empty"),
    ] {
        assert!(batch.add(prompt, &options).unwrap_err().message().contains(cause), "{cause}");
    }
    assert!(batch.next().is_none() && model.batch(0).is_err());
    Ok(())
}

#[test]
fn a_chat_replies_as_if_it_were_given_all_anew() -> Result<()> {
    let model = LanguageModel::load(Folder::with_model("qwen3").model())?;
    let options = GenerationOptions::greedy().max_tokens(5);
    let mut chat = model.chat(options.clone())?;
    chat.messages.push(Message::system("Be brief."));
    for turn in ["Hello", "And <|end|> then?", "Why?"] {
        let asked = [&chat.messages[..], &[Message::user(turn)]].concat();
        assert_eq!(chat.say(turn)?, model.generate(&asked[..], &options)?);
        // Neither a reply that is broken off nor one that is refused leaves a trace.
        assert!(
            chat.stream("Never mind", |_| Err(anyhow::anyhow!("stop"))).is_err()
                && chat.say(&"a".repeat(2000)).is_err()
        );
        chat.messages[0].content.push('!');
    }
    assert_eq!(chat.messages.len(), 7);
    Ok(())
}

#[test]
fn the_command_answers_a_piped_question_with_the_reply_alone() -> Result<()> {
    let folder = Folder::with_model("llama");
    // Only the lower-case letters are left, which any terminal shows as they are.
    let model = LanguageModel::load(folder.model())?;
    let others: Vec<_> = (0..259)
        .filter(|&token| !model.tokenizer.decode(&[token]).unwrap().starts_with(|c: char| c.is_ascii_lowercase()))
        .collect();
    folder.write_json("model/generation_config.json", serde_json::json!({"suppress_tokens": others}));
    let asked = [Message::system("Brief"), Message::user("Two\nlines")];
    let expected =
        LanguageModel::load(folder.model())?.generate(&asked[..], &GenerationOptions::greedy().max_tokens(7))?.text;
    let [reply, notes] = folder.pipe("chat model --system Brief --temperature 0 --tokens 7", "Two\nlines\n");
    assert!(expected.len() == 7 && reply == expected + "\n" && notes.contains("tokens/s"), "{reply}{notes}");
    folder.refuses("chat model", "no question");
    folder.write("model/tokenizer_config.json", "{}");
    folder.refuses("chat model", "no chat template");
    Ok(())
}

#[test]
fn a_model_is_not_saved_beside_another_models_settings() -> Result<()> {
    let folder = Folder::with_model("llama");
    let model = LanguageModel::load(folder.model())?;
    for name in ["chat_template.jinja", "generation_config.json", "added_tokens.json"] {
        let stale = Folder::new();
        stale.write(name, "{}");
        assert!(model.save(stale.0.path()).unwrap_err().message().contains(name));
        assert!(!stale.at("model.safetensors").exists());
    }
    // Its own earlier files are no obstacle.
    model.save(folder.at("copy"))?;
    model.save(folder.at("copy"))
}
