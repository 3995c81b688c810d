//! The SQL functions that are ours, one to a file.
//!
//! Each file gives a [`Definition`], from which both the calls and `docs/functions.md` are made. A
//! call's constant arguments are settled while the spec is planned, into a kernel of its own.
//! What a kernel must first learn or load is its [`Need`], which the plan provides.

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
mod mix;
mod negatives;
mod quantile_bucket;
mod random;
mod reference;
mod signature;
mod site;
mod stack;
mod standardize;
mod store;
mod tokenize;
mod tokenize_chat;
mod tokenizer;
mod windows;

use std::sync::Arc;

use datafusion::logical_expr::ScalarUDF;

pub(crate) use call::{Call, is_late};
pub(crate) use definition::Definition;
pub use foreign::{ForeignFailure, ForeignFunction};
pub(crate) use json_text::JsonText;
pub(crate) use kernel::Need;
pub(crate) use lists::leaf_type;
pub(crate) use markers::{NAMED, UNNEST, WHOLE};
pub(crate) use media::info::OK;
pub(crate) use mix::COPIES;
pub use reference::function_reference;
pub(crate) use signature::{Takes, Timing};
pub(crate) use site::{CallEnvironment, CallSite};
pub(crate) use store::MemoryBudget;

/// In the order of the reference.
pub(crate) const DEFINITIONS: &[&Definition] = &[
    &categorify::DEFINITION,
    &label_encode::DEFINITION,
    &standardize::DEFINITION,
    &quantile_bucket::DEFINITION,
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
];

/// The functions that are the same wherever they are called.
pub(crate) fn all() -> Vec<Arc<ScalarUDF>> {
    markers::functions().into_iter().chain([random::function()]).map(Arc::new).collect()
}
