//! `lab graft`.

use clap::Args;
use serde::Serialize;

use super::{Bench, TaskFlags, open, reshaped};
use crate::cli::flags::Output;
use crate::cli::job::{Job, Product};
use crate::cli::values::not_negative;
use crate::cli::{Context, Done};
use crate::error::{input, require};
use crate::lab::graft::{self, Damage};
use crate::lab::net::{Net, Part, resize};
use crate::lab::tasks::Kind;
use crate::{Progress, Result};

#[derive(Args, Serialize)]
#[command(after_help = "Each part comes from a checkpoint, or is `random`. Norms are always fresh.\n\n\
    Example:\n  chainprobe lab graft --attention set-model --task haystack --out grafted")]
pub(super) struct Graft {
    /// The donor of the attention's weights and biases
    #[arg(long, value_name = "DIR", default_value = "random")]
    attention: String,
    /// The donor of the MLPs' weights and biases
    #[arg(long, value_name = "DIR", default_value = "random")]
    mlp: String,
    /// The donor of the embeddings and the output head, and so of the vocabulary
    #[arg(long, value_name = "DIR", default_value = "random")]
    embeddings: String,
    /// The task whose vocabulary random embeddings are for [default: the first donor's vocabulary]
    #[arg(long)]
    task: Option<Kind>,
    /// Add Gaussian noise of this deviation to the copied weights
    #[arg(long, value_name = "SIGMA", default_value_t = 0.0, value_parser = not_negative)]
    noise: f64,
    /// Shuffle the entries of each copied tensor
    #[arg(long)]
    shuffle: bool,
    /// Copied parts to replace by random weights of the same scale, tensor by tensor, with commas
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    redraw: Vec<Part>,
    #[command(flatten)]
    #[serde(flatten)]
    flags: TaskFlags,
    #[command(flatten)]
    #[serde(flatten)]
    output: Output,
}

impl Graft {
    pub fn run(mut self, context: &Context) -> Result<Done> {
        require!(
            self.task.is_none() || self.embeddings == "random",
            "--task is for random embeddings; those of a donor bring their vocabulary"
        );
        let TaskFlags { length, symbols, order, text, .. } = &self.flags;
        if self.task.is_none() && (length.or(*symbols).is_some() || order.is_some() || text.is_some()) {
            context.terminal.note("Note: without --task, the flags that describe a task have no effect.");
        }
        let task = self.task.map(|kind| self.flags.open(kind)).transpose()?;
        let text = task.as_ref().and_then(|task| task.text_digest.clone());
        let named = [(Part::Attention, &self.attention), (Part::Mlp, &self.mlp), (Part::Embeddings, &self.embeddings)];
        let opened = named
            .into_iter()
            .filter(|(_, name)| *name != "random")
            .map(|(part, name)| Ok((part, name.as_str(), open(name, context)?)));
        let opened = opened.collect::<Result<Vec<_>>>()?;
        let donors: Vec<(Part, &str, &Net)> = opened.iter().map(|(part, name, (net, _))| (*part, *name, net)).collect();
        let (first, seed) = (
            donors.first().ok_or_else(|| input!("a graft needs a donor: --attention, --mlp or --embeddings"))?.2,
            self.flags.seed,
        );
        let words = donors.iter().find(|(part, ..)| *part == Part::Embeddings).map_or(first, |donor| donor.2);
        let mut net = match &task {
            Some(task) => reshaped(first, task, None, seed)?,
            None => {
                let mut config = first.config.clone();
                resize(&mut config, words.architecture.vocabulary, words.architecture.context);
                Net::fresh(config, words.tokenizer.clone(), None, seed)?
            }
        };
        require!(
            self.redraw.iter().all(|part| donors.iter().any(|donor| donor.0 == *part)),
            "--redraw takes a part's scale from its donor, so it can name only parts that have one"
        );
        let damage = Damage { redraw: &self.redraw, shuffle: self.shuffle, noise: self.noise };
        let outcome = graft::graft(&mut net, &donors, damage, seed)?;

        let bench = Bench { context, id: None, layers: net.architecture.layers };
        let mut job = Job::new(&bench, "lab-graft", &self)?.depends("text", &text)?;
        for (setting, (part, _)) in ["attention", "mlp", "embeddings"].into_iter().zip(named) {
            let donor = opened.iter().find(|(own, ..)| *own == part);
            job = job.depends(setting, &donor.map(|(.., (_, fingerprint))| fingerprint))?;
        }
        job.compute(|folder| {
            Ok(Product::of(&outcome)?.with_files(net.files(task.map(|task| task.origin(&folder.digest, 0)))?))
        })
    }
}
