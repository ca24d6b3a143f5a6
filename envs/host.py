"""Where one env object lives: its context, and perhaps a thread of its own."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from marl.devices.context import Context, current


class Host:
    def __init__(self, context: Context, threaded: bool) -> None:
        self.context = context
        self.env: Any = None
        self._thread = ThreadPoolExecutor(1, f"env-{context.env_index}") if threaded else None

    def build(self, creator: Callable[[Context], Any]) -> None:
        self.env = creator(self.context)

    def start(self, activity: str, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        """Begins a call, and returns a function that waits for its result."""
        if self._thread is not None:
            return self._thread.submit(self._run, activity, function, arguments).result
        result = self._run(activity, function, arguments)
        return lambda: result

    def call(self, activity: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._thread is None:
            return self._run(activity, function, arguments)
        return self.start(activity, function, *arguments)()

    def close(self, timeout_s: float = 20) -> None:
        def close_env() -> None:
            env, self.env = self.env, None
            # RLlib's group wrapper never closes the env inside it.
            env = env.env if type(env).__name__ == "GroupAgentsWrapper" else env
            if hasattr(env, "close"):
                env.close()

        if self._thread is None:
            self._run("close", close_env, ())
            return
        closing = self._thread.submit(self._run, "close", close_env, ())
        self._thread.shutdown(wait=False)
        closing.result(timeout_s)  # the thread may be stuck in a step

    def _run(self, activity: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        here = self.context
        token = current.set(here)
        try:
            return function(*arguments)
        except Exception as error:
            # A note, so that the exception keeps its type and its traceback.
            kind = "evaluation env" if here.evaluation else "env"
            error.add_note(f"In {kind} {here.env_index} of runner {here.runner_index}, during {activity}.")
            raise
        finally:
            current.reset(token)
