//! The training spec, planned once and applied to requests.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{Schema, SchemaRef, UInt32Type};

use crate::batch::{Batch, TensorInfo};
use crate::build::Build;
use crate::error::{Error, Result};
use crate::monitor::Monitor;
use crate::plan::Served;
use crate::query::PreparedPlan;
use crate::rows::batch_of;
use crate::source::{
    FileTable, Partitioning, Request, RowFilter, SourceContext, Table, as_trained, place_of,
};
use crate::spec::SpecText;
use crate::task::{TaskContext, guarded};

/// A spec that gives the tensors of training for the rows of a request.
///
/// [`Builder::transform`](crate::Builder::transform) makes one. Clones share it, and many threads
/// may apply it at once.
///
/// ```
/// use sql_loader::arrow::array::{RecordBatchIterator, record_batch};
/// # use sql_loader::arrow::{array as arrow_array, datatypes as arrow_schema};
///
/// let sql = "SELECT hash_bucket(word, 1000) AS word, label FROM examples ORDER BY random()";
/// let examples = record_batch!(("label", Int64, [1]), ("word", Utf8, ["b"]))?;
/// let transform = sql_loader::Loader::builder()
///     .spec(sql)
///     .table("examples", RecordBatchIterator::new([Ok(examples.clone())], examples.schema()))
///     .tensors("word")
///     .transform(Some("examples"))?;
/// let batch = transform.apply(&record_batch!(("word", Utf8, ["a", "b"]))?)?;
/// assert_eq!(batch.tensor("word")?.as_slice::<i64>()?, [719, 615]);
/// # Ok::<(), sql_loader::Error>(())
/// ```
#[derive(Clone)]
pub struct Transform(Arc<Serving>);

struct Serving {
    text: SpecText,
    build: Build,
    prepared: PreparedPlan,
    is_row_wise: bool,
    /// The columns that a request needs, and the same with each row's place.
    columns: SchemaRef,
    numbered: SchemaRef,
    late: crate::query::Exprs,
    context: TaskContext,
    holder: Arc<()>,
}

impl Transform {
    pub(super) fn new(
        text: SpecText,
        build: Build,
        seed: u64,
        context: TaskContext,
    ) -> Result<Self> {
        let served = build.plan.served.clone();
        let Served { table, is_row_wise } =
            served.ok_or_else(|| Error::internal("a plan is not for serving"))?;
        let prepared = build.prepare_serving(&table, &context)?;
        let numbered = Arc::new(table.arrow_schema().project(&prepared.columns)?);
        let columns = Arc::new(Schema::new(&numbered.fields()[..numbered.fields().len() - 1]));
        let (late, holder) = (build.plan.late.clone().seeded(seed, Some(0)), Arc::default());
        context.monitor.check_warnings()?;
        Ok(Self(Arc::new(Serving {
            text,
            build,
            prepared,
            is_row_wise,
            columns,
            numbered,
            late,
            context,
            holder,
        })))
    }

    /// The columns that a request must have, with their types in training. It may have others.
    pub fn columns(&self) -> SchemaRef {
        Arc::clone(&self.0.columns)
    }

    /// The tensors that every batch has.
    pub fn tensors(&self) -> &[TensorInfo] {
        self.0.build.plan.batcher.tensors()
    }

    /// A handle on its warnings.
    pub fn monitor(&self) -> Monitor {
        self.0.context.monitor.clone()
    }

    /// One batch, in the order of `request`'s rows. It runs on the caller's thread.
    ///
    /// Columns go by name. A missing one, or one whose type means something else than in training,
    /// is an error that names it.
    pub fn apply(&self, request: &RecordBatch) -> Result<Batch> {
        guarded(|| self.0.apply(request)).map_err(|error| self.0.placed(error))
    }

    /// As [`apply`](Self::apply), for the rows of a file. CSV is read with the types of training.
    pub fn apply_file(&self, path: impl AsRef<Path>) -> Result<Batch> {
        guarded(|| self.0.apply(&self.0.read(path.as_ref())?)).map_err(|error| self.0.placed(error))
    }
}

impl Serving {
    fn placed(&self, error: Error) -> Error {
        error.quoting(&self.text.name, &self.text.sql)
    }

