//! A stable sort of any size: sorted runs, merged by ranges of the key so that threads share it.

use std::ops::Bound;
use std::sync::Arc;

use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, SchemaRef};
use arrow::row::{RowConverter, SortField};
use serde::{Deserialize, Serialize};

use super::keys::{ColumnKeys, KeySource, SortKey};
use super::merge::{Chain, PrefixRange, SortedRun, merge_chains, prefix};
use super::order::all_canonical;
use super::relation::{Flow, Operator, Relation, Sink, settle};
use super::stored::SPILL;
use crate::error::{Error, Result};
use crate::memory::{Kind, Pool};
use crate::rows::{Arena, CHUNK_BYTES, CHUNK_ROWS, Codec, Run, schema_of, sent};
use crate::task::{Driver, Stage, TaskContext, register_stage};
use crate::tuning::Tuning;
use crate::wire;

impl Relation {
    pub(super) fn sorted(&self, by: &[SortKey], driver: &Driver) -> Result<Self> {
        if by.is_empty() {
            return Ok(self.clone());
        }
        let fields = by.iter().map(|&SortKey { column, descending, nulls_first }| {
            (self.schema.field(column).data_type().clone(), SortOptions { descending, nulls_first })
        });
        self.sorted_by(
            fields.collect(),
            ColumnKeys(by.iter().map(|key| key.column).collect()),
            None,
            driver,
        )
    }

    /// `fields` describe the keys. With `fetch`, only that many rows are sure to be right.
    pub fn sorted_by(
        &self,
        fields: Vec<(DataType, SortOptions)>,
        keys: impl KeySource + 'static,
        fetch: Option<usize>,
        driver: &Driver,
    ) -> Result<Self> {
        let _stage = driver.enter("sorting");
        let codec = Codec::keyed(&self.schema)?;
        let runs = driver.run(&SortRuns {
            input: self.clone(),
            keys: Box::new(keys),
            directions: fields.iter().map(|(_, it)| (it.descending, it.nulls_first)).collect(),
            key_types: schema_of(fields.into_iter().map(|(data_type, _)| ("", data_type))),
            codec: Arc::clone(&codec),
            fetch,
        })?;
        let chains =
            reduce(runs.into_iter().flatten().map(|run| vec![run]).collect(), &codec, driver)?;
        let (ranges, bytes) = partition_ranges(&chains, driver.tuning());
        Ok(Self::new(&self.schema, ranges.len(), bytes, MergeSorted { chains, ranges, codec }))
    }
}

#[derive(Deserialize, Serialize)]
struct SortRuns {
    input: Relation,
    keys: Box<dyn KeySource>,
    #[serde(with = "wire::schema")]
    key_types: SchemaRef,
    /// Whether each key descends, and whether its nulls come first.
    directions: Vec<(bool, bool)>,
    #[serde(with = "sent::codec")]
    codec: Arc<Codec>,
    fetch: Option<usize>,
}

register_stage!(SortRuns);

impl Stage for SortRuns {
    type Output = Vec<SortedRun>;

    fn tasks(&self) -> usize {
        self.input.partitions
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let fields = self.key_types.fields().iter().zip(&self.directions).map(
            |(field, &(descending, nulls_first))| {
                SortField::new_with_options(
                    field.data_type().clone(),
                    SortOptions { descending, nulls_first },
                )
            },
        );
        let converter = RowConverter::new(fields.collect())?;
        let mut arena =
            Arena::new(&self.codec, Kind::Query, context.tuning.run_bytes, &context.pool);
        let mut runs = Vec::new();
        let mut write = |arena: &Arena| {
            let mut order = sorted_order(arena, &context.pool)?;
            order.truncate(self.fetch.unwrap_or(usize::MAX).max(1));
            runs.push(write_run(arena, &order, context)?);
            Ok(())
        };
        settle(self.input.run_numbered(task, context, |batch, first| {
            let keys =
                converter.convert_columns(&all_canonical(&self.keys.keys(&batch, first)?)?)?;
            Ok(arena.extend(&batch, Some(&keys), &mut write)?)
        }))?;
        if arena.rows() > 0 {
            write(&arena)?;
        }
        Ok(runs)
    }
}

