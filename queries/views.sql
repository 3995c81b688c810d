-- Row by row: a filter, a feature, and a shuffle of the whole result.
SELECT user_id, item_id, CAST(ln(1 + seconds) AS FLOAT) AS log_seconds
FROM 'data/views.csv'
WHERE seconds >= 1
ORDER BY random();
