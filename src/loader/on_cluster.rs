//! A builder as a client sends it to a cluster, and as an executor makes it again.

use std::sync::Arc;

use chrono::DateTime;

use super::Builder;
use crate::cluster::{ClusterClient, Order, Recipe};
use crate::error::{Error, Result};
use crate::spec::{Params, Settings, Text};
use crate::work::{Role, Work};

/// The settings that each executor has for itself.
const MEANS: [&str; 4] = ["memory", "threads", "spill_dir", "max_spill"];
/// What only the client does, and the paths that it sends in full.
const NOT_SENT: [&str; 4] = ["cluster", "save_fitted", "cache", "fitted"];

impl Builder {
    pub(super) fn client(&self, address: &str, text: &Text, settings: &Settings) -> Result<Role> {
        if self.extensions.has_callers_own() {
            return Err(Error::setting(
                "a cluster cannot use the caller's own tables or functions",
            )
            .with_help("write the table to shared storage, or build without a cluster"));
        }
        let given = self.settings.iter().filter(|(name, _)| !NOT_SENT.contains(&name.as_str()));
        let mut given: Vec<_> = given.cloned().collect();
        let paths = [("cache", &settings.cache), ("fitted", &settings.fitted)];
        given.extend(
            paths
                .iter()
                .filter_map(|(name, path)| Some((name.to_string(), path.as_deref()?.into()))),
        );
        let sent = |(name, value): &(String, crate::Value)| (name.clone(), value.into());
        let recipe = Recipe {
            name: text.name.clone(),
            sql: text.sql.clone(),
            base: std::path::absolute(text.base.join("."))
                .map_err(|cause| Error::io("find the spec", cause))?,
            params: self.params.iter().map(|(name, value)| (name.clone(), value.into())).collect(),
            defaults: self.defaults.iter().map(sent).collect(),
            settings: given.iter().map(sent).collect(),
            cache: settings.cache.clone().unwrap_or_default(),
            started: self.extensions.started.and_then(|it| it.timestamp_nanos_opt()).unwrap_or(0),
        };
        Ok(Role::Client(Arc::new(ClusterClient { address: address.into(), recipe })))
    }

    /// The means of an executor, from this builder's settings.
    pub(crate) fn work_alone(&self) -> Result<Work> {
        let mut names = self.settings.iter().map(|(name, _)| name.as_str());
        if let Some(name) = names.find(|name| !MEANS.contains(name) && *name != "tuning") {
            return Err(Error::setting(format!("an executor has no setting \"{name}\""))
                .suggest(name, MEANS));
        }
        let params = Params::new(&Default::default(), &[])?;
        Ok(self.work(&Settings::resolve(&[], &params, &self.settings, ".".as_ref())?))
    }
}

/// Runs the build that the client would have. It ends early, at the snapshot that was ordered.
pub(crate) fn build_as_replica(order: &Order, work: Work) -> Result<()> {
    let Recipe { name, sql, base, params, defaults, settings, started, .. } = &order.recipe;
    let mut builder = Builder::default();
    builder.params = params.iter().map(|(name, sent)| (name.clone(), sent.value())).collect();
    builder.defaults = defaults.iter().map(|(name, sent)| (name.clone(), sent.value())).collect();
    builder.settings = settings.iter().map(|(name, sent)| (name.clone(), sent.value())).collect();
    builder.extensions.started = Some(DateTime::from_timestamp_nanos(*started));
    let text = Text { name: name.clone(), sql: sql.clone(), base: base.clone() };
    let core = builder.plan(&text, Some(work)).map_err(|error| {
        error.with_help("the client and every executor must see the spec's files at the same paths or URLs, and each needs its own credentials")
    })?;
    core.snapshot(&core.work).map(drop)
}
