//! The tables and functions that a spec can name, and DataFusion's analyzer and optimizer.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow::datatypes::{DataType, SchemaRef};
use datafusion::common::alias::AliasGenerator;
use datafusion::common::{DFSchemaRef, TableReference};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::execution_props::ExecutionProps;
use datafusion::logical_expr::planner::{ContextProvider, ExprPlanner, RelationPlanner};
use datafusion::logical_expr::registry::{FunctionRegistry, MemoryFunctionRegistry};
use datafusion::logical_expr::{
    AggregateUDF, EmptyRelation, Expr, HigherOrderUDF, LogicalPlan, Projection, ScalarUDF,
    TableSource, WindowUDF,
};
use datafusion::optimizer::{Analyzer, OptimizerConfig};
use sqlparser::ast::Query;

use super::dependencies::HideKeys;
use super::extensions::Extensions;
use super::text_slices::TextSlices;
use super::{coercion, optimizer, out_of_fold, outer_types, scalar_subqueries};
use crate::error::{Error, Result};
use crate::functions::{self, CallEnvironment};
use crate::query::{Input, InputKind};
use crate::source::{FileChoice, Inspections, KeptFiles, Request};
use crate::spec::{AliasExpander, Host, NodeBudget};

pub(super) struct Catalog {
    pub tables: BTreeMap<String, Arc<Input>>,
    /// The files and the caller's tables, in the order that they were named.
    pub(super) inputs: Vec<Arc<Input>>,
    /// The columns of each of those, by how the spec spells it, and what they were in training.
    pub columns: BTreeMap<String, SchemaRef>,
    pub trained_on: BTreeMap<String, SchemaRef>,
    pub request: Option<RequestTable>,
    pub keeps_rows: bool,
    pub shared: CallEnvironment,
    pub counts_lengths: bool,
    pub choice: FileChoice,
    pub inspections: Inspections,
    /// For each table of files that is still to be opened.
    pub(super) kept_files: std::vec::IntoIter<Option<KeptFiles>>,
    pub scalars: HashMap<String, Arc<ScalarUDF>>,
    higher_order: HashMap<String, Arc<HigherOrderUDF>>,
    aggregates: HashMap<String, Arc<AggregateUDF>>,
    windows: HashMap<String, Arc<WindowUDF>>,
    planners: Vec<Arc<dyn ExprPlanner>>,
    /// `None` where the spec is read as revision 0 read it.
    pub hide_keys: Option<Arc<HideKeys>>,
    relation_planners: Vec<Arc<dyn RelationPlanner>>,
    pub has_corrected: AtomicBool,
    /// A view is being planned, whose plan is analyzed again within each query that reads it.
    pub is_in_view: bool,
    options: Arc<ConfigOptions>,
    started: chrono::DateTime<chrono::Utc>,
    aliases: Arc<AliasGenerator>,
    /// Where the optimizer looks up the aggregates that it rewrites into.
    registry: MemoryFunctionRegistry,
}

/// Each function under its name and its aliases. A later one replaces an earlier.
macro_rules! by_name {
    ($($functions:expr),*) => {
        std::iter::empty()$(.chain($functions))*
            .flat_map(|function: Arc<_>| {
                let aliases = function.aliases().iter().cloned();
                let names: Vec<String> = aliases.chain([function.name().into()]).collect();
                names.into_iter().map(move |name| (name.to_lowercase(), Arc::clone(&function)))
            })
            .collect()
    };
}

/// What stands for requests, in a spec that is planned for serving.
pub(super) struct RequestTable {
    /// A table, a view or a parameter. With none, it is the spec's only table.
    pub name: Option<String>,
    /// As the spec sees it, and how it spells it.
    pub found: Option<(Arc<Input>, String)>,
    /// How training read its files, if that is known.
    pub reader: Option<Request>,
    /// What could have been named.
    pub others: Vec<String>,
}

