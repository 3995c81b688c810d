//! The plain types that tables have, and one schema for files that differ.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef, Fields, TimeUnit};

use super::file::SourceFile;
use crate::error::{Error, Result};

pub(super) const UTC: &str = "+00:00";
pub(super) const MAX_COLUMNS: usize = 100_000;
/// How deep lists, structs and JSON values may nest.
pub(super) const MAX_DEPTH: usize = 64;

pub(super) fn item(data_type: DataType) -> FieldRef {
    Arc::new(Field::new_list_field(data_type, true))
}

pub(super) fn map(key: DataType, value: DataType) -> DataType {
    let entry = vec![Field::new("key", key, false), Field::new("value", value, true)];
    DataType::Map(Arc::new(Field::new_struct("entries", entry, false)), false)
}

/// The key and value types of a map's entries.
pub(super) fn entry_types(entries: &Field) -> Option<(&DataType, &DataType)> {
    match entries.data_type() {
        DataType::Struct(pair) if pair.len() == 2 => {
            Some((pair[0].data_type(), pair[1].data_type()))
        }
        _ => None,
    }
}

/// The same values with no views, dictionaries or large offsets, and with standard inner names.
pub(super) fn plain(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        LargeUtf8 | Utf8View => Utf8,
        LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        Decimal32(precision, scale) | Decimal64(precision, scale) => Decimal128(*precision, *scale),
        Dictionary(_, values) => plain(values),
        RunEndEncoded(_, values) => plain(values.data_type()),
        List(inner) | LargeList(inner) | ListView(inner) | LargeListView(inner) => {
            List(item(plain(inner.data_type())))
        }
        FixedSizeList(inner, size) => FixedSizeList(item(plain(inner.data_type())), *size),
        Struct(fields) => Struct(plain_fields(fields)),
        Map(entries, _) => match entry_types(entries) {
            Some((key, value)) => map(plain(key), plain(value)),
            None => data_type.clone(),
        },
        _ => data_type.clone(),
    }
}

fn plain_fields(fields: &Fields) -> Fields {
    fields.iter().map(|field| Field::new(field.name(), plain(field.data_type()), true)).collect()
}

/// For each of `table`'s fields, where it is among `own`: by name, or else in any letter case.
pub(super) fn match_names(table: &Fields, own: &Fields) -> Vec<Option<usize>> {
    if table.len() == own.len() && table.iter().zip(own).all(|(a, b)| a.name() == b.name()) {
        return (0..own.len()).map(Some).collect();
    }
    let mut exact: HashMap<&str, usize> =
        own.iter().enumerate().map(|(index, field)| (field.name().as_str(), index)).collect();
    let mut places: Vec<_> =
        table.iter().map(|field| exact.remove(field.name().as_str())).collect();
    let mut folded = HashMap::new();
    for (name, index) in exact {
        folded.entry(name.to_lowercase()).and_modify(|it| *it = None).or_insert(Some(index));
    }
    for (place, field) in places.iter_mut().zip(table).filter(|(place, _)| place.is_none()) {
        *place = folded.remove(&field.name().to_lowercase()).flatten();
    }
    places
}

/// What to do with two types that no third one holds.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Clash {
    Refuse,
    /// In a text format, every value can be kept as it is spelled.
    KeepText,
}

/// One schema for all `files`, which does not depend on their order.
pub(super) fn merge<'a>(
    files: impl IntoIterator<Item = (&'a Fields, &'a SourceFile)>,
    clash: Clash,
) -> Result<Fields> {
    let mut files: Vec<_> =
        files.into_iter().map(|(own, file)| (plain_fields(own), file)).collect();
    files.sort_by(|(a, _), (b, _)| b.len().cmp(&a.len()).then_with(|| a[..].cmp(&b[..])));
    let mut merged = Fields::empty();
    for (seen, (own, file)) in files.iter().enumerate() {
        let mut names: Vec<_> = own.iter().map(|field| field.name()).collect();
        names.sort_unstable();
        if let Some(pair) = names.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::data(format!("{file} has two columns named \"{}\"", pair[0])));
        }
        merged = merge_fields(&merged, own, clash).map_err(|(merged, field)| {
            let rival = files[..seen].iter().find_map(|(fields, file)| {
                let rival =
                    fields.iter().find(|it| it.name().eq_ignore_ascii_case(field.name()))?;
                let clashes = widen(rival.data_type(), field.data_type(), clash).is_none();
                clashes.then(|| format!("{} in {file}", rival.data_type()))
            });
            let rival = rival.unwrap_or_else(|| format!("{} in other files", merged.data_type()));
            let (name, own) = (field.name(), field.data_type());
            Error::data(format!("column \"{name}\" is {rival}, but {own} in {file}"))
                .with_help("read the two kinds of file apart, cast the column, and use UNION ALL")
        })?;
        if merged.len() > MAX_COLUMNS {
            return Err(Error::data(format!(
                "with {file}, the table has over {MAX_COLUMNS} columns"
            )));
        }
    }
    Ok(marked(&merged, &files))
}

/// What a merged field's metadata says of the files.
const RETYPED: &str = "files differ in type";
const MOVED: &str = "files differ in order";

/// The columns that would hash, or stand, otherwise if some of a table's files were not there.
#[derive(Debug, Default)]
pub(crate) struct Disagreements {
    pub types: Vec<String>,
    pub order: Vec<String>,
}

