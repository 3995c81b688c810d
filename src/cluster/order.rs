//! What a client sends to the executors, and how a failure comes back.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result, Span};
use crate::tuning::Tuning;
use crate::value::Value;

/// Raised whenever the rounds of a build, or their messages, change.
const PROTOCOL: u64 = 1;

/// What all the processes of a cluster must agree on.
pub(crate) fn release(tuning: &Tuning) -> String {
    format!("{} (protocol {})", env!("CARGO_PKG_VERSION"), PROTOCOL + tuning.later_protocol)
}

pub(super) fn check_release(clients: &str, ours: &str, who: &str) -> Result<()> {
    if clients == ours {
        return Ok(());
    }
    Err(Error::setting(format!("{who} runs loader {ours}, and the client runs {clients}"))
        .with_help("run one version on the client, the scheduler and every executor"))
}

/// All that an executor needs to make the client's plan.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Recipe {
    pub name: String,
    pub sql: String,
    pub base: PathBuf,
    pub params: BTreeMap<String, Sent>,
    pub defaults: Vec<(String, Sent)>,
    pub settings: Vec<(String, Sent)>,
    pub cache: PathBuf,
    /// What `now()` gives, in nanoseconds.
    pub started: i64,
}

/// One snapshot to build.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Order {
    pub recipe: Recipe,
    pub key: u128,
    /// Tells this build's notes from those of any other.
    pub number: u64,
}

/// A [`Value`] in a form that JSON keeps exactly.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Sent {
    Null,
    Bool(bool),
    Int(i128),
    FloatBits(u64),
    Text(String),
    List(Vec<Sent>),
    Struct(Vec<(String, Sent)>),
}

impl From<&Value> for Sent {
    fn from(value: &Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(value) => Self::Bool(*value),
            Value::Int(value) => Self::Int(*value),
            Value::Float(value) => Self::FloatBits(value.to_bits()),
            Value::Text(text) => Self::Text(text.clone()),
            Value::List(items) => Self::List(items.iter().map(Self::from).collect()),
            Value::Struct(fields) => {
                Self::Struct(fields.iter().map(|(name, it)| (name.clone(), it.into())).collect())
            }
        }
    }
}

impl Sent {
    pub fn value(&self) -> Value {
        match self {
            Self::Null => Value::Null,
            Self::Bool(value) => Value::Bool(*value),
            Self::Int(value) => Value::Int(*value),
            Self::FloatBits(bits) => Value::Float(f64::from_bits(*bits)),
            Self::Text(text) => Value::Text(text.clone()),
            Self::List(items) => Value::List(items.iter().map(Self::value).collect()),
            Self::Struct(fields) => {
                Value::Struct(fields.iter().map(|(name, it)| (name.clone(), it.value())).collect())
            }
        }
    }
}

const FAILURE_MARK: &str = "sql-loader-failure:";
const KINDS: [ErrorKind; 7] = {
    use ErrorKind::*;
    [Internal, Spec, Setting, Data, Memory, Io, State]
};

/// Ballista wraps and escapes a task's error on its way to the client, so ours travels as hex.
pub(super) fn seal(error: &Error) -> String {
    let kind = KINDS.iter().position(|&kind| kind == error.kind()).unwrap_or(0);
    let span = error.span().map(|span| [span.line, span.column, span.width]);
    let json = serde_json::json!([kind, error.message(), error.help(), span]).to_string();
    json.bytes().fold(FAILURE_MARK.into(), |mut text, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    })
}

pub(super) fn unseal(text: &str) -> Option<Error> {
    let pairs = text.split_once(FAILURE_MARK)?.1.as_bytes().chunks_exact(2);
    let json: Vec<u8> =
        pairs.map_while(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok()).collect();
    let (kind, message, help, span): (usize, String, Option<String>, Option<[usize; 3]>) =
        serde_json::from_slice(&json).ok()?;
    let error = Error::new(*KINDS.get(kind)?, message).at(span.map(|[line, column, width]| Span {
        line,
        column,
        width,
    }));
    Some(help.into_iter().fold(error, Error::with_help))
}
