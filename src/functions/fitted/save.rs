//! Saves fitted state so that, whenever the process is killed, the folder has the old or the new.
//!
//! No file of the old state is touched, and the manifest is replaced last.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{AsArray, Int64Array};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

use super::manifest::{
    FORMAT, FittedManifest, MANIFEST, SavedState, VERSION, add_to_checksum, file_name,
    is_plain_name,
};
use super::method::FitMethod;
use super::saved::Saved;
use super::state::{FittedState, Learned};
use crate::error::{Error, Result};
use crate::functions::keys::KeyType;
use crate::memory::{Kind, MIB};
use crate::query::Relation;
use crate::rows::batch_of;
use crate::task::TaskContext;

const ROW_GROUP_BYTES: usize = 4 * MIB;

/// What a spec read, beside the values that it learned from.
#[derive(Clone)]
pub(crate) struct TrainedOn {
    /// The columns that each `stack(COLUMNS(…))` stood for.
    pub stacks: Vec<Vec<String>>,
    /// By how the spec spells each.
    pub tables: BTreeMap<String, SchemaRef>,
}

/// If it `keeps_others`, the folder's states of other names stay.
pub(crate) fn save(
    dir: &Path,
    states: &[Arc<FittedState>],
    trained_on: &TrainedOn,
    revision: u32,
    keeps_others: bool,
    context: &TaskContext,
) -> Result<()> {
    let _stage = context.monitor.enter("saving fitted state");
    std::fs::create_dir_all(dir).map_err(|cause| unwritable_in(dir, cause))?;
    let (old, before_old) =
        Saved::open(dir, &context.pool).map(|it| (it.entries, it.replaced)).unwrap_or_default();
    let mut entries = if keeps_others { old.clone() } else { BTreeMap::new() };
    for state in states {
        let mut entry = entry_of(state)?;
        if let Some((key_type, rows, len)) = state.learned()?.table() {
            let first_id = state.method.first_id().unwrap_or(0);
            let (written, checksum) =
                write_hidden(dir, |out| write_values(out, rows, key_type, first_id, context))?;
            let own = old.get(&state.name);
            let file = match own.and_then(|own| {
                Some((own.file.clone().filter(|it| is_plain_name(it))?, own.checksum.as_ref()?))
            }) {
                None => file_name(&state.name),
                Some((file, same)) if *same == checksum => file,
                Some(_) => {
                    file_name(&state.name).replace(".parquet", &format!("-{checksum}.parquet"))
                }
            };
            written
                .persist(dir.join(&file))
                .map_err(|failure| unwritable_in(dir, failure.error))?;
            (entry.size, entry.value_type) = (Some(first_id + len), Some(key_type.name().into()));
            (entry.file, entry.checksum) = (Some(file), Some(checksum));
        }
        entries.insert(state.name.clone(), entry);
    }
    let is_unused = |file: &String| {
        is_plain_name(file) && entries.values().all(|it| it.file.as_ref() != Some(file))
    };
    let replaced: Vec<_> = old.into_values().filter_map(|it| it.file).filter(is_unused).collect();
    let before_old = before_old.into_iter().filter(is_unused).collect();
    // When several ranks save the same state, the later ones replace nothing.
    let (replaced, removed) =
        if replaced.is_empty() { (before_old, Vec::new()) } else { (replaced, before_old) };
    let columns = |schema: &SchemaRef| {
        schema.fields().iter().map(|it| [it.name().clone(), it.data_type().to_string()]).collect()
    };
    let tables =
        trained_on.tables.iter().map(|(name, schema)| (name.clone(), columns(schema))).collect();
    let (format, stacks) = (FORMAT.into(), trained_on.stacks.clone());
    let manifest = FittedManifest {
        format,
        version: VERSION,
        revision,
        stacks,
        tables,
        replaced,
        states: entries,
    };
    let text = serde_json::to_string_pretty(&manifest).map_err(Error::internal)?;
    let (written, ()) = write_hidden(dir, |out| writeln!(out, "{text}").map_err(unwritable))?;
    // So that after a loss of power too, the files are there if the manifest is.
    let _ = std::fs::File::open(dir).and_then(|folder| folder.sync_all());
    written.persist(dir.join(MANIFEST)).map_err(|failure| unwritable_in(dir, failure.error))?;
    removed.iter().for_each(|file: &String| _ = std::fs::remove_file(dir.join(file)));
    Ok(())
}