    fn apply(&self, request: &RecordBatch) -> Result<Batch> {
        let count = u32::try_from(request.num_rows())
            .map_err(|_| Error::data("a request has over 2^32 rows"))?;
        let mut columns = as_trained(request, &self.columns)?;
        columns.push(Arc::new(UInt32Array::from_iter_values(0..count)));
        let rows = self
            .prepared
            .run(&batch_of(&self.numbered, columns, request.num_rows())?, &self.context)?;
        let rows = self.in_order(self.late.evaluate(&rows, 0..)?, count)?;
        let (mut batch, _) =
            self.build.plan.batcher.make(&rows, rows.num_rows(), &self.context.pool)?;
        batch.hand_over(&self.holder);
        Ok(batch)
    }

    /// The last column of `rows` has each one's place in a request of `count` rows.
    fn in_order(&self, mut rows: RecordBatch, count: u32) -> Result<RecordBatch> {
        let places = |rows: &RecordBatch| {
            rows.column(rows.num_columns() - 1).as_primitive::<UInt32Type>().values().clone()
        };
        let mut own = places(&rows);
        if !own.is_sorted() {
            let mut order = Vec::from_iter(0..own.len() as u32);
            order.sort_by_key(|&row| own[row as usize]);
            rows = take_record_batch(&rows, &UInt32Array::from(order))?;
            own = places(&rows);
        }
        let first_wrong =
            (0..=count).find(|&row| own.get(row as usize).copied().unwrap_or(count) != row);
        let Some(row) = first_wrong.filter(|_| self.is_row_wise) else { return Ok(rows) };
        Err(match own.get(row as usize).filter(|&&place| place < row) {
            Some(place) => Error::data(format!("row {place} of the request, counted from 0, matches several rows of a table that it is joined to"))
                .with_help("make that table's keys unique"),
            None => Error::data(format!("row {row} of the request, counted from 0, matches no row of a table that it is joined to"))
                .with_help("write LEFT JOIN, move any condition on that table from WHERE to ON, and fill the nulls with coalesce or impute"),
        })
    }

    fn read(&self, path: &Path) -> Result<RecordBatch> {
        let (context, plan) = (&self.context, &self.build.plan);
        let source = SourceContext::of(context);
        let open = |function: Option<&str>, options: BTreeMap<_, _>| {
            let paths = vec![path.to_string_lossy().into_owned()];
            let request =
                Request { function: function.map(Into::into), paths, options, base: ".".into() };
            let table =
                FileTable::open_as(&request, Some(&self.columns), &source, &context.threads(1))?;
            let places =
                self.columns.fields().iter().map(|field| place_of(field.name(), &table.schema()));
            places.collect::<Result<Vec<_>>>().map(|places| (table, places))
        };
        // One row cannot show whether the line above it is a header, but a request's columns need
        // names.
        let is_csv = path
            .extension()
            .is_some_and(|it| ["csv", "tsv"].iter().any(|own| it.eq_ignore_ascii_case(own)));
        let own = plan
            .request_reader
            .as_ref()
            .filter(|it| it.function.as_deref() == Some("read_csv") || !is_csv);
        let mut named = own.filter(|_| is_csv).map(|it| it.options.clone()).unwrap_or_default();
        named.retain(|name, _| {
            ["null_values", "decimal", "date_order", "date_format", "trim"].contains(&name.as_str())
        });
        named.extend(is_csv.then(|| ("header".into(), true.into())));
        let (table, mut columns) =
            open(is_csv.then_some("read_csv"), named).or_else(|error| match own {
                Some(own) => open(own.function.as_deref(), own.options.clone()).map_err(|_| error),
                None => Err(error),
            })?;
        columns.sort_unstable();
        let (no_filter, whole) = (
            RowFilter { conditions: &[], props: &plan.compiler.props },
            Partitioning::Whole { stored_bytes: source.partition_bytes },
        );
        let (scan, schema) =
            (table.scan(&columns, no_filter, whole)?, Arc::new(table.schema().project(&columns)?));
        let mut chunks = Vec::new();
        for partition in 0..scan.partitions() {
            for chunk in scan.open(partition, &context.cancel)? {
                let chunk = chunk?;
                chunks.push(batch_of(&schema, chunk.columns().to_vec(), chunk.num_rows())?);
            }
        }
        Ok(concat_batches(&schema, &chunks)?)
    }
}

impl std::fmt::Debug for Transform {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transform").field("spec", &self.0.text.name).finish_non_exhaustive()
    }
}
