//! What a probe reads of each prompt, and the second test set.

use super::{Data, Targets, split};
use crate::Result;
use crate::checkpoint::{Architecture, Tokenizer};
use crate::error::{input, require, setting};
use crate::tasks::labels::Labelled;
use crate::tasks::positions::{SpanList, Within};
use crate::tasks::table::Rows;

/// A prompt's tokens, and the positions whose activations are averaged for the probe.
#[derive(Clone)]
pub(super) struct Reading {
    pub ids: Vec<u32>,
    pub positions: Vec<usize>,
}

/// Examples from another file, on which the fitted probes are scored too.
pub(super) struct Test {
    /// The examples' readings, unit after unit.
    pub readings: Vec<Reading>,
    pub targets: Targets,
    /// The size of each unit: a set of examples that share a group or a prompt.
    pub units: Vec<usize>,
}

/// Tokenizes the examples, and finds the spans or else the last token. An error names each row that fails.
pub(super) fn readings(
    tokenizer: &Tokenizer,
    shape: &Architecture,
    examples: &Rows<Labelled>,
    spans: Option<&SpanList>,
) -> Result<Vec<Reading>> {
    let reading = examples.try_map_with_texts(|example, texts| {
        let ids = tokenizer.tokenize(shape, &example.prompt, &[])?.ids;
        let within = Within::new(tokenizer, &example.prompt, &ids, texts);
        Ok(Reading { positions: spans.map_or(Ok(vec![ids.len() - 1]), |spans| spans.positions(&within))?, ids })
    });
    Ok(reading?.values)
}

impl Test {
    /// `readings` are those of `examples`. Refuses a prompt that the probes are fitted on, and a class that they lack.
    pub fn new(data: &Data, examples: &Rows<Labelled>, readings: &[Reading]) -> Result<Self> {
        let fitted: std::collections::HashSet<String> =
            data.examples[..data.train].iter().map(|own| own.prompt.key()).collect();
        let classes = examples.try_map(|example| {
            require!(
                !fitted.contains(&example.prompt.key()),
                "its prompt is also in {}, so it is not held out",
                setting("data")
            );
            let exact = data.classes.iter().position(|class| *class == example.label);
            let class =
                exact.or(data.classes.iter().position(|class| class.to_lowercase() == example.label.to_lowercase()));
            let unknown = || {
                input!(
                    "its label {:?} is not among the classes of {}, {:?}",
                    example.label,
                    setting("data"),
                    data.classes
                )
            };
            if data.classes.is_empty() { Ok(0) } else { class.ok_or_else(unknown) }
        })?;
        let units = split::units(&examples.values);
        let order = units.concat();
        let targets = if data.classes.is_empty() {
            let values: Vec<f64> = order.iter().filter_map(|&row| examples.values[row].value).collect();
            require!(
                values.iter().any(|&value| value != values[0]),
                "the labels of {} do not vary, so R² is not defined",
                setting("test")
            );
            Targets::Numbers(values)
        } else {
            Targets::Classes(order.iter().map(|&row| classes.values[row]).collect())
        };
        Ok(Self {
            readings: order.iter().map(|&row| readings[row].clone()).collect(),
            targets,
            units: units.iter().map(Vec::len).collect(),
        })
    }
}
