//! Each command's figures, recomputed the plain way from its own evidence or from transformers' fixtures.

use std::ops::Range;

use chainprobe::engine::{CutMode, Edit, Model, Run, Site};
use serde_json::{Value, json};

use crate::common::*;

/// The log-probabilities of some answers, each from a batch of its own.
fn scores(
    model: &Model,
    prompt: &str,
    answers: &[String],
    edits: &dyn Fn(&mut chainprobe::engine::Batch, Run) -> Run,
) -> Vec<f32> {
    let ids = model.tokenizer().ids(prompt).unwrap();
    let score = |answer: &String| {
        let (mut batch, answer) = (model.batch(), model.tokenizer().answer_ids(prompt, answer).unwrap());
        let run = batch.prompt(&[&ids[..], &answer].concat()).unwrap();
        let run = edits(&mut batch, run);
        let reads: Vec<_> = answer
            .iter()
            .enumerate()
            .map(|(i, &token)| batch.predict(run, ids.len() - 1 + i, &[token]).unwrap())
            .collect();
        let results = model.run(&batch).unwrap();
        reads.into_iter().map(|read| results.get(read).unwrap().logprobs[0]).sum::<f32>()
    };
    answers.iter().map(score).collect()
}

fn candidates(item: &Value) -> Vec<String> {
    list(&item["candidates"]).iter().map(|root| format!(" {}", text(root))).collect()
}

/// A line's tokens, found by searching the prompt for its text, and its pointer.
fn line_tokens(model: &Model, program: &Value, chain: usize, level: usize) -> (Range<usize>, usize) {
    let line = list(&program["lines"]).iter().find(|line| line["chain"] == chain && line["level"] == level).unwrap();
    let (prompt, written) =
        (text(&program["prompt"]), format!("\n{} = {}\n", text(&line["name"]), text(&line["value"])));
    let (start, spans) = (prompt.find(&written).unwrap(), model.tokenizer().encode(prompt).unwrap().spans);
    let holding = |byte: usize| spans.iter().position(|span| span.contains(&byte)).unwrap();
    (holding(start + 1)..holding(start + written.len() - 1) + 1, holding(start + written.len() - 2))
}

#[test]
fn reach_has_the_contracts_fields_and_its_items_bear_out_its_accuracies() {
    let (desk, model) = (Desk::new(), model("llama"));
    let result = desk.json("reach --model @llama --n 5 --depths 1,3 --adapter @adapter.safetensors --out r");
    assert_eq!(
        (&result["format"], &result["kind"], &result["run"]["device"], &result["run"]["dtype"]),
        (&json!(1), &json!("reach"), &json!("cpu"), &json!("f32"))
    );
    assert_eq!(result["run"]["model"], json!({"id": fixture("llama"), "revision": null, "layers": 4}));
    assert_eq!(
        (&result["run"]["adapter"]["layer"], &result["settings"]["chains"], &result["settings"]["metric"]),
        (&json!(1), &json!(2), &json!("exact"))
    );
    assert_eq!(result, desk.result("r"));
    assert_eq!(desk.names("r"), ["items.csv", "reach.csv", "reach.png", "reach.svg", "report.html", "result.json"]);
    for (curve, edits) in [(&result, vec![Edit::adapt(&adapter())]), (&result["frozen"], vec![])] {
        for (row, items) in list(&curve["depths"]).iter().zip(list(&curve["items"]).chunks(5)) {
            let mut right = 0.0;
            for item in items {
                let expected = scores(&model, text(&item["prompt"]), &candidates(item), &|batch, run| {
                    batch.branch(run, edits.clone()).unwrap()
                });
                assert_close(&flat(&item["logprobs"]), &expected, 1e-6, "logprobs");
                right += f64::from(item["candidates"][usize::from(expected[1] > expected[0])] == item["answer"]);
            }
            assert_eq!(
                (&row["depth"], &row["n"], &row["choice"]),
                (&items[0]["depth"], &json!(5), &json!(right / 5.0))
            );
        }
    }
}

