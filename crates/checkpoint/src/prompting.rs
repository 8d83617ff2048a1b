//! The one place that decides how a prompt and its answers become tokens.
//!
//! 1. A conversation is put in the checkpoint's chat template, and with `--chat` so is plain text: see `framing.rs`.
//! 2. A space at the prompt's end moves to the answers, and a bare answer may get one (`--answer-space`).
//! 3. A BOS may go first (`--bos`). It is never doubled, and nothing is appended.
//! 4. The prompt and each answer are tokenized together, and split where the prompt ends.

use serde::{Deserialize, Serialize};
use strum::{EnumMessage, VariantArray};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::framing::Framed;
use super::tokenizer::excerpt;
use super::{Architecture, Encoding, Prompt, Tokenizer};
use crate::Result;
use crate::error::{input, require, set_to, switch};

/// How prompts become tokens. The fields have the names of their flags.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Prompting {
    pub answer_space: AnswerSpace,
    pub bos: Bos,
    /// Whether plain text is put in the chat template as a user turn.
    pub chat: bool,
    /// The system prompt for each conversation that has none.
    pub system: Option<String>,
    pub thinking: Thinking,
}

/// What the chat template is given as `enable_thinking`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Thinking {
    /// The model may think before it answers
    On,
    /// The model answers without thinking
    #[default]
    Off,
    /// Use the chat template's default
    Template,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum AnswerSpace {
    /// Add a space unless the prompt ends in white space; a final space moves to the answer
    #[default]
    Auto,
    /// Add a space even after a newline
    Always,
    /// The answer follows the prompt just as both are written
    Never,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, VariantArray, EnumMessage)]
#[serde(rename_all = "lowercase")]
pub enum Bos {
    /// Start with a BOS if the tokenizer adds one
    #[default]
    Auto,
    /// Always start with a BOS, as in TransformerLens
    Always,
    /// Add no BOS, but keep one that is in the prompt's text
    Never,
}

/// An answer as its author wrote it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub enum Answer {
    /// Text that may get a leading space, by `--answer-space`.
    Text(String),
    /// Text that never gets a leading space, whatever `--answer-space` says.
    Exact(String),
    /// As `Text`, but it must be one token, and stays so even where it would merge with the prompt's last token.
    OneToken(String),
    Id(u32),
}

/// A prompt and its answers, as they are scored.
pub struct Question {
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
    pub fn is_plain(&self) -> bool {
        !self.chat && self.answer_space != AnswerSpace::Never
    }
}

/// Whether a digit would follow a digit. The answer may then be a number of its own, or the end of the prompt's.
pub fn joins_digits(prompt: &str, answer: &str) -> bool {
    prompt.ends_with(|c: char| c.is_ascii_digit()) && answer.starts_with(|c: char| c.is_ascii_digit())
}

impl AnswerSpace {
    /// An answer's text, with any leading space that this rule adds after an unchanged prompt.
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

#[doc(hidden)]
impl Tokenizer {
    pub(super) fn with_prompting(&self, prompting: Prompting) -> Result<Self> {
        require!(
            !prompting.chat || self.template.is_some(),
            "{} needs a chat template, and this model has none",
            switch("chat")
        );
        require!(
            prompting.bos != Bos::Always || self.bos.is_some(),
            "{} needs a BOS or EOS token, and this model names none",
            set_to("bos", "always")
        );
        let mut template = self.template.clone();
        if prompting.bos == Bos::Never {
            template = template.map(|template| template.without_bos());
        }
        Ok(Self { prompting, template, ..self.clone() })
    }

    /// The token that `--bos always` puts first.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The token ids below `limit` that are ordinary text rather than added tokens, in rising order.
    pub fn ordinary_tokens(&self, limit: usize) -> Vec<u32> {
        let added = self.inner.get_added_tokens_decoder();
        (0..limit as u32).filter(|id| !added.contains_key(id) && self.inner.id_to_token(*id).is_some()).collect()
    }

    pub fn prompting(&self) -> &Prompting {
        &self.prompting
    }

    /// The tokens that go before a prompt's text. A chat template writes its own.
    fn start_of(&self, framed: &Framed) -> &[u32] {
        if framed.is_in_template && self.prompting.bos == Bos::Auto { &[] } else { self.start_of_text() }
    }

