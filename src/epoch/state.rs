//! Where a run stopped, and what it was a run of.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::division::Division;
use super::lanes::MOST_LANES;
use crate::error::{Error, Result};
use crate::source::{Inode, KeptFiles};

const VERSION: u32 = 2;
const MAX_STATE_BYTES: usize = 16 << 20;

/// Where a run stopped: a position, never rows. It counts the batches that were delivered, not
/// those that were prefetched. Any one rank's state serves all ranks, on any `world`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct State {
    version: u32,
    #[serde(flatten)]
    pub(crate) place: Place,
    /// The settings that decide the order of an epoch, which a resumed run cannot change.
    order: BTreeMap<String, String>,
    #[serde(flatten)]
    pub(crate) origin: Origin,
    /// A hash of the snapshot's rows, if there was one.
    pub(crate) rows: Option<String>,
    /// The revision of results that those rows have.
    #[serde(default)]
    pub(crate) revision: u32,
    /// The version of the snapshot's format, whose order those rows have.
    #[serde(default = "first_format")]
    pub(crate) format: u32,
    /// A hash of the fitted state that the run learned and saved, so that it can resume by loading
    /// it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) saved_fitted: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) interleave: Option<Interleaved>,
}

/// What says where an interleave's views stand, which is all that its steps so far followed from.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Interleaved {
    /// The steps so far, over all epochs.
    pub steps: u64,
    /// A hash of their shares.
    pub shares: String,
    /// Each with the step from which it was in force.
    pub divisions: Vec<(u64, Division)>,
}

fn first_format() -> u32 {
    1
}

/// The entry of `order` for a fitted state that is loaded.
pub(crate) const FITTED: &str = "the hash of the fitted state";

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Place {
    pub epoch: u64,
    /// The steps taken in this epoch, under each division that it has been run with.
    pub taken: Vec<Segment>,
    /// Only for the streaming shuffle, where each rank has a place of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stream: Option<(u64, Cursor)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Segment {
    #[serde(flatten)]
    pub division: Division,
    pub steps: u64,
}

