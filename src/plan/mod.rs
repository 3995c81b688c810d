//! From a spec to a plan in two halves: what runs once, and what runs on each batch.

mod arrange;
mod bind;
mod catalog;
mod coercion;
mod conversations;
mod cut;
mod defer;
mod dependencies;
mod division;
mod explain;
mod extensions;
mod host;
mod info_fields;
mod inspect;
mod interleave;
mod key;
mod lateral;
mod lineage;
mod needs;
mod optimizer;
mod origin;
mod out_of_fold;
mod outer_types;
mod packing;
mod reuse;
mod scalar_subqueries;
mod serving;
mod special_tokens;
mod tables;
mod text_slices;
mod unnest;
mod views;
mod widths;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::logical_expr::{Expr, ExprSchemable, LogicalPlan, cast};

use crate::batch::{Batcher, Cuts, OutputColumn};
use crate::epoch::Shares;
use crate::error::{Error, Result};
use crate::functions::CallEnvironment;
use crate::functions::fitted::Saved;
use crate::memory::{KIB, Kind, MIB, Pool, Reservation};
use crate::monitor::Monitor;
use crate::query::{Compiler, Exprs, Input, Lowering, PreparedPlan, Relation, Reuse};
use crate::snapshot::{Arrangement, Cache, PackedOnce, Packing, VERSION, cache};
use crate::source::{FileRow, Partitioning, Request};
use crate::spec::{
    Ending, Host, InterleaveCall, NodeBudget, OutputItem, Params, Rewriter, Script, Settings,
    ShareChanges, Shuffle, SpecText, expand_interleave, expand_mixes, expand_samples,
    replace_synonyms, take_ending, take_items,
};
use crate::task::{Driver, TaskContext, Threads};
use crate::value::Value;
use crate::warning::Warning;
use catalog::Catalog;
pub(crate) use extensions::{CallersTable, Extensions, Pins};
pub(crate) use key::{Fingerprint, plan_key};
pub(crate) use needs::NeedNode;
use needs::Needs;
use packing::pack_columns;
pub(crate) use serving::Served;
pub(crate) use views::View;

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
    pub arrangement: Arrangement,
    /// The output column that `bucket_by` names.
    pub bucketed: Option<usize>,
    pub packing: Option<Packing>,
    /// Unless each epoch packs the rows.
    pub packed_once: Option<PackedOnce>,
    /// Those of an interleave, which are stored in place of the whole, and their shares.
    pub views: Vec<View>,
    pub shares: Shares,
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
    pub served: Option<Served>,
    /// For serving: how training read the files that requests stand in for.
    pub request_reader: Option<Request>,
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
        let (mut ending, mut call) = (take_ending(&mut script.query, params)?, None);
        let items = take_items(&mut script.query, params)?;
        let environment = CallEnvironment::new(
            &text.base,
            &context.threads(threads),
            &context.monitor,
            context.tuning,
        );
        let mut catalog = Catalog::new(extensions, environment)?;
        catalog.choice.as_of = settings.as_of;
        catalog.choice.max_errors = settings.on_error.then_some(settings.max_errors);
        if let Some(dir) = &settings.fitted {
            catalog.trained_on = Saved::open(dir, &context.pool)?.tables();
            catalog.shared.loads_fitted = true;
            catalog.shared.grows_fitted = settings.grow_fitted && catalog.request.is_none();
        }
        extensions.paths.iter().try_for_each(|(name, path)| catalog.open_path(name, path))?;
        catalog.settle_named_tables()?;
        let (mut rewriter, mut budget) = (Rewriter::default(), NodeBudget::default());
        let last = script.definitions.len();
        for (index, query) in script.queries_mut().enumerate() {
            replace_synonyms(query, params)?;
            expand_mixes(query, params)?;
            expand_interleave(query, params, &mut call)?;
            catalog.open_tables(query, params)?;
            expand_samples(query, params)?;
            rewriter.rewrite(query, index == last)?;
            catalog.expand_aliases(query, extensions, &mut budget)?;
        }
        // In serving, an interleave is only a view that the input may stand for.
        call.take_if(|_| extensions.request.is_some());
        interleave::check(call.as_ref(), settings, &ending)?;
        ending.shuffled |= call.is_some();
        let (cache, wanted) = (settings.cache(), extensions.pins.format);
        let unbound = cache.filter(|_| wanted != Some(VERSION)).map(|it| (it, script.clone()));
        let bind = |script, catalog: &mut Catalog| {
            // Format 1 stored what a view's late calls gave, and so has another order.
            let defers = catalog.corrects() && wanted != Some(1);
            Self::bound(script, (ending, &items, call.as_ref()), defers, params, settings, catalog)
        };
        let mut plan = bind(script, &mut catalog)?;
        if settings.cache.is_some() {
            plan.queries().try_for_each(|query| inspect::check_versions(query, &catalog.shared))?;
        }
        let (used, own_key) = (params.take_used(), plan.key);
        let seed = plan.is_progressive.then_some(settings.seed);
        let key_in = |key: u128, format: u32| {
            Fingerprint::default()
                .add(format_args!("{:?}", (cache::revised(key), format, seed)))
                .number()
        };
        plan.format = wanted.unwrap_or(VERSION);
        // A state of version 1 belongs to such a snapshot, whatever else the cache has.
        if let Some((cache, script)) = unbound
            && !plan.is_progressive
            && (wanted.is_some() || !cache.holds(VERSION, key_in(own_key, VERSION), context))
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
        plan.views.iter_mut().for_each(|view| view.key = key_in(view.key, plan.format));
        Ok(Self { key: key_in(own_key, plan.format), params: used, ..plan })
    }

    /// `script`'s tables are open in `catalog`. The result has the plan's own key, and no
    /// parameters.
    fn bound(
        mut script: Script,
        (mut ending, items, call): (Ending, &[OutputItem], Option<&InterleaveCall>),
        defers: bool,
        params: &Params,
        settings: &Settings,
        catalog: &mut Catalog,
    ) -> Result<Self> {
        let pool = &Arc::clone(&catalog.shared.threads.pool);
        let mut whole = catalog.bind_script(&mut script, items, params)?;
        catalog.shared.uses_ok.store(info_fields::uses_ok(&whole)?, Ordering::Relaxed);
        let lineages = lineage::LineageTracer::new(&catalog.shared.monitor).columns(&whole);
        let at_query = |error: Error| error.at(script.query_span);

        let mut needs = Needs::find(&whole, catalog, settings)?;
        let mut columns = output_columns(&whole, items);
        columns
            .iter_mut()
            .zip(&lineages)
            .for_each(|(column, lineage)| column.unseen = lineage.unseen);
        whole =
            out_of_fold::add_windows(whole, ending.shuffled && !ending.sorted).map_err(at_query)?;
        let mut options =
            settings.tensor_options(catalog.shared.has_labels, catalog.counts_lengths);
        options.keeps_rows = catalog.keeps_rows;
        let mut served = None;
        if let Some((seen, table)) = catalog.request_tables()? {
            let used =
                Batcher::new(whole.schema().inner(), &columns, &[], &options)?.used_columns();
            let adapted = serving::adapt(whole, &used, (&seen, &table), &catalog.shared.monitor)
                .map_err(at_query)?;
            (whole, served) = (adapted.0, Some(adapted.1));
            (ending.shuffled, ending.sorted) = (false, false);
        }
        let named = arrange::named_outputs(settings, &columns, &mut ending)?;
        // What is packed must be stored token by token.
        let is_packed = settings.pack.is_some();
        let deferred =
            (defers && !is_packed && served.is_none()).then(|| defer::defer(&whole, named));
        if let Some(deferred) = deferred.transpose().map_err(at_query)?.flatten() {
            catalog.note_correction();
            whole = deferred;
        }
        let keeps_keys = ending.shuffled && ending.sorted;
        let stores_constants = is_packed || named[0].is_some();
        let mut cut = cut::cut(whole, keeps_keys, stores_constants).map_err(at_query)?;
        let at_risk = special_tokens::at_risk(&columns, &cut.late, &cut.once)?;
        let outputs = arrange::Outputs { columns: &columns, late: &cut.late, stored: &cut.stored };
        let tagged = outputs.stored_columns(named)?;
        let pack = |length| pack_columns(length, &ending, &cut.stored, &mut columns, &mut cut.late);
        let packing = settings.pack.map(pack).transpose()?;
        let arrangement = arrange::arrangement(&ending, tagged, packing.as_ref(), settings);
        let mut stored = Arc::clone(cut.stored.inner());
        if let Some(packing) = &packing {
            stored = Arc::clone(if arrangement.packs { &packing.rows } else { &packing.sequences });
            cut.stored = Arc::new(Arc::clone(&packing.sequences).try_into()?);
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
        let batcher = Batcher::new(&late.schema, &columns, &at_risk, &options)?;

        let facts = inspect::inspect(&cut.once).map_err(at_query)?;
        facts.check(settings, &ending)?;
        let seed = facts.draws.then_some(settings.seed);
        let mut once = catalog.optimize(cut.once.clone()).map_err(at_query)?;
        while let Some(Served { table, is_row_wise: true }) = &served
            && let fewer = serving::without_unread_joins(once.clone(), table)?
            && fewer.transformed
        {
            once = catalog.optimize(fewer.data).map_err(at_query)?;
        }
        needs.plans().chain([&once]).try_for_each(|plan| catalog.warn_of_changed_types(plan))?;
        let needed = needs.settle(&once, &late_exprs)?;
        let files = catalog
            .shared
            .files
            .iter()
            .map(|(path, hash)| (format!("the hash of '{path}'"), hash.clone()));
        let fitted = needs.loaded_digest()?.map(|hash| (crate::epoch::FITTED.into(), hash));
        let function_files = files.chain(fitted).collect();
        let packs_once = packing.as_ref().filter(|_| !arrangement.packs);
        let (length, sizes) = (packs_once.map(|it| it.length), settings.tuning.order_key());
        let mut how = format!(
            "{:?}",
            (ending.shuffled, ending.sorted, tagged[1], seed, length, needed, sizes)
        );
        // After the rest, so that a snapshot of version 1 is still found by its key.
        if arrangement.weight.is_some() || arrangement.packs {
            how += &arrangement.key();
        }
        if settings.tuning.large_windows != crate::tuning::Tuning::default().large_windows {
            how += &settings.tuning.large_windows.to_string();
        }
        let key = plan_key(&cut.once, &how)?;
        let stored = stored.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let waits_for_all = division::waits_for_all(&facts, &ending, call.is_some());
        let is_progressive = settings.shuffle == Shuffle::Progressive && waits_for_all.is_none();
        let partitioning = division::partitioning(&facts, &ending, settings, is_progressive);
        let (views, shares) = match call {
            Some(call) => (
                View::all_of(&cut.once, call, &format!("{how} {partitioning:?}"), catalog)?,
                ShareChanges::resolve(settings.shares.as_ref(), &call.views)?,
            ),
            None => Default::default(),
        };
        Ok(Self {
            partitioning,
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
            arrangement,
            bucketed: named[1],
            packed_once: packs_once.map(|packing| PackedOnce::new(packing, ending.shuffled)),
            packing,
            views,
            shares,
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
            served,
            request_reader: catalog.request.as_ref().and_then(|it| it.reader.clone()),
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
                 draw in that list, or choose rows anew with sample_by or interleave; if one draw is meant, make it in \
                 CREATE TABLE … AS",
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
    /// functions need must be ready. They are those of `view`, if one is given, and `are_stored`
    /// unless they go straight into batches.
    pub fn run_once(
        &self,
        view: Option<&View>,
        are_stored: bool,
        reuse: Reuse,
        driver: &Driver,
    ) -> Result<Relation> {
        if self.is_uncorrected {
            return Err(Error::state(
                "the snapshot that an earlier release stored is no longer in the cache",
            )
            .with_help("run again, to build it anew"));
        }
        self.cut_tokens.store(0, Ordering::Relaxed);
        let _stage = driver.enter("running the query");
        let once = view.map_or(&self.once, |view| &view.once);
        let mut rows =
            Lowering::new(&self.compiler, driver, self.partitioning, reuse).relation(once)?;
        // The sizes of rows decide their order, and format 1 stored all ids in full.
        let own_widths = || widths::widths(once, self.format > 1);
        rows.widths = view.map_or_else(own_widths, |view| view.widths.clone());
        match (&self.packed_once, &self.packing) {
            (Some(once), _) if self.is_progressive => once.run(rows, true, are_stored, driver),
            (Some(once), _) => once.run(reuse(rows)?, false, are_stored, driver),
            (None, Some(packing)) => Ok(packing.checked(rows)),
            (None, None) => Ok(rows),
        }
    }

    /// Compiles the query to run on requests, which `table` stands for.
    pub fn prepare_serving(&self, table: &Input, driver: &Driver) -> Result<PreparedPlan> {
        let mut lowering = Lowering::new(&self.compiler, driver, self.partitioning, &Ok);
        PreparedPlan::new(&self.once, table, &mut lowering, &self.compiler)
    }

    /// Whether each of its rows is made from one row of a table, and some table has files.
    pub fn has_source_rows(&self) -> bool {
        self.blocking.is_none() && self.tables().any(|(_, table)| !table.files().is_empty())
    }

    /// Whether [`source_rows`](Self::source_rows) may run some of the query.
    pub fn drops_or_adds_rows(&self) -> bool {
        let does = |step: &LogicalPlan| {
            Ok(matches!(step, LogicalPlan::Filter(_) | LogicalPlan::Unnest(_)))
        };
        self.once.exists(does).unwrap_or(true)
    }

    /// The file and row of each of `rows`, of `view` if one is given. Each is a partition and a
    /// number in it, and `counts` are the rows of each partition.
    pub fn source_rows(
        &self,
        view: Option<&View>,
        rows: &[(usize, u64)],
        counts: &[u64],
        threads: &Threads,
        driver: &Driver,
    ) -> Result<Vec<Option<FileRow>>> {
        let once = view.map_or(&self.once, |view| &view.once);
        let mut lowering = Lowering::new(&self.compiler, driver, self.partitioning, &Ok);
        lowering.source_rows(once, rows, Some(counts), threads)
    }

    /// How many rows an epoch has, if that is known without running it.
    pub fn stated_rows(&self) -> Option<u64> {
        let has_all = self.packing.is_none() && self.arrangement.weight.is_none();
        division::stated_rows(&self.once).filter(|_| has_all)
    }

    /// Every optimized query that a build may run.
    pub fn queries(&self) -> impl Iterator<Item = &LogicalPlan> {
        self.needs.plans().chain([&self.once]).chain(self.views.iter().map(|view| &view.once))
    }

    /// What the last run of the query has cut so far.
    pub fn cuts(&self) -> Cuts {
        let (by_pack, is_partial) =
            self.packed_once.as_ref().map_or((0, false), PackedOnce::cut_tokens);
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
        let most_bytes = self.cache_size.filter(|_| self.local_cache.is_none());
        Some(Cache { path: self.cache.clone()?, most_bytes })
    }

    fn tensor_options(
        &self,
        has_labels: bool,
        counts_lengths: bool,
    ) -> crate::batch::TensorOptions<'_> {
        crate::batch::TensorOptions {
            has_labels,
            counts_lengths,
            keeps_rows: false,
            pack: self.pack,
            nulls: self.nulls,
            float: self.float,
            chosen: self.tensors.as_deref(),
            marks_real: self.last == crate::epoch::Last::Pad
                || self.skip_rows.is_some()
                || self.on_error,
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
            return OutputColumn::new(name, item.layout.clone(), item.span);
        }
        let by_name = |exactly| items.iter().find(|item| item.is_column(field.name(), exactly));
        let item =
            if in_step { items.get(index) } else { by_name(true).or_else(|| by_name(false)) };
        match item {
            Some(item) => OutputColumn::new(item.name.clone(), item.layout.clone(), item.span),
            None => OutputColumn::new(field.name().clone(), Default::default(), None),
        }
    };
    fields.iter().enumerate().map(column).collect()
}
