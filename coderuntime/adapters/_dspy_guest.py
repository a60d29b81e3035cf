"""The code that wires dspy inside a worker to its host, for `Flex` and for RLM's sub-agents.

It stands in for DSPy's bootstrap, which needs `sys.modules` and `sys.meta_path`, and differs in two ways.
A provided tool is called under its own name with plain arguments, so that rules see what the tool gets.
A module built in the sandbox runs its code in the same worker. With an interpreter from the host, the
sandbox would choose the names that its tools are ruled by, and `max_calls` and `after` would count afresh.
"""

import json
from collections.abc import Mapping
from typing import Any

_SETUP = """\
def __dspy_setup(spec, actions):
    import ast, contextlib, io
    import dspy
    from dspy.primitives import facade, sandbox_guest as guest
    from dspy.primitives.code_interpreter import CodeExecutionError, FinalOutput

    class Plain(guest.Wire):
        def find_class(self, node):
            return None

    class Submitted(BaseException):
        pass

    class Interpreter:
        execution_instructions = spec["execution_instructions"]

        def __init__(self):
            self.tools, self.output_fields, self.names = {}, None, {"__name__": "__main__", "dspy": dspy}

        def start(self):
            pass

        shutdown = start

        def submit(self, *values, **named):
            fields = [each["name"] for each in self.output_fields or [{"name": "output"}]]
            given = {**dict(zip(fields, values)), **named}
            if len(values) + len(named) != len(fields) or given.keys() != set(fields):
                raise TypeError("SUBMIT takes exactly these: " + ", ".join(fields))
            raise Submitted(given)

        def execute(self, code, variables=None):
            if code == facade.BOOTSTRAP:
                self.names["__dspy_values"] = guest.GuestValues(self.names)
                return None
            for name, tool in self.tools.items():  # RLM's wrapper of a provided tool takes only keywords.
                self.names[name] = provided.get(getattr(tool, "__dspy_host_tool__", None), tool)
            self.names.update(variables or {}, SUBMIT=self.submit)
            tree, printed = ast.parse(code), io.StringIO()
            last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
            try:
                with contextlib.redirect_stdout(printed):
                    exec(compile(tree, "<repl>", "exec"), self.names)
                    value = last and eval(compile(ast.Expression(last), "<repl>", "eval"), self.names)
            except Submitted as submitted:
                return FinalOutput(submitted.args[0])
            except Exception as error:
                raise CodeExecutionError(f"{printed.getvalue()}{type(error).__name__}: {error}") from None
            return printed.getvalue() + ("" if value is None else str(value)) or None

    def action(name):
        return lambda **args: getattr(caps.tools, actions[name])(**args)

    names = globals()
    names.update({guest.LM_TOOL: action(guest.LM_TOOL), guest.TRACE_TOOL: action(guest.TRACE_TOOL)})
    names[guest.CALL_TOOL] = lambda tool, arguments: action(tool)(**Plain().decode(arguments))
    names["dspy"] = dspy
    dspy.configure_cache(enable_disk_cache=False)
    guest.install(names, spec)
    call, wire = names[guest.CALL_TOOL], names["__dspy_values"]
    provided = {name: guest.HostTool(about, call, wire) for name, about in spec["tools"].items()}
    dspy.configure(interpreter_factory=Interpreter)
"""


def setup(spec: Mapping[str, Any], actions: Mapping[str, str]) -> str:
    """`spec` is what DSPy gives its bootstrap. `actions` maps DSPy's name for each tool to the gate's."""
    text = json.dumps({key: value for key, value in spec.items() if key != "host_token"}, default=str)
    return f"{_SETUP}__dspy_setup(__import__('json').loads({text!r}), {dict(actions)!r})\n"
