CREATE TABLE outcome_corrections (
    decision BIGINT NOT NULL,
    revision BIGINT NOT NULL,
    correction_number INTEGER NOT NULL,
    PRIMARY KEY (decision, revision)
) {clustered};
