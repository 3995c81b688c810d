//! `decode_image`: images as pixels of one size.

use std::sync::Arc;

use arrow::array::{Array, ArrayData, ArrayRef, AsArray, FixedSizeListArray, make_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};
use bytes::Bytes;
use fast_image_resize::images::{CroppedImage, Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::DynamicImage;

use super::crop::{AxisPart, Crop, FLIP_DRAW};
use super::files::{self, damaged};
use super::image_file::ImageFile;
use crate::error::{Error, Result};
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::lists;
use crate::functions::signature::{Takes, Timing, parameter};
use crate::functions::site::CallSite;
use crate::memory::{Buffer, Kind, Pool, Reservation};
use crate::monitor::Monitor;
use crate::random::Rng;
use crate::task::HelperThreads;
use crate::value::Value;
use crate::warning::Warning;

const MAX_SIDE: i128 = 1 << 14;

pub(in crate::functions) const DEFINITION: Definition = Definition {
    name: "decode_image",
    timing: Timing::Late,
    parameters: &[
        parameter(
            "bytes",
            Takes::Expression,
            "A JPEG, PNG, WebP, BMP, GIF or TIFF file's contents, or lists of them.",
        ),
        parameter("size", Takes::Constant, "`[height, width]`, or one number for both."),
        parameter(
            "mode",
            Takes::Default("'rgb'"),
            "`'rgb'`, `'gray'` or `'rgba'`. `'index'` is for masks: one channel of int32 with the numbers that a gray image or a PNG's palette stores, never scaled or blended.",
        ),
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
            "A random crop's area is uniform from this share of the center crop's to all of it. With `aspect`, it is a share of the whole image.",
        ),
        files::ID,
        parameter(
            "resize",
            Takes::MaybeConstant,
            "Resizes the shorter side to this, and then crops `size` pixels: torchvision's `Resize`, and `CenterCrop` or `RandomCrop`.",
        ),
        parameter(
            "aspect",
            Takes::MaybeConstant,
            "`[least, most]` of a random crop's width over its height, as in torchvision's `RandomResizedCrop`.",
        ),
        parameter(
            "mean",
            Takes::MaybeConstant,
            "One number, or one for each channel. With this or `std`, the result is float32: (value / 255 − mean) / std.",
        ),
        parameter("std", Takes::MaybeConstant, "Likewise."),
        parameter(
            "exif",
            Takes::Default("false"),
            "Turns the image upright by its EXIF orientation first.",
        ),
        parameter(
            "filter",
            Takes::Default("'bilinear'"),
            "`'bilinear'`, `'bicubic'`, `'lanczos'` or `'nearest'`, as in Pillow.",
        ),
        parameter(
            "draw",
            Takes::MaybeConstant,
            "A name. The calls that have it share a row's crop and flip, as do the images of a list. Give them the same `size` and options of the crop.",
        ),
    ],
    about: "The pixels of an image as uint8 `[B, C, H, W]`, resized with an antialiased filter.\n\n\
            As in Pillow, gray is 0.299 R + 0.587 G + 0.114 B, no colour profile is applied, and an animation \
            gives its first frame. Values of 16 bits are divided by 257 and rounded, with a warning, except under \
            `'index'`. A file that is cut short or cannot be decoded is an error. One of over 2^28 pixels, \
            or too large for the memory limit, is refused from its header. [media.md](media.md) has the recipes.",
    example: "SELECT decode_image(bytes, [1, 2], mode => 'gray') AS image
FROM read_files('data/shapes/box/0.png');
-- image: [[[[95, 67]]]]",
    build: |site| Ok(Arc::new(DecodeImage::new(site)?)),
};

struct DecodeImage {
    height: usize,
    width: usize,
    channels: usize,
    values: PixelValues,
    crop: Crop,
    flip: bool,
    exif: bool,
    /// `None` takes the nearest pixel.
    filter: Option<FilterType>,
    /// The images of one row have the same draws.
    shares_draws: bool,
    has_id: bool,
    pool: Arc<Pool>,
    monitor: Monitor,
    helpers: HelperThreads,
}

/// What one thread keeps from image to image.
#[derive(Default)]
struct ImageScratch {
    resizer: Resizer,
    /// The last image's.
    pixels: Vec<u8>,
    /// Before they are normalized.
    planes: Vec<u8>,
    memory: Option<Reservation>,
}

