//! Upgrades results that earlier releases stored. A result is upgraded in memory as it is read; its file is unchanged.
//!
//! Commit 1e23b29 wrote format 1, with `run.method` 0. Commit 48ed2d9 wrote format 2, with `run.method` 1.
//! `tests/fixtures/stored` has results of both.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::Result;
use crate::engine::SiteKind;
use crate::error::Message;
use crate::experiments::pages::pairs::rows;
use crate::experiments::patch::{By, Patched, Pooling, Role};
use crate::experiments::setup::{INCIDENTAL, object};
use crate::experiments::{Accuracy, Item, ablate, answer, cutoff, patch, reach, sweep};
use crate::figures::{counted, shortened, visible};
use crate::saved::{METHOD, Saved};
use crate::stats::gap_of;
use serde::Deserialize;

type Object = Map<String, Value>;

/// Reads a `result.json`, or the one in a folder, and upgrades it to the current format.
pub(crate) fn open(path: &Path) -> Result<Saved> {
    let mut saved = Saved::load(path)?;
    // A damaged result is left as it is. Building its page then reports what is missing.
    let _ = add_fields(&mut saved);
    for caution in cautions(&saved).into_iter().flatten().map(Message::from) {
        if !saved.run.notes.contains(&caution) {
            saved.run.notes.push(caution);
        }
    }
    Ok(saved)
}

/// Works out the fields that a result lacks from those that it has.
fn add_fields(saved: &mut Saved) -> Result<()> {
    let chains = saved.setting::<usize>("chains");
    // Commit 1e23b29 did not record which rows of a file it left out, so its items have no known rows.
    let lacks_rows = saved.run.method == 0 && saved.setting::<String>("programs").is_some();
    let fields = &mut saved.fields;
    if let Some(count) = fields.get("items").and_then(Value::as_array).map(Vec::len).filter(|_| lacks_rows) {
        fields.entry("rows").or_insert(vec![Value::Null; count].into());
    }
    match saved.kind.as_str() {
        "reach" => add_gaps(fields),
        "train" => fields.get_mut("evaluation").and_then(Value::as_object_mut).into_iter().for_each(add_gaps),
        "cutoff" => {
            // Assume two chains if unknown: guessing solves the most pairs then, so the evidence is never overstated.
            fields.entry("chains").or_insert(chains.unwrap_or(2).into());
            let rule = fields.get("value_copy_rule").and_then(Value::as_f64);
            fields.insert("value_copy_rule".into(), json!(rule.map(|layer| layer.max(0.0))));
            let outcome: cutoff::Outcome = saved.outcome()?;
            saved.fields.extend(object(&json!({ "signal": outcome.signal(), "prediction": outcome.prediction() }))?);
        }
        "sweep" => {
            let confirmed = saved.outcome::<sweep::Outcome>()?.confirmed();
            saved.fields.insert("confirmed".into(), json!(confirmed));
        }
        "ablate" if fields.get("conditions").is_some_and(|all| all[0]["margin"].is_null()) => {
            let outcome = saved.outcome::<ablate::Outcome>()?.with_margins();
            saved.fields.extend(object(&outcome)?);
        }
        "patch" if !fields.contains_key("spans") => add_pooling(saved)?,
        _ => {}
    }
    let answers = if saved.kind == "answer" {
        Some(&mut saved.fields)
    } else {
        saved.fields.get_mut("answers").and_then(Value::as_object_mut)
    };
    if let Some(answers) = answers {
        // Earlier releases always allowed 16 tokens for an answer, and matched it by SQuAD's rule.
        answers.entry("tokens").or_insert(16.into());
        answers.entry("matching").or_insert("squad".into());
    }
    Ok(())
}

