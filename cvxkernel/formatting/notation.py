"""Names for the arrays in a generated dual, and the symbols of plain text and of LaTeX."""

import itertools
import re
from fractions import Fraction

import numpy as np

from cvxkernel._arrays import Array, Matrix, compute_max_abs, flatten_column_major

MAX_LINE_COUNT = 30  # per section; the rest is replaced by "..."
_MAX_DENOMINATOR = 10**5  # of a number that is printed as a fraction
_MAX_SMALL_INTEGER = 25  # a fraction is readable if its numerator or denominator is below this
_MAX_DECIMAL_LENGTH = 9  # a decimal of at most this many characters is preferred to a fraction
_ROUNDING_TOLERANCE = 1e-12  # relative differences below this are not printed
_MAX_LATEX_WIDTH = 52  # symbols in a row; about the text width of an article
_NOISE_LEVEL = 1e-14  # an entry below this fraction of the largest is rounding error
_LISTED_ENTRY_COUNT = 4  # of a vector in the legend

_LATEX = {
    "sum_i": r"\sum_i", "<=": r"\le", ">=": r"\ge", ">>": r"\succeq", "lam": r"\lambda",
    "eps": r"\varepsilon", "tau": r"\tau", "delta": r"\delta", "mu": r"\mu", "'": r"^\top ",
    "(": r"\left(", ")": r"\right)", "||": r"\|", "inf": r"\infty", "exp": r"\exp", "log": r"\log",
    "1/(2 lam)": r"\frac{1}{2\lambda}", "*": r"\circ", "max": r"\max", "sum": r"\sum",
    "|(": r"\left|", "|)": r"\right|",
    "...": r"\cdots", "ones": r"\mathbf{1}", "epsilon": r"\varepsilon",
}  # fmt: skip
_LATEX_FUNCTIONS = {name: _LATEX[name] for name in ("exp", "log", "max")} | {
    "logdet": r"\log\det",
    "sigma_max": r"\sigma_{\max}",
    "lambda_max": r"\lambda_{\max}",
}
_TEXT = {"ones": "1", "|(": "|", "|)": "|"}
_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi "
    "chi psi omega"
)
_GREEK = {
    letter: "\\" + name
    for character, name in zip("αβγδεζηθκλμνξπρστφχψω", _GREEK_NAMES.split(), strict=True)
    for letter in (character, name)
} | {name: _LATEX[name] for name in ("lam", "eps", "epsilon")}
_GREEK |= {name: "\\" + name for name in ("Gamma", "Delta", "Theta", "Lambda", "Sigma", "Omega")}

type Section = tuple[str, list[str]]  # a title and its lines


