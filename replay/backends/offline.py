"""`vllm.LLM` in this process, behind the same request bodies and replies as a server.

Bodies go through vLLM's own request classes and renderer, which is what keeps the token counts equal to a
server's. Requests enter the engine one by one, because `LLM.generate` drops a whole batch for one bad prompt.
"""

from __future__ import annotations

import gc
import importlib.util
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from replay.backends.engine import FittedEngine
from replay.wire.endpoint import ServerInfo
from replay.wire.reply import Api, Fault, Reply
from replay.wire.stream import one_line
from traceio.common.display import note
from traceio.common.errors import TraceError

Key = TypeVar("Key")

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CONFIGURE_LOGGING": "0",  # its own handler writes to standard output
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # an engine in a child process could outlive us
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would copy the threads of polars and the journal
}
_TRANSPORT_KEYS = ("stream", "stream_options")


class _Running(NamedTuple):
    key: Any
    request: Any
    parser: Any  # splits reasoning from the answer, or None


class OfflineEngine:
    """Loads the model on entering and frees it on leaving. vLLM's output is appended to `log`.

    Replies carry no times. If the engine dies, every unanswered request has the fault "unreachable".
    """

    info: ServerInfo

    def __init__(self, engine: FittedEngine, log: Path):
        if importlib.util.find_spec("vllm") is None:
            raise TraceError(
                f"--engine offline imports vLLM, and {sys.executable} has none. "
                "Run with the Python that vLLM is installed for, or leave the option out."
            )
        self._engine, self._log_path = engine, log
        self._ids = count()
        self._death: str | None = None

    def __enter__(self) -> Self:
        note(f"Loading vLLM in this process; its log is {self._log_path}")
        self._log_path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            self._log = stack.enter_context(self._log_path.open("a", buffering=1, encoding="utf-8"))
            stack.enter_context(_defaults_in_environment())
            stack.enter_context(_logged_to(self._log))
            try:
                with self._quiet(1, 2), redirect_stdout(self._log), redirect_stderr(self._log):
                    unused = self._start()
            except Exception as error:
                logging.getLogger("vllm").exception("The engine did not start")
                raise TraceError(
                    f"vLLM did not start: {_reason(error).rstrip('.')}. Its log is {self._log_path}"
                ) from error
            stack.callback(self._stop)
            if unused:
                note(f"The in-process engine has no use for these vLLM arguments: {' '.join(unused)}")
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    def exit_message(self) -> str | None:
        """Why the engine is gone, or None while it runs."""
        return self._death

    def generate(self, requests: Iterable[tuple[Api, Mapping[str, Any]]]) -> list[Reply]:
        """One batch, with the replies in its order."""
        jobs = [(place, api, body) for place, (api, body) in enumerate(requests)]
        replies = dict(self.stream(jobs, len(jobs)))
        return [replies[place] for place in range(len(jobs))]

    def stream(
        self, jobs: Iterable[tuple[Key, Api, Mapping[str, Any]]], in_flight: int
    ) -> Iterator[tuple[Key, Reply]]:
        """Keep `in_flight` of the lazy `(key, api, body)` jobs in the engine, and yield each as it ends."""
        source = iter(jobs)
        running: dict[str, _Running] = {}
        while True:
            while len(running) < in_flight and (job := next(source, None)):
                if self._death:
                    yield job[0], Reply(error=self._death, fault="unreachable")
                elif refusal := self._add(*job, running):
                    yield job[0], refusal
            if not running:
                return
            try:
                with self._quiet(1):
                    outputs = self._llm.llm_engine.step()
            except Exception as error:
                logging.getLogger("vllm").exception("The engine died")
                self._death = f"vLLM died: {_reason(error).rstrip('.')}. Its log is {self._log_path}"
                while running:
                    yield running.popitem()[1].key, Reply(error=self._death, fault="unreachable")
                continue
            for output in outputs:
                if output.finished and (ended := running.pop(output.request_id, None)):
                    yield ended.key, _reply(output, ended)

    def _start(self) -> list[str]:
        import vllm
        from vllm.engine.arg_utils import EngineArgs
        from vllm.parser.parser_manager import ParserManager
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        unused: list[str] = []

        class Parser(FlexibleArgumentParser):
            """Sets the server's own flags aside, so that one list of arguments serves both engines."""

            def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
                options, rest = super().parse_known_args(args, namespace)
                unused.extend(rest)
                return options, []

            def error(self, message: str) -> None:
                raise ValueError(message)

        parser = EngineArgs.add_cli_args(Parser(allow_abbrev=False))
        # The two options of `vllm serve` that change token counts and are not engine arguments.
        parser.add_argument("--chat-template")
        parser.add_argument("--default-chat-template-kwargs", type=json.loads, default={})
        options = parser.parse_args([f"--model={self._engine.model}", *self._engine.flags()])
        arguments = EngineArgs.from_cli_args(options)
        arguments.disable_log_stats = True
        self._llm = vllm.LLM(**vars(arguments), chat_template=options.chat_template)
        self._template_defaults = options.default_chat_template_kwargs
        self._sampling_defaults = self._llm.model_config.get_diff_sampling_param()
        self._parser = ParserManager.get_parser(
            reasoning_parser_name=arguments.reasoning_parser or None, model_name=self._engine.model
        )
        cache = self._llm.llm_engine.vllm_config.cache_config
        self.info = ServerInfo(
            model=self._engine.model,
            max_model_len=self._llm.model_config.max_model_len,
            version=vllm.__version__,
            block_size=cache.block_size,
            num_blocks=cache.num_gpu_blocks,
            prefix_caching=cache.enable_prefix_caching,
            root=self._engine.model,
            vocab_size=self._llm.model_config.get_vocab_size(),
        )
        return unused

    def _stop(self) -> None:
        with self._quiet(1, 2):
            for part in (self._llm.llm_engine.engine_core, self._llm.renderer):
                with suppress(Exception):  # an engine that died may fail here too
                    part.shutdown()
            del self._llm, part
            gc.collect()

    def _add(self, key: Any, api: Api, body: Mapping[str, Any], running: dict[str, _Running]) -> Reply | None:
        """Hand one request to the engine, or give the reason that it was refused."""
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        name = str(next(self._ids))
        fields = {field: value for field, value in body.items() if field not in _TRANSPORT_KEYS}
        try:
            with self._quiet(1):
                if api == "chat":
                    prompt, request, parser = self._render_chat(ChatCompletionRequest(**fields))
                else:
                    request, parser = CompletionRequest(**fields), None
                    prompt = self._render_completion(request)
                limit = self._output_limit(request, len(prompt["prompt_token_ids"]))
                sampling = request.to_sampling_params(limit, self._sampling_defaults)
                self._llm.llm_engine.add_request(name, prompt, sampling)
        except Exception as error:  # pydantic, the template and each grammar backend raise their own
            return _failure(_reason(error), "refused")
        running[name] = _Running(key, request, parser)
        return None

    def _render_chat(self, request: Any) -> tuple[Any, Any, Any]:
        from vllm.utils.mistral import is_mistral_tokenizer

        llm = self._llm
        defaults = {**self._template_defaults, "tokenize": is_mistral_tokenizer(llm.renderer.tokenizer)}
        if request.tools:
            defaults["tools"] = [tool.model_dump() for tool in request.tools]
        chat = request.build_chat_params(llm.chat_template, "auto").with_defaults(defaults)
        limits = request.build_tok_params(llm.model_config)
        _, (prompt,) = llm.renderer.render_chat(
            [request.messages], chat, limits, prompt_extras=_salt(request)
        )
        if self._parser is None:
            return prompt, request, None
        parser = self._parser(
            llm.get_tokenizer(),
            request.tools,
            model_config=llm.model_config,
            chat_template_kwargs=chat.chat_template_kwargs,
        )
        return prompt, parser.adjust_request(request), parser

    def _render_completion(self, request: Any) -> Any:
        form = "prompt" if isinstance(request.prompt, str) else "prompt_token_ids"
        limits = request.build_tok_params(self._llm.model_config)
        return self._llm.renderer.render_cmpl([{form: request.prompt}], limits, prompt_extras=_salt(request))[
            0
        ]

    def _output_limit(self, request: Any, prompt_tokens: int) -> int:
        context = self._llm.model_config.max_model_len
        if prompt_tokens >= context:
            raise ValueError(f"The prompt's {prompt_tokens} tokens fill the context length of {context}")
        fields = vars(request)  # reading `max_tokens` as an attribute of a chat request warns
        asked = (
            fields.get("max_completion_tokens"),
            fields["max_tokens"],
            self._sampling_defaults.get("max_tokens"),
        )
        wanted = next((limit for limit in asked if limit is not None), context)
        return int(min(wanted, context - prompt_tokens))

    @contextmanager
    def _quiet(self, *descriptors: int) -> Iterator[None]:
        """Send the descriptors to the log: vLLM's native libraries and workers print past Python."""
        _flush()
        saved = {descriptor: os.dup(descriptor) for descriptor in descriptors}
        try:
            for descriptor in descriptors:
                os.dup2(self._log.fileno(), descriptor)
            yield
        finally:
            _flush()
            for descriptor, copy in saved.items():
                os.dup2(copy, descriptor)
                os.close(copy)


