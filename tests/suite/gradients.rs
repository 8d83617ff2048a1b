//! The backward pass against PyTorch's autograd and against finite differences, on every engine.

use chainprobe::engine::{Adapter, Device, Example, Gradient, Model};

use crate::common::*;

const LOSS: Tolerance = Tolerance { f32: 1e-5, split: 1e-5, bf16: 0.005 };
const GRADIENT: Tolerance = Tolerance { f32: 2e-5, split: 4e-5, bf16: 0.035 };

fn gradients(model: &Model, adapter: &Adapter) -> [(&'static str, Gradient); 2] {
    let tokenizer = model.tokenizer();
    let example = |(prompt, answer)| Example {
        prompt: tokenizer.ids(prompt).unwrap(),
        answer: tokenizer.answer_ids(prompt, answer).unwrap(),
    };
    let passages = [tokenizer.ids(CLEAN).unwrap(), tokenizer.ids(CORRUPT).unwrap()[..17].to_vec()];
    [
        ("answer", model.answer_gradient(adapter, &[(CLEAN, " bear"), (CORRUPT, " egg")].map(example)).unwrap()),
        ("divergence", model.divergence_gradient(adapter, &passages).unwrap()),
    ]
}

#[test]
fn both_losses_and_their_gradients_match_pytorch() {
    for (family, options) in families_in_every_precision() {
        let expected = expected(family);
        for (name, gradient) in gradients(&load(&fixture(family), &options), &adapter()) {
            let what = format!("{family} {name} {options:?}");
            assert_close(
                &[gradient.loss as f32],
                &expected[&format!("{name} loss")],
                LOSS.of(family, &options),
                &format!("{what}, loss"),
            );
            assert_close(
                &gradient.parameters,
                &expected[&format!("{name} gradient")],
                GRADIENT.of(family, &options),
                &what,
            );
        }
    }
}

/// The adapter is at layer 1 of 4, so its gradient comes back through three blocks.
#[test]
fn a_b_and_s_match_finite_differences() {
    const STEP: f32 = 2e-3;
    // The clipped projections of OLMo and OLMoE have kinks, which finite differences cannot follow. In the two
    // hybrids with experts, a step sends some token to another expert.
    let smooth =
        FAMILIES.iter().filter(|&&family| !["olmo", "olmoe", "qwen3_5_moe_text", "qwen3_next"].contains(&family));
    for (family, options) in smooth.flat_map(|family| engines().into_iter().map(move |options| (family, options))) {
        let model = load(&fixture(family), &options);
        let exact = gradients(&model, &adapter());
        for (name, part) in [("A", 0..120), ("B", 120..240), ("s", 240..241)] {
            let direction = |index: usize| {
                if part.contains(&index) { (1.7 * index as f32).cos() / (part.len() as f32).sqrt() } else { 0.0 }
            };
            let [up, down] = [STEP, -STEP].map(|step| {
                let mut moved = adapter();
                moved.parameters_mut().iter_mut().enumerate().for_each(|(index, x)| *x += step * direction(index));
                gradients(&model, &moved)
            });
            for (which, (loss, gradient)) in exact.iter().enumerate() {
                let slope: f32 = gradient.parameters.iter().enumerate().map(|(index, x)| x * direction(index)).sum();
                let difference = (up[which].1.loss - down[which].1.loss) as f32 / (2.0 * STEP);
                assert!(
                    (slope - difference).abs() < 1e-3 + 2e-3 * slope.abs(),
                    "{family} {loss} in {name}: {slope} against {difference}"
                );
            }
        }
    }
}

#[test]
fn recomputing_blocks_under_a_small_budget_gives_the_same_gradient() {
    let examples: Vec<Example> = (0..24)
        .map(|i| Example { prompt: (0..25).map(|at| 1 + (at * i + i) % 89).collect(), answer: vec![i + 1, 7] })
        .collect();
    let gradient = |family: &str, memory: u64| {
        let mut options = options(Device::Cpu, false);
        options.memory = Some(memory);
        load(&fixture(family), &options).answer_gradient(&adapter(), &examples).unwrap()
    };
    for family in ["olmo3", "qwen3_5"] {
        let (tight, roomy) = (gradient(family, 49_500_000), gradient(family, 2_000_000_000));
        assert_close(&tight.parameters, &roomy.parameters, 1e-5, family);
        assert!((tight.loss - roomy.loss).abs() < 1e-5 && tight.correct == roomy.correct);
    }
}
