//! The small files in the cache through which the processes of one build keep in step.
//!
//! The first writer of a journal wins, so a round that is gathered twice has one outcome.

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};

use super::Order;
use crate::error::{Error, Result};
use crate::snapshot::Depot;
use crate::work::{Delivery, Parcel, Work};

/// What a build does when it has finished so many rounds.
pub(super) enum Next {
    Round(Round),
    /// With the snapshot's head.
    Done(Vec<u8>),
}

#[derive(Deserialize, Serialize)]
pub(super) struct Round {
    pub jobs: usize,
    pub stage: String,
}

#[derive(Clone)]
pub(super) struct Notes {
    depot: Depot,
    number: u64,
}

impl Notes {
    pub fn open(order: &Order) -> Result<Self> {
        Ok(Self { depot: Depot::open(&order.recipe.cache, order.key)?, number: order.number })
    }

    fn write(&self, word: &str, bytes: Vec<u8>, work: &Work) -> Result<()> {
        self.depot.write_note(&self.depot.companion(self.number, word), bytes.into(), false, work)
    }

    fn read(&self, word: &str, work: &Work) -> Result<Bytes> {
        let name = self.depot.companion(self.number, word);
        self.depot.note(&name, work)?.ok_or_else(|| {
            Error::setting(format!("cannot see {} in the cache", self.depot.location(&name))).with_help(
                "the client and every executor must have one cache, at the same path or URL: name a shared folder or a bucket",
            )
        })
    }

    pub fn announce(&self, work: &Work) -> Result<()> {
        self.write("order", Vec::new(), work)
    }

    /// Before the build's files are removed, so that an executor removes what it writes later.
    pub fn withdraw(&self) {
        let _ = Work::briefly(|work| {
            self.depot.remove(&[self.depot.companion(self.number, "order")], work)
        });
    }

    pub fn check_announced(&self, work: &Work) -> Result<()> {
        self.read("order", work).map(drop)
    }

    pub fn write_next(&self, round: usize, next: &Next, work: &Work) -> Result<()> {
        let bytes = match next {
            Next::Round(round) => serde_json::to_vec(round).map_err(Error::internal)?,
            Next::Done(head) => head.clone(),
        };
        self.write(&format!("next{round}"), bytes, work)
    }

    pub fn next(&self, round: usize, work: &Work) -> Result<Next> {
        let bytes = self.read(&format!("next{round}"), work)?;
        Ok(serde_json::from_slice(&bytes).map_or_else(|_| Next::Done(bytes.into()), Next::Round))
    }

    /// Stores the rows of a job's result, and gives its entry for the journal.
    pub fn store(&self, parcel: Parcel, work: &Work) -> Result<Vec<u8>> {
        let len = parcel.contents.iter().map(|item| item.bytes() as u64).sum();
        let (mut item, mut offset) = (0, 0);
        let part = self.depot.write_part(len, work, |mut out| {
            while !out.is_empty() {
                let contents = &parcel.contents[item];
                let (now, rest) = out.split_at_mut(out.len().min(contents.bytes() - offset));
                contents.read_at(offset, now, work)?;
                (out, offset) = (rest, offset + now.len());
                if offset == contents.bytes() {
                    (item, offset) = (item + 1, 0);
                }
            }
            Ok(())
        })?;
        if let Err(error) = work.check().and_then(|()| self.check_announced(work)) {
            self.depot.remove_part(part);
            return Err(error);
        }
        let mut entry = Vec::new();
        entry.put_u64_le(part);
        entry.put_u64_le(parcel.notes.len() as u64);
        entry.extend(parcel.notes);
        Ok(entry)
    }

    /// `entries` are those of all the round's jobs, in order.
    pub fn write_journal(&self, round: usize, entries: Vec<u8>, work: &Work) -> Result<()> {
        self.write(&format!("round{round}"), entries, work)
    }

    pub fn journal(&self, round: usize, jobs: usize, work: &Work) -> Result<Vec<Delivery>> {
        let mut entries = self.read(&format!("round{round}"), work)?;
        let mut next = || {
            let (part, len) = (entries.try_get_u64_le().ok()?, entries.try_get_u64_le().ok()?);
            let notes = (len <= entries.len() as u64).then(|| entries.split_to(len as usize))?;
            Some(Delivery { notes: notes.into(), part: self.depot.part(part) })
        };
        let deliveries: Option<_> = (0..jobs).map(|_| next()).collect();
        deliveries.filter(|_| entries.is_empty()).ok_or_else(|| {
            Error::state("the executors do not agree on the steps of the build")
                .with_help("run it again, when its files are not changing")
        })
    }

    pub fn write_rows(&self, round: usize, replica: u64, rows: u64, work: &Work) -> Result<()> {
        let name = self.depot.companion(self.number, &format!("rows{round}-{replica:x}"));
        self.depot.write_note(&name, rows.to_string().into(), true, work)
    }

    /// The rows that the executors have said they handled in `round`.
    pub fn rows(&self, round: usize, work: &Work) -> Result<u64> {
        let prefix = self.depot.companion(self.number, &format!("rows{round}-"));
        let counts = self.depot.items(&prefix, work)?.into_iter().map(|item| {
            let note = self.depot.note(&item.name, work)?.unwrap_or_default();
            Ok(String::from_utf8_lossy(&note).parse::<u64>().unwrap_or(0))
        });
        counts.sum()
    }
}