    /// A prompt's tokens, with spans counted from the start of `prompt.text`. Earlier tokens have empty spans.
    pub fn encode_prompt(&self, prompt: &Prompt) -> Result<Encoding> {
        let framed = self.framed(prompt)?;
        // An answer that is begun may repeat the user's words.
        let begun = prompt.conversation.begun().and_then(|begun| framed.text.rfind(begun.trim()));
        let offset = framed.text[..begun.unwrap_or(framed.text.len())].rfind(&prompt.text);
        let offset = offset.ok_or_else(|| input!("the chat template changes the text of a program"))?;
        let Encoding { ids, spans } = self.encode_after(self.start_of(&framed), &framed.text)?;
        let spans = spans.into_iter().map(|span| span.start.saturating_sub(offset)..span.end.saturating_sub(offset));
        Ok(Encoding { ids, spans: spans.collect() })
    }

    /// Tokenizes a prompt and its answers, and checks that they fit the model.
    pub fn tokenize(&self, shape: &Architecture, prompt: &Prompt, answers: &[Answer]) -> Result<Question> {
        let framed = self.framed(prompt)?;
        if !answers.is_empty() && self.prompting.thinking != Thinking::On {
            self.check_no_thought(prompt, &framed)?;
        }
        self.tokenize_framed(shape, &framed, answers)
    }

    fn tokenize_framed(&self, shape: &Architecture, framed: &Framed, answers: &[Answer]) -> Result<Question> {
        let (text, start) = (&*framed.text, self.start_of(framed));
        let rule = match self.prompting.answer_space {
            AnswerSpace::Auto if framed.opens_bare_reply => AnswerSpace::Never,
            rule => rule,
        };
        let can_take_space = |answer: &Answer| matches!(answer, Answer::Text(_) | Answer::OneToken(_));
        // A vocabulary of whole words, such as the lab's, cannot extend the prompt's last word.
        let has_whole_words = matches!(self.inner.get_model(), tokenizers::ModelWrapper::WordLevel(_));
        for answer in answers.iter().filter(|answer| can_take_space(answer)).filter_map(Answer::text) {
            require!(
                rule != AnswerSpace::Auto || has_whole_words || !joins_digits(text, answer),
                "the answer {answer:?} follows a digit, in the prompt {}. Give {} if it goes on with that \
                 number, or {} if it is a number of its own",
                excerpt(text),
                set_to("answer_space", "never"),
                set_to("answer_space", "always")
            );
        }

        let in_place = || self.score(shape, start, text, answers, &|answer| rule.spell(text, answer));
        let Some(shorter) =
            text.strip_suffix(' ').filter(|_| !answers.is_empty() && answers.iter().all(can_take_space))
        else {
            return in_place();
        };
        let moved =
            || Ok(Question { moved_space: true, ..self.score(shape, start, shorter, answers, &with_moved_space)? });
        // Under `never` the text stays the same either way, and the space moves only if an answer's token includes it.
        let as_written: Vec<Answer> = answers.iter().filter_map(Answer::text).cloned().map(Answer::Exact).collect();
        let stays = rule == AnswerSpace::Never && self.score(shape, start, text, &as_written, &str::to_owned).is_ok();
        if stays { in_place() } else { moved() }
    }

    /// Refuses a template that opens a thought, where an answer would be scored as the thought's start.
    fn check_no_thought(&self, prompt: &Prompt, framed: &Framed) -> Result<()> {
        let is_authors =
            prompt.conversation.begun().is_some_and(|begun| !begun.is_empty()) || prompt.text == framed.text;
        let even = if self.prompting.thinking == Thinking::Off { " even with thinking off" } else { "" };
        require!(
            is_authors || !framed.opens_thought(),
            "the chat template opens a thought{even}, and the answer would be taken for its start. End \
             `messages` with a turn of the assistant's that closes the thought, or give {}",
            set_to("thinking", "on")
        );
        Ok(())
    }

