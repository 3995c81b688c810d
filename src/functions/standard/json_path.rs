//! A place in a JSON value: a key, an index, a JSONPath such as `$.a[0]`, or a pointer such as
//! `/a/0`.

use serde_json::value::RawValue;

use crate::error::{Error, Result};
use crate::value::Value;

pub(super) struct JsonPath(Vec<PathStep>);

enum PathStep {
    Key(String),
    /// From the end if it is negative.
    Index(i64),
    /// A pointer's part is a key or an index, whichever fits.
    Either(String),
    EachItem,
}

impl JsonPath {
    pub fn new(path: &Value) -> Result<Self> {
        let steps = match path {
            Value::Int(index) => {
                i64::try_from(*index).ok().map(|index| vec![PathStep::Index(index)])
            }
            Value::Text(path) => match (path.strip_prefix('$'), path.strip_prefix('/')) {
                (Some(rest), _) => steps_of(rest),
                (_, Some(rest)) => Some(
                    rest.split('/')
                        .map(|it| PathStep::Either(it.replace("~1", "/").replace("~0", "~")))
                        .collect(),
                ),
                _ => Some(vec![PathStep::Key(path.clone())]),
            },
            _ => None,
        };
        steps.map(Self).ok_or_else(|| {
            Error::spec(format!("{path} is not a path in JSON"))
                .with_help("write a key, an index from 0, or steps such as '$.user.tags[0]' or '$.items[*].id'")
        })
    }

    pub fn finds_several(&self) -> bool {
        self.0.iter().any(|step| matches!(step, PathStep::EachItem))
    }

    /// Each is left as it was written, so that no number is rounded.
    pub fn find<'a>(&self, json: &'a str) -> serde_json::Result<Vec<&'a RawValue>> {
        let mut found = vec![serde_json::from_str::<&RawValue>(json)?];
        for step in &self.0 {
            for value in std::mem::take(&mut found) {
                let index = match (step, value.get().as_bytes()[0]) {
                    (PathStep::Key(key) | PathStep::Either(key), b'{') => {
                        found.extend(
                            members(value)?.into_iter().find(|it| it.0 == *key).map(|it| it.1),
                        );
                        continue;
                    }
                    (PathStep::EachItem, b'[') => {
                        found.extend(items(value)?);
                        continue;
                    }
                    (PathStep::Index(index), b'[') => *index,
                    (PathStep::Either(index), b'[') => index.parse().unwrap_or(i64::MAX),
                    _ => continue,
                };
                let items = items(value)?;
                let at = if index < 0 { index + items.len() as i64 } else { index };
                found.extend(usize::try_from(at).ok().and_then(|at| items.get(at)));
            }
        }
        Ok(found)
    }
}

pub(super) fn items(array: &RawValue) -> serde_json::Result<Vec<&RawValue>> {
    serde_json::from_str(array.get())
}

/// In their order.
pub(super) fn members(object: &RawValue) -> serde_json::Result<Vec<(String, &RawValue)>> {
    struct MemberVisitor;
    impl<'de> serde::de::Visitor<'de> for MemberVisitor {
        type Value = Vec<(String, &'de RawValue)>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: serde::de::MapAccess<'de>>(
            self,
            mut map: A,
        ) -> Result<Self::Value, A::Error> {
            std::iter::from_fn(|| map.next_entry().transpose()).collect()
        }
    }
    serde::Deserializer::deserialize_map(
        &mut serde_json::Deserializer::from_str(object.get()),
        MemberVisitor,
    )
}

fn steps_of(mut rest: &str) -> Option<Vec<PathStep>> {
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let key = |(key, rest): (&str, _)| (PathStep::Key(key.into()), rest);
        let step;
        (step, rest) = if let Some(quoted) = rest.strip_prefix(".\"") {
            key(quoted.split_once('"')?)
        } else if let Some(quoted) = rest.strip_prefix("['") {
            key(quoted.split_once("']")?)
        } else if let Some(name) = rest.strip_prefix('.') {
            key(Some(name.split_at(name.find(['.', '[']).unwrap_or(name.len())))
                .filter(|it| !["", "*", "**"].contains(&it.0))?)
        } else {
            match rest.strip_prefix('[')?.split_once(']')? {
                ("*", rest) => (PathStep::EachItem, rest),
                (index, rest) => {
                    (PathStep::Index(index.trim_start_matches('#').parse().ok()?), rest)
                }
            }
        };
        steps.push(step);
    }
    Some(steps)
}
