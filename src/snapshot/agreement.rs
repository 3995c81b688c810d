//! How ranks that never speak to each other come to read the same files.

use std::collections::BTreeSet;

use super::cache_dir::{CacheDir, DRAFT, random_number};
use super::cache_files::file_name;
use super::evict::OWNED;
use super::lease::{Lease, is_alive};
use crate::error::Result;
use crate::task::CancelToken;

/// Says in `dir` that `rank` of `job` reads the files whose hash is `files`, for as long as the
/// lease lives. Also gives a rank of that job that reads others, if one is running.
///
/// Each rank writes before it looks, so of two that disagree at least one finds out.
pub(crate) fn announce_files(
    dir: &CacheDir,
    job: u128,
    rank: usize,
    files: u64,
    cancel: &CancelToken,
) -> Result<(Lease, Option<usize>)> {
    let prefix = format!("{OWNED}{job:032x}.");
    let name = format!("{prefix}{rank}.{files:016x}.{:016x}.rank", random_number());
    let lease = Lease::hold(dir, &name, "", cancel)?;
    let mut items = dir.items(&prefix, cancel)?;
    items.retain(|item| !item.name.ends_with(DRAFT));
    let (alive, dead): (Vec<_>, Vec<_>) = items.into_iter().partition(|it| is_alive(dir, it));
    let _ = dir.remove(&dead.iter().map(|item| &item.name).collect::<Vec<_>>(), cancel);
    let parse = |name: &str| {
        let mut words = name.split('.').skip(1);
        Some((words.next()?.parse().ok()?, u64::from_str_radix(words.next()?, 16).ok()?))
    };
    let ranks: BTreeSet<(usize, u64)> = alive.iter().filter_map(|it| parse(&it.name)).collect();
    // Where a rank's number is there twice, there are two runs of the job, each with its own files.
    let disagrees = |&&(other, theirs): &&(usize, u64)| {
        theirs != files && !ranks.contains(&(other, files)) && !ranks.contains(&(rank, theirs))
    };
    Ok((lease, ranks.iter().find(disagrees).map(|(other, _)| *other)))
}

/// Of all the ranks that offer a listing under `key`, gives that of the first.
pub(crate) fn agree_on_files(
    dir: &CacheDir,
    key: u128,
    own: String,
    cancel: &CancelToken,
) -> Result<String> {
    let name = file_name(key, "files");
    dir.create()?;
    dir.write(&name, own.clone().into(), false, cancel)?;
    Ok(dir.read(&name, cancel)?.map_or(own, |first| String::from_utf8_lossy(&first).into()))
}
