"""The default eviction policy, which learns from the node's lookups which prompts will return.

LRU assumes that the page used longest ago is the least likely to be used again. LLM traffic breaks
that assumption: most first turns never return, while a long conversation returns after a fairly
regular gap. This policy predicts the reuse, and evicts the page with the fewest expected hits per
unit of time in memory. Time is counted in lookups, so an *age* or a *gap* is a number of lookups.

1. Each lookup splits its chain into a few *runs*: consecutive pages that are likely to be reused
   together. All prediction is per run, so its cost does not grow with the prompt's length.

       chain:    | system prompt      | earlier turns     | this turn |
       used by:  | many conversations | this conversation | none yet  |

2. A run is described by a few numbers, such as the turn's number and the gap since the last turn.
3. A small hazard model turns those into a score for each age that the run can reach. The scores
   are computed at the lookup, and again when the engine reports the answer's length and how it
   ended. Ranking a page in between is one read from a table.
4. The model trains online on the recent runs, whether or not their pages are still in memory.
5. The policy counts what LRU would have hit, and blends its scores toward LRU's when it is behind.
6. Only a leaf of the prefix tree is evicted, because a page cannot hit without its parent.

    policy           `LearnedPolicy`, the entry point. It maps pages to runs, and runs to scores.
    access_history   Steps 1 and 4: forms the runs, records their reuse, and samples them to train.
    turn_features    Step 2.
    predictor        Step 3: the model and the score.
    answer_model     Step 3: the correction for the answer.
    hazard_fit       Step 4: the loss and the update rule of both models.
    lru_comparison   Step 5.
    leaf_evictor     Step 6: finds a tenant's lowest-scoring leaf.

docs/internals/eviction.md has the measured hit ratios and costs.
"""
