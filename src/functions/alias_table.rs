//! The functions that are defined in SQL, in `aliases.sql`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

const TABLE: &str = include_str!("aliases.sql");

pub(crate) struct Alias {
    /// As in `if(c, a, b)`.
    pub form: &'static str,
    /// `None` if it takes any arguments.
    pub parameters: Option<Vec<&'static str>>,
    /// It is the form for a window.
    pub needs_over: bool,
    pub meaning: Meaning,
}

#[derive(Clone, Copy)]
pub(crate) enum Meaning {
    /// An expression over the parameters or, with none, a function's name.
    Sql(&'static str),
    /// With what to write instead.
    Refused(&'static str),
}

fn parse_line(line: &'static str) -> Vec<Alias> {
    let refusal = line.split_once(" ! ").map(|(forms, cure)| (forms, Meaning::Refused(cure)));
    let body = || line.split_once(" = ").map(|(forms, body)| (forms, Meaning::Sql(body)));
    let Some((forms, meaning)) = refusal.or_else(body).filter(|_| !line.starts_with("--")) else {
        return Vec::new();
    };
    let mut is_inside = false;
    let forms = forms.split(|c| {
        is_inside = c == '(' || is_inside && c != ')';
        c == ',' && !is_inside
    });
    let alias = |whole: &'static str| {
        let form = whole.trim().trim_end_matches(" OVER");
        let parameters = form.split_once('(').map(|(_, list)| {
            list.trim_end_matches(')').split(", ").filter(|it| !it.is_empty()).collect()
        });
        Alias { form, parameters, needs_over: whole.ends_with(" OVER"), meaning }
    };
    forms.map(alias).collect()
}

static BY_NAME: LazyLock<BTreeMap<&str, Vec<Alias>>> = LazyLock::new(|| {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for alias in TABLE.lines().flat_map(parse_line) {
        all.entry(alias.form.split('(').next().unwrap_or_default()).or_default().push(alias);
    }
    all
});

/// The first that fits a call is the one.
pub(crate) fn aliases_named(name: &str) -> &'static [Alias] {
    BY_NAME.get(name).map_or(&[], Vec::as_slice)
}

/// What to write, if a call of `name` is refused.
pub(crate) fn cure_for(name: &str) -> Option<&'static str> {
    aliases_named(name)
        .iter()
        .find_map(|it| if let Meaning::Refused(cure) = it.meaning { Some(cure) } else { None })
}

pub(crate) fn alias_names() -> impl Iterator<Item = &'static str> {
    BY_NAME.iter().filter(|it| matches!(it.1[0].meaning, Meaning::Sql(_))).map(|it| *it.0)
}

/// For the reference: each heading, with the forms that work.
pub(super) fn alias_groups() -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    TABLE.split("\n-- # ").skip(1).filter_map(|group| {
        let (heading, lines) = group.split_once('\n')?;
        let working = lines
            .lines()
            .flat_map(parse_line)
            .filter(|it| matches!(it.meaning, Meaning::Sql(_)) && !it.needs_over);
        Some((heading, working.map(|it| it.form).collect()))
    })
}
