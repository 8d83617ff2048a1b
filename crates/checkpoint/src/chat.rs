//! A checkpoint's chat template, rendered as transformers' `apply_chat_template` does.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use minijinja::{Environment, Value, context};

use super::{Conversation, Message, Thinking, jinja};
use crate::Result;
use crate::error::{input, require, set_to};

const USUAL: &str = "chat template";
const FOR_TOOLS: &str = "chat template for tools";
/// Stands in for a turn's text, to find where a template puts it.
const MARK: &str = "ChainprobeTurn";
/// The names under which templates read a turn's reasoning. transformers gives it under the first two.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

#[derive(Clone)]
pub(super) struct ChatTemplate {
    pub source: String,
    /// The special tokens by name, such as `bos_token`.
    tokens: BTreeMap<String, String>,
    /// A template that does not compile is an error only when it is used.
    compiled: Result<Arc<Environment<'static>>, String>,
    frame: OnceLock<Option<Frame>>,
}

/// The text that a template puts around the turns of the shortest conversation.
#[derive(Clone)]
pub(super) struct Frame {
    /// The text before a first user turn, and before a first system turn. Neither starts with a BOS.
    pub openings: Vec<String>,
    /// The text from the end of the user's message to the start of the assistant's reply.
    pub after_user: String,
    /// The text before and after the assistant's reply, if the template renders the reply.
    pub around_reply: Option<(String, String)>,
}

impl ChatTemplate {
    /// `for_tools` is a separate template for conversations that have tools, if the checkpoint has one.
    pub fn new(source: &str, for_tools: Option<&str>, tokens: BTreeMap<String, String>) -> Self {
        let templates = [(USUAL, source)].into_iter().chain(for_tools.map(|source| (FOR_TOOLS, source)));
        let compiled = jinja::compile(templates).map(Arc::new).map_err(|error| error.to_string());
        Self { source: source.to_owned(), tokens, compiled, frame: OnceLock::new() }
    }

    /// A copy of this template that writes no BOS.
    pub fn without_bos(&self) -> Self {
        let mut template = self.clone();
        template.tokens.remove("bos_token");
        template
    }

    /// Renders a conversation up to the start of the assistant's reply, or to the end of a prefilled reply.
    pub fn render(&self, conversation: &Conversation, thinking: Thinking) -> Result<String> {
        self.check_nothing_is_dropped(conversation, thinking)?;
        let mut conversation = conversation.clone();
        let Some(begun) = conversation.messages.last_mut().filter(|last| last.role == "assistant") else {
            return self.fill(&conversation, thinking, true);
        };
        // The space after the mark shows whether the template trims a turn.
        begun.content += &format!("{MARK} ");
        let whole = self.fill(&conversation, thinking, false)?;
        let (text, rest) = whole.rsplit_once(MARK).ok_or_else(|| {
            input!("the chat template leaves out a last turn of the assistant's, so the model cannot continue one")
        })?;
        Ok(if rest.starts_with(' ') { text } else { text.trim_end() }.to_owned())
    }

    /// Refuses a conversation if the template would silently drop its tools, its system turn or another turn.
    fn check_nothing_is_dropped(&self, conversation: &Conversation, thinking: Thinking) -> Result<()> {
        if conversation.tools.is_some() {
            let without = self.fill(&Conversation { tools: None, ..conversation.clone() }, thinking, false);
            require!(
                without.ok() != Some(self.fill(conversation, thinking, false)?),
                "the chat template leaves out `tools`; describe them in a turn, and give {}",
                set_to("columns", "tools=")
            );
        }
        if conversation.messages.len() == 1 && self.frame().is_some() {
            return Ok(());
        }
        let mut marked = conversation.clone();
        let mark = |index: usize| format!("{MARK}{index}x");
        for (index, message) in marked.messages.iter_mut().enumerate() {
            message.content = mark(index);
        }
        let text = self.fill(&marked, thinking, false)?;
        for (index, Message { role, content, .. }) in conversation.messages.iter().enumerate() {
            require!(
                content.is_empty() || role == "assistant" || text.contains(&mark(index)),
                "the chat template leaves out turn {index}, the {role}'s; put its text in a turn of the user's"
            );
        }
        Ok(())
    }

    fn fill(&self, conversation: &Conversation, thinking: Thinking, opens_reply: bool) -> Result<String> {
        let failed = |cause: &dyn std::fmt::Display| input!("the chat template cannot be rendered: {cause}");
        let environment = self.compiled.as_ref().map_err(|cause| failed(cause))?;
        let enable_thinking = match thinking {
            Thinking::Template => Value::UNDEFINED,
            _ => Value::from(thinking == Thinking::On),
        };
        let variables = context! {
            messages => conversation.messages.iter().map(with_reasoning).collect::<Vec<_>>(),
            tools => conversation.tools,
            documents => (),
            add_generation_prompt => opens_reply,
            enable_thinking,
            ..Value::from_serialize(&self.tokens)
        };
        let for_tools = environment.get_template(FOR_TOOLS).ok().filter(|_| conversation.tools.is_some());
        let template = for_tools.map_or_else(|| environment.get_template(USUAL), Ok);
        template.and_then(|template| template.render(variables)).map_err(|cause| failed(&cause))
    }

    /// The text that the template puts around turns. `None` if it cannot render a single user turn.
    pub fn frame(&self) -> Option<&Frame> {
        let around = |role: &str, roles: &[&str]| {
            let messages = roles.iter().map(|role| Message::new(role, &format!("{MARK}{role}"))).collect();
            let opens_reply = roles.last() == Some(&"user");
            let text = self.fill(&Conversation { messages, tools: None }, Thinking::Template, opens_reply).ok()?;
            let (before, after) = text.rsplit_once(&format!("{MARK}{role}"))?;
            Some((self.after_bos(before).to_owned(), after.to_owned()))
        };
        let find = || {
            let (before_user, after_user) = around("user", &["user"])?;
            let before_system = around("system", &["system", "user"]).map(|(before, _)| before);
            let openings = [before_user].into_iter().chain(before_system).collect();
            Some(Frame { openings, after_user, around_reply: around("assistant", &["user", "assistant"]) })
        };
        self.frame.get_or_init(find).as_ref()
    }

    pub fn after_bos<'a>(&self, text: &'a str) -> &'a str {
        self.tokens.get("bos_token").and_then(|bos| text.strip_prefix(bos)).unwrap_or(text)
    }

    pub fn asks_for_the_date(&self) -> bool {
        self.source.contains("strftime_now")
    }
}

fn with_reasoning(message: &Message) -> serde_json::Value {
    let mut turn = serde_json::json!(message);
    if let Some(reasoning) = REASONING.iter().find_map(|name| turn.get(name)).cloned() {
        turn["reasoning_content"] = reasoning.clone();
        turn["thinking"] = turn.get("thinking").cloned().unwrap_or(reasoning);
    }
    turn
}
