-- Speech recognition. Clips of like duration share a batch, of up to 60 seconds with its padding.
SET param.clips = 'data/speech/*.wav';
SET param.transcripts = 'data/transcripts.csv';
SET param.tokenizer = 'data/tokenizer';
SET loader.bucket_by = 'seconds';
SET loader.max_tokens = 60;

SELECT decode_audio(bytes, rate => 16000) AS audio,
       audio_info(bytes).seconds AS seconds,
       tokenize(text, $tokenizer) AS ids
FROM read_files($clips) JOIN $transcripts ON file_name = split_part(path, '/', -1)
WHERE audio_info(bytes).seconds <= 30
ORDER BY random();
