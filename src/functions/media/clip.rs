//! One audio file's header, and then its samples.

use std::io::Cursor;

use symphonia::core::codecs::audio::{AudioDecoder, AudioDecoderOptions};
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, TrackType};
use symphonia::core::io::MediaSourceStream;

use super::files::damaged;
use crate::error::{Error, Result};

pub(super) const MAX_RATE: u32 = 768_000;

pub(super) struct Clip<'a> {
    reader: Box<dyn FormatReader + 'a>,
    decoder: Box<dyn AudioDecoder>,
    track: u32,
    pub format: &'static str,
    pub rate: u32,
    pub channels: usize,
    /// The samples of each channel, if the header states them.
    pub frames: Option<u64>,
}

impl<'a> Clip<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let other = || damaged("it is not WAV, FLAC, MP3 or Ogg Vorbis");
        let stream = MediaSourceStream::new(Box::new(Cursor::new(bytes)), Default::default());
        let reader = symphonia::default::get_probe().probe(
            &Hint::new(),
            stream,
            Default::default(),
            Default::default(),
        );
        let reader = reader.map_err(|cause| match cause {
            symphonia::core::errors::Error::Unsupported(_) => other(),
            cause => damaged(cause),
        })?;
        let track = reader.default_track(TrackType::Audio).ok_or_else(other)?;
        let codec = track.codec_params.as_ref().and_then(|it| it.audio()).ok_or_else(other)?;
        let options = AudioDecoderOptions::default().verify(true);
        let decoder = symphonia::default::get_codecs()
            .make_audio_decoder(codec, &options)
            .map_err(|_| other())?;
        let rate = codec.sample_rate.filter(|rate| (1..=MAX_RATE).contains(rate));
        let channels = codec.channels.as_ref().map(|it| it.count()).filter(|&count| count > 0);
        let (rate, channels) =
            rate.zip(channels).ok_or_else(|| damaged("its rate or its channels make no sense"))?;
        let format = match reader.format_info().short_name {
            "wave" => "wav",
            name => name,
        };
        if format == "ogg" && !(has_last_page(bytes) && track.num_frames.is_some()) {
            return Err(damaged("its end is cut short or damaged"));
        }
        let is_stated = |frames: &u64| match format {
            // Without an encoder's tag, the count is a guess from the size.
            "mp3" => track.delay.is_some(),
            // A program that writes to a pipe puts a huge size in the header.
            "wav" => {
                frames.saturating_mul(
                    channels as u64 * u64::from(codec.bits_per_sample.unwrap_or(8)) / 8,
                ) < 0x7f00_0000
            }
            _ => true,
        };
        let (frames, track) = (track.num_frames.filter(is_stated), track.id);
        Ok(Self { reader, decoder, track, format, rate, channels, frames })
    }

    /// Gives `each` the samples of up to `most` frames, a packet at a time and with the channels
    /// interleaved, and says how many frames those were.
    pub fn decode(mut self, most: u64, mut each: impl FnMut(&[f32]) -> Result<()>) -> Result<u64> {
        let (mut frames, mut samples) = (0, Vec::new());
        while frames < most {
            let packet = match self.reader.next_packet() {
                Ok(Some(packet)) => packet,
                Ok(None) => return self.finish(frames),
                Err(symphonia::core::errors::Error::IoError(_)) => return self.finish(frames),
                Err(cause) => return Err(damaged(cause)),
            };
            if packet.track_id == self.track {
                let decoded = self.decoder.decode(&packet).map_err(damaged)?;
                if (decoded.spec().rate(), decoded.num_planes()) != (self.rate, self.channels) {
                    return Err(damaged("its rate or its channels change"));
                }
                decoded.copy_to_vec_interleaved(&mut samples);
                let kept = (decoded.frames() as u64).min(most - frames);
                each(&samples[..kept as usize * self.channels])?;
                frames += kept;
            }
        }
        Ok(frames)
    }

    fn finish(&mut self, frames: u64) -> Result<u64> {
        match self.frames.filter(|&stated| frames < stated) {
            Some(stated) => Err(Error::data(format!(
                "it is damaged or cut short: it has {frames} of {stated} samples"
            ))),
            None if self.decoder.finalize().verify_ok == Some(false) => {
                Err(damaged("its checksum is wrong"))
            }
            None => Ok(frames),
        }
    }
}

/// An Ogg file's length is in its last page, so one that is cut short would pass for a shorter
/// clip.
fn has_last_page(bytes: &[u8]) -> bool {
    const HEADER_BYTES: usize = 27;
    const ENDS_STREAM: u8 = 4;
    let is_last = |page: &[u8]| {
        let segments =
            page.get(HEADER_BYTES..HEADER_BYTES + usize::from(*page.get(HEADER_BYTES - 1)?))?;
        let len = HEADER_BYTES + segments.iter().map(|&it| 1 + usize::from(it)).sum::<usize>();
        Some(page[5] & ENDS_STREAM != 0 && len <= page.len())
    };
    memchr::memmem::rfind(bytes, b"OggS\0").and_then(|start| is_last(&bytes[start..])) == Some(true)
}
