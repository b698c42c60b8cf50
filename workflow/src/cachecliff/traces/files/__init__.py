"""From bytes to rows: finding and opening a log's files, and parsing them into tables."""
