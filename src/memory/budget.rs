//! How the user's limit is divided.

use serde::Serialize;

pub(crate) const KIB: usize = 1 << 10;
pub(crate) const MIB: usize = 1 << 20;
pub(crate) const MIN_LIMIT_BYTES: usize = 128 * MIB;

/// The code pages that a query touches, the planner's heap, and thread stacks.
const PROGRAM_BYTES: usize = 44 * MIB;
/// One part in this many of the rest covers what the allocator holds beyond what was asked.
const SLACK_DIVISOR: usize = 8;

/// How the `memory` setting is divided.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Budget {
    /// The whole limit.
    pub limit_bytes: usize,
    /// Set aside for the program's own pages.
    pub program_bytes: usize,
    /// Set aside for the allocator's slack.
    pub slack_bytes: usize,
    /// What readers, the query, the shuffle and prefetched batches share.
    pub pool_bytes: usize,
}

impl Budget {
    pub(crate) fn new(limit_bytes: usize) -> Self {
        let rest = limit_bytes.saturating_sub(PROGRAM_BYTES);
        let slack_bytes = rest / SLACK_DIVISOR;
        Self {
            limit_bytes,
            program_bytes: PROGRAM_BYTES,
            slack_bytes,
            pool_bytes: rest - slack_bytes,
        }
    }

    /// A round limit whose pool holds `pool_bytes`, and the stages that come after them.
    pub(crate) fn limit_for(pool_bytes: usize) -> usize {
        const LATER_STAGES_BYTES: usize = 48 * MIB;
        const STEP: usize = 64 * MIB;
        let pool_bytes = pool_bytes.saturating_add(pool_bytes / 4 + LATER_STAGES_BYTES);
        let limit = pool_bytes.saturating_add(pool_bytes / (SLACK_DIVISOR - 1) + PROGRAM_BYTES);
        limit.div_ceil(STEP).saturating_mul(STEP)
    }
}

/// Bytes for a person to read: `912 B`, `1.5 MiB`.
pub(crate) fn show_bytes(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}
