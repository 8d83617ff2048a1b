//! Projection and interchange in the engine, and the commands that find directions and use them.
//! `tests/reference/audit_spans.py` checks the commands' numbers against transformers.

use chainprobe::engine::{Batch, Edit, Metric, Model, Run, Site, Subspace, Tensor};
use serde_json::{Value, json};

use crate::common::*;

/// Two directions that are neither orthogonal nor of unit length.
fn slanted(width: usize) -> [Vec<f32>; 2] {
    [1.7, 0.4].map(|rate: f32| (0..width).map(|i| 0.5 + (rate * i as f32).cos()).collect())
}

/// The part of a vector in the span of [`slanted`], by the normal equations.
fn component(x: &[f32]) -> Vec<f32> {
    let [a, b] = slanted(x.len());
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let determinant = dot(&a, &a) * dot(&b, &b) - dot(&a, &b).powi(2);
    let of_a = (dot(&b, &b) * dot(&a, x) - dot(&a, &b) * dot(&b, x)) / determinant;
    let of_b = (dot(&a, &a) * dot(&b, x) - dot(&a, &b) * dot(&a, x)) / determinant;
    a.iter().zip(&b).map(|(a, b)| of_a * a + of_b * b).collect()
}

fn span(model: &Model, site: Site) -> Subspace {
    let [a, b] = slanted(site.width(model.architecture()));
    let sum: Vec<f32> = a.iter().zip(&b).map(|(a, b)| a + b).collect();
    Subspace::spanned_by(&[&a[..], &b, &sum].concat(), a.len()).unwrap()
}

fn prompts(model: &Model, batch: &mut Batch) -> [Run; 2] {
    [CLEAN, CORRUPT].map(|text| batch.prompt(&model.tokenizer().ids(text).unwrap()).unwrap())
}

#[test]
fn projection_interchange_and_zeroing_match_their_definitions_at_any_site() {
    let sites =
        [("qwen3", Site::Resid(2)), ("gpt_neox", Site::K(1)), ("olmo3", Site::Neuron(1)), ("qwen3_5", Site::V(1))];
    for ((family, site), options) in
        sites.into_iter().flat_map(|own| engines().into_iter().map(move |options| (own, options)))
    {
        let model = load(&fixture(family), &options);
        let (mut batch, along) = (model.batch(), span(&model, site));
        assert_eq!(along.rank(), 2);
        let [clean, corrupt] = prompts(&model, &mut batch);
        let edits = [
            Edit::project(site, [17], &along),
            Edit::project_each(site, &along),
            Edit::interchange(site, [17], clean, &along),
            Edit::zero(site, [17], [0]),
        ];
        let edited = edits.map(|edit| batch.branch(corrupt, [edit]).unwrap());
        let reads: Vec<_> =
            [clean, corrupt].iter().chain(&edited).map(|&run| batch.record(run, site, [17]).unwrap()).collect();
        let results = model.run(&batch).unwrap();
        let found: Vec<Vec<f32>> = reads.into_iter().map(|read| numbers(results.get(read).unwrap())).collect();

        let (of_donor, of_own, own) = (component(&found[0]), component(&found[1]), &found[1]);
        let projected: Vec<f32> = own.iter().zip(&of_own).map(|(x, part)| x - part).collect();
        let interchanged: Vec<f32> = projected.iter().zip(&of_donor).map(|(x, part)| x + part).collect();
        let mut zeroed = own.clone();
        zeroed[..own.len() / site.units(model.architecture())].fill(0.0);
        for (found, expected) in found[2..].iter().zip([&projected, &projected, &interchanged, &zeroed]) {
            assert_close(found, expected, 1e-5, &format!("{family} {options:?}"));
        }
    }
}

