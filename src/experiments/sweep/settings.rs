//! The command `sweep`: its settings, its job, and the figures that sum it up.

use super::command::{Sweep, at_layer};
use super::search::TRIES;
use super::{Bracket, LAYERS_AROUND, Outcome, Verdict, page};
use crate::error::{require, setting, switch};
use crate::experiments::prelude::*;
use crate::experiments::{cutoff, train};
use crate::settings::List;
use crate::stats::Bound;

const MOST_RUNS: usize = 1000;

settings! {
    /// Layer sweep: train an adapter (LoRA) at each of several layers, to find where they stop working
    #[help("Each adapter gets the folder that `train` would give it, or a subfolder of any --out. Adapters that are \
        done are never trained again, even with --force, so a sweep can be run again with more layers or seeds.\n\n\
        Example:\n  chainprobe sweep --model smollm2-135m --bisect --max-depth 4 --steps 400 --lr 3e-3 --kl 0")]
    pub struct Settings {
        /// The layers to train an adapter at. With `--loop`, the looped blocks move to start at each layer
        #[rules(usually("five, around the measured cutoff"))]
        pub layers: Option<List>,
        /// Bisect from the predicted cutoff to find the last layer that works, on the first seed. Then train
        /// that layer, and the next one tested, on the other seeds
        #[rules(excludes(&["layers"]))]
        pub bisect: bool,
        /// The seeds to train each layer with, as a list: 0,1 or 0-2
        #[rules(usually(format_args!("{}, and with {} the next one too", setting("seed"), switch("bisect"))))]
        pub seeds: Option<List>,
        #[rules(without(&["layer", "init", "no_eval"]))]
        pub training: train::Settings,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "sweep";
    const TITLE: &'static str = "Placement sweep";
    type Outcome = Outcome;
    type Verdict = Verdict;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        let train::Settings { layer, init, no_eval, .. } = &self.training;
        require!(
            layer.is_none() && init.is_none() && !no_eval,
            "a sweep's training takes no `layer`, `init` or `no_eval`"
        );
        let session = Session::training(caller, &mut self.training, None)?;
        let shape = session.checkpoint.architecture();
        self.training.settle_adapter(shape, None)?;
        let highest = self.layers.as_ref().and_then(|layers| layers.0.last().copied()).unwrap_or(0);
        let last = at_layer(&self.training, highest);
        last.tested_shape(shape).and_then(|_| last.new_adapter(shape, highest))?;
        let seed = self.training.common.seed as usize;
        let usual_seeds = if self.bisect { vec![seed, seed.wrapping_add(1)] } else { vec![seed] };
        let seeds = self.seeds.get_or_insert(List(usual_seeds)).0.clone();
        let count = self.adapters();
        require!(
            count <= MOST_RUNS,
            "{} and {} make {count} adapters, over the limit of {MOST_RUNS}",
            setting("layers"),
            setting("seeds")
        );
        let inputs = self.training.resolve(&session)?;
        require!(
            !inputs.is_tested_on_questions(),
            "a sweep compares reach, which written answers do not give; run `train` at each layer, as the recipe paper-musique does"
        );
        require!(
            inputs.tested().iter().any(|program| program.depth.is_some()),
            "a sweep compares reach, so its test needs examples that have a `depth`; `train` needs none"
        );
        require!(
            inputs.tested().iter().any(|program| program.depth > Some(1)),
            "a sweep takes depth 1 as passed, so {} needs a greater one",
            setting("depths")
        );

        let job = inputs.add_to(session.job(&self)?)?;
        let sweep = Sweep { session, layers: self.layers, bisect: self.bisect, seeds, settings: self.training };
        let checked = sweep.clone();
        let job = job.whole_if(move |saved, _, parts| checked.has_parts(saved, parts));
        job.with_work(move |workspace| sweep.run(workspace.parts))
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Cost::Tokens(
            cutoff::settings::tokens(&self.training.source.wording(), None, workload.blocks)
                + self.adapters() as f64 * self.training.tokens(),
        )
    }

    fn judge(&self, _: &Saved, outcome: &Outcome) -> Verdict {
        outcome.verdict(self.training.source.chains)
    }

    fn headlines(outcome: &Outcome, verdict: &Verdict) -> Vec<Headline> {
        let last_working = outcome.bracket.map(|Bracket { last_working, first_failing }| {
            Headline::new("last working layer", last_working as f64)
                .bounded(first_failing.is_none().then_some(Bound::Lower))
                .remarking(first_failing.map(|layer| format!("fails at {layer}")))
                .noting(verdict.may_be_guessing || verdict.rests_on_noise, "the gain may be noise or guessing")
                .noting(outcome.confirmed() == Some(false), "the seeds disagree")
        });
        let best = outcome.layers.iter().max_by(|a, b| a.reach.total_cmp(&b.reach)).map(|best| {
            Headline::new("best gain in reach", best.reach - outcome.frozen_reach)
                .bounded(best.runs.iter().find_map(|run| run.bound))
                .noting(outcome.bracket.is_none(), "no layer works")
                .noting(verdict.has_no_room, "the depths tested leave no room to gain")
        });
        last_working.into_iter().chain(best).collect()
    }

    fn page(&self, saved: &Saved, outcome: &Outcome, verdict: &Verdict) -> Page {
        page::page(self, saved, outcome, verdict)
    }
}

impl Settings {
    /// The most adapters that the sweep trains.
    pub(crate) fn adapters(&self) -> usize {
        if self.bisect {
            return TRIES + 2 * self.seeds.as_ref().map_or(1, |seeds| seeds.0.len().saturating_sub(1));
        }
        let layers = self.layers.as_ref().map_or(LAYERS_AROUND, |layers| layers.0.len());
        layers * self.seeds.as_ref().map_or(1, |seeds| seeds.0.len())
    }
}
