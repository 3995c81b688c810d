//! Checks a folder of fitted state against a spec, and loads it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{Array, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Int64Type, Schema, SchemaRef};
use datafusion::logical_expr::execution_props::ExecutionProps;
use serde_json::value::RawValue;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::manifest::{
    FORMAT, FittedManifest, MANIFEST, SavedState, VERSION, add_to_checksum, file_name,
    is_plain_name,
};
use super::method::FitMethod;
use super::state::{FittedState, Learned};
use super::targets::totals_schema;
use crate::error::{Error, ErrorKind, Result};
use crate::functions::keys::{KeyType, check_units};
use crate::functions::site::LoadedFile;
use crate::memory::Pool;
use crate::query::{Relation, RowWriter};
use crate::rows::batch_of;
use crate::source::{FileTable, Partitioning, Request, RowFilter, SourceContext, Table};
use crate::task::TaskContext;

/// A folder that `save_fitted` wrote.
#[derive(Default)]
pub(crate) struct Saved {
    dir: PathBuf,
    pub(super) entries: BTreeMap<String, SavedState>,
    pub(super) replaced: Vec<String>,
    tables: BTreeMap<String, Vec<[String; 2]>>,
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
        let mut saved = Self { dir: dir.into(), ..Self::default() };
        let manifest: FittedManifest<Box<RawValue>> =
            serde_json::from_slice(&file.bytes).map_err(|cause| saved.damaged(cause))?;
        if manifest.format != FORMAT || !(1..=VERSION).contains(&manifest.version) {
            let FittedManifest { format, version, .. } = manifest;
            return Err(Error::state(format!(
                "the fitted state in {} is version {version} of \"{format}\", and this release reads up to version {VERSION} of \"{FORMAT}\"",
                dir.display()
            ))
            .with_help("use the release that saved it, or fit again with --save-fitted"));
        }
        saved.entries =
            serde_json::from_str(manifest.states.get()).map_err(|cause| saved.damaged(cause))?;
        let FittedManifest { stacks, revision, tables, replaced, .. } = manifest;
        Ok(Self { stacks, revision, tables, replaced, ..saved })
    }

    pub fn has_states(&self) -> bool {
        !self.entries.is_empty()
    }

    /// The columns of the tables of training, by how the spec spells each. Version 1 has none.
    pub fn tables(&self) -> BTreeMap<String, SchemaRef> {
        let field =
            |[name, data_type]: &[String; 2]| Some(Field::new(name, data_type.parse().ok()?, true));
        let table = |(name, columns): (&String, &Vec<_>)| {
            Some((
                name.clone(),
                Arc::new(Schema::new(columns.iter().map(field).collect::<Option<Vec<_>>>()?)),
            ))
        };
        self.tables.iter().filter_map(table).collect()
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

    pub fn has(&self, state: &FittedState) -> bool {
        self.entries.contains_key(&state.name)
    }

    /// A new state beside an unused one may be that one under another name, whose ids would move.
    pub fn check_renamed(&self, states: &[&FittedState]) -> Result<()> {
        for new in states.iter().filter(|state| !self.has(state)) {
            let is_left = |(name, entry): &(&String, &SavedState)| {
                entry.function == new.function() && states.iter().all(|it| it.name != **name)
            };
            if let Some((old, _)) = self.entries.iter().find(is_left) {
                return Err(Error::state(format!("{} is not in {}, which has \"{old}\" that the spec no longer uses", new.label(), self.dir.display()))
                    .with_help(format!("if they are one, pass name => '{old}'; otherwise remove that from the states in {MANIFEST}")));
            }
        }
        Ok(())
    }

    /// Checks that the folder has what `state` needs, and gives a hash of that.
    pub fn check(&self, state: &FittedState, grows: bool) -> Result<String> {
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
        let (then, now) = (&entry.arguments, &state.method.arguments());
        // These only choose which values are added.
        let is_free = |argument: &str| grows && matches!(argument, "min_count" | "max_size");
        if let Some(argument) =
            then.keys().chain(now.keys()).find(|at| then.get(*at) != now.get(*at) && !is_free(at))
        {
            let [then, now] = [then, now]
                .map(|all| all.get(argument).map_or("not set".into(), ToString::to_string));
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
        // The file's name only says what the folder held before.
        let entry =
            &SavedState { file: entry.file.as_ref().map(|_| file_name(name)), ..entry.clone() };
        Ok(format!("{:016x}", xxh3_64(&serde_json::to_vec(entry).map_err(Error::internal)?)))
    }

    fn key_type(&self, name: &str, entry: &SavedState) -> Result<KeyType> {
        let found =
            KeyType::ALL.into_iter().find(|each| Some(each.name()) == entry.value_type.as_deref());
        found
            .ok_or_else(|| self.damaged(format_args!("\"{name}\" has no value_type that is known")))
    }

    /// What was saved for `state`, which has passed [`Self::check`].
    pub fn load(&self, state: &FittedState, context: &TaskContext) -> Result<Learned> {
        let entry = &self.entries[&state.name];
        let number = |raw: &RawValue| raw.get().parse().ok().filter(|n: &f64| n.is_finite());
        let learned = match state.method {
            FitMethod::Standardize | FitMethod::Mean => (|| {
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
            FitMethod::MinMax | FitMethod::Median => {
                let numbers = [&entry.min, &entry.max, &entry.median]
                    .into_iter()
                    .flatten()
                    .map(|raw| number(raw));
                let count = if state.method == FitMethod::MinMax { 2 } else { 1 };
                (numbers.collect::<Option<Vec<_>>>())
                    .filter(|all| [0, count].contains(&all.len()))
                    .map(Learned::Boundaries)
            }
            method => {
                let file = entry.file.as_ref().filter(|file| is_plain_name(file));
                let table =
                    file.map(|file| self.values(state, entry, file, context)).transpose()?;
                table.and_then(|(key_type, rows, len)| {
                    if !matches!(method, FitMethod::TargetEncode { .. }) {
                        return Some(Learned::Vocabulary { key_type, rows, len });
                    }
                    let nulls = (entry.null_count?, number(entry.null_sum.as_ref()?)?);
                    Some(Learned::Targets {
                        key_type,
                        rows,
                        len,
                        mean: number(entry.mean.as_ref()?)?,
                        nulls,
                    })
                })
            }
        };
        learned.ok_or_else(|| {
            self.damaged(format_args!("a field of \"{}\" is missing or wrong", state.name))
        })
    }

    fn values(
        &self,
        state: &FittedState,
        entry: &SavedState,
        file: &str,
        context: &TaskContext,
    ) -> Result<(KeyType, Relation, u64)> {
        let key_type = self.key_type(&state.name, entry)?;
        let request = Request {
            function: Some("read_parquet".into()),
            paths: vec![file.into()],
            options: BTreeMap::new(),
            base: self.dir.clone(),
        };
        let source = SourceContext::of(context);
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
        let width = if matches!(state.method, FitMethod::TargetEncode { .. }) { 3 } else { 2 };
        if !schema
            .fields()
            .iter()
            .map(|field| field.name())
            .eq(&["id", "value", "count", "sum"][..=width])
        {
            return Err(changed);
        }
        let no_filter = RowFilter { conditions: &[], props: &ExecutionProps::new() };
        let scan = table.scan(
            &[0, 1, 2, 3][..=width],
            no_filter,
            Partitioning::Whole { stored_bytes: source.partition_bytes },
        )?;
        let keyed = Arc::new(Schema::new(totals_schema().fields()[..width].to_vec()));
        let mut rows = RowWriter::new(&keyed, context)?;
        let first_id = state.method.first_id().unwrap_or(0);
        let (mut checksum, mut next_id) = (Xxh3::new(), first_id as i64);
        for partition in 0..scan.partitions() {
            for batch in scan.open(partition, &context.cancel)? {
                let batch = batch?;
                let (keys, ids) =
                    (key_type.encode(batch.column(1))?, next_id..next_id + batch.num_rows() as i64);
                next_id = ids.end;
                let own = cast(batch.column(0), &DataType::Int64)?;
                if keys.null_count() > 0
                    || !own.as_primitive::<Int64Type>().iter().eq(ids.map(Some))
                {
                    return Err(changed);
                }
                let columns = [&[Arc::new(keys) as _], &batch.columns()[2..]].concat();
                let batch = batch_of(&keyed, columns, batch.num_rows())?;
                add_to_checksum(&mut checksum, &batch);
                rows.write(&batch)?;
            }
        }
        let checksum = format!("{:016x}", checksum.digest());
        if entry.checksum != Some(checksum) || entry.size != Some(next_id as u64) {
            return Err(changed);
        }
        Ok((key_type, rows.finish()?, next_id as u64 - first_id))
    }
}
