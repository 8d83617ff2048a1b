//! The first page of a report on many results, with comparable results overlaid.

use std::collections::{BTreeMap, BTreeSet};

use super::findings::{Findings, TestedCutoff, of_kind, plain_sweeps, predicts};
use super::naming::{legend, row_names};
use super::{adapters, matrix, overlay, panel};
use crate::Result;
use crate::engine::AdapterKind;
use crate::experiments::cutoff::page::{EVIDENCE_KEY, evidence_name, qualifier};
use crate::experiments::reach::page::metric_name;
use crate::experiments::reach::{Outcome as Reach, page as reach};
use crate::experiments::{cutoff, sweep, train};
use crate::figures::{
    CROWD, Cell, Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, brief, counted, listed, row,
};
use crate::saved::{Saved, Study};
use crate::settings::{Settings, as_stored};
use crate::stats::mean;

/// A study of at most this many results repeats each one's sentence.
const FEW_RESULTS: usize = 6;

pub(crate) fn page(study: Option<&Study>, results: &[Saved], pages: &[Page], findings: &Findings) -> Result<Page> {
    let models: BTreeSet<&str> = results.iter().map(Saved::model_name).collect();
    let on = if (1..=3).contains(&models.len()) {
        listed(models.iter().map(|&name| name.into()))
    } else {
        counted(models.len(), "model")
    };
    // An inspection of several models records only its first, so the models cannot then be counted.
    let has_several = |saved: &Saved| saved.setting::<Vec<String>>("models").is_some_and(|models| models.len() > 1);
    let on = if results.iter().any(has_several) { String::new() } else { format!(" on {on}") };
    let mut page = Page {
        title: study.map_or("chainprobe report".into(), |study| study.title.clone()),
        answer: format!("{}{on}.", counted(results.len(), "result")),
        ..Page::default()
    };
    // With one sweep, one adapter or one circuit, its outcome is the headline.
    let headline = ["sweep", "train", "circuit"].into_iter().find_map(|kind| {
        let found: Vec<&Page> =
            results.iter().zip(pages).filter(|(saved, _)| saved.kind == kind).map(|(_, own)| own).collect();
        (found.len() == 1).then(|| found[0])
    });
    if let Some(own) = headline {
        page.notes.push(std::mem::replace(&mut page.answer, own.answer.clone()));
    } else if study.is_some() && results.len() <= FEW_RESULTS {
        let task = |saved: &Saved| {
            Some(std::path::Path::new(saved.settings.get("out")?.as_str()?).file_name()?.display().to_string())
        };
        let answer =
            |(saved, own): (&Saved, &Page)| format!("`{}`: {}", task(saved).unwrap_or(saved.kind.clone()), own.answer);
        page.notes.extend(results.iter().zip(pages).map(answer));
    }
    page.cautions = cautions(results, pages);
    let curves = of_kind(results, "reach")?;
    reaches(&mut page, &curves);
    page.figures.extend(adapters::reach_by_loops(&curves));
    let cutoffs = of_kind(results, "cutoff")?;
    panel::add_to(&mut page, &plain_sweeps(results)?, &findings.rules);
    brackets(&mut page, results, &findings.cutoffs);
    let trained = of_kind(results, "train")?;
    page.tables.extend(adapters::table(&trained));
    placements(&mut page, &cutoffs, &trained);
    page.figures.extend(overlay::cutoffs(&cutoffs));
    page.figures.extend(overlay::probes(&of_kind(results, "probe")?));
    page.figures.extend(overlay::fronts(&of_kind(results, "relay")?));
    super::lab::compare(&mut page, study, results, &findings.warm_ups)?;
    if let Some(study) = study {
        matrix::add_to(&mut page, &findings.matrix);
        tasks(&mut page, study);
    }
    Ok(page)
}

