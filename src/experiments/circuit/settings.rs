//! The settings of `circuit`.

use clap::Args;
use serde::Serialize;

use super::{MarginKind, Settings, mib, run};
use crate::Result;
use crate::engine::AdapterKind;
use crate::engine::edges::Graph;
use crate::experiments::given::{Given, PairSettings};
use crate::experiments::setup::values::count;
use crate::experiments::setup::{Caller, Experiment, Job, Measuring, Product, Session};

#[derive(Args, Serialize, Clone)]
#[command(after_help = "Example:\n  chainprobe circuit --model gpt2 --pairs pairs.csv --edges 300")]
pub(crate) struct CircuitSettings {
    #[command(flatten)]
    #[serde(flatten)]
    given: PairSettings,
    /// Steps of the integrated gradients (EAP-IG); 0 is plain EAP
    #[arg(long, default_value_t = 5, value_parser = count::<0, 1000>)]
    pub steps: usize,
    /// How many of the largest edges to take, before those that lead nowhere are dropped [default: the least size on the
    /// curve with a faithfulness of 0.8]
    #[arg(long, value_name = "N", value_parser = count::<0, 1_000_000_000>)]
    edges: Option<usize>,
    /// Leave out the faithfulness curve. With --edges, its ten circuits are then not run
    #[arg(long)]
    pub no_curve: bool,
    /// How the answer is compared with the foil
    #[arg(long, value_enum, default_value_t)]
    metric: MarginKind,
    #[command(flatten)]
    #[serde(flatten)]
    measuring: Measuring,
}

impl Experiment for CircuitSettings {
    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let written = self.given.read()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        Graph::new(session.checkpoint.architecture(), Vec::new())?;
        let given = Given::in_session(&session, written, self.given.uneven)?;
        given.require_even("`circuit`")?;
        given.require_one_token("`circuit`", session.checkpoint.tokenizer())?;
        let settings = Settings {
            metric: self.metric,
            steps: self.steps,
            edges: self.edges,
            has_curve: !self.no_curve,
            seed: session.seed,
        };
        let has_adapter_node = session.adapter().is_some_and(|adapter| adapter.kind() != AdapterKind::Lora);
        let draft = session.draft("circuit", &self)?.noting(has_adapter_node.then(|| mib::ADAPTER_NOTE.to_owned()));
        given.job(draft.writing(&[mib::FILE]), move |subject, given| {
            let (outcome, file) = run(subject, given, &settings)?;
            let edges = settings.edges.unwrap_or(outcome.circuit.tested.taken);
            Ok(Product::of(&outcome)?.with_files(vec![(mib::FILE.into(), file)]).with_setting("edges", edges.into()))
        })
    }
}
