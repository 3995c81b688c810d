SET loader.batch = 10;
SELECT a.value AS x, b.value AS y, s
FROM (SELECT value, CASE WHEN value % 3 = 0 THEN 7 ELSE value % 5000 END AS k FROM range(20000)) a
JOIN (SELECT value, value::TEXT AS s FROM range(9000)) b ON a.k = b.value % 6000 ORDER BY random()
