//! The frozen models' results in Jin, Deng and Wang (arXiv:2609.36585).

/// By hub id: choice accuracy at depths 1 to 6, on 3 chains in level order, and the reach that the authors give.
const CURVES: [(&str, [f64; 6], f64); 13] = [
    ("Qwen/Qwen3-0.6B-Base", [0.99, 0.515, 0.345, 0.355, 0.25, 0.385], 1.40),
    ("Qwen/Qwen3-1.7B-Base", [0.995, 0.76, 0.395, 0.35, 0.265, 0.32], 1.83),
    ("Qwen/Qwen3-4B-Base", [0.995, 0.765, 0.505, 0.36, 0.345, 0.355], 1.85),
    ("Qwen/Qwen3-8B-Base", [1.0, 0.98, 0.835, 0.54, 0.415, 0.315], 3.12),
    ("Qwen/Qwen3-14B-Base", [1.0, 0.945, 0.935, 0.69, 0.48, 0.335], 3.55),
    ("NousResearch/Llama-3.2-1B", [0.985, 0.5, 0.41, 0.295, 0.3, 0.365], 1.38),
    ("unsloth/Llama-3.2-3B", [0.985, 0.775, 0.465, 0.275, 0.285, 0.38], 1.88),
    ("NousResearch/Meta-Llama-3.1-8B", [0.99, 0.815, 0.495, 0.32, 0.285, 0.285], 2.05),
    ("allenai/Olmo-3-1025-7B", [1.0, 0.95, 0.69, 0.375, 0.405, 0.365], 2.58),
    ("allenai/Olmo-3-1125-32B", [1.0, 0.99, 0.68, 0.435, 0.385, 0.335], 2.61),
    ("unsloth/gemma-3-4b-pt", [1.0, 0.85, 0.54, 0.36, 0.37, 0.32], 2.16),
    ("unsloth/gemma-3-12b-pt", [0.995, 0.98, 0.945, 0.62, 0.385, 0.34], 3.45),
    ("unsloth/gemma-3-27b-pt", [1.0, 1.0, 0.96, 0.695, 0.455, 0.36], 3.60),
];

pub(crate) fn curve(id: &str) -> Option<([f64; 6], f64)> {
    CURVES.iter().find(|(known, ..)| known.eq_ignore_ascii_case(id)).map(|&(_, curve, reach)| (curve, reach))
}

#[cfg(test)]
mod tests {
    use crate::checkpoint::aliases::ALIASES;
    use crate::stats::{Bound, reach_of};

    #[test]
    fn the_published_accuracies_give_the_published_reach() {
        for (id, accuracies, published) in super::CURVES {
            let (reach, bound) = reach_of(&(1..).zip(accuracies).collect::<Vec<_>>());
            assert!((reach - published).abs() <= 0.005 && bound.is_none(), "{id}: {reach}");
            assert!(ALIASES.iter().any(|alias| alias.id == id), "{id} has no alias");
        }
    }

    #[test]
    fn reach_is_zero_or_a_bound_when_the_curve_does_not_cross() {
        assert_eq!(reach_of(&[(1, 0.79), (2, 0.9)]), (0.0, None));
        assert_eq!(reach_of(&[(1, 1.0), (24, 0.8)]), (24.0, Some(Bound::Lower)));
        assert_eq!(reach_of(&[(4, 0.5), (6, 0.9)]), (4.0, Some(Bound::Upper)));
        assert!((reach_of(&[(4, 0.9), (8, 0.5), (12, 1.0)]).0 - 5.0).abs() < 1e-12);
    }
}
