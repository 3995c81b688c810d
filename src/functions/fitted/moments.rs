//! The mean and the spread of a column, from those of its partitions.

use crate::functions::keys::{float_key, float_of};

/// Sums of distances from the first value, so that a large mean costs no precision.
#[derive(Clone, Copy, Default)]
pub(super) struct Sums {
    pub count: i64,
    first: f64,
    sum: f64,
    squares: f64,
}

impl Sums {
    pub fn with(mut self, number: f64) -> Self {
        if self.count == 0 {
            self.first = number;
        }
        let distance = number - self.first;
        self.count += 1;
        self.sum += distance;
        self.squares += distance * distance;
        self
    }

    pub fn moments(self) -> Moments {
        let shift = self.sum / self.count as f64;
        let spread = self.squares - shift * self.sum;
        Moments { count: self.count, mean: self.first + shift, spread }
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Moments {
    pub count: i64,
    pub mean: f64,
    /// The sum of squared distances from the mean.
    pub spread: f64,
}

impl Moments {
    pub fn key(self) -> Vec<u8> {
        [self.mean, self.spread].map(float_key).concat()
    }

    pub fn from_row(key: &[u8], count: i64) -> Self {
        let (mean, spread) = key[key.len() - 16..].split_at(8);
        Self { count, mean: float_of(mean), spread: float_of(spread) }
    }

    /// The update of Chan, Golub and LeVeque.
    pub fn merge(&mut self, other: Self) {
        let (gap, weight) = (other.mean - self.mean, self.count as f64);
        self.count += other.count;
        let share = other.count as f64 / self.count as f64;
        self.mean += gap * share;
        self.spread += other.spread + gap * weight * share * gap;
    }
}
