//! Describing a loader, and planning it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchReader};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};

use super::{Core, Loader, Owner};
use crate::error::{Error, Result};
use crate::memory::system::Resident;
use crate::memory::{Fault, Pool, Spill};
use crate::monitor::Monitor;
use crate::plan::{Extensions, Plan};
use crate::query::MemoryTable;
use crate::spec::{Params, Script, Settings, Text, with_settings};
use crate::value::Value;
use crate::warning::Policy;
use crate::work::{Work, on_own_thread};

/// Collects a spec, its parameters and settings. What is set here wins over the spec's `SET`.
///
/// Nothing is checked until [`build`](Self::build).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Builder {
    spec: Option<Spec>,
    pub(super) settings: Vec<(String, Value)>,
    pub(super) defaults: Vec<(String, Value)>,
    pub(super) params: BTreeMap<String, Value>,
    pub(super) extensions: Extensions,
    monitor: Option<Monitor>,
    on_limit: Option<fn(usize)>,
    failure: Option<Error>,
}

#[derive(Clone, Debug)]
enum Spec {
    Sql(String),
    File(PathBuf),
}

macro_rules! setters {
    ($(#[doc = $help:literal] $name:ident($argument:ty) $placeholder:literal $words:literal $who:ident: $type:ty = $default:expr, $parse:expr;)*) => {
        impl Builder {$(
            #[doc = $help]
            #[doc = concat!("\n\nDefault: ", $words, ".")]
            pub fn $name(self, $name: $argument) -> Self {
                self.set(stringify!($name), $name)
            }
        )*}
    };
}
with_settings!(setters);

impl Builder {
    /// The spec as text. Its relative paths start at the working folder.
    pub fn spec(mut self, sql: impl Into<String>) -> Self {
        self.spec = Some(Spec::Sql(sql.into()));
        self
    }

    /// The spec's file. Its relative paths start at that file's folder.
    pub fn spec_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.spec = Some(Spec::File(path.into()));
        self
    }

    /// Gives `$name` a value.
    pub fn param(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.params.insert(name.trim_start_matches('$').into(), value.into());
        self
    }

    /// Sets any of [`Setting::ALL`](crate::Setting::ALL) by name.
    pub fn set(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.settings.push((name.into(), value.into()));
        self
    }

    /// Changes a setting's default: both the spec and [`set`](Self::set) win over it.
    pub fn set_default(mut self, name: &str, value: impl Into<Value>) -> Self {
        self.defaults.push((name.into(), value.into()));
        self
    }

    /// Lets the spec read Arrow data as the table `name`. The reader is drained now, with no copy,
    /// and the memory of its batches stays the caller's.
    pub fn table(mut self, name: &str, rows: impl RecordBatchReader) -> Self {
        let schema = rows.schema();
        let batches = rows.collect::<Result<Vec<RecordBatch>, _>>().map_err(Error::from);
        match batches.and_then(|batches| MemoryTable::new(&schema, batches)) {
            Ok(table) => self.extensions.tables.push((name.into(), table)),
            Err(error) => self.failure = Some(error.within(format_args!("the table \"{name}\""))),
        }
        self
    }

    /// Lets the spec call a DataFusion function. A cache knows it only by its name.
    pub fn function(mut self, function: ScalarUDF) -> Self {
        self.extensions.scalars.push(Arc::new(function));
        self
    }

    /// Lets the spec call a DataFusion aggregate function.
    pub fn aggregate_function(mut self, function: AggregateUDF) -> Self {
        self.extensions.aggregates.push(Arc::new(function));
        self
    }

    /// Lets the spec call a DataFusion window function.
    pub fn window_function(mut self, function: WindowUDF) -> Self {
        self.extensions.windows.push(Arc::new(function));
        self
    }

    /// Counts the lengths of the delivered lists, before `pad` cuts them, in
    /// [`Stats::list_lengths`](crate::Stats::list_lengths).
    pub fn count_lengths(mut self) -> Self {
        self.extensions.counts_lengths = true;
        self
    }

    /// Reports progress to `monitor`, from the start of [`build`](Self::build).
    pub fn monitor(mut self, monitor: &Monitor) -> Self {
        self.monitor = Some(monitor.clone());
        self
    }

    /// Makes `memory` a limit on the whole process, for a program that does little but load. The
    /// loader then also watches the resident size. `notify` is told the limit before any file is read.
    pub fn limit_whole_process(mut self, notify: fn(usize)) -> Self {
        self.on_limit = Some(notify);
        self
    }

    /// Parses the spec, finds its files and plans it. The query does not run yet.
    pub fn build(mut self) -> Result<Loader> {
        self.extensions.started = Some(chrono::Utc::now());
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        let text = match &self.spec {
            Some(Spec::Sql(sql)) => Text::inline(sql),
            Some(Spec::File(path)) => Text::read(path)?,
            None => {
                return Err(
                    Error::setting("the loader has no spec").with_help("call spec or spec_file")
                );
            }
        };
        let core = on_own_thread(|| self.plan(&text, None))
            .map_err(|error| error.quoting(&text.name, &text.sql))?;
        Ok(Loader(Arc::new(Owner(Arc::new(core)))))
    }

    /// `lent` is an executor's means, which stand in for those that the settings ask for.
    pub(super) fn plan(&self, text: &Text, lent: Option<Work>) -> Result<Core> {
        let script = Script::parse(&text.sql)?;
        let params = Params::new(&self.params, &script.defaults)?;
        let defaults = (self.defaults.iter())
            .filter(|(name, _)| script.settings.iter().all(|set| set.name != *name));
        let by_caller: Vec<_> = defaults.chain(&self.settings).cloned().collect();
        let settings = Settings::resolve(&script.settings, &params, &by_caller, &text.base)?;
        let in_settings = params.take_used();
        let work = match (lent, &settings.cluster) {
            (Some(lent), _) => Work { tuning: settings.tuning, ..lent },
            #[cfg(feature = "cluster")]
            (None, Some(address)) => {
                Work { role: Some(self.client(address, text, &settings)?), ..self.work(&settings) }
            }
            _ => self.work(&settings),
        };
        let stage = work.monitor.enter("planning");
        let plan = Plan::new(script, text, &params, &settings, &self.extensions, &work)?;
        params.refuse_unused(plan.params.keys().chain(in_settings.keys()))?;
        work.monitor.check_warnings()?;
        drop(stage);
        Core::new(text.clone(), settings, plan, work)
    }

    pub(super) fn work(&self, settings: &Settings) -> Work {
        self.on_limit.inspect(|notify| notify(settings.memory));
        let policy = Policy { allowed: settings.allow.clone(), strict: settings.strict };
        let monitor = self.monitor.clone().unwrap_or_default().with_policy(policy);
        let tuning = settings.tuning;
        Work {
            pool: Pool::new(
                settings.memory,
                self.on_limit.and_then(|_| Resident::open()),
                Fault::on_call(tuning.fail_reservation, &monitor),
            ),
            spill: Spill::new(
                settings.spill_dir.clone(),
                settings.max_spill,
                Fault::on_call(tuning.fail_spill_write, &monitor),
            ),
            monitor,
            threads: settings.threads,
            tuning,
            stops: vec![Arc::default()],
            role: None,
        }
    }
}
