-- Indexes, groups and joins the table `lines`, which holds the generated text.
CREATE TABLE heads AS
  SELECT rowid AS id, substr(line, 1, instr(line, ' ') - 1) AS head, length(line) AS size, line
  FROM lines;
CREATE UNIQUE INDEX by_id ON heads (id);
CREATE INDEX by_head ON heads (head, size);
SELECT head, count(*), avg(size) FROM heads GROUP BY head ORDER BY 2 DESC, 1 LIMIT 3;
SELECT count(*) FROM heads AS a JOIN heads AS b ON b.id = a.id * 7 % 5003 WHERE a.size > b.size;
SELECT count(*) FROM heads WHERE line LIKE '%ta%mi%';
UPDATE heads SET size = size + 1 WHERE id % 3 = 0;
SELECT max(total) FROM (SELECT sum(size) OVER (PARTITION BY head ORDER BY id) AS total FROM heads);
