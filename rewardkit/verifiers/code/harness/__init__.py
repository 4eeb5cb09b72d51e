"""Runs a response's Python against unit tests. This folder goes into the sandbox, and imports nothing of rewardkit.

There are two processes. The tester holds the tests, makes every comparison and writes the report. The runner holds the
response's code, and is not trusted: all that it can do is answer the tester's requests with plain data.

    __main__        forks the two
    the tester      tester, checks, suites, names, outputs, report; proxies and lending limit what the response can do
    the runner      runner, assembly
    between them    channel, values, containers, protocols, surroundings
    used by both    definitions, conventions
"""
