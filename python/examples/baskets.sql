-- Baskets of one to six items, numbered from 1 to 50. The label says whether they hold one above 40.
CREATE VIEW baskets AS
SELECT array_agg(1 + (basket.value * 7919 + slot.value * 31) % 50 ORDER BY slot.value) AS items
FROM range(2000) basket JOIN range(6) slot ON slot.value <= basket.value % 6
GROUP BY basket.value;

SELECT ragged(items) AS items,
       pad(items, 6) AS padded,
       CAST(array_max(items) > 40 AS FLOAT) AS label
FROM baskets
ORDER BY random();
