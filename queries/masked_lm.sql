-- Masked-language modelling: texts are tokenized once, and other tokens are hidden in each epoch.
SET param.data = 'data/intents.csv';
SET param.tokenizer = 'data/bert';
SET param.max_length = 512;
SET loader.batch = 32;
SET loader.bucket_by = 'masked';
SET loader.tensors = 'masked__ids AS input_ids, masked__ids__mask AS attention_mask, masked__labels AS labels';

SELECT mask_tokens(tokenize(text, $tokenizer, max_length => $max_length), $tokenizer) AS masked
FROM $data
ORDER BY random();
