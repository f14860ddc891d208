-- What format 2 adds to schema.sql. It only adds tables, so a reader can stand empty ones in for them.

-- A failure that no longer keeps its campaign from passing. If the case fails again, that is a new failure.
CREATE TABLE dismissals (
    failure INTEGER PRIMARY KEY REFERENCES cases,
    reason  TEXT NOT NULL,
    time    TEXT NOT NULL
);

-- An entry of a kernel's footprint: a file with its digest, or a module with the place where it is found.
CREATE TABLE files (
    number INTEGER PRIMARY KEY,
    key    TEXT NOT NULL,
    value  TEXT NOT NULL,
    UNIQUE (key, value)
);

-- All that a kernel was seen to load in a run. Runs of format 1 have none.
CREATE TABLE footprints (
    run    INTEGER NOT NULL REFERENCES runs,
    kernel TEXT NOT NULL, -- as in `results`
    file   INTEGER NOT NULL REFERENCES files,
    PRIMARY KEY (run, kernel, file)
) WITHOUT ROWID;

-- A unit that no case can draw, such as 4-bit weights or stacked experts, with how many matrices it stands for.
CREATE TABLE passed_over (
    unit     INTEGER PRIMARY KEY REFERENCES units,
    matrices INTEGER NOT NULL
);
