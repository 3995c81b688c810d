//! Fitted state as a folder of JSON and Parquet. `docs/fitted.md` describes the format.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Array, AsArray, BinaryArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type, Schema};
use datafusion::logical_expr::execution_props::ExecutionProps;
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::state::{FitMethod, FittedState, Learned};
use crate::error::{Error, ErrorKind, Result};
use crate::functions::keys::{KeyType, check_units};
use crate::functions::site::LoadedFile;
use crate::memory::{Kind, MIB, Pool};
use crate::query::{Relation, RowWriter};
use crate::rows::{batch_of, schema_of};
use crate::source::{FileTable, Partitioning, Request, RowFilter, SourceContext, Table};
use crate::task::TaskContext;

const MANIFEST: &str = "fitted.json";
const FORMAT: &str = "sql-loader-fitted";
const VERSION: u32 = 1;
const ROW_GROUP_BYTES: usize = 4 * MIB;

#[derive(Deserialize, Serialize)]
struct FittedManifest<States> {
    format: String,
    version: u32,
    /// The revision of results that it was learned under.
    #[serde(default)]
    revision: u32,
    /// The columns that each `stack(COLUMNS(…))` stood for, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    stacks: Vec<Vec<String>>,
    states: States,
}

/// Floats stay text until they are parsed here, since serde_json may miss the last bit.
#[derive(Default, Deserialize, Serialize)]
struct SavedState {
    function: String,
    #[serde(default)]
    arguments: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    value_type: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time_unit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    checksum: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mean: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    deviation: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    boundaries: Option<Vec<Box<RawValue>>>,
}

fn arguments(method: FitMethod) -> BTreeMap<String, u64> {
    let given = match method {
        FitMethod::Categorify { min_count, max_size } => {
            vec![("min_count", Some(min_count)), ("max_size", max_size)]
        }
        FitMethod::QuantileBucket { n } => vec![("n", Some(n))],
        FitMethod::LabelEncode | FitMethod::Standardize => Vec::new(),
    };
    given.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect()
}

fn add_to_checksum(checksum: &mut Xxh3, keys: &BinaryArray) {
    for key in keys.iter().flatten() {
        checksum.update(&(key.len() as u64).to_le_bytes());
        checksum.update(key);
    }
}

/// Writes what `states` have learned. Each file appears whole, and the manifest last.
pub(crate) fn save(
    dir: &Path,
    states: &[Arc<FittedState>],
    stacks: &[Vec<String>],
    revision: u32,
    context: &TaskContext,
) -> Result<()> {
    let _stage = context.monitor.enter("saving fitted state");
    let raw = |number: &f64| serde_json::value::to_raw_value(number).ok();
    let mut entries = BTreeMap::new();
    for state in states {
        let mut entry = SavedState {
            function: state.method.function().into(),
            arguments: arguments(state.method),
            size: state.size(),
            time_unit: state.time_unit.get().map(|unit| (*unit).into()),
            ..SavedState::default()
        };
        match state.learned()? {
            Learned::Vocabulary { key_type, rows, .. } => {
                let (file, first_id) = (file_name(&state.name), state.method.first_id());
                let checksum = write_whole(dir, &file, |out| {
                    write_vocabulary(out, rows, *key_type, first_id.unwrap_or(0), context)
                })?;
                entry.value_type = Some(key_type.name().into());
                (entry.file, entry.checksum) = (Some(file), Some(checksum));
            }
            Learned::Moments { count, mean, deviation } => {
                (entry.count, entry.mean, entry.deviation) =
                    (Some(*count), raw(mean), raw(deviation));
            }
            Learned::Boundaries(boundaries) => {
                entry.boundaries = boundaries.iter().map(raw).collect()
            }
        }
        entries.insert(&state.name, entry);
    }
    let manifest = FittedManifest {
        format: FORMAT.into(),
        version: VERSION,
        revision,
        stacks: stacks.into(),
        states: entries,
    };
    let text = serde_json::to_string_pretty(&manifest).map_err(Error::internal)?;
    write_whole(dir, MANIFEST, |out| writeln!(out, "{text}").map_err(unwritable))
}

