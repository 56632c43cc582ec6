"""Every name and tag under which something is stored.

The values here are the stored format. A constant may be renamed freely; its value changes only
with a step in migrations.py. tests/stored/test_format.py holds them, and the fields of stored
records, to those of each release.

An entry has an owner and a path of names (`state_tree.py`). A value of keyed state has an owner
and a key. A name that ends with a colon, a slash or a space is a prefix. The text behind stored
digests of a document's parts is in `headrace_dscl/canonical.py`, as that floor cannot import this.
"""

from typing import Final

from headrace_dscl.network import digest

PATH_SEPARATOR: Final = "\x1f"
"""Between the names in an entry's path. Names in documents are printable, so none holds this."""


class Owner:
    """The owners of entries, apart from each run, which owns its own."""

    STORE: Final = "store"
    STREAM_HEADS: Final = "streams"
    SEGMENTS: Final = "segments"
    SEGMENT_GARBAGE: Final = "segment garbage"
    """The files that may be deleted."""
    LOST_EVENTS: Final = "lost events"
    """By stream: the offsets that have been set aside."""
    INHERITANCE: Final = "inheritance"
    """The offsets and state layouts that pipelines with start="last-run" hand on."""
    RULES: Final = "rules"
    RISKS: Final = "risks"
    INCIDENTS: Final = "incidents"
    ALERTS: Final = "alerts"
    OWN_ALERTS: Final = "watch"
    ENDPOINTS: Final = "endpoints"
    FIELDS: Final = "fields"
    COUNTS: Final = "counts"
    CATALOG: Final = "catalog"
    UNNAMED_RUNS: Final = "unnamed runs"
    """By run: the entry in the catalog that it keeps alive, as its document has no name."""
    CANCELLED_READS: Final = "cancelled reads"
    """By stream: how far the endless pipelines of cancelled runs have read it."""
    CONNECTORS: Final = "ties"
    RETENTION: Final = "retention"
    APPLIED: Final = "applied"
    ORDERS: Final = "orders"
    """By run: a handler's order to stop or cancel all runs of its document."""
    CLEAN_UPS: Final = "clean-ups"
    """The cancelled runs whose instances and keyed state have yet to be freed."""
    CLEARED_STATE: Final = "cleared state"
    """The prefixes of owners whose keyed state is being deleted in steps."""
    TOKENS: Final = "tokens"
    JOB: Final = "job"
    """All that `headrace run` keeps beside its run."""


class KeyedStateOwner:
    """The owners of keyed state. Those of a stage begin with its run's id, or with `INHERITED`."""

    INHERITED: Final = "heir"
    NOTICES: Final = "notices"
    """It is followed by a hash that names the outbox."""
    RECEIPTS: Final = "receipts"
    SETTLED_LETTERS: Final = "settled letters"


class ServerKey:
    """In the branches of a server's owners."""

    COMMIT_COUNT: Final = "commits"
    """Under `Owner.STORE`, in SQLite."""
    FORMAT_1_UNTIL: Final = "format 1 until"
    """Under `Owner.STORE`: when the store was migrated from format 1, in microseconds since 1970."""
    FORGOTTEN_SCHEMAS: Final = "forgotten schemas"
    """In a stream's branch of `Owner.SEGMENTS`, beside an entry for each file."""
    FORGOTTEN_DOCUMENTS: Final = "\nforgotten"
    SETTLED_LETTERS: Final = "settled letters"
    REGISTERED_ENDPOINTS: Final = "registered"
    DRAINED_ENDPOINTS: Final = "drained"
    DEPARTED_ENDPOINTS: Final = "departed"
    RETENTION_MARKS: Final = "marks"
    LEARNED_RULES: Final = "learned"
    RULE_CASES: Final = "cases"
    """Also in a run's root."""
    RECEIPT: Final = "key/"
    RECEIPT_BY_TIME: Final = "time/"


class CatalogKey:
    """Under `Owner.CATALOG`."""

    DOCUMENTS: Final = "documents"
    """By document: what it has declared."""
    FORMATS: Final = "formats"
    """By stream: how to read its records."""
    RETENTIONS: Final = "retentions"
    """By stream: how many seconds it keeps its events."""
    LACKS_USAGE: Final = "lacks usage"
    """The entries come from format 1, and do not yet say which streams are read and written."""
    UNNAMED: Final = "\nunnamed "
    """Before a digest: the name of an unnamed document's entry. No document can have such a name."""


