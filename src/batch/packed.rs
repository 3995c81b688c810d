//! What keeps the rows of packed sequences apart: their bounds, and labels that stop at them.

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::buffer::{Buffer, OffsetBuffer};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Int64Type};

use super::IGNORED_LABEL;
use super::axis::Axis;
use super::dtype::DType;
use super::leaf::{Leaf, Level};
use super::tensor::TensorInfo;
use crate::error::{Error, Result};

/// The column that numbers each token within its row.
pub(crate) const POSITIONS: &str = "__positions";

/// A tensor about a whole batch of packed sequences. It comes only when `tensors` names it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extra {
    CuSeqlens,
    MaxSeqlen,
    /// Always false. With a cache, transformers' models let a row attend to those before it.
    UseCache,
}

impl Extra {
    pub const ALL: [Self; 3] = [Self::CuSeqlens, Self::MaxSeqlen, Self::UseCache];

    pub fn info(self) -> TensorInfo {
        let (name, dtype, axis) = match self {
            Self::CuSeqlens => ("__cu_seqlens", DType::I32, Axis::Offsets(vec![Axis::Segments])),
            Self::MaxSeqlen => ("__max_seqlen", DType::I32, Axis::Fixed(1)),
            Self::UseCache => ("__use_cache", DType::Bool, Axis::Fixed(1)),
        };
        TensorInfo::new(name, dtype, vec![axis], true)
    }
}

/// The rows of a batch of packed sequences.
pub(super) struct Packed {
    length: usize,
    /// For each sequence, where each of its rows starts and where the last ends.
    bounds: Vec<Vec<usize>>,
}

impl Packed {
    pub fn new(positions: &ArrayRef, length: usize) -> Self {
        let lists = positions.as_list::<i32>();
        let positions = lists.values().as_primitive::<Int64Type>().values();
        let bounds = lists.offsets().windows(2).map(|ends| {
            let own = &positions[ends[0] as usize..ends[1] as usize];
            let end = own.len().min(length);
            (0..end).filter(|&at| own[at] == 0).chain([end]).collect()
        });
        Self { length, bounds: bounds.collect() }
    }

    /// The length and the bytes of a tensor.
    pub fn tensor(&self, extra: Extra) -> Result<(usize, Buffer)> {
        // A sequence's padding counts as a row, since flash-attention leaves no token out.
        let flat = self.bounds.iter().enumerate().flat_map(|(sequence, bounds)| {
            bounds.iter().map(move |bound| sequence * self.length + bound)
        });
        let flat = flat.chain([self.bounds.len() * self.length]).map(i32::try_from);
        let mut flat = flat.collect::<Result<Vec<_>, _>>().map_err(|_| {
            Error::setting("a batch has more tokens than int32 can count")
                .with_help("lower --batch")
        })?;
        flat.dedup();
        Ok(match extra {
            Extra::CuSeqlens => (flat.len(), Buffer::from_vec(flat)),
            Extra::MaxSeqlen => {
                let longest = flat.windows(2).map(|ends| ends[1] - ends[0]).max().unwrap_or(0);
                (1, Buffer::from_vec(vec![longest]))
            }
            Extra::UseCache => (1, Buffer::from_vec(vec![0u8])),
        })
    }

    /// The elements of the tensor of `labels` that start a row and must be ignored.
    ///
    /// A model shifts labels that repeat its input, and so would predict a row's first token from
    /// the row before. Labels that repeat none of `inputs` are shifted already, or are classes.
    pub fn first_labels(
        &self,
        rows: &RecordBatch,
        labels: &Leaf,
        inputs: &[Leaf],
    ) -> Result<Vec<usize>> {
        let (offsets, labels) = tokens(rows, labels)?;
        let inputs = inputs.iter().map(|leaf| tokens(rows, leaf)).collect::<Result<Vec<_>>>()?;
        let mut places = Vec::new();
        for (sequence, bounds) in self.bounds.iter().enumerate() {
            for ends in bounds.windows(2) {
                let own = |offsets: &[i32]| {
                    let start = offsets[sequence] as usize;
                    start + ends[0]..start + ends[1]
                };
                let labels = &labels.values()[own(&offsets)];
                let repeats = |(offsets, ids): &(OffsetBuffer<i32>, Int64Array)| {
                    let mut pairs = labels.iter().zip(&ids.values()[own(offsets)]);
                    pairs.all(|(&label, &id)| label == id || label == IGNORED_LABEL)
                };
                if labels[0] != IGNORED_LABEL && inputs.iter().any(repeats) {
                    places.push(sequence * self.length + ends[0]);
                }
            }
        }
        Ok(places)
    }
}

/// The lists of a leaf that [has tokens](Leaf::has_tokens).
fn tokens(rows: &RecordBatch, leaf: &Leaf) -> Result<(OffsetBuffer<i32>, Int64Array)> {
    let mut array = rows.column(leaf.column);
    for level in &leaf.levels {
        if let Level::Field(index) = level {
            array = array.as_struct().column(*index);
        }
    }
    let lists = cast(array, &DataType::new_list(DataType::Int64, true))?;
    let lists = lists.as_list::<i32>();
    Ok((lists.offsets().clone(), lists.values().as_primitive().clone()))
}
