//! The version that all the processes of a cluster must agree on.

use crate::error::{Error, Result};
use crate::tuning::Tuning;

/// Raised whenever stages, or their messages, change.
const PROTOCOL: u64 = 5;

pub(crate) fn release_name(tuning: &Tuning) -> String {
    format!("{} (protocol {})", env!("CARGO_PKG_VERSION"), PROTOCOL + tuning.later_protocol)
}

pub(super) fn check_release(clients: &str, ours: &str, who: &str) -> Result<()> {
    if clients == ours {
        return Ok(());
    }
    Err(Error::setting(format!("{who} runs loader {ours}, and the client runs {clients}"))
        .with_help("run one version on the client, the scheduler and every executor"))
}
