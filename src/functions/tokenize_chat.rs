//! `tokenize_chat`: a conversation as token ids, with labels for the turns that are trained on.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListArray, RecordBatch, StructArray};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use serde_json::Value as Json;

use super::call::Kernel;
use super::chat_template::{ChatTemplate, Message};
use super::definition::parameter;
use super::tokenize::TOKENIZER;
use super::tokenizer::{Encoder, Tokenizer, Tokens};
use super::{Definition, Need, Takes, Timing, lists};
use crate::batch::LABEL_MARK;
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::warning::Warning;

pub(super) const DEFINITION: Definition = Definition {
    name: "tokenize_chat",
    timing: Timing::Once,
    parameters: &[
        parameter("messages", Takes::Expression, "A list of structs with `role` and `content`. The content is text, or a list of parts that each have `text` or `value`. The template sees any other fields too."),
        TOKENIZER,
        parameter("template", Takes::MaybeConstant, "A Jinja template, the path of one or of a `tokenizer_config.json`, or `'chatml'`. Default: `chat_template.jinja` or `tokenizer_config.json` beside the tokenizer."),
        parameter("train_on", Takes::Default("'assistant'"), "The role whose turns are trained on, or `'all'`."),
    ],
    about: "A struct of two int64 lists of one length: `ids`, the tokens of the whole conversation as \
            the template writes it, and `labels`, the same ids with −100 where they are not trained \
            on.\n\nAn assistant's turn runs from the end of the generation prompt through whatever \
            closes the turn. Labels are not shifted. `labels` pads with −100, also as a column of its own.",
    example: "SELECT tokenize_chat([{role: 'user', content: 'hello'}, {role: 'assistant', content: 'hi'}],
                     'data/tokenizer') AS chat;
-- chat__ids: [[5, 47, 3, 6, 48, 3]]
-- chat__labels: [[-100, -100, -100, -100, 48, 3]]",
    build: |site| {
        let tokenizer = Tokenizer::of(site)?;
        let template = ChatTemplate::of(site, tokenizer.folder())?;
        let role = Some(site.text("train_on")?).filter(|role| role != "all");
        site.shared.has_labels = true;
        let monitor = site.shared.work.monitor.clone();
        Ok(Arc::new(TokenizeChat { tokenizer, template, role, monitor }))
    },
};

struct TokenizeChat {
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    role: Option<String>,
    monitor: Monitor,
}

fn items() -> [FieldRef; 2] {
    let label = Field::new_list_field(DataType::Int64, true);
    [
        lists::item(DataType::Int64),
        Arc::new(label.with_metadata([(LABEL_MARK.into(), "".into())].into())),
    ]
}

fn fields() -> Fields {
    let field = |(name, item)| Field::new(name, DataType::List(item), true);
    ["ids", "labels"].into_iter().zip(items()).map(field).collect()
}

fn messages_of(structs: &ArrayRef) -> Result<Vec<Message>> {
    let wrong = |what: &str| {
        Error::data(format!("a message {what}"))
            .with_help("filter such conversations out, or mend them with array_transform")
    };
    if structs.null_count() > 0 {
        return Err(wrong("is null"));
    }
    let mut writer = arrow::json::LineDelimitedWriter::new(Vec::new());
    writer.write(&RecordBatch::from(structs.as_struct()))?;
    writer.finish()?;
    let lines = writer.into_inner();
    let message = |fields: serde_json::Result<Json>| {
        let mut fields = fields.map_err(|cause| wrong(&format!("cannot be read: {cause}")))?;
        let part = |part: &Json| {
            part["text"].as_str().or(part["value"].as_str()).or(part.as_str()).map(String::from)
        };
        let is_text = |part: &Json| part["type"].as_str().is_none_or(|kind| kind == "text");
        let content = match &fields["content"] {
            Json::Array(parts) if parts.iter().all(is_text) => parts.iter().map(part).collect(),
            // A message that only calls a tool has none.
            Json::Null => Some(String::new()),
            text => text.as_str().map(String::from),
        };
        let content = content.ok_or_else(|| wrong("has content that is not text"))?;
        let role = fields["role"].as_str().ok_or_else(|| wrong("has no role"))?.to_owned();
        fields["content"] = content.as_str().into();
        Ok(Message { role, content, fields: minijinja::Value::from_serialize(&fields) })
    };
    serde_json::Deserializer::from_slice(&lines).into_iter().map(message).collect()
}

impl TokenizeChat {
    fn encode(
        &self,
        messages: &[Message],
        encoder: &mut Encoder,
        tokens: &mut Tokens,
    ) -> Result<()> {
        let text = self.template.render(messages, false)?;
        let Some(role) = &self.role else {
            return encoder.append_labelled(&text, &[Range { start: 0, end: text.len() }], tokens);
        };
        let trained = (0..messages.len()).filter(|&at| messages[at].role == *role);
        let spans = trained
            .map(|at| self.template.span(messages, at, &text))
            .collect::<Result<Vec<_>>>()?;
        if spans.is_empty() {
            self.monitor.warn(Warning::NoLabels, format_args!(
                "tokenize_chat met a conversation with no message from '{role}', whose labels are all -100"
            ));
        }
        encoder.append_labelled(&text, &spans, tokens)
    }
}

impl Kernel for TokenizeChat {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match lists::item_of(&arguments[0]).as_ref().map(|item| item.data_type()) {
            Ok(DataType::Struct(own)) if own.find("role").and(own.find("content")).is_some() => {
                Ok(DataType::Struct(fields()))
            }
            _ => Err(Error::spec(format!(
                "it takes a list of structs with role and content, not {}",
                arguments[0]
            ))
            .with_help(
                "build them, as in array_transform(turns, t -> {role: t.speaker, content: t.text})",
            )),
        }
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        /// Rendering a message costs about as much as tokenizing this much text.
        const BYTES_PER_MESSAGE: usize = 512;
        let (offsets, structs) = lists::compact(&arguments[0])?;
        let bytes = structs.len() * BYTES_PER_MESSAGE;
        let Tokens { ids, labels, lengths } =
            self.tokenizer.encode_rows(arguments[0].len(), bytes, &|encoder, row, tokens| {
                let (first, end) = (offsets[row] as usize, offsets[row + 1] as usize);
                match first < end {
                    true => self.encode(
                        &messages_of(&structs.slice(first, end - first))?,
                        encoder,
                        tokens,
                    ),
                    false => Ok(()),
                }
            })?;
        let offsets = lists::offsets(lengths)?;
        let list = |(item, values): (FieldRef, Vec<i64>)| {
            Arc::new(ListArray::new(
                item,
                offsets.clone(),
                Arc::new(Int64Array::from(values)),
                None,
            )) as ArrayRef
        };
        Ok(Arc::new(StructArray::try_new(
            fields(),
            items().into_iter().zip([ids, labels]).map(list).collect(),
            None,
        )?))
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Loaded(Arc::clone(&self.tokenizer) as _))
    }
}
