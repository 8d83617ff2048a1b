//! Sparse dictionaries. `tests/reference/peers.py` wrote the fixtures, with what SAELens and sparsify make of them, and
//! `audit_features.py` checks the commands' numbers against transformers.

use chainprobe::dictionary::Dictionary;
use chainprobe::engine::{Decoding, Model, Site, Tensor};
use chainprobe::experiments::Subject;
use serde_json::{Value, json};

use crate::common::*;

const PROMPT: &str = "K = bear; print(K)";
const STANDARD: &str = "--model @qwen3 --dictionary @dictionaries/standard";

fn open(name: &str, model: &Model) -> Dictionary {
    Dictionary::open(&fixture(&format!("dictionaries/{name}")), None, &Subject::new(model)).unwrap()
}

/// Copies the standard dictionary to `d`, with a change to its config.
fn changed(desk: &Desk, change: impl FnOnce(&mut Value)) {
    desk.copy("dictionaries/standard", "d");
    desk.edit_json("d/cfg.json", change);
}

fn change_weights(desk: &Desk, change: impl FnOnce(&mut std::collections::HashMap<String, Tensor>)) {
    let mut weights = tensors(desk.path("d/sae_weights.safetensors"));
    change(&mut weights);
    candle_core::safetensors::save(&weights, desk.path("d/sae_weights.safetensors")).unwrap();
}

#[test]
fn every_kind_and_format_gives_the_features_of_its_own_library() {
    let model = model("qwen3");
    let ids = model.tokenizer().ids(PROMPT).unwrap();
    let mut batch = model.batch();
    let run = batch.prompt(&ids).unwrap();
    let read = batch.record(run, Site::Resid(2), ids.len() - 3..ids.len()).unwrap();
    let x = model.run(&batch).unwrap().get(read).unwrap().clone();

    let expected = tensors(fixture("dictionaries/expected.safetensors"));
    let names: Vec<&str> = expected.keys().filter_map(|key| key.strip_suffix(" features")).collect();
    assert_eq!(names.len(), 13);
    for name in names {
        let dictionary = open(name, &model);
        assert_eq!(dictionary.site(), Site::Resid(2), "{name}");
        let [features, reconstruction] =
            ["features", "reconstruction"].map(|part| &expected[&format!("{name} {part}")]);
        assert_close(&numbers(&dictionary.encode(&x, None).unwrap()), &numbers(features), 1e-4, name);
        assert_close(&numbers(&dictionary.reconstruct(&x).unwrap()), &numbers(reconstruction), 1e-4, name);
        let some = dictionary.encode(&x, Some(&[3, 4, 5, 6])).unwrap();
        assert_close(&numbers(&some), &numbers(&features.narrow(1, 3, 4).unwrap()), 1e-4, name);
    }
}

#[test]
fn an_edit_of_features_keeps_the_error_and_spares_the_first_token() {
    for options in engines() {
        let model = load(&fixture("qwen3"), &options);
        let dictionary = open("standard", &model);
        let ids = model.tokenizer().ids(PROMPT).unwrap();
        let mut batch = model.batch();
        let plain = batch.prompt(&ids).unwrap();
        let edited = batch.branch(plain, [dictionary.set(None, &[(3, 0.0), (7, 2.5)]).unwrap()]).unwrap();
        let reads = [plain, edited].map(|run| batch.record(run, dictionary.site(), 0..ids.len()).unwrap());
        let results = model.run(&batch).unwrap();
        let [x, found] = reads.map(|read| results.get(read).unwrap());

        let changes =
            Tensor::new(&[0f32, 2.5], x.device()).unwrap().broadcast_sub(&dictionary.encode(x, Some(&[3, 7])).unwrap());
        let mut expected =
            numbers(&(x + changes.unwrap().matmul(&dictionary.directions(&[3, 7]).unwrap()).unwrap()).unwrap());
        expected[..40].copy_from_slice(&numbers(x)[..40]);
        assert_close(&numbers(found), &expected, 1e-5, &format!("{options:?}"));

        // Each generated token is the likeliest after a fresh pass over all that came before it.
        let mut decoding = Decoding::default();
        decoding.tokens = 4;
        let mut batch = model.batch();
        let plain = batch.prompt(&ids).unwrap();
        let edited = batch.branch(plain, [dictionary.set(None, &[(7, 9.0)]).unwrap()]).unwrap();
        let written = model.generate(&batch, &[edited], &decoding).unwrap().remove(0);
        let whole = batch.extend(edited, &written).unwrap();
        let reads: Vec<_> =
            (0..written.len()).map(|at| batch.predict(whole, ids.len() - 1 + at, &[0]).unwrap()).collect();
        let results = model.run(&batch).unwrap();
        assert_eq!(reads.into_iter().map(|read| results.get(read).unwrap().top).collect::<Vec<_>>(), written);
    }
}