enum PixelValues {
    Bytes,
    /// For each channel, what each byte becomes.
    Normalized(Vec<[f32; 256]>),
    AsStored,
}

/// A list of `count` numbers that pass `test`, or one for all.
fn numbers(
    site: &CallSite,
    name: &str,
    count: usize,
    wanted: &str,
    test: fn(f64) -> bool,
) -> Result<Option<Vec<f64>>> {
    let number = |value: &Value| value.as_float().filter(|&it| it.is_finite() && test(it));
    let read = |value: &Value| match value {
        Value::List(all) if all.len() == count => all.iter().map(number).collect(),
        one => Some(vec![number(one)?; count]),
    };
    site.has(name)
        .then(|| site.get(name, &format!("{wanted}, or a list of {count}"), read))
        .transpose()
}

fn crop_of(site: &CallSite, longer_side: usize) -> Result<Crop> {
    let is_random =
        site.choice("crop", &[("center", Some(false)), ("random", Some(true)), ("none", None)])?;
    let min_area = site.number("min_area", 0.001..=1.0)?;
    let aspect = numbers(site, "aspect", 2, "a ratio above 0", |it| it > 0.0)?;
    let side =
        site.has("resize").then(|| site.count("resize", longer_side as u64..=MAX_SIDE as u64));
    match (is_random, side.transpose()?, aspect.as_deref()) {
        (None, None, None) => Ok(Crop::None),
        (Some(is_random), None, None) => Ok(Crop::OfShape { is_random, min_area }),
        (Some(is_random), Some(side), None) => {
            Ok(Crop::AfterResize { is_random, side: side as usize })
        }
        (Some(true), None, Some(&[a, b])) => {
            Ok(Crop::OfAnyShape { min_area, aspect: [a.min(b), a.max(b)] })
        }
        (_, _, None) => Err(Error::spec("resize comes before a crop, and crop is 'none'")),
        _ => Err(Error::spec("aspect needs crop => 'random', and no resize")),
    }
}

impl DecodeImage {
    fn new(site: &CallSite) -> Result<Self> {
        let side = |side: &Value| side.as_int().filter(|side| (1..=MAX_SIDE).contains(side));
        let wanted = format!("[height, width], each from 1 to {MAX_SIDE}");
        let sides = site.get("size", &wanted, |size| match size {
            Value::List(sides) if sides.len() == 2 => Some([side(&sides[0])?, side(&sides[1])?]),
            both => Some([side(both)?; 2]),
        })?;
        let [height, width] = sides.map(|side| side as usize);
        let modes = [("rgb", Some(3)), ("gray", Some(1)), ("rgba", Some(4)), ("index", None)];
        let mode = site.choice("mode", &modes)?;
        let channels = mode.unwrap_or(1);
        let mean = numbers(site, "mean", channels, "a number", |_| true)?;
        let deviation = numbers(site, "std", channels, "a number above 0", |it| it > 0.0)?;
        let levels = |channel: usize| {
            let of =
                |all: &Option<Vec<f64>>, or| all.as_ref().map_or(or, |all| all[channel] as f32);
            std::array::from_fn(|byte| (byte as f32 / 255.0 - of(&mean, 0.0)) / of(&deviation, 1.0))
        };
        let values = match (mode, mean.is_some() || deviation.is_some()) {
            (Some(_), false) => PixelValues::Bytes,
            (Some(_), true) => PixelValues::Normalized((0..channels).map(levels).collect()),
            (None, false) => PixelValues::AsStored,
            (None, true) => return Err(Error::spec("mode => 'index' takes no mean or std")),
        };
        let filters = [
            ("bilinear", Some(FilterType::Bilinear)),
            ("bicubic", Some(FilterType::CatmullRom)),
            ("lanczos", Some(FilterType::Lanczos3)),
            ("nearest", None),
        ];
        Ok(Self {
            height,
            width,
            channels,
            values,
            crop: crop_of(site, height.max(width))?,
            flip: site.flag("flip")?,
            exif: site.flag("exif")?,
            filter: site.choice("filter", &filters)?,
            shares_draws: site.has("draw") && site.text("draw").map(|_| true)?,
            has_id: site.expressions > 1,
            pool: Arc::clone(&site.shared.threads.pool),
            monitor: site.shared.monitor.clone(),
            helpers: HelperThreads::new(&site.shared.threads),
        })
    }

