//! The gated delta rule on long prompts, against transformers and autograd, and what commands say of a hybrid model.
//! `tests/reference/mixers.py` makes the same reads.

use chainprobe::engine::{
    Batch, CutMode, Decoding, Dtype, Edit, Example, Kernels, Metric, Model, Options, Read, Results, Run, Site,
    SiteKind, Tensor,
};
use serde_json::{Value, json};

use crate::adapters::waves;
use crate::branches::sites;
use crate::common::*;
use crate::families::last_logprobs;

const KINDS: [SiteKind; 10] = {
    use SiteKind::*;
    [RawQ, RawK, Gate, Q, K, V, LogDecay, Beta, Pattern, Head]
};
const LENGTH: usize = 150;
const LAST: usize = LENGTH - 1;
const CHANGED: usize = 5;
const VALUE: Tolerance = Tolerance { f32: 1e-5, split: 5e-5, bf16: 0.004 };
const GRADIENT: Tolerance = Tolerance { f32: 5e-5, split: 2e-4, bf16: 0.01 };
const PAIRS: &str =
    "--clean 'K = bear; T = cat; print(K)' --corrupt 'K = egg; T = cat; print(K)' --answer bear --foil egg";

/// A hybrid fixture on one engine, with its clean run and the same with edges cut.
struct Case {
    family: &'static str,
    options: Options,
    model: Model,
    batch: Batch,
    clean: Run,
    cut: Run,
    sites: Vec<Site>,
}

fn tokens() -> Vec<u32> {
    (0..LENGTH as u32).map(|at| 1 + (7 * at * at + 3 * at) % 401).collect()
}

/// A build with the emulator leaves the other kernel sets to the plain build.
fn cases() -> impl Iterator<Item = Case> {
    let is_own = |options: &Options| !cfg!(feature = "emulate-cuda") || options.kernels == Kernels::Cuda;
    families_in_every_precision()
        .into_iter()
        .filter(move |(family, options)| HYBRIDS.contains(family) && is_own(options))
        .map(|(family, options)| {
            let model = load(&fixture(family), &options);
            let mut batch = model.batch();
            let clean = batch.prompt(&tokens()).unwrap();
            let far = (75..LENGTH).flat_map(|query| (3..10).map(move |key| (query, key)));
            let edges = far.chain([(LAST, LAST - 1), (LAST, LAST)]);
            let cut = batch.branch(clean, [Edit::cut(0..4, edges, CutMode::Renormalize)]).unwrap();
            let all = sites(&model);
            let sites =
                KINDS.iter().flat_map(|&kind| all.iter().copied().filter(move |site| site.kind() == kind)).collect();
            Case { family, options, model, batch, clean, cut, sites }
        })
}

impl Case {
    /// Compares each of the rows with the same row of a stored tensor.
    fn check(&self, name: &str, rows: impl Iterator<Item = Vec<f32>>, tolerance: &Tolerance) {
        let expected = &tensors(fixture(self.family) + "/mixers.safetensors")[name];
        let rows: Vec<Vec<f32>> = rows.collect();
        assert_eq!(rows.len(), expected.dim(0).unwrap(), "{} {name}", self.family);
        for (index, row) in rows.iter().enumerate() {
            let what = format!("{} {name}, row {index}, {:?}", self.family, self.options);
            assert_close(row, &numbers(&expected.get(index).unwrap()), tolerance.of(self.family, &self.options), &what);
        }
    }
}

/// Each position's row, projected on a fixed wave.
fn projected(results: &Results, read: Read<Tensor>) -> Vec<f32> {
    let rows = results.get(read).unwrap().flatten_from(1).unwrap().to_vec2::<f32>().unwrap();
    rows.iter().map(|row| row.iter().zip(0..).map(|(x, i)| x * (1.7 * i as f32).cos()).sum()).collect()
}

#[test]
fn every_site_of_a_mixer_and_every_prediction_match_transformers_on_a_long_prompt() {
    for mut case in cases() {
        let Case { batch, clean, cut, sites, .. } = &mut case;
        let values: Vec<_> = sites.iter().map(|&site| batch.record(*clean, site, 0..LENGTH).unwrap()).collect();
        let predictions = [*clean, *cut]
            .map(|run| (0..LENGTH).map(|at| batch.predict(run, at, &[0, 1, 2, 3]).unwrap()).collect::<Vec<_>>());
        let results = case.model.run(&case.batch).unwrap();
        case.check("values", values.into_iter().map(|read| projected(&results, read)), &VALUE);
        for (name, reads) in ["logprobs", "cut logprobs"].into_iter().zip(predictions) {
            case.check(name, reads.into_iter().map(|read| results.get(read).unwrap().logprobs.clone()), &VALUE);
        }
    }
}

