//! What a reader must know about the heads of a hybrid model, most of whose blocks have the gated delta rule.

use crate::figures::counted;
use crate::saved::{Hybrid, Saved};
use crate::tasks::table::ranges;

/// A note on which blocks have the delta rule, if the model is a hybrid.
pub(crate) fn heads_note(saved: &Saved) -> Option<String> {
    let Hybrid { layers, heads, .. } = saved.run.model.delta_rule.as_ref()?;
    let blocks = if layers.len() > 1 {
        format!("Blocks {} have", ranges(layers))
    } else {
        format!("Block {} has", ranges(layers))
    };
    Some(format!("{blocks} the gated delta rule in place of softmax attention, with {}.", counted(*heads, "head")))
}

/// A note on how the delta rule's queries and keys are numbered, if its heads share them.
pub(crate) fn key_heads_note(saved: &Saved) -> Option<String> {
    let Hybrid { heads, key_heads, .. } = saved.run.model.delta_rule.as_ref()?;
    let sharing = heads.checked_div(*key_heads).filter(|&sharing| sharing > 1)?;
    Some(format!(
        "Under the delta rule {sharing} heads share each query and key, so q and k are numbered by key head, and v by head: \
         key head 1 serves heads {sharing} to {} of its block.",
        sharing.saturating_mul(2) - 1
    ))
}

/// As [`heads_note`], for a result that has a cell for each head of each block.
pub(crate) fn grid_note(saved: &Saved) -> Option<String> {
    Some(heads_note(saved)? + " A figure is grey where a block has no such head or site.")
}

/// A note on what a head's three inputs are, if the model is a hybrid.
pub(crate) fn inputs_note(saved: &Saved) -> Option<String> {
    let note = "A head's input q also feeds its output gate, if it has one, and under the delta rule k also feeds its \
                decay and β. So q, k and v are all that a head reads.";
    saved.run.model.delta_rule.as_ref().map(|_| note.into())
}

/// A note on the delta rule's attention weights, if the model is a hybrid.
pub(crate) fn weights_note(saved: &Saved) -> Option<String> {
    let Hybrid { convolution, .. } = saved.run.model.delta_rule.as_ref()?;
    Some(format!(
        "The delta rule's weights are exact: a head's output is their sum over the values, before its norm and gate. They \
         are signed and have no fixed sum, so heads are compared by shares: a weight's size over the sum of the sizes in \
         its row. A value mixes its own token with the {} before it, so a weight on a token may be for one of those.",
        convolution.saturating_sub(1)
    ))
}
