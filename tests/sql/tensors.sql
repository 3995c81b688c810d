-- case: numbers and booleans keep their type and their bits
SELECT CAST(-128 AS TINYINT) AS a, CAST(65535 AS SMALLINT UNSIGNED) AS b, 9007199254740993 AS c,
       18446744073709551615 AS d, CAST(0.5 AS FLOAT) AS e, 0.1 AS f, true AS g;
-- a I8 [-128]
-- b U16 [65535]
-- c I64 [9007199254740993]
-- d U64 [18446744073709551615]
-- e F32 [0.5]
-- f F64 [0.1]
-- g BOOL [1]

-- case: dates, times, durations and decimals
SELECT DATE '1969-12-31' AS day, arrow_cast(-1, 'Date64') AS day64, arrow_cast(1500, 'Timestamp(ms)') AS at,
       arrow_cast(CAST(61 AS INT), 'Time32(s)') AS time, arrow_cast(7, 'Duration(s)') AS span, CAST('12.25' AS DECIMAL(9, 2)) AS price;
-- day I32 [-1]
-- day64 I32 [-1]
-- at I64 [1500]
-- time I64 [61]
-- span I64 [7]
-- price F64 [12.25]

-- case: a list is padded to each batch's longest, and a null list is empty
-- flags: --batch 2
SELECT x FROM (VALUES ([1, 0]), ([3]), (NULL), ([4, 5, 6]), (NULL)) t(x);
-- x I64 [[1, 0], [3, 0]] [[0, 0, 0], [4, 5, 6]] [[]]
-- x__mask BOOL [[1, 1], [1, 0]] [[0, 0, 0], [1, 1, 1]] [[]]
-- x__lengths I64 [2, 1] [0, 3] [0]

-- case: lists of lists
SELECT x FROM (VALUES ([[1], [2, 3]]), ([[4]])) t(x);
-- x I64 [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]
-- x__mask BOOL [[[1, 0], [1, 1]], [[1, 0], [0, 0]]]
-- x__lengths I64 [2, 1]
-- x__lengths2 I64 [[1, 2], [1, 0]]

-- case: a fixed-size list is one more axis, alone or inside a list
SELECT arrow_cast(a, 'FixedSizeList(2, Int64)') AS a, arrow_cast(b, 'List(FixedSizeList(2, Int64))') AS b
FROM (VALUES ([1, 2], [[1, 2], [3, 4]]), ([3, 4], [[5, 6]])) t(a, b);
-- a I64 [[1, 2], [3, 4]]
-- b I64 [[[1, 2], [3, 4]], [[5, 6], [0, 0]]]
-- b__mask BOOL [[1, 1], [1, 0]]
-- b__lengths I64 [2, 1]

-- case: pad cuts and pads on either side, and its mask ignores the pad value
SELECT pad(x, 3, keep => 'last', value => 7, side => 'left') FROM (VALUES ([1, 2, 3, 4]), ([7])) t(x);
-- x I64 [[2, 3, 4], [7, 7, 7]]
-- x__mask BOOL [[1, 1, 1], [0, 0, 1]]
-- x__lengths I64 [3, 1]

-- case: pad with a multiple, and with a length for each level
SELECT pad(a, multiple => 4, value => -1.5), pad(b, [1, 2]) FROM (VALUES ([1.0], [[1, 2, 3], [4]])) t(a, b);
-- a F64 [[1.0, -1.5, -1.5, -1.5]]
-- a__mask BOOL [[1, 0, 0, 0]]
-- a__lengths I64 [1]
-- b I64 [[[1, 2]]]
-- b__mask BOOL [[[1, 1]]]
-- b__lengths I64 [1]
-- b__lengths2 I64 [[2]]

-- case: ragged offsets start from 0 in every batch
-- flags: --batch 2
SELECT ragged(x) FROM (VALUES ([[1], [2, 3]]), (NULL), ([[4, 5]])) t(x);
-- x__values I64 [1, 2, 3] [4, 5]
-- x__offsets I64 [0, 2, 2] [0, 1]
-- x__offsets2 I64 [0, 1, 3] [0, 2]

