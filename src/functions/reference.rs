//! The function reference, made from the definitions.

use super::DEFINITIONS;
use super::alias_table::alias_groups;
use super::definition::Definition;
use super::signature::Timing;

const INTRODUCTION: &str = "# Functions

<!-- Made by `loader functions > docs/functions.md` from src/functions/. The tests run its examples. -->

A spec can call these beside [DataFusion's own](https://datafusion.apache.org/user-guide/sql/scalar_functions.html).
Named arguments come in any order. An argument that is not a value of the row is a constant or a `$parameter`.
Each example runs in `queries/`, and its comments give the tensors.

- A function of one value also maps through lists, to any depth.
- A **fitted** function learns from the rows that reach it, or loads what `save_fitted` wrote: see [fitted.md](fitted.md).
- A **late** function runs on each batch, so its result is never stored and its draws are anew in each epoch. That holds in the final
  select list, and in a view, CTE, `UNION ALL`, `mix` or `interleave` whose column is only passed on to that list. It runs once if a
  later step filters, joins, groups or computes on it, in `CREATE TABLE … AS`, and in a subquery under `pack`.
- `pad` and `ragged` choose a tensor's layout: see [sequences.md](sequences.md).
";

const ALIASES: &str = "
## Names from other dialects

These are DuckDB's, Spark's and BigQuery's. Each is written out as other functions, by the table in `src/functions/aliases.sql`. A
function or macro of your own with such a name wins. [The dialect](dialect.md#functions) says where those engines differ.
";

/// What is rewritten in the syntax tree, and so has no definition: heading, usage, text, example.
const FORMS: &[[&str; 4]] = &[
    [
        "COLUMNS",
        "COLUMNS('regex')",
        "The expression around it, once for each column whose whole name matches, in the table's order.\n\n\
         Inside `stack`, the copies are its arguments. Otherwise each is a column that keeps its name, \
         after `alias_` if the item has an alias. Letter case is ignored only where nothing matches exactly. \
         It also takes a list of names, `*` and `* EXCLUDE (a, b)`.",
        "SELECT stack(COLUMNS('x[0-9]') * 10) AS x, -COLUMNS('y.*')
FROM (VALUES (1, 2, 3), (4, 5, 6)) t(x1, y, x2);
-- x: [[10, 30], [40, 60]]
-- y: [-2, -5]",
    ],
    [
        "random",
        "random()",
        "A float64 in [0, 1) from the seed: anew in each epoch in the final select list, and once \
         anywhere else.\n\nAs the last key of `ORDER BY`, it asks for the shuffle.",
        "SELECT random() < 1 AS below FROM range(2);
-- below: [1, 1]",
    ],
    [
        "TABLESAMPLE",
        "FROM t TABLESAMPLE (10 PERCENT)",
        "A sample of a table, view or subquery, drawn once from the seed.\n\n`(p PERCENT)`, \
         `BERNOULLI (p)` and `SYSTEM (p)` keep each row with a chance of p in 100. `(n ROWS)` keeps \
         exactly n, in a random order. `USING SAMPLE 10%` and `USING SAMPLE 1000 ROWS` do the same to all that `FROM` gives.",
        "SELECT count(*) AS n FROM range(1000) TABLESAMPLE (25 ROWS);
-- n: [25]",
    ],
    [
        "mix",
        "FROM mix(view => share, …, rows =>)",
        "The rows of several views in the given shares, repeating a view that is short.\n\n`rows` is \
         how many in all, by default as many as the views have together. Each row of a view comes \
         equally often, give or take one, and the seed decides once which rows get the extra. \
         Columns are matched by name. The views follow each other, so end with `ORDER BY random()`. \
         To see all of a large view in time, use [`interleave`](#interleave).",
        "CREATE VIEW web AS SELECT 0 AS source FROM range(1000);
CREATE VIEW code AS SELECT 1 AS source FROM range(10);
SELECT count(*) AS n FROM mix(web => 0.7, code => 0.3, rows => 200) GROUP BY source ORDER BY source;
-- n: [140, 60]",
    ],
    [
        "interleave",
        "FROM interleave(view => share, …)",
        "An endless stream from up to 1,000 views, in which every step has the given shares.\n\nEach \
         view is gone through in shuffled passes of its own. Columns are matched by name. It needs \
         `steps_per_epoch`, and `shares` changes the shares from a given step on: see \
         [long-runs.md](long-runs.md#several-sources).",
        "SET loader.batch = 4;
SET loader.steps_per_epoch = 1;
CREATE VIEW web AS SELECT 0 AS source FROM range(1000);
CREATE VIEW code AS SELECT 1 AS source FROM range(10);
SELECT source FROM interleave(web => 3, code => 1);
-- source: [0, 0, 0, 1]",
    ],
];

/// The reference of the SQL functions, as Markdown.
pub fn function_reference() -> String {
    let listed = || DEFINITIONS.iter().filter(|definition| !definition.name.starts_with("__"));
    let names = listed().map(|definition| definition.name).chain(FORMS.iter().map(|form| form[0]));
    let links: Vec<_> = names.map(|name| format!("[`{name}`](#{})", name.to_lowercase())).collect();
    let mut page = format!("{INTRODUCTION}\n{}\n", links.join(" · "));
    page.extend(listed().map(|definition| section(definition)));
    page.extend(FORMS.iter().map(|[name, usage, about, example]| {
        format!("\n## {name}\n\n`{usage}`\n\n{about}\n\n```sql\n{example}\n```\n")
    }));
    page += ALIASES;
    for (heading, forms) in alias_groups() {
        page += &format!("\n**{heading}.** `{}`\n", forms.join("`, `"));
    }
    page
}

fn section(definition: &Definition) -> String {
    let Definition { name, timing, parameters, about, example, .. } = definition;
    let timing = match timing {
        Timing::Once => "",
        Timing::Fitted => ", fitted",
        Timing::Late => ", late",
    };
    let rows: String =
        parameters.iter().map(|each| format!("| `{}` | {} |\n", each.name, each.about)).collect();
    format!(
        "\n## {name}\n\n`{}`{timing}\n\n{about}\n\n| Argument | Meaning |\n|---|---|\n{rows}\n```sql\n{example}\n```\n",
        definition.usage()
    )
}
