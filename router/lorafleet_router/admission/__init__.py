"""Lets a request in or refuses it: keys and tenants, limits, grammars, and its sequences for the scheduler."""