/// Stays inside the folder, and apart from any other name even where letter case is ignored.
fn file_name(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_');
    const MAX_STEM: usize = 100;
    let mut stem = utf8_percent_encode(name, ESCAPED).to_string().to_lowercase().replace('%', "-");
    stem.truncate(MAX_STEM);
    // Readers of a folder skip a name that starts with an underscore.
    match stem == name && !stem.starts_with('_') {
        true => format!("{stem}.parquet"),
        false => format!("x{stem}-{:016x}.parquet", xxh3_64(name.as_bytes())),
    }
}

fn unwritable(cause: impl std::fmt::Display) -> Error {
    Error::io("save the fitted state", cause.to_string())
        .with_help("name a writable folder with --save-fitted")
}

fn write_whole<T>(
    dir: &Path,
    name: &str,
    write: impl FnOnce(&mut std::fs::File) -> Result<T>,
) -> Result<T> {
    use std::os::unix::fs::PermissionsExt;
    let in_dir = |cause| unwritable(format_args!("{}: {cause}", dir.display()));
    std::fs::create_dir_all(dir).map_err(in_dir)?;
    let readable = std::fs::Permissions::from_mode(0o666);
    let mut file =
        tempfile::Builder::new().permissions(readable).tempfile_in(dir).map_err(in_dir)?;
    let written = write(file.as_file_mut())?;
    file.as_file().sync_all().map_err(in_dir)?;
    file.persist(dir.join(name)).map_err(|failure| in_dir(failure.error))?;
    Ok(written)
}

fn write_vocabulary(
    out: &mut std::fs::File,
    rows: &Relation,
    key_type: KeyType,
    first_id: u64,
    context: &TaskContext,
) -> Result<String> {
    let _memory = context.pool.reserve(Kind::Query, 3 * ROW_GROUP_BYTES, "saving a vocabulary")?;
    let fields =
        [("id", DataType::Int64), ("value", key_type.data_type()), ("count", DataType::Int64)];
    let fields = fields.map(|(name, data_type)| Field::new(name, data_type, false));
    let schema = Arc::new(Schema::new(fields.to_vec()));
    let options = WriterProperties::builder()
        .set_dictionary_enabled(false)
        .set_compression(Compression::SNAPPY)
        .build();
    let mut writer =
        ArrowWriter::try_new(out, Arc::clone(&schema), Some(options)).map_err(unwritable)?;
    let (mut checksum, mut ids) = (Xxh3::new(), first_id as i64..);
    rows.read_all(context, |batch| {
        let keys = batch.column(0).as_binary::<i32>();
        add_to_checksum(&mut checksum, keys);
        let ids = Int64Array::from_iter_values(ids.by_ref().take(keys.len()));
        let columns = vec![Arc::new(ids) as _, key_type.decode(keys)?, Arc::clone(batch.column(1))];
        writer.write(&batch_of(&schema, columns, keys.len())?).map_err(unwritable)?;
        if writer.in_progress_size() > ROW_GROUP_BYTES {
            writer.flush().map_err(unwritable)?;
        }
        Ok(())
    })?;
    writer.close().map_err(unwritable)?;
    Ok(format!("{:016x}", checksum.digest()))
}

/// A folder that [`save`] wrote.
pub(crate) struct Saved {
    dir: PathBuf,
    entries: BTreeMap<String, SavedState>,
    stacks: Vec<Vec<String>>,
    pub revision: u32,
}

impl Saved {
    pub fn open(dir: &Path, pool: &Arc<Pool>) -> Result<Self> {
        let file =
            LoadedFile::read(&dir.join(MANIFEST), pool).map_err(|error| match error.kind() {
                ErrorKind::Spec => {
                    error.with_help("set fitted to a folder that --save-fitted wrote")
                }
                _ => error,
            })?;
        let mut saved =
            Self { dir: dir.into(), entries: BTreeMap::new(), stacks: Vec::new(), revision: 0 };
        let manifest: FittedManifest<Box<RawValue>> =
            serde_json::from_slice(&file.bytes).map_err(|cause| saved.damaged(cause))?;
        if (manifest.format.as_str(), manifest.version) != (FORMAT, VERSION) {
            let FittedManifest { format, version, .. } = manifest;
            return Err(Error::state(format!(
                "the fitted state in {} is version {version} of \"{format}\", and this release reads version {VERSION} of \"{FORMAT}\"",
                dir.display()
            ))
            .with_help("use the release that saved it, or fit again with --save-fitted"));
        }
        saved.entries =
            serde_json::from_str(manifest.states.get()).map_err(|cause| saved.damaged(cause))?;
        Ok(Self { stacks: manifest.stacks, revision: manifest.revision, ..saved })
    }

