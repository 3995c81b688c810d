//! A table of files as a spec names it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::path::PathBuf;

use crate::value::Value;

/// A table as a spec names it: a quoted path, or a call such as `read_csv(path, header => false)`.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// A format's function, or `None` for a bare path.
    pub function: Option<String>,
    /// Files, folders, globs or URLs.
    pub paths: Vec<String>,
    /// The named arguments, with names in lower case.
    pub options: BTreeMap<String, Value>,
    /// Where a relative path starts.
    pub base: PathBuf,
}
