//! Plots of the heads' features, the blocks' specialisation and the hidden states, for one inspection or several seeds.

use super::attention::Outcome as Attention;
use super::{Inspected, Outcome};
use crate::experiments::lab::arms::{Arm, BARS, Spread, of_arm, table};
use crate::figures::{Cell, Chart, Figure, Page, Point, Series, Shown, Style, Table, Ticks, counted, percent, row};
use crate::stats::clusters::Projection;
use crate::stats::{argmax, mean, rank_correlation};

/// The fewest checkpoints over which a correlation is given.
const FEWEST_STAGES: usize = 5;
const GROWTH: &str = "`correlation` is Spearman's, over the checkpoints, of the blocks' mean specialisation with a condition's \
    accuracy. Any two things that rise in training correlate, so it shows no cause. Where either never changes \
    there is none, and a mean over seeds leaves that seed out.";

/// The models' attention statistics in order of step, if the models are checkpoints of one training run.
fn stages(models: &[Inspected]) -> Option<Vec<&Attention>> {
    let mut stages: Vec<&Attention> = models.iter().map(|model| model.attention.as_ref()).collect::<Option<_>>()?;
    stages.sort_by_key(|stage| stage.origin.step);
    // The last periodic checkpoint may be the model itself.
    stages.dedup_by_key(|stage| (stage.origin.run.clone(), stage.origin.step));
    let follows = |a: &&Attention, b: &&Attention| a.origin.run == b.origin.run && a.origin.step < b.origin.step;
    (stages.len() > 1 && stages.is_sorted_by(follows)).then_some(stages)
}

/// The most specialised block. `None` with fewer than three, since two blocks are always equally far from their mean.
fn most_specialised(blocks: &[f64]) -> Option<usize> {
    (blocks.len() > 2).then(|| argmax(blocks))
}

/// The rank correlation, over a training's checkpoints, of the blocks' mean specialisation with a condition's accuracy.
fn correlation(stages: &[&Attention], condition: usize) -> Option<f64> {
    let specialisation: Vec<f64> = stages.iter().map(|stage| mean(stage.specialisation.iter().copied())).collect();
    let accuracy = stages.iter().map(|stage| Some(stage.tests.get(condition)?.score.token_accuracy));
    rank_correlation(&specialisation, &accuracy.collect::<Option<Vec<_>>>()?).filter(|_| stages.len() >= FEWEST_STAGES)
}

/// Plots specialisation and accuracy over training. `seeds` has each seed's checkpoints.
fn over_training(seeds: &[(u64, Vec<&Attention>)]) -> Option<[Figure; 2]> {
    let first = &seeds.first()?.1;
    let series = |label: String, look: usize, figure: &dyn Fn(&Attention) -> Option<f64>| {
        let at = |step: usize| {
            let of_seed = |(seed, stages): &(u64, Vec<&Attention>)| {
                Some((*seed, figure(stages.iter().find(|stage| stage.origin.step == step)?)?))
            };
            Spread(seeds.iter().map(of_seed).collect::<Option<_>>()?).at(step as f64)
        };
        Series::new(label, look, Style::Solid, first.iter().filter_map(|stage| at(stage.origin.step)))
    };
    let blocks = (0..first.first()?.specialisation.len())
        .map(|block| series(format!("block {block}"), block, &|stage| stage.specialisation.get(block).copied()));
    let conditions = first[0].tests.iter().enumerate().map(|(index, test)| {
        series(test.condition.clone(), index, &|stage| Some(stage.tests.get(index)?.score.token_accuracy))
    });
    let blocks = Chart { series: blocks.collect(), y_span: vec![0.0], ..Chart::new("step", "specialisation") };
    let conditions = Chart { series: conditions.collect(), ..Chart::of_shares("step", "share of scored tokens right") };
    let caption = format!("The squared distance of a block's mean head features from the mean over blocks. {BARS}");
    Some([
        Figure::new("specialisation", "Specialisation over training", &caption, blocks),
        Figure::new("conditions", "Accuracy over training", BARS, conditions),
    ])
}

/// A scatter plot of a PCA. `group` maps a point's index to the number and the label of its series.
fn scatter(projection: &Projection, group: impl Fn(usize) -> Option<(usize, String)>) -> Chart {
    let [x, y] =
        [0, 1].map(|axis| format!("component {}, {} of the variance", axis + 1, percent(projection.explained[axis])));
    let mut groups = std::collections::BTreeMap::<(usize, String), Vec<Point>>::new();
    for (group, &[x, y]) in
        projection.points.iter().enumerate().filter_map(|(index, point)| Some((group(index)?, point)))
    {
        groups.entry(group).or_default().push(Point::new(x, y));
    }
    let series = groups.into_iter().map(|((look, label), points)| Series::new(label, look, Style::Scatter, points));
    Chart { series: series.collect(), x_ticks: Ticks::Any, ..Chart::new(&x, &y) }
}