#[test]
fn a_dictionary_that_does_not_fit_is_refused_with_the_likely_cause() {
    let record = "record --model @qwen3 --prompt 'K = bear' --dictionary d";
    type Change = fn(&mut Value);
    let configs: [(Change, &[&str]); 5] = [
        (|config| config["metadata"]["hook_name"] = json!("blocks.9.hook_resid_post"), &["likely of another model"]),
        (|config| config["metadata"]["hook_name"] = json!("blocks.1.mlp.hook_post"), &["40 numbers", "has 56"]),
        (|config| config["metadata"]["hook_name"] = Value::Null, &["--dictionary-site"]),
        (|config| config["architecture"] = json!("skip_transcoder"), &["transcoder"]),
        (|config| config["architecture"] = json!("temporal"), &["`temporal`"]),
    ];
    for (change, parts) in configs {
        let desk = Desk::new();
        changed(&desk, change);
        desk.refuses(record, parts);
    }

    let desk = Desk::new();
    changed(&desk, |_| {});
    desk.refuses(&format!("{record} --features 56"), &["no feature 56", "0 to 55"]);
    desk.refuses(&format!("{record} --min-explained 0.999"), &["does not fit"]);
    desk.refuses("record --model @qwen3 --site feature", &["--dictionary"]);
    desk.refuses("generate --model @qwen3 --prompt K --dictionary d", &["--features"]);
    change_weights(&desk, |weights| drop(weights.insert("W_dec".into(), (&weights["W_dec"] * 3.0).unwrap())));
    desk.refuses(record, &["explains none of the variance", "scale factor"]);
    change_weights(&desk, |weights| drop(weights.insert("W_skip".into(), weights["W_dec"].clone())));
    desk.refuses(record, &["`W_skip`", "transcoder"]);
    change_weights(&desk, |weights| drop(weights.insert("W_dec".into(), (&weights["W_dec"] * f64::NAN).unwrap())));
    desk.refuses(record, &["NaN"]);
    desk.write("d/sae_weights.safetensors", "version https://git-lfs");
    desk.refuses(record, &["its weights cannot be read"]);
    desk.refuses("record --model @qwen3 --prompt K --dictionary .", &["sae_weights.safetensors"]);
}

#[test]
fn each_use_reports_the_fit_and_a_changed_dictionary_is_not_reused() {
    let desk = Desk::new();
    changed(&desk, |_| {});
    let record = "record --model @qwen3 --prompt 'K = bear' --dictionary d --features 5,17";
    let first = desk.json(record);
    assert_eq!(first["tensors"][0]["units"], json!([5, 17]));
    for figure in ["l0", "variance_explained"] {
        assert!(first["dictionary"][figure].as_f64().unwrap() > 0.5);
    }
    assert_says(
        &desk.run(&format!("{record} --dictionary-site resid.3 --min-explained 0.01")),
        &["files name blocks.2.hook_resid_pre"],
    );
    assert_says(&desk.run(record), &["of 56 features active", "of the variance"]);
    change_weights(&desk, |weights| drop(weights.insert("b_enc".into(), (&weights["b_enc"] * 1.1).unwrap())));
    assert_ne!(desk.json(record)["run"]["digest"], first["run"]["digest"]);
}

#[test]
fn the_gradient_and_exact_patching_agree_on_what_they_share() {
    let desk = Desk::new();
    let pair = "--clean 'K = bear; print(K)' --corrupt 'K = egg; print(K)' --answer bear --foil egg";
    let exact = desk.json(&format!("patch {STANDARD} {pair} --site feature"));
    let estimated = desk.json(&format!("patch {STANDARD} {pair} --method gradient --check 3"));
    assert_near(&flat(&exact["together"]), &flat(&estimated["together"]), 1e-4);
    assert_eq!(list(&estimated["features"]).iter().filter(|own| !own["exact"].is_null()).count(), 3);
    for own in &list(&estimated["features"])[..3] {
        let same = list(&exact["features"]).iter().find(|other| other["feature"] == own["feature"]).unwrap();
        assert_near(&flat(&same["exact"]), &flat(&own["exact"]), 1e-4);
    }
    // The whole stream at layer 2 carries all of the difference.
    assert_near(&flat(&exact["whole"]["value"]), &[1.0], 1e-3);
    desk.refuses(&format!("patch {STANDARD} {pair} --site feature,mlp"), &["by themselves"]);
    desk.refuses(&format!("patch {STANDARD} {pair} --layers 1"), &["--layers", "features"]);
}

