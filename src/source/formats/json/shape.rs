//! What the values at one place in the records have been. The order of records does not matter.

use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, Fields};

use super::parse::{JsonFault, JsonResult, Parser, Token};
use crate::memory::Reservation;
use crate::source::cells::Evidence;
use crate::source::schema::{self, MAX_COLUMNS};

/// An inner object with more different keys than this has data for keys, and becomes a map.
const MAX_STRUCT_FIELDS: usize = 1000;
const KEY_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct JsonShape {
    has_booleans: bool,
    has_text: bool,
    numbers: Evidence,
    items: Option<Box<JsonShape>>,
    object: Option<Box<ObjectShape>>,
}

#[derive(Default)]
struct ObjectShape {
    members: Vec<Member>,
    places: HashMap<Box<[u8]>, usize>,
    /// The shape of all values, once there are too many keys to tell apart.
    map: Option<JsonShape>,
}

struct Member {
    key: Box<[u8]>,
    /// The latest place that it has had in an object, which orders the fields as in a full record.
    rank: usize,
    shape: JsonShape,
}

impl JsonShape {
    /// Takes a whole record.
    pub fn see_record(&mut self, parser: &mut Parser, held: &mut Reservation) -> JsonResult<()> {
        self.see(parser, MAX_COLUMNS, held)
    }

    fn see(
        &mut self,
        parser: &mut Parser,
        most_keys: usize,
        held: &mut Reservation,
    ) -> JsonResult<()> {
        match parser.token()? {
            Token::Null => drop(parser.word()?),
            Token::Boolean => self.has_booleans = parser.word().map(|_| true)?,
            Token::Number => self.numbers.merge(Evidence::of_json_number(parser.word()?)),
            Token::Text => self.has_text = parser.skip().map(|_| true)?,
            Token::List => {
                let items = self.items.get_or_insert_default();
                parser.items(|parser| items.see(parser, MAX_STRUCT_FIELDS, held))?;
            }
            Token::Object => {
                let (object, mut rank) = (self.object.get_or_insert_default(), 0);
                parser.members(|parser, key| {
                    let known = object.members.len();
                    if object.members.get(rank).is_none_or(|it| *it.key != *key)
                        && object.map.is_none()
                        && !object.places.contains_key(key)
                    {
                        held.grow(KEY_BYTES + 2 * key.len(), "the list of JSON keys")
                            .map_err(JsonFault::Other)?;
                        if str::from_utf8(key).is_err() {
                            return Err(
                                parser.fault("a key is not UTF-8; give read_json the encoding")
                            );
                        } else if known == MAX_COLUMNS {
                            return Err(parser.fault(format!(
                                "the records have over {MAX_COLUMNS} different keys; \
                                 read_json(…, records => '') makes a row of each"
                            )));
                        }
                    }
                    rank += 1;
                    object.shape_of(key, rank - 1, most_keys).see(parser, MAX_STRUCT_FIELDS, held)
                })?;
            }
        }
        Ok(())
    }

    pub fn merge_records(&mut self, other: Self) {
        self.merge(other, usize::MAX);
    }

    fn merge(&mut self, other: Self, most_keys: usize) {
        self.has_booleans |= other.has_booleans;
        self.has_text |= other.has_text;
        self.numbers.merge(other.numbers);
        if let Some(items) = other.items {
            self.items.get_or_insert_default().merge(*items, MAX_STRUCT_FIELDS);
        }
        if let Some(other) = other.object {
            let object = self.object.get_or_insert_default();
            if let Some(values) = other.map {
                object.make_map().merge(values, MAX_STRUCT_FIELDS);
            }
            for Member { key, rank, shape } in other.members {
                object.shape_of(&key, rank, most_keys).merge(shape, MAX_STRUCT_FIELDS);
            }
        }
    }

    fn kinds(&self) -> usize {
        let kinds = [
            self.has_booleans,
            self.has_text,
            self.numbers.has_values(),
            self.items.is_some(),
            self.object.is_some(),
        ];
        kinds.into_iter().filter(|&is_seen| is_seen).count()
    }

    /// The columns, if the records are objects. `mixed` gets the places that hold several kinds.
    pub fn columns(&self, mixed: &mut Vec<String>) -> Option<Fields> {
        match (&self.object, self.kinds()) {
            (Some(object), 1) => Some(object.fields("", mixed)),
            (_, 0) => Some(Fields::empty()),
            _ => None,
        }
    }

    pub fn has_objects(&self) -> bool {
        self.object.is_some()
    }

    pub fn data_type(&self, path: &str, mixed: &mut Vec<String>) -> DataType {
        match (&self.items, &self.object) {
            _ if self.kinds() > 1 => {
                mixed.push(path.to_owned());
                DataType::Utf8
            }
            _ if self.has_booleans => DataType::Boolean,
            _ if self.numbers.has_values() => self.numbers.json_number_type(),
            (Some(items), _) => DataType::List(schema::item(items.data_type(path, mixed))),
            (_, Some(object)) => match &object.map {
                Some(values) => schema::map(DataType::Utf8, values.data_type(path, mixed)),
                None if object.members.is_empty() => DataType::Utf8,
                None => DataType::Struct(object.fields(&format!("{path}."), mixed)),
            },
            _ => DataType::Utf8,
        }
    }
}

impl ObjectShape {
    fn shape_of(&mut self, key: &[u8], rank: usize, most_keys: usize) -> &mut JsonShape {
        let guess = self.members.get(rank).filter(|member| *member.key == *key).map(|_| rank);
        let place = match guess.or_else(|| self.places.get(key).copied()) {
            Some(place) => place,
            None if self.map.is_some() || self.members.len() >= most_keys => {
                return self.make_map();
            }
            None => {
                self.places.insert(key.into(), self.members.len());
                self.members.push(Member { key: key.into(), rank, shape: JsonShape::default() });
                self.members.len() - 1
            }
        };
        let member = &mut self.members[place];
        member.rank = member.rank.max(rank);
        &mut member.shape
    }

    fn make_map(&mut self) -> &mut JsonShape {
        let values = self.map.get_or_insert_default();
        self.places.clear();
        self.members.drain(..).for_each(|member| values.merge(member.shape, MAX_STRUCT_FIELDS));
        values
    }

    fn fields(&self, prefix: &str, mixed: &mut Vec<String>) -> Fields {
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|member| (member.rank, &member.key));
        let field = |member: &Member| {
            let name = String::from_utf8_lossy(&member.key);
            Field::new(
                name.clone(),
                member.shape.data_type(&format!("{prefix}{name}"), mixed),
                true,
            )
        };
        members.into_iter().map(field).collect()
    }
}
