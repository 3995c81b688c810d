//! Finding files on this machine.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::finder::{Finder, ListEntry};
use super::pattern::{self, Pattern};
use crate::error::{Error, Result};
use crate::source::choice::microseconds;
use crate::source::file::{Inode, Root, local_version};

pub(super) fn find(path: &str, base: &Path, finder: &mut Finder) -> Result<Root> {
    let decoded = url::Url::parse(path).ok().filter(|url| url.scheme() == "file");
    let decoded = decoded.and_then(|url| url.to_file_path().ok());
    let path = decoded.as_deref().and_then(Path::to_str).unwrap_or(path);

    // A name that exists is taken as it stands, brackets and all.
    let (folder, glob) = match fs::metadata(resolve(path, base)) {
        Ok(metadata) if metadata.is_dir() => (format!("{}/", path.trim_end_matches('/')), ""),
        Ok(metadata) if metadata.is_file() => {
            let (folder, name) = path.split_at(path.rfind('/').map_or(0, |slash| slash + 1));
            finder.add(entry(name, &metadata, true))?;
            return root(folder, base, finder);
        }
        Ok(_) => {
            return Err(Error::spec(format!("'{path}' is neither a file nor a folder"))
                .with_help("a table is read more than once, so save a pipe's output to a file"));
        }
        Err(cause) => match pattern::split(path) {
            Some((folder, glob)) if resolve(folder, base).is_dir() => (folder.to_owned(), glob),
            Some((folder, _)) => return Err(missing(folder, base)),
            None if cause.kind() == io::ErrorKind::PermissionDenied => {
                return Err(Error::io(format_args!("open {path}"), cause));
            }
            None => return Err(missing(path, base)),
        },
    };
    let root = root(&folder, base, finder)?;
    let pattern = Pattern::new(glob, finder.loose_files)?;
    finder.once((&root.location, glob), |finder| {
        walk(&root, "", &pattern, &mut Vec::new(), finder)?;
        notice_log(Path::new(&root.location), finder);
        Ok(String::new())
    })?;
    if finder.entries.is_empty() && !glob.is_empty() {
        let names =
            names_in(Path::new(&root.location)).into_iter().map(|name| folder.clone() + &name);
        return Err(Error::spec(format!("no file matches '{path}'")).suggest(path, names));
    }
    Ok(root)
}

pub(super) fn beside(root: &Root, name: &str) -> Option<ListEntry> {
    let metadata = fs::metadata(Path::new(&root.location).join(name)).ok()?;
    metadata.is_file().then(|| entry(name, &metadata, true))
}

fn resolve(path: &str, base: &Path) -> PathBuf {
    match (path.strip_prefix("~/"), std::env::home_dir()) {
        (Some(rest), Some(home)) => home.join(rest),
        _ => Path::new(".").join(base).join(path),
    }
}

fn root(folder: &str, base: &Path, finder: &Finder) -> Result<Root> {
    let absolute = fs::canonicalize(resolve(folder, base))
        .map_err(|cause| Error::io(format_args!("open the folder '{folder}'"), cause))?;
    let location = absolute.to_str().ok_or_else(|| not_unicode(&absolute))?.trim_end_matches('/');
    Ok(Root {
        location: format!("{location}/"),
        spelled: folder.to_owned(),
        branch: String::new(),
        store: None,
        key: String::new(),
        context: finder.context.clone(),
    })
}

fn entry(name: &str, metadata: &Metadata, named: bool) -> ListEntry {
    let (version, inode) = (local_version(metadata), Some(Inode::of(metadata)));
    let modified = metadata.modified().map_or(0, microseconds);
    ListEntry { name: name.into(), bytes: metadata.len(), version, modified, inode, named }
}

/// `above` holds the folders that lead here, so that a link to one of them is not followed.
fn walk(
    root: &Root,
    folder: &str,
    pattern: &Pattern,
    above: &mut Vec<(u64, u64)>,
    finder: &mut Finder,
) -> Result<()> {
    let failed = |name: &str, cause| Error::io(format_args!("list {}{name}", root.spelled), cause);
    let here = Path::new(&root.location).join(folder);
    let metadata = fs::metadata(&here).map_err(|cause| failed(folder, cause))?;
    if above.contains(&(metadata.dev(), metadata.ino())) {
        return Ok(());
    }
    above.push((metadata.dev(), metadata.ino()));
    // Subfolders wait until this one is closed, so that depth costs no descriptors.
    let mut subfolders = Vec::new();
    for item in fs::read_dir(&here).map_err(|cause| failed(folder, cause))? {
        finder.cancel.check()?;
        let item = item.map_err(|cause| failed(folder, cause))?;
        let name = format!("{folder}{}", item.file_name().to_string_lossy());
        finder.notice(&name);
        let (takes, enters) = (pattern.takes(&name), pattern.enters(&name));
        if !takes && !enters {
            continue;
        }
        let metadata = match fs::metadata(item.path()) {
            Err(cause) if takes => return Err(failed(&name, cause)),
            Err(_) => continue,
            Ok(metadata) => metadata,
        };
        let is_file = takes && metadata.is_file();
        if (is_file || metadata.is_dir()) && item.file_name().to_str().is_none() {
            return Err(not_unicode(&item.path()));
        } else if is_file {
            finder.add(entry(&name, &metadata, pattern.names(&name)))?;
        } else if enters && metadata.is_dir() {
            subfolders.push(name + "/");
        }
    }
    for subfolder in subfolders {
        walk(root, &subfolder, pattern, above, finder)?;
    }
    above.pop();
    Ok(())
}

/// A path may name a partition, or the data folder, of a table whose log lies above it.
fn notice_log(folder: &Path, finder: &mut Finder) {
    for folder in folder.ancestors() {
        for log in ["_delta_log", ".hoodie"].into_iter().filter(|log| folder.join(log).is_dir()) {
            finder.notice(log);
        }
        for name in names_in(&folder.join("metadata")) {
            finder.notice(&format!("metadata/{name}"));
        }
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        if name != "data" && !name.contains('=') {
            break;
        }
    }
}

/// Names the first step of `path` that does not exist, and the nearest one that does.
fn missing(path: &str, base: &Path) -> Error {
    let mut folder = path.trim_end_matches('/');
    loop {
        let (above, name) = folder.split_at(folder.rfind('/').map_or(0, |slash| slash + 1));
        let resolved = resolve(above, base);
        if resolved.is_dir() || above.len() <= 1 {
            let searched = fs::canonicalize(&resolved).unwrap_or(resolved);
            let message = format!(
                "there is no file or folder '{path}': {} has no \"{name}\"",
                searched.display()
            );
            return Error::spec(message).suggest(name, names_in(&searched));
        }
        folder = above.trim_end_matches('/');
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    const MOST: usize = 10_000;
    let items = fs::read_dir(folder).into_iter().flatten().flatten().take(MOST);
    let names = items.map(|item| item.file_name().to_string_lossy().into_owned());
    let mut names: Vec<_> = names.filter(|name| !name.starts_with('.')).collect();
    names.sort_unstable();
    names
}

fn not_unicode(path: &Path) -> Error {
    Error::data(format!("the name of {} is not UTF-8", path.display())).with_help("rename it")
}
