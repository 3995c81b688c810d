//! `tokenize`: text as token ids.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arrow::array::{
    Array, ArrayRef, AsArray, FixedSizeListArray, Int64Array, ListArray, StructArray,
};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};

use super::definition::Definition;
use super::kernel::{Kernel, Need};
use super::lists;
use super::signature::{Parameter, Takes, Timing, parameter};
use super::tokenizer::{Detail, EncodeOptions, TextEncoder, Tokenizer, Tokens};
use crate::batch::Cuts;
use crate::error::{Error, Result};
use crate::rows::{compact, item_of};

pub(super) const TOKENIZER: Parameter = parameter(
    "tokenizer",
    Takes::Constant,
    "The path of a `tokenizer.json`, a BERT `vocab.txt` or their folder, or a model's name on the Hugging Face Hub. See [text.md](text.md#tokenizers).",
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
        parameter(
            "pair",
            Takes::MaybeExpression,
            "A second text, such as the passage for a question. Where it is null, `text` stands alone.",
        ),
        parameter(
            "max_length",
            Takes::MaybeConstant,
            "The most tokens, counting the special ones, which are kept. Texts lose their ends, the longer of a pair first.",
        ),
        parameter(
            "details",
            Takes::Default("false"),
            "Gives a struct of `ids`, `type_ids`, `word_ids` (−1 for a special token) and `offsets`: each token's first character in its text, from 0, and the one after its last.",
        ),
        parameter(
            "pretokenized",
            Takes::Default("false"),
            "`text` and `pair` are each a list of words, which `word_ids` then count. Offsets are within a word.",
        ),
    ],
    about: "A list of int64 token ids, as Hugging Face's tokenizers give them.\n\nTruncation and \
            padding that the file asks for are left off: `max_length` and `pad` do them, and the summary \
            counts them.",
    example: "SELECT tokenize('my card is late', 'data/tokenizer') AS ids,
       tokenize('my card is late', 'data/tokenizer', pair => 'hi', max_length => 6, details => true) AS t;
-- ids: [[2, 60, 33, 52, 57, 3]]
-- t__ids: [[2, 60, 33, 3, 48, 3]]
-- t__type_ids: [[0, 0, 0, 0, 1, 1]]
-- t__word_ids: [[-1, 0, 1, -1, 0, -1]]",
    build: |site| {
        let max_length = site.has("max_length").then(|| site.count("max_length", 1..=1 << 30));
        let options = EncodeOptions {
            special: site.flag("special")?,
            max_length: max_length.transpose()?.map(|length| length as usize),
            details: site.flag("details")?,
        };
        Ok(Arc::new(Tokenize {
            options,
            pretokenized: site.flag("pretokenized")?,
            tokenizer: Tokenizer::of(site)?,
            cut_tokens: Arc::clone(&site.shared.cut_tokens),
        }))
    },
};

struct Tokenize {
    tokenizer: Arc<Tokenizer>,
    options: EncodeOptions,
    pretokenized: bool,
    cut_tokens: Arc<AtomicU64>,
}

fn numbers() -> DataType {
    DataType::List(lists::item(DataType::Int64))
}

fn detail_fields() -> Fields {
    let offsets = DataType::FixedSizeList(lists::item(DataType::Int64), 2);
    let numbers = ["ids", "type_ids", "word_ids"].map(|name| Field::new(name, numbers(), true));
    numbers.into_iter().chain([Field::new_list("offsets", lists::item(offsets), true)]).collect()
}

