//! The first page of a report on many results, which compares them side by side. Nothing here loads a model.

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

/// Adds the verdict and the headline numbers to a result, and builds its page.
pub(crate) fn conclude(saved: &mut Saved) -> Result<Page> {
    let unknown = |_| input!("a result of kind {:?} is unknown to this chainprobe; upgrade chainprobe", saved.kind);
    (experiments::entry(&saved.kind).map_err(unknown)?.conclude)(saved)
}

/// Returns the conclusions from several results, and their pages: an overview, then one page for each result. A lone
/// result outside a study has no overview. If there are more than [`CROWD`] lab results, their pages are left out.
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
