//! A prompt as its author wrote it: plain text, or a conversation in OpenAI's or ShareGPT's form.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Result;
use crate::error::{input, require, set_to};

/// Each role, with the other names that data sets give it.
const ROLES: [(&str, &[&str]); 5] = [
    ("system", &[]),
    ("developer", &[]),
    ("user", &["human", "prompter"]),
    ("assistant", &["gpt", "chatgpt", "bot", "model"]),
    ("tool", &["observation", "ipython"]),
];

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Message {
    pub role: String,
    pub content: String,
    /// The turn's other keys, which a template may read, such as `tool_calls`.
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// A prompt's turns and tools. There are no turns if the prompt is plain text.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Conversation {
    /// The turns. If the last turn is the assistant's, it is a prefill, which the model continues.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub messages: Vec<Message>,
    /// The tools that the model is told of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<Value>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    /// The plain text, or the text of a conversation's last user turn.
    #[serde(rename = "prompt")]
    pub text: String,
    #[serde(flatten)]
    pub conversation: Conversation,
}

impl Message {
    pub fn new(role: &str, content: &str) -> Self {
        Self { role: role.into(), content: content.into(), others: Map::new() }
    }

    pub fn is_systems(&self) -> bool {
        ["system", "developer"].contains(&self.role.as_str())
    }

    fn read(turn: &Value) -> Result<Self> {
        let mut others = turn.as_object().cloned().ok_or_else(|| input!("it is {turn}, and not an object"))?;
        // Tables fill the keys that only some turns have with nulls.
        others.retain(|_, value| !value.is_null());
        let mut take = |names: [&str; 2]| names.iter().find_map(|name| others.shift_remove(*name));
        let speaker = take(["role", "from"]).ok_or_else(|| input!("it has no `role` or `from`"))?;
        let content = take(["content", "value"]);

        let name = speaker.as_str().unwrap_or_default().trim().to_lowercase();
        let known = ROLES.iter().find(|(role, aliases)| *role == name || aliases.contains(&name.as_str()));
        let (role, _) =
            known.ok_or_else(|| input!("its role is {speaker}, and not system, user, assistant or tool"))?;
        let content = match content {
            Some(Value::String(text)) => text,
            Some(Value::Array(parts)) => {
                let texts: Option<String> = parts.iter().map(|part| part["text"].as_str()).collect();
                texts.ok_or_else(|| input!("a part of its content is not text, and only text is read"))?
            }
            None if others.contains_key("tool_calls") => String::new(),
            _ => return Err(input!("it has no text in `content` or `value`")),
        };
        Ok(Self { role: (*role).into(), content: content.replace("\r\n", "\n"), others })
    }
}

impl Conversation {
    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    /// What the assistant has said so far, if the last turn is the assistant's.
    pub fn begun(&self) -> Option<&str> {
        self.messages.last().filter(|last| last.role == "assistant").map(|last| last.content.as_str())
    }

    pub fn has_system(&self) -> bool {
        self.messages.iter().any(Message::is_systems)
    }

    pub fn contents(&self) -> impl Iterator<Item = &String> {
        self.messages.iter().map(|message| &message.content)
    }

    fn last_of_user(&mut self) -> Option<&mut Message> {
        self.messages.iter_mut().rfind(|message| message.role == "user")
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self { text: text.into(), conversation: Conversation::default() }
    }
}

