-- Images and their captions from WebDataset shards, as img2dataset writes them.
SET param.data = 'data/captions/{000..001}.tar';
SET param.tokenizer = 'data/tokenizer';
SET loader.batch = 64;
SET loader.on_error = 'skip';

SELECT decode_image(jpg, 224, resize => 224, filter => 'bicubic', exif => true) AS image,
       pad(tokenize(txt, $tokenizer, max_length => 77), 77) AS ids
FROM read_webdataset($data)
WHERE json.similarity >= 0.3 AND image_info(jpg).width >= 32
ORDER BY random();
