//! Counts, sums, means, moments and bits over frames.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type};

use super::counter::RowCounter;
use super::evaluator::{Evaluator, Sorted, for_counted, inputs};
use super::sliding::FrameFold;
use crate::error::Result;
use crate::query::accumulators::overflow;
use crate::query::measure::Measure;
use crate::query::order::{from_ordinals, ordinals};

/// `None` for a function or a type that has no evaluator here.
pub(super) fn evaluator(measure: &Measure, sorted: &Sorted) -> Option<Evaluator> {
    let data_type = measure.data_type();
    let is_exact = data_type.is_integer() || matches!(data_type, DataType::Decimal128(..));
    Some(match measure.name() {
        "count" | "regr_count" => count(measure, sorted),
        "sum" | "avg" if data_type == DataType::Float64 => float_sum(measure, sorted),
        "sum" | "avg" if is_exact => exact_sum(measure, sorted),
        "bit_and" if is_exact => bits(measure, sorted, |a, b| a & b),
        "bit_or" if is_exact => bits(measure, sorted, |a, b| a | b),
        "bit_xor" if is_exact => bits(measure, sorted, |a, b| a ^ b),
        "bool_and" => bits(measure, sorted, |a, b| a & b),
        "bool_or" => bits(measure, sorted, |a, b| a | b),
        name => moments(measure, sorted, statistic(name)?),
    })
}

/// 1 for each row that the aggregate takes.
pub(super) fn counter(measure: &Measure, sorted: &Sorted) -> RowCounter {
    let measure = measure.clone();
    RowCounter::new(sorted.pages.cursor(move |page| {
        Ok(for_counted(page.num_rows(), inputs(&measure, page)?.1.as_ref(), 0, |_| 1))
    }))
}

fn count(measure: &Measure, sorted: &Sorted) -> Evaluator {
    let mut ends = vec![[counter(measure, sorted), counter(measure, sorted)]; 3];
    Box::new(move |rows| {
        let counts = rows.iter().map(|row| {
            row.ranges().iter().zip(&mut ends).try_fold(0, |count, (rows, [start, end])| {
                Ok(count + (end.before(rows.end)?.0 - start.before(rows.start)?.0) as i64)
            })
        });
        Ok(Arc::new(Int64Array::from(counts.collect::<Result<Vec<_>>>()?)))
    })
}

/// `read` takes a page's arguments, and gives what makes the state of one of its rows.
fn folded<S: Clone + 'static, R: Fn(usize) -> S>(
    measure: &Measure,
    sorted: &Sorted,
    read: impl Fn(&[ArrayRef]) -> Result<R> + 'static,
    (nothing, combine): (S, impl Fn(&S, &S) -> S + Clone + 'static),
    finish: impl Fn(Vec<S>) -> Result<ArrayRef> + 'static,
) -> Evaluator {
    let (measure, skipped) = (measure.clone(), nothing.clone());
    let states = sorted.pages.cursor(move |page| {
        let (arguments, counted) = inputs(&measure, page)?;
        Ok(for_counted(page.num_rows(), counted.as_ref(), skipped.clone(), read(&arguments)?))
    });
    let mut sliding = FrameFold::new(states, nothing, combine);
    Box::new(move |rows| finish(rows.iter().map(|row| sliding.of(row)).collect::<Result<_>>()?))
}

fn floats(values: &ArrayRef) -> Result<Float64Array> {
    Ok(cast(values, &DataType::Float64)?.as_primitive::<Float64Type>().clone())
}

fn float_sum(measure: &Measure, sorted: &Sorted) -> Evaluator {
    let is_mean = measure.name() == "avg";
    let read = |arguments: &[ArrayRef]| {
        floats(&arguments[0]).map(|values| move |row| (values.value(row), 1u64))
    };
    let add = |a: &(f64, u64), b: &(f64, u64)| (a.0 + b.0, a.1 + b.1);
    folded(measure, sorted, read, ((0.0, 0), add), move |sums| {
        let result = |(sum, count): (f64, u64)| {
            (count > 0).then(|| if is_mean { sum / count as f64 } else { sum })
        };
        Ok(Arc::new(Float64Array::from_iter(sums.into_iter().map(result))))
    })
}

/// The sum is `None` once it has overflowed.
fn exact_sum(measure: &Measure, sorted: &Sorted) -> Evaluator {
    type Sum = (Option<i128>, u64);
    let (is_mean, data_type) = (measure.name() == "avg", measure.data_type());
    let result_scale = if let DataType::Decimal128(_, scale) = data_type { scale } else { 0 };
    let read = move |arguments: &[ArrayRef]| {
        // A mean has more decimal places than its values.
        let factor = match arguments[0].data_type() {
            DataType::Decimal128(_, scale) => 10i128.pow((result_scale - scale) as u32),
            _ => 1,
        };
        ordinals(&arguments[0]).map(|values| move |row| (values.value(row).checked_mul(factor), 1))
    };
    let add = |a: &Sum, b: &Sum| (a.0.zip(b.0).and_then(|(a, b)| a.checked_add(b)), a.1 + b.1);
    folded(measure, sorted, read, ((Some(0), 0), add), move |sums| {
        let result = |(sum, count): Sum| {
            let sum = sum.ok_or_else(overflow)?;
            Ok((count > 0).then(|| if is_mean { sum / i128::from(count) } else { sum }))
        };
        let results = sums.into_iter().map(result).collect::<Result<Decimal128Array>>()?;
        from_ordinals(results, &data_type).ok_or_else(overflow)
    })
}

