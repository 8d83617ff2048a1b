//! Compares sweeps: how far each rule's predicted layer is from the bracket (last working and first failing layer).

use std::collections::BTreeSet;

use super::findings::RuleRecord;
use super::naming::row_names;
use crate::experiments::cutoff::page::evidence_name;
use crate::experiments::sweep::page::rule_name;
use crate::experiments::sweep::{Bracket, Outcome};
use crate::figures::{
    Cell, Chart, Figure, Page, Point, Series, Shown, Style, Table, Ticks, brief, counted, listed, row,
};
use crate::saved::Saved;

/// One of the compared models, with its sweep.
struct Member<'a> {
    name: String,
    blocks: usize,
    sweep: &'a Outcome,
}

impl Member<'_> {
    fn bracket(&self) -> String {
        match self.sweep.bracket {
            Some(Bracket { last_working, first_failing: Some(failing) }) => format!("{last_working} to {failing}"),
            Some(Bracket { last_working, .. }) => format!("{last_working} or later"),
            None => "no layer works".into(),
        }
    }
}

pub(super) fn add_to(page: &mut Page, sweeps: &[(&Saved, Outcome)], rules: &[RuleRecord]) {
    if sweeps.len() < 2 {
        return;
    }
    let results: Vec<&Saved> = sweeps.iter().map(|(saved, _)| *saved).collect();
    // Settings are named only where a model's name does not tell its sweep from the others.
    let subjects: Vec<String> = results.iter().map(|saved| saved.subject()).collect();
    let are_distinct = subjects.iter().collect::<BTreeSet<_>>().len() == subjects.len();
    let names = if are_distinct { subjects } else { row_names(&results) };
    let members: Vec<Member> = (sweeps.iter().zip(names))
        .map(|((saved, sweep), name)| Member { name, blocks: saved.run.model.layers, sweep })
        .collect();
    page.notes.extend(rules.iter().filter_map(record));
    let models: BTreeSet<&str> = sweeps.iter().map(|(saved, _)| saved.run.model.id.as_str()).collect();
    if models.len() < sweeps.len() {
        page.notes.push(format!(
            "These {} sweeps are of {}, so they are not independent tests of a rule.",
            sweeps.len(),
            counted(models.len(), "model")
        ));
    }
    page.tables.push(table(&members, rules));
    page.figures.push(figure(&members, rules));
}

/// A sentence on how one rule did, over the sweeps that settle whether it passes.
fn record(record: &RuleRecord) -> Option<String> {
    Some(format!(
        "The rule \"{}\" is within one layer of the bracket on {} of {} that can tell; its distance from the bracket in layers is {} on average, and {} at worst.",
        rule_name(&record.rule),
        record.passes,
        counted(record.errors.iter().flatten().count(), "sweep"),
        brief(record.mean_distance),
        brief(record.worst_distance?)
    ))
}

fn table(members: &[Member], rules: &[RuleRecord]) -> Table {
    let mut header = "model, blocks, frozen_reach, best_reach, bracket, seeds_agree".to_owned();
    for rule in rules {
        header += &format!(", {0}, {0}_error", rule.rule.replace(['-', ',', ' '], "_"));
    }
    header += ", evidence";
    let layer = |layer: f64| Cell::Number(layer, 1);
    let rows = members.iter().enumerate().map(|(place, member)| {
        let Member { name, blocks, sweep } = member;
        let best = sweep.layers.iter().map(|layer| layer.reach).reduce(f64::max);
        let [frozen, best] = [Some(sweep.frozen_reach), best].map(|reach| reach.map(|reach| Cell::Number(reach, 2)));
        let mut cells = row![&**name, *blocks, frozen, best, member.bracket(), sweep.confirmed()];
        for rule in rules {
            cells.extend(row![rule.layers[place].map(layer), rule.errors[place].map(layer)]);
        }
        cells.extend(row![sweep.evidence.map(evidence_name)]);
        cells
    });
    Table::new("panel", Shown::Everywhere, &header, rows)
}

fn figure(members: &[Member], rules: &[RuleRecord]) -> Figure {
    let x_ticks = Ticks::Named(members.iter().map(|member| member.name.clone()).collect());
    let mut chart = Chart { x_ticks, ..Chart::of_shares("model", "layer / blocks") };
    let share = |member: &Member, layer: f64| layer / member.blocks.max(1) as f64;

    let brackets = (0..).zip(members).filter_map(|(place, member)| {
        let Bracket { last_working, first_failing } = member.sweep.bracket?;
        let ends = [last_working, first_failing.unwrap_or(member.blocks)].map(|layer| share(member, layer as f64));
        Some(Point::new(f64::from(place), ends[0]).within(Some(ends)))
    });
    chart.series.push(Series::new("measured bracket", 0, Style::Scatter, brackets));
    for (look, rule) in (1..).zip(rules) {
        // Shift each rule's marker sideways, so that no marker hides another.
        let offset = 0.25 * look as f64 / rules.len() as f64;
        let points = (0..).zip(members).filter_map(|(place, member)| {
            Some(Point::new(f64::from(place) + offset, share(member, rule.layers[place as usize]?)))
        });
        chart.series.push(Series::new(rule_name(&rule.rule), look, Style::Scatter, points));
    }
    let caption = "A bracket's marker is the last working layer, and its bar runs up to the first failing one, or to the top if \
                   none failed. A model in which no layer works has none.";
    let without_bracket: Vec<String> =
        members.iter().filter(|member| member.sweep.bracket.is_none()).map(|member| member.name.clone()).collect();
    let finding =
        (!without_bracket.is_empty()).then(|| format!("No layer was seen to work in {}.", listed(without_bracket)));
    Figure::new("panel", "Each rule's prediction against the measured bracket", caption, chart).saying(finding)
}
