//! The command `patch`: its settings, its job, and the figures that sum it up.

use serde::{Deserialize, Serialize};

use super::{By, Direction, Layout, Method, Outcome, PatchSite, Verdict, by_feature, by_span, page, run};
use crate::checkpoint::{Architecture, Tokenizer};
use crate::engine::SiteKind;
use crate::error::{input, require, set_to, setting};
use crate::experiments::pairs::{PairSettings, TokenizedPairs};
use crate::experiments::prelude::*;
use crate::experiments::restore::Patching;
use crate::experiments::{DictionarySettings, MarginKind};
use crate::settings::{DirectionFile, List, TableFile, changed, choices, distinct};
use crate::tasks::SpanList;

const USUAL_CHECKS: usize = 10;

/// The settings that are for a grid by token, head or neuron alone.
const OF_TOKENS: &[&str] = &["by", "method", "check"];
/// Those, and the settings that are for pairs.
const OF_PAIRS: &[&str] =
    &["by", "method", "check", "pairs", "clean", "corrupt", "answer", "foil", "uneven", "direction", "metric"];

/// The settings that the patching of features does not read.
const NOT_OF_FEATURES: &[&str] = &["by", "positions", "layers", "window", "along", "programs"];

choices!(By, Method);

/// What the command `patch` saves, as an outcome or as a verdict.
#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged, expecting = "it lacks the effects of patching")]
pub enum Variant<F, S, T> {
    /// With the setting `dictionary`.
    ByFeature(F),
    /// With any of the settings `positions`, `layers`, `window`, `along` and `programs`.
    BySpan(S),
    /// Otherwise: by token, head or neuron.
    ByToken(T),
}

impl Variant<by_feature::Outcome, by_span::Outcome, Outcome> {
    /// The pooled effects of the first kind of site: see [`Outcome::pooled`] and [`by_span::Grid::pooled`].
    /// Features have no grid, so for them it is empty.
    pub fn pooled(&self) -> &[Vec<Option<f64>>] {
        match self {
            Self::ByFeature(_) => &[],
            Self::BySpan(outcome) => &outcome.first.pooled,
            Self::ByToken(outcome) => outcome.pooled(),
        }
    }
}

settings! {
    /// Activation patching, attribution patching and causal tracing: which activations carry the answer?
    #[help("Example:\n  chainprobe patch --model gpt2 --clean 'The capital of France is' --corrupt 'The capital of Italy is' \
        --answer Paris --foil Rome\n  chainprobe patch --model gpt2 --programs facts.csv --noise 3 --site resid,mlp,attn")]
    pub struct Settings {
        pub pairs: PairSettings,
        /// The kind of activation (hook point) to patch, or several with commas
        #[rules(commas, stored_as_text)]
        pub site: Vec<PatchSite> = vec![SiteKind::Resid.into()],
        /// How much of the activation each run patches
        #[rules(usually("head for a site that has heads, and otherwise token"))]
        pub by: Option<By>,
        /// Which prompt is run and patched: restore is denoising, and corrupt is noising
        pub direction: Direction,
        /// How effects are computed: gradient is attribution patching
        pub method: Method,
        /// With `--method gradient`, how many of the largest estimates of each site are patched exactly
        #[rules(within(0, 10_000))]
        pub check: usize = USUAL_CHECKS,
        /// How the answer is compared with the foil (the wrong answer)
        pub metric: MarginKind,
        /// Patch only these spans, each on its own: positions such as 3 or -1, last, changed, or a column such as subject:last
        #[rules(excludes(OF_TOKENS), usually("every token; with --layers, --window or --along, changed:last,last"))]
        pub positions: Option<SpanList>,
        /// Patch spans only at these layers: 1,2,4 or 1-6 or 14:23
        #[rules(excludes(OF_TOKENS), usually("all"))]
        pub layers: Option<List>,
        /// Patch this many blocks around each layer together, at a site that is not the residual stream
        #[rules(excludes(OF_TOKENS), within(1, 1000), usually("1; in causal tracing, a fifth of the blocks"))]
        pub window: Option<usize>,
        /// Patch only along these directions, beside as many random ones: a probe's or a subspace's, an adapter, or a tensor
        #[rules(excludes(&["by", "method", "check", "window"]))]
        pub along: Option<DirectionFile>,
        /// Causal tracing, in place of pairs: a table with `prompt`, `subject` and `answer`, or CounterFact's file
        #[rules(excludes(OF_PAIRS))]
        pub programs: Option<TableFile>,
        /// The deviation of the noise on the subject's embeddings, in deviations of the embedding matrix's entries
        #[rules(needs(&["programs"]), positive, usually("3"))]
        pub noise: Option<f64>,
        /// How many times the noise is drawn for each prompt
        #[rules(needs(&["programs"]), within(1, 1000), usually("10"))]
        pub draws: Option<usize>,
        /// Trace only this many prompts, from the first
        #[rules(needs(&["programs"]), within(1, 100_000), usually("all"))]
        pub n: Option<usize>,
        #[rules(reword("features", "The dictionary's features to patch, or else all that differ: 5,17"))]
        pub dictionary: DictionarySettings,
        pub measuring: Measuring,
    }
}

