//! Collects the files of one path.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::memory::Reservation;
use crate::source::file::{Inode, SourceContext};
use crate::task::CancelToken;

/// What a listed file takes beside its name, here and in the parts of a scan.
const FILE_BYTES: usize = 256;
const LOGS: [&str; 3] = ["Delta", "Hudi", "Iceberg"];

#[derive(Deserialize, Serialize)]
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

    /// Runs `search`, which adds the files at `place` and gives their folder, unless a cluster's
    /// client has.
    pub fn once(
        &mut self,
        place: impl std::fmt::Debug,
        search: impl FnOnce(&mut Self) -> Result<String>,
    ) -> Result<String> {
        let listing = self.context.inspections.about([("listing", place, self.loose_files)]);
        if let Some((folder, entries, log)) = listing.known::<(_, Vec<_>, Option<String>)>() {
            self.log = LOGS.into_iter().find(|it| log.as_deref() == Some(it));
            return entries.into_iter().try_for_each(|entry| self.add(entry)).map(|()| folder);
        }
        search(self).inspect(|folder| listing.keep(|| (folder, &self.entries, self.log)))
    }

    /// Looks for the signs of a table format in a path, taken or not.
    pub fn notice(&mut self, name: &str) {
        let has = |folder: &str| name.split('/').any(|level| level == folder);
        let is_iceberg = has("metadata") && name.ends_with(".metadata.json");
        let signs = [has("_delta_log"), has(".hoodie"), is_iceberg];
        self.log = signs.iter().position(|&sign| sign).map(|at| LOGS[at]).or(self.log);
    }
}
