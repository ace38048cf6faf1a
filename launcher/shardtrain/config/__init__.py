"""The typed schema, and the checks across its fields. It builds nothing and imports no torch."""
