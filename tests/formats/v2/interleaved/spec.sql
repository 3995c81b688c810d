SET loader.global_batch = 8;
SET loader.steps_per_epoch = 12;
SET loader.sample_by = 'weight';
SET loader.shares = '0: a=0.75, b=0.25; 6: a=0.25, b=0.75';
CREATE VIEW a AS SELECT value AS id, 0.5 + value % 3 AS weight FROM range(40);
CREATE VIEW b AS SELECT value + 100 AS id, 0.7 AS weight FROM range(20);
SELECT id, weight FROM interleave(a => 0.5, b => 0.5);
