//! The sentence, table and figures of a task that is scored under edits.

use super::{Condition, Edited, Kind, OfAnswer, Verdict};
use crate::experiments::units::named_features;
use crate::figures::{
    Chart, Figure, Page, Point, Rule, Series, Shown, Style, Table, brief, counted, percent, row, visible,
};
use crate::saved::Saved;
use crate::settings::distinct;
use crate::stats::{Estimate, FEW};

/// What a condition does, to follow "the most, by".
pub(super) fn place(Edited { kind, features, .. }: &Edited, own: &Condition) -> String {
    match (kind, own.layer) {
        (Kind::Steer, layer) => {
            let along =
                if features.is_empty() { String::new() } else { format!(" along {}", named_features(features)) };
            format!(
                "steering{along} at layer {} with strength {}",
                layer.unwrap_or(0),
                brief(own.strength.unwrap_or(0.0))
            )
        }
        (Kind::Zero, _) => format!("zeroing {}", named_features(features)),
        (Kind::Along, layer) => format!("removing the directions at layer {}", layer.unwrap_or(0)),
        (Kind::Remove, Some(layer)) => format!("removing layer {layer}'s directions at every layer"),
        (Kind::Remove, None) => "removing the directions at every layer".into(),
    }
}

impl Kind {
    /// What the controls are.
    fn controls(self) -> &'static str {
        if self == Self::Zero { "other features" } else { "random directions" }
    }
}

fn answer(saved: &Saved, edited: &Edited, verdict: &Verdict) -> Option<String> {
    let Edited { kind, accuracy_name, score_name, unedited, conditions, .. } = edited;
    let condition @ Condition { own, random, change, .. } = conditions.get(verdict.strongest)?;
    let controls = kind.controls();
    let doubt = match verdict {
        Verdict { is_clear: false, .. } => format!("This is not clearly more than {controls} do. "),
        Verdict { has_weak_controls: true, .. } => {
            "The controls are under half as active, and so are a weak test. ".into()
        }
        _ => String::new(),
    };
    let interval = if own.items.len() > 1 {
        format!(" (95% interval {:+.2} to {:+.2})", change.low, change.high)
    } else {
        String::new()
    };
    let of_answer = |OfAnswer { answer, change, beyond_random }: &OfAnswer| {
        let Estimate { value, low, high } = change;
        let random = value - beyond_random.value;
        format!(
            "{value:+.2} ({low:+.2} to {high:+.2}; random {random:+.2}) where the answer is \"{}\"",
            visible(answer)
        )
    };
    let toward = saved.settings.get("toward").and_then(|class| class.as_str());
    let toward = toward.map_or(String::new(), |class| format!(" toward {class:?}"));
    let by_answer = match &condition.by_answer[..] {
        [first, second] => format!(" The change is {}, and {}.", of_answer(first), of_answer(second)),
        _ => String::new(),
    };
    Some(format!(
        "{doubt}In {}, over {}, {}{toward} changes the mean {score_name} by {:+.2}{interval}, against {:+.2} along {controls}. It takes {accuracy_name} \
         from {} to {}, and perplexity from {:.1} to {:.1}.{by_answer}",
        saved.subject(),
        counted(own.items.len(), "prompt"),
        place(edited, condition),
        change.value,
        random.score - unedited.score,
        percent(unedited.accuracy),
        percent(own.accuracy),
        unedited.perplexity,
        own.perplexity
    ))
}

/// A figure by layer, with a line for each strength and a dashed one for its control.
fn chart(
    edited: &Edited,
    y_label: &str,
    rule: f64,
    point: impl Fn(&Condition, bool) -> (f64, Option<[f64; 2]>),
) -> Chart {
    let mut chart = Chart::new("layer", y_label);
    chart.rules.push((Rule::Horizontal(rule), "unedited".into()));
    for (look, strength) in distinct(edited.conditions.iter().map(|own| own.strength)).into_iter().enumerate() {
        let name = strength.map_or("removed".into(), |strength| format!("strength {}", brief(strength)));
        for (is_random, name, style) in
            [(false, name.clone(), Style::Solid), (true, format!("{name}, random"), Style::Dashed)]
        {
            let at = |own: &Condition| {
                let (value, interval) = point(own, is_random);
                Point::new(own.layer.unwrap_or(0) as f64, value).within(interval)
            };
            chart.series.push(Series::new(
                name,
                look,
                style,
                edited.conditions.iter().filter(|own| own.strength == strength).map(at),
            ));
        }
    }
    chart
}

