"""The caller's side: worker processes, the cache of their answers, releases and environments."""
