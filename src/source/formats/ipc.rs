//! Arrow IPC files and streams. A stored batch is read whole, and reserved from its header.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::buffer::Buffer;
use arrow::datatypes::{Fields, SchemaRef};
use arrow::error::ArrowError;
use arrow::ipc::convert::fb_to_schema;
use arrow::ipc::reader::{read_dictionary, read_record_batch};
use arrow::ipc::{Block, root_as_footer, root_as_message};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::source::chunk::{Batches, until_error};
use crate::source::file::{Files, Handle, RangeReader, SourceFile, each_file};
use crate::source::format::{Contents, FileSplit, Format, FormatDefinition, ScanRequest};
use crate::source::partitioning::Partitioning;
use crate::source::schema::{self, Clash};
use crate::source::tensor::shaped_schema;
use crate::task::{CancelToken, Threads};

pub(super) const FORMAT: FormatDefinition = FormatDefinition {
    function: "read_arrow",
    options: &[],
    extensions: &["arrow", "arrows", "feather", "ipc"],
    shared_extensions: &[],
    contents: Contents::Magic(&[b"ARROW1", &[0xff; 4]]),
    open: |files, _, threads| Ok(Arc::new(Ipc::open(files, threads)?)),
};

struct Ipc {
    files: Vec<IpcFile>,
    fields: Fields,
}

struct IpcFile {
    schema: SchemaRef,
    /// A stream has none, and is read from its start.
    index: Option<BatchIndex>,
}

/// The starts of the dictionaries, and the starts and lengths of the batches.
type BatchIndex = (Vec<u64>, Vec<(u64, u64)>);

impl Ipc {
    pub fn open(files: &Files, threads: &Threads) -> Result<Self> {
        let schemas = Mutex::new(HashSet::<SchemaRef>::new());
        let contents = each_file(files, threads, |file, cancel| {
            let mut contents = IpcFile::read(&file.open(cancel)?)?;
            let mut schemas = schemas.lock();
            contents.schema = schemas.get(&contents.schema).unwrap_or(&contents.schema).clone();
            schemas.insert(Arc::clone(&contents.schema));
            Ok(contents)
        })?;
        let mut seen = HashSet::new();
        let distinct =
            contents.iter().zip(files).filter(|(it, _)| seen.insert(Arc::as_ptr(&it.schema)));
        let shaped = distinct.map(|(it, file)| {
            let schema = shaped_schema(&it.schema).map_err(|error| error.within(file))?;
            Ok((schema.fields, &**file))
        });
        let shaped = shaped.collect::<Result<Vec<_>>>()?;
        let fields = schema::merge(shaped.iter().map(|(own, file)| (own, *file)), Clash::Refuse)?;
        Ok(Self { files: contents, fields })
    }
}

impl IpcFile {
    fn read(handle: &Arc<Handle>) -> Result<Self> {
        let file = &handle.file;
        let convert = |schema: Option<arrow::ipc::Schema>| match schema {
            Some(schema) if schema.endianness().equals_to_target_endianness() => {
                Ok(Arc::new(fb_to_schema(schema)))
            }
            _ => Err("it has no schema that can be read".to_owned()),
        };
        let start = handle.read(0..file.bytes.min(6), "the start")?;
        if start.starts_with(b"FEA1") {
            return Err(Error::data(format!(
                "{file} is in version 1 of Feather, which is not supported"
            )));
        } else if start != b"ARROW1"[..] {
            let header =
                message_header(&mut RangeReader::new(handle, 0..0, 1), &mut 0)?.unwrap_or_default();
            let schema = || {
                convert(root_as_message(&header).map_err(|it| it.to_string())?.header_as_schema())
            };
            return Ok(Self { schema: file.decode(schema)?, index: None });
        }
        let end = file.bytes.saturating_sub(10);
        let Some(&[a, b, c, d]) =
            handle.read(end..file.bytes, "the footer")?.strip_suffix(b"ARROW1")
        else {
            return Err(file.damaged("it does not end as an Arrow file does"));
        };
        let footer = handle
            .read(end.wrapping_sub(u32::from_le_bytes([a, b, c, d]).into())..end, "the footer")?;
        file.decode(|| {
            let footer = root_as_footer(&footer).map_err(|cause| cause.to_string())?;
            let place = |block: &Block| {
                (block.offset() as u64, (block.bodyLength() as u64).min(file.bytes))
            };
            let dictionaries =
                footer.dictionaries().into_iter().flatten().map(|block| place(block).0);
            let batches = footer.recordBatches().into_iter().flatten().map(place);
            let index = Some((dictionaries.collect(), batches.collect()));
            Ok::<_, String>(Self { schema: convert(footer.schema())?, index })
        })
    }
}

/// The header of the message at `position`, which moves past it. `None` at the end of a stream.
fn message_header(stretch: &mut RangeReader, position: &mut u64) -> Result<Option<Bytes>> {
    if *position == stretch.handle.file.bytes {
        return Ok(None);
    }
    let mut take = |len: u64| {
        let start = std::mem::replace(position, position.saturating_add(len));
        stretch.read(start..*position, "a batch")
    };
    let mut len: u32 = bytemuck::pod_read_unaligned(&take(4)?);
    if len == u32::MAX {
        len = bytemuck::pod_read_unaligned(&take(4)?);
    }
    (len > 0).then(|| take(len.into())).transpose()
}

