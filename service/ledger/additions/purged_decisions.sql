CREATE TABLE purged_decisions (
    revision BIGINT NOT NULL,
    decision BIGINT NOT NULL,
    id {name} NOT NULL,
    caller {name} NOT NULL,
    purged_at BIGINT NOT NULL,
    purge BIGINT NOT NULL,
    PRIMARY KEY (revision, decision)
) {clustered};

CREATE INDEX purged_decisions_by_number ON purged_decisions (decision);