/// Adds `between` to each reach that lies in a gap between the tested depths.
fn add_gaps(outcome: &mut Object) {
    let is_exact = outcome.get("metric").is_some_and(|metric| metric == "exact");
    let add = |curve: &mut Object| {
        let point = |row: &Accuracy| Some((row.depth?, if is_exact { row.exact } else { row.choice? }));
        let depths = Vec::<Accuracy>::deserialize(curve.get("depths")?).ok()?;
        let gap = gap_of(&depths.iter().filter_map(point).collect::<Vec<_>>())?;
        curve.get_mut("reach")?.as_object_mut()?.insert("between".into(), json!(gap))
    };
    add(outcome);
    outcome.get_mut("frozen").and_then(Value::as_object_mut).map(add);
}

/// Adds the pooling over pairs that format 1 lacked (it had a grid per site). A role sums its tokens' single effects.
fn add_pooling(saved: &mut Saved) -> Result<()> {
    let site = saved.fields.get("site").and_then(|site| SiteKind::deserialize(site).ok());
    saved.fields.entry("by").or_insert(json!(site.map(By::usual)));
    if saved.fields.contains_key("pooled") {
        return Ok(());
    }
    let mut outcome: patch::Outcome = saved.outcome()?;
    let alignments: Vec<_> = outcome.pairs.iter().map(Patched::alignment).collect();
    let by_role = outcome.by.has_tokens() && alignments.iter().any(|alignment| *alignment != alignments[0]);
    for (pair, alignment) in outcome.pairs.iter_mut().zip(&alignments).filter(|_| by_role) {
        let sum = |effects: &[f32], role| {
            alignment.positions(role).iter().filter_map(|&at| effects.get(at).copied()).reduce(|a, b| a + b)
        };
        pair.role_effect =
            Some(pair.effect.iter().map(|effects| Role::ALL.map(|role| sum(effects, role)).into()).collect());
    }
    outcome.pooling = Pooling::new(&outcome.pairs, by_role, 0);
    saved.fields.extend(object(&outcome)?);
    saved
        .run
        .notes
        .extend(by_role.then(|| "This result restored single tokens, so a role has the sum of their effects.".into()));
    Ok(())
}

/// Warnings about the bugs of earlier releases that affect this result.
fn cautions(saved: &Saved) -> Vec<Option<String>> {
    fn part<T: serde::de::DeserializeOwned>(saved: &Saved, name: &str) -> Option<T> {
        T::deserialize(saved.fields.get(name)?).ok()
    }
    if saved.run.method >= METHOD {
        return Vec::new();
    }
    match saved.kind.as_str() {
        "reach" => {
            let items: Vec<Item> = part(saved, "items").unwrap_or_default();
            let has_two_spaces = saved.run.method == 0 && items.iter().any(|item| item.program.prompt.ends_with(' '));
            let of_spaces =
                "Some prompts end with a space, and their answers were scored with a second one before them.";
            vec![unchosen_answers(&items), has_two_spaces.then(|| of_spaces.into())]
        }
        "train" => vec![
            part(saved, "evaluation").and_then(|test: reach::Outcome| unchosen_answers(&test.curve.items)),
            part(saved, "answers").and_then(blank_answers),
        ],
        "ablate" => {
            vec![saved.outcome().ok().and_then(|own: ablate::Outcome| unchosen_answers(&own.conditions.first()?.items))]
        }
        "answer" => vec![saved.outcome().ok().and_then(blank_answers)],
        "patch" => saved.outcome().map_or(Vec::new(), |outcome| vec![shared_starts(&outcome), mixed_pooling(&outcome)]),
        "probe" if part::<usize>(saved, "held_out_units").is_none() => {
            vec![Some("This result's split ignores groups and classes; a new run heeds both.".into())]
        }
        _ => Vec::new(),
    }
}

