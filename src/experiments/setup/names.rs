//! Settings that name something. A setting's type says what, and the rest follows from that: a file is digested by its
//! content and never overwritten, a recipe's paths are relative to the recipe, and a step can take it from another.

use std::any::TypeId;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::values::{Heads, Neurons, Receivers};

macro_rules! names {
    ($($(#[$doc:meta])* $name:ident is $meaning:ident;)*) => {
        /// What a setting's value stands for.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Meaning {
            $($meaning,)*
            Heads,
            Neurons,
            /// Itself.
            Plain,
        }

        impl Meaning {
            pub fn of(flag: &clap::Arg) -> Self {
                let own = flag.get_value_parser().type_id();
                $(if own == TypeId::of::<$name>() {
                    return Self::$meaning;
                })*
                if own == TypeId::of::<Neurons>() {
                    return Self::Neurons;
                }
                let names_heads = own == TypeId::of::<Heads>() || own == TypeId::of::<Receivers>();
                if names_heads { Self::Heads } else { Self::Plain }
            }
        }

        $(
            $(#[$doc])*
            #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
            pub(crate) struct $name(pub String);

            impl From<String> for $name {
                fn from(text: String) -> Self {
                    Self(text)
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
        )*
    };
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
    /// JSON Lines, JSON, CSV or TSV. A recipe may hold its rows.
    TableFile is Table;
    /// Passages of plain text.
    TextFile is Text;
    /// Any other file.
    InputFile is File;
    /// A built-in format, or a template's file.
    FormatName is Format;
    /// Text for the model, in which a comma separates nothing.
    PromptText is Prompt;
}

impl Meaning {
    pub fn is_file(self) -> bool {
        matches!(self, Self::Adapter | Self::Direction | Self::Table | Self::Text | Self::File)
    }

    pub fn is_checkpoint(self) -> bool {
        matches!(self, Self::Model | Self::Checkpoint)
    }
}
