//! A seeded mutation fuzzer for the tests of our parsers.
//!
//! Each target runs a fixed set of cases. `FUZZ_SECONDS=600` runs it for that long instead, and
//! `FUZZ_CASE=n` starts at case n, which is how a failure is replayed.

mod parsers;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// No case should take a hundredth of this.
const HANG: Duration = Duration::from_secs(120);

pub(crate) struct Dice {
    seed: u64,
    throws: u64,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { seed, throws: 0 }
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.throws += 1;
        (xxh3_64_with_seed(&self.throws.to_le_bytes(), self.seed) % end.max(1) as u64) as usize
    }

    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }
}

/// `seed` with a few changes. `words` are what its format gives a meaning to.
pub(crate) fn mutate(seed: &[u8], words: &[&str], dice: &mut Dice) -> Vec<u8> {
    const EDGES: [&[u8]; 7] = [
        &[0],
        &[1],
        &[0x7f],
        &[0xff],
        &[0xff, 0xff, 0xff, 0x7f],
        &[0xfe, 0xff, 0xff, 0xff, 0x0f],
        &[0xff; 8],
    ];
    let mut bytes = seed.to_vec();
    // Most changes of length spoil a binary file's offsets before anything deeper is reached.
    let keeps_length = str::from_utf8(seed).is_err() && dice.below(8) > 0;
    for _ in 0..*dice.pick(&[1, 1, 1, 2, 2, 3, 6]) {
        let at = dice.below(bytes.len());
        let span = at..bytes.len().min(at + 1 + dice.below(16));
        match dice.below(if keeps_length { 3 } else { 10 }) {
            _ if bytes.is_empty() => {}
            0 => bytes[at] ^= 1 << dice.below(8),
            1 => bytes[at] = dice.below(256) as u8,
            2 => bytes[at..]
                .iter_mut()
                .zip(*dice.pick(&EDGES))
                .for_each(|(byte, edge)| *byte = *edge),
            3 => drop(bytes.drain(span)),
            4 => drop(bytes.splice(at..at, bytes[span].repeat(*dice.pick(&[1, 1, 2, 9, 300])))),
            5 => {
                let to = dice.below(bytes.len());
                bytes.splice(to..to, bytes[span].to_vec());
            }
            6 if dice.below(3) == 0 => bytes.truncate(at),
            7 => drop(bytes.splice(span, dice.pick(words).bytes())),
            _ => drop(bytes.splice(at..at, dice.pick(words).bytes())),
        }
    }
    bytes
}

/// Runs `case` until the cases or the time are used up. It says whether its input was accepted.
pub(crate) fn run(target: &'static str, cases: u64, mut case: impl FnMut(&mut Dice) -> bool) {
    let number =
        |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect("a whole number"));
    let (first, seconds) = (number("FUZZ_CASE").unwrap_or(0), number("FUZZ_SECONDS"));
    let (started, starts) = channel();
    std::thread::spawn(move || {
        let mut last = first;
        loop {
            match starts.recv_timeout(HANG) {
                Ok(index) => last = index,
                Err(RecvTimeoutError::Disconnected) => return,
                Err(RecvTimeoutError::Timeout) => {
                    // The test harness would keep back what `eprintln!` writes.
                    let message = format!("{target} hangs: FUZZ_CASE={last}\n");
                    let _ = std::io::Write::write_all(&mut std::io::stderr(), message.as_bytes());
                    std::process::abort();
                }
            }
        }
    });
    let (start, mut count, mut accepted) = (Instant::now(), 0, 0);
    while seconds.map_or(count < cases, |seconds| count == 0 || start.elapsed().as_secs() < seconds)
    {
        let index = first + count;
        started.send(index).expect("the watcher lives");
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Dice::new(index))));
        accepted +=
            u64::from(outcome.unwrap_or_else(|_| panic!("{target} fails: FUZZ_CASE={index}")));
        count += 1;
    }
    println!(
        "{target}: {count} cases, {accepted} accepted, {:.0} s",
        start.elapsed().as_secs_f64()
    );
    assert!(count < cases || (1..count).contains(&accepted), "the cases must reach both outcomes");
}
