-- Chat fine-tuning: whole conversations packed into sequences, trained on the assistant's turns.
-- The template is the tokenizer's own. For one that has none, pass --param template=chatml.
--
-- Give a transformers model the whole batch, as model(**batch), and add no attention_mask. It keeps
-- the conversations of a sequence apart by position_ids, but only with use_cache false, and under
-- flash attention by cu_seq_lens and max_length.
SET param.data = 'data/chat.jsonl';
SET param.tokenizer = 'data/tokenizer';
SET param.template = NULL;
SET loader.batch = 8;
SET loader.pack = 1024;
SET loader.tensors = 'chat__ids AS input_ids, chat__labels AS labels,
    __positions AS position_ids, __segments AS segment_ids, __use_cache AS use_cache,
    __cu_seqlens AS cu_seq_lens_q, __cu_seqlens AS cu_seq_lens_k,
    __max_seqlen AS max_length_q, __max_seqlen AS max_length_k';

SELECT tokenize_chat(messages, $tokenizer, template => $template) AS chat
FROM $data
ORDER BY random();
