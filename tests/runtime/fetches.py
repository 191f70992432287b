"""Watching what a rank asks of the others."""

import contextlib
import time

import pytest

from distopt.transport import Responder


@contextlib.contextmanager
def questions(delay_s=0):
    asked, ask = [], Responder.ask

    def noting(self, question, *others):
        asked.append(question)
        time.sleep(delay_s)
        return ask(self, question, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Responder, "ask", noting)
        yield asked
