//! Every family, on every engine, against what transformers computed. `tests/reference/fixtures.py` makes the same reads.

use chainprobe::engine::{CutMode, Device, Dtype, Edit, Model, Site, SiteKind};

use crate::common::*;

const EDGES: [(usize, usize); 9] =
    [(10, 4), (10, 6), (10, 7), (14, 0), (14, 9), (14, 11), (14, 14), (18, 14), (18, 17)];
pub const LOGPROBS: Tolerance = Tolerance { f32: 1e-5, split: 1.2e-5, bf16: 0.01 };
const ACTIVATIONS: Tolerance = Tolerance { f32: 1e-5, split: 2e-5, bf16: 0.03 };

pub fn last_logprobs(model: &Model, count: usize) -> Vec<f32> {
    let (mut batch, ids) = (model.batch(), model.tokenizer().ids(CLEAN).unwrap());
    let (run, all) = (batch.prompt(&ids).unwrap(), (0..model.architecture().vocabulary as u32).collect::<Vec<_>>());
    let reads: Vec<_> =
        (ids.len() - count..ids.len()).map(|position| batch.predict(run, position, &all).unwrap()).collect();
    let results = model.run(&batch).unwrap();
    reads.into_iter().flat_map(|read| results.get(read).unwrap().logprobs.clone()).collect()
}

#[test]
fn tokens_log_probabilities_and_every_site_match_transformers() {
    for (family, options) in families_in_every_precision() {
        let (model, expected) = (load(&fixture(family), &options), expected(family));
        let check = |name: &str, found: &[f32]| {
            let tolerance = if name == "logprobs" { LOGPROBS } else { ACTIVATIONS }.of(family, &options);
            assert_close(found, &expected[name], tolerance, &format!("{family} {name} {options:?}"))
        };
        let ids = model.tokenizer().ids(CLEAN).unwrap();
        check("ids", &ids.iter().map(|&id| id as f32).collect::<Vec<_>>());
        check("logprobs", &last_logprobs(&model, 3));

        let mut batch = model.batch();
        let (run, last) = (batch.prompt(&ids).unwrap(), [ids.len() - 1]);
        let mut reads = vec![(
            "pattern".to_owned(),
            (0..4).map(|block| batch.attention(run, block, last).unwrap()).collect::<Vec<_>>(),
        )];
        for kind in [SiteKind::Resid, SiteKind::Attn, SiteKind::Mlp, SiteKind::Head] {
            let layers = 0..kind.layers(model.architecture());
            reads.push((
                kind.to_string(),
                layers.map(|layer| batch.record(run, kind.at(layer), last).unwrap()).collect(),
            ));
        }
        let results = model.run(&batch).unwrap();
        for (name, reads) in reads {
            check(&name, &reads.into_iter().flat_map(|read| numbers(results.get(read).unwrap())).collect::<Vec<_>>());
        }
    }
}

/// As in Pythia. The fixture's heads are 10 wide, and 4 of their coordinates rotate.
#[test]
fn a_huge_key_bias_that_the_softmax_ignores_costs_no_precision() {
    let desk = Desk::new();
    desk.copy("gpt_neox", "m");
    let mut weights = tensors(desk.path("m/model.safetensors"));
    for (_, bias) in weights.iter_mut().filter(|(name, _)| name.ends_with("query_key_value.bias")) {
        let mut values = numbers(&bias.to_dtype(candle_core::DType::F32).unwrap());
        values.chunks_mut(30).for_each(|head| head[14..20].fill(30_000.0));
        *bias = candle_core::Tensor::new(values, bias.device()).unwrap().to_dtype(bias.dtype()).unwrap();
    }
    candle_core::safetensors::save(&weights, desk.path("m/model.safetensors")).unwrap();
    for (family, options) in families_in_every_precision().into_iter().filter(|(family, _)| *family == "gpt_neox") {
        let found = last_logprobs(&load(desk.path("m").to_str().unwrap(), &options), 3);
        assert_close(&found, &expected(family)["logprobs"], LOGPROBS.of(family, &options), &format!("{options:?}"));
    }
}

