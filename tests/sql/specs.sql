-- case: settings, views and tables, where the caller wins
-- flags: --batch 2
SET loader.batch = 100;
SET loader.last = 'drop';
CREATE VIEW evens (n) AS SELECT value * 2 FROM range(5);
CREATE TABLE large AS SELECT n FROM evens WHERE n > 2;
SELECT a.n FROM large a JOIN large b USING (n) ORDER BY n DESC;
-- n I64 [8, 6]

-- case: a table is computed once, even if it draws at random
CREATE TABLE drawn AS SELECT value, random() AS r FROM range(50);
SELECT count(*) AS n FROM drawn a JOIN drawn b ON a.r = b.r AND a.value = b.value;
-- n I64 [50]

-- case: a parameter's use decides its type
-- flags: --param low=0.5 --param n=2 --param word=007 --param flag=true --param e=2
SELECT value * $n AS x, length($word) AS word, CAST(pow(value, $e) AS BIGINT) AS square, abs($n) AS n
FROM range(9) WHERE value > $low AND (value > 0) = $flag LIMIT $n;
-- x I64 [2, 4]
-- word I32 [3, 3]
-- square I64 [1, 4]
-- n I64 [2, 2]

-- case: a parameter is a value, never SQL
-- flags: --param s=';--'
SELECT $s AS s;
-- s__values U8 [39, 59, 45, 45, 39]
-- s__offsets I64 [0, 5]

-- case: parameters have defaults, and reach settings and arguments
-- flags: --param length=2
SET param.length = 9;
SET param.rows = 3;
SET loader.batch = $length;
SELECT pad([value], $length) AS x FROM range($rows);
-- x I64 [[0, 0], [1, 0]] [[2, 0]]
-- x__mask BOOL [[1, 0], [1, 0]] [[1, 0]]
-- x__lengths I64 [1, 1] [1]

-- case: a parameter of the wrong type
-- flags: --param n=many
SELECT value FROM range(3) WHERE value < $n;
-- error 2: $n is used as a number | 'many' | :1:42

-- case: a parameter with no value
SELECT $size AS x;
-- error 2: $size has no value | --param size=VALUE | :1:8

-- case: a parameter that the spec lacks
-- flags: --param size=1 --param sizes=2
SELECT $size AS x;
-- error 2: no parameter $sizes | did you mean "size"

-- case: names match in any case, and a tensor is named as the query spells it
CREATE VIEW People AS SELECT 1 AS "Age", {Score: 2} AS info;
SELECT P.AGE, abs(age), INFO.score FROM people p WHERE "aGe" = 1;
-- AGE I64 [1]
-- age I64 [1]
-- score I64 [2]

-- case: the spelling that is in scope wins
CREATE VIEW a AS SELECT 1 AS "ID";
CREATE VIEW b AS SELECT 2 AS "id";
SELECT x.id AS first, y.ID AS second FROM a x, b y WHERE x.Id < y.Id;
-- first I64 [1]
-- second I64 [2]

-- case: a name that two columns match is ambiguous
SELECT age FROM (SELECT 1 AS "Age", 2 AS "AGE");
-- error 2: "age" is ambiguous | "AGE" or "Age"

-- case: an expression over one column takes its name, and does not hide the column
SELECT -value FROM range(3) ORDER BY value DESC;
-- value I64 [-2, -1, 0]

-- case: any other expression needs a name
SELECT a + b FROM (VALUES (1, 2)) t(a, b);
-- error 2: needs a name | :1:8

-- case: lambdas
SELECT ragged(array_transform(xs, x -> x + k)) AS a, ragged(array_transform(ms, m -> m.role)) AS b,
       ragged(array_transform(xs, x -> [x])) AS c, ragged(array_transform(ms, m -> m.tags[2])) AS d,
       ragged(array_transform(xs, x -> {v: x})) AS e
FROM (VALUES ([1, 2], [{role: 7, tags: [8, 9]}], 10)) t(xs, ms, k);
-- a__values I64 [11, 12]
-- a__offsets I64 [0, 2]
-- b__values I64 [7]
-- b__offsets I64 [0, 1]
-- c__values I64 [1, 2]
-- c__offsets I64 [0, 2]
-- c__offsets2 I64 [0, 1, 2]
-- d__values I64 [9]
-- d__offsets I64 [0, 1]
-- e__v__values I64 [1, 2]
-- e__v__offsets I64 [0, 2]

-- case: slices count from 1, include their end, and may leave either end out
SELECT ragged(xs[2:]) AS a, ragged(xs[:2]) AS b, ragged(xs[-2:]) AS c, ragged(xs[-9:]) AS d FROM (VALUES ([1, 2, 3])) t(xs);
-- a__values I64 [2, 3]
-- a__offsets I64 [0, 2]
-- b__values I64 [1, 2]
-- b__offsets I64 [0, 2]
-- c__values I64 [2, 3]
-- c__offsets I64 [0, 2]
-- d__values I64 [1, 2, 3]
-- d__offsets I64 [0, 3]

