//! How well a generated answer matches an accepted one: exact match, and F1 over words.

use std::sync::LazyLock;

use regex::Regex;
use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};
use unicode_normalization::UnicodeNormalization;

const ARTICLES: [&str; 3] = ["a", "an", "the"];

/// Which differences between a generated answer and an accepted one are ignored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Matching {
    /// Ignore case, a leading article and sentence punctuation, but not signs, decimal points or symbols
    #[default]
    Strict,
    /// SQuAD's and MuSiQue's rule: ignore case, all articles and all ASCII punctuation
    Squad,
    /// HotpotQA's rule: as squad, with no partial credit for yes or no
    Hotpot,
    /// GSM8K's rule: as strict, and ignore dollar signs and commas too
    Gsm8k,
}

/// SQuAD's `normalize_answer`.
fn published_words(text: &str) -> Vec<String> {
    static ARTICLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\b(a|an|the)\b").expect("a valid pattern"));
    let bare: String = text.to_lowercase().chars().filter(|c| !c.is_ascii_punctuation()).collect();
    ARTICLE.replace_all(&bare, " ").split_whitespace().map(String::from).collect()
}

/// A text's words, without what cannot change an answer's meaning. An answer of only punctuation is kept whole.
fn strict_words(text: &str) -> Vec<String> {
    let in_ascii = |c: char| match c {
        '−' | '–' => '-',
        '‘' | '’' => '\'',
        '“' | '”' => '"',
        other => other,
    };
    let text: String = text.trim().to_lowercase().nfc().map(in_ascii).collect();
    let mut unmarked = text.strip_suffix('.').unwrap_or(&text);
    for mark in ["**", "*", "`", "'"] {
        unmarked = unmarked.strip_prefix(mark).and_then(|rest| rest.strip_suffix(mark)).unwrap_or(unmarked);
    }
    let mut words: Vec<String> = unmarked.split_whitespace().map(strict_word).filter(|word| !word.is_empty()).collect();
    // An "a" is a letter, and no article, in "A B C" and in "A. Paris".
    let is_marked = !unmarked.split_whitespace().next().is_some_and(|first| first.ends_with(char::is_alphabetic));
    if let [first, second, ..] = &words[..]
        && ARTICLES.contains(&first.as_str())
        && !(first == "a" && (is_marked || second.chars().count() == 1))
    {
        words.remove(0);
    }
    if words.is_empty() && !text.is_empty() { vec![text] } else { words }
}

fn strict_word(word: &str) -> String {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^[-$€£]*([0-9]+|[1-9][0-9]{0,2}(,[0-9]{3})+)(\.[0-9]+)?%?$").expect("a valid pattern")
    });
    let word = word.trim_start_matches(['"', '(']).trim_end_matches(['"', ')', '.', ',', ';', ':', '?', '。']);
    // After a digit, an exclamation mark may be a factorial.
    let calm = word.trim_end_matches(['!', '"', ')', '.']);
    let word = if calm.ends_with(|c: char| c.is_ascii_digit()) { word } else { calm };
    if NUMBER.is_match(word) {
        let whole = word.split_once('.').filter(|(_, decimals)| decimals.bytes().all(|digit| digit == b'0'));
        return whole.map_or(word, |(whole, _)| whole).replace(',', "");
    }
    // Between letters, as in U.S. and well-known, full stops and hyphens do not count.
    let letters: Vec<char> = word.chars().collect();
    let is_letter = |at: Option<usize>| at.and_then(|at| letters.get(at)).is_some_and(|c| c.is_alphabetic());
    let is_minus = |at: usize| letters[at] == '-' && !is_letter(at.checked_sub(2)) && !is_letter(Some(at + 2));
    let is_inner_mark = |at: usize| {
        ".-".contains(letters[at]) && is_letter(at.checked_sub(1)) && is_letter(Some(at + 1)) && !is_minus(at)
    };
    (0..letters.len()).filter(|&at| !is_inner_mark(at)).map(|at| letters[at]).collect()
}

impl Matching {
    /// The normalised words of a text and of an answer. If the published rule leaves the answer none, `Strict` is used.
    fn words(self, text: &str, answer: &str) -> [Vec<String>; 2] {
        match self {
            Self::Squad | Self::Hotpot if !published_words(answer).is_empty() => [text, answer].map(published_words),
            Self::Gsm8k => [text, answer].map(|own| strict_words(&own.replace(['$', ','], ""))),
            _ => [text, answer].map(strict_words),
        }
    }

    /// Whether the text has the same words as any of the answers. A blank text matches none.
    pub(crate) fn exact_match(self, text: &str, accepted: &[String]) -> bool {
        accepted.iter().map(|answer| self.words(text, answer)).any(|[own, right]| own == right && !own.is_empty())
    }

