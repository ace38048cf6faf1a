"""Ranks that shardtrain starts itself, forked from a server that has loaded torch."""
