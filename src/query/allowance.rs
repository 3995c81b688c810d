//! The memory that an expression may take at once.
//!
//! A step that is about to build something large says so first. If that is for many rows, they are
//! evaluated again, fewer at a time. If it is for one, it is reserved or refused.

use std::cell::RefCell;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::memory::{Kind, MIB, Pool, Reservation};

/// What a thread's own reservation covers.
pub(super) const ALLOWANCE_BYTES: usize = 4 * MIB;
/// With no pool, as when the planner folds constants.
const UNPOOLED_BYTES: usize = 16 * MIB;

struct Evaluation {
    rows: usize,
    memory: Option<Reservation>,
    largest_bytes: usize,
}

thread_local! {
    /// DataFusion's expressions pass no context down.
    static CURRENT: RefCell<Option<Evaluation>> = const { RefCell::new(None) };
}

/// Says that `what` is about to build `bytes`.
pub(crate) fn charge(bytes: usize, what: &str) -> Result<()> {
    CURRENT.with_borrow_mut(|current| {
        let Some(Evaluation { rows, memory, largest_bytes }) = current else { return Ok(()) };
        *largest_bytes = bytes.max(*largest_bytes);
        match memory {
            _ if bytes <= ALLOWANCE_BYTES => Ok(()),
            // Its arguments are there beside it, and a buffer that grows is copied.
            Some(memory) if *rows == 1 => {
                memory.cover_value(bytes, 2, format_args!("one value of {what}"))
            }
            None if *rows == 1 && bytes <= UNPOOLED_BYTES => Ok(()),
            _ => Err(Error::memory(format_args!("a value of {what} is too large"))),
        }
    })
}

pub(super) struct Evaluated<T> {
    /// `None` if the rows were too many.
    pub value: Option<T>,
    /// How many such rows fit easily.
    pub fitting_rows: usize,
    pub _memory: Option<Reservation>,
}

/// Runs `evaluate`, which works on `rows` rows, and takes its charges.
pub(super) fn within<T>(
    rows: usize,
    pool: Option<&Arc<Pool>>,
    evaluate: impl FnOnce() -> Result<T>,
) -> Result<Evaluated<T>> {
    let memory = pool.filter(|_| rows == 1).map(|pool| pool.nothing(Kind::Query));
    let outer = CURRENT.replace(Some(Evaluation { rows, memory, largest_bytes: 0 }));
    let result = evaluate();
    let (largest_bytes, memory) =
        CURRENT.replace(outer).map_or((0, None), |own| (own.largest_bytes, own.memory));
    let is_over = rows > 1 && largest_bytes > ALLOWANCE_BYTES;
    Ok(Evaluated {
        value: if is_over { None } else { Some(result?) },
        fitting_rows: (rows.saturating_mul(ALLOWANCE_BYTES / 2) / largest_bytes.max(1)).max(1),
        _memory: memory,
    })
}
