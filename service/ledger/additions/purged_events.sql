CREATE TABLE purged_events (
    revision {number} PRIMARY KEY,
    checksum BIGINT NOT NULL
);