fn projections(Attention { heads, projection, states, tests, .. }: &Attention, model: &str) -> Vec<Figure> {
    let caption = format!("Each marker is a head of {model}, placed by its standardised features.");
    let by_block =
        scatter(projection, |index| heads.get(index).map(|head| (head.block, format!("block {}", head.block))));
    let by_cluster =
        scatter(projection, |index| heads.get(index).map(|head| (head.cluster, format!("cluster {}", head.cluster))));
    let mut figures = vec![
        Figure::new("heads-by-block", "The heads, by block", &caption, by_block),
        Figure::new("heads-by-cluster", "The heads, by their k-means cluster", &caption, by_cluster),
    ];
    for layer in crate::settings::distinct([states.len() / 2, states.len().saturating_sub(1)]) {
        let Some(states) = states.get(layer) else { continue };
        let condition = |index: usize| index * tests.len() / states.points.len();
        let chart = scatter(states, |index| Some((condition(index), tests.get(condition(index))?.condition.clone())));
        let caption = format!("Each marker is the stream of {model} that predicts a sample's last token.");
        figures.push(Figure::new(
            &format!("states-{layer}"),
            &format!("Hidden states at layer {layer}"),
            &caption,
            chart,
        ));
    }
    figures
}

pub(crate) fn add_one(page: &mut Page, models: &[Inspected]) {
    let measured = || models.iter().filter_map(|model| Some((&*model.model, model.attention.as_ref()?)));
    let Some((model, last)) = measured().next_back() else { return };
    page.notes.extend(most_specialised(&last.specialisation).map(|block| {
        format!(
            "On `{}`, the block of {model} whose attention is least like the others' is block {block}, with a specialisation of {:.3}.",
last.origin.task, last.specialisation[block]
        )
    }));
    page.figures.extend(stages(models).and_then(|stages| over_training(&[(0, stages)])).into_iter().flatten());
    page.figures.extend(projections(last, model));
    if let Some(stages) = stages(models).filter(|stages| stages.len() >= FEWEST_STAGES) {
        let rows =
            last.tests.iter().enumerate().map(|(index, test)| row![&*test.condition, correlation(&stages, index)]);
        page.tables.push(Table::new("growth", Shown::Everywhere, "condition, correlation", rows));
        page.notes.push(GROWTH.into());
    }
    let heads = measured().flat_map(|(model, attention)| {
        attention
            .heads
            .iter()
            .map(move |h| row![model, h.block, h.head, h.entropy, h.within, h.across, h.query, h.cluster])
    });
    let blocks = measured().flat_map(|(model, attention)| {
        let values = attention.specialisation.iter().enumerate();
        values.map(move |(block, &value)| row![model, attention.origin.step, block, Cell::Number(value, 4)])
    });
    page.tables.extend([
        Table::new("heads", Shown::OnPage, "model, block, head, entropy, within, across, query, cluster", heads),
        Table::new("specialisation", Shown::OnPage, "model, step, block, specialisation", blocks),
    ]);
}

/// For arms that inspect a training's checkpoints, tabulates each arm's final specialisation and plots each arm.
pub(crate) fn add_arms(page: &mut Page, arms: &[Arm<Outcome>]) -> Option<()> {
    let followed = || arms.iter().filter(|arm| arm.runs.iter().all(|(_, outcome)| stages(&outcome.models).is_some()));
    let last = |outcome: &Outcome| Some(stages(&outcome.models)?.last()?.specialisation.clone());
    let rows = followed().flat_map(|arm| {
        (0..last(&arm.runs[0].1).map_or(0, |blocks| blocks.len())).map(move |block| {
            (
                arm.label(&[]),
                format!("specialisation of block {block}"),
                arm.spread(|outcome| last(outcome)?.get(block).copied()),
            )
        })
    });
    page.tables.extend(table("specialisation", rows));

    let mut correlations = Vec::new();
    for arm in followed() {
        let label = arm.label(&[]);
        for (index, test) in stages(&arm.runs[0].1.models)?[0].tests.iter().enumerate() {
            let spread = arm.spread(|outcome| correlation(&stages(&outcome.models)?, index));
            correlations.push((label.clone(), format!("correlation with {}", test.condition), spread));
        }
        let tops: Vec<usize> = arm.runs.iter().filter_map(|(_, outcome)| most_specialised(&last(outcome)?)).collect();
        let first = tops.iter().filter(|&&block| block == 0).count();
        if !tops.is_empty() {
            let count = counted(tops.len(), "seed");
            page.notes.push(format!("In {label}, block 0 ends as the most specialised in {first} of {count}."));
        }
    }
    if let Some(growth) = table("growth", correlations) {
        page.tables.push(growth);
        page.notes.push(GROWTH.into());
    }

    for (number, arm) in (1..).zip(followed()) {
        let seeds: Vec<_> =
            arm.runs.iter().filter_map(|(saved, outcome)| Some((saved.run.seed, stages(&outcome.models)?))).collect();
        let of_last = projections(seeds[0].1.last()?, &format!("the last model of seed {}", seeds[0].0));
        let figures = over_training(&seeds)?.into_iter().chain(of_last);
        page.figures.extend(figures.map(|figure| of_arm(figure, number, &arm.label(&[]))));
    }
    Some(())
}
