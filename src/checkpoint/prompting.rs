//! The one place that decides how a prompt and its answers become tokens.
//!
//! 1. With `--chat`, the prompt becomes a user's turn in the checkpoint's template.
//! 2. A space at the prompt's end moves to the answers, and a bare answer may get one (`--answer-space`).
//! 3. A BOS may go first (`--bos`). It is never doubled, and nothing is appended.
//! 4. An answer's tokens are those that it adds to the prompt's, when the two are tokenised together.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::{Architecture, Encoding, Tokenizer};
use crate::Result;
use crate::error::{input, require};

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, clap::Args)]
#[serde(default)]
#[command(next_help_heading = "Prompts")]
pub(crate) struct Prompting {
    /// Whether an answer that starts with no white space gets a space before it
    #[arg(long, default_value = "auto")]
    pub answer_space: AnswerSpace,
    /// Whether a prompt starts with the BOS token
    #[arg(long, default_value = "auto")]
    pub bos: Bos,
    /// Make each prompt a user's turn in the checkpoint's chat template
    #[arg(long)]
    pub chat: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum AnswerSpace {
    /// Unless the prompt ends in white space; a space at its end moves to the answer
    #[default]
    Auto,
    /// After a newline too
    Always,
    /// The answer follows the prompt just as both are written
    Never,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Bos {
    /// If the tokenizer adds one
    #[default]
    Auto,
    /// As in TransformerLens
    Always,
    /// Only if the prompt's text has one
    Never,
}

/// An answer as its author wrote it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub(crate) enum Answer {
    /// `--answer-space` applies to it.
    Text(String),
    /// It gets no space, whatever the rule.
    Exact(String),
    /// As `Text`, but it must be one token. It stays that token where it would merge with the prompt's last.
    OneToken(String),
    Id(u32),
}

/// A prompt and its answers, as they are scored.
pub(crate) struct Question {
    pub ids: Vec<u32>,
    pub answers: Vec<Vec<u32>>,
    /// Each answer's text.
    pub spellings: Vec<String>,
    /// Whether a space went from the end of the prompt to the answers.
    pub moved_space: bool,
}

impl Answer {
    /// `None` for a token id.
    pub fn text(&self) -> Option<&String> {
        match self {
            Self::Text(text) | Self::Exact(text) | Self::OneToken(text) => Some(text),
            Self::Id(_) => None,
        }
    }
}

impl Prompting {
    /// Whether an answer is scored after one space, as the word that ends a sentence would be.
    pub fn is_plain(self) -> bool {
        !self.chat && self.answer_space != AnswerSpace::Never
    }

    /// The flags that ask for it.
    pub fn flags(self) -> Vec<String> {
        let flag = |name: &str, value: String| (value != "Auto").then(|| format!("--{name} {}", value.to_lowercase()));
        let space = flag("answer-space", format!("{:?}", self.answer_space));
        let bos = flag("bos", format!("{:?}", self.bos));
        [space, bos, self.chat.then(|| "--chat".into())].into_iter().flatten().collect()
    }
}

impl AnswerSpace {
    /// An answer's text after a prompt that keeps its own ending.
    pub fn spell(self, prompt: &str, answer: &str) -> String {
        let gets_space = match self {
            _ if answer.starts_with(char::is_whitespace) => false,
            Self::Auto => !prompt.ends_with(char::is_whitespace),
            Self::Always => true,
            Self::Never => false,
        };
        if gets_space { format!(" {answer}") } else { answer.to_owned() }
    }
}

/// An answer's text when the prompt's last space moves to it. A word that has its own space does not get a second.
fn with_moved_space(answer: &str) -> String {
    let has_its_own = answer.strip_prefix(' ').is_some_and(|rest| rest.starts_with(|c: char| !c.is_whitespace()));
    if has_its_own { answer.to_owned() } else { format!(" {answer}") }
}

impl Tokenizer {
    pub(super) fn with_prompting(&self, prompting: Prompting) -> Result<Self> {
        require!(!prompting.chat || self.template.is_some(), "--chat needs a chat template, and this model has none");
        require!(
            prompting.bos != Bos::Always || self.bos.is_some(),
            "--bos always needs a BOS or EOS token, and this model names none"
        );
        let mut tokenizer = Self { prompting, ..self.clone() };
        if let Some(template) = tokenizer.template.as_mut().filter(|_| prompting.bos == Bos::Never) {
            template.tokens.remove("bos_token");
        }
        tokenizer.framed("A prompt.")?;
        Ok(tokenizer)
    }

