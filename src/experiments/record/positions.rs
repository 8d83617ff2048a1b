//! Which tokens of a prompt are read.

use crate::Result;
use crate::error::{input, set_to, setting};
use crate::settings::List;
use crate::tasks::positions::{SpanList, Within};

/// The tokens of each prompt to record.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Positions {
    /// Every token.
    All,
    /// The prompt's last token.
    Last,
    /// These positions, counted from 0. Every prompt must have them.
    These(Vec<usize>),
    /// The tokens of each span in turn.
    Spans(SpanList),
}

impl Positions {
    /// Reads the setting `positions`.
    pub(crate) fn parse(text: &str) -> Result<Self> {
        match text {
            "all" => Ok(Self::All),
            "last" => Ok(Self::Last),
            list => match (list.parse(), list.parse()) {
                (Ok(List(positions)), _) => Ok(Self::These(positions)),
                (_, Ok(spans)) => Ok(Self::Spans(spans)),
                (_, Err(cause)) => Err(input!("{} is all, last or a list: {cause}", setting("positions"))),
            },
        }
    }

    /// The columns that the positions' spans name.
    pub(crate) fn columns(&self) -> Vec<String> {
        if let Self::Spans(spans) = self { spans.columns() } else { Vec::new() }
    }

    /// The positions in a prompt, each with its span's name if it has one.
    pub(crate) fn within(&self, within: &Within) -> Result<Vec<(usize, Option<String>)>> {
        let length = within.ids.len();
        let numbered = match self {
            Self::All => (0..length).collect(),
            Self::Last => vec![length - 1],
            Self::These(positions) => positions.clone(),
            Self::Spans(spans) => {
                let mut named = Vec::new();
                for span in &spans.0 {
                    named
                        .extend(span.positions(within)?.into_iter().map(|position| (position, Some(span.to_string()))));
                }
                return Ok(named);
            }
        };
        if let Some(beyond) = numbered.iter().find(|&&position| position >= length) {
            return Err(input!("{} is out of range: the prompt has {length} tokens", set_to("positions", beyond)));
        }
        Ok(numbered.into_iter().map(|position| (position, None)).collect())
    }
}
