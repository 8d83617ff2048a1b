//! From a model's name to its files: aliases, the hub, the config, the tokenizer and the weights.

pub(crate) use chainprobe_checkpoint::*;
pub use chainprobe_checkpoint::{AnswerSpace, Architecture, Bos, Checkpoint, Encoding, Thinking, Tokenizer};