/// An entry has so many bytes of the key above the row's number, so that most rows are ordered
/// with no look at the arena.
const ENTRY_KEY_BYTES: usize = 12;

fn sorted_order(arena: &Arena, pool: &Arc<Pool>) -> Result<Vec<u32>> {
    /// Three keys of 64 bits.
    const START_BYTES: usize = 32;
    let _memory = pool.reserve(Kind::Query, arena.rows() * size_of::<u128>(), "a sort")?;
    let keys = (0..arena.rows()).map(|row| Codec::key(arena.row(row)));
    let start = |key: &[u8]| [prefix(key), key.get(16..).map_or(0, prefix)];
    let as_bytes =
        |start: [u128; 2]| bytemuck::cast::<_, [u8; START_BYTES]>(start.map(u128::to_be));
    // Most bytes are the same in all keys, such as the high ones of a number, and order nothing.
    let (first, mut differing, mut longest) =
        (keys.clone().next().map_or([0; 2], start), [0; 2], 0);
    for key in keys.clone() {
        let own = start(key);
        differing = [0, 1].map(|half| differing[half] | (own[half] ^ first[half]));
        longest = longest.max(key.len());
    }
    let differing = as_bytes(differing);
    let mut places = (0..START_BYTES).filter(|&place| differing[place] != 0);
    let chosen = Vec::from_iter(places.by_ref().take(ENTRY_KEY_BYTES));
    let entry = |(row, key): (usize, &[u8])| {
        let bytes = as_bytes(start(key));
        let packed =
            chosen.iter().fold(0, |all, &at| all << 8 | u128::from(bytes[at % START_BYTES]));
        packed << 32 | row as u128
    };
    let mut entries = Vec::from_iter(keys.enumerate().map(entry));
    entries.sort_unstable();
    let rest = places.next().unwrap_or(START_BYTES);
    if rest < longest {
        sort_ties(rest, 2, &mut entries, arena);
    }
    Ok(entries.iter().map(|&entry| entry as u32).collect())
}

/// Sorts the rows whose entries tie, and whose keys so agree before `offset`. After so many more
/// `passes` with entries, it compares whole keys.
fn sort_ties(offset: usize, passes: usize, entries: &mut [u128], arena: &Arena) {
    let key = |entry: u128| Codec::key(arena.row(entry as u32 as usize));
    for tied in entries.chunk_by_mut(|a, b| a >> 32 == b >> 32) {
        // No key is the start of another, so if one goes on, all do.
        if tied.len() == 1 || key(tied[0]).len() <= offset {
            continue;
        } else if passes == 0 {
            tied.sort_unstable_by(|&a, &b| key(a).cmp(key(b)).then(a.cmp(&b)));
            continue;
        }
        for entry in tied.iter_mut() {
            *entry = prefix(&key(*entry)[offset..]) >> 32 << 32 | u128::from(*entry as u32);
        }
        tied.sort_unstable();
        sort_ties(offset + ENTRY_KEY_BYTES, passes - 1, tied, arena);
    }
}

fn write_run(arena: &Arena, order: &[u32], context: &TaskContext) -> Result<SortedRun> {
    let run = Run::write_evenly(arena, order, &SPILL, context)?;
    let prefix_at = |index: usize| prefix(Codec::key(arena.row(order[index] as usize)));
    let firsts: Vec<_> = run.all().map(|block| prefix_at(run.rows_in(0..block))).collect();
    SortedRun::new(run, firsts, prefix_at(order.len() - 1), context)
}

/// Merges neighbouring chains until a block of each fits in memory.
fn reduce(mut chains: Vec<Chain>, codec: &Arc<Codec>, driver: &Driver) -> Result<Vec<Chain>> {
    loop {
        let mut groups: Vec<Vec<Chain>> = Vec::new();
        let mut footprint = 0;
        for chain in chains {
            let blocks = chain.iter().flat_map(|each| {
                each.run.all().map(|block| each.run.footprint_in(block..block + 1))
            });
            let largest = blocks.max().unwrap_or(0);
            footprint += largest;
            match groups.last_mut() {
                Some(group) if group.len() < 2 || footprint <= driver.tuning().part_bytes => {
                    group.push(chain)
                }
                _ => {
                    groups.push(vec![chain]);
                    footprint = largest;
                }
            }
        }
        if groups.len() <= 1 {
            return Ok(groups.pop().unwrap_or_default());
        }
        chains = driver.run(&MergeChains { groups, codec: Arc::clone(codec) })?;
    }
}

