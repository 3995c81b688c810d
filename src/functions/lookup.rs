//! `lookup`: a table's value for each key, fetched for each batch rather than stored in each row.

use std::sync::{Arc, OnceLock};

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, BinaryArray, RecordBatch, StructArray, UInt64Array,
    make_array, new_null_array,
};
use arrow::compute::{cast, filter_record_batch, is_not_null};
use arrow::datatypes::{DataType, Field, Fields, Schema, UInt64Type};
use datafusion::logical_expr::LogicalPlan;

use super::definition::Definition;
use super::kernel::{Kernel, Need};
use super::keys::{self, KeyType};
use super::lists;
use super::loadable::{Loadable, not_ready};
use super::signature::{Takes, Timing, parameter};
use super::site::CallSite;
use super::store::{KeyIndex, MemoryBudget, RecordAddress, RecordLog};
use crate::error::{Error, Result};
use crate::memory::{Kind, Pool};
use crate::query::{Relation, RowWriter};
use crate::rows::{Codec, batch_of, plain_type, schema_of};
use crate::task::Driver;

pub(super) const DEFINITION: Definition = Definition {
    name: "lookup",
    timing: Timing::Late,
    parameters: &[
        parameter("key", Takes::Expression, "A key, or lists of keys. A null gives null."),
        parameter(
            "view",
            Takes::Constant,
            "The name of a view, or a path. Its first column is the key, and no key may come twice. In a `.npy` file, the key is the row's number, from 0.",
        ),
        parameter(
            "missing",
            Takes::Default("'error'"),
            "What a key that is not there gives: `'error'`, `'null'`, or `'zero'` for zeros or an empty list.",
        ),
    ],
    about: "The value that a table has for a key, such as an embedding. With several columns after \
            the key, the value is a struct of them.\n\nThe table is read once in each run. What does \
            not fit in memory goes to a spill file, and is read from there by key. One value may be \
            up to 16 MiB.",
    example: "CREATE VIEW prices AS SELECT * FROM (VALUES ('tea', 3), ('jam', 5)) t(item, price);
SELECT lookup(['jam', 'tea', 'figs'], 'prices', missing => 'zero') AS price;
-- price: [[5, 3, 0]]",
    build: |site| {
        let choices = [("error", Missing::Error), ("null", Missing::Null), ("zero", Missing::Zero)];
        let (missing, table) = (site.choice("missing", &choices)?, KeyedTable::of(site)?);
        let null = new_null_array(table.value_type(), 1);
        let zero = make_array(without_nulls(null.to_data())?);
        let [null, zero] = [null, zero].map(|value| table.encoded(value));
        Ok(Arc::new(Lookup {
            table,
            missing,
            null: null?,
            zero: zero?,
            pool: Arc::clone(&site.shared.threads.pool),
        }))
    },
};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Missing {
    Error,
    Null,
    Zero,
}

/// An array of nulls has zeros under them.
fn without_nulls(data: ArrayData) -> Result<ArrayData> {
    let children = data.child_data().iter().cloned().map(without_nulls).collect::<Result<_>>()?;
    Ok(data.into_builder().nulls(None).child_data(children).build()?)
}

pub(super) struct KeyedTable {
    name: String,
    plan: LogicalPlan,
    /// `None` where the key is the row's number.
    key_type: Option<KeyType>,
    key_unit: Option<&'static str>,
    /// The columns after the key, if there are several.
    fields: Option<Fields>,
    /// Of the one column of values.
    codec: Arc<Codec>,
    loaded: OnceLock<(RecordLog, Addresses)>,
}

enum Addresses {
    ByKey(KeyIndex),
    ByNumber { rows: u64, row_bytes: usize },
}

impl KeyedTable {
    fn of(site: &mut CallSite) -> Result<Arc<Self>> {
        let (name, plan) = site.view()?;
        if let Some(known) = site.shared.find(|known: &Self| known.plan == plan) {
            return Ok(known);
        }
        let plain =
            |field: &Arc<Field>| Ok(Field::new(field.name(), plain_type(field.data_type())?, true));
        let columns = plan.schema().fields().iter().map(plain).collect::<Result<Vec<_>>>()?;
        let is_array = |only: &Field| {
            let leaf = lists::leaf_type(only.data_type());
            name.to_lowercase().ends_with(".npy")
                && (leaf.is_primitive() || *leaf == DataType::Boolean)
        };
        let (key, values) = match &columns[..] {
            [only] if is_array(only) => (None, &columns[..]),
            [key, values @ ..] if !values.is_empty() => (Some(key), values),
            _ => {
                return Err(Error::spec(format!(
                    "'{name}' must have a key and a value, or be a .npy file of numbers"
                ))
                .with_help("define it as SELECT key, value FROM …"));
            }
        };
        let fields = (values.len() > 1).then(|| Fields::from(values.to_vec()));
        let value_type = fields.clone().map_or(values[0].data_type().clone(), DataType::Struct);
        let table = Arc::new(Self {
            key_type: key.map(|key| KeyType::of(key.data_type())).transpose()?,
            key_unit: key.and_then(|key| keys::time_unit(key.data_type())),
            codec: Codec::new(&Arc::new(Schema::new(vec![Field::new("value", value_type, true)])))?,
            loaded: OnceLock::new(),
            name,
            plan,
            fields,
        });
        site.shared.resources.push(Arc::clone(&table) as _);
        Ok(table)
    }

