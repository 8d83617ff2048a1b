//! Files in the shapes of public data sets: other names for columns, labels in several spellings, and uneven pairs.

use serde_json::{Value, json};

use crate::common::*;

#[test]
fn common_names_of_columns_are_read_with_a_note() {
    let desk = Desk::new();
    for (command, note) in [
        (
            "patch --uneven align --pairs @inputs/prefixes.json",
            "`clean_prefix` as `clean`, `patch_prefix` as `corrupt`",
        ),
        ("reach --programs @inputs/facts.json", "`attribute` as `answer`"),
        ("probe --data @inputs/statements.csv", "`statement` as `prompt`"),
    ] {
        assert_says(&desk.run(&format!("{command} --model @qwen3")), &[note]);
    }
}

#[test]
fn other_names_need_columns_and_the_error_lists_both_sets() {
    let desk = Desk::new();
    let reach = |flags: &str| figures(desk.json(&format!("reach --model @qwen3 {flags}")));
    desk.write("clean.csv", "prompt,answer\nK =,bear\n");
    desk.write("other.jsonl", json!({"question": "K =", "reply": {"text": "bear"}}).to_string());
    desk.refuses(
        "reach --model @qwen3 --programs other.jsonl",
        &["prompt, answer", "`question`, `reply`", "--columns"],
    );
    assert_eq!(
        reach("--programs other.jsonl --columns prompt=question,answer=reply.text"),
        reach("--programs clean.csv")
    );
    desk.write("two.csv", "text,sentence,answer\na,b,c\n");
    desk.refuses("reach --model @qwen3 --programs two.csv", &["both `text` and `sentence`"]);
}

#[test]
fn every_bad_row_is_named_as_the_tables_count_it() {
    let desk = Desk::new();
    let rows = (0..40).map(|row| format!("K = {row},{}\n", if row % 2 == 1 { "" } else { "bear" }));
    desk.write("p.csv", "prompt,answer\n".to_owned() + &rows.collect::<String>());
    desk.refuses("reach --model @qwen3 --programs p.csv", &["20 of 40 rows", "row 1, line 3", "25, 27", "39"]);

    desk.write("p.csv", "clean,corrupt,answer,foil\na,b c,bear,egg\na,b,bear,egg\na b,c,bear,egg\nc,d,bear,egg\n");
    desk.refuses("patch --model @qwen3 --pairs p.csv", &["row 0, line 2", "row 2, line 4", "--uneven"]);
    let skipped = desk.json("patch --model @qwen3 --pairs p.csv --uneven skip --out r");
    assert_eq!(
        (&skipped["skipped"], desk.column("r/pairs.csv", "pair")),
        (&json!([0, 2]), vec!["1".into(), "3".into()])
    );
    assert_says(&desk.read_text("r/report.html"), &["Left out as uneven: 2 pairs, rows 0, 2."]);
}

#[test]
fn labels_in_several_spellings_are_one_class_or_one_number() {
    let desk = Desk::new();
    let probe = |flags: &str| desk.json(&format!("probe --model @gpt2 --data {flags}"));
    assert_eq!(probe("@inputs/labels-float.csv")["classes"], json!(["0", "1"]));
    let cased = probe("@inputs/labels-case.csv");
    assert_eq!(cased["classes"], json!(["negative", "positive"]));
    assert_says(&cased["run"]["notes"].to_string(), &["Positive", "--labels verbatim"]);
    assert!(list(&probe("@inputs/labels-case.csv --labels verbatim")["classes"]).len() > 2);
    let rows = (0..24).map(|row| format!("p{row},{}\n", ["caf\u{e9}", "tea", "cafe\u{301}", "tea"][row % 4]));
    desk.write("accents.csv", "prompt,label\n".to_owned() + &rows.collect::<String>());
    assert_eq!(probe("accents.csv")["classes"], json!(["café", "tea"]));

    for (file, marks) in [("labels-thousands.csv", [',', '"']), ("labels-percent.csv", ['%', '"'])] {
        let written = std::fs::read_to_string(fixture(&format!("inputs/{file}"))).unwrap();
        let plain = written.lines().filter_map(|line| line.split_once(','));
        desk.write("plain.csv", plain.map(|(a, b)| format!("{a},{}\n", b.replace(marks, ""))).collect::<String>());
        let found = probe(&format!("@inputs/{file}"));
        assert_eq!((&found["labels"], &found["layers"]), (&json!("numbers"), &probe("plain.csv")["layers"]));
    }
}

