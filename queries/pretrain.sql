-- Pre-training on three sources: documents end to end, cut into sequences of one length.
--
-- A step has the same sequences on any number of ranks that divides global_batch. The shares move
-- towards code and books from step 60 on, and can be changed for later steps without a new build.
--
-- Give a transformers model the whole batch, as model(**batch). It keeps the documents of a sequence
-- apart by position_ids, and under flash attention by cu_seq_lens. For a mask of your own, two tokens
-- are of one document if their segment_ids are equal.
SET param.web = 'data/web.jsonl';
SET param.code = 'data/code.jsonl';
SET param.books = 'data/books.jsonl';
SET param.tokenizer = 'data/tokenizer';
-- The id that ends a document: 50256 for GPT-2.
SET param.end_of_text = 3;
SET loader.global_batch = 16;
SET loader.steps_per_epoch = 50;
SET loader.pack = 128;
SET loader.pack_mode = 'concat';
SET loader.shares = '60: web=0.5, code=0.3, books=0.2; 90: web=0.3, code=0.4, books=0.3';
SET loader.tensors = 'ids AS input_ids, labels,
    __positions AS position_ids, __segments AS segment_ids, __use_cache AS use_cache,
    __cu_seqlens AS cu_seq_lens_q, __cu_seqlens AS cu_seq_lens_k,
    __max_seqlen AS max_length_q, __max_seqlen AS max_length_k';

CREATE VIEW web AS SELECT text FROM $web;
CREATE VIEW code AS SELECT text FROM $code;
CREATE VIEW books AS SELECT text FROM $books;

SELECT ids, pad(ids, value => -100) AS labels
FROM (
    SELECT array_append(tokenize(text, $tokenizer, special => false), $end_of_text::BIGINT) AS ids
    FROM interleave(web => 0.7, code => 0.2, books => 0.1)
)
ORDER BY random();