#[test]
fn the_last_layer_of_the_lens_is_the_models_own_answer() {
    let result = Desk::new().json(&format!("lens --model @olmo2 --top 3 --prompt '{CLEAN}'"));
    let mut expected =
        expected("olmo2")["logprobs"].rchunks(model("olmo2").architecture().vocabulary).next().unwrap().to_vec();
    let found: Vec<f32> = list(&result["layers"][4]["top"])
        .iter()
        .map(|guess| expected[guess["id"].as_u64().unwrap() as usize])
        .collect();
    expected.sort_by(|a, b| b.total_cmp(a));
    assert_eq!(found, expected[..3]);
    assert_close(&flat(&result["layers"][4]["top"][0]["logprob"]), &expected[..1], 1e-5, "logprob");
}

#[test]
fn patching_answers_of_several_tokens_matches_one_run_for_each_cell() {
    let (desk, model, answers) = (Desk::new(), model("qwen3"), [" bear egg".to_owned(), " xyz".to_owned()]);
    let length = model.tokenizer().ids(CLEAN).unwrap().len();
    let margin = |prompt: &str, edit: &dyn Fn(Run) -> Option<Edit>| {
        let both = scores(&model, prompt, &answers, &|batch, run| {
            let clean = batch.prompt(&model.tokenizer().ids(CLEAN).unwrap()).unwrap();
            batch.branch(run, edit(clean)).unwrap()
        });
        both[0] - both[1]
    };
    let (clean, corrupt) = (margin(CLEAN, &|_| None), margin(CORRUPT, &|_| None));
    for (site, layers, columns) in [("resid", 5, length), ("attn", 4, length), ("mlp", 4, length), ("head", 4, 4)] {
        let result = desk.json(&format!(
            "patch --model @qwen3 --site {site} --clean '{CLEAN}' --corrupt '{CORRUPT}' --answer 'bear egg' --foil xyz"
        ));
        let restored = |cell: usize| {
            let (layer, column) = (cell / columns, cell % columns);
            margin(CORRUPT, &|clean| match site {
                "head" => Some(Edit::replace_head(layer, column, 0..length, clean)),
                _ => Some(Edit::replace(format!("{site}.{layer}").parse().unwrap(), [column], clean)),
            })
        };
        let found: Vec<f32> =
            flat(&result["pairs"][0]["effect"]).iter().map(|effect| corrupt + effect * (clean - corrupt)).collect();
        assert_close(&found, &(0..layers * columns).map(restored).collect::<Vec<_>>(), 1e-5, site);
    }
}

