"""One reader for each kind of data set: from files or arrays to `Records`."""
