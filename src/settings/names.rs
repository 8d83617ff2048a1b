//! Settings that name a file, a model or a prompt. The type decides the handling: a file is hashed by its content and
//! never overwritten, a recipe's paths are relative to the recipe, and a step can take the value from an earlier step.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{Form, Setting};

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident is $form:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        pub struct $name(pub String);

        impl Setting for $name {
            const FORM: Form = Form::$form;

            fn parse(text: &str) -> Result<Self, String> {
                Ok(text.into())
            }
        }

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl std::ops::Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<Path> for $name {
            fn as_ref(&self) -> &Path {
                Path::new(&self.0)
            }
        }
    )*};
}

names! {
    /// The model under study: an alias, a hub id or a folder.
    ModelName is Model;
    /// A checkpoint that the lab reads.
    CheckpointName is Checkpoint;
    /// An adapter's file, or a PEFT folder.
    AdapterFile is Adapter;
    /// A probe's directions, or a vector adapter.
    DirectionFile is Direction;
    /// A Jacobian lens.
    LensFile is Lens;
    /// A file of JSON Lines, JSON, CSV or TSV. A recipe may give the rows inline instead.
    TableFile is Table;
    /// A file of plain text.
    TextFile is Passages;
    /// A file with a word on each line.
    InputFile is Words;
    /// A built-in format, or a template's file.
    FormatName is Format;
    /// Text for the model, or a conversation as a JSON list of turns.
    PromptText is Prompt;
}
