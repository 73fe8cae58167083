"""Splits a model's answer into reasoning, text and tool calls, while it streams.

markers.py     the table of what each family writes around reasoning and calls
reasoning.py   where reasoning may stand in one request's answer
parser.py      the parser, which reads with scanner.py
arguments.py   turns a call's arguments into JSON, with the types that schema.py finds
"""