impl Experiment for Settings {
    const KIND: &'static str = "patch";
    const TITLE: &'static str = "Patching";
    type Outcome = Variant<by_feature::Outcome, by_span::Outcome, Outcome>;
    type Verdict = Variant<by_feature::Verdict, by_span::Verdict, Verdict>;

    fn prepare(mut self, caller: &Caller) -> Result<Job> {
        if self.dictionary.dictionary.is_some() || self.site.contains(&PatchSite::Feature) {
            return self.of_features(caller);
        }
        let Self { positions, layers, window, along, programs, .. } = &self;
        if positions.is_some() || layers.is_some() || window.is_some() || along.is_some() || programs.is_some() {
            return by_span::prepare(self, caller);
        }
        let written = self.pairs.read()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        let given = TokenizedPairs::in_session(&session, written, self.pairs.uneven)?;
        self.layouts(&given, session.checkpoint.tokenizer(), session.checkpoint.architecture())?;
        given.job(session.job(&self)?, move |subject, given| Product::of(&run(subject, given, &self)?))
    }

    fn cost(&self, workload: &Workload) -> Cost {
        Cost::Tokens(50.0 * workload.blocks * workload.pairs)
    }

    fn judge(&self, saved: &Saved, outcome: &Self::Outcome) -> Self::Verdict {
        match outcome {
            Variant::ByFeature(outcome) => Variant::ByFeature(outcome.verdict(saved.run.dtype)),
            Variant::BySpan(outcome) => Variant::BySpan(outcome.verdict(saved.run.dtype)),
            Variant::ByToken(outcome) => Variant::ByToken(outcome.verdict(saved.run.dtype)),
        }
    }

    fn headlines(outcome: &Self::Outcome, verdict: &Self::Verdict) -> Vec<Headline> {
        match (outcome, verdict) {
            (Variant::ByFeature(outcome), Variant::ByFeature(verdict)) => outcome.headlines(verdict),
            (Variant::BySpan(outcome), Variant::BySpan(verdict)) => outcome.headlines(verdict),
            (Variant::ByToken(outcome), Variant::ByToken(verdict)) => {
                let change = Headline::of(outcome.metric.change(), verdict.pairs.size);
                let effects = [outcome].into_iter().chain(&outcome.others).filter_map(Outcome::headline);
                [change].into_iter().chain(effects).map(|own| verdict.pairs.qualify(own)).collect()
            }
            _ => Vec::new(),
        }
    }

    fn page(&self, saved: &Saved, outcome: &Self::Outcome, verdict: &Self::Verdict) -> Page {
        match (outcome, verdict) {
            (Variant::ByFeature(outcome), Variant::ByFeature(verdict)) => {
                by_feature::page::page(saved, outcome, verdict)
            }
            (Variant::BySpan(outcome), Variant::BySpan(verdict)) => by_span::page::page(saved, outcome, verdict),
            (Variant::ByToken(outcome), Variant::ByToken(verdict)) => page::page(saved, outcome, verdict),
            _ => Page::default(),
        }
    }
}

impl Settings {
    fn of_features(mut self, caller: &Caller) -> Result<Job> {
        if let Some(other) = changed(&self).iter().find(|name| NOT_OF_FEATURES.contains(name)) {
            return Err(input!("{} cannot be given with features", setting(other)));
        }
        let is_alone = self.site == [PatchSite::Feature] || self.site == Self::default().site;
        require!(is_alone, "features are patched by themselves; give only {}", set_to("site", "feature"));
        self.site = vec![PatchSite::Feature];
        let written = self.pairs.read()?;
        let session = Session::patching(caller, &mut self.measuring)?;
        let features = self.dictionary.read(&session)?;
        let features =
            features.ok_or_else(|| input!("{} needs {}", set_to("site", "feature"), setting("dictionary")))?;
        let given = TokenizedPairs::in_session(&session, written, self.pairs.uneven)?;
        self.check_method(&given, session.checkpoint.tokenizer())?;
        let job = session.job(&self)?.with_dictionary(Some(&features))?;
        given.job(job, move |subject, given| Product::of(&by_feature::run(subject, given, &features, &self)?))
    }

    fn check_method(&self, pairs: &TokenizedPairs, tokenizer: &Tokenizer) -> Result<()> {
        if self.method == Method::Gradient {
            return pairs.require_one_token(set_to("method", "gradient"), tokenizer);
        }
        require!(self.check == USUAL_CHECKS, "{} is for {}", setting("check"), set_to("method", "gradient"));
        Ok(())
    }

    /// The kinds of activation that are patched, each once.
    pub(super) fn kinds(&self) -> Result<Vec<SiteKind>> {
        let kind = |site: PatchSite| match site {
            PatchSite::Activation(kind) => Ok(kind),
            PatchSite::Feature => Err(input!("features are patched by running the settings with `Experiment::run`")),
        };
        distinct(self.site.clone()).into_iter().map(kind).collect()
    }

    /// The grid of each kind of site. It also checks that the method suits the pairs.
    pub(super) fn layouts(
        &self,
        pairs: &TokenizedPairs,
        tokenizer: &Tokenizer,
        shape: &Architecture,
    ) -> Result<Vec<Layout>> {
        self.check_method(pairs, tokenizer)?;
        self.kinds()?.into_iter().map(|site| Layout::new(site, self.by, shape, pairs)).collect()
    }

    pub(super) fn patching(&self) -> Patching {
        Patching { direction: self.direction, metric: self.metric }
    }
}
