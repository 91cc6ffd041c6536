"""A registered model's requests: the shapes in which MLflow hands them over, and their answers."""

import time
import uuid
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..recipes.fields import JsonDict
from .inference import TrainedModel, placement
from .objectives.base import Response

_SHAPES = "give texts, lists of turns with `role` and `content`, or an object with `messages` or `prompt`"
_ONLY_VALUES = {"n": 1, "stream": False}  # keys of a chat request of which only these values can be served


def _plain(value: Any) -> Any:
    """Return pandas' and NumPy's containers as lists and dicts."""
    if hasattr(value, "columns"):
        value = value.to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_turn(item: Any) -> bool:
    return isinstance(item, dict) and "role" in item


def _with_system(prompt: Any, system: Any) -> Any:
    """Return a text or a list of turns, after the system prompt if there is one."""
    if not system:
        return prompt
    turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if any(turn["role"] == "system" for turn in turns):
        raise InputError("there are two system prompts: in `system`, and among the turns")
    return [{"role": "system", "content": system}, *turns]


def _prompt(row: Any, system: str) -> Any:
    """Return a row's text or turns. In a table they are the only column, but for `system`."""
    if isinstance(row, dict):
        system = row.get("system") or system
        cells = [cell for column, cell in row.items() if column != "system"]
        row = cells[0] if len(cells) == 1 else None
    if not (isinstance(row, str) or (isinstance(row, list) and row and all(map(_is_turn, row)))):
        raise InputError(_SHAPES)
    return _with_system(row, system)


def _rows(request: Any) -> list[Any]:
    """Return a request's rows, each of which gets one answer. A list of turns is one conversation."""
    if isinstance(request, dict) and request and all(isinstance(cells, list) for cells in request.values()):
        if len(set(map(len, request.values()))) > 1:
            raise InputError("the columns differ in length")
        request = [dict(zip(request, cells, strict=True)) for cells in zip(*request.values(), strict=True)]
    return request if isinstance(request, list) and not any(map(_is_turn, request)) else [request]


class Server:
    """An export that answers MLflow's requests. One that it cannot answer as it was meant is an InputError."""

    def __init__(self, folder: str, base: str | None) -> None:
        export_dir = Path(folder)
        where = placement(None, None, export_dir)
        self._model = TrainedModel.from_export(export_dir, *where, Path(base) if base else None)

    def answer(self, request: Any, params: JsonDict) -> list[str] | JsonDict:
        """Return a chat completion for an object with `messages`, and else a text for each row."""
        request = _plain(request)
        params = _plain(params)
        system = params.pop("system", "")
        if not (isinstance(request, dict) and "messages" in request):
            prompts = [_prompt(row, system) for row in _rows(request)]
            return [response.text for response in self._respond(prompts, None, params)]
        if limit := request.pop("max_completion_tokens", None):
            params["max_tokens"] = limit
        tools = request.pop("tools", None)
        request.pop("model", None)  # there is only one
        for key, only_value in _ONLY_VALUES.items():
            if request.pop(key, only_value) != only_value:
                raise InputError(f"`{key}` can only be {str(only_value).lower()}")
        if unknown := request.keys() - {"messages", "system"}:
            raise InputError(f"`{min(unknown)}` is not a key that this model takes")
        if isinstance(request["messages"], str):
            raise InputError("`messages` is a list of turns with `role` and `content`")
        (response,) = self._respond([_prompt(request, system)], tools, params)
        return self._chat_completion(response)

    def _respond(self, prompts: list[Any], tools: Any, params: JsonDict) -> list[Response]:
        """Respond to the prompts. `params` are `generate`'s, and the `max_tokens` and `stop` of MLflow's chat form."""
        stops = params.pop("stop", None) or []
        if limit := params.pop("max_tokens", 0):
            params["max_new_tokens"] = limit
        responses = self._model.respond(prompts, tools, params)
        context = self._model.interface.context
        for index, response in enumerate(responses):
            if len(response.prompt_ids) > context:  # a client would never see `generate`'s warning
                raise InputError(f"a prompt has {len(response.prompt_ids):,} tokens, and the context holds {context:,}")
            if ends := [response.text.index(stop) for stop in stops if stop and stop in response.text]:
                responses[index] = response._replace(text=response.text[: min(ends)], has_stopped=True)
        return responses

    def _chat_completion(self, response: Response) -> JsonDict:
        message = {"role": "assistant", "content": response.text}
        usage = {"prompt_tokens": len(response.prompt_ids), "completion_tokens": len(response.ids)}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self._model.metadata.run.name,
            "choices": [
                {"index": 0, "message": message, "finish_reason": "stop" if response.has_stopped else "length"}
            ],
            "usage": usage | {"total_tokens": sum(usage.values())},
        }
