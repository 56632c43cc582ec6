"""The data formats: from bytes to Arrow tables of events, and back.

Reading has three steps. A `ByteSource` (`byte_source.py`) gives the bytes of a file, a pipe or a
request body. `reading.reader_for` looks at the first bytes and chooses a `Reader` (`records.py`):
JSON Lines and JSON (`jsonlines.py`), CSV (`delimited.py`) or Parquet (`parquet.py`). The reader cuts
the input into chunks of whole records, and decodes each chunk into tables and rejected records.

Decoding takes the stream's fields as they are known so far, and returns them as they are known
afterwards. It changes nothing else, so the stream writer can decode chunks side by side. What a
document has declared (`declared.py`) overrules what is inferred from the records.

`writers.py` encodes tables for output files, and `screening.py` finds rows that cannot be encoded.
"""