impl Catalog {
    pub fn new(extensions: &Extensions, mut shared: CallEnvironment) -> Result<Self> {
        shared.started = extensions.started.unwrap_or(shared.started);
        shared.foreign = extensions
            .foreign
            .iter()
            .map(|(name, it)| (name.to_lowercase(), Arc::clone(it)))
            .collect();
        let mut options = ConfigOptions::new();
        options.sql_parser.enable_ident_normalization = false;
        options.sql_parser.collect_spans = true;
        options.sql_parser.map_string_types_to_utf8view = false;
        // Our operators keep the order of rows, so a subquery's ORDER BY means something.
        options.sql_parser.enable_subquery_sort_elimination = false;
        options.optimizer.enable_leaf_expression_pushdown = false;
        let tables = extensions.tables.iter().map(|(name, table)| {
            let kind = InputKind::Table(table.open(name, &shared.threads)?);
            Ok((
                name.clone(),
                Arc::new(Input { label: name.clone(), identity: name.clone(), kind }),
            ))
        });
        let tables = tables.collect::<Result<BTreeMap<_, _>>>()?;
        let mut registry = MemoryFunctionRegistry::new();
        for function in SessionStateDefaults::default_aggregate_functions() {
            // Registering in memory cannot fail.
            let _ = registry.register_udaf(function);
        }
        let hide_keys = Arc::new(HideKeys::default());
        Ok(Self {
            relation_planners: vec![Arc::clone(&hide_keys) as _],
            hide_keys: Some(hide_keys),
            has_corrected: AtomicBool::new(false),
            is_in_view: false,
            inputs: tables.values().cloned().collect(),
            tables,
            columns: BTreeMap::new(),
            trained_on: BTreeMap::new(),
            request: (extensions.request.clone()).map(|name| RequestTable {
                name,
                found: None,
                reader: None,
                others: Vec::new(),
            }),
            keeps_rows: extensions.keeps_rows,
            started: shared.started,
            shared,
            counts_lengths: extensions.counts_lengths,
            choice: FileChoice { samples: extensions.samples, ..FileChoice::default() },
            inspections: extensions.inspections.clone(),
            kept_files: extensions.pins.files.clone().into_iter(),
            scalars: by_name!(
                SessionStateDefaults::default_scalar_functions(),
                functions::all(),
                extensions.scalars.clone()
            ),
            higher_order: by_name!(SessionStateDefaults::default_higher_order_functions()),
            aggregates: by_name!(
                SessionStateDefaults::default_aggregate_functions(),
                functions::aggregates(),
                extensions.aggregates.clone()
            ),
            windows: by_name!(
                SessionStateDefaults::default_window_functions(),
                extensions.windows.clone()
            ),
            planners: [
                vec![Arc::new(TextSlices) as _],
                SessionStateDefaults::default_expr_planners(),
            ]
            .concat(),
            options: Arc::new(options),
            aliases: Arc::default(),
            registry,
        })
    }

    /// Writes out the calls of functions that are defined in SQL.
    pub fn expand_aliases(
        &self,
        query: &mut Query,
        extensions: &Extensions,
        budget: &mut NodeBudget,
    ) -> Result<()> {
        let own = extensions.function_names();
        let is_callers = &|name: &str| own.iter().any(|it| it == name);
        let exists = &|name: &str| self.function_names_beside_aliases().iter().any(|it| it == name);
        AliasExpander { is_callers, exists, budget }.expand(query)
    }

    pub fn inputs(&self) -> Vec<Arc<Input>> {
        self.inputs.clone()
    }

    /// If revision 0 made another plan of the spec, a catalog of the same files that plans as it
    /// did.
    pub fn uncorrected(&self, extensions: &Extensions) -> Option<Self> {
        let has_hidden = self.hide_keys.as_ref()?.has_hidden.load(Ordering::Relaxed);
        if !has_hidden && !self.has_corrected.load(Ordering::Relaxed) {
            return None;
        }
        let mut tables = self.tables.clone();
        tables.retain(|_, table| self.inputs.iter().any(|input| Arc::ptr_eq(input, table)));
        let CallEnvironment { base, threads, monitor, tuning, .. } = &self.shared;
        let shared = CallEnvironment {
            loads_fitted: self.shared.loads_fitted,
            grows_fitted: self.shared.grows_fitted,
            ..CallEnvironment::new(base, threads, monitor, *tuning)
        };
        let fresh = Self::new(extensions, shared).ok()?;
        Some(Self {
            tables,
            inputs: self.inputs(),
            columns: self.columns.clone(),
            hide_keys: None,
            relation_planners: Vec::new(),
            ..fresh
        })
    }

    pub fn function_names(&self) -> Vec<String> {
        let mut names = self.function_names_beside_aliases();
        names.extend(functions::alias_names().map(String::from));
        names.sort();
        names
    }

    fn function_names_beside_aliases(&self) -> Vec<String> {
        let mut names = [
            self.udf_names(),
            self.higher_order_function_names(),
            self.udaf_names(),
            self.udwf_names(),
        ]
        .concat();
        names.extend(functions::DEFINITIONS.iter().map(|definition| definition.name.into()));
        names.extend(self.shared.foreign.keys().cloned());
        names.retain(|name| !name.starts_with("__"));
        names.extend(["pad", "ragged", "columns"].map(String::from));
        names
    }

