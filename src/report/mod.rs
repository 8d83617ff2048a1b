//! The first page of a report on many results: those that can be compared, side by side. Nothing here sees a model.

mod adapters;
mod findings;
mod lab;
mod matrix;
mod naming;
mod overlay;
mod overview;
mod panel;
mod warm_up;

pub(crate) use findings::Findings;

use crate::error::input;
use crate::figures::{CROWD, Page};
use crate::saved::{Saved, Study};
use crate::{Result, experiments};

/// Adds the verdict and the headline figures to a result, and draws its page.
pub(crate) fn conclude(saved: &mut Saved) -> Result<Page> {
    let unknown = |_| input!("a result of kind {:?} is unknown to this chainprobe; upgrade chainprobe", saved.kind);
    (experiments::entry(&saved.kind).map_err(unknown)?.conclude)(saved)
}

/// What follows from some results together, and their pages: an overview and then each result's own. A lone result has
/// no overview, and a crowd of the lab's results have no pages of their own.
pub(crate) fn sum_up(study: Option<&Study>, results: &mut [Saved]) -> Result<(Findings, Vec<Page>)> {
    let pages = results.iter_mut().map(conclude).collect::<Result<Vec<_>>>()?;
    let findings = Findings::among(study, results)?;
    if results.len() == 1 && study.is_none() {
        return Ok((findings, pages));
    }
    let mut overview = overview::page(study, results, &pages, &findings)?;
    let is_lab = |saved: &Saved| saved.kind.starts_with("lab-");
    let is_crowd = results.iter().filter(|saved| is_lab(saved)).count() > CROWD;
    overview.notes.extend(is_crowd.then(|| "Each of the lab's results has its own page, in its folder.".into()));
    let shown = results.iter().zip(pages).filter(|(saved, _)| !(is_crowd && is_lab(saved)));
    Ok((findings, [overview].into_iter().chain(shown.map(|(_, page)| page)).collect()))
}
