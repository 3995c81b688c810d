//! A spec as text and as a syntax tree: parsing, settings, parameters, and the passes that turn
//! our SQL into DataFusion's.

mod arguments;
mod calls;
mod clarify;
mod columns;
mod constant;
mod dialect;
mod interleave;
mod named_windows;
mod names;
mod outputs;
mod params;
mod refuse;
mod rewrite;
mod sampling;
mod script;
mod settings;
mod shadowing;
mod shares;
mod size;
mod skip_list;
mod syntax;
mod tables;
mod using;
mod walk;

pub(crate) use calls::{Calls, FIRST_HIDDEN_SITE, Host};
pub(crate) use clarify::clarify;
pub(crate) use interleave::{INTERLEAVED, InterleaveCall, expand_interleave};
pub(crate) use names::{KnownNames, respell};
pub(crate) use outputs::{Ending, OutputItem, take_ending, take_items};
pub(crate) use params::{Params, Use};
pub(crate) use rewrite::Rewriter;
pub(crate) use sampling::{expand_mixes, expand_samples};
pub(crate) use script::{Script, SpecText};
pub use settings::Setting;
pub use settings::Shuffle;
pub(crate) use settings::{FLOAT_WORDS, Settings, with_settings};
pub(crate) use shadowing::{mark_unnests, unmark_unnests};
pub(crate) use shares::ShareChanges;
pub(crate) use skip_list::SkipList;
pub(crate) use syntax::span_of;
pub(crate) use tables::{TableRequest, replace_tables};
pub(crate) use walk::each_expr;