#[test]
fn gradients_through_the_new_edits_match_finite_differences() {
    const STEP: f32 = 2e-3;
    for options in engines() {
        let model = load(&fixture("qwen3"), &options);
        let (mut batch, along) = (model.batch(), span(&model, Site::Resid(2)));
        let [clean, corrupt] = prompts(&model, &mut batch);
        let last = batch.length(corrupt).unwrap() - 1;
        // It mixes its positions, and is not linear.
        let forward = |x: &Tensor| x.tanh()?.broadcast_add(&x.sum_keepdim(0)?);
        let backward =
            |x: &Tensor, dy: &Tensor| (dy * x.tanh()?.sqr()?.affine(-1.0, 1.0)?)?.broadcast_add(&dy.sum_keepdim(0)?);
        let edits = [
            Edit::project_each(Site::Resid(2), &along),
            Edit::interchange(Site::Mlp(1), [17, last], clean, &along),
            Edit::zero(Site::Neuron(1), [17], 0..30),
            Edit::zero(Site::Pattern(2), [last], [1, 2]),
            Edit::map_with_backward(Site::Attn(2), Some(vec![3, 17, last]), forward, backward),
        ];
        let margin = Metric::Margin { position: last, answer: 300, foil: 301 };
        let wave = &slanted(40)[0];
        let mut asked = Vec::new();
        for edit in [None].into_iter().chain(edits.map(Some)) {
            let run = batch.branch(corrupt, edit).unwrap();
            let metric = batch.metric(run, margin.clone()).unwrap();
            let moved = [STEP, -STEP].map(|step| {
                let edit = Edit::add(Site::Resid(1), [17], wave.iter().map(|x| step * x).collect());
                let run = batch.branch(run, [edit]).unwrap();
                batch.metric(run, margin.clone()).unwrap()
            });
            asked.push((batch.gradient(metric, Site::Resid(1), [17]).unwrap(), moved));
        }
        let results = model.run(&batch).unwrap();
        let mut slopes = Vec::new();
        for (gradient, [up, down]) in asked {
            let slope: f32 = numbers(results.get(gradient).unwrap()).iter().zip(wave).map(|(g, w)| g * w).sum();
            let difference = (results.get(up).unwrap().value - results.get(down).unwrap().value) as f32 / (2.0 * STEP);
            assert_near(&[slope], &[difference], 1e-3);
            slopes.push(slope);
        }
        assert!(slopes[1..].iter().all(|slope| (slope - slopes[0]).abs() > 2e-3), "each edit must matter: {slopes:?}");
    }
}

#[test]
fn the_named_weights_give_the_models_own_activations() {
    for (family, layer) in [("gpt2", 1), ("llama", 2), ("gpt_neox", 1), ("fp8", 1), ("qwen3_5", 2)] {
        let model = model(family);
        let mut batch = model.batch();
        let run = batch.prompt(&[7]).unwrap();
        let sites = [
            Site::Resid(layer),
            Site::RawK(layer),
            Site::Head(layer),
            Site::Attn(layer),
            Site::Neuron(layer),
            Site::Mlp(layer),
        ];
        let reads = sites.map(|site| batch.record(run, site, [0]).unwrap());
        let results = model.run(&batch).unwrap();
        let [stream, keys, heads, attn, neurons, mlp] = reads.map(|read| results.get(read).unwrap().clone());
        let weight = |name: &str| model.weight(&format!("blocks.{layer}.{name}")).unwrap();
        let affine = |x: &Tensor, w: Tensor, b: Tensor| numbers(&x.matmul(&w).unwrap().broadcast_add(&b).unwrap());
        assert_close(
            &affine(&heads, weight("attn.W_O").flatten_to(1).unwrap(), weight("attn.b_O")),
            &numbers(&attn),
            1e-5,
            family,
        );
        assert_close(&affine(&neurons, weight("mlp.W_out"), weight("mlp.b_out")), &numbers(&mlp), 1e-5, family);

        let mut x = numbers(&stream);
        let centre = if family.starts_with("gpt") { x.iter().sum::<f32>() / 40.0 } else { 0.0 };
        let size = (x.iter().map(|x| (x - centre).powi(2)).sum::<f32>() / 40.0).sqrt();
        let (gain, bias) = (numbers(&weight("ln1.w")), numbers(&weight("ln1.b")));
        x.iter_mut().enumerate().for_each(|(i, x)| *x = (*x - centre) / size * gain[i] + bias[i]);
        let last = model.architecture().heads_at(layer) - 1;
        let normed = Tensor::new(x, stream.device()).unwrap().unsqueeze(0).unwrap();
        let of_last_head =
            affine(&normed, weight("attn.W_K").get(last).unwrap(), weight("attn.b_K").get(last).unwrap());
        assert_close(&of_last_head, &numbers(&keys)[keys.elem_count() - of_last_head.len()..], 2e-3, family);
    }
    assert_says(&model("llama").weight("pos_embed.W_pos").unwrap_err().to_string(), &["no weight", "W_Q"]);
}

