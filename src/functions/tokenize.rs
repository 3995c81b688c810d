//! `tokenize`: text as token ids.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array, ListArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;

use super::call::Kernel;
use super::definition::{Parameter, parameter};
use super::tokenizer::{Tokenizer, Tokens};
use super::{Definition, Need, Takes, Timing, lists};
use crate::error::{Error, Result};

pub(super) const TOKENIZER: Parameter = parameter(
    "tokenizer",
    Takes::Constant,
    "The local path of a Hugging Face `tokenizer.json`, or of its folder.",
);

pub(super) const DEFINITION: Definition = Definition {
    name: "tokenize",
    timing: Timing::Once,
    parameters: &[
        parameter("text", Takes::Expression, "Text, or lists of text."),
        TOKENIZER,
        parameter(
            "special",
            Takes::Default("true"),
            "Adds the tokenizer's own tokens, such as `[CLS]` and `[SEP]`.",
        ),
    ],
    about: "A list of int64 token ids, as Hugging Face's tokenizers give them.\n\nTruncation and \
            padding that the file asks for are left off: `pad` does both, and the summary counts them.",
    example: "SELECT tokenize('my card is late', 'data/tokenizer') AS ids;
-- ids: [[2, 60, 33, 52, 57, 3]]",
    build: |site| {
        Ok(Arc::new(Tokenize { special: site.flag("special")?, tokenizer: Tokenizer::of(site)? }))
    },
};

struct Tokenize {
    tokenizer: Arc<Tokenizer>,
    special: bool,
}

impl Kernel for Tokenize {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match lists::leaf_type(&arguments[0]) {
            DataType::Utf8 | DataType::Null => {
                Ok(lists::around(&arguments[0], DataType::List(lists::item(DataType::Int64))))
            }
            other => Err(Error::spec(format!("it takes text, not {other}"))
                .with_help("cast the value, as in x::TEXT")),
        }
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        lists::map(&arguments[0], &mut |texts| {
            let texts = cast(texts, &DataType::Utf8)?;
            let texts = texts.as_string::<i32>();
            let bytes = texts.offsets()[texts.len()] - texts.offsets()[0];
            let Tokens { ids, lengths, .. } = self.tokenizer.encode_rows(
                texts.len(),
                bytes as usize,
                &|encoder, row, tokens| match texts.is_valid(row) {
                    true => encoder.append(texts.value(row), self.special, &mut tokens.ids),
                    false => Ok(()),
                },
            )?;
            let (item, ids) = (lists::item(DataType::Int64), Arc::new(Int64Array::from(ids)));
            Ok(Arc::new(ListArray::try_new(
                item,
                lists::offsets(lengths)?,
                ids,
                texts.nulls().cloned(),
            )?))
        })
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Loaded(Arc::clone(&self.tokenizer) as _))
    }
}