impl Tokenize {
    /// Each of `columns` has a text for each row or, if pretokenized, a list of words.
    fn encode(&self, columns: &[ArrayRef]) -> Result<ArrayRef> {
        let mut sides = Vec::with_capacity(columns.len());
        for column in columns {
            let (offsets, words) = match self.pretokenized {
                true => compact(column).map(|(offsets, words)| (Some(offsets), words))?,
                false => (None, Arc::clone(column)),
            };
            let words = cast(&words, &DataType::Utf8)?.as_string::<i32>().clone();
            sides.push((offsets, words, column.logical_nulls()));
        }
        let bytes =
            sides.iter().map(|(_, words, _)| words.offsets().lengths().sum::<usize>()).sum();
        let encode = |encoder: &mut TextEncoder, row: usize, tokens: &mut Tokens| {
            let given = sides
                .iter()
                .take_while(|(.., nulls)| nulls.as_ref().is_none_or(|it| it.is_valid(row)));
            let texts = given.map(|(offsets, words, _)| {
                let own = offsets
                    .as_ref()
                    .map_or(row..row + 1, |it| it[row] as usize..it[row + 1] as usize);
                own.map(|at| if words.is_valid(at) { words.value(at) } else { "" })
            });
            encoder.append_texts(texts, self.pretokenized, self.options, tokens)
        };
        let tokens = self.tokenizer.encode_rows(columns[0].len(), bytes, &encode)?;
        self.cut_tokens.fetch_add(tokens.cut as u64, Relaxed);
        Cuts { by_max_length: tokens.cut as u64, ..Cuts::default() }.note();
        self.arrays(tokens, columns[0].logical_nulls())
    }

    fn arrays(&self, tokens: Tokens, nulls: Option<NullBuffer>) -> Result<ArrayRef> {
        let Tokens { ids, details, lengths, .. } = tokens;
        let offsets = lists::offsets(lengths)?;
        let list = |values: ArrayRef| -> Result<ArrayRef> {
            let item = lists::item(values.data_type().clone());
            Ok(Arc::new(ListArray::try_new(item, offsets.clone(), values, nulls.clone())?))
        };
        let array = |values: Vec<i64>| Arc::new(Int64Array::from(values)) as ArrayRef;
        if !self.options.details {
            return list(array(ids));
        }
        let each = |value: fn(&Detail) -> i64| array(details.iter().map(value).collect());
        let bounds = array(details.iter().flat_map(|it| it.offsets.map(i64::from)).collect());
        let bounds = FixedSizeListArray::try_new(lists::item(DataType::Int64), 2, bounds, None)?;
        let columns = [
            array(ids),
            each(|detail| detail.type_id.into()),
            each(|detail| detail.word.map_or(-1, i64::from)),
            Arc::new(bounds),
        ];
        let columns = columns.into_iter().map(list).collect::<Result<_>>()?;
        Ok(Arc::new(StructArray::try_new(detail_fields(), columns, nulls)?))
    }
}

impl Kernel for Tokenize {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let maps = arguments.len() == 1 && !self.pretokenized;
        for argument in arguments {
            let text = match self.pretokenized {
                true => item_of(argument)
                    .map_err(|error| error.within("with pretokenized"))?
                    .data_type()
                    .clone(),
                false => argument.clone(),
            };
            if !matches!(lists::leaf_type(&text), DataType::Utf8 | DataType::Null) {
                return Err(Error::spec(format!("it takes text, not {}", lists::leaf_type(&text)))
                    .with_help("cast the value, as in x::TEXT"));
            }
            if text.is_nested() && !maps {
                return Err(Error::spec(
                    "with pair or pretokenized, it takes one text for each row",
                )
                .with_help("unnest the list, or call it inside array_transform"));
            }
        }
        let each = if self.options.details { DataType::Struct(detail_fields()) } else { numbers() };
        Ok(if maps { lists::around(&arguments[0], each) } else { each })
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        match arguments {
            [texts] if !self.pretokenized => {
                lists::map(texts, &mut |texts| self.encode(std::slice::from_ref(texts)))
            }
            _ => self.encode(arguments),
        }
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Loaded(Arc::clone(&self.tokenizer) as _))
    }

    fn special_ends(&self) -> Result<[bool; 2]> {
        if self.options.special { self.tokenizer.special_ends() } else { Ok([false; 2]) }
    }
}
