//! A model's chat templates and the names of its special tokens, from the files that hold them.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value as Json;

use crate::error::{Error, Result};
use crate::functions::site::{CallSite, LoadedFile};
use crate::functions::tokenizer::{CONFIG, Folder};

const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const TOKENS: &str = "special_tokens_map.json";
const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
                      {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

pub(super) struct TemplateFiles {
    pub template: String,
    /// What the model has instead for conversations with tools.
    pub tool_template: Option<String>,
    /// Such as `bos_token`. `None` where the model says that it has no such token.
    pub tokens: BTreeMap<String, Option<String>>,
}

impl TemplateFiles {
    /// The template that the argument `template` gives, or else the one in `folder`.
    pub fn read(site: &mut CallSite, folder: &Folder) -> Result<Self> {
        let given = site.has("template").then(|| site.text("template")).transpose()?;
        let is_config = |given: &str| given.ends_with(".json") && !given.contains('{');
        let (config, tokens) = match given.as_deref().filter(|given| is_config(given)) {
            Some(path) => {
                let config = site.read(Path::new(path))?.json(Path::new(path))?;
                let tokens = tokens_in(&config);
                (config, tokens)
            }
            None => {
                let config = folder.json(site, CONFIG)?;
                let tokens = special_tokens(site, folder, &config)?;
                (config, tokens)
            }
        };
        let text = |file: LoadedFile| String::from_utf8_lossy(&file.bytes).into_owned();
        let named = || (in_config(&config, "default"), in_config(&config, "tool_use"));
        let (template, tool_template) = match given.as_deref() {
            Some("chatml") => (Some(CHATML.into()), None),
            Some(given) if given.contains("{{") || given.contains("{%") => {
                (Some(given.into()), None)
            }
            Some(given) if is_config(given) => named(),
            Some(given) => (Some(text(site.read(Path::new(given))?)), None),
            None => match folder.read(site, TEMPLATE)?.map(text) {
                Some(template) if site.is_given("tools") => {
                    (Some(template), folder.read(site, TOOL_TEMPLATE)?.map(text))
                }
                Some(template) => (Some(template), None),
                None => named(),
            },
        };
        let template = template.ok_or_else(|| {
            Error::spec(format!("there is no chat template in {TEMPLATE} or {CONFIG}"))
                .with_help("add template => 'chatml', or give a template's path or its text")
        })?;
        Ok(Self {
            template,
            tool_template: tool_template.filter(|_| site.is_given("tools")),
            tokens,
        })
    }
}

fn in_config(config: &Json, name: &str) -> Option<String> {
    let template = match &config["chat_template"] {
        Json::Array(named) => &named.iter().find(|each| each["name"] == name)?["template"],
        Json::Object(named) => named.get(name)?,
        only => Some(only).filter(|_| name == "default")?,
    };
    template.as_str().map(Into::into)
}

fn special_tokens(
    site: &mut CallSite,
    folder: &Folder,
    config: &Json,
) -> Result<BTreeMap<String, Option<String>>> {
    let mut tokens = tokens_in(config);
    // Models that were saved before the config listed its added tokens name them in another file.
    if config.get("added_tokens_decoder").is_none()
        && let Some(path) = folder.find(TOKENS)?
    {
        let file = LoadedFile::read(&path, &site.shared.threads.pool)?;
        let mut others = tokens_in(&file.json(&path)?);
        others.retain(|name, token| tokens.get(name) != Some(token));
        if !others.is_empty() {
            site.note(&folder.spelled(TOKENS), file.digest());
        }
        tokens.extend(others);
    }
    Ok(tokens)
}

fn tokens_in(config: &Json) -> BTreeMap<String, Option<String>> {
    let usual =
        config.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token"));
    let extra = config["extra_special_tokens"].as_object().into_iter().flatten();
    let text = |token: &Json| token.as_str().or(token["content"].as_str()).map(String::from);
    usual.chain(extra).map(|(name, token)| (name.clone(), text(token))).collect()
}