/// Each prompt has its label's word early, and is paired with the other label's.
fn desk() -> Desk {
    let desk = Desk::new();
    let mut rows = String::from("prompt,corrupt,word,answer,foil,label,group\n");
    for (index, name) in "KTMBCDEFGHJLNPQR".chars().enumerate() {
        for [own, other] in [["bear", "egg"], ["egg", "bear"]] {
            rows += &format!("{name} = {own}; so print,{name} = {other}; so print,{own},{own},{other},{own},{index}\n");
        }
    }
    desk.write("rows.csv", rows);
    desk
}

#[test]
fn a_probe_reads_the_named_token_and_is_scored_on_a_second_file() {
    let desk = desk();
    desk.write("flipped.csv", "prompt,word,label\nX; bear so,bear,egg\nX; egg so,egg,Bear\n");
    desk.write("other.csv", "prompt,word,label\nX; bear so,bear,cat\n");
    for method in ["ridge", "means"] {
        let probe = format!("probe --model @qwen3 --data rows.csv --method {method} --positions word");
        let first = &desk.json(&format!("{probe} --test flipped.csv"))["layers"][0];
        assert_eq!([&first["score"], &first["test"]["score"]], [1.0, 0.0], "{method}");
        desk.refuses(&format!("{probe} --test other.csv"), &["row 0", "\"cat\""]);
        desk.refuses(&format!("{probe} --test rows.csv"), &["not held out"]);
    }
    assert_eq!(desk.json("probe --model @qwen3 --data rows.csv")["layers"][0]["score"], 0.5);
    assert_eq!(list(&desk.json("probe --model @qwen3 --data rows.csv --site neuron --out n")["layers"]).len(), 4);
    desk.refuses("patch --model @qwen3 --pairs rows.csv --along n/directions.safetensors", &["`neuron`", "`resid`"]);
}

/// At layer 0 the two words' embeddings are all that differs, so their difference of means is the whole change.
#[test]
fn directions_are_tested_on_held_out_rows_beside_random_ones() {
    let desk = desk();
    let probed = desk.json("probe --model @qwen3 --data rows.csv --method means --positions word --out p");
    let held_out: Vec<Value> = list(&probed["examples"])[24..].iter().map(|own| own["row"].clone()).collect();
    let is_held_out = |rows: &Value| list(rows).len() == 8 && list(rows).iter().all(|row| held_out.contains(row));

    let patch = desk.json("patch --model @qwen3 --pairs rows.csv --along p/directions.safetensors --positions changed");
    assert!(is_held_out(&each(&patch["items"], "row")));
    assert_near(&flat(&patch["pooled"][0]), &[1.0], 1e-3);
    assert!(patch["others"][0]["along"] == "random" && flat(&patch["others"][0]["pooled"][0])[0].abs() < 0.5);

    assert_says(&patch["run"]["notes"].to_string(), &["were fitted at word"]);

    let steered = desk.json(
        "reach --model @qwen3 --programs rows.csv --steer p/directions.safetensors --layer 1,3 --strength -0.5,0",
    );
    let conditions = &steered["edited"]["conditions"];
    assert!(is_held_out(&steered["edited"]["rows"]) && list(&steered["items"]).len() == 32);
    assert_eq!(
        [each(conditions, "layer"), each(conditions, "strength")],
        [json!([1, 1, 3, 3]), json!([-0.5, 0.0, -0.5, 0.0])]
    );
    let changes = flat(&each(&each(conditions, "change"), "value"));
    assert!(changes[0].abs() > 1e-3 && changes[1].abs() < 1e-5);
    assert_near(&flat(&conditions[1]["perplexity"]), &flat(&steered["edited"]["unedited"]["perplexity"]), 1e-2);
    assert_eq!(each(&conditions[0]["by_answer"], "answer"), json!(["bear", "egg"]));
    let by_answer = flat(&each(&each(&conditions[0]["by_answer"], "change"), "value"));
    assert_near(&[by_answer.iter().sum::<f32>() / 2.0], &changes[..1], 1e-4);
    let said = desk.run("answer --model @qwen3 --programs rows.csv --remove p/directions.safetensors --layer 2");
    assert_says(
        &said,
        &["removing layer 2's directions at every layer", "perplexity", "fitted on 24 of these 32 rows"],
    );
}

