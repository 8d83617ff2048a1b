//! From text to tokens: the answer's space, the BOS and EOS, added tokens, token ids and chat templates.

use serde_json::{Value, json};

use crate::common::*;

/// The tokens that `record` reads for a prompt.
fn tokens(desk: &Desk, flags: &str) -> Value {
    each(&desk.json(&format!("record --layers 0 {flags}"))["tokens"], "token")
}

fn item(desk: &Desk, prompt: &str, answer: &str, flags: &str) -> Value {
    desk.write("p.jsonl", json!({"prompt": prompt, "answer": answer}).to_string());
    desk.json(&format!("reach --programs p.jsonl {flags}"))["items"][0].clone()
}

#[test]
fn an_answer_gets_one_space_unless_told_otherwise_in_reach_and_in_patch() {
    let desk = Desk::new();
    let cases = [
        ("K =", "bear", "auto", " bear"),
        ("K =", " bear", "auto", " bear"),
        ("K = ", "bear", "auto", " bear"),
        ("K = ", " bear", "auto", " bear"),
        ("K =\n", "bear", "auto", "bear"),
        ("K =\n", "bear", "always", " bear"),
        ("K =", "bear", "never", "bear"),
        ("K = ", "bear", "never", " bear"),
    ];
    let joined = |tokens: &Value| list(tokens).iter().map(text).collect::<String>();
    for (prompt, answer, rule, scored) in cases {
        let flags = format!("--model @qwen3 --answer-space {rule}");
        assert_eq!(joined(&item(&desk, prompt, answer, &flags)["answer_tokens"]), scored, "{prompt:?} {rule}");
        let corrupt = prompt.replace('K', "T");
        let patch = format!("patch {flags} --clean '{prompt}' --corrupt '{corrupt}' --answer '{answer}' --foil egg");
        let pair = &desk.json(&patch)["pairs"][0];
        assert_eq!(joined(&pair["answer_tokens"]), scored, "{prompt:?} {rule}");
        assert_eq!(joined(&pair["tokens"]), prompt.trim_end_matches(' '));
    }
    let logprobs = |prompt: &str| item(&desk, prompt, "bear", "--model @qwen3")["logprobs"].clone();
    assert_eq!(logprobs("K = "), logprobs("K ="));
}

#[test]
fn a_prompt_starts_with_one_bos_or_none() {
    let desk = Desk::new();
    let (with, without) = (json!(["<s>", "K"]), json!(["K"]));
    assert_eq!(tokens(&desk, "--model @llama --prompt K"), with);
    assert_eq!(tokens(&desk, "--model @llama --prompt <s>K"), with);
    assert_eq!(tokens(&desk, "--model @llama --prompt K --bos never"), without);
    assert_eq!(tokens(&desk, "--model @gpt2 --prompt K"), without);
    assert_eq!(tokens(&desk, "--model @gpt2 --prompt K --bos always"), with);
    assert_eq!(tokens(&desk, "--model @gpt2 --prompt <s>K --bos always"), with);
}

#[test]
fn an_end_token_is_never_appended() {
    let desk = Desk::new();
    desk.copy("llama", "m");
    desk.edit_json("m/tokenizer.json", |tokenizer| {
        let parts = tokenizer["post_processor"]["single"].as_array_mut().unwrap();
        parts.push(parts[0].clone());
    });
    let patch = format!("patch {PAIR_FLAGS}");
    for command in ["lens --prompt K", "reach --n 2 --depths 2", "probe --data @inputs/statements.csv", &patch] {
        let [appending, plain] = ["m", "@llama"].map(|model| desk.json(&format!("{command} --model {model}")));
        assert_says(&appending["run"]["notes"].to_string(), &["AutoTokenizer would append"]);
        assert_eq!(figures(appending), figures(plain), "{command}");
    }
    assert_eq!(tokens(&desk, "--model m --prompt K"), json!(["<s>", "K"]));
}

