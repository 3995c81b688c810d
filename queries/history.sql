-- Each user's last items, padded on the left, beside their age.
SET param.length = 20;

CREATE VIEW history AS
SELECT user_id, array_agg(item_id ORDER BY ts) AS items
FROM 'data/views.csv'
GROUP BY user_id;

SELECT coalesce(u.age, 0) AS age,
       pad(h.items, $length, side => 'left', keep => 'last') AS items
FROM history h JOIN 'data/users.csv' u ON u.id = h.user_id
ORDER BY random();
