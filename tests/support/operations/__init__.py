"""The parts of tests/hardening/test_operations.py, the simulation that operates a server.

| Module | Job |
| --- | --- |
| `documents.py` | The documents that are deployed |
| `outside.py` | What lies outside the server and outlasts a restore: files and a service |
| `model.py` | What the manual says that the server must hold after the commands so far |
| `commands.py` | The operator, who draws commands and checks their answers |
| `hardships.py` | Fatal work, short memory, a full disk and slow deleting, which must harm nothing |
| `invariants.py` | What must hold between any two commands, and at the end |
"""