impl Disagreements {
    /// Also gives `fields` without what [`merge`] noted on them.
    pub(super) fn take(fields: &Fields) -> (Self, Fields) {
        let with = |mark| {
            let marked = fields.iter().filter(|field| field.metadata().contains_key(mark));
            marked.map(|field| field.name().clone()).collect()
        };
        let bare = fields.iter().map(|field| field.as_ref().clone().with_metadata(HashMap::new()));
        (Self { types: with(RETYPED), order: with(MOVED) }, bare.collect())
    }
}

fn marked(merged: &Fields, files: &[(Fields, &SourceFile)]) -> Fields {
    let mut marks = vec![HashMap::new(); merged.len()];
    for (own, _) in files {
        let places = match_names(merged, own).into_iter().enumerate();
        let places: Vec<_> = places.filter_map(|(column, place)| Some((column, place?))).collect();
        let mut in_order: Vec<_> = places.iter().map(|&(_, place)| place).collect();
        in_order.sort_unstable();
        for ((column, place), due) in places.into_iter().zip(in_order) {
            let (ours, theirs) = (own[place].data_type(), merged[column].data_type());
            let hashes_alike = ours == theirs
                || ours.is_null()
                || ours.is_nested()
                || ours.is_integer() && theirs.is_integer();
            let found = [(RETYPED, !hashes_alike), (MOVED, place != due)].into_iter();
            marks[column]
                .extend(found.filter(|it| it.1).map(|it| (it.0.to_owned(), String::new())));
        }
    }
    merged
        .iter()
        .zip(marks)
        .map(|(field, marks)| field.as_ref().clone().with_metadata(marks))
        .collect()
}

fn merge_fields(a: &Fields, b: &Fields, clash: Clash) -> Result<Fields, (FieldRef, FieldRef)> {
    let mut unmatched: Vec<_> = b.iter().map(Some).collect();
    let mut merged = Vec::with_capacity(a.len());
    for (field, place) in a.iter().zip(match_names(a, b)) {
        merged.push(match place.and_then(|place| unmatched[place].take()) {
            None => Arc::clone(field),
            Some(other) => match widen(field.data_type(), other.data_type(), clash) {
                Some(wider) => Arc::new(Field::new(field.name(), wider, true)),
                None => return Err((Arc::clone(field), Arc::clone(other))),
            },
        });
    }
    merged.extend(unmatched.into_iter().flatten().cloned());
    Ok(merged.into())
}

/// A type for the values of both. Where a value may not fit it, the value is checked when read.
pub(super) fn widen(a: &DataType, b: &DataType, clash: Clash) -> Option<DataType> {
    use DataType::*;
    let inner = |a: &Field, b: &Field| widen(a.data_type(), b.data_type(), clash).map(item);
    let width = |it: &DataType| it.primitive_width().unwrap_or(0);
    let finer = |a: &TimeUnit, b: &TimeUnit| *a.max(b);
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (FixedSizeList(a, size), FixedSizeList(b, other)) if size == other => {
            FixedSizeList(inner(a, b)?, *size)
        }
        (List(a) | FixedSizeList(a, _), List(b) | FixedSizeList(b, _)) => List(inner(a, b)?),
        (Struct(a), Struct(b)) => Struct(merge_fields(a, b, clash).ok()?),
        (Map(a, _), Map(b, _)) => {
            let (a, b) = (entry_types(a)?, entry_types(b)?);
            map(widen(a.0, b.0, clash)?, widen(a.1, b.1, clash)?)
        }
        _ if a.is_integer() && b.is_integer() => {
            let signed = a.is_signed_integer() || b.is_signed_integer();
            let needed =
                |it: &DataType| width(it) << usize::from(signed && it.is_unsigned_integer());
            match (signed, needed(a).max(needed(b))) {
                (true, 2) => Int16,
                (true, 4) => Int32,
                (true, _) => Int64,
                (false, 2) => UInt16,
                (false, 4) => UInt32,
                (false, _) => UInt64,
            }
        }
        _ if [a, b].iter().all(|it| it.is_integer() || it.is_floating()) => {
            let needed = |it: &DataType| width(it) << usize::from(it.is_integer());
            if needed(a).max(needed(b)) <= 4 { Float32 } else { Float64 }
        }
        (Decimal128(precision, scale), other) | (other, Decimal128(precision, scale)) => {
            let (other_precision, other_scale) = match other {
                Decimal128(precision, scale) => (*precision, *scale),
                other if other.is_integer() => (20, 0),
                _ => return None,
            };
            let whole = |precision: u8, scale: i8| i16::from(precision) - i16::from(scale);
            let whole = whole(*precision, *scale).max(whole(other_precision, other_scale));
            let scale = other_scale.max(*scale);
            Decimal128((whole + i16::from(scale)).clamp(1, 38) as u8, scale)
        }
        (Timestamp(a, zone), Timestamp(b, other)) if zone.is_some() == other.is_some() => {
            Timestamp(finer(a, b), if zone == other { zone.clone() } else { Some(UTC.into()) })
        }
        (Date32 | Date64, Timestamp(unit, None)) | (Timestamp(unit, None), Date32 | Date64) => {
            Timestamp(*unit, None)
        }
        (Date32, Date64) | (Date64, Date32) => Date64,
        (Duration(a), Duration(b)) => Duration(finer(a, b)),
        (Time32(a), Time32(b)) => Time32(finer(a, b)),
        (Time32(a) | Time64(a), Time32(b) | Time64(b)) => Time64(finer(a, b)),
        (Utf8, Binary) | (Binary, Utf8) => Binary,
        _ if clash == Clash::KeepText => Utf8,
        _ => return None,
    })
}
