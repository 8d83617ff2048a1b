//! The page of `circuit`.

use std::collections::BTreeSet;

use super::{ENOUGH, Edge, FAITHFUL, Outcome, Tested, Verdict};
use crate::engine::edges::{Input, Source, Use};
use crate::error::{set_to, setting};
use crate::experiments::pages::hybrid;
use crate::experiments::pages::pairs::{in_words, shown, with_pairs};
use crate::figures::{
    Cell, Chart, Figure, Link, Network, Node, Page, Point, Rule, Series, Shown, Style, Table, Ticks, brief, counted,
    row,
};
use crate::saved::Saved;

/// The most edges in the drawing of a circuit, and in that of its core.
const DRAWN: usize = 300;
const CORE: usize = 40;

pub(crate) fn page(saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
    let Outcome { steps, total_edges, clean, corrupt, circuit, size_from_curve, curve, evidence, .. } = outcome;
    let tested = &circuit.tested;
    let mut answer = format!(
        "In {}, over {}, a circuit of {} of the {total_edges} edges has a margin of {}, against {} with all and \
         {} with none (faithfulness {}).",
        saved.subject(),
        counted(evidence.pairs.len(), "pair"),
        tested.kept,
        shown(tested.value),
        shown(*clean),
        shown(*corrupt),
        in_words(tested.faithfulness, tested.interval(), true)
    );
    if verdict.needs_all_edges {
        answer = format!(
            "In {}, over {}, no circuit on the curve reaches a faithfulness of {ENOUGH}, short of all {total_edges} edges.",
            saved.subject(),
            counted(evidence.pairs.len(), "pair")
        );
    } else if *size_from_curve {
        answer += &format!(" It is the least size on the curve that reaches {ENOUGH}.");
    }
    let method = if *steps == 0 { "EAP".into() } else { format!("EAP-IG in {}", counted(*steps, "step")) };
    let mut notes = vec![
        format!(
            "The {} whose scores by {method} are furthest from 0 were taken, less {} on no path from the input to the logits. Every other \
             edge carries its value from the corrupt prompt.",
            counted(tested.taken, "edge"),
            tested.taken.saturating_sub(tested.kept)
        ),
        "The circuit is tested on the pairs that chose it, so it may do worse on others, and it holds only what tells the \
         clean prompts from the corrupt ones. A score is an estimate; the circuit's margin is measured."
            .into(),
    ];
    notes.extend(conventions(saved, outcome));

    let edge_row = |edge: &Edge| row![&*edge.source, &*edge.destination, Cell::Number(edge.score, 4)];
    let curve_rows = curve.iter().map(|point| {
        let Tested { taken, kept, value, faithfulness, low, high } = point.tested;
        row![Cell::Number(point.percent, 1), taken, kept, value, faithfulness, low, high]
    });
    let header = "source, destination, score";
    let mut tables = vec![
        Table::new("strongest", Shown::Everywhere, header, circuit.edges.iter().take(10).map(edge_row)),
        Table::new("curve", Shown::Everywhere, "percent, taken, kept, margin, faithfulness, low, high", curve_rows),
        Table::new("edges", Shown::OnPage, header, circuit.edges.iter().map(edge_row)),
    ];
    tables.retain(|table| table.shown == Shown::OnPage || !table.rows.is_empty());
    let core = (circuit.edges.len() > 2 * CORE).then(|| drawing(saved, "core", &circuit.edges, CORE));
    let whole = (!circuit.edges.is_empty()).then(|| drawing(saved, "circuit", &circuit.edges, DRAWN));
    let figures = [curve_figure(saved, outcome), core, whole].into_iter().flatten().collect();
    let cautions = unfaithful(tested, verdict).into_iter().collect();
    with_pairs(Page { answer, cautions, notes, tables, figures, ..Page::default() }, evidence, &verdict.pairs)
}

/// Notes on how the graph is defined in a family whose heads are not independent of one another, or have more inputs.
fn conventions(saved: &Saved, outcome: &Outcome) -> impl Iterator<Item = String> {
    let of_post_norm = "In softmax attention, this model normalises the sum of a block's heads. To give each head a write of its own, that norm's \
        divisor is held fixed at its value in each run, as in `logits`. A circuit's run computes its own divisor, so the \
        whole graph gives exactly the clean margin, and the empty circuit the corrupt one. A head also rescales the others in its block \
        through that divisor, which is no edge.";
    let of_qk_norm = "In softmax attention, this model normalises all of a block's queries together, and all its keys. Each head is projected \
        from its own inputs before those norms, so a head's inputs also rescale the others in its block, which is no edge.";
    let of_norms = [outcome.held_fixed.map(|_| of_post_norm), outcome.shares_qk_norm.then_some(of_qk_norm)];
    of_norms.into_iter().flatten().map(String::from).chain(hybrid::heads_note(saved)).chain(hybrid::inputs_note(saved))
}