#[test]
fn every_sites_gradient_matches_autograd_on_a_long_prompt_and_through_cuts() {
    for mut case in cases() {
        let Case { batch, clean, cut, sites, .. } = &mut case;
        let margin = Metric::Margin { position: LAST, answer: 300, foil: 301 };
        let [of_clean, of_cut] = [*clean, *cut].map(|run| batch.metric(run, margin.clone()).unwrap());
        let whole: Vec<_> = sites.iter().map(|&site| batch.gradient(of_clean, site, 0..LENGTH).unwrap()).collect();
        let uncut = sites.iter().filter(|site| site.kind() != SiteKind::Pattern);
        let sparse: Vec<_> = uncut.map(|&site| batch.gradient(of_cut, site, (0..LENGTH).step_by(5)).unwrap()).collect();
        let results = case.model.run(&case.batch).unwrap();
        for (name, reads) in [("gradients", whole), ("cut gradients", sparse)] {
            case.check(name, reads.into_iter().map(|read| projected(&results, read)), &GRADIENT);
        }
    }
}

#[test]
fn a_patch_at_an_early_token_reaches_the_end_as_in_transformers() {
    for mut case in cases().filter(|case| case.options.dtype == Some(Dtype::F32)) {
        let Case { batch, clean, sites, model, .. } = &mut case;
        let mut changed = tokens();
        changed[CHANGED] = 402;
        let corrupt = batch.prompt(&changed).unwrap();
        let patched = |site: &Site| {
            let last_unit = site.units(model.architecture()) - 1;
            let run = batch.branch(corrupt, [Edit::replace_units(*site, &[last_unit], [CHANGED, LAST], *clean)]);
            batch.predict(run.unwrap(), LAST, &(0..16).collect::<Vec<_>>()).unwrap()
        };
        let reads: Vec<_> = sites.iter().map(patched).collect();
        let results = case.model.run(&case.batch).unwrap();
        case.check("patched", reads.into_iter().map(|read| results.get(read).unwrap().logprobs.clone()), &VALUE);
    }
}

#[test]
fn generation_carries_the_state_of_a_long_prompt() {
    for case in cases().filter(|case| case.options.dtype == Some(Dtype::F32)) {
        let mut decoding = Decoding::default();
        decoding.tokens = 12;
        let text = case.model.generate(&case.batch, &[case.clean], &decoding).unwrap().remove(0);
        case.check("text", text.into_iter().map(|token| vec![token as f32]), &VALUE);
    }
}

/// With a large eps the heads' norm magnifies no rounding, and with every expert chosen no token can change its own.
#[test]
fn the_delta_rule_and_a_shared_expert_stay_near_f32_in_every_precision() {
    for family in ["qwen3_5_moe_text", "qwen3_next"] {
        let desk = Desk::new();
        desk.copy(family, "m");
        desk.edit_json("m/config.json", |config| {
            [config["num_experts_per_tok"], config["rms_norm_eps"]] = [json!(5), json!(0.1)]
        });
        let measured = |options: &Options| {
            let model = load(desk.path("m").to_str().unwrap(), options);
            let examples = [Example { prompt: model.tokenizer().ids(CLEAN).unwrap(), answer: vec![5, 9] }];
            let gradient = |(_, adapter): &(_, _)| model.answer_gradient(adapter, &examples).unwrap().parameters;
            [last_logprobs(&model, 3), waves(&model)[..2].iter().flat_map(gradient).collect()]
        };
        let [logprobs, gradient] = measured(&engines()[0]);
        for (_, options) in families_in_every_precision().into_iter().filter(|(own, _)| *own == "qwen3") {
            let (found, what) = (measured(&options), format!("{family} {options:?}"));
            assert_close(&found[0], &logprobs, VALUE.of(family, &options), &what);
            assert_close(&found[1], &gradient, GRADIENT.of(family, &options), &what);
        }
    }
}

