//! Where batches go, and how they are written as safetensors or npz.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use serde_json::json;
use sql_loader::{Batch, DType, Loader, Tensor};

use crate::partial::PartialFile;
use crate::table_output::{Destination, TableOutput};
use crate::{Failure, guard, words};

const BUFFER_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OutputFormat {
    Safetensors,
    Npz,
    Parquet,
    Arrow,
}

impl OutputFormat {
    pub fn is_table(self) -> bool {
        matches!(self, Self::Parquet | Self::Arrow)
    }
}

pub enum Output {
    Nowhere,
    Stream(BufWriter<guard::Interruptible>),
    Folder { dir: PathBuf, format: OutputFormat, written: u64 },
    Table(Box<TableOutput>),
}

impl Output {
    pub fn open(
        out: Option<&Path>,
        format: OutputFormat,
        loader: &Loader,
    ) -> Result<Self, Failure> {
        let Some(out) = out else { return Ok(Self::Nowhere) };
        let refuse = |message: &str| Err(Failure::Usage(message.into()));
        if format == OutputFormat::Npz
            && loader.tensors().iter().any(|tensor| tensor.dtype == DType::BF16)
        {
            return refuse("npz has no bfloat16\nhelp: use --format safetensors, or --float f16");
        }
        let table =
            |to| Self::Table(Box::new(TableOutput::new(format == OutputFormat::Parquet, to)));
        let names_table = out.extension().is_some_and(|it| it == "parquet" || it == "arrow");
        if format.is_table() && names_table && !out.is_dir() {
            if out.exists() {
                let name = words::escaped(&out.display().to_string());
                return refuse(&format!(
                    "{name} exists, and would be overwritten\nhelp: remove it, or name another file"
                ));
            }
            return Ok(table(Destination::File(out.into())));
        }
        if out != Path::new("-") {
            let folder = Self::folder(out, format)?;
            return Ok(if format.is_table() {
                table(Destination::Folder(out.into()))
            } else {
                folder
            });
        }
        if format == OutputFormat::Npz {
            return refuse(
                "npz files cannot follow each other in one stream\nhelp: give --out a folder, or leave out --format",
            );
        }
        if rustix::termios::isatty(io::stdout()) {
            return refuse(
                "standard output is a terminal, and tensors are binary\nhelp: pipe it to a program, or read a batch with `loader show`",
            );
        }
        // A copy of the descriptor, since the standard one looks for a newline in all that it
        // writes.
        let stdout = io::stdout()
            .as_fd()
            .try_clone_to_owned()
            .map_err(|cause| Failure::writing("to standard output", cause))?;
        #[cfg(target_os = "linux")]
        // SAFETY: the call takes no pointers. It asks for a larger pipe, and fails harmlessly on a
        // file.
        unsafe {
            libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&stdout), libc::F_SETPIPE_SZ, 1 << 20);
        }
        let stream = BufWriter::with_capacity(BUFFER_BYTES, guard::Interruptible(stdout.into()));
        Ok(if format.is_table() {
            table(Destination::Stream(Some(Box::new(stream))))
        } else {
            Self::Stream(stream)
        })
    }

    fn folder(dir: &Path, format: OutputFormat) -> Result<Self, Failure> {
        let unwritable = |cause| Failure::writing(format_args!("to {}", dir.display()), cause);
        std::fs::create_dir_all(dir).map_err(unwritable)?;
        tempfile::tempfile_in(dir).map_err(unwritable)?;
        let is_batch = |name: &str| {
            let (start, ends) = match format.is_table() {
                true => ("epoch-", [".parquet", ".arrow"]),
                false => ("batch-", [".safetensors", ".npz"]),
            };
            name.starts_with(start) && ends.iter().any(|end| name.ends_with(end))
        };
        if std::fs::read_dir(dir)
            .map_err(unwritable)?
            .flatten()
            .any(|entry| is_batch(&entry.file_name().to_string_lossy()))
        {
            let dir = words::escaped(&dir.display().to_string());
            return Err(Failure::Usage(format!(
                "{dir} already holds batches, which would be overwritten or mixed with the new ones\nhelp: remove them, or name another folder"
            )));
        }
        Ok(Self::Folder { dir: dir.into(), format, written: 0 })
    }

    /// An empty result is still a table.
    pub fn write_no_rows(&mut self, loader: &Loader) -> Result<(), Failure> {
        let Self::Table(table) = self else { return Ok(()) };
        table.write_no_rows(loader.row_schema(), loader.epochs().start)
    }

    pub fn finish(&mut self) -> Result<(), Failure> {
        if let Self::Table(table) = self { table.finish() } else { Ok(()) }
    }

    pub fn write(&mut self, batch: &Batch, epoch: u64) -> Result<(), Failure> {
        match self {
            Self::Table(table) => table.write(batch, epoch),
            Self::Nowhere => Ok(()),
            Self::Stream(stream) => safetensors(batch, stream)
                .and_then(|()| stream.flush())
                .map_err(|cause| Failure::writing("to standard output", cause)),
            Self::Folder { dir, format, written } => {
                let number = std::mem::replace(written, *written + 1);
                match format {
                    OutputFormat::Npz => {
                        write_whole(&dir.join(format!("batch-{number:06}.npz")), |file| {
                            npz(batch, file)
                        })
                    }
                    _ => write_whole(&dir.join(format!("batch-{number:06}.safetensors")), |file| {
                        safetensors(batch, file)
                    }),
                }
            }
        }
    }
}

