//! From a spec to a plan in two halves: what runs once, and what runs on each batch.

mod bind;
mod catalog;
mod coercion;
mod conversations;
mod cut;
mod dependencies;
mod division;
mod explain;
mod extensions;
mod host;
mod inspect;
mod key;
mod lineage;
mod needs;
mod optimizer;
mod origin;
mod outer_types;
mod packing;
mod reuse;
mod special_tokens;
mod unnest;
mod widths;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, cast};

use crate::batch::{Batcher, Cuts, OutputColumn};
use crate::error::{Error, Result};
use crate::functions::CallEnvironment;
use crate::memory::{KIB, Kind, MIB, Pool, Reservation};
use crate::monitor::Monitor;
use crate::query::{Compiler, Exprs, Input, Lowering, Relation, Reuse};
use crate::snapshot::{Cache, Packing, VERSION, cache};
use crate::source::Partitioning;
use crate::spec::{
    Ending, OutputItem, Params, Rewriter, Script, Settings, Shuffle, SpecText, expand_mixes,
    expand_samples, take_ending, take_items,
};
use crate::task::{Driver, TaskContext};
use crate::value::Value;
use crate::warning::Warning;
use catalog::Catalog;
pub(crate) use extensions::{CallersTable, Extensions, Pins};
pub(crate) use key::{Fingerprint, plan_key};
use needs::Needs;
pub(crate) use needs::{NeedNode, text_digest};
use packing::pack_columns;

pub(crate) struct Plan {
    /// Gives the stored columns, and after them the keys of `ORDER BY keys, random()`.
    once: LogicalPlan,
    pub compiler: Compiler,
    pub stored: SchemaRef,
    /// From the stored columns to the query's own.
    pub late: Exprs,
    late_exprs: Vec<Expr>,
    pub batcher: Batcher,
    pub ending: Ending,
    /// The output column that `bucket_by` names, and the stored list that gives its lengths.
    pub bucket: Option<(usize, usize)>,
    packing: Option<Packing>,
    cut_tokens: Arc<AtomicU64>,
    pub needs: Needs,
    /// Hashes of what the functions read besides tables, by what a message calls each.
    pub function_files: BTreeMap<String, String>,
    pub inputs: Vec<Arc<Input>>,
    /// What SQL leaves open in this spec.
    notes: Vec<String>,
    /// What the columns that the cut has named hold.
    definitions: HashMap<String, Expr>,
    repeats_draw: bool,
    /// A function of the once-only half that differs from run to run.
    changing: Option<String>,
    /// Equal for plans whose once-only halves give the same rows from the same files.
    pub key: u128,
    /// That of a snapshot of version 1, which the cache has and which is to be read.
    pub earlier_key: Option<u128>,
    /// The revision of results that its rows have.
    pub revision: u32,
    /// The version of the format whose order they have.
    pub format: u32,
    partitioning: Partitioning,
    /// The first step that needs more than one row at a time, and the first that is no join.
    pub blocking: Option<&'static str>,
    pub blocking_besides_joins: Option<&'static str>,
    /// Why no batch can come until all rows are stored, whatever the shuffle.
    pub waits_for_all: Option<String>,
    /// Its snapshot is read while it is built.
    pub is_progressive: bool,
    /// It reads the spec as revision 0 did, only to open that snapshot.
    is_uncorrected: bool,
    pub spec_digest: u64,
    pub params: BTreeMap<String, Value>,
    _memory: Reservation,
}

