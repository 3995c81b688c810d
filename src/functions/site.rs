//! What a function is told about the place of a call, and what the calls of one spec share.

use std::any::Any;
use std::collections::BTreeMap;
use std::io::Read;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};

use chrono::{DateTime, Utc};
use datafusion::logical_expr::LogicalPlan;
use xxhash_rust::xxh3::xxh3_64;

use super::fitted::FittedState;
use super::foreign::ForeignFunction;
use crate::error::{Error, Result};
use crate::memory::{Kind, Pool, Reservation};
use crate::monitor::Monitor;
use crate::source::Places;
use crate::task::Threads;
use crate::tuning::Tuning;
use crate::value::Value;

pub(crate) struct CallEnvironment {
    pub threads: Threads,
    pub monitor: Monitor,
    pub tuning: Tuning,
    /// Where relative paths start.
    pub base: PathBuf,
    /// A hash of each file that a function read, by its path as the spec spells it.
    pub files: BTreeMap<String, String>,
    /// Whether the spec calls `tokenize_chat`.
    pub has_labels: bool,
    /// The caller's functions in another language, by their names in lower case.
    pub foreign: BTreeMap<String, Arc<dyn ForeignFunction>>,
    pub calls_foreign: bool,
    /// Whether `image_info` and `audio_info` must decode their files.
    pub uses_ok: Arc<AtomicBool>,
    /// The tables whose rows an error of `tokenize_chat` or a foreign function can name.
    pub places: Arc<Places>,
    /// The tokens that `max_length` has cut.
    pub cut_tokens: Arc<AtomicU64>,
    /// What `now()` gives.
    pub started: DateTime<Utc>,
    /// The columns that each `stack(COLUMNS(…))` stands for.
    pub stacks: Vec<Vec<String>>,
    /// Whether fitted state is loaded from a folder.
    pub loads_fitted: bool,
    pub grows_fitted: bool,
    pub states: BTreeMap<String, Arc<FittedState>>,
    /// What several calls may use, such as a tokenizer or a table.
    pub resources: Vec<Arc<dyn Any + Send + Sync>>,
}

impl CallEnvironment {
    /// A run that grows is trained on, and loaded targets could hold its rows' own labels.
    pub fn loads_targets(&self) -> bool {
        self.loads_fitted && !self.grows_fitted
    }

    pub fn new(base: &Path, threads: &Threads, monitor: &Monitor, tuning: Tuning) -> Self {
        Self {
            threads: threads.clone(),
            monitor: monitor.clone(),
            tuning,
            base: base.into(),
            files: BTreeMap::new(),
            has_labels: false,
            foreign: BTreeMap::new(),
            calls_foreign: false,
            uses_ok: Arc::new(true.into()),
            stacks: Vec::new(),
            places: Arc::default(),
            cut_tokens: Arc::default(),
            started: Utc::now(),
            loads_fitted: false,
            grows_fitted: false,
            states: BTreeMap::new(),
            resources: Vec::new(),
        }
    }

    /// The first resource of its type that passes `test`.
    pub(super) fn find<T: Any + Send + Sync>(&self, test: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        self.resources.iter().filter_map(|it| Arc::clone(it).downcast().ok()).find(|it| test(it))
    }
}

pub(crate) struct CallSite<'a> {
    pub shared: &'a mut CallEnvironment,
    /// The constant arguments that were given or have a default.
    pub constants: BTreeMap<&'static str, Value>,
    /// The rows that the constant `view` names.
    pub view: Option<LogicalPlan>,
    /// How many arguments are expressions.
    pub expressions: usize,
    /// The parameters that they were given for, in their order.
    pub given: Vec<&'static str>,
    /// The hashes of the files that this call read.
    pub digests: Vec<String>,
}