    /// The token that `--bos always` puts first.
    pub(crate) fn bos(&self) -> Option<u32> {
        self.bos
    }

    pub(crate) fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The tokens under an id that are text, and not added for a special purpose, in rising order.
    pub(crate) fn ordinary_tokens(&self, limit: usize) -> Vec<u32> {
        let added = self.inner.get_added_tokens_decoder();
        (0..limit as u32).filter(|id| !added.contains_key(id) && self.inner.id_to_token(*id).is_some()).collect()
    }

    pub(crate) fn prompting(&self) -> Prompting {
        self.prompting
    }

    /// The text that the model reads for a prompt.
    fn framed<'a>(&self, prompt: &'a str) -> Result<Cow<'a, str>> {
        match &self.template {
            Some(template) if self.prompting.chat => template.render(prompt).map(Cow::Owned),
            _ => Ok(Cow::Borrowed(prompt)),
        }
    }

    /// The tokens that go before that text. A chat template writes its own.
    fn start_of_prompt(&self) -> &[u32] {
        match self.prompting {
            Prompting { bos: Bos::Auto, chat: true, .. } => &[],
            _ => self.start_of_text(),
        }
    }

    /// A prompt's tokens, with their spans counted from its own start. Those before it have empty spans.
    pub(crate) fn encode_prompt(&self, prompt: &str) -> Result<Encoding> {
        let text = self.framed(prompt)?;
        let offset = text.rfind(prompt).ok_or_else(|| input!("the chat template changes the text of a program"))?;
        let Encoding { ids, spans } = self.encode_after(self.start_of_prompt(), &text)?;
        let spans = spans.into_iter().map(|span| span.start.saturating_sub(offset)..span.end.saturating_sub(offset));
        Ok(Encoding { ids, spans: spans.collect() })
    }

    /// A prompt and its answers in tokens, which are known to fit the model.
    pub(crate) fn tokenize(&self, shape: &Architecture, prompt: &str, answers: &[Answer]) -> Result<Question> {
        let text = self.framed(prompt)?;
        let rule = self.prompting.answer_space;
        let in_place = || self.score(shape, &text, answers, &|answer| rule.spell(&text, answer));
        let can_take_space = |answer: &Answer| matches!(answer, Answer::Text(_) | Answer::OneToken(_));
        let Some(shorter) =
            text.strip_suffix(' ').filter(|_| !answers.is_empty() && answers.iter().all(can_take_space))
        else {
            return in_place();
        };
        let moved = || Ok(Question { moved_space: true, ..self.score(shape, shorter, answers, &with_moved_space)? });
        // Under `never` the text stays the same either way, and the space moves only if an answer's token includes it.
        let as_written: Vec<Answer> = answers.iter().filter_map(Answer::text).cloned().map(Answer::Exact).collect();
        let stays = rule == AnswerSpace::Never && self.score(shape, &text, &as_written, &str::to_owned).is_ok();
        if stays { in_place() } else { moved() }
    }

    /// A prompt as it is written, with room for some more tokens.
    pub(crate) fn to_continue(&self, shape: &Architecture, prompt: &str, tokens: usize) -> Result<Vec<u32>> {
        let ids = self.tokenize(shape, prompt, &[])?.ids;
        shape.check_room(ids.len(), tokens).map(|()| ids)
    }

    /// As [`Tokenizer::to_continue`], but a space at its end is left for the answer to bring, as when that is scored.
    pub(crate) fn to_answer(&self, shape: &Architecture, prompt: &str, tokens: usize) -> Result<Vec<u32>> {
        self.to_continue(
            shape,
            prompt.strip_suffix(' ').filter(|_| self.prompting.is_plain()).unwrap_or(prompt),
            tokens,
        )
    }

    fn score(
        &self,
        shape: &Architecture,
        text: &str,
        answers: &[Answer],
        spell: &dyn Fn(&str) -> String,
    ) -> Result<Question> {
        let start = self.start_of_prompt();
        let context = shape.context;
        let (ids, is_whole) = self.leading_ids_after(start, text, context)?;
        require!(is_whole, "a prompt of {} bytes does not fit the model's context of {context}", text.len());
        require!(!ids.is_empty(), "a prompt has no tokens");
        let mut tokens = Vec::new();
        let mut spellings = Vec::new();
        for answer in answers {
            let spelling = match answer {
                Answer::Text(answer) | Answer::OneToken(answer) => spell(answer),
                Answer::Exact(answer) => answer.clone(),
                Answer::Id(id) => self.token(*id),
            };
            tokens.push(match answer {
                Answer::Text(_) | Answer::Exact(_) => self.continuation(start, text, &ids, &spelling)?,
                Answer::OneToken(_) => vec![self.one_token(&spelling)?],
                Answer::Id(id) => {
                    require!(
                        (*id as usize) < shape.vocabulary,
                        "the token id {id} is beyond this model's {} tokens",
                        shape.vocabulary
                    );
                    vec![*id]
                }
            });
            spellings.push(spelling);
        }
        let length = ids.len() + tokens.iter().map(|answer| answer.len() - 1).max().unwrap_or(0);
        require!(length <= context, "{length} tokens do not fit the model's context of {context}");
        Ok(Question { ids, answers: tokens, spellings, moved_space: false })
    }

    /// The tokens that a text has in the middle of another.
    pub(crate) fn inner_ids(&self, text: &str) -> Result<Vec<u32>> {
        // After a newline a word is tokenised as in the middle of a text, and after a letter a newline is.
        self.answer_ids("\n", text).or_else(|_| self.answer_ids("a", text))
    }

    pub(crate) fn one_token(&self, text: &str) -> Result<u32> {
        let ids = self.inner_ids(text)?;
        require!(
            ids.len() == 1,
            "each entry of a list of answers must be one token, and {text:?} is {:?}",
            self.tokens(&ids)
        );
        Ok(ids[0])
    }

    /// What makes its tokens differ from those of `tokenizer.json` alone, beyond the flags. `None` if nothing does.
    pub(crate) fn identity(&self) -> Option<serde_json::Value> {
        let template = self.template.as_ref().filter(|_| self.prompting.chat);
        let template = template.map(|template| (&template.source, &template.tokens));
        let bos = self.bos.filter(|_| self.prompting.bos == Bos::Always);
        (template.is_some() || bos.is_some() || !self.amendments.is_empty())
            .then(|| json!([self.amendments, bos, template]))
    }

    /// What a reader should know of the chat template.
    pub(crate) fn template_note(&self) -> Option<String> {
        let template = self.template.as_ref()?;
        if !self.prompting.chat {
            return Some(
                "This model has a chat template, which was not used; --chat makes each prompt a user's turn.".into(),
            );
        }
        let dated = "The chat template asks for the date. It is given 26 July 2024, where AutoTokenizer gives today's.";
        template.asks_for_the_date().then(|| dated.into())
    }

    /// The prompts that transformers 5's `GPT2Tokenizer` splits differently, if the checkpoint names that class.
    pub(crate) fn split_otherwise<'a>(&self, prompts: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
        if !self.has_rival {
            return Vec::new();
        }
        let mut rival = (*self.inner).clone();
        rival.with_pre_tokenizer(Some(ByteLevel::new(false, true, true)));
        let ids = |tokenizer: &tokenizers::Tokenizer, text: &str| {
            Some(tokenizer.encode_fast(&*self.framed(text).ok()?, false).ok()?.get_ids().to_vec())
        };
        prompts.filter(|prompt| ids(&rival, prompt) != ids(&self.inner, prompt)).collect()
    }
}
