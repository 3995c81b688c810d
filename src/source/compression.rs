//! The compressors that a file of text or a tar file may be packed with.

use std::io::{self, BufReader, Read};

use liblzma::stream::{Action, CONCATENATED, Error as XzError, Stream};
use serde::{Deserialize, Serialize};

use crate::memory::{KIB, MIB};

const BUFFER_BYTES: usize = 64 * KIB;
/// The logarithm of the largest window that zstd and xz use unless they are told otherwise.
const USUAL_WINDOW_LOG: u32 = 23;

/// Zstd and xz come with the logarithm of their window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) enum Compression {
    None,
    Gzip,
    Bzip2,
    Zstd(u32),
    Xz(u32),
}

impl Compression {
    pub const NAMES: [(&str, Self); 5] = [
        ("none", Self::None),
        ("gzip", Self::Gzip),
        ("bzip2", Self::Bzip2),
        ("zstd", Self::Zstd(0)),
        ("xz", Self::Xz(0)),
    ];

    /// That of a file that starts with `start`, unless the user has `named` one.
    pub fn of(start: &[u8], named: Option<Self>) -> Self {
        match (named, start) {
            (Some(Self::Zstd(_)), _)
            | (None, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..]) => {
                Self::Zstd(zstd_window_log(start))
            }
            (Some(Self::Xz(_)), _) | (None, [0xfd, b'7', b'z', b'X', b'Z', 0, ..]) => {
                Self::Xz(xz_window_log(start))
            }
            (None, [0x1f, 0x8b, ..]) => Self::Gzip,
            (None, [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..]) => Self::Bzip2,
            _ => named.unwrap_or(Self::None),
        }
    }

    pub fn name(self) -> &'static str {
        let is_own =
            |(_, it): &(_, Self)| std::mem::discriminant(it) == std::mem::discriminant(&self);
        Self::NAMES.into_iter().find(is_own).map_or("", |(name, _)| name)
    }

    pub fn held_bytes(self) -> usize {
        match self {
            Self::None => 0,
            Self::Gzip => 4 * BUFFER_BYTES,
            Self::Bzip2 => 4 * MIB,
            Self::Zstd(window_log) | Self::Xz(window_log) => (1 << window_log) + 8 * BUFFER_BYTES,
        }
    }

    pub fn unpack(self, stored: impl Read + Send + 'static) -> io::Result<Box<dyn Read + Send>> {
        let buffered = |stored| BufReader::with_capacity(BUFFER_BYTES, stored);
        Ok(match self {
            Self::None => Box::new(stored),
            Self::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(buffered(stored))),
            Self::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(buffered(stored))),
            Self::Zstd(window_log) => {
                let mut decoder = zstd::Decoder::with_buffer(buffered(stored))?;
                decoder.window_log_max(window_log)?;
                Box::new(decoder)
            }
            Self::Xz(_) => {
                let stream = Stream::new_stream_decoder(self.held_bytes() as u64, CONCATENATED)?;
                Box::new(liblzma::bufread::XzDecoder::new_stream(buffered(stored), stream))
            }
        })
    }
}

/// The window that the first frame asks for, and no less than later ones are likely to.
fn zstd_window_log(frame: &[u8]) -> u32 {
    let window = match frame {
        [0x28, _, _, _, flags, descriptor, ..] if flags & 0x20 == 0 => {
            10 + u32::from(descriptor >> 3) + u32::from(descriptor & 7 != 0)
        }
        _ => match zstd::zstd_safe::get_frame_content_size(frame) {
            Ok(Some(size)) => size.max(1).ilog2() + 1,
            _ => 0,
        },
    };
    window.clamp(USUAL_WINDOW_LOG, 31)
}

/// The decoder checks its limit against the first block's header, before it allocates.
fn xz_window_log(start: &[u8]) -> u32 {
    let is_enough = |&log: &u32| {
        let stream = Stream::new_stream_decoder(Compression::Xz(log).held_bytes() as u64, 0);
        let first_byte = stream.and_then(|mut it| it.process(start, &mut [0], Action::Run));
        !matches!(first_byte, Err(XzError::MemLimit))
    };
    (USUAL_WINDOW_LOG..31).find(is_enough).unwrap_or(31)
}
