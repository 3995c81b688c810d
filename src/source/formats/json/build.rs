//! Filling arrays from JSON values.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, FixedSizeListArray, ListArray, MapArray, NullBufferBuilder, StructArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Fields};

use super::parse::{JsonFault, JsonResult, Parser, Token};
use crate::error::Result;
use crate::memory::Reservation;
use crate::rows::least_bytes;
use crate::source::cells::{Cells, Style, take_fitted};
use crate::source::file::SourceFile;
use crate::source::text::{long_record, shown};

/// Counts what a batch takes so far. A short record can stand for very many nulls.
pub(super) struct Meter {
    pub bytes: usize,
    pub reservation: Reservation,
    pub file: Arc<SourceFile>,
}

impl Meter {
    #[inline]
    pub fn add(&mut self, bytes: usize) -> JsonResult<()> {
        self.bytes = self.bytes.saturating_add(bytes);
        if self.bytes > self.reservation.bytes() / 2 {
            let what = format_args!("a record of {}", self.file);
            self.reservation
                .resize(self.bytes.saturating_mul(5) / 2, what)
                .map_err(|error| JsonFault::Other(long_record(error, None)))?;
        }
        Ok(())
    }
}

pub(super) struct JsonColumn {
    name: String,
    data_type: DataType,
    /// What a row takes whatever its value.
    fixed_bytes: usize,
    nulls_others: bool,
    nulls: NullBufferBuilder,
    content: Content,
}

enum Content {
    Cells(Cells),
    /// The offsets and the items. A map's items are structs of a key and a value.
    List(Vec<i32>, Box<JsonColumn>),
    Struct(Vec<JsonColumn>, HashMap<Box<[u8]>, usize>),
}

impl JsonColumn {
    pub fn new(name: &str, data_type: &DataType, nulls_others: bool) -> Result<Self> {
        let inner = |name: &str, field: &Field| Self::new(name, field.data_type(), nulls_others);
        let content = match data_type {
            DataType::List(item) | DataType::FixedSizeList(item, _) | DataType::Map(item, _) => {
                Content::List(vec![0], Box::new(inner(name, item)?))
            }
            DataType::Struct(fields) => {
                let columns = fields.iter().map(|field| inner(field.name(), field));
                let places =
                    fields.iter().zip(0..).map(|(field, at)| (field.name().as_bytes().into(), at));
                Content::Struct(columns.collect::<Result<_>>()?, places.collect())
            }
            _ => Content::Cells(Cells::new(data_type, Style::default())?),
        };
        let (name, data_type, fixed_bytes) =
            (name.into(), data_type.clone(), least_bytes(data_type));
        let nulls = NullBufferBuilder::new(0);
        Ok(Self { name, data_type, fixed_bytes, nulls_others, nulls, content })
    }

    pub fn len(&self) -> usize {
        match &self.content {
            Content::Cells(cells) => cells.len(),
            _ => self.nulls.len(),
        }
    }

    /// Adds a record or an item of a list. `other` is told of each key that has no column.
    pub fn push_row(
        &mut self,
        parser: &mut Parser,
        meter: &mut Meter,
        other: &mut dyn FnMut(&[u8]),
    ) -> JsonResult<()> {
        meter.add(self.fixed_bytes)?;
        self.push(parser, meter, other)
    }

