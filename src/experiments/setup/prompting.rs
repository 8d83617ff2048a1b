//! The flags that say how prompts become tokens. Those that are not given are the adapter's, if there is one.

use clap::Args;
use serde::{Deserialize, Serialize};

use super::names::PromptText;
use crate::checkpoint::{AnswerSpace, Bos, Prompting, Thinking};
use crate::engine::Adapter;

#[derive(Debug, Clone, Default, Serialize, Deserialize, Args)]
#[serde(default)]
#[command(next_help_heading = "Prompts")]
pub(crate) struct PromptSettings {
    /// Whether an answer that starts with no white space gets a space before it [default: the adapter's, or auto]
    #[arg(long)]
    answer_space: Option<AnswerSpace>,
    /// Whether a prompt starts with the BOS token [default: the adapter's, or auto]
    #[arg(long)]
    bos: Option<Bos>,
    /// Make each prompt a user's turn in the chat template. Conversations, and an adapter that was trained so, imply it
    #[arg(long)]
    chat: bool,
    /// Use no chat template, even with an adapter that was trained in one
    #[arg(long, conflicts_with_all = ["chat", "system", "thinking"])]
    no_chat: bool,
    /// The system's turn, for each prompt that has none of its own. It implies --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<PromptText>,
    /// Whether a reasoning model thinks first. It implies --chat [default: the adapter's; off, or in `generate` template]
    #[arg(long)]
    thinking: Option<Thinking>,
}

impl PromptSettings {
    /// How an adapter was trained, if its file says.
    pub fn of_adapter(adapter: &Adapter) -> Option<Prompting> {
        let mut trained: Self = serde_json::from_str(adapter.notes.get("settings")?).ok()?;
        // An adapter of format 2 or earlier records no thinking, and was trained with the template's own.
        Some(trained.settle(None, Thinking::Template))
    }

    /// Fills in what was not given: from the training of an adapter, or else with the defaults.
    pub fn settle(&mut self, trained: Option<Prompting>, usual_thinking: Thinking) -> Prompting {
        let trained = trained.unwrap_or_default();
        if trained.chat && !self.no_chat {
            self.system = self.system.take().or(trained.system.map(PromptText));
            self.thinking.get_or_insert(trained.thinking);
        }
        self.chat |= self.system.is_some() || self.thinking.is_some();
        if self.chat {
            self.thinking.get_or_insert(usual_thinking);
        }
        Prompting {
            answer_space: *self.answer_space.get_or_insert(trained.answer_space),
            bos: *self.bos.get_or_insert(trained.bos),
            chat: self.chat,
            system: self.system.clone().map(|text| text.0),
            thinking: self.thinking.unwrap_or(usual_thinking),
        }
    }

    /// Whether the user gave any flag about the chat template, and whether `--bos`.
    pub fn states_chat_and_bos(&self) -> [bool; 2] {
        [self.chat || self.no_chat || self.system.is_some() || self.thinking.is_some(), self.bos.is_some()]
    }
}

impl Prompting {
    /// The flags that ask for it, each with its value.
    pub(crate) fn flags(&self) -> Vec<(&'static str, Option<String>)> {
        let valued = |name, value: String| (value != "Auto").then(|| (name, Some(value.to_lowercase())));
        let flags = [
            valued("--answer-space", format!("{:?}", self.answer_space)),
            valued("--bos", format!("{:?}", self.bos)),
            self.chat.then_some(("--chat", None)),
            self.system.clone().map(|text| ("--system", Some(text))),
            valued("--thinking", format!("{:?}", self.thinking))
                .filter(|_| self.chat && self.thinking != Thinking::Off),
        ];
        flags.into_iter().flatten().collect()
    }
}
