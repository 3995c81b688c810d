-- case: categorify keeps the values that are common enough, and maps through lists
SELECT categorify(xs, min_count => 2) AS xs
FROM (VALUES (['b', 'a', 'rare']), (['a', NULL, 'b', 'b']), (NULL)) t(xs);
-- xs I64 [[3, 4, 2, 0], [4, 1, 3, 3], [0, 0, 0, 0]]
-- xs__mask BOOL [[1, 1, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0]]
-- xs__lengths I64 [3, 4, 0]

-- case: ties go by value, and max_size cuts the rarest
SELECT categorify(x, max_size => 2) AS x FROM (VALUES (10), (-5), (9), (10)) t(x);
-- x I64 [3, 4, 2, 3]

-- case: two columns share a vocabulary by name
SELECT categorify(a, name => 'city') AS a, categorify(b, name => 'city') AS b, categorify(b) AS own
FROM (VALUES ('x', 'y'), ('y', 'z'), ('y', 'z')) t(a, b);
-- a I64 [5, 3, 3]
-- b I64 [3, 4, 4]
-- own I64 [4, 3, 3]

-- case: a fitted function learns from the rows that reach it
SELECT label_encode(value) AS x FROM range(10) WHERE value % 4 = 1;
-- x I64 [0, 1, 2]

-- case: a later filter does not change what was learned
SELECT x FROM (SELECT value, label_encode(value) AS x FROM range(10)) WHERE value % 4 = 1;
-- x I64 [1, 5, 9]

-- case: one fitted function learns from another
SELECT standardize(quantile_bucket(value * value, 2, name => 'half'), name => 'z') AS z FROM range(4);
-- z F64 [-1.0, -1.0, 1.0, 1.0]

-- case: a fitted function takes an aggregate
SELECT label_encode(count(*)) AS n FROM (VALUES (1), (2), (2), (3), (3), (3)) t(k) GROUP BY k ORDER BY k DESC;
-- n I64 [2, 1, 0]

-- case: ids above 2^53 stay apart
CREATE VIEW t AS SELECT * FROM (VALUES (9007199254740993, 1), (9007199254740992, 2)) t(id, n);
SELECT categorify(id) AS category, lookup(id, 't') AS n, stack(id, n) AS both FROM t;
-- category I64 [4, 3]
-- n I64 [1, 2]
-- both I64 [[9007199254740993, 1], [9007199254740992, 2]]

-- case: a whole decimal is an integer
SELECT label_encode(-value::DECIMAL(38, 0)) AS x, hash_bucket(value::DECIMAL(38, 0), 999) = hash_bucket(value, 999) AS same FROM range(2);
-- x I64 [1, 0]
-- same BOOL [1, 1]

-- case: a decimal too large for an integer
SELECT categorify(value::DECIMAL(38, 0) + '99999999999999999999'::DECIMAL(30, 0)) AS x FROM range(2);
-- error 1: 99999999999999999999

-- case: stack does not round an id
SELECT stack(value + 9007199254740993, 0.5) AS x FROM range(1);
-- error 1: too large for float64

-- case: columns that are all null, or constant
SELECT categorify(s) AS s, coalesce(standardize(x), 7) AS x, coalesce(quantile_bucket(x, 4), -1) AS q,
       coalesce(label_encode(s), -1) AS label, standardize(c) AS c
FROM (VALUES (NULL::TEXT, NULL::DOUBLE, 5), (NULL, NULL, 5)) t(s, x, c);
-- s I64 [1, 1]
-- x F64 [7.0, 7.0]
-- q I64 [-1, -1]
-- label I64 [-1, -1]
-- c F64 [0.0, 0.0]

-- case: a large mean costs no precision
SELECT standardize(1e15 + value * 2) AS x FROM range(2);
-- x F64 [-1.0, 1.0]

-- case: one name, two methods
SELECT categorify(value, name => 'v') AS a, standardize(value, name => 'v') AS b FROM range(2);
-- error 2: the state "v" already belongs to a call of categorify

