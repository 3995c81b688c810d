"""Random expressions that mean the same in both dialects, and have one right value."""

import re

from .tables import DATES, TEXTS, TIMES

SCALARS = ["int", "int", "int", "float", "float", "float", "text", "date", "bool", "time"]
LITERALS = {
    "int": ["0", "1", "2", "3", "(-1)", "7"],
    "float": [f"'{n}'::DOUBLE" for n in (0, "-0.0", 0.5, 1, 1, 2, -1.5, "NaN", "inf", "-inf")],
    "text": [f"'{text}'" for text in TEXTS],
    "bool": ["true", "false"],
    "date": [f"DATE '{date}'" for date in DATES],
    "time": [f"TIMESTAMP '{time}'" for time in TIMES],
    "list": ["[1::BIGINT]", "[2::BIGINT, NULL, 0]", "[]::BIGINT[]"],
}
NULLS = {"int": "BIGINT", "float": "DOUBLE", "text": "TEXT", "bool": "BOOLEAN", "date": "DATE"}
NULLS |= {"time": "TIMESTAMP", "list": "BIGINT[]"}
CHOICES = {
    "compare": ["=", "=", "<>", "<", "<=", ">", ">="],
    "not": ["", "NOT "],
    "small": ["1", "2", "3"],
    "index": ["1", "2", "3", "-1"],
    "fraction": ["0", "0.25", "0.3", "0.5", "0.9", "1"],
    "distinct": ["", "", "DISTINCT "],
    "unit": ["month", "week", "day", "hour"],
    "extreme": ["min", "max"],
}

# In a form, <int> is any expression of that kind, <T> one of the form's own kind, and <U> one of
# some scalar kind, the same throughout. <name!> is a literal, and the rest are CHOICES.
ANY_KIND = [
    "coalesce(<T>, <T>)",
    "if(<bool>, <T>, <T>)",
    "CASE WHEN <bool> THEN <T> ELSE <T> END",
    "CASE WHEN <bool> THEN <T> WHEN <bool> THEN <T> END",
    "CASE <U> WHEN <U> THEN <T> WHEN <U!> THEN <T> ELSE <T> END",
]
ANY_SCALAR = ["nullif(<T>, <T>)", "greatest(<T>, <T>)", "least(<T>, <T>)"]
FORMS = {
    "int": [
        "(<int> + <int>)",
        "(<int> - <int>)",
        "(<int> * <int!>)",
        "(<int> % <small>)",
        "(- <int>)",
        "abs(<int>)",
        "<bool>::BIGINT",
        "length(<text>)::BIGINT",
        "array_length(<list>)::BIGINT",
        "(<list>)[<index>]",
        "extract(day FROM <date>)::BIGINT",
        "(<date> - <date>)",
        "(<int> & <int>)",
        "(<int> | <int>)",
        "extract(hour FROM <time>)::BIGINT",
        "strpos(<text>, <text>)::BIGINT",
        "length(<list>)::BIGINT",
        "(<list>)[<int>]",
        "list_position(<list>, coalesce(<int>, 0))::BIGINT",
        "list_max(<list>)",
        "(<int> // <small>)",
        "len(<list>)",
        "list_count(<list>)",
        "date_diff('<unit>', <time>, <time>)",
        "date_sub('<unit>', <date>, <time>)",
        "(isodow(<date>) + hour(<time>))",
        "((('[' || <int> || ']') ->> 0)::BIGINT)",
    ],
    "float": [
        "(<float> + <float>)",
        "(<float> - <float>)",
        "(<float> * <float!>)",
        "(<float> * <int>)",
        "(<float> / 2::DOUBLE)",
        "(<float> / 0::DOUBLE)",
        "(- <float>)",
        "abs(<float>)",
        "floor(<float>)",
        "<int>::DOUBLE",
    ],
    "text": [
        "(<text> || <text>)",
        "concat(<text>, <text>)",
        "upper(<text>)",
        "substr(<text>, <small>, 2)",
        "left(<text>, <index>)",
        "replace(<text>, 'a', <text>)",
        "<int>::TEXT",
        "(<text>)[<index>:<index>]",
        "regexp_extract(<text>, '[ab]+')",
    ],
    "date": ["(<date> + <small>)", "(<date> - INTERVAL '<small> months')::DATE", "<time>::DATE"],
    "time": [
        "(<time> + INTERVAL '<small> days')",
        "date_trunc('day', <time>)",
        "<date>::TIMESTAMP",
        "(<time> + INTERVAL (<int> % 9) HOUR)",
        "time_bucket(INTERVAL <small> DAY, <time>)",
        "(<date> - INTERVAL '<small> hours')",
    ],
    "list": [
        "[<int>::BIGINT, <int>]",
        "(<list>)[1:<small>]",
        "(<list>)[2:-1]",
        "array_sort(<list>, 'DESC', 'NULLS LAST')",
        "array_reverse(<list>)",
        "[item * 2 FOR item IN <list> IF item <compare> <int>]",
        "range(<int> % 4)",
        "list_transform(<list>, lambda item: item + <int>)",
        "list_filter(<list>, lambda item: item <compare> <int>)",
    ],
    "bool": [
        *["(<U> <compare> <U>)", "(<U> <compare> <U!>)", "(<bool> AND <bool>)"] * 3,
        *["(<bool> OR <bool>)", "(NOT <bool>)", "(<U> IS <not>NULL)"] * 2,
        "(<int> <compare> <float>)",
        "(<date> <compare> <time>)",
        "(<int>::DOUBLE <compare> <float!>)",
        "(<time>::DATE <compare> <date!>)",
        "starts_with(<text>, <text>)",
        "(<U> IS <not>DISTINCT FROM <U>)",
        "(<U> <not>BETWEEN <U> AND <U>)",
        "(<U> <not>IN (<U!>, <U>))",
        "(<U> <not>IN (<U!>, <U!>, <U!>, <U!>))",
        "(<bool> IS <not>TRUE)",
        "(<bool> IS <not>FALSE)",
        "(<text> <not>LIKE 'a%')",
        "(<text> <not>LIKE '%')",
        "isnan(<float>)",
        "(<list> IS <not>NULL)",
        # Of a null, DuckDB gives false or null, depending on the rows beside it.
        "array_has(<list>, coalesce(<int>, 0))",
    ],
}