#[test]
fn a_learnt_direction_carries_a_difference_that_has_one_dimension() {
    let desk = desk();
    let result =
        desk.json("subspace --model @qwen3 --pairs rows.csv --positions changed --layers 0 --steps 40 --out s");
    // How far the held-out margins are from the clean ones, after each interchange.
    let [learnt, random, whole] = [0, 1, 2].map(|which| {
        let gap = |pair: &Value| (flat(&pair["margins"][0])[which] - flat(&pair["clean_margin"])[0]).abs();
        list(&result["held_out"]).iter().map(gap).sum::<f32>()
    });
    assert!(learnt < 0.6 * random && whole < 1e-3, "{learnt} {random} {whole}");
    assert!(list(&result["held_out"]).iter().all(|pair| !list(&result["fitted"]).contains(&pair["row"])));

    let groups = |rows: &Value| flat(rows).iter().map(|row| *row as usize / 2).collect::<Vec<_>>();
    assert!(groups(&each(&result["held_out"], "row")).iter().all(|own| !groups(&result["fitted"]).contains(own)));

    // Whatever its start, the direction points from the embedding of one word toward that of the other.
    let embeddings = model("qwen3").weight("embed.W_E").unwrap();
    let [bear, egg] = [" bear", " egg"].map(|word| model("qwen3").tokenizer().ids(word).unwrap()[0] as usize);
    let difference = numbers(&(embeddings.get(bear).unwrap() - embeddings.get(egg).unwrap()).unwrap());
    for seed in 0..4 {
        let flags = format!("--positions changed --layers 0 --steps 1 --seed {seed} --out s{seed}");
        assert_eq!(desk.json(&format!("subspace --model @qwen3 --pairs rows.csv {flags}"))["toward"], " bear");
        let weight = numbers(&tensors(desk.path(&format!("s{seed}/directions.safetensors")))["weight"]);
        assert!(weight.iter().zip(&difference).map(|(a, b)| a * b).sum::<f32>() > 0.0);
    }

    let patch = desk.json("patch --model @qwen3 --pairs rows.csv --along s/directions.safetensors --positions changed");
    assert_near(&flat(&patch["pooled"]), &flat(&result["layers"][0]["effect"]["value"]), 1e-3);
    desk.refuses("subspace --model @qwen3 --pairs rows.csv --test rows.csv", &["not held out"]);
    desk.refuses(
        "generate --model @qwen3 --prompt K --remove s/directions.safetensors --layer 1",
        &["layer 1", "all zero"],
    );
}

