//! The filter `tojson`, which in transformers is Python's `json.dumps`.

use minijinja::value::{Kwargs, Rest, ValueKind, from_args};
use minijinja::{Error, ErrorKind, Value};

use super::python::{self, Str};

const OPTIONS: [&str; 4] = ["ensure_ascii", "indent", "separators", "sort_keys"];
const MAX_INDENT: i64 = 1024;

struct JsonWriter {
    ensure_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
    text: String,
}

pub(super) fn to_json(value: &Value, arguments: Rest<Value>) -> Result<String, Error> {
    let (placed, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let option = |at: usize| {
        let given = named.get::<Option<Value>>(OPTIONS[at]).ok().flatten();
        given.or(placed.get(at).cloned()).filter(|value| !value.is_none())
    };
    let [ensure_ascii, indent, separators, sort_keys] = [0, 1, 2, 3].map(option);
    named.assert_all_used()?;
    let indent = indent.map(|indent| match indent.as_i64() {
        Some(count) => " ".repeat(count.clamp(0, MAX_INDENT) as usize),
        None => indent.to_string(),
    });
    let [comma, colon] = match separators {
        Some(pair) => Vec::from_iter(python::items(&pair).map(|part| part.to_string()))
            .try_into()
            .map_err(|_| Error::new(ErrorKind::InvalidOperation, "tojson takes two separators"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let [ensure_ascii, sort_keys] =
        [ensure_ascii, sort_keys].map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let mut writer =
        JsonWriter { ensure_ascii, indent, comma, colon, sort_keys, text: String::new() };
    writer.value(value, 0);
    Ok(writer.text)
}

impl JsonWriter {
    fn value(&mut self, value: &Value, depth: usize) {
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                self.members(['[', ']'], python::items(value).map(|item| (None, item)), depth)
            }
            ValueKind::Map => {
                let mut entries: Vec<_> = python::entries(value).collect();
                if self.sort_keys {
                    entries.sort_by(|a, b| a.0.cmp(&b.0));
                }
                let entries = entries.into_iter().map(|(key, value)| (Some(key), value));
                self.members(['{', '}'], entries, depth)
            }
            _ => self.text += &word(value),
        }
    }

    fn members(
        &mut self,
        [open, close]: [char; 2],
        members: impl Iterator<Item = (Option<Value>, Value)>,
        depth: usize,
    ) {
        self.text.push(open);
        let mut is_empty = true;
        for (key, value) in members {
            if !std::mem::take(&mut is_empty) {
                self.text += &self.comma;
            }
            self.new_line(depth + 1);
            if let Some(key) = key {
                self.string(&key.as_str().map_or_else(|| word(&key), Into::into));
                self.text += &self.colon;
            }
            self.value(&value, depth + 1);
        }
        if !is_empty {
            self.new_line(depth);
        }
        self.text.push(close);
    }

    fn new_line(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text += &indent.repeat(depth);
        }
    }

    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if letter <= '~' || !self.ensure_ascii {
                self.text.push(letter);
                continue;
            }
            let mut units = [0; 2];
            let units = letter.encode_utf16(&mut units).iter();
            self.text.extend(units.map(|unit| format!("\\u{unit:04x}")));
        }
    }
}

/// A value that needs no quotes or brackets.
fn word(value: &Value) -> String {
    let printed = Str(value).to_string();
    match printed.as_str() {
        "None" | "" => "null".into(),
        "True" | "False" => printed.to_lowercase(),
        "nan" => "NaN".into(),
        _ => printed.replace("inf", "Infinity"),
    }
}
