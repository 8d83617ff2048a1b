//! What `answer` accepts, and the files of benchmarks.

use serde_json::{Value, json};

use crate::common::*;

fn answer(desk: &Desk, rows: &[Value], flags: &str) -> Value {
    desk.write("q.json", json!(rows).to_string());
    desk.json(&format!("answer --model @qwen3 --programs q.json {flags}"))
}

#[test]
fn an_answer_that_points_to_a_choice_is_that_choice() {
    let desk = Desk::new();
    let labelled = json!({"text": ["cat", "egg"], "label": ["1", "2"]});
    let rows = [
        json!({"question": "K?", "choices": ["cat", "egg"], "answer": 1}),
        json!({"question": "K?", "options": "cat|egg", "answer": "B"}),
        json!({"question": "K?", "choices": labelled, "answerKey": "2"}),
        json!({"question": "K?", "choices": ["cat", "egg"], "answer": "egg"}),
    ];
    for row in rows {
        assert_eq!(answer(&desk, std::slice::from_ref(&row), "")["items"][0]["answers"], json!(["egg"]), "{row}");
    }
    let listed = json!({"q": "K?", "choices": ["cat", "egg"], "answer": "B"});
    let result = answer(&desk, &[listed], "--prompt-template '{q} A: {choices.0} B: {choices.1}'");
    assert_eq!(result["items"][0]["answers"], json!(["egg", "B", "B. egg"]));
    let labelled = json!({"prompt": "K? (A) cat (B) egg", "choices": ["cat", "egg"], "label": 0});
    assert_eq!(
        answer(&desk, &[labelled], "--columns answer=label")["items"][0]["answers"],
        json!(["cat", "A", "A. cat"])
    );
    let reordered = json!({"prompt": "K? (A) egg (B) cat", "choices": ["cat", "egg"], "answer": 0});
    assert_eq!(answer(&desk, &[reordered], "")["items"][0]["answers"], json!(["cat"]));

    let doubtful = [json!({"prompt": "K?", "choices": ["1", "0"], "answer": "1"})];
    assert_eq!(answer(&desk, &doubtful, "--columns answer_index=")["items"][0]["answers"], json!(["1"]));
    assert_eq!(answer(&desk, &doubtful, "--columns answer_index=answer")["items"][0]["answers"], json!(["0"]));
    for command in ["answer", "reach"] {
        desk.refuses(&format!("{command} --model @qwen3 --programs q.json"), &["answer_index=answer", "If not"]);
    }
}

#[test]
fn a_benchmarks_own_file_keeps_its_rule() {
    let desk = Desk::new();
    let asked = |context: Value, answer: Value| json!({"context": context, "question": "K?", "answers": answer});
    let as_pairs = json!([["A", ["a.", " b."]], ["B", ["c."]]]);
    let as_columns = json!({"title": ["A", "B"], "sentences": [["a.", " b."], ["c."]]});
    let cases = [
        (asked(json!("C."), json!("5")), "strict", "C."),
        (asked(json!("C."), json!("2 + 3 = 5\n#### 5")), "gsm8k", "C."),
        (asked(json!("C."), json!({"text": ["5"], "answer_start": [0]})), "squad", "C."),
        (asked(as_pairs, json!("5")), "hotpot", "[A]\na. b.\n\n[B]\nc."),
        (asked(as_columns, json!("5")), "hotpot", "[A]\na. b.\n\n[B]\nc."),
    ];
    for (row, rule, context) in cases {
        let result = answer(&desk, &[row], "");
        assert_eq!([&result["matching"], &result["items"][0]["answers"][0]], [rule, "5"]);
        assert_eq!(result["items"][0]["prompt"], format!("{context}\n\nQuestion: K?\nAnswer:"));
    }
    assert_eq!(desk.json("answer --model @qwen3 --programs q.json --matching strict")["matching"], "strict");

    let after_solutions = answer(&desk, &[json!({"prompt": "1 + 1 = 2\n#### 2\n\n2 + 3", "answer": 5})], "");
    assert!(after_solutions["matching"] == "gsm8k" && after_solutions["tokens"].as_u64() > Some(256));
    assert_eq!(answer(&desk, &[json!({"prompt": "#### Sums\n2 + 3", "answer": 5})], "")["tokens"], 16);
    desk.write("q.csv", "prompt,answer\nK?,|2|; so 2 #### 2\n");
    assert_eq!(desk.json("answer --model @qwen3 --programs q.csv")["items"][0]["answers"], json!(["2"]));
}

