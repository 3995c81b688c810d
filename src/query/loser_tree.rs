//! A tree of losers, which finds the least of many sorted inputs with one comparison for each level.

pub(super) struct LoserTree {
    /// The winner, and then the loser of each match. Node `n` is above `2n` and `2n + 1`, and the
    /// inputs follow the last.
    nodes: Vec<Contender>,
}

/// The start of an input's key, as its high and its low half, and the input's number.
type Contender = [u64; 3];

#[inline(always)]
fn contender(prefix: u128, input: usize) -> Contender {
    [(prefix >> 64) as u64, prefix as u64, input as u64]
}

#[inline(always)]
fn parts([high, low, input]: Contender) -> (u128, usize) {
    (u128::from(high) << 64 | u128::from(low), input as usize)
}

#[inline(always)]
fn is_before(a: Contender, b: Contender, break_tie: impl Fn(usize, usize) -> bool) -> bool {
    let (a, b) = (parts(a), parts(b));
    (a.0 < b.0) | (a.0 == b.0 && break_tie(a.1, b.1))
}

impl LoserTree {
    /// For at least one input. `break_tie` says if the first of two with one prefix comes first.
    pub fn new(prefixes: &[u128], break_tie: impl Fn(usize, usize) -> bool) -> Self {
        let inputs = prefixes.iter().enumerate().map(|(input, &prefix)| contender(prefix, input));
        let mut nodes = Vec::from_iter(inputs);
        let mut winners = nodes.repeat(2);
        for node in (1..nodes.len()).rev() {
            let (left, right) = (winners[2 * node], winners[2 * node + 1]);
            (winners[node], nodes[node]) =
                if is_before(left, right, &break_tie) { (left, right) } else { (right, left) };
        }
        nodes[0] = winners[1];
        Self { nodes }
    }

    /// Its prefix and its number.
    pub fn winner(&self) -> (u128, usize) {
        parts(self.nodes[0])
    }

    /// After the winner has moved on to an item with this `prefix`.
    #[inline]
    pub fn replay(&mut self, prefix: u128, break_tie: impl Fn(usize, usize) -> bool) {
        let input = self.winner().1;
        let (mut winner, mut node) = (contender(prefix, input), (input + self.nodes.len()) / 2);
        while node > 0 {
            let other = &mut self.nodes[node];
            // Either is as likely to win, so they are swapped with no branch.
            let swaps = u64::from(is_before(*other, winner, &break_tie)).wrapping_neg();
            for (own, other) in winner.iter_mut().zip(other) {
                let change = (*own ^ *other) & swaps;
                (*own, *other) = (*own ^ change, *other ^ change);
            }
            node /= 2;
        }
        self.nodes[0] = winner;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::Rng;

    #[test]
    fn the_winner_is_always_the_least_for_any_number_of_inputs() {
        for inputs in 1..40 {
            let mut rng = Rng::new("test", &[inputs as u64]);
            let mut keys = Vec::from_iter((0..inputs).map(|_| (rng.below(9) as u128) << 63));
            let mut tree = LoserTree::new(&keys, |a, b| a < b);
            for _ in 0..200 {
                assert_eq!(keys.iter().copied().zip(0..).min(), Some(tree.winner()));
                let key = &mut keys[tree.winner().1];
                *key += (rng.below(4) as u128) << 63;
                tree.replay(*key, |a, b| a < b);
            }
        }
    }
}