    fn data_type(&self) -> DataType {
        match self.values {
            PixelValues::Bytes => DataType::UInt8,
            PixelValues::Normalized(_) => DataType::Float32,
            PixelValues::AsStored => DataType::Int32,
        }
    }

    /// Writes the planes of one image.
    fn decode(
        &self,
        bytes: &[u8],
        rng: Rng,
        scratch: &mut ImageScratch,
        out: &mut [u8],
    ) -> Result<()> {
        let (file, as_stored) =
            (ImageFile::open(bytes)?, matches!(self.values, PixelValues::AsStored));
        let resizing = (2 * self.height + self.height.max(file.height as usize))
            * self.width.max(file.width as usize / 8)
            * self.channels;
        let memory = scratch.memory.get_or_insert_with(|| self.pool.nothing(Kind::Prefetch));
        file.cover(if as_stored { 4 } else { self.channels }, resizing, memory)?;
        if file.has_deep_values() && !as_stored {
            self.monitor.warn(
                Warning::ImageDepth,
                "decode_image scales images of 16 bits down to 8, so a mask's classes or a depth's \
                 steps merge, and values below 129 become 0; mode => 'index' keeps them",
            );
        }
        let image = file.decode(as_stored, self.exif, std::mem::take(&mut scratch.pixels))?;
        let parts =
            self.crop.parts([image.width(), image.height()], [self.width, self.height], rng);
        let (size, ImageScratch { resizer, pixels, planes, .. }) =
            ([image.width(), image.height()], scratch);
        match (&self.values, image) {
            (PixelValues::Bytes, image) => *pixels = self.fill_bytes(image, parts, resizer, out)?,
            (PixelValues::Normalized(levels), image) => {
                let plane = self.height * self.width;
                planes.resize(self.channels * plane, 0);
                *pixels = self.fill_bytes(image, parts, resizer, planes)?;
                let floats = bytemuck::cast_slice_mut::<u8, f32>(out).chunks_mut(plane);
                for ((floats, bytes), levels) in floats.zip(planes.chunks(plane)).zip(levels) {
                    floats
                        .iter_mut()
                        .zip(bytes)
                        .for_each(|(it, &byte)| *it = levels[usize::from(byte)]);
                }
            }
            (PixelValues::AsStored, DynamicImage::ImageLuma16(values)) => {
                self.fill_nearest::<_, i32>(&values, size, parts, bytemuck::cast_slice_mut(out))
            }
            (PixelValues::AsStored, image) => {
                let values = image.into_luma8();
                self.fill_nearest::<_, i32>(&values, size, parts, bytemuck::cast_slice_mut(out))
            }
        }
        match self.values {
            _ if !self.flip || rng.fraction_at(FLIP_DRAW) >= 0.5 => {}
            PixelValues::Bytes => mirror::<u8>(out, self.width),
            _ => mirror::<u32>(out, self.width),
        }
        Ok(())
    }

    /// Gives back the image's pixels, to be reused.
    fn fill_bytes(
        &self,
        image: DynamicImage,
        parts: [AxisPart; 2],
        resizer: &mut Resizer,
        planes: &mut [u8],
    ) -> Result<Vec<u8>> {
        let size = [image.width(), image.height()];
        let (values, pixel_type) = match self.channels {
            1 => (gray(image), PixelType::U8),
            3 => (image.into_rgb8().into_raw(), PixelType::U8x3),
            _ => (image.into_rgba8().into_raw(), PixelType::U8x4),
        };
        let Some(filter) = self.filter else {
            self.fill_nearest(&values, size, parts, planes);
            return Ok(values);
        };
        let source = ImageRef::new(size[0], size[1], &values, pixel_type).map_err(damaged)?;
        let mut resized = Image::new(self.width as u32, self.height as u32, pixel_type);
        let ([left, width], [top, height]) =
            (parts[0].shown(self.width), parts[1].shown(self.height));
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
        let (part, [left, top]) = match self.crop.cuts_first() {
            true => ([left, top, width, height].map(|it| it as u32), [0.0; 2]),
            false => ([0, 0, size[0], size[1]], [left, top]),
        };
        let source =
            CroppedImage::new(&source, part[0], part[1], part[2], part[3]).map_err(damaged)?;
        if filter == FilterType::Bilinear {
            resizer
                .resize(&source, &mut resized, &options.crop(left, top, width, height))
                .map_err(damaged)?;
        } else {
            // These overshoot, and are clipped after each axis. Pillow takes the width first.
            let mut narrowed = Image::new(self.width as u32, part[3], pixel_type);
            let across = options.crop(left, 0.0, width, part[3].into());
            resizer.resize(&source, &mut narrowed, &across).map_err(damaged)?;
            let down = options.crop(0.0, top, self.width as f64, height);
            resizer.resize(&narrowed, &mut resized, &down).map_err(damaged)?;
        }
        match self.channels {
            1 => planes.copy_from_slice(resized.buffer()),
            3 => separate::<3>(resized.buffer(), planes),
            _ => separate::<4>(resized.buffer(), planes),
        }
        Ok(values)
    }

