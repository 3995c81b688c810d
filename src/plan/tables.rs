//! Opens the tables that a spec names. Beside fitted state, they are read as training read them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use datafusion::logical_expr::LogicalPlan;
use sqlparser::ast::Query;
use xxhash_rust::xxh3::xxh3_64;

use super::catalog::Catalog;
use super::inspect::visit_steps;
use super::serving::REQUEST_ROW;
use crate::error::{Error, Result};
use crate::functions::leaf_type;
use crate::query::{Input, InputKind};
use crate::source::{AbsentTable, FileChoice, FileTable, Request, Series, SourceContext, Table};
use crate::spec::{Params, TableCall, TableRequest, replace_tables};
use crate::warning::Warning;

impl Catalog {
    /// Opens a table that the caller has named, and that is a path.
    pub fn open_path(&mut self, name: &str, path: &str) -> Result<()> {
        let (paths, options, base) = (vec![path.into()], BTreeMap::new(), ".".into());
        let table = self.open_files(&Request { function: None, paths, options, base }, name);
        let table = table.map_err(|error| error.within(format_args!("the table \"{name}\"")))?;
        self.add_table(name, name.into(), name.into(), table);
        Ok(())
    }

    fn add_table(
        &mut self,
        name: &str,
        label: String,
        identity: String,
        table: Arc<dyn Table>,
    ) -> Arc<Input> {
        let input = Arc::new(Input { label, identity, kind: InputKind::Table(table) });
        self.inputs.push(Arc::clone(&input));
        self.tables.insert(name.into(), Arc::clone(&input));
        input
    }

    /// Notes the columns of the caller's tables. For serving, those of training that it has not
    /// given are there too, with no rows.
    pub fn settle_named_tables(&mut self) -> Result<()> {
        let given = self.tables.iter().map(|(name, table)| (name.clone(), table.arrow_schema()));
        self.columns.extend(given);
        if self.request.is_none() {
            return Ok(());
        }
        let mut all = self.columns.clone();
        all.extend(self.trained_on.clone().into_iter().filter(|it| is_word(&it.0)));
        for (name, schema) in all {
            if self.is_request(&name, std::slice::from_ref(&name))? {
                self.add_request(&name, &name, schema);
            } else if !self.tables.contains_key(&name) {
                let error = Error::setting(format!(
                    "the spec reads the table \"{name}\", which is not given"
                ));
                self.add_table(
                    &name,
                    name.clone(),
                    name.clone(),
                    Arc::new(AbsentTable { schema, error }),
                );
            }
        }
        Ok(())
    }

    /// Whether the table that is spelled so, and has these `names`, is the one for requests.
    pub(super) fn is_request(&mut self, spelling: &str, names: &[String]) -> Result<bool> {
        let Some(request) = &mut self.request else { return Ok(false) };
        request.others.extend(names.iter().cloned());
        let is_it = request.name.as_ref().is_none_or(|own| {
            own == spelling.trim_matches('\'')
                || names.iter().any(|it| it.eq_ignore_ascii_case(own))
        });
        match request.found.as_ref().filter(|it| is_it && it.1 != spelling) {
            Some((_, other)) => {
                Err(Error::setting(format!("the input could be {other} or {spelling}")).with_help(
                    "name it by its table's alias, or by a parameter or view that is its alone",
                ))
            }
            None => Ok(is_it),
        }
    }

    pub(super) fn add_request(&mut self, name: &str, spelling: &str, schema: SchemaRef) {
        let error = read_too_early(spelling);
        let fields = schema.fields().iter().map(|field| field.as_ref().clone().with_nullable(true));
        let schema = Arc::new(Schema::new(Vec::from_iter(fields)));
        let input = self.add_table(
            name,
            spelling.into(),
            name.into(),
            Arc::new(AbsentTable { schema, error }),
        );
        self.request
            .iter_mut()
            .for_each(|it| it.found = Some((Arc::clone(&input), spelling.into())));
    }

    /// The request's table as the spec sees it, and with [`REQUEST_ROW`].
    pub fn request_tables(&self) -> Result<Option<(Arc<Input>, Arc<Input>)>> {
        let Some(request) = &self.request else { return Ok(None) };
        let Some((seen, _)) = &request.found else {
            let name = request.name.as_deref().unwrap_or_default();
            return Err(Error::setting(format!(
                "the spec has no table, view or parameter \"{name}\" for requests to stand in for"
            ))
            .suggest(name, &request.others));
        };
        let mut fields = seen.arrow_schema().fields().to_vec();
        fields.push(Field::new(REQUEST_ROW, DataType::UInt32, true).into());
        let table = AbsentTable {
            schema: Arc::new(Schema::new(fields)),
            error: read_too_early(&seen.label),
        };
        let (label, identity) = (seen.label.clone(), seen.identity.clone());
        Ok(Some((
            Arc::clone(seen),
            Arc::new(Input { label, identity, kind: InputKind::Table(Arc::new(table)) }),
        )))
    }

