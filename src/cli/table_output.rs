//! Writes the query's rows as Parquet or Arrow: a file for each epoch, or one stream.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use sql_loader::Batch;
use sql_loader::arrow::array::RecordBatch;
use sql_loader::arrow::datatypes::SchemaRef;
use sql_loader::arrow::ipc::reader::StreamReader;
use sql_loader::arrow::ipc::writer::{FileWriter, StreamWriter};

use crate::Failure;
use crate::partial::PartialFile;

/// A row group is held until it is written, outside the loader's pool.
const ROW_GROUP_BYTES: usize = 8 << 20;

type Sink = Box<dyn Write + Send>;
type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub enum Destination {
    Stream(Option<Sink>),
    /// One file for all epochs.
    File(PathBuf),
    Folder(PathBuf),
}

pub struct TableOutput {
    is_parquet: bool,
    destination: Destination,
    /// With its epoch and, unless it is a stream, its file.
    open: Option<(Writer, u64, Option<PartialFile>)>,
}

enum Writer {
    Parquet(ArrowWriter<Sink>),
    ArrowFile(FileWriter<Sink>),
    ArrowStream(StreamWriter<Sink>),
}

impl TableOutput {
    pub fn new(is_parquet: bool, destination: Destination) -> Self {
        Self { is_parquet, destination, open: None }
    }

    pub fn write(&mut self, batch: &Batch, epoch: u64) -> Result<(), Failure> {
        if matches!(self.destination, Destination::Folder(_))
            && self.open.as_ref().is_some_and(|it| it.1 != epoch)
        {
            self.finish()?;
        }
        let written = (|| {
            let bytes = batch.tensors().next().map_or(&[][..], |tensor| tensor.as_bytes());
            StreamReader::try_new(bytes, None)?.try_for_each(|rows| self.write_rows(&rows?, epoch))
        })();
        written.map_err(|cause| self.failure(cause))
    }

    pub fn write_no_rows(&mut self, schema: SchemaRef, epoch: u64) -> Result<(), Failure> {
        self.write_rows(&RecordBatch::new_empty(schema), epoch).map_err(|cause| self.failure(cause))
    }

    fn write_rows(&mut self, rows: &RecordBatch, epoch: u64) -> Outcome<()> {
        let open = match self.open.take() {
            Some(open) => open,
            None => self.start(rows, epoch)?,
        };
        match &mut self.open.insert(open).0 {
            Writer::ArrowFile(writer) => writer.write(rows)?,
            Writer::ArrowStream(writer) => writer.write(rows).and_then(|()| writer.flush())?,
            Writer::Parquet(writer) => {
                writer.write(rows)?;
                if writer.memory_size() > ROW_GROUP_BYTES {
                    writer.flush()?;
                }
            }
        }
        Ok(())
    }

    fn start(
        &mut self,
        rows: &RecordBatch,
        epoch: u64,
    ) -> Outcome<(Writer, u64, Option<PartialFile>)> {
        let extension = if self.is_parquet { "parquet" } else { "arrow" };
        let create = |path: &Path| {
            PartialFile::create(path).map(|(partial, file): (_, File)| {
                (Some(partial), Box::new(BufWriter::new(file)) as Sink)
            })
        };
        let (file, sink) = match &mut self.destination {
            Destination::Stream(stream) => (None, stream.take().ok_or("the stream has ended")?),
            Destination::File(path) => create(path)?,
            Destination::Folder(dir) => create(&dir.join(format!("epoch-{epoch:06}.{extension}")))?,
        };
        let writer = match (self.is_parquet, &file) {
            (true, _) => {
                // Each column's dictionary starts with tables of its own, which for thousands is
                // too much.
                let options = WriterProperties::builder()
                    .set_compression(Compression::SNAPPY)
                    .set_dictionary_enabled(rows.num_columns() <= 64);
                Writer::Parquet(ArrowWriter::try_new(sink, rows.schema(), Some(options.build()))?)
            }
            (false, Some(_)) => Writer::ArrowFile(FileWriter::try_new(sink, &rows.schema())?),
            (false, None) => Writer::ArrowStream(StreamWriter::try_new(sink, &rows.schema())?),
        };
        Ok((writer, epoch, file))
    }

    pub fn finish(&mut self) -> Result<(), Failure> {
        let Some((writer, _, file)) = self.open.take() else { return Ok(()) };
        let finished = (|| {
            match writer {
                Writer::Parquet(writer) => writer.into_inner()?.flush()?,
                Writer::ArrowFile(writer) => writer.into_inner()?.flush()?,
                Writer::ArrowStream(writer) => writer.into_inner()?.flush()?,
            }
            Ok(file.map_or(Ok(()), PartialFile::keep)?)
        })();
        finished.map_err(|cause| self.failure(cause))
    }

    /// What was written so far goes too, as a file with half a batch in it would.
    fn failure(&mut self, cause: Box<dyn std::error::Error + Send + Sync>) -> Failure {
        self.open = None;
        let chain =
            std::iter::successors(Some(&*cause as &(dyn std::error::Error + 'static)), |it| {
                it.source()
            });
        let kind = chain
            .filter_map(|it| it.downcast_ref::<std::io::Error>())
            .map(std::io::Error::kind)
            .last();
        let cause =
            std::io::Error::new(kind.unwrap_or(std::io::ErrorKind::Other), cause.to_string());
        match &self.destination {
            Destination::Stream(_) => Failure::writing("to standard output", cause),
            Destination::File(path) | Destination::Folder(path) => {
                Failure::writing(path.display(), cause)
            }
        }
    }
}
