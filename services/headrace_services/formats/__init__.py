"""The data formats: from bytes to Arrow tables of events, and back.

Reading has three steps. A `ByteSource` (`byte_source.py`) gives the bytes of a file, a pipe or a
request body. `reading.reader_for` looks at the first bytes and chooses a `Reader` (`records.py`):
JSON Lines and JSON (`jsonlines.py`), CSV (`delimited.py`) or Parquet (`parquet.py`, which shares
`arrow.py` with Arrow bodies). The reader cuts the input into chunks of whole records, and decodes
each chunk into tables and rejected records.

Decoding changes nothing, so the stream writer can decode chunks side by side. JSON and Parquet values
carry their types. CSV cells do not, so its reader takes the column types that the stream knows so far,
and returns them as they are known afterwards. What a document has declared (`declared.py`) overrules
what the records show.

`writers.py` encodes tables for output files, and `screening.py` finds rows that cannot be encoded.
"""
