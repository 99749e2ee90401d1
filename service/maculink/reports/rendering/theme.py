"""Page widths and colours: dark for a viewer's screen, light for print."""

from dataclasses import dataclass

from maculink.domain.findings import Colour
from maculink.domain.results import Urgency

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
GAP = 8
"""Between adjacent images, in pixels."""

URGENCY_COLOURS: dict[Urgency, tuple[Colour, Colour]] = {
    Urgency.URGENT: ((200, 30, 45), WHITE),
    Urgency.REVIEW: ((250, 204, 80), (28, 22, 6)),
    Urgency.ROUTINE: ((44, 84, 140), WHITE),
    Urgency.NONE: ((58, 66, 79), WHITE),
}
"""Fill and text. They differ in lightness as well as hue. No green: it would imply health."""


@dataclass(frozen=True)
class Theme:
    width: int
    margin: int
    gutter: int
    """Between the two eyes' columns."""
    background: Colour
    panel: Colour
    rule: Colour
    text: Colour
    text_secondary: Colour
    text_muted: Colour
    accent_brightness: float = 1.0
    edge_padding: int = 0
    """Extra space at the top and the bottom of a page, where a printer cannot print."""

    @property
    def right(self) -> int:
        return self.width - self.margin

    @property
    def content_width(self) -> int:
        return self.width - 2 * self.margin

    @property
    def column_width(self) -> int:
        return (self.content_width - self.gutter) // 2

    def adapt_colour(self, colour: Colour) -> Colour:
        """Return a finding's colour with enough contrast against this theme's background."""
        red, green, blue = (round(channel * self.accent_brightness) for channel in colour)
        return red, green, blue


SCREEN_THEME = Theme(
    width=1280,
    margin=32,
    gutter=56,
    background=(15, 18, 23),
    panel=(28, 33, 41),
    rule=(52, 60, 72),
    text=(240, 243, 247),
    text_secondary=(184, 193, 205),
    text_muted=(138, 149, 164),
)
# On A4, 1120 pixels give body text of 8.5 points, and fit a follow-up OCT visit on one page.
PRINT_THEME = Theme(
    width=1120,
    margin=48,
    gutter=36,
    background=WHITE,
    panel=(240, 242, 245),
    rule=(205, 211, 219),
    text=(17, 21, 27),
    text_secondary=(55, 63, 75),
    text_muted=(96, 106, 120),
    accent_brightness=0.86,
    edge_padding=18,
)
