-- ImageNet's recipe for training, from folders that are named by label.
-- To evaluate, put `resize => 256` in place of the crop and the flip.
SET param.data = 'data/shapes';
SET loader.batch = 128;

SELECT decode_image(bytes, 224, crop => 'random', min_area => 0.08, aspect => [0.75, 1.3333],
                    flip => true, mean => [0.485, 0.456, 0.406], std => [0.229, 0.224, 0.225])
           AS image,
       label_encode(split_part(path, '/', -2)) AS label
FROM read_files($data)
ORDER BY random();