impl Plan {
    pub fn new(
        mut script: Script,
        text: &SpecText,
        params: &Params,
        settings: &Settings,
        extensions: &Extensions,
        context: &TaskContext,
        threads: usize,
    ) -> Result<Self> {
        let ending = take_ending(&mut script.query, params)?;
        let items = take_items(&mut script.query, params)?;
        let environment = CallEnvironment::new(
            &text.base,
            &context.threads(threads),
            &context.monitor,
            context.tuning,
        );
        let mut catalog = Catalog::new(extensions, environment)?;
        catalog.choice.as_of = settings.as_of;
        let mut rewriter = Rewriter::default();
        let last = script.definitions.len();
        for (index, query) in script.queries_mut().enumerate() {
            expand_mixes(query, params)?;
            catalog.open_tables(query, params)?;
            expand_samples(query, params)?;
            rewriter.rewrite(query, index == last)?;
        }
        let (cache, wanted) = (settings.cache(), extensions.pins.format);
        let unbound = cache.filter(|_| wanted != Some(VERSION)).map(|it| (it, script.clone()));
        let bind = |script, catalog: &mut _| {
            Self::bound(script, (ending, &items), params, settings, catalog)
        };
        let mut plan = bind(script, &mut catalog)?;
        let (used, own_key) = (params.take_used(), plan.key);
        let seed = plan.is_progressive.then_some(settings.seed);
        let key_in = |format: u32| {
            Fingerprint::default()
                .add(format_args!("{:?}", (cache::revised(own_key), format, seed)))
                .number()
        };
        plan.format = wanted.unwrap_or(VERSION);
        // A state of version 1 belongs to such a snapshot, whatever else the cache has.
        if let Some((cache, script)) = unbound
            && !plan.is_progressive
            && (wanted.is_some() || !cache.holds(VERSION, key_in(VERSION), context))
        {
            let uncorrected = catalog.uncorrected(extensions);
            let first = uncorrected.and_then(|mut catalog| bind(script, &mut catalog).ok());
            let first = first.filter(|first| first.key != own_key);
            let first_key = first.as_ref().map_or(own_key, |first| first.key);
            if let Some((key, revision)) = cache.find_earlier(own_key, first_key, context) {
                if let Some(first) = first.filter(|_| revision == 0) {
                    plan = Self { is_uncorrected: true, ..first };
                }
                (plan.earlier_key, plan.revision, plan.format) = (Some(key), revision, 1);
            }
        }
        if plan.format == 1 && settings.shuffle != Shuffle::Streaming {
            plan.partitioning =
                Partitioning::Whole { stored_bytes: settings.tuning.partition_bytes };
        }
        Ok(Self { key: key_in(plan.format), params: used, ..plan })
    }

    /// `script`'s tables are open in `catalog`. The result has the plan's own key, and no
    /// parameters.
    fn bound(
        mut script: Script,
        (mut ending, items): (Ending, &[OutputItem]),
        params: &Params,
        settings: &Settings,
        catalog: &mut Catalog,
    ) -> Result<Self> {
        let pool = &Arc::clone(&catalog.shared.threads.pool);
        let whole = catalog.bind_script(&mut script, items, params)?;
        let lineages = lineage::LineageTracer::new(&catalog.shared.monitor).columns(&whole);
        let at_query = |error: Error| error.at(script.query_span);

        let mut needs = Needs::find(&whole, catalog, settings)?;
        let mut columns = output_columns(&whole, items);
        let mut cut = cut::cut(whole, ending.shuffled && ending.sorted).map_err(at_query)?;
        let at_risk = special_tokens::at_risk(&columns, &cut.late, &cut.once)?;
        let pack = |length| pack_columns(length, &ending, &cut.stored, &mut columns, &mut cut.late);
        let packing = settings.pack.map(pack).transpose()?;
        if let Some(packing) = &packing {
            cut.stored = Arc::new(Arc::clone(&packing.stored).try_into()?);
        }
        let definitions = cut.definitions();
        for (late, _) in cut.late.iter_mut().zip(lineages).filter(|(_, lineage)| lineage.is_whole())
        {
            let whole = lineage::as_whole(&late.get_type(&cut.stored)?);
            whole.into_iter().for_each(|whole| *late = cast(late.clone(), whole));
        }
        let late_exprs = catalog.simplify(cut.late, &cut.stored).map_err(at_query)?;
        let props = catalog.props();
        let late = Exprs::compile(&late_exprs, &cut.stored, &props).map_err(at_query)?.within(pool);
        let options = settings.tensor_options(catalog.shared.has_labels, catalog.counts_lengths);
        let batcher = Batcher::new(&late.schema, &columns, &at_risk, &options)?;
        let bucket = settings
            .bucket_by
            .as_deref()
            .map(|name| bucket_columns(name, &columns, &late_exprs, &cut.stored, &ending));
        // Bucketing picks rows from all over, so there is no source order left to keep.
        ending.shuffled |= bucket.is_some();

        let facts = inspect::inspect(&cut.once).map_err(at_query)?;
        facts.check(settings, &ending)?;
        let bucket = bucket.transpose()?;
        let seed = facts.draws.then_some(settings.seed);
        let once = catalog.optimize(cut.once.clone()).map_err(at_query)?;
        let needed = needs.settle(&once, &late_exprs)?;
        let files = catalog
            .shared
            .files
            .iter()
            .map(|(path, hash)| (format!("the hash of '{path}'"), hash.clone()));
        let fitted = needs.loaded_digest().map(|hash| (crate::epoch::FITTED.into(), hash));
        let function_files = files.chain(fitted).collect();
        let key = plan_key(
            &cut.once,
            &format!(
                "{:?}",
                (
                    ending.shuffled,
                    ending.sorted,
                    bucket.map(|(_, stored)| stored),
                    seed,
                    settings.pack,
                    needed,
                    settings.tuning.order_key()
                )
            ),
        )?;
        let stored =
            cut.stored.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let waits_for_all = division::waits_for_all(&facts, &ending);
        let is_progressive = settings.shuffle == Shuffle::Progressive && waits_for_all.is_none();
        Ok(Self {
            partitioning: division::partitioning(&facts, &ending, settings, is_progressive),
            blocking: facts.blocking,
            blocking_besides_joins: facts.blocking_besides_joins,
            waits_for_all,
            is_progressive,
            earlier_key: None,
            format: VERSION,
            _memory: reserve_for(&once, late_exprs.len(), pool)?,
            repeats_draw: inspect::repeats_draw(&once)?,
            once,
            compiler: Compiler { props, seed: settings.seed, pool: Arc::clone(pool) },
            stored: Arc::new(arrow::datatypes::Schema::new(stored.collect::<Vec<_>>())),
            late,
            late_exprs,
            batcher,
            ending,
            bucket,
            packing,
            cut_tokens: Arc::clone(&catalog.shared.cut_tokens),
            needs,
            function_files,
            inputs: catalog.inputs(),
            notes: facts.notes,
            definitions,
            changing: facts.changing,
            key,
            revision: cache::REVISION,
            is_uncorrected: false,
            spec_digest: script.digest,
            params: BTreeMap::new(),
        })
    }

