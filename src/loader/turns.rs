//! Which pass the loader's position belongs to, when several are open at once.
//!
//! The position is that of the pass that last started or gave a batch. That leaves two ways for a
//! checkpoint to describe another loop than the one that goes on, and both are closed here.

use crate::epoch::Place;
use crate::error::{Error, Result};

#[derive(Default)]
pub(super) struct Turns {
    /// Oldest first.
    open: Vec<OpenPass>,
    /// `None` if the caller has since moved the position itself.
    owner: Option<u64>,
    started: u64,
}

struct OpenPass {
    id: u64,
    place: Place,
    batches: u64,
    /// The pass that had the position when this one started.
    displaced: Option<u64>,
    /// A state was taken that describes a newer pass.
    is_misreported: bool,
}

impl Turns {
    pub fn start(&mut self, place: Place) -> u64 {
        self.started += 1;
        let (id, displaced) = (self.started, self.owner.replace(self.started));
        self.open.push(OpenPass { id, place, batches: 0, displaced, is_misreported: false });
        id
    }

    pub fn disown(&mut self) {
        self.owner = None;
    }

    pub fn note_batch(&mut self, id: u64, place: &Place) {
        self.owner = Some(id);
        if let Some(turn) = self.open.iter_mut().find(|turn| turn.id == id) {
            turn.place.clone_from(place);
            turn.batches += 1;
        }
    }

    pub fn note_state_taken(&mut self, place: &Place) {
        for older in self.open.iter_mut().filter(|turn| Some(turn.id) < self.owner) {
            older.is_misreported |= older.place != *place;
        }
    }

    /// Fails if going on would leave a checkpoint that does not describe this pass.
    pub fn check(&self, id: u64) -> Result<()> {
        if self.open.iter().any(|turn| turn.id == id && turn.is_misreported) {
            return Err(Error::state(
                "a newer loop over this loader was started inside this one, and the state that was taken since describes that loop",
            )
            .with_help("give the other loop a loader of its own, and do not resume from that state"));
        }
        Ok(())
    }

    /// Where to go back to, if the pass was only a look at one batch from inside another pass.
    pub fn end(&mut self, id: u64, epoch: u64) -> Option<Place> {
        let turn = self.open.extract_if(.., |turn| turn.id == id).next()?;
        let is_look = self.owner == Some(id) && turn.batches <= 1 && turn.place.epoch == epoch;
        let outer = self.open.iter().find(|outer| Some(outer.id) == turn.displaced);
        let outer = outer.filter(|outer| is_look && outer.batches > 0)?;
        self.owner = Some(outer.id);
        Some(outer.place.clone())
    }
}
