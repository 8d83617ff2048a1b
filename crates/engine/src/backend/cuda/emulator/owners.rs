//! Which emulated card a tensor is on, although all are in the CPU's memory.
//!
//! A card's own tensors are candle variables, so that candle records what every later tensor was computed from. A tensor is
//! on the cards of the variables behind it. If those are two, a real operation would have failed on its way.

use std::collections::{BTreeSet, HashMap};
use std::sync::{LazyLock, Mutex, PoisonError};

use candle_core::{Tensor, TensorId, Var};

use crate::Result;
use crate::error::failure;

static OWNERS: LazyLock<Mutex<HashMap<TensorId, usize>>> = LazyLock::new(Mutex::default);

/// The cards whose memory a tensor was computed from. It is empty for a tensor that the host made.
pub(super) fn of(x: &Tensor) -> BTreeSet<usize> {
    let sources = x.sorted_nodes();
    let owners = OWNERS.lock().unwrap_or_else(PoisonError::into_inner);
    sources.iter().filter_map(|source| owners.get(&source.id()).copied()).collect()
}

/// A copy of a tensor that belongs to a card.
pub(super) fn give(x: &Tensor, card: usize) -> Result<Tensor> {
    if of(x).len() > 1 {
        return Err(failure!("{x:?} was computed from the memory of two cards"));
    }
    let own = Var::from_tensor(&x.detach())?.into_inner();
    OWNERS.lock().unwrap_or_else(PoisonError::into_inner).insert(own.id(), card);
    Ok(own)
}
