//! Gradients as reads: against PyTorch's autograd, against finite differences, and against the same run alone.

use chainprobe::engine::{Batch, CutMode, Device, Edit, Metric, Model, Run, Site, SiteKind};
use proptest::prelude::*;

use crate::branches::{KINDS, LENGTH, edit, prompt, recipes, site_in, sites, width};
use crate::common::*;

const VALUE: Tolerance = Tolerance { f32: 2e-5, split: 4e-5, bf16: 0.05 };
/// In bf16 the median gap is under 0.01 and the largest 0.13, or for Gemma 0.03 and 0.32.
const GRADIENT: Tolerance = Tolerance { f32: 1e-4, split: 2e-4, bf16: 0.25 };
/// As in tests/reference/gradients.py.
const EDGES: [(usize, usize); 9] =
    [(10, 4), (10, 6), (10, 7), (14, 0), (14, 9), (14, 11), (14, 14), (18, 14), (18, 17)];

/// Those that the fixtures have gradients of.
fn stored_sites(model: &Model) -> Vec<Site> {
    sites(model).into_iter().filter(|site| KINDS[..4].contains(&site.kind())).collect()
}

fn wave(site: Site, model: &Model) -> Vec<f32> {
    wave_up_to(0, site, model)
}

/// A pattern's has a number for each head and each key up to a position.
fn wave_up_to(position: usize, site: Site, model: &Model) -> Vec<f32> {
    (0..width(model, site, position)).map(|i| (1.7 * i as f32).cos()).collect()
}

/// For each position, its gradient's projection on a fixed wave.
fn along(gradient: &[f32], wave: &[f32]) -> Vec<f32> {
    gradient.chunks(wave.len()).map(|row| row.iter().zip(wave).map(|(x, w)| x * w).sum()).collect()
}

/// The cases of tests/reference/gradients.py. They share one batch, and the prompts share their first tokens.
fn cases(model: &Model, batch: &mut Batch) -> Vec<(&'static str, Run, Metric)> {
    let ids = |text| model.tokenizer().ids(text).unwrap();
    let clean = batch.prompt(&ids(CLEAN)).unwrap();
    let corrupt = batch.prompt(&ids(CORRUPT)).unwrap();
    let last = ids(CLEAN).len() - 1;
    let margin = Metric::Margin { position: last, answer: 300, foil: 301 };
    let mut branch = |edits: Vec<Edit>| batch.branch(corrupt, edits).unwrap();
    let cut = |mode| vec![Edit::cut(1..3, EDGES, mode)];
    let edited = branch(vec![
        Edit::adapt(&adapter()),
        Edit::add(Site::Mlp(0), [4], wave(Site::Mlp(0), model)),
        Edit::replace(Site::Attn(1), [17], clean),
        Edit::replace_head(1, 2, 0..=last, clean),
        Edit::replace(Site::Resid(2), [15], clean),
        Edit::zero_heads(2, [0, 3]),
    ]);
    let mut cases = vec![
        ("clean", clean, margin.clone()),
        ("corrupt", corrupt, margin.clone()),
        ("edited", edited, margin.clone()),
        ("renormalized", branch(cut(CutMode::Renormalize)), margin.clone()),
        ("dropped", branch(cut(CutMode::Drop)), margin.clone()),
        ("cross-entropy", clean, Metric::CrossEntropy { position: 9, tokens: ids(CLEAN)[10..14].to_vec() }),
        ("divergence", edited, Metric::Divergence { positions: 16..last + 1, reference: clean }),
    ];
    if model.architecture().delta_layers().is_empty() {
        cases.push(("mass-matched", branch(cut(CutMode::MassMatched)), margin));
    }
    cases
}

#[test]
fn every_sites_gradient_matches_autograd_in_branches_and_through_cut_edges() {
    for (family, options) in families_in_every_precision().into_iter().filter(|(family, _)| *family != "gemma3") {
        let model = load(&fixture(family), &options);
        let expected = tensors(fixture(family) + "/gradients.safetensors");
        let mut batch = model.batch();
        let mut asked = Vec::new();
        for (name, run, metric) in cases(&model, &mut batch) {
            let positions = 0..batch.length(run).unwrap();
            let metric = batch.metric(run, metric).unwrap();
            let read = |site| (site, batch.gradient(metric, site, positions.clone()).unwrap());
            asked.push((name, metric, stored_sites(&model).into_iter().map(read).collect::<Vec<_>>()));
        }
        let results = model.run(&batch).unwrap();
        for (name, metric, reads) in asked {
            let what = format!("{family} {name} {options:?}");
            let value = results.get(metric).unwrap().value as f32;
            assert_close(&[value], &numbers(&expected[&format!("{name} value")]), VALUE.of(family, &options), &what);
            for (index, (site, read)) in reads.into_iter().enumerate() {
                let found = along(&numbers(results.get(read).unwrap()), &wave(site, &model));
                let expected = numbers(&expected[name].get(index).unwrap());
                assert_close(&found, &expected, GRADIENT.of(family, &options).min(0.5), &format!("{what} at {site}"));
            }
        }
    }
}