/// Warns of an earlier bug: a candidate could not be chosen over another candidate that it starts with.
fn unchosen_answers(items: &[Item]) -> Option<String> {
    let rival = |item: &Item| {
        let answer = item.program.answer.trim();
        let starts = (1..item.answer_tokens.len()).map(|count| item.answer_tokens[..count].concat());
        let mut starts = starts.map(|start| start.trim().to_owned()).filter(|start| start != answer);
        let start = starts.find(|start| item.program.candidates.iter().any(|other| other.trim() == start))?;
        Some([shortened(answer, 40), shortened(&start, 40)])
    };
    let found: Vec<_> = items.iter().filter_map(rival).collect();
    let [answer, start] = found.first()?;
    Some(format!(
        "In {} the answer starts with another candidate, as {answer:?} does with {start:?}, so it could not be the choice. Run \
         the command again.",
        counted(found.len(), "program")
    ))
}

/// Warns of an earlier bug: a blank generated text could match an answer.
fn blank_answers(outcome: answer::Outcome) -> Option<String> {
    let blank = outcome.subject.items.iter().filter(|item| item.exact_match && item.text.is_empty()).count();
    (blank > 0)
        .then(|| format!("In {} a blank text was counted as right. Run the command again.", counted(blank, "question")))
}

/// Warns of an earlier bug: only prompt positions were patched, which missed a choice made after the prompt.
fn shared_starts(outcome: &patch::Outcome) -> Option<String> {
    let starts_alike = |pair: &Patched| !pair.has_lists && pair.answer_tokens.first() == pair.foil_tokens.first();
    let (numbers, pairs): (Vec<usize>, Vec<&Patched>) =
        outcome.with_rows().filter(|(_, pair)| starts_alike(pair)).unzip();
    Some(format!(
        "Warning: in {} the answer and the foil start with the same token, such as \"{}\". The model chooses between them \
         after the prompt, where nothing is restored, so these effects miss that part. Run the command again.",
        rows(&numbers),
        visible(pairs.first()?.answer_tokens.first()?)
    ))
}

/// Warns of an earlier bug: pairs of equal length were patched at all their changed tokens, and others at the last.
fn mixed_pooling(patch::Outcome { pairs, .. }: &patch::Outcome) -> Option<String> {
    let uneven = pairs.iter().filter(|pair| pair.aligned.is_some()).count();
    (1..pairs.len()).contains(&uneven).then(|| {
        "This result pools the whole change of its even pairs with the last token of the others'. Run the command again.".into()
    })
}

/// Whether `old` has this kind and these settings, but an earlier `run.method`. It is then recomputed in place.
pub(super) fn is_outdated(old: &Saved, kind: &str, settings: &Object) -> bool {
    // The old result has filled in what the command leaves open: a layer from the cutoff, or a test on chains.
    let was_left_open = |name: &str| match name {
        "layer" | "layers" => old.fields.get("cutoff").is_some_and(|cutoff| !cutoff.is_null()),
        "depths" | "n" => old.kind == "train" || old.kind == "sweep",
        _ => false,
    };
    // Earlier releases had fixed defaults for these settings, which now come from the adapter, a file or a measurement.
    let has_any = |names: &[&str]| names.iter().any(|name| settings.get(*name).is_some_and(|own| !own.is_null()));
    let has_adapter = has_any(&["adapter", "init"]);
    let had_other_default = |name: &str, value: &Value| match name {
        "chat" => *value == false && (has_adapter || has_any(&["programs", "pairs", "data"])),
        "bos" | "answer_space" => *value == "auto" && has_adapter,
        "edges" => *value == 200 && settings.get(name).is_some_and(Value::is_null),
        _ => false,
    };
    let is_same = |(name, value): (&String, &Value)| {
        let agrees = |own: &Value| own == value || (own.is_null() && was_left_open(name));
        INCIDENTAL.contains(&name.as_str()) || had_other_default(name, value) || settings.get(name).is_none_or(agrees)
    };
    old.run.method < METHOD
        && old.kind == kind
        && (has_adapter || !has_any(&["system", "prompt_template"]))
        && old.settings.iter().all(is_same)
}

/// What tells stored results apart. Earlier releases gave `patch` the same digest whatever its setting `method`.
pub(super) fn identity(digest: &str, settings: &Object) -> (String, Option<Value>) {
    (digest.into(), settings.get("method").cloned())
}
