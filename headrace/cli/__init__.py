"""The command line.

Each topic has a module with a `commands` group, and `main` lists those groups under the headings
of `headrace --help`. To add a command, write a function in its topic's module and decorate it with
`@commands.command()`. Its docstring is its help text. A command that calls a server is a coroutine
function that also has `@remote`; `runs` has short examples. `options` and `output` hold what the
topics share.

Every invocation imports every topic's module. So a command imports whatever is slow to load, such
as the engine, aiohttp or Arrow, inside its function, and `headrace check` starts quickly.
"""
