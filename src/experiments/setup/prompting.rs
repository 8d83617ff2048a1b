//! The settings that say how prompts are tokenized. Any that is not given is taken from the adapter, if there is one.

use crate::checkpoint::{AnswerSpace, Bos, Prompting, Thinking};
use crate::engine::Adapter;
use crate::settings::settings;

settings! {
    /// How prompts are tokenized.
    pub struct PromptSettings in "Prompts" {
        /// Whether to put a space before an answer that does not start with white space
        #[rules(usually("the adapter's, or auto"))]
        pub answer_space: Option<AnswerSpace>,
        /// Whether to prepend the BOS token to each prompt
        #[rules(usually("the adapter's, or auto"))]
        pub bos: Option<Bos>,
        /// Apply the chat template, with each prompt as a user's turn. Implied by conversations and chat-trained adapters
        pub chat: bool,
        /// Apply no chat template, even with an adapter that was trained with one
        #[rules(excludes(&["chat", "system", "thinking"]))]
        pub no_chat: bool,
        /// The system prompt, for each prompt that has none of its own. It implies `--chat`
        pub system: Option<String>,
        /// Whether a reasoning model thinks first. It implies `--chat`
        #[rules(usually("the adapter's; or off, and in `generate` template"))]
        pub thinking: Option<Thinking>,
    }
}

#[doc(hidden)]
impl PromptSettings {
    /// How prompts were tokenized in an adapter's training, if its file says.
    pub fn of_adapter(adapter: &Adapter) -> Option<Prompting> {
        let mut trained: Self = crate::settings::as_stored(&serde_json::from_str(adapter.notes.get("settings")?).ok()?);
        // An adapter of format 2 or earlier records no `thinking`, and was trained with the template's default.
        Some(trained.settle(None, Thinking::Template))
    }

    /// Fills in what was not given: from the training of an adapter, or else with the defaults.
    pub fn settle(&mut self, trained: Option<Prompting>, usual_thinking: Thinking) -> Prompting {
        let trained = trained.unwrap_or_default();
        if trained.chat && !self.no_chat {
            self.system = self.system.take().or(trained.system);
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
            system: self.system.clone(),
            thinking: self.thinking.unwrap_or(usual_thinking),
        }
    }

    /// Whether the user gave `[any flag about the chat template, --bos]`.
    pub fn states_chat_and_bos(&self) -> [bool; 2] {
        [self.chat || self.no_chat || self.system.is_some() || self.thinking.is_some(), self.bos.is_some()]
    }
}

/// The settings that would give this prompting, each with its value. A switch has no value; defaults are left out.
pub(crate) fn settings_of(prompting: &Prompting) -> Vec<(&'static str, Option<String>)> {
    let Prompting { answer_space, bos, chat, system, thinking } = prompting;
    let valued = |name, value: String| (value != "Auto").then(|| (name, Some(value.to_lowercase())));
    let settings = [
        valued("answer_space", format!("{answer_space:?}")),
        valued("bos", format!("{bos:?}")),
        chat.then_some(("chat", None)),
        system.clone().map(|text| ("system", Some(text))),
        valued("thinking", format!("{thinking:?}")).filter(|_| *chat && *thinking != Thinking::Off),
    ];
    settings.into_iter().flatten().collect()
}
