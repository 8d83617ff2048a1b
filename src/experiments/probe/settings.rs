//! The command `probe`: its settings, its job, and the figures that sum it up.

use super::{Data, Outcome, Probed, Verdict, check_prompts, fit, page};
use crate::engine::Notes;
use crate::experiments::prelude::*;
use crate::experiments::setup::{TableSettings, origin};
use crate::files;
use crate::settings::TableFile;
use crate::tasks::labels::{self, Labels};

settings! {
    /// Linear probes on your own prompts: which layer's residual stream encodes the label?
    #[help("The probes are fitted on about 75% of each class and scored on the rest, as --seed picks them. \
        Examples that share a `group` or a prompt stay on one side.\n\n\
        Example:\n  chainprobe probe --model smollm2-135m --data sentiment.csv")]
    pub struct Settings {
        /// The labelled prompts: JSON Lines, JSON, CSV or TSV, with `prompt`, `label` and optionally `group`
        #[rules(required)]
        pub data: TableFile,
        /// Whether the labels are classes or numbers
        pub labels: Labels = Labels::Auto,
        pub table: TableSettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "probe";
    const TITLE: &'static str = "Probe";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let examples = labels::read(self.data.as_ref(), &self.table.columns(), self.labels)?;
        let data = Data::new(&examples.values, self.measuring.common.seed).map_err(|e| e.at(&*self.data))?;
        let session = Session::measuring(caller, &mut self.measuring)?;
        check_prompts(session.checkpoint.tokenizer(), session.checkpoint.architecture(), &examples)?;
        let job = session.job(&self)?.depends("data", &data)?.noting(examples.notes.clone());
        let prompts: Vec<_> = examples.values.iter().map(|example| example.prompt.clone()).collect();
        let provenance = origin::provenance(&session.checkpoint)?;
        job.reading(&prompts)?.on_subject(move |subject| {
            let probed = fit(subject, &data)?;
            Ok(Product::of(&probed.outcome)?.with_data("directions", directions_file(&probed, provenance)?))
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::SMALL
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        outcome.verdict()
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let Some(best) = outcome.best() else { return Vec::new() };
        let remark = if verdict.is_clear {
            format!("at layer {}", best.layer)
        } else {
            "no layer clearly reads the label".into()
        };
        let name = format!("best held-out {}", page::score_name(outcome));
        vec![
            Headline::new(&name, best.score)
                .within(best.interval)
                .remarking(Some(remark))
                .noting(verdict.is_given_away, "layer 0 reads it too")
                .if_few(verdict.are_few),
        ]
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}

fn directions_file(Probed { outcome, weight, bias }: &Probed, mut notes: Notes) -> Result<Vec<u8>> {
    let weights = weight.flatten_all()?.to_vec1()?;
    let biases = bias.flatten_all()?.to_vec1()?;
    let tensors = vec![("weight", weight.dims().to_vec(), &*weights), ("bias", bias.dims().to_vec(), &*biases)];
    notes.insert("classes".into(), serde_json::json!(outcome.classes).to_string());
    Ok(files::safetensors(tensors, &notes))
}
