//! `score`, `scan` and `record` on a corpus. `tests/reference/audit_features.py` checks them against transformers.

use serde_json::{Value, json};

use crate::common::*;

const PASSAGES: [&str; 3] = ["K = bear; print(K)", "T = egg, \"or\" a caf\u{e9}", "The tide went out before dawn."];
const STREAMING: [&str; 3] = ["score --heads 1.0", "scan --neurons 1.3,3.9", "record --site resid,mlp --layers 1"];

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("text.txt", PASSAGES.join("\n"));
    desk
}

fn long_corpus(count: usize) -> String {
    (0..count).map(|index| format!("{index} {} {}\n", PASSAGES[index % 3], PASSAGES[index / 3 % 3].repeat(4))).collect()
}

#[test]
fn a_corpus_gives_one_result_however_it_is_saved() {
    let desk = desk();
    let quoted: Vec<String> = PASSAGES.iter().map(|text| format!("7;\"{}\"\r\n", text.replace('"', "\"\""))).collect();
    let utf16 = format!("\u{feff}{}\r\n", PASSAGES.join("\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(&str, Vec<u8>); 6] = [
        ("excel.txt", format!("id\ttext\r\n{}", quoted.concat().replace("7;", "7\t")).into()),
        ("windows.txt", format!("\u{feff}{}\r\n\r\n", PASSAGES.join("\r\n\r\n")).into()),
        ("utf16.txt", utf16),
        ("rows.jsonl", PASSAGES.map(|text| json!({"id": 1, "text": text}).to_string()).join("\n").into()),
        ("list.json", json!(PASSAGES).to_string().into()),
        ("table.csv", format!("id;Text\r\n{}", quoted.concat()).into()),
    ];
    let expected = desk.json("score --model @qwen3 --text text.txt");
    for (name, content) in files {
        desk.write(name, content);
        let found = desk.json(&format!("score --model @qwen3 --text {name} --force"));
        assert_eq!(
            (&found["passages"], &found["run"]["digest"]),
            (&expected["passages"], &expected["run"]["digest"]),
            "{name}"
        );
    }

    desk.write("latin.txt", b"fine\ncaf\xe9\n");
    desk.refuses("score --model @qwen3 --text latin.txt", &["latin.txt", "line 2", "UTF-8"]);
    desk.write("two.csv", "title,body\na,b c\n");
    desk.refuses("score --model @qwen3 --text two.csv", &["body", "--columns text=NAME"]);
    desk.run("score --model @qwen3 --text two.csv --columns text=body");
    desk.refuses("score --model @qwen3 --text two.csv --columns text=bdy", &["no column `bdy`"]);
    desk.write("stray.tsv", "text\nfine\n\"Hi,\" he said\n");
    desk.refuses("score --model @qwen3 --text stray.tsv", &["line 3", "quotes"]);
    desk.write("unclosed.csv", "text\n\"Hello there\nand more\n");
    desk.refuses("score --model @qwen3 --text unclosed.csv", &["line 2", "quotes"]);
    #[cfg(unix)]
    desk.refuses("score --model @qwen3 --text /dev/null", &["read more than once"]);
    desk.write("blank.txt", "\n \n");
    desk.refuses("scan --model @qwen3 --neurons 0.0 --text blank.txt", &["no passages"]);
    desk.write("short.txt", "K\nT\n");
    desk.refuses("score --model @qwen3 --text short.txt", &["second token", "--bos always"]);
}

#[test]
fn an_edit_is_scored_beside_the_frozen_model_token_by_token() {
    let desk = desk();
    let plain = desk.json("score --model @qwen3 --text text.txt");
    let edited = desk.json("score --model @qwen3 --text text.txt --mlps 1 --out r");
    assert_near(&flat(&edited["frozen"]["passages"]), &flat(&plain["passages"]), 1e-4);
    assert!(plain["passages"][0]["logprobs"][0].is_null() && plain.get("frozen").is_none());

    let logprobs = |side: &Value| flat(&each(&side["passages"], "logprobs"));
    let falls: Vec<f32> = logprobs(&plain).iter().zip(logprobs(&edited)).map(|(frozen, own)| frozen - own).collect();
    assert_near(&flat(&edited["loss_change"]["value"]), &[falls.iter().sum::<f32>() / falls.len() as f32], 1e-4);
    assert_near(&flat(&edited["hurt"][0]["fall"]), &[falls.into_iter().fold(0.0, f32::max)], 1e-4);
    let lines: Value = desk.read_text("r/passages.jsonl").lines().map(|line| line.parse::<Value>().unwrap()).collect();
    assert_eq!(each(&lines, "logprobs"), each(&edited["passages"], "logprobs"));
    assert_says(
        &desk.run("score --model @qwen3 --text text.txt --tokens 4"),
        &["9 tokens", "not read in 3 of 3 passages"],
    );

    let looped = desk.json("score --model @qwen3 --text text.txt --loop 1:3 --loops 1");
    assert_near(&flat(&looped["frozen"]["loss"]), &flat(&plain["loss"]), 1e-4);
    assert_ne!(looped["loss"], plain["loss"]);
}

#[test]
fn a_pair_of_sentences_is_the_difference_of_their_sums_after_a_bos() {
    let desk = desk();
    desk.write("blimp.jsonl", json!({"sentence_good": PASSAGES[0], "sentence_bad": PASSAGES[2]}).to_string());
    let alone = desk.json("score --model @qwen3 --text text.txt --bos always");
    let sum = |index: usize| flat(&alone["passages"][index]["logprobs"]).iter().sum::<f32>();
    let pair = &desk.json("score --model @qwen3 --pairs blimp.jsonl")["pairs"][0];
    assert_near(
        &flat(&json!([pair["clean"], pair["corrupt"], pair["change"]])),
        &[sum(0), sum(2), sum(0) - sum(2)],
        1e-3,
    );
    assert_says(&desk.run("score --model @qwen3 --pairs blimp.jsonl --bos never"), &["differ in their first token"]);
}

#[test]
fn scan_finds_the_peaks_of_what_record_saves() {
    let desk = Desk::new();
    desk.write("long.txt", long_corpus(120));
    let scanned = desk.json("scan --model @qwen3 --text long.txt --neurons 2.9 --top 5");
    desk.run("record --model @qwen3 --text long.txt --neurons 2.9 --out r");
    let values = numbers(&tensors(desk.path("r/activations.safetensors"))["blocks.2.mlp.hook_post"]);
    let [passages, positions] = ["prompt", "position"].map(|column| desk.column("r/tokens.csv", column));
    assert!(values.len() > 4096 && values.len() == passages.len());

    let mut rows: Vec<usize> = (0..values.len()).filter(|&row| positions[row] != "0").collect();
    let unit = &scanned["units"][0];
    let frequency = rows.iter().filter(|&&row| values[row] > 0.0).count() as f32 / rows.len() as f32;
    assert_near(&flat(&unit["frequency"]), &[frequency], 1e-3);
    assert_eq!(flat(&unit["histogram"]["counts"]).iter().sum::<f32>(), rows.len() as f32);
    rows.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    let mut seen = std::collections::HashSet::new();
    rows.retain(|&row| seen.insert(&passages[row]));
    assert_near(
        &flat(&each(&unit["top"], "activation")),
        &rows[..5].iter().map(|&row| values[row]).collect::<Vec<_>>(),
        1e-4,
    );
    assert_eq!(unit["top"][0]["position"].to_string(), positions[rows[0]]);
}

#[test]
fn each_command_resumes_and_starts_again_if_its_unfinished_files_are_damaged() {
    let desk = Desk::new();
    desk.write("long.txt", long_corpus(700));
    for (index, command) in STREAMING.iter().enumerate() {
        let line = |out: &str| format!("{command} --model @qwen3 --text long.txt --out {out}{index}");
        let summary = |out: &str| {
            let result = desk.json(&line(out));
            let mut data = result["run"]["files"].clone();
            data.as_object_mut().unwrap().retain(|_, sum| !sum.is_null());
            json!([data, result["loss"], result["hurt"], result["units"]])
        };
        let expected = summary("fresh");
        for (out, is_damaged) in [("resumed", false), ("damaged", true)] {
            let progress = format!("{out}{index}/.progress");
            let entries = || {
                desk.names(&progress).into_iter().flat_map(|own| {
                    let journal = format!("{progress}/{own}");
                    desk.names(&journal).into_iter().map(move |name| (format!("{journal}/{name}"), name))
                })
            };
            let mut child = desk.spawn(&line(out));
            wait_until("a chunk is saved", || entries().any(|(_, name)| !name.contains('.')));
            child.kill().and_then(|()| child.wait()).unwrap();
            for (path, _) in entries().filter(|(_, name)| is_damaged && name.contains('.')) {
                desk.write(&path, vec![b'7'; 2000]);
            }
            assert_eq!(summary(out), expected, "{command} {out}");
        }
    }
}

#[test]
fn record_saves_more_than_its_memory_holds() {
    let desk = Desk::new();
    desk.write("long.txt", long_corpus(900));
    let result = desk.json("record --model @qwen3 --text long.txt --site resid,neuron,q,mlp --memory 160MB --out r");
    assert!(std::fs::metadata(desk.path("r/activations.safetensors")).unwrap().len() > 160_000_000);
    let last = long_corpus(900).lines().last().unwrap().to_owned();
    desk.run(&format!("record --model @qwen3 --prompt '{last}' --site mlp --layers 3 --out alone"));
    let name = text(&list(&result["tensors"]).last().unwrap()["name"]);
    let [all, alone] =
        ["r", "alone"].map(|folder| numbers(&tensors(desk.path(&format!("{folder}/activations.safetensors")))[name]));
    assert_close(&all[all.len() - alone.len()..], &alone, 1e-4, "the last passage");
}
