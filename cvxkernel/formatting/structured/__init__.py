"""The dual and the optimality conditions, derived in symbols from the user's own expressions."""
