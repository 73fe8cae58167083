"""One admitted request, as its front end sees it: tokens become text, and stop strings end it."""

from collections.abc import AsyncIterator, Callable

from lorafleet_router.engine import Mailbox
from lorafleet_router.errors import RequestError
from lorafleet_router.request import Chat, Event, Request, Token
from lorafleet_router.scheduler.sequence import Output, Sequence
from lorafleet_router.text.detokenizer import detokenizer
from lorafleet_router.text.stops import Stops
from lorafleet_router.text.tokenizer import Tokenizer


class Generation:
    def __init__(
        self,
        request: Request,
        sequence: Sequence,
        mailbox: Mailbox,
        tokenizer: Tokenizer,
        cancel: Callable[[], None],
        digest: str = "",
    ) -> None:
        self.digest = digest  # empty for the base
        self.prompt_tokens, self.new_tokens = len(sequence.tokens), 0
        self.spelling = tokenizer.spelling
        self._sequence, self._mailbox, self._cancel = sequence, mailbox, cancel
        self._detokenizer = detokenizer(tokenizer, continues=not isinstance(request.prompt, Chat))
        self._stops = Stops(request.stop) if request.stop else None
        self._characters = 0

    @property
    def prompt_ids(self) -> list[int]:
        return self._sequence.tokens[: self.prompt_tokens].tolist()

    @property
    def cached_tokens(self) -> int:
        return self._sequence.cached_tokens or 0

    async def events(self) -> AsyncIterator[Event]:
        """The last one has a finish reason; a failure raises RequestError after the tokens before it."""
        while True:
            event = Event()
            for output in await self._mailbox.read():
                if isinstance(output, RequestError):
                    if event.tokens:
                        yield event
                    raise output
                self._add(output, event)
                if event.finish:
                    self._cancel()
                    yield event
                    return
            if event.tokens:
                yield event

    async def whole(self) -> Event:
        events = [event async for event in self.events()]
        tokens = [token for event in events for token in event.tokens]
        return Event("".join(event.text for event in events), tokens, events[-1].finish)

    def _add(self, output: Output, event: Event) -> None:
        """One token at a time, so that the answer does not depend on how tokens were grouped."""
        _, token, logprob, top, finish = output
        alternatives = list(zip(top.tokens, top.logprobs, strict=True)) if top else []
        event.tokens.append(Token(token, logprob, alternatives, self._characters))
        self.new_tokens += 1
        text = "" if finish == "stop" else self._detokenizer.push(token)
        if finish:
            text += self._detokenizer.flush()
        self._characters += len(text)
        if self._stops:
            text, stopped = self._stops.push(text, self._detokenizer.held)
            if stopped:
                finish = "stop"
            elif finish:
                text += self._stops.held
        event.text += text
        event.finish = finish
