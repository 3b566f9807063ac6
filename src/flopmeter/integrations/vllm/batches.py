"""From what vLLM's scheduler decided to what a step costs."""

from __future__ import annotations

from typing import Any

from flopmeter.live.serving_costs import Batch


class Batches:
    def __init__(self, has_logits: bool = True) -> None:
        self._has_logits = has_logits
        self._scored_prompts: dict[str, int] = {}  # the lengths of those that ask for prompt_logprobs

    def of(self, output: Any) -> Batch:
        """Most steps hold only decodes, and then no request is looked at singly."""
        scheduled, running = output.num_scheduled_tokens, output.scheduled_cached_reqs
        names, cached, drafts = running.req_ids, running.num_computed_tokens, output.scheduled_spec_decode_tokens
        is_one_each = output.total_num_scheduled_tokens == len(scheduled)
        new = [1] * len(names) if is_one_each else [*map(scheduled.__getitem__, names)]
        drafted = sum(map(len, drafts.values()))
        prefills = _places_of(0, running.num_output_tokens)
        hits: list[int] = []
        if resumed_names := getattr(running, "resumed_req_ids", None):  # from 0.35 they return as new requests
            resumed = [place for place, name in enumerate(names) if name in resumed_names]
            hits = [cached[place] for place in resumed if cached[place]]
        # A request that was preempted computes its earlier output again, in chunks.
        if not is_one_each and sum(new) - drafted - len(new) > sum([new[place] - 1 for place in prefills]):
            longer = (place for place, n in enumerate(new) if n > 1 and n > 1 + len(drafts.get(names[place], ())))
            prefills = sorted({*prefills, *longer})
        if starting := output.scheduled_new_reqs:
            prefills += range(len(names), len(names) + len(starting))
            names = names + [request.req_id for request in starting]
            new += [scheduled[request.req_id] for request in starting]
            cached = cached + [request.num_computed_tokens for request in starting]
            hits += [request.num_computed_tokens for request in starting if request.num_computed_tokens]
            self._note_scored_prompts(starting)
        scored = self._scored_rows(output, [(names[place], new[place], cached[place]) for place in prefills])
        rows = (len(new) + drafted + scored, len(prefills) + scored) if self._has_logits else (0, 0)
        return Batch(new, cached, rows[0], prefills, rows[1], hits)

    def _note_scored_prompts(self, starting: list[Any]) -> None:
        for request in starting:
            if getattr(request.sampling_params, "prompt_logprobs", None) is not None:
                self._scored_prompts[request.req_id] = len(request.prompt_token_ids or ())

    def _scored_rows(self, output: Any, prefills: list[tuple[str, int, int]]) -> int:
        """Every position of such a prompt but the last gets logits."""
        prompts = self._scored_prompts
        if not prompts:
            return 0
        for name in output.finished_req_ids - output.num_scheduled_tokens.keys():
            prompts.pop(name, None)
        return sum(max(min(new, prompts[name] - 1 - cached), 0) for name, new, cached in prefills if name in prompts)


def _places_of(value: int, values: list[int]) -> list[int]:
    places = [-1]
    for _ in range(values.count(value)):
        places.append(values.index(value, places[-1] + 1))
    return places[1:]
