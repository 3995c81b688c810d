//! `decode_audio`: audio files as samples at one rate.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, Float32Array, ListArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use bytes::Bytes;
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

use super::clip::{Clip, MAX_RATE};
use super::files;
use crate::error::{Error, Result};
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::lists;
use crate::functions::signature::{Takes, Timing, parameter};
use crate::memory::{Buffer, Kind, Pool, Reservation};
use crate::task::HelperThreads;

pub(in crate::functions) const DEFINITION: Definition = Definition {
    name: "decode_audio",
    timing: Timing::Late,
    parameters: &[
        parameter(
            "bytes",
            Takes::Expression,
            "A WAV, FLAC, MP3 or Ogg Vorbis file's contents, or lists of them.",
        ),
        parameter(
            "rate",
            Takes::Default("16000"),
            "Samples in a second. A file with another rate is resampled.",
        ),
        parameter(
            "channels",
            Takes::Default("1"),
            "1 is the mean of the file's channels, as `[B, T]`. More give `[B, C, T]`, from a file with as many or with one.",
        ),
        parameter(
            "seconds",
            Takes::MaybeConstant,
            "Keeps only so much of the start, and decodes no more.",
        ),
        files::ID,
    ],
    about: "A clip's samples as a list of float32, from −1 to 1.\n\nA file that is cut short or cannot be decoded is an \
            error. One too long for the memory limit is refused from its header. [media.md](media.md) has a recipe.",
    example: "SELECT array_length(decode_audio(bytes, rate => 8000, seconds => 0.1)) AS samples
FROM read_files('data/speech/0.wav');
-- samples: [800]",
    build: |site| {
        let seconds = site.has("seconds").then(|| site.number("seconds", 0.001..=1e6));
        Ok(Arc::new(DecodeAudio {
            rate: site.count("rate", 100..=MAX_RATE.into())? as u32,
            channels: site.count("channels", 1..=64)? as usize,
            seconds: seconds.transpose()?,
            has_id: site.expressions > 1,
            pool: Arc::clone(&site.shared.threads.pool),
            helpers: HelperThreads::new(&site.shared.threads),
        }))
    },
};

/// About how many samples the resampler transforms at once. More make a steeper filter.
const RESAMPLED_AT_ONCE: usize = 1024;

struct DecodeAudio {
    rate: u32,
    channels: usize,
    seconds: Option<f64>,
    has_id: bool,
    pool: Arc<Pool>,
    helpers: HelperThreads,
}

/// By the rate that they take, each with what covers it.
type Resamplers = HashMap<u32, (Fft<f32>, Reservation)>;

impl DecodeAudio {
    /// The samples of one clip with its channels interleaved, and what covers them.
    fn decode(&self, bytes: &[u8], resamplers: &mut Resamplers) -> Result<(Vec<f32>, Reservation)> {
        let clip = Clip::open(bytes)?;
        let (rate, own, channels) = (clip.rate, clip.channels, self.channels);
        if own != channels && own.min(channels) > 1 {
            return Err(Error::data(format!("it has {own} channels, and channels is {channels}")));
        }
        // The filter looks a little past the cut.
        let beyond = if rate == self.rate { 0.0 } else { 0.25 };
        let most =
            self.seconds.map_or(u64::MAX, |it| ((it + beyond) * f64::from(rate)).ceil() as u64);
        let (mut frames, mut held) = (Vec::new(), self.pool.nothing(Kind::Prefetch));
        let mut cover = |count: u64| {
            let resampled = count as f64 * f64::from(self.rate) / f64::from(rate);
            let bytes = (count as f64 + resampled) * (4 * channels) as f64;
            let what = format_args!("decoding {:.0} s of audio", count as f64 / f64::from(rate));
            held.cover_value(bytes as usize, 2, what)
        };
        let stated = clip.frames.unwrap_or(0).min(most);
        cover(stated)?;
        frames.reserve_exact(stated as usize * channels);
        let count = clip.decode(most, |packet| {
            cover((frames.len() / channels + packet.len() / own) as u64)?;
            match channels {
                _ if own == channels => frames.extend_from_slice(packet),
                1 => {
                    frames.extend(packet.chunks(own).map(|it| it.iter().sum::<f32>() / own as f32))
                }
                _ => frames.extend(packet.iter().flat_map(|&it| std::iter::repeat_n(it, channels))),
            }
            Ok(())
        })?;
        if rate != self.rate && count > 0 {
            let input = InterleavedSlice::new(&frames, channels, count as usize)
                .map_err(Error::internal)?;
            let resampled =
                self.resampler(rate, resamplers)?.process_all(&input, count as usize, None);
            frames = resampled.map_err(Error::internal)?.take_data();
        }
        let wanted =
            self.seconds.map_or(usize::MAX, |it| (it * f64::from(self.rate)).round() as usize);
        frames.truncate(wanted.min(frames.len() / channels) * channels);
        frames.shrink_to_fit();
        held.resize(size_of_val(&frames[..]), "the samples of a batch")?;
        Ok((frames, held))
    }

