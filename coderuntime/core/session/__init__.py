"""`Runtime` and `Session`, and what drives, pauses and replays their runs."""
