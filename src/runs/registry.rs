//! Every experiment that has a result of its own. A line here makes one a command, a recipe's step and a name in the library.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use clap::{CommandFactory, Parser, Subcommand};

use crate::Result;
use crate::error::input;
use crate::experiments::setup::{Caller, Experiment, Flags, Job};
use crate::experiments::{
    ablate, answer, attention, circuit, cutoff, generate, lens, logits, patch, paths, probe, reach, record, relay,
    strides, sweep, trace, train,
};
use crate::lab::settings as lab;

macro_rules! experiments {
    ($group:ident { $($(#[$about:meta])* $name:ident($settings:ty),)* }) => {
        #[derive(Subcommand, Clone)]
        pub(crate) enum $group {
            $($(#[$about])* $name(Box<$settings>),)*
        }

        impl Experiment for $group {
            fn prepare(self, caller: &Caller) -> Result<Job> {
                match self {
                    $(Self::$name(settings) => settings.prepare(caller),)*
                }
            }
        }
    };
}

experiments!(OnModel {
    /// How many lines does this model follow?
    Reach(reach::ReachSettings),
    /// Which is the last layer at which an adapter will work?
    #[command(visible_alias = "predict")]
    Cutoff(cutoff::CutoffSettings),
    /// Where is a root or a pointer held, layer by layer?
    Trace(trace::TraceSettings),
    /// Where is the difference between two prompts carried?
    Patch(patch::PatchSettings),
    /// What does each head look at?
    Attention(attention::AttentionSettings),
    /// Which parts write the answer?
    Logits(logits::LogitsSettings),
    /// Which heads feed these?
    Paths(paths::PathsSettings),
    /// Which edges are enough?
    Circuit(circuit::CircuitSettings),
    /// Does the answer need this attention, or these heads, MLPs or neurons?
    Ablate(ablate::AblateSettings),
    /// How far down the chain has each layer got?
    Relay(relay::RelaySettings),
    /// Which heads read how far up the chain?
    Strides(strides::StridesSettings),
    /// Which layer knows my label?
    Probe(probe::ProbeSettings),
    /// What would each layer answer?
    Lens(lens::LensSettings),
    /// What does it write, with and without an edit?
    Generate(generate::GenerateSettings),
    /// How many questions does it get right?
    Answer(answer::AnswerSettings),
    /// Save activations as safetensors, for other tools
    Record(record::RecordSettings),
    /// Train an adapter at one layer
    Train(train::TrainSettings),
    /// Where does the adapter really stop working?
    Sweep(sweep::SweepSettings),
});

experiments!(InLab {
    /// Train every weight of a small model, and save a Hugging Face checkpoint
    Train(lab::TrainSettings),
    /// Build a model from the parts of others
    Graft(lab::GraftSettings),
    /// Statistics of any model's matrices, and of a lab model's attention
    Inspect(lab::InspectSettings),
    /// Find the heads that a model's task needs, and test them in a descendant
    Prune(lab::PruneSettings),
    /// Sample passages from a pretrained model, as a stand-in for a corpus
    Corpus(lab::CorpusSettings),
});

/// The settings of any experiment.
#[derive(Parser, Clone)]
#[command(name = "chainprobe")]
pub(crate) enum AnyExperiment {
    #[command(flatten)]
    OnModel(OnModel),
    #[command(subcommand)]
    Lab(InLab),
}

impl Experiment for AnyExperiment {
    fn prepare(self, caller: &Caller) -> Result<Job> {
        match self {
            Self::OnModel(settings) => settings.prepare(caller),
            Self::Lab(settings) => settings.prepare(caller),
        }
    }
}

/// Each experiment's flags, by the kind of its result.
static FLAGS: LazyLock<BTreeMap<String, Flags>> = LazyLock::new(|| {
    let mut all = BTreeMap::new();
    for command in AnyExperiment::command().get_subcommands() {
        if !command.has_subcommands() {
            all.insert(command.get_name().to_owned(), Flags(command.clone()));
        }
        for inner in command.get_subcommands() {
            all.insert(format!("{}-{}", command.get_name(), inner.get_name()), Flags(inner.clone()));
        }
    }
    all
});

/// A kind of result's command, as it is typed.
pub(crate) fn typed(kind: &str) -> String {
    kind.replace('-', " ")
}

pub(crate) fn flags_of(kind: &str) -> Result<&'static Flags> {
    let known = || FLAGS.keys().map(|kind| typed(kind)).collect::<Vec<_>>().join(", ");
    FLAGS.get(kind).ok_or_else(|| input!("{:?} is not one of {}", typed(kind), known()))
}

impl AnyExperiment {
    /// `arguments` follow the command's name.
    pub fn from_arguments(kind: &str, arguments: &[String]) -> Result<Self, clap::Error> {
        let name = ["chainprobe"].into_iter().chain(kind.split('-'));
        Self::try_parse_from(name.chain(arguments.iter().map(String::as_str)))
    }
}

/// The parser's message without its usage.
pub(crate) fn first_paragraph(error: &clap::Error) -> String {
    let text = error.to_string();
    let first = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    first.split_whitespace().collect::<Vec<_>>().join(" ")
}
