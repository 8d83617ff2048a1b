//! `logits`, `paths`, `circuit`, `attention` and the newer options of `patch` and `ablate`, against one another and in every
//! kernel set. tests/reference checks each against transformers.

use std::ops::Range;

use serde_json::{Value, json};

use crate::common::*;

const PAIRS: &str = "clean,corrupt,answer,foil\n\
    K = bear; T = cat; then print(K) now,K = egg; T = dog; then print(K) now,bear,egg\n\
    cat = T; print(T),dog = T; print(T),cat,dog\n\
    M = T; K = bear; print(K),M = T; K = egg; print(K),bear,egg\n";
/// Every family but Ouro, which has no graph, and those whose blocks another here repeats.
fn with_edges() -> impl Iterator<Item = &'static str> {
    FAMILIES
        .into_iter()
        .filter(|family| !["ouro", "gemma3", "gemma3_text", "olmo2", "qwen2", "qwen3_5_moe_text"].contains(family))
}

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("pairs.csv", PAIRS);
    desk
}

fn kernel_sets() -> Vec<&'static str> {
    let cuda = cfg!(feature = "emulate-cuda").then_some("--kernels cuda --device cpu --dtype f32");
    ["", "--kernels portable"].into_iter().chain(cuda).collect()
}

/// The kernel sets that a slow test checks on every family. A build with the emulator leaves the others to the plain build.
fn own_kernel_sets() -> Vec<&'static str> {
    kernel_sets().split_off(if cfg!(feature = "emulate-cuda") { 2 } else { 0 })
}

fn margins(result: &Value, side: &str) -> Vec<f32> {
    flat(&each(&result["pairs"], &format!("{side}_margin")))
}

fn mean(numbers: &[f32]) -> f32 {
    numbers.iter().sum::<f32>() / numbers.len() as f32
}

/// Every edge's name and score.
fn scores(desk: &Desk, folder: &str) -> Vec<(String, f32)> {
    let file: Value = serde_json::from_slice(&desk.read(&format!("{folder}/circuit.json"))).unwrap();
    file["edges"].as_object().unwrap().iter().map(|(name, edge)| (name.clone(), flat(&edge["score"])[0])).collect()
}

#[test]
fn with_all_edges_a_circuit_is_the_clean_run_and_with_none_the_corrupt_one() {
    let desk = desk();
    for (family, kernels) in with_edges().flat_map(|family| own_kernel_sets().into_iter().map(move |k| (family, k))) {
        for (edges, side, adapter) in
            [(0, "corrupt", ""), (9999, "clean", ""), (0, "corrupt", "--adapter @adapter.safetensors")]
        {
            let flags = format!("--model @{family} --pairs pairs.csv --steps 0 --no-curve {kernels} {adapter}");
            let result = desk.json(&format!("circuit {flags} --edges {edges}"));
            assert_close(&flat(&result["circuit"]["margins"]), &margins(&result, side), 1e-4, &flags);
        }
    }
}

/// By the chain rule, a source's edges add up to its whole effect. Under a post-norm a head has another way to act,
/// through the divisor, so there this holds for the MLPs.
#[test]
fn edge_scores_add_up_to_the_gradients_estimates_of_their_sources() {
    let desk = desk();
    for (family, kernels) in with_edges().flat_map(|family| own_kernel_sets().into_iter().map(move |k| (family, k))) {
        let flags = format!("--model @{family} --pairs pairs.csv --adapter @adapter.safetensors {kernels}");
        let circuit = desk.json(&format!("circuit {flags} --steps 0 --no-curve --out c --force"));
        let has_post_norm = circuit["held_fixed"] == "post_norm_divisor";
        assert_eq!(has_post_norm, family.starts_with("gemma") || ["olmo3", "olmo_hybrid"].contains(&family));
        let scores = scores(&desk, "c");
        let site = if has_post_norm { "mlp" } else { "head" };
        let patch = desk.json(&format!("patch {flags} --site {site} --method gradient --direction corrupt --check 0"));
        // The mean over pairs of what corrupting some of a block's cells costs.
        let estimate = |block: usize, cells: Range<usize>| {
            let of_pair = |pair: &Value| {
                let own = flat(&pair["effect"][block]).into_iter().skip(cells.start).take(cells.len());
                own.sum::<f32>() * flat(&pair["change"])[0]
            };
            mean(&list(&patch["pairs"]).iter().map(of_pair).collect::<Vec<_>>())
        };
        let mut expected = Vec::new();
        for block in 0..4 {
            let heads = 0..flat(&patch["pooled"][block]).len();
            match has_post_norm {
                true => expected.push((format!("m{block}->"), estimate(block, 0..usize::MAX))),
                false => expected.extend(heads.map(|h| (format!("a{block}.h{h}->"), estimate(block, h..h + 1)))),
            }
        }
        let of_source = |source: &String| {
            -scores.iter().filter(|(name, _)| name.starts_with(source)).map(|(_, score)| score).sum::<f32>()
        };
        let (found, expected): (Vec<f32>, Vec<f32>) =
            expected.iter().map(|(source, gain)| (of_source(source), gain)).unzip();
        assert!(expected.iter().any(|gain| gain.abs() > 0.01), "{flags}");
        assert_close(&found, &expected, 2e-4, &flags);
    }
}

