//! The setting `shares`.

use crate::epoch::Shares;
use crate::error::{Error, Result};
use crate::value::Value;

const MAX_CHANGES: usize = 10_000;

/// From each step on, the shares of some views. The steps rise.
#[derive(Clone, Debug)]
pub(crate) struct ShareChanges(Vec<(u64, Vec<(String, f64)>)>);

impl ShareChanges {
    /// From text, or from a struct of structs. Shares with no step are those from step 0. The error
    /// is what the value should have been.
    pub(super) fn parse(value: &Value) -> Result<Self, String> {
        let form = || {
            "steps with shares, as in '0: web=0.7, code=0.3; 5000: web=0.4, code=0.6'".to_owned()
        };
        let entries = match value {
            Value::Text(text) => entries_of(text).ok_or_else(form)?,
            Value::Struct(all) if all.iter().all(|it| matches!(it.1, Value::Struct(_))) => {
                all.clone()
            }
            Value::Struct(_) => vec![("0".into(), value.clone())],
            _ => return Err(form()),
        };
        if !(1..=MAX_CHANGES).contains(&entries.len()) {
            return Err(format!("from 1 to {MAX_CHANGES} {}", form()));
        }
        let mut changes = Vec::new();
        for (step, shares) in entries {
            let (Ok(step), Value::Struct(shares)) = (step.trim().parse::<u64>(), shares) else {
                return Err(form());
            };
            let number = |(view, share): (String, Value)| match share.as_float() {
                Some(share) if (0.0..1e300).contains(&share) => Ok((view, share)),
                _ => Err(format!("numbers from 0 (see \"{view}\" at step {step})")),
            };
            let shares = shares.into_iter().map(number).collect::<Result<Vec<_>, _>>()?;
            if shares.iter().all(|it| it.1 == 0.0) {
                return Err(format!("above 0 for some view (see step {step})"));
            }
            changes.push((step, shares));
        }
        changes.sort_by_key(|it| it.0);
        match changes.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(twice) => Err(format!("given once for step {}", twice[0].0)),
            None => Ok(Self(changes)),
        }
    }

    /// `views` have the shares of the spec. One that a change leaves out gets none.
    pub fn resolve(changes: Option<&Self>, views: &[(String, f64)]) -> Result<Shares> {
        let of_step = |(step, named): &(u64, Vec<(String, f64)>)| {
            let mut shares = vec![None; views.len()];
            for (name, share) in named {
                let view = views.iter().position(|it| it.0.eq_ignore_ascii_case(name));
                let view = view.ok_or_else(|| {
                    Error::setting(format!(
                        "shares names \"{name}\", which is no view of the interleave"
                    ))
                    .suggest(name, views.iter().map(|it| &it.0))
                })?;
                if shares[view].replace(*share).is_some() {
                    return Err(Error::setting(format!(
                        "shares names \"{name}\" twice at step {step}"
                    )));
                }
            }
            Ok((*step, shares.into_iter().map(Option::unwrap_or_default).collect()))
        };
        let changes = changes.iter().flat_map(|it| &it.0).map(of_step).collect::<Result<_>>()?;
        Ok(Shares::new(views.iter().map(|it| it.1).collect(), changes))
    }
}

fn entries_of(text: &str) -> Option<Vec<(String, Value)>> {
    let share = |pair: &str| {
        let (view, share) = pair.rsplit_once('=')?;
        Some((view.trim().trim_matches('"').to_owned(), share.into()))
    };
    let entry = |entry: &str| {
        let (step, shares) = entry.split_once(':').unwrap_or(("0", entry));
        let shares = shares.split(',').filter(|it| !it.trim().is_empty()).map(share);
        Some((step.to_owned(), Value::Struct(shares.collect::<Option<_>>()?)))
    };
    text.split(';').filter(|it| !it.trim().is_empty()).map(entry).collect()
}
