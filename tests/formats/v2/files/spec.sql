SET loader.batch = 40;

SELECT id, word FROM 'data' ORDER BY random();
