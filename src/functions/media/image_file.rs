//! One image's header, and then its pixels.

use std::io::Cursor;

use image::{ColorType, DynamicImage, ImageBuffer, ImageDecoder, ImageFormat, ImageReader};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::files::damaged;
use crate::error::{Error, Result};
use crate::memory::Reservation;

/// Above what cameras make, and refused from the header alone.
const MAX_PIXELS: u64 = 1 << 28;
/// For a PNG's inflated metadata, and its buffers of a line each.
const PNG_HEADER_BYTES: u64 = 4 << 20;

pub(super) struct ImageFile<'a> {
    bytes: &'a [u8],
    decoder: Box<dyn ImageDecoder + 'a>,
    pub format: ImageFormat,
    pub width: u32,
    pub height: u32,
    pub color: ColorType,
}

impl<'a> ImageFile<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        let format = image::guess_format(bytes).ok().filter(ImageFormat::reading_enabled);
        let format =
            format.ok_or_else(|| damaged("it is not a JPEG, PNG, WebP, BMP, GIF or TIFF file"))?;
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        if format == ImageFormat::Png {
            // Its colour profile is inflated as its header is read. One over the limit is passed
            // over.
            let mut limits = image::Limits::default();
            limits.max_alloc = Some(png_limit(bytes));
            reader.limits(limits);
        }
        let decoder = Box::new(reader.into_decoder().map_err(damaged)?);
        let ((width, height), color) = (decoder.dimensions(), decoder.color_type());
        Ok(Self { bytes, decoder, format, width, height, color })
    }

    pub fn has_deep_values(&self) -> bool {
        self.color.bytes_per_pixel() > self.color.channel_count()
    }

    /// Has `memory` cover decoding it, converting it to `channels` bytes a pixel, and `more`.
    pub fn cover(&self, channels: usize, more: usize, memory: &mut Reservation) -> Result<()> {
        let (width, height) = (self.width, self.height);
        let pixels = u64::from(width) * u64::from(height);
        if !(1..=MAX_PIXELS).contains(&pixels) {
            return Err(Error::data(format!(
                "it claims {width} × {height} pixels, and the limit is 2^28"
            )));
        }
        // The pixels and, at other times, a progressive JPEG's coefficients or a converted copy.
        let decoded = self.decoder.total_bytes() as usize;
        let beside = if self.is_decoded_by_line() { decoded } else { 2 * decoded };
        let needed = self.bytes.len() + decoded + beside.max(pixels as usize * channels) + more;
        memory.cover(needed, format_args!("decoding {width} × {height} pixels"))
    }

    /// Whether it is a JPEG whose decoder holds the coefficients of only a few lines at a time.
    fn is_decoded_by_line(&self) -> bool {
        self.format == ImageFormat::Jpeg
            && self.jpeg_decoder().is_ok_and(|it| it.buffers_all_coefficients() == Some(false))
    }

    /// With `as_stored`, it has one channel of the numbers in the file, which for a palette are
    /// indexes. With `exif`, it is turned upright. `spare` may be reused, which saves the faults of
    /// fresh pages.
    pub fn decode(mut self, as_stored: bool, exif: bool, spare: Vec<u8>) -> Result<DynamicImage> {
        let spare = Some(spare).filter(|_| self.is_decoded_by_line()).unwrap_or_default();
        let orientation = exif.then(|| self.decoder.orientation()).transpose().map_err(damaged)?;
        let mut image = match self.format {
            ImageFormat::Png if as_stored => self.png_as_stored()?,
            _ if as_stored && self.color.channel_count() > 1 => return Err(has_colours()),
            ImageFormat::Jpeg => self.jpeg(spare)?,
            _ => DynamicImage::from_decoder(self.decoder).map_err(damaged)?,
        };
        orientation.into_iter().for_each(|orientation| image.apply_orientation(orientation));
        Ok(image)
    }

    /// With its headers read. `image` has it paint whatever follows a fault gray, and say nothing.
    fn jpeg_decoder(&self) -> Result<JpegDecoder<ZCursor<&'a [u8]>>> {
        let colours = if self.color.has_color() { ColorSpace::RGB } else { ColorSpace::Luma };
        let options =
            DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
        let options = options.jpeg_set_out_colorspace(colours);
        let mut decoder =
            JpegDecoder::new_with_options(ZCursor::new(self.bytes), options.set_strict_mode(false));
        // Stray bytes between the headers are common, and harm no pixel.
        decoder.decode_headers().map_err(damaged)?;
        decoder.set_options(options.set_strict_mode(true));
        Ok(decoder)
    }

    fn jpeg(&self, mut values: Vec<u8>) -> Result<DynamicImage> {
        if !jpeg_is_whole(self.bytes) {
            return Err(damaged("it is cut short"));
        }
        let (mut decoder, is_gray) = (self.jpeg_decoder()?, !self.color.has_color());
        let (width, height, len) =
            (self.width, self.height, decoder.output_buffer_size().unwrap_or(0));
        // Cleared, so that no pixel of an earlier image can show.
        values.clear();
        values.reserve_exact(len);
        values.resize(len, 0);
        decoder.decode_into(&mut values).map_err(damaged)?;
        let image = match is_gray {
            true => ImageBuffer::from_raw(width, height, values).map(DynamicImage::ImageLuma8),
            false => ImageBuffer::from_raw(width, height, values).map(DynamicImage::ImageRgb8),
        };
        image.ok_or_else(|| damaged("it has fewer pixels than its header says"))
    }

    fn png_as_stored(&self) -> Result<DynamicImage> {
        let limits = png::Limits { bytes: png_limit(self.bytes) as usize };
        let mut reader = png::Decoder::new_with_limits(Cursor::new(self.bytes), limits)
            .read_info()
            .map_err(damaged)?;
        if reader.info().color_type.samples() > 1 {
            return Err(has_colours());
        }
        let mut stored = vec![0; reader.output_buffer_size().unwrap_or(0)];
        let frame = reader.next_frame(&mut stored).map_err(damaged)?;
        let bits = frame.bit_depth as usize;
        let value = |x: u32, y: u32| {
            let (line, bit) = (&stored[y as usize * frame.line_size..], x as usize * bits);
            image::Luma([match bits {
                16 => u16::from_be_bytes([line[bit / 8], line[bit / 8 + 1]]),
                _ => u16::from(line[bit / 8]) >> (8 - bits - bit % 8) & ((1 << bits) - 1),
            }])
        };
        Ok(DynamicImage::ImageLuma16(ImageBuffer::from_fn(frame.width, frame.height, value)))
    }
}

fn png_limit(bytes: &[u8]) -> u64 {
    PNG_HEADER_BYTES + 2 * bytes.len() as u64
}

fn has_colours() -> Error {
    Error::data("it has colours, and so no one number for each pixel")
        .with_help("mode => 'index' takes a gray image, or a PNG with a palette")
}

/// Whether a JPEG's data is followed by its end marker.
fn jpeg_is_whole(bytes: &[u8]) -> bool {
    let mut rest = &bytes[2..];
    loop {
        rest = match *rest {
            [0xff, 0xda, ..] => return memchr::memmem::rfind(rest, &[0xff, 0xd9]).is_some(),
            [0xff, 0xc0..=0xcf | 0xdb..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ref after @ ..] => after,
            [] => return false,
        };
    }
}