#[test]
fn patching_refuses_what_has_no_effect_to_measure() {
    let (desk, patch) = (Desk::new(), "patch --model @qwen3 --answer bear --foil egg");
    desk.refuses(
        &format!("{patch} --clean 'K = bear' --corrupt 'K = a bear'"),
        &[r#"(3): ["K", " =", " bear"]"#, r#"(4): ["K", " =", " a", " bear"]"#],
    );
    desk.refuses(&format!("{patch} --clean 'K =' --corrupt 'K ='"), &["margins are equal"]);
    // Four blocks with a window of 8 cannot see 60 tokens back.
    let far = " a".repeat(60);
    desk.refuses(
        &format!("patch --model @mistral --answer bear --foil egg --clean 'K{far}' --corrupt 'T{far}'"),
        &["margins are equal"],
    );
    desk.refuses("ablate --model @qwen3 --layers 2:5", &["--layers 2:5", "0 to 3"]);
    desk.refuses("ablate --model @qwen3 --heads 1.4", &["1.4", "0 to 3"]);
    desk.refuses("ablate --model @qwen3 --order reverse", &["no `parent` edge"]);
    desk.refuses("trace --model @qwen3 --level 4", &["--level", "not 4"]);
}

#[test]
fn a_trace_is_the_patching_grid_at_its_two_chains_and_the_query() {
    let desk = Desk::new();
    let trace = desk.json("trace --model @llama --n 3 --keep all --level 3");
    desk.write("pairs.json", trace["pairs"].to_string());
    let patch = desk.json("patch --model @llama --pairs pairs.json");
    let (mut sum, mut total) = (0.0, 0.0);
    for (traced, patched) in list(&trace["pairs"]).iter().zip(list(&patch["pairs"])) {
        let (changed, weight) = (traced["position"].as_u64().unwrap() as usize, flat(&traced["change"])[0].powi(2));
        let kept: Vec<usize> =
            (0..list(&traced["effect"][0]).len()).filter(|&at| !traced["effect"][0][at].is_null()).collect();
        // Six lines of four tokens, and then the query.
        assert!(kept.windows(2).any(|pair| pair[1] > pair[0] + 1) && (24 + 5..=24 + 6).contains(&kept.len()));
        let expected: Vec<f32> =
            (0..5).flat_map(|layer| kept.iter().flat_map(move |&at| flat(&patched["effect"][layer][at]))).collect();
        assert_close(&flat(&traced["effect"]), &expected, 1e-4, "effects");
        assert_close(&flat(&traced["effect"][0][changed]), &[1.0], 1e-4, "the changed token at layer 0");
        (sum, total) = (sum + weight * flat(&traced["effect"][2][changed])[0], total + weight);
    }
    let role = list(&trace["roles"]).iter().find(|role| role["changed"] == true).unwrap();
    assert_eq!((&role["part"], &role["level"], &role["token"]), (&json!("queried"), &json!(3), &json!("pointer")));
    assert_close(&flat(&role["effect"][2]), &[sum / total], 1e-5, "the weighted mean");
}

#[test]
fn the_cutoff_is_the_mean_first_crossing_under_either_rule() {
    let (desk, model) = (Desk::new(), model("llama"));
    for keep in ["all", "solved"] {
        let result = desk.json(&format!("cutoff --model @llama --chains 2 --n 3 --keep {keep}"));
        let mut crossings = 0.0;
        for level in list(&result["levels"]) {
            let pairs = list(&level["pairs"]);
            let weight = |pair: &Value| if keep == "all" { flat(&pair["change"])[0].powi(2) } else { 1.0 };
            let at = |layer| {
                pairs.iter().map(|p| weight(p) * flat(&p["effect"])[layer]).sum::<f32>()
                    / pairs.iter().map(weight).sum::<f32>()
            };
            assert_close(&flat(&level["curve"]), &[0, 1, 2, 3, 4].map(at), 1e-5, keep);
            crossings += (0..5).position(|layer| at(layer) < 0.5).unwrap() as f64;
            for pair in pairs.iter().filter(|_| keep == "solved") {
                let words = ["answer", "foil"].map(|word| text(&pair[word]).to_owned());
                let [clean, corrupt] =
                    ["clean", "corrupt"].map(|side| scores(&model, text(&pair[side]), &words, &|_, run| run));
                assert!(
                    clean[0] > clean[1] && corrupt[1] > corrupt[0] && level["tried"].as_u64() > level["kept"].as_u64()
                );
            }
        }
        assert_eq!((&result["cutoff"]["value"], text(&result["keep"])), (&json!(crossings / 2.0), keep));
    }
}

#[test]
fn each_kind_of_cut_matches_edges_found_from_the_text() {
    for family in ["gpt2", "qwen3", "gemma3_text"] {
        let model = model(family);
        let result = Desk::new().json(&format!("ablate --model @{family} --chains 3 --depths 3,9 --n 2 --layers 0:3 --scan 2 --edges parent,control,mass-matched,query"));
        assert_eq!(list(&result["conditions"]).len(), 1 + 4 * 2);
        for condition in &list(&result["conditions"])[1..] {
            let (kind, band) = (text(&condition["edges"]), flat(&condition["layers"]));
            for item in list(&condition["items"]) {
                let (depth, prompt) = (item["depth"].as_u64().unwrap() as usize, text(&item["prompt"]));
                let line = |chain: usize, level| line_tokens(&model, item, chain % 3, level);
                let query = (0..3).map(|chain| line(chain, depth).0.end).max().unwrap()
                    ..model.tokenizer().ids(prompt).unwrap().len();
                let mut edges = Vec::new();
                for (chain, level) in (0..3).flat_map(|chain| (2..=depth).map(move |level| (chain, level))) {
                    match kind {
                        "query" => edges
                            .extend(query.clone().flat_map(|from| line(chain, level).0.map(move |key| (from, key)))),
                        _ => edges.extend(
                            line(chain + usize::from(kind == "control"), level - 1)
                                .0
                                .map(|key| (line(chain, level).1, key)),
                        ),
                    }
                }
                let mode = if kind == "mass-matched" { CutMode::MassMatched } else { CutMode::Renormalize };
                let cut = Edit::cut(band[0] as usize..band[1] as usize, edges, mode);
                let expected =
                    scores(&model, prompt, &candidates(item), &|batch, run| batch.branch(run, [cut.clone()]).unwrap());
                assert_close(&flat(&item["logprobs"]), &expected, 1e-6, &format!("{family} {kind}"));
            }
        }
    }
}

#[test]
fn heads_alone_cut_no_edges_and_their_controls_are_other_heads_of_the_same_blocks() {
    let result = Desk::new().json("ablate --model @qwen3 --n 2 --heads 1.0,1.1,3.2");
    let conditions = list(&result["conditions"]);
    assert!(conditions.len() == 5 && conditions.iter().all(|condition| condition["edges"] == "none"));
    for control in &conditions[2..] {
        let heads = flat(&control["heads"]);
        assert!(heads[..5] == [1.0, 2.0, 1.0, 3.0, 3.0] && heads[5] != 2.0, "{heads:?}");
    }
}

#[test]
fn strides_match_transformers_attention_weights() {
    for family in ["gpt2", "olmo3", "gemma3_text", "qwen3_5"] {
        let result = Desk::new().json(&format!("strides --model @{family} --programs @strides.jsonl"));
        // `[program][block][head][stride]`
        let each = &expected(family)["strides"];
        let (first, second) = each.split_at(each.len() / 2);
        assert_close(
            &flat(&result["scores"]),
            &first.iter().zip(second).map(|(a, b)| (a + b) / 2.0).collect::<Vec<_>>(),
            1e-5,
            family,
        );
        // The delta rule's heads are picked by their shares.
        for (block, stride) in
            (0..4).filter(|_| !HYBRIDS.contains(&family)).flat_map(|block| (0..3).map(move |stride| (block, stride)))
        {
            let (best, at) = (&result["best"][block][stride], |head: usize| (block * 4 + head) * 3 + stride);
            let head = best["head"].as_u64().unwrap() as usize;
            assert!((0..4).all(|other| first[at(other)] <= first[at(head)] + 1e-6));
            assert_close(&flat(&best["score"]), &[second[at(head)]], 1e-5, family);
        }
    }
}

#[test]
fn the_relay_reads_a_name_where_the_embedding_holds_it_and_noise_at_chance() {
    let result = Desk::new().json("relay --model @qwen3 --depth 3 --n 1200 --target chain,ancestor:1,ancestor:2 --token pointer,newline,last --adapter @adapter.safetensors");
    let grid = |condition: &str, target: &str, token: &str| {
        list(&result["grids"])
            .iter()
            .find(|g| g["condition"] == condition && g["target"] == target && g["token"] == token)
            .unwrap()
    };
    assert_eq!((&result["train"], list(&result["grids"]).len()), (&json!(900), 18));
    // A pointer's own token is its parent's name, and a newline's is not.
    let parent = grid("frozen", "ancestor:1", "pointer");
    assert_eq!(
        (&parent["accuracy"][0][0], &parent["accuracy"][1][0], &parent["front"][0]),
        (&json!(1.0), &json!(1.0), &json!(3))
    );
    assert!(
        flat(&parent["control"])
            .iter()
            .chain(&flat(&grid("frozen", "ancestor:1", "newline")["accuracy"][0][0]))
            .all(|&share| share < 0.12)
    );
    assert!(flat(&grid("frozen", "chain", "pointer")["control"]).iter().all(|share| (0.38..0.62).contains(share)));
    assert!(grid("frozen", "ancestor:2", "last")["accuracy"][0][0].is_null());
    let [frozen, adapted] =
        ["frozen", "adapted"].map(|condition| flat(&grid(condition, "ancestor:1", "newline")["accuracy"][1]));
    assert!(frozen[0] == adapted[0] && frozen[1..] != adapted[1..]);
}

#[test]
fn a_probes_saved_directions_give_its_scores_on_recorded_activations() {
    let desk = Desk::new();
    let rows = (0..60).map(|i| {
        format!(
            "{} = {} {},{}\n",
            ["K", "T", "M", "b"][i % 4],
            ["bear", "egg", "K"][i % 3],
            i / 12,
            ["x", "y", "z"][i % 3]
        )
    });
    desk.write("data.csv", format!("prompt,label\n{}", rows.collect::<String>()));
    let result = desk.json("probe --model @gpt2 --data data.csv");
    desk.write("used.json", result["examples"].to_string());
    let recorded = desk.json("record --model @gpt2 --data used.json --layers 2 --positions last");
    let (directions, streams) =
        (tensors(desk.path(text(&result["directions"]))), tensors(desk.path(text(&recorded["activations"]))));
    let [weight, bias] = ["weight", "bias"].map(|name| directions[name].get(2).unwrap());
    let outputs =
        streams["blocks.2.hook_resid_pre"].matmul(&weight.t().unwrap()).unwrap().broadcast_add(&bias).unwrap();
    let guesses = outputs.argmax(1).unwrap().to_vec1::<u32>().unwrap();
    let right =
        (45..60).filter(|&row| result["classes"][guesses[row] as usize] == result["examples"][row]["label"]).count();
    assert_eq!((&result["train"], &result["layers"][2]["score"]), (&json!(45), &json!(right as f64 / 15.0)));
}

#[test]
fn a_repeated_prompt_stays_on_one_side_of_a_probes_split() {
    let desk = Desk::new();
    desk.write(
        "data.csv",
        (0..60).fold("prompt,label\n".to_owned(), |text, i| format!("{text}p{},{}\n", i % 20, i % 2)),
    );
    let result = desk.json("probe --model @gpt2 --data data.csv");
    // Three of each class's ten prompts are held out.
    let prompts = each(&result["examples"], "prompt");
    let (fitted, held_out) = list(&prompts).split_at(42);
    assert!(result["train"] == 42 && held_out.iter().all(|prompt| !fitted.contains(prompt)));
}

#[test]
fn probes_say_why_they_cannot_be_fitted() {
    let desk = Desk::new();
    let refuses = |labels: Vec<String>, parts: &[&str]| {
        desk.write(
            "data.csv",
            labels
                .iter()
                .enumerate()
                .fold("prompt,label\n".to_owned(), |text, (i, label)| format!("{text}p{i},{label}\n")),
        );
        desk.refuses("probe --model @gpt2 --data data.csv", parts);
    };
    refuses(vec!["a".into(), "b".into()], &["data.csv", "2 examples are too few"]);
    refuses(vec!["a".into(); 12], &["single class", "\"a\""]);
    refuses((0..12).map(|i| format!("c{i}")).collect(), &["only in the held-out part"]);
    refuses((0..12).map(|i| if i == 5 { "n/a".into() } else { format!("{i}.5") }).collect(), &["\"n/a\" is not"]);
    desk.refuses("relay --model @gpt2 --n 4", &["4 programs are too few"]);
    desk.refuses("relay --model @gpt2 --n 20 --chains 1", &["single class"]);
}

#[test]
fn recorded_activations_are_those_of_transformers() {
    let (desk, expected) = (Desk::new(), expected("gemma3"));
    let result = desk.json(&format!(
        "record --model @gemma3 --prompt 'K =' --prompt '{CLEAN}' --site resid,head,blocks.2.hook_mlp_out --out r"
    ));
    let (stored, rows) = (tensors(desk.path("r/activations.safetensors")), list(&result["tokens"]).len());
    let last = |name: &str| numbers(&stored[name].get(rows - 1).unwrap());
    assert_close(&last("blocks.3.hook_resid_post"), &expected["resid"][4 * 40..], 1e-5, "resid");
    assert_close(&last("blocks.2.hook_mlp_out"), &expected["mlp"][2 * 40..3 * 40], 1e-5, "mlp");
    assert_close(&last(&Site::Head(0).to_string()), &expected["head"][..expected["head"].len() / 4], 1e-5, "head");
    assert_eq!((stored.len(), rows), (10, 3 + expected["ids"].len()));
    assert!(desk.read_text("r/tokens.csv").lines().nth(3).unwrap().ends_with(",' ="));
}
