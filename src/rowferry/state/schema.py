"""A job's store: its tables, the same in SQLite and PostgreSQL. docs/architecture.md says what each is for."""

VERSION = 2

_SCHEMA = """
CREATE TABLE job (facet TEXT PRIMARY KEY, value {blob} NOT NULL);
CREATE TABLE runs (number BIGINT PRIMARY KEY, id TEXT UNIQUE, run {blob}, ledger {blob});

CREATE TABLE rows (
    identity {identity} PRIMARY KEY, content {blob}, requests {blob}, outcome TEXT, run BIGINT, number BIGINT,
    occurrence BIGINT, last_seen BIGINT, created_by BIGINT, in_doubt INTEGER, progress {blob}
) {clustered};
CREATE INDEX rows_by_content ON rows (content, identity) WHERE identity < '/';
CREATE INDEX rows_by_request ON rows (requests, identity) WHERE identity < '/' AND length(requests) > 0;
CREATE TABLE aside (
    identity {identity}, occurrence BIGINT, outcome TEXT, run BIGINT, number BIGINT, shown_number BIGINT,
    was_sent INTEGER, is_halfway INTEGER, result {blob}, PRIMARY KEY (identity, occurrence)
);
CREATE INDEX aside_in_order ON aside (run, number, identity, occurrence);
CREATE INDEX aside_by_shown_number ON aside (shown_number);
CREATE TABLE outputs (
    identity {identity}, occurrence BIGINT, stream TEXT, place_run BIGINT, place_number BIGINT, version BIGINT,
    last_seen BIGINT, succeeded INTEGER, key {blob}, line {blob}, PRIMARY KEY (identity, occurrence)
);
CREATE INDEX outputs_by_place ON outputs (place_run, place_number, version);
CREATE INDEX outputs_by_version ON outputs (version);
CREATE TABLE answers (
    identity {identity}, occurrence BIGINT, run BIGINT, result {blob}, PRIMARY KEY (identity, occurrence)
);
CREATE TABLE loaded (id {serial}, target TEXT, run BIGINT, columns TEXT, digests {blob});
CREATE INDEX loaded_by_target ON loaded (target, id);

CREATE TABLE positions (scope TEXT PRIMARY KEY, position TEXT NOT NULL);
CREATE TABLE seen (id {serial}, scope TEXT NOT NULL, owner TEXT NOT NULL, held INTEGER, mark TEXT, digests {blob});
CREATE INDEX seen_by_scope ON seen (scope);
CREATE INDEX seen_by_owner ON seen (owner, held);
CREATE TABLE streams (
    run BIGINT, name TEXT, read_by TEXT, records BIGINT, filtered BIGINT, unchanged BIGINT, dropped BIGINT,
    PRIMARY KEY (run, name)
);
CREATE TABLE partitions (
    id {serial}, run BIGINT, name TEXT, stream TEXT, lane INTEGER, leaf INTEGER, status TEXT, midway INTEGER,
    error TEXT, state TEXT, UNIQUE (run, name)
);
CREATE INDEX partitions_by_status ON partitions (run, status, lane, leaf, id);

CREATE TABLE lanes (lane INTEGER PRIMARY KEY, epoch BIGINT, fence INTEGER NOT NULL, ack_level BIGINT);
CREATE TABLE counters (lane INTEGER PRIMARY KEY, next BIGINT);
CREATE TABLE spool (
    lane INTEGER, start BIGINT, stop BIGINT, stream TEXT, first_number BIGINT, head {blob}, lines {blob},
    PRIMARY KEY (lane, start)
);
CREATE TABLE holds (
    owner TEXT, reader INTEGER, run BIGINT, stream TEXT, lane INTEGER, start BIGINT, size INTEGER, filtered INTEGER,
    unchanged INTEGER, dropped INTEGER
);
CREATE TABLE journal (lane INTEGER, id BIGINT, highest BIGINT, troubled INTEGER, entry {blob}, PRIMARY KEY (lane, id));

INSERT INTO lanes VALUES (0, 0, 1, 1);
INSERT INTO counters VALUES (-1, 1), (0, 1)
"""

SQLITE = _SCHEMA.format(
    serial="INTEGER PRIMARY KEY AUTOINCREMENT", blob="BLOB", identity="TEXT", clustered="WITHOUT ROWID"
)
POSTGRES = _SCHEMA.format(serial="BIGSERIAL PRIMARY KEY", blob="BYTEA", identity='TEXT COLLATE "C"', clustered="")

KEYLESS_ROW = "identity < '/'"
"""As the indexes on `rows` have it. A keyless identity starts with a dot, and any other with a digit."""

KEYS = {
    "job": "facet",
    "runs": "number",
    "rows": "identity",
    "aside": "identity, occurrence",
    "outputs": "identity, occurrence",
    "answers": "identity, occurrence",
    "loaded": "id",
    "positions": "scope",
    "seen": "id",
    "streams": "run, name",
    "partitions": "id",
    "lanes": "lane",
    "counters": "lane",
    "spool": "lane, start",
    "journal": "lane, id",
}
"""The tables that outlive a process, each with its first columns, which are its key."""
