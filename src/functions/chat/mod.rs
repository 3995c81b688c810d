//! Chat templates as transformers renders them, and where each message lands in the text.
//!
//! MiniJinja runs the template. It differs from Jinja in how Python's values print and in some
//! filters and tests, and `python`, `dumps` and `builtins` make up for that.

mod builtins;
mod conversation;
mod dumps;
mod files;
mod python;
mod recorder;
mod template;
mod turns;

pub(super) use conversation::Conversation;
pub(super) use template::ChatTemplate;
pub(super) use turns::{Chat, TrainOn};
