//! The values of `patch`'s setting `site`.

use serde::{Serialize, Serializer};

use crate::engine::SiteKind;
use crate::settings::Setting;

const FEATURE: &str = "feature";

/// What is patched.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum PatchSite {
    /// One of the model's own activations.
    Activation(SiteKind),
    /// The features of the dictionary that the setting `dictionary` names.
    Feature,
}

impl From<SiteKind> for PatchSite {
    fn from(kind: SiteKind) -> Self {
        Self::Activation(kind)
    }
}

impl Serialize for PatchSite {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Activation(kind) => kind.serialize(serializer),
            Self::Feature => serializer.serialize_str(FEATURE),
        }
    }
}

impl Setting for PatchSite {
    fn parse(text: &str) -> Result<Self, String> {
        match text {
            FEATURE => Ok(Self::Feature),
            kind => SiteKind::parse(kind).map(Self::Activation).map_err(|cause| format!("{cause}, {FEATURE}")),
        }
    }

    fn choices() -> Vec<(String, &'static str)> {
        [SiteKind::choices(), vec![(FEATURE.into(), "The features of a sparse dictionary, at its own site")]].concat()
    }
}
