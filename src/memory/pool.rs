//! The one pool that counts every byte, by kind.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};

use datafusion::execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use parking_lot::Mutex;

use super::allocation::{Allocation, Spare};
use super::budget::{Budget, MIB, MIN_LIMIT_BYTES, show_bytes};
use super::fault::Fault;
use super::report::{MemoryReport, Usage};
use super::spill::Spill;
use super::system::{Resident, trim_heap};
use crate::error::{Error, ErrorKind, Result};
use crate::monitor::Monitor;

/// What a reservation is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Readers,
    Query,
    Shuffle,
    Prefetch,
    /// Buffers that wait to be used again.
    Spare,
    /// Batches that were delivered. They are the caller's, so they do not count against the limit.
    Held,
}

const KINDS: usize = Kind::Held as usize + 1;

/// Something in memory that can move to disk when the pool runs short.
pub(crate) trait Evictable: Send + Sync {
    fn evict(&self) -> Result<()>;
}

#[derive(Default)]
struct PoolCounts {
    kinds: [Usage; KINDS],
    total: Usage,
}

impl PoolCounts {
    fn add(&mut self, kind: Kind, bytes: usize) {
        self.kinds[kind as usize].add(bytes);
        if kind != Kind::Held {
            self.total.add(bytes);
        }
    }

    fn subtract(&mut self, kind: Kind, bytes: usize) {
        self.kinds[kind as usize].current_bytes -= bytes;
        if kind != Kind::Held {
            self.total.current_bytes -= bytes;
        }
    }
}

pub(crate) struct Pool {
    /// Where what does not fit goes.
    pub spill: Arc<Spill>,
    budget: Budget,
    counts: Mutex<PoolCounts>,
    /// `None` once the loader is closed, after which buffers go straight back to the system.
    spare: Mutex<Option<Vec<Spare>>>,
    evictable: Mutex<Vec<Weak<dyn Evictable>>>,
    /// Where the limit is the whole process's, its real size is looked at too.
    process: Option<Resident>,
    unchecked_bytes: AtomicUsize,
    fault: Fault,
}

/// Spare buffers are searched one by one, so their number is bounded.
const MAX_SPARE_BUFFERS: usize = 256;
const MAX_VALUE_BYTES: usize = 1 << 30;

impl Pool {
    pub fn new(
        limit_bytes: usize,
        process: Option<Resident>,
        fault: Fault,
        spill: Arc<Spill>,
    ) -> Arc<Self> {
        Arc::new(Self {
            spill,
            budget: Budget::new(limit_bytes),
            counts: Mutex::default(),
            spare: Mutex::new(Some(Vec::new())),
            evictable: Mutex::default(),
            process,
            unchecked_bytes: AtomicUsize::new(0),
            fault,
        })
    }

    /// For work that belongs to no loader.
    pub fn minimal() -> Arc<Self> {
        let never = || Fault::on_call(0, &Monitor::default());
        Self::new(MIN_LIMIT_BYTES, None, never(), Spill::new(None, None, never()))
    }

    pub fn budget(&self) -> Budget {
        self.budget
    }

    /// Reserves `bytes` until the result is dropped. `what` names them in the error: `a page of …`.
    pub fn reserve(
        self: &Arc<Self>,
        kind: Kind,
        bytes: usize,
        what: impl fmt::Display,
    ) -> Result<Reservation> {
        let mut reservation = self.nothing(kind);
        reservation.resize(bytes, what)?;
        Ok(reservation)
    }

    /// An empty reservation, to be resized.
    pub fn nothing(self: &Arc<Self>, kind: Kind) -> Reservation {
        Reservation { pool: Arc::clone(self), kind, bytes: 0 }
    }

    /// Bytes that could be reserved without sending anything to disk.
    pub fn free_bytes(&self) -> usize {
        let counts = self.counts.lock();
        let busy = counts.total.current_bytes - counts.kinds[Kind::Spare as usize].current_bytes;
        self.budget.pool_bytes.saturating_sub(busy)
    }

    pub fn register_evictable(&self, item: Weak<dyn Evictable>) {
        let mut evictable = self.evictable.lock();
        if evictable.len() == evictable.capacity() {
            evictable.retain(|item| item.strong_count() > 0);
        }
        evictable.push(item);
    }

    pub fn report(&self) -> MemoryReport {
        let (spill, spilled_bytes) = self.spill.usage();
        let counts = self.counts.lock();
        let [readers, query, shuffle, prefetch, spare, held] = counts.kinds;
        MemoryReport {
            budget: self.budget,
            total: counts.total,
            readers,
            query,
            shuffle,
            prefetch,
            spare,
            held,
            spill,
            spilled_bytes,
        }
    }

