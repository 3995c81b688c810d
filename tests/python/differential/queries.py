"""Random queries, built from the inside out."""

from dataclasses import dataclass
from itertools import count

from .expressions import CHOICES, SCALARS, Expressions
from .windows import window

MOST_ROWS = 20_000
NAMES = ["k", "x", "s", "d", "c1", "c2", "c3", "c4"]


@dataclass
class Query:
    """`sql` has `{t0}` where a table goes."""

    sql: str
    columns: dict
    # At most this many rows.
    rows: int
    # A column that is unique and not null.
    key: str | None = None
    is_sorted: bool = False
    is_table: bool = False

    def source(self):
        return self.sql if self.is_table else f"({self.sql})"


class Queries:
    def __init__(self, random, tables):
        self.random, self.tables, self.numbers = random, tables, count()
        # Every query made, the inner ones first, so that a failure can be narrowed down.
        self.made = []

    def name(self, prefix):
        # In no order, since plans have depended on the order of names.
        return f"{self.random.choice('apz')}{prefix}{next(self.numbers)}"

    def chance(self, probability):
        return self.random.random() < probability

    def whole(self):
        return self.query(self.random.choice([1, 1, 2, 2, 3]), is_outermost=True)

    def query(self, depth, is_outermost=False):
        if depth <= 0:
            table = self.random.choice(self.tables)
            return Query(
                f"{{{table.name}}}", table.columns, len(table.data), table.key, False, True
            )
        shapes = [self.select, self.join, self.join, self.using, self.group, self.group]
        shapes += [self.windows, self.windows, self.set_operation, self.subquery, self.subquery]
        shapes += [self.unnest, self.top, self.shared, self.first_of_each]
        shapes += [self.asof, self.lateral, self.lateral_unnest, self.pivot]
        kinds = SCALARS + ["list"] + ["rounded"] * 3 * is_outermost
        query = self.random.choice(shapes)(depth - 1, kinds)
        self.made.append(query)
        return query

    def input(self, depth, most_rows=MOST_ROWS):
        """A query, its text in FROM, and its columns there."""
        query = self.query(self.random.randint(max(0, depth - 1), depth))
        return self.aliased(query if query.rows <= most_rows else self.query(0))

    def aliased(self, query):
        alias = self.name("r")
        columns = {f"{alias}.{name}": kind for name, kind in query.columns.items()}
        return query, f"{query.source()} AS {alias}", columns

    def over(self, columns):
        return Expressions(self.random, columns)

    def items(self, of, kinds):
        """Pairs of an expression and its kind."""
        present = [kind for kind in kinds if kind in of.columns.values()] or ["int"]
        return [(of.of(kind), kind) for kind in self.random.choices(present, k=self.up_to(4))]

    def up_to(self, most):
        return self.random.randint(1, most)

    def where(self, of, probability=0.25):
        return f" WHERE {of.condition()}" if self.chance(probability) else ""

    def selecting(self, items, rest, rows, distinct=False):
        # Few names, so that a step often gives its input's names other meanings.
        names = self.random.sample(NAMES, len(items))
        listed = ", ".join(f"{sql} AS {name}" for (sql, _), name in zip(items, names, strict=True))
        columns = {name: kind for (_, kind), name in zip(items, names, strict=True)}
        return Query(f"SELECT {'DISTINCT ' * distinct}{listed} FROM {rest}", columns, rows)

    def select(self, depth, kinds):
        query, source, columns = self.input(depth)
        of = self.over(columns)
        rest = source + self.where(of, 0.7)
        return self.selecting(self.items(of, kinds), rest, query.rows, self.chance(0.3))

    def pair(self, depth):
        left = self.input(depth, 400)
        right = self.input(depth, MOST_ROWS // max(left[0].rows, 50))
        return left, right, (left[0].rows + 1) * (right[0].rows + 1)

    def comparison(self, left, right, operators):
        kinds = [kind for kind in SCALARS if kind in left.values() and kind in right.values()]
        kind = self.random.choice(kinds or ["int"])
        depths = self.random.choices([0, 1], [6, 1], k=2)
        sides = [self.over(side).of(kind, n) for side, n in zip((left, right), depths, strict=True)]
        self.random.shuffle(sides)
        return f"({sides[0]} {self.random.choice(operators)} {sides[1]})"

    def join(self, depth, kinds):
        (_, left, ours), (_, right, theirs), rows = self.pair(depth)
        of = self.over(ours | theirs)
        equalities = ["=", "=", "=", "IS NOT DISTINCT FROM"]
        terms = [self.comparison(ours, theirs, equalities) for _ in range(self.up_to(2))]
        if self.chance(0.4):
            ranges = [self.comparison(ours, theirs, ["<", "<=", ">", ">="]) for _ in "ab"]
            terms = terms[: self.random.randint(0, 1)] + ranges[: self.up_to(2)]
        terms += [of.condition()] * self.chance(0.3)
        on = (" OR " if self.chance(0.08) else " AND ").join(terms)
        how = self.random.choice(["INNER", "LEFT", "RIGHT", "FULL"])
        rest = (
            f"{left} CROSS JOIN {right}"
            if self.chance(0.05)
            else f"{left} {how} JOIN {right} ON {on}"
        )
        return self.selecting(self.items(of, kinds), rest + self.where(of), rows)

    def using(self, depth, kinds):
        """Two or three inputs, whose shared columns have the same names."""
        shared = {self.name("u"): self.random.choice(SCALARS) for _ in range(self.up_to(2))}
        merged, qualified, rest, rows = dict(shared), {}, "", 1
        for _ in range(self.random.choice([2, 2, 3])):
            query, source, columns = self.input(depth, 60)
            if rest and rows * (query.rows + 1) > MOST_ROWS:
                break
            of, own = self.over(columns), {self.name("c"): self.random.choice(SCALARS)}
            items = list((shared | own).items())
            self.random.shuffle(items)
            listed = ", ".join(f"{of.of(kind, 0)} AS {name}" for name, kind in items)
            side = Query(f"SELECT {listed} FROM {source}", dict(items), query.rows)
            _, source, columns = self.aliased(side)
            how = self.random.choice(["INNER", "LEFT", "RIGHT", "FULL"])
            if not rest:
                rest = source
            elif self.chance(0.3):
                rest += f" NATURAL {how} JOIN {source}"
            else:
                rest += f" {how} JOIN {source} USING ({', '.join(shared)})"
            merged, qualified, rows = merged | own, qualified | columns, rows * (query.rows + 1)
        of = self.over(merged | qualified if self.chance(0.5) else merged)
        if self.chance(0.5):
            return Query(f"SELECT * FROM {rest}{self.where(of)}", merged, rows)
        return self.selecting(self.items(of, kinds), rest + self.where(of), rows)

    def aggregate(self, of, kind):
        if kind in ("list", "text") and (kind == "list" or self.chance(0.5)):
            value = of.of("int" if kind == "list" else "text")
            distinct = self.chance(0.2)
            keys = [of.of(of.kind(), 0) for _ in range(0 if distinct else self.up_to(2) - 1)]
            # Neither dialect sorts by a constant.
            if value in of.columns and all(key in of.columns for key in keys):
                value += "::BIGINT" * (kind == "list")
                call = f"array_agg({'DISTINCT ' * distinct}{value}"
                if kind == "text":
                    call = f"string_agg({'DISTINCT ' * distinct}{value}, '/'"
                return f"{call} ORDER BY {of.order([*keys, value])})", kind
            kind = "int"
        return of.aggregate(kind), kind

    def group(self, depth, kinds):
        query, source, columns = self.input(depth)
        of = self.over(columns)
        scalars = [(name, kind) for name, kind in columns.items() if kind != "list"]
        keys = self.random.sample(scalars, min(len(scalars), self.random.choice([0, 1, 1, 2, 3])))
        items = [self.aggregate(of, kind) for kind in self.random.choices(kinds, k=self.up_to(3))]
        rest, listed = source + self.where(of), ", ".join(name for name, _ in keys)
        if keys:
            forms = ["{}"] * 7 + ["ROLLUP ({})", "CUBE ({})", "GROUPING SETS (({}), ())"]
            rest += " GROUP BY " + self.random.choice(forms).format(listed)
        if self.chance(0.25):
            exact = [item for item in keys + items if item[1] != "rounded"]
            rest += f" HAVING {self.over(dict(exact)).of('bool', 1)}"
        shown = [key for key in keys if self.chance(0.85)]
        return self.selecting(shown + items, rest, query.rows * 2 + 1 if keys else 1)

    def scalars(self, query):
        """The query without its lists."""
        columns = {name: kind for name, kind in query.columns.items() if kind != "list"}
        if columns == query.columns:
            return query
        listed = ", ".join(columns) or f"1 AS {self.name('c')}"
        sql = f"SELECT {listed} FROM {query.source()} AS {self.name('r')}"
        return Query(sql, columns or {listed.split()[-1]: "int"}, query.rows, query.key)

    def keyed(self, query):
        if query.key:
            return query
        query, key = self.scalars(query), self.name("n")
        number = f"(row_number() OVER (ORDER BY {self.over({}).order(query.columns)}))::BIGINT"
        sql = f"SELECT *, {number} AS {key} FROM {query.source()} AS {self.name('r')}"
        return Query(sql, query.columns | {key: "int"}, query.rows, key)

    def windows(self, depth, kinds):
        query, source, columns = self.aliased(self.keyed(self.input(depth, 2000)[0]))
        of, key = self.over(columns), f"{source.split()[-1]}.{query.key}"
        calls = [window(of, key, kinds) for _ in range(self.up_to(3))]
        rest = source + self.where(of, 0.2)
        if self.chance(0.15):
            rest += f" QUALIFY {window(of, key, ['int'])[0]} <= {self.up_to(3)}"
        result = self.selecting(
            [(key, "int"), *self.items(of, kinds)[:2], *calls], rest, query.rows
        )
        result.key = next(iter(result.columns))
        return result

    def set_operation(self, depth, _):
        kinds, sides = self.random.choices(SCALARS, k=self.up_to(2)), []
        for _ in range(self.random.choice([2, 2, 3])):
            query, source, columns = self.input(depth)
            of = self.over(columns)
            items = [(of.of(kind, 0), kind) for kind in kinds]
            sides.append(self.selecting(items, source + self.where(of, 0.2), query.rows))
        sql = sides[0].sql
        for side in sides[1:]:
            operator = self.random.choice(["UNION", "UNION", "INTERSECT", "EXCEPT"])
            sql += f" {operator}{self.random.choice(['', ' ALL'])} {side.sql}"
        return Query(sql, sides[0].columns, sum(side.rows for side in sides))

    def subquery(self, depth, kinds):
        (query, outer, ours), (_, inner, theirs), _ = self.pair(depth)
        of, within = self.over(ours), self.over(theirs)
        kind, form = (
            of.kind(),
            self.random.choice(["exists", "in", "row", "any", "scalar", "scalar"]),
        )
        terms = [within.condition()] * self.chance(0.3)
        if self.chance(0.9 if form == "exists" else 0.45):
            terms.append(self.comparison(ours, theirs, ["="]))
            if self.chance(0.3):
                terms.append(self.comparison(ours, theirs, CHOICES["compare"]))
        rest = inner + (f" WHERE {' AND '.join(terms)}" if terms else "")
        value, negated = of.of(kind, 0), self.random.choice(CHOICES["not"])
        compare, items = self.random.choice(CHOICES["compare"]), self.items(of, kinds)
        if form == "exists":
            test = f"{negated}EXISTS (SELECT 1 FROM {rest})"
        elif form == "in":
            test = f"{value} {negated}IN (SELECT {within.of(kind, 0)} FROM {rest})"
        elif form == "row":
            other = of.kind()
            row = f"{within.of(kind, 0)} AS a, {within.of(other, 0)} AS b"
            test = f"({value}, {of.of(other, 0)}) {negated}IN (SELECT {row} FROM {rest})"
        elif form == "any":
            some = self.random.choice(["ANY", "ALL"])
            test = f"{value} {compare} {some} (SELECT {within.of(kind, 0)} FROM {rest})"
        else:
            scalar = f"(SELECT {within.aggregate(kind)} FROM {rest})"
            if self.chance(0.5):
                return self.selecting([*items, (scalar, kind)], outer, query.rows)
            test = f"{value} {compare} {scalar}"
        if self.chance(0.15):
            return self.selecting([*items, (f"({test})", "bool")], outer, query.rows)
        tests = ["{}", "{}", "NOT ({})", "({}) OR {}", "({}) AND {}"]
        test = self.random.choice(tests).format(test, of.condition())
        return self.selecting(items, f"{outer} WHERE {test}", query.rows)

    def unnest(self, depth, kinds):
        query, source, columns = self.input(depth, 2000)
        of = self.over(columns)
        lists = [(f"unnest({of.of('list')})", "int") for _ in range(self.random.choice([1, 1, 2]))]
        items = self.items(of, kinds)[:2] + lists
        # A list that an aggregate made can be as long as its input.
        return self.selecting(items, source + self.where(of, 0.2), query.rows * 8 + 60)

    def asof(self, depth, kinds):
        """The right side has one row for each key and time, since any of several may be taken."""
        (query, left, ours), (_, inner, theirs), _ = self.pair(depth)
        shared = [kind for kind in SCALARS if kind in ours.values() and kind in theirs.values()]
        if not shared:
            return self.select(depth, kinds)
        compared, within = self.random.choices(shared, k=self.up_to(3)), self.over(theirs)
        keys = [f"{within.column(kind)} AS k{at}" for at, kind in enumerate(compared)]
        sql = f"SELECT {', '.join(keys)}, count(*) AS n FROM {inner} GROUP BY ALL"
        own = {f"k{at}": kind for at, kind in enumerate(compared)} | {"n": "int"}
        _, right, theirs = self.aliased(Query(sql, own, 0))
        operators = [self.random.choice(["<", "<=", ">", ">="])] + ["="] * 2
        terms = zip(compared, operators, theirs, strict=False)
        on = " AND ".join(f"{self.over(ours).column(kind)} {op} {key}" for kind, op, key in terms)
        of, how = self.over(ours | theirs), self.random.choice(["", "LEFT"])
        rest = f"{left} ASOF {how} JOIN {right} ON {on}{self.where(of)}"
        return self.selecting(self.items(of, kinds), rest, query.rows)

    def lateral(self, depth, kinds):
        """The first few inner rows for each outer row, or their aggregate."""
        (query, outer, ours), (_, inner, theirs), _ = self.pair(depth)
        test, both = self.comparison(ours, theirs, CHOICES["compare"]), self.over(ours | theirs)
        kind, rest = both.kind(), f"FROM {inner} WHERE {test}"
        sql = f"SELECT {both.of(kind, 1)} AS v {rest} ORDER BY {both.order(['v'])}"
        sql += f" LIMIT {self.up_to(3)}"
        if self.chance(0.4):
            sql = f"SELECT {self.over(theirs).aggregate(kind)} AS v {rest}"
        _, source, own = self.aliased(Query(sql, {"v": kind}, 3))
        of = self.over(ours | own)
        join = self.random.choice([", LATERAL {}", " LEFT JOIN LATERAL {} ON true"]).format(source)
        items = [*self.items(of, kinds)[:3], *own.items()]
        return self.selecting(items, outer + join + self.where(of), query.rows * 3)

    def lateral_unnest(self, depth, kinds):
        query, source, columns = self.input(depth, 2000)
        alias, names = self.name("l"), ["item", "place"][: self.up_to(2)]
        table = f"unnest({self.over(columns).of('list')}){' WITH ORDINALITY' * (len(names) - 1)}"
        table += f" AS {alias}({', '.join(names)})"
        own = {f"{alias}.{name}": "int" for name in names}
        of = self.over(columns | own)
        join = self.random.choice([", {}", " LEFT JOIN {} ON true"]).format(table)
        items = [*self.items(of, kinds)[:2], *own.items()]
        return self.selecting(items, source + join + self.where(of), query.rows * 8 + 60)

    def pivot(self, depth, _):
        query, source, columns = self.input(depth)
        of, kind = self.over(columns), self.random.choice(SCALARS)
        items = f"{of.of(kind, 0)} AS k, {of.of('int', 0)} AS a, {of.of('int', 0)} AS b"
        rows = f"(SELECT {items} FROM {source})"
        if self.chance(0.5):
            sql = f"SELECT * FROM {rows} UNPIVOT (x FOR s IN (a, b))"
            return Query(sql, {"k": kind, "s": "text", "x": "int"}, query.rows * 2)
        sql = f"SELECT * FROM {rows} PIVOT (max(b) FOR a IN (0 AS c1, 2 AS c2))"
        return Query(sql, {"k": kind, "c1": "int", "c2": "int"}, query.rows)

    def top(self, depth, _):
        query = self.scalars(self.input(depth)[0])
        keys = self.random.sample(list(query.columns), len(query.columns))
        sql = f"SELECT * FROM {query.source()} AS {self.name('r')}"
        sql += f" ORDER BY {self.over({}).order(keys)}"
        sql += f" LIMIT {self.random.choice([0, 1, 3, 10, 100])}" * self.chance(0.7)
        sql += f" OFFSET {self.up_to(4)}" * self.chance(0.25)
        return Query(sql, query.columns, query.rows, query.key, is_sorted=True)

    def first_of_each(self, depth, _):
        query, source, columns = self.aliased(self.scalars(self.input(depth)[0]))
        keys = self.random.sample(list(columns), len(columns))
        rest = f"{source} ORDER BY {self.over({}).order(keys)}"
        result = self.selecting(list(columns.items())[:4], rest, query.rows)
        result.sql = result.sql.replace("SELECT", f"SELECT DISTINCT ON ({keys[0]})", 1)
        return result

    def shared(self, depth, kinds):
        """A common table expression that is read twice."""
        query, name = self.input(depth, 130)[0], self.name("w")
        named = Query(name, query.columns, query.rows, is_table=True)
        (_, left, ours), (_, right, theirs) = self.aliased(named), self.aliased(named)
        of, how = self.over(ours | theirs), self.random.choice(["INNER", "LEFT", "FULL"])
        rest = (
            f"{left} {how} JOIN {right} ON {self.comparison(ours, theirs, ['='])}{self.where(of)}"
        )
        result = self.selecting(self.items(of, kinds), rest, (query.rows + 1) ** 2)
        body = f"SELECT * FROM {query.sql}" if query.is_table else query.sql
        result.sql = f"WITH {name} AS ({body}) {result.sql}"
        return result
