//! The page of `train`.

use super::held_out::{ONE_IN, Source};
use super::{Outcome, Settings, Step, Verdict, accuracy_by_depth, deepest};
use crate::engine::AdapterKind;
use crate::error::setting;
use crate::experiments::answer;
use crate::experiments::cutoff::Evidence;
use crate::experiments::pages::{command, flags, is_on_facts};
use crate::experiments::reach::page as reach;
use crate::figures::{Chart, Figure, Page, Point, Series, Shown, Style, Table, brief, counted, row, shell_word};
use crate::saved::{Saved, adapter_name};
use crate::stats::mean;

/// What the final test was on, unless that and the training were both on drawn programs.
fn test_note(settings: &Settings, outcome: &Outcome) -> Option<String> {
    let trained_on = settings.source.programs.as_deref();
    let source =
        outcome.test.as_ref().map(|test| test.source).or(outcome.evaluation.as_ref().map(|_| Source::Drawn))?;
    let overlap = outcome.test.as_ref().map_or(0, |test| test.overlap);
    Some(match source {
        Source::Drawn => format!("That test is on drawn chains, and says nothing of the task in {}.", trained_on?),
        Source::File if overlap > 0 => {
            let left_out = counted(overlap, "row");
            format!("That test is on {}, less {left_out} that the adapter was trained on.", settings.test.as_deref()?)
        }
        Source::File => format!("That test is on {}.", settings.test.as_deref()?),
        Source::HeldOut => {
            format!(
                "That test is on a part of {} that was held out of training; {} names another.",
                trained_on?,
                setting("test")
            )
        }
        Source::TooFew => {
            format!(
                "{} has fewer than {ONE_IN} prompts, so none was held out and there is no test; give {}.",
                trained_on?,
                setting("test")
            )
        }
    })
}

/// The model with the adapter that was trained, as in the final test.
pub(crate) fn subject(settings: &Settings, saved: &Saved, layer: usize) -> String {
    let kind = settings.kind;
    let adapter = adapter_name(kind);
    match (&settings.looping.r#loop, settings.looping.loops) {
        (Some(band), Some(1)) => format!("{} with the {adapter} and 1 re-entry of {band}", saved.model_name()),
        (Some(band), Some(loops)) => {
            format!("{} with the {adapter} and {loops} re-entries of {band}", saved.model_name())
        }
        // A LoRA that training started from may be on several blocks.
        _ if kind == AdapterKind::Lora && settings.init.is_some() => {
            format!("{} with the {adapter} that starts at layer {layer}", saved.looped_name())
        }
        _ => format!("{} with the {adapter} at layer {layer}", saved.looped_name()),
    }
}

pub(crate) fn page(settings: &Settings, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { layer, log, .. } = outcome;
    let subject = subject(settings, saved, *layer);
    let windows: Vec<&[Step]> = log.chunks(log.len().div_ceil(40).max(1)).collect();
    let loss = |steps: &[Step]| mean(steps.iter().map(|step| step.loss));
    let [first, last] = [windows.first(), windows.last()].map(|steps| steps.map_or(0.0, |steps| loss(steps)));
    let fall = format!("Over {} the loss went from {first:.3} to {last:.3}", counted(log.len(), "step"));
    let rows = outcome.test.iter().flat_map(|test| test.rows.iter().flatten());
    let rows: Vec<Option<usize>> = rows.copied().map(Some).collect();
    let mut page = match (
        outcome.evaluation.as_ref().zip(verdict.evaluation.as_ref()),
        outcome.answers.as_ref().zip(verdict.answers.as_ref()),
    ) {
        (Some((evaluation, verdict)), _) => reach::parts(&subject, evaluation, verdict),
        (_, Some((answers, verdict))) => answer::page::page(&subject, answers, verdict, &rows, None),
        _ => Page { answer: format!("{fall}, for {subject}."), ..Page::default() },
    };
    page.cautions.extend(test_note(settings, outcome));
    page.tables.extend(outcome.evaluation.iter().map(|evaluation| reach::items_table(evaluation, &rows)));
    if outcome.evaluation.is_some() || outcome.answers.is_some() {
        page.notes.push(format!("{fall}."));
    }
    if let Some(perplexity) = &outcome.perplexity {
        let source = if perplexity.sampled { "sampled from the frozen model" } else { "of the text" };
        let tokens = perplexity.tokens;
        let frozen = perplexity.frozen;
        let adapted = perplexity.adapted;
        let [frozen, adapted] =
            [frozen, adapted].map(|value| if value < 1e6 { format!("{value:.3}") } else { format!("{value:.2e}") });
        page.notes.push(format!("Perplexity on {tokens} held-out tokens {source} goes from {frozen} to {adapted}."));
    }
    page.notes.extend(
        outcome
            .cutoff
            .map(|cutoff| format!("Layer {layer} was chosen at 70% of the measured cutoff, {}.", brief(cutoff.value))),
    );
    if outcome.evidence == Some(Evidence::None) {
        page.notes.push("The frozen model was not seen to follow the pointer, so that layer was a guess.".into());
    }
    let is_on_chains = settings.source.programs.is_none() && settings.test.is_none();
    if let Some(path) = saved.fields.get("adapter").and_then(|path| path.as_str()).filter(|_| is_on_chains) {
        let adapter = format!("--adapter {}{}", shell_word(path), flags(saved, &["loops"]));
        page.next.extend(outcome.evaluation.iter().filter_map(|test| reach::gap_command(saved, test, &adapter)));
        let depth = Some(deepest(log))
            .filter(|depth| (2..16).contains(depth))
            .map_or(String::new(), |depth| format!(" --depth {depth}"));
        page.next.extend(is_on_facts(saved).then(|| command(saved, "answer", &adapter)));
        page.next.push(command(saved, "relay", &format!("{adapter}{depth}")));
    }

    let at = |steps: &[Step]| steps[steps.len() - 1].step as f64;
    let losses = Series::new("", 0, Style::Solid, windows.iter().map(|steps| Point::new(at(steps), loss(steps))));
    let chart = Chart { series: vec![losses], y_span: vec![0.0], ..Chart::new("step", "loss") };
    let caption =
        "The answer's cross-entropy plus the weighted KL penalty; each point is the mean since the one before.";
    page.figures.push(Figure::new("loss", &format!("Training {subject}"), caption, chart));
    let mut chart = Chart::of_shares("step", "exact accuracy");
    let max_depth = deepest(log);
    for (look, (name, _)) in accuracy_by_depth(log, max_depth).into_iter().enumerate() {
        let point = |steps: &&[Step]| {
            let found = accuracy_by_depth(steps, max_depth).into_iter().find(|(other, _)| *other == name);
            found.map(|(_, share)| Point::new(at(steps), share))
        };
        let label = if max_depth == 0 { String::new() } else { format!("depth {name}") };
        chart.series.push(Series::new(label, look, Style::Solid, windows.iter().filter_map(point)));
    }
    let caption = "Exact accuracy on the training programs, each scored before the update that it is used for.";
    page.figures.push(Figure::new("accuracy", "Accuracy during training", caption, chart));
    let steps = log.iter().map(|step| row![step.step, step.loss, step.kl, step.grad_norm]);
    page.tables.push(Table::new("log", Shown::OnPage, "step, loss, kl, grad_norm", steps));
    page
}
