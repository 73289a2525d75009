"""The operator's lasting changes: invalidations, maximum ages, quotas, switches and pins.

- `model` is all that the node's data path imports: typed queries and `RuleObserver`.
- `store` is the replicated form, a last-writer-wins map of protobuf messages. The node, its admin
  process and every node of a fleet each have a replica.
- `rule_file` encodes that map on disk, `recorder` keeps the files up to date, and `state_folder`
  finds the folder in which a node keeps them across restarts.
"""
