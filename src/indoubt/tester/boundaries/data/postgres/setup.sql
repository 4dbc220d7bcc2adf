-- Each transaction that changes anything stops just before it commits, and reports its changes to the proxy.
-- Nothing here reads a table, so no transaction conflicts with another on our account.
-- A blank line ends each statement, as `postgres --single -j` needs.

CREATE SCHEMA indoubt_check;

CREATE UNLOGGED TABLE indoubt_check.changes (change text, marker text, early_in text);

CREATE UNLOGGED TABLE indoubt_check.answers (never int);

CREATE FUNCTION indoubt_check.note(change text, early_in text DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET CONSTRAINTS indoubt_check.gate DEFERRED;
    INSERT INTO indoubt_check.changes VALUES (change, nullif(set_config('indoubt.marker', '', true), ''), early_in);
END $$;

CREATE FUNCTION indoubt_check.note_row() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    gone json;
BEGIN
    IF TG_OP != 'TRUNCATE' THEN
        PERFORM indoubt_check.note(json_build_array(TG_TABLE_SCHEMA, TG_TABLE_NAME, to_json(OLD), to_json(NEW))::text);
        RETURN NULL;
    END IF;
    FOR gone IN EXECUTE format('SELECT to_json(whole.*) FROM ONLY %s whole', TG_RELID::regclass) LOOP
        PERFORM indoubt_check.note(json_build_array(TG_TABLE_SCHEMA, TG_TABLE_NAME, gone, NULL)::text);
    END LOOP;
    RETURN NULL;
END $$;

-- It runs for each change that no savepoint has rolled back. The first adds a marker, which so comes last of all.
CREATE FUNCTION indoubt_check.gate() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
BEGIN
    IF NEW.marker IS NOT NULL THEN
        IF NEW.marker = current_setting('indoubt.marker') THEN
            RAISE INFO USING ERRCODE = 'IND02', MESSAGE = current_setting('transaction_isolation');
            -- A named pipe. The proxy answers with nothing, or else with a word that fails the transaction.
            EXECUTE format('COPY indoubt_check.answers FROM %L', '../gate-' || pg_backend_pid());
        END IF;
    ELSIF current_query() ~* 'set\s+constraints' AND NEW.early_in IS DISTINCT FROM current_query() THEN
        PERFORM indoubt_check.note(NEW.change, current_query());
    ELSE
        RAISE INFO USING ERRCODE = 'IND01', MESSAGE = encode(convert_to(NEW.change, 'UTF8'), 'base64');
        IF current_setting('indoubt.marker') = '' THEN
            INSERT INTO indoubt_check.changes (marker) VALUES (set_config('indoubt.marker', NEW.ctid::text, true));
        END IF;
    END IF;
    RETURN NULL;
END $$;

CREATE CONSTRAINT TRIGGER gate AFTER INSERT ON indoubt_check.changes INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION indoubt_check.gate();

ALTER TABLE indoubt_check.changes ENABLE ALWAYS TRIGGER gate;

CREATE FUNCTION indoubt_check.note_schema() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER AS $$
DECLARE
    made record;
BEGIN
    IF TG_EVENT = 'sql_drop' THEN
        FOR made IN SELECT * FROM pg_event_trigger_dropped_objects() WHERE original AND NOT is_temporary LOOP
            PERFORM indoubt_check.note(json_build_array(TG_TAG, made.object_identity)::text);
        END LOOP;
        RETURN;
    END IF;
    FOR made IN SELECT * FROM pg_event_trigger_ddl_commands() WHERE schema_name IS DISTINCT FROM 'pg_temp' LOOP
        CONTINUE WHEN made.object_identity LIKE 'indoubt_check%';
        PERFORM indoubt_check.note(json_build_array(TG_TAG, made.object_identity)::text);
        IF made.command_tag IN ('CREATE TABLE', 'CREATE TABLE AS', 'SELECT INTO') AND made.object_type = 'table'
            AND (SELECT relkind FROM pg_class WHERE oid = made.objid) = 'r' THEN
            EXECUTE format('CREATE TRIGGER indoubt_check_row AFTER INSERT OR UPDATE OR DELETE ON %1$s
                FOR EACH ROW WHEN (current_setting(''indoubt.is_seeding'') = ''off'')
                EXECUTE FUNCTION indoubt_check.note_row();
                CREATE TRIGGER indoubt_check_all BEFORE TRUNCATE ON %1$s
                EXECUTE FUNCTION indoubt_check.note_row()', made.object_identity);
        END IF;
    END LOOP;
END $$;

-- The functions that tell the time, on the run's clock.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY '{now,transaction_timestamp,statement_timestamp,clock_timestamp}'::text[] LOOP
        EXECUTE format('ALTER FUNCTION pg_catalog.%1$s RENAME TO real_%1$s;
            CREATE FUNCTION pg_catalog.%1$s() RETURNS timestamptz LANGUAGE sql PARALLEL SAFE %2$s
            AS $body$ SELECT pg_catalog.real_%1$s() + pg_catalog.current_setting(''indoubt.clock'')::interval $body$',
            name, CASE name WHEN 'clock_timestamp' THEN 'VOLATILE' ELSE 'STABLE' END);
    END LOOP;
END $$;

CREATE EVENT TRIGGER indoubt_check_made ON ddl_command_end EXECUTE FUNCTION indoubt_check.note_schema();

CREATE EVENT TRIGGER indoubt_check_dropped ON sql_drop EXECUTE FUNCTION indoubt_check.note_schema();

VACUUM FREEZE;