#[test]
fn stray_quotes_and_padding_are_errors_with_their_lines() {
    let desk = Desk::new();
    desk.refuses("probe --model @gpt2 --data @inputs/quote.tsv", &["line 5", "quote"]);
    desk.refuses(
        "patch --model @gpt2 --pairs @inputs/pairs-spaces.csv",
        &["line 1", "a space follows every separator"],
    );
}

#[test]
fn passages_in_a_table_are_its_text() {
    let desk = Desk::new();
    let log = |file: &str, content: &str| -> Value {
        desk.write(file, content);
        let train = "train --model @qwen3 --layer 1 --steps 2 --batch 1 --no-eval --force";
        desk.json(&format!("{train} --text {file}"))["log"].clone()
    };
    let plain = log("t.txt", "a short line\nbear and egg\n");
    assert_eq!(log("t.jsonl", "{\"id\": 1, \"text\": \"a short line\"}\n{\"text\": \"bear and egg\"}\n"), plain);
    assert_eq!(log("t.csv", "id,text\n1,a short line\n2,bear and egg\n"), plain);
    assert_ne!(log("t.txt", "other words\n"), plain);
    desk.write("t.jsonl", "{\"text\": \"a short line\"}\n{\"body\": \"bear and egg\"}\n");
    desk.refuses("train --model @qwen3 --layer 1 --text t.jsonl", &["row 1", "`text` is empty or missing"]);
}

#[test]
fn files_that_are_not_text_are_named_for_what_they_are() {
    let desk = Desk::new();
    for (start, name) in [(&b"PAR1\x15\x04"[..], "Parquet"), (b"\x1f\x8b\x08\x00", "gzip")] {
        desk.write("data", start);
        for command in ["reach --programs", "patch --pairs", "probe --data", "train --layer 1 --text"] {
            desk.refuses(&format!("{command} data --model @qwen3"), &[name]);
        }
    }
}

#[test]
fn what_an_editor_does_not_show_is_kept_and_noted() {
    let desk = Desk::new();
    desk.write("p.csv", "prompt,answer\nK =,bear\nK\u{a0}=,bear\nK =,cafe\u{301}\n K =,bear\nK = ,bear\n");
    let notes = |command: &str| desk.json(&format!("{command} p.csv --model @qwen3"))["run"]["notes"].to_string();
    let scored = notes("reach --programs");
    assert_says(&scored, &["invisible character in row 1.", "(not NFC) in row 2.", "start of the prompt in row 3."]);
    assert!(!scored.contains("row 4"), "that space moves to the answer");
    assert_says(&notes("record --layers 0 --data"), &["end of the prompt in row 4."]);
    desk.write("t.txt", "a line\nbear\u{a0}and egg\n");
    let train = "train --model @qwen3 --layer 1 --steps 2 --batch 1 --no-eval --text t.txt";
    assert_says(&desk.run(train), &["t.txt has a no-break space", "in row 1."]);

    desk.write("p.jsonl", "// My prompts\n{\"prompt\": \"K =\", \"answer\": \"bear\"}\n");
    desk.refuses("reach --model @qwen3 --programs p.jsonl", &["JSON seems to start at line 2"]);
}

