"""A user's own function as the reward. It is called by the names of its parameters."""

import inspect
import reprlib
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from pepo_rl.errors import UserError
from pepo_rl.records import Problem, Response, Verdict
from pepo_rl.rewards.conventions import trl_arguments, turns_of, verl_arguments
from pepo_rl.user_code.loading import finite_number, load_function

_VERL = {"solution_str", "ground_truth", "data_source", "extra_info"}


class CustomReward:
    def __init__(self, spec: str, args: Mapping[str, Any], steps: int | None) -> None:
        self._spec, self._steps = spec, steps
        self._function = function = load_function(spec, "reward.function")
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        try:
            signature = inspect.signature(function)
        except ValueError:  # compiled functions may not declare a signature
            signature = inspect.signature(lambda response, problem: None)
        parameters = signature.parameters.values()
        self._names = {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.args = self._accepted(args)
        self.takes_group = bool({"completions", "completion_ids"} & self._names)
        self._is_verls = not self.takes_group and {"solution_str", "ground_truth"} <= self._names
        by_name = self.takes_group or self._is_verls
        self._takes_messages = "messages" in list(signature.parameters)[0 if by_name else 2 :]
        given = self.args | ({"messages": None} if self._takes_messages else {})
        try:
            if self._is_verls:
                signature.bind(**self._accepted(dict.fromkeys(_VERL)) | given)
            elif not self.takes_group:  # which may name any column
                signature.bind("response", "problem", **given)
        except TypeError as error:
            raise UserError(
                f"reward.function: {spec} must take (response, problem), TRL's (completions, **kwargs) or "
                f"verl's (solution_str, ground_truth), and reward.args: {error}"
            ) from None

    def __call__(self, problem: Problem, source: str, responses: Sequence[Response]) -> list[Verdict]:
        logged: list[dict[str, Any]] = [{} for _ in responses]
        try:
            return self._verdicts(self._call(problem, source, responses, logged), logged)
        except (Exception, SystemExit) as error:
            return [_failure(error)] * len(responses)

    async def awaited(self, problem: Problem, source: str, responses: Sequence[Response]) -> list[Verdict]:
        logged: list[dict[str, Any]] = [{} for _ in responses]
        try:
            return self._verdicts(await self._call(problem, source, responses, logged), logged)
        except (Exception, SystemExit) as error:
            return [_failure(error)] * len(responses)

    def _call(
        self, problem: Problem, source: str, responses: Sequence[Response], logged: list[dict[str, Any]]
    ) -> Any:
        def log_extra(name: str, values: Sequence[Any]) -> None:
            for own, value in zip(logged, values, strict=False):
                own[name] = value

        messages: dict[str, Any] = {}
        if self._takes_messages:
            talks = [[*problem.messages, *turns_of(response)] for response in responses]
            messages["messages"] = talks if self.takes_group else talks[0]
        if self.takes_group:  # where a column has that name, TRL passes the column
            offered = (
                messages
                | trl_arguments(problem, responses, self._steps)
                | {
                    "log_extra": log_extra,
                    "log_metric": lambda name, value: log_extra(name, [value] * len(responses)),
                }
            )
        elif self._is_verls:
            offered = messages | verl_arguments(problem, source, responses[0])
        else:
            return self._function(responses[0].text, problem, **messages | self.args)
        return self._function(**self._accepted(offered) | self.args)

    def _accepted(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in offered.items() if self._takes_any or name in self._names}

    def _verdicts(self, result: Any, logged: list[dict[str, Any]]) -> list[Verdict]:
        if not self.takes_group:
            return [self._verdict(result, {})]
        if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != len(logged):
            return [self._wrong(result, f"a list of {len(logged)} scores")] * len(logged)
        return list(map(self._verdict, result, logged))

    def _verdict(self, result: Any, logged: Mapping[str, Any]) -> Verdict:
        if isinstance(result, Mapping) and "score" in result:
            result, logged = result["score"], {**logged, **result}
        numbers = {str(name): finite_number(value) for name, value in logged.items() if name != "score"}
        if result is None:
            verdict = Verdict(0.0, "unscored")
        elif (score := finite_number(result)) is not None:
            verdict = Verdict(score, "ok")
        else:
            return self._wrong(result, 'a finite number, a dict with "score", or None')
        return replace(verdict, parts={name: value for name, value in numbers.items() if value is not None})

    def _wrong(self, result: Any, wanted: str) -> Verdict:
        return Verdict(0.0, "error", f"{self._spec} returned {reprlib.repr(result)}, not {wanted}")


def _failure(error: BaseException) -> Verdict:
    frames = (frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__)
    place = "".join(f" in {Path(frame.filename).name}, line {frame.lineno}" for frame in list(frames)[:1])
    return Verdict(0.0, "error", f"{type(error).__name__}{place}: {error}")
