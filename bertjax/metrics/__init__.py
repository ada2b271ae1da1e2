"""Scores, each computed once over all of a data set's predictions."""
