"""A torch module's parameters, tables, state and experts."""
