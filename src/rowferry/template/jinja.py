"""Compiles Jinja to functions. It is imported only for a job that computes something."""

import inspect
from collections.abc import Callable
from typing import Any

from jinja2 import TemplateSyntaxError, meta, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.visitor import NodeTransformer

from rowferry.core.errors import RowError, nearest
from rowferry.core.values import OMIT
from rowferry.template import conversions, growth, reads, zones
from rowferry.template.expression import BadExpression, Evaluate, Expression, Scope
from rowferry.template.sandbox import ENV

_CONTEXT = ENV.from_string("").new_context()


def _check_zone(zone: nodes.Node | None) -> None:
    """A zone that is written in the job is looked up before any row is read."""
    if isinstance(zone, nodes.Const) and zone.value is not None:
        try:
            zones.zone_named(zone.value)
        except RowError as error:
            raise BadExpression(str(error)) from None


def _filtered(node: nodes.Expr, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=1)


class _Rewriter(NodeTransformer):
    """Gives Jinja's tree our meaning, and notes the names and fields that it reads."""

    def __init__(self, scope: Scope, source: str, no_else: nodes.Expr, local: set[str]) -> None:
        self.scope, self.no_else, self.local = scope, no_else, local
        self.decimals = {float(text): text for _, kind, text in ENV.lex(source) if kind == "float"}
        self.fields: dict[tuple[str, str | None], bool] = {}
        self.env: dict[str, bool] = {}
        self.optional: set[int] = set()

    def compiled(self, node: nodes.Node, compile_tree: Callable[[Any], Evaluate]) -> Expression:
        # Rewriting changes the tree, so these are told first.
        paths, text, terms = set(reads.paths_in(node, self.local)), reads.canonical_text(node), reads.terms_of(node)
        evaluate = compile_tree(self.visit(node))
        names = {name for name, _ in self.fields}
        return Expression(evaluate, names, self.fields, paths=paths, env=self.env, text=text, terms=terms)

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
            self.env[key] = needed or self.env.get(key, False)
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
        if node.name in conversions.FILTERS:
            _, *known = inspect.signature(conversions.FILTERS[node.name]).parameters
            if unknown := [str(option.key) for option in node.kwargs if str(option.key) not in known]:
                advice = "For an empty cell, write `(row.COLUMN or 0) | int`." if "default" in unknown else "Remove it."
                raise BadExpression(f"`{node.name}` has no option '{unknown[0]}'.{nearest(unknown[0], known)} {advice}")
            given = dict(zip(known, node.args, strict=False)) | {str(each.key): each.value for each in node.kwargs}
            _check_zone(given.get("zone"))
        return self._visit_named(node, "filter", ENV.filters)

    def visit_Test(self, node: nodes.Test) -> nodes.Node:
        return self._visit_named(node, "test", ENV.tests)

    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        if isinstance(node.value, float):
            return _filtered(nodes.Const(self.decimals[node.value]), "_decimal")
        return node

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.Node:
        node.expr2 = node.expr2 or self.no_else
        return self.generic_visit(node)

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        if self.scope.orders_strictly and any(each.op in ("lt", "lteq", "gt", "gteq") for each in node.ops):
            node.expr = _filtered(node.expr, "_present")
            for operand in node.ops:
                operand.expr = _filtered(operand.expr, "_present")
        return node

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
    generator = _ExpressionGenerator(ENV, None, None, optimized=False)
    known = {"environment": ENV, "context": _CONTEXT, "omit": OMIT, "__builtins__": {}}
    holder = nodes.Output([node])
    for kind, ids, functions in (
        (nodes.Filter, generator.filters, ENV.filters),
        (nodes.Test, generator.tests, ENV.tests),
    ):
        for found in holder.find_all(kind):
            ids[found.name] = f"function_{len(known)}"
            known[ids[found.name]] = functions[found.name]
    generator.visit(node, Frame(nodes.EvalContext(ENV)))
    code = generator.stream.getvalue()  # type: ignore[attr-defined]
    return eval(f"lambda names: {code}", known)  # type: ignore[no-any-return]


def compile_parts(source: str, scope: Scope) -> list[str | Expression]:
    try:
        tree = ENV.parse(source)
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
                parts.append(rewriter.compiled(piece, _compile_expression))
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

    def compile_tree(rewritten: nodes.Template) -> Evaluate:
        template = ENV.from_string(rewritten.set_environment(ENV).set_lineno(1))  # type: ignore[arg-type]
        return lambda names: growth.joined(template.generate(names))

    return _Rewriter(scope, source, nodes.Const(""), local).compiled(tree, compile_tree)
