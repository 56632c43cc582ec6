"""From files to streams: formats, the kinds of fields, and the records that do not fit."""
