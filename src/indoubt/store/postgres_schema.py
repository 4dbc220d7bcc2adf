"""Finds a database's ledger, and makes or migrates its tables."""

from indoubt.store.base import SCHEMA_VERSION, TABLES, Query, StoreError

SCHEMA_PARAMETER = "ledger_schema"

NEW_TABLES = f"""
{TABLES.format(key='TEXT COLLATE "C"', serial="BIGINT GENERATED ALWAYS AS IDENTITY")}
INSERT INTO indoubt_schema VALUES ({SCHEMA_VERSION});

CREATE FUNCTION indoubt_refuse() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN RAISE EXCEPTION 'the log is append-only'; END $$;
CREATE TRIGGER indoubt_log_append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON indoubt_log
    EXECUTE FUNCTION indoubt_refuse();
"""
# An advisory lock covers a document that does not exist yet, and a volatile function reads after it is taken.
UNCHANGED_FUNCTION = """
CREATE FUNCTION indoubt_unchanged(the_space text, the_key text, seen bigint, will_write boolean)
RETURNS boolean VOLATILE LANGUAGE plpgsql AS $$
DECLARE
    lock_id bigint := hashtextextended(the_space || ' ' || the_key, 0);
    -- An expression, since PERFORM would start a whole executor.
    locked boolean := CASE WHEN will_write THEN pg_advisory_xact_lock(lock_id) IS NULL
        ELSE pg_advisory_xact_lock_shared(lock_id) IS NULL END;
    stored bigint;
BEGIN
    SELECT version INTO stored FROM indoubt_documents WHERE space = the_space AND key = the_key;
    RETURN seen = coalesce(stored, 0);
END $$;
"""
# Any role can see this table in the catalog. It tells them that this ledger is not the database's own.
NAMED_MARK = "CREATE TABLE indoubt_named ()"
# A worker of the release before may still be connected. Without its function, its writes fail.
BEFORE_UPGRADE = "DROP FUNCTION indoubt_holds; ALTER TABLE indoubt_log DISABLE TRIGGER indoubt_log_append_only"
AFTER_UPGRADE = f"""
ALTER TABLE indoubt_log ENABLE TRIGGER indoubt_log_append_only;
UPDATE indoubt_schema SET version = {SCHEMA_VERSION};
"""
_LEDGERS = """
SELECT nspname::text, pg_table_is_visible(ledger.oid),
    EXISTS (SELECT FROM pg_class WHERE relnamespace = ledger.relnamespace AND relname = 'indoubt_named')
FROM pg_class ledger JOIN pg_namespace ON pg_namespace.oid = relnamespace
WHERE relname = 'indoubt_schema' AND relkind = 'r' ORDER BY 1
"""


def choose_schema(query: Query, named: str | None) -> tuple[str, bool]:
    """The schema to use, and whether it holds a ledger.

    `search_path` differs by role, URL and pooler, so it never chooses between two ledgers or makes a second.
    """
    ledgers = query(_LEDGERS)
    if named is not None:
        return named, any(schema == named for schema, _, _ in ledgers)
    candidates = [(schema, is_visible) for schema, is_visible, is_named in ledgers if is_visible or not is_named]
    if len(candidates) == 1 and candidates[0][1]:
        return candidates[0][0], True
    if candidates:
        raise StoreError(
            f"it has a ledger in the schema {' and in '.join(schema for schema, _ in candidates)}, and this role's "
            f"search_path does not settle which is meant. Add ?{SCHEMA_PARAMETER}={candidates[0][0]} to the URL, or "
            "name another schema there for a separate ledger"
        )
    ((current,),) = query("SELECT current_schema()::text")
    if current is None:
        raise StoreError(f"this role's search_path has no schema that exists. Add ?{SCHEMA_PARAMETER}=NAME to the URL")
    return current, False
