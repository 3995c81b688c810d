//! Keys and their counts, packed into one row for each hash bucket.
//!
//! An exchange costs about as much for a row of a hundred keys as for a row of one.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryArray, RecordBatch, UInt32Array};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::datatypes::{DataType, SchemaRef, UInt32Type};
use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Error, Result};
use crate::random::mix;
use crate::rows::{batch_of, schema_of};

/// With so many, a bucket outgrows memory only past some billions of rare keys.
const BUCKETS: usize = 4096;
const RECENT_KEYS: usize = 1 << 16;
const LEN_BITS: u32 = 4;
/// What a key that a vocabulary has already counts for, so that its sum stays below 0.
const KNOWN: i64 = i64::MIN / 2;

pub(super) fn bucket_schema() -> SchemaRef {
    let keys = ["short", "long"].map(|name| (name, DataType::Binary));
    schema_of([("bucket", DataType::UInt32)].into_iter().chain(keys))
}

/// A key of one to eight bytes, as the low bytes of a number.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ShortKey {
    pub bits: u64,
    /// Its state, above its length.
    pub tag: u32,
    /// In a bucket, 0 stands for [`KNOWN`].
    pub count: u32,
}

impl ShortKey {
    #[inline]
    pub fn new(state: u32, key: &[u8]) -> Option<Self> {
        let bits = match key.len() {
            8 => u64::from_be_bytes(*key.first_chunk()?),
            1..8 => key.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte)),
            _ => return None,
        };
        Some(Self { bits, tag: state << LEN_BITS | key.len() as u32, count: 1 })
    }

    pub fn of_number(state: u32, bits: u64) -> Self {
        Self { bits, tag: state << LEN_BITS | size_of::<u64>() as u32, count: 1 }
    }

    pub fn state(self) -> u32 {
        self.tag >> LEN_BITS
    }

    pub fn signed_count(self) -> i64 {
        if self.count == 0 { KNOWN } else { self.count.into() }
    }

    pub fn with_bytes<T>(self, take: impl FnOnce(&[u8]) -> T) -> T {
        let len = self.tag as usize % (1 << LEN_BITS);
        take(&self.bits.to_be_bytes()[size_of::<u64>() - len..])
    }

    fn bucket(self) -> usize {
        mix(self.bits ^ u64::from(self.tag) << 32) as usize % BUCKETS
    }
}

/// What comes before the bytes of any other key.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct LongKey {
    count: i64,
    state: u32,
    len: u32,
}

const HEAD_BYTES: usize = size_of::<LongKey>();

/// The head and the key that `bytes` start with.
fn first_long_key(bytes: &[u8]) -> Option<(LongKey, &[u8])> {
    let (head, rest) = bytes.split_at_checked(HEAD_BYTES)?;
    let head: LongKey = pod_read_unaligned(head);
    Some((head, rest.get(..head.len as usize)?))
}

#[derive(Default)]
pub(super) struct KeyBuckets {
    pub short: Vec<ShortKey>,
    long: Vec<u8>,
    /// The bucket of each long key, and where it starts.
    long_starts: Vec<(u32, u32)>,
    /// By hash, where the latest long key starts, so that a common one is kept once.
    recent: Vec<u32>,
}

impl KeyBuckets {
    pub fn bytes(&self) -> usize {
        size_of_val(&self.short[..]) + self.long.len() + size_of_val(&self.long_starts[..])
    }

    /// For a key that is no [`ShortKey`].
    pub fn add_long(&mut self, state: u32, key: &[u8], count: i64) {
        self.recent.resize(RECENT_KEYS, u32::MAX);
        let hash = xxh3_64_with_seed(key, state.into()) as usize;
        let recent = &mut self.recent[hash / BUCKETS % RECENT_KEYS];
        if let Some(rest) = self.long.get_mut(*recent as usize..)
            && let Some((head, _)) =
                first_long_key(rest).filter(|(head, own)| head.state == state && *own == key)
        {
            let head = LongKey { count: head.count + count, ..head };
            return rest[..HEAD_BYTES].copy_from_slice(bytemuck::bytes_of(&head));
        }
        *recent = self.long.len() as u32;
        self.long_starts.push(((hash % BUCKETS) as u32, *recent));
        self.long.extend(bytemuck::bytes_of(&LongKey { count, state, len: key.len() as u32 }));
        self.long.extend(key);
    }

