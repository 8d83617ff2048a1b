//! How well a written answer matches an accepted one: exact match, and F1 over words.

/// Lower-cased, without ASCII punctuation or articles.
fn words(text: &str) -> Vec<String> {
    let bare: String = text.to_lowercase().chars().filter(|c| !c.is_ascii_punctuation()).collect();
    bare.split_whitespace().filter(|word| !["a", "an", "the"].contains(word)).map(String::from).collect()
}

/// Whether the text has the same words as any of the answers.
pub(crate) fn exact_match(text: &str, accepted: &[String]) -> bool {
    accepted.iter().any(|answer| words(answer) == words(text))
}

/// The best over the answers. Each word counts as often as it occurs.
pub(crate) fn f1(text: &str, accepted: &[String]) -> f64 {
    let written = words(text);
    let against = |answer: &String| {
        let mut unmatched = words(answer);
        let total = written.len() + unmatched.len();
        let mut shared = 0;
        for word in &written {
            if let Some(place) = unmatched.iter().position(|own| own == word) {
                unmatched.swap_remove(place);
                shared += 1;
            }
        }
        if total == 0 { 1.0 } else { 2.0 * f64::from(shared) / total as f64 }
    };
    accepted.iter().map(against).fold(0.0, f64::max)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn case_punctuation_and_articles_do_not_count() {
        let accepted = ["The U.S. Navy".to_owned(), "navy navy blue".to_owned()];
        assert!(exact_match("  us\tnavy.", &accepted) && !exact_match("navy us", &accepted));
        assert_eq!(
            ["navy us", "a navy", "navy navy", "theatre", ""].map(|text| f1(text, &accepted)),
            [1.0, 2.0 / 3.0, 0.8, 0.0, 0.0]
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn f1_is_the_harmonic_mean_of_precision_and_recall(text in "[xyz]( [xyz]){0,5}", answer in "[xyz]( [xyz]){0,5}") {
            let shared: usize = ["x", "y", "z"].map(|word| text.matches(word).count().min(answer.matches(word).count())).iter().sum();
            let [precision, recall] = [&text, &answer].map(|side| shared as f64 / side.split(' ').count() as f64);
            let expected = if shared == 0 { 0.0 } else { 2.0 * precision * recall / (precision + recall) };
            prop_assert!((f1(&text, &[answer]) - expected).abs() < 1e-12);
        }
    }
}
