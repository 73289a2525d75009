"""How this project's processes find each other, talk, share memory and supervise their children.

- `socket_dir` is the folder with a node's socket, and `peer_trust` checks who listens there.
- A `channel` carries framed messages over a unix socket without blocking. The node's `event_loop`
  waits for all of its channels in one thread, and `pending_calls` matches replies to requests.
- `shared_memory` creates and maps the memory that holds the pages.
- `child_process` is the handle on one child, and `supervised_process` keeps a child running.

The messages themselves are defined elsewhere, such as in `protocol`.
"""
