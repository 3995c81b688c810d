//! The batches that wait for the caller: in order, and bounded in bytes.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Made;
use crate::error::{Error, Result};
use crate::memory::MIB;
use crate::task::CancelToken;

/// Enough to ride out a slow window, and little enough to stay in cache.
const PREFETCH_BYTES: usize = 8 * MIB;
const MAX_PREFETCHED: usize = 256;
/// How soon a waiting worker notices a stop that nobody announced.
const STOP_POLL: Duration = Duration::from_millis(50);
/// Waking the caller costs a fair share of a small batch, so one that has run out sleeps this
/// long, and then takes several.
const NAP: Duration = Duration::from_micros(200);
const SMALL_BATCH_BYTES: usize = MIB;

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<QueueState>,
    room: Condvar,
    ready: Condvar,
}

#[derive(Default)]
struct QueueState {
    /// A slot for each job that was claimed, which is empty until its batch is made.
    slots: VecDeque<Option<Made>>,
    /// The number of the first slot.
    first: u64,
    bytes: usize,
    /// No more jobs may be claimed in this attempt.
    halted: bool,
    /// The caller is asleep for [`NAP`], and is woken sooner only to make room.
    is_napping: bool,
    last_was_small: bool,
    was_asked: bool,
    ended: Option<Result<()>>,
    waker: Option<Waker>,
}

#[allow(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
pub(crate) enum Taken {
    Batch(Made),
    End(Result<()>),
    NotYet,
}

impl Queue {
    /// Waits for room, and claims the next slot. `least` slots may be in use whatever their bytes;
    /// with 1, a batch is made only when the last has been taken.
    pub(super) fn claim(&self, least: usize, cancel: &CancelToken) -> Result<Option<u64>> {
        let mut state = self.state.lock();
        loop {
            cancel.check()?;
            if state.halted {
                return Ok(None);
            }
            if state.slots.len() < least
                || least > 1 && state.bytes < PREFETCH_BYTES && state.slots.len() < MAX_PREFETCHED
            {
                state.slots.push_back(None);
                return Ok(Some(state.first + state.slots.len() as u64 - 1));
            }
            if std::mem::take(&mut state.is_napping) {
                self.ready.notify_one();
            }
            self.room.wait_for(&mut state, STOP_POLL);
        }
    }

    /// Waits until the caller first asks for a batch, but no longer than `most`.
    pub fn wait_for_caller(&self, most: Duration) {
        self.room.wait_while_for(&mut self.state.lock(), |it| !it.was_asked && !it.halted, most);
    }

    pub(super) fn fill(&self, slot: u64, made: Made) {
        let mut state = self.state.lock();
        let Some(index) = slot.checked_sub(state.first) else { return };
        state.bytes += made.batch.bytes();
        state.slots[index as usize] = Some(made);
        if index == 0 && !state.is_napping {
            self.announce(state);
        }
    }

    pub(super) fn halt(&self) {
        self.state.lock().halted = true;
        self.room.notify_all();
    }

    /// Drops the first empty slot and all after it, and allows claims again.
    pub(super) fn rewind(&self) {
        let mut state = self.state.lock();
        let made = state.slots.iter().take_while(|slot| slot.is_some()).count();
        state.slots.truncate(made);
        state.bytes = state.slots.iter().flatten().map(|made| made.batch.bytes()).sum();
        state.halted = false;
    }

    /// The caller gets `outcome` after the batches that are already made.
    pub fn end(&self, outcome: Result<()>) {
        let mut state = self.state.lock();
        state.ended.get_or_insert(outcome);
        self.announce(state);
    }

    /// Frees the waiting batches, and ends with an error.
    pub fn abandon(&self) {
        let mut state = self.state.lock();
        state.first += state.slots.len() as u64;
        state.slots.clear();
        (state.bytes, state.halted, state.ended) = (0, true, Some(Err(Error::closed())));
        self.room.notify_all();
        self.announce(state);
    }

    fn announce(&self, mut state: MutexGuard<QueueState>) {
        let waker = state.waker.take();
        drop(state);
        self.ready.notify_one();
        waker.into_iter().for_each(Waker::wake);
    }

    /// The next batch, if it comes by `deadline`. If not, `waker` is woken when it does.
    pub fn take(&self, deadline: Option<Instant>, waker: Option<&Waker>) -> Taken {
        let mut state = self.state.lock();
        if !std::mem::replace(&mut state.was_asked, true) {
            self.room.notify_all();
        }
        if let Some(deadline) = deadline
            && state.last_was_small
            && state.ended.is_none()
            && state.slots.front().is_none_or(Option::is_none)
        {
            state.is_napping = true;
            self.ready.wait_until(&mut state, deadline.min(Instant::now() + NAP));
            state.is_napping = false;
        }
        loop {
            if let Some(Some(made)) = state.slots.pop_front_if(|slot| slot.is_some()) {
                state.first += 1;
                state.bytes -= made.batch.bytes();
                state.last_was_small = made.batch.bytes() <= SMALL_BATCH_BYTES;
                // Workers are woken for several batches at a time, since waking one costs about
                // one.
                if state.slots.len() <= 2
                    || state.bytes <= PREFETCH_BYTES / 2 && state.slots.len() <= MAX_PREFETCHED / 2
                {
                    self.room.notify_one();
                }
                return Taken::Batch(made);
            }
            if let Some(outcome) = state.ended.clone() {
                return Taken::End(outcome);
            }
            if deadline
                .is_none_or(|deadline| self.ready.wait_until(&mut state, deadline).timed_out())
            {
                if state.ended.is_some() || state.slots.front().is_some_and(Option::is_some) {
                    continue;
                }
                state.waker = waker.cloned();
                return Taken::NotYet;
            }
        }
    }
}
