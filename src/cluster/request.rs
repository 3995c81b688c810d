//! What a client sends to the executors.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::shuffle_files::Location;
use crate::batch::Cuts;
use crate::memory::MIB;
use crate::plan::Pins;
use crate::value::Value;

/// An upload goes through the scheduler in pieces of this size, each as a task.
pub(super) const PIECE_BYTES: usize = MIB;

/// By stage and task.
pub(super) type Locations = Vec<((u32, u32), Location)>;

/// The executors whose files could not be read, each with the cause.
pub(super) type LostExecutors = BTreeMap<String, String>;

/// All that an executor needs to make the client's plan.
#[derive(Deserialize, Serialize)]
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
    /// What the client found when it listed and inspected the files.
    pub inspections: BTreeMap<u128, Vec<u8>>,
}

/// A message that is too large to go with each task, and so was put in the shuffle.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct Uploaded {
    pub stage: u32,
    /// With its checksum.
    pub bytes: u32,
}

/// What each task of a job is sent.
#[derive(Deserialize, Serialize)]
pub(super) enum JobRequest {
    Run(Box<StageRequest>),
    /// Each task stores a piece of an upload.
    Store {
        build: u64,
        stage: u32,
    },
}

#[derive(Deserialize, Serialize)]
pub(super) struct StageRequest {
    pub id: u64,
    /// The same for all the builds of one loader, so that an executor plans its spec once.
    pub loader: u64,
    /// What that plan must hash to.
    pub plan_digest: u128,
    /// Of the snapshot that is being built.
    pub key: u128,
    pub build: u64,
    pub stage: u32,
    /// What progress calls it.
    pub label: String,
    /// A [`SentSpec`].
    pub spec: Uploaded,
    /// [`StageInputs`], and then the stage.
    pub message: Uploaded,
    /// Of those two.
    pub locations: Locations,
}

#[derive(Deserialize, Serialize)]
pub(super) struct StageInputs {
    /// The stages that each executor must have run before this one, in order, with their ids.
    pub broadcasts: Vec<(usize, Uploaded)>,
    /// Of all that they and the stage read.
    pub locations: Locations,
}

/// What a task sends back.
#[derive(Deserialize, Serialize)]
pub(super) enum TaskReport {
    Done(Box<TaskResult>),
    /// It could not read its input. That is no failure, so that the job keeps the work of the rest.
    Lost(LostExecutors),
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct TaskResult {
    pub output: Vec<u8>,
    /// Where its rows are in the shuffle, and a hash of them.
    pub shuffled: Option<(Location, u64)>,
    pub warnings: Vec<String>,
    pub rows: u64,
    pub cuts: Cuts,
}

/// A [`Value`] in a form that serde keeps exactly.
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
