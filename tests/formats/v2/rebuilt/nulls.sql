SET loader.batch = 10;
SELECT *, c * (1 - c) AS d FROM 'nulls.parquet' WHERE a > 3 OR s LIKE '%1%' OR b IS NULL ORDER BY random()