    /// Tokenizes a prompt as it is written, and checks that `tokens` more tokens can be generated after it.
    pub fn to_continue(&self, shape: &Architecture, prompt: &Prompt, tokens: usize) -> Result<Vec<u32>> {
        let ids = self.tokenize(shape, prompt, &[])?.ids;
        shape.check_room(ids.len(), tokens).map(|()| ids)
    }

    /// Tokenizes a prompt as if an answer followed it, so a trailing space is left for the answer to bring.
    pub fn to_answer(&self, shape: &Architecture, prompt: &Prompt) -> Result<Vec<u32>> {
        let framed = self.framed(prompt)?;
        // Unless thinking is off, a written answer is looked for after the thought.
        if self.prompting.thinking == Thinking::Off {
            self.check_no_thought(prompt, &framed)?;
        }
        let before_word = self.tokenize_framed(shape, &framed, &[Answer::Text("a".into())]);
        Ok(before_word.or_else(|_| self.tokenize_framed(shape, &framed, &[]))?.ids)
    }

    fn score(
        &self,
        shape: &Architecture,
        start: &[u32],
        text: &str,
        answers: &[Answer],
        spell: &dyn Fn(&str) -> String,
    ) -> Result<Question> {
        let context = shape.context;
        let (alone, is_whole) = self.leading_ids_after(start, text, context)?;
        require!(is_whole, "a prompt of {} bytes does not fit the model's context of {context}", text.len());
        require!(!alone.is_empty(), "a prompt has no tokens");
        // The prompt's tokens, as they are before each answer.
        let mut endings = Vec::new();
        let mut tokens = Vec::new();
        let mut spellings = Vec::new();
        for answer in answers {
            let spelling = match answer {
                Answer::Text(answer) | Answer::OneToken(answer) => spell(answer),
                Answer::Exact(answer) => answer.clone(),
                Answer::Id(id) => self.token(*id),
            };
            let together = || self.together(start, text, &alone, &spelling);
            tokens.push(match answer {
                Answer::Text(_) | Answer::Exact(_) => {
                    let joint = together()?;
                    endings.push(joint.prompt);
                    joint.answer
                }
                Answer::OneToken(_) => {
                    if endings.is_empty() && text.ends_with(char::is_whitespace) {
                        endings.extend(together().ok().map(|joint| joint.prompt));
                    }
                    vec![self.one_token(&spelling)?]
                }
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
        endings.dedup();
        require!(
            endings.len() <= 1,
            "the answers {spellings:?} give the prompt {} different last tokens; move the white space at its end to the \
             start of each answer",
            excerpt(text)
        );
        let ids = endings.pop().unwrap_or(alone);
        let length = ids.len() + tokens.iter().map(|answer| answer.len() - 1).max().unwrap_or(0);
        require!(length <= context, "{length} tokens do not fit the model's context of {context}");
        Ok(Question { ids, answers: tokens, spellings, moved_space: false })
    }

    /// Tokenizes a text as it would be in the middle of a longer text.
    pub fn inner_ids(&self, text: &str) -> Result<Vec<u32>> {
        // A word is tokenized as in mid-text when it follows a newline, and a newline when it follows a letter.
        self.answer_ids("\n", text).or_else(|_| self.answer_ids("a", text))
    }

    pub fn one_token(&self, text: &str) -> Result<u32> {
        let ids = self.inner_ids(text)?;
        require!(
            ids.len() == 1,
            "each entry of a list of answers must be one token, and {text:?} is {:?}",
            self.tokens(&ids)
        );
        Ok(ids[0])
    }

    /// The first prompt that transformers 5's `GPT2Tokenizer` splits differently, if the checkpoint names that class.
    pub fn split_otherwise<'a>(&self, mut prompts: impl Iterator<Item = &'a Prompt>) -> Option<&'a Prompt> {
        if !self.has_rival {
            return None;
        }
        let mut rival = (*self.inner).clone();
        rival.with_pre_tokenizer(Some(ByteLevel::new(false, true, true)));
        let ids = |tokenizer: &tokenizers::Tokenizer, prompt: &Prompt| {
            Some(tokenizer.encode_fast(&*self.framed(prompt).ok()?.text, false).ok()?.get_ids().to_vec())
        };
        prompts.find(|prompt| ids(&rival, prompt) != ids(&self.inner, prompt))
    }
}