-- case: EXCLUDE, QUALIFY, and a comparison as an argument
SELECT * EXCLUDE (B), coalesce(a = 1 AND b = 6, false) AS c FROM (VALUES (1, 5), (1, 6), (2, 7)) t(a, b)
QUALIFY row_number() OVER (PARTITION BY a ORDER BY b DESC) = 1 ORDER BY a;
-- a I64 [1, 2]
-- c BOOL [1, 0]

-- case: ties keep their source order, and a subquery's order is kept
SELECT value FROM (SELECT value FROM range(6) ORDER BY value % 2 DESC) OFFSET 1 FETCH FIRST 4 ROWS ONLY;
-- value I64 [3, 5, 0, 2]

-- case: an unknown column gets its nearest name
SELECT value
FROM range(3) WHERE valeu > 1;
-- error 2: unknown column "valeu" | :2:21 | ^^^^^ | did you mean "value"

-- case: an unknown function gets its nearest name
SELECT lenght('a') AS x;
-- error 2: unknown function "lenght" | did you mean "length"

-- case: an unknown setting gets its nearest name
SET loader.bacth = 2;
SELECT 1 AS x;
-- error 2: unknown setting "bacth" | :1:5 | did you mean "batch"

-- case: an unknown argument gets its nearest name
SELECT pad([1], 2, sied => 'left') AS x;
-- error 2: no argument "sied" | did you mean "side"

-- case: a syntax error has its place
SELECT 1 AS x
FROM range(3) WHERE (1 = 1;
-- error 2: syntax error | :2:27

-- case: a missing file has its place
SELECT *
FROM 'absent.parquet';
-- error 2: absent.parquet | :2:6

-- case: a glob that matches nothing
SELECT * FROM '*.parquet';
-- error 2: *.parquet | :1:15

-- case: COPY is refused
COPY (SELECT 1) TO 'out.csv';
-- error 2: only reads | COPY

-- case: INSERT is refused
INSERT INTO t VALUES (1);
-- error 2: only reads | INSERT

-- case: SELECT INTO is refused
SELECT 1 AS x INTO t;
-- error 2: only reads

-- case: DataFusion's settings are refused
SET datafusion.execution.batch_size = 1;
SELECT 1 AS x;
-- error 2: cannot set datafusion.execution.batch_size

-- case: a spec cannot name a place to write
SET loader.spill_dir = '/tmp';
SELECT 1 AS x;
-- error 2: cannot set spill_dir | --spill-dir

-- case: a locking clause would be ignored
SELECT value FROM range(3) FOR UPDATE;
-- error 2: FOR UPDATE | would be ignored

-- case: SETTINGS would be ignored
SELECT value FROM range(3) SETTINGS a = 1;
-- error 2: SETTINGS | would be ignored

-- case: DISTINCT in a scalar function would be ignored
SELECT abs(DISTINCT value) AS x FROM range(3);
-- error 2: abs | would be ignored

-- case: a key after random() would be ignored
SELECT value FROM range(3) ORDER BY random(), value;
-- error 2: would be ignored | :1:47

-- case: there is one query
SELECT 1 AS x;
SELECT 2 AS x;
-- error 2: one query | :2:1

-- case: recursion cannot be bounded
WITH RECURSIVE r(n) AS (SELECT 1 AS n UNION ALL SELECT n + 1 FROM r) SELECT n FROM r;
-- error 2: WITH RECURSIVE | range(n)

-- case: the least memory
-- flags: --memory 100MiB
SELECT 1 AS x;
-- error 2: at least 128MiB

-- case: MB is decimal
-- flags: --memory 128MB
SELECT 1 AS x;
-- error 2: at least 128MiB

-- case: IS DISTINCT FROM binds more tightly than AND
SELECT a IS DISTINCT FROM b AND c AS x FROM (VALUES (true, false, false)) t(a, b, c);
-- x BOOL [0]

-- case: integers do not wrap around
SELECT value * 9223372036854775807 AS x FROM range(3);
-- error 1: overflow

-- case: a group whose rows are all filtered out has no value
-- flags: --nulls mask
SELECT max(value) FILTER (WHERE value > 0) AS most, median(value) AS middle FROM range(2) GROUP BY value ORDER BY value;
-- most I64 [0, 1]
-- most__valid BOOL [0, 1]
-- middle F64 [0.0, 1.0]
-- middle__valid BOOL [1, 1]

-- case: a parameter after the FROM of an expression is a value
-- flags: --param n=2 --param s=b
SELECT ascii(substring('abc' FROM $n)) AS a, 'b' IS DISTINCT FROM $s AS differs;
-- a I32 [98]
-- differs BOOL [0]

-- case: a parameter that is a table must be a path
SET param.data = 5;
SELECT * FROM $data;
-- error 2: $data must be a path
