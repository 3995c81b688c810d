//! What a client sends to the executors.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::plan::Pins;
use crate::value::Value;

/// All that an executor needs to make the client's plan.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct SentSpec {
    pub name: String,
    pub sql: String,
    pub base: PathBuf,
    pub params: BTreeMap<String, SentValue>,
    pub defaults: Vec<(String, SentValue)>,
    pub settings: Vec<(String, SentValue)>,
    pub cache: PathBuf,
    /// What `now()` gives, in nanoseconds.
    pub started: i64,
    pub pins: Pins,
}

/// One stage to run. The stage itself lies in the cache, since it can be large.
#[derive(Deserialize, Serialize)]
pub(super) struct StageRequest {
    pub spec: SentSpec,
    /// The same for all the builds of one loader, so that an executor plans its spec once.
    pub loader: u64,
    /// What that plan must hash to.
    pub plan_digest: u128,
    /// Of the snapshot that is being built.
    pub key: u128,
    /// Tells this build's messages from those of any other.
    pub build: u64,
    pub stage: usize,
    /// What progress calls it.
    pub label: String,
    /// The stages that each executor must have run before this one, in order.
    pub broadcasts: Vec<usize>,
}

/// What a task sends back.
#[derive(Deserialize, Serialize)]
pub(super) struct TaskReport {
    pub output: Vec<u8>,
    pub warnings: Vec<String>,
}

/// A [`Value`] in a form that JSON keeps exactly.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum SentValue {
    Null,
    Bool(bool),
    Int(i128),
    FloatBits(u64),
    Text(String),
    List(Vec<SentValue>),
    Struct(Vec<(String, SentValue)>),
}

impl From<&Value> for SentValue {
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

impl SentValue {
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
