-- A standby checks the store's format only when it starts. If a newer node has migrated the store since,
-- this trigger keeps the older node from taking the lease. Each node states its format in the session
-- setting `headrace.format`, except for nodes of format 1.

CREATE OR REPLACE FUNCTION headrace.refuse_older_node() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(current_setting('headrace.format', true), '1')::integer < OLD.format THEN
        RAISE 'it has format % now; use a newer Headrace', OLD.format;
    END IF;
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER refuse_older_node BEFORE UPDATE OF epoch ON headrace.owner
    FOR EACH ROW EXECUTE FUNCTION headrace.refuse_older_node();
