"""CSV, TSV, JSON and Parquet as rows of cells, in and out."""
