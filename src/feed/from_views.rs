//! Batches from the views of an interleave. Each lane holds a window of each view.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use super::gather::{Gatherer, WindowRows, WindowSlot};
use super::{Feed, Job};
use crate::epoch::{Cursor, Division, Interleaver, PassLengths, PassSlice, Shares};
use crate::error::Result;
use crate::random::mix;
use crate::snapshot::{Download, ViewPasses, WindowId};
use crate::task::TaskContext;

/// One rank's part of one epoch of an interleave.
#[derive(Clone)]
pub(crate) struct ViewShare {
    pub views: Arc<[ViewPasses]>,
    pub shares: Shares,
    /// Each with the step of the run from which it is in force.
    pub divisions: Vec<(u64, Division)>,
    /// The rank, and how many there are.
    pub place: [u64; 2],
    /// The steps of the run before those that a cursor counts, and how many it counts.
    pub first_step: u64,
    pub steps: u64,
}

struct KnownLengths<'a>(&'a [ViewPasses], &'a TaskContext);

impl PassLengths for KnownLengths<'_> {
    fn length(&self, view: usize, pass: u64) -> Result<u64> {
        self.1.cancel.check()?;
        self.0[view].length(pass, self.1)
    }

    fn are_equal(&self) -> bool {
        self.0[0].are_equal()
    }
}

impl ViewShare {
    fn start(&self, step: u64, context: &TaskContext) -> Result<Interleaver> {
        let (step, lengths) = (self.first_step + step, KnownLengths(&self.views, context));
        Interleaver::new(&self.shares, &self.divisions, step, self.place, &lengths)
    }

    /// What makes the batch of `step`.
    pub fn slices(&self, step: u64, context: &TaskContext) -> Result<Vec<PassSlice>> {
        self.start(step, context)?.next(&KnownLengths(&self.views, context))
    }
}

pub(crate) struct ViewFeed {
    share: ViewShare,
    gatherer: Arc<Gatherer>,
    /// `None` until the first batch, whose job then meets any error.
    interleaver: Option<Interleaver>,
    step: u64,
    /// The last window that each lane has used of each view.
    held: HashMap<[usize; 2], Arc<WindowSlot>>,
    /// By view, pass and window, for lanes that meet in one.
    known: HashMap<(usize, u64, WindowId), Weak<WindowSlot>>,
}

impl ViewFeed {
    pub fn new(share: &ViewShare, gatherer: &Arc<Gatherer>, start: Cursor) -> Self {
        let (share, gatherer, (held, known)) =
            (share.clone(), Arc::clone(gatherer), Default::default());
        Self { share, gatherer, interleaver: None, step: start.step, held, known }
    }
}

impl Feed for ViewFeed {
    fn next(&mut self, context: &TaskContext) -> Result<Option<Job>> {
        let share = &self.share;
        if self.step >= share.steps {
            return Ok(None);
        }
        let interleaver = match &mut self.interleaver {
            Some(interleaver) => interleaver,
            none => none.insert(share.start(self.step, context)?),
        };
        let slices = interleaver.next(&KnownLengths(&share.views, context))?;
        let count: u64 = slices.iter().map(|it| it.positions.end - it.positions.start).sum();
        let mut rows = WindowRows::new(&self.gatherer, count as usize);
        for PassSlice { view, lane, pass, positions } in slices {
            let (order, kept) =
                (share.views[view].order(pass, context)?, &self.gatherer.local_cache);
            rows.push(&order, &positions, context, |window| {
                let known = self.known.entry((view, pass, window.id())).or_default();
                let slot = known.upgrade().unwrap_or_else(|| {
                    let alone = std::slice::from_ref(&window);
                    let download =
                        kept.as_ref().map(|kept| Download::of_each_volume(alone, Some(kept)));
                    WindowSlot::new(window, download.and_then(|mut it| it.pop()))
                });
                *known = Arc::downgrade(&slot);
                slot
            })?;
            self.held.extend(rows.last_slot().map(|slot| ([view, lane], Arc::clone(slot))));
        }
        if self.known.len() > 4 * self.held.len() + 64 {
            self.known.retain(|_, slot| slot.strong_count() > 0);
        }
        // Each slot of each step has draws of its own, the same on every world.
        let first = (mix(share.first_step + self.step) >> 1) + share.place[0] * count;
        self.step += 1;
        let next = Cursor { step: self.step, ..Cursor::default() };
        Ok(Some(Job::of_windows(
            rows,
            std::iter::once(first..first + count).collect(),
            count as usize,
            next,
        )))
    }
}