class Format1Key:
    """Where format 1 kept what is now in the catalog. Only its migration reads these."""

    WAREHOUSE: Final = "warehouse"
    """An owner."""
    WAREHOUSE_STREAMS: Final = "streams"
    WAREHOUSE_DOCUMENTS: Final = "documents"
    BINDINGS: Final = "documents"
    """Under `Owner.CONNECTORS`."""
    RETENTION_SPANS: Final = "wishes"
    """Under `Owner.RETENTION`."""


class Format1State:
    """The owners of keyed state in which the migration notes what format 1 knew."""

    TEXT_FIELDS: Final = "\ntext fields"
    """Has a key for each path that was text in any stream."""


class JobKey:
    """Under `Owner.JOB`."""

    RUN: Final = "run"
    GIVEN: Final = "given"
    INPUTS: Final = "inputs"


class AlertKey:
    """Under `Owner.ALERTS` and `Owner.OWN_ALERTS`."""

    OFFSET: Final = "offset"
    FIRING: Final = "firing"
    RETIREMENTS: Final = "orders"
    OUTBOXES: Final = "outboxes"
    BACKLOG: Final = "backlog"
    """In an outbox: a branch, and in it the summary of the notices that are in keyed state."""
    SILENCES: Final = "silences"
    SILENCES_FROM_NOW: Final = "from now"
    """The silences that were given no start."""
    FAILED_RUNS: Final = "failed"
    UNDIAGNOSED_RUNS: Final = "pending"
    STANDING: Final = "standing"


class RunKey:
    """In a run's root."""

    ORIGIN: Final = "origin"
    GIVEN: Final = "given"
    """The values that the run was submitted or changed with."""
    CHANGED: Final = "changed"
    PARKED: Final = "parked"
    ENDING: Final = "ending"
    FAILED_AT: Final = "failed at"
    RAISED: Final = "raised"
    SIGNALS: Final = "signals"
    COUNTERS: Final = "tallies"
    HANDLER_STEPS: Final = "handler steps"
    HANDLER_STEP_COUNT: Final = "count"
    """In that branch, beside the ring of steps."""
    CHECKPOINTS: Final = "checkpoints"
    COMPENSATIONS_AT_CHECKPOINTS: Final = "deeds at checkpoints"
    COMPENSATION_COUNT: Final = "deeds"
    """How many activities the run has recorded for compensation."""
    SAGAS: Final = "sagas"
    SAGA_GENERATIONS: Final = "generations"
    WAIVED: Final = "waived"
    LIVE_INSTANCES: Final = "alive"
    OPEN_CREATES: Final = "open creates"
    """By idempotency key: each create that may have made an instance, and has given no handle."""
    REUSABLE: Final = "reusable"
    WITHDRAWN: Final = "withdrawn"
    CHILDREN_DUE: Final = "children due"
    """The child runs that committed batches have asked for, and that are yet to be created."""
    STARTS: Final = "starts"
    """Where the built-in streams stood when the run began."""
    REPLAYS: Final = "replays"
    """The dead letters that each pipeline has yet to take again."""
    REPLAYS_CLOSED: Final = "\nclosed"
    """In that branch: the pipelines that have planned their last batch."""


class StepKey:
    """Prefixes of an activity's id, in the branch of the innermost iteration or workflow around it."""

    DONE: Final = "done:"
    AT: Final = "at:"
    """How far the activity has come: a loop's iteration, a condition's branch, a wait's end."""
    INSIDE: Final = "in:"
    """The branch of a loop's iterations, of a called workflow, or of a pipeline's batches."""
    DEADLINE: Final = "deadline:"
    HANDLING: Final = "handling:"
    FAILING: Final = "failing:"
    """The fault of a block whose other branches are still finishing their calls."""
    INSTEAD: Final = "instead:"
    """The branch of a workflow that runs as its alternative."""
    PHASE: Final = "phase:"
    """How far the activity has come with its constraints."""
    ACTING: Final = "acting:"
    """The branch of a workflow that its handler calls."""
    ACTS: Final = "acts:"
    """How many workflows its handler has called."""
    AWAY: Final = "away:"
    """The endpoints that its handler has ruled out."""
    WAIVES: Final = "waives:"
    """The waivers that its handler has granted."""


class ScopeKey:
    """In the branch of a workflow, a loop, an iteration or a compensation."""

    VARIABLE: Final = "$"
    """Before a variable's name: its value."""
    WRITTEN_BY: Final = "by:"
    """Before a variable's name: the activity that last wrote it."""
    INSTANCE: Final = "instance:"
    ENTERED: Final = "entered"
    """A workflow's variables have been given their inputs."""
    ITEMS: Final = "items"
    STALE: Final = "stale"
    """A loop's list has to be evaluated again, as the document or a value has changed."""
    BEGUN: Final = "begun"
    UNDER_WAY: Final = "under way"
    GATHERED: Final = "gathered"
    OUTCOME: Final = "outcome "
    """Before an idempotency key: what may have become of a call that has failed. It outlasts a rollback."""
    ANSWERED: Final = "answered"
    STAYED_UNKNOWN: Final = "stayed unknown"
    """Asking again did not help, so a crash does not change a compensation's `$call`."""


