//! The text that the model reads for a prompt: the prompt itself, or its conversation in the chat template.

use std::borrow::Cow;

use super::chat::Frame;
use super::{Conversation, Prompt, Tokenizer};
use crate::Result;
use crate::error::{input, require, set_to, setting};

/// The tags with which reasoning models open and close a *thought*: their reasoning before the answer.
pub const THOUGHT: [&str; 2] = ["<think>", "</think>"];

pub(super) struct Framed<'a> {
    pub text: Cow<'a, str>,
    /// Whether the text is a chat template's, which writes its own BOS.
    pub is_in_template: bool,
    /// Whether the assistant's reply comes next, and takes no leading space in this template.
    pub opens_bare_reply: bool,
}

impl Framed<'_> {
    /// Whether the text ends with the tag that opens a thought.
    pub fn opens_thought(&self) -> bool {
        self.text.trim_end().ends_with(THOUGHT[0])
    }
}

#[doc(hidden)]
impl Tokenizer {
    pub(super) fn framed<'a>(&self, prompt: &'a Prompt) -> Result<Framed<'a>> {
        let text = Cow::from(&prompt.text);
        if prompt.is_plain() && !self.prompting.chat {
            return Ok(Framed { text, is_in_template: false, opens_bare_reply: false });
        }
        let template = self.template.as_ref().ok_or_else(|| {
            input!(
                "a conversation needs a chat template, and this model has none. Write the turns out with {}, and \
                 leave such a column unread as in {}",
                setting("prompt_template"),
                set_to("columns", "system=")
            )
        })?;
        let mut prompt = prompt.clone().into_conversation();
        if let Some(system) = self.prompting.system.as_ref().filter(|_| !prompt.conversation.has_system()) {
            prompt = prompt.with_system(system)?;
        }
        if prompt.conversation.begun() == Some("") {
            prompt.take_reply();
        }
        let frame = template.frame();
        let around_reply = frame.and_then(|frame| frame.around_reply.as_ref());
        let replies_bare = around_reply.is_some_and(|(before, _)| !before.ends_with(' '));

        let Conversation { messages, tools } = &prompt.conversation;
        let (of_system, others): (Vec<_>, Vec<_>) = messages.iter().partition(|message| message.is_systems());
        if others.len() == 1 && self.is_in_template(&text) {
            require!(
                tools.is_none() && of_system.iter().all(|turn| text.contains(turn.content.trim())),
                "the prompt is in the chat template already, so a system's turn or tools cannot be added to it"
            );
            let opens_reply =
                frame.is_some_and(|frame| text.ends_with(&frame.after_user)) || text.ends_with(THOUGHT[1]);
            return Ok(Framed { text, is_in_template: true, opens_bare_reply: replies_bare && opens_reply });
        }
        Ok(Framed {
            text: template.render(&prompt.conversation, self.prompting.thinking)?.into(),
            is_in_template: true,
            opens_bare_reply: replies_bare && prompt.conversation.begun().is_none(),
        })
    }

    /// Whether a text is already in the chat template: it starts as the template does, or with one of the template's
    /// special tokens, and it contains the marker that ends a user turn.
    pub fn is_in_template(&self, text: &str) -> bool {
        let Some(template) = &self.template else { return false };
        let Some(Frame { openings, after_user, .. }) = template.frame() else { return false };
        let first_line = after_user.lines().map(str::trim).find(|line| !line.is_empty());
        let turn_end = self.special_token_starting(after_user).or(first_line);
        if !turn_end.is_some_and(|end| text.contains(end)) {
            return false;
        }
        let is_templates =
            |token: &str| template.source.contains(token) || openings.iter().any(|own| own.contains(token));
        let opens = |text: &str| {
            openings.iter().map(|own| own.trim()).any(|own| !own.is_empty() && text.trim_start().starts_with(own))
                || self.special_token_starting(text).is_some_and(is_templates)
        };
        opens(text) || opens(template.after_bos(text))
    }

    /// The added token that a text starts with, after any white space.
    fn special_token_starting<'a>(&self, text: &'a str) -> Option<&'a str> {
        let text = text.trim_start();
        let added = self.inner.get_added_vocabulary().get_vocab().keys();
        let longest = added.filter(|token| !token.is_empty() && text.starts_with(*token)).map(String::len).max()?;
        Some(&text[..longest])
    }

    /// Whether the model reads this prompt as a conversation.
    pub fn is_conversation(&self, prompt: &Prompt) -> bool {
        self.prompting.chat || !prompt.is_plain() || self.is_in_template(&prompt.text)
    }

    /// Whether the model's next words are within a thought that the prompt has opened.
    pub fn opens_thought(&self, prompt: &Prompt) -> bool {
        self.framed(prompt).is_ok_and(|framed| framed.opens_thought())
    }

    /// The token that opens a thought, if the vocabulary has one.
    pub fn thought_token(&self) -> Option<u32> {
        self.inner.token_to_id(THOUGHT[0])
    }

    /// The special token that the template writes after the assistant's words, if it writes one.
    pub fn written_turn_end(&self) -> Option<&str> {
        let (_, after_reply) = self.template.as_ref()?.frame()?.around_reply.as_ref()?;
        self.special_token_starting(after_reply)
    }

    /// The tokens that end the assistant's turn: the one that the template writes there, and the tokenizer's EOS.
    pub(super) fn turn_ends(&self) -> Vec<u32> {
        let ends = self.written_turn_end().into_iter().chain(self.named_tokens.get("eos_token").map(String::as_str));
        ends.filter_map(|token| self.inner.token_to_id(token)).collect()
    }

    pub fn template_source(&self) -> Option<&str> {
        self.template.as_ref().map(|template| template.source.as_str())
    }

    /// A note for the user if the template asks for the date, since it gets a fixed date and not today's.
    pub fn date_note(&self) -> Option<String> {
        let dated = "The chat template asks for the date. It is given 26 July 2024, where AutoTokenizer gives today's.";
        self.template.as_ref()?.asks_for_the_date().then(|| dated.into())
    }
}
