CREATE TABLE purges (
    revision {number} PRIMARY KEY,
    started_at BIGINT NOT NULL,
    criterion TEXT NOT NULL,
    cutoff_date TEXT,
    callers TEXT,
    decision_count BIGINT NOT NULL
);
