-- Text classification, in batches of like length, under the names that transformers expects.
SET param.data = 'data/intents.csv';
SET param.tokenizer = 'data/tokenizer';
SET loader.batch = 32;
SET loader.bucket_by = 'ids';
SET loader.tensors = 'ids AS input_ids, ids__mask AS attention_mask, labels';

SELECT tokenize(text, $tokenizer) AS ids, label_encode(category) AS labels
FROM $data
ORDER BY random();