    fn value_type(&self) -> &DataType {
        self.codec.schema().field(0).data_type()
    }

    fn encoded(&self, value: ArrayRef) -> Result<Vec<u8>> {
        Ok(self.codec.encode(&batch_of(self.codec.schema(), vec![value], 1)?)?.0)
    }

    fn load_keyed(
        &self,
        rows: Relation,
        key_type: KeyType,
        budget: &MemoryBudget,
        driver: &Driver,
    ) -> Result<(RecordLog, Addresses)> {
        let (context, schema) = (
            &driver.context,
            schema_of([("key", DataType::Binary), ("address", DataType::UInt64)]),
        );
        let (mut log, mut entries, mut count) =
            (RecordLog::new(&context.pool), RowWriter::new(&schema, context)?, 0);
        rows.read_all(context, |batch| {
            let batch = filter_record_batch(&batch, &is_not_null(batch.column(0))?)?;
            let values = values_of(&batch, self.fields.as_ref(), &self.codec)?;
            let addresses = UInt64Array::from(write(&values, &self.codec, &mut log, budget)?);
            count += addresses.len();
            let keys = Arc::new(key_type.encode(batch.column(0))?);
            entries.write(&batch_of(&schema, vec![keys, Arc::new(addresses)], batch.num_rows())?)
        })?;
        let stored = entries.finish()?;
        drop(rows);
        log.close(Some(budget))?;
        let repeated = |key: BinaryArray| {
            let key = key_type.decode(&key).map(|key| keys::show(&key, 0)).unwrap_or_default();
            Error::data(format!("lookup: '{}' has the key {key} more than once", self.name))
                .with_help("leave one row for each key, with GROUP BY or DISTINCT ON")
        };
        Ok((log, Addresses::ByKey(KeyIndex::build(&stored, count, repeated, budget, driver)?)))
    }
}

/// The columns after the key, as one.
fn values_of(batch: &RecordBatch, fields: Option<&Fields>, codec: &Codec) -> Result<RecordBatch> {
    let values = match fields {
        Some(fields) => {
            let schema = Arc::new(Schema::new(fields.clone()));
            Arc::new(StructArray::from(batch_of(
                &schema,
                batch.columns()[1..].to_vec(),
                batch.num_rows(),
            )?))
        }
        None => Arc::clone(batch.column(batch.num_columns() - 1)),
    };
    batch_of(codec.schema(), vec![values], batch.num_rows())
}

fn write(
    values: &RecordBatch,
    codec: &Codec,
    log: &mut RecordLog,
    budget: &MemoryBudget,
) -> Result<Vec<u64>> {
    let (bytes, bounds) = codec.encode(values)?;
    let rows = bounds.windows(2).map(|row| &bytes[row[0] as usize..row[1] as usize]);
    rows.map(|row| Ok(log.push(row, Some(budget))?.0)).collect()
}

impl Loadable for KeyedTable {
    fn label(&self) -> String {
        format!("'{}' for lookup", self.name)
    }

    fn view(&self) -> Option<&LogicalPlan> {
        Some(&self.plan)
    }

    fn load(&self, rows: Option<Relation>, budget: &MemoryBudget, driver: &Driver) -> Result<()> {
        let rows = rows.ok_or_else(not_ready)?;
        if let Some(key_type) = self.key_type {
            let _ = self.loaded.set(self.load_keyed(rows, key_type, budget, driver)?);
            return Ok(());
        }
        let (mut log, mut count, mut row_bytes) = (RecordLog::new(&driver.context.pool), 0, 0);
        rows.read_all(&driver.context, |batch| {
            for address in
                write(&values_of(&batch, None, &self.codec)?, &self.codec, &mut log, budget)?
            {
                if count == 0 {
                    row_bytes = RecordAddress(address).bytes();
                }
                if RecordAddress(address) != RecordAddress::of_nth(count, row_bytes) {
                    return Err(Error::data(format!(
                        "lookup: '{}' has nulls or rows of several sizes",
                        self.name
                    )));
                }
                count += 1;
            }
            Ok(())
        })?;
        log.close(Some(budget))?;
        let _ = self.loaded.set((log, Addresses::ByNumber { rows: count as u64, row_bytes }));
        Ok(())
    }
}

