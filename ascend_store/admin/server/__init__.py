"""The network side of the admin process.

`listeners` opens the gRPC servers, which serve `dispatch` (the admin API), `health` and
`reflection`. `access`, `credentials` and `local_users` authenticate callers. `http_server`
serves the probes and `metrics`.
"""
