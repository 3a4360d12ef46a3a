"""Threads, jobs, the memory cap, the journal, files and errors: what any long command needs."""
