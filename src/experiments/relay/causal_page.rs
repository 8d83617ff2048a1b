//! What `relay --causal` adds to the page of `relay`.

use super::page::{figure_name, lower, panel, side_title};
use super::{Causal, Cell, Condition, Grid, Outcome, Use, Verdict};
use crate::experiments::pages::{cells, numbered};
use crate::figures::{Figure, Heatmap, Mark, Page, Scale, Shown, Table, counted, row};
use crate::saved::Saved;
use crate::stats::{Estimate, FEW};

/// A grid, with its causal test and the verdict on it.
#[derive(Clone, Copy)]
struct Tested<'a> {
    grid: &'a Grid,
    causal: &'a Causal,
    verdict: &'a Use,
}

impl Tested<'_> {
    fn sentence(&self) -> String {
        let Use { margin, strongest, readable, readable_and_used, .. } = self.verdict;
        let Estimate { value, low, high } = margin;
        if *low <= 0.0 {
            return format!(
                "the margin is {value:.2} ({low:.2} to {high:.2}), so there is no clear answer for a move to change"
            );
        }
        let places =
            (2..).zip(strongest).filter_map(|(level, layer)| Some(format!("level {level} at layer {}", (*layer)?)));
        match places.collect::<Vec<_>>().join(", ") {
            places if places.is_empty() => format!("no line's move clearly lowers the margin of {value:.2} by a tenth"),
            places => format!(
                "the margin of {value:.2} falls most on moving {places}; {readable_and_used} of the {} are used",
                counted(*readable, "readable cell")
            ),
        }
    }
}

pub(super) fn add_to(mut page: Page, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let with_tests = outcome.grids.iter().filter_map(|grid| Some((grid, grid.causal.as_ref()?)));
    let all: Vec<Tested> =
        with_tests.zip(&verdict.uses).map(|((grid, causal), verdict)| Tested { grid, causal, verdict }).collect();
    let Some(first) = all.first() else { return page };
    let alike = |grid: &Grid| all.iter().copied().filter(|own| own.grid.is_like(grid)).collect::<Vec<_>>();

    let mut sentences = alike(first.grid).into_iter().rev();
    page.answer.extend(
        sentences
            .next()
            .map(|own| format!(" On {}, {}.", counted(own.causal.margins.len(), "held-out program"), own.sentence())),
    );
    page.answer.extend(sentences.map(|own| format!(" Without the adapter, {}.", own.sentence())));
    page.notes.push(
        "A cell is used if making its probe read the other chain clearly takes a tenth of the margin more than a random \
         move does. One that is not may still matter together with other tokens."
            .into(),
    );
    page.cautions.extend(
        first.verdict.are_few.then(|| format!("With fewer than {FEW} tested programs, an interval says little.")),
    );
    page.tables.insert(1, summary(&all));
    page.tables.push(every_cell(&all));

    // Each causal heatmap follows that of its probes.
    let frozen: Vec<&Tested> = all.iter().filter(|own| own.grid.condition == Condition::Frozen).collect();
    for (index, own) in frozen.iter().enumerate() {
        let place = (2 * index + 1).min(page.figures.len());
        page.figures.insert(place, figure(saved, &alike(own.grid), frozen.len() > 1));
    }
    page
}

fn summary(all: &[Tested]) -> Table {
    let mut rows = Vec::new();
    for Tested { grid, causal, verdict } in all {
        for ((level, layer), cells) in (2usize..).zip(&verdict.strongest).zip(&causal.cells) {
            let Some((layer, Cell { change, random, .. })) =
                layer.and_then(|layer| Some((layer, cells.get(layer)?.as_ref()?)))
            else {
                continue;
            };
            let (condition, target, token) = (lower(grid.condition), grid.target.to_string(), lower(grid.token));
            rows.push(row![
                condition,
                target,
                token,
                level,
                layer,
                change.value,
                change.low,
                change.high,
                random.value
            ]);
        }
    }
    let shown = if rows.is_empty() { Shown::OnPage } else { Shown::Everywhere };
    Table::new("used", shown, "condition, target, token, level, layer, change, low, high, random", rows)
}

fn every_cell(all: &[Tested]) -> Table {
    let rows = all.iter().flat_map(|Tested { grid, causal, verdict }| {
        cells(&causal.cells).filter_map(move |(row, layer, cell)| {
            let Cell { change, random, margins } = cell.as_ref()?;
            let named = row![lower(grid.condition), grid.target.to_string(), lower(grid.token), row + 2, layer];
            let (n, is_used) = (margins.iter().flatten().count(), verdict.used.contains(&[row + 2, layer]));
            Some([named, row![n, change.value, change.low, change.high, random.value, is_used]].concat())
        })
    });
    Table::new(
        "causal",
        Shown::OnPage,
        "condition, target, token, level, layer, n, change, low, high, random, used",
        rows,
    )
}

fn figure(saved: &Saved, sides: &[Tested], one_of_many: bool) -> Figure {
    let falls = |own: &Tested, of: fn(&Cell) -> Estimate| {
        let of_level = |row: &Vec<Option<Cell>>| row.iter().map(|cell| Some(-of(cell.as_ref()?).value)).collect();
        panel(saved, own.grid, own.causal.cells.iter().map(of_level).collect())
    };
    let mut panels = Vec::new();
    for own in sides {
        let mut moved = falls(own, |cell| cell.change);
        let used = own.verdict.used.iter().map(|&[level, layer]| [level.saturating_sub(2), layer]);
        moved
            .marks
            .extend((!own.verdict.used.is_empty()).then(|| (Mark::Cells(used.collect()), "clearly used".into())));
        let mut random = falls(own, |cell| cell.random);
        random.title = format!("{}: random moves", side_title(saved, own.grid));
        panels.extend([moved, random]);
    }
    let Tested { grid, causal, .. } = sides[0];
    let bar_label = format!("fall in the margin, n = {}", causal.margins.len());
    let heatmap = Heatmap::by_layer("level", numbered(2, causal.cells.len()), panels, Scale::Diverging, &bar_label);
    let title = format!("Causal test in {}: {} at the {} token", saved.model_name(), grid.target, lower(grid.token));
    let caption = "How far the answer's margin falls when one line is moved until its probe reads the other chain, and \
                   when it is moved as far in a random direction.";
    Figure::new(&figure_name("causal", grid, one_of_many), &title, caption, heatmap)
}
