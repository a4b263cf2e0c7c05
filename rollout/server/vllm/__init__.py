"""The dialect of vLLM, which prime-rl, verifiers, SkyRL and TRL speak."""
