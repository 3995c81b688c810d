//! A compiled chat template.

use std::sync::Arc;

use chrono::{Local, NaiveDate, NaiveDateTime};
use minijinja::{Environment, Value};

use super::conversation::Conversation;
use super::files::TemplateFiles;
use super::recorder::{GENERATION, RECORDER, Recorder, Rendered, instrument};
use super::{builtins, python};
use crate::error::{Error, Result};
use crate::functions::site::CallSite;
use crate::functions::tokenizer::{CONFIG, Folder};

pub(super) const NAME: &str = "the chat template";

pub(crate) struct ChatTemplate {
    usual: CompiledTemplate,
    with_tools: Option<CompiledTemplate>,
}

pub(super) struct CompiledTemplate {
    jinja: Environment<'static>,
    /// Whether it marks what the assistant writes with `generation` tags.
    pub has_blocks: bool,
    /// The special tokens that it uses and no file names. Jinja would write nothing for them.
    unknown_tokens: Vec<&'static str>,
}

impl ChatTemplate {
    pub fn of(site: &mut CallSite, folder: &Folder) -> Result<Self> {
        let (files, now) = (TemplateFiles::read(site, folder)?, now(site)?);
        let compile = |source: &str| {
            let compiled = CompiledTemplate::new(source, &files, now)?;
            if !site.is_given("arguments") {
                compiled.check_tokens(&[])?;
            }
            Ok::<_, Error>(compiled)
        };
        let with_tools = files.tool_template.as_deref().map(compile).transpose()?;
        Ok(Self { usual: compile(&files.template)?, with_tools })
    }

    pub(super) fn for_conversation(
        &self,
        conversation: &Conversation,
    ) -> Result<&CompiledTemplate> {
        let with_tools = self.with_tools.as_ref().filter(|_| !conversation.tools.is_none());
        let compiled = with_tools.unwrap_or(&self.usual);
        compiled.check_tokens(&conversation.arguments).map(|()| compiled)
    }
}

fn now(site: &CallSite) -> Result<NaiveDateTime> {
    if !site.has("now") {
        return Ok(site.shared.started.with_timezone(&Local).naive_local());
    }
    site.get("now", "a date or a time, such as '2025-06-30' or '2025-06-30 14:00:00'", |value| {
        let text = value.as_text()?.replace(' ', "T");
        text.parse().ok().or_else(|| text.parse::<NaiveDate>().ok().map(Into::into))
    })
}

impl CompiledTemplate {
    fn new(source: &str, files: &TemplateFiles, now: NaiveDateTime) -> Result<Self> {
        // Jinja reads every kind of line end as "\n".
        let (source, has_blocks) = instrument(&source.replace("\r\n", "\n").replace('\r', "\n"));
        let mut jinja = builtins::environment(now);
        jinja.add_filter(GENERATION, Recorder::block);
        for (name, token) in &files.tokens {
            token.iter().for_each(|token| jinja.add_global(name.clone(), token));
        }
        let wrong = |cause| Error::spec(format!("{NAME} is wrong: {cause}"));
        jinja.add_template_owned(NAME, source).map_err(wrong)?;
        let used = jinja.get_template(NAME).map_err(wrong)?.undeclared_variables(false);
        let mut unknown_tokens = vec!["bos_token", "eos_token"];
        unknown_tokens.retain(|&name| used.contains(name) && !files.tokens.contains_key(name));
        Ok(Self { jinja, has_blocks, unknown_tokens })
    }

    fn check_tokens(&self, arguments: &[(Value, Value)]) -> Result<()> {
        let is_given = |name| arguments.iter().any(|(given, _)| given.as_str() == Some(name));
        match self.unknown_tokens.iter().find(|&&name| !is_given(name)) {
            None => Ok(()),
            Some(name) => Err(Error::spec(format!("{NAME} uses {name}, which no {CONFIG} gives"))
                .with_help(format!(
                    "put the model's {CONFIG} beside its tokenizer.json, or add arguments => {{{name}: '…'}}"
                ))),
        }
    }

    /// Writes `messages` in place of the conversation's own.
    pub fn render(&self, of: &Conversation, messages: &[Value], prompt: bool) -> Result<Rendered> {
        let recorder = Arc::new(Recorder::default());
        let ours = [
            ("messages", python::list(messages.to_vec())),
            ("tools", of.tools.clone()),
            ("documents", ().into()),
            ("add_generation_prompt", prompt.into()),
            (RECORDER, Value::from_dyn_object(Arc::clone(&recorder))),
        ];
        let ours = ours.into_iter().map(|(name, value)| (Value::from(name), value));
        let variables: Value = ours.chain(of.arguments.iter().cloned()).collect();
        (self.jinja.get_template(NAME))
            .and_then(|template| template.render_captured_to(variables, &*recorder).map(drop))
            .map_err(|cause| {
                Error::data(format!("{NAME} failed: {cause}"))
                    .with_help("mend the conversation, filter it out, or give another template")
            })?;
        Ok(recorder.finish())
    }
}
