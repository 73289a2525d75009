"""A seeded simulation of the real scheduler, workers, clients and nodes.

The seed decides the order of all events and which faults occur, so a failure can be replayed with
`python -m tests.simulation --seeds N`. No real time passes.

`kernel` has simulated time, processes and threads. `runtimes` hands them to the product through its
constructors, along with the simulated `sockets` and `stores`. `engines` and `nodes` wrap the
product's classes, over the `models` and `blocks` that make any wrong byte visible. `world` runs one
seed with random traffic and `faults`, and `invalidations` runs scripted stories instead. `bugs`
plants bugs in the product, to show that the checks can fail.
"""
