SET loader.batch = 10;
SELECT nullif(value * value % 7919, 4) AS k, sum(1 / (value + 1.5)::DOUBLE) AS x, sum(value) AS n
FROM range(60000) GROUP BY k ORDER BY random()
