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
use super::{coercion, optimizer, outer_types};
use crate::error::{Error, Result};
use crate::functions::{self, CallEnvironment};
use crate::query::{Input, InputKind};
use crate::source::{FileChoice, FileTable, KeptFiles, Request, Series, SourceContext};
use crate::spec::{Host, Params, TableRequest, replace_tables};

pub(super) struct Catalog {
    pub tables: BTreeMap<String, Arc<Input>>,
    /// The files and the caller's tables, in the order that they were named.
    inputs: Vec<Arc<Input>>,
    pub shared: CallEnvironment,
    pub counts_lengths: bool,
    pub choice: FileChoice,
    /// For each table of files that is still to be opened.
    kept_files: std::vec::IntoIter<Option<KeptFiles>>,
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
            started: shared.started,
            shared,
            counts_lengths: extensions.counts_lengths,
            choice: FileChoice { samples: extensions.samples, ..FileChoice::default() },
            kept_files: extensions.pins.files.clone().into_iter(),
            scalars: by_name!(
                SessionStateDefaults::default_scalar_functions(),
                functions::all(),
                extensions.scalars.clone()
            ),
            higher_order: by_name!(SessionStateDefaults::default_higher_order_functions()),
            aggregates: by_name!(
                SessionStateDefaults::default_aggregate_functions(),
                extensions.aggregates.clone()
            ),
            windows: by_name!(
                SessionStateDefaults::default_window_functions(),
                extensions.windows.clone()
            ),
            planners: SessionStateDefaults::default_expr_planners(),
            options: Arc::new(options),
            aliases: Arc::default(),
            registry,
        })
    }

    /// Opens a table that the caller has named, and that is a path.
    pub fn open_path(&mut self, name: &str, path: &str) -> Result<()> {
        let (paths, options, base) = (vec![path.into()], BTreeMap::new(), ".".into());
        let table = self.open_files(&Request { function: None, paths, options, base });
        let table = table.map_err(|error| error.within(format_args!("the table \"{name}\"")))?;
        let input = Arc::new(Input {
            label: name.into(),
            identity: name.into(),
            kind: InputKind::Table(table),
        });
        self.inputs.push(Arc::clone(&input));
        self.tables.insert(name.into(), input);
        Ok(())
    }

    fn open_files(&mut self, request: &Request) -> Result<Arc<FileTable>> {
        let CallEnvironment { threads, monitor, tuning, .. } = &self.shared;
        let source = SourceContext {
            pool: Arc::clone(&threads.pool),
            monitor: monitor.clone(),
            partition_bytes: tuning.partition_bytes,
            choice: FileChoice { kept: self.kept_files.next().flatten(), ..self.choice.clone() },
        };
        FileTable::open(request, &source, threads).map(Arc::new)
    }

    /// Lists the files that `query` names and reads their schemas, once for each distinct call.
    pub fn open_tables(&mut self, query: &mut Query, params: &Params) -> Result<()> {
        let mut opened: HashMap<String, String> =
            (self.tables.iter().map(|(name, input)| (input.identity.clone(), name.clone())))
                .collect();
        let base = &self.shared.base.clone();
        replace_tables(query, params, base, &mut |request| {
            let identity = match &request {
                TableRequest::Files(files) => {
                    format!("{:?}", (&files.function, &files.paths, &files.options))
                }
                TableRequest::Series { start, step, count } => {
                    format!("{:?}", (start, step, count))
                }
            };
            if let Some(name) = opened.get(&identity) {
                return Ok(name.clone());
            }
            let (label, kind) = match request {
                TableRequest::Files(files) => {
                    (label(&files.paths), InputKind::Table(self.open_files(&files)?))
                }
                TableRequest::Series { start, step, count } => {
                    ("a series".into(), InputKind::Table(Arc::new(Series { start, step, count })))
                }
            };
            let name = format!("__table{}", self.inputs.len() + 1);
            opened.insert(identity.clone(), name.clone());
            let input = Arc::new(Input { label, identity, kind });
            self.inputs.push(Arc::clone(&input));
            self.tables.insert(name.clone(), input);
            Ok(name)
        })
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
        let fresh =
            Self::new(extensions, CallEnvironment::new(base, threads, monitor, *tuning)).ok()?;
        Some(Self {
            tables,
            inputs: self.inputs(),
            hide_keys: None,
            relation_planners: Vec::new(),
            ..fresh
        })
    }

    pub fn function_names(&self) -> Vec<String> {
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
        names.sort();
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
        Analyzer::new().execute_and_check(plan, &self.options, |_, _| {})
    }

    pub fn optimize(&self, plan: LogicalPlan) -> Result<LogicalPlan> {
        let plan = super::conversations::trace(plan, &self.shared)?;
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

/// The paths as written, without the parts of a URL that can hold a secret.
fn label(paths: &[String]) -> String {
    let first = match url::Url::parse(&paths[0]) {
        Ok(url) if url.has_host() => {
            format!("{}://{}{}", url.scheme(), url.host_str().unwrap_or_default(), url.path())
        }
        _ => paths[0].clone(),
    };
    if paths.len() > 1 {
        format!("'{first}' and {} more", paths.len() - 1)
    } else {
        format!("'{first}'")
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