-- case: text, and lists of it, are ragged bytes
SELECT * FROM (VALUES ('aé', ['b', 'cd']), ('', ['e'])) t(s, l);
-- s__values U8 [97, 195, 169]
-- s__offsets I64 [0, 3, 3]
-- l__values U8 [98, 99, 100, 101]
-- l__offsets I64 [0, 2, 3]
-- l__offsets2 I64 [0, 1, 3, 4]

-- case: structs, lists of structs and maps give a tensor for each field
SELECT {a: 1, b: {c: true}} AS s, [{k: 1}, {k: 2}] AS l, MAP {5: 6} AS m;
-- s__a I64 [1]
-- s__b__c BOOL [1]
-- l__k I64 [[1, 2]]
-- l__k__mask BOOL [[1, 1]]
-- l__k__lengths I64 [2]
-- m__key I64 [[5]]
-- m__key__mask BOOL [[1]]
-- m__key__lengths I64 [1]
-- m__value I64 [[6]]
-- m__value__mask BOOL [[1]]
-- m__value__lengths I64 [1]

-- case: a null names its column, its place and the cure
SELECT 1 AS one,
       age
FROM (VALUES (1), (NULL)) t(age);
-- error 1: "age" is null | :2:8 | coalesce(age, 0) | --nulls mask

-- case: a null inside a list is an error too
SELECT [1, NULL] AS x;
-- error 1: "x" holds a null

-- case: a null that pad cuts off is none
SELECT pad([1, NULL], 1) AS x;
-- x I64 [[1]]
-- x__mask BOOL [[1]]
-- x__lengths I64 [1]

-- case: nulls mask writes 0 and marks every column
-- flags: --nulls mask
SELECT a + 5 AS a, b, pad(l, value => 9), s, CASE WHEN a = 1 THEN {f: b} END AS r
FROM (VALUES (1, 2, [1, NULL], 'x'), (NULL, 3, [4], NULL)) t(a, b, l, s);
-- a I64 [6, 0]
-- a__valid BOOL [1, 0]
-- b I64 [2, 3]
-- b__valid BOOL [1, 1]
-- l I64 [[1, 0], [4, 9]]
-- l__mask BOOL [[1, 1], [1, 0]]
-- l__lengths I64 [2, 1]
-- l__valid BOOL [[1, 0], [1, 0]]
-- s__values U8 [120]
-- s__offsets I64 [0, 1, 1]
-- s__valid BOOL [1, 0]
-- r__f I64 [2, 0]
-- r__f__valid BOOL [1, 0]

-- case: last pad fills the last batch with rows that are marked
-- flags: --batch 4 --last pad
SELECT value AS x FROM range(6);
-- x I64 [0, 1, 2, 3] [4, 5, 4, 5]
-- __real BOOL [1, 1, 1, 1] [1, 1, 0, 0]

-- case: last drop gives full batches only
-- flags: --batch 4 --last drop
SELECT value AS x FROM range(6);
-- x I64 [0, 1, 2, 3]

-- case: clashing names are refused
SELECT [1] AS x, 2 AS x__mask;
-- error 2: two tensors would be named "x__mask"

-- case: a pad value must fit
SELECT pad([CAST(1 AS TINYINT)], value => 300) AS x;
-- error 2: pad value 300 does not fit

-- case: pad is for lists
SELECT pad(1, 3) AS x;
-- error 2: are for lists

-- case: pad stands outermost
SELECT cardinality(pad([1], 3)) AS x;
-- error 2: stands outermost | :1:20

-- case: a batch that cannot fit names itself and a limit that would do
-- flags: --memory 128MiB
SELECT pad([value], 100000000) AS x FROM range(2);
-- error 1: a batch of 2 rows needs | MiB would do | "x", which is [2, 100000000]

-- case: a type that no tensor holds
SELECT INTERVAL '1 day' AS x;
-- error 2: no tensor can hold
