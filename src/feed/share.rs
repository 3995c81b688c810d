//! A rank's share of an epoch.

use std::sync::Arc;

use crate::epoch::Schedule;
use crate::snapshot::EpochOrder;

/// One rank's part of one epoch, or of one round of it.
pub(crate) struct Share {
    pub order: Arc<EpochOrder>,
    pub schedule: Schedule,
    pub rank: u64,
    /// The steps of the epoch that come before those of `schedule`.
    pub first_step: u64,
}
