//! How a snapshot's rows are ordered, and what is stored with them for an epoch to go by.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::rows::{Codec, schema_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum RowOrder {
    Ordered,
    Shuffled,
    /// In order of a tag that numbers the sort keys, and shuffled within each.
    Grouped,
}

/// How the stored rows are told from the query's, where they are not the same. The numbers are
/// stored beside the rows, so they change no order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum RowNumbering {
    /// Each has the number of the row that it is, or is a copy of.
    Counted,
    /// Each is a packed sequence, and comes with a last column that lists its rows' numbers.
    Listed,
}

/// A row's tags follow its fixed-width columns: first its weight, and then its size or its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Arrangement {
    pub order: RowOrder,
    /// The column of `sample_by`.
    pub weight: Option<usize>,
    /// The column whose length, or whose number, is a row's size.
    pub size: Option<usize>,
    /// Each epoch packs the rows by their sizes. Otherwise it buckets them.
    pub packs: bool,
    pub numbering: Option<RowNumbering>,
}

impl Arrangement {
    pub const ORDERED: Self =
        Self { order: RowOrder::Ordered, weight: None, size: None, packs: false, numbering: None };

    pub fn is_ordered(self) -> bool {
        self.order == RowOrder::Ordered
    }

    pub fn is_bucketed(self) -> bool {
        self.size.is_some() && !self.packs
    }

    /// For the keys of shards, which must stay the same for those that a cache has already.
    pub fn key(self) -> String {
        match self {
            Self { weight: None, packs: false, numbering: None, order, size } => {
                size.map_or_else(|| format!("{order:?}"), |size| format!("Bucketed({size})"))
            }
            _ => format!("{self:?}"),
        }
    }

    /// Whether the index has the sum of each block's weights or, if there are none, of its sizes.
    pub(super) fn has_sums(self) -> bool {
        self.weight.is_some() || self.packs
    }

    fn has_last_tag(self) -> bool {
        self.size.is_some() || self.order == RowOrder::Grouped
    }

    pub(super) fn tags(self) -> usize {
        usize::from(self.weight.is_some()) + usize::from(self.has_last_tag())
    }

    /// `row` may also be one of tags alone.
    #[inline]
    pub(super) fn weight_of(self, codec: &Codec, row: &[u8]) -> u64 {
        codec.tag_before(row, usize::from(self.has_last_tag()))
    }

    pub(super) fn codec(self, stored: &SchemaRef, widths: &[u8]) -> Result<Arc<Codec>> {
        let tags = (0..self.tags()).map(|_| Arc::new(Field::new("tag", DataType::UInt64, true)));
        let fields: Vec<_> = stored.fields().iter().cloned().chain(tags).collect();
        Codec::narrowed(&Arc::new(Schema::new(fields)), widths)
    }

    /// For the tags of rows with a size, which are also stored alone.
    pub(super) fn tag_codec(self) -> Result<Arc<Codec>> {
        self.codec(&Arc::new(Schema::empty()), &[])
    }

    pub(super) fn number_codec(self) -> Result<Arc<Codec>> {
        let data_type = match self.numbering {
            Some(RowNumbering::Listed) => DataType::new_list(DataType::Int64, true),
            _ => DataType::Int64,
        };
        Codec::new(&schema_of([("numbers", data_type)]))
    }
}