-- case: calls do not share a state by accident
SELECT stack(standardize(value), standardize(value * value)) AS x FROM range(2);
-- error 2: would both learn the state "value" | name =>

-- case: a call that GROUP BY repeats
SELECT quantile_bucket(value, 2, name => 'q') AS q, hash_bucket(value, 1) AS h, count(*) AS n FROM range(5)
GROUP BY quantile_bucket(value, 2, name => 'q'), hash_bucket(value, 1) ORDER BY q;
-- q I64 [0, 1]
-- h I64 [0, 0]
-- n I64 [3, 2]

-- case: views of one name in two scopes
SELECT (WITH v AS (SELECT 1, 10) SELECT lookup(1, 'v')) AS a, (WITH v AS (SELECT 1, 20) SELECT lookup(1, 'v')) AS b;
-- a I64 [10]
-- b I64 [20]

-- case: one vocabulary, two types
SELECT categorify(value, name => 'v') AS a, categorify(value::TEXT, name => 'v') AS b FROM range(2);
-- error 2: both int64 and string

-- case: a state cannot learn from itself
SELECT categorify(categorify(value, name => 'v'), name => 'v') AS a FROM range(2);
-- error 2: learn from its own result

-- case: a fitted function in a lambda
SELECT array_transform([value], x -> categorify(x, name => 'v')) AS a FROM range(2);
-- error 2: cannot stand in a lambda | maps through a list

-- case: standardize takes numbers
SELECT standardize(value::TEXT) AS a FROM range(2);
-- error 2: standardize | takes numbers

-- case: a constant argument cannot be a column
SELECT quantile_bucket(value, value) AS a FROM range(2);
-- error 2: n must be a whole number | not 'value'

-- case: a constant out of range
SELECT quantile_bucket(value, 0) AS a FROM range(2);
-- error 2: quantile_bucket | n must be a whole number from 1

-- case: a misspelt argument
SELECT categorify(value, mincount => 2) AS a FROM range(2);
-- error 2: mincount | min_count

-- case: a missing argument
SELECT hash_bucket(value) AS a FROM range(2);
-- error 2: needs its argument "n" | hash_bucket(x, …, n, salt => 0)

-- case: a spec that fits nothing can still save its tables' types
-- flags: --save-fitted out
SELECT 1 AS a;
-- a I64 [1]

-- case: constants come from parameters
-- flags: --param n=2 --param name=v
SELECT quantile_bucket(value, $n, name => $name) AS a FROM range(4);
-- a I64 [0, 0, 1, 1]

-- case: COLUMNS matches whole names in schema order, and each copy has its own state
SELECT stack(label_encode(COLUMNS('c[0-9]'))) AS c, COLUMNS('c1.|d') + 1 AS next
FROM (VALUES ('b', 'y', 5, 7), ('a', 'z', 6, 8)) t(c2, c1, c10, d);
-- c I64 [[1, 0], [0, 1]]
-- next_c10 I64 [6, 7]
-- next_d I64 [8, 9]

-- case: COLUMNS over a WITH and a join
WITH a AS (SELECT value AS k, value + 1 AS x1 FROM range(2)), b AS (SELECT value AS k, value + 5 AS x2 FROM range(2))
SELECT stack(COLUMNS('x.')) AS x FROM a JOIN b USING (k) ORDER BY k;
-- x I64 [[1, 5], [2, 6]]

-- case: COLUMNS that matches nothing
SELECT COLUMNS('val') FROM range(2);
-- error 2: matches no column | value

-- case: COLUMNS in a filter must hold for each
SELECT value FROM range(2) WHERE COLUMNS('.*') > 0;
-- value I64 [1]

