"""Files, records and Hub datasets."""
