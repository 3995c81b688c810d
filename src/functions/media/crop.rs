//! Which part of an image is kept. Sizes are a width and then a height.

use crate::random::Rng;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Crop {
    /// The whole, stretched.
    None,
    /// The largest part of the output's shape or, if it is random, one down to `min_area` of that.
    OfShape { is_random: bool, min_area: f64 },
    /// torchvision's `Resize(side)`, and then `CenterCrop` or `RandomCrop`.
    AfterResize { is_random: bool, side: usize },
    /// Its `RandomResizedCrop`.
    OfAnyShape { min_area: f64, aspect: [f64; 2] },
}

/// Along one axis: `len` pixels from `start` are resized to `resized`, of which the output has
/// those from `skipped` on.
#[derive(Clone, Copy)]
pub(super) struct AxisPart {
    pub start: f64,
    pub len: f64,
    resized: usize,
    skipped: usize,
}

/// The draws before this one are for the area, the place and the flip.
const FIRST_ATTEMPT_DRAW: u64 = 4;
pub(super) const FLIP_DRAW: u64 = 3;

impl Crop {
    pub fn draws(self) -> bool {
        match self {
            Self::None => false,
            Self::OfShape { is_random, .. } | Self::AfterResize { is_random, .. } => is_random,
            Self::OfAnyShape { .. } => true,
        }
    }

    /// Whether the part is cut out first, so that the filter sees no pixel around it.
    pub fn cuts_first(self) -> bool {
        matches!(self, Self::OfAnyShape { .. })
    }

    pub fn parts(self, size: [u32; 2], output: [usize; 2], rng: Rng) -> [AxisPart; 2] {
        let (size, axes) = (size.map(f64::from), [0, 1]);
        let place = |axis: usize| if self.draws() { rng.fraction_at(1 + axis as u64) } else { 0.5 };
        let part =
            |axis: usize, start, len| AxisPart { start, len, resized: output[axis], skipped: 0 };
        match self {
            Self::None => axes.map(|axis| part(axis, 0.0, size[axis])),
            Self::OfShape { is_random, min_area } => {
                let area =
                    if is_random { 1.0 - rng.fraction_at(0) * (1.0 - min_area) } else { 1.0 };
                let scale =
                    (size[0] / output[0] as f64).min(size[1] / output[1] as f64) * area.sqrt();
                axes.map(|axis| {
                    let len = (output[axis] as f64 * scale).min(size[axis]);
                    part(axis, (size[axis] - len) * place(axis), len)
                })
            }
            Self::AfterResize { is_random, side } => axes.map(|axis| {
                let resized = (side as f64 * size[axis] / size[0].min(size[1])) as usize;
                let spare = (resized - output[axis]) as f64;
                let skipped = if is_random {
                    (spare + 1.0) * place(axis)
                } else {
                    (spare / 2.0).round_ties_even()
                };
                AxisPart { start: 0.0, len: size[axis], resized, skipped: skipped as usize }
            }),
            Self::OfAnyShape { min_area, aspect } => {
                match drawn_size(size, min_area, aspect, rng) {
                    Some(kept) => axes.map(|it| {
                        part(it, ((size[it] - kept[it] + 1.0) * place(it)).floor(), kept[it])
                    }),
                    None => {
                        let kept =
                            [size[1] * aspect[1], size[0] / aspect[0]].map(f64::round_ties_even);
                        let kept = axes.map(|axis| kept[axis].clamp(1.0, size[axis]));
                        axes.map(|axis| {
                            part(axis, ((size[axis] - kept[axis]) / 2.0).floor(), kept[axis])
                        })
                    }
                }
            }
        }
    }
}

/// An area that is uniform and a ratio whose logarithm is, if one of ten such draws fits.
fn drawn_size(
    size: [f64; 2],
    min_area: f64,
    [least, most]: [f64; 2],
    rng: Rng,
) -> Option<[f64; 2]> {
    (0..10).find_map(|attempt| {
        let [area, ratio] = [0, 1].map(|at| rng.fraction_at(FIRST_ATTEMPT_DRAW + 2 * attempt + at));
        let area = size[0] * size[1] * (min_area + area * (1.0 - min_area));
        let ratio = least * (most / least).powf(ratio);
        let kept = [area * ratio, area / ratio].map(|square| square.sqrt().round_ties_even());
        (0..2).all(|axis| (1.0..=size[axis]).contains(&kept[axis])).then_some(kept)
    })
}

impl AxisPart {
    /// The start and the length, in the image, of what an output of `pixels` shows.
    pub fn shown(self, pixels: usize) -> [f64; 2] {
        if self.resized == pixels {
            return [self.start, self.len];
        }
        let at = |pixel: usize| self.len * (pixel as f64 / self.resized as f64);
        let start = at(self.skipped);
        // A sum that is rounded up must not pass the image's edge.
        [start, (at(self.skipped + pixels) - start).min((self.len - start).next_down())]
    }

    /// The nearest pixel of the image to each of the output's. The steps are summed as Pillow sums
    /// them, which decides the ties.
    pub fn nearest(self, pixels: usize, size: u32) -> Vec<usize> {
        let step = self.len / self.resized as f64;
        let places =
            std::iter::successors(Some(self.start.fract() + step / 2.0), |at| Some(at + step));
        let pixel = |at: f64| (self.start as usize + at as usize).min(size as usize - 1);
        places.skip(self.skipped).take(pixels).map(pixel).collect()
    }
}
