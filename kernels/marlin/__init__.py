"""int4 and int8 linears."""