    fn open_files(&mut self, request: &Request, spelling: &str) -> Result<Arc<dyn Table>> {
        let crate::functions::CallEnvironment { threads, monitor, tuning, .. } = &self.shared;
        let source = SourceContext {
            pool: Arc::clone(&threads.pool),
            monitor: monitor.clone(),
            partition_bytes: tuning.partition_bytes,
            choice: FileChoice { kept: self.kept_files.next().flatten(), ..self.choice.clone() },
            inspections: self.inspections.clone(),
        };
        let known = self.trained_on.get(spelling).map(AsRef::as_ref);
        Ok(Arc::new(FileTable::open_as(request, known, &source, threads)?))
    }

    /// Lists the files that `query` names and reads their schemas, once for each distinct call.
    pub fn open_tables(&mut self, query: &mut Query, params: &Params) -> Result<()> {
        let mut opened: HashMap<String, String> =
            (self.tables.iter().map(|(name, input)| (input.identity.clone(), name.clone())))
                .collect();
        let base = &self.shared.base.clone();
        replace_tables(query, params, base, &mut |mut call| {
            // A URL can hold a secret.
            if call.spelling.contains("://") {
                call.spelling = format!("#{:016x}", xxh3_64(call.spelling.as_bytes()));
            }
            let name = format!("__table{}", self.inputs.len() + 1);
            let is_series = matches!(call.request, Ok(TableRequest::Series { .. }));
            let is_named = self.request.as_ref().is_some_and(|it| it.name.is_some());
            if (is_named || !is_series) && self.is_request(&call.spelling, &call.names)? {
                return self.open_request(name, call);
            }
            let table = call.request.and_then(|request| {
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
                let (label, table) = match request {
                    TableRequest::Files(files) => {
                        (label(&files.paths), self.open_files(&files, &call.spelling)?)
                    }
                    TableRequest::Series { start, step, count } => {
                        ("a series".into(), Arc::new(Series { start, step, count }) as _)
                    }
                };
                opened.insert(identity.clone(), name.clone());
                self.add_table(&name, label, identity, table);
                Ok(name.clone())
            });
            match (table, self.trained_on.get(&call.spelling).filter(|_| self.request.is_some())) {
                // It is an error only if the tensors that are served need its rows.
                (Err(error), Some(schema)) => {
                    let table = Arc::new(AbsentTable { schema: Arc::clone(schema), error });
                    self.add_table(&name, call.spelling, name.clone(), table);
                    Ok(name)
                }
                (table, _) => table.inspect(|name| {
                    self.columns.extend(
                        (!is_series).then(|| (call.spelling, self.tables[name].arrow_schema())),
                    );
                }),
            }
        })
    }

    /// Of the columns that `plan` reads. As another type, the same value divides and hashes
    /// otherwise.
    pub fn warn_of_changed_types(&self, plan: &LogicalPlan) -> Result<()> {
        let kind = |field: &Field| match leaf_type(field.data_type()) {
            whole if whole.is_integer() => Some("whole numbers"),
            float if float.is_floating() => Some("floats"),
            text => text.is_string().then_some("text"),
        };
        visit_steps(plan, &mut |step| {
            let LogicalPlan::TableScan(scan) = step else { return Ok(()) };
            let tables = self.columns.iter().filter(|it| *it.1 == scan.source.schema());
            for (table, trained) in tables.filter_map(|it| self.trained_on.get_key_value(it.0)) {
                for field in scan.projected_schema.fields() {
                    let (name, now) = (field.name(), kind(field));
                    let then = trained.field_with_name(name).ok().and_then(kind);
                    if let Some((then, now)) = then.zip(now).filter(|it| it.0 != it.1) {
                        self.shared.monitor.warn(Warning::ChangedType, format_args!(
                            "column \"{name}\" of {table} held {then} when the fitted state was saved, and now holds {now}, \
                             which can move its hashes and quotients; cast it, or give the reader its type"
                        ));
                    }
                }
            }
            Ok(())
        })
    }

    fn open_request(&mut self, name: String, call: TableCall) -> Result<String> {
        if let Some((input, _)) = self.request.as_ref().and_then(|it| it.found.as_ref()) {
            return Ok(input.identity.clone());
        }
        let schema = match (self.trained_on.get(&call.spelling), &call.request) {
            (Some(schema), _) => Ok(Arc::clone(schema)),
            (None, Ok(TableRequest::Files(files))) => {
                self.open_files(files, &call.spelling).map(|it| it.schema())
            }
            (None, &Ok(TableRequest::Series { start, step, count })) => {
                Ok(Series { start, step, count }.schema())
            }
            (None, Err(error)) => Err(error.clone()),
        };
        let schema = schema.map_err(|error| {
            error.within("the columns of training are not known").with_help(
                "pass fitted, a folder that save_fitted wrote with this release and this spec, or let the spec find a file of training",
            )
        })?;
        if let (Some(request), Ok(TableRequest::Files(files))) = (&mut self.request, call.request) {
            request.reader = Some(files);
        }
        self.add_request(&name, &call.spelling, schema);
        Ok(name)
    }
}

fn read_too_early(table: &str) -> Error {
    Error::spec(format!("a subquery or a function's view reads {table}, which would hold only the rows of one request"))
        .with_help("learn the value with a fitted function such as min_max, or read it from a table of its own")
}

/// Whether a table that is spelled so is one that the caller names.
fn is_word(spelling: &str) -> bool {
    !spelling.contains(['\'', '$', '#', '['])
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
