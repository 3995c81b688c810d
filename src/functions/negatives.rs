//! `negatives`: sampled ids that a row did not choose.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, FixedSizeListArray, UInt32Array, new_empty_array,
};
use arrow::compute::{cast, concat, take};
use arrow::datatypes::{DataType, Float64Type};
use datafusion::logical_expr::LogicalPlan;

use super::definition::Definition;
use super::kernel::{Kernel, Need};
use super::keys::{self, KeyType};
use super::lists;
use super::loadable::{Loadable, not_ready};
use super::signature::{Takes, Timing, parameter};
use super::site::CallSite;
use super::store::MemoryBudget;
use crate::error::{Error, Result};
use crate::memory::{Kind, Pool, Reservation};
use crate::query::Relation;
use crate::random::Rng;
use crate::rows::{batch_bytes, compact, item_of, plain_type};
use crate::task::Driver;

/// After this many excluded draws in a row, the draw is made among the other ids alone.
const MAX_REJECTIONS: usize = 64;

pub(super) const DEFINITION: Definition = Definition {
    name: "negatives",
    timing: Timing::Late,
    parameters: &[
        parameter(
            "view",
            Takes::Constant,
            "The name of a view, or a path, of ids and, optionally, their weights.",
        ),
        parameter("n", Takes::Constant, "How many ids each row gets."),
        parameter(
            "exclude",
            Takes::MaybeExpression,
            "An id, or a list of ids, that the row must not get.",
        ),
        parameter(
            "power",
            Takes::Default("0"),
            "An id's chance goes with its weight to this power: 0 is uniform, and 0.75 is word2vec's. The weight 0 is never drawn.",
        ),
    ],
    about: "A fixed-size list of n ids, drawn with replacement, anew in each epoch.\n\nThe view stays \
            in memory, at about 28 bytes for each integer id.",
    example: "CREATE VIEW items AS SELECT * FROM (VALUES (7, 10), (8, 30), (9, 0)) t(id, weight);
SELECT negatives('items', 3, exclude => seen) AS other FROM (VALUES (7), (8)) t(seen);
-- other: [[8, 8, 8], [7, 7, 7]]",
    build: |site| {
        let n = site.count("n", 1..=1 << 20)? as usize;
        let pool = Arc::clone(&site.shared.threads.pool);
        Ok(Arc::new(Negatives { sampler: Arc::new(Sampler::of(site)?), n, pool }))
    },
};

struct Sampler {
    name: String,
    plan: LogicalPlan,
    id_type: DataType,
    key_type: KeyType,
    power: f64,
    loaded: OnceLock<WeightedIds>,
}

struct WeightedIds {
    ids: ArrayRef,
    keys: BinaryArray,
    /// The running sum of the chances.
    ends: Vec<f64>,
    _memory: Reservation,
}

impl Sampler {
    fn of(site: &mut CallSite) -> Result<Self> {
        let (power, (name, plan)) = (site.number("power", -8.0..=8.0)?, site.view()?);
        let id_type = match &plan.schema().fields()[..] {
            [id] if power == 0.0 => plain_type(id.data_type())?,
            [id, weight] if weight.data_type().is_numeric() => plain_type(id.data_type())?,
            _ => {
                return Err(Error::spec(format!(
                    "'{name}' must have an id and a weight that is a number"
                ))
                .with_help("define it as SELECT id, count(*) FROM … GROUP BY id"));
            }
        };
        Ok(Self {
            key_type: KeyType::of(&id_type)?,
            name,
            plan,
            id_type,
            power,
            loaded: OnceLock::new(),
        })
    }
}

impl Loadable for Sampler {
    fn label(&self) -> String {
        format!("'{}' for negatives", self.name)
    }

    fn view(&self) -> Option<&LogicalPlan> {
        Some(&self.plan)
    }

    fn load(&self, rows: Option<Relation>, _: &MemoryBudget, driver: &Driver) -> Result<()> {
        let wrong = |what: &str| {
            Error::data(format!("negatives: '{}' {what}", self.name))
                .with_help("give it ids that are not null, with finite weights from 0, not all 0")
        };
        let (mut parts, mut ends, mut total) =
            (vec![new_empty_array(&self.id_type)], Vec::new(), 0.0);
        let (mut memory, label) = (driver.context.pool.nothing(Kind::Query), self.label());
        rows.ok_or_else(not_ready)?.read_all(&driver.context, |batch| {
            // The ids in parts and whole, their keys, and a vector that grows by doubling.
            memory.grow(3 * batch_bytes(&batch.project(&[0])?) + 20 * batch.num_rows(), &label)?;
            if batch.columns().iter().any(|column| column.logical_null_count() > 0) {
                return Err(wrong("has a null"));
            }
            let weights =
                batch.columns().get(1).map(|it| cast(it, &DataType::Float64)).transpose()?;
            for row in 0..batch.num_rows() {
                let weight =
                    weights.as_ref().map_or(1.0, |it| it.as_primitive::<Float64Type>().value(row));
                total += if weight == 0.0 { 0.0 } else { weight.powf(self.power) };
                if !(weight >= 0.0 && weight.is_finite() && total.is_finite()) {
                    return Err(wrong(&format!(
                        "gives {} the weight {weight}",
                        keys::show(batch.column(0), row)
                    )));
                }
                ends.push(total);
            }
            parts.push(cast(batch.column(0), &self.id_type)?);
            Ok(())
        })?;
        if total == 0.0 {
            return Err(wrong("has no id to draw"));
        }
        let ids = concat(&parts.iter().map(AsRef::as_ref).collect::<Vec<_>>())?;
        drop(parts);
        ends.shrink_to_fit();
        let keys = self.key_type.encode(&ids)?;
        memory.resize(
            ids.get_buffer_memory_size() + keys.get_buffer_memory_size() + 8 * ends.len(),
            &label,
        )?;
        let _ = self.loaded.set(WeightedIds { ids, keys, ends, _memory: memory });
        Ok(())
    }
}

