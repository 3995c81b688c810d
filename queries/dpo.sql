-- Preference pairs for DPO: one prompt with a better answer and a worse one, each a list of messages.
-- Only the answer has labels, even where the prompt holds earlier turns of the assistant.
SET param.data = 'data/preferences.jsonl';
SET param.tokenizer = 'data/tokenizer';
SET param.template = NULL;
SET loader.batch = 8;
SET loader.tensors = '
    chosen__ids AS chosen_input_ids, chosen__ids__mask AS chosen_attention_mask,
    chosen__labels AS chosen_labels,
    rejected__ids AS rejected_input_ids, rejected__ids__mask AS rejected_attention_mask,
    rejected__labels AS rejected_labels';

SELECT tokenize_chat(prompt || chosen, $tokenizer, template => $template, train_on => 'last') AS chosen,
       tokenize_chat(prompt || rejected, $tokenizer, template => $template, train_on => 'last') AS rejected
FROM $data
ORDER BY random();
