//! The caller's own tables and functions.

use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::logical_expr::{AggregateUDF, ScalarUDF, WindowUDF};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::functions::ForeignFunction;
use crate::source::{KeptFiles, MemoryTable, ProviderTable, Table};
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
    /// Large tables are only sampled, for a quick look.
    pub samples: bool,
}

/// What a resumed run keeps as it was.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Pins {
    /// For each table of files, in the order that the spec names them.
    pub files: Vec<Option<KeptFiles>>,
    /// The version of the format whose order the rows are to have.
    pub format: Option<u32>,
}

#[cfg(feature = "cluster")]
impl Extensions {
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
