//! The table of formats, and which of them a set of files is in.

mod blobs;
mod csv;
pub(super) mod delta;
mod ipc;
pub(crate) mod json;
mod lines;
mod npy;
mod parquet;
mod saved_dataset;
mod tokens;
mod webdataset;

use std::collections::BTreeMap;
use std::sync::Arc;

use super::file::SourceFile;
use super::format::{Contents, FormatDefinition, extension};
use super::list::Listed;
use super::text::{Overrides, Sample};
use crate::error::{Error, Result};
use crate::task::CancelToken;
use crate::warning::Warning;

/// The formats of text are tried in this order, and the last takes any.
const FORMATS: &[&FormatDefinition] = &[
    &parquet::FORMAT,
    &ipc::FORMAT,
    &npy::FORMAT,
    &webdataset::FORMAT,
    &tokens::FORMAT,
    &json::FORMAT,
    &csv::FORMAT,
    &lines::FORMAT,
    &blobs::FORMAT,
];

/// The table functions that read files.
pub(crate) fn read_functions() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().map(|format| format.function).chain([delta::FUNCTION])
}

pub(super) fn of_function(name: &str) -> Option<&'static FormatDefinition> {
    FORMATS.iter().copied().find(|format| format.function.eq_ignore_ascii_case(name))
}

fn of_name(name: &str) -> Option<&'static FormatDefinition> {
    let extension = extension(name);
    FORMATS.iter().copied().find(|format| format.extensions.contains(&extension.as_str()))
}

fn of_contents(file: &Arc<SourceFile>, cancel: &CancelToken) -> Result<&'static FormatDefinition> {
    let start = file.open(cancel)?.read(0..file.bytes.min(16), "the start")?;
    let by_magic = FORMATS.iter().find(|format| {
        matches!(
            format.contents,
            Contents::Magic(all) if all.iter().any(|it| start.starts_with(it))
        )
    });
    if let Some(format) = by_magic {
        return Ok(format);
    }
    let (sample, extension) =
        (Sample::take(file, Overrides::default(), cancel)?, extension(&file.name));
    let by_text = FORMATS.iter().copied().find(|format| {
        matches!(format.contents, Contents::Text(looks_like) if looks_like(&sample, &extension))
    });
    by_text.ok_or_else(|| Error::internal("no format takes plain text"))
}

fn detect(listed: &[Listed], cancel: &CancelToken) -> Result<&'static FormatDefinition> {
    let by_name = listed.iter().filter_map(|Listed { file, .. }| {
        of_name(&file.name).map(|format| (format.function, (format, file)))
    });
    let mut by_name = by_name.collect::<BTreeMap<_, _>>().into_values();
    match (by_name.next(), by_name.next()) {
        (Some((format, _)), None) => Ok(format),
        (Some((format, one)), Some((_, other))) => {
            let (extension, function) = (extension(&one.name), format.function);
            Err(Error::spec(format!("{one} and {other} are in different formats")).with_help(
                format!("pick one with a glob such as *.{extension}, or with {function}(…)"),
            ))
        }
        (None, _) => {
            let largest = listed.iter().max_by_key(|it| it.file.bytes).unwrap_or(&listed[0]);
            of_contents(&largest.file, cancel)
        }
    }
}

/// Settles the format, and leaves out empty files and what merely lies in a folder with the data.
pub(super) fn choose(
    asked: Option<&'static FormatDefinition>,
    mut listed: Vec<Listed>,
    cancel: &CancelToken,
) -> Result<(&'static FormatDefinition, Vec<Arc<SourceFile>>)> {
    if let Some(format @ FormatDefinition { contents: Contents::Any, .. }) = asked {
        return Ok((format, listed.into_iter().map(|listed| listed.file).collect()));
    }
    match asked.map(|format| format.function) {
        None | Some("read_arrow") => listed = saved_dataset::data_files(listed, cancel)?,
        // An index is found beside its tokens.
        Some("read_tokens") if listed.iter().any(|it| extension(&it.file.name) != "idx") => {
            listed.retain(|it| extension(&it.file.name) != "idx")
        }
        _ => {}
    }
    let (listed, empty): (Vec<_>, Vec<_>) = listed.into_iter().partition(|it| it.file.bytes > 0);
    if listed.is_empty() {
        return Err(Error::data(format!("{} is empty, so it has no columns", empty[0].file)));
    }
    let format = asked.map_or_else(|| detect(&listed, cancel), Ok)?;

    let has_its_extension = |file: &SourceFile| {
        let extension = extension(&file.name);
        format.extensions.iter().chain(format.shared_extensions).any(|it| *it == extension)
    };
    let goes_by_extension = listed.iter().any(|it| has_its_extension(&it.file));
    let is_data = |Listed { file, named }: &Listed| {
        let own_name = file.name.rsplit('/').next().unwrap_or("").to_ascii_uppercase();
        let is_notice = ["README", "LICENSE", "LICENCE"].iter().any(|it| own_name.starts_with(it));
        *named || (!is_notice && (!goes_by_extension || has_its_extension(file)))
    };
    let (data, others): (Vec<_>, Vec<_>) = listed.into_iter().partition(is_data);
    if let Some(Listed { file, .. }) = others.first() {
        if data.is_empty() {
            return Err(Error::spec(format!("there is no data beside {file}")));
        }
        let more =
            if others.len() > 1 { format!(" and {} more", others.len() - 1) } else { "".into() };
        file.monitor().warn(
            Warning::SkippedFile,
            format_args!("passed over {file}{more}: not named like the data beside it"),
        );
    }
    if let (Some(Listed { file, .. }), Contents::Magic(_)) = (empty.first(), &format.contents) {
        file.monitor()
            .warn(Warning::SkippedFile, format_args!("passed over {file}, which has no bytes"));
    }
    Ok((format, data.into_iter().map(|listed| listed.file).collect()))
}