struct Lookup {
    table: Arc<KeyedTable>,
    missing: Missing,
    /// Encoded values.
    null: Vec<u8>,
    zero: Vec<u8>,
    pool: Arc<Pool>,
}

impl Lookup {
    fn addresses(
        &self,
        keys: &ArrayRef,
        addresses: &Addresses,
    ) -> Result<Vec<Option<RecordAddress>>> {
        match *addresses {
            Addresses::ByKey(ref index) => {
                let mut found = vec![None; keys.len()];
                let key_type = self.table.key_type.unwrap_or(KeyType::Nothing);
                index.find(key_type, keys, |row, address| {
                    found[row] = Some(RecordAddress(address))
                })?;
                Ok(found)
            }
            Addresses::ByNumber { rows, row_bytes } => {
                let numbers = cast(keys, &DataType::UInt64)?;
                let address = |number: u64| {
                    (number < rows).then(|| RecordAddress::of_nth(number as usize, row_bytes))
                };
                Ok(numbers
                    .as_primitive::<UInt64Type>()
                    .iter()
                    .map(|number| address(number?))
                    .collect())
            }
        }
    }

    fn values(&self, keys: &ArrayRef) -> Result<ArrayRef> {
        /// A key as bytes, its address, and the slice of its value.
        const BYTES_PER_KEY: usize = 48;
        let (log, addresses) = self.table.loaded.get().ok_or_else(not_ready)?;
        let what = format_args!("looking up {} keys", keys.len());
        let mut memory = self.pool.reserve(Kind::Prefetch, keys.len() * BYTES_PER_KEY, what)?;
        let addresses = self.addresses(keys, addresses)?;
        let (mut value_bytes, mut spilled_bytes) = (0, 0);
        for address in &addresses {
            value_bytes += address.map_or(self.null.len(), RecordAddress::bytes);
            spilled_bytes += address
                .filter(|address| log.resident(*address).is_none())
                .map_or(0, RecordAddress::bytes);
        }
        memory.grow(value_bytes + spilled_bytes, what)?;

        let mut spilled = vec![0; spilled_bytes];
        let (mut unused, nulls) = (&mut spilled[..], keys.logical_nulls());
        let mut rows: Vec<&[u8]> = Vec::with_capacity(addresses.len());
        for (row, address) in addresses.into_iter().enumerate() {
            rows.push(
                match (address.map(|address| (address, log.resident(address))), self.missing) {
                    (Some((_, Some(value))), _) => value,
                    (Some((address, None)), _) => {
                        let value =
                            unused.split_off_mut(..address.bytes()).ok_or_else(not_ready)?;
                        log.read(address, value)?;
                        value
                    }
                    _ if nulls.as_ref().is_some_and(|nulls| nulls.is_null(row)) => &self.null,
                    (None, Missing::Null) => &self.null,
                    (None, Missing::Zero) => &self.zero,
                    (None, Missing::Error) => {
                        let (name, key) = (&self.table.name, keys::show(keys, row));
                        return Err(Error::data(format!("'{name}' has no key {key}")).with_help(
                            "add missing => 'zero' or missing => 'null', or filter such rows out",
                        ));
                    }
                },
            );
        }
        Ok(Arc::clone(self.table.codec.decode(&rows)?.column(0)))
    }
}

impl Kernel for Lookup {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let (ours, theirs) =
            (self.table.key_type.unwrap_or(KeyType::Signed), lists::leaf_type(&arguments[0]));
        keys::check_units(
            format_args!("'{}'", self.table.name),
            self.table.key_unit,
            keys::time_unit(theirs),
        )?;
        if !ours.meets(KeyType::of(theirs)?) {
            let name = &self.table.name;
            return Err(Error::spec(format!(
                "'{name}' has {} keys, and is given {theirs}",
                ours.name()
            ))
            .with_help("cast one of them"));
        }
        Ok(lists::around(&arguments[0], self.table.value_type().clone()))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        lists::map(&arguments[0], &mut |keys| self.values(keys))
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Loaded(Arc::clone(&self.table) as _))
    }
}
