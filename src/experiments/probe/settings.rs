//! The settings of `probe`.

use clap::Args;
use serde::Serialize;

use super::{Data, Probed, check_prompts, fit};
use crate::engine::Notes;
use crate::experiments::setup::names::TableFile;
use crate::experiments::setup::{Caller, Experiment, Job, Measuring, Product, Session, TableSettings, origin};
use crate::tasks::labels::{self, Labels};
use crate::{Result, files};

#[derive(Args, Serialize, Clone)]
#[command(
    after_help = "The probes are fitted on about 75% of each class and scored on the rest, as --seed picks them. \
    Examples that share a `group` or a prompt stay on one side.\n\n\
    Example:\n  chainprobe probe --model smollm2-135m --data sentiment.csv"
)]
pub(crate) struct ProbeSettings {
    /// JSON Lines, JSON, CSV or TSV, with `prompt`, `label` and optionally `group`
    #[arg(long, value_name = "FILE")]
    data: TableFile,
    /// How to read the labels
    #[arg(long, default_value = "auto")]
    labels: Labels,
    #[command(flatten)]
    #[serde(flatten)]
    table: TableSettings,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Experiment for ProbeSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let examples = labels::read(self.data.as_ref(), &self.table.columns(), self.labels)?;
        let data = Data::new(&examples.values, self.measuring.common.seed).map_err(|e| e.at(&*self.data))?;
        let session = Session::measuring(caller, &mut self.measuring)?;
        check_prompts(session.checkpoint.tokenizer(), session.checkpoint.architecture(), &examples)?;
        let draft = session.draft("probe", &self)?.depends("data", &data)?.noting(examples.notes.clone());
        let prompts: Vec<_> = examples.values.iter().map(|example| example.prompt.clone()).collect();
        let provenance = origin::provenance(&session.checkpoint)?;
        draft.reading(&prompts)?.on_subject(move |subject| {
            let probed = fit(subject, &data)?;
            Ok(Product::of(&probed.outcome)?.with_data("directions", directions_file(&probed, provenance)?))
        })
    }
}

fn directions_file(Probed { outcome, weight, bias }: &Probed, mut notes: Notes) -> Result<Vec<u8>> {
    let weights = weight.flatten_all()?.to_vec1()?;
    let biases = bias.flatten_all()?.to_vec1()?;
    let tensors = vec![("weight", weight.dims().to_vec(), &*weights), ("bias", bias.dims().to_vec(), &*biases)];
    notes.insert("classes".into(), serde_json::json!(outcome.classes).to_string());
    Ok(files::safetensors(tensors, &notes))
}