    /// For a run with more than the first epoch.
    pub fn warn_of_fixed_draw(&self, monitor: &Monitor) {
        if self.repeats_draw {
            monitor.warn(
                Warning::FixedDraw,
                "the query draws at random before its final select list, so every epoch repeats one draw; \
                 draw in that list, or if one draw is meant, make it in CREATE TABLE … AS",
            );
        }
    }

    /// For a run whose rows come from a cache.
    pub fn warn_of_cached_time(&self, monitor: &Monitor) {
        if let Some(function) = &self.changing {
            monitor.warn(Warning::CachedTime, format_args!(
                "{function}() has the value that it had when the cache was built; to choose it, pass it as a parameter"
            ));
        }
    }

    /// Runs the joins, aggregates and sorts, and gives the rows that are left to stream. What their
    /// functions need must be ready.
    pub fn run_once(&self, reuse: Reuse, driver: &Driver) -> Result<Relation> {
        if self.is_uncorrected {
            return Err(Error::state(
                "the snapshot that an earlier release stored is no longer in the cache",
            )
            .with_help("run again, to build it anew"));
        }
        self.cut_tokens.store(0, Ordering::Relaxed);
        let _stage = driver.enter("running the query");
        let mut rows =
            Lowering::new(&self.compiler, driver, self.partitioning, reuse).relation(&self.once)?;
        rows.widths = widths::widths(&self.once);
        match &self.packing {
            Some(packing) if self.is_progressive => packing.run(rows, true, driver),
            Some(packing) => packing.run(reuse(rows)?, false, driver),
            None => Ok(rows),
        }
    }

    /// How many rows it gives, if that is known without running it.
    pub fn stated_rows(&self) -> Option<u64> {
        division::stated_rows(&self.once).filter(|_| self.packing.is_none())
    }

    /// Every optimized query that a build may run.
    pub fn queries(&self) -> impl Iterator<Item = &LogicalPlan> {
        self.needs.plans().chain([&self.once])
    }

