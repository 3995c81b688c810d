//! Stages, their tasks, and the threads that run them.

mod cancel;
mod context;
mod helpers;
mod memo;
mod runner;
mod stage;
mod threads;

pub(crate) use cancel::CancelToken;
pub(crate) use context::TaskContext;
pub(crate) use helpers::HelperThreads;
pub(crate) use memo::Memo;
pub(crate) use runner::{Driver, LocalRunner, Runner};
pub(crate) use stage::{AnyStage, Stage, TaskOutput, register_stage};
pub(crate) use threads::{Threads, guarded, on_own_thread, reserve_scratch, thread};
