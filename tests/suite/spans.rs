//! Naming tokens, causal tracing and knockout. `tests/reference/audit_spans.py` checks their numbers against transformers.

use serde_json::{Value, json};

use crate::common::*;

const FACTS: &str = "prompt,subject,answer\n\
    K = big cat; so print(K),big cat,bear\n\
    {} is in T,egg,dog\n";
const PAIRS: &str = "clean,corrupt,word,corrupt_word,answer,foil\n\
    K = bear; then print(K),K = egg; then print(K),bear,egg,bear,egg\n\
    T = big cat; print(T),T = dog; print(T),big cat,dog,cat,dog\n";

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("facts.csv", FACTS);
    desk.write("pairs.csv", PAIRS);
    desk
}

#[test]
fn a_span_is_the_tokens_of_its_text_with_a_bos_and_in_a_chat_template() {
    let desk = desk();
    desk.copy("qwen3", "chat");
    desk.write("chat/chat_template.jinja", "[user] egg\n{{ messages[0].content }}\n[assistant]\n");
    for model in ["@gpt2", "@llama", "chat --chat"] {
        let tokens = |positions: &str| {
            let result =
                desk.json(&format!("record --model {model} --data facts.csv --layers 0 --positions {positions}"));
            let of = |prompt: usize| {
                let own = list(&result["tokens"]).iter().filter(|token| token["prompt"] == prompt);
                own.map(|token| text(&token["token"])).collect::<String>()
            };
            [of(0), of(1)]
        };
        assert_eq!(tokens("subject"), ["big cat", "egg"], "{model}");
        assert_eq!(tokens("subject:last,subject:first"), [" catb", "ge"], "{model}");
        assert_eq!(tokens("-1"), tokens("last"), "{model}");
    }
    desk.write("chat/chat_template.jinja", "{% for turn in messages %}[{{ turn.role }}] {{ turn.content }}\n{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}");
    let turns = json!([{"role": "user", "content": "K = cat"}, {"role": "assistant", "content": "K = cat so"}]);
    let first = |turns: &[Value]| {
        desk.write("turns.jsonl", json!({"messages": turns, "subject": "cat"}).to_string());
        desk.json("record --model chat --data turns.jsonl --layers 0 --positions subject")["tokens"].clone()
    };
    assert_eq!(first(list(&turns)), first(&list(&turns)[..1]));
    let lens = desk.json("lens --model @gpt2 --prompt 'K = bear; T' --positions '\"bear\",-1'");
    assert_eq!(each(&lens["positions"], "token"), json!([" bear", " T"]));
}

#[test]
fn a_span_that_is_missing_or_occurs_twice_names_its_row() {
    let desk = desk();
    desk.write("bad.csv", "prompt,subject,answer,label\nK = cat,cat,dog,a\nK = dog,cat,dog,b\ncat = cat,cat,dog,a\n");
    for line in [
        "record --data bad.csv --positions subject",
        "patch --programs bad.csv",
        "ablate --programs bad.csv --from last --to subject",
    ] {
        desk.refuses(&format!("{line} --model @qwen3"), &["row 1", "does not occur", "row 2", "occurs 2 times"]);
    }
    for (line, parts) in [
        ("record --data facts.csv --positions object", &["`object`", "`subject`"][..]),
        ("record --data facts.csv --positions -30", &["row 0", "out of range"]),
        ("record --data facts.csv --positions changed", &["only a pair"]),
        ("patch --pairs pairs.csv --positions word", &["row 1", "word:last"]),
        ("patch --pairs pairs.csv --positions last --window 3", &["--window", "--site mlp,attn"]),
        ("patch --pairs pairs.csv --positions last --method gradient", &["--positions", "--method"]),
        ("patch --pairs pairs.csv --positions 5", &["row 1", "differ in length"]),
        ("patch --pairs pairs.csv --positions last --window 3 --site mid", &["--window"]),
        ("patch --pairs pairs.csv --noise 3", &["--noise", "--programs"]),
        ("ablate --programs facts.csv --from 0 --to last", &["no edge"]),
        ("ablate --from last --to 0", &["--programs", "--pairs"]),
    ] {
        desk.refuses(&format!("{line} --model @qwen3"), parts);
    }
}