fn unfaithful(tested: &Tested, verdict: &Verdict) -> Option<String> {
    let finding = match tested.faithfulness {
        _ if verdict.is_faithful => return None,
        _ if tested.kept == 0 => {
            "No path from the input to the logits lies among these edges, so the circuit is empty."
        }
        ..1.0 => "This circuit leaves much of the behaviour out.",
        _ => "This circuit overshoots the whole model, so it leaves out edges that pull the other way.",
    };
    let way_out = match verdict.next_faithful_size {
        Some(size) => format!("On the curve, {} is the next size within {FAITHFUL} of 1.", set_to("edges", size)),
        None => format!("Try more {}.", setting("edges")),
    };
    Some(format!("{finding} {way_out}"))
}

fn curve_figure(saved: &Saved, outcome: &Outcome) -> Option<Figure> {
    let point = |percent: f64, tested: &Tested| Point::new(percent, tested.faithfulness).within(tested.interval());
    let curve = outcome.curve.iter().map(|own| point(own.percent, &own.tested));
    let mut series = vec![Series::new("the largest edges", 0, Style::Solid, curve)];
    let tested = &outcome.circuit.tested;
    let percent = 100.0 * tested.taken as f64 / outcome.total_edges as f64;
    if tested.taken > 0 {
        let label = format!("this circuit: {} taken, or {}%", counted(tested.taken, "edge"), brief(percent));
        series.push(Series::new(label, 1, Style::Scatter, [point(percent, tested)]));
    }
    let rules = vec![(Rule::Horizontal(1.0), "the whole model".into())];
    let chart = Chart {
        series,
        rules,
        x_ticks: Ticks::Logarithmic,
        ..Chart::of_shares("edges taken, in percent", "faithfulness")
    };
    let caption = "A faithfulness of 1 is the clean prompts' margin, and 0 the corrupt ones'. Bars are 95% bootstrap intervals \
        over pairs, with the edges held fixed.";
    let title = format!("Faithfulness against size in {}", saved.subject());
    (!outcome.curve.is_empty()).then(|| Figure::new("faithfulness", &title, caption, chart))
}

/// A row of the drawing, in the order of the forward pass.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Input,
    Block(usize, Step),
    Logits,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Step {
    Adapter,
    Heads,
    Mlp,
}

/// Draws the first `most` edges as a graph.
fn drawing(saved: &Saved, name: &str, all: &[Edge], most: usize) -> Figure {
    let adapter_layer = saved.run.adapter.as_ref().map_or(0, |adapter| adapter.layer);
    let stage = |name: &str| match name.parse() {
        Ok(Source::Input) => Stage::Input,
        Ok(Source::Adapter(Use::First)) => Stage::Block(adapter_layer, Step::Adapter),
        Ok(Source::Adapter(Use::Again { layer })) => Stage::Block(layer, Step::Adapter),
        Ok(Source::Head { block, .. }) => Stage::Block(block, Step::Heads),
        Ok(Source::Mlp { block }) => Stage::Block(block, Step::Mlp),
        Err(()) => Stage::Logits,
    };
    let edges = &all[..all.len().min(most)];
    let names = edges.iter().flat_map(|edge| [edge.source.as_str(), node_and_port(&edge.destination).0]);
    let names: Vec<&str> = names.collect::<BTreeSet<_>>().into_iter().collect();
    let stages: Vec<Stage> = names.iter().map(|name| stage(name)).collect::<BTreeSet<_>>().into_iter().collect();

    let node = |&name: &&str| Node {
        label: name.into(),
        row: stages.partition_point(|&other| other < stage(name)),
        is_shaded: !matches!(stage(name), Stage::Block(_, Step::Heads)),
    };
    let link = |edge: &Edge| {
        let (destination, port) = node_and_port(&edge.destination);
        let [from, to] = [edge.source.as_str(), destination].map(|name| names.partition_point(|&other| other < name));
        Link { from, to, port, value: edge.score }
    };
    let label = |stage: &Stage| match stage {
        Stage::Block(block, Step::Heads) => format!("heads {block}"),
        Stage::Block(block, Step::Mlp) => format!("MLP {block}"),
        Stage::Block(layer, Step::Adapter) => format!("layer {layer}"),
        Stage::Input | Stage::Logits => String::new(),
    };
    let network = Network {
        rows: stages.iter().map(label).collect(),
        nodes: names.iter().map(node).collect(),
        links: edges.iter().map(link).collect(),
        signs: ["positive: raises the margin".into(), "negative: lowers it".into()],
    };
    let which =
        if edges.len() < all.len() { format!("The {most} largest of the circuit's") } else { "The circuit's".into() };
    let title = format!("{which} {} in {}", counted(all.len(), "edge"), saved.subject());
    let mut caption =
        "It reads from the bottom up. An edge's score estimates the margin that corrupting it would lose, and its \
        line is wider and darker with the square root of that. a5.h1 is head 1 of block 5, and m5 that block's MLP."
            .to_owned();
    if edges.len() < all.len() {
        caption += " These edges were not tested alone, and a node may have others that are not drawn.";
    }
    Figure::new(name, &title, &caption, network)
}

/// Splits a destination into its node and its input port: `a8.h6<v>` is the third port of `a8.h6`.
fn node_and_port(destination: &str) -> (&str, Option<usize>) {
    let suffixed =
        |(port, input): (usize, &Input)| Some((destination.strip_suffix(&format!("<{}>", input.site()))?, Some(port)));
    Input::ALL.iter().enumerate().find_map(suffixed).unwrap_or((destination, None))
}
