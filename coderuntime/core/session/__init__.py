"""Opening a session, driving its runs, and bringing it back from its log."""