impl Format for Ipc {
    fn fields(&self) -> Fields {
        self.fields.clone()
    }

    fn notes(&self) -> Vec<String> {
        vec!["Arrow IPC".into()]
    }

    fn reading(&self, _: usize, _: &SourceFile, _: &ScanRequest) -> String {
        String::new()
    }

    fn splits(
        &self,
        index: usize,
        file: &SourceFile,
        partitioning: Partitioning,
    ) -> Vec<FileSplit> {
        let whole = FileSplit::whole(index, file, file.bytes);
        match &self.files[index].index {
            Some((_, batches)) => {
                FileSplit { range: 0..batches.len() as u64, ..whole }.divide(partitioning)
            }
            None => vec![whole],
        }
    }

    fn read(
        &self,
        split: &FileSplit,
        file: &Arc<SourceFile>,
        wanted: &ScanRequest,
        cancel: &CancelToken,
    ) -> Result<Batches> {
        let (IpcFile { schema, index }, handle) = (&self.files[split.file], file.open(cancel)?);
        let (mut places, stored) = match index {
            None => (None, 0..file.bytes),
            Some((dictionaries, batches)) => {
                let batches = &batches[split.range.start as usize..split.range.end as usize];
                let places =
                    dictionaries.iter().copied().chain(batches.iter().map(|batch| batch.0));
                let end = batches.last().map_or(0, |(start, len)| start.saturating_add(*len));
                (
                    Some(places.collect::<Vec<_>>().into_iter()),
                    batches.first().map_or(0, |it| it.0)..end,
                )
            }
        };
        let mut reader = IpcReader {
            stretch: RangeReader::new(&handle, stored, 1),
            position: 0,
            schema: Arc::clone(schema),
            columns: wanted.among(schema.fields()).into_iter().map(|(place, _)| place).collect(),
            dictionaries: HashMap::new(),
            unpacked_dictionaries: HashMap::new(),
            unpacked_batch: None,
        };
        Ok(Box::new(until_error(move || {
            loop {
                if let Some(places) = &mut places {
                    let Some(place) = places.next() else { return Ok(None) };
                    reader.position = place;
                }
                match message_header(&mut reader.stretch, &mut reader.position)? {
                    None if places.is_none() => return Ok(None),
                    header => {
                        if let Some(batch) = reader.message(&header.unwrap_or_default())? {
                            return Ok(Some(batch));
                        }
                    }
                }
            }
        })))
    }
}

struct IpcReader {
    stretch: RangeReader,
    position: u64,
    schema: SchemaRef,
    columns: Vec<usize>,
    dictionaries: HashMap<i64, ArrayRef>,
    unpacked_dictionaries: HashMap<i64, Vec<Reservation>>,
    unpacked_batch: Option<Reservation>,
}

impl IpcReader {
    /// Reads the body of a message, and gives its rows if it has any.
    fn message(&mut self, header: &[u8]) -> Result<Option<RecordBatch>> {
        let handle = Arc::clone(&self.stretch.handle);
        let (file, start) = (&handle.file, self.position);
        let message = file.decode(|| root_as_message(header))?;
        self.position = start.saturating_add(message.bodyLength() as u64);
        let dictionary = message.header_as_dictionary_batch();
        let Some(batch) = message.header_as_record_batch().or_else(|| dictionary?.data()) else {
            return Ok(None);
        };
        self.unpacked_batch = None;
        let body = self.stretch.read(start..self.position, "a batch")?;
        // A compressed buffer starts with its full length.
        let buffers =
            batch.buffers().filter(|_| batch.compression().is_some()).into_iter().flatten();
        let lengths = buffers.filter(|buffer| buffer.length() > 0).filter_map(|buffer| {
            usize::try_from(i64::from_le_bytes(
                *body.get(buffer.offset() as usize..)?.first_chunk()?,
            ))
            .ok()
        });
        let unpacked = handle.reserve(lengths.fold(0, usize::saturating_add), "a batch")?;
        let (body, version) = (Buffer::from(body), message.version());
        if let Some(dictionary) = dictionary {
            let held = self.unpacked_dictionaries.entry(dictionary.id()).or_default();
            if dictionary.isDelta() {
                held.push(handle.reserve(body.len(), "a dictionary")?);
            } else {
                held.clear();
            }
            held.push(unpacked);
            let read = || {
                read_dictionary(&body, dictionary, &self.schema, &mut self.dictionaries, &version)
            };
            return file.decode(read).map(|()| None);
        }
        self.unpacked_batch = Some(unpacked);
        file.decode(|| {
            // Without this, a damaged count with no column to contradict it would run for ever.
            let first =
                batch.nodes().and_then(|nodes| nodes.iter().next().map(|node| node.length()));
            if first != Some(batch.length()) || !(0..=i32::MAX.into()).contains(&batch.length()) {
                return Err(ArrowError::IpcError("a batch has a wrong number of rows".into()));
            }
            let schema = Arc::clone(&self.schema);
            read_record_batch(
                &body,
                batch,
                schema,
                &self.dictionaries,
                Some(&self.columns),
                &version,
            )
            .map(Some)
        })
    }
}
