//! `image_info` and `audio_info`: what a file's header says, and whether all of it decodes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::array::{Array, ArrayRef, AsArray, StructArray, new_empty_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};
use datafusion::common::ScalarValue;

use super::files;
use super::image_file::ImageFile;
use crate::error::{ErrorKind, Result};
use crate::functions::definition::Definition;
use crate::functions::kernel::Kernel;
use crate::functions::lists;
use crate::functions::signature::{Parameter, Takes, Timing, parameter};
use crate::functions::site::CallSite;
use crate::memory::{Kind, Pool};

/// The last field, and the only one that needs more than the header.
pub(crate) const OK: &str = "ok";
const BYTES: &[Parameter] =
    &[parameter("bytes", Takes::Expression, "A file's contents, or lists of them.")];

pub(in crate::functions) const IMAGE: Definition = Definition {
    name: "image_info",
    timing: Timing::Once,
    parameters: BYTES,
    about: "A struct of an image's `width`, `height`, `channels` and `format`, and `ok`: whether all of it decodes.\n\n\
            The sizes are those in the header, before any EXIF rotation, and are null if that cannot be read. The pixels are \
            decoded only if the spec uses `ok`, or the struct as a whole.",
    example: "SELECT image_info(bytes).width AS width FROM read_files('data/shapes/box/0.png')
WHERE image_info(bytes).ok;
-- width: [32]",
    build: |site| {
        let numbers = ["width", "height", "channels"].map(|name| (name, DataType::Int64));
        Ok(Info::kernel(site, &numbers, of_image))
    },
};

#[cfg(feature = "audio")]
pub(in crate::functions) const AUDIO: Definition = Definition {
    name: "audio_info",
    timing: Timing::Once,
    parameters: BYTES,
    about: "A struct of a clip's `seconds`, `samples` in each channel, `rate`, `channels` and `format`, and `ok`: whether all \
            of it decodes.\n\nThe others are null if the header cannot be read. The samples are decoded only if the spec uses \
            `ok` or the struct as a whole, or the header does not count them.",
    example: "SELECT audio_info(bytes).rate AS rate FROM read_files('data/speech/0.wav');
-- rate: [8000]",
    build: |site| {
        let [samples, rate, channels] =
            ["samples", "rate", "channels"].map(|it| (it, DataType::Int64));
        Ok(Info::kernel(site, &[("seconds", DataType::Float64), samples, rate, channels], of_audio))
    },
};

/// Adds the fields before `ok`, and then decodes the file if it is asked to.
type Inspect = fn(&[u8], bool, &Arc<Pool>, &mut Vec<ScalarValue>) -> Result<()>;

fn of_image(
    bytes: &[u8],
    decodes: bool,
    pool: &Arc<Pool>,
    fields: &mut Vec<ScalarValue>,
) -> Result<()> {
    let file = ImageFile::open(bytes)?;
    fields.extend(
        [file.width, file.height, file.color.channel_count().into()].map(|it| i64::from(it).into()),
    );
    fields.push(file.format.to_mime_type().trim_start_matches("image/").into());
    if decodes {
        let mut memory = pool.nothing(Kind::Prefetch);
        file.cover(0, 0, &mut memory)?;
        file.decode(false, false, Vec::new())?;
    }
    Ok(())
}

#[cfg(feature = "audio")]
fn of_audio(
    bytes: &[u8],
    decodes: bool,
    _: &Arc<Pool>,
    fields: &mut Vec<ScalarValue>,
) -> Result<()> {
    let clip = super::clip::Clip::open(bytes)?;
    let (stated, rate, channels, format) = (clip.frames, clip.rate, clip.channels, clip.format);
    let decoded =
        (decodes || stated.is_none()).then(|| files::guarded(|| clip.decode(u64::MAX, |_| Ok(()))));
    let frames = stated.or(decoded.clone().and_then(Result::ok));
    fields.push(frames.map(|frames| frames as f64 / f64::from(rate)).into());
    fields.push(frames.map(|frames| frames as i64).into());
    fields.extend([i64::from(rate).into(), (channels as i64).into(), format.into()]);
    decoded.transpose().map(drop)
}

struct Info {
    fields: Fields,
    inspect: Inspect,
    /// Shared by all calls of the spec. Without it, `ok` is null.
    decodes: Arc<AtomicBool>,
    pool: Arc<Pool>,
}

impl Info {
    fn kernel(site: &CallSite, numbers: &[(&str, DataType)], inspect: Inspect) -> Arc<dyn Kernel> {
        let fields =
            numbers.iter().cloned().chain([("format", DataType::Utf8), (OK, DataType::Boolean)]);
        Arc::new(Self {
            fields: fields.map(|(name, data_type)| Field::new(name, data_type, true)).collect(),
            inspect,
            decodes: Arc::clone(&site.shared.uses_ok),
            pool: Arc::clone(&site.shared.threads.pool),
        })
    }

    fn of_files(&self, files: &ArrayRef) -> Result<ArrayRef> {
        let (files, decodes) =
            (cast(files, &DataType::Binary)?, self.decodes.load(Ordering::Relaxed));
        if files.is_empty() {
            return Ok(new_empty_array(&DataType::Struct(self.fields.clone())));
        }
        let nulls = self.fields.iter().map(|field| ScalarValue::try_from(field.data_type()));
        let nulls = nulls.collect::<Result<Vec<_>, _>>()?;
        let mut columns = vec![Vec::new(); nulls.len()];
        for file in files.as_binary::<i32>() {
            let mut row = Vec::new();
            let inspect =
                |file| files::guarded(|| (self.inspect)(file, decodes, &self.pool, &mut row));
            let is_ok = match file.map(inspect) {
                Some(Err(error)) if error.kind() != ErrorKind::Data => return Err(error),
                outcome => outcome.is_some_and(|it| it.is_ok()),
            };
            row.extend_from_slice(&nulls[row.len()..nulls.len() - 1]);
            row.push(decodes.then_some(is_ok).into());
            columns.iter_mut().zip(row).for_each(|(column, value)| column.push(value));
        }
        let columns =
            columns.into_iter().map(ScalarValue::iter_to_array).collect::<Result<_, _>>()?;
        Ok(Arc::new(StructArray::try_new(self.fields.clone(), columns, None)?))
    }
}

impl Kernel for Info {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        files::check_bytes(&arguments[0])?;
        Ok(lists::around(&arguments[0], DataType::Struct(self.fields.clone())))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        lists::map(&arguments[0], &mut |files| self.of_files(files))
    }
}