-- case: stack mixes integers and floats, and keeps nulls
-- flags: --nulls mask --float f32
SELECT stack(a, b) AS x FROM (VALUES (1, 0.5), (NULL, 2.0)) t(a, b);
-- x F32 [[1.0, 0.5], [0.0, 2.0]]
-- x__valid BOOL [[1, 1], [0, 1]]

-- case: lookup gives a struct for several columns, and nulls for what is missing
-- flags: --nulls mask
WITH items AS (SELECT * FROM (VALUES (1, 10, 0.5), (2, 20, 1.5)) t(id, a, b))
SELECT lookup(value, 'items', missing => 'null') AS item FROM range(3);
-- item__a I64 [0, 10, 20]
-- item__a__valid BOOL [0, 1, 1]
-- item__b F64 [0.0, 0.5, 1.5]
-- item__b__valid BOOL [0, 1, 1]

-- case: lookup in a filter, in another's view, and around itself
CREATE VIEW next AS SELECT value, value + 1 FROM range(9);
CREATE VIEW second AS SELECT value, lookup(lookup(value, 'next'), 'next') FROM range(5);
SELECT lookup(value, 'second') AS x FROM range(5) WHERE lookup(value, 'next') % 2 = 0;
-- x I64 [3, 5]

-- case: lookup below, between and above keys that lie close together, and keys that do not
CREATE VIEW close AS SELECT * FROM (VALUES (-1, 10), (2, 20), (0, 30)) t(id, n);
CREATE VIEW far AS SELECT * FROM (VALUES (-1, 10), (2, 20), (9223372036854775807, 30)) t(id, n);
SELECT lookup(value, 'close', missing => 'zero') AS a, lookup(value, 'far', missing => 'zero') AS b FROM range(-2, 4);
-- a I64 [0, 10, 30, 0, 20, 0]
-- b I64 [0, 10, 0, 0, 20, 0]

-- case: lookup by a fitted id
CREATE VIEW sizes AS SELECT * FROM (VALUES (0, 70), (1, 80)) t(id, size);
SELECT lookup(label_encode(s), 'sizes') AS size FROM (VALUES ('b'), ('a')) t(s);
-- size I64 [80, 70]

-- case: lookup of a key that is not there
CREATE VIEW t AS SELECT 'a', 1;
SELECT lookup(s, 't') AS x FROM (VALUES ('a'), ('b')) v(s);
-- error 1: 't' has no key 'b' | missing => 'zero'

-- case: lookup in a view with a key twice
CREATE VIEW t AS SELECT value % 2 AS k, value FROM range(3);
SELECT lookup(value, 't') AS x FROM range(1);
-- error 1: the key 0 more than once

-- case: lookup with the wrong type of key
CREATE VIEW t AS SELECT 'a', 1;
SELECT lookup(value, 't') AS x FROM range(1);
-- error 2: has string keys

-- case: lookup in a view that does not exist
CREATE VIEW items AS SELECT 1, 2;
SELECT lookup(value, 'item') AS x FROM range(1);
-- error 2: unknown table "item" | items

-- case: negatives finds the one id that is left
CREATE VIEW ids AS SELECT value FROM range(1000);
SELECT negatives('ids', 2, exclude => array_remove(range(1000), value)) AS x FROM range(500, 502);
-- x I64 [[500, 500], [501, 501]]

-- case: negatives with no id left
CREATE VIEW ids AS SELECT value FROM range(2);
SELECT negatives('ids', 2, exclude => [value, 1]) AS x FROM range(1);
-- error 1: excludes every id

-- case: negatives with a negative weight
CREATE VIEW ids AS SELECT value, value - 1 FROM range(3);
SELECT negatives('ids', 2, power => 1) AS x FROM range(1);
-- error 1: gives 0 the weight -1

-- case: windows of short, null and long lists
SELECT windows(xs, 2) AS w FROM (VALUES ([1]), (NULL), ([1, 2, 3])) t(xs);
-- w I64 [[[0, 0], [0, 0]], [[0, 0], [0, 0]], [[1, 2], [2, 3]]]
-- w__mask BOOL [[0, 0], [0, 0], [1, 1]]
-- w__lengths I64 [0, 0, 2]