#[test]
fn a_row_of_totals_is_named_as_a_class_of_one() {
    let desk = Desk::new();
    let rows = (0..24).map(|row| format!("p{row},{}\n", ["0", "1", "0.", "\u{ff11}"][row % 4]));
    desk.write("p.csv", format!("prompt,label\n{}Total,12\n", rows.collect::<String>()));
    let said = desk.run("probe --model @gpt2 --data p.csv");
    assert_says(&said, &[r#"3 classes, ["0", "1", "12"]"#, r#"a row of totals: ["12"]"#]);
    assert_says(&desk.json("probe --model @gpt2 --data p.csv")["run"]["notes"].to_string(), &["a row of totals"]);
}

#[test]
fn a_list_in_a_cell_is_read_as_it_is_printed_or_refused() {
    let desk = Desk::new();
    let patch = "patch --model @qwen3 --site mlp --pairs p.csv";
    let write = |cell: &str| desk.write("p.csv", format!("clean,corrupt,answers,foils\nK = a,K = b,\"{cell}\",egg\n"));
    write("bear|cat|dog");
    let with_bars = figures(desk.json(patch));
    for cell in ["['bear', 'cat', 'dog']", "['bear' 'cat'\n 'dog']", r#"[""bear"",""cat"",""dog""]"#] {
        write(cell);
        assert_eq!(figures(desk.json(patch)), with_bars, "{cell}");
    }
    for cell in ["bear,cat", "bear cat", "bear;cat", "[33 34]"] {
        write(cell);
        desk.refuses(patch, &["`answers` is not a list", "a|b|c"]);
    }
}

#[test]
fn foils_letters_and_subjects_give_the_plain_files_result() {
    let desk = Desk::new();
    let reach = |table: &str| {
        desk.write("p.csv", table);
        figures(desk.json("reach --model @qwen3 --programs p.csv"))
    };
    let plain = reach("prompt,answer,candidates\nK =,bear,bear|egg\n");
    assert_eq!(reach("prompt,answer,foil\nK =,bear,egg\n"), plain);
    assert_eq!(reach("prompt,answer_index,choices\nK =,A,bear|egg\n"), plain);
    assert_eq!(reach("prompt,subject,answer,foil\n{} =,K,bear,egg\n"), plain);
    for (table, cause) in [
        ("prompt,answer,incorrect_idx\nK =,bear,7\n", "the foil is a token id"),
        ("prompt,answer_index,choices\nK =,A,bear|egg\nT =,1,bear|egg\n", "mixes letters and numbers"),
        ("prompt,answer,choices\nK =,B,bear|egg\n", "answer_index=answer"),
        ("prompt,answer,choices\n1 + 1 =,1,1|2|3\n", "could also be a place"),
    ] {
        desk.write("p.csv", table);
        desk.refuses("reach --model @qwen3 --programs p.csv", &[cause]);
    }
    for (table, note) in [
        ("prompt,answer\n{} =,bear\n", "no `subject` column fills"),
        ("prompt,answer,answer_id\nK =,bear,7\n", "`answer_id` was not"),
    ] {
        desk.write("p.csv", table);
        assert_says(&desk.run("reach --model @qwen3 --programs p.csv"), &[note]);
    }
}

#[test]
fn many_whole_numbers_with_commas_are_thousands() {
    let desk = Desk::new();
    let probe = |label: fn(usize) -> String| {
        let rows = (1..25).map(|row| format!("p{row},\"{}\"\n", label(row)));
        desk.write("p.csv", "prompt,label\n".to_owned() + &rows.collect::<String>());
        desk.json("probe --model @gpt2 --data p.csv")
    };
    let grouped = probe(|row| if row % 4 == 0 { format!("{row}") } else { format!("{row},250") });
    assert_eq!(
        grouped["layers"],
        probe(|row| if row % 4 == 0 { format!("{row}") } else { format!("{row}250") })["layers"]
    );
    assert_says(&grouped["run"]["notes"].to_string(), &["were read as 1250"]);
}
