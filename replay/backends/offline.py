"""`vllm.LLM` in this process, behind the same request bodies and replies as a server.

Bodies go through vLLM's own request classes and renderer, which is what keeps the token counts equal to a
server's. Requests enter the engine one by one, because `LLM.generate` drops a whole batch for one bad prompt.
"""

import asyncio
import contextlib
import gc
import importlib.util
import json
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from replay.backends.engine import PRIVATE_ENVIRONMENT, FittedEngine
from replay.wire.endpoint import ServerInfo
from replay.wire.published import BatchLimits, Feature
from replay.wire.reply import Api, Reply
from replay.wire.stream import one_line
from traceio.common.display import note
from traceio.common.errors import TraceError

_ENVIRONMENT = {
    **PRIVATE_ENVIRONMENT,
    "VLLM_CONFIGURE_LOGGING": "0",  # its own handler writes to standard output
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # an engine in a child process could outlive us
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a fork would copy the threads of polars and the journal
}
_TRANSPORT_KEYS = ("stream", "stream_options")


class _PastTheContext(ValueError):
    pass


class _Running(NamedTuple):
    answer: asyncio.Future[Reply]
    request: Any
    parser: Any  # splits reasoning from the answer, or None


class OfflineEngine:
    """A `Backend` that works inside `loaded`. vLLM's output goes to `log`.

    If the engine dies, every unanswered request has the fault "unreachable".
    """

    info: ServerInfo
    in_process = True

    def __init__(self, engine: FittedEngine, log: Path):
        if importlib.util.find_spec("vllm") is None:
            raise TraceError(
                f"--engine offline imports vLLM, and {sys.executable} has none. "
                "Run with the Python that vLLM is installed for, or leave the option out."
            )
        self._engine, self._log_path = engine, log
        self._running: dict[str, _Running] = {}
        self._offered = 0  # requests so far, the refused ones too
        self._death: str | None = None

    @contextlib.contextmanager
    def loaded(self) -> Iterator[None]:
        note(f"Loading vLLM in this process; its log is {self._log_path}")
        self._log_path.parent.mkdir(parents=True, exist_ok=True)
        with self._log_path.open("a", buffering=1, encoding="utf-8") as log, _configured(log):
            self._log = log
            try:
                with self._quiet(1, 2), contextlib.redirect_stdout(log), contextlib.redirect_stderr(log):
                    unused = self._start()
            except Exception as error:
                raise TraceError(self._logged("vLLM did not start", error)) from error
            try:
                if unused:
                    note(f"The in-process engine has no use for these vLLM arguments: {' '.join(unused)}")
                yield
            finally:
                self._stop()

    @contextlib.asynccontextmanager
    async def connected(self, timeout_s: float, spare: int = 0) -> AsyncIterator[None]:
        """Nothing can interrupt a step, so there is no timeout."""
        stepping = asyncio.ensure_future(self._keep_stepping())
        try:
            yield
        finally:
            stepping.cancel()

    def prepare(self, body: dict[str, Any]) -> dict[str, Any]:
        return body

    async def send(
        self, api: Api, body: Mapping[str, Any], keep_text: bool, header: bytes = b"", on_first: object = None
    ) -> Reply:
        sent_at, answer = perf_counter(), asyncio.get_running_loop().create_future()
        self._offered += 1
        if self._death:
            reply = Reply(error=self._death, fault="unreachable")
        else:
            reply = self._add(str(self._offered), api, body, answer) or await answer
        reply.sent_at, reply.ended_at = sent_at, perf_counter()
        if not keep_text:
            reply.text = reply.reasoning = None
        return reply

    def last_token_at(self) -> float:
        return 0.0

    def counters(self) -> dict[str, int]:
        return {}

    def exit_message(self) -> str | None:
        return self._death

    why_unhealthy = exit_message

    async def _keep_stepping(self) -> None:
        """A step waits for a turn of the loop that brings no request, so that its batch is full."""
        while True:
            offered = self._offered
            await asyncio.sleep(0)
            if self._running and offered == self._offered:
                for running, reply in self._step():
                    if not running.answer.cancelled():
                        running.answer.set_result(reply)

    def _step(self) -> list[tuple[_Running, Reply]]:
        ended = []
        try:
            with self._quiet(1):
                outputs = self._llm.llm_engine.step()
            for output in outputs:
                if output.finished and (running := self._running.get(output.request_id)):
                    ended.append((running, _reply(output, running)))
                    del self._running[output.request_id]
        except Exception as error:
            self._death = self._logged("vLLM died", error)
            while self._running:
                ended.append((self._running.popitem()[1], Reply(error=self._death, fault="unreachable")))
        return ended

    def _logged(self, what: str, error: Exception) -> str:
        logging.getLogger("vllm").exception(what)
        return f"{what}: {_reason(error).rstrip('.')}. Its log is {self._log_path}"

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
        config, model = self._llm.llm_engine.vllm_config, self._llm.model_config
        cache, scheduler = config.cache_config, config.scheduler_config
        window = model.get_sliding_window()
        found = {
            Feature.SLIDING_WINDOW: window and window < model.max_model_len,
            Feature.HYBRID: model.is_hybrid or model.is_attention_free,
        }
        self.info = ServerInfo(
            model=self._engine.model,
            max_model_len=self._llm.model_config.max_model_len,
            version=vllm.__version__,
            block_size=getattr(cache, "effective_attention_block_size", None) or cache.block_size,
            num_blocks=cache.num_gpu_blocks,
            prefix_caching=cache.enable_prefix_caching,
            root=self._engine.model,
            vocab_size=self._llm.model_config.get_vocab_size(),
            limits=BatchLimits._make(getattr(scheduler, name) for name in BatchLimits._fields),
            features=tuple(feature for feature, there in found.items() if there),
        )
        return unused

    def _stop(self) -> None:
        with self._quiet(1, 2):
            for part in (self._llm.llm_engine.engine_core, self._llm.renderer):
                with contextlib.suppress(Exception):  # an engine that died may fail here too
                    part.shutdown()
            del self._llm, part
            gc.collect()

    def _add(
        self, name: str, api: Api, body: Mapping[str, Any], answer: asyncio.Future[Reply]
    ) -> Reply | None:
        """Hand one request to the engine, or give the reason that it was refused."""
        fields = {field: value for field, value in body.items() if field not in _TRANSPORT_KEYS}
        render = self._render_chat if api == "chat" else self._render_completion
        try:
            with self._quiet(1):
                prompt, request, parser = render(fields)
                limit = self._output_limit(request, len(prompt["prompt_token_ids"]))
                sampling = request.to_sampling_params(limit, self._sampling_defaults)
                self._llm.llm_engine.add_request(name, prompt, sampling)
        except Exception as error:  # pydantic, the template and each grammar backend raise their own
            return Reply(error=_reason(error), fault="refused", too_long=isinstance(error, _PastTheContext))
        self._running[name] = _Running(answer, request, parser)
        return None

    def _render_chat(self, fields: dict[str, Any]) -> tuple[Any, Any, Any]:
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.utils.mistral import is_mistral_tokenizer

        llm, request = self._llm, ChatCompletionRequest(**fields)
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

    def _render_completion(self, fields: dict[str, Any]) -> tuple[Any, Any, None]:
        from vllm.entrypoints.openai.completion.protocol import CompletionRequest

        llm, request = self._llm, CompletionRequest(**fields)
        form = "prompt" if isinstance(request.prompt, str) else "prompt_token_ids"
        limits = request.build_tok_params(llm.model_config)
        (prompt,) = llm.renderer.render_cmpl([{form: request.prompt}], limits, prompt_extras=_salt(request))
        return prompt, request, None

    def _output_limit(self, request: Any, prompt_tokens: int) -> int:
        context = self._llm.model_config.max_model_len
        if prompt_tokens >= context:
            raise _PastTheContext(f"The prompt's {prompt_tokens} tokens fill the context length of {context}")
        fields = vars(request)  # reading `max_tokens` as an attribute of a chat request warns
        asked = fields.get("max_completion_tokens"), fields["max_tokens"]
        default = self._sampling_defaults.get("max_tokens")
        wanted = next(limit for limit in (*asked, default, context) if limit is not None)
        return int(min(wanted, context - prompt_tokens))

    @contextlib.contextmanager
    def _quiet(self, *descriptors: int) -> Iterator[None]:
        """Send the descriptors to the log: vLLM's native libraries and workers print past Python."""
        with contextlib.ExitStack() as undo:
            _flush()
            for descriptor in descriptors:
                undo.callback(os.close, saved := os.dup(descriptor))
                undo.callback(os.dup2, saved, descriptor)
                os.dup2(self._log.fileno(), descriptor)
            undo.callback(_flush)
            yield


