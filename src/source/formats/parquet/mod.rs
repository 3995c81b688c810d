//! Parquet, page by page.
//!
//! The parquet crate decompresses, and decodes all but the commonest columns. This module feeds it:
//! it reserves each page from its header, measures rows before they are decoded, and reads a very
//! wide row group in bands of columns, of which those that do not fit wait on disk.

mod band;
mod dictionaries;
mod flat;
mod footer;
mod leaf;
mod no_nulls;
mod pages;
mod prune;
mod runs;
mod sizes;
mod spool;
mod thrift;
mod values;

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef, TimeUnit};
use parking_lot::Mutex;
use parquet::basic::Type as Physical;
use parquet::file::metadata::ColumnChunkMetaData;

use crate::error::{Error, Result};
use crate::memory::{KIB, Kind, MIB, Pool, Reservation};
use crate::rows::{CHUNK_BYTES, CHUNK_ROWS, least_bytes, most_chunk_rows};
use crate::source::chunk::{self, Batches, until_error};
use crate::source::file::{Files, SourceFile};
use crate::source::format::{Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::options::Options;
use crate::source::partitioning::Partitioning;
use crate::source::schema::{self, Clash};
use crate::source::tensor::shaped_schema;
use crate::task::{CancelToken, Threads};
use band::{Band, Group};
use dictionaries::DictionaryCache;
use footer::{FileLayout, Footer, value_bytes};
use leaf::{LeafReader, PageMark};
use pages::ChunkPages;

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_parquet",
    options: &["int96"],
    extensions: &["parquet", "parq", "pq"],
    shared_extensions: &[],
    contents: Contents::Magic(&[b"PAR1"]),
    open: |files, options, threads| Ok(Arc::new(Parquet::open(files, options, threads)?)),
};

/// The pages and dictionaries of a band of columns are likely to fit in this.
const BAND_BYTES: u64 = 16 * MIB as u64;
/// What the decoder of a leaf column holds, beside pages.
const DECODER_BYTES: u64 = 8 * KIB as u64;
const MIN_BAND_BATCH_BYTES: u64 = 128 * KIB as u64;

struct Parquet {
    footers: Vec<Footer>,
    fields: Fields,
    widths: Vec<u8>,
    int96: TimeUnit,
    has_int96: bool,
    marks: Mutex<PageMarks>,
    dictionaries: Arc<DictionaryCache>,
}

/// The pages found so far by reads that start inside a row group, by file, group and leaf.
struct PageMarks {
    by_chunk: HashMap<[usize; 3], Vec<PageMark>>,
    reservation: Reservation,
}

impl Parquet {
    pub fn open(files: &Files, options: Options, threads: &Threads) -> Result<Self> {
        let units = [("us", TimeUnit::Microsecond), ("ns", TimeUnit::Nanosecond)];
        let int96 = options.choice("int96", &units)?.unwrap_or(TimeUnit::Microsecond);
        let (footers, layouts) = Footer::read_all(files, int96, threads)?;
        let fields = table_fields(&layouts)?;
        let mut leaves = layouts.iter().flat_map(|layout| layout.descriptor.columns());
        let has_int96 = leaves.any(|leaf| leaf.physical_type() == Physical::INT96);
        let mut widths = vec![1; fields.len()];
        for layout in &layouts {
            for (width, own) in widths.iter_mut().zip(schema::match_names(&fields, &layout.fields))
            {
                *width = own.map_or(*width, |own| layout.width(own).max(*width));
            }
        }
        widths.iter_mut().filter(|width| **width > 4).for_each(|width| *width = 0);
        let marks = PageMarks {
            by_chunk: HashMap::new(),
            reservation: threads.pool.nothing(Kind::Readers),
        };
        let (marks, dictionaries) = (Mutex::new(marks), Arc::default());
        Ok(Self { footers, fields, widths, int96, has_int96, marks, dictionaries })
    }

    fn seek(&self, leaf: &mut LeafReader, chunk: [usize; 3], row: u64, pool: &Pool) -> Result<()> {
        const ENTRY_BYTES: usize = 96;
        let mut known = self.marks.lock().by_chunk.get(&chunk).cloned().unwrap_or_default();
        let before = known.len();
        leaf.seek(row, &mut known)?;
        let added = size_of_val(&known[before..]) + if before == 0 { ENTRY_BYTES } else { 0 };
        let mut marks = self.marks.lock();
        if marks.reservation.bytes() + added > pool.budget().pool_bytes / 16 {
            marks.by_chunk = HashMap::new();
            marks.reservation.resize(0, "")?;
        } else if added > 0 {
            marks.reservation.grow(added, "the places of Parquet pages")?;
            marks.by_chunk.insert(chunk, known);
        }
        Ok(())
    }

