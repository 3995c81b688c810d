//! The named arguments of the table functions.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, Field, TimeUnit};
use sqlparser::ast::{self, ArrayElemTypeDef, ExactNumberInfo, TimezoneInfo};
use sqlparser::dialect::DuckDbDialect;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use super::schema;
use crate::error::{Error, Result};
use crate::store::StoreOptions;
use crate::value::Value;

/// The options that every function takes.
const COMMON: &[&str] = &["hive", "filename", "file_row_number", "anonymous", "region", "profile"];

#[derive(Clone, Copy)]
pub(super) struct Options<'a>(pub &'a BTreeMap<String, Value>);

impl<'a> Options<'a> {
    /// Refuses any option that is neither common nor one of `own`.
    pub fn allow(self, function: &str, own: &[&str]) -> Result<()> {
        let known = || own.iter().chain(COMMON);
        match self.0.keys().find(|name| !known().any(|known| known == name)) {
            Some(name) => {
                Err(Error::spec(format!("{function} has no option \"{name}\""))
                    .suggest(name, known()))
            }
            None => Ok(()),
        }
    }

    pub fn get<T>(
        self,
        name: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.0.get(name).filter(|value| **value != Value::Null) else {
            return Ok(None);
        };
        let wrong = || Error::spec(format!("the option {name} takes {expected}, not {value}"));
        convert(value).map(Some).ok_or_else(wrong)
    }

    pub fn of_store(self) -> Result<StoreOptions<'a>> {
        let (profile, region) = (self.text("profile")?, self.text("region")?);
        Ok(StoreOptions { anonymous: self.flag("anonymous")?, profile, region })
    }

    pub fn flag(self, name: &str) -> Result<Option<bool>> {
        self.get(name, "true or false", Value::as_bool)
    }

    pub fn count(self, name: &str) -> Result<Option<usize>> {
        self.get(name, "a whole number from 0", |value| value.as_int()?.try_into().ok())
    }

    pub fn text(self, name: &str) -> Result<Option<&'a str>> {
        self.get(name, "text", Value::as_text)
    }

    /// A list of texts, or one.
    pub fn texts(self, name: &str) -> Result<Option<Vec<String>>> {
        self.get(name, "a list of texts", |value| match value {
            Value::List(items) => items.iter().map(|item| Some(item.as_text()?.into())).collect(),
            value => Some(vec![value.as_text()?.into()]),
        })
    }

    /// One ASCII mark, or none for `''`.
    pub fn mark(self, name: &str) -> Result<Option<Option<u8>>> {
        self.get(name, "one ASCII character", |value| match value.as_text()?.as_bytes() {
            b"" => Some(None),
            br"\t" | b"tab" => Some(Some(b'\t')),
            &[mark] if mark != b'\n' && mark != b'\r' => Some(Some(mark)),
            _ => None,
        })
    }

    pub fn choice<T: Copy>(self, name: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        let spelled: Vec<_> = choices.iter().map(|(word, _)| format!("'{word}'")).collect();
        self.get(name, &spelled.join(" or "), |value| {
            let text = value.as_text()?;
            choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|choice| choice.1)
        })
    }

    pub fn types(self) -> Result<Declared> {
        const FORMS: &str =
            "{name: 'TYPE', …}, a list of types in column order, or one type for all";
        let parse = |value: &Value| match value.as_text() {
            Some(text) => parse_type(text),
            None => Err(Error::spec(format!("the option types takes {FORMS}, not {value}"))),
        };
        Ok(match self.0.get("types") {
            None | Some(Value::Null) => Declared::ByName(Vec::new()),
            Some(Value::List(types)) => {
                Declared::InOrder(types.iter().map(parse).collect::<Result<_>>()?)
            }
            Some(Value::Struct(types)) => {
                let named = types.iter().map(|(name, value)| Ok((name.clone(), parse(value)?)));
                Declared::ByName(named.collect::<Result<_>>()?)
            }
            Some(value) => Declared::All(parse(value)?),
        })
    }
}

/// The `types` option.
#[derive(Clone, Debug)]
pub(super) enum Declared {
    ByName(Vec<(String, DataType)>),
    InOrder(Vec<DataType>),
    All(DataType),
}

impl Declared {
    pub fn of(&self, position: usize, name: &str) -> Option<&DataType> {
        match self {
            Self::InOrder(types) => types.get(position),
            Self::All(data_type) => Some(data_type),
            Self::ByName(_) => self.named(name),
        }
    }

    pub fn named(&self, name: &str) -> Option<&DataType> {
        let Self::ByName(types) = self else { return None };
        let exact = types.iter().find(|(own, _)| own == name);
        let found = exact.or_else(|| types.iter().find(|(own, _)| own.eq_ignore_ascii_case(name)));
        found.map(|(_, data_type)| data_type)
    }

