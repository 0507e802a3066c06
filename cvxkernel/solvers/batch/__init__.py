"""Many problems on one kernel matrix, solved in compiled calls and certified together."""
