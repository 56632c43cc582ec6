"""One query on Flink SQL, set up as for the window job: `run_flink.py --query q5 INPUT OUT`."""

import sys
from pathlib import Path

from queries import FIELDS, KINDS, QUERIES

sys.path.append(str(Path(__file__).resolve().parents[1] / "stream"))
from common import arguments
from flink_setup import OPTIONS, environment, files

args = arguments(__doc__, query="q0", **OPTIONS)
env, query = environment(args), QUERIES[args.query]
watermark = "ts TIMESTAMP_LTZ(3), WATERMARK FOR ts AS ts - INTERVAL '4' SECOND"
env.execute_sql(f"CREATE TABLE events ({FIELDS}, {watermark}) {files(args.input)}")
env.execute_sql(f"CREATE TABLE result_rows ({query.columns}) {files(args.rows)}")
for kind in KINDS:
    env.execute_sql(f"CREATE VIEW {kind} AS SELECT * FROM events WHERE kind = '{kind}'")
env.execute_sql(f"INSERT INTO result_rows {query.flink}").wait()
