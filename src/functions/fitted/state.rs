//! What the calls that share a name learn.

use std::sync::OnceLock;

use arrow::array::ArrayRef;
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::functions::keys::{self, KeyType};
use crate::functions::lists;
use crate::functions::loadable::not_ready;
use crate::functions::store::{KeyIndex, MemoryBudget};
use crate::query::Relation;
use crate::rows::plain_type;
use crate::task::Driver;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(in crate::functions) enum FitMethod {
    Categorify { min_count: u64, max_size: Option<u64> },
    LabelEncode,
    Standardize,
    QuantileBucket { n: u64 },
}

impl FitMethod {
    pub(super) fn function(self) -> &'static str {
        match self {
            Self::Categorify { .. } => "categorify",
            Self::LabelEncode => "label_encode",
            Self::Standardize => "standardize",
            Self::QuantileBucket { .. } => "quantile_bucket",
        }
    }

    /// The id of a vocabulary's first value, if it learns a vocabulary.
    pub(super) fn first_id(self) -> Option<u64> {
        match self {
            Self::Categorify { .. } => Some(3),
            Self::LabelEncode => Some(0),
            _ => None,
        }
    }
}

#[derive(Clone, Deserialize, Serialize)]
pub(crate) enum Learned {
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

pub(crate) struct FittedState {
    pub name: String,
    pub(super) method: FitMethod,
    /// Set by the first call whose values are not all null.
    pub(super) key_type: OnceLock<KeyType>,
    /// Set by the first call on dates or times.
    pub(super) time_unit: OnceLock<&'static str>,
    pub(super) learned: OnceLock<Learned>,
    pub(super) index: OnceLock<KeyIndex>,
}

impl FittedState {
    pub(super) fn new(name: String, method: FitMethod) -> Self {
        let (key_type, time_unit, learned, index) = Default::default();
        Self { name, method, key_type, time_unit, learned, index }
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

    pub(super) fn key_type(&self) -> KeyType {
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

    pub fn set_learned(&self, learned: Learned) {
        let _ = self.learned.set(learned);
    }

    pub fn learned(&self) -> Result<&Learned> {
        self.learned.get().ok_or_else(not_ready)
    }

    pub fn has_learned(&self) -> bool {
        self.learned.get().is_some()
    }

    /// How many ids it gives, once it has learned, if it gives ids.
    pub fn size(&self) -> Option<u64> {
        match (self.learned.get()?, self.method) {
            (Learned::Vocabulary { len, .. }, method) => Some(method.first_id()? + len),
            (_, FitMethod::QuantileBucket { n }) => Some(n),
            _ => None,
        }
    }

    /// Makes a vocabulary ready for [`Self::ids`]. Its commonest values come first, so they are
    /// the ones that stay in memory.
    pub fn index(&self, budget: &MemoryBudget, driver: &Driver) -> Result<()> {
        let (Learned::Vocabulary { rows, len, .. }, Some(first_id)) =
            (self.learned()?, self.method.first_id())
        else {
            return Ok(());
        };
        let numbered = rows.clone().select(vec![0])?.into_one_partition().numbered(first_id);
        let repeated =
            |_| Error::state(format!("the vocabulary \"{}\" has a value twice", self.name));
        let _ =
            self.index.set(KeyIndex::build(&numbered, *len as usize, repeated, budget, driver)?);
        Ok(())
    }

    /// The id of each of `values`, or `otherwise` for an unseen or null one, and their nulls.
    pub fn ids(&self, values: &ArrayRef, otherwise: i64) -> Result<(Vec<i64>, Option<NullBuffer>)> {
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
