//! What to read from a batch's runs, and the results.

use std::any::Any;
use std::marker::PhantomData;

use candle_core::Tensor;

use super::{Batch, Run, Score, Site};
use crate::Result;
use crate::checkpoint::Architecture;
use crate::error::{input, require};

/// A handle to one value in a batch's [`Results`].
#[derive(Debug)]
pub struct Read<T> {
    pub(super) batch: u32,
    pub(super) slot: usize,
    value: PhantomData<fn() -> T>,
}

impl<T> Clone for Read<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Read<T> {}

/// What the model expects after a position.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Prediction {
    /// The log-probability of each token that was asked about.
    pub logprobs: Vec<f32>,
    /// The likeliest token of the whole vocabulary.
    pub top: u32,
}

/// An activation that stays on the device.
pub struct Held {
    /// The index of the activation's first row, among all the rows that its [`Results`] hold.
    pub first_row: u32,
}

pub(super) struct Request {
    /// The request's index in the results.
    pub slot: usize,
    pub site: Site,
    pub rows: Vec<u32>,
    pub wanted: Wanted,
}

pub(super) enum Wanted {
    Activation,
    Held,
    /// Attention weights, or their gradients, padded to this many keys.
    Pattern {
        keys: usize,
        /// Whether the heads have an axis of their own.
        by_head: bool,
    },
    Prediction(Vec<u32>),
    Logits(Vec<u32>),
}

impl Request {
    pub fn bytes(&self, architecture: &Architecture) -> usize {
        let numbers = match &self.wanted {
            Wanted::Activation | Wanted::Held => self.site.width(architecture),
            Wanted::Pattern { keys, .. } => self.site.width(architecture) * keys,
            Wanted::Prediction(tokens) | Wanted::Logits(tokens) => tokens.len(),
        };
        4 * self.rows.len() * numbers
    }
}

impl Batch {
    /// Asks for an activation, after the run's edits at that site: f32 on the CPU, `[positions, width]`.
    pub fn record(&mut self, run: Run, site: Site, positions: impl IntoIterator<Item = usize>) -> Result<Read<Tensor>> {
        self.request(run, site, positions, self.activation(run, site)?)
    }

    pub(super) fn activation(&self, run: Run, site: Site) -> Result<Wanted> {
        Ok(match site {
            Site::Pattern(_) => Wanted::Pattern { keys: self.length(run)?, by_head: false },
            _ => Wanted::Activation,
        })
    }

    /// As [`Batch::record`], but the activation stays on the device, for [`Model::held_grams`](super::Model::held_grams).
    #[doc(hidden)]
    pub fn hold(&mut self, run: Run, site: Site, positions: impl IntoIterator<Item = usize>) -> Result<Read<Held>> {
        self.request(run, site, positions, Wanted::Held)
    }

    /// Asks for a block's attention weights from some positions: f32 on the CPU, `[positions, heads, run's length]`.
    pub fn attention(
        &mut self,
        run: Run,
        block: usize,
        positions: impl IntoIterator<Item = usize>,
    ) -> Result<Read<Tensor>> {
        self.request(run, Site::Pattern(block), positions, Wanted::Pattern { keys: self.length(run)?, by_head: true })
    }

    /// Asks for the log-probabilities of some tokens after a position, and for the top token.
    pub fn predict(&mut self, run: Run, position: usize, tokens: &[u32]) -> Result<Read<Prediction>> {
        self.check_tokens(tokens)?;
        self.request(run, Site::Resid(self.architecture.layers), [position], Wanted::Prediction(tokens.to_vec()))
    }

    /// Asks for the logits of some tokens after a position. Their differences are those of the log-probabilities,
    /// and they cost one row of the output head each, where [`Batch::predict`] costs all of it.
    pub fn logits(&mut self, run: Run, position: usize, tokens: &[u32]) -> Result<Read<Vec<f32>>> {
        self.check_tokens(tokens)?;
        self.request(run, Site::Resid(self.architecture.layers), [position], Wanted::Logits(tokens.to_vec()))
    }

    fn request<T>(
        &mut self,
        run: Run,
        site: Site,
        positions: impl IntoIterator<Item = usize>,
        wanted: Wanted,
    ) -> Result<Read<T>> {
        let rows = self.rows_to_read(run, site, &positions.into_iter().collect::<Vec<_>>())?;
        let read = self.new_read();
        let request = Request { slot: read.slot, site, rows, wanted };
        self.footprint.add_read(&request, &self.architecture);
        self.requests.push(request);
        Ok(read)
    }

    pub(super) fn rows_to_read(&self, run: Run, site: Site, positions: &[usize]) -> Result<Vec<u32>> {
        site.check(&self.architecture)?;
        require!(!positions.is_empty(), "a read needs at least one position");
        self.rows_at(run, positions)
    }

    pub(super) fn new_read<T>(&mut self) -> Read<T> {
        self.slots += 1;
        Read { batch: self.id, slot: self.slots - 1, value: PhantomData }
    }
}

/// The values that a batch asked for.
pub struct Results {
    batch: u32,
    values: Vec<Option<Box<dyn Any + Send + Sync>>>,
    /// The rows of every [`Held`], in order.
    pub(super) held: Vec<Tensor>,
}

impl Results {
    pub(super) fn new(batch: &Batch) -> Self {
        Self { batch: batch.id, values: (0..batch.slots).map(|_| None).collect(), held: Vec::new() }
    }

    pub(super) fn set(&mut self, slot: usize, value: impl Any + Send + Sync) {
        self.values[slot] = Some(Box::new(value));
    }

    pub(super) fn scores(&self) -> impl Iterator<Item = &Score> {
        self.values.iter().flatten().filter_map(|value| value.downcast_ref())
    }

    /// As [`Results::get`], but removes the tensor from the results.
    #[doc(hidden)]
    pub fn take(&mut self, read: Read<Tensor>) -> Result<Tensor> {
        let tensor = self.get(read)?.clone();
        self.values[read.slot] = None;
        Ok(tensor)
    }

    /// The value of a read.
    pub fn get<T: 'static>(&self, read: Read<T>) -> Result<&T> {
        let value = self.values.get(read.slot).filter(|_| read.batch == self.batch);
        (value.and_then(|value| value.as_ref()?.downcast_ref()))
            .ok_or_else(|| input!("these results do not hold that read: it is of another batch, or another layer"))
    }
}
