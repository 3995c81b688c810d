-- Chat fine-tuning: whole conversations packed into sequences, trained on the assistant's turns.
-- The template is the tokenizer's own. For one that has none, pass --param template=chatml.
SET param.data = 'data/chat.jsonl';
SET param.tokenizer = 'data/tokenizer';
SET param.template = NULL;
SET loader.batch = 8;
SET loader.pack = 1024;
SET loader.tensors = 'chat__ids AS input_ids, chat__labels AS labels, __positions AS position_ids, __segments AS segment_ids';

SELECT tokenize_chat(messages, $tokenizer, template => $template) AS chat
FROM $data
ORDER BY random();
