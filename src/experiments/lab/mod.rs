//! The lab: small models trained from scratch, saved as ordinary Hugging Face checkpoints. `docs/lab.md` has the protocols.
//!
//! The lab uses the same engine as every other command. The engine and the other experiments do not depend on it.

pub mod corpus;
pub mod graft;
pub mod inspect;
pub mod prune;
pub mod train;

// What the lab's experiments share.
pub(crate) mod arms;
mod demonstrations;
mod device;
pub(crate) mod net;
mod pace;
pub(crate) mod score;
pub(crate) mod settings;
mod shelf;
pub(crate) mod tasks;
mod vocabulary;
pub(crate) mod warm_up;

pub use device::DeviceSettings;
pub use net::{Family, Part};
pub use pace::{History, Schedule};
pub use score::Score;
pub use settings::{FreshSettings, TaskSettings};
pub use shelf::SampleSettings;
pub use tasks::Kind;
