"""The typed schema, the checks across its fields, and the step from config to objects."""
