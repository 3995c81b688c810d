//! What a format gives to a table, and which format a set of files is in.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use arrow::datatypes::{Field, FieldRef, Fields, SchemaRef};
use datafusion::physical_optimizer::pruning::PruningPredicate;

use super::file::{Files, SourceFile};
use super::list::Listed;
use super::options::Options;
use super::{Cut, blobs, csv, ipc, json, lines, npy, parquet, schema, text};
use crate::error::{Error, Result};
use crate::warning::Warning;
use crate::work::{Batches, Work};

/// The files of one table, inspected. They are known by their place in the list that was opened.
pub(super) trait Format: Send + Sync {
    /// The columns of all files together.
    fn fields(&self) -> Fields;

    fn notes(&self) -> Vec<String>;

    /// As [`Table::widths`](super::Table::widths). It may stop short.
    fn widths(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Fails for a column that cannot be read without a guess. Only a query that uses it is refused.
    fn check_column(&self, _field: &Field) -> Result<()> {
        Ok(())
    }

    /// As [`Table::path_in_record`](super::Table::path_in_record).
    fn path_in_record(&self, _column: &str) -> Option<Vec<String>> {
        None
    }

    /// Whether a read of these columns opens the files.
    fn opens_files(&self, _wanted: &Wanted) -> bool {
        true
    }

    fn parts(&self, index: usize, file: &SourceFile, cut: Cut) -> Vec<Part>;

    /// Gives those of the wanted columns that the file has, under its own names and in any order.
    fn read(
        &self,
        part: &Part,
        file: &Arc<SourceFile>,
        wanted: &Wanted,
        work: &Work,
    ) -> Result<Batches>;
}

/// A stretch of one file that can be read by itself.
#[derive(Clone, Debug)]
pub(super) struct Part {
    pub file: usize,
    /// The row group, where there are any.
    pub group: usize,
    /// Rows, bytes or blocks, as suits the format.
    pub range: Range<u64>,
    pub stored_bytes: u64,
    pub decoded_bytes: u64,
}

impl Part {
    pub fn whole(index: usize, file: &SourceFile, decoded_bytes: u64) -> Self {
        Self { file: index, group: 0, range: 0..u64::MAX, stored_bytes: file.bytes, decoded_bytes }
    }

    /// Cuts the range evenly, into as many parts as `cut` asks for.
    pub fn divide(self, cut: Cut) -> Vec<Self> {
        let (Range { start, end }, (size, target)) = (self.range.clone(), self.measure(cut));
        let count = (size.saturating_add(target / 2) / target).clamp(1, (end - start).max(1));
        // A damaged size must not ask for endless parts.
        let count = count.min(self.stored_bytes / 16 + 1);
        let at =
            |index: u64| start + (u128::from(end - start) * index as u128 / count as u128) as u64;
        let part = |index| Self {
            range: at(index)..at(index + 1),
            stored_bytes: self.stored_bytes / count,
            decoded_bytes: self.decoded_bytes / count,
            ..self
        };
        (0..count).map(part).collect()
    }

    /// Its size, and the size of a piece, in the bytes that `cut` goes by.
    pub fn measure(&self, cut: Cut) -> (u64, u64) {
        match cut {
            Cut::Whole { stored_bytes } => (self.stored_bytes, stored_bytes.max(1) as u64),
            Cut::Slices { decoded_bytes } => (self.decoded_bytes, decoded_bytes.max(1) as u64),
        }
    }
}

/// What a scan asks of each file.
pub(super) struct Wanted {
    pub table: SchemaRef,
    pub schema: SchemaRef,
    pub filter: Option<PruningPredicate>,
}

impl Wanted {
    /// Which of a file's `own` columns the scan asks for, each with its type in the table.
    pub fn among(&self, own: &Fields) -> Vec<(usize, FieldRef)> {
        let asked: HashSet<_> = self.schema.fields().iter().map(|it| it.name()).collect();
        let places =
            schema::match_names(self.table.fields(), own).into_iter().zip(self.table.fields());
        let mut found: Vec<_> = (places.filter(|(_, field)| asked.contains(field.name())))
            .filter_map(|(place, field)| Some((place?, Arc::clone(field))))
            .collect();
        found.sort_unstable_by_key(|(place, _)| *place);
        found
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Parquet,
    Csv,
    Json,
    Text,
    Arrow,
    Npy,
    Files,
}

impl Kind {
    const ALL: [Self; 7] =
        [Self::Parquet, Self::Csv, Self::Json, Self::Text, Self::Arrow, Self::Npy, Self::Files];

    pub fn of_function(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.function().eq_ignore_ascii_case(name))
    }

    fn function(self) -> &'static str {
        super::FUNCTIONS[self as usize]
    }

    pub fn check_options(self, options: Options) -> Result<()> {
        let own = match self {
            Self::Parquet => parquet::OPTIONS,
            Self::Csv => csv::OPTIONS,
            Self::Json => json::OPTIONS,
            Self::Text => lines::OPTIONS,
            Self::Arrow | Self::Npy | Self::Files => &[],
        };
        options.allow(self.function(), own)
    }