#[test]
fn zeroed_features_are_set_against_others_that_are_as_active() {
    let desk = Desk::new();
    let result = desk.json(&format!("ablate {STANDARD} --features 0,1 --n 4 --depths 1"));
    let controls = list(&result["zeroed"]["controls"]);
    assert_eq!(controls.len(), 10);
    assert!(controls.iter().all(|own| matches!(flat(own)[..], [a, b] if a != b && a > 1.0 && b > 1.0)));
    assert_ne!(result["conditions"][0]["change"]["value"], 0.0);
    desk.refuses(&format!("ablate {STANDARD} --features 0 --heads 1.0"), &["--heads", "--dictionary"]);
}

#[test]
fn a_recipe_finds_its_dictionary_beside_it_and_gives_it_to_the_steps_that_use_it() {
    let desk = Desk::new();
    desk.copy("dictionaries/standard", "r/d");
    desk.write("r/text.txt", "K = bear\nT = egg; print(T)\n");
    desk.write(
        "r/recipe.toml",
        "[defaults]\ndictionary = 'd'\ntext = 'text.txt'\ntokens = 3\n\
         [[step]]\ncommand = 'scan'\nfeatures = '1,2'\n[[step]]\ncommand = 'score'\n\
         [[step]]\nname = 'steered'\ncommand = 'score'\nfeatures = '1'\nmatrix = { strength = [-2, 2] }\n",
    );
    assert_says(
        &desk.run("study r/recipe.toml --model @qwen3 --out s"),
        &["2 features", "has a loss of", "On 4 tokens"],
    );
    assert!(desk.path("s/steered-strength-minus2").exists());
}

#[test]
fn steering_raises_a_feature_by_its_strength_in_the_dictionarys_own_units() {
    // Under `constant-norm`, an activation is its normalised form times its norm over √40.
    let (desk, model) = (Desk::new(), model("qwen3"));
    desk.write("text.txt", PROMPT);
    let found = desk.json(
        "score --model @qwen3 --dictionary @dictionaries/constant-norm --features 3 --strength 2 --text text.txt",
    );
    let row = numbers(&open("constant-norm", &model).directions(&[3]).unwrap());
    let edit = chainprobe::engine::Edit::along(2, &row.iter().map(|x| 2.0 * x).collect::<Vec<_>>(), 1.0).unwrap();
    let (ids, mut batch) = (model.tokenizer().ids(PROMPT).unwrap(), model.batch());
    let plain = batch.prompt(&ids).unwrap();
    let steered = batch.branch(plain, [edit]).unwrap();
    let read = batch.predict(steered, 3, &ids[4..5]).unwrap();
    assert_near(
        &flat(&found["passages"][0]["logprobs"][4]),
        &model.run(&batch).unwrap().get(read).unwrap().logprobs,
        1e-4,
    );
}

#[test]
fn a_dictionary_that_is_blind_to_the_mean_is_given_centred_activations() {
    // Each coordinate and its opposite is a feature. In the second dictionary the decoder's rows have lost their means.
    let (desk, width) = (Desk::new(), model("gpt2").architecture().width);
    let identity = Tensor::eye(width, candle_core::DType::F32, &candle_core::Device::Cpu).unwrap();
    let both = Tensor::cat(&[&identity, &identity.neg().unwrap()], 0).unwrap();
    let is_centred = |decoder: Tensor, stated: Value| {
        changed(&desk, |config| {
            config["metadata"]["model_from_pretrained_kwargs"] = json!({ "center_writing_weights": stated })
        });
        let zeros = |count: usize| Tensor::zeros(count, both.dtype(), both.device()).unwrap();
        let own =
            [("W_enc", both.t().unwrap()), ("W_dec", decoder), ("b_enc", zeros(2 * width)), ("b_dec", zeros(width))];
        change_weights(&desk, |weights| weights.extend(own.map(|(name, tensor)| (name.into(), tensor))));
        let result = desk.json("record --model @gpt2 --prompt K --dictionary d --dictionary-site resid.2");
        result["dictionary"]["is_centred"].clone()
    };
    let blind = both.broadcast_sub(&both.mean_keepdim(1).unwrap()).unwrap();
    assert_eq!(is_centred(both.clone(), Value::Null), false);
    assert_eq!(is_centred(blind.clone(), Value::Null), true);
    assert_eq!(is_centred(blind, json!(false)), false);
}
