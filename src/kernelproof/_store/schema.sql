-- Format 1, which to_format_2.sql adds to.
-- `PRAGMA application_id` marks a store, and `PRAGMA user_version` is its format.
-- Times are ISO 8601 in UTC. JSON here is Python's: it may hold NaN and Infinity. A REAL that is NaN is NULL.

CREATE TABLE runs (
    number    INTEGER PRIMARY KEY,  -- in the order in which runs began
    id        TEXT NOT NULL UNIQUE, -- what --run-id names
    campaign  TEXT NOT NULL,        -- a built-in name, or a file's stem
    command   TEXT NOT NULL,        -- the shell command that resumes the run
    started   TEXT NOT NULL,
    ended     TEXT,                 -- NULL while it is unfinished, which is never a pass
    seconds   REAL NOT NULL DEFAULT 0, -- spent on cases, however often it was resumed
    settings  TEXT NOT NULL,        -- JSON: seed, budget and so on
    named     TEXT NOT NULL,        -- JSON {"contracts": [], "kernels": []}: each must have a result that ran
    notices   TEXT NOT NULL         -- JSON list of lines for the reader
);

-- A bank with one content. A changed bank is another row with the same name.
CREATE TABLE banks (
    number      INTEGER PRIMARY KEY,
    name        TEXT NOT NULL, -- what --bank takes
    origin      TEXT NOT NULL,
    fingerprint TEXT NOT NULL,
    UNIQUE (name, fingerprint)
);

CREATE TABLE run_banks (
    run  INTEGER NOT NULL REFERENCES runs,
    bank INTEGER NOT NULL REFERENCES banks,
    PRIMARY KEY (run, bank)
);

-- What a bank has, and what campaigns rotate through: all of a family, once any run has drawn on it.
CREATE TABLE units (
    number INTEGER PRIMARY KEY,
    bank   INTEGER NOT NULL REFERENCES banks,
    family TEXT NOT NULL, -- matrix, attention, mla, or Kimi-K3's kda, gate or tail
    name   TEXT NOT NULL, -- a tensor's name, or such as "layer 3, rank 5"
    layer  INTEGER,       -- NULL for a matrix outside the layers
    rank   INTEGER,       -- NULL unless tensor-parallel ranks divide it
    part   TEXT NOT NULL, -- what tells it from the others of its layer: "rank 5", "mlp.up_proj", "attention"
    UNIQUE (bank, family, name)
);

CREATE TABLE environments (
    number  INTEGER PRIMARY KEY,
    content TEXT NOT NULL UNIQUE -- JSON of an Environment: device, device_name, architecture, versions
);

-- One kernel on one contract in one run. The counts are kept in step with `cases`.
CREATE TABLE results (
    number          INTEGER PRIMARY KEY,
    run             INTEGER NOT NULL REFERENCES runs,
    contract        TEXT NOT NULL,
    kernel          TEXT NOT NULL, -- as it was given
    contract_source TEXT NOT NULL, -- these two load them, in the run's folder
    kernel_source   TEXT NOT NULL,
    contract_place  TEXT NOT NULL, -- these two are the same for the same files, however they are spelt
    kernel_place    TEXT NOT NULL,
    track           INTEGER NOT NULL, -- one history: that of the same places, or else of the same names
    contract_hash   TEXT NOT NULL,
    kernel_hashes   TEXT NOT NULL, -- JSON: a digest for each file in the kernel's name; see also `footprints`
    environment     INTEGER REFERENCES environments, -- where it was first loaded; each case has its own
    reason          TEXT,          -- why nothing ran, or why what ran is no evidence
    diagnosis       TEXT,          -- the known fault that gives the same wrong outputs
    pending         INTEGER NOT NULL DEFAULT 0, -- planned, and not yet run
    passed          INTEGER NOT NULL DEFAULT 0,
    failed          INTEGER NOT NULL DEFAULT 0, -- the known ones too
    errors          INTEGER NOT NULL DEFAULT 0,
    skipped         INTEGER NOT NULL DEFAULT 0,
    known           INTEGER NOT NULL DEFAULT 0,
    interpreted     INTEGER NOT NULL DEFAULT 0, -- of those that ran; only runs of format 1 have any
    -- Of the cases that have ended, as in `check`. It is final only once the run has ended.
    status          TEXT GENERATED ALWAYS AS (CASE
        WHEN reason IS NOT NULL THEN 'skipped'
        WHEN failed AND failed = known AND NOT errors THEN 'known'
        WHEN failed THEN 'fail'
        WHEN errors THEN 'error'
        WHEN passed THEN 'pass'
        ELSE 'skipped' END),
    UNIQUE (run, contract, kernel)
);
CREATE INDEX results_over_time ON results (track, run);

-- The plan, and each case's verdict once it has ended. Rows are narrow, so that a year of them is quick to scan.
-- A planned case that turns out not to be wanted (a stand-in on a GPU, one past a budget of time) is deleted.
CREATE TABLE cases (
    number   INTEGER PRIMARY KEY,      -- in the order of the plan
    result   INTEGER NOT NULL REFERENCES results,
    id       TEXT NOT NULL,            -- what `check --case` takes
    bank     INTEGER REFERENCES banks, -- NULL for a probe
    unit     INTEGER REFERENCES units, -- NULL for a probe, and where the operation takes no weights
    stand_in INTEGER NOT NULL,         -- at one of the contract's small `interpreter_shapes`
    retry    INTEGER NOT NULL,         -- it failed in an earlier run, and had not passed since
    verdict  TEXT CHECK (verdict IN ('pass', 'fail', 'error', 'skipped')), -- NULL: not yet run
    known    INTEGER NOT NULL DEFAULT 0,
    rrmse              REAL,           -- implementation error; NULL if there is none, or it is NaN
    quantization_rrmse REAL
);
CREATE INDEX cases_of_result ON cases (result);
CREATE INDEX cases_pending ON cases (number) WHERE verdict IS NULL;
CREATE INDEX cases_troubled ON cases (result) WHERE retry OR verdict IN ('fail', 'error');

-- The rest of each case that has ended.
CREATE TABLE details (
    number      INTEGER PRIMARY KEY REFERENCES cases,
    environment INTEGER REFERENCES environments,
    content     TEXT NOT NULL, -- JSON of a CaseResult: findings, figures, reason, repeat, map of wrong elements
    trace       TEXT NOT NULL  -- JSON: what a resumed run must know of how the kernel behaved
);

-- Each figure's worst over a result's bank cases, with the limit that bound it. Limits differ by input dtype,
-- and stand-ins are held to none for quantization, so a figure may have several rows.
CREATE TABLE figures (
    result  INTEGER NOT NULL REFERENCES results,
    kind    TEXT NOT NULL,    -- implementation, quantization or envelope
    name    TEXT NOT NULL,    -- rrmse, cosine, snr_db and so on; less is worse for cosine, snr_db and pinned
    dtype   TEXT NOT NULL,    -- of the input, or '' where the operation has only one
    stand_in INTEGER NOT NULL,
    value   REAL,             -- NULL is NaN, the worst of all
    bound   REAL,             -- NULL where the contract states no limit
    worst   INTEGER NOT NULL REFERENCES cases, -- it may pass beyond the limit, if its envelope excuses it
    PRIMARY KEY (result, kind, name, dtype, stand_in)
) WITHOUT ROWID;
