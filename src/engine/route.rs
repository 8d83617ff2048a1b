//! The way of a batch without branches through every block, as a backward pass needs it.

use std::sync::Arc;

use super::layout::Attention;
use super::plan::Plan;
use super::{Model, Site};
use crate::Result;

/// With no branches, the rows that leave a block are those that enter the next.
#[derive(Clone)]
pub(super) struct Route {
    /// The token and the position of each row of layer 0.
    pub tokens: Vec<(u32, u32)>,
    /// For each block.
    pub attentions: Vec<Arc<Attention>>,
    /// The rows of layer N that are read, request after request.
    pub scored: Vec<u32>,
}

impl Route {
    pub fn new(model: &Model, plan: &Plan) -> Result<Self> {
        let layers = model.architecture().layers;
        let mut attentions = Vec::new();
        for layer in 0..layers {
            attentions.push(model.planned_attention(plan, layer, attentions.last())?);
        }
        let reads = plan.requests_at(Site::Resid(layers));
        let scored = reads.flat_map(|(_, request)| plan.locate(request.site, &request.rows)).collect();
        Ok(Self { tokens: plan.tokens(), attentions, scored })
    }
}
