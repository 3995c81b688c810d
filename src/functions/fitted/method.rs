//! What a fitted function learns, with the arguments that decide it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(in crate::functions) enum FitMethod {
    Categorify { min_count: u64, max_size: Option<u64>, unseen_buckets: u64 },
    LabelEncode,
    Standardize,
    QuantileBucket { n: u64 },
    MinMax,
    Mean,
    Median,
    Mode,
    TargetEncode { smoothing: f64 },
}

impl FitMethod {
    pub(super) fn function(self) -> &'static str {
        match self {
            Self::Categorify { .. } => "categorify",
            Self::LabelEncode => "label_encode",
            Self::Standardize => "standardize",
            Self::QuantileBucket { .. } => "quantile_bucket",
            Self::MinMax => "min_max",
            Self::Mean | Self::Median | Self::Mode => "impute",
            Self::TargetEncode { .. } => "target_encode",
        }
    }

    /// The id of its first value, if it learns a table of values.
    pub(super) fn first_id(self) -> Option<u64> {
        match self {
            Self::Categorify { unseen_buckets, .. } => Some(2 + unseen_buckets),
            Self::LabelEncode | Self::Mode | Self::TargetEncode { .. } => Some(0),
            _ => None,
        }
    }

    /// Whether its function gives the ids of that table.
    pub(super) fn is_vocabulary(self) -> bool {
        matches!(self, Self::Categorify { .. } | Self::LabelEncode)
    }

    /// A key that is seen less often is not kept.
    pub(super) fn least_count(self) -> i64 {
        if let Self::Categorify { min_count, .. } = self { min_count as i64 } else { 0 }
    }

    pub(super) fn has_moments(self) -> bool {
        matches!(self, Self::Standardize | Self::Mean)
    }

    /// As a saved state has them.
    pub(super) fn arguments(self) -> BTreeMap<String, Value> {
        let given: Vec<(_, Value)> = match self {
            Self::Categorify { min_count, max_size, unseen_buckets } => vec![
                ("min_count", min_count.into()),
                ("max_size", max_size.into()),
                ("unseen_buckets", Some(unseen_buckets).filter(|it| *it > 1).into()),
            ],
            Self::QuantileBucket { n } => vec![("n", n.into())],
            Self::TargetEncode { smoothing } => vec![("smoothing", smoothing.into())],
            Self::Mean => vec![("with", "mean".into())],
            Self::Median => vec![("with", "median".into())],
            Self::Mode => vec![("with", "mode".into())],
            Self::LabelEncode | Self::Standardize | Self::MinMax => Vec::new(),
        };
        given
            .into_iter()
            .filter(|it| !it.1.is_null())
            .map(|(name, value)| (name.into(), value))
            .collect()
    }

    /// For cache keys, which must stay as they were before `unseen_buckets`.
    pub(super) fn key(self) -> String {
        format!("{self:?}").replace(", unseen_buckets: 1 }", " }")
    }
}