    /// Opens each band in turn. Whether it waits on disk changes none of its batches.
    fn open_bands(
        &self,
        group: &Arc<Group>,
        split: &FileSplit,
        columns: &[usize],
        revisits: bool,
    ) -> Result<Vec<Batches>> {
        let is_part =
            split.range.end - split.range.start < self.footers[split.file].groups[split.group].rows;
        let dictionaries =
            (revisits && is_part).then(|| self.dictionaries.open([split.file, split.group]));
        let (pool, chunks) = (group.handle.file.pool(), group.metadata.row_group(0).columns());
        let bands =
            divide(columns.iter().map(|&column| group.layout.leaves[column].clone()), chunks);
        let sum = |leaves: &[usize], size: fn(&ColumnChunkMetaData) -> u64| {
            leaves.iter().map(|&leaf| size(&chunks[leaf])).fold(0, u64::saturating_add)
        };
        let all = bands.concat();
        let (all_decoded, pool_bytes) = (sum(&all, decoded_bytes), pool.budget().pool_bytes);
        // When most bands must go to disk anyway, the memory is better spent on another thread.
        let is_hopeless = sum(&all, likely_held_bytes) > 2 * pool_bytes as u64;
        let mut room = if is_hopeless { 0 } else { pool_bytes / 3 };
        let mut opened: Vec<Batches> = Vec::new();
        for leaves in &bands {
            let decoders =
                group.handle.reserve(leaves.len() * DECODER_BYTES as usize, "the columns")?;
            let sharers = if is_hopeless { leaves.len() } else { all.len() };
            let open = |&index: &usize| {
                let (chunk, kept) = (&chunks[index], dictionaries.clone());
                let pages = ChunkPages::new(&group.handle, chunk, sharers, self.int96, kept)?;
                Ok((index, LeafReader::new(pages)))
            };
            let mut open = leaves.iter().map(open).collect::<Result<Vec<_>>>()?;
            if split.range.start == 0 {
                open.iter_mut().try_for_each(|(_, leaf)| leaf.pages.begin())?;
            }
            for (index, leaf) in open.iter_mut().filter(|_| split.range.start > 0) {
                self.seek(leaf, [split.file, split.group, *index], split.range.start, pool)?;
            }
            let share = sum(leaves, decoded_bytes) as f64 / all_decoded.max(1) as f64;
            let target = ((CHUNK_BYTES as f64 * share) as u64).max(MIN_BAND_BATCH_BYTES);
            let mut band = Band::new(group, open, split.range.clone(), target)?;
            let first = band.next_batch()?.ok_or_else(|| Error::internal("a split has no rows"))?;
            let held = band.held_bytes() + decoders.bytes();
            let rest = until_error(move || {
                let _held = &decoders;
                band.next_batch()
            });
            if held <= room || opened.len() + 1 == bands.len() {
                room = room.saturating_sub(held);
                opened.push(Box::new(std::iter::once(Ok(first)).chain(rest)));
            } else {
                opened.push(spool::spool(first, rest, pool, &group.handle.cancel)?);
            }
        }
        Ok(opened)
    }
}

impl Format for Parquet {
    fn fields(&self) -> Fields {
        self.fields.clone()
    }

    fn widths(&self) -> Vec<u8> {
        self.widths.clone()
    }

    fn rows(&self) -> Option<u64> {
        let groups = self.footers.iter().flat_map(|footer| &footer.groups);
        Some(groups.map(|group| group.rows).fold(0, u64::saturating_add))
    }

    fn rows_before(&self, split: &FileSplit) -> Option<u64> {
        let groups = self.footers[split.file].groups[..split.group].iter();
        Some(groups.map(|group| group.rows).fold(split.range.start, u64::saturating_add))
    }

    fn reading(&self, _: usize, _: &SourceFile, _: &ScanRequest) -> String {
        String::new()
    }

    fn notes(&self) -> Vec<String> {
        let groups: usize = self.footers.iter().map(|footer| footer.groups.len()).sum();
        let rows = self.rows().unwrap_or(0);
        let mut notes = vec![format!("Parquet, rows: {rows}, row groups: {groups}")];
        if self.has_int96 {
            notes.push(format!("INT96 timestamps are read in {} (int96)", self.int96));
        }
        notes
    }

    fn splits(&self, file: usize, _: &SourceFile, partitioning: Partitioning) -> Vec<FileSplit> {
        let splits = self.footers[file].groups.iter().enumerate().map(|(group, own)| FileSplit {
            file,
            group,
            range: 0..own.rows,
            stored_bytes: own.stored_bytes,
            decoded_bytes: own.decoded_bytes,
        });
        match partitioning.slices() {
            true => splits.flat_map(|split| split.divide(partitioning)).collect(),
            false => splits.collect(),
        }
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let footer = &self.footers[split.file];
        let (handle, layout) = (file.open(cancel)?, Arc::clone(&footer.layout));
        let (metadata, reservation) = footer.row_group(&handle, split.group)?;
        let may_pass = || Ok::<_, Error>(prune::may_pass(metadata.row_group(0), &layout, wanted));
        if !file.decode(may_pass)? {
            return Ok(Box::new(std::iter::empty()));
        }
        let columns = wanted.among(&layout.fields).into_iter().map(|(place, _)| place);
        let columns: Vec<_> = columns.filter(|&column| !layout.leaves[column].is_empty()).collect();
        let row_bytes = columns.iter().map(|&it| least_bytes(layout.fields[it].data_type()));
        let most_rows = 1 << most_chunk_rows(row_bytes.fold(0, usize::saturating_add)).ilog2();
        let group =
            Arc::new(Group { handle, layout, metadata, most_rows, _reservation: reservation });
        let mut bands = self.open_bands(&group, split, &columns, wanted.revisits)?;
        if bands.len() == 1 {
            return Ok(bands.remove(0));
        }
        let bands = bands.into_iter().map(|band| (band, None)).collect();
        let mut joined =
            SideBySide { bands, schema: None, rows: split.range.end - split.range.start };
        Ok(Box::new(until_error(move || joined.next_batch())))
    }
}

