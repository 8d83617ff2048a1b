//! FP8 checkpoints, against transformers and against the same weights widened by the definition.

use std::collections::HashMap;

use candle_core::{DType, Tensor};
use chainprobe::engine::{Dtype, Example};
use serde_json::json;

use crate::common::*;
use crate::families::{LOGPROBS, last_logprobs};

#[test]
fn an_fp8_checkpoint_gives_what_transformers_does() {
    let rounded = expected("fp8");
    assert!(rounded["logprobs"].iter().zip(&expected("qwen3_next")["logprobs"]).any(|(a, b)| (a - b).abs() > 0.05));
    for (family, options) in families_in_every_precision().into_iter().filter(|(family, _)| *family == "qwen3_next") {
        let found = last_logprobs(&load(&fixture("fp8"), &options), 3);
        assert_close(&found, &rounded["logprobs"], LOGPROBS.of(family, &options), &format!("{options:?}"));
    }
}

/// Writes a fixture to `fp8` with a different scale in each tile, and to `wide` with the products in f32.
fn quantise(desk: &Desk, family: &str, [tile_rows, tile_columns]: [usize; 2], scales_as: DType) {
    let [mut fp8, mut wide] = [(); 2].map(|_| tensors(fixture(family) + "/model.safetensors"));
    for (name, weight) in wide.iter_mut().filter(|(name, _)| name.contains("proj") && !name.ends_with("bias")) {
        let (rows, columns) = (weight.dim(weight.rank() - 2).unwrap(), weight.dim(weight.rank() - 1).unwrap());
        let tiles = [rows.div_ceil(tile_rows), columns.div_ceil(tile_columns)];
        let shape = [&weight.dims()[..weight.rank() - 2], &tiles].concat();
        // These are exact in every precision.
        let scales: Vec<f32> = (0..shape.iter().product()).map(|tile: usize| (3 + tile % 5) as f32 / 256.0).collect();
        let scale_of = |at: usize| {
            let (matrix, row, column) = (at / (rows * columns), at / columns % rows, at % columns);
            scales[(matrix * tiles[0] + row / tile_rows) * tiles[1] + column / tile_columns]
        };
        let spread = Tensor::from_iter((0..weight.elem_count()).map(scale_of), weight.device()).unwrap();
        let spread = spread.reshape(weight.shape()).unwrap();
        let stored = (weight.to_dtype(DType::F32).unwrap() / &spread).unwrap().to_dtype(DType::F8E4M3).unwrap();
        *weight = (stored.to_dtype(DType::F32).unwrap() * spread).unwrap();
        let scales = Tensor::from_vec(scales, shape, weight.device()).unwrap().to_dtype(scales_as).unwrap();
        fp8.extend([(name.clone(), stored), (format!("{name}_scale_inv"), scales)]);
    }
    for (folder, weights) in [("fp8", fp8), ("wide", wide)] {
        desk.copy(family, folder);
        candle_core::safetensors::save(&weights, desk.path(folder).join("model.safetensors")).unwrap();
    }
    let quantisation = json!({"quant_method": "fp8", "weight_block_size": [tile_rows, tile_columns]});
    desk.edit_json("fp8/config.json", |config| config["quantization_config"] = quantisation);
}

/// The tiles divide no side, so they are cut short at the edges and straddle heads and fused projections.
#[test]
fn each_tile_has_its_own_scale_forward_and_backward_in_every_layout() {
    for (family, tile, scales_as) in [
        ("qwen3", [128, 128], DType::F32),
        ("qwen3_5", [7, 17], DType::BF16),
        ("qwen3_next", [13, 3], DType::F16),
        ("olmoe", [11, 9], DType::F32),
    ] {
        let desk = Desk::new();
        quantise(&desk, family, tile, scales_as);
        let precisions = families_in_every_precision().into_iter().filter(|(own, _)| *own == family);
        for options in precisions.map(|(_, options)| options) {
            let [found, expected] = ["fp8", "wide"].map(|folder| {
                let model = load(desk.path(folder).to_str().unwrap(), &options);
                let examples = [Example { prompt: model.tokenizer().ids(CLEAN).unwrap(), answer: vec![5, 9] }];
                [last_logprobs(&model, 3), model.answer_gradient(&adapter(), &examples).unwrap().parameters]
            });
            let tolerance = if options.dtype == Some(Dtype::Bf16) { 0.05 } else { 1e-5 };
            for (found, expected) in found.iter().zip(&expected) {
                assert_close(found, expected, tolerance, &format!("{family} {options:?}"));
            }
        }
    }
}

#[test]
fn fp8_numbers_are_never_read_without_their_scales() {
    const SCALES: &str = "model.layers.2.self_attn.o_proj.weight_scale_inv";
    let refuses = |damage: &dyn Fn(&Desk), parts: &[&str]| {
        let desk = Desk::new();
        desk.copy("fp8", "m");
        damage(&desk);
        desk.refuses("lens --model m --prompt K", parts);
    };
    let edit_weights = |desk: &Desk, edit: &dyn Fn(&mut HashMap<String, Tensor>)| {
        let mut weights = tensors(desk.path("m/model.safetensors"));
        edit(&mut weights);
        candle_core::safetensors::save(&weights, desk.path("m/model.safetensors")).unwrap();
    };
    let configured = |quantisation: serde_json::Value| {
        move |desk: &Desk| {
            desk.edit_json("m/config.json", |config| config["quantization_config"] = quantisation.clone())
        }
    };
    refuses(&|desk| edit_weights(desk, &|weights| drop(weights.remove(SCALES))), &[SCALES]);
    refuses(&configured(json!({"quant_method": "fp8", "weight_block_size": [4, 8]})), &["weight_scale_inv"]);
    refuses(&configured(json!({"quant_method": "fp8", "weight_block_size": null})), &["`weight_block_size`"]);
    refuses(&configured(json!({"quant_method": "compressed-tensors"})), &["compressed-tensors"]);
    refuses(&configured(json!(null)), &["FP8", "`quantization_config`"]);
}