def _reply(output: Any, running: _Running) -> Reply:
    answer = output.outputs[0]
    if answer.finish_reason in ("error", "abort"):
        return Reply(
            error=f"vLLM ended the request with {answer.finish_reason!r}; its log says why", fault="server"
        )
    reasoning, text = None, answer.text
    if parser := running.parser:
        try:
            if hasattr(parser, "set_prompt_token_ids"):  # newer than vLLM 0.26
                parser.set_prompt_token_ids(output.prompt_token_ids)
            reasoning, text, _ = parser.parse(text, running.request, model_output_token_ids=answer.token_ids)
        except Exception as error:
            return Reply(error=f"the reasoning parser failed: {_reason(error)}", fault="server")
    return Reply(
        prompt_tokens=len(output.prompt_token_ids),
        completion_tokens=len(answer.token_ids),
        cached_tokens=output.num_cached_tokens,
        finish_reason=answer.finish_reason,
        text=text or "",
        reasoning=reasoning or None,
    )


def _salt(request: Any) -> dict[str, str]:
    return {"cache_salt": request.cache_salt} if request.cache_salt else {}


def _reason(error: Exception) -> str:
    return one_line(str(error) or type(error).__name__)


def _flush() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        if stream is not None and not stream.closed:
            stream.flush()


@contextlib.contextmanager
def _configured(log: Any) -> Iterator[None]:
    """Our variables and vLLM's logger. Both are put back, or a server started later would inherit them."""
    added = {name: value for name, value in _ENVIRONMENT.items() if name not in os.environ}
    if os.environ.get("VLLM_LOGGING_CONFIG_PATH"):  # vLLM refuses to have both
        added.pop("VLLM_CONFIGURE_LOGGING", None)
    os.environ.update(added)
    logger, handler = logging.getLogger("vllm"), logging.StreamHandler(log)
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [%(name)s] %(message)s"))
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = handlers, propagate
        logger.setLevel(level)
        for name in added:
            os.environ.pop(name, None)
