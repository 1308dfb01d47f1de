"""Tables of mixed columns: reading their files, and fitting decoys that may be published."""