/// Integrated gradients are complete: with enough steps, the input's edges add up to the whole change.
#[test]
fn the_inputs_integrated_scores_add_up_to_the_change_in_margin() {
    let desk = desk();
    let result = desk.json("circuit --model @gpt2 --pairs pairs.csv --steps 400 --no-curve --out c");
    let sum: f32 =
        scores(&desk, "c").iter().filter(|(name, _)| name.starts_with("input->")).map(|(_, score)| score).sum();
    assert_near(&[sum], &[mean(&margins(&result, "clean")) - mean(&margins(&result, "corrupt"))], 0.02);
}

#[test]
fn every_kernel_set_and_budget_gives_the_same_circuit_paths_and_patterns() {
    let desk = desk();
    let found = |family: &str, how: &str| {
        let flags = format!("--model @{family} --pairs pairs.csv {how} --force");
        let metric = if family == "mistral" { "probability" } else { "margin" };
        let circuit = desk.json(&format!("circuit {flags} --steps 2 --metric {metric} --out c"));
        let paths = desk.json(&format!("paths {flags} --to 2.1,3.0.k"));
        let patch = desk.json(&format!("patch {flags} --site pattern,q,k,v --by head-token"));
        let ablate = desk.json(&format!("ablate {flags} --heads 1.1 --mlps 2 --with mean"));
        [
            scores(&desk, "c").into_iter().map(|(_, score)| 1000.0 * score).collect(),
            flat(&each(&circuit["curve"], "faithfulness")),
            flat(&paths["effect"]),
            flat(&json!([patch["pooled"], each(&patch["others"], "pooled")])),
            flat(&each(&ablate["conditions"], "margins")),
        ]
    };
    for family in ["mistral", "gpt_neox"] {
        let expected = found(family, "");
        for how in kernel_sets().into_iter().skip(1).chain(["--memory 52MB"]) {
            found(family, how).iter().zip(&expected).for_each(|(own, expected)| assert_close(own, expected, 1e-3, how));
        }
    }
}

#[test]
fn logit_shares_sum_to_the_logit_difference_in_every_family() {
    let desk = desk();
    for (family, kernels) in FAMILIES.iter().flat_map(|family| own_kernel_sets().into_iter().map(move |k| (family, k)))
    {
        let flags = format!("--model @{family} --pairs pairs.csv --adapter @adapter.safetensors {kernels}");
        let result = desk.json(&format!("logits {flags}"));
        let sum: f32 = flat(&json!([result["heads"], result["mlps"], result["rest"]])).iter().sum();
        assert_close(&[sum], &flat(&result["total"]), 1e-4, &flags);
        assert_ne!(result["adapter"], 0.0, "{flags}");
        if result["is_capped"] == false {
            assert_close(&[sum], &[mean(&margins(&result, "clean"))], 1e-4, &flags);
        }
    }
}

#[test]
fn the_last_blocks_paths_to_the_logits_are_its_heads_whole_effects() {
    let desk = desk();
    let flags = "--model @olmo3 --pairs pairs.csv";
    let paths = desk.json(&format!("paths {flags}"));
    let patch = desk.json(&format!("patch {flags} --site head --direction corrupt"));
    let ablate = desk.json(&format!("ablate {flags} --heads 3.2 --with resample --controls 0"));
    let clean = mean(&margins(&paths, "clean"));
    let change = clean - mean(&margins(&paths, "corrupt"));
    let losses = |effects: &Value, scale: f32| flat(effects).iter().map(|effect| effect * scale).collect::<Vec<_>>();
    assert_near(&losses(&paths["effect"][3], clean), &losses(&patch["pooled"][3], change), 1e-4);
    assert_near(
        &flat(&ablate["conditions"][1]["margin_difference"]["value"]),
        &losses(&paths["effect"][3][2], clean),
        1e-4,
    );
    assert!((losses(&paths["effect"][0], clean)[0] - losses(&patch["pooled"][0], change)[0]).abs() > 1e-3);

    let to_heads = desk.json(&format!("paths {flags} --to 2.0.q"));
    assert!(flat(&to_heads["effect"]).len() == 8 && to_heads["effect"][2][0].is_null());
}