#[test]
fn every_edit_matches_transformers() {
    for (family, options) in families_in_every_precision() {
        let (model, expected) = (load(&fixture(family), &options), expected(family));
        let mut batch = model.batch();
        let [clean, corrupt] =
            [CLEAN, CORRUPT].map(|text| batch.prompt(&model.tokenizer().ids(text).unwrap()).unwrap());
        let (length, all) =
            (batch.length(clean).unwrap(), (0..model.architecture().vocabulary as u32).collect::<Vec<_>>());
        let cases = [
            ("patched resid", corrupt, Edit::replace(Site::Resid(1), [15], clean)),
            ("patched attn", corrupt, Edit::replace(Site::Attn(1), [15], clean)),
            ("patched mlp", corrupt, Edit::replace(Site::Mlp(1), [15], clean)),
            ("patched head", corrupt, Edit::replace_head(1, 2, 0..length, clean)),
            ("zeroed", corrupt, Edit::zero_heads(2, [0, 3])),
            ("renormalized", corrupt, Edit::cut(1..3, EDGES, CutMode::Renormalize)),
            ("dropped", corrupt, Edit::cut(1..3, EDGES, CutMode::Drop)),
            ("mass-matched", corrupt, Edit::cut(1..3, EDGES, CutMode::MassMatched)),
            ("adapted", clean, Edit::adapt(&adapter())),
        ];
        let cases = cases.into_iter().filter(|(name, ..)| *name != "mass-matched" || !HYBRIDS.contains(&family));
        let reads = cases.map(|(name, base, edit)| {
            let run = batch.branch(base, [edit]).unwrap();
            (name, batch.predict(run, length - 1, &all).unwrap())
        });
        let reads: Vec<_> = reads.collect();
        let results = model.run(&batch).unwrap();
        for (name, read) in reads {
            assert_close(
                &results.get(read).unwrap().logprobs,
                &expected[name],
                LOGPROBS.of(family, &options),
                &format!("{family} {name} {options:?}"),
            );
        }
    }
}

#[test]
fn configs_in_the_old_spelling_give_the_same_model() {
    for family in FAMILIES.iter().filter(|&&family| family != "gemma3") {
        let desk = Desk::new();
        desk.copy(family, "old");
        desk.write("old/config.json", desk.read("old/config.old.json"));
        let model = load(desk.path("old").to_str().unwrap(), &options(Device::Cpu, false));
        assert_close(&last_logprobs(&model, 3), &expected(family)["logprobs"], LOGPROBS.f32, family);
    }
}

#[test]
fn each_switch_of_a_config_matches_transformers() {
    for line in std::fs::read_to_string(fixture("variants.jsonl")).unwrap().lines() {
        let (desk, variant) = (Desk::new(), serde_json::from_str::<serde_json::Value>(line).unwrap());
        desk.copy(text(&variant["family"]), "m");
        let changes = variant["changes"].as_object().unwrap().clone();
        desk.edit_json("m/config.json", |config| config.as_object_mut().unwrap().extend(changes));
        for options in engines() {
            let found = last_logprobs(&load(desk.path("m").to_str().unwrap(), &options), 1);
            assert_close(&found[..16], &flat(&variant["logprobs"]), LOGPROBS.f32, line);
        }
    }
}

#[test]
fn chosen_logits_differ_as_the_log_probabilities_do() {
    for family in FAMILIES {
        let model = model(family);
        let (mut batch, ids) = (model.batch(), model.tokenizer().ids(CLEAN).unwrap());
        let run = batch.prompt(&ids).unwrap();
        let read = batch.logits(run, ids.len() - 1, &(0..32).collect::<Vec<_>>()).unwrap();
        let from_first = |scores: &[f32]| scores[..32].iter().map(|score| score - scores[0]).collect::<Vec<_>>();
        let last = &expected(family)["logprobs"][2 * model.architecture().vocabulary..];
        assert_near(&from_first(model.run(&batch).unwrap().get(read).unwrap()), &from_first(last), 1e-4);
    }
}

#[test]
fn bf16_arithmetic_stays_near_f32() {
    let steady = FAMILIES.iter().filter(|family| suits_bf16(family));
    for (family, mut options) in
        steady.flat_map(|family| engines().into_iter().skip(1).map(move |options| (family, options)))
    {
        options.dtype = Some(Dtype::Bf16);
        assert_close(&last_logprobs(&load(&fixture(family), &options), 3), &expected(family)["logprobs"], 0.03, family);
    }
}

#[test]
fn split_is_f32_where_there_are_no_tensor_cores() {
    for (family, portable) in [("qwen3", false), ("qwen3", true), ("mistral", true)] {
        let mut options = options(Device::Cpu, portable);
        options.dtype = Some(Dtype::Split);
        let model = load(&fixture(family), &options);
        assert_close(&last_logprobs(&model, 3), &expected(family)["logprobs"], LOGPROBS.f32, family);
    }
}

#[test]
fn sites_print_and_parse_under_transformer_lens_names() {
    assert_eq!(Site::Resid(3).to_string(), "blocks.3.hook_resid_pre");
    assert_eq!("blocks.3.hook_resid_post".parse::<Site>().unwrap(), Site::Resid(4));
    for site in [Site::Resid(0), Site::Head(1), Site::Attn(2), Site::Mlp(30)] {
        assert_eq!(site.to_string().parse::<Site>().unwrap(), site);
    }
}
