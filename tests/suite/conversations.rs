//! Conversations, thinking and `--prompt-template`. Each case is compared with its text typed out, on a model that has no
//! template.

use serde_json::{Value, json};

use crate::common::*;

/// It opens a thought unless thinking is off, and ends a turn with the fixtures' one special token.
const TEMPLATE: &str = "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<s>{% endfor %}\
    {% if add_generation_prompt %}[assistant]\n{% if enable_thinking is not defined or enable_thinking %}<think>{% endif %}{% endif %}";

fn with_template(template: &str) -> Desk {
    let desk = Desk::new();
    desk.copy("qwen3", "m");
    desk.write("m/chat_template.jinja", template);
    desk
}

fn turns(texts: &[(&str, &str)]) -> Value {
    texts.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
}

/// The text that `record` reads.
fn read(desk: &Desk, flags: &str) -> String {
    list(&desk.json(&format!("record --layers 0 {flags}"))["tokens"]).iter().map(|row| text(&row["token"])).collect()
}

fn logprobs(desk: &Desk, row: Value, flags: &str) -> Value {
    desk.write("p.jsonl", row.to_string());
    desk.json(&format!("reach --programs p.jsonl {flags}"))["items"][0]["logprobs"].clone()
}

#[test]
fn every_form_of_a_conversation_scores_as_its_text_does() {
    let desk = with_template(TEMPLATE);
    let typed = json!({"prompt": "[system]\nK = egg<s>[user]\nK?<s>[assistant]\n", "answer": "egg"});
    let expected = logprobs(&desk, typed.clone(), "--model @qwen3");
    let asked = [("system", "K = egg"), ("user", "K?")];
    let share_gpt = json!([{"from": "human", "value": "K?"}, {"from": "gpt", "value": "egg"}]);
    let rows = [
        (json!({"system": "K = egg", "prompt": "K?", "answer": "egg"}), ""),
        (json!({"prompt": "K?", "answer": "egg"}), "--system 'K = egg'"),
        (json!({"messages": turns(&asked), "answer": "egg"}), ""),
        (json!({"messages": turns(&asked).to_string(), "answer": "egg"}), "--system other"),
        (json!({"prompt": turns(&asked), "completion": turns(&[("assistant", "egg")])}), ""),
        (json!({"system": "K = egg", "conversations": share_gpt, "answer": "egg"}), ""),
        (json!({"system_prompt": "K = egg", "conversations": share_gpt}), ""),
        (json!({"system": "K = egg", "name": "K", "answer": "egg"}), "--prompt-template {name}?"),
        (json!({"system": "K = egg", "prompt": typed["prompt"], "answer": "egg"}), ""),
        (
            json!({"prompt": "K?", "messages": turns(&[("user", "T?")]), "answer": "egg"}),
            "--columns messages= --system 'K = egg'",
        ),
        (typed, "--chat"),
    ];
    for (row, flags) in rows {
        assert_eq!(logprobs(&desk, row.clone(), &format!("--model m {flags} --out r --force")), expected, "{row}");
        let result = desk.result("r");
        assert_eq!(
            (&result["settings"]["chat"], &result["run"]["notes"].to_string().contains("--chat")),
            (&json!(true), &false)
        );
    }

    let begun = json!({"messages": turns(&[("user", "K?"), ("assistant", "K =")]), "answer": "egg"});
    let typed = json!({"prompt": "[user]\nK?<s>[assistant]\nK =", "answer": "egg"});
    assert_eq!(logprobs(&desk, begun, "--model m"), logprobs(&desk, typed.clone(), "--model @qwen3"));
    desk.write("p.jsonl", typed.to_string());
    assert!(!desk.run("reach --model m --programs p.jsonl").contains("--chat"));
}

