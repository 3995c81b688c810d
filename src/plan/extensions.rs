//! The caller's own tables and functions.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::functions::ForeignFunction;
use crate::source::{Inspections, KeptFiles, MemoryTable, ProviderTable, Table};
use crate::task::Threads;

/// Tables and functions of the caller's own.
#[derive(Clone, Debug, Default)]
pub(crate) struct Extensions {
    pub tables: Vec<(String, CallersTable)>,
    pub scalars: Vec<Arc<ScalarUDF>>,
    pub aggregates: Vec<Arc<AggregateUDF>>,
    pub windows: Vec<Arc<WindowUDF>>,
    pub foreign: Vec<(String, Arc<dyn ForeignFunction>)>,
    /// Tables that are paths, by their names.
    pub paths: BTreeMap<String, String>,
    pub counts_lengths: bool,
    /// What `now()` gives, if it is settled.
    pub started: Option<chrono::DateTime<chrono::Utc>>,
    pub pins: Pins,
    pub inspections: Inspections,
    /// Large tables are only sampled, for a quick look.
    pub samples: bool,
    /// For serving: the table, view or parameter that requests stand in for, if it is named.
    pub request: Option<Option<String>>,
    /// Batches hold the query's rows, and not tensors.
    pub keeps_rows: bool,
}

/// What a resumed run keeps as it was.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Pins {
    /// For each table of files, in the order that the spec names them.
    pub files: Vec<Option<KeptFiles>>,
    /// The version of the format whose order the rows are to have.
    pub format: Option<u32>,
}

impl Extensions {
    /// With their aliases, in lower case.
    pub(super) fn function_names(&self) -> Vec<String> {
        let scalars = self.scalars.iter().map(|it| (it.name(), it.aliases()));
        let aggregates = self.aggregates.iter().map(|it| (it.name(), it.aliases()));
        let windows = self.windows.iter().map(|it| (it.name(), it.aliases()));
        let foreign = self.foreign.iter().map(|it| (it.0.as_str(), &[][..]));
        let all = scalars.chain(aggregates).chain(windows).chain(foreign);
        all.flat_map(|(name, aliases)| aliases.iter().map(String::as_str).chain([name]))
            .map(str::to_lowercase)
            .collect()
    }

    #[cfg(feature = "cluster")]
    pub fn has_callers_own(&self) -> bool {
        let functions = self.scalars.len() + self.aggregates.len() + self.windows.len();
        self.tables.len() + self.paths.len() + functions + self.foreign.len() > 0
    }
}

#[derive(Clone, Debug)]
pub(crate) enum CallersTable {
    Memory(Arc<MemoryTable>),
    Provider { provider: Arc<dyn datafusion::catalog::TableProvider>, version: String },
}

impl CallersTable {
    pub(super) fn open(&self, name: &str, threads: &Threads) -> Result<Arc<dyn Table>> {
        Ok(match self {
            Self::Memory(table) => Arc::clone(table) as _,
            Self::Provider { provider, version } => Arc::new(ProviderTable::new(
                name,
                provider,
                version,
                &threads.pool,
                &threads.cancel,
            )?),
        })
    }
}