fn bits(measure: &Measure, sorted: &Sorted, operator: fn(i128, i128) -> i128) -> Evaluator {
    let data_type = measure.data_type();
    let read = |arguments: &[ArrayRef]| {
        ordinals(&arguments[0]).map(|values| move |row| Some(values.value(row)))
    };
    let combine = move |a: &Option<i128>, b: &Option<i128>| {
        a.zip(*b).map(|(a, b)| operator(a, b)).or(*a).or(*b)
    };
    folded(measure, sorted, read, (None, combine), move |results| {
        let whole = if data_type.is_integer() { &data_type } else { &DataType::Int8 };
        Ok(cast(&from_ordinals(results.into(), whole).ok_or_else(overflow)?, &data_type)?)
    })
}

/// Of pairs, in the order of `regr_slope(y, x)`. The sums are of deviations from the means.
#[derive(Clone, Copy, Default)]
struct FrameMoments {
    count: f64,
    mean_y: f64,
    mean_x: f64,
    yy: f64,
    xx: f64,
    xy: f64,
}

impl FrameMoments {
    fn of(y: f64, x: f64) -> Self {
        // NaN for a value that is not finite, and else 0.
        let (dy, dx) = (y * 0.0, x * 0.0);
        Self { count: 1.0, mean_y: y, mean_x: x, yy: dy * dy, xx: dx * dx, xy: dx * dy + 0.0 }
    }

    /// The pairwise update of Chan, Golub and LeVeque.
    fn with(&self, other: &Self) -> Self {
        if self.count == 0.0 || other.count == 0.0 {
            return if self.count == 0.0 { *other } else { *self };
        }
        let count = self.count + other.count;
        let (dy, dx) = (other.mean_y - self.mean_y, other.mean_x - self.mean_x);
        let share = other.count / count;
        let size = self.count * share;
        Self {
            count,
            mean_y: self.mean_y + dy * share,
            mean_x: self.mean_x + dx * share,
            yy: self.yy + other.yy + dy * dy * size,
            xx: self.xx + other.xx + dx * dx * size,
            xy: self.xy + other.xy + dx * dy * size,
        }
    }

    fn sample(&self, sum: f64) -> Option<f64> {
        (self.count > 1.0).then(|| sum / (self.count - 1.0))
    }

    fn slope(&self) -> Option<f64> {
        (self.count > 1.0 && self.xx != 0.0).then(|| self.xy / self.xx)
    }

    fn correlation(&self) -> Option<f64> {
        self.slope().filter(|_| self.yy != 0.0).map(|_| self.xy / self.xx.sqrt() / self.yy.sqrt())
    }
}

/// For at least one row.
type Statistic = fn(&FrameMoments) -> Option<f64>;

fn statistic(name: &str) -> Option<Statistic> {
    Some(match name {
        "var" => |it| it.sample(it.yy),
        "var_pop" => |it| Some(it.yy / it.count),
        "stddev" => |it| it.sample(it.yy).map(f64::sqrt),
        "stddev_pop" => |it| Some((it.yy / it.count).sqrt()),
        "covar_samp" => |it| it.sample(it.xy),
        "covar_pop" => |it| Some(it.xy / it.count),
        "corr" => FrameMoments::correlation,
        "regr_slope" => FrameMoments::slope,
        "regr_intercept" => |it| it.slope().map(|slope| it.mean_y - slope * it.mean_x),
        "regr_r2" => |it| it.correlation().map(|r| r * r),
        "regr_avgx" => |it| Some(it.mean_x),
        "regr_avgy" => |it| Some(it.mean_y),
        "regr_sxx" => |it| Some(it.xx),
        "regr_syy" => |it| Some(it.yy),
        "regr_sxy" => |it| Some(it.xy),
        _ => return None,
    })
}

fn moments(measure: &Measure, sorted: &Sorted, statistic: Statistic) -> Evaluator {
    let read = |arguments: &[ArrayRef]| {
        let (y, x) = (floats(&arguments[0])?, floats(&arguments[arguments.len() - 1])?);
        Ok(move |row| FrameMoments::of(y.value(row), x.value(row)))
    };
    folded(measure, sorted, read, (FrameMoments::default(), FrameMoments::with), move |all| {
        let results = all.iter().map(|it| statistic(it).filter(|_| it.count > 0.0));
        Ok(Arc::new(Float64Array::from_iter(results)))
    })
}