    /// What the last run of the query has cut so far.
    pub fn cuts(&self) -> Cuts {
        let (by_pack, is_partial) = self.packing.as_ref().map_or((0, false), Packing::cut_tokens);
        Cuts { by_pack, by_max_length: self.cut_tokens.load(Ordering::Relaxed), is_partial }
    }
}

/// The budget's room for the program covers a plan of some hundred columns, and not of thousands.
fn reserve_for(once: &LogicalPlan, outputs: usize, pool: &Arc<Pool>) -> Result<Reservation> {
    const COLUMN_BYTES: usize = 2 * KIB;
    const COVERED_BYTES: usize = 4 * MIB;
    let mut columns = 2 * outputs;
    once.apply_with_subqueries(|step| {
        // The other steps share their input's schema.
        if matches!(step, LogicalPlan::Projection(_) | LogicalPlan::Aggregate(_)) {
            columns += step.schema().fields().len();
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let bytes = (columns * COLUMN_BYTES).saturating_sub(COVERED_BYTES);
    pool.reserve(Kind::Query, bytes, "the query's plan")
}

impl Settings {
    pub fn cache(&self) -> Option<Cache> {
        Some(Cache { path: self.cache.clone()?, most_bytes: self.cache_size })
    }

    fn tensor_options(
        &self,
        has_labels: bool,
        counts_lengths: bool,
    ) -> crate::batch::TensorOptions<'_> {
        crate::batch::TensorOptions {
            has_labels,
            counts_lengths,
            pack: self.pack,
            nulls: self.nulls,
            float: self.float,
            chosen: self.tensors.as_deref(),
            marks_real: self.last == crate::epoch::Last::Pad,
        }
    }
}

fn output_columns(plan: &LogicalPlan, items: &[OutputItem]) -> Vec<OutputColumn> {
    let fields = plan.schema().fields();
    // With no wildcard, the items are the columns.
    let in_step = items.len() == fields.len();
    let column = |(index, field): (usize, &arrow::datatypes::FieldRef)| {
        let mut several = items.iter().filter(|item| item.is_several);
        if let Some((item, name)) =
            several.find_map(|item| Some((item, item.name_of(field.name())?)))
        {
            return OutputColumn { name, layout: item.layout.clone(), span: item.span };
        }
        let by_name = |exactly| items.iter().find(|item| item.is_column(field.name(), exactly));
        let item =
            if in_step { items.get(index) } else { by_name(true).or_else(|| by_name(false)) };
        match item {
            Some(item) => OutputColumn {
                name: item.name.clone(),
                layout: item.layout.clone(),
                span: item.span,
            },
            None => {
                OutputColumn { name: field.name().clone(), layout: Default::default(), span: None }
            }
        }
    };
    fields.iter().enumerate().map(column).collect()
}

fn bucket_columns(
    name: &str,
    columns: &[OutputColumn],
    late: &[Expr],
    stored: &datafusion::common::DFSchema,
    ending: &Ending,
) -> Result<(usize, usize)> {
    if ending.sorted || ending.limit.is_some() || ending.offset > 0 {
        return Err(Error::setting("bucket_by chooses the order of rows, so the query cannot also sort them or limit a shuffle")
            .with_help("end the query with ORDER BY random() alone; a LIMIT can go in a subquery"));
    }
    let exact = columns.iter().position(|column| column.name == name);
    let output = exact
        .or_else(|| columns.iter().position(|column| column.name.eq_ignore_ascii_case(name)))
        .ok_or_else(|| {
            Error::setting(format!(
                "bucket_by names \"{name}\", which is not a column of the query"
            ))
            .suggest(name, columns.iter().map(|column| &column.name))
        })?;
    let read = late[output]
        .column_refs()
        .into_iter()
        .filter_map(|column| stored.maybe_index_of_column(column));
    let list = read.filter(|&index| has_length(stored.field(index).data_type())).min().ok_or_else(
        || {
            Error::setting(format!("bucket_by needs a list, and \"{name}\" is not one"))
                .at(columns[output].span)
        },
    )?;
    Ok((output, list))
}

fn has_length(data_type: &DataType) -> bool {
    match data_type {
        DataType::List(_) | DataType::LargeList(_) => true,
        DataType::Struct(fields) => {
            fields.first().is_some_and(|field| has_length(field.data_type()))
        }
        _ => false,
    }
}
