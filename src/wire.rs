//! Serde adapters for the fields of stages: shared values, and Arrow's.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;
use std::io::Cursor;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use arrow::ipc::reader::StreamReader;
use arrow::ipc::writer::StreamWriter;
use datafusion::common::ScalarValue;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// The shared values of one message. Serde passes no context down, so it is the thread's.
#[derive(Default)]
pub(crate) struct SharedValues {
    written: RefCell<HashMap<*const (), usize>>,
    read: RefCell<Vec<Box<dyn Any>>>,
    /// Why a value could not be made, which a format's own error would lose.
    pub failure: RefCell<Option<crate::Error>>,
}

scoped_tls::scoped_thread_local!(pub(crate) static SHARED_VALUES: SharedValues);

#[derive(Deserialize, Serialize)]
enum Mention<T> {
    First(T),
    /// Values are numbered as they end.
    Again(usize),
}

/// Writes `form` the first time that a message mentions `value`, and a number after that.
pub(crate) fn write_once<T: ?Sized, F: Serialize, S: Serializer>(
    value: &Arc<T>,
    to: S,
    form: impl FnOnce() -> crate::Result<F>,
) -> Result<S::Ok, S::Error> {
    let address = Arc::as_ptr(value).cast();
    SHARED_VALUES.with(|SharedValues { written, .. }| {
        let known = written.borrow().get(&address).copied();
        if let Some(number) = known {
            return Mention::<F>::Again(number).serialize(to);
        }
        let done = Mention::First(form().map_err(ser::Error::custom)?).serialize(to)?;
        let number = written.borrow().len();
        written.borrow_mut().insert(address, number);
        Ok(done)
    })
}

/// Reads what [`write_once`] wrote.
pub(crate) fn read_once<'de, T: ?Sized + 'static, F: Deserialize<'de>, D: Deserializer<'de>>(
    from: D,
    make: impl FnOnce(F) -> crate::Result<Arc<T>>,
) -> Result<Arc<T>, D::Error> {
    let mention = Mention::deserialize(from)?;
    SHARED_VALUES.with(|SharedValues { read, .. }| match mention {
        Mention::First(form) => {
            let value = make(form).map_err(note_failure)?;
            read.borrow_mut().push(Box::new(Arc::clone(&value)));
            Ok(value)
        }
        Mention::Again(number) => (read.borrow().get(number))
            .and_then(|value| value.downcast_ref().cloned())
            .ok_or_else(|| de::Error::custom("a shared value is missing")),
    })
}

fn note_failure<E: de::Error>(error: crate::Error) -> E {
    let failure = E::custom(error.message());
    SHARED_VALUES.with(|values| values.failure.replace(Some(error)));
    failure
}

/// For an `Arc` that many operators may hold.
pub(crate) mod shared {
    use super::*;

    pub fn serialize<T: Serialize + ?Sized, S: Serializer>(
        value: &Arc<T>,
        to: S,
    ) -> Result<S::Ok, S::Error> {
        write_once(value, to, || Ok(&**value))
    }

    pub fn deserialize<'de, T: ?Sized + 'static, D: Deserializer<'de>>(
        from: D,
    ) -> Result<Arc<T>, D::Error>
    where
        Box<T>: Deserialize<'de>,
    {
        read_once(from, |value: Box<T>| Ok(value.into()))
    }
}

pub(crate) mod schema {
    use super::*;

    pub fn serialize<S: Serializer>(schema: &SchemaRef, to: S) -> Result<S::Ok, S::Error> {
        write_once(schema, to, || Ok(StreamWriter::try_new(Vec::new(), schema)?.into_inner()?))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SchemaRef, D::Error> {
        read_once(from, |ipc: Vec<u8>| Ok(StreamReader::try_new(Cursor::new(ipc), None)?.schema()))
    }
}

pub(crate) mod fields {
    use arrow::datatypes::{Fields, Schema};

    use super::*;

    pub fn serialize<S: Serializer>(fields: &Fields, to: S) -> Result<S::Ok, S::Error> {
        InlineBatch(RecordBatch::new_empty(Arc::new(Schema::new(fields.clone())))).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Fields, D::Error> {
        Ok(InlineBatch::deserialize(from)?.0.schema().fields.clone())
    }
}

/// A few rows that travel inside a message.
#[derive(Clone)]
pub(crate) struct InlineBatch(pub RecordBatch);

impl Serialize for InlineBatch {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let write = || {
            let mut writer = StreamWriter::try_new(Vec::new(), self.0.schema_ref())?;
            writer.write(&self.0)?;
            writer.into_inner()
        };
        write().map_err(ser::Error::custom)?.serialize(to)
    }
}

impl<'de> Deserialize<'de> for InlineBatch {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let ipc = Cursor::new(Vec::<u8>::deserialize(from)?);
        let batch = StreamReader::try_new(ipc, None).and_then(|mut it| it.next().transpose());
        batch
            .map_err(de::Error::custom)?
            .map(Self)
            .ok_or_else(|| de::Error::custom("a batch is missing"))
    }
}

#[derive(Clone)]
pub(crate) struct InlineValue(pub ScalarValue);

impl Serialize for InlineValue {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let column = self.0.to_array().map_err(ser::Error::custom)?;
        let batch = RecordBatch::try_from_iter_with_nullable([("", column, true)]);
        InlineBatch(batch.map_err(ser::Error::custom)?).serialize(to)
    }
}

impl<'de> Deserialize<'de> for InlineValue {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let InlineBatch(batch) = InlineBatch::deserialize(from)?;
        ScalarValue::try_from_array(batch.column(0), 0).map(Self).map_err(de::Error::custom)
    }
}