#[test]
fn an_answer_that_could_not_be_matched_is_refused_or_given_room() {
    let desk = Desk::new();
    let long = [json!({"prompt": "K?", "answer": "0123456789".repeat(3)})];
    assert!(answer(&desk, &long, "")["tokens"].as_u64().unwrap() > 31);
    desk.refuses("answer --model @qwen3 --programs q.json --tokens 30", &["--tokens 30 is too few"]);
    let files = [
        ("prompt,answer\nK?,a; b", "as a|b|c, or keep the cell whole as [\"a; b\"]"),
        ("prompt,answers\nK?,\"a, b\"", "one answer or several"),
        ("prompt,answer\nK?,P(A|B)", "one answer or several"),
        ("prompt,answer\nK?,|x|", "one answer or several"),
        ("prompt,answer\nK?,\"a\nb\"", "several lines"),
        ("prompt,choices,answer\nK?,a|b,2", "no place among them"),
        ("prompt,choices,answer\nK?,a|b,1E+00", "no place among them"),
    ];
    for (file, said) in files {
        desk.write("q.csv", file);
        desk.refuses("answer --model @qwen3 --programs q.csv", &[said]);
    }
    desk.write("q.csv", "prompt,answer\nK?,\"[\"\"a; b\"\"]\"");
    assert_eq!(desk.json("answer --model @qwen3 --programs q.csv")["items"][0]["answers"], json!(["a; b"]));
}

#[test]
fn a_digit_after_a_digit_needs_its_spacing_said() {
    let desk = Desk::new();
    let tokens = |answer: &str, flags: &str| {
        desk.write("p.jsonl", json!({"prompt": "K = 17", "answer": answer}).to_string());
        desk.json(&format!("reach --model @qwen3 --programs p.jsonl {flags}"))["items"][0]["answer_tokens"].clone()
    };
    assert_eq!(tokens(" 5", ""), json!([" ", "5"]));
    assert_eq!(tokens("5", "--answer-space always"), json!([" ", "5"]));
    assert_eq!(tokens("5", "--answer-space never"), json!(["5"]));
    desk.refuses("reach --model @qwen3 --programs p.jsonl", &["follows a digit", "--answer-space never"]);
}

#[test]
fn a_candidate_can_be_chosen_over_one_that_it_starts_with() {
    let desk = Desk::new();
    desk.write("p.csv", "prompt,answer,candidates\nK =,bear cat,bear|bear cat|bear cat dog\n");
    desk.run("reach --model @qwen3 --programs p.csv --out r");
    desk.edit_json("r/result.json", |result| {
        assert_eq!(result["items"][0]["extensions"], json!([[0, 1], [0, 2], [1, 2]]));
        result["items"][0]["logprobs"] = json!([0.9f64, 0.8, 0.2].map(f64::ln));
    });
    desk.run("report r --out drawn");
    // The text is "bear" and no more with a probability of 0.1, "bear cat" with 0.6, and the longest with 0.2.
    assert_near(&[desk.column("drawn/items.csv", "margin")[0].parse().unwrap()], &[3f32.ln()], 1e-3);
}

#[test]
fn true_and_false_are_also_yes_and_no_and_letters_need_their_options() {
    let desk = Desk::new();
    let rows = [true, false].map(|truth| json!({"question": "K?", "answer": truth}));
    assert_eq!(each(&answer(&desk, &rows, "")["items"], "answers"), json!([["true", "yes"], ["false", "no"]]));
    desk.write("q.csv", "question,A,B,answer\nK?,cat,egg,B\n");
    let command = "answer --model @qwen3 --programs q.csv";
    desk.refuses(command, &["the answers are letters", "--prompt-template"]);
    desk.run(&format!(r"{command} --prompt-template '{{question}}\nA. {{a}}\nB. {{b}}\nAnswer:'"));
}

#[test]
fn reach_reads_labelled_candidates_and_refuses_years_saved_as_floats() {
    let desk = Desk::new();
    let row = |label: [&str; 2]| json!({"prompt": "K =", "choices": {"text": ["cat", "egg"], "label": label}, "answerKey": label[0]});
    desk.write("p.json", json!([row(["1", "2"]), row(["A", "B"])]).to_string());
    assert_eq!(each(&desk.json("reach --model @qwen3 --programs p.json")["items"], "answer"), json!(["cat", "cat"]));
    desk.write("p.csv", "prompt,corrupt,answer,foil\nK =,T =,1945.0,1918.0\n");
    for command in ["reach --programs", "patch --pairs"] {
        desk.refuses(&format!("{command} p.csv --model @qwen3"), &["`.0`", "integers"]);
    }
}
