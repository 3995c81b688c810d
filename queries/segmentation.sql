-- Semantic segmentation. An image and its mask share one draw, and so their crop and flip.
SET param.data = 'data/masks.parquet';
SET param.size = 32;
SET loader.batch = 16;

SELECT decode_image(image, $size, crop => 'random', flip => true, draw => 'view',
                    mean => 0.5, std => 0.5) AS pixel_values,
       decode_image(mask, $size, crop => 'random', flip => true, draw => 'view',
                    mode => 'index')[1] AS classes
FROM $data
ORDER BY random();
