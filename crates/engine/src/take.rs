//! Serves the reads at one site: turns the site's tensor into the values that were requested.

use candle_core::{DType, Device, Tensor};

use super::backend::to_host;
use super::head::Asked;
use super::layout::NONE;
use super::plan::Plan;
use super::read::{Held, Request, Wanted};
use super::{Batch, Model, Results, Site};
use crate::Result;

pub(super) struct Reader<'a> {
    pub model: &'a Model,
    pub batch: &'a Batch,
    pub plan: &'a Plan,
    pub site: Site,
}

/// A request, with its rows numbered as in the site's tensor.
struct Located {
    slot: usize,
    rows: Vec<u32>,
}

impl Reader<'_> {
    /// Serves the requests at the site. Each kind of request leaves the device in one copy.
    pub fn take(&self, requests: &[Request], x: &Tensor, results: &mut Results) -> Result<()> {
        let mut activations = Vec::new();
        let mut held = Vec::new();
        let mut predictions = Vec::new();
        let mut logits = Vec::new();
        for request in requests.iter().filter(|request| request.site == self.site) {
            let Located { slot, rows } = self.locate(request);
            match &request.wanted {
                Wanted::Activation => activations.push(Located { slot, rows }),
                Wanted::Held => held.push(Located { slot, rows }),
                Wanted::Prediction(tokens) => predictions.push(Asked { slot, row: rows[0], tokens }),
                Wanted::Logits(tokens) => logits.push(Asked { slot, row: rows[0], tokens }),
                Wanted::Pattern { .. } => {}
            }
        }
        match self.model.offset(self.site).filter(|_| !activations.is_empty()) {
            Some(offset) => self.copy_out(&x.to_dtype(DType::F32)?.broadcast_add(offset)?, activations, results)?,
            None => self.copy_out(x, activations, results)?,
        }
        self.hold(x, held, results)?;
        for (asked, prediction) in predictions.iter().zip(self.model.predictions(x, &predictions)?) {
            results.set(asked.slot, prediction);
        }
        for (asked, logits) in logits.iter().zip(self.model.chosen_logits(x, &logits)?) {
            results.set(asked.slot, logits);
        }
        Ok(())
    }

    /// Serves the requests for gradients. No metric depends on a row that the pass left out, so its gradient is zero.
    pub fn take_gradients(&self, requests: &[&Request], dx: &Tensor, results: &mut Results) -> Result<()> {
        let here = requests.iter().filter(|request| request.site == self.site);
        self.copy_out(dx, here.map(|request| self.locate(request)).collect(), results)
    }

    fn locate(&self, request: &Request) -> Located {
        Located { slot: request.slot, rows: self.plan.locate(self.batch, self.site, &request.rows) }
    }

    /// Gives each read its rows of `x` on the host, with zeros for [`NONE`].
    fn copy_out(&self, x: &Tensor, reads: Vec<Located>, results: &mut Results) -> Result<()> {
        let width = x.dim(1)?;
        let present: Vec<u32> = reads.iter().flat_map(|read| &read.rows).copied().filter(|&row| row != NONE).collect();
        let mut numbers = Vec::new();
        if !present.is_empty() {
            numbers = self.model.finite(to_host(&self.model.backend_at(self.site.layer()).select(x, &present)?)?)?;
        }
        let zeros = vec![0.0; width];
        let mut copied = numbers.chunks(width);
        for Located { slot, rows } in reads {
            let mut own = Vec::with_capacity(rows.len() * width);
            for &row in &rows {
                let found = if row == NONE { None } else { copied.next() };
                own.extend_from_slice(found.unwrap_or(&zeros));
            }
            results.set(slot, Tensor::from_vec(own, (rows.len(), width), &Device::Cpu)?);
        }
        Ok(())
    }

    fn hold(&self, x: &Tensor, reads: Vec<Located>, results: &mut Results) -> Result<()> {
        let before = results.held.iter().map(|held| held.dims()[0]).sum::<usize>();
        let mut rows = Vec::new();
        for read in reads {
            results.set(read.slot, Held { first_row: (before + rows.len()) as u32 });
            rows.extend(read.rows);
        }
        if !rows.is_empty() {
            results.held.push(self.model.backend_at(self.site.layer()).select(x, &rows)?);
        }
        Ok(())
    }
}
