//! The one integration-test binary, with a module for each topic.

mod cache;
mod embedding;
mod epochs;
mod library;
mod memory;
mod program;
mod provider;
mod queries;
mod shuffle;
mod sql_files;
mod support;
