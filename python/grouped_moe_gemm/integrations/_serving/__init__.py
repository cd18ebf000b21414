"""What the plug-ins for vLLM and SGLang share. Nothing here imports an engine."""