#[test]
fn what_the_delta_rule_lacks_is_refused_by_name() {
    let desk = Desk::new();
    for (line, parts) in [
        (
            "ablate --model @qwen3_5 --edges mass-matched --layers 0:4",
            &["--edges mass-matched", "delta rule", "--edges control"][..],
        ),
        ("ablate --model @qwen3_5 --heads 2.5", &["--heads 2.5", "0 to 3"]),
        ("record --model @qwen3_5 --prompt K --site beta --layers 2", &["block 2", "`beta`", "delta rule"]),
        ("record --model @olmo_hybrid --prompt K --site gate --layers 2", &["block 2", "olmo_hybrid", "`gate`"]),
        (&format!("patch --model @qwen3 {PAIRS} --site log_decay"), &["qwen3", "`log_decay`", "delta rule"]),
        (
            &format!("paths --model @qwen3_5 {PAIRS} --to 1.2.q"),
            &["key head 2", "0 to 1", "write 1.2 alone, with --through"],
        ),
    ] {
        desk.refuses(line, parts);
    }
}

#[test]
fn a_grid_has_gaps_where_a_block_has_no_such_head_or_site() {
    let desk = Desk::new();
    let filled = |flags: &str| {
        let result = desk.json(&format!("patch --model @qwen3_5 {PAIRS} {flags}"));
        list(&result["pooled"]).iter().map(|row| flat(row).len()).collect::<Vec<_>>()
    };
    assert_eq!(filled("--site head"), [6, 6, 4, 6]);
    assert_eq!(filled("--site q --by head"), [2, 2, 4, 2]);
    assert_eq!(filled("--site beta --by head --method gradient"), [6, 6, 0, 6]);
    let said = desk.run(&format!("patch --model @qwen3_5 {PAIRS} --site head"));
    assert_says(&said, &["Blocks 0, 1, 3 have the gated delta rule", "6 heads"]);
    // Here the softmax block's values are shared by two heads, and the delta rule's queries by three.
    for site in ["v", "q"] {
        assert_says(
            &desk.run(&format!("patch --model @qwen3_5 {PAIRS} --site {site} --by head")),
            &["unit", "A unit is a key head"],
        );
    }
}

#[test]
fn attention_shows_signed_weights_and_ranks_heads_by_their_shares() {
    let desk = Desk::new();
    let shown = desk.json("attention --model @qwen3_5 --prompt 'K = bear; T = cat; print(K)' --heads 0.0,2.0");
    let [of_delta_rule, of_softmax] = [0, 1].map(|head| flat(&shown["prompts"][0]["weights"][head]));
    assert!(of_delta_rule.iter().any(|&weight| weight < -0.01) && of_softmax.iter().all(|&weight| weight >= 0.0));

    let said = desk.run("attention --model @qwen3_5 --n 2 --tokens 6 --out a");
    assert_says(&said, &["signed", "shares"]);
    let result = desk.result("a");
    assert_eq!(result["shares"]["previous"][2], result["scores"]["previous"][2]);
    assert!(flat(&result["shares"]["previous"]).iter().all(|share| (0.0..=1.0).contains(share)));
    assert_ne!(result["shares"]["previous"][0], result["scores"]["previous"][0]);
}

#[test]
fn strides_count_every_value_that_the_convolution_gives_a_pointer_to() {
    let result = Desk::new().json("strides --model @qwen3_5 --programs @strides.jsonl");
    let expected = numbers(&tensors(fixture("qwen3_5/mixers.safetensors"))["stride shares"]);
    assert_close(&flat(&result["shares"]), &expected, 1e-5, "shares");
}

#[test]
fn heads_that_only_decay_are_not_taken_for_readers_of_the_parent_line() {
    let desk = Desk::new();
    assert_says(&desk.run("strides --model @qwen3_5 --n 20"), &["No head", "is seen to read"]);
    assert_says(&desk.run("strides --model @qwen3_5 --n 20 --order interleaved"), &["not in level order", "decay"]);
}

#[test]
fn a_cut_says_what_the_convolution_lets_through() {
    let desk = Desk::new();
    let leaks = |layers: &str| {
        let said = desk
            .run(&format!("ablate --model @qwen3_5 --n 2 --depths 3 --edges parent --layers {layers} --out a --force"));
        (each(&desk.result("a")["conditions"], "leak"), said.contains("with the delta rule leak"))
    };
    let (found, is_said) = leaks("1:4");
    assert!(is_said && found[0].is_null());
    assert_eq!([&found[1]["blocks"], &found[1]["reach"]], [2, 3]);
    assert!((1..found[1]["edges"].as_u64().unwrap()).contains(&found[1]["bypassed"].as_u64().unwrap()));
    assert_eq!(leaks("2:3"), (json!([Value::Null, Value::Null]), false));
}
