//! The model under study, and how an experiment's work is fed to it in resumable pieces.

use std::cell::OnceCell;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checkpoint::{Architecture, Tokenizer};
use crate::engine::{Adapter, AdapterKind, Batch, Edit, Model, Results, Run};
use crate::error::input;
use crate::settings::Settings;
use crate::{Error, Progress, Result, Silent};

/// A batch, and for each of its items what turns the results into that item's output.
struct Filled<F> {
    batch: Batch,
    pending: Vec<F>,
}

/// Keeps finished pieces of work, so that an interrupted experiment need not repeat them.
pub(crate) trait Journal {
    fn get(&self, key: &str) -> Option<Vec<u8>>;
    fn put(&self, key: &str, value: &[u8]) -> Result<()>;
}

impl Journal for Silent {
    fn get(&self, _: &str) -> Option<Vec<u8>> {
        None
    }

    fn put(&self, _: &str, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// A model, with an adapter if it is studied with one.
#[derive(Clone)]
pub struct Subject<'a> {
    pub(crate) model: &'a Model,
    /// The adapter, with the edit that applies it.
    adapter: Option<(Arc<Adapter>, Edit)>,
    /// Further edits, which act on every prompt after the adapter.
    edits: Vec<Edit>,
    pub(crate) progress: &'a dyn Progress,
    journal: &'a dyn Journal,
    /// Whether a command built this subject from its settings, rather than a user of the library.
    is_of_command: bool,
}

impl<'a> Subject<'a> {
    /// A subject with no adapter: the frozen model.
    pub fn new(model: &'a Model) -> Self {
        Self { model, adapter: None, edits: Vec::new(), progress: &Silent, journal: &Silent, is_of_command: false }
    }

    /// Measures the model with an adapter in place.
    pub fn with_adapter(self, adapter: &Adapter) -> Self {
        Self { adapter: Some((Arc::new(adapter.clone()), Edit::adapt(adapter))), ..self }
    }

    pub(crate) fn with_edits(self, edits: Vec<Edit>) -> Self {
        Self { edits, ..self }
    }

    /// Reports progress as experiments run.
    pub fn with_progress(self, progress: &'a dyn Progress) -> Self {
        Self { progress, ..self }
    }

    /// The subject of a command, which keeps its unfinished work in a journal.
    pub(crate) fn in_command(self, journal: &'a dyn Journal) -> Self {
        Self { journal, is_of_command: true, ..self }
    }

    pub(crate) fn without_journal(&self) -> Self {
        Self { journal: &Silent, ..self.clone() }
    }

    /// Checks the settings that a library's user gives to an experiment's `run`, which is handed its model and prompts
    /// and reads only the settings named in `read`. Ignoring any other would give a plausible wrong number.
    pub(crate) fn accept(&self, settings: &impl Settings, read: &str) -> Result<()> {
        if self.is_of_command {
            return Ok(());
        }
        let changed = crate::settings::changed(settings);
        if let Some(unread) = changed.iter().find(|name| read.split(' ').all(|own| own != **name)) {
            let way_out = "give it to the `Subject` or the prompts, or run the settings with `Experiment::run`";
            return Err(input!(
                "{} is not read by this function with these inputs; {way_out}",
                crate::error::setting(unread)
            ));
        }
        crate::settings::check_values(settings)
    }

    /// This subject on another model, such as a looped one.
    pub(crate) fn on(self, model: &'a Model) -> Self {
        Self { model, ..self }
    }

    /// This subject without its adapter. Any loop stays, so the layers are the same.
    pub(crate) fn without_adapter(&self) -> Self {
        Self { adapter: None, ..self.clone() }
    }

    /// This subject without its adapter or edits, and with no band of blocks run again.
    pub(crate) fn frozen(&self) -> Self {
        self.without_adapter().with_edits(Vec::new()).on(self.model.unlooped())
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.adapter.is_none() && self.shape().band().is_none()
    }

    /// The first layer that the adapter changes, or layer N if it is a loop's adapter and the loop never repeats.
    pub(crate) fn adapter_layer(&self) -> Option<usize> {
        let layers = self.adapter()?.layers_in(self.shape());
        Some(layers.first().copied().unwrap_or(self.shape().layers))
    }

