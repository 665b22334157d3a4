"""Code mode: a model writes a Python script that calls tools, and each call is durable."""

from harness_ext.codemode.script import ScriptError, ScriptResult
from harness_ext.codemode.tool import CodeMode

__all__ = ["CodeMode", "ScriptError", "ScriptResult"]
