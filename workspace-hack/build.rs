//! Here so that the manifest can ask for features of the crates that macros use.

fn main() {}
