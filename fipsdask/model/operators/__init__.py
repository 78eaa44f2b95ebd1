"""Operators, and the matrices behind them that are read a few rows at a time."""
