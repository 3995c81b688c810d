//! How the bytes of a text file become UTF-8.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};

use crate::error::{Error, Result};
use crate::memory::{KIB, Reservation};
use crate::source::file::{Handle, RangeReader};
use crate::source::options::Options;

const BUFFER_BYTES: usize = 64 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::source) enum Compression {
    None,
    Gzip,
    /// With the logarithm of its window.
    Zstd(u32),
}

/// What the user said, in place of what would be detected.
#[derive(Clone, Copy, Default)]
pub(in crate::source) struct Overrides {
    pub encoding: Option<&'static Encoding>,
    packing: Option<Compression>,
}

impl Overrides {
    pub fn new(options: Options) -> Result<Self> {
        let encoding = options.text("encoding")?.map(|label| {
            let bare = label.to_ascii_lowercase().replace("-sig", "").replace("latin-1", "latin1");
            Encoding::for_label_no_replacement(bare.as_bytes()).ok_or_else(|| {
                Error::spec(format!("'{label}' is not a known encoding")).with_help(
                    "give a name such as 'utf-8', 'utf-16le', 'windows-1252' or 'shift_jis'",
                )
            })
        });
        let packings = [
            ("none", Compression::None),
            ("gzip", Compression::Gzip),
            ("zstd", Compression::Zstd(0)),
        ];
        Ok(Self {
            encoding: encoding.transpose()?,
            packing: options.choice("compression", &packings)?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::source) struct Coding {
    pub packing: Compression,
    pub encoding: &'static Encoding,
}

impl Coding {
    pub fn detect(handle: &Arc<Handle>, overrides: Overrides) -> Result<Self> {
        const LOOKED_AT: u64 = 512;
        let file = &handle.file;
        let start = handle.read(0..file.bytes.min(LOOKED_AT), "the start")?;
        let unsupported = |what: &str, help: &str| {
            Err(Error::data(format!("{file} is {what}, which is not supported")).with_help(help))
        };
        let repack = "unpack it, or pack it with gzip or zstd";
        let packing = match (overrides.packing, &start[..]) {
            (Some(Compression::Zstd(_)), _)
            | (None, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]) => {
                Compression::Zstd(window_log(&start))
            }
            (Some(packing), _) => packing,
            (None, [0x1f, 0x8b, ..]) => Compression::Gzip,
            (None, [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..]) => {
                return unsupported("packed with bzip2", repack);
            }
            (None, [0xfd, b'7', b'z', b'X', b'Z', ..]) => {
                return unsupported("packed with xz", repack);
            }
            (None, [b'P', b'K', 3, 4, ..]) => {
                return unsupported(
                    "a zip archive, as .xlsx and .npz files are",
                    "unpack it, or save it as CSV",
                );
            }
            (None, [b'P', b'A', b'R', b'1', 0x15, ..]) => {
                return Err(Error::data(format!("{file} is Parquet, not text"))
                    .with_help("use read_parquet"));
            }
            _ => Compression::None,
        };

        let mut coding = Self { packing, encoding: UTF_8 };
        let mut start = start.to_vec();
        if packing != Compression::None {
            start.clear();
            let (reader, _reservation) = coding.reader(handle, 0..u64::MAX)?;
            reader
                .take(LOOKED_AT)
                .read_to_end(&mut start)
                .map_err(|cause| failure(handle, cause))?;
        }
        if let [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] = start[..] {
            return unsupported("in UTF-32", "save it as UTF-8");
        }
        // With no mark, UTF-16 shows by the zeros in every other byte of Latin text.
        let zeros =
            |first: usize| start.iter().skip(first).step_by(2).filter(|&&byte| byte == 0).count();
        let is_high_byte = |first: usize| zeros(first) * 4 > start.len() && zeros(1 - first) == 0;
        let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
        coding.encoding = match marked.or(overrides.encoding) {
            Some(encoding) => encoding,
            None if is_high_byte(1) => UTF_16LE,
            None if is_high_byte(0) => UTF_16BE,
            None => UTF_8,
        };
        Ok(coding)
    }

    /// Whether a position in the text is the same position in the file.
    pub fn can_seek(self) -> bool {
        self.packing == Compression::None && self.encoding == UTF_8
    }

    /// A guess at the length of the text.
    pub fn text_bytes(self, stored_bytes: u64) -> u64 {
        if self.packing == Compression::None {
            stored_bytes
        } else {
            stored_bytes.saturating_mul(4)
        }
    }

    pub fn describe(self) -> String {
        let packing = match self.packing {
            Compression::None => "",
            Compression::Gzip => ", gzip",
            Compression::Zstd(_) => ", zstd",
        };
        format!("{}{packing}", self.encoding.name())
    }

    /// The text of the stored bytes from `range.start` on. `range.end` only bounds reading ahead.
    pub(super) fn reader(
        self,
        handle: &Arc<Handle>,
        range: std::ops::Range<u64>,
    ) -> Result<(Box<dyn Read + Send>, Reservation)> {
        let held = match self.packing {
            _ if self.can_seek() => 0,
            Compression::Zstd(window_log) => (1 << window_log) + 8 * BUFFER_BYTES,
            _ => 4 * BUFFER_BYTES,
        };
        let reservation = handle.reserve(held, "the decompression")?;
        let stored = RangeReader::new(handle, range, 1);
        let buffered = |stored| BufReader::with_capacity(BUFFER_BYTES, stored);
        let unpacked: Box<dyn Read + Send> = match self.packing {
            Compression::None => Box::new(stored),
            Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(buffered(stored))),
            Compression::Zstd(window_log) => {
                let decoder = zstd::Decoder::with_buffer(buffered(stored))
                    .and_then(|mut decoder| decoder.window_log_max(window_log).map(|()| decoder));
                Box::new(decoder.map_err(|cause| failure(handle, cause))?)
            }
        };
        if self.encoding == UTF_8 {
            return Ok((unpacked, reservation));
        }
        let transcoder = Transcoder {
            input: BufReader::with_capacity(BUFFER_BYTES, unpacked),
            decoder: Some(self.encoding.new_decoder_without_bom_handling()),
            output: io::Cursor::default(),
        };
        Ok((Box::new(transcoder), reservation))
    }
}

/// The window that the first frame asks for, and no less than later ones are likely to.
fn window_log(frame: &[u8]) -> u32 {
    const USUAL_MOST: u32 = 23;
    let window = match frame {
        [0x28, _, _, _, flags, descriptor, ..] if flags & 0x20 == 0 => {
            10 + u32::from(descriptor >> 3) + u32::from(descriptor & 7 != 0)
        }
        _ => match zstd::zstd_safe::get_frame_content_size(frame) {
            Ok(Some(size)) => size.max(1).ilog2() + 1,
            _ => 0,
        },
    };
    window.clamp(USUAL_MOST, 31)
}

/// An error of ours that passed through a decompressor, or else that one's own.
pub(super) fn failure(handle: &Handle, cause: io::Error) -> Error {
    cause.downcast::<Error>().unwrap_or_else(|cause| handle.file.damaged(cause))
}

struct Transcoder {
    input: BufReader<Box<dyn Read + Send>>,
    /// `None` once the input has ended.
    decoder: Option<Decoder>,
    output: io::Cursor<Vec<u8>>,
}

impl Read for Transcoder {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        while self.output.fill_buf()?.is_empty()
            && let Some(decoder) = &mut self.decoder
        {
            let (input, output) = (self.input.fill_buf()?, self.output.get_mut());
            let is_last = input.is_empty();
            output.resize(BUFFER_BYTES, 0);
            let (result, read, written) =
                decoder.decode_to_utf8_without_replacement(input, output, is_last);
            if let DecoderResult::Malformed(..) = result {
                return Err(io::Error::other(format!(
                    "it is not valid {}",
                    decoder.encoding().name()
                )));
            }
            output.truncate(written);
            self.output.set_position(0);
            self.input.consume(read);
            if is_last {
                self.decoder = None;
            }
        }
        self.output.read(bytes)
    }
}
