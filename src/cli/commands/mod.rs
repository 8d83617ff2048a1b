//! Each command's own flags, and how they become an experiment's settings.

pub(super) mod causal;
pub(super) mod lab;
pub(super) mod listing;
pub(super) mod measure;
pub(super) mod readout;
pub(super) mod report;
pub(super) mod training;
