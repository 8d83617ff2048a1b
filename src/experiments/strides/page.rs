//! The page of `strides`.

use super::{Outcome, PARENT_SCORE, Verdict, flag};
use crate::experiments::pages::{adapter_flags, cells, command, hybrid, numbered, transposed};
use crate::figures::{Cell, Figure, Heatmap, Page, Panel, Scale, Shown, Table, counted, row};
use crate::saved::Saved;

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let scores: Vec<Vec<f64>> =
        outcome.best.iter().map(|strides| strides.iter().map(|best| best.score).collect()).collect();
    let subject = saved.subject();
    let heads = flag(&outcome.parent_heads);
    let mut notes = Vec::new();
    let mut next = Vec::new();
    notes.extend(verdict.longest_stride.map(|stride| {
        format!("The longest stride at which a block's best head scores above {PARENT_SCORE} is {stride}.")
    }));
    notes.extend(hybrid::grid_note(saved).into_iter().chain(hybrid::weights_note(saved)));
    notes.extend(outcome.shares.as_ref().map(|_| {
        format!(
            "So under the delta rule a pointer's share here is that of all the values which it is part of. The threshold of \
             {PARENT_SCORE} was set for softmax attention, and has not been tested on shares."
        )
    }));
    let answer = if heads.is_empty() {
        let reads = if outcome.shares.is_some() { "is seen to read" } else { "reads" };
        format!("No head of {subject} {reads} the parent line: none scores above {PARENT_SCORE} at stride 1.")
    } else {
        let adapter = adapter_flags(saved);
        next.push(command(saved, "ablate", &format!("{adapter} --heads {heads}")));
        format!("{subject} has {}: {heads}", counted(outcome.parent_heads.len(), "parent-reading head"))
    };

    let compared = outcome.shares.as_ref().unwrap_or(&outcome.scores);
    let parent_score = |block: usize, head: usize| compared.get(block)?.get(head)?.first().copied();
    let parents = outcome.parent_heads.iter().map(|&(block, head)| row![block, head, parent_score(block, head)]);
    let best = cells(&outcome.best).map(|(block, stride, best)| row![block, stride + 1, best.head, best.score]);
    let shown = if heads.is_empty() { Shown::OnPage } else { Shown::Everywhere };
    let mut tables = vec![
        Table::new("heads", shown, "block, head, score", parents),
        Table::new("strides", Shown::OnPage, "block, stride, best_head, score", best),
    ];

    let heatmap = |y_label: &str, first: usize, by_block: &[Vec<f64>]| {
        let cells = transposed(by_block);
        let heatmap = Heatmap::by_layer(
            y_label,
            numbered(first, cells.len()),
            vec![Panel::new("", cells)],
            Scale::Diverging,
            "own chain less other",
        );
        Heatmap { x_label: "block".into(), ..heatmap }
    };
    let at_one = |scores: &[Vec<Vec<f64>>]| -> Vec<Vec<f64>> {
        scores.iter().map(|heads| heads.iter().filter_map(|head| head.first().copied()).collect()).collect()
    };
    let caption = "Attention from a pointer to the pointer some levels up its own chain, less that to the other chain's. Each \
                   block's best head is picked on half the programs and scored on the other half.";
    let mut figures = vec![
        Figure::new("strides", &format!("Strides in {subject}"), caption, heatmap("levels up", 1, &scores)),
        Figure::new(
            "heads",
            &format!("Parent-line attention in {subject}"),
            "Every head at stride 1, on all programs.",
            heatmap("head", 0, &at_one(compared)),
        ),
    ];
    if outcome.shares.is_some() {
        let mut signed = at_one(&outcome.scores);
        let rows = cells(&signed)
            .map(|(block, head, &weight)| row![block, head, parent_score(block, head), Cell::Number(weight, 5)]);
        tables.push(Table::new("weights", Shown::OnPage, "block, head, of_shares, of_signed_weights", rows));
        // Softmax weights are far larger, and would hide the delta rule's.
        signed
            .iter_mut()
            .enumerate()
            .filter(|(block, _)| !saved.run.model.has_delta_rule_at(*block))
            .for_each(|(_, heads)| heads.clear());
        let caption = "The delta rule's heads at stride 1, by their exact signed weights and not by shares. Blocks with \
                       softmax attention are left grey.";
        figures.push(Figure::new(
            "weights",
            &format!("Signed weights in {subject}"),
            caption,
            heatmap("head", 0, &signed),
        ));
    }
    let is_by_level = outcome.programs.iter().all(|program| program.lines.is_sorted_by_key(|line| line.level));
    let of_order = "These programs are not in level order, so a line's parent tends to be nearer than the other chain's line. \
                    The delta rule's weights decay with distance, so a head may score without reading any chain.";
    let cautions = (outcome.shares.is_some() && !is_by_level).then(|| of_order.into()).into_iter().collect();
    Page { answer, cautions, notes, next, tables, figures, ..Page::default() }
}
