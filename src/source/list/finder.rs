//! Collects the files of one path.

use crate::error::Result;
use crate::memory::Reservation;
use crate::source::file::{Inode, SourceContext};
use crate::task::CancelToken;

/// What a listed file takes beside its name, here and in the parts of a scan.
const FILE_BYTES: usize = 256;

pub(super) struct ListEntry {
    pub name: Box<str>,
    pub bytes: u64,
    pub version: Box<str>,
    pub modified: i64,
    pub inode: Option<Inode>,
    pub named: bool,
}

pub(super) struct Finder<'a> {
    pub context: &'a SourceContext,
    pub cancel: &'a CancelToken,
    pub loose_files: bool,
    pub reservation: &'a mut Reservation,
    pub entries: Vec<ListEntry>,
    /// The kind of table whose log lies among the files.
    pub log: Option<&'static str>,
}

impl Finder<'_> {
    pub fn add(&mut self, entry: ListEntry) -> Result<()> {
        self.context.monitor.add_rows(1);
        self.reservation.grow(FILE_BYTES + entry.name.len(), "the list of files")?;
        self.entries.push(entry);
        Ok(())
    }

    /// Looks for the signs of a table format in a path, taken or not.
    pub fn notice(&mut self, name: &str) {
        let has = |folder: &str| name.split('/').any(|level| level == folder);
        if has("_delta_log") {
            self.log = Some("Delta");
        } else if has(".hoodie") {
            self.log = Some("Hudi");
        } else if has("metadata") && name.ends_with(".metadata.json") {
            self.log = Some("Iceberg");
        }
    }
}