class PipelineKey:
    """In a pipeline's branch, and in those of its batches."""

    POSITION: Final = "position"
    VARIABLES: Final = "variables"
    """The variables that had been written when the pipeline started."""
    COLUMNS: Final = "columns"
    """The columns that the pipeline has seen, and gives to the batches that lack them."""
    BATCH: Final = "batch "
    """Before a batch's number: the branch of that batch."""
    PLAN: Final = "cut"
    PARTS: Final = "parts from "
    """Before a stage's id: the branch of the parts in which the batch goes on from that stage."""
    PART_INPUT: Final = "part input"
    PROGRESS: Final = "parts done"
    PART: Final = "part "
    """Before a part's number: its branch, which is like that of a batch."""
    PART_SIZE: Final = "part size"
    REFUSED: Final = "part refused"
    """Set if a part's only row is too large."""
    UNFINISHED: Final = "unfinished batch"
    """In the branch of inherited state: a copy of a partly committed batch."""
    BATCH_OF: Final = "copy of"
    """In that copy: the run and the path of the batch that is going on with it."""
    STAGES: Final = "stages at the cut"
    """In that copy: an outline of the stages under which the last part committed."""
    CALL_SIZE: Final = "size"
    PASSED: Final = "passed"
    REPLY: Final = "reply "
    VERDICT: Final = "verdict "
    OPEN_CALLS: Final = "open calls"
    """By the name of its rows: each call that may still be applied."""
    ACTED_BY: Final = "by "
    ANSWER: Final = "answer "
    """Before a stage's id: what its query gave."""
    NO_TABLE: Final = "no table "
    """Before a stage's id: its handlers' verdict on a batch whose table cannot be read."""
    READING_TABLE: Final = "reading table "
    """Before a stage's id: its handlers' progress towards that verdict."""


class StateKey:
    """The keys of a stage's keyed state."""

    OTHER_OFFSET: Final = "other"
    """How far the stage has read its other stream."""
    KEY_FORMAT: Final = "key format"
    """Present unless the state is of format 1, whose keys have yet to be given aliases."""
    ACTIVE_KEYS: Final = "active"
    """The states of an alert's pending and firing keys, while they are few."""
    PARTITION_COUNT: Final = "partitions"
    HELD_ROWS: Final = "held"
    UNITED_PAIRS: Final = "united "
    """Before the name of a join's side: its rows of the pairs that format 1 has kept apart."""
    WATERMARK: Final = "marks"
    LATEST_TIME: Final = "latest "
    """Before a state table's name: the newest time of any key."""
    BY_ARRIVAL: Final = "by arrival"
    """Some rows have had no identity, as after a left join. Those cannot be revised, so none is."""
    MODEL: Final = "model "
    SINCE_MODEL: Final = "since "
    QUERY_TURN: Final = "turn"
    QUERY_ANSWER: Final = "seen"


class StateTableName:
    """The state tables in a stage's keyed state. Each has the keys NAME/s… for its slots and NAME/r… for its runs."""

    REVISIONS: Final = "revisions"
    KEY_ALIASES: Final = "aliases"
    ALERT_STATES: Final = "states"
    ALERT_HEARD: Final = "heard"
    ALERT_FIRING: Final = "firing"
    ALERT_NEWEST_TIMES: Final = "times"
    ALERT_NEWEST_WINDOWS: Final = "newest"
    STARTED_KEYS: Final = "started"
    DEDUPE_KEYS: Final = "kept"
    JOIN_LEFT: Final = "left"
    JOIN_RIGHT: Final = "right"
    JOIN_WAITING: Final = "waiting"
    LOOKUP_ROWS: Final = "latest"
    PREVIOUS_LAST: Final = "last"
    PREVIOUS_HISTORY: Final = "history"
    WINDOW_PANES: Final = "panes"
    WINDOW_DEFERRED: Final = "deferred"
    """The revisions that wait: a row for each window and key."""
    WINDOW_BACKLOG: Final = "backlog"
    WINDOW_FORMER_KEYS: Final = "former"
    """The other spellings of its key under which format 1 has emitted each closed window."""
    SESSION_OUTLINES: Final = "outlines"
    SESSION_OPEN: Final = "open"
    SESSION_CLOSED: Final = "closed"
    SESSION_TIMERS: Final = "timers"


