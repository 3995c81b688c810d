//! How many rows each view of an interleave gives each lane, while the shares and lanes stay the
//! same.
//!
//! Each step is a systematic sample. The views' shares are laid end to end, a lane has evenly
//! spaced points on them, and the points of all lanes together are evenly spaced too. So a lane and
//! the whole step both have the shares to within one row. From step to step the points move on by
//! the golden ratio, and a sum over any number of steps has a closed form.

/// The distance between two neighbouring points of a step.
const UNIT: u128 = 1 << 32;
const GOLDEN: u128 = 0x9e37_79b9;

pub(super) struct Phase {
    /// The distance between two points of one lane.
    spacing: u128,
    /// How far the points move in a step.
    stride: u128,
    /// Where each lane's first point is in the first step.
    offsets: Vec<u128>,
    /// Where each view starts, and the last ends: in spacings, and the rest.
    bounds: Vec<(u64, u128)>,
    /// Those of a step.
    pub rows: u64,
}

impl Phase {
    /// Steps count from its own first, which is step `start` of the run. Each lane has `width` rows
    /// in a step.
    pub fn new(start: u64, lanes: u64, width: u64, shares: &[u64]) -> Self {
        let spacing = u128::from(lanes) * UNIT;
        let stride = u128::from(lanes) * GOLDEN / UNIT * UNIT + GOLDEN;
        let first = (u128::from(start) * stride + UNIT / 2) % spacing;
        // Neighbours get points that are far apart, so a rank with several has the shares too.
        let mut by_point: Vec<_> = (0..lanes as usize).collect();
        by_point.sort_unstable_by_key(|lane| lane.reverse_bits());
        let mut offsets = vec![0; by_point.len()];
        for (point, lane) in (0..).zip(by_point) {
            offsets[lane] = (first + point * UNIT) % spacing;
        }
        let total = u128::from(shares.iter().sum::<u64>());
        let ends = shares.iter().scan(0, |sum, &share| {
            *sum += u128::from(share);
            let end = (*sum * u128::from(width) * spacing + total / 2) / total;
            Some(((end / spacing) as u64, end % spacing))
        });
        let bounds = [(0, 0)].into_iter().chain(ends).collect();
        Self { spacing, stride, offsets, bounds, rows: lanes * width }
    }

    pub fn lanes(&self) -> usize {
        self.offsets.len()
    }

    pub fn has(&self, view: usize) -> bool {
        self.bounds[view] != self.bounds[view + 1]
    }

    /// Gives, for a lane, the rows that it takes of `view` in `step`.
    pub fn rows_in(&self, view: usize, step: u64) -> impl Fn(usize) -> u64 {
        let moved = u128::from(step) * self.stride % self.spacing;
        move |lane| {
            let point = self.offsets[lane] + moved;
            let point = point.checked_sub(self.spacing).unwrap_or(point);
            let points =
                |(whole, rest): (u64, u128)| whole + u64::from(rest + point >= self.spacing);
            points(self.bounds[view + 1]) - points(self.bounds[view])
        }
    }

    /// The rows that `lane` takes of `view` before `step`.
    pub fn of_lane_before(&self, view: usize, lane: usize, step: u64) -> u64 {
        self.points_before(view, step, self.spacing, self.offsets[lane])
    }

    /// The rows that all lanes take of `view` before `step`.
    pub fn before(&self, view: usize, step: u64) -> u64 {
        self.points_before(view, step, UNIT, self.offsets[0] % UNIT)
    }

    fn points_before(&self, view: usize, step: u64, spacing: u128, offset: u128) -> u64 {
        let [from, to] = [view, view + 1].map(|bound| {
            let (whole, rest) = self.bounds[bound];
            let start = u128::from(whole) * self.spacing + rest + offset;
            floor_sum(step.into(), spacing, self.stride % spacing, start)
        });
        to.wrapping_sub(from) as u64
    }

    /// How many of the first `rows` that are taken of `view` each lane takes.
    pub fn split_among_lanes(&self, view: usize, rows: u64) -> Vec<u64> {
        let (mut step, mut past) = (0, MOST_ROWS / self.rows + 1);
        while past - step > 1 {
            let middle = step.midpoint(past);
            *(if self.before(view, middle) <= rows { &mut step } else { &mut past }) = middle;
        }
        let (mut rest, in_step) = (rows - self.before(view, step), self.rows_in(view, step));
        let of_lane = |lane| {
            let own = in_step(lane).min(rest);
            rest -= own;
            self.of_lane_before(view, lane, step) + own
        };
        (0..self.lanes()).map(of_lane).collect()
    }
}

/// The most rows that a stream can give, which keeps all sums within their types.
pub(crate) const MOST_ROWS: u64 = 1 << 62;

/// The sum of `(slope * i + start) / divisor` for `i` below `count`, modulo 2^128. It counts the
/// lattice points under a line, and swaps the axes as Euclid's algorithm does.
fn floor_sum(mut count: u128, mut divisor: u128, mut slope: u128, mut start: u128) -> u128 {
    let mut sum = 0u128;
    while count > 0 {
        let triangle = count * (count - 1) / 2;
        sum = sum.wrapping_add(triangle.wrapping_mul(slope / divisor));
        sum = sum.wrapping_add(count.wrapping_mul(start / divisor));
        slope %= divisor;
        let top = slope * count + start % divisor;
        (count, start, divisor, slope) = (top / divisor, top % divisor, slope, divisor);
    }
    sum
}
