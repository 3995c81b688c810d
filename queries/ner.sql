-- Named entities, from a list of words and a list of their tags. A word's first token gets its tag.
-- Its other tokens, the special tokens and the padding get -100, which the loss passes over.
SET param.data = 'data/entities.jsonl';
SET param.tokenizer = 'data/bert';
SET param.max_length = 512;
SET loader.batch = 32;
SET loader.tensors = 'ids AS input_ids, ids__mask AS attention_mask, labels';

CREATE VIEW tokenized AS
SELECT tokenize(tokens, $tokenizer, pretokenized => true, max_length => $max_length, details => true) AS t,
       ner_tags
FROM $data;

-- word_ids and enumerate count from 0, and SQL's lists from 1.
SELECT t.ids AS ids,
       pad(array_transform(enumerate(t.word_ids), word -> CASE
               WHEN word.value = -1 OR word.value = t.word_ids[word.index] THEN -100
               ELSE ner_tags[word.value + 1]
           END), value => -100) AS labels
FROM tokenized
ORDER BY random();
