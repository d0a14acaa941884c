CREATE TABLE launch_counts (
    id TEXT PRIMARY KEY,
    sha256 TEXT NOT NULL,
    version INTEGER NOT NULL,
    callers TEXT NOT NULL,
    all_callers SMALLINT NOT NULL,
    first_decided_at BIGINT NOT NULL,
    counts TEXT NOT NULL
);
