"""Binds compiled programs to data. It is the one evaluator that fitting, prediction and simulation share."""
