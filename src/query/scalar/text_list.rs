//! Text cast to a list, as in `'["a", "b"]'::TEXT[]`. Arrow would make the whole text one item.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, StringBuilder};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Field};

use crate::error::{Error, Result};

/// With `lenient`, what cannot be read is null.
pub(super) fn cast_text(texts: &ArrayRef, to: &DataType, lenient: bool) -> Result<ArrayRef> {
    use DataType::{FixedSizeList, LargeList, List};
    let options = CastOptions { safe: lenient, ..CastOptions::default() };
    let (List(item) | LargeList(item) | FixedSizeList(item, _)) = to else {
        return Ok(cast_with_options(texts, to, &options)?);
    };
    let (mut items, mut lengths, mut valid) = (StringBuilder::new(), Vec::new(), Vec::new());
    for text in cast(texts, &DataType::Utf8)?.as_string::<i32>() {
        let list = text.and_then(split);
        if let (Some(text), None, false) = (text, &list, lenient) {
            return Err(Error::data(format_args!("'{text}' cannot be cast to a list")).with_help(
                "a list is written as [1, 2] or [\"a\", \"b\"]; split other text with string_to_array",
            ));
        }
        valid.push(list.is_some());
        lengths.push(list.as_ref().map_or(0, Vec::len));
        items.extend(list.unwrap_or_default());
    }
    let items = cast_text(&(Arc::new(items.finish()) as _), item.data_type(), lenient)?;
    let field = Arc::new(Field::new_list_field(items.data_type().clone(), true));
    let (offsets, nulls) = (OffsetBuffer::from_lengths(lengths), Some(NullBuffer::from(valid)));
    Ok(cast_with_options(&ListArray::try_new(field, offsets, items, nulls)?, to, &options)?)
}

/// The items of a list as JSON, Python or SQL prints it.
fn split(text: &str) -> Option<Vec<Option<String>>> {
    let inside = text.trim().strip_prefix('[')?.strip_suffix(']')?;
    let (mut items, mut start, mut depth) = (Vec::new(), 0, 0usize);
    let (mut quote, mut previous) = (None, ',');
    let mut characters = inside.char_indices();
    while let Some((at, c)) = characters.next() {
        match (quote, c) {
            (Some(_), '\\') => _ = characters.next(),
            (Some(open), _) => quote = Some(open).filter(|open| *open != c),
            (None, '"' | '\'') if ",[{:".contains(previous) => quote = Some(c),
            (None, '[' | '{') => depth += 1,
            (None, ']' | '}') => depth = depth.checked_sub(1)?,
            (None, ',') if depth == 0 => {
                items.push(item(&inside[start..at])?);
                start = at + 1;
            }
            _ => {}
        }
        previous = if c.is_whitespace() { previous } else { c };
    }
    if !inside.trim().is_empty() {
        items.push(item(&inside[start..])?);
    }
    (quote.is_none() && depth == 0).then_some(items)
}

fn item(text: &str) -> Option<Option<String>> {
    let text = text.trim();
    if let Some(quoted) = text.strip_prefix('\'') {
        let quoted =
            quoted.strip_suffix('\'').filter(|it| !it.replace("\\'", "").contains('\''))?;
        return item(&format!("\"{}\"", quoted.replace("\\'", "'").replace('"', "\\\"")));
    }
    Some(match text {
        _ if text.starts_with('"') => Some(serde_json::from_str(text).ok()?),
        "null" | "NULL" | "None" => None,
        _ => Some(text.into()),
    })
}
