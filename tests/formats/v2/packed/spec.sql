SET loader.pack = 16;
SET loader.batch = 2;
SELECT range(value * 10, value * 10 + 1 + value % 9) AS id FROM range(60) ORDER BY random();
