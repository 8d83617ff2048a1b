//! Fact chains, and questions whose answers are written out.

use std::collections::{HashMap, HashSet};

use chainprobe::engine::{Adapter, Example};
use serde_json::{Value, json};

use crate::common::*;

/// The fixtures' tokenizers have none of our names, but do have these roots.
pub fn with_names() -> Desk {
    let desk = Desk::new();
    let roots = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/prompts/roots.txt")).unwrap();
    desk.write("names.txt", roots.lines().take(50).collect::<Vec<_>>().join("\n"));
    desk
}

const FACTS: &str = "--model @llama --task facts --roots names.txt";

fn lines(output: &str) -> Vec<Value> {
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Answers a question from its prompt's text alone.
fn solve(prompt: &str) -> String {
    let own = prompt.rsplit("\n\n").next().unwrap();
    let (statements, question) = own.split_once("Question: Who or what is the ").unwrap();
    let mut facts = HashMap::new();
    for statement in statements.lines() {
        let ["The", relation, "of", name, "is", value] = statement.split(' ').collect::<Vec<_>>()[..] else { panic!() };
        assert!(facts.insert((relation, name), value.trim_end_matches('.')).is_none());
    }
    let phrases: Vec<&str> = question.trim_end_matches("?\nAnswer:").split(" of ").collect();
    let (name, relations) = phrases.split_last().unwrap();
    relations.iter().rev().fold(*name, |name, relation| facts[&(relation.trim_start_matches("the "), name)]).into()
}

#[test]
fn a_questions_text_leads_to_its_answer_past_two_chains_of_the_same_relations() {
    let desk = with_names();
    let programs = lines(&desk.run(&format!("programs {FACTS} --n 30")));
    assert_eq!(programs.len(), 180);
    let mut relations = HashSet::new();
    for program in &programs {
        assert_eq!(solve(text(&program["prompt"])), program["answer"]);
        let facts = list(&program["lines"]);
        let hops = program["depth"].as_u64().unwrap() as usize;
        let names: HashSet<&str> = facts.iter().flat_map(|fact| [text(&fact["name"]), text(&fact["value"])]).collect();
        let steps: HashSet<_> = facts.iter().map(|fact| (&fact["level"], text(&fact["relation"]))).collect();
        assert_eq!([facts.len(), names.len(), steps.len()], [3 * hops, 3 * (hops + 1), hops]);
        relations.extend(steps.into_iter().map(|(_, relation)| relation));
    }
    assert_eq!(relations.len(), 10);
    for level in 1..=3 {
        for pair in lines(&desk.run(&format!("programs {FACTS} --depths 3 --n 20 --corrupt-level {level}"))) {
            assert_eq!(
                [solve(text(&pair["clean"])), solve(text(&pair["corrupt"]))],
                [text(&pair["answer"]).trim(), text(&pair["foil"]).trim()]
            );
        }
    }
    desk.refuses("programs --model @llama --task facts", &["single tokens", "--roots"]);
    desk.refuses(&format!("programs {FACTS} --depths 40"), &["40 hops"]);
    desk.refuses(&format!("programs {FACTS} --shots 1"), &["--shots"]);
    desk.refuses(&format!("programs {FACTS} --format english"), &["--format"]);
}

#[test]
fn every_command_on_programs_takes_facts() {
    let desk = with_names();
    let reach = desk.json(&format!("reach {FACTS} --depths 1,2 --n 2"));
    desk.write("f.jsonl", desk.run(&format!("programs {FACTS} --depths 1,2 --n 2")));
    assert_eq!(desk.json("reach --model @llama --programs f.jsonl")["items"], reach["items"]);

    let trace = desk.json(&format!("trace {FACTS} --depth 2 --n 2 --keep all"));
    let changed: Vec<&Value> = list(&trace["roles"]).iter().filter(|role| role["changed"] == true).collect();
    assert!(changed.len() == 1 && changed[0]["token"] == "pointer" && changed[0]["n"] == 2);
    assert_near(&flat(&changed[0]["effect"])[..1], &[1.0], 1e-4);
    assert_says(&desk.run(&format!("cutoff {FACTS} --depth 2 --n 2 --keep all")), &["tested only on chains"]);
    let sweep =
        desk.json(&format!("sweep {FACTS} --layers 1 --max-depth 1 --steps 1 --batch 1 --kl 0 --n 1 --text-tokens 8"));
    let trained = desk.result(text(&sweep["layers"][0]["runs"][0]["folder"]));
    assert!(text(&trained["evaluation"]["items"][0]["prompt"]).ends_with("?\nAnswer:"));
    for command in
        ["relay --depth 2 --n 8", "strides --depth 2 --n 2", "ablate --depths 2 --n 1 --layers 0:2", "record --n 1"]
    {
        let order = &desk.json(&format!("{command} {FACTS}"))["settings"]["order"];
        assert_eq!(order == "shuffled", command.starts_with("record"), "{command}");
    }
    assert_eq!(
        desk.json("answer --model @llama --roots names.txt --depths 1,2 --n 2")["items"][3]["prompt"],
        reach["items"][3]["prompt"]
    );
}

#[test]
fn written_answers_are_scored_against_every_accepted_one_beside_the_frozen_models() {
    let desk = Desk::new();
    let asked = ["Why K?", "Which egg?", "Whose bear?", "Where is T?"];
    let ask = |answers: &dyn Fn(usize) -> Value, flags: &str| {
        let rows = asked.iter().enumerate().map(|(at, question)| json!({"question": question, "answers": answers(at)}));
        desk.write("q.json", json!(rows.collect::<Vec<_>>()).to_string());
        desk.json(&format!("answer --model m --programs q.json {flags}"))
    };
    // A text that never ends would go on past any accepted answer, so each one's fourth token is made an end token.
    desk.copy("qwen3", "m");
    let endless = ask(&|_| json!(["no such thing"]), "");
    let ends: Vec<&Value> = list(&endless["items"]).iter().filter_map(|item| item["token_ids"].get(3)).collect();
    desk.write("m/generation_config.json", json!({"eos_token_id": ends}).to_string());
    let wrong = ask(&|_| json!(["no such thing"]), "");
    assert_eq!(
        [&wrong["items"][0]["prompt"], &wrong["overall"]["exact_match"]["value"]],
        [&json!("Question: Why K?\nAnswer:"), &json!(0.0)]
    );
    let written = |at: usize| text(&wrong["items"][at]["text"]).to_owned();
    let generated =
        desk.json(&format!("generate --model m --prompt 'Question: Why K?\nAnswer:' --tokens {}", wrong["tokens"]));
    assert_eq!(text(&generated["outputs"][0]["text"]).split('\n').next().unwrap().trim(), written(0));

    let accepted = |at: usize| {
        if at < 3 { json!(["other", format!("The {}!", written(at))]) } else { json!([written(at) + " zzz"]) }
    };
    let frozen = ask(&accepted, "");
    assert_eq!(each(&frozen["items"], "exact_match"), json!([true, true, true, false]));
    assert!((0.66..1.0).contains(&frozen["items"][3]["f1"].as_f64().unwrap()));
    let adapted = ask(&accepted, "--adapter @adapter.safetensors");
    assert_eq!(adapted["frozen"]["items"], frozen["items"]);
    let share = |side: &Value| side["overall"]["exact_match"]["value"].as_f64().unwrap();
    assert!(share(&adapted["gain"]) == share(&adapted) - 0.75 && share(&adapted["gain"]) < 0.0);
}

#[test]
fn questions_as_people_save_them_give_the_same_prompt_and_answers() {
    let desk = Desk::new();
    let unanswerable = r#"{"context": "C.", "question": "Who?", "answers": {"text": [], "answer_start": []}}"#;
    let files = [
        "context,question,answer\nK = egg.,Why K?,egg|a bear".to_owned(),
        "Passage;Question;Answers\r\nK = egg.;Why K?;['egg', 'a bear']".into(),
        "text,question,answer,aliases\nK = egg.,Why K? ,egg,a bear".into(),
        json!({"prompt": "K = egg.\n\nQuestion: Why K?\nAnswer:", "question": "Why?", "answer": ["egg", "a bear"]}).to_string(),
        json!({"context": "K = egg.", "question": "Why K?", "answers": [{"text": "egg", "answer_start": 4}, {"text": "a bear"}]}).to_string(),
        format!("{}\n{unanswerable}", json!({"context": "K = egg.", "question": "Why K?", "answers": {"text": ["egg", "a bear"]}})),
    ];
    for file in files {
        desk.write("q", &file);
        let items = &desk.json("answer --model @llama --programs q")["items"];
        assert_eq!(each(items, "prompt"), json!(["K = egg.\n\nQuestion: Why K?\nAnswer:"]), "{file}");
        assert_eq!(items[0]["answers"], json!(["egg", "a bear"]), "{file}");
    }
    let refused = [
        ("Q,A\nWhy?,egg", "question=NAME"),
        ("contxt,question,answer\nC.,Why?,egg", "looks like `context`"),
        ("question,answers\nWhy?,{'text': ['egg']}", "JSON Lines"),
    ];
    for (file, said) in refused {
        desk.write("q", file);
        desk.refuses("answer --model @llama --programs q", &[said]);
    }
    desk.write("q", "text,question,answer\nK =,Why K?,egg");
    let train = "train --model @llama --layer 1 --steps 1 --kl 0 --no-eval --programs q";
    desk.refuses(train, &["--columns question=question", "--columns prompt="]);
    desk.run(&format!("{train} --columns question=question"));
}

/// Question `index` has two or three hops, and the last is unanswerable.
pub fn musique(count: usize) -> String {
    let row = |index: usize| {
        let hops = 2 + index % 2;
        let paragraph = |idx: usize| json!({"idx": idx, "title": format!("T{idx}"), "paragraph_text": "é".repeat(if idx == 1 && index == 0 { 950 } else { 2 })});
        let is_answerable = index + 1 < count;
        let hop = |hop: usize| json!({"paragraph_support_idx": is_answerable.then_some(2 * hop + 1)});
        let row = json!({
            "id": format!("{hops}hop__{index}"), "question": format!("Who {index}?"), "answer": "big bear", "answer_aliases": ["egg"],
            "answerable": is_answerable, "paragraphs": (0..8).map(paragraph).collect::<Vec<_>>(),
            "question_decomposition": (0..hops).map(hop).collect::<Vec<_>>(),
        });
        format!("{row}\n")
    };
    (0..count).map(row).collect()
}

#[test]
fn musiques_rows_show_their_supporting_paragraphs_alone() {
    let desk = Desk::new();
    desk.write("m.jsonl", musique(5));
    let result = desk.json("answer --model @llama --programs m.jsonl");
    assert_eq!(each(&result["items"], "depth"), json!([2, 3, 2, 3]));
    assert_eq!(result["items"][0]["answers"], json!(["big bear", "egg"]));
    assert_says(&result["run"]["notes"].to_string(), &["1 of m.jsonl's 5 rows are unanswerable"]);
    let mut parts: Vec<&str> = text(&result["items"][0]["prompt"]).split("\n\n").collect();
    assert_eq!(parts.pop(), Some("Question: Who 0?\nAnswer:"));
    parts.sort();
    assert_eq!(parts, [&format!("[T1]\n{}", "é".repeat(900)), "[T3]\néé"]);

    desk.write("bad.jsonl", musique(3).replace("\"paragraph_support_idx\":3", "\"paragraph_support_idx\":30"));
    desk.refuses("answer --model @llama --programs bad.jsonl", &["row 0", "paragraph 30"]);
    desk.refuses("answer --model @gpt2 --programs m.jsonl", &["row 0", "context of 256"]);
}

#[test]
fn training_on_questions_averages_over_the_answers_tokens_and_tests_on_written_answers() {
    let desk = Desk::new();
    desk.write("q.csv", "question,answer\nWhy K?,big bear\nWhich T?,egg\n");
    let train = "train --model @llama --kl 0 --text-tokens 8";
    let result =
        desk.json(&format!("{train} --init @adapter.safetensors --programs q.csv --steps 1 --batch 2 --no-eval"));
    let model = model("llama");
    let examples = [("Why K?", " big bear\n"), ("Which T?", " egg\n")].map(|(question, answer)| {
        let prompt = format!("Question: {question}\nAnswer:");
        Example {
            prompt: model.tokenizer().ids(&prompt).unwrap(),
            answer: model.tokenizer().answer_ids(&prompt, answer).unwrap(),
        }
    });
    let tokens: usize = examples.iter().map(|example| example.answer.len()).sum();
    let summed = 2.0 * model.answer_gradient(&adapter(), &examples).unwrap().loss;
    assert_near(&flat(&result["log"][0]["loss"]), &[summed as f32 / tokens as f32], 1e-5);

    desk.write("m.jsonl", musique(12).lines().skip(1).collect::<Vec<_>>().join("\n"));
    let result = desk.json(&format!("{train} --layer 1 --programs m.jsonl --steps 4 --batch 2 --out t"));
    assert!(result["evaluation"].is_null() && result["answers"]["overall"]["n"] == 2);
    assert_eq!(Adapter::load(&desk.path("t/adapter.safetensors"), None).unwrap().layer(), 1);
    let (_, said) = desk.expect(0, "answer --model @llama --programs m.jsonl --adapter t/adapter.safetensors --json");
    assert_says(&said, &["trained on 8 of these 10 prompts"]);
    desk.refuses("sweep --model @llama --programs m.jsonl --text-tokens 8", &["`train`"]);
}
