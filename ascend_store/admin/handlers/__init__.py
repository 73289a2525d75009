"""The node's half of the admin API: handlers that run on the node's thread, in short slices.

The admin process forwards a call, and `runner` runs its handler between the engines' messages.
`task` defines a handler, `context` what it can reach, and `table` which handler takes which call.
The other modules each hold one family of calls. A feature's handlers are in its own folder, and
`service/node_assembly.py` adds them to the table.
"""
