-- Image classification, from folders that are named by label.
SET param.data = 'data/shapes';
SET param.size = 28;
SET param.mode = 'gray';
SET loader.batch = 64;

SELECT decode_image(bytes, $size, mode => $mode) AS image,
       label_encode(split_part(path, '/', -2)) AS label
FROM read_files($data)
ORDER BY random();
