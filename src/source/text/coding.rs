//! How the bytes of a text file become UTF-8.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::Arc;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::source::compression::Compression;
use crate::source::file::{Handle, RangeReader, SourceFile};
use crate::source::options::Options;
use crate::warning::Warning;

/// What the user said, in place of what would be detected.
#[derive(Clone, Copy, Default)]
pub(in crate::source) struct Overrides {
    pub encoding: Option<&'static Encoding>,
    compression: Option<Compression>,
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
        let compression = options.choice("compression", &Compression::NAMES)?;
        Ok(Self { encoding: encoding.transpose()?, compression })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(in crate::source) struct Coding {
    compression: Compression,
    #[serde(serialize_with = "write_name", deserialize_with = "read_name")]
    pub encoding: &'static Encoding,
}

fn write_name<S: serde::Serializer>(
    encoding: &&'static Encoding,
    to: S,
) -> Result<S::Ok, S::Error> {
    encoding.name().serialize(to)
}

fn read_name<'de, D: serde::Deserializer<'de>>(from: D) -> Result<&'static Encoding, D::Error> {
    Encoding::for_label(String::deserialize(from)?.as_bytes())
        .ok_or_else(|| serde::de::Error::custom("unknown encoding"))
}

impl Coding {
    /// By the first bytes of the file.
    pub fn detect(handle: &Arc<Handle>, overrides: Overrides) -> Result<Self> {
        const LOOKED_AT: u64 = 512;
        let file = &handle.file;
        let mut start = handle.read(0..file.bytes.min(LOOKED_AT), "the start")?.to_vec();
        let compression = Compression::of(&start, overrides.compression);
        if compression != Compression::None {
            start.clear();
            let (text, _held) =
                Self { compression, encoding: UTF_8 }.reader(handle, 0..u64::MAX)?;
            text.take(LOOKED_AT).read_to_end(&mut start).map_err(|it| failure(handle, it))?;
        }
        let refuse = |what, help| Err(Error::data(format!("{file} is {what}")).with_help(help));
        // UTF-16 with no mark is valid UTF-8, and chardetng never names it.
        let zeros = |at: usize| start.iter().skip(at).step_by(2).filter(|&&it| it == 0).count();
        let is_high_byte = |at: usize| zeros(at) * 4 > start.len() && zeros(1 - at) == 0;
        let marked = Encoding::for_bom(&start).map(|(encoding, _)| encoding);
        let encoding = match (&start[..], marked.or(overrides.encoding)) {
            ([b'P', b'K', 3, 4, ..], _) => {
                let what = "a zip archive, as .xlsx and .npz files are, which is not supported";
                return refuse(what, "unpack it, or save it as CSV");
            }
            ([b'P', b'A', b'R', b'1', 0x15, ..], _) => {
                return refuse("Parquet, not text", "use read_parquet");
            }
            ([0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..], _) => {
                return refuse("in UTF-32, which is not supported", "save it as UTF-8");
            }
            (_, Some(encoding)) => encoding,
            _ if is_high_byte(1) => guessed(file, UTF_16LE),
            _ if is_high_byte(0) => guessed(file, UTF_16BE),
            _ => UTF_8,
        };
        Ok(Self { compression, encoding })
    }

    /// For a file that is taken for UTF-8 and is ASCII up to `text`. The first line beyond ASCII
    /// decides, so that a damaged line further on is an error and does not garble the others.
    pub fn guess(self, text: &[u8], is_last: bool, file: &SourceFile) -> Self {
        let rest = &text[Encoding::ascii_valid_up_to(text)..];
        let line = &rest[..memchr::memchr2(b'\n', b'\r', rest).map_or(rest.len(), |end| end + 1)];
        // A character that the end of `text` cuts in two is no fault.
        if str::from_utf8(line).err().is_none_or(|fault| fault.error_len().is_none() && !is_last) {
            return self;
        }
        let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
        detector.feed(text, is_last);
        // Without a Western domain, a short Windows-1252 text is often taken for a neighbour.
        let encoding = detector.guess(Some(b"fr"), Utf8Detection::Deny);
        Self { encoding: guessed(file, encoding), ..self }
    }

    /// Whether a position in the text is the same position in the file.
    pub fn can_seek(self) -> bool {
        self.compression == Compression::None && self.encoding == UTF_8
    }

    /// A guess at the length of the text.
    pub fn text_bytes(self, stored_bytes: u64) -> u64 {
        stored_bytes.saturating_mul(if self.compression == Compression::None { 1 } else { 4 })
    }

    pub fn describe(self) -> String {
        match self.compression {
            Compression::None => self.encoding.name().into(),
            compression => format!("{}, {}", self.encoding.name(), compression.name()),
        }
    }

    /// The text of the stored bytes from `range.start` on. `range.end` only bounds reading ahead.
    pub(super) fn reader(
        self,
        handle: &Arc<Handle>,
        range: Range<u64>,
    ) -> Result<(Box<dyn Read + Send>, Reservation)> {
        let reservation = handle.reserve(self.compression.held_bytes(), "the decompression")?;
        let bytes = self.compression.unpack(RangeReader::new(handle, range, 1));
        let bytes = bytes.map_err(|cause| failure(handle, cause))?;
        if self.encoding == UTF_8 {
            return Ok((bytes, reservation));
        }
        let mut decoder = DecodeReaderBytesBuilder::new();
        let text = decoder.encoding(Some(self.encoding)).strip_bom(true).build(bytes);
        Ok((Box::new(text), reservation))
    }

    /// The decoder writes U+FFFD for bytes that it cannot read, which only UTF-16 can also spell.
    pub(super) fn check(self, text: &[u8], file: &SourceFile) -> Result<()> {
        if self.encoding == UTF_8 || memchr::memmem::find(text, "\u{fffd}".as_bytes()).is_none() {
            return Ok(());
        }
        let name = self.encoding.name();
        if ![UTF_16LE, UTF_16BE, encoding_rs::GB18030].contains(&self.encoding) {
            return Err(Error::data(format!("{file} is not valid {name}"))
                .with_help("mend the file, or give its own encoding with the option encoding"));
        }
        let warning = format_args!("{file} gives U+FFFD: it may be cut short, or not valid {name}");
        file.monitor().warn(Warning::Encoding, warning);
        Ok(())
    }
}

fn guessed(file: &SourceFile, encoding: &'static Encoding) -> &'static Encoding {
    let name = encoding.name();
    let cure = "the option encoding confirms it or names another";
    let warning = format_args!("{file} is not UTF-8, and is read as {name}, a guess; {cure}");
    file.monitor().warn(Warning::Encoding, warning);
    encoding
}

/// An error of ours that passed through a decompressor, or else that one's own.
pub(in crate::source) fn failure(handle: &Handle, cause: io::Error) -> Error {
    cause.downcast::<Error>().unwrap_or_else(|cause| handle.file.damaged(cause))
}
