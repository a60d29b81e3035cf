"""The tables that hold logs. A step that has been released never changes: add another."""

PART = "logs"
STEPS = (
    """
    -- One row for each process that holds leases. It renews `beat` over the connection `backend`.
    CREATE TABLE coderuntime_hosts (
        id bigint PRIMARY KEY,
        beat timestamptz NOT NULL,
        lease interval NOT NULL,
        backend int
    );
    -- A host without its connection has most likely died, so it gets a fifth of the time.
    CREATE VIEW coderuntime_live_hosts AS
        SELECT id, connected
        FROM coderuntime_hosts, LATERAL (
            SELECT backend IS NOT NULL AND EXISTS (SELECT FROM pg_stat_get_activity(backend))
        ) AS activity (connected)
        WHERE greatest(beat, pg_postmaster_start_time())
            > now() - CASE WHEN connected THEN lease ELSE lease / 5 END;

    -- Each write names the `token` of its lease, and fails once another has taken its place.
    -- `changes` counts that lease's writes other than lines.
    CREATE TABLE coderuntime_logs (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        name text COLLATE "C" NOT NULL UNIQUE,
        size bigint NOT NULL DEFAULT 0,
        host bigint,
        token bigint,
        changes bigint NOT NULL DEFAULT 0,
        waits_until bigint
    ) WITH (fillfactor = 70);
    CREATE INDEX ON coderuntime_logs (host) WHERE host IS NOT NULL;
    CREATE INDEX ON coderuntime_logs (waits_until) WHERE waits_until IS NOT NULL;

    -- A log is its rows' `data`, in the order of `start`, which counts bytes.
    CREATE TABLE coderuntime_lines (
        log bigint NOT NULL,
        start bigint NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (log, start)
    );
    CREATE TABLE coderuntime_values (
        log bigint NOT NULL,
        digest text COLLATE "C" NOT NULL,
        start bigint NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (log, digest, start)
    );
    -- Compressing costs more time than writing does, and gains nothing on what is encrypted.
    ALTER TABLE coderuntime_lines ALTER data SET STORAGE EXTERNAL;
    ALTER TABLE coderuntime_values ALTER data SET STORAGE EXTERNAL;
    """,
    """
    -- What capabilities keep, such as staged files. A file is its rows' `data`, in the order of `start`.
    CREATE TABLE coderuntime_state (
        log bigint NOT NULL REFERENCES coderuntime_logs ON DELETE CASCADE,
        name text COLLATE "C" NOT NULL,
        start bigint NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (log, name, start)
    );
    ALTER TABLE coderuntime_state ALTER data SET STORAGE EXTERNAL;
    """,
    """
    -- What rules with `per` have counted. `key` is a digest, and `expires` is in seconds since 1970.
    CREATE TABLE coderuntime_counts (key text COLLATE "C" PRIMARY KEY, data bytea NOT NULL, expires float8);
    CREATE INDEX ON coderuntime_counts (expires) WHERE expires IS NOT NULL;
    """,
    """
    -- A value that many logs hold, such as a menu. Whoever adds or drops a share locks its first row.
    CREATE TABLE coderuntime_shared (
        digest text COLLATE "C" NOT NULL,
        start bigint NOT NULL,
        data bytea NOT NULL,
        PRIMARY KEY (digest, start)
    );
    ALTER TABLE coderuntime_shared ALTER data SET STORAGE EXTERNAL;
    CREATE TABLE coderuntime_shares (
        log bigint NOT NULL REFERENCES coderuntime_logs ON DELETE CASCADE,
        digest text COLLATE "C" NOT NULL,
        PRIMARY KEY (log, digest)
    );
    CREATE INDEX ON coderuntime_shares (digest);
    CREATE FUNCTION coderuntime_drop_unshared() RETURNS trigger LANGUAGE plpgsql AS $$
    BEGIN
        PERFORM FROM coderuntime_shared WHERE digest = OLD.digest AND start = 0 FOR UPDATE;
        DELETE FROM coderuntime_shared
        WHERE digest = OLD.digest AND NOT EXISTS (SELECT FROM coderuntime_shares WHERE digest = OLD.digest);
        RETURN NULL;
    END $$;
    CREATE TRIGGER drop_unshared AFTER DELETE ON coderuntime_shares
        FOR EACH ROW EXECUTE FUNCTION coderuntime_drop_unshared();
    CREATE VIEW coderuntime_all_values AS
        SELECT log, digest, start, data FROM coderuntime_values
        UNION ALL
        SELECT log, digest, start, data FROM coderuntime_shares JOIN coderuntime_shared USING (digest);
    """,
)

ROW_BYTES = 1 << 20
"""No statement carries much more, so none needs long, and no log or value needs to be in memory whole."""