-- case: enumerate counts within each list
-- flags: --tensors e__index,e__value
SELECT enumerate(xs) AS e FROM (VALUES ([7, 8]), ([9])) t(xs);
-- e__index I64 [[0, 1], [0, 0]]
-- e__value I64 [[7, 8], [9, 0]]

-- case: mix repeats a short view evenly
CREATE VIEW long AS SELECT value AS id FROM range(100, 200);
CREATE VIEW short AS SELECT value AS id FROM range(4);
SELECT count(*) AS rows, min(n) AS least, max(n) AS most
FROM (SELECT id, count(*) AS n FROM mix(long => 2, short => 1, rows => 30) GROUP BY id) GROUP BY id < 100 ORDER BY 1;
-- rows I64 [4, 20]
-- least I64 [2, 1]
-- most I64 [3, 1]

-- case: mix of a view with no rows
CREATE VIEW a AS SELECT value FROM range(3);
CREATE VIEW b AS SELECT value FROM range(3) WHERE value > 5;
SELECT * FROM mix(a => 1, b => 1);
-- error 1: "b" has a share, but no rows

-- case: TABLESAMPLE at its ends, with an alias
SELECT (SELECT count(t.value) FROM range(9) t TABLESAMPLE (100 PERCENT)) AS every,
       (SELECT count(*) FROM range(9) TABLESAMPLE BERNOULLI (0)) AS none,
       (SELECT count(DISTINCT value) FROM range(9) TABLESAMPLE (20 ROWS)) AS short;
-- every I64 [9]
-- none I64 [0]
-- short I64 [9]

-- case: TABLESAMPLE has no seed of its own
SELECT * FROM range(9) TABLESAMPLE (10 PERCENT) REPEATABLE (3);
-- error 2: --seed

-- case: pack keeps rows whole and in order, cuts a long one, and leaves out an empty one
-- flags: --pack 4 --tensors x,x__mask,__positions,__segments
SELECT pad(x, value => 1) AS x FROM (VALUES ([1, 2]), ([]), ([3]), ([4, 5]), ([6, 7, 8, 9, 10]), ([1])) t(x);
-- x I64 [[1, 2, 3, 1], [4, 5, 1, 1], [6, 7, 8, 9], [1, 1, 1, 1]]
-- x__mask BOOL [[1, 1, 1, 0], [1, 1, 0, 0], [1, 1, 1, 1], [1, 0, 0, 0]]
-- __positions I64 [[0, 1, 0, 0], [0, 1, 0, 0], [0, 1, 2, 3], [0, 0, 0, 0]]
-- __segments I64 [[1, 1, 2, 0], [1, 1, 0, 0], [1, 1, 1, 1], [1, 0, 0, 0]]

-- case: pack looks up each token late
-- flags: --pack 3 --tensors y
CREATE VIEW tens AS SELECT value, value * 10 FROM range(9);
SELECT lookup(x, 'tens') AS y FROM (VALUES ([1, 2]), ([3]), ([4])) t(x);
-- y I64 [[10, 20, 30], [40, 0, 0]]

-- case: pack needs lists
-- flags: --pack 4
SELECT value AS id FROM range(2);
-- error 2: pack | list

-- case: pack needs lists of one length
-- flags: --pack 4
SELECT range(value) AS x, [value] AS y FROM range(1, 3);
-- error 1: of one length | "x" | "y"

-- case: pack chooses the length
-- flags: --pack 4
SELECT pad([value], 3) AS x FROM range(2);
-- error 2: pack chooses the layout

-- case: decode_image takes bytes
SELECT decode_image('cat.png', 8) AS x;
-- error 2: a file's bytes | read_files

-- case: a tokenizer that is not there
SELECT tokenize('a', './gpt2') AS x;
-- error 2: cannot read | gpt2 | local file