/// The next batch of a rank: its step and, where rows are streamed, the partition and row it starts
/// at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Cursor {
    pub step: u64,
    #[serde(rename = "piece")]
    pub partition: u64,
    pub row: u64,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Origin {
    pub spec: String,
    pub params: BTreeMap<String, String>,
    pub sources: Vec<SourceStamp>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct SourceStamp {
    pub name: String,
    pub files: usize,
    pub bytes: u64,
    /// A hash of the files' names and sizes.
    pub listing: String,
    /// A hash of their times of change, which copying them also changes.
    pub versions: String,
    /// A hash of all three, for only the files in partitions that the query reads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub read: Option<String>,
    /// For a table of local files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inodes: Option<Inode>,
    /// Tells these files from those that land later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kept: Option<KeptFiles>,
}

impl Origin {
    /// The tables of files, in the order that the spec names them.
    pub fn file_tables(&self) -> impl Iterator<Item = &SourceStamp> {
        self.sources.iter().filter(|source| source.files > 0)
    }

    /// Whether both list the same names and sizes.
    pub fn has_files_of(&self, other: &Self) -> bool {
        self.file_tables().map(|it| &it.listing).eq(other.file_tables().map(|it| &it.listing))
    }

    pub fn kept_files(&self) -> Vec<Option<KeptFiles>> {
        self.file_tables().map(|source| source.kept.clone()).collect()
    }
}

impl State {
    /// The epoch that the next batch belongs to.
    pub fn epoch(&self) -> u64 {
        self.place.epoch
    }

    /// The batches of that epoch that each rank has had.
    pub fn step(&self) -> u64 {
        self.place.taken.iter().fold(0, |steps, segment| steps.saturating_add(segment.steps))
    }

    /// The state as small, versioned JSON.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Reads what [`to_json`](Self::to_json) wrote, in this release or an earlier one.
    pub fn from_json(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct VersionOnly {
            version: u32,
        }
        let wrong = |cause: &dyn std::fmt::Display| {
            Error::state(format!("this is not a loader's state: {cause}"))
                .with_help("use what --save-state or state() gave, unchanged")
        };
        if json.len() > MAX_STATE_BYTES {
            return Err(wrong(&"it is over 16 MiB"));
        }
        let json = json.trim_start_matches('\u{feff}');
        let VersionOnly { version } = serde_json::from_str(json).map_err(|cause| wrong(&cause))?;
        if !(1..=VERSION).contains(&version) {
            return Err(Error::state(format!(
                "the state has version {version}, and this release reads up to version {VERSION}"
            ))
            .with_help("use the release that wrote it, or a later one"));
        }
        serde_json::from_str(json).map_err(|cause| wrong(&cause))
    }

    pub(crate) fn new(
        place: Place,
        order: BTreeMap<String, String>,
        origin: Origin,
        rows: Option<String>,
        [revision, format]: [u32; 2],
    ) -> Self {
        let (version, saved_fitted, interleave) = (VERSION, None, None);
        Self { version, place, order, origin, rows, revision, format, saved_fitted, interleave }
    }

    /// Those that the next step depends on.
    pub(crate) fn divisions(&self) -> impl Iterator<Item = &Division> {
        let earlier = self.interleave.iter().flat_map(|it| &it.divisions).map(|it| &it.1);
        earlier.chain(self.place.taken.iter().map(|segment| &segment.division))
    }

    pub(crate) fn is_of_version_1(&self) -> bool {
        self.version == 1
    }

    /// Checks that this saved state belongs to the run that gives `now`, but for its files.
    pub(crate) fn check_run(&self, now: &Self) -> Result<()> {
        let sane = |&Division { world, batch, lanes, .. }: &Division| {
            (1..=1 << 16).contains(&world)
                && (1..=1 << 30).contains(&batch)
                && lanes.is_none_or(|it| world == 1 && it <= MOST_LANES && batch.is_multiple_of(it))
        };
        let is_in_order = |Interleaved { divisions, .. }: &Interleaved| {
            divisions.first().is_none_or(|it| it.0 == 0) && divisions.is_sorted_by(|a, b| a.0 < b.0)
        };
        let far = self
            .place
            .stream
            .map_or(0, |(_, cursor)| cursor.step.max(cursor.partition).max(cursor.row));
        if !self.divisions().all(sane)
            || !self.interleave.iter().all(is_in_order)
            || !(1..=2).contains(&self.format)
            || self.place.epoch.max(self.step()).max(far) > 1 << 56
        {
            return Err(changed("its position is not one that a run can reach".into()));
        }
        if self.origin.spec != now.origin.spec {
            return Err(changed("the spec has changed".into()));
        }
        if let Some(name) = first_difference(&self.origin.params, &now.origin.params) {
            return Err(changed(format!("the parameter ${name} has changed")));
        }
        let mut order = self.order.clone();
        // What the run saved will do too, even if it grew from other state.
        if let Some((saved, loaded)) = self.saved_fitted.as_ref().zip(now.order.get(FITTED))
            && (saved == loaded || !order.contains_key(FITTED))
        {
            order.insert(FITTED.into(), saved.clone());
        }
        if let Some(name) = first_difference(&order, &now.order) {
            let [then, now] =
                [&order, &now.order].map(|all| all.get(name).map_or("not set", String::as_str));
            return Err(changed(format!("{name} was {then}, and is now {now}")));
        }
        if self.origin.sources.len() != now.origin.sources.len() {
            return Err(changed("the spec reads other tables".into()));
        }
        Ok(())
    }

    /// Checks its files too. If they were touched but kept their sizes, gives the error to raise
    /// should their rows turn out to differ.
    pub(crate) fn check_against(&self, now: &Self) -> Result<Option<Error>> {
        self.check_run(now)?;
        let mut touched = None;
        for (then, now) in self.origin.sources.iter().zip(&now.origin.sources) {
            if then.read.is_some() && then.read == now.read {
                continue;
            }
            let what = format!("the files of {} have changed", now.name);
            if then.listing != now.listing {
                let sizes = format!(
                    "{} files of {} bytes, and now {} of {}",
                    then.files, then.bytes, now.files, now.bytes
                );
                return Err(changed(format!("{what}: there were {sizes}")));
            }
            let is_same = then.versions == now.versions
                || then.inodes.zip(now.inodes).is_some_and(|(then, now)| then.explains(now));
            touched = touched.or((!is_same).then(|| changed(what)));
        }
        match touched {
            Some(error) if self.rows.is_none() => Err(error),
            other => Ok(other),
        }
    }
}

fn changed(what: String) -> Error {
    Error::state(format!("the state cannot be resumed: {what}"))
        .with_help("resume with what it was saved from, or start afresh with --epoch")
}

fn first_difference<'a>(
    a: &'a BTreeMap<String, String>,
    b: &'a BTreeMap<String, String>,
) -> Option<&'a String> {
    a.keys().chain(b.keys()).find(|name| a.get(*name) != b.get(*name))
}
