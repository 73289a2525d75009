"""Limits how much the node writes to its disk tier each day, so that the drives do not wear out.

Engines can save many times more than a drive is rated to take. While they do, the node writes only
the pages that are most likely to be reused, and *withholds* the others, which stay in memory only.

    budget      `WriteBudget` counts the bytes written, and knows how many may still be written.
    admission   `BudgetAdmission` decides which pages the disk's write-back may write.
    ranking     `ReuseRanking` ranks a page against the other candidates for a write.
    wear        `DiskWear` measures the drives, reports their wear, and saves the budget's state.

docs/guides/storage/disk-wear.md has the measured hit rates.
"""
