//! What an experiment's `settings.rs` needs, to declare its settings and implement [`Experiment`].

pub(crate) use super::setup::{Caller, Job, Measuring, Product, Session};
pub(crate) use super::{Cost, Experiment, Headline, Workload};
pub(crate) use crate::Result;
pub(crate) use crate::figures::Page;
pub(crate) use crate::saved::Saved;
pub(crate) use crate::settings::settings;