/// All but what it says of its file.
fn entry_of(state: &FittedState) -> Result<SavedState> {
    let raw = |number: &f64| serde_json::value::to_raw_value(number).ok();
    let mut entry = SavedState {
        function: state.method.function().into(),
        arguments: state.method.arguments(),
        size: state.size(),
        time_unit: state.time_unit.get().map(|unit| (*unit).into()),
        ..SavedState::default()
    };
    match (state.learned()?, state.method) {
        (Learned::Vocabulary { .. }, _) => {}
        (Learned::Moments { count, mean, deviation }, _) => {
            (entry.count, entry.mean, entry.deviation) = (Some(*count), raw(mean), raw(deviation));
        }
        (Learned::Targets { mean, nulls, .. }, _) => {
            (entry.mean, entry.null_count, entry.null_sum) =
                (raw(mean), Some(nulls.0), raw(&nulls.1));
        }
        (Learned::Boundaries(ends), FitMethod::MinMax) => {
            (entry.min, entry.max) = (ends.first().and_then(raw), ends.last().and_then(raw));
        }
        (Learned::Boundaries(median), FitMethod::Median) => {
            entry.median = median.first().and_then(raw)
        }
        (Learned::Boundaries(boundaries), _) => {
            entry.boundaries = boundaries.iter().map(raw).collect()
        }
    }
    Ok(entry)
}

fn unwritable(cause: impl std::fmt::Display) -> Error {
    Error::io("save the fitted state", cause.to_string())
        .with_help("name a writable folder with --save-fitted")
}

fn unwritable_in(dir: &Path, cause: std::io::Error) -> Error {
    unwritable(format_args!("{}: {cause}", dir.display()))
}

fn write_hidden<T>(
    dir: &Path,
    write: impl FnOnce(&mut std::fs::File) -> Result<T>,
) -> Result<(NamedTempFile, T)> {
    use std::os::unix::fs::PermissionsExt;
    let readable = std::fs::Permissions::from_mode(0o666);
    let mut file = tempfile::Builder::new()
        .permissions(readable)
        .tempfile_in(dir)
        .map_err(|cause| unwritable_in(dir, cause))?;
    let written = write(file.as_file_mut())?;
    file.as_file().sync_all().map_err(|cause| unwritable_in(dir, cause))?;
    Ok((file, written))
}

/// Gives their checksum.
fn write_values(
    out: &mut std::fs::File,
    rows: &Relation,
    key_type: KeyType,
    first_id: u64,
    context: &TaskContext,
) -> Result<String> {
    let _memory = context.pool.reserve(Kind::Query, 3 * ROW_GROUP_BYTES, "saving a vocabulary")?;
    let fields = [
        ("id", DataType::Int64),
        ("value", key_type.data_type()),
        ("count", DataType::Int64),
        ("sum", DataType::Float64),
    ];
    let fields = fields.map(|(name, data_type)| Field::new(name, data_type, false));
    let schema = Arc::new(Schema::new(fields[..=rows.schema.fields().len()].to_vec()));
    let options = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_compression(Compression::SNAPPY)
        .build();
    let mut writer =
        ArrowWriter::try_new(out, Arc::clone(&schema), Some(options)).map_err(unwritable)?;
    let (mut checksum, mut ids) = (Xxh3::new(), first_id as i64..);
    rows.read_all(context, |batch| {
        let (keys, len) = (batch.column(0).as_binary::<i32>(), batch.num_rows());
        add_to_checksum(&mut checksum, &batch);
        let ids = Int64Array::from_iter_values(ids.by_ref().take(len));
        let columns =
            [&[Arc::new(ids) as _, key_type.decode(keys)?], &batch.columns()[1..]].concat();
        writer.write(&batch_of(&schema, columns, len)?).map_err(unwritable)?;
        if writer.in_progress_size() > ROW_GROUP_BYTES {
            writer.flush().map_err(unwritable)?;
        }
        Ok(())
    })?;
    writer.close().map_err(unwritable)?;
    Ok(format!("{:016x}", checksum.digest()))
}
