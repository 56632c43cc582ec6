"""The log: named, append-only streams of events, each like a Kafka topic with one partition.

An event's offset is its position in its stream. Events are appended in batches, which commit to the
store through the journal, together with whatever produced them. These batches are the stream's *tail*.
Compaction later moves them to *segments*: immutable Parquet files, which the
*manifest* lists. Unlike Kafka's log compaction, it keeps every event. Retention raises a stream's
log start offset, and the segments before that offset are then deleted.

- `streams.py` appends and reads events, wherever they are.
- `batches.py` encodes and decodes a batch, and `cache.py` shares decoded ones among readers.
- `compaction.py` writes segments, merges small ones, and deletes expired ones.
- `segments.py` keeps the manifest, and decides which files may be deleted.
- `segment_files.py` encodes and decodes the files, and `segment_layout.py` says which events share one.
- `segment_reading.py` reads events back from the files by offset.
- `metadata.py` loads the state trees that all of these use.
- `dead_letters.py` lays out the events of the stream of that name.
- `verification.py` finds damaged events, and sets them aside.
"""
