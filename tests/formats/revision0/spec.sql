SET loader.batch = 2;

CREATE VIEW views AS SELECT value AS user_id FROM range(6);
CREATE VIEW users AS SELECT value AS user_id, value + 30 AS age FROM range(2);

SELECT coalesce(user_id, -1) AS id
FROM (SELECT * FROM views LEFT JOIN users USING (user_id))
ORDER BY random();