impl CallSite<'_> {
    /// The constant `name`, through `read`. `wanted` completes "it must be …".
    pub(super) fn get<T>(
        &self,
        name: &str,
        wanted: &str,
        read: impl FnOnce(&Value) -> Option<T>,
    ) -> Result<T> {
        let value = self.constants.get(name).unwrap_or(&Value::Null);
        read(value).ok_or_else(|| Error::spec(format!("{name} must be {wanted}, not {value}")))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.constants.get(name).is_some_and(|value| *value != Value::Null)
    }

    pub(super) fn is_given(&self, name: &str) -> bool {
        self.given.contains(&name)
    }

    pub(super) fn count(&self, name: &str, range: RangeInclusive<u64>) -> Result<u64> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.get(name, &wanted, |value| {
            u64::try_from(value.as_int()?).ok().filter(|number| range.contains(number))
        })
    }

    pub(super) fn number(&self, name: &str, range: RangeInclusive<f64>) -> Result<f64> {
        let wanted = format!("a number from {} to {}", range.start(), range.end());
        self.get(name, &wanted, |value| value.as_float().filter(|number| range.contains(number)))
    }

    pub(super) fn flag(&self, name: &str) -> Result<bool> {
        self.get(name, "true or false", Value::as_bool)
    }

    pub(super) fn text(&self, name: &str) -> Result<String> {
        self.get(name, "text that is not empty", |value| {
            value.as_text().filter(|text| !text.is_empty()).map(Into::into)
        })
    }

    pub(super) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let words: Vec<_> = choices.iter().map(|(word, _)| format!("'{word}'")).collect();
        self.get(name, &format!("one of {}", words.join(", ")), |value| {
            let text = value.as_text()?;
            choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|found| found.1)
        })
    }

    /// What messages call the view, and its plan.
    pub(super) fn view(&mut self) -> Result<(String, LogicalPlan)> {
        let mut name = self.text("view")?;
        if let Some(url) = url::Url::parse(&name).ok().filter(url::Url::has_host) {
            name =
                format!("{}://{}{}", url.scheme(), url.host_str().unwrap_or_default(), url.path());
        }
        Ok((name, self.view.take().ok_or_else(|| Error::internal("a view was not planned"))?))
    }

    /// Reads a local file, whose contents then count in the cache key and in a saved state.
    pub(super) fn read(&mut self, path: &Path) -> Result<LoadedFile> {
        let file = LoadedFile::read(&self.shared.base.join(path), &self.shared.threads.pool)?;
        self.note(path, file.digest());
        Ok(file)
    }

    pub(super) fn note(&mut self, path: &Path, digest: String) {
        self.shared.files.insert(path.display().to_string(), digest.clone());
        self.digests.push(digest);
    }
}

/// The whole of a small file.
pub(super) struct LoadedFile {
    pub bytes: Vec<u8>,
    _memory: Reservation,
}

impl LoadedFile {
    pub fn read(path: &Path, pool: &Arc<Pool>) -> Result<Self> {
        let unreadable = |cause| {
            Error::spec(format!("cannot read {}: {cause}", path.display()))
                .with_help("name a local file; a relative path starts at the spec's folder")
        };
        let metadata = std::fs::metadata(path).map_err(unreadable)?;
        if !metadata.is_file() {
            return Err(unreadable(std::io::Error::other("it is not a file")));
        }
        let len = metadata.len();
        let memory = pool.reserve(Kind::Readers, len as usize, path.display())?;
        let mut bytes = Vec::with_capacity(len as usize);
        (std::fs::File::open(path).and_then(|file| file.take(len).read_to_end(&mut bytes)))
            .map_err(unreadable)?;
        Ok(Self { bytes, _memory: memory })
    }

    /// `name` is what an error calls it.
    pub fn json(&self, name: &Path) -> Result<serde_json::Value> {
        serde_json::from_slice(&self.bytes)
            .map_err(|cause| Error::spec(format!("{} is not JSON: {cause}", name.display())))
    }

    pub fn digest(&self) -> String {
        format!("{:016x}", xxh3_64(&self.bytes))
    }
}
