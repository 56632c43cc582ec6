"""High availability: several nodes on one PostgreSQL store.

One node, the leader, holds the store's lease and does all the work. The others are standbys, which
relay requests to the leader and take over when its lease ends. What users see calls a standby a
helper: `helpers` in `GET /v1/nodes`, and `helping` in the log and in `headrace cluster status`.
"""
