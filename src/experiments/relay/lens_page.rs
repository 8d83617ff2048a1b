//! What `relay --jacobian` adds to the page of `relay`.

use super::page::lower;
use super::{FirstRead, LensLine, Lenses, Verdict};
use crate::error::setting;
use crate::figures::{Figure, Heatmap, Page, Panel, Scale, Shown, Table, counted, listed, row};
use crate::saved::Saved;

/// Says where a lens first reads the chain's value. `first` picks that lens's layer.
fn where_read(lenses: &Lenses, first_reads: &[FirstRead], first: fn(&FirstRead) -> Option<usize>) -> String {
    let is_of_first_token = |line: &LensLine| line.level.is_none() || line.token == lenses.lines[0].token;
    let lines = lenses.lines.iter().zip(first_reads).filter(|(line, _)| is_of_first_token(line));
    let place = |(line, read): (&LensLine, &FirstRead)| {
        let name = line.level.map_or("the last token".into(), |level| format!("level {level}"));
        Some(format!("at {name} from layer {}", first(read)?))
    };
    let places = listed(lines.filter_map(place));
    if places.is_empty() { "nowhere clearly".into() } else { places }
}

pub(super) fn add_to(page: &mut Page, saved: &Saved, lenses: &Lenses, verdict: &Verdict) {
    let first_reads = &verdict.first_reads;
    page.cautions.extend(verdict.are_few_for_lenses.then(|| {
        format!("The held-out programs are too few to show all that a lens reads at 75%; raise {}.", setting("n"))
    }));
    page.answer += &format!(
        " With no probe, the Jacobian lens reads the chain's value {}; the logit lens does {}.",
        where_read(lenses, first_reads, |read| read.jacobian),
        where_read(lenses, first_reads, |read| read.logit)
    );
    page.notes.push(format!(
        "A lens reads a token from the first layer at which it ranks the chain's value over the next chain's in 75% of the {}, \
         and clearly more often than chance. It may lose it again later.",
        counted(lenses.programs, "held-out program")
    ));

    let best = |accuracies: &[Option<f64>]| accuracies.iter().flatten().copied().reduce(f64::max);
    let summary = lenses.lines.iter().zip(first_reads).map(|(line, read)| {
        row![lower(line.token), line.level, read.jacobian, best(&line.jacobian), read.logit, best(&line.logit)]
    });
    let header = "token, level, jacobian_from_layer, jacobian_best, logit_from_layer, logit_best";
    page.tables.insert(page.tables.len().min(1), Table::new("lens-summary", Shown::Everywhere, header, summary));
    let cells = lenses.lines.iter().flat_map(|line| {
        let both = line.jacobian.iter().zip(&line.logit).enumerate();
        both.map(|(layer, (&jacobian, &logit))| row![lower(line.token), line.level, layer, jacobian, logit])
    });
    page.tables.push(Table::new("lens", Shown::OnPage, "token, level, layer, jacobian, logit", cells));

    let panels = vec![
        Panel::new("Jacobian lens", lenses.lines.iter().map(|line| line.jacobian.clone()).collect()),
        Panel::new("logit lens", lenses.lines.iter().map(|line| line.logit.clone()).collect()),
    ];
    let name = |line: &LensLine| line.level.map_or("last".into(), |level| format!("{} {level}", lower(line.token)));
    let bar_label = format!("accuracy, n = {}", lenses.programs);
    let heatmap = Heatmap::by_layer(
        "token and level",
        lenses.lines.iter().map(name).collect(),
        panels,
        Scale::Sequential(0.0, 1.0),
        &bar_label,
    );
    let heatmap = Heatmap { bar_mark: Some((0.5, "chance, 1 in 2".into())), ..heatmap };
    let caption =
        "How often each lens ranks the queried chain's value over the next chain's, at each line of the queried chain.";
    let figure =
        Figure::new("lens", &format!("The chain's value through a lens, in {}", saved.subject()), caption, heatmap);
    page.figures.insert(page.figures.len().min(1), figure);
}
