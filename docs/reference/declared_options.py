"""A Griffe extension that writes the declarations of `knn_pipeline.options` into the manual's Python reference.

Griffe reads the source without running it, so it would otherwise show `**options` in place of the keywords.
"""

import inspect
import re
from typing import Any

import griffe

from knn_pipeline import options


def _type_name(keyword: options.Keyword) -> str:
    """The type as the source spells it, without the modules' names."""
    name = re.sub(r"ForwardRef\('(.*?)'\)", r"\1", inspect.formatannotation(keyword.hint))
    return re.sub(r"\b(\w+\.)+", "", name)


class DeclaredOptions(griffe.Extension):
    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if not any(str(decorator.value) == "with_options" for decorator in func.decorators):
            return
        *own, rest = func.parameters
        declared = options.keywords(getattr(options, str(rest.annotation.slice))).values()
        kind = griffe.ParameterKind.keyword_only
        added = [
            griffe.Parameter(one.name, annotation=_type_name(one), kind=kind, default=repr(one.option.default))
            for one in declared
        ]
        func.parameters = griffe.Parameters(*own, *added)
        func.docstring.value += "\n\nKeyword Args:" + "".join(
            f"\n    {one.name}: {one.option.help}" for one in declared
        )

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.path == "knn_pipeline.options.TrainingOptions":
            for name, one in options.keywords(options.TrainingOptions).items():
                cls[name].annotation = _type_name(one)
                cls[name].docstring = griffe.Docstring(one.option.help, parent=cls[name])
