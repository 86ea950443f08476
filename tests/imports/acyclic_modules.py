"""An import-linter contract that pyproject.toml names."""

from graphlib import CycleError, TopologicalSorter

from importlinter import Contract, ContractCheck, output


class AcyclicModules(Contract):
    """The contract that no module imports itself through others. A package is one module."""

    def check(self, graph, verbose, **options):
        modules = sorted(graph.modules)
        importers = {module: graph.find_modules_that_directly_import(module) for module in modules}
        try:
            TopologicalSorter(importers).prepare()
        except CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error("\n-> ".join(check.metadata["cycle"]))
