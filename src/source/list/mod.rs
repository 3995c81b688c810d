//! From the paths of a spec to the files that they name.

mod finder;
mod local;
mod pattern;
mod remote;

use std::sync::Arc;

use super::file::{Root, SourceContext, SourceFile};
use super::options::Options;
use super::request::Request;
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::secrets::hide_secrets;
use crate::store::is_url;
use crate::task::CancelToken;
use crate::warning::Warning;
use finder::{Finder, ListEntry};

pub(super) struct Listed {
    pub file: Arc<SourceFile>,
    /// A path or a glob names it, so it is read whatever its extension.
    pub named: bool,
}

/// The files of each path in turn, sorted by name within it, and the memory that they take.
pub(super) fn list_files(
    request: &Request,
    loose_files: bool,
    context: &SourceContext,
    cancel: &CancelToken,
) -> Result<(Vec<Listed>, Reservation)> {
    if request.paths.is_empty() || request.paths.iter().any(String::is_empty) {
        return Err(Error::spec("a table needs a path, and this one is empty"));
    }
    let mut reservation = context.pool.nothing(Kind::Readers);
    let (mut found, mut stores) = (Vec::new(), Vec::new());
    for path in &request.paths {
        let reservation = &mut reservation;
        let mut finder =
            Finder { context, cancel, loose_files, reservation, entries: Vec::new(), log: None };
        let root = match is_url(path) {
            true => remote::find(path, Options(&request.options), &mut stores, &mut finder)?,
            false => local::find(path, &request.base, &mut finder)?,
        };
        let path = hide_secrets(path);
        let Finder { mut entries, log, .. } = finder;
        if let Some(log) = log.filter(|_| !loose_files) {
            entries.retain(|entry| log != "Iceberg" || !entry.name.starts_with("metadata/"));
            context.monitor.warn(Warning::TableLog, format_args!(
                "'{path}' belongs to a table in {log} format, whose log is not read: its files are \
                 taken as they lie, so rows that were deleted or rewritten may come back or come twice"
            ));
        }
        if entries.is_empty() {
            return Err(Error::spec(format!("'{path}' holds no files"))
                .with_help("names that start with . or _ are passed over"));
        }
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        found.push((root, entries));
    }
    if let Some(as_of) = context.choice.as_of {
        leave_out_newer(&mut found, as_of, context)?;
    }
    let bytes: u64 = found.iter().flat_map(|(_, entries)| entries).map(|entry| entry.bytes).sum();

    let shared = shared_folder(found.iter().map(|(root, _)| root.location.as_str()));
    let mut listed = Vec::new();
    for (mut root, entries) in found {
        root.branch = root.location[shared..].to_owned();
        root.context.choice.samples &= bytes > context.partition_bytes as u64 / 2;
        let root: Arc<Root> = Arc::new(root);
        for ListEntry { name, bytes, version, modified, inode, named } in entries {
            let file =
                SourceFile { root: Arc::clone(&root), name, bytes, version, modified, inode };
            listed.push(Listed { file: Arc::new(file), named });
        }
    }
    Ok((listed, reservation))
}

fn leave_out_newer(
    found: &mut [(Root, Vec<ListEntry>)],
    as_of: i64,
    context: &SourceContext,
) -> Result<()> {
    let (mut count, mut example) = (0, None);
    for (root, entries) in found.iter_mut() {
        for newer in entries.extract_if(.., |entry| entry.modified > as_of) {
            example.get_or_insert_with(|| format!("{}{}", root.spelled, newer.name));
            count += 1;
        }
    }
    let Some(example) = example else { return Ok(()) };
    let time = chrono::DateTime::from_timestamp_micros(as_of).unwrap_or_default();
    let files = if count > 1 { format!("{count} files, such as {example},") } else { example };
    if found.iter().all(|(_, entries)| entries.is_empty()) {
        return Err(Error::setting(format!("as_of leaves no file: {files} changed after {time}"))
            .with_help("give a later time; one with no zone is in UTC"));
    }
    let warning = format_args!("{files} changed after {time}, and as_of leaves that out");
    context.monitor.warn(Warning::NewerFiles, warning);
    Ok(())
}

/// The length of the longest folder that all of `folders` start with.
fn shared_folder<'a>(mut folders: impl Iterator<Item = &'a str>) -> usize {
    let first = folders.next().unwrap_or("").as_bytes();
    let alike = |other: &str| first.iter().zip(other.bytes()).take_while(|(a, b)| *a == b).count();
    let alike = folders.map(alike).min().unwrap_or(first.len());
    memchr::memrchr(b'/', &first[..alike]).map_or(0, |slash| slash + 1)
}
