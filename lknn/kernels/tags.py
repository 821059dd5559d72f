"""Tags say which rows a query may have for neighbours. Deleted rows and filters both use them.

Rows and queries each have a line of integers. A row is eligible for a query if their first tags,
which are called their keys, are equal, and all their other tags differ. Rows that have no tags are
eligible for every query.
"""

import numpy as np

from lknn.kernels.jit import inlined

# Real tags are never negative, so nothing has a key that equals one of these.
HIDDEN = -1  # the key of a row that no query may find
UNMATCHED = -2  # the key of a query that may find no row
NO_TAGS = np.zeros((0, 0), np.int64)


@inlined
def is_eligible(row_tags: np.ndarray, position: int, query_tags: np.ndarray, query: int) -> bool:
    eligible = True
    for column in range(row_tags.shape[1]):
        eligible &= (row_tags[position, column] == query_tags[query, column]) == (column == 0)
    return eligible