class Notation:
    """Formats symbols as plain text or LaTeX, and records a legend of the arrays it names."""

    def __init__(self, latex: bool, named_arrays: dict[str, Array]) -> None:
        self.is_latex = latex
        self.named_arrays = dict(named_arrays)
        self.legend: dict[str, Matrix] = {}

    def __call__(self, symbol: str) -> str:
        return _LATEX.get(symbol, symbol) if self.is_latex else _TEXT.get(symbol, symbol)

    def escape_text(self, text: str) -> str:
        """`text`, escaped so that LaTeX renders it literally."""
        if not self.is_latex:
            return text
        # Escapes inside \text differ between TeX and MathJax, so special characters go outside it.
        commands = {"\\": r"\backslash", "^": r"\hat{}", "~": r"\sim", "<": "<", ">": ">", "|": "|"}
        commands |= {letter: command for letter, command in _GREEK.items() if len(letter) == 1}
        parts = re.split(f"([{re.escape(''.join(commands))}{{}}$&#%_])", re.sub(r"\s+", " ", text))
        escaped = [
            "{" + commands.get(part, "\\" + part) + "}" if is_special else rf"\text{{{part}}}"
            for is_special, part in zip(itertools.cycle([False, True]), parts)
            if part
        ]
        return "".join(escaped)

    def format_name(self, name: str, indexed: bool = False) -> str:
        """A variable or array; in LaTeX a trailing number becomes a superscript."""
        if self.is_latex:
            stem = name.rstrip("0123456789")
            if stem in _GREEK or re.fullmatch("[A-Za-z]", stem):
                number = name.removeprefix(stem)
                name = _GREEK.get(stem, stem) + (f"^{{({number})}}" if number else "")
            else:
                name = f"{{{self.escape_text(name)}}}"
        return f"{name}_i" if indexed else name

    def format_number(self, value: float) -> str:
        text = f"{value + 0.0:.8g}"
        ratio = (
            Fraction(float(value)).limit_denominator(_MAX_DENOMINATOR)
            if np.isfinite(value)
            else None
        )
        is_simple = (
            ratio
            and ratio.denominator > 1
            and min(abs(ratio.numerator), ratio.denominator) < _MAX_SMALL_INTEGER
        )
        if (
            ratio
            and is_simple
            and len(text) > _MAX_DECIMAL_LENGTH
            and abs(ratio / value - 1) < _ROUNDING_TOLERANCE
        ):
            return (
                rf"\tfrac{{{ratio.numerator}}}{{{ratio.denominator}}}"
                if self.is_latex
                else str(ratio)
            )
        if self.is_latex:
            return re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", text).replace("inf", r"\infty")
        return text

    def parenthesize(self, text: str) -> str:
        return f"{self('(')}{text}{self(')')}"

    def attach_script(self, text: str, mark: str, script: str) -> str:
        """A superscript or subscript."""
        if self.is_latex:
            return f"{{{text}}}{mark}{{{script}}}"
        return text + mark + (f"({script})" if "/" in script else script)

    def format_call(self, function: str, *args: str) -> str:
        name = function
        if self.is_latex:
            name = _LATEX_FUNCTIONS.get(name, rf"\operatorname{{{self.escape_text(name)}}}")
        return name + self.parenthesize(", ".join(args))

    def register_matrix(self, value: Matrix) -> str:
        name = self._generate_name("A")
        self.legend[name] = value
        return self.format_name(name)

    def decompose_vector(self, values: Array, indexed: bool) -> list[tuple[float, str]]:
        """The values as addends (factor, symbol), in terms of named arrays where they can be."""
        values = flatten_column_major(values)
        if np.ptp(values) <= _ROUNDING_TOLERANCE * compute_max_abs(values):
            return [(float(np.mean(values)), "")]
        for with_constant in (False, True):
            for name, array in self.named_arrays.items():
                if array.shape == values.shape and (
                    fit := fit_affine(array, values, with_constant)
                ):
                    self.legend[name] = array
                    addends = [(fit[0], self.format_name(name, indexed)), (fit[1], "")]
                    return [addend for addend in addends if addend[0]]
        name = (
            "y"
            if "y" not in self.named_arrays and (np.abs(values) == 1).all()
            else self._generate_name("a")
        )
        self.named_arrays[name] = self.legend[name] = values
        return [(1.0, self.format_name(name, indexed))]

    def _generate_name(self, letter: str) -> str:
        names = (f"{letter}{k}" for k in itertools.count(1))
        return next(name for name in names if name not in self.legend)

    def format_legend_entry(self, name: str, definition: str) -> str:
        """A line of the legend. `definition` follows the shape of a matrix."""
        value = self.legend[name]
        if np.ndim(value) == 2:
            return self.format_name(name) + self.escape_text(
                " is the {} x {} ".format(*value.shape) + definition
            )
        return f"{self.format_name(name)} = {self.format_values(value)}"

    def format_values(self, value: Array) -> str:
        """A number, or the first entries of a vector."""
        if np.ndim(value) == 0:
            return self.format_number(float(value))
        finite = value[np.isfinite(value)]
        value = np.where(np.abs(value) < _NOISE_LEVEL * compute_max_abs(finite), 0.0, value)
        entries = ", ".join(
            self.format_number(float(f"{entry:.4g}")) for entry in value[:_LISTED_ENTRY_COUNT]
        )
        suffix = (
            self.escape_text(f", ... {len(value)} values")
            if len(value) > _LISTED_ENTRY_COUNT
            else ""
        )
        return f"[{entries}{suffix}]"

    def join_sections(self, sections: list[Section]) -> str:
        """A table of titles and lines, with a long section cut short."""
        rows = [
            ("" if index else title, line if index < MAX_LINE_COUNT else self("..."))
            for title, lines in sections
            for index, line in enumerate(lines[: MAX_LINE_COUNT + 1])
        ]
        if not self.is_latex:
            width = max(len(title) for title, _ in sections) + 2
            return "\n".join(f"{title:<{width}}{line}" for title, line in rows)
        body = r" \\[2pt] ".join(rf"\text{{{title}}} & {_wrap_latex(line)}" for title, line in rows)
        return rf"\begin{{array}}{{ll}} {body} \end{{array}}"


def _wrap_latex(line: str) -> str:
    """The line as several rows if it is too wide, broken before signs that are in no bracket."""
    segments, depth = [""], 0
    for token in re.findall(r" [-+=] |\\[A-Za-z]+|\\.|.", line):
        depth += (token in ("{", r"\left")) - (token in ("}", r"\right"))
        if depth == 0 and token in (" + ", " - ", " = "):
            segments.append("")
        segments[-1] += token
    rows = segments[:1]
    for segment in segments[1:]:
        visible = re.sub(r"\\(left|right|t?frac|text|operatorname)|[{}_^ ]", "", rows[-1] + segment)
        if len(re.sub(r"\\[A-Za-z]+", "x", visible)) > _MAX_LATEX_WIDTH:
            rows.append("")
        rows[-1] += segment
    return r" \\ & \quad {}".join(rows)


def fit_affine(array: Array, values: Array, with_constant: bool) -> tuple[float, float] | None:
    """(k, m) with values = k array + m, to rounding."""
    if not np.isfinite(array).all() or np.ptp(array) == 0:
        return None
    low, high = array.argmin(), array.argmax()
    factor = float(f"{(values[high] - values[low]) / (array[high] - array[low]):.12g}")
    constant = float(f"{values[high] - factor * array[high]:.12g}") if with_constant else 0.0
    constant = constant if abs(constant) > _ROUNDING_TOLERANCE * compute_max_abs(values) else 0.0
    is_exact = compute_max_abs(
        values - factor * array - constant
    ) <= 10 * _ROUNDING_TOLERANCE * compute_max_abs(values)
    return (factor, constant) if is_exact else None
