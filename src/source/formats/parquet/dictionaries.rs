//! Decompressed dictionary pages, kept for a scan that comes back to each row group many times.
//!
//! A dictionary is often several times the size of the slice that needs it.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use parquet::column::page::Page;

use crate::error::Result;
use crate::memory::{Evictable, KIB, MIB, Pool};

/// A smaller page is about as quick to read again.
const LEAST_PAGE_BYTES: usize = 16 * KIB;
const MOST_BYTES: usize = 1024 * MIB;

#[derive(Default)]
pub(super) struct DictionaryCache(Mutex<CachedGroups>);

#[derive(Default)]
struct CachedGroups {
    /// By file and row group.
    groups: HashMap<[usize; 2], CachedGroup>,
    /// The pages are counted in the pool by their own reservations.
    bytes: usize,
    openings: u64,
    is_registered: bool,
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
        cached.groups.retain(|_, group| {
            group.by_offset.clear();
            group.readers > 0
        });
        (cached.bytes, cached.is_registered) = (0, false);
        Ok(())
    }
}

impl GroupDictionaries {
    pub fn get(&self, offset: u64) -> Option<Page> {
        self.cache.0.lock().groups.get(&self.key)?.by_offset.get(&offset).cloned()
    }

    pub fn keep(&self, offset: u64, page: &Page, pool: &Pool) {
        let (bytes, most) = (page.buffer().len(), (pool.budget().pool_bytes / 3).min(MOST_BYTES));
        if !(LEAST_PAGE_BYTES..=most).contains(&bytes) {
            return;
        }
        let cached = &mut *self.cache.0.lock();
        while cached.bytes + bytes > most {
            // Each window sweeps the source in order, so the group just left is needed last.
            let idle = cached.groups.iter().filter(|(_, group)| group.readers == 0);
            let latest = idle.max_by_key(|(_, group)| group.last_opening).map(|(key, _)| *key);
            let Some(group) = latest.and_then(|key| cached.groups.remove(&key)) else { return };
            cached.bytes -= group.by_offset.values().map(|it| it.buffer().len()).sum::<usize>();
        }
        let pages = &mut cached.groups.entry(self.key).or_default().by_offset;
        if pages.insert(offset, page.clone()).is_none() {
            cached.bytes += bytes;
        }
        if !std::mem::replace(&mut cached.is_registered, true) {
            pool.register_evictable(Arc::downgrade(&self.cache) as Weak<dyn Evictable>);
        }
    }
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
