//! Users' files, as people really save them.

use serde_json::json;

use crate::common::*;

fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(to_bytes).collect()
}

/// A text in every encoding and with every line end that is read.
fn encodings(text: &str) -> Vec<Vec<u8>> {
    let (crlf, marked) = (text.replace('\n', "\r\n"), format!("\u{feff}{text}"));
    let windows = crlf.chars().map(|c| u8::try_from(c).unwrap()).collect();
    vec![
        marked.clone().into(),
        crlf.clone().into(),
        windows,
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(&crlf, u16::to_le_bytes),
    ]
}

#[test]
fn every_form_of_a_file_of_programs_gives_the_same_programs() {
    let desk = Desk::new();
    let read = |content: &[u8]| {
        desk.write("file", content);
        chainprobe::tasks::read_programs(&desk.path("file"))
            .unwrap_or_else(|e| panic!("{e}: {}", String::from_utf8_lossy(content)))
    };
    let rows = [
        json!({"prompt": " K = café, \"x\"\nprint(K):", "answer": "café", "candidates": ["egg", "café"], "depth": 1}),
        json!({"prompt": "a; b", "answer": "7", "candidates": ["7", "8"], "depth": 2}),
    ];
    let clean = read(format!("{}\n{}\n", rows[0], rows[1]).as_bytes());
    assert_eq!((clean[0].prompt.as_str(), clean[1].depth), (" K = café, \"x\"\nprint(K):", Some(2)));
    let first = "\" K = café, \"\"x\"\"\nprint(K):\"";
    let forms = [
        serde_json::to_string_pretty(&rows).unwrap(),
        format!(
            "\n{}\n\n{}",
            rows[0],
            json!({"Depth": "2", "PROMPT": "a; b", "answer": 7, "candidates": [7, 8], "note": {}})
        ),
        format!("prompt,answer,candidates,depth\n{first},café,egg|café,1\na; b,7,7|8,2\n"),
        format!(
            "My programs, December\n\n Depth ;Note;ANSWER;Candidates;Prompt;\n1,0;x; café ;egg | café;{first};\n;;;;;\n\n2;;7;7|8;\"a; b\";"
        ),
        format!("sep=\t\n\tprompt\tanswer\tcandidates\tdepth\n0\t{first}\tcafé\tegg|café\t1.0\n1\ta; b\t7\t7|8\t2\n\n"),
    ];
    for content in forms.iter().flat_map(|form| encodings(form)) {
        assert_eq!(read(&content), clean);
    }
}

#[test]
fn an_ambiguous_file_names_its_line_and_the_cause() {
    let cases: [(&[u8], &str); 13] = [
        (b"prompt,answer,candiates\na,b,b|c\n", "line 1: the column `candiates` looks like `candidates`"),
        (b"answer, prompt\nb, a\n", "line 1: a space follows every separator"),
        (b"", "empty"),
        (b"question,reply\na,b\n", "no header row names the columns prompt, answer"),
        (b"prompt,answer\na,b\nc,d,e\n", "line 3: it has more cells"),
        (b"prompt,answer\na,b\n\n\"c,d\ne,f\n", "line 4: a cell's quotes"),
        (b"prompt,answer\na,\n", "line 2: `answer` is empty"),
        (b"prompt,answer,Answer\na,b,c\n", "line 1: there are two columns `answer`"),
        (b"prompt,answer,candidates\na,b,c|d\n", "line 2: the answer \"b\" is not among"),
        (b"prompt,answer,depth\na,b,1.5\n", "line 2: `depth`"),
        (b"prompt,answer\n\xc3\xa9,b\n\xe9,b\n", "line 3 is not UTF-8"),
        (b"{\"prompt\": \"a\", \"answer\": \"b\"}\n{\"prompt\": \n", "line 3"),
        (b"PK\x03\x04", "save it as CSV"),
    ];
    let desk = Desk::new();
    for (content, message) in cases {
        desk.write("mine.csv", content);
        desk.refuses("reach --model @qwen3 --programs mine.csv", &["mine.csv", message]);
    }
    desk.refuses("reach --model @qwen3 --programs absent.csv", &["absent.csv"]);
}

#[test]
fn programs_with_only_a_prompt_and_an_answer_have_accuracies_and_no_reach() {
    let desk = Desk::new();
    desk.write("mine.csv", "prompt,answer\nK =,bear egg\n");
    let result = desk.json("reach --model @qwen3 --programs mine.csv");
    assert_eq!(
        (&result["reach"], &result["depths"][0]["choice"], &result["depths"][0]["exact"]),
        (&json!(null), &json!(null), &json!(0.0))
    );
    assert_eq!(result["items"][0]["answer_tokens"], json!([" bear", " egg"]));
}

#[test]
fn printed_programs_are_read_back_as_they_were_drawn() {
    let desk = Desk::new();
    desk.write("p.jsonl", desk.run("programs --model @qwen3 --chains 2 --depths 2,3 --n 2 --format english"));
    let ablate = |source: &str| figures(desk.json(&format!("ablate --model @qwen3 --format english {source}")));
    assert_eq!(ablate("--programs p.jsonl"), ablate("--depths 2,3 --n 2"));
    desk.refuses("ablate --model @qwen3 --programs p.jsonl", &["--format"]);
}

#[test]
fn decimal_commas_are_numbers_and_grouped_thousands_are_an_error() {
    let desk = Desk::new();
    let layers = |header: &str, row: &dyn Fn(usize) -> String| {
        desk.write("data.csv", (0..20).fold(format!("{header}\n"), |text, i| text + &row(i) + "\n"));
        desk.json("probe --model @gpt2 --data data.csv")["layers"].clone()
    };
    let clean = layers("prompt,label", &|i| format!("p{i},{i}.25"));
    assert_eq!(layers("Label;Prompt", &|i| format!("{i},25;p{i}")), clean);
    assert_eq!(layers("prompt,label", &|i| format!("p{i},\"{i},25\"")), clean);
    desk.write("data.csv", "prompt,label\na,\"1,250\"\n");
    desk.refuses("probe --model @gpt2 --data data.csv", &["line 2", "1.25 or 1250"]);
    assert_eq!(layers("Label;Prompt", &|i| format!("{i}.250;p{i}")), clean);
    desk.write("data.csv", "prompt;label\na;950\nb;1.200\nc;12,5\n");
    desk.refuses("probe --model @gpt2 --data data.csv", &["line 3", "1.200 or 1200"]);
}

#[test]
fn text_templates_and_recipes_take_the_same_encodings() {
    let desk = Desk::new();
    let template = "header = \"\"\"\nVoilà.\n\"\"\"\nroot = \"{name} = {value}\\n\"\npointer = \"{name} = {value}\\n\"\nquery = \"{name}?\"\n";
    let cases = [
        (template, "programs --model @qwen3 --n 1 --format file"),
        (
            "un café\n\nnoir, merci\n",
            "train --model @qwen3 --layer 1 --steps 1 --batch 1 --no-eval --text file --force --out t",
        ),
        ("[[step]]\ncommand = \"lens\"\nprompt = \"café\"\n", "study file --model @qwen3 --dry-run --json"),
    ];
    for (text, command) in cases {
        let run = |content: Vec<u8>| {
            desk.write("file", content);
            desk.run(command)
        };
        let clean = run(text.into());
        encodings(text).into_iter().for_each(|content| assert_eq!(run(content), clean));
    }
    desk.write("file", template.replace("{name}?", "?"));
    desk.refuses("programs --model @qwen3 --format file", &["file", "`query` must have {name}"]);
}