    /// Frees the spare buffers, and keeps none from now on.
    pub fn close(&self) {
        let spare = self.spare.lock().take().unwrap_or_default();
        self.counts.lock().subtract(Kind::Spare, spare.iter().map(|it| it.pages.capacity()).sum());
    }

    fn take(&self, kind: Kind, bytes: usize, own: usize, what: &dyn fmt::Display) -> Result<()> {
        let injected = self.fault.strikes();
        let unchecked =
            self.unchecked_bytes.fetch_add(bytes.min(MIB), Ordering::Relaxed) + bytes.min(MIB);
        let mut process = self.process.as_ref().filter(|_| unchecked >= MIB);
        loop {
            process = process.filter(|process| !self.has_room_in(process, bytes));
            let used = {
                let mut counts = self.counts.lock();
                let used = counts.total.current_bytes;
                if !injected
                    && process.is_none()
                    && used.saturating_add(bytes) <= self.budget.pool_bytes
                {
                    counts.add(kind, bytes);
                    return Ok(());
                }
                used
            };
            let hopeless = injected || bytes > self.budget.pool_bytes;
            if hopeless || !(self.free_a_spare() || self.evict_one()?) {
                let (bytes, others) = (own.saturating_add(bytes), used.saturating_sub(own));
                let error = self.refusal(bytes, others, what);
                return Err(match kind {
                    // The caller holds one batch while the next is made.
                    Kind::Prefetch => {
                        error.with_help(self.cure(bytes.saturating_mul(2).saturating_add(others)))
                    }
                    _ => error,
                });
            }
        }
    }

    /// The budget's allowances for code and slack are estimates, so the real size has the last
    /// word.
    fn has_room_in(&self, process: &Resident, bytes: usize) -> bool {
        const MARGIN_BYTES: usize = 12 * MIB;
        self.unchecked_bytes.store(0, Ordering::Relaxed);
        let uncounted = self.budget.slack_bytes.min(2 * MARGIN_BYTES);
        let fits = || {
            let (resident, code) = process.bytes_and_file_backed().unwrap_or_default();
            // A buffer that is counted becomes resident only as it is written.
            let once_written = code + self.counts.lock().total.current_bytes + uncounted;
            once_written.max(resident + MARGIN_BYTES).saturating_add(bytes)
                <= self.budget.limit_bytes
        };
        fits()
            || [trim_heap, process.reclaim].iter().any(|trim| {
                trim();
                fits()
            })
    }

    pub fn refusal(&self, bytes: usize, others: usize, what: &dyn fmt::Display) -> Error {
        Error::memory(format!(
            "{what} needs {}, which does not fit in the memory limit of {} (its pool is {}, of which other work holds {})",
            show_bytes(bytes as u64),
            show_bytes(self.budget.limit_bytes as u64),
            show_bytes(self.budget.pool_bytes as u64),
            show_bytes(others as u64),
        ))
        .with_help(self.cure(bytes.saturating_add(others)))
    }

    /// If `error` is the refusal of one value of `bytes`, names a limit that takes it all the way.
    pub fn cure_for_value(&self, error: Error, bytes: usize) -> Error {
        /// A row is copied as it is stored, read and decoded, and into a tensor that the caller
        /// holds.
        const COPIES: usize = 6;
        if error.kind() != ErrorKind::Memory {
            return error;
        }
        let others = self.budget.pool_bytes.saturating_sub(self.free_bytes());
        error.with_help(self.cure(bytes.saturating_mul(COPIES).saturating_add(others)))
    }

    fn cure(&self, pool_bytes: usize) -> String {
        let would_do = Budget::limit_for(pool_bytes.max(self.budget.pool_bytes));
        format!("raise the limit: --memory {}MiB would do", would_do / MIB)
    }

    fn free_a_spare(&self) -> bool {
        let oldest = match self.spare.lock().as_mut() {
            Some(spare) if !spare.is_empty() => spare.remove(0),
            _ => return false,
        };
        let bytes = oldest.pages.capacity();
        drop(oldest);
        self.counts.lock().subtract(Kind::Spare, bytes);
        true
    }

    fn evict_one(&self) -> Result<bool> {
        let Some(item) = self.evictable.lock().pop() else {
            return Ok(false);
        };
        item.upgrade().map_or(Ok(()), |item| item.evict())?;
        Ok(true)
    }

