"""CSV files and workbooks, as loggers and spreadsheets save them."""