#[test]
fn a_family_that_a_method_cannot_treat_exactly_is_refused_by_name() {
    let desk = desk();
    desk.refuses("circuit --model @ouro --pairs pairs.csv", &["ouro", "no exact graph", "`paths`"]);
    desk.refuses("patch --model @gpt_neox --pairs pairs.csv --site mid", &["gpt_neox", "no `mid`"]);
    desk.refuses("patch --model @olmoe --pairs pairs.csv --site neuron", &["olmoe", "experts"]);
    desk.refuses("ablate --model @olmoe --pairs pairs.csv --neurons 1.1", &["--neurons 1.1", "olmoe"]);
}

#[test]
fn a_circuit_of_prompts_beyond_the_context_is_refused() {
    let (desk, lead) = (desk(), "T = cat; ".repeat(100));
    desk.write("long.csv", format!("clean,corrupt,answer,foil\n{lead}K = bear,{lead}K = egg,bear,egg\n"));
    desk.refuses("circuit --model @gpt2 --pairs long.csv", &["256"]);
}

#[test]
fn bad_settings_name_their_flag() {
    let desk = desk();
    desk.write("long.csv", "clean,corrupt,answer,foil\nK =,T =,bear cub,egg\n");
    let uneven = "--clean 'K = big old cat;' --corrupt 'K = egg;' --answer cat --foil egg --uneven align";
    let long = "--clean 'K = bear;' --corrupt 'K = egg;' --answer 'bear cub' --foil egg";
    for (line, parts) in [
        ("paths --pairs pairs.csv --to 0.1.q", &["--to", "block 0"][..]),
        ("paths --pairs pairs.csv --to 4.0", &["--to 4.0", "out of range"]),
        ("paths --pairs pairs.csv --to 1.2.k", &["key head 2", "0 to 1"]),
        ("paths --pairs pairs.csv --to 1.2.z", &["1.2.z", "9.9.q"]),
        ("paths --pairs pairs.csv --through q", &["--through"]),
        ("patch --pairs pairs.csv --site mlp --by head", &["--site mlp", "no heads"]),
        ("patch --pairs pairs.csv --by neuron", &["--site neuron"]),
        ("patch --pairs pairs.csv --check 3", &["--method gradient"]),
        ("ablate --heads 1.0 --with mean", &["--pairs"]),
        ("ablate --pairs pairs.csv --mlps 0-3", &["--controls 0"]),
        ("attention --heads 1.4", &["--heads 1.4"]),
        ("attention --tokens 1000", &["--tokens 1000"]),
        ("lens --prompt K --track 'bear cub'", &["--track", "one token"]),
        (&format!("circuit {uneven}"), &["`circuit`", "--uneven skip"]),
        (&format!("patch {uneven} --site pattern"), &["--site pattern", "--uneven skip"]),
        ("ablate --pairs long.csv --mlps 1 --with mean", &["--with mean", "one token"]),
        (&format!("logits {long}"), &["`logits`", "one token"]),
        (&format!("patch {long} --method gradient"), &["--method gradient", "one token"]),
    ] {
        desk.refuses(&format!("{line} --model @qwen3"), parts);
    }
}

#[test]
fn the_circuit_recipe_takes_a_users_pairs_to_one_report() {
    let desk = desk();
    let said =
        desk.run("study circuit --model @llama --pairs pairs.csv --uneven skip --set n=2 --set edges=90 --out s");
    assert_says(&said, &["over 3 pairs, a circuit of", "faithfulness", "With fewer than 10 pairs"]);

    let mut helping: Vec<(usize, f32)> =
        flat(&desk.result("s/writers")["effect"]).into_iter().enumerate().skip(4).collect();
    let clean = mean(&margins(&desk.result("s/writers"), "clean"));
    assert!(clean < 0.0, "a helper's effect should be positive here");
    helping.sort_by(|a, b| b.1.total_cmp(&a.1));
    let mut writers: Vec<[usize; 2]> = helping[..3].iter().map(|(index, _)| [index / 4, index % 4]).collect();
    writers.sort();
    assert_eq!(desk.result("s/attention")["heads"], json!(writers));
    assert_eq!(desk.result("s/ablate")["conditions"][1]["heads"], json!(writers));
    assert_eq!(each(&desk.result("s/feeders-through-q")["receivers"], "input"), json!(["q", "q", "q"]));
    let page = desk.read_text("s/report.html");
    assert_says(
        &page,
        &["Logit attribution", "Paths to the logits", "Head by head", "Faithfulness against size", "into a head's q"],
    );
}

