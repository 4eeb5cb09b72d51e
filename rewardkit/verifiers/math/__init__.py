"""The `math` verifier.

verifier.py calls `grading.grade` in a worker process. That extracts the final answer (answers.py), parses it
(notation.py), compares it with the reference, or `gold` (equality.py), and checks that it is worked out (working.py).
"""
