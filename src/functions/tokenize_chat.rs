//! `tokenize_chat`: a conversation as token ids, with labels for the turns that are trained on.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListArray, StringArray, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, FieldRef, Fields};

use super::chat::{Chat, ChatTemplate, Conversation, TrainOn};
use super::definition::Definition;
use super::kernel::{Kernel, Need};
use super::signature::{Takes, Timing, parameter};
use super::tokenize::TOKENIZER;
use super::tokenizer::{TextEncoder, Tokenizer, Tokens};
use super::{json_text, lists};
use crate::batch::LABEL_MARK;
use crate::error::{Error, ErrorKind, Result};
use crate::monitor::Monitor;
use crate::rows::item_of;
use crate::source::Places;
use crate::task::CancelToken;
use crate::warning::Warning;

pub(super) const DEFINITION: Definition = Definition {
    name: "tokenize_chat",
    timing: Timing::Once,
    parameters: &[
        parameter(
            "messages",
            Takes::Expression,
            "A list of structs with `role` and `content`, or its JSON as text. The template sees any other fields too. A message whose `weight` is 0 is never trained on.",
        ),
        TOKENIZER,
        parameter(
            "template",
            Takes::MaybeConstant,
            "A Jinja template, the path of one or of a `tokenizer_config.json`, or `'chatml'`. Default: `chat_template.jinja` or `tokenizer_config.json` beside the tokenizer.",
        ),
        parameter(
            "train_on",
            Takes::Default("'assistant'"),
            "The role whose turns are trained on, `'last'` for the assistant's last turn alone, or `'all'`.",
        ),
        parameter(
            "tools",
            Takes::MaybeExpression,
            "The schemas of the tools that the model may call: a list of structs, or its JSON as text.",
        ),
        parameter(
            "arguments",
            Takes::MaybeExpression,
            "The template's own variables: a struct such as `{enable_thinking: false}`, or its JSON as text.",
        ),
        parameter(
            "generation_prompt",
            Takes::Default("false"),
            "Ends the text with the prompt for the assistant's next turn.",
        ),
        parameter(
            "now",
            Takes::MaybeConstant,
            "The time that the template's `strftime_now` writes, such as `'2025-06-30'`. Default: the local time at which the snapshot's build was planned.",
        ),
    ],
    about: "A struct of two int64 lists of one length: `ids`, the tokens of the conversation as \
            transformers' `apply_chat_template` writes it, and `labels`, the same ids with −100 where \
            they are not trained on.\n\nLabels follow the template's `{% generation %}` tags. Without \
            any, an assistant's turn runs from the end of the generation prompt through whatever closes \
            the turn. Labels are not shifted. `labels` pads with −100, also as a column of its own. \
            See [text.md](text.md#chat).",
    example: "SELECT tokenize_chat([{role: 'user', content: 'hello'}, {role: 'assistant', content: 'hi'}],
                     'data/tokenizer') AS chat;
-- chat__ids: [[5, 47, 3, 6, 48, 3]]
-- chat__labels: [[-100, -100, -100, -100, 48, 3]]",
    build: |site| {
        let tokenizer = Tokenizer::of(site)?;
        let template = ChatTemplate::of(site, &tokenizer.folder)?;
        let train_on = match site.text("train_on")?.as_str() {
            "all" => TrainOn::All,
            "last" => TrainOn::Last,
            role => TrainOn::Role(role.into()),
        };
        site.shared.has_labels = true;
        Ok(Arc::new(TokenizeChat {
            tokenizer,
            template,
            train_on,
            prompt: site.flag("generation_prompt")?,
            given: site.given.clone(),
            places: Arc::clone(&site.shared.places),
            monitor: site.shared.monitor.clone(),
            cancel: site.shared.threads.cancel.clone(),
        }))
    },
};

