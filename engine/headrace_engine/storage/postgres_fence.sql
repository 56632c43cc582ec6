-- A node that stands by read the store's format when it started. If a newer one has migrated the
-- store since, this keeps the older from taking the lease. Nodes of format 1 have no such setting.

CREATE OR REPLACE FUNCTION headrace.refuse_older_node() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(current_setting('headrace.format', true), '1')::integer < OLD.format THEN
        RAISE 'it has format % now; use a newer Headrace', OLD.format;
    END IF;
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER refuse_older_node BEFORE UPDATE OF epoch ON headrace.owner
    FOR EACH ROW EXECUTE FUNCTION headrace.refuse_older_node();
