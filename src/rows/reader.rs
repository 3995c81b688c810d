//! The bytes of some runs, end to end.

use std::collections::VecDeque;
use std::sync::Arc;

use super::run::Run;
use crate::error::Result;
use crate::task::TaskContext;

pub(crate) struct RunReader {
    runs: VecDeque<Arc<Run>>,
    /// In the first of them.
    offset: usize,
}

impl RunReader {
    pub fn new(runs: Vec<Arc<Run>>) -> Self {
        Self { runs: runs.into(), offset: 0 }
    }

    #[cfg(feature = "cluster")]
    pub fn skip(mut self, bytes: usize) -> Self {
        self.offset += bytes;
        while let Some(run) = self.runs.pop_front_if(|run| run.bytes() <= self.offset) {
            self.offset -= run.bytes();
        }
        self
    }

    /// Fills `out` with the next bytes, and gives the end of it for which none are left.
    pub fn fill<'a>(
        &mut self,
        mut out: &'a mut [u8],
        context: &TaskContext,
    ) -> Result<&'a mut [u8]> {
        while !out.is_empty()
            && let Some(run) = self.runs.front()
        {
            let len = out.len().min(run.bytes() - self.offset);
            let (now, rest) = out.split_at_mut(len);
            run.read_at(self.offset, now, context)?;
            (out, self.offset) = (rest, self.offset + len);
            if self.offset == run.bytes() {
                self.runs.pop_front();
                self.offset = 0;
            }
        }
        Ok(out)
    }
}
