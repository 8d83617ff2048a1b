//! Reusing work must change nothing: a branch equals a full recomputation, in any batch and under any budget.

use chainprobe::engine::{Batch, CutMode, Device, Edit, Metric, Model, Run, Site, SiteKind, Tensor};
use proptest::prelude::*;

use crate::common::*;

pub const LENGTH: usize = 14;
pub const KINDS: [SiteKind; 15] = [
    SiteKind::Resid,
    SiteKind::Attn,
    SiteKind::Mlp,
    SiteKind::Head,
    SiteKind::Q,
    SiteKind::K,
    SiteKind::V,
    SiteKind::Pattern,
    SiteKind::Mid,
    SiteKind::Neuron,
    SiteKind::RawQ,
    SiteKind::RawK,
    SiteKind::Gate,
    SiteKind::LogDecay,
    SiteKind::Beta,
];

/// What an edit does, at which kind of site, layer and positions.
pub type Recipe = (usize, usize, usize, Vec<usize>);

pub fn recipes(most: usize) -> impl Strategy<Value = Vec<Recipe>> {
    prop::collection::vec((0..7usize, 0..KINDS.len(), 0..4usize, prop::collection::vec(1..LENGTH, 1..4)), 1..=most)
}

/// Prompts over three tokens, so that they often begin alike.
pub fn prompt() -> impl Strategy<Value = Vec<u32>> {
    prop::collection::vec(5..8u32, LENGTH)
}

/// All that a model has, kind by kind.
pub fn sites(model: &Model) -> Vec<Site> {
    let all = KINDS.iter().flat_map(|kind| (0..kind.layers(model.architecture())).map(|layer| kind.at(layer)));
    let mut batch = model.batch();
    let run = batch.prompt(&[1]).unwrap();
    all.filter(|&site| batch.record(run, site, [0]).is_ok()).collect()
}

/// The width of an edit whose last position is this.
pub fn width(model: &Model, site: Site, last: usize) -> usize {
    site.width(model.architecture()) * if site.kind() == SiteKind::Pattern { last + 1 } else { 1 }
}

/// The site of that kind and layer, or the layer's keys if the model has no such site.
pub fn site_in(model: &Model, kind: usize, layer: usize) -> Site {
    Some(KINDS[kind].at(layer)).filter(|site| sites(model).contains(site)).unwrap_or(Site::K(layer))
}

pub fn edit(model: &Model, (action, kind, layer, positions): &Recipe, donor: Run, mode: CutMode) -> Edit {
    let site = site_in(model, *kind, *layer);
    let has_no_mass = mode == CutMode::MassMatched && !model.architecture().delta_layers().is_empty();
    let mode = if has_no_mass { CutMode::Renormalize } else { mode };
    let at = positions.clone();
    let small = (kind + positions[0]) % 4;
    let width = width(model, site, *positions.iter().max().unwrap());
    match action {
        0 => Edit::replace(site, at, donor),
        1 => Edit::replace_units(site, &[small % site.units(model.architecture())], at, donor),
        // A pattern takes no weight on a later position.
        2 if site.kind() == SiteKind::Pattern => {
            let keys = width / site.units(model.architecture());
            Edit::add(site, at, (0..width).map(|i| if i % keys < 2 { (i as f32).sin() } else { 0.0 }).collect())
        }
        6 if site.kind() == SiteKind::Pattern => Edit::map(site, at, |x| x.broadcast_mul(&x.max_keepdim(0)?)),
        2 => Edit::add(site, at, (0..width).map(|i| (i as f32).sin()).collect()),
        3 => Edit::zero_heads(*layer, [small]),
        4 => Edit::cut(
            *layer..4.min(layer + 1 + small),
            at.iter().map(|&query| (query, query - 1 - small.min(query - 1))),
            mode,
        ),
        5 => Edit::adapt(&adapter()),
        _ => Edit::map(site, at, |x| x.broadcast_add(&x.mean_keepdim(0)?)? * 0.7),
    }
}

/// Every site of a run at some positions.
fn read_all(model: &Model, batch: &mut Batch, run: Run, positions: &[usize]) -> Vec<chainprobe::engine::Read<Tensor>> {
    sites(model).into_iter().map(|site| batch.record(run, site, positions.iter().copied()).unwrap()).collect()
}

