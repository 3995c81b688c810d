//! `loader cache list` and `loader cache clear`.

use std::path::Path;

use indicatif::{HumanCount, HumanDuration};
use sql_loader::CacheEntry;

use crate::{Failure, print, words};

pub fn list(dir: &Path) -> Result<(), Failure> {
    let entries = sql_loader::list_cache(dir)?;
    if entries.is_empty() {
        return print("the cache holds no snapshots\n");
    }
    let heading = ["FILE", "SIZE", "AGE", "ROWS", "SPEC", ""].map(String::from).to_vec();
    print(words::table(&[heading].into_iter().chain(entries.iter().map(row)).collect::<Vec<_>>()))
}

fn row(entry: &CacheEntry) -> Vec<String> {
    let (spec, rows) = match &entry.contents {
        Some((spec, rows)) => (words::escaped(spec), HumanCount(*rows).to_string()),
        None => (
            (if entry.in_use { "(being built)" } else { "(unfinished or damaged)" }).into(),
            String::new(),
        ),
    };
    vec![
        entry.path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
        words::bytes(entry.bytes),
        HumanDuration(entry.built.elapsed().unwrap_or_default()).to_string(),
        rows,
        spec,
        (if entry.in_use { "in use" } else { "" }).into(),
    ]
}

pub fn clear(dir: &Path) -> Result<(), Failure> {
    let (kept, removed): (Vec<_>, Vec<_>) =
        sql_loader::clear_cache(dir)?.into_iter().partition(|entry| entry.in_use);
    let freed = words::bytes(removed.iter().map(|entry| entry.bytes).sum());
    let kept =
        if kept.is_empty() { String::new() } else { format!("; kept {} in use", kept.len()) };
    print(format_args!(
        "removed {} ({freed}){kept}\n",
        words::count(removed.len() as u64, "snapshot", "snapshots")
    ))
}
