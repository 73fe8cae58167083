"""One admitted request, as its front end sees it: tokens become text and tool calls, and stop strings end it."""

from collections.abc import AsyncIterator, Callable, Iterable

from lorafleet_proto import shard_pb2 as pb
from lorafleet_router.errors import RequestError
from lorafleet_router.executor.step_loop import OutputQueue
from lorafleet_router.request import Chat, Event, Request, Token, ToolCallDelta
from lorafleet_router.scheduler.sequence import Sequence, SequenceOutput
from lorafleet_router.text.detokenizer import detokenizer
from lorafleet_router.text.stops import StopChecker
from lorafleet_router.text.tokenizer import Tokenizer
from lorafleet_router.text.tool_calls import MARKERS, ToolCallParser


class OutputProcessor:
    def __init__(
        self,
        request: Request,
        groups: list[list[Sequence]],
        queue: OutputQueue,
        tokenizer: Tokenizer,
        end: Callable[[int], None],
        digest: str = "",
    ) -> None:
        """There is a group of sequences for each prompt. `end` is given the id of each that is over."""
        self.digest = digest  # empty for the base
        self.tokenizer = tokenizer
        self.queue = queue
        self._end = end
        members = [(sequence, group[0].scores) for group in groups for sequence in group]
        self.choices = [Choice(index, request, *member, tokenizer) for index, member in enumerate(members)]
        self._firsts = self.choices[:: request.params.n]
        self._open = {choice.sequence.id: choice for choice in self.choices}
        self.prompt_tokens = sum(choice.prompt_tokens for choice in self._firsts)

    @property
    def new_tokens(self) -> int:
        return sum(choice.new_tokens for choice in self.choices)

    @property
    def produced_tokens(self) -> int:
        """With those that a request which was cut short never read."""
        return self.new_tokens + (0 if self.done else sum(isinstance(o, SequenceOutput) for o in self.queue.outputs))

    @property
    def cached_tokens(self) -> int:
        return sum(choice.sequence.cached_tokens or 0 for choice in self._firsts)

    @property
    def done(self) -> bool:
        return not self._open

    async def events(self) -> AsyncIterator[Iterable[Event]]:
        """At most one for each choice at a time. A failure raises RequestError after the tokens before it."""
        while self._open:
            events: dict[int, Event] = {}
            for output in await self.queue.read():
                if isinstance(output, RequestError):
                    if events:
                        yield events.values()
                    raise output
                if choice := self._open.get(output.sequence):
                    if (event := events.get(choice.index)) is None:
                        event = events[choice.index] = Event(choice.index)
                    choice.add(output, event)
                    if event.finish:
                        del self._open[output.sequence]
                        self._end(output.sequence)
                        if not self._open:
                            break
            if events:
                yield events.values()

    async def whole(self) -> list[Event]:
        """One for each choice."""
        wholes = [Event(choice.index) for choice in self.choices]
        async for events in self.events():
            for event in events:
                whole = wholes[event.index]
                whole.text, whole.finish, whole.stop = whole.text + event.text, event.finish, event.stop
                whole.tokens += event.tokens
                whole.calls = _join(whole.calls, event.calls)
        return wholes


class Choice:
    def __init__(
        self, index: int, request: Request, sequence: Sequence, scores: pb.Scores | None, tokenizer: Tokenizer
    ) -> None:
        params = request.params
        self.index = index
        self.sequence = sequence
        self.prompt_tokens = len(sequence.tokens)
        self.new_tokens = 0
        self._scores = scores
        self._tokenizer = tokenizer
        self._characters = 0
        # A chat's answer loses its first space in some tokenizers, but not one that a constraint asks for.
        continues = params.constraint is not None or not isinstance(request.prompts[0], Chat)
        self._detokenizer = detokenizer(tokenizer, continues)
        self._stops = StopChecker(params.stop, params.include_stop_str_in_output) if params.stop else None
        self._stop_tokens = params.stop_token_ids
        self._keep_stop = params.include_stop_str_in_output
        self._least = params.min_tokens
        self._silent = params.max_tokens == 0
        self._calls = ToolCallParser(request.tools) if request.tools and request.tools.choice != "none" else None
        # These are special tokens in some tokenizers, and would have no text.
        self._markers = {tokenizer.token_id(marker): marker for marker in MARKERS} if self._calls else {}

    @property
    def prompt_ids(self) -> list[int]:
        return self.sequence.tokens[: self.prompt_tokens].tolist()

    def prompt(self) -> list[Token]:
        """With the logprobs, if the request asked for them and has had its first event."""
        scores = self._scores or pb.Scores()
        reader = detokenizer(self._tokenizer, continues=False)
        logprobs = [None, *scores.logprobs]
        tops = list(zip(scores.top.tokens, scores.top.logprobs, strict=True))
        tokens = []
        offset = 0
        width = len(tops) // max(1, len(scores.logprobs))
        for i, token in enumerate(self.prompt_ids):
            text = reader.push(token) + (reader.flush() if i == self.prompt_tokens - 1 else "")
            top = tops[(i - 1) * width : i * width] if i else []
            tokens.append(Token(token, logprobs[i] if i < len(logprobs) else None, top, offset, text))
            offset += len(text)
        return tokens

    def add(self, output: SequenceOutput, event: Event) -> None:
        """One token at a time, so that the answer does not depend on how tokens were grouped."""
        token = output.token
        top = output.top
        finish = output.finish
        if self._silent:  # only its prompt was wanted
            event.finish = "length"
            return
        self.new_tokens += 1
        if finish == "stop" and token in self._stop_tokens:
            event.stop = token
        if token in self._markers:
            text = self._detokenizer.flush() + self._markers[token]
        elif finish != "stop" or (self._keep_stop and event.stop is not None):
            text = self._detokenizer.push(token)
        else:
            text = ""
        if finish:
            text += self._detokenizer.flush()
        offset = self._characters
        self._characters = self._characters + len(text)
        if self._stops and self.new_tokens >= self._least:
            text, stop = self._stops.push(text, self._detokenizer.held)
            if stop:
                finish = "stop"
                event.stop = stop
            elif finish:
                text += self._stops.held
        if self._calls:
            text, calls = self._calls.push(text, last=finish is not None)
            event.calls = _join(event.calls, calls)
            finish = "tool_calls" if finish == "stop" and self._calls.count else finish
        alternatives = list(zip(top.tokens, top.logprobs, strict=True)) if top else []
        event.tokens.append(Token(token, output.logprob, alternatives, offset, text))
        event.text += text
        event.finish = finish


def _join(calls: tuple[ToolCallDelta, ...], more: Iterable[ToolCallDelta]) -> tuple[ToolCallDelta, ...]:
    for call in more:
        if calls and calls[-1].number == call.number:
            calls, call = calls[:-1], calls[-1]._replace(arguments=calls[-1].arguments + call.arguments)
        calls += (call,)
    return calls