    /// Refuses columns that would now take each other's places in a tensor.
    pub fn check_stacks(&self, stacks: &[Vec<String>]) -> Result<()> {
        for now in stacks.iter().filter(|now| !self.stacks.contains(now)) {
            let is_reordered =
                |then: &&Vec<String>| BTreeSet::from_iter(*then) == BTreeSet::from_iter(now);
            if let Some(then) = self.stacks.iter().find(is_reordered) {
                let (dir, then, now) = (self.dir.display(), then.join(", "), now.join(", "));
                return Err(Error::state(format!("the fitted state in {dir} was saved with columns stacked in the order {then}, and they now come as {now}"))
                    .with_help("select them in the earlier order in a subquery, or name them in stack"));
            }
        }
        Ok(())
    }

    fn damaged(&self, cause: impl std::fmt::Display) -> Error {
        Error::state(format!("the fitted state in {} is damaged: {cause}", self.dir.display()))
            .with_help("copy the whole folder again, or fit again with --save-fitted")
    }

    /// Checks that the folder has what `state` needs, and gives a hash of that.
    pub fn check(&self, state: &FittedState) -> Result<String> {
        let name = &state.name;
        let differs = |difference: String| {
            let dir = self.dir.display();
            Error::state(format!("the fitted state in {dir} does not match the spec: {difference}"))
                .with_help("use the spec that it was saved from, or fit again with --save-fitted")
        };
        let entry = self.entries.get(name).ok_or_else(|| {
            differs(format!("it has no state \"{name}\"")).suggest(name, self.entries.keys())
        })?;
        let (then, now) = (&entry.function, state.method.function());
        if then != now {
            return Err(differs(format!(
                "\"{name}\" was fitted by {then}, and is now used by {now}"
            )));
        }
        let (then, now) = (&entry.arguments, &arguments(state.method));
        if let Some(argument) =
            then.keys().chain(now.keys()).find(|at| then.get(*at) != now.get(*at))
        {
            let [then, now] =
                [then, now].map(|all| all.get(argument).map_or("not set".into(), u64::to_string));
            return Err(differs(format!("{argument} of \"{name}\" was {then}, and is now {now}")));
        }
        let saved_state = format_args!("\"{name}\" in {}", self.dir.display());
        check_units(saved_state, entry.time_unit.as_deref(), state.time_unit.get().copied())
            .map_err(|error| error.with_kind(ErrorKind::State))?;
        if let Some(first_id) = state.method.first_id() {
            let (then, now) = (self.key_type(name, entry)?, state.key_type());
            // An empty vocabulary's type may be only a reader's guess.
            if !then.meets(now) && entry.size > Some(first_id) {
                let (then, now) = (then.name(), now.name());
                return Err(differs(format!(
                    "\"{name}\" was fitted on {then} values, and is now given {now}"
                )));
            }
        }
        Ok(format!("{:016x}", xxh3_64(&serde_json::to_vec(entry).map_err(Error::internal)?)))
    }

    fn key_type(&self, name: &str, entry: &SavedState) -> Result<KeyType> {
        let found =
            KeyType::ALL.into_iter().find(|each| Some(each.name()) == entry.value_type.as_deref());
        found
            .ok_or_else(|| self.damaged(format_args!("\"{name}\" has no value_type that is known")))
    }

