"""The page in a real browser."""

import contextlib

from playwright.sync_api import sync_playwright

from tests.support.programs import chromium

DESKTOP = {"viewport": {"width": 1200, "height": 900}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True, "device_scale_factor": 2}


@contextlib.contextmanager
def launched():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(**chromium())


@contextlib.contextmanager
def opened(browser, file, device=DESKTOP):
    """Fails on a script error, on what the page's policy blocked, on a request, and on sideways scrolling."""
    page, faults = browser.new_page(**device), []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))
    with contextlib.closing(page):
        page.goto(file.as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        assert not faults, faults


class Chart:
    def __init__(self, page, title, frame=None):
        self.page, self.frame = page, frame or page
        self.holder = self.frame.get_by_role("img", name=title, exact=True)
        self.area = self.holder.locator(".u-over")

    def _plot(self, expression):
        own = "plots.find(({ plot }) => holder.contains(plot.root)).plot"
        return self.holder.evaluate(f"holder => (plot => {expression})({own})")

    def span(self, scale="x"):
        return self._plot(f"[plot.scales.{scale}.min, plot.scales.{scale}.max]")

    def place(self, x, down=0.5):
        """Where the value `x` is in the window."""
        self.area.scroll_into_view_if_needed()
        box, left = self.area.bounding_box(), self._plot(f"plot.valToPos({x}, 'x')")
        return box["x"] + min(max(left, 1), box["width"] - 1), box["y"] + down * box["height"]

    def at(self, x, down=0.5):
        """The lines of the tooltip."""
        self.page.mouse.move(*self.place(x, down))
        self.holder.evaluate("() => new Promise(requestAnimationFrame)")  # with which the browser delivers a move
        return self.tip()

    def tip(self):
        tip = self.frame.locator("#tip")
        return tip.locator("div").all_text_contents() if tip.is_visible() else []

    def drag(self, start, end):
        self.page.mouse.move(*self.place(start))
        self.page.mouse.down()
        self.page.mouse.move(*self.place(end), steps=3)
        self.page.mouse.up()

    def swipe(self, start, end):
        session = self.page.context.new_cdp_session(self.page)
        for kind, x in (
            ("touchStart", start),
            ("touchMove", (start + end) / 2),
            ("touchMove", end),
            ("touchEnd", None),
        ):
            points = [] if x is None else [dict(zip("xy", self.place(x), strict=True))]
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def pixels(self, colour):
        """How many of the canvas have this colour."""
        return self._plot(
            "new Uint32Array(plot.ctx.getImageData(0, 0, plot.ctx.canvas.width, plot.ctx.canvas.height).data.buffer)"
            f".filter(pixel => pixel === {int.from_bytes(bytes.fromhex(colour[1:] + 'ff'), 'little')}).length"
        )