    /// The text's best word-level F1 against any accepted answer. Each word counts as often as it occurs.
    pub(crate) fn f1(self, text: &str, accepted: &[String]) -> f64 {
        let against = |answer: &String| {
            let [written, mut unmatched] = self.words(text, answer);
            let is_verdict = |words: &[String]| matches!(words, [word] if ["yes", "no", "noanswer"].contains(&&**word));
            if self != Self::Squad && written != unmatched && (is_verdict(&written) || is_verdict(&unmatched)) {
                return 0.0;
            }
            let total = written.len() + unmatched.len();
            let mut shared = 0;
            for word in &written {
                if let Some(place) = unmatched.iter().position(|own| own == word) {
                    unmatched.swap_remove(place);
                    shared += 1;
                }
            }
            2.0 * f64::from(shared) / total.max(1) as f64
        };
        accepted.iter().map(against).fold(0.0, f64::max)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn case_punctuation_and_articles_do_not_count() {
        let accepted = ["The U.S. Navy".to_owned(), "navy navy blue".to_owned()];
        for rule in [Matching::Strict, Matching::Squad] {
            assert!(rule.exact_match("  us\tnavy.", &accepted) && !rule.exact_match("navy us", &accepted));
            assert_eq!(
                ["navy us", "a navy", "navy navy", "theatre", ""].map(|text| rule.f1(text, &accepted)),
                [1.0, 2.0 / 3.0, 0.8, 0.0, 0.0]
            );
        }
    }

    #[test]
    fn what_changes_an_answer_counts_and_its_dress_does_not() {
        let matches = |(text, answer): &(&str, &str)| Matching::Strict.exact_match(text, &[(*answer).into()]);
        let different = [
            ("5", "-5"),
            ("25", "2.5"),
            ("5", ".5"),
            ("12", "1/2"),
            ("12", "1,2"),
            ("130", "1:30"),
            ("5", "5%"),
            ("5", "5!"),
            ("3.1", "3.10"),
            ("C", "C++"),
            ("C#", "C++"),
            ("A", "A*"),
            ("A+", "A-"),
            ("x<y", "x>y"),
            ("xy", "x-y"),
            ("Vitamin", "Vitamin A"),
            ("B C", "A B C"),
            ("A. Rome", "Rome"),
            ("its", "it's"),
            ("", "A"),
            ("the", "A"),
            ("", "?"),
            ("!", "?"),
            ("[1, 2]", "(1, 2]"),
        ];
        assert_eq!(different.into_iter().find(matches), None);
        let same = [
            ("a.", "A"),
            ("(A)", "A"),
            ("−5", "-5"),
            ("1,000", "1000"),
            ("5.0", "5"),
            ("5.", "5"),
            ("**Paris**.", "Paris"),
            ("“Paris!”", "paris"),
            ("O’Neill", "O'Neill"),
            ("the Nile", "Nile"),
            ("the X axis", "x axis"),
            ("?", "?"),
            ("Paris, France", "Paris France"),
        ];
        assert_eq!(same.into_iter().find(|case| !matches(case)), None);
    }

    #[test]
    fn a_benchmark_keeps_its_rule_but_a_blank_matches_nothing() {
        let one = |answer: &str| [answer.to_owned()];
        assert!(Matching::Squad.exact_match("25", &one("2.5")) && Matching::Gsm8k.exact_match("$1,80", &one("180")));
        assert!(
            !Matching::Squad.exact_match("", &one("The The"))
                && Matching::Squad.exact_match("the the", &one("The The"))
        );
        let rules = [Matching::Squad, Matching::Hotpot, Matching::Strict];
        assert_eq!(rules.map(|rule| rule.f1("yes they are", &one("yes"))), [0.5, 0.0, 0.0]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

        #[test]
        fn f1_is_the_harmonic_mean_of_precision_and_recall(text in "[xyz]( [xyz]){0,5}", answer in "[xyz]( [xyz]){0,5}") {
            let shared: usize = ["x", "y", "z"].map(|word| text.matches(word).count().min(answer.matches(word).count())).iter().sum();
            let [precision, recall] = [&text, &answer].map(|side| shared as f64 / side.split(' ').count() as f64);
            let expected = if shared == 0 { 0.0 } else { 2.0 * precision * recall / (precision + recall) };
            prop_assert!((Matching::Strict.f1(&text, &[answer]) - expected).abs() < 1e-12);
        }

        #[test]
        fn numbers_match_only_if_they_are_equal(text in "-?[0-2]{1,2}(\\.[01])?", answer in "-?[0-2]{1,2}(\\.[01])?") {
            let are_equal = text.parse::<f64>() == answer.parse::<f64>();
            prop_assert!(are_equal || !Matching::Strict.exact_match(&text, &[answer]));
        }

        #[test]
        fn every_answer_matches_itself(answer in "[ a.,!*'$0-]{0,5}[aA?*5]") {
            for rule in [Matching::Strict, Matching::Squad, Matching::Hotpot, Matching::Gsm8k] {
                prop_assert!(rule.exact_match(&answer, std::slice::from_ref(&answer)));
            }
        }
    }
}
