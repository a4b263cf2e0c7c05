"""A verifiers toolset. verifiers runs this module as its tool server."""

import verifiers.v1 as vf


class Adder(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = None

    @vf.tool
    def add(self, a: int) -> str:
        """Adds one."""
        return f"It is {a + 1}."


if __name__ == "__main__":
    Adder.run()
