//! A Jinja chat template, as Hugging Face's models ship them, and where each message lands in it.

use std::ops::Range;
use std::path::Path;
use std::sync::LazyLock;

use minijinja::value::{Kwargs, Value};
use minijinja::{Environment, ErrorKind, context};
use regex::Regex;
use serde_json::Value as Json;

use super::Site;
use crate::error::{Error, Result};

const NAME: &str = "the chat template";
const CONFIG: &str = "tokenizer_config.json";
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub(super) struct ChatTemplate(Environment<'static>);

pub(super) struct Message {
    pub role: String,
    pub content: String,
    /// All of its fields, for the template.
    pub fields: Value,
}

impl ChatTemplate {
    /// The one that the argument `template` gives, or else the one in the tokenizer's `folder`.
    pub fn of(site: &mut Site, folder: &Path) -> Result<Self> {
        let given = site.has("template").then(|| site.text("template")).transpose()?;
        let base = site.shared.base.clone();
        let beside = |name| Some(folder.join(name)).filter(|path| base.join(path).is_file());
        let is_config = |given: &&String| given.ends_with(".json") && !given.contains('{');
        let config =
            match given.as_ref().filter(is_config).map(Into::into).or_else(|| beside(CONFIG)) {
                Some(path) => {
                    serde_json::from_slice(&site.read(&path)?.bytes).map_err(|cause| {
                        Error::spec(format!("{} is not JSON: {cause}", path.display()))
                    })?
                }
                None => Json::Null,
            };
        let mut read = |path: &Path| {
            Ok::<_, Error>(String::from_utf8_lossy(&site.read(path)?.bytes).into_owned())
        };
        let source = match &given {
            Some(given) if given == "chatml" => Some(CHATML.into()),
            Some(given) if given.contains("{{") || given.contains("{%") => Some(given.clone()),
            Some(given) if is_config(&given) => in_config(&config),
            Some(given) => Some(read(Path::new(given))?),
            None => match beside("chat_template.jinja") {
                Some(path) => Some(read(&path)?),
                None => in_config(&config),
            },
        };
        let source = source.ok_or_else(|| {
            Error::spec(format!("there is no chat template in chat_template.jinja or {CONFIG}"))
                .with_help("add template => 'chatml', or give a template's path or its text")
        })?;
        Self::compile(&source, &config)
    }

    fn compile(source: &str, config: &Json) -> Result<Self> {
        // Some templates mark the assistant's part with a tag that only transformers knows.
        static GENERATION: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")
                .expect("the pattern is fixed")
        });
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment
            .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        let tokens =
            config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
        for (name, token) in tokens {
            if let Some(text) = token.as_str().or(token["content"].as_str()) {
                environment.add_global(name.clone(), text);
            }
        }
        let wrong = |cause| Error::spec(format!("{NAME} is wrong: {cause}"));
        let source = GENERATION.replace_all(source, "${1}with${2}").into_owned();
        environment.add_template_owned(NAME, source).map_err(wrong)?;
        let used = environment.get_template(NAME).map_err(wrong)?.undeclared_variables(false);
        let is_missing = |name: &&str| used.contains(*name) && config.get(*name).is_none();
        if let Some(name) = ["bos_token", "eos_token"].into_iter().find(is_missing) {
            return Err(Error::spec(format!("{NAME} uses {name}, which no {CONFIG} gives"))
                .with_help(format!("put the model's {CONFIG} beside its tokenizer.json")));
        }
        Ok(Self(environment))
    }

    pub fn render(&self, messages: &[Message], prompt: bool) -> Result<String> {
        let messages: Value = messages.iter().map(|message| message.fields.clone()).collect();
        (self.0.get_template(NAME))
            .and_then(|template| {
                template.render(context!(messages, add_generation_prompt => prompt))
            })
            .map_err(|cause| Error::data(format!("{NAME} failed: {cause}")))
    }

    /// The bytes of `whole` that the model writes for message `index`: from the end of the prompt
    /// for it to the end of its turn.
    pub fn span(&self, messages: &[Message], index: usize, whole: &str) -> Result<Range<usize>> {
        let shared = |part: String| {
            let same = part.bytes().zip(whole.bytes()).take_while(|(ours, theirs)| ours == theirs);
            whole.floor_char_boundary(same.count())
        };
        let Message { role, content, .. } = &messages[index];
        let before = self.render(&messages[..index], role == "assistant");
        // Many templates cannot render a conversation with no messages.
        let start = if index == 0 { before.map_or(0, shared) } else { shared(before?) };
        let span = start..shared(self.render(&messages[..=index], false)?);
        match whole.get(span.clone()).is_some_and(|turn| turn.contains(content.trim())) {
            true => Ok(span),
            false => Err(Error::data(format!(
                "{NAME} rewrites message {} of a conversation, so its tokens cannot be told apart",
                index + 1
            ))
            .with_help("use a template that only appends each message, or train_on => 'all'")),
        }
    }
}

fn in_config(config: &Json) -> Option<String> {
    let template = match &config["chat_template"] {
        Json::Array(named) => &named.iter().find(|each| each["name"] == "default")?["template"],
        only => only,
    };
    template.as_str().map(Into::into)
}

/// JSON as Python writes it: with a space after each separator, and nothing escaped for HTML.
fn to_json(value: &Value, options: Kwargs) -> Result<String, minijinja::Error> {
    use serde::Serialize;
    let indent = options.get::<Option<usize>>("indent")?;
    let spaces = b" ".repeat(indent.unwrap_or(0).min(16));
    let formatter = serde_json::ser::PrettyFormatter::with_indent(&spaces);
    let mut writer = serde_json::Serializer::with_formatter(Vec::new(), formatter);
    (value.serialize(&mut writer))
        .map_err(|cause| minijinja::Error::new(ErrorKind::BadSerialization, cause.to_string()))?;
    let text = String::from_utf8_lossy(&writer.into_inner()).into_owned();
    Ok(if indent.is_some() { text } else { text.replace(",\n", ", ").replace('\n', "") })
}
