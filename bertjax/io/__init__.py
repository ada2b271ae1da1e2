"""Files, buckets, text and tables, in and out."""
