"""Jinja, sandboxed, with exact numbers. It is imported only for a job that computes something."""

import functools
import operator
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from typing import Any

from jinja2 import ChainableUndefined, TemplateSyntaxError, meta, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from rowferry.core.errors import RowError, nearest
from rowferry.core.values import OMIT, Missing, exact_number, to_json, to_text
from rowferry.job import conversions, growth
from rowferry.job.expression import BadExpression, Evaluate, Expression, Scope, absent, lookup, text_of

_QUOTIENT = Context(prec=34)
_SEQUENCES = (str, bytes, list, tuple)
_BEYOND = 10**conversions.MAX_DIGITS
_EXACT = {"+": conversions.EXACT.add, "-": conversions.EXACT.subtract, "*": conversions.EXACT.multiply}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _QUOTIENT.divide,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": lambda left, right: Decimal(left) ** right,
}


class _Undefined(Missing, ChainableUndefined):  # type: ignore[misc]
    def __init__(self, *_: Any, name: Any = "", **__: Any) -> None:
        ChainableUndefined.__init__(self, name=name)
        self.missing_name = name


def _calculate(context: Any, symbol: str, left: Any, right: Any) -> Any:
    if type(left) is int and type(right) is int and symbol in "+-*":
        if abs(result := _OPERATORS[symbol](left, right)) >= _BEYOND:
            raise OverflowError
        return result
    for side in (left, right):
        if isinstance(side, Missing):
            return side
    if symbol in _EXACT and {type(left), type(right)} <= {int, Decimal}:  # entering a context costs a microsecond
        return conversions.whole(_EXACT[symbol](left, right))
    if symbol == "%" and isinstance(left, str | bytes):
        growth.check_format(left, right)
    elif symbol == "+" and type(left) is type(right) and isinstance(left, _SEQUENCES):
        growth.check_length(len(left) + len(right))
    elif isinstance(left, str | bytes) or isinstance(right, str | bytes):
        raise RowError(f"`{symbol}` needs numbers, and got text. Convert it first: `| number` or `| int`.")
    elif symbol == "*" and (isinstance(left, list | tuple) or isinstance(right, list | tuple)):
        raise RowError("`*` needs numbers, and got a list.")
    with localcontext(conversions.EXACT):
        return conversions.whole(_OPERATORS[symbol](left, right))


def _value_index(function: Callable[..., Any]) -> int:
    """Jinja passes some filters its context first."""
    return 1 if hasattr(function, "jinja_pass_arg") else 0


