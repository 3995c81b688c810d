-- Image classification, from a binary Parquet column, cropped and mirrored anew in each epoch.
-- For validation, pass --param crop=center --param flip=false.
SET param.data = 'data/shapes.parquet';
SET param.size = 32;
SET param.crop = 'random';
SET param.flip = true;
SET loader.batch = 64;

SELECT id, decode_image(image, $size, crop => $crop, flip => $flip) AS image, label
FROM $data
ORDER BY random();