def _reply(output: Any, running: _Running) -> Reply:
    answer = output.outputs[0]
    if answer.finish_reason in ("error", "abort"):
        return _failure(f"vLLM ended the request with {answer.finish_reason!r}; its log says why", "server")
    reasoning, text = None, answer.text
    if parser := running.parser:
        try:
            if hasattr(parser, "set_prompt_token_ids"):  # newer than vLLM 0.26
                parser.set_prompt_token_ids(output.prompt_token_ids)
            reasoning, text, _ = parser.parse(text, running.request, model_output_token_ids=answer.token_ids)
        except Exception as error:
            return _failure(f"the reasoning parser failed: {_reason(error)}", "server")
    return Reply(
        prompt_tokens=len(output.prompt_token_ids),
        completion_tokens=len(answer.token_ids),
        cached_tokens=output.num_cached_tokens,
        finish_reason=answer.finish_reason,
        text=text or "",
        reasoning=reasoning or None,
    )


def _failure(message: str, fault: Fault) -> Reply:
    return Reply(error=message, fault=fault)


def _salt(request: Any) -> dict[str, str]:
    return {"cache_salt": request.cache_salt} if request.cache_salt else {}


def _reason(error: Exception) -> str:
    return one_line(str(error) or type(error).__name__)


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()


@contextmanager
def _defaults_in_environment() -> Iterator[None]:
    """Taken out again afterwards, or a server started later would inherit them."""
    added = {name: value for name, value in _ENVIRONMENT.items() if name not in os.environ}
    if os.environ.get("VLLM_LOGGING_CONFIG_PATH"):  # vLLM refuses to have both
        added.pop("VLLM_CONFIGURE_LOGGING", None)
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


@contextmanager
def _logged_to(log: Any) -> Iterator[None]:
    logger, handler = logging.getLogger("vllm"), logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [%(name)s] %(message)s"))
    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before[0], before[2]
        logger.setLevel(before[1])
