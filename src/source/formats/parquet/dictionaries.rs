//! Decompressed dictionary pages, kept for a scan that comes back to each row group many times.
//!
//! A dictionary is often several times the size of the slice that needs it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use parquet::column::page::Page;

use crate::error::Result;
use crate::memory::{Buffer, Evictable, KIB, Kind, MIB, Pool};

/// A smaller page is about as quick to read again.
const LEAST_PAGE_BYTES: usize = 16 * KIB;
const MOST_BYTES: usize = 1024 * MIB;
/// What one window and its readers need. In the least pool, there is little more.
const WINDOW_BYTES: usize = 64 * MIB;

#[derive(Default)]
pub(super) struct DictionaryCache(Mutex<CachedGroups>);

#[derive(Default)]
struct CachedGroups {
    /// By file and row group.
    groups: HashMap<[usize; 2], CachedGroup>,
    /// The pages are counted in the pool by their own reservations.
    bytes: usize,
    openings: u64,
    /// What was left after the pool last ran short, which bounds what it keeps from then on.
    room: Option<usize>,
    registration: Option<(Weak<Pool>, Weak<dyn Evictable>)>,
}

impl CachedGroups {
    /// Each window sweeps the source in order, so the group just left is needed last.
    fn free_an_idle_group(&mut self) -> bool {
        let idle = self.groups.iter().filter(|(_, group)| group.readers == 0);
        let latest = idle.max_by_key(|(_, group)| group.last_opening).map(|(key, _)| *key);
        let Some(group) = latest.and_then(|key| self.groups.remove(&key)) else { return false };
        self.bytes -= group.by_offset.values().map(|it| it.buffer().len()).sum::<usize>();
        true
    }
}

#[derive(Default)]
struct CachedGroup {
    by_offset: HashMap<u64, Page>,
    readers: usize,
    last_opening: u64,
}

/// One reader's view of the dictionaries of a row group.
pub(super) struct GroupDictionaries {
    cache: Arc<DictionaryCache>,
    key: [usize; 2],
}

impl DictionaryCache {
    pub fn open(self: &Arc<Self>, key: [usize; 2]) -> Arc<GroupDictionaries> {
        let CachedGroups { groups, openings, .. } = &mut *self.0.lock();
        *openings += 1;
        let group = groups.entry(key).or_default();
        (group.readers, group.last_opening) = (group.readers + 1, *openings);
        Arc::new(GroupDictionaries { cache: Arc::clone(self), key })
    }
}

impl Evictable for DictionaryCache {
    fn evict(&self) -> Result<()> {
        let mut cached = self.0.lock();
        let Some((pool, own)) = cached.registration.clone().filter(|_| cached.bytes > 0) else {
            cached.registration = None;
            return Ok(());
        };
        // First, so that another thread that is short of memory waits here, and is not refused.
        pool.upgrade().inspect(|pool| pool.register_evictable(own));
        if !cached.free_an_idle_group() {
            cached.groups.values_mut().for_each(|group| group.by_offset.clear());
            cached.bytes = 0;
        }
        cached.room = Some(cached.bytes);
        Ok(())
    }
}

impl GroupDictionaries {
    pub fn get(&self, offset: u64) -> Option<Page> {
        self.cache.0.lock().groups.get(&self.key)?.by_offset.get(&offset).cloned()
    }

    pub fn keep(&self, offset: u64, page: &Page, pool: &Arc<Pool>) {
        let pool_bytes = pool.budget().pool_bytes;
        let most = (pool_bytes / 2).min(pool_bytes.saturating_sub(WINDOW_BYTES)).min(MOST_BYTES);
        let bytes = page.buffer().len();
        let is_worth_it = (LEAST_PAGE_BYTES..=most).contains(&bytes);
        // Before the lock, since a reservation may evict.
        let Some(page) = is_worth_it.then(|| off_the_heap(page, pool)).flatten() else {
            return;
        };
        let cached = &mut *self.cache.0.lock();
        let most = cached.room.map_or(most, |room| room.clamp(most / 4, most));
        while cached.bytes + bytes > most {
            if !cached.free_an_idle_group() {
                return;
            }
        }
        let pages = &mut cached.groups.entry(self.key).or_default().by_offset;
        if pages.insert(offset, page).is_none() {
            cached.bytes += bytes;
        }
        if cached.registration.is_none() {
            let own = Arc::downgrade(&self.cache) as Weak<dyn Evictable>;
            pool.register_evictable(own.clone());
            cached.registration = Some((Arc::downgrade(pool), own));
        }
    }
}

/// Pages that outlive a window would keep its freed memory resident around them.
fn off_the_heap(page: &Page, pool: &Arc<Pool>) -> Option<Page> {
    let mut page = page.clone();
    let Page::DictionaryPage { buf, .. } = &mut page else { return None };
    let mut copy = Buffer::new(pool, Kind::Readers, buf.len(), "a dictionary").ok()?;
    copy.copy_from_slice(buf);
    *buf = Bytes::from_owner(copy);
    Some(page)
}

impl Drop for GroupDictionaries {
    fn drop(&mut self) {
        let groups = &mut self.cache.0.lock().groups;
        let Some(group) = groups.get_mut(&self.key) else { return };
        group.readers -= 1;
        if group.readers == 0 && group.by_offset.is_empty() {
            groups.remove(&self.key);
        }
    }
}