#[test]
fn another_text_for_a_span_is_another_result() {
    let desk = desk();
    let first = |subject: &str| {
        desk.write("one.csv", format!("prompt,subject\nK = cat; T = dog,{subject}\n"));
        desk.json("record --model @qwen3 --data one.csv --positions subject --layers 0")["tokens"][0]["token"].clone()
    };
    assert_eq!([first("cat"), first("dog")], [" cat", " dog"]);
}

#[test]
fn patching_a_span_of_one_token_gives_that_tokens_column() {
    let desk = desk();
    for flags in ["--site resid", "--site mlp --direction corrupt", "--site attn --metric probability"] {
        let patch = |more: &str| desk.json(&format!("patch --model @qwen3 {PAIR_FLAGS} {flags} {more}"));
        let (by_token, by_span) = (patch(""), patch("--positions changed,last --layers 1-3"));
        for layer in 1..4 {
            let row = flat(&by_token["pooled"][layer]);
            assert_near(&flat(&by_span["pooled"][layer]), &[row[2], row[row.len() - 1]], 2e-3);
        }
        assert!(by_span["pooled"][0][0].is_null());
    }
}

#[test]
fn in_causal_tracing_restoring_all_that_was_noised_gives_the_clean_probability() {
    let desk = desk();
    let result = desk.json("patch --model @llama --programs facts.csv --noise 3 --draws 2 --positions subject,last,0");
    for (item, gains) in list(&result["items"]).iter().zip(list(&result["gains"])) {
        let lost = flat(&item["clean"])[0] - flat(&item["corrupt"])[0];
        let shares = |gains: &Value| flat(gains).iter().map(|gain| gain / lost).collect::<Vec<_>>();
        assert_near(&[shares(&gains[0])[0], shares(&gains[4])[1], shares(&gains[2])[2]], &[1.0, 1.0, 0.0], 1e-3);
    }
    let by_role = desk.json("patch --model @qwen3 --programs facts.csv --draws 1 --site mlp --window 2");
    assert_eq!(by_role["items"][1]["positions"], json!([[0], [1], [2], [3], [4, 5, 6], [7]]));
}

#[test]
fn counterfacts_rows_open_as_they_are() {
    let desk = desk();
    let fact =
        json!({"prompt": "{} is in T", "subject": "egg", "target_true": {"str": "dog"}, "target_new": {"str": "cat"}});
    desk.write("cf.json", json!([{"case_id": 0, "requested_rewrite": fact, "paraphrase_prompts": ["x"]}]).to_string());
    desk.write("flat.csv", "prompt,subject,answer\negg is in T,egg,dog\n");
    let traced = |file: &str| desk.json(&format!("patch --model @qwen3 --programs {file} --draws 1"))["pooled"].clone();
    assert_eq!(traced("cf.json"), traced("flat.csv"));
    let paraphrased = desk.json("reach --model @qwen3 --programs cf.json --columns prompt=paraphrase_prompts.0");
    assert_eq!(paraphrased["items"][0]["prompt"], "x");
    assert_eq!(desk.json("reach --model @qwen3 --programs cf.json")["items"][0]["candidates"], json!(["dog", "cat"]));
}

#[test]
fn a_knockouts_control_cuts_as_many_edges_to_other_tokens() {
    let desk = desk();
    let result = desk.json("ablate --model @llama --pairs pairs.csv --from last --to word --scan 2 --out k");
    assert_eq!(each(&result["conditions"], "layers"), json!([[0, 0], [0, 2], [0, 2], [1, 3], [1, 3], [2, 4], [2, 4]]));
    for edges in list(&result["edges"]) {
        let keys = |kind: &str| list(&edges[kind]).iter().map(|edge| edge[1].as_u64().unwrap()).collect::<Vec<_>>();
        assert_eq!(keys("span").len(), keys("control").len());
        assert!(keys("control").iter().all(|key| *key > 0 && !keys("span").contains(key)));
    }
    let total = |index: usize| {
        let items = list(&result["conditions"][index]["items"]);
        items.iter().map(|item| flat(&item["logprobs"])[0].exp()).sum::<f32>()
    };
    assert_near(&flat(&result["conditions"][3]["change"]["value"]), &[total(3) / total(0) - 1.0], 1e-4);
    let with_first = desk.json("ablate --model @qwen3 --programs facts.csv --from last --to subject");
    assert_eq!([0, 1].map(|row| with_first["edges"][row]["control"][0][1] == 0), [false, true]);
    assert_says(&desk.run("report k"), &["cutting attention from last to word"]);
}
