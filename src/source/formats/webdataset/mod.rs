//! WebDataset: tar files with a row for each sample, and a column for each extension.

mod archive;
mod columns;
mod samples;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Fields};
use parking_lot::Mutex;

use super::json::JsonSurvey;
use crate::error::{Error, Result};
use crate::memory::KIB;
use crate::source::chunk::{Batches, until_error};
use crate::source::compression::Compression;
use crate::source::file::{Files, Handle, SourceFile, each_file};
use crate::source::format::{Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::options::Options;
use crate::source::partitioning::Partitioning;
use crate::source::schema::MAX_COLUMNS;
use crate::task::{CancelToken, Threads};
use archive::TarReader;
use columns::{KEY, SampleColumns, is_json};
use samples::SampleReader;

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_webdataset",
    options: &["columns", "types"],
    extensions: &["tar", "tgz"],
    shared_extensions: &[],
    contents: Contents::Magic(&[]),
    open: |files, options, threads| Ok(Arc::new(WebDataset::open(files, options, threads)?)),
};

/// The columns follow from the start of each shard: at least so many samples, and bytes.
const SURVEYED: (usize, u64) = (4, 256 * KIB as u64);
/// A tar file has no index, so finding a split's start takes the headers before it. From a store
/// that is a second download, which shards of the usual sizes are spared.
const PARTITIONS_TO_A_SPLIT: usize = 32;

struct WebDataset {
    shards: Vec<TarShard>,
    fields: Fields,
}

struct TarShard {
    compression: Compression,
    marks: Arc<SampleMarks>,
    /// Held while marks are looked for, so that no two threads go through the same headers.
    search: Mutex<()>,
}

/// For some places in a file, where the first sample from there on starts.
#[derive(Default)]
struct SampleMarks(Mutex<BTreeMap<u64, u64>>);

impl SampleMarks {
    /// Where to start, to find the first sample from `position` on.
    fn before(&self, position: u64) -> u64 {
        self.0.lock().range(..=position).next_back().map_or(0, |mark| *mark.1)
    }

    fn add(&self, position: u64, samples: &SampleReader) {
        self.0.lock().extend(samples.position().map(|start| (position, start)));
    }
}

/// The extensions that were seen, with what those that are JSON held.
type SeenExtensions = BTreeMap<String, JsonSurvey>;

impl WebDataset {
    fn open(files: &Files, options: Options, threads: &Threads) -> Result<Self> {
        let (declared, all) = (options.types()?, Mutex::new(SeenExtensions::new()));
        let shards = each_file(files, threads, |file, cancel| {
            let handle = file.open(cancel)?;
            let start = handle.read(0..file.bytes.min(512), "the start")?;
            let compression = Compression::of(&start, None);
            let mut samples =
                SampleReader::new(TarReader::open(handle, compression, 0..file.bytes)?)?;
            let (mut own, mut count) = (SeenExtensions::new(), 0);
            while samples.position().is_some_and(|at| count < SURVEYED.0 || at < SURVEYED.1) {
                samples.next(|member, tar| {
                    let survey = own.entry(member.extension.clone()).or_default();
                    if is_json(&member.extension) && declared.named(&member.extension).is_none() {
                        let seen = survey.see(&tar.contents(&member.stored)?.0, file.pool());
                        seen.map_err(|error| columns::in_member(error, member, file))?;
                    }
                    Ok(())
                })?;
                count += 1;
            }
            let mut all = all.lock();
            own.into_iter().for_each(|(name, survey)| all.entry(name).or_default().merge(survey));
            if all.len() > MAX_COLUMNS {
                return Err(Error::data(format!(
                    "with {file}, there are over {MAX_COLUMNS} extensions"
                )));
            }
            Ok(TarShard { compression, marks: Arc::default(), search: Mutex::default() })
        })?;
        let mut all = all.into_inner();
        for name in options.texts("columns")?.unwrap_or_default() {
            all.entry(name.to_lowercase()).or_default();
        }
        if all.is_empty() || all.contains_key(KEY) {
            let what = if all.is_empty() { "no sample" } else { "members that end in .key" };
            return Err(Error::data(format!("{} has {what}", files[0]))
                .with_help("a sample's members are named as in 0001.jpg and 0001.cls"));
        }
        let field = |(name, survey): (String, JsonSurvey)| {
            let data_type =
                declared.named(&name).cloned().unwrap_or_else(|| match name.rsplit('.').next() {
                    _ if is_json(&name) => survey.data_type(&name, files[0].monitor()),
                    Some("cls" | "cls2" | "class" | "count" | "index" | "inx" | "id") => {
                        DataType::Int64
                    }
                    Some("txt" | "text" | "transcript") => DataType::Utf8,
                    _ => DataType::Binary,
                });
            Field::new(name, data_type, true)
        };
        let key = Field::new(KEY, DataType::Utf8, true);
        Ok(Self { shards, fields: [key].into_iter().chain(all.into_iter().map(field)).collect() })
    }
}

impl TarShard {
    /// Starts at the first sample that begins in `split`, or after it.
    fn open(&self, handle: Arc<Handle>, split: &FileSplit) -> Result<SampleReader> {
        let start = split.range.start;
        let _search = (start > 0).then(|| handle.cancel.lock(&self.search)).transpose()?;
        let mut mark = self.marks.before(start);
        let (range, spacing) =
            (mark..split.range.end.min(handle.file.bytes), split.stored_bytes / 4);
        let mut samples =
            SampleReader::new(TarReader::open(Arc::clone(&handle), self.compression, range)?)?;
        while let Some(position) = samples.position().filter(|&at| at < start) {
            if position > mark + spacing {
                mark = position;
                self.marks.add(mark, &samples);
            }
            samples.next(|_, _| Ok(()))?;
        }
        if start > 0 {
            self.marks.add(start, &samples);
        }
        Ok(samples)
    }
}

impl Format for WebDataset {
    fn fields(&self) -> Fields {
        self.fields.clone()
    }

    fn notes(&self) -> Vec<String> {
        vec!["WebDataset, with the columns that the start of each shard has".into()]
    }

    fn reading(&self, _: usize, _: &SourceFile, _: &ScanRequest) -> String {
        String::new()
    }

    fn splits(&self, index: usize, file: &SourceFile, by: Partitioning) -> Vec<FileSplit> {
        let whole = FileSplit::whole(index, file, file.bytes);
        let stored_bytes = by.bytes().saturating_mul(PARTITIONS_TO_A_SPLIT);
        let by = if by.slices() { by } else { Partitioning::Whole { stored_bytes } };
        match self.shards[index].compression {
            Compression::None => FileSplit { range: 0..file.bytes, ..whole }.divide(by),
            _ => Vec::from([FileSplit::sample(index, file, 0).unwrap_or(whole)]),
        }
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let (shard, handle, end) = (&self.shards[split.file], file.open(cancel)?, split.range.end);
        let mut columns = SampleColumns::new(&self.fields, wanted, &handle)?;
        let mut samples = shard.open(handle, split)?;
        let marks = (shard.compression == Compression::None).then(|| Arc::clone(&shard.marks));
        Ok(Box::new(until_error(move || {
            while !columns.is_full() && samples.position().is_some_and(|at| at < end) {
                let key = samples.next(|member, tar| columns.add_member(member, tar))?;
                columns.end_sample(&key.unwrap_or_default());
            }
            marks
                .iter()
                .filter(|_| samples.position() >= Some(end))
                .for_each(|it| it.add(end, &samples));
            columns.finish()
        })))
    }
}