/// An edit that changes nothing, but gives every token a row of its own from layer 0.
fn unshared(batch: &mut Batch, tokens: &[u32], edits: Vec<Edit>) -> Run {
    let run = batch.prompt(tokens).unwrap();
    batch.branch(run, [Edit::map(Site::Resid(0), 0..tokens.len(), |x| Ok(x.clone()))].into_iter().chain(edits)).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, rng_seed: proptest::test_runner::RngSeed::Fixed(0), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_branch_equals_a_full_recomputation(
        family in prop::sample::select(&["gpt2", "qwen3", "olmo3", "gemma3_text", "gemma2", "gpt_neox", "olmoe", "qwen3_5", "qwen3_next", "olmo_hybrid"][..]),
        options in prop::sample::select(engines()),
        mode in prop::sample::select(&[CutMode::Renormalize, CutMode::Drop, CutMode::MassMatched][..]),
        (tokens, others) in (prompt(), prompt()),
        (own, donors) in (recipes(4), recipes(1)),
        position in 0..LENGTH,
    ) {
        // Branch upon branch, among other runs, with one position read and one token added late.
        let model = load(&fixture(family), &options);
        let mut batch = model.batch();
        let (mut run, donor) = (batch.prompt(&tokens).unwrap(), batch.prompt(&others).unwrap());
        let donor = batch.branch(donor, [edit(&model, &donors[0], run, mode)]).unwrap();
        for recipe in &own {
            read_all(&model, &mut batch, run, &[3]);
            run = batch.branch(run, [edit(&model, recipe, donor, mode)]).unwrap();
        }
        let run = batch.extend(run, &[9]).unwrap();
        let reads = read_all(&model, &mut batch, run, &[position, LENGTH]);
        let shared = model.run(&batch).unwrap();

        // Every row of every layer computed afresh, on the tuned kernels.
        let model = crate::common::model(family);
        let mut batch = model.batch();
        let plain = unshared(&mut batch, &tokens, vec![]);
        let donor = unshared(&mut batch, &others, vec![edit(&model, &donors[0], plain, mode)]);
        let run = unshared(&mut batch, &[&tokens[..], &[9]].concat(), own.iter().map(|recipe| edit(&model, recipe, donor, mode)).collect());
        let full_reads = read_all(&model, &mut batch, run, &(0..=LENGTH).collect::<Vec<_>>());
        let full = model.run(&batch).unwrap();

        for (read, full_read) in reads.into_iter().zip(full_reads) {
            let rows = [position, LENGTH].map(|row| numbers(&full.get(full_read).unwrap().get(row).unwrap()));
            assert_close(&numbers(shared.get(read).unwrap()), &rows.concat(), 5e-5, family);
        }
    }

    /// A batch that reads one site alone leaves out every row that it can, and a metric's pass leaves out none.
    #[test]
    fn a_lone_read_equals_the_same_read_among_all_the_others(
        family in prop::sample::select(&["olmo3", "qwen3_5"][..]),
        options in prop::sample::select(engines()),
        (tokens, others) in (prompt(), prompt()),
        (own, donors) in (recipes(3), recipes(1)),
        held in prop::collection::vec((0..4usize, prop::collection::vec(0..LENGTH, 1..20)), 0..3),
        (kind, layer, position) in (0..KINDS.len(), 0..4usize, 0..LENGTH),
    ) {
        let model = load(&fixture(family), &options);
        let read = |is_alone: bool| {
            let mut batch = model.batch();
            let [run, donor] = [&tokens, &others].map(|tokens| batch.prompt(tokens).unwrap());
            let donor = batch.branch(donor, [edit(&model, &donors[0], run, CutMode::Drop)]).unwrap();
            let holds = held.iter().map(|(layer, at)| Edit::replace(Site::Head(*layer), at.clone(), donor));
            let mut edits: Vec<Edit> = own.iter().map(|recipe| edit(&model, recipe, donor, CutMode::Drop)).collect();
            edits.splice(1..1, holds);
            let run = batch.branch(run, edits).unwrap();
            let read = batch.record(run, site_in(&model, kind, layer), [position]).unwrap();
            let logits = (!is_alone).then(|| batch.logits(run, LENGTH - 1, &[5, 6]).unwrap());
            let metric = batch.metric(run, Metric::Margin { position: LENGTH - 1, answer: 5, foil: 6 }).unwrap();
            if !is_alone {
                read_all(&model, &mut batch, run, &(0..LENGTH).collect::<Vec<_>>());
            }
            let results = model.run(&batch).unwrap();
            if let Some(logits) = logits.map(|read| results.get(read).unwrap()) {
                assert_close(&[logits[0] - logits[1]], &[results.get(metric).unwrap().value as f32], 5e-5, "margin");
            }
            numbers(results.get(read).unwrap())
        };
        assert_close(&read(true), &read(false), 5e-5, "alone");
    }

    #[test]
    fn patching_a_run_into_itself_changes_nothing(tokens in prompt(), own in recipes(3)) {
        let model = model("olmo3");
        let mut batch = model.batch();
        let run = batch.prompt(&tokens).unwrap();
        let edits = own.into_iter().map(|(action, kind, layer, at)| edit(&model, &(action % 2, kind, layer, at), run, CutMode::Drop));
        let patched = batch.branch(run, edits).unwrap();
        let reads = [run, patched].map(|run| batch.predict(run, LENGTH - 1, &[5, 6, 7]).unwrap());
        let results = model.run(&batch).unwrap();
        assert_close(&results.get(reads[1]).unwrap().logprobs, &results.get(reads[0]).unwrap().logprobs, 1e-6, "patched");
    }

    #[test]
    fn restoring_the_changed_token_at_layer_0_gives_the_clean_run(tokens in prompt(), changed in 0..LENGTH) {
        let (model, mut others) = (model("gemma3_text"), tokens.clone());
        others[changed] = 20;
        let mut batch = model.batch();
        let [clean, corrupt] = [&tokens, &others].map(|tokens| batch.prompt(tokens).unwrap());
        let restored = batch.branch(corrupt, [Edit::replace(Site::Resid(0), [changed], clean)]).unwrap();
        let reads = [clean, restored].map(|run| batch.logits(run, LENGTH - 1, &[5, 6]).unwrap());
        let results = model.run(&batch).unwrap();
        assert_close(results.get(reads[1]).unwrap(), results.get(reads[0]).unwrap(), 1e-6, "restored");
    }
}