#[derive(Deserialize, Serialize)]
struct MergeChains {
    groups: Vec<Vec<Chain>>,
    #[serde(with = "sent::codec")]
    codec: Arc<Codec>,
}

register_stage!(MergeChains);

impl Stage for MergeChains {
    type Output = Chain;

    fn tasks(&self) -> usize {
        self.groups.len()
    }

    fn run(&self, task: usize, context: &TaskContext) -> Result<Self::Output> {
        let mut arena =
            Arena::new(&self.codec, Kind::Query, context.tuning.run_bytes, &context.pool);
        let (mut chain, all) = (Vec::new(), (Bound::Unbounded, Bound::Unbounded));
        merge_chains::<Error>(&self.groups[task], all, &self.codec, context, |row| {
            while !arena.push(row)? {
                chain.push(write_run(&arena, &arena.order(), context)?);
                arena.clear();
            }
            Ok(())
        })?;
        chain.push(write_run(&arena, &arena.order(), context)?);
        Ok(chain)
    }
}

/// Ranges of keys that each hold about a partition, and the footprint of all the rows.
fn partition_ranges(chains: &[Chain], tuning: &Tuning) -> (Vec<PrefixRange>, u64) {
    /// Only so many blocks of each run are looked at, since the cuts need not be exact.
    const SAMPLES: usize = 32;
    let mut samples = Vec::new();
    for each in chains.iter().flatten() {
        let (blocks, step) = (each.firsts.len(), each.firsts.len().div_ceil(SAMPLES));
        let sample = |block: usize| {
            (each.firsts[block], each.run.footprint_in(block..blocks.min(block + step)))
        };
        samples.extend((0..blocks).step_by(step).map(sample));
    }
    samples.sort_unstable();
    let (mut ranges, mut start, mut footprint) = (Vec::new(), 0, 0);
    for &(first, sample_footprint) in &samples {
        if footprint >= 2 * tuning.partition_bytes && first > start {
            ranges.push((Bound::Included(start), Bound::Excluded(first)));
            (start, footprint) = (first, 0);
        }
        footprint += sample_footprint;
    }
    ranges.push((Bound::Included(start), Bound::Unbounded));
    (ranges, samples.iter().map(|&(_, footprint)| footprint as u64).sum())
}

#[derive(Deserialize, Serialize)]
struct MergeSorted {
    chains: Vec<Chain>,
    /// The keys of each partition.
    ranges: Vec<PrefixRange>,
    #[serde(with = "sent::codec")]
    codec: Arc<Codec>,
}

#[typetag::serde]
impl Operator for MergeSorted {
    fn run(&self, partition: usize, context: &TaskContext, sink: Sink) -> Flow {
        let (mut bytes, mut bounds) = (Vec::new(), vec![0]);
        let mut memory = context.pool.nothing(Kind::Query);
        let mut flush = |bytes: &mut Vec<u8>, bounds: &mut Vec<usize>| -> Flow {
            memory.cover(2 * bytes.len(), "a sorted row")?;
            let rows: Vec<_> = bounds.windows(2).map(|pair| &bytes[pair[0]..pair[1]]).collect();
            let batch = self.codec.decode(&rows)?;
            bytes.clear();
            bounds.truncate(1);
            sink(batch)
        };
        merge_chains(&self.chains, self.ranges[partition], &self.codec, context, |row| {
            bytes.extend_from_slice(row);
            bounds.push(bytes.len());
            let full = bytes.len() >= CHUNK_BYTES || bounds.len() > CHUNK_ROWS;
            if full { flush(&mut bytes, &mut bounds) } else { Ok(()) }
        })?;
        flush(&mut bytes, &mut bounds)
    }
}
