//! `decode_image`: JPEG, PNG and WebP as pixels of one size.

use std::io::Cursor;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, FixedSizeListArray, UInt8Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use fast_image_resize::images::Image;
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use super::definition::Definition;
use super::kernel::Kernel;
use super::signature::{Takes, Timing, parameter};
use super::{keys, lists};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, Pool};
use crate::monitor::Monitor;
use crate::random::Rng;
use crate::rows::batch_of;
use crate::value::Value;
use crate::warning::Warning;

/// Above what cameras make, and refused from the header alone.
const MAX_PIXELS: u64 = 1 << 28;
const MAX_SIDE: i128 = 1 << 14;
/// For a PNG's inflated metadata, and its buffers of a line each.
const PNG_HEADER_BYTES: u64 = 4 << 20;

pub(super) const DEFINITION: Definition = Definition {
    name: "decode_image",
    timing: Timing::Late,
    parameters: &[
        parameter(
            "bytes",
            Takes::Expression,
            "A JPEG, PNG or WebP file's contents, or lists of them.",
        ),
        parameter("size", Takes::Constant, "`[height, width]`, or one number for both."),
        parameter("mode", Takes::Default("'rgb'"), "`'rgb'`, `'gray'` or `'rgba'`."),
        parameter(
            "crop",
            Takes::Default("'center'"),
            "`'center'` takes the largest middle part of the right shape. `'random'` takes a part of that shape anywhere, anew in each epoch. `'none'` stretches the whole.",
        ),
        parameter(
            "flip",
            Takes::Default("false"),
            "Mirrors half of the images left to right, anew in each epoch.",
        ),
        parameter(
            "min_area",
            Takes::Default("0.25"),
            "A random crop's area is uniform from this share of the center crop's to all of it.",
        ),
        parameter(
            "id",
            Takes::MaybeExpression,
            "What an error calls the row. Default: the table's `path`, `file_name`, `url` or `id` column. With none, the error gives the MD5 of the bytes.",
        ),
    ],
    about: "The pixels of an image as uint8 `[B, C, H, W]`, resized with an antialiased bilinear \
            filter.\n\nAs in Pillow, gray is 0.299 R + 0.587 G + 0.114 B, and neither EXIF rotation \
            nor a colour profile is applied. 16 bits are scaled to 8, with a warning. A file that is cut short or cannot be decoded is an error. One of over 2^28 pixels, \
            or too large for the memory limit, is refused from its header.",
    example: "SELECT decode_image(bytes, [1, 2], mode => 'gray') AS image
FROM read_files('data/shapes/box/0.png');
-- image: [[[[95, 67]]]]",
    build: |site| {
        let side = |side: &Value| side.as_int().filter(|side| (1..=MAX_SIDE).contains(side));
        let wanted = format!("[height, width], each from 1 to {MAX_SIDE}");
        let [height, width] = site.get("size", &wanted, |size| match size {
            Value::List(sides) if sides.len() == 2 => Some([side(&sides[0])?, side(&sides[1])?]),
            both => Some([side(both)?; 2]),
        })?;
        let crops = [("center", Crop::Center), ("random", Crop::Random), ("none", Crop::None)];
        Ok(Arc::new(DecodeImage {
            height: height as usize,
            width: width as usize,
            channels: site.choice("mode", &[("rgb", 3), ("gray", 1), ("rgba", 4)])?,
            crop: site.choice("crop", &crops)?,
            flip: site.flag("flip")?,
            min_area: site.number("min_area", 0.001..=1.0)?,
            has_id: site.expressions > 1,
            pool: Arc::clone(&site.shared.threads.pool),
            monitor: site.shared.monitor.clone(),
        }))
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Crop {
    Center,
    Random,
    None,
}

struct DecodeImage {
    height: usize,
    width: usize,
    channels: usize,
    crop: Crop,
    flip: bool,
    min_area: f64,
    has_id: bool,
    pool: Arc<Pool>,
    monitor: Monitor,
}

/// Whether a JPEG's data is followed by its end marker. The decoder would paint the rest gray.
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

impl DecodeImage {
    /// Writes the planes of one image.
    fn decode(
        &self,
        bytes: &[u8],
        rng: Rng,
        resizer: &mut Resizer,
        planes: &mut [u8],
    ) -> Result<()> {
        let damaged =
            |cause: &dyn std::fmt::Display| Error::data(format!("it cannot be decoded: {cause}"));
        let format = image::guess_format(bytes)
            .map_err(|_| damaged(&"it is not a JPEG, PNG or WebP file"))?;
        let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
        let mut limits = image::Limits::default();
        // A PNG's colour profile is inflated as its header is read. One over the limit is passed
        // over.
        limits.max_alloc = limits.max_alloc.map(|most| {
            if format == ImageFormat::Png {
                PNG_HEADER_BYTES + 2 * bytes.len() as u64
            } else {
                most
            }
        });
        reader.limits(limits);
        let decoder = reader.into_decoder().map_err(|cause| damaged(&cause))?;
        let (width, height) = decoder.dimensions();
        let pixels = u64::from(width) * u64::from(height);
        if !(1..=MAX_PIXELS).contains(&pixels) {
            return Err(Error::data(format!(
                "it claims {width} × {height} pixels, and the limit is 2^28"
            )));
        }
        if format == ImageFormat::Jpeg && !jpeg_is_whole(bytes) {
            return Err(damaged(&"it is cut short"));
        }
        if decoder.color_type().bytes_per_pixel() > decoder.color_type().channel_count() {
            self.monitor.warn(
                Warning::ImageDepth,
                "decode_image scales images of 16 bits down to 8, so a mask's classes or a depth's \
                 steps merge, and values below 129 become 0; save masks with 8 bits",
            );
        }
        // The pixels and, at other times, a progressive JPEG's coefficients or a converted copy.
        let decoded = decoder.total_bytes() as usize;
        let beside = (2 * decoded).max(pixels as usize * self.channels);
        let resizing = (self.height + self.height.max(height as usize))
            * self.width.max(width as usize / 8)
            * self.channels;
        let needed = bytes.len() + decoded + beside + resizing;
        let _memory = self.pool.reserve(
            Kind::Prefetch,
            needed,
            format_args!("decoding {width} × {height} pixels"),
        )?;

        let image = DynamicImage::from_decoder(decoder).map_err(|cause| damaged(&cause))?;
        let (values, pixel_type) = match self.channels {
            1 => (gray(image), PixelType::U8),
            3 => (image.into_rgb8().into_raw(), PixelType::U8x3),
            _ => (image.into_rgba8().into_raw(), PixelType::U8x4),
        };
        let source = Image::from_vec_u8(width, height, values, pixel_type)
            .map_err(|cause| damaged(&cause))?;
        let mut resized = Image::new(self.width as u32, self.height as u32, pixel_type);
        let [left, top, width, height] = self.part([width, height].map(f64::from), rng);
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
        let options = options.crop(left, top, width, height);
        resizer.resize(&source, &mut resized, &options).map_err(|cause| damaged(&cause))?;

        match self.channels {
            1 => planes.copy_from_slice(resized.buffer()),
            3 => separate::<3>(resized.buffer(), planes),
            _ => separate::<4>(resized.buffer(), planes),
        }
        if self.flip && rng.fraction_at(3) < 0.5 {
            planes.chunks_exact_mut(self.width).for_each(<[u8]>::reverse);
        }
        Ok(())
    }

    /// The left, top, width and height of what is kept.
    fn part(&self, [width, height]: [f64; 2], rng: Rng) -> [f64; 4] {
        let (area, [across, down]) = match self.crop {
            Crop::None => return [0.0, 0.0, width, height],
            Crop::Center => (1.0, [0.5; 2]),
            Crop::Random => (
                1.0 - rng.fraction_at(0) * (1.0 - self.min_area),
                [1, 2].map(|at| rng.fraction_at(at)),
            ),
        };
        let scale = (width / self.width as f64).min(height / self.height as f64) * area.sqrt();
        let kept =
            [(self.width as f64 * scale).min(width), (self.height as f64 * scale).min(height)];
        [(width - kept[0]) * across, (height - kept[1]) * down, kept[0], kept[1]]
    }

    /// `rows` gives the row that each of `files` is in.
    fn images(&self, files: &ArrayRef, rows: &[usize], arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let files = cast(files, &DataType::Binary)?;
        let image_bytes = self.channels * self.height * self.width;
        let what = format_args!("decoding {} images at once", files.len());
        let _memory = self.pool.reserve(Kind::Prefetch, files.len() * image_bytes, what)?;
        let (mut values, mut resizer) = (vec![0; files.len() * image_bytes], Resizer::new());
        let seeds = arguments
            .last()
            .filter(|_| self.draws())
            .map(|seeds| seeds.as_primitive::<Float64Type>());
        for (at, (file, planes)) in
            files.as_binary::<i32>().iter().zip(values.chunks_exact_mut(image_bytes)).enumerate()
        {
            let (Some(file), row) = (file, rows[at]) else { continue };
            let in_row = at - rows.partition_point(|&earlier| earlier < row);
            let rng = Rng::new(
                "image",
                &[seeds.map_or(0, |seeds| seeds.value(row).to_bits()), in_row as u64],
            );
            let decoded =
                catch_unwind(AssertUnwindSafe(|| self.decode(file, rng, &mut resizer, planes)));
            let decoded =
                decoded.unwrap_or_else(|_| Err(Error::data("its contents contradict each other")));
            decoded.map_err(|error| {
                let name = match self.has_id && arguments[1].is_valid(row) {
                    true => keys::show(&arguments[1], row),
                    false => format!("whose md5 is '{}'", md5(file).unwrap_or_default()),
                };
                let error = error.within(format_args!("the image {name}"));
                match error.kind() {
                    ErrorKind::Data => error.with_help("mend it, or leave its row out with WHERE"),
                    _ => error,
                }
            })?;
        }
        let mut array: ArrayRef = Arc::new(UInt8Array::from(values));
        for (size, nulls) in
            [(self.width, None), (self.height, None), (self.channels, files.nulls().cloned())]
        {
            let item = lists::item(array.data_type().clone());
            array = Arc::new(FixedSizeListArray::try_new(item, size as i32, array, nulls)?);
        }
        Ok(array)
    }
}

/// From pixels of `N` channels to a plane for each.
fn separate<const N: usize>(pixels: &[u8], planes: &mut [u8]) {
    let pixels = pixels.as_chunks::<N>().0;
    for (channel, plane) in planes.chunks_exact_mut(pixels.len()).enumerate() {
        plane.iter_mut().zip(pixels).for_each(|(value, pixel)| *value = pixel[channel]);
    }
}

fn gray(image: DynamicImage) -> Vec<u8> {
    if !image.color().has_color() {
        return image.into_luma8().into_raw();
    }
    let luma = |pixel: &image::Rgb<u8>| {
        let [red, green, blue] = pixel.0.map(u32::from);
        ((299 * red + 587 * green + 114 * blue + 500) / 1000) as u8
    };
    image.into_rgb8().pixels().map(luma).collect()
}

/// As SQL's `md5` gives it, so that the user can find the row.
fn md5(bytes: &[u8]) -> Option<String> {
    use datafusion::common::{DFSchema, ScalarValue};
    use datafusion::logical_expr::{execution_props::ExecutionProps, lit};
    let call = datafusion::functions::crypto::md5()
        .call(vec![lit(ScalarValue::Binary(Some(bytes.into())))]);
    let call =
        crate::query::Exprs::compile(&[call], &DFSchema::empty(), &ExecutionProps::new()).ok()?;
    let one_row = batch_of(DFSchema::empty().inner(), Vec::new(), 1).ok()?;
    arrow::util::display::array_value_to_string(&call.columns(&one_row, 0..).ok()?[0], 0).ok()
}

impl Kernel for DecodeImage {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let leaf = lists::leaf_type(&arguments[0]);
        if !matches!(leaf, DataType::Binary | DataType::FixedSizeBinary(_) | DataType::Null) {
            return Err(Error::spec(format!("it takes a file's bytes, not {leaf}")).with_help(
                "read files with read_files('folder'), or take a struct's field, as in image.bytes",
            ));
        }
        let nest = |inner, size: usize| DataType::FixedSizeList(lists::item(inner), size as i32);
        let image =
            [self.width, self.height, self.channels].into_iter().fold(DataType::UInt8, nest);
        Ok(lists::around(&arguments[0], image))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let mut rows = Vec::new();
        for row in 0..arguments[0].len() {
            rows.extend(std::iter::repeat_n(
                row,
                lists::leaves(&arguments[0].slice(row, 1))?.len(),
            ));
        }
        lists::map(&arguments[0], &mut |files| self.images(files, &rows, arguments))
    }

    fn draws(&self) -> bool {
        self.flip || self.crop == Crop::Random
    }
}
