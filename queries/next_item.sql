-- Next-item prediction: each user's last item, from the 50 before it.
-- Row n of the .npy file is the embedding of item n.
SET param.data = 'data/events.csv';
SET param.embeddings = 'data/items.npy';

CREATE VIEW events AS SELECT * FROM $data;
CREATE VIEW popularity AS SELECT item_id, count(*) FROM events GROUP BY item_id;
CREATE VIEW users AS
SELECT user_id, array_agg(item_id ORDER BY ts, id) AS items FROM events GROUP BY user_id HAVING count(*) > 1;

SELECT user_id,
       pad(items[:-2], 50, side => 'left', keep => 'last') AS history,
       pad(lookup(items[:-2], $embeddings), 50, side => 'left', keep => 'last') AS embeddings,
       items[-1] AS target,
       negatives('popularity', 20, exclude => items, power => 0.75) AS negatives
FROM users
ORDER BY random();
