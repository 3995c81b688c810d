//! Which of the files that a path names a run reads.

use std::collections::HashSet;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::bad_rows::MaxErrors;

#[derive(Clone, Debug, Default)]
pub(crate) struct FileChoice {
    /// Files that were modified later, in [`microseconds`], are left out.
    pub as_of: Option<i64>,
    pub kept: Option<KeptFiles>,
    /// Of a large table, only a little of a few files is read.
    pub samples: bool,
    /// If rows that cannot be parsed are left out, how many may be.
    pub max_errors: Option<MaxErrors>,
}

/// Tells the files that a run began with from those that have landed since. It is part of a state,
/// so it is small. It may err, and the hash of the listing then shows that.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum KeptFiles {
    /// Four bytes of a hash of each name, in Base64.
    Names(String),
    /// When the newest was modified.
    Newest(i64),
    /// Of a table with a log.
    Version(u64),
}

impl KeptFiles {
    /// From each file's name and time of modification.
    pub fn of<'a>(files: impl ExactSizeIterator<Item = (&'a str, i64)>) -> Self {
        const MOST_NAMES: usize = 1000;
        if files.len() > MOST_NAMES {
            return Self::Newest(files.map(|(_, modified)| modified).max().unwrap_or(0));
        }
        let hashes: Vec<_> = files.flat_map(|(name, _)| name_hash(name)).collect();
        Self::Names(BASE64_STANDARD.encode(hashes))
    }

    pub(super) fn test(&self) -> FileTest {
        match *self {
            Self::Version(_) => Box::new(|_, _| true),
            Self::Newest(newest) => Box::new(move |_, modified| modified <= newest),
            Self::Names(ref text) => {
                let bytes = BASE64_STANDARD.decode(text).unwrap_or_default();
                let hashes: HashSet<[u8; 4]> = bytes.as_chunks().0.iter().copied().collect();
                Box::new(move |name, _| hashes.contains(&name_hash(name)))
            }
        }
    }
}

/// Takes a file's name and time of modification.
type FileTest = Box<dyn Fn(&str, i64) -> bool>;

fn name_hash(name: &str) -> [u8; 4] {
    (xxh3_64(name.as_bytes()) as u32).to_le_bytes()
}

/// Since 1970, which is few enough digits to pass exactly through any program's JSON.
pub(super) fn microseconds(time: SystemTime) -> i64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64)
}