    /// Gives `state`, which has passed [`Self::check`], what was saved.
    pub fn load(&self, state: &FittedState, context: &TaskContext) -> Result<()> {
        let entry = &self.entries[&state.name];
        let number = |raw: &RawValue| raw.get().parse().ok().filter(|n: &f64| n.is_finite());
        let learned = match state.method {
            FitMethod::Standardize => (|| {
                Some(Learned::Moments {
                    count: entry.count?,
                    mean: number(entry.mean.as_ref()?)?,
                    deviation: number(entry.deviation.as_ref()?).filter(|it| *it >= 0.0)?,
                })
            })(),
            FitMethod::QuantileBucket { n } => (entry.boundaries.as_ref())
                .and_then(|all| all.iter().map(|raw| number(raw)).collect::<Option<Vec<_>>>())
                .filter(|all| all.is_sorted() && [0, n - 1].contains(&(all.len() as u64)))
                .map(Learned::Boundaries),
            _ => match entry.file.as_ref().filter(|file| !file.contains(['/', ':', '*'])) {
                Some(file) => Some(self.vocabulary(state, entry, file, context)?),
                None => None,
            },
        };
        let wrong =
            || self.damaged(format_args!("a field of \"{}\" is missing or wrong", state.name));
        state.set_learned(learned.ok_or_else(wrong)?);
        Ok(())
    }

    fn vocabulary(
        &self,
        state: &FittedState,
        entry: &SavedState,
        file: &str,
        context: &TaskContext,
    ) -> Result<Learned> {
        let key_type = self.key_type(&state.name, entry)?;
        let request = Request {
            function: Some("read_parquet".into()),
            paths: vec![file.into()],
            options: BTreeMap::new(),
            base: self.dir.clone(),
        };
        let source = SourceContext {
            pool: Arc::clone(&context.pool),
            monitor: context.monitor.clone(),
            partition_bytes: context.tuning.partition_bytes,
            choice: Default::default(),
        };
        let table =
            FileTable::open(&request, &source, &context.threads(1)).map_err(|error| match error
                .kind()
            {
                ErrorKind::Spec | ErrorKind::Data => self.damaged(error.message()),
                _ => error,
            })?;
        let changed =
            self.damaged(format_args!("{file} is not the file that {MANIFEST} describes"));
        let schema = table.schema();
        if !schema.fields().iter().map(|field| field.name()).eq(["id", "value", "count"]) {
            return Err(changed);
        }
        let no_filter = RowFilter { conditions: &[], props: &ExecutionProps::new() };
        let scan = table.scan(
            &[0, 1, 2],
            no_filter,
            Partitioning::Whole { stored_bytes: source.partition_bytes },
        )?;
        let keyed = schema_of([
            ("key", DataType::Binary),
            ("count", DataType::Int64),
            ("id", DataType::Int64),
        ]);
        let mut rows = RowWriter::new(&keyed, context)?;
        for partition in 0..scan.partitions() {
            for batch in scan.open(partition, &context.cancel)? {
                let batch = batch?;
                let keys = Arc::new(key_type.encode(batch.column(1))?);
                let [id, count] = [0, 2].map(|column| cast(batch.column(column), &DataType::Int64));
                rows.write(&batch_of(&keyed, vec![keys, count?, id?], batch.num_rows())?)?;
            }
        }
        let rows = rows.finish()?;
        let first_id = state.method.first_id().unwrap_or(0);
        let (mut checksum, mut next_id) = (Xxh3::new(), first_id as i64);
        rows.read_all(context, |batch| {
            add_to_checksum(&mut checksum, batch.column(0).as_binary());
            let ids = next_id..next_id + batch.num_rows() as i64;
            next_id = ids.end;
            let in_turn = batch.column(2).as_primitive::<Int64Type>().iter().eq(ids.map(Some));
            if in_turn && batch.column(0).null_count() == 0 { Ok(()) } else { Err(changed.clone()) }
        })?;
        let checksum = format!("{:016x}", checksum.digest());
        if entry.checksum != Some(checksum) || entry.size != Some(next_id as u64) {
            return Err(changed);
        }
        Ok(Learned::Vocabulary {
            key_type,
            rows: rows.select(vec![0, 1])?,
            len: next_id as u64 - first_id,
        })
    }
}