/// pandas stores a column with no value as floats. Where that clashes, it takes the others' type.
fn table_fields(layouts: &[Arc<FileLayout>]) -> Result<Fields> {
    let merge = |keeps: &dyn Fn(&FileLayout, usize) -> bool| {
        let mut all = Vec::new();
        for layout in layouts {
            let own = layout.fields.iter().enumerate().map(|(at, field)| match keeps(layout, at) {
                true => Arc::clone(field),
                false => Arc::new(Field::new(field.name(), DataType::Null, true)),
            });
            let own = shaped_schema(&Schema::new(own.collect::<Fields>()));
            all.push((own.map_err(|error| error.within(&layout.example))?.fields, &layout.example));
        }
        schema::merge(all.iter().map(|(own, file)| (own, &***file)), Clash::Refuse)
    };
    merge(&|_, _| true).or_else(|_| {
        let filled = merge(&|layout, at| !layout.is_all_null(at))?;
        let types: HashMap<_, _> =
            filled.iter().map(|it| (it.name().to_lowercase(), it.data_type())).collect();
        merge(&|layout, at| {
            let (name, own) = (layout.fields[at].name(), layout.fields[at].data_type());
            let fits = |other: &&DataType| schema::widen(own, other, Clash::Refuse).is_some();
            !layout.is_all_null(at) || types.get(&name.to_lowercase()).is_some_and(fits)
        })
    })
}

fn decoded_bytes(chunk: &ColumnChunkMetaData) -> u64 {
    let values = (chunk.num_values() as u64).saturating_mul(value_bytes(chunk.column_descr()));
    values.max(chunk.uncompressed_size() as u64)
}

/// Writers aim at a megabyte for a page, and the same for a dictionary.
fn likely_held_bytes(chunk: &ColumnChunkMetaData) -> u64 {
    let dictionary = chunk.dictionary_page_offset().filter(|&offset| offset > 0);
    let dictionary = dictionary.map_or(0, |offset| chunk.data_page_offset().saturating_sub(offset));
    let most = (MIB as u64).saturating_add((dictionary.max(0) as u64).saturating_mul(2));
    (chunk.uncompressed_size() as u64).min(most).saturating_add(DECODER_BYTES)
}

/// Gathers the leaves of neighbouring columns into bands.
fn divide(
    columns: impl Iterator<Item = std::ops::Range<usize>>,
    chunks: &[ColumnChunkMetaData],
) -> Vec<Vec<usize>> {
    let (mut bands, mut filled) = (Vec::<Vec<usize>>::new(), 0u64);
    for leaves in columns {
        let size =
            chunks[leaves.clone()].iter().map(likely_held_bytes).fold(0, u64::saturating_add);
        filled = filled.saturating_add(size);
        match bands.last_mut() {
            Some(band) if filled <= BAND_BYTES => band.extend(leaves),
            _ => {
                bands.push(leaves.collect());
                filled = size;
            }
        }
    }
    bands
}

/// Joins the columns of bands, of which there may be none.
struct SideBySide {
    /// Each with what is left of its last batch.
    bands: Vec<(Batches, Option<RecordBatch>)>,
    schema: Option<SchemaRef>,
    rows: u64,
}

impl SideBySide {
    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        if self.rows == 0 {
            return Ok(None);
        }
        let mut batches = Vec::with_capacity(self.bands.len());
        for (band, rest) in &mut self.bands {
            let batch = rest.take().map(Ok).or_else(|| band.next());
            batches.push(batch.ok_or_else(|| Error::internal("a band of columns ended early"))??);
        }
        let most = self.rows.min(CHUNK_ROWS as u64) as usize;
        let rows = batches.iter().map(RecordBatch::num_rows).fold(most, usize::min);
        self.rows -= rows as u64;
        let schema = self.schema.get_or_insert_with(|| {
            let fields =
                batches.iter().flat_map(|batch| batch.schema_ref().fields().iter().cloned());
            Arc::new(Schema::new(fields.collect::<Fields>()))
        });
        let mut columns = Vec::with_capacity(schema.fields().len());
        for (mut batch, (_, rest)) in batches.into_iter().zip(&mut self.bands) {
            if batch.num_rows() > rows {
                *rest = Some(batch.slice(rows, batch.num_rows() - rows));
                batch = batch.slice(0, rows);
            }
            columns.extend(batch.into_parts().1);
        }
        Ok(Some(chunk::with_rows(Arc::clone(schema), columns, rows)?))
    }
}
