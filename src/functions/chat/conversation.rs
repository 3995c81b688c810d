//! One row's messages, tools and arguments, as `apply_chat_template` hands them to a template.

use minijinja::Value;
use minijinja::value::{Rest, ValueKind};

use super::dumps::to_json;
use super::python::{self, Str, is_list, loads};
use crate::error::{Error, Result};
use crate::source::formats::json::read_whole;

/// What a message's reasoning may be called, from the name that counts first.
const REASONING: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

pub(crate) struct Conversation {
    pub(super) messages: Vec<Message>,
    pub(super) tools: Value,
    pub(super) arguments: Vec<(Value, Value)>,
}

pub(super) struct Message {
    pub role: String,
    /// Undefined if there is none, as where a message only calls a tool.
    pub content: Value,
    /// Its weight is 0.
    pub is_ignored: bool,
    index: usize,
    fields: Vec<(Value, Value)>,
}

impl Conversation {
    /// Each part is JSON.
    pub fn read(messages: &str, tools: Option<&str>, arguments: Option<&str>) -> Result<Self> {
        let messages = objects(Some(messages), "messages")?.unwrap_or_default();
        let messages = messages.iter().enumerate().map(Message::new).collect::<Result<_>>()?;
        let tools = objects(tools, "tools")?.map_or(().into(), python::list);
        let arguments = parse(arguments.unwrap_or_default(), "arguments")?;
        if !matches!(arguments.kind(), ValueKind::Map | ValueKind::None) {
            return Err(Error::data("arguments is not a struct")
                .with_help("write it as in arguments => {enable_thinking: false}"));
        }
        let is_ours = |name: &Value| {
            matches!(name.as_str(), Some("messages" | "tools" | "add_generation_prompt"))
        };
        if let Some(name) = python::items(&arguments).find(is_ours) {
            return Err(Error::data(format!("arguments cannot set {name}"))
                .with_help("use the function's own messages, tools and generation_prompt"));
        }
        Ok(Self { messages, tools, arguments: python::entries(&arguments).collect() })
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }
}

/// Data sets often keep JSON inside a string, so such a string is read in turn.
fn parse(json: &str, what: &str) -> Result<Value> {
    if json.trim().is_empty() {
        return Ok(().into());
    }
    let value = read_whole(json.as_bytes(), loads)
        .map_err(|error| error.within(format_args!("{what} cannot be read as JSON")))?;
    value.as_str().map_or(Ok(value.clone()), |inner| parse(inner, what))
}

fn objects(json: Option<&str>, what: &str) -> Result<Option<Vec<Value>>> {
    let wrong = |problem: String| {
        Error::data(problem).with_help("filter such rows out, or mend them with array_transform")
    };
    let object = |(at, item): (usize, Value)| {
        let item = item.as_str().map_or(Ok(item.clone()), |json| parse(json, what))?;
        match item.kind() {
            ValueKind::Map => Ok(item),
            ValueKind::None => Err(wrong(format!("item {} of {what} is null", at + 1))),
            _ => Err(wrong(format!("item {} of {what} is not an object", at + 1))),
        }
    };
    match parse(json.unwrap_or_default(), what)? {
        all if all.is_none() => Ok(None),
        all if is_list(&all) => {
            python::items(&all).enumerate().map(object).map(|item| item.map(Some)).collect()
        }
        _ => Err(wrong(format!("{what} is not a list"))),
    }
}

impl Message {
    fn new((index, object): (usize, &Value)) -> Result<Self> {
        let field =
            |name| object.get_attr(name).ok().filter(|it| !it.is_undefined() && !it.is_none());
        let role = field("role").and_then(|role| role.as_str().map(String::from));
        let role = role.ok_or_else(|| {
            Error::data(format!("message {} has no role", index + 1))
                .with_help("filter such rows out, or mend them with array_transform")
        })?;
        // transformers drops a message's nulls, and gives its reasoning the names that templates
        // read.
        let mut fields: Vec<_> = python::entries(object).filter(|(_, it)| !it.is_none()).collect();
        if let Some(reasoning) = REASONING.into_iter().find_map(field) {
            fields.insert(0, (REASONING[1].into(), reasoning.clone()));
            fields.push((REASONING[0].into(), reasoning));
        }
        let is_zero = |weight: String| weight == "False" || weight.parse() == Ok(0.0);
        let is_ignored = field("weight").is_some_and(|weight| is_zero(Str(&weight).to_string()));
        Ok(Self { role, content: field("content").unwrap_or_default(), is_ignored, index, fields })
    }

    /// What the template sees, with `content` in place of its own.
    pub fn with_content(&self, content: Value) -> Value {
        let content = Some(("content".into(), content)).filter(|(_, it)| !it.is_undefined());
        python::dict(self.fields.iter().cloned().chain(content).collect(), Some(self.index))
    }

    /// Its content as one text. `None` if a part of it is not text, such as an image.
    pub fn text(&self) -> Option<Value> {
        Some(match self.content.kind() {
            ValueKind::String => self.content.clone(),
            ValueKind::Undefined => "".into(),
            ValueKind::Seq if self.has_parts() => {
                let parts = python::items(&self.content).map(|part| Some(text_of(&part)?.1));
                parts.collect::<Option<String>>()?.into()
            }
            _ => to_json(&self.content, Rest(Vec::new())).ok()?.into(),
        })
    }

    /// Whether its content is a list of parts, rather than text or a tool's result.
    pub fn has_parts(&self) -> bool {
        let is_part = |part: Value| {
            text_of(&part).is_some() || part.get_attr("type").is_ok_and(|it| !it.is_undefined())
        };
        let mut parts = python::items(&self.content).peekable();
        is_list(&self.content)
            && match self.role == "tool" {
                true => {
                    parts.peek().is_some()
                        && parts.all(|part| !is_plain(&part) && text_of(&part).is_some())
                }
                false => parts.all(is_part),
            }
    }

    /// Its parts with `mark` for each one's text, or `None` if no part has any.
    pub fn marked(&self, mark: &str) -> Option<Value> {
        let marked = |part: Value| match text_of(&part) {
            Some((Some(key), _)) => python::dict(
                python::entries(&part).chain([(key.into(), mark.into())]).collect(),
                None,
            ),
            Some((None, _)) => mark.into(),
            None => part,
        };
        let parts = || python::items(&self.content);
        (self.has_parts() && parts().any(|part| text_of(&part).is_some()))
            .then(|| python::list(parts().map(marked).collect()))
    }
}

fn is_plain(part: &Value) -> bool {
    part.kind() == ValueKind::String
}

/// A part's text, and the key that it is under unless the part is a bare string.
fn text_of(part: &Value) -> Option<(Option<&'static str>, String)> {
    let under = |key| Some(part.get_attr(key).ok()?.as_str()?.to_owned());
    match part.as_str() {
        Some(text) => Some((None, text.into())),
        None if under("type").is_some_and(|kind| kind != "text") => None,
        None => ["text", "value"].into_iter().find_map(|key| Some((Some(key), under(key)?))),
    }
}