    pub fn open(self, files: &Files, options: Options, work: &Work) -> Result<Box<dyn Format>> {
        Ok(match self {
            Self::Parquet => Box::new(parquet::Parquet::open(files, options, work)?),
            Self::Csv => Box::new(csv::Csv::open(files, options, work)?),
            Self::Json => Box::new(json::Json::open(files, options, work)?),
            Self::Text => Box::new(lines::Lines::open(files, options, work)?),
            Self::Arrow => Box::new(ipc::Ipc::open(files, work)?),
            Self::Npy => Box::new(npy::Npy::open(files, work)?),
            Self::Files => Box::new(blobs::Blobs),
        })
    }

    fn of_name(name: &str) -> Option<Self> {
        Some(match extension(name).as_str() {
            "parquet" | "parq" | "pq" => Self::Parquet,
            "csv" | "tsv" | "tab" | "psv" => Self::Csv,
            "json" | "jsonl" | "ndjson" | "jsonlines" => Self::Json,
            "arrow" | "arrows" | "feather" | "ipc" => Self::Arrow,
            "npy" => Self::Npy,
            _ => return None,
        })
    }

    fn of_contents(file: &Arc<SourceFile>, work: &Work) -> Result<Self> {
        let start = file.open(work)?.read(0..file.bytes.min(8), "the start")?;
        Ok(match &start[..] {
            [b'P', b'A', b'R', b'1', ..] => Self::Parquet,
            [b'A', b'R', b'R', b'O', b'W', b'1', ..] | [0xff, 0xff, 0xff, 0xff, ..] => Self::Arrow,
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Self::Npy,
            _ => {
                let sample = text::Sample::take(file, text::Overrides::default(), work)?;
                let prefers_lines = matches!(extension(&file.name).as_str(), "txt" | "text" | "md");
                if json::looks_like(&sample) {
                    Self::Json
                } else if csv::looks_like(&sample, prefers_lines) {
                    Self::Csv
                } else {
                    Self::Text
                }
            }
        })
    }
}

/// In lower case, and without that of a compressor.
pub(super) fn extension(name: &str) -> String {
    let name = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
    let mut endings = name.split('.').skip(1).collect::<Vec<_>>().into_iter().rev();
    let ending = endings.find(|ending| !matches!(*ending, "gz" | "gzip" | "zst" | "zstd"));
    ending.unwrap_or("").to_owned()
}

/// Settles the format, and leaves out empty files and what merely lies in a folder with the data.
pub(super) fn choose(
    asked: Option<Kind>,
    listed: Vec<Listed>,
    work: &Work,
) -> Result<(Kind, Vec<Arc<SourceFile>>)> {
    if asked == Some(Kind::Files) {
        return Ok((Kind::Files, listed.into_iter().map(|listed| listed.file).collect()));
    }
    let (listed, empty): (Vec<_>, Vec<_>) = listed.into_iter().partition(|it| it.file.bytes > 0);
    let Some(first) = listed.first() else {
        return Err(Error::data(format!("{} is empty, so it has no columns", empty[0].file)));
    };
    let mut by_name = BTreeMap::new();
    for Listed { file, .. } in &listed {
        by_name.extend(Kind::of_name(&file.name).map(|kind| (kind, file)));
    }
    let mut kinds = by_name.iter();
    let kind = match (asked, kinds.next(), kinds.next()) {
        (Some(kind), ..) | (None, Some((&kind, _)), None) => kind,
        (None, None, _) => {
            let largest = listed.iter().max_by_key(|it| it.file.bytes).unwrap_or(first);
            Kind::of_contents(&largest.file, work)?
        }
        (None, Some((kind, one)), Some((_, other))) => {
            return Err(Error::spec(format!("{one} and {other} are in different formats"))
                .with_help(format!(
                    "pick one with a glob such as *.{}, or with {}(…)",
                    extension(&one.name),
                    kind.function()
                )));
        }
    };

    let has_its_extension = |file: &SourceFile| match kind {
        Kind::Text => extension(&file.name) == "txt",
        _ => Kind::of_name(&file.name) == Some(kind),
    };
    let goes_by_extension = listed.iter().any(|it| has_its_extension(&it.file));
    let is_data = |Listed { file, named }: &Listed| {
        let own_name = file.name.rsplit('/').next().unwrap_or("").to_ascii_uppercase();
        let is_notice = ["README", "LICENSE", "LICENCE"].iter().any(|it| own_name.starts_with(it));
        *named || (!is_notice && (!goes_by_extension || has_its_extension(file)))
    };
    let (data, others): (Vec<_>, Vec<_>) = listed.into_iter().partition(is_data);
    if let Some(Listed { file, .. }) = others.first() {
        if data.is_empty() {
            return Err(Error::spec(format!("there is no data beside {file}")));
        }
        let more =
            if others.len() > 1 { format!(" and {} more", others.len() - 1) } else { "".into() };
        work.monitor.warn(
            Warning::SkippedFile,
            format_args!("passed over {file}{more}: not named like the data beside it"),
        );
    }
    if let Some(Listed { file, .. }) =
        empty.first().filter(|_| !matches!(kind, Kind::Csv | Kind::Json | Kind::Text))
    {
        work.monitor
            .warn(Warning::SkippedFile, format_args!("passed over {file}, which has no bytes"));
    }
    Ok((kind, data.into_iter().map(|listed| listed.file).collect()))
}
