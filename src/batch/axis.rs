//! The axes of a tensor, as they are known before any batch.

/// One axis of a tensor. A `depth` counts lists from the outermost, which is 0.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Axis {
    /// The rows of the batch: `B`.
    Rows,
    /// The same length in every batch.
    Fixed(usize),
    /// A padded list, whose length each batch decides: `L`.
    Padded {
        /// Which list.
        depth: usize,
    },
    /// The items of all of a batch's ragged lists: `N`.
    Items {
        /// Which list.
        depth: usize,
    },
    /// The segments of a batch of packed sequences: `S`.
    Segments,
    /// One more than the product of these, as for offsets: `B + 1`.
    Offsets(Vec<Axis>),
}

impl Axis {
    /// Padded lists are numbered unless the tensor has `one_list`.
    pub(super) fn name(&self, one_list: bool) -> String {
        match self {
            Self::Rows => "B".into(),
            Self::Fixed(length) => length.to_string(),
            Self::Padded { .. } if one_list => "L".into(),
            Self::Padded { depth } => format!("L{}", depth + 1),
            Self::Items { depth: 0 } => "N".into(),
            Self::Items { depth } => format!("N{}", depth + 1),
            Self::Segments => "S".into(),
            Self::Offsets(axes) => {
                let names: Vec<_> = axes.iter().map(|axis| axis.name(one_list)).collect();
                format!("{} + 1", names.join(" × "))
            }
        }
    }
}
