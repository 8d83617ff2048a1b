//! What figures show, read from their SVG.

use crate::common::*;

fn texts(desk: &Desk, name: &str) -> Vec<String> {
    let svg = desk.read_text(name);
    svg.lines().filter_map(|line| Some(line.strip_suffix("</text>")?.rsplit_once('>')?.1.to_owned())).collect()
}

#[track_caller]
fn assert_shows(desk: &Desk, name: &str, wanted: &[&str]) {
    let found = texts(desk, name);
    assert!(wanted.iter().all(|text| found.iter().any(|other| other == text)), "{name} lacks {wanted:?}: {found:?}");
}

#[test]
fn a_relay_heatmap_marks_chance_and_states_n() {
    let desk = Desk::new();
    desk.run("relay --model @qwen3 --depth 2 --chains 3 --n 40 --out r");
    assert_shows(&desk, "r/relay.svg", &["chance, 1 in 3", "held-out accuracy, n = 10"]);
}

#[test]
fn choice_and_exact_differ_in_colour() {
    let desk = Desk::new();
    desk.run("reach --model @qwen3 --n 2 --out r");
    let svg = desk.read_text("r/reach.svg");
    let curves = svg.lines().filter(|line| line.contains("stroke-width=\"1.8\""));
    let colours: std::collections::HashSet<_> =
        curves.map(|line| &line.split_once("stroke=").unwrap().1[..9]).collect();
    assert_eq!(colours.len(), 2);
}

#[test]
fn programs_without_a_depth_are_drawn_at_none() {
    let desk = Desk::new();
    desk.run("ablate --model @qwen3 --programs @inputs/fact-programs.csv --heads 1.0 --out r");
    assert_shows(&desk, "r/ablate.svg", &["condition", "uncut"]);
    assert!(!desk.read_text("r/report.html").contains("depth 0"));
}

#[test]
fn a_value_under_zero_has_a_tick_under_zero() {
    let desk = Desk::new();
    desk.write("r/result.json", std::fs::read(fixture("stored/format-1/probe/result.json")).unwrap());
    desk.edit_json("r/result.json", |result| result["layers"][0]["control"] = (-0.08).into());
    desk.run("report r --out drawn");
    assert_shows(&desk, "drawn/probe.svg", &["−0.2"]);
}

#[test]
fn cutoffs_probes_and_relays_are_overlaid_and_legends_name_only_what_differs() {
    let desk = Desk::new();
    for (seed, order) in ["level", "chain"].iter().enumerate() {
        desk.run(&format!("reach --model @gpt2 --n 2 --order {order}"));
        desk.run(&format!("relay --model @gpt2 --depth 2 --n 40 --seed {seed}"));
    }
    for model in ["@gpt2", "@llama"] {
        desk.run(&format!("probe --model {model} --data @inputs/statements.csv"));
        desk.run(&format!("cutoff --model {model} --n 2 --keep all"));
    }
    desk.run("report reports --out r");
    assert_shows(&desk, "r/reach-choice.svg", &["Reach by choice accuracy in gpt2", "order level", "order chain"]);
    assert_shows(&desk, "r/fronts.svg", &["seed 0", "seed 1"]);
    assert_shows(&desk, "r/probes-accuracy.svg", &["gpt2", "llama"]);
    assert_eq!(texts(&desk, "r/cutoffs.svg").iter().filter(|text| text.contains(": cutoff ")).count(), 2);
}