#[test]
fn every_command_that_takes_a_prompt_takes_a_conversation() {
    let desk = with_template(TEMPLATE);
    let typed = |system: &str| format!("[system]\n{system}<s>[user]\nK?<s>[assistant]\n");
    let write = |name: &str, row: &dyn Fn(&str, usize) -> Value| {
        let words = ["egg", "bear", "cat", "dog", "a", "b", "c", "d", "e", "f", "g", "h"];
        desk.write(
            name,
            words.iter().zip(0..).map(|(word, index)| format!("{}\n", row(word, index % 2))).collect::<String>(),
        );
    };
    write("own", &|word, label| json!({"system": word, "prompt": "K?", "label": label, "answer": "egg", "foil": "T"}));
    write("typed", &|word, label| json!({"prompt": typed(word), "label": label, "answer": "egg", "foil": "T"}));
    write(
        "own-pairs",
        &|word, _| json!({"system": word, "corrupt_system": "T", "prompt": "K?", "answer": "e", "foil": "b"}),
    );
    write("typed-pairs", &|word, _| json!({"clean": typed(word), "corrupt": typed("T"), "answer": "e", "foil": "b"}));
    let train = "train --layer 1 --steps 2 --batch 2 --kl 0 --no-eval --programs";
    let commands = [
        ("probe --data", "", "/layers"),
        ("record --layers 0 --data", "", "/tokens"),
        ("attention --heads 1.1 --data", "", "/prompts/7/weights"),
        ("generate --tokens 3 --data", "", "/outputs/11/token_ids"),
        ("answer --programs", "", "/items/11/token_ids"),
        ("ablate --heads 1.1 --controls 0 --programs", "", "/conditions/1/items/11/logprobs"),
        (train, "", "/log"),
        ("patch --uneven skip --pairs", "-pairs", "/pooled"),
        ("logits --pairs", "-pairs", "/heads"),
    ];
    for (command, kind, field) in commands {
        let own = desk.json(&format!("{command} own{kind} --model m --thinking off"));
        let typed = desk.json(&format!("{command} typed{kind} --model @qwen3"));
        assert_eq!(own.pointer(field).unwrap(), typed.pointer(field).unwrap(), "{command}");
    }
    let conversation = turns(&[("system", "egg"), ("user", "K?")]);
    let lens = |flags: String| desk.json(&format!("lens {flags}"))["layers"].clone();
    assert_eq!(
        lens(format!("--model m --prompt '{conversation}'")),
        lens(format!("--model @qwen3 --prompt '{}'", typed("egg")))
    );
}

#[test]
fn thinking_is_off_but_in_generate() {
    let desk = with_template(TEMPLATE);
    assert_eq!(read(&desk, "--model m --chat --prompt K"), "[user]\nK<s>[assistant]\n");
    assert_eq!(read(&desk, "--model m --thinking on --prompt K"), "[user]\nK<s>[assistant]\n<think>");
    let written = |flags: &str| desk.json(&format!("generate --tokens 4 {flags}"))["outputs"][0]["token_ids"].clone();
    assert_eq!(
        written("--model m --chat --prompt K"),
        written("--model @qwen3 --prompt '[user]\nK<s>[assistant]\n<think>'")
    );

    desk.write("m/chat_template.jinja", "{{ messages[0].content }}<think>\n");
    desk.write("p.jsonl", json!({"prompt": "K?", "answer": "egg"}).to_string());
    for command in ["reach", "answer"] {
        desk.refuses(&format!("{command} --model m --chat --programs p.jsonl"), &["opens a thought", "--thinking on"]);
    }
    desk.refuses("reach --model m --thinking template --programs p.jsonl", &["opens a thought", "--thinking on"]);
    desk.run("answer --model m --thinking template --programs p.jsonl");
    desk.run("reach --model m --thinking on --programs p.jsonl");
}

#[test]
fn a_model_that_opens_a_thought_by_itself_is_not_scored_there() {
    let desk = with_template("{{ messages[0].content }}:");
    desk.write("m/tokenizer.json", desk.read_text("m/tokenizer.json").replace("<s>", "<think>"));
    desk.write("think.jsonl", json!({"prompt": "K?", "answer_id": 0}).to_string());
    desk.run("train --model m --chat --programs think.jsonl --layer 3 --steps 60 --batch 1 --lr 0.1 --kl 0 --no-eval --out a");
    desk.write("p.jsonl", json!({"prompt": "K?", "answer": "egg"}).to_string());
    for command in ["reach", "answer"] {
        let line = format!("{command} --model m --chat --programs p.jsonl");
        desk.run(&line);
        desk.refuses(&format!("{line} --adapter a/adapter.safetensors"), &["begins with <think>", "--thinking on"]);
    }
    desk.run("reach --model m --programs p.jsonl --adapter a/adapter.safetensors --thinking on");
}

#[test]
fn a_pair_may_differ_in_the_systems_turn_of_its_messages() {
    let desk = with_template(TEMPLATE);
    let pooled = |mut row: Value| {
        [row["corrupt_system"], row["answer"], row["foil"]] = ["bear", "egg", "bear"].map(Value::from);
        desk.write("p.jsonl", row.to_string());
        desk.json("patch --model m --pairs p.jsonl --uneven align")["pooled"].clone()
    };
    let messages = turns(&[("system", "K = egg"), ("user", "K?")]);
    assert_eq!(pooled(json!({"messages": messages})), pooled(json!({"system": "K = egg", "prompt": "K?"})));
}