impl Prompt {
    /// Parses a JSON list of turns as a conversation. Any other text is a plain prompt.
    pub fn parse(text: &str) -> Result<Self> {
        let is_list_of_objects =
            text.trim_start().strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'));
        let has_keys = |quote: char| {
            let has_any = |keys: [&str; 2]| keys.iter().any(|key| text.contains(&format!("{quote}{key}{quote}")));
            has_any(["role", "from"]) && has_any(["content", "value"])
        };
        // JSON that stops in the middle of an object is text for the model to continue.
        if !is_list_of_objects || !text.trim_end().ends_with([']', '}']) || !(has_keys('"') || has_keys('\'')) {
            return Ok(text.into());
        }
        match serde_json::from_str::<Vec<Value>>(text) {
            Ok(turns) => Self::of_turns(&turns),
            Err(cause) if has_keys('"') => Err(input!("it looks like a conversation, but is not JSON: {cause}")),
            Err(_) => Err(input!(
                "it is a conversation as Python prints one; write it as JSON, or save the file as JSON Lines"
            )),
        }
    }

    pub fn of_turns(turns: &[Value]) -> Result<Self> {
        let read = |(index, turn)| Message::read(turn).map_err(|e| e.at(format_args!("turn {index}")));
        let messages = turns.iter().enumerate().map(read).collect::<Result<_>>()?;
        let mut conversation = Conversation { messages, tools: None };
        let last = conversation.last_of_user().ok_or_else(|| input!("the conversation has no turn of the user's"))?;
        Ok(Self { text: last.content.clone(), conversation })
    }

    pub fn is_plain(&self) -> bool {
        self.conversation.is_empty()
    }

    /// The text that the model continues: plain text or a prefilled reply. `None` if the reply has not begun.
    pub fn open_end(&self) -> Option<&String> {
        let begun = self.conversation.messages.last().filter(|last| last.role == "assistant");
        if self.is_plain() { Some(&self.text) } else { begun.map(|turn| &turn.content) }
    }

    /// The prompt's text for display, followed by any prefilled reply.
    pub fn shown(&self) -> String {
        self.conversation.begun().map_or(self.text.clone(), |begun| format!("{} [assistant] {begun}", self.text))
    }

    /// The prompt's plain text, or the text of each turn.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let turns = self.conversation.contents().map(String::as_str);
        turns.chain(self.is_plain().then_some(self.text.as_str()))
    }

    /// A copy of this prompt with other text. In a conversation, the text replaces the last user turn.
    pub fn with_text(&self, text: &str) -> Self {
        let mut conversation = self.conversation.clone();
        if let Some(last) = conversation.last_of_user() {
            last.content = text.into();
        }
        Self { text: text.into(), conversation }
    }

    /// Turns plain text into a conversation of one user turn. A conversation is unchanged.
    pub fn into_conversation(mut self) -> Self {
        if self.is_plain() {
            self.conversation.messages.push(Message::new("user", &self.text));
        }
        self
    }

    /// Puts a system turn first. It is an error if the conversation has a different one.
    pub fn with_system(self, system: &str) -> Result<Self> {
        let mut prompt = self.into_conversation();
        let turn = Message::new("system", system);
        if prompt.conversation.messages[0] != turn {
            require!(
                !prompt.conversation.has_system(),
                "`system` differs from the conversation's own turn of the system's; give {} to leave it out",
                set_to("columns", "system=")
            );
            prompt.conversation.messages.insert(0, turn);
        }
        Ok(prompt)
    }

    /// Removes the last turn if it is the assistant's, and returns its text.
    pub fn take_reply(&mut self) -> Option<String> {
        self.conversation.messages.pop_if(|last| last.role == "assistant").map(|last| last.content)
    }

    /// Appends `words` to the assistant's reply at the end of the conversation, starting one if there is none.
    pub fn continued(self, words: &str) -> Self {
        let mut prompt = self.into_conversation();
        let begun = prompt.take_reply().unwrap_or_default();
        prompt.conversation.messages.push(Message::new("assistant", &(begun + words)));
        prompt
    }

    /// A key that is equal exactly for equal prompts, ignoring white space around plain text or a lone turn.
    pub fn key(&self) -> String {
        match &self.conversation {
            Conversation { messages, tools: None } if messages.len() <= 1 => self.text.trim().to_owned(),
            conversation => json!(conversation).to_string(),
        }
    }
}