pub fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<(), Failure> {
    let written = PartialFile::create(path).and_then(|(partial, file)| {
        let mut file = BufWriter::with_capacity(BUFFER_BYTES, file);
        write(&mut file).and_then(|()| file.flush()).and_then(|()| partial.keep())
    });
    written.map_err(|cause| Failure::writing(path.display(), cause))
}

/// The crate's own writer would copy the batch, and list the tensors by type and name.
fn safetensors(batch: &Batch, out: &mut impl Write) -> io::Result<()> {
    // The format allows no gaps, so the widest elements go first to keep every tensor aligned.
    let mut tensors: Vec<_> = batch.tensors().enumerate().collect();
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    let (mut entries, mut end) = (vec![String::new(); tensors.len()], 0);
    for (index, tensor) in &tensors {
        let start = end;
        end += tensor.as_bytes().len();
        let (name, dtype, shape) =
            (json!(tensor.name()), codes(tensor.dtype()).0, json!(tensor.shape()));
        entries[*index] = format!(
            r#"{name}:{{"dtype":"{dtype}","shape":{shape},"data_offsets":[{start},{end}]}}"#
        );
    }
    let mut header = format!("{{{}}}", entries.join(",")).into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    out.write_all(&(header.len() as u64).to_le_bytes())?;
    out.write_all(&header)?;
    tensors.iter().try_for_each(|(_, tensor)| out.write_all(tensor.as_bytes()))
}

fn npz(batch: &Batch, out: &mut BufWriter<File>) -> io::Result<()> {
    let mut archive = zip::ZipWriter::new(out);
    for tensor in batch.tensors() {
        let options = zip::write::SimpleFileOptions::default()
            .compression_method(zip::CompressionMethod::Stored)
            .last_modified_time(zip::DateTime::default())
            .large_file(tensor.as_bytes().len() > i32::MAX as usize);
        archive.start_file(member_name(tensor.name()), options)?;
        archive.write_all(&npy_header(&tensor))?;
        archive.write_all(tensor.as_bytes())?;
    }
    archive.finish()?;
    Ok(())
}

/// A member's name is a path to whatever unpacks the file, so a column's name must not make one.
fn member_name(tensor: &str) -> String {
    let escape = |c: char| {
        if matches!(c, '/' | '\\' | '\0') { format!("%{:02X}", c as u8) } else { c.into() }
    };
    tensor.chars().map(escape).chain([".npy".into()]).collect()
}

fn npy_header(tensor: &Tensor) -> Vec<u8> {
    const PREAMBLE: &[u8] = b"\x93NUMPY\x01\x00";
    let shape: String = tensor.shape().iter().map(|axis| format!("{axis},")).collect();
    let mut text = format!(
        "{{'descr': '{}', 'fortran_order': False, 'shape': ({shape}), }}",
        codes(tensor.dtype()).1
    )
    .into_bytes();
    let fixed = PREAMBLE.len() + size_of::<u16>();
    text.resize((fixed + text.len() + 1).next_multiple_of(64) - fixed - 1, b' ');
    text.push(b'\n');
    [PREAMBLE, &(text.len() as u16).to_le_bytes(), &text].concat()
}

/// What safetensors and NumPy call a dtype.
fn codes(dtype: DType) -> (String, String) {
    let (bits, bytes) = (8 * dtype.size(), dtype.size());
    let order = if bytes == 1 { '|' } else { '<' };
    match dtype {
        DType::Bool => ("BOOL".into(), "|b1".into()),
        DType::BF16 => ("BF16".into(), "|V2".into()),
        _ => {
            let kind = &dtype.name()[..1];
            (format!("{}{bits}", kind.to_uppercase()), format!("{order}{kind}{bytes}"))
        }
    }
}