#[test]
fn every_sites_gradient_matches_finite_differences() {
    const STEP: f32 = 1e-3;
    // OLMo's clipped projections have kinks, which finite differences cannot follow.
    for (family, options) in ["gpt2", "qwen3", "olmo3", "gpt_neox", "qwen3_5"]
        .iter()
        .flat_map(|f| engines().into_iter().map(move |o| (f, o)))
    {
        let model = load(&fixture(family), &options);
        let mut batch = model.batch();
        let mut asked = Vec::new();
        let mut cases = cases(&model, &mut batch);
        let [(_, clean, margin), (_, corrupt, _)] = [cases[0].clone(), cases[1].clone()];
        let inside = [Site::Q(1), Site::K(1), Site::V(2), Site::Pattern(2), Site::Neuron(0), Site::Pattern(3)];
        let edits =
            inside.map(|site| Edit::replace_units(site, &[1], [14, 15, batch.length(clean).unwrap() - 1], clean));
        cases.push(("edited inside", batch.branch(corrupt, edits).unwrap(), margin));
        for (name, run, metric) in cases {
            let own = batch.metric(run, metric.clone()).unwrap();
            let last = batch.length(run).unwrap() - 1;
            for (site, position) in sites(&model).into_iter().zip([10, 14, last].into_iter().cycle()) {
                let [up, down] = [STEP, -STEP].map(|step| {
                    let vector = wave_up_to(position, site, &model).iter().map(|x| step * x).collect();
                    let moved = batch.branch(run, [Edit::add(site, [position], vector)]).unwrap();
                    batch.metric(moved, metric.clone()).unwrap()
                });
                asked.push((name, site, position, batch.gradient(own, site, [position]).unwrap(), up, down));
            }
        }
        let results = model.run(&batch).unwrap();
        let mut large = 0;
        for &(name, site, position, gradient, up, down) in &asked {
            let mut gradient = results.get(gradient).unwrap().clone();
            if site.kind() == SiteKind::Pattern {
                gradient = gradient
                    .reshape((site.units(model.architecture()), ()))
                    .unwrap()
                    .narrow(1, 0, position + 1)
                    .unwrap();
            }
            let found = along(&numbers(&gradient), &wave_up_to(position, site, &model))[0];
            let difference = (results.get(up).unwrap().value - results.get(down).unwrap().value) as f32 / (2.0 * STEP);
            let agrees = (found - difference).abs() < 4e-3 + 0.01 * found.abs();
            assert!(agrees, "{family} {name} at {site}: {found} against {difference}, {options:?}");
            large += usize::from(found.abs() > 0.04);
        }
        assert!(large > asked.len() / 5, "{family}: only {large} gradients are large enough to test");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: proptest::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_gradient_does_not_depend_on_what_else_is_in_its_batch_or_on_the_budget(
        family in prop::sample::select(&["olmo3", "qwen3_5"][..]),
        options in prop::sample::select(engines()),
        mode in prop::sample::select(&[CutMode::Renormalize, CutMode::Drop, CutMode::MassMatched][..]),
        (tokens, others) in (prompt(), prompt()),
        own in recipes(3),
        (kind, layer, position) in (0..KINDS.len(), 0..4usize, 0..LENGTH),
    ) {
        let site = site_in(&crate::common::model(family), kind, layer);
        let margin = Metric::Margin { position: LENGTH - 1, answer: 5, foil: 6 };
        let ask = |model: &Model, batch: &mut Batch, tokens: &[u32], positions: Vec<usize>| {
            let donor = batch.prompt(&others).unwrap();
            let plain = batch.prompt(tokens).unwrap();
            let run = batch.branch(plain, own.iter().map(|recipe| edit(model, recipe, donor, mode))).unwrap();
            let metric = batch.metric(run, margin.clone()).unwrap();
            batch.gradient(metric, site, positions).ok()
        };

        // Alone, at every position, with every block's activations kept.
        let model = crate::common::model(family);
        let mut batch = model.batch();
        let Some(read) = ask(&model, &mut batch, &tokens, (0..LENGTH).collect()) else { return Ok(()) };
        let expected = numbers(&model.run(&batch).unwrap().get(read).unwrap().get(position).unwrap());

        // Among its twin, its donor and a prompt that differs only in its last token, all with gradients of their own.
        let mut options = options;
        let least = if family == "olmo3" { 50_300_000 } else { 51_000_000 };
        options.memory = Some(if options.device.is_cpu() { least } else { 502_000_000 });
        let model = load(&fixture(family), &options);
        let mut batch = model.batch();
        let read = ask(&model, &mut batch, &tokens, vec![position]).unwrap();
        for neighbour in [tokens.clone(), others.clone(), [&tokens[..LENGTH - 1], &[9]].concat()] {
            ask(&model, &mut batch, &neighbour, vec![position]);
            let plain = batch.prompt(&neighbour).unwrap();
            let metric = batch.metric(plain, margin.clone()).unwrap();
            batch.gradient(metric, Site::Resid(0), [LENGTH / 2]).unwrap();
        }
        assert_close(&numbers(model.run(&batch).unwrap().get(read).unwrap()), &expected, 5e-5, "among others");
    }
}

#[test]
fn one_gradient_does_not_hold_other_metrics_or_their_references_to_its_budget() {
    let values = |memory: u64| {
        let mut options = options(Device::Cpu, false);
        options.memory = Some(memory);
        let model = load(&fixture("qwen3"), &options);
        let tokens = |seed: u32, length: u32| (0..length).map(|at| 1 + (seed + at * seed) % 97).collect::<Vec<_>>();
        let mut batch = model.batch();
        // It fits a forward pass of the small budget, and no backward one.
        let long = batch.prompt(&tokens(1, 100)).unwrap();
        let mut metrics = vec![batch.metric(long, Metric::Margin { position: 99, answer: 5, foil: 6 }).unwrap()];
        let short = batch.prompt(&tokens(2, 20)).unwrap();
        for seed in 3..40 {
            let reference = batch.prompt(&tokens(seed, 20)).unwrap();
            let metric = batch.metric(short, Metric::Divergence { positions: 19..20, reference }).unwrap();
            batch.gradient(metric, Site::Resid(if seed == 3 { 0 } else { 4 }), [19]).unwrap();
            metrics.push(metric);
        }
        let results = model.run(&batch).unwrap();
        metrics.into_iter().map(|metric| results.get(metric).unwrap().value as f32).collect::<Vec<_>>()
    };
    assert_close(&values(49_500_000), &values(2_000_000_000), 1e-6, "under a small budget");
}

#[test]
fn a_closure_stops_only_the_gradients_under_it() {
    let model = model("qwen3");
    let mut batch = model.batch();
    let plain = batch.prompt(&[1, 2, 3]).unwrap();
    let mapped = batch.branch(plain, [Edit::map(Site::Attn(1), [1], |x| x + 0.5)]).unwrap();
    let added = batch.branch(plain, [Edit::add(Site::Attn(1), [1], vec![0.5; 40])]).unwrap();
    let [mapped, added] =
        [mapped, added].map(|run| batch.metric(run, Metric::Margin { position: 2, answer: 5, foil: 6 }).unwrap());
    for site in [Site::Resid(1), Site::Head(1), Site::Mlp(0)] {
        assert_says(
            &batch.gradient(mapped, site, [1]).unwrap_err().to_string(),
            &["function", "blocks.1.hook_attn_out"],
        );
    }
    let reads = [Site::Attn(1), Site::Mlp(1), Site::Resid(2)]
        .map(|site| [mapped, added].map(|metric| batch.gradient(metric, site, [1, 2]).unwrap()));
    let results = model.run(&batch).unwrap();
    for [found, expected] in reads.map(|pair| pair.map(|read| numbers(results.get(read).unwrap()))) {
        assert_close(&found, &expected, 1e-6, "above the closure");
    }
}

#[test]
fn misuse_of_a_metric_is_an_error() {
    let model = model("qwen3");
    let (mut batch, mut other) = (model.batch(), model.batch());
    let run = batch.prompt(&[1, 2, 3]).unwrap();
    let short = batch.prompt(&[1]).unwrap();
    for wrong in [
        Metric::Margin { position: 3, answer: 1, foil: 2 },
        Metric::Margin { position: usize::MAX, answer: 1, foil: 2 },
        Metric::Margin { position: 0, answer: 1, foil: 442 },
        Metric::CrossEntropy { position: 0, tokens: vec![] },
        Metric::CrossEntropy { position: 0, tokens: vec![7, 3] },
        Metric::CrossEntropy { position: 2, tokens: vec![4, 5] },
        Metric::Divergence { positions: 0..2, reference: short },
        Metric::Divergence { positions: 0..usize::MAX, reference: run },
    ] {
        assert!(batch.metric(run, wrong.clone()).is_err(), "{wrong:?}");
    }
    let metric = batch.metric(run, Metric::CrossEntropy { position: 0, tokens: vec![2, 9] }).unwrap();
    assert!(other.gradient(metric, Site::Resid(0), [0]).is_err());
    assert!(batch.gradient(metric, SiteKind::Mlp.at(4), [0]).is_err());
    assert!(
        batch.gradient(metric, Site::Resid(0), [3]).is_err() && batch.gradient(metric, Site::Resid(0), []).is_err()
    );
    assert!(model.run_by_layer(&batch, |_, _| Ok(())).is_err());
}
