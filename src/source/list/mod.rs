//! From the paths of a spec to the files that they name.

mod finder;
mod local;
mod pattern;
mod ranges;
mod remote;

use std::collections::HashMap;
use std::sync::Arc;

use super::file::{Root, SourceContext, SourceFile};
use super::options::Options;
use super::request::Request;
use crate::error::{Error, Result};
use crate::memory::{Kind, Reservation};
use crate::secrets::hide_secrets;
use crate::store::{Store, is_url};
use crate::task::CancelToken;
use crate::warning::Warning;
use finder::{Finder, ListEntry};

pub(super) struct Listed {
    pub file: Arc<SourceFile>,
    /// A path or a glob names it, so it is read whatever its extension.
    pub named: bool,
}

pub(super) struct ListedFiles {
    /// Those of each path in turn. Within it they are sorted by name, or as its ranges count.
    pub files: Vec<Listed>,
    pub memory: Reservation,
    pub log: Option<TableLog>,
}

/// The log of a table that a path is in, or that lies below it.
pub(super) struct TableLog {
    pub format: &'static str,
    pub path: String,
}

pub(super) fn list_files(
    request: &Request,
    loose_files: bool,
    context: &SourceContext,
    cancel: &CancelToken,
) -> Result<ListedFiles> {
    if request.paths.is_empty() || request.paths.iter().any(String::is_empty) {
        return Err(Error::spec("a table needs a path, and this one is empty"));
    }
    let mut reservation = context.pool.nothing(Kind::Readers);
    let (mut found, mut stores, mut table_log) = (Vec::new(), Vec::new(), None);
    for (path, only) in searches(request)? {
        let reservation = &mut reservation;
        let mut finder =
            Finder { context, cancel, loose_files, reservation, entries: Vec::new(), log: None };
        let root = match is_url(&path) {
            true => remote::find(&path, Options(&request.options), &mut stores, &mut finder)?,
            false => local::find(&path, &request.base, &mut finder)?,
        };
        let (path, Finder { mut entries, log, .. }) = (hide_secrets(&path), finder);
        if let Some(format) = log.filter(|_| !loose_files) {
            entries.retain(|entry| format != "Iceberg" || !entry.name.starts_with("metadata/"));
            table_log.get_or_insert_with(|| TableLog { format, path: path.to_string() });
        }
        if entries.is_empty() {
            return Err(Error::spec(format!("'{path}' holds no files"))
                .with_help("names that start with . or _ are passed over"));
        }
        entries.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        if let Some(names) = only {
            entries = pick(entries, &names, &root)?;
        }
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
        listed.extend(entries.into_iter().map(|entry| in_root(entry, &root)));
    }
    Ok(ListedFiles { files: listed, memory: reservation, log: table_log })
}

fn in_root(entry: ListEntry, root: &Arc<Root>) -> Listed {
    let ListEntry { name, bytes, version, modified, inode, named } = entry;
    let file = SourceFile { root: Arc::clone(root), name, bytes, version, modified, inode };
    Listed { file: Arc::new(file), named }
}

/// The file `name` below the same root as `file`, if there is one.
pub(super) fn beside(
    file: &SourceFile,
    name: &str,
    cancel: &CancelToken,
) -> Result<Option<Arc<SourceFile>>> {
    let entry = match &file.root.store {
        Some(reader) => remote::beside(reader.store(), &file.root.key, name, cancel)?,
        None => local::beside(&file.root, name),
    };
    Ok(entry.map(|entry| in_root(entry, &file.root).file))
}

/// The paths to look for, with their ranges expanded. Where one listing can find all that a path
/// stands for, it is a glob, with the names below its folder that are wanted.
fn searches(request: &Request) -> Result<Vec<(String, Option<Vec<String>>)>> {
    let mut all = Vec::new();
    for path in &request.paths {
        let is_literal = !is_url(path) && request.base.join(path).exists();
        let Some(paths) = ranges::expand(path)?.filter(|_| !is_literal) else {
            all.push((path.clone(), None));
            continue;
        };
        match ranges::as_glob(path).filter(|_| Store::can_list(path)) {
            Some(glob) => {
                let folder = pattern::split(&glob).map_or(0, |(folder, _)| folder.len());
                all.push((glob, Some(paths.iter().map(|path| path[folder..].into()).collect())));
            }
            None => all.extend(paths.into_iter().map(|path| (path, None))),
        }
    }
    Ok(all)
}

/// Those of `entries` that are each of `names` in turn, or lie in a folder of that name.
fn pick(entries: Vec<ListEntry>, names: &[String], root: &Root) -> Result<Vec<ListEntry>> {
    let depth = names[0].trim_end_matches('/').matches('/').count();
    let mut by_name = HashMap::<_, Vec<_>>::new();
    for entry in entries {
        let end = entry.name.match_indices('/').nth(depth).map_or(entry.name.len(), |it| it.0);
        let named = end == entry.name.len();
        by_name.entry(entry.name[..end].to_owned()).or_default().push(ListEntry { named, ..entry });
    }
    let mut picked = Vec::new();
    for name in names {
        picked.extend(by_name.remove(name.trim_end_matches('/')).ok_or_else(|| {
            Error::spec(format!(
                "there is no '{}{name}', which a range in the path names",
                root.spelled
            ))
            .with_help("narrow the range, or take what there is with *")
        })?);
    }
    Ok(picked)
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
