//! Tests of what the public interface hides: how a backward pass is planned, and parts that no checkpoint has.

use std::path::Path;
use std::sync::Arc;

use super::backend::parity::{engines, fixture};
use super::backend::to_host;
use super::pass::Pass;
use super::plan::Plan;
use super::{Adapter, AdapterLoss, Device, Edit, Example, Metric, Model, Options, Results, Site, Tensor, Weighting};
use crate::checkpoint::{Architecture, Checkpoint};

fn load(family: &str, options: &Options) -> Model {
    Model::load(&Checkpoint::open(&fixture(family)).unwrap(), options).unwrap()
}

fn adapter() -> Adapter {
    Adapter::load(Path::new(&fixture("adapter.safetensors")), None).unwrap()
}

fn tokens(seed: u32, length: u32) -> Vec<u32> {
    (0..length).map(|at| 1 + (at * at * seed) % 89).collect()
}

fn gap(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

fn joined(tensors: &[Tensor]) -> Vec<f32> {
    tensors.iter().flat_map(|tensor| to_host(tensor).unwrap()).collect()
}

fn plan(model: &Model, examples: &[Example], passages: &[Vec<u32>]) -> AdapterLoss {
    let weighting = Weighting { kl: 0.3, per_token: false };
    AdapterLoss::plan(model, &adapter().beside(model).unwrap(), examples, passages, weighting).unwrap()
}

#[test]
fn one_pass_for_both_terms_gives_what_a_pass_for_each_does() {
    let examples: Vec<Example> =
        (0..5).map(|i| Example { prompt: tokens(i, 30 + i), answer: tokens(i + 7, 1 + i % 3) }).collect();
    // The first passage begins as an example does, so the two share rows.
    let passages: Vec<Vec<u32>> = (4..12).map(|i| tokens(i, 40)).collect();
    for mut options in engines() {
        let model = load("olmo3", &options);
        let answer = model.answer_gradient(&adapter(), &examples).unwrap();
        let divergence = model.divergence_gradient(&adapter(), &passages).unwrap();
        let sum: Vec<f32> = answer.parameters.iter().zip(&divergence.parameters).map(|(a, d)| a + 0.3 * d).collect();

        let small = if model.device() == Device::Cpu { 50_500_000 } else { 502_000_000 };
        for (memory, is_divided) in [(2_000_000_000, false), (small, true)] {
            options.memory = Some(memory);
            let model = load("olmo3", &options);
            let planned = plan(&model, &examples, &passages);
            assert_eq!(planned.loss.micro_batches.len() > 1, is_divided, "{options:?}");

            let terms = planned.compute(&model).unwrap();
            assert!((terms.cross_entropy - answer.loss).abs() < 1e-5, "{options:?}");
            assert!((terms.divergence - divergence.loss).abs() < 1e-5 && divergence.loss > 0.01, "{options:?}");
            assert_eq!(terms.correct, answer.correct);
            assert!(gap(&joined(&terms.gradients), &sum) < 2e-5, "{options:?}");
        }
    }
}

#[test]
fn a_tape_keeps_the_activations_of_its_top_blocks_alone() {
    let model = load("olmo3", &engines()[0]);
    let mut batch = model.batch();
    let run = batch.prompt(&tokens(1, 9)).unwrap();
    let plan = Plan::new(&batch, [(Site::Resid(4), batch.rows_at(run, &[8]).unwrap().as_slice())]);
    let mut pass = Pass::new(&model, &batch, &plan).taping(2);
    pass.forward(0..5, &mut Results::new(&batch), &mut |_| Ok(())).unwrap();
    let blocks = pass.tape.iter().flat_map(|tape| &tape.layers).filter_map(|layer| layer.block.as_ref());
    assert_eq!(blocks.map(|block| block.activations.is_some()).collect::<Vec<_>>(), [false, false, true, true]);
}

/// The adapter is at layer 1 of 4, so three blocks are above it.
#[test]
fn as_memory_grows_a_backward_pass_keeps_more_blocks_and_recomputes_fewer_for_the_same_gradient() {
    let examples = [Example { prompt: tokens(3, 300), answer: tokens(5, 2) }];
    for mut options in engines().into_iter().filter(|options| options.device == Device::Cpu) {
        let expected = load("olmo3", &options).answer_gradient(&adapter(), &examples).unwrap().parameters;
        let mut seen = Vec::new();
        for memory in (50_000_000..58_000_000).step_by(200_000) {
            options.memory = Some(memory);
            let model = load("olmo3", &options);
            let on_device = adapter().beside(&model).unwrap();
            let weighting = Weighting { kl: 0.0, per_token: false };
            let Ok(planned) = AdapterLoss::plan(&model, &on_device, &examples, &[], weighting) else { continue };
            let kept = planned.loss.micro_batches[0].kept_blocks;
            if !seen.contains(&kept) {
                seen.push(kept);
                let found = joined(&planned.compute(&model).unwrap().gradients);
                assert!(gap(&found, &expected) < 1e-5, "{kept} kept, {options:?}");
            }
        }
        assert_eq!(seen, [0, 1, 2, 3], "{options:?}");
    }
}

/// A fixture's weights under another architecture.
fn variant(family: &str, options: &Options, change: impl FnOnce(&mut Architecture)) -> Model {
    let mut checkpoint = Checkpoint::open(&fixture(family)).unwrap();
    change(Arc::make_mut(&mut checkpoint.architecture));
    Model::load(&checkpoint, options).unwrap()
}

/// The activation at `site` at every position of some tokens, under some edits.
fn record(model: &Model, tokens: &[u32], edits: Vec<Edit>, site: Site) -> Tensor {
    let mut batch = model.batch();
    let run = batch.prompt(tokens).unwrap();
    let run = batch.branch(run, edits).unwrap();
    let read = batch.record(run, site, 0..tokens.len()).unwrap();
    model.run(&batch).unwrap().get(read).unwrap().clone()
}

fn overwrite(site: Site, values: Tensor) -> Edit {
    Edit::map(site, 0..values.dim(0).unwrap(), move |_| Ok(values.clone()))
}

/// Compares a margin's gradient at layer 0 with its finite difference along one direction.
fn check_gradient(model: &Model) {
    let direction: Vec<f32> = (0..model.architecture().width).map(|i| (1.7 * i as f32).cos()).collect();
    let mut batch = model.batch();
    let plain = batch.prompt(&tokens(2, 7)).unwrap();
    let [middle, up, down] = [0.0, 1e-3, -1e-3].map(|step| {
        let moved = Edit::add(Site::Resid(0), [3], direction.iter().map(|x| step * x).collect());
        let run = batch.branch(plain, [moved]).unwrap();
        batch.metric(run, Metric::Margin { position: 6, answer: 5, foil: 9 }).unwrap()
    });
    let gradient = batch.gradient(middle, Site::Resid(0), [3]).unwrap();
    let results = model.run(&batch).unwrap();
    let along: f32 = to_host(results.get(gradient).unwrap()).unwrap().iter().zip(&direction).map(|(a, b)| a * b).sum();
    let difference = (results.get(up).unwrap().value - results.get(down).unwrap().value) as f32 / 2e-3;
    assert!(along.abs() > 0.02 && (along - difference).abs() < 2e-3 + 0.01 * along.abs(), "{along}, {difference}");
}

#[test]
fn with_a_parallel_residual_the_mlp_does_not_see_attention() {
    for options in engines() {
        let sequential = load("gpt2", &options);
        let parallel = variant("gpt2", &options, |shape| shape.parallel_residual = true);
        let tokens = tokens(1, 9);
        let [stream, attn] = [Site::Resid(0), Site::Attn(0)].map(|site| record(&sequential, &tokens, vec![], site));
        let without_attention = vec![overwrite(Site::Attn(0), attn.zeros_like().unwrap())];
        let mlp = record(&sequential, &tokens, without_attention, Site::Mlp(0));
        let expected = ((stream + attn).unwrap() + mlp).unwrap();
        assert!(gap(&joined(&[record(&parallel, &tokens, vec![], Site::Resid(1))]), &joined(&[expected])) < 1e-5);
        check_gradient(&parallel);
    }
}

#[test]
fn a_schedule_can_run_a_block_twice() {
    for options in engines() {
        let once = load("llama", &options);
        let twice = once.looped(Some(1..2), 1).unwrap();
        let tokens = tokens(1, 9);
        let fed_back = overwrite(Site::Resid(1), record(&once, &tokens, vec![], Site::Resid(2)));
        let expected = record(&once, &tokens, vec![fed_back], Site::Resid(4));
        assert!(gap(&joined(&[record(&twice, &tokens, vec![], Site::Resid(5))]), &joined(&[expected])) < 1e-5);
        check_gradient(&twice);
    }
}
