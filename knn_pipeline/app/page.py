"""The page as a Gradio app. Gradio brings the server, the login, the uploads, the theme and the routes.

The page itself is one `gr.HTML` component, whose script calls the server function `act`. That goes past Gradio's
queue, whose polling alone takes about as long as explaining a text.
"""

import asyncio
import ipaddress
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote, urlsplit
from urllib.request import getproxies

import gradio as gr

from knn_pipeline import limits
from knn_pipeline.app.replies import Reply
from knn_pipeline.app.server import PageRequest, Server
from knn_pipeline.app.service import Service, add_routes
from knn_pipeline.app.site import Website
from knn_pipeline.app.work.workspace import Visitor
from knn_pipeline.errors import KnnPipelineError
from knn_pipeline.files.drafts import check_writable

_STATIC = Path(__file__).with_name("static")
_SWEEP_SECONDS, _KEEP_SECONDS = 300, 3_600
_THREADS = 8
_PROXY_HEADERS = {"forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-real-ip"}


class Page(gr.Blocks):
    """`for_owner` lets every browser on this machine share one workspace, whatever the port of the day."""

    def __init__(self, site: Website, *, workspace: Path | None = None, for_owner: bool = False) -> None:
        cleaning = (_SWEEP_SECONDS, _KEEP_SECONDS)
        super().__init__(title="Ask the model why", analytics_enabled=False, delete_cache=cleaning)
        self._for_owner, self._waiting = for_owner, 0

        async def act(body: dict[str, Any], http: gr.Request) -> dict[str, Any]:
            return asdict(await self._answer(PageRequest.model_validate(body), http))

        with ExitStack() as opened:
            self._transfers = opened.enter_context(_transfer_folder())
            site.uploads, site.offer = Path(self._transfers), self._offer
            self.answering = Server(site, workspace)
            opened.callback(self.answering.close)
            self._service = Service(site)
            opened.callback(self._service.close)
            self._threads = ThreadPoolExecutor(_THREADS)
            opened.callback(self._threads.shutdown, cancel_futures=True)
            with _environment(GRADIO_TEMP_DIR=self._transfers), self:
                self._page = gr.HTML(
                    self.answering.first_page(),
                    js_on_load=(_STATIC / "app.js").read_text(encoding="utf-8"),
                    server_functions=[act],
                    apply_default_css=False,
                    elem_classes="knn",
                )
                add_routes(site)
            self._opened = opened.pop_all()

    def listen(self, *, host: str, port: int | None, auth: Sequence[tuple[str, str]] = ()) -> None:
        """Start to serve. If that fails, the workspace is free again."""
        # Gradio's own copy of this font lacks most letters in its default weight for bold.
        fonts: list[gr.themes.Font | str] = [
            gr.themes.LocalFont("Source Sans Pro", weights=(400, 700)),
            "system-ui",
            "sans-serif",
        ]
        theme = gr.themes.Default(primary_hue="blue", neutral_hue="slate", radius_size="lg", font=fonts)
        address = host.strip("[]")
        # Gradio finishes its start with a request to itself, which must not go to a proxy.
        direct = ",".join([getproxies().get("no", ""), "localhost", address])
        try:
            # Its queue would also keep a record of the last 10,000 calls, and tabulate them all after each one.
            with _environment(
                GRADIO_TEMP_DIR=self._transfers,
                no_proxy=direct,
                GRADIO_ANALYTICS_MAX_EVENTS="1",
                GRADIO_ANALYTICS_CACHE_FREQUENCY=str(2**62),
            ):
                self.queue(max_size=limits.MAX_APP_QUEUE).launch(
                    server_name=f"[{address}]" if ":" in address else address,
                    server_port=port,
                    auth=list(auth) or None,
                    share=False,
                    quiet=True,  # Or Gradio advises share=True, which `serve` does not take.
                    prevent_thread_lock=True,
                    theme=theme,
                    css_paths=_STATIC / "app.css",
                    footer_links=["api", "gradio"],
                    max_file_size=limits.MAX_UPLOAD_BYTES,
                    run_history=False,
                    enable_monitoring=False,
                    ssr_mode=False,
                    # Gradio makes a session, with a copy of the page, for each call of a route. None is needed later.
                    state_session_capacity=limits.MAX_APP_QUEUE,
                    app_kwargs={"routes": self._service.routes(auth, lambda http: self.app.get_current_user(http))},
                )
        except BaseException as error:
            self.close(verbose=False)
            if not isinstance(error, Exception):
                raise
            cause = "it is in use, or not this machine's" if isinstance(error, OSError) else str(error).rstrip(".")
            raise KnnPipelineError(
                f"Cannot listen on {host}, port {port or 'any'}: {cause}. "
                "Choose another port= (--port) or host= (--host)."
            ) from error

    def close(self, verbose: bool = True) -> None:
        with self._opened:
            super().close(verbose)

    async def _answer(self, request: PageRequest, http: gr.Request) -> Reply:
        if self._waiting >= limits.MAX_APP_QUEUE:
            return Reply(error="Too many visitors are waiting. Try again in a minute.")
        visitor = Visitor("browser", request.secret)
        if (user := await self.app.get_current_user(cast(Any, http))) is not None:
            visitor = Visitor("user", user)
        elif self._for_owner and _is_from_this_machine(http):
            visitor = Visitor("owner")
        self._waiting += 1
        try:
            return await asyncio.wrap_future(self._threads.submit(self.answering.answer, visitor, request))
        finally:
            self._waiting -= 1

    def _offer(self, path: Path) -> str:
        return f"gradio_api/file={quote(str(self._page.move_resource_to_block_cache(path)))}"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address((host or "").strip("[]")).is_loopback
    except ValueError:
        return False


def _is_from_this_machine(http: gr.Request) -> bool:
    """Other people's requests reach loopback too: through a proxy here, or from another site's page in the browser."""
    headers = dict(http.headers)
    origin = urlsplit(headers.get("origin", str(http.url))).hostname
    return is_loopback(http.url.hostname) and is_loopback(origin) and not _PROXY_HEADERS & headers.keys()


def _transfer_folder() -> tempfile.TemporaryDirectory[str]:
    """For uploads and downloads. Gradio serves every file in its folder, so the app gives it a new, private one."""
    if parent := os.environ.get("GRADIO_TEMP_DIR"):
        check_writable(Path(parent), "GRADIO_TEMP_DIR")
        Path(parent).mkdir(parents=True, exist_ok=True)
    folder = Path(parent or tempfile.gettempdir()).resolve()
    return tempfile.TemporaryDirectory(prefix="knn-transfers-", dir=folder, ignore_cleanup_errors=True)


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """Set variables for a block, since Gradio takes these settings in no other way."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
