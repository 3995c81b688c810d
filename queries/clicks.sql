-- Click prediction: 13 counts and 26 categories as two matrices.
--
--   loader queries/clicks.sql --save-fitted fitted/
--   loader queries/clicks.sql --fitted fitted/ --param split=validation
SET param.data = 'data/clicks.csv';
SET param.split = 'train';
SET param.train_share = 0.9;
SET loader.float = 'f32';

SELECT label,
       stack(standardize(ln(1 + greatest(coalesce(COLUMNS('i[0-9]+'), 0), 0)::DOUBLE))) AS dense,
       stack(categorify(COLUMNS('c[0-9]+'), min_count => 2)) AS sparse
FROM $data
WHERE CASE WHEN hash_fraction(id) < $train_share THEN 'train' ELSE 'validation' END = $split
ORDER BY random();
