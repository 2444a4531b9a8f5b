"""Work is counted in steps and never in time, so that verdicts repeat. A unit takes about half a microsecond."""

from __future__ import annotations

from oxide.compiler.prover import interrupts


class OutOfWork(Exception):
    """The budget is spent."""


class Budget:
    def __init__(self, budget: int = 0) -> None:
        self.budget = budget

    def charge(self, work: int) -> None:
        interrupts.poll()
        self.budget -= work
        if self.budget <= 0:
            raise OutOfWork
