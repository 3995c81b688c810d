//! A builder as a client sends it to a cluster, and as an executor makes it again.

use std::sync::Arc;

use chrono::DateTime;

use super::builder::Builder;
use crate::build::Cluster;
use crate::cluster::{ClusterClient, SentSpec, release_name};
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::plan::Plan;
use crate::source::Inspections;
use crate::spec::{Params, Settings, SpecText};
use crate::task::{CancelToken, TaskContext, Threads};

/// The settings that each executor has for itself.
const EXECUTOR_SETTINGS: [&str; 4] = ["memory", "threads", "spill_dir", "max_spill"];
/// What only the client does, and a path that it sends in full.
const NOT_SENT: [&str; 7] =
    ["cluster", "save_fitted", "skip_rows", "cache", "cache_size", "local_cache", "fitted"];

impl Builder {
    pub(super) fn cluster_client(
        &self,
        text: &SpecText,
        settings: &Settings,
        inspections: &Inspections,
        context: &TaskContext,
    ) -> Result<Option<Box<dyn Cluster>>> {
        let Some(address) = &settings.cluster else { return Ok(None) };
        if self.extensions.has_callers_own() {
            return Err(Error::setting(
                "a cluster cannot use the caller's own tables or functions",
            )
            .with_help("write the table to shared storage, or build without a cluster"));
        }
        let given = self.settings.iter().filter(|(name, _)| !NOT_SENT.contains(&name.as_str()));
        let fitted = settings.fitted.as_deref().map(|dir| ("fitted".into(), dir.into()));
        let given: Vec<_> = given.cloned().chain(fitted).collect();
        let sent = |(name, value): &(String, crate::Value)| (name.clone(), value.into());
        let spec = SentSpec {
            name: text.name.clone(),
            sql: text.sql.clone(),
            base: std::path::absolute(text.base.join("."))
                .map_err(|cause| Error::io("find the spec", cause))?,
            params: self.params.iter().map(|(name, value)| (name.clone(), value.into())).collect(),
            defaults: self.defaults.iter().map(sent).collect(),
            settings: given.iter().map(sent).collect(),
            cache: settings.cache.clone().unwrap_or_default(),
            started: self.extensions.started.and_then(|it| it.timestamp_nanos_opt()).unwrap_or(0),
            pins: self.extensions.pins.clone(),
            inspections: inspections.take(),
        };
        Ok(Some(Box::new(ClusterClient::new(address, &spec, context)?)))
    }

    /// An executor's threads and memory, from this builder's settings, and its release.
    pub(crate) fn executor_threads(&self) -> Result<(Threads, String)> {
        let mut names = self.settings.iter().map(|(name, _)| name.as_str());
        if let Some(name) =
            names.find(|name| !EXECUTOR_SETTINGS.contains(name) && *name != "tuning")
        {
            return Err(Error::setting(format!("an executor has no setting \"{name}\""))
                .suggest(name, EXECUTOR_SETTINGS));
        }
        let params = Params::new(&Default::default(), &[])?;
        let settings = Settings::resolve(&[], &params, &self.settings, ".".as_ref())?;
        let (count, pool) = (settings.threads, self.pool(&settings, &Monitor::default()));
        Ok((
            Threads { count, pool, cancel: CancelToken::default() },
            release_name(&settings.tuning),
        ))
    }
}

/// Makes the plan that the client has, on an executor's threads and in its memory.
pub(crate) fn plan_sent_spec(spec: SentSpec, threads: &Threads) -> Result<(Plan, TaskContext)> {
    let SentSpec { name, sql, base, params, defaults, settings, started, pins, .. } = spec;
    let mut builder = Builder::default();
    builder.params = params.iter().map(|(name, sent)| (name.clone(), sent.value())).collect();
    builder.defaults = defaults.iter().map(|(name, sent)| (name.clone(), sent.value())).collect();
    builder.settings = settings.iter().map(|(name, sent)| (name.clone(), sent.value())).collect();
    builder.extensions.started = Some(DateTime::from_timestamp_nanos(started));
    builder.extensions.pins = pins;
    builder.extensions.inspections = Inspections::keeping(spec.inspections);
    let text = SpecText { name, sql, base };
    let (script, params, settings) = builder.resolve(&text)?;
    let monitor = Monitor::default().with_policy(settings.policy());
    let (pool, cancel) = (Arc::clone(&threads.pool), threads.cancel.clone().watching(&monitor));
    let context = TaskContext { pool, cancel, monitor, tuning: settings.tuning };
    let plan =
        Plan::new(script, &text, &params, &settings, &builder.extensions, &context, threads.count)?;
    builder.extensions.inspections.take();
    Ok((plan, context))
}
