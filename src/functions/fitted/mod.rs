//! What the fitted functions learn: in one pass over the rows, or from the files of an earlier run.

mod learn;
mod saved;

use std::sync::{Arc, OnceLock};

use arrow::array::{ArrayRef, Int64Array, UInt64Array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::{DataType, Field, Schema};

use super::call::not_ready;
use super::definition::{Parameter, parameter};
use super::keys::{self, KeyType};
use super::store::Index;
use super::{Room, Site, Takes, lists};
use crate::error::{Error, Result};
use crate::query::{Relation, batch_of};
use crate::rows::plain_type;
use crate::work::Work;
pub(crate) use learn::{adopt, learn, learned_schema};
pub(crate) use saved::{Saved, save};

pub(super) const NAME: Parameter = parameter(
    "name",
    Takes::MaybeConstant,
    "What the state goes by. Calls with one name learn together. Default: the output column or, \
     where that has several fitted calls, the column that this one reads.",
);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Categorify { min_count: u64, max_size: Option<u64> },
    LabelEncode,
    Standardize,
    QuantileBucket { n: u64 },
}

impl Method {
    fn function(self) -> &'static str {
        match self {
            Self::Categorify { .. } => "categorify",
            Self::LabelEncode => "label_encode",
            Self::Standardize => "standardize",
            Self::QuantileBucket { .. } => "quantile_bucket",
        }
    }

    /// The id of a vocabulary's first value, if it learns a vocabulary.
    fn first_id(self) -> Option<u64> {
        match self {
            Self::Categorify { .. } => Some(3),
            Self::LabelEncode => Some(0),
            _ => None,
        }
    }
}

pub(super) enum Learned {
    /// `len` rows of a key and its count, in order of id.
    Vocabulary {
        key_type: KeyType,
        rows: Relation,
        len: u64,
    },
    Moments {
        count: u64,
        mean: f64,
        deviation: f64,
    },
    Boundaries(Vec<f64>),
}

/// The state of the calls that share a name.
pub(crate) struct State {
    pub name: String,
    method: Method,
    /// Set by the first call whose values are not all null.
    key_type: OnceLock<KeyType>,
    /// Set by the first call on dates or times.
    time_unit: OnceLock<&'static str>,
    learned: OnceLock<Learned>,
    index: OnceLock<Index>,
}

impl State {
    pub(super) fn of(site: &mut Site, method: Method) -> Result<Arc<Self>> {
        if !site.has("name") {
            return Err(Error::spec("its state needs a name").with_help("add name => 'a_name'"));
        }
        let name = site.text("name")?;
        let state = site.shared.states.entry(name.clone()).or_insert_with(|| {
            let (key_type, time_unit, learned, index) = Default::default();
            Arc::new(Self { name, method, key_type, time_unit, learned, index })
        });
        if state.method != method {
            let (name, other) = (&state.name, state.method.function());
            return Err(Error::spec(format!(
                "the state \"{name}\" already belongs to a call of {other} that learns something else"
            ))
            .with_help("give one of them another name =>, or both the same arguments"));
        }
        Ok(Arc::clone(state))
    }

    /// Notes the type of a call's argument.
    pub fn take_type(&self, data_type: &DataType) -> Result<()> {
        if self.method.first_id().is_none() {
            return Ok(());
        }
        let ours = KeyType::of(lists::leaf_type(&plain_type(data_type)?))?;
        let unit = keys::time_unit(lists::leaf_type(data_type));
        keys::check_units(
            self.label(),
            unit.map(|unit| *self.time_unit.get_or_init(|| unit)),
            unit,
        )?;
        if ours == KeyType::Nothing || *self.key_type.get_or_init(|| ours) == ours {
            return Ok(());
        }
        Err(Error::spec(format!(
            "the vocabulary \"{}\" is given both {} and {} values",
            self.name,
            self.key_type().name(),
            ours.name()
        ))
        .with_help("cast them to one type, or give one call another name =>"))
    }

    fn key_type(&self) -> KeyType {
        self.key_type.get().copied().unwrap_or(KeyType::Nothing)
    }

    pub fn function(&self) -> &'static str {
        self.method.function()
    }

    pub fn label(&self) -> String {
        format!("{} \"{}\"", self.method.function(), self.name)
    }

    /// What, beside its rows, decides what it learns.
    pub fn identity(&self) -> String {
        format!("{:?}", (&self.name, self.method, self.key_type()))
    }

    pub(super) fn learned(&self) -> Result<&Learned> {
        self.learned.get().ok_or_else(not_ready)
    }

    pub fn has_learned(&self) -> bool {
        self.learned.get().is_some()
    }

    /// How many ids it gives, once it has learned, if it gives ids.
    pub fn size(&self) -> Option<u64> {
        match (self.learned.get()?, self.method) {
            (Learned::Vocabulary { len, .. }, method) => Some(method.first_id()? + len),
            (_, Method::QuantileBucket { n }) => Some(n),
            _ => None,
        }
    }

    /// Makes a vocabulary ready for [`Self::ids`]. Its commonest values come first, so they are
    /// the ones that stay in memory.
    pub fn index(&self, room: &Room, work: &Work) -> Result<()> {
        let (Learned::Vocabulary { rows, len, .. }, Some(first_id)) =
            (self.learned()?, self.method.first_id())
        else {
            return Ok(());
        };
        let fields = [("key", DataType::Binary), ("id", DataType::UInt64)];
        let fields = fields.map(|(name, data_type)| Field::new(name, data_type, true));
        let schema = Arc::new(Schema::new(fields.to_vec()));
        let numbered = rows.clone().into_one_piece().map(&schema.clone(), move |batch, first| {
            let ids = UInt64Array::from_iter_values((first_id + first..).take(batch.num_rows()));
            batch_of(&schema, vec![Arc::clone(batch.column(0)), Arc::new(ids)], batch.num_rows())
        });
        let repeated =
            |_| Error::state(format!("the vocabulary \"{}\" has a value twice", self.name));
        let _ = self.index.set(Index::build(&numbered, *len as usize, repeated, room, work)?);
        Ok(())
    }

    /// The id of each of `values`, or `otherwise` for an unseen or null one, and their nulls.
    pub(super) fn ids(
        &self,
        values: &ArrayRef,
        otherwise: i64,
    ) -> Result<(Vec<i64>, Option<NullBuffer>)> {
        let (Learned::Vocabulary { key_type, len, .. }, Some(index)) =
            (self.learned()?, self.index.get())
        else {
            return Err(not_ready());
        };
        let mut ids = vec![otherwise; values.len()];
        if *len > 0 {
            index.find(&key_type.encode(values)?, |row, id| ids[row] = id as i64)?;
        }
        Ok((ids, values.logical_nulls()))
    }
}

/// The type of a function that gives an id for each value.
pub(super) fn id_type(argument: &DataType) -> Result<DataType> {
    KeyType::of(lists::leaf_type(argument))?;
    Ok(lists::around(argument, DataType::Int64))
}

pub(super) fn id_array(ids: Vec<i64>, nulls: Option<NullBuffer>) -> ArrayRef {
    Arc::new(Int64Array::new(ids.into(), nulls))
}

pub(super) fn check_numeric(argument: &DataType) -> Result<()> {
    match lists::leaf_type(argument) {
        DataType::Null | DataType::Boolean => Ok(()),
        leaf if leaf.is_numeric() => Ok(()),
        leaf => Err(Error::spec(format!("it takes numbers, not {leaf}"))
            .with_help("cast the value, as in x::DOUBLE")),
    }
}
