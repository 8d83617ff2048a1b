//! Labels for tables and legends, made from the settings in which results differ.

use serde_json::Value;

use crate::figures::of_value;
use crate::saved::Saved;

/// The settings that a label may name, each with the value to assume for a result that lacks it.
const TELLING: [(&str, &str); 20] = [
    ("task", "chains"),
    ("chains", ""),
    ("order", ""),
    ("format", ""),
    ("shots", ""),
    ("depth", ""),
    ("keep", ""),
    ("programs", ""),
    ("data", ""),
    ("labels", ""),
    ("roots", ""),
    ("chat", "false"),
    ("system", ""),
    ("thinking", ""),
    ("prompt_template", ""),
    ("bos", "auto"),
    ("answer_space", "auto"),
    ("seed", ""),
    ("dtype", ""),
    ("metric", ""),
];
/// Further settings, named only where nothing else tells two results apart.
const TIE_BREAKERS: [(&str, &str); 10] = [
    ("kind", "stream"),
    ("loop", ""),
    ("model", ""),
    ("adapter", ""),
    ("n", ""),
    ("depths", ""),
    ("seeds", ""),
    ("steps", ""),
    ("lr", ""),
    ("max_depth", ""),
];

/// Lists each of `settings` in which `saved` differs from any of `others`, with its value, as in `order chain`.
fn differences(saved: &Saved, others: &[&Saved], settings: &[(&str, &str)]) -> Vec<String> {
    let difference = |&(name, unset): &(&str, &str)| {
        let value =
            |saved: &Saved| saved.settings.get(name).filter(|v| **v != Value::Null).map_or(unset.into(), of_value);
        let own = value(saved);
        let differs = !own.is_empty() && others.iter().any(|other| value(other) != own);
        differs.then(|| format!("{} {}", name.replace('_', " "), own.replace('"', "")))
    };
    settings.iter().filter_map(difference).collect()
}

fn names(results: &[&Saved], with_subject: bool) -> Vec<String> {
    let parts = |saved: &Saved| {
        let subject = with_subject.then(|| saved.subject());
        subject.into_iter().chain(differences(saved, results, &TELLING)).collect::<Vec<_>>()
    };
    let all: Vec<Vec<String>> = results.iter().map(|saved| parts(saved)).collect();
    let name = |(saved, own): (&&Saved, &Vec<String>)| {
        let tied: Vec<&Saved> = results.iter().zip(&all).filter(|(_, parts)| *parts == own).map(|(s, _)| *s).collect();
        let name = [own.clone(), differences(saved, &tied, &TIE_BREAKERS)].concat().join(", ");
        if name.is_empty() { saved.subject() } else { name }
    };
    results.iter().zip(&all).map(name).collect()
}

/// Row labels for a table: each result's model and adapter, and the settings in which it differs from the others.
pub(super) fn row_names(results: &[&Saved]) -> Vec<String> {
    names(results, true)
}

/// The title suffix and the series labels of a plot of several results.
pub(super) struct Legend {
    /// ` in MODEL` for the title, if all the results have the same model and adapter.
    pub shared: String,
    /// A label for each result, which names only what differs between them.
    pub labels: Vec<String>,
}

pub(super) fn legend(results: &[&Saved]) -> Legend {
    let subject = results.first().map(|saved| saved.subject());
    let subject = subject.filter(|subject| results.iter().all(|saved| saved.subject() == *subject));
    let labels = names(results, subject.is_none());
    Legend { shared: subject.map_or(String::new(), |subject| format!(" in {subject}")), labels }
}
