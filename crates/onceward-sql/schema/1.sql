-- Version 1 of onceward's schema. Times are microseconds since the Unix epoch.
CREATE TABLE "onceward_records" (
    step       bigint  NOT NULL,    -- with token, the version that a write compares
    written_at bigint  NOT NULL,
    expires_at bigint  NOT NULL,
    held_until bigint,              -- the end of an open claim's lease
    claimed_at bigint,              -- when its owner took it, unless that is written_at
    bytes      bigint  NOT NULL,    -- what it counts against a quota
    unfinished boolean NOT NULL,
    id         bytea   PRIMARY KEY, -- the tenant's length in two bytes, the tenant, the key
    token      bytea   NOT NULL,
    record     bytea   NOT NULL
);
CREATE INDEX ON "onceward_records" (expires_at);
CREATE TABLE "onceward_records_version" (version integer NOT NULL);
INSERT INTO "onceward_records_version" VALUES (1);
-- Default privileges may have opened the new tables to other roles, such as those of a public API.
DO $close$ DECLARE opened record; BEGIN
    FOR opened IN
        SELECT DISTINCT oid::regclass AS name, grantee FROM pg_class, aclexplode(relacl)
        WHERE oid IN ('"onceward_records"'::regclass, '"onceward_records_version"'::regclass)
            AND grantee <> relowner
    LOOP
        EXECUTE format('REVOKE ALL ON %s FROM %s', opened.name,
            CASE opened.grantee WHEN 0 THEN 'PUBLIC' ELSE opened.grantee::regrole::text END);
    END LOOP;
END $close$;
