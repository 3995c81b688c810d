//! The one integration-test binary, with a module for each topic.

mod sql_files;
mod support;
