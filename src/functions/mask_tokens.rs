//! `mask_tokens`: the inputs and labels of masked-language modelling, as BERT drew them.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type};

use super::definition::Definition;
use super::kernel::{Kernel, Need};
use super::signature::{Takes, Timing, parameter};
use super::tokenize::TOKENIZER;
use super::tokenize_chat::{labelled, labelled_type};
use super::tokenizer::Tokenizer;
use crate::batch::IGNORED_LABEL;
use crate::error::{Error, Result};
use crate::random::Rng;
use crate::rows::{compact, item_of};

pub(super) const DEFINITION: Definition = Definition {
    name: "mask_tokens",
    timing: Timing::Late,
    parameters: &[
        parameter("ids", Takes::Expression, "A list of token ids."),
        TOKENIZER,
        parameter("probability", Takes::Default("0.15"), "Each token's chance of being chosen."),
        parameter("mask_token", Takes::MaybeConstant, "Default: `[MASK]` or `<mask>`."),
    ],
    about: "A struct of `ids` with some tokens hidden, anew in each epoch, and `labels`: the true ids \
            of those, and −100 elsewhere.\n\nOf the chosen tokens, 80% become the mask token, 10% become \
            a random token, and 10% stay. Special tokens are never chosen. `labels` pads with −100.",
    example:
        "SELECT mask_tokens(tokenize('my card', 'data/bert'), 'data/bert', probability => 1) AS m;
-- m__labels: [[-100, 58, 31, -100]]",
    build: |site| {
        let names = match site.has("mask_token") {
            true => vec![site.text("mask_token")?],
            false => vec!["[MASK]".into(), "<mask>".into()],
        };
        let probability = site.number("probability", 0.0..=1.0)?;
        Ok(Arc::new(MaskTokens { tokenizer: Tokenizer::of(site)?, probability, names }))
    },
};

struct MaskTokens {
    tokenizer: Arc<Tokenizer>,
    probability: f64,
    /// What the mask token may be called.
    names: Vec<String>,
}

impl Kernel for MaskTokens {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        match item_of(&arguments[0]) {
            Ok(item) if item.data_type().is_integer() => Ok(labelled_type()),
            _ => Err(Error::spec(format!("it takes a list of token ids, not {}", arguments[0]))
                .with_help("give it what tokenize gives")),
        }
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let vocabulary = self.tokenizer.vocabulary()?;
        let mask = self.names.iter().find_map(|name| vocabulary.id(name)).ok_or_else(|| {
            Error::spec(format!("the tokenizer has no token {}", self.names.join(" or ")))
                .with_help("name one that it has, with mask_token =>")
        })?;
        let (offsets, ids) = compact(&arguments[0])?;
        let ids = cast(&ids, &DataType::Int64)?;
        if ids.null_count() > 0 {
            return Err(
                Error::data("a token id is null").with_help("take the nulls out of the list")
            );
        }
        let mut ids = ids.as_primitive::<Int64Type>().values().to_vec();
        let mut labels = vec![IGNORED_LABEL; ids.len()];
        for (ends, seed) in offsets.windows(2).zip(arguments[1].as_primitive::<Float64Type>()) {
            let seed = [seed.unwrap_or_default().to_bits()];
            let (chances, mut others) = (Rng::new("mask_tokens", &seed), Rng::new("tokens", &seed));
            for (place, at) in (0..).zip(ends[0] as usize..ends[1] as usize) {
                let draw = chances.fraction_at(place) / self.probability;
                if draw < 1.0 && !vocabulary.is_special(ids[at]) {
                    labels[at] = ids[at];
                    ids[at] = match draw {
                        ..0.8 => mask,
                        ..0.9 => others.below(vocabulary.size) as i64,
                        _ => ids[at],
                    };
                }
            }
        }
        labelled(offsets, ids, labels)
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Loaded(Arc::clone(&self.tokenizer) as _))
    }

    fn draws(&self) -> bool {
        true
    }
}