#[test]
fn generation_adds_a_bare_vector_and_removes_an_adapters_span() {
    let (desk, model) = (Desk::new(), model("qwen3"));
    let vector = slanted(40)[0].clone();
    Tensor::new(&vector[..], &candle_core::Device::Cpu)
        .unwrap()
        .save_safetensors("any", desk.path("v.safetensors"))
        .unwrap();
    let b = tensors(fixture("adapter.safetensors"))["B.weight"].t().unwrap();
    let written = Subspace::spanned_by(&numbers(&b), 40).unwrap();
    let cases = [
        (
            "--steer v.safetensors --layer 1 --strength 2",
            vec![Edit::steer(Site::Resid(1), vector.iter().map(|x| 2.0 * x).collect())],
        ),
        (
            "--remove @adapter.safetensors",
            (0..5).map(|layer| Edit::project_each(Site::Resid(layer), &written)).collect(),
        ),
    ];
    for (flags, edits) in cases {
        let mut batch = model.batch();
        let run = batch.prompt(&model.tokenizer().ids("K = egg; T =").unwrap()).unwrap();
        let run = batch.branch(run, edits).unwrap();
        let result = desk.json(&format!("generate --model @qwen3 --prompt 'K = egg; T =' --tokens 8 {flags}"));
        assert_eq!(
            result["outputs"][0]["token_ids"],
            json!(crate::generation::the_slow_way(&model, &mut batch, run, 8))
        );
        assert_ne!(result["outputs"], result["frozen"]);
    }
    let along =
        desk.json("ablate --model @qwen3 --adapter @adapter.safetensors --along @adapter.safetensors --n 2 --depths 2");
    assert_eq!(each(&along["conditions"], "layer"), json!([1, 2, 3, 4]));
    assert_eq!(
        desk.json("ablate --model @qwen3 --along @adapter.safetensors --n 2 --depths 2")["conditions"],
        along["conditions"]
    );
}

/// `vector.pt` is a column of a matrix, so its numbers are not together in its storage, and do not start there.
#[test]
fn a_vector_from_torch_save_steers_as_its_numbers_do() {
    let desk = Desk::new();
    let column = tensors(fixture("adapter.safetensors"))["B.weight"].narrow(1, 2, 1).unwrap().flatten_all().unwrap();
    column.contiguous().unwrap().save_safetensors("v", desk.path("v.safetensors")).unwrap();
    let steered = |file: &str| {
        let flags = format!("--steer {file} --layer 1 --strength 3");
        desk.json(&format!("reach --model @qwen3 --n 2 --depths 1 {flags}"))["edited"]["conditions"].clone()
    };
    assert_eq!(steered("@vector.pt"), steered("v.safetensors"));
    desk.write("cut.pt", &std::fs::read(fixture("vector.pt")).unwrap()[..300]);
    desk.refuses("generate --model @qwen3 --prompt K --steer cut.pt --layer 1", &["cut.pt", "one tensor"]);
}

/// This model's trace shows the root's value arriving at level l at layer l. Probes read it at later layers too.
#[test]
fn the_causal_relay_finds_the_known_diagonal_of_the_labs_model() {
    let desk = Desk::new();
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/reports/examples/lab-chains/model");
    let result =
        desk.json(&format!("relay --model {model} --depth 5 --n 2000 --target value --causal --tested 24 --out r"));
    let verdict = &result["verdict"]["uses"][0];
    assert_eq!(verdict["strongest"], json!([2, 3, 4, 5]));
    assert!(flat(&result["grids"][0]["accuracy"][0][6])[0] > 0.75 && !list(&verdict["used"]).contains(&json!([2, 6])));
    assert_says(&desk.run("report r"), &["On 24 held-out programs", "level 3 at layer 3"]);

    let said =
        desk.run("relay --model @qwen3 --adapter @adapter.safetensors --depth 2 --n 48 --causal --token pointer,last");
    assert_says(&said, &["On 12 held-out programs", "no clear answer", "Without the adapter"]);
    desk.refuses("relay --model @qwen3 --tested 5", &["--tested", "--causal"]);
}

#[test]
fn a_vector_of_noise_is_seldom_clearly_beyond_its_controls() {
    let desk = desk();
    let is_clear = |&draw: &usize| {
        let noise: Vec<f32> = (0..40).map(|i| (((draw * 40 + i) * (draw + i + 7)) as f32).sin()).collect();
        let noise = Tensor::new(noise, &candle_core::Device::Cpu).unwrap();
        noise.save_safetensors("v", desk.path("v.safetensors")).unwrap();
        let result = desk.json("reach --model @qwen3 --programs rows.csv --steer v.safetensors --layer 2");
        assert_eq!(list(&result["edited"]["random_sizes"]).len(), 10);
        result["verdict"]["edited"]["is_clear"].as_bool().unwrap()
    };
    assert!((0..8).filter(is_clear).count() <= 2);
}
