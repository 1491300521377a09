"""The progress bar of a job."""

import sys
from collections.abc import Callable

from tqdm import tqdm

from r2t_lmeval.engines.protocol import Completion, Listener, Request


class Progress(Listener):
    def __init__(
        self,
        requests: int,
        deliver: Callable[[Request, Completion], None],
        hidden: bool,
        observer: Listener | None = None,
    ) -> None:
        self._deliver = deliver
        self._observer = observer or Listener()
        self._left = requests
        self.bar = tqdm(
            desc="Generating",
            unit="tok",
            unit_scale=True,
            postfix=self._status(),
            delay=0,
            mininterval=0.1 if sys.stderr.isatty() else 10,
            disable=hidden or observer is not None,
        )

    def advance(self, tokens: int) -> None:
        self.bar.update(tokens)
        self._observer.advance(tokens)

    def finish(self, request: Request, completion: Completion) -> None:
        self._deliver(request, completion)
        self._observer.finish(request, completion)
        self._left -= 1
        self.bar.set_postfix(self._status(), refresh=False)

    def _status(self) -> dict[str, str]:
        return {"requests left": str(self._left)}