/// The results' own cautions, each once, so that the first page claims no more than they do.
fn cautions(results: &[Saved], pages: &[Page]) -> Vec<String> {
    let mut cautions = Vec::new();
    let mut seen = BTreeSet::new();
    for (saved, page) in results.iter().zip(pages) {
        let own = page.cautions.iter().filter(|caution| seen.insert(*caution));
        cautions.extend(own.map(|caution| format!("`{}` on {}: {caution}", saved.kind, saved.subject())));
    }
    if cautions.len() > CROWD {
        let others = cautions.split_off(CROWD).len();
        cautions.push(format!("The results' own sections have {} like these.", counted(others, "further note")));
    }
    cautions
}

fn tasks(page: &mut Page, Study { tasks, published, .. }: &Study) {
    let failed = tasks.iter().filter(|task| task.error.is_some()).count();
    if failed > 0 {
        page.notes.insert(
            0,
            format!("{failed} of {} failed. Run the study again to try them again.", counted(tasks.len(), "task")),
        );
    }
    let rows = tasks.iter().map(|task| row![&*task.name, &*task.kind, task.error.as_deref().unwrap_or("done")]);
    page.tables.push(Table::new(
        "tasks",
        if tasks.len() > CROWD && failed == 0 { Shown::OnPage } else { Shown::Everywhere },
        "task, command, outcome",
        rows,
    ));
    if !published.is_empty() {
        let rows = published
            .iter()
            .map(|c| row![&*c.task, &*c.figure, c.measured, c.published, c.measured.map(|ours| ours - c.published)]);
        page.tables.insert(
            0,
            Table::new("published", Shown::Everywhere, "task, figure, measured, published, difference", rows),
        );
    }
}

/// Adds a table of the reaches, and a plot of accuracy by depth for each metric that several results share.
fn reaches(page: &mut Page, results: &[(&Saved, Reach)]) {
    let mut by_metric = BTreeMap::<_, Vec<_>>::new();
    let mut rows = Vec::new();
    for result in results.iter().filter(|(_, outcome)| outcome.curve.reach.is_some()) {
        by_metric.entry(metric_name(result.1.metric)).or_default().push(result);
    }
    for (metric, results) in by_metric {
        let chance = results[0].1.chance.filter(|&chance| {
            results.iter().all(|(_, outcome)| outcome.chance.is_some_and(|c| (c - chance).abs() < 1e-9))
        });
        let mut chart = reach::chart(&format!("{metric} accuracy"), chance);
        let sources: Vec<&Saved> = results.iter().map(|(saved, _)| *saved).collect();
        let legend = legend(&sources);
        for (look, ((_, outcome), name)) in results.iter().zip(row_names(&sources)).enumerate() {
            chart.series.push(reach::series(
                &legend.labels[look],
                look,
                Style::Solid,
                &outcome.curve.depths,
                outcome.metric,
            ));
            let published = outcome.published.as_ref().map(|published| Cell::Number(published.reach, 2));
            rows.push(row![name, metric, reach::lines(&outcome.curve), published]);
        }
        if results.len() > 1 {
            let caption = "Bars are 95% Wilson intervals. Reach is where a curve first falls under 80%.";
            page.figures.push(Figure::new(
                &format!("reach-{metric}"),
                &format!("Reach by {metric} accuracy{}", legend.shared),
                caption,
                chart,
            ));
        }
    }
    page.tables.extend(
        (!rows.is_empty()).then(|| Table::new("reach", Shown::Everywhere, "model, accuracy, reach, published", rows)),
    );
}