# The kind "rounded" is a float whose last digits depend on the method, so nothing is built on it.
AGGREGATES = {
    "int": [
        "count(*)",
        "count(<distinct><U>)",
        "sum(<distinct><int>)",
        "<extreme>(<int>)",
        "bit_xor(<distinct><int>)",
        "bit_or(<int>)",
        "bit_and(<int>)",
        "quantile_disc(<int>, <fraction>)",
    ],
    "float": ["sum(<distinct><float>)", "<extreme>(<float>)", "median(<finite>)"],
    "text": ["<extreme>(<text>)"],
    "date": ["<extreme>(<date>)"],
    "time": ["<extreme>(<time>)"],
    "bool": ["bool_and(<bool>)", "bool_or(<bool>)"],
    "rounded": [
        "avg(<distinct><float>)",
        "avg(<distinct><int>)",
        "stddev(<finite>)",
        "stddev_pop(<int>)",
        "var_samp(<int>)",
        "var_pop(<finite>)",
        "covar_samp(<finite>, <int>)",
        "covar_pop(<int>, <finite>)",
        "regr_avgx(<finite>, <int>)",
        "regr_avgy(<finite>, <int>)",
        "regr_sxx(<int>, <finite>)",
        "regr_sxy(<int>, <finite>)",
        "regr_syy(<finite>, <int>)",
        "median(<int>)",
        "median(<int>::DOUBLE)",
        "quantile_cont(<finite>, <fraction>)",
    ],
}


class Expressions:
    """Expressions over `columns`, a dict from what to write to its kind."""

    def __init__(self, random, columns):
        self.random, self.columns = random, columns

    def column(self, kind):
        names = [name for name, its in self.columns.items() if its == kind]
        return self.random.choice(names) if names else None

    def kind(self):
        """A scalar kind, of which there is a column if there is any."""
        present = [kind for kind in SCALARS if kind in self.columns.values()]
        return self.random.choice(present or SCALARS)

    def literal(self, kind):
        if kind in NULLS and self.random.random() < 0.06:
            return f"NULL::{NULLS[kind]}"
        return self.random.choice(LITERALS[kind])

    def of(self, kind, depth=None):
        if depth is None:
            depth = self.random.choice([0, 0, 0, 1, 1, 2])
        if depth <= 0:
            column = self.random.random() < 0.9 and self.column(kind)
            return column or self.literal(kind)
        general = ANY_KIND + (ANY_SCALAR if kind != "list" else [])
        forms = general if self.random.random() < 0.25 else FORMS[kind]
        return self.fill(self.random.choice(forms), kind, depth - 1)

    def condition(self):
        return self.of("bool", self.random.choice([1, 1, 2, 2, 3]))

    def aggregate(self, kind):
        call = self.fill(self.random.choice(AGGREGATES[kind]), kind, 0)
        return call + (f" FILTER (WHERE {self.condition()})" if self.random.random() < 0.15 else "")

    def fill(self, form, kind, depth):
        kinds = {"T": kind, "U": self.kind()}

        def part(match):
            name = kinds.get(match[1], match[1])
            if name in CHOICES:
                return self.random.choice(CHOICES[name])
            if name == "finite":
                # DuckDB raises an error for the variance of an infinity. The cast is for a column
                # that a file stores in 32 bits, whose quantiles would be rounded to those.
                value = self.of("float", depth)
                return f"CASE WHEN abs({value}) < 1000 THEN {value} END::DOUBLE"
            if match[2]:
                return self.literal(name)
            # Conditions over bare boolean columns alone would hardly test comparisons.
            least = 1 if name == "bool" and depth > 0 else 0
            return self.of(name, self.random.randint(least, max(depth, 0)))

        return re.sub(r"<(\w+)(!?)>", part, form)

    def direction(self):
        # The dialects differ in where nulls go by default.
        return (
            f"{self.random.choice(['ASC', 'DESC'])} NULLS {self.random.choice(['FIRST', 'LAST'])}"
        )

    def order(self, keys):
        return ", ".join(f"{key} {self.direction()}" for key in keys)