    /// The latest spare buffer that holds `bytes` without much waste, counted under `kind`. One
    /// that `core` used comes first: writing to lines that another core has changed is far slower.
    pub(super) fn take_spare(
        self: &Arc<Self>,
        kind: Kind,
        bytes: usize,
        core: i32,
    ) -> Option<(Allocation, Reservation)> {
        let mut spare = self.spare.lock();
        let spare = spare.as_mut()?;
        let suits = |it: &Spare| (bytes..=bytes + bytes / 2).contains(&it.pages.capacity());
        let own = spare.iter().rposition(|it| it.core == core && suits(it));
        let pages = spare.remove(own.or_else(|| spare.iter().rposition(suits))?).pages;
        let mut reservation =
            Reservation { pool: Arc::clone(self), kind: Kind::Spare, bytes: pages.capacity() };
        reservation.change_kind(kind);
        Some((pages, reservation))
    }

    /// Keeps `freed` for reuse if there is room. `reservation` is what counted it so far.
    pub(super) fn keep_spare(&self, freed: Spare, reservation: &mut Reservation) {
        let mut spare = self.spare.lock();
        let Some(spare) = spare.as_mut().filter(|_| freed.pages.capacity() > 0) else { return };
        let mut counts = self.counts.lock();
        counts.subtract(reservation.kind, std::mem::take(&mut reservation.bytes));
        if spare.len() == MAX_SPARE_BUFFERS {
            counts.subtract(Kind::Spare, spare.remove(0).pages.capacity());
        }
        let pages = &freed.pages;
        let spare_bytes = counts.kinds[Kind::Spare as usize].current_bytes + pages.capacity();
        if counts.total.current_bytes + pages.capacity() <= self.budget.pool_bytes
            && spare_bytes <= (self.budget.pool_bytes / 2).min(512 * MIB)
        {
            counts.add(Kind::Spare, pages.capacity());
            spare.push(freed);
        }
    }
}

/// Bytes counted in the pool, and given back on drop.
pub(crate) struct Reservation {
    pool: Arc<Pool>,
    kind: Kind,
    bytes: usize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn resize(&mut self, bytes: usize, what: impl fmt::Display) -> Result<()> {
        if bytes > self.bytes {
            self.pool.take(self.kind, bytes - self.bytes, self.bytes, &what)?;
        } else {
            self.pool.counts.lock().subtract(self.kind, self.bytes - bytes);
        }
        self.bytes = bytes;
        Ok(())
    }

    pub fn grow(&mut self, bytes: usize, what: impl fmt::Display) -> Result<()> {
        self.resize(self.bytes.saturating_add(bytes), what)
    }

    /// Grows to `bytes` if it is smaller.
    pub fn cover(&mut self, bytes: usize, what: impl fmt::Display) -> Result<()> {
        if bytes > self.bytes { self.resize(bytes, what) } else { Ok(()) }
    }

    /// Covers `copies` of one value of `bytes`, which is yet to be built.
    pub fn cover_value(
        &mut self,
        bytes: usize,
        copies: usize,
        what: impl fmt::Display,
    ) -> Result<()> {
        if bytes > MAX_VALUE_BYTES {
            let size = show_bytes(bytes as u64);
            return Err(Error::data(format_args!(
                "{what} would take {size}, and the limit for a row is 1 GiB"
            ))
            .with_help("make it smaller, or spread it over several rows"));
        }
        self.cover(copies * bytes, what).map_err(|error| self.pool.cure_for_value(error, bytes))
    }

    pub fn change_kind(&mut self, kind: Kind) {
        let mut counts = self.pool.counts.lock();
        counts.subtract(self.kind, self.bytes);
        counts.add(kind, self.bytes);
        self.kind = kind;
    }

    pub(super) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes > 0 {
            self.pool.counts.lock().subtract(self.kind, self.bytes);
        }
    }
}

impl fmt::Debug for Reservation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes for {:?}", self.bytes, self.kind)
    }
}

/// DataFusion's own operators draw on the same counts, as part of the query.
impl MemoryPool for Pool {
    fn name(&self) -> &str {
        "sql-loader"
    }

    fn grow(&self, _: &MemoryReservation, additional: usize) {
        self.counts.lock().add(Kind::Query, additional);
    }

    fn shrink(&self, _: &MemoryReservation, shrink: usize) {
        self.counts.lock().subtract(Kind::Query, shrink);
    }

    fn try_grow(&self, held: &MemoryReservation, more: usize) -> datafusion::error::Result<()> {
        Ok(self.take(Kind::Query, more, held.size(), &held.consumer().name())?)
    }

    fn reserved(&self) -> usize {
        self.counts.lock().total.current_bytes
    }

    fn memory_limit(&self) -> MemoryLimit {
        MemoryLimit::Finite(self.budget.pool_bytes)
    }
}

impl fmt::Display for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a pool of {}", show_bytes(self.budget.pool_bytes as u64))
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
