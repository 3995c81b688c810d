//! What the calls that share a name learn.

use std::sync::OnceLock;

use arrow::array::{ArrayRef, AsArray, new_empty_array};
use arrow::buffer::NullBuffer;
use arrow::datatypes::DataType;
use serde::{Deserialize, Serialize};

use super::method::FitMethod;
use super::targets::encodings;
use crate::error::{Error, Result};
use crate::functions::keys::{self, KeyType};
use crate::functions::lists;
use crate::functions::loadable::not_ready;
use crate::functions::store::{KeyIndex, MemoryBudget};
use crate::query::Relation;
use crate::rows::plain_type;
use crate::task::Driver;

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
    /// Of quantiles. For `min_max` the two ends, and for a median itself, unless no value was seen.
    Boundaries(Vec<f64>),
    /// `len` rows of a key, and the count and the sum of its labels.
    Targets {
        key_type: KeyType,
        rows: Relation,
        len: u64,
        /// Of all labels.
        mean: f64,
        /// The count and the sum for null.
        nulls: (u64, f64),
    },
}

impl Learned {
    /// The type of its keys, its rows, and how many they are, if it is a table of values.
    pub(super) fn table(&self) -> Option<(KeyType, &Relation, u64)> {
        match self {
            Self::Vocabulary { key_type, rows, len }
            | Self::Targets { key_type, rows, len, .. } => Some((*key_type, rows, *len)),
            _ => None,
        }
    }
}

pub(crate) struct FittedState {
    pub name: String,
    pub(super) method: FitMethod,
    /// Set by the first call whose values are not all null.
    pub(super) key_type: OnceLock<KeyType>,
    /// Set by the first call on dates or times.
    pub(super) time_unit: OnceLock<&'static str>,
    pub(super) learned: OnceLock<Learned>,
    /// The vocabulary that it adds to, under `grow_fitted`.
    pub(super) earlier: OnceLock<Learned>,
    pub(super) index: OnceLock<KeyIndex>,
    /// For a mode, in place of an index: that value, or none.
    pub(in crate::functions) commonest: OnceLock<ArrayRef>,
}

impl FittedState {
    pub(super) fn new(name: String, method: FitMethod) -> Self {
        let (key_type, time_unit, learned, earlier, index, commonest) = Default::default();
        Self { name, method, key_type, time_unit, learned, earlier, index, commonest }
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
        let earlier = self.earlier().map(|it| it.0);
        earlier.or(self.key_type.get().copied()).unwrap_or(KeyType::Nothing)
    }

    /// Unless it is empty, when its type may be only a reader's guess.
    pub(super) fn earlier(&self) -> Option<(KeyType, &Relation, u64)> {
        self.earlier.get()?.table().filter(|it| it.2 > 0)
    }

    pub fn set_earlier(&self, learned: Learned) {
        let _ = self.earlier.set(learned);
    }

    pub fn is_vocabulary(&self) -> bool {
        self.method.is_vocabulary()
    }

    pub fn has_targets(&self) -> bool {
        matches!(self.method, FitMethod::TargetEncode { .. })
    }

    pub fn function(&self) -> &'static str {
        self.method.function()
    }

    pub fn label(&self) -> String {
        format!("{} \"{}\"", self.method.function(), self.name)
    }

    /// What, beside its rows, decides what it learns.
    pub fn identity(&self) -> String {
        format!("({:?}, {}, {:?})", self.name, self.method.key(), self.key_type())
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
            (Learned::Vocabulary { len, .. }, method) if method.is_vocabulary() => {
                Some(method.first_id()? + len)
            }
            (_, FitMethod::QuantileBucket { n }) => Some(n),
            _ => None,
        }
    }

    /// Makes a vocabulary ready for [`Self::ids`]. Its commonest values come first, so they are
    /// the ones that stay in memory.
    pub fn index(&self, budget: &MemoryBudget, driver: &Driver) -> Result<()> {
        let learned = self.learned()?;
        let Some(((key_type, rows, len), first_id)) = learned.table().zip(self.method.first_id())
        else {
            return Ok(());
        };
        let numbered = match (learned, self.method) {
            (_, FitMethod::Mode) => {
                let mut value = new_empty_array(&key_type.data_type());
                rows.read_all(&driver.context, |batch| {
                    key_type.decode(batch.column(0).as_binary()).map(|it| value = it)
                })?;
                let _ = self.commonest.set(value);
                return Ok(());
            }
            (&Learned::Targets { mean, .. }, FitMethod::TargetEncode { smoothing }) => {
                encodings(rows, mean, smoothing, &driver.context)?
            }
            _ => rows.clone().select(vec![0])?.into_one_partition().numbered(first_id),
        };
        let repeated =
            |_| Error::state(format!("the vocabulary \"{}\" has a value twice", self.name));
        let _ = self.index.set(KeyIndex::build(&numbered, len as usize, repeated, budget, driver)?);
        Ok(())
    }

    /// The id of each of `values`, or `otherwise` for an unseen or null one, and their nulls.
    pub fn ids(&self, values: &ArrayRef, otherwise: i64) -> Result<(Vec<i64>, Option<NullBuffer>)> {
        let Some(((key_type, _, len), index)) = self.learned()?.table().zip(self.index.get())
        else {
            return Err(not_ready());
        };
        let ids = match len {
            0 => vec![otherwise; values.len()],
            _ => index.ids(key_type, values, otherwise)?,
        };
        Ok((ids, values.logical_nulls()))
    }
}