#[test]
fn tools_reach_the_template_and_the_template_says_whether_a_reply_has_a_space() {
    let desk = with_template(TEMPLATE);
    desk.write("p.jsonl", json!({"prompt": "K", "tools": [{"name": "a"}]}).to_string());
    assert_eq!(read(&desk, "--model m --data p.jsonl"), "[{\"name\": \"a\"}][user]\nK<s>[assistant]\n");
    for (gap, scored) in [("", "egg"), (" ", " egg")] {
        let template = format!(
            "{{{{ messages[0].content }}}}:{{% if messages[1] %}}{gap}{{{{ messages[1].content }}}}{{% endif %}}"
        );
        desk.write("m/chat_template.jinja", template);
        desk.write("p.jsonl", json!({"prompt": "K", "answer": "egg"}).to_string());
        let item = &desk.json("reach --model m --chat --programs p.jsonl")["items"][0];
        assert_eq!(list(&item["answer_tokens"]).iter().map(text).collect::<String>(), scored);
    }
    desk.write("m/chat_template.jinja", "[user]{{ messages[0].content }}[bot]{{ messages[1].content if messages[1] }}");
    for prompt in ["K", "[user]K[bot]"] {
        let expected =
            logprobs(&desk, json!({"prompt": "[user]K[bot]", "answer": "egg"}), "--model @qwen3 --answer-space never");
        assert_eq!(logprobs(&desk, json!({"prompt": prompt, "answer": "egg"}), "--model m --chat"), expected);
    }
}