def _passing_nothing(function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, changed to hand on null or a missing value, which Jinja would turn into 'None' or ''."""
    at = _value_index(function)

    @functools.wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        value = arguments[at]
        if type(value) is not str and (value is None or isinstance(value, Missing)):
            return value
        return function(*arguments, **options)

    return guarded


def _bounded(function: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    at = _value_index(function)

    @functools.wraps(function)
    def checked(*arguments: Any, **options: Any) -> Any:
        check(*arguments[at:], **options)
        return function(*arguments, **options)

    return checked


def _join(items: Any, d: str = "", attribute: Any = None) -> str:
    texts = [text_of(item if attribute is None else lookup(item, attribute)) for item in items]
    growth.check_length(len(texts) * len(d))
    return d.join(texts)


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    return default_value if isinstance(value, Missing) or (boolean and not value) else value


def _concatenate(parts: list[Any]) -> Any:
    for part in parts:
        if isinstance(part, Missing):
            return part
    text = "".join(map(to_text, parts))
    growth.check_length(len(text))
    return text


def _without_omitted(value: Any) -> Any:
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        if isinstance(item, Missing) and item is not OMIT:
            raise absent(item)
    if isinstance(value, dict):
        return {key: item for key, item in value.items() if item is not OMIT}
    return [item for item in value if item is not OMIT]


def _listed(function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, giving a list where Jinja gives a generator."""
    return functools.wraps(function)(lambda *arguments, **options: list(function(*arguments, **options)))


def _make_environment() -> ImmutableSandboxedEnvironment:
    # A comment mark that cannot be typed leaves {# as text.
    env: Any = ImmutableSandboxedEnvironment(
        undefined=_Undefined, comment_start_string="\0#", keep_trailing_newline=True, optimized=False, finalize=text_of
    )
    attribute = env.getattr

    def method(value: Any, name: str) -> Any:
        if isinstance(found := attribute(value, name), Missing):
            kind = "a missing value" if isinstance(value, Missing) else "this value"
            raise RowError(f"`{name}` cannot be used on {kind}. Use a filter, such as `| default('')` or `| string`.")
        return _bounded(found, functools.partial(growth.CHECKS[name], value)) if name in growth.CHECKS else found

    env.getattr = env.getitem = lookup
    env.intercepted_binops = frozenset(_OPERATORS)
    env.call_binop = _calculate
    env.globals = {"omit": OMIT}
    lazy = ("map", "select", "reject", "selectattr", "rejectattr", "unique", "batch", "slice", "items")
    filters = env.filters | {name: _listed(env.filters[name]) for name in lazy} | conversions.FILTERS
    filters |= {name: _bounded(filters[name], check) for name, check in growth.CHECKS.items() if name in filters}
    filters["join"] = _join
    filters["reverse"] = lambda value: value[::-1]
    del filters["random"]  # what was checked must be what is sent
    env.filters = {name: _passing_nothing(function) for name, function in filters.items()} | {
        "default": _default,
        "d": _default,
        **dict.fromkeys(("length", "count"), lambda value: len(value or ())),
        "tojson": lambda value: value if isinstance(value, Missing) else to_json(value).decode(),
        "_attribute": attribute,
        "_method": method,
        "_decimal": exact_number,
        "_concatenate": _concatenate,
        "_without_omitted": _without_omitted,
    }
    env.tests |= {"defined": lambda value: not isinstance(value, Missing)}
    env.tests |= {"undefined": lambda value: isinstance(value, Missing)}
    return env  # type: ignore[no-any-return]


_ENV = _make_environment()
_CONTEXT = _ENV.from_string("").new_context()


def _filtered(node: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=1)


class _Rewriter(NodeTransformer):
    """Gives Jinja's tree our meaning, and notes the names and fields that it reads."""

    def __init__(self, scope: Scope, source: str, no_else: nodes.Expr, local: set[str]) -> None:
        self.scope, self.no_else, self.local = scope, no_else, local
        self.decimals = {float(text): text for _, kind, text in _ENV.lex(source) if kind == "float"}
        self.fields: dict[tuple[str, str | None], bool] = {}
        self.optional: set[int] = set()

    def compiled(self, evaluate: Evaluate) -> Expression:
        return Expression(evaluate, {name for name, _ in self.fields}, self.fields)

    def _note(self, name: str, field: str | None, needed: bool) -> None:
        self.scope.check(name)
        self.fields[name, field] = needed and self.fields.get((name, field), True)

    def visit_Name(self, node: nodes.Name) -> nodes.Expr:
        if node.name == "null":
            return nodes.Const(None)
        if node.name != "omit" and node.name not in self.local:
            self._note(node.name, None, True)
        return node

    def _visit_lookup(self, node: nodes.Getattr | nodes.Getitem, key: object) -> nodes.Node:
        owner = node.node.name if isinstance(node.node, nodes.Name) else None
        if owner == "loop" and owner in self.local:
            return _filtered(node.node, "_attribute", nodes.Const(key))
        if owner is None or owner in self.local or not isinstance(key, str):
            return self.generic_visit(node)
        needed = id(node) not in self.optional
        if owner == "env":
            value = self.scope.env_value(key, needed)
            return nodes.Name("omit", "load") if value is OMIT else nodes.Const(value)
        self._note(owner, key, needed)
        return node

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        return self._visit_lookup(node, node.attr)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        return self._visit_lookup(node, node.arg.value if isinstance(node.arg, nodes.Const) else None)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        if isinstance(node.node, nodes.Getattr):
            node.node = _filtered(node.node.node, "_method", nodes.Const(node.node.attr))
        return self.generic_visit(node)

    def _visit_named(self, node: nodes.Filter | nodes.Test, kind: str, known: dict[str, Any]) -> nodes.Node:
        if node.name not in known:
            raise BadExpression(f"there is no {kind} '{node.name}'.{nearest(node.name, known)}")
        if node.name in ("default", "d", "defined", "undefined"):
            self.optional.add(id(node.node))
        return self.generic_visit(node)

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        return self._visit_named(node, "filter", _ENV.filters)

    def visit_Test(self, node: nodes.Test) -> nodes.Node:
        return self._visit_named(node, "test", _ENV.tests)

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        if isinstance(node.value, float):
            return _filtered(nodes.Const(self.decimals[node.value]), "_decimal")
        return node

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.Node:
        node.expr2 = node.expr2 or self.no_else
        return self.generic_visit(node)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return _filtered(nodes.List([self.visit(part) for part in node.nodes]), "_concatenate")

    def visit_Dict(self, node: nodes.Dict | nodes.List) -> nodes.Expr:
        self.generic_visit(node)
        if all(isinstance(item, nodes.Const) for item in node.items):
            return node
        return _filtered(node, "_without_omitted")

    visit_List = visit_Dict


class _ExpressionGenerator(CodeGenerator):
    """Jinja's own generator, writing one bare expression: a render's set-up would cost 6 µs a call."""

    def visit_Name(self, node: nodes.Name, frame: Frame) -> None:
        self.write("omit" if node.name == "omit" else f"names[{node.name!r}]")


def _compile_expression(node: nodes.Expr) -> Evaluate:
    generator = _ExpressionGenerator(_ENV, None, None, optimized=False)
    known = {"environment": _ENV, "context": _CONTEXT, "omit": OMIT, "__builtins__": {}}
    holder = nodes.Output([node])
    for kind, ids, functions in (
        (nodes.Filter, generator.filters, _ENV.filters),
        (nodes.Test, generator.tests, _ENV.tests),
    ):
        for found in holder.find_all(kind):
            ids[found.name] = f"function_{len(known)}"
            known[ids[found.name]] = functions[found.name]
    generator.visit(node, Frame(nodes.EvalContext(_ENV)))
    code = generator.stream.getvalue()  # type: ignore[attr-defined]
    return eval(f"lambda names: {code}", known)  # type: ignore[no-any-return]


def compile_parts(source: str, scope: Scope) -> list[str | Expression]:
    try:
        tree = _ENV.parse(source)
        if len(tree.body) != 1 or not isinstance(tree.body[0], nodes.Output):
            return [_compile_statements(tree, source, scope)]
        pieces = tree.body[0].nodes
        no_else = nodes.Name("omit", "load") if len(pieces) == 1 else nodes.Const("")
        parts: list[str | Expression] = []
        for piece in pieces:
            if isinstance(piece, nodes.TemplateData):
                parts.append(piece.data)
            else:
                rewriter = _Rewriter(scope, source, no_else, set())
                parts.append(rewriter.compiled(_compile_expression(rewriter.visit(piece))))
        return parts
    except TemplateSyntaxError as error:
        hint = "A column with a space in its name is row['first name']; literal text goes in {value: ...}."
        raise BadExpression(f"not a valid expression: {error.message} {hint}") from None
    except ValueError:  # how Python refuses to read a very long integer
        raise BadExpression("a number here has too many digits. Put it in quotes to keep it as text.") from None
    except (RecursionError, SyntaxError):
        raise BadExpression("the expression is nested too deeply. Simplify it.") from None


def _compile_statements(tree: nodes.Template, source: str, scope: Scope) -> Expression:
    local = {name.name for name in tree.find_all(nodes.Name)} - meta.find_undeclared_variables(tree)
    rewriter = _Rewriter(scope, source, nodes.Const(""), local)
    template = _ENV.from_string(rewriter.visit(tree).set_environment(_ENV).set_lineno(1))
    return rewriter.compiled(lambda names: growth.joined(template.generate(names)))
