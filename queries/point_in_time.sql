-- Will a view last ten seconds? Each feature knows only what came before its row.
--
--   loader queries/point_in_time.sql --save-fitted fitted/ --param until=1700040000
--   loader queries/point_in_time.sql --fitted fitted/ --grow-fitted --save-fitted fitted/
SET param.examples = 'data/views.csv';
SET param.history = 'data/views.csv';
SET param.until = 4102444800;
SET loader.float = 'f32';

-- What was known of a user, and of an item, at the end of each second with a view.
CREATE VIEW user_versions AS
SELECT DISTINCT user_id, ts, count(*) OVER past AS views, avg(seconds) OVER past AS mean_seconds
FROM $history WINDOW past AS (PARTITION BY user_id ORDER BY ts);

CREATE VIEW item_versions AS
SELECT DISTINCT item_id, ts, count_if(seconds >= 10) OVER past AS long_views
FROM $history WINDOW past AS (PARTITION BY item_id ORDER BY ts);

SELECT (e.seconds >= 10)::INT AS label,
       categorify(e.user_id, unseen_buckets => 8) AS user_id,
       categorify(e.item_id, unseen_buckets => 8) AS item_id,
       log1p(coalesce(u.views, 0)) AS user_views,
       impute(u.mean_seconds) AS user_seconds,
       log1p(coalesce(i.long_views, 0)) AS item_long_views
FROM $examples e
-- With >=, a row would find the version that has its own label in it.
ASOF LEFT JOIN user_versions u ON e.user_id = u.user_id AND e.ts > u.ts
ASOF LEFT JOIN item_versions i ON e.item_id = i.item_id AND e.ts > i.ts
WHERE e.ts < $until
ORDER BY random();