#[test]
fn nothing_of_a_conversation_is_dropped_in_silence() {
    let desk = with_template("{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}");
    let asked = turns(&[("user", "K?")]);
    let picture = json!([{"role": "user", "content": [{"type": "image"}]}]);
    let rows = [
        (json!({"system": "S", "prompt": "K?"}), "leaves out turn 0, the system's"),
        (json!({"prompt": "T?", "messages": asked}), "--columns prompt=prompt or prompt=messages"),
        (json!({"messages": turns(&[("narrator", "K?")])}), "\"narrator\""),
        (json!({"messages": picture}), "not text"),
        (json!({"messages": "[{'role': 'user', 'content': 'K?'}]"}), "JSON Lines"),
        (json!({"system": "S", "messages": turns(&[("system", "T"), ("user", "K?")])}), "--columns system="),
        (json!({"prompt": "K?", "tools": [{"name": "a"}]}), "leaves out `tools`"),
        (json!({"prompt": r#"[{"role": "user", "content": "K?"},]"#}), "is not JSON"),
        (json!({"prompt": r#"[{"name": "a", "role": "user", "content": "K?"}, {"content": "T"}]"#}), "no `role`"),
        (json!({"sytem": "S", "prompt": "K?"}), "looks like `system`"),
    ];
    for (row, said) in rows {
        desk.write("p.jsonl", row.to_string());
        desk.refuses("generate --model m --data p.jsonl", &[said]);
    }
    desk.write("p.jsonl", json!({"messages": asked, "id": 1, "instruction": "S"}).to_string());
    assert_says(&desk.run("generate --model m --data p.jsonl"), &["were not read: `instruction`;"]);
    desk.refuses("generate --model @qwen3 --data p.jsonl", &["needs a chat template"]);
    desk.refuses("generate --model m --data p.jsonl --no-chat", &["--no-chat"]);
    desk.write("p.jsonl", json!({"messages": turns(&[("user", "K\u{a0}"), ("user", "K?")])}).to_string());
    assert_says(&desk.run("generate --model m --data p.jsonl"), &["no-break space"]);
}

#[test]
fn a_conversation_ends_with_the_assistants_turn() {
    let desk = with_template(TEMPLATE);
    desk.write("m/generation_config.json", json!({"eos_token_id": []}).to_string());
    let generate = "generate --model m --thinking off --prompt K --temperature 50 --tokens 3000";
    let output = &desk.json(generate)["outputs"][0];
    assert_eq!((&output["ended"], list(&output["token_ids"]).last()), (&json!(true), Some(&json!(0))));
}

#[test]
fn a_template_makes_prompts_and_pairs_from_columns() {
    let desk = Desk::new();
    desk.write("f.csv", "A title\nname,value,corrupt_value,answer,foil\nK,bear,egg,bear,egg\n");
    let template = "--prompt-template '{name} = {value}; print({name})'";
    let patch = |flags: &str| desk.json(&format!("patch --model @qwen3 {flags}"))["pooled"].clone();
    assert_eq!(patch(&format!("--pairs f.csv {template}")), patch(PAIR_FLAGS));
    assert_eq!(read(&desk, &format!("--model @qwen3 --data f.csv {template}")), "K = bear; print(K)");
    desk.refuses("reach --model @qwen3 --programs f.csv --prompt-template {nam}", &["`nam`", "`name`"]);
    desk.refuses("reach --model @qwen3 --programs f.csv", &["--prompt-template"]);
    desk.refuses("reach --model @qwen3 --prompt-template {name}", &["no file"]);
    desk.write("f.csv", "id, name, value\n0, K, bear \n");
    assert_eq!(read(&desk, &format!("--model @qwen3 --data f.csv {template}")), "K = bear; print(K)");
    desk.write("f.csv", "name,value,corrupt_value,answer,foil\nK,bear,,bear,egg\n");
    desk.refuses(&format!("patch --model @qwen3 --pairs f.csv {template}"), &["`corrupt_value` is blank"]);

    let prompts = |flags: &str| {
        each(&desk.json(&format!("reach --model @qwen3 --programs @inputs/relation.json {flags}"))["items"], "prompt")
    };
    assert_eq!(prompts("")[1], "The sound that a lion makes is a");
    assert_eq!(prompts(r"--prompt-template '{}:\n'")[1], "lion:\n");
}

#[test]
fn an_adapter_brings_the_form_of_its_prompts() {
    let desk = with_template(TEMPLATE);
    desk.write("p.jsonl", json!({"system": "S", "prompt": "K?", "answer": "egg"}).to_string());
    let train = "train --model m --layer 1 --kind lora --steps 1 --batch 1 --kl 0 --no-eval --max-depth 1";
    desk.run(&format!("{train} --system T --bos always --answer-space always --out flags"));
    desk.run(&format!("{train} --programs p.jsonl --out rows"));
    desk.run("export flags/adapter.safetensors --out peft");
    let with = |adapter: &str| read(&desk, &format!("--model m --prompt K --adapter {adapter}"));
    for adapter in ["flags/adapter.safetensors", "peft"] {
        assert_eq!(with(adapter), "<s>[system]\nT<s>[user]\nK<s>[assistant]\n");
        let settings = &desk.json(&format!("generate --model m --prompt K --adapter {adapter}"))["settings"];
        assert_eq!([&settings["answer_space"], &settings["thinking"]], ["always", "off"]);
    }
    assert_eq!(with("rows/adapter.safetensors"), "[user]\nK<s>[assistant]\n");
    assert_eq!(with("peft --no-chat --bos auto"), "K");
    assert_says(
        &desk.run("lens --model m --prompt K --adapter peft --no-chat"),
        &["trained on prompts in another form"],
    );
    assert_eq!(desk.json(&format!("{train} --init peft"))["settings"]["system"], "T");
}

#[test]
fn a_reply_that_is_the_label_is_not_read_and_any_other_is_noted() {
    let desk = with_template(TEMPLATE);
    let probe = |reply: Option<&str>| {
        let row = |(index, label): (usize, &&str)| {
            let messages = turns(&[("user", &format!("K{index}")), ("assistant", reply.unwrap_or(label))]);
            json!({"messages": messages, "label": label})
        };
        desk.write("p.json", Value::from_iter(["cat", "egg"].iter().cycle().take(16).enumerate().map(row)).to_string());
        desk.json("probe --model m --data p.json")
    };
    assert_eq!(probe(None)["layers"], probe(Some(""))["layers"]);
    assert_says(&probe(Some("It is "))["run"]["notes"].to_string(), &["in 16 of the 16 prompts", "a space at the end"]);

    desk.write("one.jsonl", json!({"messages": turns(&[("user", "K?"), ("assistant", "egg")])}).to_string());
    assert_eq!(desk.json("answer --model m --programs one.jsonl")["items"][0]["answers"], json!(["egg"]));
}

#[test]
fn training_on_questions_in_the_template_teaches_the_turns_end() {
    let desk = with_template(TEMPLATE);
    desk.write("q.jsonl", json!({"question": "K?", "answer": "e"}).to_string());
    desk.run("train --model m --chat --programs q.jsonl --kind lora --layer 2 --steps 150 --batch 1 --lr 0.02 --kl 0 --no-eval --out a");
    let written = desk.json("generate --model m --adapter a/adapter.safetensors --prompt 'Question: K?\nAnswer:'");
    assert_eq!([&written["outputs"][0]["text"], &written["outputs"][0]["ended"]], [&json!("e"), &json!(true)]);
}
