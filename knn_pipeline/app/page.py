"""The page as a Gradio app. Gradio brings the server, the login, the uploads, the theme and the routes.

The page itself is one `gr.HTML` component, whose script calls the server function `act`. That goes past Gradio's
queue, whose polling alone takes about as long as explaining a text.
"""

import asyncio
import ipaddress
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

import gradio as gr
from gradio.utils import get_upload_folder

from knn_pipeline import limits
from knn_pipeline.app.replies import Reply
from knn_pipeline.app.routes import add_routes
from knn_pipeline.app.server import Request, Server
from knn_pipeline.app.site import Site
from knn_pipeline.app.visit import Files
from knn_pipeline.app.work.workspaces import Visitor
from knn_pipeline.errors import KnnPipelineError

_STATIC = Path(__file__).with_name("static")
_SWEEP_SECONDS, _KEEP_SECONDS = 300, 3_600
_THREADS = 8


class Page(gr.Blocks):
    """`for_owner` lets every browser on this machine share one workspace, whatever the port of the day."""

    def __init__(self, site: Site, *, workspace: Path | None = None, for_owner: bool = False) -> None:
        cleaning = (_SWEEP_SECONDS, _KEEP_SECONDS)
        super().__init__(title="Ask the model why", analytics_enabled=False, delete_cache=cleaning)
        self.answering = Server(site, Files(Path(get_upload_folder()), self._offer), workspace)
        self._for_owner, self._waiting = for_owner, 0
        self._threads = ThreadPoolExecutor(_THREADS)

        async def act(body: dict[str, Any], http: gr.Request) -> dict[str, Any]:
            return asdict(await self._answer(Request.model_validate(body), http))

        try:
            first_page = self.answering.first_page()
        except BaseException:
            self.answering.close()  # Or the workspace would stay claimed.
            raise
        with self:
            self._page = gr.HTML(
                first_page,
                js_on_load=(_STATIC / "app.js").read_text(encoding="utf-8"),
                server_functions=[act],
                apply_default_css=False,
                elem_classes="knn",
            )
            add_routes(site, self.answering.jobs)

    def listen(self, *, host: str | None, port: int | None, auth: Sequence[tuple[str, str]] = ()) -> None:
        # Gradio's own copy of this font lacks most letters in its default weight for bold.
        fonts: list[gr.themes.Font | str] = [
            gr.themes.LocalFont("Source Sans Pro", weights=(400, 700)),
            "system-ui",
            "sans-serif",
        ]
        theme = gr.themes.Default(primary_hue="blue", neutral_hue="slate", radius_size="lg", font=fonts)
        try:
            self.queue(max_size=limits.MAX_APP_QUEUE).launch(
                server_name=host,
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
            )
        except OSError as error:
            self.close()
            raise KnnPipelineError(
                f"Cannot listen on {host or 'the default address'}, port {port or 'any'}: it is in use, or not this "
                "machine's. Choose another port= (--port) or host= (--host)."
            ) from error

    def close(self, verbose: bool = True) -> None:
        super().close(verbose)
        self._threads.shutdown(cancel_futures=True)
        self.answering.close()

    async def _answer(self, request: Request, http: gr.Request) -> Reply:
        if self._waiting >= limits.MAX_APP_QUEUE:
            return Reply(error="Too many visitors are waiting. Try again in a minute.")
        visitor = Visitor("browser", request.secret)
        if (user := await self.app.get_current_user(cast(Any, http))) is not None:
            visitor = Visitor("user", user)
        # A proxy on this machine brings other people's requests to loopback too.
        elif self._for_owner and is_loopback(http.url.hostname) and "x-forwarded-for" not in http.headers:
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