    fn fill_nearest<S: Copy, T: From<S>>(
        &self,
        values: &[S],
        size: [u32; 2],
        parts: [AxisPart; 2],
        planes: &mut [T],
    ) {
        let (columns, lines) =
            (parts[0].nearest(self.width, size[0]), parts[1].nearest(self.height, size[1]));
        let lines =
            (0..self.channels).flat_map(|channel| lines.iter().map(move |&it| (channel, it)));
        for ((channel, line), filled) in lines.zip(planes.chunks_exact_mut(self.width)) {
            let line = &values[line * size[0] as usize * self.channels + channel..];
            filled
                .iter_mut()
                .zip(&columns)
                .for_each(|(it, x)| *it = line[x * self.channels].into());
        }
    }

    /// `rows` gives the row that each of `files` is in.
    fn images(&self, files: &ArrayRef, rows: &[usize], arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let (files, count) =
            (cast(files, &DataType::Binary)?, self.channels * self.height * self.width);
        let image_bytes = count * self.data_type().primitive_width().unwrap_or(1);
        let what = format_args!("decoding {} images at once", files.len());
        let mut values = Buffer::new(&self.pool, Kind::Prefetch, files.len() * image_bytes, what)?;
        let seeds =
            arguments.last().filter(|_| self.draws()).map(|it| it.as_primitive::<Float64Type>());
        let images = files.as_binary::<i32>().iter().zip(values.chunks_exact_mut(image_bytes));
        let mut images = Vec::from_iter(images.enumerate());
        self.helpers.for_each(&mut images, |&mut (at, (file, ref mut out)), scratch| {
            let (Some(file), row) = (file, rows[at]) else {
                out.fill(0);
                return Ok(());
            };
            let in_row =
                if self.shares_draws { 0 } else { at - rows.partition_point(|&it| it < row) };
            let rng =
                Rng::new("image", &[seeds.map_or(0, |it| it.value(row).to_bits()), in_row as u64]);
            let id = self.has_id.then(|| (&arguments[1], row));
            files::guarded(|| self.decode(file, rng, scratch, out))
                .map_err(|error| files::in_file(error, "image", file, id))
        })?;
        // The caller counts what a function gives.
        let values = Bytes::from_owner(values.uncounted()?).into();
        let data = ArrayData::builder(self.data_type()).len(files.len() * count).add_buffer(values);
        let mut array = make_array(data.align_buffers(true).build()?);
        for (size, nulls) in
            [(self.width, None), (self.height, None), (self.channels, files.nulls().cloned())]
        {
            let item = lists::item(array.data_type().clone());
            array = Arc::new(FixedSizeListArray::try_new(item, size as i32, array, nulls)?);
        }
        Ok(array)
    }
}

fn mirror<T: bytemuck::Pod>(planes: &mut [u8], width: usize) {
    bytemuck::cast_slice_mut::<u8, T>(planes).chunks_exact_mut(width).for_each(<[T]>::reverse);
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

impl Kernel for DecodeImage {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        files::check_bytes(&arguments[0])?;
        let nest = |inner, size: usize| DataType::FixedSizeList(lists::item(inner), size as i32);
        let image =
            [self.width, self.height, self.channels].into_iter().fold(self.data_type(), nest);
        Ok(lists::around(&arguments[0], image))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let rows = files::rows_of_files(&arguments[0])?;
        lists::map(&arguments[0], &mut |files| self.images(files, &rows, arguments))
    }

    fn draws(&self) -> bool {
        self.flip || self.crop.draws()
    }
}