#[test]
fn a_circuits_page_says_when_it_is_unfaithful_and_draws_each_of_its_nodes() {
    let desk = desk();
    assert_says(
        &desk.run("circuit --model @gpt2 --pairs pairs.csv --edges 0"),
        &["the circuit is empty", "On the curve, --edges"],
    );
    let result = desk.json("circuit --model @gpt2 --pairs pairs.csv --edges 60 --no-curve --out c");
    let drawing = desk.read_text("c/circuit.svg");
    assert!(list(&result["circuit"]["edges"]).len() > 10);
    for edge in list(&result["circuit"]["edges"]) {
        assert_says(&drawing, &[&format!(">{}</text>", text(&edge["source"]))]);
    }
}

#[test]
fn a_page_names_what_would_mislead() {
    let desk = desk();
    desk.write("uneven.csv", "clean,corrupt,answer,foil\nK = big old cat; K =,K = egg; K =,cat,egg\n");
    for (line, parts) in [
        ("paths --pairs pairs.csv", &["prefers the foil", "positive for a head that helps"][..]),
        ("paths --pairs uneven.csv --uneven align", &["In 1 pair the prompts differ in length"]),
        ("ablate --pairs uneven.csv --uneven align --mlps 1 --with resample", &["may be understated"]),
        (&format!("circuit {PAIR_FLAGS} --metric probability --no-curve"), &["changes by less than 0.01"]),
        (
            "patch --pairs pairs.csv --method gradient --check 0",
            &["gradient's estimates", "No estimate of resid was checked"],
        ),
        ("patch --pairs pairs.csv --site v", &["key heads", "key head 1 serves heads 2 to 3"]),
        ("paths --pairs pairs.csv --to a2.h3 --through v", &["path to 2.1.v", "numbered by key head"]),
        ("attention --heads 1.1 --tokens 5", &["of 1 head named"]),
    ] {
        assert_says(&desk.run(&format!("{line} --model @llama")), parts);
    }
}

#[test]
fn zeroing_reaches_the_later_tokens_of_an_answer() {
    let desk = desk();
    // With no heads, nothing of the prompt reaches the token where the answer and the foil part.
    desk.write("long.csv", "clean,corrupt,answer,foil\nK =,T =,cat bear,cat egg\nM =,T =,cat bear,cat egg\n");
    let heads: Vec<String> = (0..16).map(|index| format!("{}.{}", index / 4, index % 4)).collect();
    let result = desk.json(&format!("ablate --model @llama --pairs long.csv --heads {} --controls 0", heads.join(",")));
    let [clean, zeroed] = [0, 1].map(|index| flat(&result["conditions"][index]["margins"]));
    assert!((clean[0] - clean[1]).abs() > 1e-3 && (zeroed[0] - zeroed[1]).abs() < 1e-5, "{clean:?} {zeroed:?}");
}

#[test]
fn the_lens_of_a_long_prompt_takes_its_last_positions_unless_asked() {
    let desk = Desk::new();
    let line = format!("lens --model @llama --prompt '{}' --track egg", "K = T; ".repeat(30));
    let [usual, all] = ["", "--positions all"].map(|flag| desk.json(&format!("{line} {flag}")));
    let length = list(&all["token_ids"]).len();
    assert_eq!(list(&usual["positions"]), &list(&all["positions"])[length - 64..]);
    assert_eq!(list(&all["tracked"]["rank"]).len(), length);
}

#[test]
fn the_gradients_headline_is_the_largest_exact_effect_that_was_checked() {
    let desk = desk();
    let said = desk.run("patch --model @llama --pairs pairs.csv --site head --method gradient --check 16 --out g");
    let exact = flat(&desk.json("patch --model @llama --pairs pairs.csv --site head")["pooled"]);
    let (index, effect) = exact.iter().enumerate().max_by(|a, b| a.1.abs().total_cmp(&b.1.abs())).unwrap();
    assert_says(&said, &[&format!("the strongest at head {}.{} ({effect:.2};", index / 4, index % 4)]);
}
