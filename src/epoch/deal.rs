//! Deals the blocks of runs over windows, so that each window samples the whole source evenly.

use crate::random::Rng;

/// Gives each window its blocks, in rising order. Blocks are numbered through the runs in turn.
///
/// Each window gets the same number of a run's blocks, give or take one. The odd blocks go round
/// the windows in an order that is drawn afresh for each round, so that over any stretch of the
/// source the windows stay level too. Dealing at random instead triples the variance of batch means.
pub(crate) fn deal(
    run_blocks: impl Iterator<Item = usize>,
    windows: usize,
    mut rng: Rng,
) -> Vec<Vec<u32>> {
    let mut hands = vec![Vec::new(); windows];
    let mut round: Vec<usize> = (0..windows).collect();
    rng.shuffle(&mut round);
    let (mut first, mut turn) = (0, 0);
    for count in run_blocks {
        let mut blocks: Vec<u32> = (first..first + count as u32).collect();
        first += count as u32;
        rng.shuffle(&mut blocks);
        let (even, odd) = blocks.split_at(count - count % windows);
        even.iter().enumerate().for_each(|(index, &block)| hands[index % windows].push(block));
        for (dealt, &block) in odd.iter().enumerate() {
            if turn == windows {
                // The run's other odd blocks must miss the windows that have just had one.
                rng.shuffle(&mut round[..windows - dealt]);
                rng.shuffle(&mut round[odd.len() - dealt..]);
                turn = 0;
            }
            hands[round[turn]].push(block);
            turn += 1;
        }
    }
    for hand in &mut hands {
        hand.sort_unstable();
        hand.shrink_to_fit();
    }
    hands
}
