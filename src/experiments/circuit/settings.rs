//! The command `circuit`: its settings, its job, and the figures that sum it up.

use super::{ENOUGH, Outcome, Verdict, check_pairs, mib, page, run};
use crate::engine::AdapterKind;
use crate::engine::edges::Graph;
use crate::experiments::MarginKind;
use crate::experiments::cost::PROMPT_TOKENS;
use crate::experiments::pairs::{PairSettings, TokenizedPairs};
use crate::experiments::prelude::*;

settings! {
    /// Circuit discovery by edge attribution patching (EAP-IG): which edges are enough?
    #[help("Example:\n  chainprobe circuit --model gpt2 --pairs pairs.csv --edges 300")]
    pub struct Settings {
        pub pairs: PairSettings,
        /// The number of integrated-gradients steps (EAP-IG); 0 is plain EAP
        #[rules(within(0, 1000))]
        pub steps: usize = 5,
        /// How many edges of largest absolute score to take, before pruning those on no path from input to logits
        #[rules(within(0, 1_000_000_000), usually(format_args!("the least size on the curve with a faithfulness of {ENOUGH}")))]
        pub edges: Option<usize>,
        /// Leave out the faithfulness curve. With `--edges`, its ten circuits are then not run
        pub no_curve: bool,
        /// How the answer is compared with the foil (the wrong answer)
        pub metric: MarginKind,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "circuit";
    const TITLE: &'static str = "Circuit";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let written = self.pairs.read()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        Graph::new(session.checkpoint.architecture(), Vec::new())?;
        let given = TokenizedPairs::in_session(&session, written, self.pairs.uneven)?;
        check_pairs(&given, session.checkpoint.tokenizer())?;
        let has_adapter_node = session.adapter().is_some_and(|adapter| adapter.kind() != AdapterKind::Lora);
        let is_hybrid = !session.checkpoint.architecture().delta_layers().is_empty();
        let job = session.job(&self)?.noting(has_adapter_node.then(mib::adapter_note));
        let job = job.noting(is_hybrid.then(mib::hybrid_note));
        given.job(job.writing(&[mib::FILE]), move |subject, given| {
            let (outcome, file) = run(subject, given, &self)?;
            let edges = self.edges.unwrap_or(outcome.circuit.tested.taken);
            Ok(Product::of(&outcome)?.with_files(vec![(mib::FILE.into(), file)]).with_setting("edges", edges.into()))
        })
    }

    fn cost(&self, workload: &Workload) -> Cost {
        let circuits = if self.no_curve && self.edges.is_some() { 1.0 } else { 11.0 };
        Cost::Tokens((4.0 + 3.0 * self.steps.max(1) as f64 + 3.0 * circuits) * PROMPT_TOKENS * workload.pairs)
    }

    fn judge(&self, saved: &Saved, outcome: &Outcome) -> Verdict {
        outcome.verdict(saved.run.dtype)
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let tested = &outcome.circuit.tested;
        let faithfulness = Headline::new("faithfulness", tested.faithfulness).within(tested.interval());
        let both = [faithfulness, Headline::new("edges in the circuit", tested.kept as f64)];
        both.map(|own| {
            verdict.pairs.qualify(own.noting(verdict.needs_all_edges, "no circuit short of the whole graph"))
        })
        .into()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(saved, outcome, verdict)
    }
}
