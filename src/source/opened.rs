//! From a table's paths to its files, inspected by their format.

use std::sync::Arc;

use super::file::{SourceContext, SourceFile, chosen};
use super::format::{Contents, Format};
use super::formats::{self, delta};
use super::list::{ListedFiles, TableLog, list_files};
use super::options::Options;
use super::request::Request;
use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::task::Threads;
use crate::warning::Warning;

pub(super) struct OpenedFiles {
    pub files: Vec<Arc<SourceFile>>,
    /// More than `files`, if those are a sample.
    pub listed_files: usize,
    pub format: Arc<dyn Format>,
    /// The format's function and its options. They may hold a secret, so they are only hashed.
    pub call: String,
    /// Folders named `key=value` are columns.
    pub has_hive: bool,
    pub memory: Reservation,
}

impl OpenedFiles {
    pub fn open(request: &Request, context: &SourceContext, threads: &Threads) -> Result<Self> {
        let (options, function) = (Options(&request.options), request.function.as_deref());
        if function == Some(delta::FUNCTION) {
            options.allow(delta::FUNCTION, delta::OPTIONS)?;
            return Self::of_delta(
                delta::LogFiles::list(request, context, threads)?,
                request,
                threads,
            );
        }
        let asked = function.and_then(formats::of_function);
        asked.map_or(Ok(()), |format| options.allow(format.function, format.options))?;
        let takes_any = asked.is_some_and(|format| matches!(format.contents, Contents::Any));
        let ListedFiles { files, memory, log } =
            list_files(request, takes_any, context, &threads.cancel)?;
        if let Some(log) = log.filter(|_| !takes_any) {
            if function.is_none()
                && log.format == "Delta"
                && let Some(log) = delta::LogFiles::list_if_any(request, context, threads)?
            {
                drop((files, memory));
                return Self::of_delta(log, request, threads);
            }
            read_past(&log, function.is_some(), context)?;
        }
        let (definition, files) = formats::choose(asked, files, &threads.cancel)?;
        let (listed_files, files) = (files.len(), chosen(&files));
        Ok(Self {
            format: (definition.open)(&files, options, threads)?,
            call: format!("{:?}", (definition.function, &request.options)),
            has_hive: options.flag("hive")? != Some(false),
            files,
            listed_files,
            memory,
        })
    }

    fn of_delta(log: delta::LogFiles, request: &Request, threads: &Threads) -> Result<Self> {
        let delta::OpenedDelta { files, listed_files, format, memory } =
            log.open(request, threads)?;
        // Not the version, so that the shards of one serve another.
        let call = delta::FUNCTION.into();
        Ok(Self { files, listed_files, format, call, has_hive: false, memory })
    }
}

/// For files that belong to a table whose log is not read.
fn read_past(log: &TableLog, is_asked: bool, context: &SourceContext) -> Result<()> {
    let TableLog { format, path } = log;
    let risk = "rows that were deleted or rewritten may come back or come twice";
    if *format != "Delta" && !is_asked {
        return Err(Error::spec(format!(
            "'{path}' belongs to a table in {format} format, whose log cannot be read, and without it {risk}"
        ))
        .with_help(
            "from Python, pass its rows as a stream, as in tables={\"t\": lambda: table.scan().to_arrow_batch_reader()} \
             with pyiceberg, or lambda: dataset.scanner().to_reader() with Lance; read_parquet takes the files as they lie",
        ));
    }
    let cure = if *format == "Delta" { "; read_delta reads the table" } else { "" };
    context.monitor.warn(Warning::TableLog, format_args!(
        "'{path}' belongs to a table in {format} format, whose log is not read: its files are taken as they lie, so {risk}{cure}"
    ));
    Ok(())
}
