//! Finding objects in a store.

use std::collections::HashSet;
use std::sync::Arc;

use super::finder::{Finder, ListEntry};
use super::pattern::{self, Pattern};
use crate::error::{Error, Result};
use crate::source::choice::microseconds;
use crate::source::file::Root;
use crate::source::options::Options;
use crate::store::{Object, ObjectReader, Store};
use crate::task::CancelToken;

/// `stores` holds those that earlier paths of the table opened, so that a bucket has one client.
pub(super) fn find(
    url: &str,
    options: Options,
    stores: &mut Vec<Arc<Store>>,
    finder: &mut Finder,
) -> Result<Root> {
    let (store, key) = Store::open(url, &options.of_store()?, stores)?;
    let (context, cancel) = (finder.context, finder.cancel);
    let root = |location: String, folder: &str| Root {
        spelled: location.clone(),
        location,
        branch: String::new(),
        store: Some(ObjectReader::new(&store, &context.pool)),
        context: context.clone(),
        key: folder.into(),
    };
    if store.is_hub() && context.choice.as_of.is_some() {
        return Err(Error::setting("as_of goes by times of change, which the Hub does not list")
            .with_help("name a commit in its place, as in hf://datasets/owner/name@commit/…"));
    }
    if store.is_web() {
        let object = store.find_on_web(&context.pool.spill, cancel)?;
        let (folder, name) = object.key.split_at(split(&object.key));
        finder.add(entry(&object, name, true))?;
        return Ok(root(folder.into(), folder));
    }

    // The Hub's listing also settles the commit that is read.
    let folder = match store.is_hub() {
        true => search(url, &store, key, finder)?,
        false => finder.once((url, options.0), |finder| search(url, &store, key, finder))?,
    };
    Ok(root(store.url(&folder), &folder))
}

fn split(key: &str) -> usize {
    key.rfind('/').map_or(0, |slash| slash + 1)
}

/// Gives the folder that the names of the files start from.
fn search(url: &str, store: &Store, key: &str, finder: &mut Finder) -> Result<String> {
    let cancel = finder.cancel;
    // A key that exists is taken as it stands. An empty object may only mark a folder.
    let may_be_file = !key.is_empty() && !key.ends_with('/') && !key.contains('*');
    if may_be_file && let Some(object) = store.find(key, cancel)?.filter(|object| object.bytes > 0)
    {
        let (folder, name) = key.split_at(split(key));
        finder.add(entry(&object, name, true))?;
        return Ok(folder.into());
    }
    let (folder, glob) = match pattern::split(key) {
        Some((folder, glob)) => (folder.to_owned(), glob),
        None if may_be_file => (format!("{key}/"), ""),
        None => (key.to_owned(), ""),
    };
    let pattern = Pattern::new(glob, finder.loose_files)?;
    let fixed = pattern::fixed_start(glob);
    let mut folders = HashSet::new();
    store.list(&format!("{folder}{fixed}"), None, cancel, |object| {
        let Some(name) = object.key.strip_prefix(&folder).filter(|name| !name.is_empty()) else {
            return Ok(());
        };
        finder.notice(name);
        if pattern.takes(name) {
            folders.extend(name.match_indices('/').map(|(slash, _)| name[..slash].to_owned()));
            finder.add(entry(&object, name, pattern.names(name)))?;
        }
        Ok(())
    })?;
    // Some tools mark a folder with an empty object of the same name.
    finder.entries.retain(|entry| entry.bytes > 0 || !folders.contains(&*entry.name));
    if finder.entries.is_empty() {
        // Only a hint is lost if this listing is not allowed.
        let above = &key[..split(folder.trim_end_matches('/').get(..key.len()).unwrap_or(&folder))];
        let mut near = Vec::new();
        let _ = store.list(above, Some(1000), cancel, |object| {
            near.push(store.url(&object.key));
            Ok(())
        });
        return Err(Error::spec(format!("no object matches '{url}'")).suggest(url, near));
    }
    if !finder.loose_files && finder.log.is_none() {
        notice_log(store, &folder, fixed.is_empty(), finder);
    }
    Ok(folder)
}

fn entry(object: &Object, name: &str, named: bool) -> ListEntry {
    let (version, modified) = (object.version.as_str().into(), microseconds(object.modified));
    ListEntry { name: name.into(), bytes: object.bytes, version, modified, inode: None, named }
}

/// A web server's store has only its one file.
pub(super) fn beside(
    store: &Store,
    folder: &str,
    name: &str,
    cancel: &CancelToken,
) -> Result<Option<ListEntry>> {
    let object =
        if store.is_web() { None } else { store.find(&format!("{folder}{name}"), cancel)? };
    Ok(object.map(|object| entry(&object, name, true)))
}

/// Looks for a table's log where the listing has not been. The credentials may not reach there.
fn notice_log(store: &Store, folder: &str, is_folder_listed: bool, finder: &mut Finder) {
    let mut levels: Vec<_> = folder.split_inclusive('/').collect();
    let depth = levels.len();
    while levels.pop_if(|level| level.contains('=') || *level == "data/").is_some() {}
    for depth in levels.len()..depth + usize::from(!is_folder_listed) {
        let table: String = folder.split_inclusive('/').take(depth).collect();
        for log in ["_delta_log/", ".hoodie/", "metadata/"] {
            let _ = store.list(&format!("{table}{log}"), Some(100), finder.cancel, |object| {
                finder.notice(object.key.strip_prefix(&table).unwrap_or(""));
                Ok(())
            });
        }
    }
}