/// Adds a table and a plot of each cutoff against the bracket that a sweep measured on its model.
fn brackets(page: &mut Page, results: &[Saved], found: &[TestedCutoff]) {
    // In `found`, `cutoff` results come before sweeps, so these names line up with its first entries.
    let names = row_names(&results.iter().filter(|saved| saved.kind == "cutoff").collect::<Vec<_>>());
    let is_in_doubt = |evidence: Option<cutoff::Evidence>| evidence.is_some_and(|own| own != cutoff::Evidence::Solved);
    page.notes.extend(found.iter().any(|own| is_in_doubt(own.evidence)).then(|| EVIDENCE_KEY.into()));

    let mut chart = Chart::new("pointer cutoff", "measured bracket");
    let mut rows = Vec::new();
    let mut ends = vec![0.0];
    for (look, &TestedCutoff { result, cutoff, evidence, bracket, passes }) in found.iter().enumerate() {
        let saved = &results[result];
        let name = names.get(look).cloned().unwrap_or_else(|| saved.subject());
        let [value, low, high] = [cutoff.value, cutoff.low, cutoff.high].map(|layer| Cell::Number(layer, 1));
        let last = bracket.map(|bracket| bracket.last_working);
        let failing = bracket.and_then(|bracket| bracket.first_failing);
        rows.push(row![
            &*name,
            saved.run.model.layers,
            value,
            low,
            high,
            evidence.map(evidence_name),
            last,
            failing,
            passes
        ]);
        if let Some(last) = last {
            let point =
                Point::new(cutoff.value, last as f64).within(failing.map(|failing| [last as f64, failing as f64]));
            chart.series.push(Series::new(name + evidence.map_or("", qualifier), look, Style::Scatter, [point]));
            ends.push(saved.run.model.layers as f64);
        }
    }
    if !chart.series.is_empty() {
        let top = ends.into_iter().fold(0.0, f64::max);
        chart.series.push(Series::new(
            "a perfect prediction",
            6,
            Style::Dashed,
            [Point::new(0.0, 0.0), Point::new(top, top)],
        ));
        let caption = "Each marker is the last working layer, and its bar runs up to the first failing one.";
        page.figures.push(Figure::new("bracket", "The cutoff against the measured bracket", caption, chart));
    }
    let header = "model, blocks, cutoff, low, high, evidence, last_working, first_failing, passes";
    page.tables.extend((!rows.is_empty()).then(|| Table::new("cutoff", Shown::Everywhere, header, rows)));
}

/// Plots reach against the adapter's layer, for separate `train` results at several layers of a model.
fn placements(page: &mut Page, cutoffs: &[(&Saved, cutoff::Outcome)], trained: &[(&Saved, train::Outcome)]) {
    // Adapters share a curve only if they have the same model and the same training settings.
    let recipe = [train::Settings::method(), vec!["text", "programs", "init", "depths"]].concat();
    let mut groups = BTreeMap::<String, (&Saved, BTreeMap<usize, Vec<f64>>)>::new();
    for (saved, outcome) in trained {
        let Some(evaluation) = &outcome.evaluation else { continue };
        let settings = as_stored::<train::Settings>(&saved.settings).to_json();
        let key =
            format!("{:?} {:?}", saved.run.model, recipe.iter().map(|name| settings.get(*name)).collect::<Vec<_>>());
        let (_, layers) = groups.entry(key).or_insert((saved, BTreeMap::new()));
        layers.entry(outcome.layer).or_default().push(sweep::reach(&evaluation.curve.depths).0);
    }
    let mut chart = Chart { y_span: vec![0.0], ..Chart::new("the adapter's layer", "reach") };
    for (look, (saved, layers)) in groups.into_values().filter(|(_, layers)| layers.len() > 1).enumerate() {
        let model = saved.model_name();
        let train::Settings { steps, kind, .. } = as_stored(&saved.settings);
        let steps = counted(steps, "step");
        let kind = if kind == AdapterKind::Stream { String::new() } else { format!("{kind}, ") };
        let points = layers.into_iter().map(|(layer, reaches)| Point::new(layer as f64, mean(reaches)));
        chart.series.push(Series::new(format!("{model}, {kind}{steps}"), look, Style::Solid, points));
        let cutoff = cutoffs.iter().find(|(other, _)| predicts(other, saved));
        chart.rules.extend(cutoff.map(|(_, outcome)| {
            let layer = outcome.cutoff.value;
            (
                Rule::Vertical(layer, look),
                format!("cutoff of {model}, {}{}", brief(layer), qualifier(outcome.evidence())),
            )
        }));
    }
    let caption = "Reach by exact accuracy with depth 1's taken as 1, averaged over the adapters trained at a layer.";
    page.figures
        .extend((!chart.series.is_empty()).then(|| Figure::new("placement", "Adapter placement", caption, chart)));
}