    /// Refuses a declaration that no column uses, which is most likely a slip.
    pub fn check_used(&self, columns: &[&str]) -> Result<()> {
        let Self::ByName(types) = self else { return Ok(()) };
        let is_used = |name: &str| columns.iter().any(|column| column.eq_ignore_ascii_case(name));
        match types.iter().find(|(name, _)| !is_used(name)) {
            Some((name, _)) => {
                Err(Error::spec(format!("types names \"{name}\", which is no column"))
                    .suggest(name, columns))
            }
            None => Ok(()),
        }
    }
}

fn parse_type(text: &str) -> Result<DataType> {
    const MAX_NESTING: usize = 64;
    let parse = || {
        if text.matches(['(', '<', '[']).count() > MAX_NESTING {
            return None;
        }
        let mut parser = Parser::new(&DuckDbDialect).try_with_sql(text).ok()?;
        let parsed = parser.parse_data_type().ok()?;
        arrow_type(&parsed).filter(|_| parser.peek_token().token == Token::EOF)
    };
    parse().ok_or_else(|| {
        Error::spec(format!("'{text}' is not a type that a file's column can be read as")).with_help(
            "use BOOLEAN, TINYINT, SMALLINT, INT, BIGINT (each may be UNSIGNED), FLOAT, DOUBLE, \
             DECIMAL(p, s), TEXT, DATE, TIME, TIMESTAMP or TIMESTAMPTZ; for JSON also INT[], \
             FLOAT[64] or STRUCT(a INT, b TEXT)",
        )
    })
}

fn arrow_type(sql: &ast::DataType) -> Option<DataType> {
    use ast::DataType as Sql;
    let unit = |digits: &Option<u64>| match digits {
        Some(7..) => TimeUnit::Nanosecond,
        _ => TimeUnit::Microsecond,
    };
    Some(match sql {
        Sql::Array(ArrayElemTypeDef::SquareBracket(item, Some(size))) => DataType::FixedSizeList(
            schema::item(arrow_type(item)?),
            i32::try_from(*size).ok().filter(|size| (1..=1 << 20).contains(size))?,
        ),
        Sql::Array(
            ArrayElemTypeDef::SquareBracket(item, None) | ArrayElemTypeDef::AngleBracket(item),
        ) => DataType::List(schema::item(arrow_type(item)?)),
        Sql::Struct(fields, _) if !fields.is_empty() => {
            let field = |field: &ast::StructField| {
                let name = &field.field_name.as_ref()?.value;
                Some(Field::new(name, arrow_type(&field.field_type)?, true))
            };
            DataType::Struct(fields.iter().map(field).collect::<Option<_>>()?)
        }
        Sql::Decimal(digits) | Sql::Numeric(digits) => {
            let (precision, scale) = match *digits {
                ExactNumberInfo::None => (38, 10),
                ExactNumberInfo::Precision(precision) => (precision, 0),
                ExactNumberInfo::PrecisionAndScale(precision, scale) => (precision, scale),
            };
            let fits = (1..=38).contains(&precision) && (0..=precision as i64).contains(&scale);
            fits.then_some(DataType::Decimal128(precision as u8, scale as i8))?
        }
        Sql::Timestamp(digits, TimezoneInfo::Tz | TimezoneInfo::WithTimeZone) => {
            DataType::Timestamp(unit(digits), Some(schema::UTC.into()))
        }
        Sql::Timestamp(digits, _) | Sql::Datetime(digits) => {
            DataType::Timestamp(unit(digits), None)
        }
        Sql::Time(digits, TimezoneInfo::None) => DataType::Time64(unit(digits)),
        Sql::Varchar(_) | Sql::Char(_) | Sql::Text | Sql::String(_) => DataType::Utf8,
        other => match other.to_string().to_ascii_lowercase().as_str() {
            "bool" | "boolean" => DataType::Boolean,
            "tinyint" => DataType::Int8,
            "smallint" | "int16" => DataType::Int16,
            "int" | "integer" | "int32" => DataType::Int32,
            "bigint" | "int64" => DataType::Int64,
            "tinyint unsigned" | "utinyint" | "uint8" => DataType::UInt8,
            "smallint unsigned" | "usmallint" | "uint16" => DataType::UInt16,
            "int unsigned" | "integer unsigned" | "uinteger" | "uint32" => DataType::UInt32,
            "bigint unsigned" | "ubigint" | "uint64" => DataType::UInt64,
            "float" | "real" | "float32" => DataType::Float32,
            "double" | "double precision" | "float64" => DataType::Float64,
            "date" => DataType::Date32,
            "json" => DataType::Utf8,
            _ => return None,
        },
    })
}
