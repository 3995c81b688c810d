-- Visual dialog, from one JSON document whose rounds point into pools of questions and answers.
-- Each text is tokenized once, and the 1,000 options of a dialog are fetched for each batch.
SET param.data = 'data/dialogs.json';
SET param.tokenizer = 'data/tokenizer';
SET loader.batch = 32;

CREATE VIEW questions AS
SELECT row_number() OVER () - 1, tokenize(value, $tokenizer, special => false)
FROM read_json($data, records => 'data.questions');
CREATE VIEW answers AS
SELECT row_number() OVER () - 1, tokenize(value, $tokenizer, special => false)
FROM read_json($data, records => 'data.answers');

CREATE VIEW dialogs AS
SELECT image_id, dialog AS rounds,
       tokenize(caption, $tokenizer, special => false) AS caption,
       array_transform(dialog, r -> array_concat(lookup(r.question, 'questions'), lookup(r.answer, 'answers'))) AS turns
FROM read_json($data, records => 'data.dialogs');

SELECT image_id,
       pad(lookup(array_transform(rounds, r -> r.question), 'questions'), [10, 20]) AS questions,
       -- A round's history is the caption and all the turns before it.
       pad(array_transform(range(array_length(rounds)::BIGINT), n -> array_concat(caption, flatten(turns[1:n]))), [10, 400]) AS history,
       pad(lookup(array_transform(rounds, r -> r.answer_options), 'answers'), [10, 100, 20]) AS options,
       pad(array_transform(rounds, r -> r.gt_index), 10) AS answer
FROM dialogs
ORDER BY random();
