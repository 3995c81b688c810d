-- Nested JSON: a list of structs becomes a padded tensor for each field.
SELECT returned, items
FROM 'data/orders.jsonl'
ORDER BY random();
