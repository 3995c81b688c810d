//! Describing a loader, and planning it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::array::{RecordBatch, RecordBatchReader};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};

use super::core::Core;
use super::transform::Transform;
use super::{Loader, Owner};
use crate::build::Build;
use crate::error::{Error, Result};
use crate::functions::ForeignFunction;
use crate::memory::system::Resident;
use crate::memory::{Fault, Pool, Spill};
use crate::monitor::Monitor;
use crate::plan::{CallersTable, Extensions, Plan};
use crate::source::{Inspections, MemoryTable};
use crate::spec::{Params, Script, Settings, Shuffle, SkipList, SpecText, with_settings};
use crate::task::{CancelToken, TaskContext, on_own_thread};
use crate::value::Value;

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
    reclaim: Option<fn()>,
    failure: Option<Error>,
}

#[derive(Clone, Debug)]
enum Spec {
    Sql(String),
    File(PathBuf),
}

macro_rules! setters {
    ($(
        $(#[doc = $help:literal])+
        $name:ident($argument:ty) $placeholder:literal $words:literal
        $who:ident: $type:ty = $default:expr, $parse:expr;
    )*) => {
        impl Builder {$(
            $(#[doc = $help])+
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
            Ok(table) => {
                self.extensions.tables.push((name.into(), CallersTable::Memory(table.into())))
            }
            Err(error) => self.failure = Some(error.within(format_args!("the table \"{name}\""))),
        }
        self
    }

    /// Lets the spec read a DataFusion table as `name`, as a stream and inside the memory limit.
    ///
    /// A cache and a saved state know the table only by `version`, so change that whenever its rows
    /// change. Each partition of a scan must give the same rows, in the same order, each time that
    /// it is executed. The partitions are read side by side.
    pub fn table_provider(
        mut self,
        name: &str,
        provider: Arc<dyn datafusion::catalog::TableProvider>,
        version: impl std::fmt::Display,
    ) -> Self {
        self.extensions
            .tables
            .push((name.into(), CallersTable::Provider { provider, version: version.to_string() }));
        self
    }

    /// Lets the spec read files as the table `name`, as if it had their quoted path there. A
    /// relative one starts at the working folder.
    pub fn table_path(mut self, name: &str, path: impl Into<String>) -> Self {
        self.extensions.paths.insert(name.into(), path.into());
        self
    }

    /// For the Python package's `functions`.
    #[doc(hidden)]
    pub fn foreign_function(mut self, name: &str, function: Arc<dyn ForeignFunction>) -> Self {
        self.extensions.foreign.push((name.into(), function));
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
    /// loader then also watches the resident size. `notify` is told the limit before any file is
    /// read.
    pub fn limit_whole_process(mut self, notify: fn(usize)) -> Self {
        self.on_limit = Some(notify);
        self
    }

    /// Under [`limit_whole_process`](Self::limit_whole_process), has `reclaim` called when the
    /// resident size is too near the limit, before any rows are spilled or refused for it.
    pub fn reclaim_with(mut self, reclaim: fn()) -> Self {
        self.reclaim = Some(reclaim);
        self
    }

    /// For `loader show`: where the real first batch would take long, and the query is row-wise, it
    /// runs on a little of a few files.
    #[doc(hidden)]
    pub fn preview(mut self) -> Self {
        self.extensions.samples = true;
        self
    }

    /// For `--format parquet`: each batch is one tensor, an Arrow IPC stream of the query's rows.
    #[doc(hidden)]
    pub fn keep_rows(mut self) -> Self {
        self.extensions.keeps_rows = true;
        self
    }

    /// Plans the spec for serving, and loads its fitted state and the tables that it joins.
    ///
    /// Requests stand in for `input`: a table, its alias, a view, or a parameter in a table's path.
    /// `None` will do for a spec that reads one table. Settings about epochs have no effect.
    pub fn transform(mut self, input: Option<&str>) -> Result<Transform> {
        self.extensions.request = Some(input.map(|name| name.trim_start_matches('$').into()));
        let text = self.start()?;
        let planned = on_own_thread(|| {
            let (script, params, settings) = self.resolve(&text)?;
            let settings = settings.for_serving();
            let context = self.context(&settings);
            let build = self.plan_build(&text, (script, params), &settings, &context)?;
            Transform::new(text.clone(), build, settings.seed, context)
        });
        planned.map_err(|error| error.quoting(&text.name, &text.sql))
    }

    fn start(&mut self) -> Result<SpecText> {
        self.extensions.started = Some(chrono::Utc::now());
        match (self.failure.take(), &self.spec) {
            (Some(failure), _) => Err(failure),
            (_, Some(Spec::Sql(sql))) => Ok(SpecText::inline(sql)),
            (_, Some(Spec::File(path))) => SpecText::read(path),
            (_, None) => {
                Err(Error::setting("the loader has no spec").with_help("call spec or spec_file"))
            }
        }
    }

    fn context(&self, settings: &Settings) -> TaskContext {
        let monitor = self.monitor.clone().unwrap_or_default().with_policy(settings.policy());
        let (pool, cancel) =
            (self.pool(settings, &monitor), CancelToken::default().watching(&monitor));
        TaskContext { pool, cancel, monitor, tuning: settings.tuning }
    }

    /// Parses the spec, finds its files and plans it. The query does not run yet.
    pub fn build(mut self) -> Result<Loader> {
        let text = self.start()?;
        let core = on_own_thread(|| match self.extensions.samples {
            true => self.plan_preview(&text),
            false => self.plan(&text),
        })
        .map_err(|error| error.quoting(&text.name, &text.sql))?;
        Ok(Loader(Arc::new(Owner(Arc::new(core)))))
    }

    /// The spec parsed, and all that its parameters and the caller's settings add to it.
    pub(super) fn resolve(&self, text: &SpecText) -> Result<(Script, Params, Settings)> {
        let script = Script::parse(&text.sql)?;
        let params = Params::new(&self.params, &script.defaults)?;
        let defaults = (self.defaults.iter())
            .filter(|(name, _)| script.settings.iter().all(|set| set.name != *name));
        let by_caller: Vec<_> = defaults.chain(&self.settings).cloned().collect();
        let settings = Settings::resolve(&script.settings, &params, &by_caller, &text.base)?;
        Ok((script, params, settings))
    }

    fn plan(&self, text: &SpecText) -> Result<Core> {
        let (script, params, mut settings) = self.resolve(text)?;
        if self.extensions.samples {
            // A sample is of no use to another run or rank.
            (settings.cache, settings.cluster, settings.save_fitted) = (None, None, None);
            settings.local_cache = None;
            (settings.rank, settings.world, settings.global_batch) = (0, 1, None);
            settings.steps_per_epoch.take_if(|_| settings.shuffle != Shuffle::Global);
            settings.skip_rows.iter_mut().for_each(|list| *list = SkipList::Places([].into()));
            (settings.shuffle, settings.refresh) = (Shuffle::Global, false);
        } else if settings.refresh && settings.world > 1 && settings.cache.is_none() {
            return Err(Error::setting("with refresh, several ranks need a cache in which to agree on each epoch's files")
                .with_help("name one that they share with --cache, under the global or the progressive shuffle"));
        }
        let context = self.context(&settings);
        let build = self.plan_build(text, (script, params), &settings, &context)?;

        // The process may change its folder before the spec is planned again.
        let base = std::path::absolute(text.base.join(".")).unwrap_or_else(|_| text.base.clone());
        let (builder, fixed, same) =
            (self.clone(), SpecText { base, ..text.clone() }, settings.clone());
        let replan = move |pins, context: &TaskContext| {
            let mut builder = builder.clone();
            builder.extensions.pins = pins;
            let (script, params, _) = builder.resolve(&fixed)?;
            builder.plan_build(&fixed, (script, params), &same, context)
        };
        Core::new(text.clone(), settings, build, Box::new(replan), context)
    }

    fn plan_build(
        &self,
        text: &SpecText,
        (script, params): (Script, Params),
        settings: &Settings,
        context: &TaskContext,
    ) -> Result<Build> {
        let in_settings = params.take_used();
        let mut extensions = self.extensions.clone();
        if settings.cluster.is_some() {
            extensions.inspections = Inspections::keeping(Default::default());
        }
        let _stage = context.monitor.enter("planning");
        let plan =
            Plan::new(script, text, &params, settings, &extensions, context, settings.threads)?;
        #[cfg(feature = "cluster")]
        let cluster = self.cluster_client(text, settings, &extensions.inspections, context)?;
        #[cfg(not(feature = "cluster"))]
        let cluster = None;
        params.refuse_unused(plan.params.keys().chain(in_settings.keys()))?;
        let build = Build::new(plan, settings, &text.name, cluster);
        build.warn_of_survey(context);
        context.monitor.check_warnings().map(|()| build)
    }

    fn plan_preview(&self, text: &SpecText) -> Result<Core> {
        /// Opening more takes too long for a look.
        const FEW_FILES: usize = 256;
        let mut real = self.clone();
        real.extensions.samples = false;
        let Ok(sample) = self.plan(text) else { return real.plan(text) };
        let (plan, (_, _, settings)) = (sample.plan()?, real.resolve(text)?);
        let sampled: Vec<_> = plan.tables().map(|it| it.1).filter(|it| it.is_sample()).collect();
        let looks_rows_up = plan.needs.nodes.iter().any(|node| node.view.is_some());
        if sampled.is_empty() || plan.blocking.is_some() || looks_rows_up {
            return real.plan(text);
        }
        let opens_quickly =
            sampled.iter().all(|it| !it.is_surveyed() && it.listed_files() <= FEW_FILES);
        let is_plain = plan.needs.states().next().is_none() || settings.fitted.is_some();
        let streams = !plan.ending.shuffled && settings.world == 1 && settings.epochs == 1;
        let starts_at_once = is_plain
            && match settings.shuffle {
                Shuffle::Streaming => true,
                Shuffle::Progressive if plan.waits_for_all.is_none() => settings.epoch == 0,
                _ => streams && settings.cache.is_none(),
            };
        if opens_quickly && (starts_at_once || settings.cache.is_some()) {
            let real = real.plan(text)?;
            if starts_at_once || real.build()?.is_cached(&real.context) {
                return Ok(real);
            }
        }
        Ok(sample)
    }

    pub(super) fn pool(&self, settings: &Settings, monitor: &Monitor) -> Arc<Pool> {
        self.on_limit.inspect(|notify| notify(settings.memory));
        let fault = |call| Fault::on_call(call, monitor);
        let process = self.on_limit.and_then(|_| Resident::open(self.reclaim.unwrap_or(|| {})));
        let spill = Spill::new(
            settings.spill_dir.clone(),
            settings.max_spill,
            fault(settings.tuning.fail_spill_write),
        );
        Pool::new(settings.memory, process, fault(settings.tuning.fail_reservation), spill)
    }
}

impl Loader {
    /// Starts describing a loader.
    pub fn builder() -> Builder {
        Builder::default()
    }
}
