"""LLM judges.

A `Judge` (judge.py) renders its prompts (prompts.py), has a `JudgeClient` complete them (calls/), and parses each
answer into a verdict (parsing/). spec.py builds one from its settings. A panel, a cascade and a noise correction
wrap other rewards (combinations/), and steps/ holds the judge of single steps. own_prompts.py and candidates.py
put a user's own prompts to a judge's model.
"""
