//! From a spec to a plan in two halves: what runs once, and what runs on each batch.

mod bind;
mod catalog;
mod cut;
mod explain;
mod host;
mod identity;
mod inspect;
mod needs;
mod pack;
mod widths;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::{Expr, LogicalPlan};

use crate::batch::{Batcher, Column};
use crate::error::{Error, Result};
use crate::functions::Shared;
use crate::query::{Exprs, Input, Lowering, Relation};
use crate::source::Cut;
use crate::spec::{
    Ending, Item, Params, Rewriter, Script, Settings, Shuffle, Text, expand_mixes, expand_samples,
    take_ending, take_items,
};
use crate::value::Value;
use crate::work::Work;
use catalog::Catalog;
pub(crate) use catalog::Extensions;
use needs::Needs;
pub(crate) use needs::Purpose;
use pack::Packing;

pub(crate) struct Plan {
    /// Gives the stored columns, and after them the keys of `ORDER BY keys, random()`.
    once: LogicalPlan,
    props: ExecutionProps,
    pub stored: SchemaRef,
    /// From the stored columns to the query's own.
    pub late: Exprs,
    late_exprs: Vec<Expr>,
    pub batcher: Batcher,
    pub ending: Ending,
    /// The output column that `bucket_by` names, and the stored list that gives its lengths.
    pub bucket: Option<(usize, usize)>,
    packing: Option<Packing>,
    pub needs: Needs,
    /// Hashes of what the functions read besides tables, by what a message calls each.
    pub function_files: BTreeMap<String, String>,
    pub inputs: Vec<Arc<Input>>,
    /// What SQL leaves open in this spec.
    notes: Vec<String>,
    /// Equal for plans whose once-only halves give the same rows from the same files.
    pub key: u128,
    pub spec_digest: u64,
    pub params: BTreeMap<String, Value>,
}

impl Plan {
    pub fn new(
        mut script: Script,
        text: &Text,
        params: &Params,
        settings: &Settings,
        extensions: &Extensions,
        work: &Work,
    ) -> Result<Self> {
        let mut ending = take_ending(&mut script.query, params)?;
        let items = take_items(&mut script.query, params)?;
        let mut catalog = Catalog::new(extensions, Shared::new(&text.base, work));
        let mut rewriter = Rewriter::default();
        let last = script.definitions.len();
        for (index, query) in script.queries_mut().enumerate() {
            expand_mixes(query, params)?;
            catalog.open_tables(query, params, &text.base, work)?;
            expand_samples(query, params)?;
            rewriter.rewrite(query, index == last)?;
        }
        let whole = catalog.bind_script(&mut script, &items, params)?;
        let at_query = |error: Error| error.at(script.query_span);

        let mut needs = Needs::find(&whole, &catalog, settings, &text.name, work)?;
        let mut columns = output_columns(&whole, &items);
        let mut cut = cut::cut(whole, ending.shuffled && ending.sorted).map_err(at_query)?;
        let pack = |length| Packing::new(length, &ending, &cut.stored, &mut columns, &mut cut.late);
        let packing = settings.pack.map(pack).transpose()?;
        packing.iter().for_each(|packing| cut.stored = Arc::clone(&packing.stored));
        let late_exprs = catalog.simplify(cut.late, &cut.stored).map_err(at_query)?;
        let props = catalog.props();
        let late = Exprs::compile(&late_exprs, &cut.stored, &props).map_err(at_query)?;
        let options = settings.tensor_options(catalog.shared.has_labels, extensions.counts_lengths);
        let batcher = Batcher::new(&late.schema, &columns, &options)?;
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
        let fitted =
            needs.loaded_digest().map(|hash| ("the hash of the fitted state".into(), hash));
        let function_files = files.chain(fitted).collect();
        let key = identity::key(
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
        Ok(Self {
            once,
            props,
            stored: Arc::new(arrow::datatypes::Schema::new(stored.collect::<Vec<_>>())),
            late,
            late_exprs,
            batcher,
            ending,
            bucket,
            packing,
            needs,
            function_files,
            inputs: catalog.into_inputs(),
            notes: facts.notes,
            key,
            spec_digest: script.digest,
            params: params.take_used(),
        })
    }

    /// Runs the joins, aggregates and sorts, and gives the rows that are left to stream.
    pub fn run_once(&self, settings: &Settings, work: &Work) -> Result<Relation> {
        let cut = match settings.shuffle {
            Shuffle::Streaming => {
                Cut::Slices { decoded_bytes: (work.tuning.run_bytes / 16).max(1) }
            }
            Shuffle::Global => Cut::Whole { stored_bytes: work.tuning.piece_bytes },
        };
        self.needs.provide(Purpose::Query, work)?;
        let _stage = work.monitor.enter("running the query");
        let mut rows = Lowering::new(work, &self.props, settings.seed, cut).relation(&self.once)?;
        rows.widths = widths::widths(&self.once);
        match &self.packing {
            Some(packing) => packing.run(rows, work),
            None => Ok(rows),
        }
    }
}

impl Settings {
    fn tensor_options(&self, has_labels: bool, counts_lengths: bool) -> crate::batch::Options<'_> {
        crate::batch::Options {
            has_labels,
            counts_lengths,
            nulls: self.nulls,
            float: self.float,
            chosen: self.tensors.as_deref(),
            marks_real: self.last == crate::epoch::Last::Pad,
        }
    }
}

fn output_columns(plan: &LogicalPlan, items: &[Item]) -> Vec<Column> {
    let fields = plan.schema().fields();
    // With no wildcard, the items are the columns.
    let in_step = items.len() == fields.len();
    let column = |(index, field): (usize, &arrow::datatypes::FieldRef)| {
        let mut several = items.iter().filter(|item| item.is_several);
        if let Some((item, name)) =
            several.find_map(|item| Some((item, item.name_of(field.name())?)))
        {
            return Column { name, layout: item.layout.clone(), span: item.span };
        }
        let by_name = |exactly| items.iter().find(|item| item.is_column(field.name(), exactly));
        let item =
            if in_step { items.get(index) } else { by_name(true).or_else(|| by_name(false)) };
        match item {
            Some(item) => {
                Column { name: item.name.clone(), layout: item.layout.clone(), span: item.span }
            }
            None => Column { name: field.name().clone(), layout: Default::default(), span: None },
        }
    };
    fields.iter().enumerate().map(column).collect()
}

fn bucket_columns(
    name: &str,
    columns: &[Column],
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