#[test]
fn a_small_budget_splits_the_batch_and_changes_no_number() {
    for (family, portable) in [("qwen3", false), ("qwen3", true), ("qwen3_5", false)] {
        let scores = |memory: u64| {
            let mut options = options(Device::Cpu, portable);
            options.memory = Some(memory);
            let model = load(&fixture(family), &options);
            let (mut batch, mut reads) = (model.batch(), Vec::new());
            for index in 0..60 {
                let run = batch.prompt(&(0..30).map(|at| 1 + (at * index) % 97).collect::<Vec<_>>()).unwrap();
                let run = batch.branch(run, [Edit::zero_heads(1, [0])]).unwrap();
                reads.push(batch.predict(run, 29, &[1, 2]).unwrap());
            }
            let results = model.run(&batch).unwrap();
            (
                model.rows_per_pass(),
                reads.into_iter().flat_map(|read| results.get(read).unwrap().logprobs.clone()).collect::<Vec<_>>(),
            )
        };
        let ((few, split), (many, whole)) = (scores(51_000_000), scores(2_000_000_000));
        assert!(few < 1500 && many > 3600, "{few} and {many} rows");
        assert_close(&split, &whole, if portable { 1e-6 } else { 0.0 }, "split");
    }
}

#[test]
fn misuse_of_the_engine_is_an_error() {
    let model = model("qwen3");
    let (mut batch, mut other) = (model.batch(), model.batch());
    let run = batch.prompt(&[1, 2, 3]).unwrap();
    assert!(batch.prompt(&[]).is_err() && batch.prompt(&[442]).is_err() && other.predict(run, 0, &[]).is_err());
    assert!(batch.record(run, Site::Mlp(4), [0]).is_err() && batch.record(run, Site::Resid(4), [3]).is_err());
    for edit in
        [Edit::zero_heads(0, [4]), Edit::add(Site::Resid(0), [0], vec![1.0]), Edit::cut(0..1, [(0, 1)], CutMode::Drop)]
    {
        assert!(batch.branch(run, [edit]).is_err());
    }
    let reshaped = batch.branch(run, [Edit::map(Site::Resid(1), [0], |x| x.t())]).unwrap();
    batch.predict(reshaped, 2, &[]).unwrap();
    assert!(model.run(&batch).err().unwrap().to_string().contains("returned shape"));
}