class ConnectorKey:
    """Under `Owner.CONNECTORS`, beside a branch for each `binding_key`."""

    UNRELEASED: Final = "unreleased"
    """By branch: the bindings that have ended, and still hold something on the other side."""
    RESTORED: Final = "restored"
    """When the store was last restored from a backup. Also in the branch of each binding that it had."""
    RESTORED_SIZES: Final = "restored sizes"
    """By stream: its size when the store was first restored."""
    HOLDERS: Final = "holders"
    """By the name of a binding's branch: the binding that last used it. Format 1 has none."""
    SHARED: Final = "shared"
    """By connector: the state that its sources share."""
    MQTT_SESSIONS: Final = "sessions"
    """In that state, by client id."""
    NAME: Final = "name"
    """In a binding's branch: its name on the other side."""


class SourceKey:
    """In the branch of a source."""

    POSITION: Final = "position"
    """Its offsets, in a shape that is its connector's own."""
    IS_NEW: Final = "is new"
    """A mark that each source starts with, and may drop. Format 1 has none."""
    TOPIC_IDENTITY: Final = "topic identity"
    """The Kafka topic that the offsets belong to. Format 1 has none."""
    COVERAGE: Final = "coverage"
    """Of a NATS source. Format 1 has only its `POSITION`."""
    FILES: Final = "files"
    IS_FOLDER: Final = "is a folder"
    INITIAL_SCAN: Final = "initial scan"


class SinkKey:
    """In the branch of a sink."""

    PART_SCHEMA: Final = "part schema"
    """The columns and types of the last part file, as an Arrow IPC stream with no rows."""
    DELIVERED: Final = "delivered"
    """The offset of the next event to deliver."""
    REWRITES: Final = "rewrites"
    """The sink may have to write the whole stream again."""
    ID_PREFIXES: Final = "id prefixes"
    """The prefixes of the ids of the events that may yet be sent, oldest first."""
    ID_PREFIX_END: Final = "id prefix end"
    """The offset up to which events have the newest prefix."""
    SCREENED: Final = "screened"
    """The offset after the last event that was a dead letter because it cannot be encoded."""
    RESTORE_CHECKED: Final = "restore checked"
    """The time of the last restore for which the sink has decided whether to report repeats."""
    CLAIMED: Final = "claimed"
    """A file sink has found its path free."""
    CONTENT: Final = "content"
    REPLACEMENT: Final = "replacement"
    """Before a file is replaced: what may be there after a crash."""
    FORMAT_1_FILE: Final = "file"
    """In place of `CONTENT`: the file's size and its columns."""
    COLUMNS: Final = "columns"
    """The table's columns that the stream has had fields for. An update leaves all others alone."""
    WRITERS: Final = "writers"
    """The names of this store's connections that may have made the last note in PostgreSQL."""
    NEXT_XID: Final = "next-xid"
    """A transaction id above those of all that the sink has recorded as delivered."""
    FOREIGN: Final = "foreign"
    """The spans of transaction ids in which another copy of the store wrote."""


class ActionTag:
    """The tags of what a handler in mid-course is doing. Its remaining terms are tagged by their XML names."""

    RETRY: Final = "Again"
    FALLBACK: Final = "Divert"
    PAUSE: Final = "Pause"
    PERFORM: Final = "Perform"
    CHOOSE: Final = "Choose"


class PhaseTag:
    """The values under `StepKey.PHASE`. Any other is the waiver that the activity needs to go on."""

    BEGAN: Final = "began"
    VETTED: Final = "vetted"
    DID: Final = "did"


def inherited_state_owner(document: str, pipeline_id: str) -> str:
    """Return the owner of the state that a pipeline with start="last-run" hands on to later runs."""
    name = f"{document}\n{pipeline_id}"
    return f"{KeyedStateOwner.INHERITED}/{digest(name.encode())[:16]}/"


def binding_key(stream: str, direction: str, connector: str, target: str) -> str:
    """Return the name of a source's or a sink's branch of state, which outlasts the binding."""
    text = (
        f"Tie(stream={_quoted(stream)}, way={_quoted(direction)}, "
        f"connector={_quoted(connector)}, target={_quoted(target)})"
    )
    return digest(text.encode())[:16]


def _quoted(text: str) -> str:
    """Quote text as format 1 does in a binding's key, which is as a Python literal."""
    quote = '"' if "'" in text and '"' not in text else "'"

    def escaped(char: str) -> str:
        if char in (quote, "\\"):
            return "\\" + char
        return char if char.isprintable() else char.encode("unicode_escape").decode()

    return quote + "".join(map(escaped, text)) + quote
