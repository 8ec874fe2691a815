"""One method for each way of drafting. Exact enumeration runs on all of them, and the rest here."""

import pytest

KINDS = ["draft", "self", "hierarchical", "ngram", "lookahead", "tree", "eagle3", "dspark"]
one_of_each_kind = pytest.mark.parametrize("method", KINDS)
