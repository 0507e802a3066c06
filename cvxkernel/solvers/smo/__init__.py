"""Working-set decomposition of the dual, with pair updates in compiled loops."""
