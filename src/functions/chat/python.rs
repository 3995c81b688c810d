//! Values as Python's `json.loads` gives them, and as its `str` and `repr` print them.

use std::fmt::{self, Write};
use std::sync::{Arc, LazyLock};

use minijinja::Value;
use minijinja::value::{Enumerator, Object, ObjectRepr, ValueKind};
use regex::{Captures, Regex};

use crate::source::formats::json::{JsonResult, Parser, Token};

#[derive(Debug)]
pub(super) struct Dict {
    map: Value,
    /// Its place in the conversation, if it is a message.
    pub message: Option<usize>,
}

#[derive(Debug)]
struct List(Vec<Value>);

/// A float that Python prints with an exponent, as MiniJinja's own never are.
#[derive(Debug)]
struct Scientific(f64);

pub(super) fn dict(entries: Vec<(Value, Value)>, message: Option<usize>) -> Value {
    Value::from_object(Dict { map: Value::from_iter(entries), message })
}

pub(super) fn list(items: Vec<Value>) -> Value {
    Value::from_object(List(items))
}

pub(super) fn loads(parser: &mut Parser) -> JsonResult<Value> {
    let text = |bytes: &[u8], parser: &Parser| {
        str::from_utf8(bytes).map(Value::from).map_err(|_| parser.fault("a string is not UTF-8"))
    };
    Ok(match parser.token()? {
        Token::Null => parser.word().map(|_| Value::from(()))?,
        Token::Boolean => (parser.word()? == b"true").into(),
        Token::Number => {
            let word = String::from_utf8_lossy(parser.word()?);
            number(&word).ok_or_else(|| parser.fault("a whole number has over 38 digits"))?
        }
        Token::Text => text(&parser.text()?, parser)?,
        Token::List => {
            let mut items = Vec::new();
            parser.items(|parser| loads(parser).map(|item| items.push(item)))?;
            list(items)
        }
        Token::Object => {
            let mut entries = Vec::new();
            parser.members(|parser, key| {
                entries.push((text(key, parser)?, loads(parser)?));
                Ok(())
            })?;
            dict(entries, None)
        }
    })
}

fn number(word: &str) -> Option<Value> {
    if word.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-') {
        let whole: i128 = word.parse().ok()?;
        return Some(i64::try_from(whole).map_or(whole.into(), Value::from));
    }
    let float: f64 = word.parse().ok()?;
    Some(match float_repr(float).contains('e') {
        true => Value::from_object(Scientific(float)),
        false => float.into(),
    })
}

pub(super) fn as_float(value: &Value) -> Option<f64> {
    match value.kind() {
        ValueKind::Number if !value.is_integer() => value.clone().try_into().ok(),
        _ => value.downcast_object_ref::<Scientific>().map(|float| float.0),
    }
}

pub(super) fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

pub(super) fn items(value: &Value) -> impl Iterator<Item = Value> + use<> {
    value.try_iter().into_iter().flatten()
}

pub(super) fn entries(value: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    value.as_object().and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}

pub(super) fn float_repr(float: f64) -> String {
    // Rust turns to an exponent at the same sizes, and spells it with no sign or leading zero.
    let shortest = format!("{float:?}").to_lowercase();
    match shortest.split_once('e').and_then(|(digits, rest)| Some((digits, rest.parse().ok()?))) {
        Some::<(_, i32)>((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => shortest,
    }
}

/// Python's `str`.
pub(super) struct Str<'a>(pub &'a Value);

struct Repr<'a>(&'a Value);

impl fmt::Display for Str<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.kind() {
            ValueKind::String | ValueKind::Undefined => self.0.fmt(f),
            _ => Repr(self.0).fmt(f),
        }
    }
}

impl fmt::Display for Repr<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let comma = |at: usize| if at == 0 { "" } else { ", " };
        match (self.0.kind(), self.0.as_str(), as_float(self.0)) {
            (_, Some(text), _) => write_quoted(text, f),
            (.., Some(float)) => f.write_str(&float_repr(float)),
            (ValueKind::Seq | ValueKind::Iterable, ..) => {
                f.write_char('[')?;
                for (at, item) in items(self.0).enumerate() {
                    write!(f, "{}{}", comma(at), Repr(&item))?;
                }
                f.write_char(']')
            }
            (ValueKind::Map, ..) => {
                f.write_char('{')?;
                for (at, (key, value)) in entries(self.0).enumerate() {
                    write!(f, "{}{}: {}", comma(at), Repr(&key), Repr(&value))?;
                }
                f.write_char('}')
            }
            _ => self.0.fmt(f),
        }
    }
}

fn write_quoted(text: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    static ESCAPED: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"[\\'\p{C}\p{Z}--[ ]]").expect("the pattern is fixed"));
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let escaped = ESCAPED.replace_all(text, |found: &Captures| {
        match found[0].chars().next().unwrap_or_default() {
            '\'' if quote == '"' => "'".into(),
            plain @ ('\'' | '\\' | '\n' | '\r' | '\t') => plain.escape_default().to_string(),
            other @ ..='\u{ff}' => format!("\\x{:02x}", other as u32),
            other @ ..='\u{ffff}' => format!("\\u{:04x}", other as u32),
            other => format!("\\U{:08x}", other as u32),
        }
    });
    write!(f, "{quote}{escaped}{quote}")
}

impl Object for Dict {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.map.as_object()?.get_value(key)
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(items(&self.map).collect())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        self.map.len()
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Repr(&self.map))
    }
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.0.get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.0.len())
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Repr(&Value::from_dyn_object(Arc::clone(self))))
    }
}

impl Object for Scientific {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&float_repr(self.0))
    }
}
