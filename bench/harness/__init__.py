"""Checks and times attention calls. docs/performance.md has the method.

A row becomes a `case.Case` of arrays, a library makes a `call.Call` of the case, the `oracle`
checks its result, and `timing` gives its microseconds. `trial.Trial` does all of that for a row.
`worker` and what it imports use Regard's public API alone, so that they run on any release.
"""