    fn resampler<'a>(&self, rate: u32, known: &'a mut Resamplers) -> Result<&'a mut Fft<f32>> {
        if known.len() > 8 {
            known.clear();
        }
        let entry = match known.entry(rate) {
            Entry::Occupied(entry) => return Ok(&mut entry.into_mut().0),
            Entry::Vacant(entry) => entry,
        };
        let (from, to) = (rate as usize, self.rate as usize);
        let divisor =
            std::iter::successors(Some((from, to)), |&(a, b)| (b > 0).then(|| (b, a % b)));
        let least = from / divisor.last().map_or(1, |it| it.0);
        // An even number of the least blocks delays the output by a whole number of samples.
        let block = RESAMPLED_AT_ONCE.next_multiple_of(2 * least);
        let bytes = (block + block * to / from) * (64 + 8 * self.channels);
        let memory =
            self.pool.reserve(Kind::Prefetch, bytes, format_args!("resampling from {rate} Hz"))?;
        let window = rubato::WindowFunction::BlackmanHarris2;
        let resampler = Fft::new_custom(from, to, block, 1, self.channels, window, FixedSync::Both);
        Ok(&mut entry.insert((resampler.map_err(Error::internal)?, memory)).0)
    }

    /// Lays the channels of all `clips` end to end.
    fn channels_in_turn(&self, clips: &[&[f32]]) -> Result<Float32Array> {
        let count = clips.iter().map(|clip| clip.len()).sum();
        let bytes = count * size_of::<f32>();
        let mut buffer = Buffer::new(&self.pool, Kind::Prefetch, bytes, "the samples of a batch")?;
        let mut rest = bytemuck::cast_slice_mut::<u8, f32>(&mut buffer);
        for clip in clips.iter().filter(|clip| !clip.is_empty()) {
            let own;
            (own, rest) = rest.split_at_mut(clip.len());
            if self.channels == 1 {
                own.copy_from_slice(clip);
                continue;
            }
            for (channel, out) in own.chunks_mut(clip.len() / self.channels).enumerate() {
                let samples = clip[channel..].iter().step_by(self.channels);
                out.iter_mut().zip(samples).for_each(|(it, &sample)| *it = sample);
            }
        }
        // The caller counts what a function gives.
        let bytes = Bytes::from_owner(buffer.uncounted()?).into();
        Ok(Float32Array::new(ScalarBuffer::new(bytes, 0, count), None))
    }

    fn clips(&self, files: &ArrayRef, rows: &[usize], arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let files = cast(files, &DataType::Binary)?;
        let clips = files.as_binary::<i32>().iter().zip(rows).map(|(file, &row)| (file, row, None));
        let mut clips = Vec::from_iter(clips);
        self.helpers.for_each(&mut clips, |&mut (file, row, ref mut clip), resamplers| {
            let Some(file) = file else { return Ok(()) };
            let id = self.has_id.then(|| (&arguments[1], row));
            let decoded = files::guarded(|| self.decode(file, resamplers));
            *clip = Some(decoded.map_err(|error| files::in_file(error, "audio", file, id))?);
            Ok(())
        })?;
        let clips = clips.iter().map(|(.., clip)| clip.as_ref().map_or(&[][..], |it| &it.0));
        let clips = Vec::from_iter(clips);
        let lengths = clips.iter().flat_map(|it| vec![it.len() / self.channels; self.channels]);
        let (item, nulls) = (lists::item(DataType::Float32), files.nulls().cloned());
        let (lengths, samples) =
            (Vec::from_iter(lengths), Arc::new(self.channels_in_turn(&clips)?));
        let own_nulls = nulls.clone().filter(|_| self.channels == 1);
        let array =
            Arc::new(ListArray::try_new(item, lists::offsets(lengths)?, samples, own_nulls)?);
        Ok(match self.channels as i32 {
            1 => array,
            size => Arc::new(FixedSizeListArray::try_new(
                lists::item(array.data_type().clone()),
                size,
                array,
                nulls,
            )?),
        })
    }
}

impl Kernel for DecodeAudio {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        files::check_bytes(&arguments[0])?;
        let channel = DataType::List(lists::item(DataType::Float32));
        let clip = match self.channels as i32 {
            1 => channel,
            size => DataType::FixedSizeList(lists::item(channel), size),
        };
        Ok(lists::around(&arguments[0], clip))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let rows = files::rows_of_files(&arguments[0])?;
        lists::map(&arguments[0], &mut |files| self.clips(files, &rows, arguments))
    }
}