    fn push(
        &mut self,
        parser: &mut Parser,
        meter: &mut Meter,
        other: &mut dyn FnMut(&[u8]),
    ) -> JsonResult<()> {
        let (token, start, row) = (parser.token()?, parser.position(), self.len());
        let (name, data_type) = (&self.name, &self.data_type);
        let misfit = |value: &[u8]| {
            let problem = match data_type {
                DataType::Utf8 => "is not UTF-8; give read_json the encoding".into(),
                _ if is_other_kind(token, data_type) => format!(
                    "does not fit {data_type}; give read_json other types, or \
                     other_kinds => 'null' to read such values as null and filter them out"
                ),
                _ => format!("does not fit {data_type}; give read_json other types"),
            };
            JsonFault::At(start, format!("{} in \"{name}\" {problem}", shown(value)).into())
        };
        match (&mut self.content, token, data_type) {
            (_, Token::Null, _) => return parser.word().map(|_| self.push_null()),
            (Content::Cells(cells), ..) => {
                let value =
                    if token == Token::Text { parser.text()? } else { parser.skip()?.into() };
                if cells.is_text() {
                    meter.add(value.len())?;
                }
                let is_nan = token == Token::Number && *value == *b"NaN";
                let is_pushed = if is_nan { cells.push_nan() } else { cells.push(&value) };
                if !is_pushed && self.nulls_others && is_other_kind(token, data_type) {
                    cells.push_null();
                } else if !is_pushed {
                    return Err(misfit(&value));
                }
                return Ok(());
            }
            (Content::List(offsets, entries), Token::Object, DataType::Map(..)) => {
                parser.members(|parser, key| entries.push_entry(key, parser, meter))?;
                offsets.push(entries.len() as i32);
            }
            (Content::List(offsets, items), Token::List, DataType::List(_)) => {
                parser.items(|parser| items.push_row(parser, meter, &mut |_| ()))?;
                offsets.push(items.len() as i32);
            }
            (Content::List(_, items), Token::List, DataType::FixedSizeList(_, size)) => {
                let (size, end) = (*size, (row + 1) * *size as usize);
                let wrong = || {
                    JsonFault::At(
                        start,
                        format!("a list in \"{name}\" does not have {size} items").into(),
                    )
                };
                parser.items(|parser| {
                    if items.len() < end {
                        items.push(parser, meter, &mut |_| ())
                    } else {
                        Err(wrong())
                    }
                })?;
                if items.len() != end {
                    return Err(wrong());
                }
            }
            (Content::Struct(columns, places), Token::Object, _) => {
                let mut next = 0;
                parser.members(|parser, key| {
                    let guess =
                        columns.get(next).filter(|it| it.name.as_bytes() == key).map(|_| next);
                    let Some(place) = guess.or_else(|| places.get(key).copied()) else {
                        other(key);
                        return parser.skip().map(drop);
                    };
                    if columns[place].len() > row {
                        return Err(
                            parser.fault(format!("an object has the key {} twice", shown(key)))
                        );
                    }
                    next = place + 1;
                    columns[place].push(parser, meter, &mut |_| ())
                })?;
                columns.iter_mut().filter(|column| column.len() == row).for_each(Self::push_null);
            }
            _ if self.nulls_others => return parser.skip().map(|_| self.push_null()),
            _ => return Err(misfit(parser.skip()?)),
        }
        self.nulls.append_non_null();
        Ok(())
    }

    fn push_entry(&mut self, key: &[u8], parser: &mut Parser, meter: &mut Meter) -> JsonResult<()> {
        meter.add(self.fixed_bytes + key.len())?;
        self.nulls.append_non_null();
        if let Content::Struct(pair, _) = &mut self.content
            && let [Self { content: Content::Cells(keys), .. }, values] = &mut pair[..]
            && keys.push(key)
        {
            return values.push(parser, meter, &mut |_| ());
        }
        Err(parser.fault("a key is not UTF-8; give read_json the encoding"))
    }

    pub fn push_null(&mut self) {
        match (&mut self.content, &self.data_type) {
            (Content::Cells(cells), _) => return cells.push_null(),
            (Content::List(_, items), DataType::FixedSizeList(_, size)) => {
                (0..*size).for_each(|_| items.push_null())
            }
            (Content::List(offsets, items), _) => offsets.push(items.len() as i32),
            (Content::Struct(columns, _), _) => columns.iter_mut().for_each(Self::push_null),
        }
        self.nulls.append_null();
    }

    pub fn finish(&mut self) -> Result<ArrayRef> {
        let (len, nulls) = (self.len(), self.nulls.finish());
        let (offsets, items) = match &mut self.content {
            Content::Cells(cells) => return cells.finish(),
            Content::Struct(columns, _) => {
                let fields = if let DataType::Struct(fields) = &self.data_type {
                    fields.clone()
                } else {
                    Fields::empty()
                };
                let columns = columns.iter_mut().map(Self::finish).collect::<Result<_>>()?;
                return Ok(Arc::new(StructArray::try_new_with_length(
                    fields, columns, nulls, len,
                )?));
            }
            Content::List(offsets, items) => {
                let ends = OffsetBuffer::new(take_fitted(offsets).into());
                offsets.push(0);
                (ends, items.finish()?)
            }
        };
        Ok(match self.data_type.clone() {
            DataType::FixedSizeList(item, size) => {
                Arc::new(FixedSizeListArray::try_new(item, size, items, nulls)?)
            }
            DataType::Map(entries, _) => Arc::new(MapArray::try_new(
                entries,
                offsets,
                items.as_struct().clone(),
                nulls,
                false,
            )?),
            _ => Arc::new(ListArray::try_new(
                crate::source::schema::item(items.data_type().clone()),
                offsets,
                items,
                nulls,
            )?),
        })
    }
}

/// Whether JSON spells the values of `data_type` with another kind of token. Text takes any.
fn is_other_kind(token: Token, data_type: &DataType) -> bool {
    token
        != match data_type {
            DataType::Utf8 => token,
            DataType::Boolean => Token::Boolean,
            DataType::List(_) | DataType::FixedSizeList(..) => Token::List,
            _ if data_type.is_nested() => Token::Object,
            _ if data_type.is_numeric() => Token::Number,
            _ => Token::Text,
        }
}