pub(crate) fn page(saved: &Saved, edited: &Edited, verdict: &Verdict) -> Page {
    let Edited { kind, score_name, unedited, conditions, .. } = edited;
    let mut cautions = Vec::new();
    if !verdict.damaging.is_empty() {
        let others = if verdict.damaging.len() < conditions.len() { " The sentence is about the others." } else { "" };
        cautions.push(format!(
            "{} of the {} raise perplexity by over a half, so their scores may show only a damaged model.{others}",
            verdict.damaging.len(),
            counted(conditions.len(), "edit")
        ));
    }
    if matches!(kind, Kind::Remove | Kind::Along)
        && conditions.get(verdict.strongest).is_some_and(Condition::favours_one_answer)
    {
        cautions.push(
            "The edit helps one answer and hurts the other. Removal sets a coordinate to 0, and where that is far from its \
             usual value it acts as steering does."
                .into(),
        );
    }
    cautions.extend(verdict.are_few.then(|| format!("With fewer than {FEW} prompts, an interval says little.")));
    let has_two_answers = conditions.iter().any(|own| !own.by_answer.is_empty());
    let ranked = if has_two_answers { ", by the answer that moves more" } else { "" };
    let controls = format!(
        "Of {} of {} for that edit, the strongest moves the {score_name} by {:.2}.",
        counted(edited.random_sizes.len(), "draw"),
        kind.controls(),
        edited.largest_random()
    );
    let mut notes = vec![controls, "Perplexity is on passages sampled from the frozen model.".into()];
    if let Some(zeroed) = &edited.zeroed {
        let (own, of_controls) = zeroed.activities();
        notes.push(format!(
            "On these prompts the mean activation is {}, and the controls' is {}.",
            brief(own),
            brief(of_controls)
        ));
    }
    notes.extend((conditions.len() > 1).then(|| {
        format!("That is the strongest of several edits{ranked}, and its interval does not allow for the choice.")
    }));

    let rows = conditions.iter().map(|Condition { layer, strength, own, random, change, .. }| {
        row![
            *layer,
            *strength,
            own.accuracy,
            change.value,
            change.low,
            change.high,
            random.score - unedited.score,
            own.perplexity,
            random.perplexity
        ]
    });
    let header = "layer, strength, accuracy, change, low, high, random_change, perplexity, random_perplexity";
    let mut tables =
        vec![Table::new("edits", if conditions.len() > 30 { Shown::OnPage } else { Shown::Everywhere }, header, rows)];

    let by_answer = conditions.iter().flat_map(|condition| {
        condition.by_answer.iter().map(|OfAnswer { answer, change, beyond_random }| {
            let random = change.value - beyond_random.value;
            row![condition.layer, condition.strength, answer.clone(), change.value, change.low, change.high, random]
        })
    });
    if has_two_answers {
        let header = "layer, strength, answer, change, low, high, random_change";
        tables.push(Table::new(
            "by-answer",
            if conditions.len() > 15 { Shown::OnPage } else { Shown::Everywhere },
            header,
            by_answer,
        ));
    }

    let of_score = |own: &Condition, is_random: bool| match is_random {
        true => (own.random.score - unedited.score, None),
        false => (own.change.value, Some([own.change.low, own.change.high])),
    };
    let of_text = |own: &Condition, is_random: bool| {
        ((if is_random { &own.random } else { &own.own }.perplexity / unedited.perplexity).ln(), None)
    };
    let name = match kind {
        Kind::Steer => "Steering",
        Kind::Remove | Kind::Along => "Removing directions",
        Kind::Zero => "Zeroing features",
    };
    let title = format!("{name} in {}", saved.subject());
    let figures = vec![
        Figure::new(
            "edits",
            &title,
            "Bars are paired 95% intervals. Controls are dashed.",
            chart(edited, &format!("change in {score_name}"), 0.0, of_score),
        ),
        Figure::new(
            "perplexity",
            &title,
            "What each edit costs on plain text.",
            chart(edited, "change in log perplexity", 0.0, of_text),
        ),
    ];
    Page {
        title: name.into(),
        answer: answer(saved, edited, verdict).unwrap_or_default(),
        cautions,
        notes,
        tables,
        figures,
        ..Page::default()
    }
}

/// The page of a task's edits, followed by the task's own page, which is of the unedited model.
pub(crate) fn before(mut task: Page, saved: &Saved, edited: Option<(&Edited, &Verdict)>) -> Page {
    let Some((edited, verdict)) = edited else { return task };
    let mut own = page(saved, edited, verdict);
    own.notes.push(format!("With no edit: {}", task.answer));
    own.cautions.append(&mut task.cautions);
    own.notes.append(&mut task.notes);
    own.tables.append(&mut task.tables);
    own.figures.append(&mut task.figures);
    own
}
