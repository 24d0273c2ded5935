"""An action's form. Only what a dry run has just shown can be confirmed."""

from typing import ClassVar

from rich.text import Text
from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Checkbox, Input, Static

from llmgw.cli.console import text
from llmgw.cli.console.actions import Form, Values, forecast
from llmgw.cli.console.link import Link
from llmgw.cli.output import one_line, sanitize
from llmgw.util.errors import LlmgwError


class Dialog(ModalScreen[None]):
    """Asks for an action's fields, shows its dry run, and sends it once that is confirmed."""

    DEFAULT_CSS = """
    Dialog { align: center middle; }
    Dialog > Vertical { width: 100; max-width: 100%; height: 22; max-height: 100%; padding: 0 1;
                        border: round $primary; background: $surface; }
    Dialog #about { margin-bottom: 1; }
    Dialog Horizontal { height: 1; }
    Dialog .name { width: 10; }
    Dialog Input { width: 1fr; background: $panel; }
    Dialog Checkbox > .toggle--button { color: $panel; background: $panel; }
    Dialog Checkbox.-on > .toggle--button { color: $text-success; text-style: bold; }
    Dialog VerticalScroll { height: 1fr; border-top: solid $primary; scrollbar-size-vertical: 1; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss"),
        Binding("enter", "try", priority=True),
        # Not Enter again: a key that is held down must not confirm what nobody has read.
        Binding("y", "confirm"),
        Binding("down", "app.focus_next"),
        Binding("up", "app.focus_previous"),
    ]

    def __init__(self, link: Link, form: Form) -> None:
        super().__init__()
        self._link, self._form = link, form
        self._shown: Values | None = None
        self._sending = False

    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static(Text(one_line(self._form.title), "bold"))
            yield Static(
                text.prose([f"{self._form.action.summary} {self._form.action.about}"], "quiet"), id="about"
            )
            for each in self._form.fields:
                with Horizontal():
                    yield Static(each.name.capitalize(), classes="name")
                    if each.kind == "check":
                        yield Checkbox(f"{each.label} (space)", id=each.name, compact=True)
                    else:
                        value = one_line(self._form.values.get(each.name, ""))
                        yield Input(value, each.hint, id=each.name, compact=True)
            with VerticalScroll():
                yield Static(id="result")
            yield Static(id="keys")

    def on_mount(self) -> None:
        self._say(Text())
        if not self._form.fields:
            self.action_try()

    def _values(self) -> Values:
        typed = {str(each.id): each.value.strip() for each in self.query(Input)}
        return {**typed, **{str(each.id): each.value for each in self.query(Checkbox)}}

    def _say(self, result: Text, shown: Values | None = None) -> None:
        self._shown = shown
        self.query_one("#result", Static).update(result)
        first = ("enter", "dry run") if shown is None else ("y", "confirm")
        keys = [("esc", "close")] if self._sending else [first, ("tab", "next field"), ("esc", "cancel")]
        self.query_one("#keys", Static).update(text.hints(keys))

    @on(Input.Changed)
    @on(Checkbox.Changed)
    def _edited(self) -> None:
        if self._shown not in (None, self._values()):
            self._say(Text())

    def action_try(self) -> None:
        if not self._sending:
            self._say(text.line("Asking what would happen…", "quiet"))
            self.run_worker(self._try(self._values()), exclusive=True)

    async def _try(self, values: Values) -> None:
        try:
            answer = await self._link.perform(self._form.action, self._form.request(values), dry=True)
        except LlmgwError as error:
            self._say(text.prose([error], "bad"))
            return
        if values != self._values():
            self._say(Text())
            return
        lines = [text.prose([words], tone) for tone, words in forecast(answer)]
        heading = Text("Dry run; nothing has changed yet.", "bold")
        self._say(Text("\n").join([heading, *lines]), values if answer.changes else None)
        if answer.changes:
            self.query_one(VerticalScroll).focus()

    def action_confirm(self) -> None:
        if (values := self._shown) == self._values() and values is not None:
            self._sending = True
            self._say(text.line("Sending…", "quiet"))
            # The app's worker, so that the outcome is told even if this is closed meanwhile.
            self.app.run_worker(self._confirm(values))

    async def _confirm(self, values: Values) -> None:
        app, title = self.app, one_line(self._form.title)
        try:
            answer = await self._link.perform(self._form.action, self._form.request(values), dry=False)
        except LlmgwError as error:
            self._sending = False
            if self.is_active:
                self._say(text.prose([error], "bad"))
            else:
                app.notify(sanitize(f"{title}: {error}"), severity="error", timeout=60, markup=False)
            return
        if answer.refusals:
            app.notify(sanitize("\n".join(answer.refusals)), severity="error", timeout=60, markup=False)
        if answer.changes:
            app.notify(f"{title}: accepted", timeout=3, markup=False)
        await app.run_action("look")
        if self.is_active:
            self.dismiss()