    /// The layers at which the adapter edits the residual stream.
    pub(crate) fn edited_streams(&self) -> Vec<usize> {
        let on_stream = self.adapter().filter(|adapter| adapter.kind() != AdapterKind::Lora);
        on_stream.map_or(Vec::new(), |adapter| adapter.layers_in(self.shape()))
    }

    pub(crate) fn adapter(&self) -> Option<&Adapter> {
        self.adapter.as_ref().map(|(adapter, _)| &**adapter)
    }

    pub(crate) fn tokenizer(&self) -> &'a Tokenizer {
        self.model.tokenizer()
    }

    pub(crate) fn shape(&self) -> &'a Architecture {
        self.model.architecture()
    }

    /// A run on some tokens, with the adapter and the edits if there are any.
    pub(crate) fn prompt(&self, batch: &mut Batch, tokens: &[u32]) -> Result<Run> {
        let frozen = batch.prompt(tokens)?;
        let adapted = self.adapter.as_ref().map_or(Ok(frozen), |(_, edit)| batch.branch(frozen, [edit.clone()]))?;
        if self.edits.is_empty() { Ok(adapted) } else { batch.branch(adapted, self.edits.iter().cloned()) }
    }

    /// Runs a batch, and reports its progress as that of the whole current task.
    pub(crate) fn run(&self, batch: &Batch) -> Result<Results> {
        self.model.run_reporting(batch, &|fraction| self.progress.proceed(fraction))
    }

    pub(crate) fn recall<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_slice(&self.journal.get(key)?).ok()
    }

    pub(crate) fn remember(&self, key: &str, value: &impl Serialize) -> Result<()> {
        self.model.check_files()?;
        self.journal.put(key, &serde_json::to_vec(value).map_err(Error::failure)?)
    }

    /// As [`Subject::recall`], for more numbers than JSON should hold.
    pub(crate) fn recall_numbers(&self, key: &str) -> Option<Vec<f32>> {
        Some(self.journal.get(key)?.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
    }

    pub(crate) fn remember_numbers(&self, key: &str, numbers: impl Iterator<Item = f32>) -> Result<()> {
        self.model.check_files()?;
        self.journal.put(key, &numbers.flat_map(f32::to_le_bytes).collect::<Vec<u8>>())
    }

    /// Does a piece of work, unless the journal has its output.
    pub(crate) fn once<T: Serialize + DeserializeOwned>(
        &self,
        key: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(output) = self.recall(key) {
            return Ok(output);
        }
        let output = work()?;
        self.remember(key, &output)?;
        Ok(output)
    }

    /// Measures each item. `ask` adds an item's runs to a batch, and returns what turns their results into its output.
    ///
    /// Items share a batch until it fills a pass, and each batch's outputs are journalled under `task`, which must
    /// therefore differ from the experiment's other tasks. `cost` is an item's relative size. The costliest item is
    /// tried against the memory budget before any runs.
    pub(crate) fn measure<'i, I, O, F>(
        &self,
        task: &str,
        items: &'i [I],
        cost: impl Fn(&I) -> usize,
        ask: impl Fn(&mut Batch, &'i I) -> Result<F>,
    ) -> Result<Vec<O>>
    where
        O: Serialize + DeserializeOwned,
        F: FnOnce(&Results) -> Result<O>,
    {
        self.progress.begin(task);
        if let [_, _, ..] = items
            && let Some(costliest) = items.iter().max_by_key(|item| cost(item))
        {
            let mut alone = self.model.batch();
            ask(&mut alone, costliest)?;
            self.model.check_fits(&alone)?;
        }
        let cost_of = |items: &[I]| items.iter().map(&cost).sum::<usize>() as f64;
        let total = cost_of(items);
        let mut done = 0.0;
        let mut outputs = Vec::new();
        let mut next = OnceCell::new();
        while outputs.len() < items.len() {
            let (rest, filled_ahead) = (&items[outputs.len()..], next.take());
            let piece: Vec<O> = self.once(&format!("{task} from {}", outputs.len()), || {
                let filled = filled_ahead.unwrap_or_else(|| self.fill(rest, &ask))?;
                let (own, later) = rest.split_at(filled.pending.len());
                let size = cost_of(own);
                let report = |fraction: f64| self.progress.proceed((done + fraction * size) / total);
                self.run_filling_next(filled, &report, later, &ask, &next)
            })?;
            done += cost_of(&rest[..piece.len()]);
            outputs.extend(piece);
        }
        Ok(outputs)
    }

    /// Runs items in as few batches as fit, as [`Subject::measure`] does, but keeps no journal. `done` is told, within each
    /// batch, how many items are finished.
    pub(crate) fn in_batches<'i, I, O, F: FnOnce(&Results) -> Result<O>>(
        &self,
        items: &'i [I],
        done: &dyn Fn(f64) -> Result<()>,
        ask: impl Fn(&mut Batch, &'i I) -> Result<F>,
    ) -> Result<Vec<O>> {
        let mut outputs = Vec::new();
        let mut next = OnceCell::new();
        while outputs.len() < items.len() {
            let rest = &items[outputs.len()..];
            let filled = next.take().unwrap_or_else(|| self.fill(rest, &ask))?;
            let (own, later) = rest.split_at(filled.pending.len());
            let report = |fraction: f64| done(outputs.len() as f64 + fraction * own.len() as f64);
            let piece = self.run_filling_next(filled, &report, later, &ask, &next)?;
            outputs.extend(piece);
        }
        Ok(outputs)
    }

    /// Runs a batch and gives its items' outputs. On a GPU, it meanwhile fills `next` from the `later` items.
    fn run_filling_next<'i, I, O, F: FnOnce(&Results) -> Result<O>>(
        &self,
        Filled { batch, pending }: Filled<F>,
        report: &dyn Fn(f64) -> Result<()>,
        later: &'i [I],
        ask: impl Fn(&mut Batch, &'i I) -> Result<F>,
        next: &OnceCell<Result<Filled<F>>>,
    ) -> Result<Vec<O>> {
        let results = self.model.run_reporting(&batch, &|fraction: f64| {
            // The host runs ahead of a GPU. With half of a batch queued, it has time to fill the next.
            if self.model.is_on_gpu() && fraction >= 0.5 && !later.is_empty() {
                next.get_or_init(|| self.fill(later, &ask));
            }
            report(fraction)
        })?;
        pending.into_iter().map(|finish| finish(&results)).collect()
    }

    /// As [`Subject::measure`], with each item's output for the subject and then, if it has an adapter, for the frozen
    /// model. The two share a batch unless the subject loops.
    pub(crate) fn measure_beside_frozen<'i, I, O, F>(
        &self,
        task: &str,
        items: &'i [I],
        cost: impl Fn(&I) -> usize,
        ask: impl Fn(&Self, &mut Batch, &'i I) -> Result<F>,
    ) -> Result<Vec<Vec<O>>>
    where
        O: Serialize + DeserializeOwned,
        F: FnOnce(&Results) -> Result<O>,
    {
        let together = |task: &str, sides: &[&Self]| {
            sides[0].measure(task, items, &cost, |batch, item| {
                let asked = sides.iter().map(|side| ask(side, batch, item)).collect::<Result<Vec<F>>>()?;
                Ok(move |results: &Results| asked.into_iter().map(|finish| finish(results)).collect::<Result<Vec<O>>>())
            })
        };
        let frozen = self.frozen();
        match (&self.adapter, self.shape().band()) {
            (None, _) => together(task, &[self]),
            (Some(_), None) => together(task, &[self, &frozen]),
            (Some(_), Some(_)) => {
                let mut outputs = together(task, &[self])?;
                let of_frozen = together(&format!("{task}, frozen"), &[&frozen])?;
                outputs.iter_mut().zip(of_frozen).for_each(|(own, frozen)| own.extend(frozen));
                Ok(outputs)
            }
        }
    }

    /// Adds items to a new batch, until one more of 1.5 times the last one's size would not fit in a forward pass.
    fn fill<'i, I, F>(&self, items: &'i [I], ask: impl Fn(&mut Batch, &'i I) -> Result<F>) -> Result<Filled<F>> {
        let (mut batch, mut pending) = (self.model.batch(), Vec::new());
        for item in items {
            let before = self.model.fill(&batch);
            pending.push(ask(&mut batch, item)?);
            let after = self.model.fill(&batch);
            if after + 1.5 * (after - before) > 1.0 {
                break;
            }
        }
        Ok(Filled { batch, pending })
    }
}
