//! Deals the blocks of runs over windows, so that each window samples the whole source evenly.

use crate::random::Rng;

/// A run is dealt as at least so many stretches, so that two of its rows seldom meet in two epochs.
const LEAST_STRETCHES: usize = 32;

/// Gives each window its blocks, in rising order. Blocks are numbered through the runs in turn.
///
/// Each window gets the same number of a run's blocks, give or take one. The odd blocks go round
/// the windows in an order that is drawn afresh for each round, so that over any stretch of the
/// source the windows stay level too. Dealing at random instead triples the variance of batch
/// means.
///
/// A run's rows are already in random order, so neighbouring windows can take neighbouring blocks,
/// from a start that is drawn. A rank's share of a run is then a few long reads.
pub(crate) fn deal(
    run_blocks: impl Iterator<Item = usize>,
    windows: usize,
    mut rng: Rng,
) -> Vec<Vec<u32>> {
    let mut hands = vec![Vec::new(); windows];
    let mut round: Vec<usize> = (0..windows).collect();
    rng.shuffle(&mut round);
    let (mut next_block, mut turn) = (0, 0);
    for count in run_blocks {
        let (each, odd) = (count / windows, count % windows);
        let mut takers = Vec::with_capacity(count);
        for dealt in 0..odd {
            if turn == windows {
                // The run's other odd blocks must miss the windows that have just had one.
                rng.shuffle(&mut round[..windows - dealt]);
                rng.shuffle(&mut round[odd - dealt..]);
                turn = 0;
            }
            takers.push(round[turn]);
            turn += 1;
        }
        let laps = LEAST_STRETCHES.div_ceil(windows).min(each).max(1);
        for lap in 0..laps {
            (each * lap / laps..each * (lap + 1) / laps).for_each(|_| takers.extend(0..windows));
            takers.sort_unstable();
            let start = rng.below(takers.len().max(1));
            takers.rotate_left(start);
            for window in takers.drain(..) {
                hands[window].push(next_block);
                next_block += 1;
            }
        }
    }
    hands.iter_mut().for_each(Vec::shrink_to_fit);
    hands
}