impl WeightedIds {
    fn draw(&self, mut fraction: impl FnMut() -> f64, excluded: &HashSet<&[u8]>) -> Option<usize> {
        let is_allowed =
            |&at: &usize| at < self.ends.len() && !excluded.contains(self.keys.value(at));
        let total = self.ends.last()?;
        let draws = (0..MAX_REJECTIONS).map(|_| fraction() * total);
        if let Some(found) =
            draws.map(|point| self.ends.partition_point(|&end| end <= point)).find(is_allowed)
        {
            return Some(found);
        }
        let chance =
            |at: usize| self.ends[at] - at.checked_sub(1).map_or(0.0, |before| self.ends[before]);
        let allowed = || (0..self.ends.len()).filter(is_allowed).filter(|&at| chance(at) > 0.0);
        let mut point = fraction() * allowed().map(chance).sum::<f64>();
        let reached = allowed().find(|&at| {
            point -= chance(at);
            point < 0.0
        });
        reached.or_else(|| allowed().next_back())
    }
}

struct Negatives {
    sampler: Arc<Sampler>,
    n: usize,
    pool: Arc<Pool>,
}

impl Kernel for Negatives {
    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let Sampler { name, id_type, key_type, .. } = &*self.sampler;
        if let [exclude, _] = arguments {
            let one = item_of(exclude).map_or(exclude.clone(), |item| item.data_type().clone());
            keys::check_units(
                format_args!("'{name}'"),
                keys::time_unit(id_type),
                keys::time_unit(&one),
            )?;
            if !key_type.meets(KeyType::of(&one)?) {
                return Err(Error::spec(format!(
                    "'{name}' has {id_type} ids, and exclude is {exclude}"
                ))
                .with_help("cast one of them"));
            }
        }
        Ok(DataType::FixedSizeList(lists::item(id_type.clone()), self.n as i32))
    }

    fn invoke(&self, arguments: &[ArrayRef]) -> Result<ArrayRef> {
        let contents = self.sampler.loaded.get().ok_or_else(not_ready)?;
        let seeds = arguments[arguments.len() - 1].as_primitive::<Float64Type>().values();
        let count = seeds.len() * self.n;
        let _memory =
            self.pool.reserve(Kind::Prefetch, count * 12, format_args!("{count} negatives"))?;
        let (offsets, exclude) = match arguments {
            [exclude, _] if exclude.data_type().is_nested() => compact(exclude)?,
            [exclude, _] => (lists::offsets(vec![1; seeds.len()])?, Arc::clone(exclude)),
            _ => (lists::offsets(vec![0; seeds.len()])?, new_empty_array(&DataType::Null)),
        };
        let exclude = self.sampler.key_type.encode(&exclude)?;
        let (mut drawn, mut excluded) = (Vec::with_capacity(count), HashSet::new());
        for (seed, own) in seeds.iter().zip(offsets.windows(2)) {
            let own = (own[0] as usize..own[1] as usize).filter(|&at| exclude.is_valid(at));
            excluded.clear();
            excluded.extend(own.map(|at| exclude.value(at)));
            let (rng, mut taken) = (Rng::new("negatives", &[seed.to_bits()]), 0);
            for _ in 0..self.n {
                let fraction = || {
                    taken += 1;
                    rng.fraction_at(taken)
                };
                let at = contents.draw(fraction, &excluded).ok_or_else(|| {
                    Error::data(format!(
                        "a row excludes every id that '{}' can give",
                        self.sampler.name
                    ))
                    .with_help("exclude less, or filter such rows out")
                })?;
                drawn.push(at as u32);
            }
        }
        let ids = take(&contents.ids, &UInt32Array::from(drawn), None)?;
        let item = lists::item(self.sampler.id_type.clone());
        Ok(Arc::new(FixedSizeListArray::try_new(item, self.n as i32, ids, None)?))
    }

    fn need(&self) -> Option<Need> {
        Some(Need::Loaded(Arc::clone(&self.sampler) as _))
    }

    fn draws(&self) -> bool {
        true
    }
}