    /// For a key that the state's vocabulary has already.
    pub fn add_known(&mut self, state: u32, key: &[u8]) {
        match ShortKey::new(state, key) {
            Some(key) => self.short.push(ShortKey { count: 0, ..key }),
            None => self.add_long(state, key, KNOWN),
        }
    }

    /// A row for each bucket that has any key. It is then empty.
    pub fn take(&mut self) -> Result<RecordBatch> {
        let mut sizes = vec![[0; 2]; BUCKETS];
        self.short.iter().for_each(|key| sizes[key.bucket()][0] += size_of::<ShortKey>());
        let starts = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size[0])));
        let mut next = Vec::from_iter(starts);
        let mut short = vec![0; size_of_val(&self.short[..])];
        for key in self.short.drain(..) {
            let at = &mut next[key.bucket()];
            short[*at..][..size_of::<ShortKey>()].copy_from_slice(bytemuck::bytes_of(&key));
            *at += size_of::<ShortKey>();
        }
        self.long_starts.sort_unstable();
        let mut long = Vec::with_capacity(self.long.len());
        for (bucket, start) in self.long_starts.drain(..) {
            let rest = &self.long[start as usize..];
            let len = first_long_key(rest).map_or(0, |(_, key)| HEAD_BYTES + key.len());
            long.extend_from_slice(&rest[..len]);
            sizes[bucket as usize][1] += len;
        }
        self.long.clear();
        self.recent.clear();

        let used = Vec::from_iter((0..BUCKETS as u32).filter(|&it| sizes[it as usize] != [0; 2]));
        let column = |kind: usize, bytes: Vec<u8>| {
            let ends = OffsetBuffer::from_lengths(used.iter().map(|&it| sizes[it as usize][kind]));
            let keys = BinaryArray::try_new(ends, Buffer::from_vec(bytes), None)?;
            Ok::<ArrayRef, Error>(Arc::new(keys))
        };
        let (short, long, rows) = (column(0, short)?, column(1, long)?, used.len());
        batch_of(&bucket_schema(), vec![Arc::new(UInt32Array::from(used)), short, long], rows)
    }
}

/// One row of [`bucket_schema`].
#[derive(Clone, Copy)]
pub(super) struct PackedKeys<'a> {
    pub bucket: u32,
    short: &'a [u8],
    long: &'a [u8],
}

pub(super) fn packed_keys(batch: &RecordBatch) -> impl Iterator<Item = PackedKeys<'_>> {
    let buckets = batch.column(0).as_primitive::<UInt32Type>().values().iter().enumerate();
    let [short, long] = [1, 2].map(|column| batch.column(column).as_binary::<i32>());
    buckets.map(|(row, &bucket)| PackedKeys {
        bucket,
        short: short.value(row),
        long: long.value(row),
    })
}

impl<'a> PackedKeys<'a> {
    pub fn short(self) -> impl Iterator<Item = ShortKey> + 'a {
        self.short.chunks_exact(size_of::<ShortKey>()).map(pod_read_unaligned)
    }

    /// The state, the bytes and the count of each.
    pub fn long(mut self) -> impl Iterator<Item = (u32, &'a [u8], i64)> {
        std::iter::from_fn(move || {
            let (head, key) = first_long_key(self.long)?;
            self.long = &self.long[HEAD_BYTES + key.len()..];
            Some((head.state, key, head.count))
        })
    }

    pub fn for_each(self, mut take: impl FnMut(u32, &[u8], i64)) {
        self.short().for_each(|it| it.with_bytes(|key| take(it.state(), key, it.signed_count())));
        self.long().for_each(|(state, key, count)| take(state, key, count));
    }
}