struct TokenizeChat {
    tokenizer: Arc<Tokenizer>,
    template: ChatTemplate,
    train_on: TrainOn,
    prompt: bool,
    /// The name of each argument. The plan may add one more: each row's place in its file.
    given: Vec<&'static str>,
    places: Arc<Places>,
    monitor: Monitor,
    cancel: CancelToken,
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

pub(super) fn labelled_type() -> DataType {
    DataType::Struct(fields())
}

/// A struct of the lists `ids` and `labels`.
pub(super) fn labelled(
    offsets: OffsetBuffer<i32>,
    ids: Vec<i64>,
    labels: Vec<i64>,
) -> Result<ArrayRef> {
    let list = |(item, values): (FieldRef, Vec<i64>)| {
        let values = Arc::new(Int64Array::from(values));
        Arc::new(ListArray::new(item, offsets.clone(), values, None)) as ArrayRef
    };
    let lists = items().into_iter().zip([ids, labels]).map(list).collect();
    Ok(Arc::new(StructArray::try_new(fields(), lists, None)?))
}

impl TokenizeChat {
    fn encode(
        &self,
        json: &[StringArray],
        row: usize,
        encoder: &mut TextEncoder,
        tokens: &mut Tokens,
    ) -> Result<()> {
        let argument = |name| {
            let texts = &json[self.given.iter().position(|&given| given == name)?];
            texts.is_valid(row).then(|| texts.value(row))
        };
        let Some(messages) = argument("messages") else { return Ok(()) };
        let conversation = Conversation::read(messages, argument("tools"), argument("arguments"))?;
        if conversation.is_empty() {
            return Ok(());
        }
        let chat = Chat::render(&self.template, &conversation, self.prompt)?;
        let trained = chat.trained(&self.train_on)?;
        if trained.is_none() && !self.prompt {
            self.monitor.warn(Warning::NoLabels, format_args!(
                "tokenize_chat met a conversation with no message from '{}', whose labels are all -100",
                self.train_on.role()
            ));
        }
        encoder.append_labelled(chat.text(), &trained.unwrap_or_default(), tokens)
    }

    /// What an error calls the conversation in `row`.
    fn name(&self, arguments: &[ArrayRef], messages: &StringArray, row: usize) -> String {
        const SHOWN_LETTERS: usize = 100;
        let place = arguments.get(self.given.len());
        place.and_then(|places| self.places.name(places, row, &self.cancel)).unwrap_or_else(|| {
            let start: String = messages.value(row).chars().take(SHOWN_LETTERS).collect();
            format!("the conversation that starts {start}")
        })
    }
}

impl Kernel for TokenizeChat {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        for (&name, data_type) in self.given.iter().zip(arguments) {
            let item = item_of(data_type).ok();
            let fits = match (name, data_type, item.as_ref().map(|item| item.data_type())) {
                (_, DataType::Utf8 | DataType::Null, _) => true,
                ("arguments", ..) => matches!(data_type, DataType::Struct(_) | DataType::Map(..)),
                ("messages", _, Some(DataType::Struct(own))) => {
                    own.find("role").and(own.find("content")).is_some()
                }
                (.., item) => item.is_some_and(|item| !item.is_primitive()),
            };
            let (wanted, example) = match name {
                _ if fits => continue,
                "messages" => (
                    "it takes a list of structs with role and content",
                    "array_transform(turns, t -> {role: t.speaker, content: t.text})",
                ),
                "tools" => ("tools is a list of structs", "[{type: 'function', function: f}]"),
                _ => ("arguments is a struct", "{enable_thinking: false}"),
            };
            return Err(Error::spec(format!("{wanted}, not {data_type}"))
                .with_help(format!("build it, as in {example}")));
        }
        Ok(labelled_type())
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        /// Rendering and tokenizing a conversation cost about as much as this many times its text.
        const COST: usize = 4;
        let json = arguments[..self.given.len()].iter().map(|array| match array.as_string_opt() {
            Some(texts) => Ok(texts.clone()),
            None => json_text::encode(array),
        });
        let json = json.collect::<Result<Vec<_>>>()?;
        let (rows, bytes) = (json[0].len(), json[0].offsets().lengths().sum::<usize>() * COST);
        // The error that is returned is the last to be met.
        let failed = AtomicUsize::new(usize::MAX);
        let encoded = self.tokenizer.encode_rows(rows, bytes, &|encoder, row, tokens| {
            self.encode(&json, row, encoder, tokens).inspect_err(|_| failed.store(row, Relaxed))
        });
        let Tokens { ids, labels, lengths, .. } =
            encoded.map_err(|error| match (error.kind(), failed.into_inner()) {
                (ErrorKind::Data, row) if row < rows => {
                    error.within(self.name(arguments, &json[0], row))
                }
                _ => error,
            })?;
        labelled(lists::offsets(lengths)?, ids, labels)
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Loaded(Arc::clone(&self.tokenizer) as _))
    }
}
