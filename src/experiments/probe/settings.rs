//! The command `probe`: its settings, its job, and the figures that sum it up.

use super::reading::{Test, readings};
use super::{Data, Method, Outcome, Probed, Protocol, Verdict, fit, page};
use crate::engine::{Notes, SiteKind};
use crate::error::{require, set_to};
use crate::experiments::directions::{CLASSES, POSITIONS, SITE};
use crate::experiments::prelude::*;
use crate::experiments::setup::{TableSettings, origin};
use crate::experiments::train::held_out::Seen;
use crate::files;
use crate::settings::{TableFile, choices};
use crate::tasks::SpanList;
use crate::tasks::labels::{self, Labels};

choices!(Method);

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
        /// The tokens to read: a position such as -2, or a column such as subject:last. Several are averaged
        #[rules(usually("last"))]
        pub positions: Option<SpanList>,
        /// The kind of activation (hook point) to read
        pub site: SiteKind = SiteKind::Resid,
        /// How the probes are fitted
        pub method: Method,
        /// A second file of labelled prompts, on which the probes are scored too
        pub test: Option<TableFile>,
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
        let Self { site, method, .. } = self;
        let spans = self.positions.clone();
        let columns = self.table.columns().with_spans(spans.as_ref().map_or(Vec::new(), SpanList::columns));
        let examples = labels::read(self.data.as_ref(), &columns, self.labels)?;
        let data = Data::new(&examples.values, self.measuring.common.seed).map_err(|e| e.at(&*self.data))?;
        require!(
            method == Method::Ridge || !data.classes.is_empty(),
            "{} needs classes, and these labels are numbers",
            set_to("method", "means")
        );
        // The second file's labels are read as the first's were, whatever they would be taken for alone.
        let labels = match self.labels {
            _ if data.classes.is_empty() => Labels::Numbers,
            Labels::Auto => Labels::Classes,
            stated => stated,
        };
        let others = self.test.as_ref().map(|path| labels::read(path.as_ref(), &columns, labels)).transpose()?;

        let session = Session::measuring(caller, &mut self.measuring)?;
        let (tokenizer, shape) = (session.checkpoint.tokenizer(), session.checkpoint.architecture());
        for own in (0..site.layers(shape)).map(|layer| site.at(layer)) {
            own.check(shape)?;
            let is_even = site != SiteKind::Pattern && own.width(shape) == site.width(shape);
            require!(is_even, "{} has no one width in this model, so it cannot be probed", set_to("site", site));
        }
        let read = |rows| readings(tokenizer, shape, rows, spans.as_ref());
        let test = others.as_ref().map(|rows| Test::new(&data, rows, &read(rows)?)).transpose()?;
        let protocol = Protocol { site, method, readings: read(&examples)?, test };

        let mut job = session.job(&self)?.depends("data", &data)?.with_spans(&examples)?.noting(examples.notes.clone());
        if let Some(rows) = &others {
            job = job.depends("test", &(&rows.values, &*rows.texts))?.noting(rows.notes.clone());
        }
        let prompts: Vec<_> = examples.values.iter().map(|example| example.prompt.clone()).collect();
        let mut provenance = origin::provenance(&session.checkpoint)?;
        provenance.extend((site != SiteKind::Resid).then(|| (SITE.into(), site.to_string())));
        provenance.extend(self.positions.iter().map(|spans| (POSITIONS.into(), spans.to_string())));
        Seen::of(data.examples[..data.train].iter().map(|example| &example.prompt)).record_in(&mut provenance);
        job.reading(&prompts)?.on_subject(move |subject| {
            let probed = fit(subject, &data, &protocol)?;
            Ok(Product::of(&probed.outcome)?.with_data("directions", directions_file(&probed, provenance)?))
        })
    }

    fn cost(&self, _: &Workload) -> Cost {
        Cost::SMALL
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        // Only the residual stream's layer 0 holds nothing but a token and its position.
        let verdict = outcome.verdict();
        Verdict { is_given_away: verdict.is_given_away && self.site == SiteKind::Resid, ..verdict }
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let Some(best) = outcome.best() else { return Vec::new() };
        let remark = if verdict.is_clear {
            format!("at layer {}", best.layer)
        } else {
            "no layer clearly reads the label".into()
        };
        let name = format!("best held-out {}", page::score_name(outcome));
        let on_test = best.test.map(|own| {
            Headline::new(&format!("that layer's {} on the test file", page::score_name(outcome)), own.score)
                .within(own.interval)
        });
        let held_out = Headline::new(&name, best.score)
            .within(best.interval)
            .remarking(Some(remark))
            .noting(verdict.is_given_away, "layer 0 reads it too")
            .if_few(verdict.are_few);
        [held_out].into_iter().chain(on_test).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(self, saved, outcome, verdict)
    }
}

fn directions_file(Probed { outcome, weight, bias }: &Probed, mut notes: Notes) -> Result<Vec<u8>> {
    let weights = weight.flatten_all()?.to_vec1()?;
    let biases = bias.flatten_all()?.to_vec1()?;
    let tensors = vec![("weight", weight.dims().to_vec(), &*weights), ("bias", bias.dims().to_vec(), &*biases)];
    notes.insert(CLASSES.into(), serde_json::json!(outcome.classes).to_string());
    Ok(files::safetensors(tensors, &notes))
}
