//! The filters, tests, methods and functions that a template finds under transformers.

use std::fmt::Write;

use chrono::NaiveDateTime;
use minijinja::value::{Kwargs, Rest, ValueKind, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

use super::dumps::to_json;
use super::python::{self, Str, as_float, is_list};

/// `now` is what `strftime_now` prints.
pub(super) fn environment(now: NaiveDateTime) -> Environment<'static> {
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_debug(false);
    jinja.set_formatter(|out, _, value| Ok(write!(out, "{}", Str(value))?));
    jinja.set_unknown_method_callback(method);

    jinja.add_function("raise_exception", |message: Value| Err::<(), _>(invalid(Str(&message))));
    jinja.add_function("strftime_now", move |format: &str| strftime(now, format));

    jinja.add_filter("tojson", to_json);
    jinja.add_filter("string", |value: &Value| Str(value).to_string());
    jinja.add_filter("trim", |value: &Value, letters: Option<&str>| {
        Str(value).to_string().trim_matches(stripped(letters)).to_owned()
    });
    jinja.add_filter("join", join);
    jinja.add_filter("default", default);
    jinja.add_filter("d", default);
    for name in ["length", "count"] {
        jinja.add_filter(name, |value: &Value| match value.kind() {
            ValueKind::Undefined | ValueKind::Iterable => Ok(python::items(value).count()),
            _ => filters::length(value),
        });
    }
    jinja.add_filter("items", |value: &Value| match value.is_undefined() {
        true => Ok(python::list(Vec::new())),
        false => filters::items(value),
    });

    let has_items = |value: &Value| {
        is_list(value)
            || matches!(value.kind(), ValueKind::String | ValueKind::Map | ValueKind::Undefined)
    };
    jinja.add_test("iterable", has_items);
    jinja.add_test("sequence", has_items);
    jinja.add_test("float", |value: &Value| as_float(value).is_some());
    jinja.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool) || as_float(value).is_some()
    });
    jinja
}

fn invalid(problem: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, problem.to_string())
}

fn strftime(now: NaiveDateTime, format: &str) -> Result<String, Error> {
    // Python's fraction has six digits, and its `now()` has no zone.
    let pieces = format.split("%%");
    let pieces = pieces.map(|piece| piece.replace("%f", "%6f").replace("%z", "").replace("%Z", ""));
    let mut text = String::new();
    write!(text, "{}", now.format(&pieces.collect::<Vec<_>>().join("%%")))
        .map_err(|_| invalid(format_args!("strftime_now cannot write {format:?}")))?;
    Ok(text)
}

/// What Python's `strip` takes off.
fn stripped(letters: Option<&str>) -> impl Fn(char) -> bool {
    move |letter| match letters {
        Some(letters) => letters.contains(letter),
        None => letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter),
    }
}

fn join(value: &Value, separator: Option<&str>, named: Kwargs) -> Result<String, Error> {
    let separator = separator.or(named.get("d")?).unwrap_or_default();
    let attribute: Option<Value> = named.get("attribute")?;
    named.assert_all_used()?;
    let text = |item: Value| {
        let item = attribute.as_ref().map_or(Ok(item.clone()), |key| item.get_item(key))?;
        Ok(Str(&item).to_string())
    };
    Ok(value.try_iter()?.map(text).collect::<Result<Vec<_>, Error>>()?.join(separator))
}

fn default(value: &Value, arguments: Rest<Value>) -> Result<Value, Error> {
    let (placed, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let other = placed.first().cloned().or(named.get("default_value")?);
    let if_false = placed.get(1).cloned().or(named.get("boolean")?).unwrap_or_default();
    named.assert_all_used()?;
    Ok(match value.is_undefined() || if_false.is_true() && !value.is_true() {
        true => other.unwrap_or_else(|| "".into()),
        false => value.clone(),
    })
}

fn method(state: &State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let first = arguments.first().and_then(Value::as_str);
    // Python counts characters, where Rust counts bytes.
    let place =
        |text: &str, at: Option<usize>| at.map_or(-1, |at| text[..at].chars().count() as i64);
    Ok(match (value.as_str(), name, first, arguments.len()) {
        (Some(text), "strip", ..) => text.trim_matches(stripped(first)).into(),
        (Some(text), "lstrip", ..) => text.trim_start_matches(stripped(first)).into(),
        (Some(text), "rstrip", ..) => text.trim_end_matches(stripped(first)).into(),
        (Some(text), "find", Some(part), 1) => place(text, text.find(part)).into(),
        (Some(text), "rfind", Some(part), 1) => place(text, text.rfind(part)).into(),
        (Some(text), "count", Some(part), 1) => text.matches(part).count().into(),
        (Some(text), "removeprefix", Some(part), 1) => {
            text.strip_prefix(part).unwrap_or(text).into()
        }
        (Some(text), "removesuffix", Some(part), 1) => {
            text.strip_suffix(part).unwrap_or(text).into()
        }
        (Some(text), "rsplit", Some(part), _) => {
            let most = arguments.get(1).and_then(Value::as_usize).unwrap_or(text.len());
            let pieces: Vec<_> = text.rsplitn(most.saturating_add(1), part).collect();
            pieces.into_iter().rev().collect()
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)?,
    })
}
