//! The SQL functions that are ours, one to a file.
//!
//! Each file gives a [`Definition`], from which both the calls and `docs/functions.md` are made. A
//! call's constant arguments are settled while the spec is planned, into a kernel of its own.
//! What a kernel must first learn or load is its [`Need`], which the plan provides.

mod alias_table;
mod call;
mod categorify;
mod chat;
mod definition;
mod enumerate;
pub(crate) mod fitted;
mod foreign;
mod foreign_call;
mod hash_bucket;
mod hash_fraction;
mod impute;
mod json_text;
mod kernel;
mod keys;
mod label_encode;
mod lists;
mod loadable;
mod lookup;
mod markers;
mod mask_tokens;
mod media;
mod min_max;
mod mix;
mod negatives;
mod one_hot;
mod quantile_bucket;
mod random;
mod reference;
mod signature;
mod site;
mod stack;
mod standard;
mod standardize;
mod store;
mod target_encode;
mod tokenize;
mod tokenize_chat;
mod tokenizer;
mod windows;

use std::sync::Arc;

use datafusion::logical_expr::ScalarUDF;

pub(crate) use alias_table::{Alias, Meaning, alias_names, aliases_named, cure_for};
pub(crate) use call::{Call, is_late};
pub(crate) use definition::Definition;
pub use foreign::{ForeignFailure, ForeignFunction};
pub(crate) use json_text::JsonText;
pub(crate) use kernel::Need;
pub(crate) use lists::leaf_type;
pub(crate) use markers::{AS_OF, MACRO_ARGUMENT, NAMED, UNNEST, WHOLE};
pub(crate) use media::info::OK;
pub(crate) use mix::COPIES;
pub use reference::function_reference;
pub(crate) use signature::{Takes, Timing};
pub(crate) use site::{CallEnvironment, CallSite};
pub(crate) use standard::mode::aggregates;
pub(crate) use standard::planned::{only_value, text_slice};
pub(crate) use standard::times::INTERVAL;
pub(crate) use store::MemoryBudget;

/// In the order of the reference.
pub(crate) const DEFINITIONS: &[&Definition] = &[
    &categorify::DEFINITION,
    &label_encode::DEFINITION,
    &standardize::DEFINITION,
    &min_max::DEFINITION,
    &impute::DEFINITION,
    &quantile_bucket::DEFINITION,
    &target_encode::DEFINITION,
    &one_hot::DEFINITION,
    &hash_bucket::DEFINITION,
    &hash_fraction::DEFINITION,
    &stack::DEFINITION,
    &tokenize::DEFINITION,
    &tokenize_chat::DEFINITION,
    &mask_tokens::DEFINITION,
    &lookup::DEFINITION,
    &negatives::DEFINITION,
    &windows::DEFINITION,
    &enumerate::DEFINITION,
    &media::decode_image::DEFINITION,
    &media::info::IMAGE,
    #[cfg(feature = "audio")]
    &media::decode_audio::DEFINITION,
    #[cfg(feature = "audio")]
    &media::info::AUDIO,
    &mix::DEFINITION,
    &standard::length::DEFINITION,
    &standard::logarithms::LOG1P,
    &standard::logarithms::EXPM1,
    &standard::times::DATE_DIFF,
    &standard::times::AS_INTERVAL,
    &standard::times::TIME_BUCKET,
    &standard::times::PARSE,
    &standard::regexp::EXTRACT,
    &standard::regexp::EXTRACT_ALL,
    &standard::regexp::SPLIT,
    &standard::json::EXTRACT,
    &standard::json::EXTRACT_STRING,
    &standard::json::SCALAR,
    &standard::json::ARRAY_LENGTH,
    &standard::json::KEYS,
    &standard::json::VALID,
];

/// The functions that are the same wherever they are called.
pub(crate) fn all() -> Vec<Arc<ScalarUDF>> {
    markers::functions().into_iter().chain([random::function()]).map(Arc::new).collect()
}