#[test]
fn a_token_that_only_the_tokenizers_config_lists_is_one_token() {
    let desk = Desk::new();
    desk.copy("qwen3", "m");
    desk.edit_json("m/tokenizer.json", |tokenizer| {
        tokenizer["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id != 441);
    });
    let added = |id: &str| json!({"added_tokens_decoder": {id: {"content": "<think>", "special": false}}});
    desk.write("m/tokenizer_config.json", added("441").to_string());
    let read = desk.json("record --layers 0 --model m --prompt K<think>");
    assert_eq!((&read["tokens"][1]["id"], list(&read["tokens"]).len()), (&json!(441), 2));
    desk.write("m/tokenizer_config.json", added("500").to_string());
    desk.refuses("lens --model m --prompt K", &["tokenizer_config.json", "<think>", "500"]);
}

#[test]
fn token_ids_score_as_their_tokens_do() {
    let (desk, model) = (Desk::new(), model("qwen3"));
    let [bear, egg] = [" bear", " egg"].map(|word| model.tokenizer().answer_ids("K =", word).unwrap()[0]);
    let pair = "K = bear; print(K),K = egg; print(K)";
    let as_text = figures(desk.json(&format!("patch --model @qwen3 {PAIR_FLAGS}")));
    for names in ["answer_id,foil_id", "correct_idx,incorrect_idx"] {
        desk.write("ids.csv", format!("clean,corrupt,{names}\n{pair},{bear},{egg}\n"));
        assert_eq!(desk.json("patch --model @qwen3 --pairs ids.csv")["pairs"], as_text["pairs"]);
    }
    desk.write("ids.csv", format!("prompt,answer_id\nK =,{bear}\n"));
    let by_id = desk.json("reach --model @qwen3 --programs ids.csv");
    assert_eq!(by_id["items"][0]["logprobs"], item(&desk, "K =", "bear", "--model @qwen3")["logprobs"]);
    desk.write("ids.csv", format!("clean,corrupt,answer_id,foil_id\n{pair},{bear},442\n"));
    desk.refuses("patch --model @qwen3 --pairs ids.csv", &["line 2", "442 is beyond"]);
    desk.write("ids.csv", format!("clean,corrupt,answer,foil\n{pair},32561,22605\n"));
    assert_says(&desk.run("patch --model @qwen3 --pairs ids.csv"), &["written numbers", "`answer_id`"]);
}

#[test]
fn chat_scores_as_the_template_typed_out_does() {
    let desk = Desk::new();
    desk.copy("llama", "m");
    desk.refuses("lens --model m --prompt K --chat", &["--chat", "has none"]);
    let template = "{{ bos_token }}{% for turn in messages %}\n  {% if turn.role.startswith('u') %}\n\
                    [{{ turn['content'] | trim }}]\n  {% endif %}\n{% endfor %}\n{% if add_generation_prompt %}A:\n{% endif %}";
    let typed = item(&desk, "[K =]\nA:\n", "bear", "--model @llama");
    let config = json!({"bos_token": {"content": "<s>"}, "chat_template": template});
    desk.write("m/tokenizer_config.json", config.to_string());
    assert_eq!(item(&desk, "K = ", "bear", "--model m --chat")["logprobs"], typed["logprobs"]);
    assert_says(&desk.run("lens --model m --prompt K"), &["has a chat template", "--chat"]);

    desk.write("m/chat_template.jinja", "{{ messages[0].content }}!");
    assert_eq!(tokens(&desk, "--model m --prompt K --chat"), json!(["K", "!"]));
    desk.write("m/chat_template.jinja", "{{ raise_exception('it needs a system turn') }}");
    desk.refuses("lens --model m --prompt K --chat", &["it needs a system turn"]);
}

#[test]
fn lines_are_found_inside_a_chat_template() {
    let desk = Desk::new();
    desk.copy("qwen3", "m");
    desk.write("m/chat_template.jinja", "User:\n{{ messages[0].content }}");
    let format = include_str!("../../prompts/python.toml").replacen("Here is", "User:\\nHere is", 1);
    desk.write("typed.toml", format);
    let strides = |flags: &str| desk.json(&format!("strides --model m --depth 3 --n 2 {flags}"))["scores"].clone();
    assert_eq!(strides("--chat"), strides("--format typed.toml"));
    assert_ne!(strides("--chat"), strides(""));
}

#[test]
fn a_part_of_a_character_is_shown_as_its_bytes() {
    assert_eq!(tokens(&Desk::new(), "--model @qwen3 --prompt 日"), json!([r"\xe6", r"\x97", r"\xa5"]));
}

#[test]
fn roots_come_from_the_users_file() {
    let desk = Desk::new();
    desk.write("roots.txt", "bear\negg\n\nxylophone\ncat\n");
    let result = desk.json("reach --model @qwen3 --roots roots.txt --n 5 --depths 2");
    for item in list(&result["items"]) {
        let mut roots: Vec<&str> = list(&item["candidates"]).iter().map(text).collect();
        roots.sort_unstable();
        assert_eq!(roots, ["bear", "cat", "egg"]);
    }
    assert_says(&result["run"]["notes"].to_string(), &["xylophone"]);
    desk.refuses("reach --model @qwen3 --roots roots.txt --chains 4", &["roots"]);
}

#[test]
fn a_space_that_a_listed_answer_includes_moves_to_it_under_any_rule() {
    let desk = Desk::new();
    desk.write("p.csv", "clean,corrupt,answers,foils\nK = ,T = ,bear|cat,egg|dog\n");
    let pairs =
        |rule: &str| desk.json(&format!("patch --model @qwen3 --pairs p.csv --answer-space {rule}"))["pairs"].clone();
    assert_eq!(pairs("never"), pairs("auto"));
}

/// From the start of a document, a chat model writes its template's header every time.
#[test]
fn a_chat_models_sampled_passages_begin_as_sentences() {
    let desk = Desk::new();
    desk.copy("smollm3", "m");
    let passages = |out: &str| {
        desk.run(&format!("lab corpus --model m --n 20 --tokens 8 --out {out}"));
        desk.read_text(&format!("{out}/corpus.txt"))
    };
    assert!(!passages("base").contains("The "));

    desk.write("m/chat_template.jinja", "User: {{ messages[0].content }}");
    let text = passages("chat");
    let words: std::collections::BTreeSet<&str> =
        text.lines().map(|line| &line.strip_prefix("The ").unwrap()[..4]).collect();
    assert!(words.len() > 10, "{text}");
}