    /// Checks types, and casts where SQL does.
    pub fn analyze(&self, mut plan: LogicalPlan) -> datafusion::error::Result<LogicalPlan> {
        if self.corrects() {
            let corrected = outer_types::correct(plan, &|outer| self.coerced(outer))?;
            corrected.transformed.then(|| self.note_correction());
            plan = corrected.data;
        }
        self.coerced(plan)
    }

    fn coerced(&self, mut plan: LogicalPlan) -> datafusion::error::Result<LogicalPlan> {
        if self.corrects() {
            let corrected = coercion::correct(plan)?;
            corrected.transformed.then(|| self.note_correction());
            plan = corrected.data;
        }
        Analyzer::new().execute_and_check(
            scalar_subqueries::aggregate(plan)?,
            &self.options,
            |_, _| {},
        )
    }

    pub fn optimize(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let plan =
            super::conversations::trace(out_of_fold::add_windows(plan, false)?, &self.shared)?;
        Ok(optimizer::optimize(
            plan,
            self,
            self.shared.tuning.optimizes,
            &self.shared.threads.cancel,
        )?)
    }

    /// Folds constants. Some functions, such as `coalesce`, can run only after this.
    pub fn simplify(&self, exprs: Vec<Expr>, input: &DFSchemaRef) -> Result<Vec<Expr>> {
        let input = LogicalPlan::EmptyRelation(EmptyRelation {
            produce_one_row: true,
            schema: Arc::clone(input),
        });
        let named =
            exprs.into_iter().enumerate().map(|(index, expr)| expr.alias(format!("late{index}")));
        let plan = LogicalPlan::Projection(Projection::try_new(named.collect(), Arc::new(input))?);
        let simplified = optimizer::simplify(plan, self, &self.shared.threads.cancel)?;
        Ok(simplified.expressions().into_iter().map(Expr::unalias).collect())
    }

    pub fn props(&self) -> ExecutionProps {
        let mut props = ExecutionProps::new();
        props.mark_start_execution(Arc::clone(&self.options));
        props.with_query_execution_start_time(self.started)
    }
}

impl OptimizerConfig for Catalog {
    fn query_execution_start_time(&self) -> Option<chrono::DateTime<chrono::Utc>> {
        Some(self.started)
    }

    fn alias_generator(&self) -> &Arc<AliasGenerator> {
        &self.aliases
    }

    fn options(&self) -> Arc<ConfigOptions> {
        Arc::clone(&self.options)
    }

    fn function_registry(&self) -> Option<&dyn FunctionRegistry> {
        Some(&self.registry)
    }
}

impl ContextProvider for Catalog {
    fn get_table_source(
        &self,
        name: TableReference,
    ) -> datafusion::error::Result<Arc<dyn TableSource>> {
        let (spelled, known) =
            (name.to_string(), self.tables.keys().filter(|name| !name.starts_with("__")));
        let mut alike =
            known.clone().filter(|known| known.to_lowercase() == spelled.to_lowercase());
        let only_alike = alike.next().filter(|_| alike.next().is_none());
        match self.tables.get(&spelled).or_else(|| self.tables.get(only_alike?)) {
            Some(table) => Ok(Arc::clone(table) as _),
            None => Err(Error::spec(format!("unknown table \"{spelled}\""))
                .with_help(format!("a path goes in single quotes: FROM '{spelled}'"))
                .suggest(&spelled, known)
                .into()),
        }
    }

    fn create_cte_work_table(
        &self,
        _: &str,
        _: SchemaRef,
    ) -> datafusion::error::Result<Arc<dyn TableSource>> {
        Err(Error::spec(
            "WITH RECURSIVE is not supported, since nothing bounds the rows that it makes",
        )
        .with_help("write one join for each level, or count with range(n)")
        .into())
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planners
    }

    fn get_relation_planners(&self) -> &[Arc<dyn RelationPlanner>] {
        &self.relation_planners
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        self.scalars.get(name).cloned()
    }

    fn get_higher_order_meta(&self, name: &str) -> Option<Arc<HigherOrderUDF>> {
        self.higher_order.get(name).cloned()
    }

    fn get_aggregate_meta(&self, name: &str) -> Option<Arc<AggregateUDF>> {
        self.aggregates.get(name).cloned()
    }

    fn get_window_meta(&self, name: &str) -> Option<Arc<WindowUDF>> {
        self.windows.get(name).cloned()
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        &self.options
    }

    fn udf_names(&self) -> Vec<String> {
        self.scalars.keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        self.higher_order.keys().cloned().collect()
    }

    fn udaf_names(&self) -> Vec<String> {
        self.aggregates.keys().cloned().collect()
    }

    fn udwf_names(&self) -> Vec<String> {
        self.windows.keys().cloned().collect()
    }
}
