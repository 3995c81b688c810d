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

/// A window of a volume is of so many runs. With more, requests would fall below 4 MiB.
const VOLUME_STRETCHES: usize = 3;

/// As [`deal`], for runs that are each a uniform sample of the source. As many windows as there are
/// runs each take a few long stretches, drawn at random. Where more are wanted, neighbours share
/// those stretches, and so can still be fetched together.
pub(crate) fn deal_stretches(
    run_blocks: impl Iterator<Item = usize>,
    windows: usize,
    mut rng: Rng,
) -> Vec<Vec<u32>> {
    let (mut stretches, mut first) = (Vec::new(), 0);
    for count in run_blocks {
        let cut = |part: usize| (first + count * part / VOLUME_STRETCHES) as u32;
        stretches.extend((0..VOLUME_STRETCHES).map(|part| cut(part)..cut(part + 1)));
        first += count;
    }
    rng.shuffle(&mut stretches);
    let (runs, mut hands) = (stretches.len() / VOLUME_STRETCHES, Vec::new());
    for (index, own) in stretches.chunks(VOLUME_STRETCHES).enumerate() {
        let parts = (windows * (index + 1) / runs - windows * index / runs).max(1);
        // Across the stretches, so that a small window has some of each.
        let longest = own.iter().map(ExactSizeIterator::len).max().unwrap_or(0);
        let across =
            (0..longest).flat_map(|at| own.iter().filter_map(move |it| it.clone().nth(at)));
        let blocks: Vec<_> = across.collect();
        for part in 0..parts {
            let mut hand =
                blocks[blocks.len() * part / parts..blocks.len() * (part + 1) / parts].to_vec();
            hand.sort_unstable();
            hands.extend((!hand.is_empty()).then_some(hand));
        }
    }
    hands
}
