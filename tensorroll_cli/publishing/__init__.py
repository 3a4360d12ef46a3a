"""A folder of artifacts that is ready to upload: what it holds, its card and its plot."""
