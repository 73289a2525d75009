"""The network side of the admin process.

`listeners` opens the gRPC servers, which serve `dispatch` (the admin API), `health` and
`reflection`. `access`, `credentials` and `local_users` decide who a caller is. `http_server`
serves the probes and `metrics`.
"""
