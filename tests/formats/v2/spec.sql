SET loader.batch = 40;

SELECT value AS id, value % 2 = 0 AS even, range(value % 4) AS xs, {word: 'w' || value} AS s
FROM range(200)
ORDER BY random();
